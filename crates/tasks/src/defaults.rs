//! What a request's unset parameters come to, from the model's own files.

use engine::Blueprint;
use serde_json::Value;

use crate::foreign::{self, Treatment};
use crate::parameters::Parameters;
use crate::settings::Dialect;
use crate::task::Task;

/// Some configurations use these names for something else, such as a tokenizer's option.
const NOT_IN_FILES: [&str; 5] = ["seed", "truncation", "truncate", "confidence", "details"];

pub struct Defaults {
    toolkit: Parameters,
    tgi: Parameters,
}

impl Defaults {
    /// As in a pipeline: the task's presets win over `generation_config.json`, and only without
    /// that file do `config.json` and its class's defaults count.
    pub fn new(
        config: &Value,
        generation_config: Option<&Value>,
        blueprint: &Blueprint,
        task: &Task,
        tokenizer_end: Option<u32>,
    ) -> Self {
        let class = blueprint.model.token_defaults.iter();
        let class = class.filter(|(name, _)| config.get(name).is_none());
        let legacy = read(config).or(&read(&class.copied().collect()));
        let mut model = match generation_config {
            // A file that leaves out the start token cannot generate at all, so look further.
            Some(file) => read(file).or(&Parameters {
                prefix: legacy.prefix,
                bos_token_id: legacy.bos_token_id,
                decoder_start_token_id: legacy.decoder_start_token_id,
                ..Parameters::default()
            }),
            None => legacy,
        };
        // Falcon's first uploads state the class's default, 2, which is not their end token.
        if blueprint.model.family == "falcon"
            && model.eos_token_id.as_deref() == Some(&[2])
            && let Some(end) = tokenizer_end
        {
            model.eos_token_id = Some(vec![end]);
            model.bos_token_id = Some(end);
        }

        // TGI stops at the tokenizer's end token as well, and ignores matters of taste.
        let mut ends = model.eos_token_id.clone().unwrap_or_default();
        ends.extend(tokenizer_end.filter(|&end| {
            !ends.contains(&end) && (end as usize) < blueprint.plan.bounds.capacity.vocabulary
        }));
        let tgi = Parameters {
            eos_token_id: Some(ends),
            bos_token_id: model.bos_token_id,
            pad_token_id: model.pad_token_id,
            decoder_start_token_id: model.decoder_start_token_id,
            forced_bos_token_id: model.forced_bos_token_id,
            ..Parameters::default()
        };
        let toolkit = read(&config["task_specific_params"][task.to_string()]).or(&model);
        Self { toolkit, tgi }
    }

    pub fn of(&self, dialect: Dialect) -> &Parameters {
        match dialect {
            Dialect::Toolkit => &self.toolkit,
            Dialect::Tgi => &self.tgi,
        }
    }
}

/// The parameters among a file's keys. One that cannot be used is logged and left out, since
/// failing every request for it would help nobody.
fn read(file: &Value) -> Parameters {
    let mut parameters = Parameters::default();
    let entries = file.as_object().into_iter().flatten();
    for (name, value) in entries.filter(|(name, _)| !NOT_IN_FILES.contains(&name.as_str())) {
        if let Err(error) = parameters.set(name, value) {
            tracing::warn!("one of the model's generation defaults is ignored: {error}");
        } else if let Some(Treatment::Unsupported(what)) = foreign::treatment(name, value) {
            tracing::warn!("the model's default `{name}` is ignored: {what} is not supported");
        }
    }
    parameters
}
