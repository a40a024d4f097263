//! Starting a worker: install the requirements, import the script, and load the model.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use store::Checkpoint;
use tasks::Service;
use tempfile::TempDir;

use crate::process::Process;
use crate::template::Template;
use crate::wire::{FromWorker, ToWorker};
use crate::{Files, Handler, Script, Settings, StartError, probe, trust};

const MOST_WORKERS: usize = 256;

/// What the hooks get as their `model`.
#[derive(Clone)]
pub enum Backing {
    Engine(Service),
    Script,
    Fallback { task: String },
}

/// A worker that has imported its script, if there is one, and waits for a model.
pub struct Imported {
    launch: Launch,
    process: Process,
    /// The script's modules.
    code: Vec<PathBuf>,
    /// All other files of a model in a local folder, by name. Those of a Hub's commit never change.
    data: Vec<(String, PathBuf)>,
}

/// All that it takes to start a worker, any number of times.
pub(crate) struct Launch {
    pub settings: Settings,
    pub script: Option<Script>,
    pub template: Option<Template>,
    /// The files that the first workers loaded, which a later one must find the same.
    loaded: Option<Checkpoint>,
    order: Value,
    /// Holds what `requirements.txt` asked for.
    environment: Option<TempDir>,
}

impl Imported {
    /// A script must have been [downloaded](Files::download). `purpose` says why Python is needed,
    /// should there be none.
    pub async fn start(
        files: &Files,
        script: Option<Script>,
        settings: Settings,
        purpose: &str,
    ) -> Result<Self, StartError> {
        if settings.workers > MOST_WORKERS {
            let problem = format!("--handler-workers is {}", settings.workers);
            return Err(StartError::Setting(format!("{problem}, but the most is {MOST_WORKERS}")));
        }
        let folder = files.folder();
        let listing = Script::requirements(script.as_ref());
        let requirements = folder.join(listing);
        let order = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "model_name": files.commit().map_or("model".into(), |_| files.name().replace('/', "__")),
            "model_dir": folder.to_string_lossy(),
            "transformer_dir": folder.join(files.0.subfolder()).to_string_lossy(),
            "script": script.as_ref().map(|script| script.path(files).display().to_string()),
            "has_own_model": script.as_ref().is_some_and(|script| script.loader().is_some()),
            "saved_by": probe::saved_by(files),
            "trust_remote_code": settings.trust_remote_code,
            "allow_urls": settings.allow_urls,
            "allow_paths": settings.allow_paths,
            "parameters": settings.parameters,
            "dtype": settings.dtype,
        });
        let mut launch =
            Launch { settings, script, template: None, loaded: None, order, environment: None };
        let started = async {
            if files.commit().is_some() && files.0.has(listing).unwrap_or(false) {
                tracing::warn!("the requirements.txt of a Hub download is not installed");
            } else if files.commit().is_none() && requirements.is_file() {
                launch.environment = Some(launch.install(&requirements).await?);
            }
            launch.import(0).await
        };
        let (process, hooks) = started.await.map_err(|error| match error {
            // The one setting that can be wrong here is the interpreter.
            StartError::Setting(problem) => StartError::Failed(format!("{problem}; {purpose}")),
            error => error,
        })?;
        launch.script.iter_mut().for_each(|script| script.hooks.clone_from(&hooks));
        // A folder that is too large to list can still be served.
        let code = launch.script.as_ref().and_then(|script| script.modules(files).ok());
        let data = files.local().unwrap_or_default();
        Ok(Self { launch, process, code: code.unwrap_or_default(), data })
    }

    /// Fails if this Python could not load the model for the fallback. No weight is needed.
    pub async fn probe(&mut self, files: &Files, task: &str) -> Result<(), StartError> {
        let own_module = trust::own_module(files, task)?;
        let outcome = self.process.ask(ToWorker::Probe { task, own_module }).await;
        outcome.map(drop).map_err(|error| error.during("the fallback cannot load the model"))
    }

    /// With the hooks that it turned out to define.
    pub fn script(&self) -> Option<&Script> {
        self.launch.script.as_ref()
    }

    /// What the first workers will have taken by the time that they have imported the script, and
    /// what is set aside for more.
    pub fn resident_bytes(&self) -> usize {
        let Settings { workers, spare_bytes, .. } = self.launch.settings;
        let may_grow = self.script().is_some_and(|script| script.loader().is_none());
        let each = engine::os::resident_bytes(self.process.life.id).unwrap_or(0);
        workers * each + if may_grow { spare_bytes } else { 0 }
    }

    /// Returns when every worker can answer.
    pub async fn load(self, backing: Backing) -> Result<Handler, StartError> {
        let Self { mut launch, mut process, code, data } = self;
        let mut processes = Vec::new();
        if launch.grows(&backing) && is_forkable(&mut process).await? {
            launch.template = Some(Template::new(process));
        } else {
            launch.load(&mut process, &backing).await?;
            processes.push(process);
        }
        // One at a time, since loading takes more memory than a model keeps.
        for worker in processes.len()..launch.settings.workers {
            processes.push(launch.start(worker, &backing).await?);
        }
        // Only now, since a `model_fn` may write files.
        let data =
            data.into_iter().filter(|(name, _)| backing.may_load(name)).map(|(_, path)| path);
        let loaded = Checkpoint::new(data.chain(code).filter(|path| path.is_file()).collect())?;
        loaded.take_checksums();
        launch.loaded = Some(loaded);
        Ok(Handler::new(launch, backing, processes))
    }
}

