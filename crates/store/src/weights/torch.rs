//! Lists the tensors of a file written by `torch.save`.
//!
//! A pickle describes each tensor as a view of a storage. The storages lie in the file
//! uncompressed: as zip entries since PyTorch 1.6, and one after another before that. The
//! pytorch-reader crate is not used, because it can only read a tensor whole.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use zip::{CompressionMethod, ZipArchive};

use super::element::Element;
use super::pickle::{Id, Pickle, Value};
use super::stored::Stored;

const MAX_AXES: usize = 16;
const MAX_TENSORS: usize = 100_000;
const MAX_NAME_BYTES: usize = 1024;
const BIG_ENDIAN: &str = "it was written on a big-endian machine";

/// The bytes of the file that each storage takes, by key.
type Storages = HashMap<String, Range<u64>>;

pub fn list(file: &File, length: u64) -> Result<Vec<Stored>, String> {
    let mut magic = [0; 2];
    let contents = file.read_exact_at(&mut magic, 0).and_then(|()| match magic {
        [b'P', b'K'] => read_zip(file),
        [0x80, _] => read_legacy(file),
        _ => Err(io::Error::other("not a PyTorch checkpoint")),
    });
    let (pickle, storages) = contents.map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => format!("the file is truncated: it has {length} bytes"),
        _ => error.to_string(),
    })?;
    if let Some(needed) = storages.values().map(|bytes| bytes.end).max().filter(|&n| n > length) {
        return Err(format!("the file is truncated: it has {length} bytes and needs {needed}"));
    }
    let views = views(&pickle).map_err(|error| error.to_string())?;
    let stored = views.into_iter().map(|(name, view)| {
        let stored = storages.get(view.key).and_then(|bytes| view.locate(name, bytes));
        stored.ok_or_else(|| format!("tensor {name} lies outside the data that the file holds"))
    });
    stored.collect()
}

fn read_zip(file: &File) -> io::Result<(Pickle, Storages)> {
    let mut archive = ZipArchive::new(BufReader::new(file))
        .map_err(|error| io::Error::other(format!("the file is truncated or damaged: {error}")))?;
    let mut pickle = None;
    let mut storages = Storages::new();
    for index in 0..archive.len() {
        let mut entry = archive.by_index_raw(index)?;
        let path = entry.name()?.into_owned();
        // Everything is under one folder, whose name varies.
        let Some((_, name)) = path.split_once('/').filter(|_| !entry.is_dir()) else { continue };
        let start = entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored);
        let start = start.ok_or_else(|| {
            io::Error::other(format!("{path} is compressed; load and save it again with PyTorch"))
        })?;
        if let Some(key) = name.strip_prefix("data/") {
            storages.insert(key.into(), start..start.saturating_add(entry.size()));
        } else if name == "data.pkl" && pickle.is_none() {
            pickle = Some(Pickle::read(&mut BufReader::new(entry))?);
        } else if name == "byteorder" && io::read_to_string(entry.by_ref().take(3))? == "big" {
            return Err(io::Error::other(BIG_ENDIAN));
        }
    }
    let pickle = pickle.ok_or_else(|| io::Error::other("not a PyTorch checkpoint: no data.pkl"))?;
    Ok((pickle, storages))
}

/// Five pickles (a magic number, a version, the machine, the tensors, the storages' keys), and
/// then each storage, after its count of elements.
fn read_legacy(file: &File) -> io::Result<(Pickle, Storages)> {
    let mut input = BufReader::new(file);
    let mut next = || Pickle::read(&mut input);
    next()?;
    next()?;
    if is_big_endian(&next()?) {
        return Err(io::Error::other(BIG_ENDIAN));
    }
    let pickle = next()?;
    let keys = next()?;
    let widths: HashMap<_, _> =
        views(&pickle)?.into_iter().map(|(_, view)| (view.key, view.kind.bytes)).collect();
    let mut position = input.stream_position()?;
    let mut storages = Storages::new();
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let (key, width) = keys
            .text(key)
            .and_then(|key| widths.get_key_value(key))
            .ok_or_else(|| io::Error::other("it holds data that belongs to no named tensor"))?;
        let mut count = [0; 8];
        file.read_exact_at(&mut count, position)?;
        let start = position + 8;
        position = start.saturating_add(u64::from_le_bytes(count).saturating_mul(*width as u64));
        storages.insert(key.to_string(), start..position);
    }
    Ok((pickle, storages))
}

fn is_big_endian(machine: &Pickle) -> bool {
    let mut facts = machine.entries(machine.root).into_iter().flatten();
    facts.any(|(key, value)| key == "little_endian" && machine.size(value) == Some(0))
}

