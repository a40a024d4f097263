//! What is deployed: whether it can be served and fits, and how it reaches the container.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};
use aws::{Bucket, Url};
use handler::{Files, Serving};
use plan::{Instance, Plan};
use ship::{Bundle, Output, Packing};
use store::{Depth, Progress, Repository, Source};

use crate::commands::check::{Examined, examine};
use crate::commands::{Invocation, pack, plan as planner, serve};
use crate::failure::DoesNotFit;
use crate::logs;
use crate::model::ModelSettings;
use crate::models_file::ModelsFile;
use crate::settings::Usage;

const UPLOAD_CONNECTIONS: usize = 8;
const MOST_OBJECTS: usize = 100_000;

pub struct Subject {
    pub model_settings: ModelSettings,
    pub place: Place,
    /// `ID@COMMIT` of an adapter's base, if that is on the Hub.
    pub base: Option<String>,
    /// `--lora-adapters` with the commit of each, if all are on the Hub.
    pub adapters: Option<String>,
    /// `ID@COMMIT` of `--draft-model`, if that is on the Hub.
    pub draft: Option<String>,
    pub serving: Serving,
    /// The plan for the instance. `None` for a model that Python loads.
    pub plan: Option<Plan>,
    /// Roughly the size of the model's files.
    pub bytes: Option<u64>,
    /// What tells this state of the files from another, if they are packed here and that is known.
    pub stamps: Option<Vec<String>>,
    /// Set for the models of `--models`. `serving` and `plan` are then those of the most demanding.
    pub models: Option<ModelsFile>,
}

pub enum Place {
    Hub {
        commit: String,
    },
    /// Files that are packed here. An adapter's and its base's may come from anywhere.
    Folder,
    Archive,
    S3(Url),
}

impl Subject {
    /// Fails on a model that does not fit, or with `checks`, that `plimsoll check` would refuse.
    pub fn new(invocation: &Invocation, instance: &Instance, checks: bool) -> Result<Self> {
        let settings = invocation.settings()?;
        if let Some(file) = ModelsFile::find(&settings, &invocation.given, Depth::Outline)? {
            return super::joint::subject(file, invocation, instance, checks);
        }
        let model_settings = ModelSettings::for_any_machine(&settings, &invocation.given)?;
        refuse_outside_handler(&model_settings.python)?;
        let model = &model_settings.source.model;
        let is_packed = model.starts_with("s3://") || Path::new(model).is_file();
        // An archive shows its handler only when it is read to its end, which is done once.
        let (repository, serving) = if is_packed && checks {
            let Examined { repository, serving, .. } = check(invocation, &model_settings)?;
            (repository, serving.context("nothing would serve the model")?)
        } else {
            let files = Files(planner::open(&model_settings.source)?);
            let serving = Serving::of(&files, &model_settings.python, &model_settings.tasks)?;
            (Some(files.0), serving)
        };
        let (mut place, stored) = locate(model, repository.as_ref())?;
        let named = model_settings.tasks.adapters.open_named(Depth::Outline)?;
        let pinned = |(name, it): &(String, Repository)| Some(format!("{name}={}", it.version()?));
        let adapters: Option<Vec<_>> = named.iter().map(pinned).collect();
        let draft = model_settings.draft.open_named(Depth::Config)?;
        if adapters.is_none() || draft.as_ref().is_some_and(|it| it.version().is_none()) {
            place = Place::Folder;
        }
        let stamps = (repository.as_ref().filter(|_| matches!(place, Place::Folder)))
            .and_then(|it| super::version::stamps(it, &named, draft.as_ref()));
        let adapters = adapters.filter(|it| !it.is_empty()).map(|it| it.join(","));
        let draft = draft.and_then(|it| it.version());
        let base = repository.as_ref().and_then(|it| it.parts()?.1.version());
        let checks = checks && !is_packed && is_cheap_to_check(repository.as_ref());

        if !serving.is_planned() && !invocation.matches.get_flag("force") {
            super::unplanned::check(
                &invocation.settings()?,
                &serving,
                repository.as_ref(),
                stored,
                instance,
            )?;
        }

        let repository = repository.filter(|_| serving.is_planned());
        let bytes = repository.as_ref().map(|it| weight_bytes(it, &model_settings.tasks));
        let bytes = bytes.transpose()?.max(stored);
        let plan = repository.map(|it| planner::for_outline(invocation, it, Some(instance)));
        let plan = plan.transpose()?;
        match &plan {
            Some(plan) => logs::show_plan(plan),
            None => tracing::warn!(
                "there is no plan, so nothing says that it fits {}: {serving}",
                instance.name
            ),
        }
        if let Some(plan) = plan.as_ref().filter(|plan| !plan.fits) {
            return Err(DoesNotFit(plan.refusal()).into());
        }
        if checks {
            check(invocation, &model_settings)?;
        }
        Ok(Self {
            model_settings,
            place,
            base,
            adapters,
            draft,
            serving,
            plan,
            bytes,
            stamps,
            models: None,
        })
    }

