//! A checkpoint's tensors, read by position straight from their files.
//!
//! Nothing is mapped or held, so reading adds nothing to the process's resident memory.

mod element;
mod fingerprint;
mod names;
mod pickle;
mod safetensors;
mod stored;
mod torch;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::repository::stays_inside;
use crate::whole::read_json;
use crate::{AdapterFiles, Repository, adapter};
use fingerprint::Fingerprint;
pub(crate) use names::unwrapped;
use stored::Stored;

/// The names of weight files, in transformers' order of preference. Each may instead be sharded,
/// under `NAME.index.json`.
const FILES: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];
const INDEX: &str = ".index.json";

/// The files that hold a model's weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    files: Vec<PathBuf>,
    /// One for each file, so that an engine that starts later cannot load other weights unnoticed.
    fingerprints: Vec<Fingerprint>,
    /// What is to be merged into them.
    adapter: Option<Box<AdapterFiles>>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The names of the files that hold a model's weights, in the one format that is used.
#[derive(Clone, Debug)]
pub struct WeightFiles {
    pub index: Option<String>,
    pub shards: Vec<String>,
}

impl WeightFiles {
    /// The files to look for, in order. `config.json` may name one.
    fn candidates(repository: &Repository) -> Vec<String> {
        if let Some(name) = repository.config()["transformers_weights"].as_str() {
            return vec![name.into()];
        }
        let mut names = Vec::from(FILES.map(String::from));
        let scheme = &repository.config()["quantization_config"];
        if scheme["quant_method"] == "gptq" {
            // AutoGPTQ has names of its own.
            let usual = format!("gptq_model-{}bit-{}g", scheme["bits"], scheme["group_size"]);
            let base = scheme["model_file_base_name"]
                .as_str()
                .filter(|it| stays_inside(it))
                .unwrap_or(&usual);
            names.extend(["safetensors", "bin"].map(|ending| format!("{base}.{ending}")));
        }
        names.into_iter().flat_map(|name| [name.clone(), name + INDEX]).collect()
    }

