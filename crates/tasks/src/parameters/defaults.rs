//! What a request's unset parameters come to, from the model's own files.

use engine::{MAX_BEAMS, Model, Purpose};
use serde_json::{Map, Value};
use store::{Major, Repository};

use crate::error::StartError;
use crate::parameters::Parameters;
use crate::parameters::foreign::{self, Treatment, lacking_searches};
use crate::settings::Dialect;
use crate::task::Task;

const FILE: &str = "generation_config.json";
const FORCE_BOS: &str = "force_bos_token_to_be_generated";

/// What transformers takes from a model's files besides [`Parameters::OF_FILES`]. A file may hold
/// another server's keys too, such as `presence_penalty`, which transformers passes over.
const FOREIGN_OF_FILES: &str = "stop_strings force_words_ids constraints forced_decoder_ids \
    dola_layers guidance_scale token_healing watermarking_config top_h";

/// Whisper's keys that are read with its other files, or that change nothing.
const OF_WHISPER: &str = "alignment_heads compression_ratio_threshold condition_on_prev_tokens \
    forced_decoder_ids is_multilingual lang_to_id language logprob_threshold \
    max_initial_timestamp_index no_speech_threshold no_timestamps_token_id prev_sot_token_id \
    return_timestamps task task_to_id";

type Keys = Map<String, Value>;

pub struct Defaults {
    /// The version of transformers whose search is followed.
    pub saved_by: Major,
    toolkit: Parameters,
    tgi: Parameters,
}

impl Defaults {
    /// As in a pipeline: the task's presets win over `generation_config.json`, and only without
    /// that file do `config.json` and its class's defaults count.
    ///
    /// Where the model's defaults apply, one that cannot be obeyed is an error. Elsewhere it goes
    /// into the repository's account.
    pub fn read(
        repository: &Repository,
        model: &Model,
        task: &Task,
        dialect: Dialect,
        tokenizer_end: Option<u32>,
    ) -> Result<Self, StartError> {
        let is_strict = dialect == Dialect::Toolkit && !model.is_encoder_task();
        let reader = Reader { repository, model, is_strict };
        let (file, keys) = reader.keys()?;
        let mut own = reader.parameters(file, &keys)?;
        // Falcon's first uploads state the class's default, 2, which is not their end token.
        if model.family == "falcon"
            && own.eos_token_id.as_deref() == Some(&[2])
            && let Some(end) = tokenizer_end
        {
            own.eos_token_id = Some(vec![end]);
            own.bos_token_id = Some(end);
        }

        // TGI stops at the tokenizer's end token as well, and ignores matters of taste.
        let mut ends = own.eos_token_id.clone().unwrap_or_default();
        ends.extend(
            tokenizer_end.filter(|&end| !ends.contains(&end) && reader.is_token(end.into())),
        );
        let tgi = Parameters {
            eos_token_id: Some(ends),
            bos_token_id: own.bos_token_id,
            pad_token_id: own.pad_token_id,
            decoder_start_token_id: own.decoder_start_token_id,
            forced_bos_token_id: own.forced_bos_token_id,
            ..Parameters::default()
        };
        let presets = &repository.config()["task_specific_params"][task.to_string()];
        let presets = presets.as_object().cloned().unwrap_or_default();
        let toolkit = reader.parameters("config.json's `task_specific_params`", &presets)?.or(&own);
        match lacking_search(&toolkit).filter(|_| is_strict) {
            Some((name, what)) => Err(lacking(name, "the model's generation defaults", what)),
            None => Ok(Self { saved_by: repository.saved_by(), toolkit, tgi }),
        }
    }

    pub fn of(&self, dialect: Dialect) -> &Parameters {
        match dialect {
            Dialect::Toolkit => &self.toolkit,
            Dialect::Tgi => &self.tgi,
        }
    }
}

struct Reader<'a> {
    repository: &'a Repository,
    model: &'a Model,
    is_strict: bool,
}

