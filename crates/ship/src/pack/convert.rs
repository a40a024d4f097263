//! Weights in another precision, as a safetensors file whose size is known before its bytes are.

use std::collections::HashSet;
use std::io::Write;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ir::Float;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, Value, json};
use store::{TensorId, Weights};

use super::input::{Input, Watch};
use crate::{Error, Result};

const CHUNK_ELEMENTS: usize = 1 << 17;
/// The safetensors format's own limit on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Converted<'a> {
    float: Float,
    /// The tensors, in the order that their bytes are written.
    tensors: Vec<Tensor>,
    origin: Origin<'a>,
}

enum Origin<'a> {
    /// A safetensors file, past its header.
    Stream(Input<'a>),
    /// A PyTorch file, which cannot be read in order, and the progress that it stands for.
    File(Weights, u64),
}

struct Tensor {
    name: String,
    shape: Vec<usize>,
    stored: Stored,
}

enum Stored {
    Floats(Dtype),
    /// A tensor whose bytes are copied unconverted.
    Bytes(Dtype, usize),
    At(TensorId),
}

impl<'a> Converted<'a> {
    pub fn of_safetensors(mut input: Input<'a>, float: Float) -> Result<Self> {
        let mut length = [0; 8];
        input.fill(&mut length)?;
        let mut header = vec![0; u64::from_le_bytes(length).min(MAX_HEADER_BYTES) as usize];
        input.fill(&mut header)?;
        let metadata: Metadata =
            serde_json::from_slice(&header).map_err(|error| input.failed(error))?;
        let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
        tensors.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
        let tensors = tensors.into_iter().map(|(name, info)| {
            let stored = match info.dtype {
                Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16 => Stored::Floats(info.dtype),
                other => Stored::Bytes(other, info.data_offsets.1 - info.data_offsets.0),
            };
            Tensor { name, shape: info.shape.clone(), stored }
        });
        Ok(Self { float, tensors: tensors.collect(), origin: Origin::Stream(input) })
    }

    /// Of a tensor that has several names, one copy is kept if the model ties those names.
    pub fn of_pytorch(weights: Weights, progress: u64, float: Float, config: &Value) -> Self {
        let program = models::describe(config).ok().map(|model| model.program);
        let wanted: Vec<_> = program.iter().flat_map(|program| program.tensors()).collect();
        let wanted: Vec<HashSet<_>> =
            wanted.iter().map(|it| it.names.iter().map(String::as_str).collect()).collect();
        let is_copy = |name: &str, first: &str| {
            program.is_some()
                && wanted.iter().all(|names| !names.contains(name) || names.contains(first))
        };
        let (floats, others): (Vec<_>, Vec<_>) =
            weights.list().into_iter().partition(|it| it.is_float);
        if !others.is_empty() {
            let names = store::some_of(others.iter().map(|tensor| tensor.name));
            tracing::warn!("tensors that hold no floats are left out: {names}");
        }
        let floats =
            floats.iter().filter(|it| !it.same_as.is_some_and(|first| is_copy(it.name, first)));
        let tensors = floats.map(|it| Tensor {
            name: it.name.into(),
            shape: it.shape.into(),
            stored: Stored::At(it.id),
        });
        Self { float, tensors: tensors.collect(), origin: Origin::File(weights, progress) }
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.iter().map(|tensor| &tensor.name)
    }