impl Backing {
    /// Whether a file of the model decides what Python answers. The engine watches its own.
    fn may_load(&self, name: &str) -> bool {
        const WEIGHTS: &[&str] = &[".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx"];
        const SETTINGS: &[&str] = &[".json", ".jinja", ".model", ".spm", "merges.txt", "vocab.txt"];
        let is = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
        match self {
            Self::Engine(_) => false,
            // A trainer keeps replacing these.
            _ if name.starts_with("checkpoint-") => false,
            Self::Script => is(WEIGHTS),
            Self::Fallback { .. } => is(WEIGHTS) || is(SETTINGS),
        }
    }
}

async fn is_forkable(process: &mut Process) -> Result<bool, StartError> {
    let is_safe =
        matches!(process.ask(ToWorker::TryFork).await?, FromWorker::Forkable { is_safe: true });
    if !is_safe {
        tracing::info!(
            "each Python worker imports the handler itself: forking is not safe here, as when an \
             import opens a file or starts a thread"
        );
    }
    Ok(is_safe)
}

impl Launch {
    /// The requests that one worker has in progress.
    pub fn width(&self, backing: &Backing) -> usize {
        match backing {
            Backing::Engine(service) => {
                self.settings.concurrency.min(service.limits().max_concurrent_requests)
            }
            Backing::Script | Backing::Fallback { .. } => 1,
        }
    }

    /// Whether workers are added while requests wait.
    pub fn grows(&self, backing: &Backing) -> bool {
        self.most_workers(backing) > self.settings.workers
    }

    pub fn most_workers(&self, backing: &Backing) -> usize {
        match backing {
            Backing::Engine(service) if self.settings.spare_bytes > 0 => {
                let limits = service.limits();
                limits.max_batch_size.min(limits.max_concurrent_requests).min(MOST_WORKERS)
            }
            _ => self.settings.workers,
        }
    }

    pub async fn start(&self, worker: usize, backing: &Backing) -> Result<Process, StartError> {
        let mut process = if let Some(template) = &self.template
            && let Some(forked) = template.fork(worker).await
        {
            forked
        } else {
            self.verify_files().await?;
            self.import(worker).await?.0
        };
        self.load(&mut process, backing).await?;
        Ok(process)
    }

    /// For a process that is about to exit, in which not everything is dropped.
    pub async fn clean_up(&self) {
        if let Some(template) = &self.template {
            template.end().await;
        }
        if let Some(environment) = &self.environment {
            let _ = std::fs::remove_dir_all(environment);
        }
    }

    async fn verify_files(&self) -> Result<(), StartError> {
        let Some(loaded) = self.loaded.clone() else { return Ok(()) };
        let verified = tokio::task::spawn_blocking(move || loaded.verify()).await;
        Ok(verified.map_err(|error| StartError::Failed(error.to_string()))??)
    }

    async fn install(&self, requirements: &Path) -> Result<TempDir, StartError> {
        let context = format!("cannot install {}", requirements.display());
        let folder = TempDir::with_prefix("plimsoll-python-").map_err(|error| {
            StartError::Failed(format!("{context}: {error}; set TMPDIR to a writable folder"))
        })?;
        tracing::info!("installing {} into {}", requirements.display(), folder.path().display());
        let [requirements, environment] = [requirements, folder.path()].map(Path::to_string_lossy);
        let order = json!({"requirements": requirements, "environment": environment});
        self.spawn(order).await?.outcome().await.map_err(|error| error.during(&context))?;
        Ok(folder)
    }

    async fn import(&self, worker: usize) -> Result<(Process, Vec<String>), StartError> {
        let mut order = self.order.clone();
        order["worker"] = worker.into();
        let mut process = self.spawn(order).await?;
        let context = format!("{} cannot be imported", self.subject());
        match process.outcome().await.map_err(|error| error.during(&context))? {
            FromWorker::Imported { hooks } => Ok((process, hooks)),
            _ => Err(StartError::Failed(format!("{context}: the worker spoke out of turn"))),
        }
    }

    async fn load(&self, process: &mut Process, backing: &Backing) -> Result<(), StartError> {
        let (by, task, subject) = match backing {
            Backing::Engine(service) => {
                ("engine", Some(service.task().to_string()), self.subject())
            }
            Backing::Script => ("script", None, self.subject()),
            Backing::Fallback { task } => ("fallback", Some(task.clone()), "the fallback".into()),
        };
        let order = ToWorker::Load { by, task, width: self.width(backing) };
        let context = format!("{subject} cannot load the model");
        process.ask(order).await.map(drop).map_err(|error| error.during(&context))
    }

    async fn spawn(&self, order: Value) -> Result<Process, StartError> {
        let (mut python, mut variables) =
            (PathBuf::from(&self.settings.python), self.settings.variables.clone());
        if let Some(environment) = &self.environment {
            let (programs, path) = (environment.path().join("bin"), std::env::var("PATH"));
            variables
                .push(("PATH", format!("{}:{}", programs.display(), path.unwrap_or_default())));
            python = programs.join("python");
        }
        Process::start(&python, &variables, order).await.map_err(|error| {
            StartError::Setting(format!(
                "Python cannot be run as `{}` ({error}); install Python 3.9 or later, name it with \
                 --python, or use the image that has it",
                python.display()
            ))
        })
    }

    fn subject(&self) -> String {
        let named = |script: &Script| format!("the handler {}", script.name);
        self.script.as_ref().map_or("the fallback".into(), named)
    }
}
