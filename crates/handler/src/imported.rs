//! The first Python worker of a model, between importing its script and loading the model.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use store::{Checkpoint, Major, Repository};

use crate::frame::{FromWorker, ToWorker};
use crate::launch::{Backing, Launch, MOST_WORKERS};
use crate::process::Process;
use crate::template::Template;
use crate::{Files, Handler, Script, Settings, StartError, trust};

/// A worker that has imported its script, if there is one, and waits for a model.
pub struct Imported {
    launch: Launch,
    process: Process,
    import_time: Duration,
    /// The script's modules.
    code: Vec<PathBuf>,
    /// All other files of a model in a local folder, by name. Those of a Hub's commit never change.
    data: Vec<(String, PathBuf)>,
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
        let base = crate::files::folder_of(files.0.base());
        let adapter =
            json!({"base_dir": base, "hidden": files.0.hidden(), "config": files.config()});
        let order = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "model_name": files.commit().map_or("model".into(), |_| files.name().replace('/', "__")),
            "model_dir": folder.to_string_lossy(),
            "transformer_dir": base.join(files.0.subfolder()).to_string_lossy(),
            "adapter": files.0.is_adapter()?.then_some(adapter),
            "script": script.as_ref().map(|script| script.path(files).display().to_string()),
            "has_own_model": script.as_ref().is_some_and(|script| script.loader().is_some()),
            "saved_by": saved_by(files),
            "trust_remote_code": settings.trust_remote_code,
            "trusts_folder": trust::covers(files, &settings),
            "allow_urls": settings.allow_urls,
            "allow_paths": settings.allow_paths,
            "parameters": settings.parameters,
            "dtype": settings.dtype,
        });
        let mut launch = Launch {
            settings,
            script,
            template: None,
            loaded: None,
            order,
            environment: None,
            may_load_again: false.into(),
        };
        let mut began = Instant::now();
        let started = async {
            if files.commit().is_some() && files.0.has(listing).unwrap_or(false) {
                tracing::warn!("the requirements.txt of a Hub download is not installed");
            } else if files.commit().is_none() && requirements.is_file() {
                launch.environment = Some(launch.install(&requirements).await?);
            }
            began = Instant::now();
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
        Ok(Self {
            launch,
            process,
            import_time: began.elapsed(),
            code: code.unwrap_or_default(),
            data,
        })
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
    pub(crate) async fn load(self, backing: Backing) -> Result<Handler, StartError> {
        let Self { mut launch, mut process, import_time, code, data } = self;
        let began = Instant::now();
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
        Ok(Handler::new(launch, backing, processes, import_time + began.elapsed()))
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

/// The major version of each library that saved the model. The load reports a broken file.
fn saved_by(files: &Files) -> Value {
    let json = |within: &Repository, file| within.json(file).ok().flatten().unwrap_or_default();
    let tokenizer = json(&files.0.transformer(), "tokenizer_config.json");
    // It is never older than that of `config.json`.
    let transformers = match Major::of_tokenizer(files.config(), &tokenizer) {
        Major::Four => 4,
        Major::Five => 5,
    };
    let sentences = json(&files.0, "config_sentence_transformers.json");
    let version = sentences["__version__"]["sentence_transformers"].as_str();
    let sentences = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    json!({"transformers": transformers, "sentence_transformers": sentences})
}
