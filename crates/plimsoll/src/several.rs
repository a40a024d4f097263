//! Shares one machine's memory among the models of a multi-model server.
//!
//! A model is planned as if it were alone, so its limits and its answers do not depend on what was
//! loaded before it. Then either that plan fits in what is left, or the load is refused.

use std::sync::Arc;

use anyhow::Result;
use engine::{Blueprint, Bytes, Options};
use serde_json::{Value, json};
use server::{LoadError, Loader, Model, OnStep};
use tasks::Isolation;
use tokio::runtime::Handle;

use crate::logs;
use crate::model::{ModelSettings, NO_BODIES};
use crate::models_dir::ModelsDir;
use crate::start::{self, Prepared};

/// The front's stacks and heap, beyond what it holds before any model or request.
const FRONT_SLACK_BYTES: usize = 8 << 20;
/// The least memory with which any model, or an interpreter, is worth starting.
const LEAST_BYTES: usize = 16 << 20;
const SHORTAGES: [&str; 3] = ["out of memory", "no space left on device", "disk quota exceeded"];

pub struct Several<F> {
    model_settings: ModelSettings,
    folder: ModelsDir,
    isolation: Isolation,
    on_step: F,
    runtime: Handle,
    /// The host's memory, and the part of it that is not for models.
    capacity: usize,
    reserved: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NoRoom(String);

impl<F: OnStep> Several<F> {
    pub fn new(
        mut model_settings: ModelSettings,
        folder: ModelsDir,
        edge: usize,
        isolation: Isolation,
        on_step: F,
    ) -> Result<Self> {
        let capacity = model_settings.options.machine()?.memory.bytes;
        let front = engine::os::resident_bytes(std::process::id()).unwrap_or(0);
        let reserved = edge + front + FRONT_SLACK_BYTES;
        let Some(for_models) = capacity.checked_sub(reserved) else {
            let [reserved, capacity] = [reserved, capacity].map(Bytes);
            return Err(crate::failure::DoesNotFit(format!(
                "the server needs {reserved} of {capacity} before any model; raise --memory, or \
                 lower --edge-memory"
            ))
            .into());
        };
        tracing::info!("models may take {} of the host's {}", Bytes(for_models), Bytes(capacity));
        (model_settings.options.memory, model_settings.options.requested.edge_bytes) =
            (Some(for_models), None);
        // The front's size is measured, and differs a little from one start to the next.
        model_settings.options.requested.withheld_bytes = reserved + FRONT_SLACK_BYTES;
        model_settings.source.confine = Some(folder.confine());
        Ok(Self {
            model_settings,
            folder,
            isolation,
            on_step,
            runtime: Handle::current(),
            capacity,
            reserved,
        })
    }

    fn host_left(&self, loaded: &[Arc<Model>]) -> usize {
        let taken: usize = loaded.iter().map(|model| model.host_bytes()).sum();
        self.capacity.saturating_sub(self.reserved + taken)
    }

    fn gpus_left(&self, loaded: &[Arc<Model>]) -> Vec<usize> {
        let left = |(index, gpu): (usize, &plan::Gpu)| {
            let taken = loaded.iter().filter_map(|model| model.footprint.gpu_bytes.get(index));
            gpu.memory.bytes.saturating_sub(taken.sum())
        };
        self.model_settings.options.gpus.described.iter().enumerate().map(left).collect()
    }