    /// The file's start, and the bytes of tensors that follow it.
    pub fn header(&self) -> (Vec<u8>, u64) {
        let (float, width) = match self.float {
            Float::Float32 => (Dtype::F32, 4),
            Float::Bfloat16 => (Dtype::BF16, 2),
            Float::Float16 => (Dtype::F16, 2),
        };
        let mut entries = Map::new();
        let mut end = 0;
        entries.insert("__metadata__".into(), json!({"format": "pt"}));
        for Tensor { name, shape, stored } in &self.tensors {
            let (dtype, bytes) = match *stored {
                Stored::Bytes(dtype, bytes) => (dtype, bytes),
                _ => (float, shape.iter().product::<usize>().saturating_mul(width)),
            };
            let offsets = [end, bytes.saturating_add(end)];
            entries.insert(
                name.clone(),
                json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}),
            );
            end = offsets[1];
        }
        let mut text = Value::Object(entries).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        ([&(text.len() as u64).to_le_bytes()[..], &text].concat(), end as u64)
    }

    /// Writes what follows the header.
    pub fn write(&mut self, output: &mut dyn Write, watch: &Watch) -> Result<()> {
        let total: u128 =
            self.tensors.iter().map(|it| it.shape.iter().product::<usize>() as u128).sum();
        let mut floats = vec![0.0; CHUNK_ELEMENTS];
        let mut scratch = vec![0; CHUNK_ELEMENTS];
        for Tensor { name, shape, stored } in &self.tensors {
            if let (Stored::Bytes(_, bytes), Origin::Stream(input)) = (stored, &mut self.origin) {
                input.copy(*bytes as u64, output)?;
                continue;
            }
            let elements = shape.iter().product();
            for start in (0..elements).step_by(CHUNK_ELEMENTS) {
                let floats = &mut floats[..CHUNK_ELEMENTS.min(elements - start)];
                match (stored, &mut self.origin) {
                    (Stored::Floats(dtype), Origin::Stream(input)) => {
                        widen(input, *dtype, &mut scratch, floats)?
                    }
                    (Stored::At(id), Origin::File(weights, progress)) => {
                        watch.pass((*progress as u128 * floats.len() as u128 / total) as u64)?;
                        weights.read(*id, start, floats)?;
                    }
                    _ => unreachable!("tensors are listed by their origin"),
                }
                output.write_all(narrow(name, floats, self.float, &mut scratch)?)?;
            }
        }
        Ok(())
    }
}

fn widen(input: &mut Input, dtype: Dtype, scratch: &mut [u64], floats: &mut [f32]) -> Result<()> {
    if dtype == Dtype::F32 {
        return input.fill(bytemuck::cast_slice_mut(floats));
    }
    let stored = &mut bytemuck::cast_slice_mut(scratch)[..floats.len() * dtype.bitsize() / 8];
    input.fill(stored)?;
    match dtype {
        Dtype::F16 => bytemuck::cast_slice::<u8, f16>(stored).convert_to_f32_slice(floats),
        Dtype::BF16 => bytemuck::cast_slice::<u8, bf16>(stored).convert_to_f32_slice(floats),
        _ => {
            let doubles = bytemuck::cast_slice::<u8, f64>(stored);
            floats.iter_mut().zip(doubles).for_each(|(float, &double)| *float = double as f32);
        }
    }
    Ok(())
}

/// Rounds to the nearest, and to even on a tie, as PyTorch does.
fn narrow<'a>(
    name: &str,
    floats: &'a [f32],
    to: Float,
    scratch: &'a mut [u64],
) -> Result<&'a [u8]> {
    let bits = &mut bytemuck::cast_slice_mut::<u64, u16>(scratch)[..floats.len()];
    match to {
        Float::Float32 => return Ok(bytemuck::cast_slice(floats)),
        Float::Bfloat16 => {
            bytemuck::cast_slice_mut::<u16, bf16>(bits).convert_from_f32_slice(floats)
        }
        Float::Float16 => {
            let halves = bytemuck::cast_slice_mut::<u16, f16>(bits);
            halves.convert_from_f32_slice(floats);
            let overflows = |(half, float): &(&f16, &f32)| half.is_infinite() && float.is_finite();
            if let Some((_, value)) = halves.iter().zip(floats).find(overflows) {
                return Err(Error::Failed(format!(
                    "tensor {name} holds {value}, and float16 ends at {}; use --dtype bfloat16",
                    f16::MAX
                )));
            }
        }
    }
    Ok(bytemuck::cast_slice(bits))
}
