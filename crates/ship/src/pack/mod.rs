//! A model as SageMaker wants it: plain files at the root, in one format of weights.

mod bundle;
mod choice;
mod contents;
mod convert;
mod gzip;
mod input;
mod inputs;
mod names;
mod output;
mod partial;
mod python;
mod sinks;
mod writers;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ir::Float;
use serde_json::{Value, json};
use store::{Checkpoint, Depth, Major, Repository, Source, WeightFiles};

use crate::{Error, Report, Result};
pub use bundle::Bundle;
pub(crate) use choice::choose;
use contents::Files;
use convert::Converted;
use input::{Input, Watch};
use inputs::Inputs;
pub use output::Output;
use python::HANDLERS;
use sinks::{Entry, Sink};
use writers::Named;

const CONFIG: &str = "config.json";
const ADAPTER: &str = "adapter_config.json";
const MODULES: &str = "modules.json";
/// Like one with a handler, a model that has one of these may keep its weights elsewhere than at its root, or have none.
const LAYOUTS: [&str; 2] = ["code", "model_index.json"];

/// What to pack, besides the model as it is.
#[derive(Clone, Debug, Default)]
pub struct Packing {
    /// Becomes `code/`, in place of the model's own. One file becomes `code/inference.py`.
    pub code: Option<PathBuf>,
    pub dtype: Option<Float>,
    /// Files and folders that would be left out.
    pub keep: Vec<String>,
    /// Whether Python that comes from the Hub is packed.
    pub trusts_remote_code: bool,
    /// Leaves out the model's own handler.
    pub omits_handler: bool,
    /// Adapters to serve beside the model. Each goes into `adapters/NAME/`.
    pub adapters: Vec<(String, Repository)>,
    /// A draft model, which goes into [`store::DRAFT_FOLDER`] as it is.
    pub draft: Option<Repository>,
}

/// A model that is ready to be written: its files have been chosen and their headers checked.
pub struct Package {
    repository: Repository,
    dtype: Option<Float>,
    /// Every file but the weights.
    files: Files,
    weights: Option<WeightFiles>,
    inputs: Inputs,
    /// The mode of the archive that the model came in.
    archive_mode: u32,
    bytes: u64,
}

impl Package {
    pub fn new(source: &Source, packing: &Packing) -> Result<Self> {
        // The Hub's weights are streamed later. An archive cannot be read in our order.
        let is_packed = |model: &str| model.starts_with("s3://") || Path::new(model).is_file();
        let depth = if is_packed(&source.model) { Depth::Whole } else { Depth::Outline };
        let mut repository = Repository::open_to(depth, source)?;
        if depth != Depth::Whole && is_packed(repository.base().name()) {
            repository = Repository::open_to(Depth::Whole, source)?;
        }
        let holds = |name: &&str| match repository.folder() {
            Some(folder) => folder.join(name).exists(),
            None => repository.has(name).unwrap_or(false),
        };
        // Such as sentence-transformers' static embeddings, or a router.
        let modules = repository.json(MODULES).ok().flatten().unwrap_or_default();
        let has_no_transformer =
            modules[0]["type"].as_str().is_some_and(|it| !it.ends_with(".Transformer"));
        let is_free = packing.dtype.is_none()
            && (packing.code.is_some()
                || has_no_transformer
                || LAYOUTS.iter().chain(&HANDLERS).any(holds));
        if !is_free {
            repository.require_config()?;
        }
        let is_optional = is_free && !repository.has_weights()?;
        let weights = (!is_optional).then(|| repository.weight_files()).transpose()?;
        if packing.dtype.is_some() && !repository.config()["quantization_config"].is_null() {
            let problem = "--dtype cannot convert a quantized checkpoint; leave it out";
            return Err(Error::Usage(problem.into()));
        }

        let mut files = contents::gather(&repository, weights.as_ref(), packing)?;
        contents::add_adapters(&packing.adapters, &mut files)?;
        packing.draft.iter().try_for_each(|draft| contents::add_draft(draft, &mut files))?;
        let archive = Path::new(&source.model).metadata().ok().filter(|it| it.is_file());
        let mut package = Self {
            repository,
            dtype: packing.dtype,
            files,
            weights,
            inputs: Inputs::default(),
            archive_mode: archive.map_or(u32::MAX, |it| it.permissions().mode()),
            bytes: 0,
        };
        package.inputs = package.find_inputs(packing)?;
        package.verify()?;
        package.bytes = package.names().map(|name| Ok(package.open(name)?.0)).sum::<Result<_>>()?;
        Ok(package)
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        let weights = self.weights.iter().flat_map(|it| it.index.iter().chain(&it.shards));
        self.files.keys().chain(weights)
    }

