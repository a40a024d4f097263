//! From the settings to a plan for the model, before any weight is read.

use std::path::Path;

use anyhow::Result;
use engine::{Facts, Gpus, Limits, ModelSpec, Options, Quantization, Quantize, Requested};
use store::Source;
use tasks::AdapterSettings;

use crate::draft::DraftSettings;
use crate::gpus::{self, GpuChoice};
use crate::models_dir::ModelsDir;
use crate::python::{self, Conditional};
use crate::settings::{Given, Rounding, Settings};

/// What the settings ask of the store, the engine and the tasks.
#[derive(Clone)]
pub struct ModelSettings {
    pub source: Source,
    pub options: Options,
    pub draft: DraftSettings,
    pub gpus: GpuChoice,
    pub tasks: tasks::Settings,
    pub python: handler::Settings,
    pub conditional: Conditional,
}

/// The memory that a command needs for request handling, besides tokenizing: the bodies and answers
/// that it holds.
pub struct BodyMemory {
    pub wanted: usize,
    pub least: usize,
}

/// A server of several models holds the bodies for all, so each one's own plan needs request memory
/// only for tokenizing.
pub const NO_BODIES: BodyMemory = BodyMemory { wanted: 0, least: 0 };

impl BodyMemory {
    pub fn with<'a>(
        &self,
        tokenizing: &'a dyn Fn(&Limits) -> usize,
        helpers: &'a dyn Fn(ModelSpec, &Limits) -> usize,
    ) -> plan::RequestMemory<'a> {
        plan::RequestMemory { wanted: self.wanted, least: self.least, tokenizing, helpers }
    }
}

impl ModelSettings {
    /// Fails, naming the flag or variable, on what this version cannot do.
    pub fn new(settings: &Settings, given: &Given) -> Result<Self> {
        let mut model_settings = Self::for_any_machine(settings, given)?;
        model_settings.options.gpus = gpus::of_this_machine(settings, given)?;
        Ok(model_settings)
    }

    pub fn for_any_machine(settings: &Settings, given: &Given) -> Result<Self> {
        if settings.default_prompt.is_some() && settings.default_prompt_name.is_some() {
            let [text, name] = ["default_prompt", "default_prompt_name"].map(|it| given.origin(it));
            return Err(
                crate::settings::Usage(format!("{text} and {name} cannot both be given")).into()
            );
        }
        Ok(Self {
            source: source(settings, given)?,
            options: options(settings, given)?,
            draft: DraftSettings::new(settings, given)?,
            gpus: GpuChoice::new(settings, given),
            tasks: tasks::Settings {
                adapters: adapters(settings, given)?,
                ..task_settings(settings, given)
            },
            python: python::settings(settings, given),
            conditional: Conditional::new(settings, given),
        })
    }
}

pub fn source(settings: &Settings, given: &Given) -> Result<Source> {
    let model = &settings.model;
    if given.choice("model").is_none() && !settings.multi_model && !Path::new(model).is_dir() {
        let problem =
            format!("no model is given, and {model} does not exist; set --model or HF_MODEL_ID");
        return Err(crate::settings::Usage(problem).into());
    }
    refuse_secret(model, "model", given)?;
    settings.base_model.iter().try_for_each(|base| refuse_secret(base, "base_model", given))?;
    Ok(Source {
        model: model.clone(),
        revision: settings.revision.clone(),
        base: settings.base_model.clone(),
        confine: None,
        token: settings.hf_token.clone(),
        cache: settings.cache_dir.clone(),
        offline: settings.offline,
        max_unpacked_bytes: settings.max_unpacked_size.map(|bytes| bytes as u64),
        discards_copy: false,
    })
}

pub fn adapters(settings: &Settings, given: &Given) -> Result<AdapterSettings> {
    let named = settings.lora_adapters.clone().unwrap_or_default();
    named.iter().try_for_each(|(_, at)| refuse_secret(at, "lora_adapters", given))?;
    if settings.multi_model && !named.is_empty() {
        let origin = given.origin("lora_adapters");
        let problem =
            format!("{origin} is for one model; put each one's adapters in its adapters/");
        return Err(crate::settings::Usage(problem).into());
    }
    let folder = settings.models_dir.clone().unwrap_or_else(|| sagemaker_folder(given).into());
    let confine = Some(ModelsDir(folder).confine());
    Ok(AdapterSettings {
        named,
        is_enabled: settings.enable_lora,
        count: settings.max_loras,
        rank: settings.max_lora_rank,
        source: Source { base: None, confine, ..source(settings, given)? },
        ..AdapterSettings::default()
    })
}

