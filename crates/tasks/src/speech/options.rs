//! A request's parameters for transcribing, checked and merged with the model's.

use serde_json::{Map, Value};
use store::Major;

use crate::error::Error;
use crate::input::Notices;
use crate::model::ModelInfo;
use crate::parameters::Parameters;
use crate::parameters::pipelines::{SPEECH, SPEECH_SEARCH};
use crate::parameters::value::{self, FromJson, nearest, object, shorten};
use crate::settings::Dialect;
use crate::whisper::Speech;

const HARMLESS: [&str; 6] =
    ["batch_size", "num_workers", "ignore_warning", "use_cache", "cache_salt", "do_sample"];

const NESTS: [&str; 2] = ["generate_kwargs", "generation_parameters"];

const MAX_TEMPERATURES: usize = 8;
const MAX_PROMPT_BYTES: usize = 8 << 10;

pub struct Options {
    pub search: Parameters,
    /// Each is tried on a window until one passes the thresholds.
    pub temperatures: Vec<f32>,
    pub language: Option<String>,
    pub task: Option<String>,
    /// The tokens of a text that the recording is taken to follow.
    pub prompt: Vec<u32>,
    pub has_timestamps: bool,
    pub shows_language: bool,
    /// Whether a window follows the text before it.
    pub is_conditioned: bool,
    pub most_compression: Option<f32>,
    pub least_logprob: Option<f32>,
    pub most_silence: Option<f32>,
}

impl Options {
    /// `is_pipeline` adds the defaults of transformers' pipeline to those of the model.
    pub fn read(
        model: &ModelInfo,
        speech: &Speech,
        layered: Map<String, Value>,
        is_pipeline: bool,
        notices: &mut Notices,
    ) -> Result<Self, Error> {
        // A request's own come after the operator's, and win whether or not either is nested.
        let mut given = Map::new();
        for (name, value) in layered.into_iter().filter(|(_, value)| !value.is_null()) {
            match NESTS.contains(&name.as_str()) {
                true => given.extend(object(&name, Some(value))?),
                false => drop(given.insert(name, value)),
            }
        }
        given.retain(|_, value| !value.is_null());
        let search = search(model, &given, is_pipeline, notices)?;
        let get = |name| given.get(name).or(speech.defaults.get(name)).unwrap_or(&Value::Null);
        if get("return_timestamps").is_string() {
            return Err(Error::invalid(
                "`return_timestamps` asks for the times of words, which the engine lacks",
            )
            .fix("Set it to true for those of segments, or start with --fallback always."));
        }
        let temperatures = match get("temperature") {
            Value::Null => Some(vec![0.0]),
            Value::Array(list) => list.iter().map(f32::from_json).collect(),
            one => f32::from_json(one).map(|one| vec![one]),
        };
        let is_sound = |all: &Vec<f32>| {
            (1..=MAX_TEMPERATURES).contains(&all.len()) && all.iter().all(|&it| it >= 0.0)
        };
        let temperatures = temperatures.filter(is_sound).ok_or_else(|| {
            let given = value::excerpt(get("temperature"));
            Error::invalid(format!("`temperature` must be 1 to {MAX_TEMPERATURES} numbers, none below 0. Given: {given}"))
        })?;
        if given.get("do_sample") == Some(&true.into()) && temperatures == [0.0] {
            notices.ignored("do_sample", "only a `temperature` above 0 makes this model sample");
        }
        if given.contains_key("num_beams")
            && search.num_beams > Some(1)
            && !temperatures.contains(&0.0)
        {
            notices.ignored("num_beams", "a `temperature` above 0 samples one sequence");
        }
        let text = |name| value::read::<String>(name, get(name));
        let flag = |name| value::read(name, get(name)).map(|flag| flag == Some(true));
        let number = |name| value::read::<f32>(name, get(name));
        let options = Self {
            search,
            temperatures,
            language: text("language")?,
            task: text("task")?,
            prompt: prompt(model, speech, text("prompt")?.unwrap_or_default().trim(), notices)?,
            has_timestamps: flag("return_timestamps")?,
            shows_language: flag("return_language")?,
            is_conditioned: flag("condition_on_prev_tokens")?,
            most_compression: number("compression_ratio_threshold")?,
            least_logprob: number("logprob_threshold")?,
            most_silence: number("no_speech_threshold")?,
        };
        speech.tokens.prompt(
            options.language.as_deref(),
            options.task.as_deref(),
            options.has_timestamps,
        )?;
        Ok(options)
    }
}

fn search(
    model: &ModelInfo,
    given: &Map<String, Value>,
    is_pipeline: bool,
    notices: &mut Notices,
) -> Result<Parameters, Error> {
    let mut asked = Parameters::default();
    for (name, value) in given {
        let own = || SPEECH.iter().map(|it| it.name);
        if SPEECH_SEARCH.split(' ').any(|known| known == name) {
            asked.set(name, value)?;
        } else if ["chunk_length_s", "stride_length_s"].contains(&name.as_str()) {
            notices.ignored(name, "each window begins where the one before it left off");
        } else if own().all(|known| known != name) && !HARMLESS.contains(&name.as_str()) {
            let name = shorten(name);
            let fix = match nearest(name, own().chain(SPEECH_SEARCH.split(' '))) {
                Some(near) => format!("Did you mean `{near}`?"),
                None => "Remove it; docs/media.md lists the names.".into(),
            };
            return Err(
                Error::invalid(format!("`{name}` is not a parameter of {}", model.task)).fix(fix)
            );
        }
    }
    asked.check_ranges()?;
    let mut defaults = model.defaults.of(Dialect::Toolkit).clone();
    if asked.max_length.is_some() {
        defaults.max_new_tokens = None;
    }
    let mut search = Parameters { num_return_sequences: None, ..asked.or(&defaults) };
    if is_pipeline && model.defaults.saved_by == Major::Five {
        search.num_beams.get_or_insert(5);
        search.max_new_tokens =
            search.max_new_tokens.or(search.max_length.is_none().then_some(256));
    }
    Ok(search)
}

/// A prompt may fill half of the decoder, and of a longer one the end counts.
fn prompt(
    model: &ModelInfo,
    speech: &Speech,
    text: &str,
    notices: &mut Notices,
) -> Result<Vec<u32>, Error> {
    if text.len() > MAX_PROMPT_BYTES {
        return Err(Error::invalid(format!(
            "`prompt` must have at most {MAX_PROMPT_BYTES} bytes. Given: {}",
            text.len()
        )));
    }
    let mut ids =
        if text.is_empty() { Vec::new() } else { model.tokenizer.ids(&format!(" {text}"))? };
    if ids.iter().any(|&id| model.tokenizer.eos_token_id().is_some_and(|end| id >= end)) {
        return Err(Error::invalid(
            "`prompt` must be plain text, with no special token or timestamp",
        ));
    }
    let most = (speech.positions / 2).saturating_sub(1);
    if ids.len() > most {
        notices.push(format!("`prompt` was truncated to its last {most} tokens"));
        ids.drain(..ids.len() - most);
    }
    Ok(ids)
}