    pub(crate) fn exist(repository: &Repository) -> Result<bool> {
        for name in Self::candidates(repository) {
            if repository.has(&name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn find(repository: &Repository) -> Result<Self> {
        let candidates = Self::candidates(repository);
        for name in candidates.iter().cloned() {
            if !name.ends_with(INDEX) && repository.has(&name)? {
                return Ok(Self { index: None, shards: vec![name] });
            }
            if name.ends_with(INDEX)
                && let Some(path) = repository.file(&name)?
            {
                return Ok(Self { shards: shards(repository, &path)?, index: Some(name) });
            }
        }
        let [first, second] = FILES;
        Err(repository.lacks(match &candidates[..] {
            [named] => format!("weights in {named}, which `transformers_weights` names"),
            _ => format!("weights ({first}, {second}, or the {INDEX} of either)"),
        }))
    }
}

/// Opens a file of weights, and reads its header.
fn list(path: &Path) -> Result<(File, Vec<Stored>)> {
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    let length = file.metadata().map_err(|error| Error::file(path, error))?.len();
    let tensors = match path.extension() {
        Some(extension) if extension == "safetensors" => safetensors::list(&file, length),
        _ => torch::list(&file, length),
    };
    Ok((file, tensors.map_err(|problem| Error::damaged(path, problem))?))
}

/// The shards that an index names. It checks that all exist before the first download, which may
/// take an hour.
fn shards(repository: &Repository, index: &Path) -> Result<Vec<String>> {
    let shards: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    if shards.is_empty() {
        return Err(Error::file(index, "it names no shards"));
    }
    if let Some(shard) = shards.iter().find(|shard| !stays_inside(shard)) {
        return Err(Error::file(index, format!("{shard:?} lies outside the model's folder")));
    }
    let mut missing = Vec::new();
    for shard in &shards {
        if !repository.has(shard)? {
            missing.push(shard);
        }
    }
    if missing.is_empty() {
        return Ok(shards.into_iter().collect());
    }
    Err(Error::file(index, repository.lacks(format!("shard {}", crate::some_of(missing)))))
}

impl Checkpoint {
    pub(crate) fn fetch(repository: &Repository) -> Result<Self> {
        let adapter = repository.adapter()?.map(Box::new);
        let base = repository.base();
        let fetch = |name: &String| base.file(name)?.ok_or_else(|| base.lacks(name));
        let files = base.weight_files()?.shards.iter().map(fetch).collect::<Result<_>>()?;
        Ok(Self { adapter, ..Self::new(files)? })
    }

    /// The weights of a small module that has a folder of its own.
    pub fn of_module(repository: &Repository, folder: &str) -> Result<Self> {
        for name in FILES {
            if let Some(file) = repository.file(&format!("{folder}/{name}"))? {
                return Self::new(vec![file]);
            }
        }
        Err(repository.lacks(format!("weights in {folder} ({})", FILES.join(" or "))))
    }

    pub fn new(files: Vec<PathBuf>) -> Result<Self> {
        let fingerprints = files.iter().map(|path| {
            let read = File::open(path).and_then(|file| Fingerprint::of(&file));
            read.map_err(|error| Error::file(path, error))
        });
        Ok(Self { fingerprints: fingerprints.collect::<Result<_>>()?, files, adapter: None })
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    pub fn adapter(&self) -> Option<&AdapterFiles> {
        self.adapter.as_deref()
    }

    /// Reads every header, and checks that each file is long enough for its tensors.
    pub fn open(&self) -> Result<Weights> {
        let mut weights = Weights::default();
        for (path, fingerprint) in self.files.iter().zip(&self.fingerprints) {
            let (file, tensors) = list(path)?;
            for tensor in tensors {
                weights.ids.insert(names::unwrapped(&tensor.name), TensorId(weights.tensors.len()));
                weights.tensors.push((weights.shards.len(), tensor));
            }
            fingerprint.verify(path, &file)?;
            weights.shards.push(Shard { path: path.clone(), file });
        }
        Ok(weights)
    }
}

/// A tensor of the [`Weights`] that found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(usize);

/// An open checkpoint. Any number of threads may read it at once.
#[derive(Debug, Default)]
pub struct Weights {
    shards: Vec<Shard>,
    /// Every tensor, with the index of its shard.
    tensors: Vec<(usize, Stored)>,
    /// Each tensor's id, by its name without the prefixes of wrappers such as `torch.compile`.
    ids: BTreeMap<String, TensorId>,
}

#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: File,
}

/// A tensor as its file describes it.
#[derive(Debug)]
pub struct Listed<'a> {
    pub id: TensorId,
    pub name: &'a str,
    pub shape: &'a [usize],
    pub is_float: bool,
    /// An earlier tensor that is this very one, under another name.
    pub same_as: Option<&'a str>,
}

impl Weights {
    /// Every tensor, in the order of a PyTorch file.
    pub fn list(&self) -> Vec<Listed<'_>> {
        let mut listed = Vec::new();
        let mut firsts = HashMap::new();
        for (index, (shard, tensor)) in self.tensors.iter().enumerate() {
            let Stored { name, element, position, shape, strides } = tensor;
            let first = *firsts.entry((shard, position, shape, strides)).or_insert(name.as_str());
            let id = TensorId(index);
            let same_as = (first != name).then_some(first);
            listed.push(Listed { id, name, shape, is_float: element.is_ok(), same_as });
        }
        listed
    }

    /// The names that [`Self::find`] knows, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.ids.keys().map(String::as_str)
    }

    /// Fails if the model was saved with an adapter in it.
    pub fn refuse_adapter(&self) -> Result<()> {
        let Some((name, &id)) = self.ids.iter().find(|(name, _)| adapter::owns(name)) else {
            return Ok(());
        };
        let problem = format!("tensor {name} is of a PEFT adapter, but lies among its base's");
        Err(Error::file(&self.get(id).0.path, format!("{problem}; {}", adapter::MERGE)))
    }

