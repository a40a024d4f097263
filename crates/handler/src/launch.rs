//! Starting a worker: install the requirements, import the script, and load the model.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use store::Checkpoint;
use tasks::Service;
use tempfile::TempDir;

use crate::files::{is_loadable, is_weights};
use crate::frame::{FromWorker, ToWorker};
use crate::process::Process;
use crate::template::Template;
use crate::{Script, Settings, StartError};

pub const MOST_WORKERS: usize = 256;
/// The workers that may be added to those, for requests that would wait behind one that is stuck.
pub const MOST_STAND_INS: usize = 8;

/// What the hooks get as their `model`.
#[derive(Clone)]
pub enum Backing {
    Engine(Arc<Service>),
    Script,
    Fallback { task: String },
}

/// All that it takes to start a worker, any number of times.
pub(crate) struct Launch {
    pub settings: Settings,
    pub script: Option<Script>,
    pub template: Option<Template>,
    /// The files that the first workers loaded, which a later one must find the same.
    pub loaded: Option<Checkpoint>,
    pub order: Value,
    /// Holds what `requirements.txt` asked for.
    pub environment: Option<TempDir>,
    /// Whether the latest load succeeded, and left room for another on the GPUs.
    pub may_load_again: AtomicBool,
}

impl Backing {
    /// Whether a file of the model decides what Python answers. The engine watches its own.
    pub fn may_load(&self, name: &str) -> bool {
        match self {
            Self::Engine(_) => false,
            Self::Script => is_weights(name),
            Self::Fallback { .. } => is_loadable(name),
        }
    }
}

impl Launch {
    /// The requests that one worker has in progress.
    pub fn width(&self, backing: &Backing) -> usize {
        match backing {
            Backing::Engine(service) => {
                self.settings.concurrency.min(service.model.limits.max_concurrent_requests)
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
                let limits = &service.model.limits;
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

    pub async fn install(&self, requirements: &Path) -> Result<TempDir, StartError> {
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

    pub async fn import(&self, worker: usize) -> Result<(Process, Vec<String>), StartError> {
        let mut order = self.order.clone();
        order["worker"] = worker.into();
        let mut process = self.spawn(order).await?;
        let context = format!("{} cannot be imported", self.subject());
        match process.outcome().await.map_err(|error| error.during(&context))? {
            FromWorker::Imported { hooks } => Ok((process, hooks)),
            _ => Err(StartError::Failed(format!("{context}: the worker spoke out of turn"))),
        }
    }

    pub async fn load(&self, process: &mut Process, backing: &Backing) -> Result<(), StartError> {
        let (by, task, subject) = match backing {
            Backing::Engine(service) => {
                ("engine", Some(service.model.task.to_string()), self.subject())
            }
            Backing::Script => ("script", None, self.subject()),
            Backing::Fallback { task } => ("fallback", Some(task.clone()), "the fallback".into()),
        };
        let order = ToWorker::Load { by, task, width: self.width(backing) };
        let context = format!("{subject} cannot load the model");
        let loaded = process.ask(order).await.map_err(|error| error.during(&context))?;
        let has_room = matches!(loaded, FromWorker::Loaded { leaves_room: true });
        self.may_load_again.store(has_room, Relaxed);
        Ok(())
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
