//! Every request parameter, declared once, under the name that users know it by.

use engine::{EarlyStopping, FrequencyPenalty};
use serde_json::{Map, Value};

use crate::error::Error;
use crate::guided;
use crate::json::{FromJson, excerpt};
use crate::request::{Grammar, LongInput};

/// TGI's name, transformers' and `InferenceClient`'s.
pub const STOP_NAMES: [&str; 3] = ["stop", "stop_strings", "stop_sequences"];

macro_rules! parameters {
    ($($(#[$doc:meta])* $name:ident: $kind:ty,)*) => {
        /// The parameters of both containers, and ours. `None` is unset. `docs/parameters.md`
        /// gives each one's meaning; ranges are checked when the request runs.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Parameters {
            $($(#[$doc])* pub $name: Option<$kind>,)*
        }

        impl Parameters {
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            fn assign(&mut self, name: &str, value: &Value) -> Result<bool, Error> {
                match name {
                    $(stringify!($name) => self.$name = read(name, value)?,)*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// Fills what is unset from `defaults`.
            pub fn or(self, defaults: &Self) -> Self {
                Self { $($name: self.$name.or_else(|| defaults.$name.clone()),)* }
            }
        }
    };
}

parameters! {
    max_new_tokens: usize,
    max_length: usize,
    min_new_tokens: usize,
    min_length: usize,
    max_time: f64,
    /// In JSON, a string or a list.
    stop: Vec<String>,
    /// Each stops a sequence as a stop string does. The end tokens stay in force.
    stop_token_ids: Vec<u32>,
    /// The toolkit's: its tokens replace the end token.
    stop_sequence: String,

    do_sample: bool,
    /// Zero, or nearly, is greedy.
    temperature: f32,
    top_k: i64,
    top_p: f32,
    min_p: f32,
    typical_p: f32,
    epsilon_cutoff: f32,
    eta_cutoff: f32,
    seed: u64,
    /// OpenAI's `n`.
    num_return_sequences: usize,
    best_of: usize,

    num_beams: usize,
    length_penalty: f64,
    early_stopping: EarlyStopping,
    num_beam_groups: usize,
    diversity_penalty: f32,
    penalty_alpha: f32,
    renormalize_logits: bool,

    repetition_penalty: f32,
    encoder_repetition_penalty: f32,
    /// JSON gives TGI's formula, `Share`; OpenAI's is `Count`.
    frequency_penalty: FrequencyPenalty,
    presence_penalty: f32,
    no_repeat_ngram_size: usize,
    encoder_no_repeat_ngram_size: usize,
    exponential_decay_length_penalty: (usize, f32),
    bad_words_ids: Vec<Vec<u32>>,
    sequence_bias: Vec<(Vec<u32>, f32)>,
    /// In JSON, OpenAI's object from token id to bias.
    logit_bias: std::collections::BTreeMap<u32, f32>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    /// In JSON, TGI's `{type, value}` or OpenAI's `response_format`.
    grammar: Grammar,

    eos_token_id: Vec<u32>,
    bos_token_id: u32,
    pad_token_id: i64,
    decoder_start_token_id: u32,
    forced_bos_token_id: u32,
    forced_eos_token_id: u32,

    /// mBART's codes, such as `en_XX`.
    src_lang: String,
    tgt_lang: String,
    prefix: String,
    add_special_tokens: bool,
    continue_final_message: bool,
    /// More variables for the chat template, such as Qwen3's `enable_thinking`.
    chat_template_kwargs: Map<String, Value>,
    truncate: usize,
    truncation: bool,
    handle_long_generation: String,
    long_input: LongInput,

    /// Shapes JSON answers only: [`crate::Sequence::text`] never holds the prompt.
    return_full_text: bool,
    return_tensors: bool,
    clean_up_tokenization_spaces: bool,
    /// Shapes JSON answers only: typed results always have their tokens.
    details: bool,
    decoder_input_details: bool,
    /// OpenAI's `top_logprobs`.
    top_n_tokens: usize,
    confidence: bool,
}

impl Parameters {
    /// Reads one parameter from JSON, where null is unset. False if the name is not one of
    /// [`Self::NAMES`], nor another name of `stop` or `grammar`.
    pub fn set(&mut self, name: &str, value: &Value) -> Result<bool, Error> {
        if guided::is_guided(name) {
            self.grammar = guided::read(name, value)?.or(self.grammar.take());
            return Ok(true);
        }
        if !STOP_NAMES.contains(&name) {
            return self.assign(name, value);
        }
        // Some clients send the strings under two of the names, or an empty list under one.
        let given: Option<Vec<String>> = read(name, value)?;
        if let Some(mut given) = given.filter(|given| Some(given) != self.stop.as_ref()) {
            self.stop.get_or_insert_default().append(&mut given);
        }
        Ok(true)
    }
}

fn read<T: FromJson>(name: &str, value: &Value) -> Result<Option<T>, Error> {
    // The toolkit takes the name of a strategy too, and for one text they are all the same.
    let value = match (name, value.as_str()) {
        ("truncation", Some("longest_first" | "only_first")) => &Value::Bool(true),
        ("truncation", Some("do_not_truncate" | "only_second")) => &Value::Bool(false),
        _ => value,
    };
    if value.is_null() {
        return Ok(None);
    }
    T::from_json(value).filter(|_| store::python_json::is_finite(value)).map(Some).ok_or_else(
        || Error::invalid(format!("`{name}` must be {}. Given: {}", T::expected(), excerpt(value))),
    )
}