pub fn sagemaker_folder(given: &Given) -> &Path {
    Path::new(given.environment.get("SAGEMAKER_BASE_DIR").map_or("/opt/ml", String::as_str))
}

/// No address with a password can be loaded, and a model's name goes into every report.
pub fn refuse_secret(model: &str, field: &'static str, given: &Given) -> Result<()> {
    let masked = crate::secrets::mask_value(model);
    if masked == model || Path::new(model).exists() {
        return Ok(());
    }
    Err(crate::settings::Usage(format!(
        "{} cannot be `{masked}`: it takes a Hub id, a path or s3://BUCKET/KEY, with no password \
         or query; give a token as HF_TOKEN",
        given.origin(field)
    ))
    .into())
}

pub fn options(settings: &Settings, given: &Given) -> Result<Options> {
    let origin = given.origin("quantize");
    let name = given.choice("quantize").map_or("", |choice| &choice.text);
    let quantize = match settings.quantize {
        Rounding::None => Quantize::Never,
        Rounding::IfNeeded => Quantize::IfNeeded,
        Rounding::Int8 => Quantize::To(Quantization::Int8),
        Rounding::Int4 => Quantize::To(Quantization::Int4),
        Rounding::Prequantized => Quantize::Already,
    };
    if let Quantize::To(format) = quantize
        && name != format.to_string()
    {
        tracing::info!("{origin} is {name}, which is taken as {format}");
    }
    Ok(Options {
        purpose: None,
        facts: Facts::default(),
        slots: None,
        draft: None,
        memory: settings.memory,
        threads: settings.threads,
        cpu_kernels: settings.cpu_kernels.clone(),
        gpus: Gpus::default(),
        requested: Requested {
            dtype: settings.dtype.0,
            quantize,
            cache: settings.kv_cache_dtype.0,
            shards: settings.num_shard.filter(|&shards| shards > 0),
            split: None,
            max_input_tokens: settings.max_input_tokens,
            max_total_tokens: settings.max_total_tokens,
            max_batch_total_tokens: settings.max_batch_total_tokens.or_else(|| share(settings)),
            max_batch_prefill_tokens: settings.max_batch_prefill_tokens,
            max_batch_size: settings.max_batch_size,
            max_concurrent_requests: settings.max_concurrent_requests,
            edge_bytes: settings.edge_memory,
            withheld_bytes: 0,
            is_one_of_several: settings.multi_model,
            prefix_caching: Some(settings.prefix_caching),
            speculate: settings.speculate,
        },
    })
}

/// The tokens of KV cache for one model of a multi-model server, which must leave room for the
/// others.
fn share(settings: &Settings) -> Option<usize> {
    const SHARED_TOKENS: usize = 4096;
    let with_output = settings.max_input_tokens.map(|input| input + SHARED_TOKENS / 4);
    let longest = settings.max_total_tokens.or(with_output).unwrap_or(0);
    settings.multi_model.then_some(longest.max(SHARED_TOKENS))
}

fn task_settings(settings: &Settings, given: &Given) -> tasks::Settings {
    let is_set = |name| given.environment.contains_key(name);
    tasks::Settings {
        task: settings.task.clone(),
        compat: settings.compat,
        tgi_variables: is_set("SM_NUM_GPUS") || is_set("HF_MODEL_QUANTIZE"),
        long_input: settings.long_input,
        max_best_of: settings.max_best_of,
        max_stop_sequences: settings.max_stop_sequences,
        max_top_n_tokens: settings.max_top_n_tokens,
        watermark: engine::Watermark {
            gamma: settings.watermark_gamma,
            delta: settings.watermark_delta as f32,
        },
        grammar: !settings.disable_grammar_support,
        helper_caps: tasks::Caps {
            bytes: settings.helper_memory,
            time: settings.helper_timeout,
            has_quick: true,
        },
        validation_workers: settings.validation_workers,
        max_inputs: settings.max_inputs,
        sentences: tasks::SentenceSettings {
            pooling: settings.pooling,
            default_prompt: settings.default_prompt.clone(),
            default_prompt_name: settings.default_prompt_name.clone(),
        },
        files: tasks::FileSettings {
            max_pixels: settings.max_image_pixels,
            max_seconds: settings.max_audio_seconds,
            max_bytes: settings.payload_limit.unwrap_or(tasks::FileSettings::default().max_bytes),
            reads_paths: settings.allow_input_paths,
        },
        ..tasks::Settings::default()
    }
}