    fn find_inputs(&self, packing: &Packing) -> Result<Inputs> {
        let mut inputs = Inputs::default();
        let adapters = packing.adapters.iter().map(|(_, adapter)| adapter).chain(&packing.draft);
        for repository in [&self.repository, self.repository.base()].into_iter().chain(adapters) {
            let model = repository.name();
            if model.starts_with("s3://") {
                inputs.add_s3(&model.parse()?);
            } else if repository.commit().is_none() {
                inputs.add_root(model.as_ref());
            } else if let Some(first) =
                [ADAPTER, CONFIG, MODULES].iter().find_map(|it| repository.file(it).ok()?)
            {
                // The model's folder in the cache, which holds `snapshots/COMMIT/FILE`.
                inputs.add_root(first.ancestors().nth(3).unwrap_or(&first));
            }
            repository.folder().into_iter().for_each(|folder| inputs.add_root(folder));
        }
        packing.code.iter().for_each(|folder| inputs.add_root(folder));
        for name in self.names() {
            self.path(name).map_or(Ok(()), |path| inputs.add_file(name, &path))?;
        }
        Ok(inputs)
    }

    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    /// The total size of the files as they are, before any is converted or compressed.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Refuses what no container could load. Whether we can serve the rest is for `check` to say.
    fn verify(&self) -> Result<()> {
        let mut report = Report::default();
        report.pointers(self.files.values().flatten().map(PathBuf::as_path));
        if let Some((name, path)) = self.handler()? {
            report.handler("python3", name, &path);
        }
        if let Some(weights) = &self.weights {
            // The headers of the Hub's .bin files would cost a second download.
            let is_cheap = |name: &&String| {
                self.repository.base().folder().is_some() || name.ends_with(".safetensors")
            };
            report.shards(&self.repository, weights.shards.iter().filter(is_cheap));
        }
        report.notes.iter().for_each(|note| tracing::warn!("{note}"));
        match report.problems.first() {
            Some(problem) => Err(Error::Failed(self.repository.rename_in(&problem.to_string()))),
            None => Ok(()),
        }
    }

    /// The handler that runs if no setting names another, and where it is on this machine.
    fn handler(&self) -> Result<Option<(&'static str, PathBuf)>> {
        let Some(name) = HANDLERS.into_iter().find(|&name| self.files.contains_key(name)) else {
            return Ok(None);
        };
        let path = match self.path(name) {
            Some(path) => Some(path),
            None => self.repository.file(name)?,
        };
        let text = || contents::text(&self.repository, path.as_deref(), name);
        let is_handler = python::is_handler(name, text);
        Ok(path.filter(|_| is_handler).map(|path| (name, path)))
    }

    fn add_to(&self, sink: &mut dyn Sink, watch: &Watch) -> Result<()> {
        // Weights go last, so that `plan` need not read them.
        for name in self.files.keys() {
            let is_config = name.strip_prefix(self.weights_folder()) == Some(CONFIG);
            match is_config.then(|| self.changed_config(name)).transpose()?.flatten() {
                Some(config) => {
                    watch.pass(self.open(name)?.0)?;
                    add_json(sink, self.entry(name, 0), &config)?;
                }
                None => self.copy(name, sink, watch)?,
            }
        }
        match (&self.weights, self.dtype) {
            (Some(weights), Some(float)) => self.convert(weights, float, sink, watch),
            (Some(weights), None) => {
                let mut names = weights.index.iter().chain(&weights.shards);
                names.try_for_each(|name| self.copy(name, sink, watch))
            }
            (None, _) => Ok(()),
        }
    }

