//! The adapters that are served beside a model, by name.
//!
//! A request holds the version that it chose until it ends, so unloading or replacing an adapter
//! disturbs none that is running.

mod settings;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use engine::client::Lora;
use engine::{Blueprint, Purpose, SlotRules};
use serde_json::Value;
use store::{AdapterFiles, Depth, Repository};

pub use self::settings::AdapterSettings;
use crate::error::{Error, StartError};
use crate::labels::Labels;
use crate::parameters::value::shorten;

/// The most that are known at once, in a slot or not.
const MOST_ADAPTERS: usize = 1024;
const NAME_BYTES: usize = 256;
/// What TGI's callers give as `adapter_id` and as `model` to get the base.
const BASE_NAMES: [&str; 3] = ["", "__base__", "tgi"];
/// The values of `task_type` whose adapters bring a head, with its purpose and a task for it.
const HEADS: [(&str, Purpose, &str); 3] = [
    ("SEQ_CLS", Purpose::Sequences, "text-classification"),
    ("TOKEN_CLS", Purpose::Tokens, "token-classification"),
    ("QUESTION_ANS", Purpose::Spans, "question-answering"),
];

pub struct Adapter {
    pub name: String,
    /// Where it came from, as that was given.
    pub source: String,
    pub lora: Arc<Lora>,
    /// Set if it has a classifier of its own.
    pub(crate) labels: Option<Arc<Labels>>,
}

impl Adapter {
    pub fn is_pinned(&self) -> bool {
        self.lora.is_pinned.load(Relaxed)
    }

    pub fn pin(&self, is_pinned: bool) {
        self.lora.is_pinned.store(is_pinned, Relaxed);
    }
}

pub struct Adapters {
    settings: AdapterSettings,
    /// `None` if there are no slots.
    rules: Option<SlotRules>,
    purpose: Purpose,
    /// The base's `config.json`.
    config: Value,
    names: Mutex<Names>,
    /// Held through a load, so that callers' files are read one at a time.
    pub loading: Arc<tokio::sync::Mutex<()>>,
    /// Randomly keyed, so that nobody can find two salts that share a cache.
    salts: RandomState,
}

#[derive(Default)]
struct Names {
    loaded: BTreeMap<String, Arc<Adapter>>,
    /// Those that were unloaded most recently.
    gone: VecDeque<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("this server has no slots for adapters; start it with --enable-lora")]
    NoSlots,
    #[error("{0}")]
    BadName(String),
    #[error("an adapter of that name is loaded; unload it first")]
    Taken,
    #[error("{MOST_ADAPTERS} adapters are loaded, which is the most; unload another")]
    Full,
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Missing(String),
    #[error(transparent)]
    Refused(#[from] store::Error),
}

impl Adapters {
    /// Fails unless every adapter that the server starts with fits a slot.
    pub fn new(
        repository: &Repository,
        blueprint: &Blueprint,
        settings: &AdapterSettings,
    ) -> Result<Self, StartError> {
        let rules = |_| SlotRules::new(&blueprint.model, &repository.checkpoint()?);
        let adapters = Self {
            settings: settings.clone(),
            rules: blueprint.slots.map(rules).transpose()?,
            purpose: blueprint.model.purpose,
            config: repository.config().clone(),
            names: Mutex::default(),
            loading: Arc::default(),
            salts: RandomState::new(),
        };
        for (name, own) in &settings.opened {
            let files = own.adapter()?.expect("it is one");
            files.weights.take_checksums();
            let added = adapters.add(name, own.name(), own, (files, own.clone()), false);
            added.map_err(|error| {
                let error = own.rename_in(&error.to_string());
                StartError::Model(format!("the adapter `{name}` cannot be served: {error}"))
            })?;
        }
        Ok(adapters)
    }

    /// Loads the adapter at a path that a caller gave. It blocks.
    pub fn load(&self, name: &str, path: &str, replaces: bool) -> Result<Arc<Adapter>, LoadError> {
        let confine = self.settings.source.confine.as_ref().filter(|_| self.rules.is_some());
        let allowed =
            confine.ok_or(LoadError::NoSlots)?(path).map_err(|error| match error.kind() {
                ErrorKind::NotFound => LoadError::Missing(error.to_string()),
                _ => LoadError::Forbidden(error.to_string()),
            })?;
        let own = self.settings.open_one(&allowed, Depth::Whole)?;
        // The next version is often written over this one, which a restart would still need.
        let copy = own.adapter()?.expect("it is one").copy()?;
        self.add(name, path, &own, copy, replaces)
    }

