//! Lists the tensors of a safetensors file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ::safetensors::Dtype;
use ::safetensors::tensor::Metadata;

use super::element::Element;
use super::stored::Stored;
use crate::whole::LIST;

pub fn list(file: &File, length: u64) -> Result<Vec<Stored>, String> {
    let require = |needed: u64| match length < needed {
        true => Err(format!("the file is truncated: it has {length} bytes and needs {needed}")),
        false => Ok(()),
    };
    let mut prefix = [0; 8];
    require(8)?;
    file.read_exact_at(&mut prefix, 0).map_err(|error| error.to_string())?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > LIST.mebibytes << 20 {
        return Err(format!(
            "not a safetensors file: it claims a header of {header_bytes} bytes, and the limit is \
             {} MiB",
            LIST.mebibytes
        ));
    }
    let data = 8 + header_bytes;
    require(data)?;
    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8).map_err(|error| error.to_string())?;
    LIST.check_values([&header[..]])?;
    // Parsing checks that the tensors' ranges tile the data and agree with their shapes.
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| format!("its safetensors header is damaged: {error}"))?;
    require(data.saturating_add(metadata.data_len() as u64))?;

    let tensors = metadata.tensors().into_iter().map(|(name, info)| Stored {
        name,
        element: element(info.dtype),
        position: data + info.data_offsets.0 as u64,
        shape: info.shape.clone(),
        strides: None,
    });
    Ok(tensors.collect())
}

fn element(dtype: Dtype) -> Result<Element, String> {
    Ok(match dtype {
        Dtype::F64 => Element::F64,
        Dtype::F32 => Element::F32,
        Dtype::F16 => Element::F16,
        Dtype::BF16 => Element::Bf16,
        Dtype::F8_E5M2 => Element::F8E5M2,
        Dtype::F8_E4M3 => Element::F8E4M3,
        other => return Err(format!("{other:?}")),
    })
}