impl Reader<'_> {
    /// The file that counts, and its keys, with those that transformers takes from elsewhere.
    fn keys(&self) -> Result<(&'static str, Keys), StartError> {
        let Self { repository, model, .. } = *self;
        let config = repository.config().as_object().cloned().unwrap_or_default();
        let class = model.token_defaults.iter().map(|&(name, id)| (name.to_owned(), id.into()));
        let legacy: Keys = class.chain(config).collect();
        self.account("config.json", model.unused_keys.iter());

        let is_five = repository.saved_by() == Major::Five;
        let (file, mut keys, may_force) = match repository.json(FILE)? {
            Some(Value::Object(mut keys)) => {
                self.account(FILE, keys.iter().filter(|it| !it.1.is_null()).map(|it| it.0));
                keys.shift_remove("prefix");
                // A file with neither token cannot start a decoder at all, so look further.
                let starts = ["decoder_start_token_id", "bos_token_id"];
                let can_start = starts.iter().any(|&it| keys.get(it).is_some_and(Value::is_number));
                let borrowed =
                    ["prefix"].into_iter().chain(starts.into_iter().filter(|_| !can_start));
                keys.extend(borrowed.filter_map(|it| Some((it.into(), legacy.get(it)?.clone()))));
                let may_force = is_five && keys.get("_from_model_config") == Some(&true.into());
                (FILE, keys, may_force)
            }
            Some(_) => {
                return Err(StartError::Model(format!(
                    "{FILE} must hold an object; mend the file"
                )));
            }
            None => {
                let is_unset = legacy.get("forced_bos_token_id").is_none_or(Value::is_null);
                ("config.json", legacy, is_five || (model.family == "bart" && is_unset))
            }
        };
        // BART's first checkpoints say this in place of `forced_bos_token_id`.
        if may_force && keys.get(FORCE_BOS) == Some(&true.into()) {
            let bos = keys.get("bos_token_id").cloned().unwrap_or_default();
            keys.insert("forced_bos_token_id".into(), bos);
        }
        Ok((file, keys))
    }

    /// Reports those of these keys that are not about generating.
    fn account<'k>(&self, file: &str, keys: impl Iterator<Item = &'k String>) {
        let is_known = |key: &str| {
            key.starts_with('_')
                || [FORCE_BOS, "transformers_version"].contains(&key)
                || is_of_files(key)
                || self.is_of_speech(key)
                || matches!(
                    foreign::treatment(key, &true.into()),
                    Some(Treatment::Harmless | Treatment::Idle(_))
                )
        };
        self.repository.account().add_unused(file, keys.filter(|key| !is_known(key)));
    }

    fn parameters(&self, file: &str, keys: &Keys) -> Result<Parameters, StartError> {
        let mut parameters = Parameters::default();
        for (name, value) in
            keys.iter().filter(|(name, _)| is_of_files(name) && !self.is_of_speech(name))
        {
            let value = self.within_vocabulary(name, value);
            let error = match (parameters.set(name, &value), foreign::treatment(name, &value)) {
                (Err(_), _) if name == "forced_eos_token_id" && value.is_array() => {
                    lacking(name, file, "a choice of several last tokens")
                }
                (Err(error), _) => StartError::Model(format!("in {file}, {error}; mend the file")),
                (_, Some(Treatment::Unsupported(what))) => lacking(name, file, what),
                _ => continue,
            };
            // Every dialect needs the tokens that start and end a sequence.
            let is_needed = name.ends_with("_token_id") && name != "forced_eos_token_id";
            if self.is_strict || (is_needed && !self.model.is_encoder_task()) {
                return Err(error);
            }
            self.repository.account().add_unused(file, [name]);
        }
        Ok(parameters)
    }

    /// A class's default ids outlive a change of vocabulary. An id that the model cannot generate
    /// ends nothing and needs no ban, so it is dropped, where a caller's would be refused.
    fn within_vocabulary(&self, name: &str, value: &Value) -> Value {
        let is_possible = |id: &Value| id.as_i64().is_none_or(|id| self.is_token(id));
        let are_possible = |ids: &Value| ids.as_array().is_none_or(|it| it.iter().all(is_possible));
        let kept = |keep: &dyn Fn(&Value) -> bool| match value {
            Value::Array(items) => items.iter().filter(|item| keep(item)).cloned().collect(),
            _ if keep(value) => value.clone(),
            _ => Value::Null,
        };
        match name {
            "eos_token_id" | "suppress_tokens" | "begin_suppress_tokens" => kept(&is_possible),
            "bos_token_id" | "forced_bos_token_id" => kept(&is_possible),
            "forced_eos_token_id" => match kept(&is_possible) {
                Value::Array(ids) if ids.len() <= 1 => ids.into_iter().next().unwrap_or_default(),
                other => other,
            },
            "bad_words_ids" => kept(&are_possible),
            "sequence_bias" => kept(&|entry| are_possible(&entry[0])),
            // A job is never padded.
            "pad_token_id" if !value.is_i64() => Value::Null,
            _ => value.clone(),
        }
    }

    fn is_of_speech(&self, key: &str) -> bool {
        self.model.purpose == Purpose::Transcription && OF_WHISPER.split(' ').any(|it| it == key)
    }

    fn is_token(&self, id: i64) -> bool {
        // What an encoder gives is not a logit for each token.
        let count =
            if self.model.is_encoder_task() { usize::MAX } else { self.model.program.outputs() };
        usize::try_from(id).is_ok_and(|id| id < count)
    }
}

fn is_of_files(name: &str) -> bool {
    Parameters::OF_FILES.contains(&name) || FOREIGN_OF_FILES.split(' ').any(|known| known == name)
}

/// The parameter that asks for a kind of search that the engine lacks, and that kind.
fn lacking_search(p: &Parameters) -> Option<(&'static str, &'static str)> {
    if p.num_beams > Some(MAX_BEAMS) {
        return Some(("num_beams", "a search with so many beams"));
    }
    // Without groups, a file's `diversity_penalty` is a leftover.
    let mut searches = lacking_searches(p, p).filter(|it| it.parameter != "diversity_penalty");
    searches.find(|it| it.applies).map(|it| (it.parameter, it.name))
}

fn lacking(name: &str, place: &str, what: &str) -> StartError {
    StartError::Lacking(format!("`{name}` in {place} asks for {what}, which the engine lacks"))
}