    /// Whether the Hub, or `mirror`, serves it to a container that has no token. A saved login
    /// would hide that.
    pub fn is_public(&self, mirror: Option<&str>) -> Result<bool> {
        let empty = tempfile::tempdir()?;
        let cache = Some(empty.path().into());
        let draft = self.model_settings.draft.named();
        let sources = [&self.model_settings.source].into_iter().chain(draft);
        let mut sources =
            sources.map(|it| Source { token: None, cache: cache.clone(), ..it.clone() });
        let variables = |name: &str| match name {
            "HF_HUB_DISABLE_IMPLICIT_TOKEN" => Some("1".into()),
            "HF_ENDPOINT" => mirror.map(String::from),
            "TRANSFORMERS_CACHE" => None,
            _ => std::env::var(name).ok(),
        };
        let opened = sources.try_for_each(|it| Repository::open_with(&it, &variables).map(drop));
        Ok(opened.inspect_err(|cause| tracing::warn!("with no token: {cause}")).is_ok())
    }

    /// The files to upload. `None` for an archive, which goes as it is.
    pub fn package(&self, keep: Vec<String>) -> Result<Option<Bundle>> {
        let mut source = self.model_settings.source.clone();
        match &self.place {
            Place::Archive | Place::S3(_) => return Ok(None),
            Place::Hub { commit } => source.revision = Some(commit.clone()),
            Place::Folder => {}
        }
        source.base = self.base.clone().or(source.base);
        let trusts_remote_code = self.model_settings.python.trust_remote_code;
        // Had the container downloaded the model, it would not have run that handler either.
        let omits_handler = matches!(self.place, Place::Hub { .. })
            && !trusts_remote_code
            && self.serving.script.is_none();
        let adapters = self.model_settings.tasks.adapters.open_named(Depth::Whole)?;
        let draft = self.model_settings.draft.open_named(Depth::Whole)?;
        let packing = Packing {
            keep,
            trusts_remote_code,
            omits_handler,
            adapters,
            draft,
            ..Packing::default()
        };
        Ok(Some(match &self.models {
            Some(file) => pack::joint::bundle(file, &packing)?,
            None => pack::package(&source, &packing)?.into(),
        }))
    }

    /// Uploads the model. It leaves nothing at `url` if it fails, or `stop` is set.
    pub fn upload(&self, package: Option<Bundle>, url: &Url, stop: &AtomicBool) -> Result<()> {
        let Some(package) = package else {
            return copy(Path::new(&self.model_settings.source.model), url, stop);
        };
        let threads = engine::Options::default().threads()?;
        package.write(&Output::S3(url.clone()), false, threads, stop)?;
        Ok(())
    }
}

pub fn refuse_outside_handler(python: &handler::Settings) -> Result<(), Usage> {
    let is_path = |name: &&String| name.starts_with('/') || Path::new(name).is_file();
    match python.script.as_ref().filter(|_| !python.script_is_optional).filter(is_path) {
        Some(path) => Err(Usage(format!(
            "the handler {path} is on this machine only; put it in the model with `plimsoll \
             pack --code {path}`"
        ))),
        None => Ok(()),
    }
}

pub fn check(invocation: &Invocation, model_settings: &ModelSettings) -> Result<Examined> {
    let examined =
        examine(model_settings, &serve::config(&invocation.settings()?, &invocation.given)?);
    let model = &model_settings.source.model;
    let problems = &examined.report.problems;
    problems.iter().skip(1).for_each(|problem| tracing::error!("{problem}"));
    match problems.first() {
        Some(first) => bail!("{model} would not serve: {first}"),
        None => Ok(examined),
    }
}