    pub fn contains(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.ids.contains_key(name))
    }

    /// The first of `names` that the checkpoint has, whatever it holds.
    pub fn named(&self, names: &[String]) -> Option<TensorId> {
        names.iter().find_map(|name| self.ids.get(name)).copied()
    }

    pub fn shape(&self, tensor: TensorId) -> &[usize] {
        &self.get(tensor).1.shape
    }

    /// The first of `names` that the checkpoint has. It must hold floats of this shape.
    pub fn find(&self, names: &[String], shape: &[usize]) -> Result<TensorId> {
        let id = self.named(names).ok_or_else(|| self.missing(names, shape))?;
        let (shard, tensor) = self.get(id);
        let name = &tensor.name;
        let problem = if let Err(kind) = &tensor.element {
            format!("tensor {name} holds {kind}, not floats; {UNQUANTIZED}")
        } else if let Some(scale) = self.quantization_of(&names::unwrapped(name)) {
            format!("tensor {name} is quantized, with {scale}; {UNQUANTIZED}")
        } else if tensor.shape != shape {
            format!("tensor {name} has shape {:?}, but config.json implies {shape:?}", tensor.shape)
        } else {
            return Ok(id);
        };
        Err(Error::file(&shard.path, problem))
    }

    /// Fills `out` with the tensor's row-major elements from `start` on, as float32.
    pub fn read(&self, tensor: TensorId, start: usize, out: &mut [f32]) -> Result<()> {
        let (shard, stored) = self.get(tensor);
        stored
            .read(&shard.file, start, out)
            .map_err(|error| self.fault(tensor, format!("cannot be read: {error}")))
    }

    /// As safetensors spells it.
    pub fn dtype(&self, tensor: TensorId) -> &str {
        self.get(tensor).1.dtype()
    }

    pub fn bytes(&self, tensor: TensorId) -> usize {
        self.get(tensor).1.bytes()
    }

    /// Fills `out` with the tensor's bytes from `start` on, as they are stored.
    pub fn read_bytes(&self, tensor: TensorId, start: usize, out: &mut [u8]) -> Result<()> {
        let (shard, stored) = self.get(tensor);
        stored
            .read_bytes(&shard.file, start, out)
            .map_err(|error| self.fault(tensor, format!("cannot be read: {error}")))
    }

    /// An error that names the tensor and its file, and goes on with `problem`.
    pub fn fault(&self, tensor: TensorId, problem: impl Display) -> Error {
        let (shard, stored) = self.get(tensor);
        Error::file(&shard.path, format!("tensor {} {problem}", stored.name))
    }

    fn get(&self, id: TensorId) -> (&Shard, &Stored) {
        let (shard, tensor) = &self.tensors[id.0];
        (&self.shards[*shard], tensor)
    }

    /// The tensor, if any, that shows `name` to be quantized. Float8 weights that are read
    /// without their scales would give nonsense.
    fn quantization_of(&self, name: &str) -> Option<String> {
        let layer = name.strip_suffix("weight")?;
        let parts = ["weight_scale", "weight_scale_inv", "weight_packed", "qweight"];
        parts.iter().map(|part| format!("{layer}{part}")).find(|name| self.ids.contains_key(name))
    }

    fn missing(&self, names: &[String], shape: &[usize]) -> Error {
        let place = match &self.shards[..] {
            [] => "the checkpoint".into(),
            [only] => only.path.display().to_string(),
            [first, rest @ ..] => format!("{} and {} more", first.path.display(), rest.len()),
        };
        let prefix = |name: &String| {
            self.names()
                .find_map(|it| it.strip_suffix(name.as_str()).filter(|it| it.ends_with('.')))
        };
        let advice = if let Some(packed) = names.iter().find_map(|it| self.quantization_of(it)) {
            format!("it is quantized, as {packed}; {UNQUANTIZED}")
        } else if let Some(prefix) = names.iter().find_map(prefix) {
            format!(
                "it is there under the prefix `{prefix}`, so save the module of that name alone"
            )
        } else {
            "check that these weights belong with this config.json".into()
        };
        let names = names.join(" or ");
        Error::Model(format!("{place}: no tensor {names}, of shape {shape:?}; {advice}"))
    }
}

const UNQUANTIZED: &str =
    "config.json needs the `quantization_config` that these weights were saved with";