    fn start(&self, url: &str, loaded: &[Arc<Model>]) -> Result<Model> {
        let on_host = |needed| require(needed, self.host_left(loaded), "the host");
        on_host(LEAST_BYTES)?;
        let mut model_settings = self.model_settings.clone();
        model_settings.source.model = url.to_owned();
        model_settings.source.discards_copy = true;
        let prepared = Prepared::new(&model_settings, &self.runtime)?;
        let gpus_left = self.gpus_left(loaded);
        let (blueprint, gpu_bytes) = place(&prepared, &model_settings.options, &gpus_left)?;
        let weights = match &blueprint {
            Some(blueprint) => blueprint.plan.host.planned_bytes,
            None if gpus_left.is_empty() => {
                model_settings.python.workers * prepared.files.weight_bytes()?
            }
            None => 0,
        };
        on_host(prepared.python_bytes() + weights)?;
        for (index, (&needed, &left)) in gpu_bytes.iter().zip(&gpus_left).enumerate() {
            require(needed, left, &format!("GPU {index}"))?;
        }
        blueprint.iter().for_each(|blueprint| logs::show_plan(&blueprint.plan));
        let files = prepared.files.0.clone();
        let mut model = prepared.start(blueprint.as_ref(), self.isolation, self.on_step.clone())?;
        model.footprint.gpu_bytes = gpu_bytes;
        model.footprint.files = Some(files);
        let outcome = start::warm_up(&model, &self.runtime).and(on_host(model.host_bytes()));
        if outcome.is_err() {
            self.runtime.block_on(model.served.stop());
        }
        outcome.map(|()| model)
    }
}

impl<F: OnStep> Loader for Several<F> {
    fn load(&self, url: &str, loaded: &[Arc<Model>]) -> Result<Model, LoadError> {
        let path = self.folder.resolve(url)?;
        let path = path.to_string_lossy();
        let model = self.start(&path, loaded).map_err(|error| classify(&error, &path));
        engine::os::release_free_memory();
        model.map(|model| Model { id: url.to_owned(), ..model })
    }

    fn memory(&self, loaded: &[Arc<Model>]) -> Value {
        let gpus = self.model_settings.options.gpus.described.iter().zip(self.gpus_left(loaded));
        let gpus = gpus.map(|(gpu, left)| {
            json!({"name": gpu.name, "capacity_bytes": gpu.memory.bytes, "left_bytes": left})
        });
        let host = json!({
            "capacity_bytes": self.capacity,
            "server_bytes": self.reserved,
            "left_bytes": self.host_left(loaded),
        });
        json!({"host": host, "devices": gpus.collect::<Vec<_>>()})
    }
}

/// Places one replica on as few GPUs as it fits, choosing the emptiest. Also returns its bytes on
/// each GPU.
fn place(
    prepared: &Prepared,
    options: &Options,
    left: &[usize],
) -> Result<(Option<Blueprint>, Vec<usize>), engine::Error> {
    let mut emptiest: Vec<_> = (0..left.len()).collect();
    emptiest.sort_by_key(|&index| std::cmp::Reverse(left[index]));
    let on = |shards: usize| {
        let chosen = &emptiest[..shards.min(left.len())];
        let mut options = Options { gpus: options.gpus.only(chosen), ..options.clone() };
        options.requested.shards = Some(shards);
        let blueprint = prepared.plan(&options, &NO_BODIES)?;
        let mut bytes = vec![0; left.len()];
        for (&index, device) in chosen.iter().zip(blueprint.iter().flat_map(|it| &it.plan.devices))
        {
            bytes[index] = device.planned_bytes;
        }
        Ok((blueprint, bytes))
    };
    let fewest = options.requested.shards.unwrap_or(1);
    let most = options.requested.shards.unwrap_or(left.len());
    (fewest + 1..=most).fold(on(fewest), |placed, shards| placed.or_else(|_| on(shards)))
}

fn require(needed: usize, left: usize, place: &str) -> Result<()> {
    let problem = || {
        let [needed, left] = [needed, left].map(Bytes);
        NoRoom(format!(
            "the model needs {needed} on {place}, which has {left} left; unload another"
        ))
    };
    if needed <= left { Ok(()) } else { Err(problem().into()) }
}

fn classify(error: &anyhow::Error, url: &str) -> LoadError {
    let cause = format!("{error:#}");
    if let Some(engine::Error::DoesNotFit(plan)) = error.downcast_ref() {
        return LoadError::NoRoom(format!("even with no other loaded, {}", plan.refusal()));
    }
    // An engine's process reports in words, as when another program has taken its GPU's memory.
    // So do pip and a handler. Unloading another model frees the disk as it frees memory.
    let words = cause.replace(url, "").to_lowercase().replace(['-', '_'], " ");
    let is_short = error.is::<NoRoom>()
        || matches!(error.downcast_ref(), Some(handler::StartError::OutOfMemory(_)))
        || SHORTAGES.iter().any(|shortage| words.contains(shortage));
    if is_short { LoadError::NoRoom(cause) } else { LoadError::Refused(cause) }
}
