//! The models of a multi-model server.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::lock::lock;
use crate::model::Model;
use wire::{ApiError, Kind};

/// How long the refusals of unfinished requests get to reach their clients.
pub const LAST_WORDS: Duration = Duration::from_secs(1);
const IDLE_CHECK: Duration = Duration::from_millis(5);

/// Decides whether a model fits beside others, and loads it. It is asked one thing at a time.
pub trait Loader: Send + Sync + 'static {
    /// Blocks while the model loads.
    fn load(&self, url: &str, loaded: &[Arc<Model>]) -> Result<Model, LoadError>;

    /// What there is and what is left, for `/info`.
    fn memory(&self, loaded: &[Arc<Model>]) -> Value;
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    NoRoom(String),
    #[error("{0}")]
    Refused(String),
}

pub struct Registry {
    loader: Box<dyn Loader>,
    /// How long a model's requests may go on once it is to be unloaded.
    grace: Duration,
    /// A request holds its model until it ends.
    models: Mutex<BTreeMap<String, Arc<Model>>>,
    /// Held through a load or an unload, so that the memory in use is that of `models`.
    change: Arc<tokio::sync::Mutex<()>>,
}

impl Registry {
    pub fn new(loader: Box<dyn Loader>, grace: Duration) -> Arc<Self> {
        Arc::new(Self { loader, grace, models: Mutex::default(), change: Arc::default() })
    }

    pub fn get(&self, name: &str) -> Result<Arc<Model>, ApiError> {
        lock(&self.models).get(name).cloned().ok_or_else(not_loaded)
    }

    /// In the order of their names.
    pub fn named(&self) -> Vec<(String, Arc<Model>)> {
        lock(&self.models).clone().into_iter().collect()
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        lock(&self.models).values().cloned().collect()
    }

    pub fn describe(&self) -> Value {
        let describe = |(name, model): (String, Arc<Model>)| {
            json!({
                "name": name,
                "url": model.id,
                "serving": model.serving.json(),
                "host_bytes": model.host_bytes(),
                "gpu_bytes": model.footprint.gpu_bytes,
                "plan": model.plan,
            })
        };
        let models: Vec<_> = self.named().into_iter().map(describe).collect();
        json!({"memory": self.loader.memory(&self.all()), "models": models})
    }

    pub async fn load(self: &Arc<Self>, name: String, url: String) -> Result<(), ApiError> {
        let (change, registry) = (Arc::clone(&self.change).lock_owned().await, Arc::clone(self));
        if self.get(&name).is_ok() {
            return Err(ApiError::new(Kind::Conflict, "a model of that name is already loaded"));
        }
        // Once begun, it runs to its end even if the caller leaves.
        let load = tokio::task::spawn_blocking(move || {
            let _change = change;
            let model = registry.loader.load(&url, &registry.all()).inspect_err(|error| {
                tracing::warn!("the model {name:?} was not loaded: {error}");
            })?;
            tracing::info!("loaded {name:?}, which takes {}", engine::Bytes(model.host_bytes()));
            let model = Arc::new(model);
            lock(&registry.models).insert(name.clone(), Arc::clone(&model));
            tokio::spawn(registry.watch(name, &model));
            Ok(())
        });
        let panicked = |_| Err(LoadError::Refused("loading the model panicked".into()));
        load.await.unwrap_or_else(panicked).map_err(|error| match error {
            LoadError::Forbidden(why) => ApiError::new(Kind::Forbidden, why),
            LoadError::Missing(why) => ApiError::new(Kind::NoModel, why),
            LoadError::NoRoom(why) => ApiError::new(Kind::NoRoom, why),
            LoadError::Refused(why) => ApiError::invalid(why),
        })
    }

    /// Its memory is free when this returns.
    pub async fn unload(self: &Arc<Self>, name: String) -> Result<(), ApiError> {
        let change = Arc::clone(&self.change).lock_owned().await;
        let model = lock(&self.models).remove(&name).ok_or_else(not_loaded)?;
        let grace = self.grace;
        let unload = tokio::spawn(async move {
            let _change = change;
            retire(model, grace).await;
            tracing::info!("unloaded {name:?}");
        });
        let _ = unload.await;
        Ok(())
    }

    /// Unloads a model that stops for good, so that its callers get a 404 and load it afresh.
    fn watch(
        self: Arc<Self>,
        name: String,
        model: &Arc<Model>,
    ) -> impl Future<Output = ()> + use<> {
        let (served, model) = (model.served.clone(), Arc::downgrade(model));
        async move {
            let cause = served.stopped().await;
            drop(served);
            let _change = self.change.lock().await;
            let Some(model) = model.upgrade() else { return };
            if self.get(&name).is_ok_and(|current| Arc::ptr_eq(&current, &model)) {
                tracing::error!("the model {name:?} is unloaded, since {cause}");
                lock(&self.models).remove(&name);
                retire(model, Duration::ZERO).await;
            }
        }
    }
}

async fn retire(model: Arc<Model>, grace: Duration) {
    let idle = async || {
        while Arc::strong_count(&model) > 1 {
            sleep(IDLE_CHECK).await;
        }
    };
    let _ = timeout(grace, idle()).await;
    model.served.stop().await;
    // Its watcher and its supervisors let go of it as they hear of the stop.
    sleep(IDLE_CHECK).await;
    let _ = timeout(LAST_WORDS, idle()).await;
    let free = move || {
        drop(model);
        engine::os::release_free_memory();
    };
    let _ = tokio::task::spawn_blocking(free).await;
}

fn not_loaded() -> ApiError {
    ApiError::new(Kind::NoModel, "no model of that name is loaded")
        .fix("GET /models lists them, and POST /models loads one.")
}