/// The header of a Hub model's .bin file costs a download of all of it.
pub fn is_cheap_to_check(repository: Option<&Repository>) -> bool {
    let weights =
        repository.filter(|it| it.base().commit().is_some()).and_then(|it| it.weight_files().ok());
    let is_cheap =
        weights.is_none_or(|it| it.shards.iter().all(|name| name.ends_with(".safetensors")));
    if !is_cheap {
        tracing::warn!("its .bin files are not checked; `plimsoll check` would download them");
    }
    is_cheap
}

/// Finds where the model is, and its size unless it is on the Hub.
pub fn locate(model: &str, repository: Option<&Repository>) -> Result<(Place, Option<u64>)> {
    if repository.is_some_and(|it| it.parts().is_some() && it.version().is_none()) {
        return Ok((Place::Folder, None));
    }
    if let Some(commit) = repository.and_then(Repository::commit) {
        return Ok((Place::Hub { commit: commit.into() }, None));
    }
    let (place, bytes) = if model.starts_with("s3://") {
        let url: Url = model.parse()?;
        let bucket = Bucket::open(&url.bucket)?;
        match if url.is_folder() { None } else { bucket.head(&url.key)? } {
            Some(archive) => (Place::S3(url), archive.bytes),
            None => {
                let bytes = bucket.list(&url.key, MOST_OBJECTS)?.iter().map(|it| it.bytes).sum();
                (Place::S3(url.join("")), bytes)
            }
        }
    } else if Path::new(model).is_file() {
        (Place::Archive, std::fs::metadata(model)?.len())
    } else {
        // Spare copies of the weights are not uploaded.
        let weights = repository.and_then(|it| it.weight_files().ok());
        let names =
            weights.map_or_else(|| store::files_below(model.as_ref()), |it| Ok(it.shards))?;
        let size = |name| Path::new(model).join(name).metadata().map_or(0, |file| file.len());
        (Place::Folder, names.iter().map(size).sum())
    };
    Ok((place, Some(bytes)))
}

/// Roughly the size of the files of a model that the engine serves.
pub fn model_bytes(repository: &Repository, settings: &ModelSettings) -> Result<u64> {
    let (_, stored) = locate(&settings.source.model, Some(repository))?;
    Ok(weight_bytes(repository, &settings.tasks)?.max(stored.unwrap_or(0)))
}

/// The size of the weights, computed from the dtype that the configuration states.
pub fn weight_bytes(repository: &Repository, tasks: &tasks::Settings) -> Result<u64> {
    let config = repository.config();
    let model = models::describe_for(config, tasks.purpose(repository))?;
    let program = &model.program;
    // Scales and zero points add up to half a bit to each level.
    let of_matrices = program.matrices.iter().flat_map(|matrix| {
        let format = matrix.quantized.and_then(|it| it.format);
        matrix.tensors().map(move |tensor| (tensor, format.map(|it| it.bits() as f64 + 0.5)))
    });
    let mut sizes = BTreeMap::new();
    for (tensor, bits) in of_matrices.chain(program.tensors().map(|tensor| (tensor, None))) {
        let bytes = bits.map_or(model.float.bytes() as f64, |bits| bits / 8.0);
        sizes.entry(tensor.names.clone()).or_insert(tensor.elements() as f64 * bytes);
    }
    Ok(sizes.values().sum::<f64>() as u64)
}

/// An archive goes up as it is, since that is what was checked.
fn copy(path: &Path, url: &Url, stop: &AtomicBool) -> Result<()> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let bytes = file.metadata()?.len();
    let upload = Bucket::open(&url.bucket)?.upload(&url.key, bytes)?;
    let mut upload = upload.with_connections(UPLOAD_CONNECTIONS);
    let mut progress = Progress::start("uploading", &path.to_string_lossy(), Some(bytes), true);
    let mut file = progress.watch(file);
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut buffer)? {
        anyhow::ensure!(!stop.load(Ordering::Relaxed), "interrupted");
        upload.write_all(&buffer[..count])?;
    }
    Ok(upload.finish()?)
}