    /// `holder` keeps the files in place.
    fn add(
        &self,
        name: &str,
        source: &str,
        own: &Repository,
        (files, holder): (AdapterFiles, impl Send + Sync + 'static),
        replaces: bool,
    ) -> Result<Arc<Adapter>, LoadError> {
        if BASE_NAMES.contains(&name) || name.len() > NAME_BYTES || name.contains(char::is_control)
        {
            return Err(LoadError::BadName(format!(
                "an adapter's name must be 1 to {NAME_BYTES} bytes of text, and not one of the base's"
            )));
        }
        let task_type = own.json("adapter_config.json")?.unwrap_or_default()["task_type"].take();
        if let Some((kind, _, task)) =
            HEADS.iter().find(|(kind, purpose, _)| task_type == *kind && *purpose != self.purpose)
        {
            let problem = format!("its `task_type` is {kind}; start the server with --task {task}");
            return Err(store::Error::Model(problem).into());
        }
        let labels = files.open()?.labels().map(|count| {
            Arc::new(Labels::new(store::with_labels(self.config.clone(), own.config()), count))
        });
        let rules = self.rules.as_ref().ok_or(LoadError::NoSlots)?;
        let copy = files.path().to_string_lossy().into_owned();
        let fitted = rules
            .fit(files)
            .map_err(|error| store::Error::Model(error.to_string().replace(&copy, source)))?;
        if own.has("tokenizer_config.json")? && self.purpose == Purpose::Generation {
            tracing::info!("the adapter `{name}` gets the base's tokenizer and chat template");
        }
        let lora = Lora::new(fitted, holder);
        let adapter = Arc::new(Adapter { name: name.into(), source: source.into(), lora, labels });
        let loaded = &mut self.names().loaded;
        match loaded.get(name) {
            Some(_) if !replaces => return Err(LoadError::Taken),
            Some(old) => old.pin(false),
            None if loaded.len() == MOST_ADAPTERS => return Err(LoadError::Full),
            None => {}
        }
        loaded.insert(name.into(), Arc::clone(&adapter));
        Ok(adapter)
    }

    /// False if there is no such adapter.
    pub fn unload(&self, name: &str) -> bool {
        let Names { loaded, gone } = &mut *self.names();
        let Some(adapter) = loaded.remove(name) else { return false };
        adapter.pin(false);
        gone.push_front(name.into());
        gone.truncate(MOST_ADAPTERS);
        true
    }

    /// Unloads all, which removes their copies.
    pub fn clear(&self) {
        self.names().loaded.clear();
    }

    pub fn get(&self, name: &str) -> Option<Arc<Adapter>> {
        self.names().loaded.get(name).cloned()
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Arc<Adapter>> {
        self.names().loaded.values().cloned().collect()
    }

    pub fn has_slots(&self) -> bool {
        self.rules.is_some()
    }

    /// Whether a caller who gives this as `model` means an adapter, loaded or not. Many clients
    /// send a name that means nothing.
    pub fn is_meant(&self, model: &str) -> bool {
        let Names { loaded, gone } = &*self.names();
        loaded.keys().chain(gone).any(|name| name.eq_ignore_ascii_case(model))
    }

    /// The adapter that a request's `adapter_id` names. `None` is the base.
    pub fn choose(&self, name: Option<&str>) -> Result<Option<Arc<Adapter>>, Error> {
        let Some(name) = name.filter(|name| !BASE_NAMES.contains(name)) else { return Ok(None) };
        self.get(name).map(Some).ok_or_else(|| {
            let fix = match self.has_slots() {
                true => "/v1/models lists those that are.",
                false => "Start the server with it among --lora-adapters.",
            };
            let name = shorten(name);
            Error::invalid(format!("`adapter_id` is {name:?}, but no such adapter is loaded"))
                .fix(fix)
        })
    }

    /// The labels of the base, if slots have given its classifier room for more.
    pub(crate) fn base_labels(&self) -> Option<usize> {
        self.rules.as_ref().filter(|_| self.purpose.has_classifier()).map(|it| it.base_labels)
    }

    pub(crate) fn hash_salt(&self, salt: &str) -> u64 {
        self.salts.hash_one(salt)
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
