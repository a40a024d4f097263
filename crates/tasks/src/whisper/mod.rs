//! What a Whisper's files say of its spectrogram and its tokens.

pub mod languages;

use engine::{Media, Model};
use media::Spectrogram;
use serde::Deserialize;
use serde_json::{Map, Value};
use store::Repository;

use crate::error::{Error, StartError};
use crate::files::read_processor;
use crate::parameters::value::shorten;

/// The keys of its generation settings that a request may set too.
const OF_REQUESTS: [&str; 7] = [
    "compression_ratio_threshold",
    "condition_on_prev_tokens",
    "language",
    "logprob_threshold",
    "no_speech_threshold",
    "return_timestamps",
    "task",
];

pub struct Speech {
    pub spectrogram: Spectrogram,
    /// The most tokens of the decoder.
    pub positions: usize,
    pub tokens: Tokens,
    /// The parameters that go beneath a request's.
    pub defaults: Map<String, Value>,
}

type Ids = std::collections::BTreeMap<String, u32>;

#[derive(Deserialize)]
pub struct Tokens {
    pub lang_to_id: Option<Ids>,
    task_to_id: Option<Ids>,
    is_multilingual: Option<bool>,
    pub no_timestamps_token_id: Option<u32>,
    pub prev_sot_token_id: Option<u32>,
    pub max_initial_timestamp_index: Option<u32>,
    /// The tokens after the start token, each with its position.
    forced_decoder_ids: Option<Vec<(usize, Option<u32>)>>,
}

impl Speech {
    pub fn read(repository: &Repository, model: &Model) -> Result<Option<Self>, StartError> {
        let Some(Media::Audio { bins, rows }) = model.media else { return Ok(None) };
        let spectrogram = Spectrogram { bins, window: 2 * rows };
        read_processor(repository, "feature_extractor", Spectrogram::KEYS, |it| {
            spectrogram.check(it)
        })?;
        let config = repository.config();
        let keys = repository.json("generation_config.json")?.filter(Value::is_object);
        let mut keys = keys.unwrap_or_else(|| config.clone());
        if keys["forced_decoder_ids"].is_null() {
            keys["forced_decoder_ids"] = config["forced_decoder_ids"].clone();
        }
        let mistake = |problem: String| {
            StartError::Model(format!("in generation_config.json, {problem}; mend the file"))
        };
        let tokens = Tokens::deserialize(&keys)
            .map_err(|error| mistake(format!("a token id is misshapen: {error}")))?;
        let mut forced = tokens.forced_decoder_ids.iter().flatten().zip(1..);
        if forced.any(|(token, position)| token.0 != position) {
            return Err(mistake("the positions of `forced_decoder_ids` must count from 1".into()));
        }
        let given = OF_REQUESTS.into_iter().filter(|key| !keys[key].is_null());
        let defaults = given.map(|key| (key.to_owned(), keys[key].clone())).collect();
        Ok(Some(Self { spectrogram, positions: model.positions.unwrap_or(0), tokens, defaults }))
    }
}

impl Tokens {
    /// What follows the start token. `None` holds the place of a language that is to be detected.
    pub fn prompt(
        &self,
        language: Option<&str>,
        task: Option<&str>,
        has_timestamps: bool,
    ) -> Result<Vec<Option<u32>>, Error> {
        // A model for English alone has no token for it, nor for transcribing.
        let is_english = self.is_multilingual == Some(false);
        let language = language.filter(|it| !is_english || languages::token(it) != "<|en|>");
        let task = task.filter(|&it| !is_english || it != "transcribe");
        let find = |name, key, ids: &Option<Ids>, token: &str, given: &str| {
            let Some(ids) = ids.as_ref().filter(|_| !is_english) else {
                let why = if is_english {
                    "it only transcribes English".into()
                } else {
                    format!("its generation_config.json has no `{key}`")
                };
                return Err(Error::invalid(format!("`{name}` does not suit this model: {why}"))
                    .fix("Leave it out."));
            };
            ids.get(token).copied().ok_or_else(|| {
                let known = Vec::from_iter(ids.keys().map(|it| languages::bare(it))).join(", ");
                Error::invalid(format!(
                    "`{name}` must be one of {known}. Given: {:?}",
                    shorten(given)
                ))
            })
        };
        let is_forced = language.is_none() && task.is_none();
        let forced = self.forced_decoder_ids.iter().flatten().filter(|_| is_forced);
        let mut prompt = Vec::from_iter(forced.map(|it| it.1));
        if let Some(language) = language {
            prompt.push(Some(find(
                "language",
                "lang_to_id",
                &self.lang_to_id,
                &languages::token(language),
                language,
            )?));
        } else if prompt.is_empty() {
            prompt.push(None);
        }
        if let Some(task) = task.or(language.and(self.task_to_id.as_ref()).and(Some("transcribe")))
        {
            prompt.push(Some(find("task", "task_to_id", &self.task_to_id, task, task)?));
        }
        let mut may_detect = self.lang_to_id.is_some();
        prompt.retain(|token| std::mem::take(&mut may_detect) || token.is_some());
        match self.no_timestamps_token_id {
            Some(mark) => {
                prompt.pop_if(|last| *last == Some(mark));
                prompt.extend((!has_timestamps).then_some(Some(mark)));
            }
            None if has_timestamps => {
                let problem = "timestamps, which a recording longer than one window needs too, take a \
                    `no_timestamps_token_id` in the model's generation_config.json";
                return Err(Error::invalid(problem)
                    .fix("Copy that file from the model that it was tuned from."));
            }
            None => {}
        }
        Ok(prompt)
    }
}