/// The tensors of a state dictionary. Entries of other kinds are passed over.
fn views(pickle: &Pickle) -> io::Result<Vec<(&str, View<'_>)>> {
    let entries = pickle.entries(pickle.root).ok_or_else(|| {
        io::Error::other("it holds no dictionary of tensors; save the model with save_pretrained")
    })?;
    let mut views = Vec::new();
    for (name, value) in entries {
        let Some((function, arguments)) = unwrap_parameter(pickle, value) else { continue };
        if !function.starts_with("torch._utils._rebuild_") {
            continue;
        }
        if views.len() == MAX_TENSORS || name.len() > MAX_NAME_BYTES {
            return Err(io::Error::other(format!(
                "the limits are {MAX_TENSORS} tensors, and {MAX_NAME_BYTES} bytes for a name"
            )));
        }
        let view = View::new(pickle, function, arguments).ok_or_else(|| {
            io::Error::other(format!(
                "tensor {name} is quantized, sparse or malformed ({function})"
            ))
        })?;
        views.push((name, view));
    }
    Ok(views)
}

/// The call that makes a tensor, looking through an `nn.Parameter` around it.
fn unwrap_parameter(pickle: &Pickle, value: Id) -> Option<(&str, &[Id])> {
    match pickle.call(value)? {
        (function, [tensor, ..]) if function.starts_with("torch._utils._rebuild_parameter") => {
            pickle.call(*tensor)
        }
        call => Some(call),
    }
}

struct View<'a> {
    key: &'a str,
    kind: Kind,
    /// The view's offset in its storage, in elements.
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn new(pickle: &'a Pickle, function: &str, arguments: &[Id]) -> Option<Self> {
        let [storage, offset, shape, strides, rest @ ..] = arguments else { return None };
        let Value::Persistent(storage) = pickle.get(*storage) else { return None };
        let [_, class, key, ..] = pickle.sequence(*storage)? else { return None };
        let kind = match function.strip_prefix("torch._utils._rebuild_tensor")? {
            "" | "_v2" => class,
            "_v3" => rest.get(2)?,
            _ => return None,
        };
        let sizes = |id: &Id| -> Option<Vec<usize>> {
            let items = pickle.sequence(*id).filter(|items| items.len() <= MAX_AXES)?;
            items.iter().map(|&item| pickle.size(item)).collect()
        };
        let shape = sizes(shape)?;
        let strides = sizes(strides)?;
        // Every tensor could name one long text, which would be searched or hashed for each.
        let name = |id: &Id| pickle.text(*id).filter(|text| text.len() <= MAX_NAME_BYTES);
        let key = name(key)?;
        let kind = Kind::new(name(kind)?)?;
        let offset = pickle.size(*offset)?;
        (shape.len() == strides.len()).then_some(Self { key, kind, offset, shape, strides })
    }

    /// Where the view lies in the file. `None` if it reaches beyond `storage`.
    fn locate(self, name: &str, storage: &Range<u64>) -> Option<Stored> {
        // An axis of size 0 must not hide that the others' product overflows.
        self.shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)))?;
        let mut elements = 1usize;
        let mut last = self.offset;
        let mut row_major = true;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            row_major &= size == 1 || stride == elements;
            elements *= size;
            last = last.checked_add(size.saturating_sub(1).checked_mul(stride)?)?;
        }
        let held = (storage.end - storage.start) / self.kind.bytes as u64;
        if elements > 0 && last as u64 >= held {
            return None;
        }
        Some(Stored {
            name: name.into(),
            element: self.kind.element.map_err(String::from),
            position: storage.start + (self.offset as u64).min(held) * self.kind.bytes as u64,
            shape: self.shape,
            strides: (!row_major && elements > 0).then_some(self.strides),
        })
    }
}

struct Kind {
    element: Result<Element, &'static str>,
    bytes: usize,
}

impl Kind {
    /// Reads the element type from the name of a storage class or, for the newer types that have
    /// none, of a dtype.
    fn new(name: &str) -> Option<Self> {
        let float = |element: Element| Self { element: Ok(element), bytes: element.bytes() };
        let other = |name, bytes| Self { element: Err(name), bytes };
        Some(match name.rsplit('.').next()? {
            "DoubleStorage" => float(Element::F64),
            "FloatStorage" => float(Element::F32),
            "HalfStorage" => float(Element::F16),
            "BFloat16Storage" => float(Element::Bf16),
            "float8_e5m2" => float(Element::F8E5M2),
            "float8_e4m3fn" => float(Element::F8E4M3),
            "LongStorage" => other("I64", 8),
            "IntStorage" => other("I32", 4),
            "ShortStorage" => other("I16", 2),
            "CharStorage" => other("I8", 1),
            "ByteStorage" => other("U8", 1),
            "BoolStorage" => other("BOOL", 1),
            "ComplexFloatStorage" => other("C64", 8),
            _ => return None,
        })
    }
}