    /// Where a file is on this machine, unless it is the Hub's.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let of_weights = || Some(self.repository.base().folder()?.join(name));
        self.files.get(name).cloned().unwrap_or_else(of_weights)
    }

    fn entry<'a>(&self, name: &'a str, bytes: u64) -> Entry<'a> {
        let file = self.path(name).and_then(|path| path.metadata().ok());
        let mode = file.map_or(0o644, |file| file.permissions().mode());
        // Some file systems mark every file as executable.
        let is_program = name.starts_with("code/") && mode & 0o100 != 0;
        Entry { name, bytes, is_program, readers: mode & self.archive_mode & 0o044 }
    }

    fn open(&self, name: &str) -> Result<(u64, Box<dyn Read + '_>)> {
        let cannot =
            |cause: &dyn std::fmt::Display| Error::Failed(format!("cannot read {name}: {cause}"));
        let Some(path) = self.path(name) else {
            let own = if name == CONFIG { None } else { self.repository.stream(name)? };
            let found = own.map_or_else(|| self.repository.base().stream(name), |it| Ok(Some(it)));
            return found?.ok_or_else(|| cannot(&"it has gone"));
        };
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (bytes, file) = opened.map_err(|error| cannot(&error))?;
        Ok((bytes, Box::new(file)))
    }

    fn copy(&self, name: &str, sink: &mut dyn Sink, watch: &Watch) -> Result<()> {
        let (bytes, reader) = self.open(name)?;
        let mut input = Input { name, reader, watch };
        sink.add(self.entry(name, bytes), &mut |output| input.copy(bytes, output))
    }

    /// The folder of the weights, ending in `/`. Empty for the root.
    fn weights_folder(&self) -> &str {
        let first = self.weights.iter().flat_map(|it| it.index.iter().chain(&it.shards)).next();
        first.map_or("", |name| names::split(name).0)
    }

    /// The configuration, if it needs another dtype, or the labels that lay beside an adapter.
    fn changed_config(&self, name: &str) -> Result<Option<Value>> {
        let beside = self.repository.parts().map(|(adapter, _)| adapter.json(CONFIG));
        let beside = beside.transpose()?.flatten();
        if self.dtype.is_none() && beside.is_none() {
            return Ok(None);
        }
        let config = self.repository.base().json(name)?.unwrap_or_default();
        let mut config = store::with_labels(config, &beside.unwrap_or_default());
        if let Some(float) = self.dtype
            && !set_dtype(&mut config, float)
        {
            let is_newer = self.repository.saved_by() == Major::Five;
            config[if is_newer { "dtype" } else { "torch_dtype" }] = float.to_string().into();
        }
        Ok(Some(config))
    }

    fn convert(
        &self,
        weights: &WeightFiles,
        float: Float,
        sink: &mut dyn Sink,
        watch: &Watch,
    ) -> Result<()> {
        let folder = self.weights_folder();
        let mut map = BTreeMap::new();
        let mut total = 0;
        for (shard, number) in weights.shards.iter().zip(1..) {
            let name = &match weights.index {
                Some(_) => format!("model-{number:05}-of-{:05}.safetensors", weights.shards.len()),
                None => "model.safetensors".into(),
            };
            let mut converted = self.converted(shard, float, watch)?;
            let (header, bytes) = converted.header();
            map.extend(converted.names().map(|tensor| (tensor.clone(), name.clone())));
            total += bytes;
            let name = &format!("{folder}{name}");
            let entry = Entry { name, ..self.entry(shard, header.len() as u64 + bytes) };
            sink.add(entry, &mut |output| {
                output.write_all(&header)?;
                converted.write(output, watch)
            })?;
        }
        let index = json!({"metadata": {"total_size": total}, "weight_map": map});
        weights.index.iter().try_for_each(|old| {
            let name = &format!("{folder}model.safetensors.index.json");
            add_json(sink, Entry { name, ..self.entry(old, 0) }, &index)
        })
    }

    fn converted<'a>(
        &'a self,
        name: &'a str,
        float: Float,
        watch: &'a Watch,
    ) -> Result<Converted<'a>> {
        let (bytes, reader) = self.open(name)?;
        let mut input = Input { name, reader, watch };
        if name.ends_with(".safetensors") {
            return Converted::of_safetensors(input, float);
        }
        let (weights, progress) = if let Some(folder) = self.repository.base().folder() {
            (Checkpoint::new(vec![folder.join(name)])?.open()?, bytes)
        } else {
            // One shard at a time. The temporary file is unlinked once it is open.
            let copy = tempfile::NamedTempFile::with_suffix(".bin")?;
            input.copy(bytes, &mut Named(copy.as_file(), copy.path()))?;
            (Checkpoint::new(vec![copy.path().into()])?.open()?, 0)
        };
        Ok(Converted::of_pytorch(weights, progress, float, self.repository.base().config()))
    }
}

/// Changes each key for the dtype that a configuration or those within it have. False if it has
/// none itself.
fn set_dtype(config: &mut Value, float: Float) -> bool {
    let mut has_key = false;
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        if key == "dtype" || key == "torch_dtype" {
            *value = float.to_string().into();
            has_key = true;
        } else if value["model_type"].is_string() {
            set_dtype(value, float);
        }
    }
    has_key
}

fn add_json(sink: &mut dyn Sink, entry: Entry, json: &Value) -> Result<()> {
    let text = format!("{json:#}\n");
    let entry = Entry { bytes: text.len() as u64, ..entry };
    sink.add(entry, &mut |output| Ok(output.write_all(text.as_bytes())?))
}
