//! What the settings ask of Python, and which of them a model leaves without effect.

use handler::{Runner, Serving};

use crate::settings::{Device, Given, Group, Settings};

/// The engine's settings that also apply when Python holds the model.
const ALWAYS_OBEYED: &[&str] =
    &["device", "threads", "edge_memory", "max_concurrent_requests", "parameters"];

pub fn settings(settings: &Settings, given: &Given) -> handler::Settings {
    let usual = handler::Settings::default();
    let variables = [
        ("CUDA_VISIBLE_DEVICES", visible_gpus(settings, given)),
        ("OMP_NUM_THREADS", threads(settings).map(|threads| threads.to_string())),
        ("HF_TOKEN", settings.hf_token.clone()),
        ("HF_HUB_CACHE", settings.cache_dir.as_ref().map(|path| path.display().to_string())),
        ("HF_HUB_OFFLINE", settings.offline.then(|| "1".to_owned())),
    ];
    handler::Settings {
        python: settings.python.clone(),
        script: settings.handler.clone(),
        script_is_optional: given.choice("handler").is_some_and(|choice| {
            given.environment.contains_key(&choice.origin)
                && !choice.origin.starts_with("PLIMSOLL_")
        }),
        trust_remote_code: settings.trust_remote_code,
        fallback: settings.fallback,
        workers: settings.handler_workers.unwrap_or(1),
        spare_bytes: spare_bytes(settings),
        concurrency: settings.handler_concurrency,
        timeout: settings.handler_timeout.unwrap_or(usual.timeout),
        deadline: None,
        allow_urls: settings.allow_input_urls,
        allow_paths: settings.allow_input_paths,
        parameters: settings.parameters.clone(),
        dtype: settings.dtype.0.map(|float| float.to_string()),
        variables: variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
    }
}

/// Each worker's share of the processors. Left alone, PyTorch counts the host's, whatever the quota.
fn threads(settings: &Settings) -> Option<usize> {
    let is_chosen = std::env::var_os("OMP_NUM_THREADS").is_some_and(|value| !value.is_empty());
    let processors = std::thread::available_parallelism().ok().filter(|_| !is_chosen);
    let share = processors.map(|all| (all.get() / settings.handler_workers.unwrap_or(1)).max(1));
    settings.threads.or(share)
}

/// The memory for workers that are added while requests wait, unless their number is settled.
fn spare_bytes(settings: &Settings) -> usize {
    const SHARE: usize = 16;
    const MOST_BYTES: usize = 2 << 30;
    const MOST_BYTES_AMONG_SEVERAL: usize = 32 << 20;
    if settings.handler_workers.is_some() || settings.handler_concurrency > 1 {
        return 0;
    }
    // The plan reports a machine that cannot be measured.
    let machine = engine::Options { memory: settings.memory, ..Default::default() }.machine();
    let most = if has_several(settings) { MOST_BYTES_AMONG_SEVERAL } else { MOST_BYTES };
    machine.map_or(0, |machine| machine.memory.bytes / SHARE).min(most)
}

fn has_several(settings: &Settings) -> bool {
    settings.multi_model || settings.models.is_some()
}

/// `--device` counts among the GPUs that are visible already.
fn visible_gpus(settings: &Settings, given: &Given) -> Option<String> {
    let visible = given.environment.get("CUDA_VISIBLE_DEVICES");
    let name = |&number: &usize| match visible {
        Some(visible) => visible.split(',').nth(number).unwrap_or("-1").to_owned(),
        None => number.to_string(),
    };
    match &settings.device {
        Device::Cpu | Device::Emulated(_) => Some(String::new()),
        Device::Cuda(Some(numbers)) => Some(numbers.iter().map(name).collect::<Vec<_>>().join(",")),
        Device::Auto | Device::Cuda(None) => None,
    }
}

/// Settings that were given, each with its field and its flag or variable.
#[derive(Clone)]
pub struct Conditional {
    of_engine: Vec<(&'static str, String)>,
    of_python: Vec<(&'static str, String)>,
}

impl Conditional {
    pub fn new(settings: &Settings, given: &Given) -> Self {
        let origins = |groups| given.origins(groups).map(|(field, origin)| (field, origin.into()));
        let is_shared = |field| has_several(settings) && field == "memory";
        let of_engine = origins(&[Group::Hardware, Group::Limits, Group::Requests]);
        let of_engine = of_engine.filter(|(it, _)| !ALWAYS_OBEYED.contains(it) && !is_shared(*it));
        let chooses = |field| ["handler", "fallback", "allow_input_paths"].contains(&field);
        let of_python = origins(&[Group::Python]).filter(|&(field, _)| !chooses(field));
        Self { of_engine: of_engine.collect(), of_python: of_python.collect() }
    }

    /// Logs each of these settings that has no effect on a model that is served in this way.
    pub fn report(&self, serving: &Serving) {
        let takes_dtype = matches!(serving.runner, Runner::Fallback { .. });
        for (field, origin) in self.of_engine.iter().filter(|_| !serving.is_planned()) {
            if !(takes_dtype && *field == "dtype") {
                tracing::warn!("{origin} has no effect: it is the engine's, which is not used");
            }
        }
        for (field, origin) in &self.of_python {
            let reason = match *field {
                "handler_concurrency" if !serving.is_planned() => {
                    "a worker that holds its own model takes one request at a time"
                }
                _ if serving.needs_python() => continue,
                "handler_workers" => "one copy of the model serves all requests, in batches",
                _ => "the engine serves this model, and no Python is run",
            };
            tracing::warn!("{origin} has no effect: {reason}");
        }
    }
}
