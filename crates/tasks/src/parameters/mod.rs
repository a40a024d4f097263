//! Every request parameter, declared once, under the name that users know it by.

pub(crate) mod defaults;
pub mod foreign;
mod guided;
pub mod tools;
pub mod value;

use std::fmt::Display;

use engine::{EarlyStopping, FrequencyPenalty, MAX_BEAMS};
use serde_json::{Map, Value, json};

pub use self::guided::is_guided;
use self::tools::{ToolChoice, Tools};
use self::value::{FromJson, read};
use crate::error::Error;
use crate::input::{Grammar, LongInput, MAX_SEQUENCES};

/// TGI's name, transformers' and `InferenceClient`'s.
pub const STOP_NAMES: [&str; 3] = ["stop", "stop_strings", "stop_sequences"];

/// The longest `prefix`, stop string or `stop_sequence`.
const MAX_PHRASE_BYTES: usize = 8192;
const MAX_STOP_TOKENS: usize = 256;
const MAX_CHOICES: usize = 512;
// TGI's texts leave out the ends of some ranges, which are harmless and so are answered.
const POSITIVE: &str = "strictly positive";
const FRACTION: &str = "> 0.0 and < 1.0";
const PENALTY: &str = ">= -2.0 and <= 2.0";

/// `name: Type`, then `[file]` if a model's files can give it a default, then `=> check` if not
/// every value of the type is valid.
macro_rules! parameters {
    ($($(#[$doc:meta])* $name:ident: $kind:ty $([$file:ident])? $(=> $check:expr)?,)*) => {
        /// The parameters of both containers, and ours. `None` is unset. `docs/parameters.md`
        /// gives each one's meaning.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Parameters {
            $($(#[$doc])* pub $name: Option<$kind>,)*
        }

        impl Parameters {
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            pub const OF_FILES: &[&str] = &[$($(parameters!($file $name),)?)*];

            /// The JSON schema of one of [`Self::NAMES`], or of another name of `stop`.
            pub fn schema(name: &str) -> Option<Value> {
                let schema = match if STOP_NAMES.contains(&name) { "stop" } else { name } {
                    $(stringify!($name) => <$kind>::schema(),)*
                    _ => return None,
                };
                Some(json!({"anyOf": [schema, {"type": "null"}]}))
            }

            /// Checks the ranges that depend on neither the model nor the settings.
            pub fn check_ranges(&self) -> Result<(), Error> {
                $($(if let Some(value) = &self.$name {
                    let check: &dyn Fn(&str, &$kind) -> Result<(), Error> = &$check;
                    check(stringify!($name), value)?;
                })?)*
                Ok(())
            }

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
    (file $name:ident) => {
        stringify!($name)
    };
}

parameters! {
    max_new_tokens: usize [file] => rule(|it| it > 0, POSITIVE),
    max_length: usize [file],
    min_new_tokens: usize [file],
    min_length: usize [file],
    /// Whether an answer runs to its end, where neither the request nor the model has a length, and
    /// draws a notice if a limit cuts it.
    whole_answers: bool,
    max_time: f64 [file] => rule(|it| it > 0.0, POSITIVE),
    /// In JSON, a string or a list.
    stop: Vec<String> => |name, stops| stops.iter().try_for_each(|it| phrase(name, it)),
    /// Each stops a sequence as a stop string does. The end tokens stay in force.
    stop_token_ids: Vec<u32> => |name, ids| stop_tokens(name, ids),
    /// The toolkit's: its tokens replace the end token.
    stop_sequence: String => |name, text| phrase(name, text),

    do_sample: bool [file],
    /// Zero, or nearly, is greedy.
    temperature: f32 [file] => rule(|it| it >= 0.0, POSITIVE),
    top_k: i64 [file] => rule(|it| it >= 0, POSITIVE),
    top_p: f32 [file] => within(0.0, 1.0, FRACTION),
    min_p: f32 [file] => within(0.0, 1.0, "from 0 to 1"),
    typical_p: f32 [file] => rule(|it| it > 0.0 && it <= 1.0, FRACTION),
    epsilon_cutoff: f32 [file] => within(0.0, 1.0, "from 0 to 1"),
    eta_cutoff: f32 [file] => within(0.0, 1.0, "from 0 to 1"),
    seed: u64,
    /// OpenAI's `n`.
    num_return_sequences: usize [file] => count(MAX_SEQUENCES),
    best_of: usize,

    num_beams: usize [file] => count(MAX_BEAMS),
    length_penalty: f64 [file],
    early_stopping: EarlyStopping [file],
    num_beam_groups: usize [file],
    diversity_penalty: f32 [file],
    penalty_alpha: f32 [file],
    renormalize_logits: bool [file],

    watermark: bool,
    repetition_penalty: f32 [file] => rule(|it| it > 0.0, POSITIVE),
    encoder_repetition_penalty: f32 [file] => rule(|it| it > 0.0, POSITIVE),
    /// JSON gives TGI's formula, `Share`; OpenAI's is `Count`.
    frequency_penalty: FrequencyPenalty => |name, penalty| {
        let (FrequencyPenalty::Share(amount) | FrequencyPenalty::Count(amount)) = penalty;
        within(-2.0, 2.0, PENALTY)(name, amount)
    },
    presence_penalty: f32 => within(-2.0, 2.0, PENALTY),
    no_repeat_ngram_size: usize [file],
    encoder_no_repeat_ngram_size: usize [file],
    exponential_decay_length_penalty: (usize, f32) [file],
    bad_words_ids: Vec<Vec<u32>> [file],
    sequence_bias: Vec<(Vec<u32>, f32)> [file],
    /// In JSON, OpenAI's object from token id to bias.
    logit_bias: std::collections::BTreeMap<u32, f32>,
    suppress_tokens: Vec<u32> [file],
    begin_suppress_tokens: Vec<u32> [file],
    /// In JSON, TGI's `{type, value}` or OpenAI's `response_format`.
    grammar: Grammar,
    /// Whole texts, of which the likeliest is the answer. Each gets a score, and the scores sum to one.
    choices: Vec<String> => |name, texts| choices(name, texts),

    eos_token_id: Vec<u32> [file],
    bos_token_id: u32 [file],
    pad_token_id: i64 [file],
    decoder_start_token_id: u32 [file],
    forced_bos_token_id: u32 [file],
    forced_eos_token_id: u32 [file],

    /// mBART's codes, such as `en_XX`.
    src_lang: String,
    tgt_lang: String,
    prefix: String [file] => |name, text| phrase(name, text),
    add_special_tokens: bool,
    continue_final_message: bool,
    /// More variables for the chat template, such as Qwen3's `enable_thinking`.
    chat_template_kwargs: Map<String, Value>,
    tools: Tools,
    tool_choice: ToolChoice,
    parallel_tool_calls: bool,
    tool_prompt: String => |name, text| phrase(name, text),
    reasoning_effort: String => |name, text| phrase(name, text),
    include_reasoning: bool,
    truncate: usize,
    truncation: bool,
    handle_long_generation: String,
    long_input: LongInput,
    /// The characters of a text, or of a chat's last message, that `long_input` may cut or chunk.
    cut_range: (usize, usize),

    /// Whether the containers' answers repeat the input.
    return_full_text: bool,
    return_tensors: bool,
    clean_up_tokenization_spaces: bool,
    /// Whether the tokens are written. A [`crate::Sequence`] always has them.
    details: bool,
    decoder_input_details: bool,
    /// OpenAI's `top_logprobs`.
    top_n_tokens: usize,
    confidence: bool,

    /// The name of a LoRA adapter that is served beside the model.
    adapter_id: String,
    /// Requests share cached prefixes only if they have the same one.
    cache_salt: String,
}

impl Parameters {
    /// Reads one parameter from JSON, where null is unset. False if the name is not one of
    /// [`Self::NAMES`], nor another name of `stop` or `grammar`.
    pub fn set(&mut self, name: &str, value: &Value) -> Result<bool, Error> {
        if is_guided(name) {
            self.grammar = guided::read(name, value)?.or(self.grammar.take());
            return Ok(true);
        }
        if name == "tools" && !value.is_null() {
            // Its refusal says which tool is wrong, and how.
            self.tools = Some(Tools::read(value)?).filter(|tools| !tools.0.is_empty());
            return Ok(true);
        }
        if !STOP_NAMES.contains(&name) {
            // The toolkit takes the name of a strategy too, and for one text they are all the same.
            return self.assign(
                name,
                match (name, value.as_str()) {
                    ("truncation", Some("longest_first" | "only_first")) => &Value::Bool(true),
                    ("truncation", Some("do_not_truncate" | "only_second")) => &Value::Bool(false),
                    ("adapter_id", _) if value == false => &Value::Null,
                    _ => value,
                },
            );
        }
        // Some clients send the strings under two of the names, or an empty list under one.
        let given: Option<Vec<String>> = read(name, value)?;
        if let Some(mut given) = given.filter(|given| Some(given) != self.stop.as_ref()) {
            self.stop.get_or_insert_default().append(&mut given);
        }
        Ok(true)
    }
}

/// Refuses a value that is not `valid`. Where TGI has a text for a rule, it is used exactly.
pub(crate) fn rule<T: Copy + Display>(
    valid: impl Fn(T) -> bool,
    must_be: impl Display,
) -> impl Fn(&str, &T) -> Result<(), Error> {
    move |name, &value| match valid(value) {
        true => Ok(()),
        false => Err(Error::invalid(format!("`{name}` must be {must_be}"))
            .fix(format!("It is {value}; change it or leave it out."))),
    }
}

fn within(least: f32, most: f32, must_be: &str) -> impl Fn(&str, &f32) -> Result<(), Error> {
    rule(move |value| (least..=most).contains(&value), must_be)
}

fn count(most: usize) -> impl Fn(&str, &usize) -> Result<(), Error> {
    rule(move |count| (1..=most).contains(&count), format!("from 1 to {most}"))
}

fn stop_tokens(name: &str, ids: &[u32]) -> Result<(), Error> {
    let range = format!("a list of at most {MAX_STOP_TOKENS} ids");
    rule(|count| count <= MAX_STOP_TOKENS, range)(name, &ids.len())
}

fn choices(name: &str, texts: &[String]) -> Result<(), Error> {
    let range = format!("a list of 2 to {MAX_CHOICES} texts");
    rule(|count| (2..=MAX_CHOICES).contains(&count), range)(name, &texts.len())?;
    match texts.iter().position(|text| text.trim().is_empty()) {
        Some(index) => Err(Error::invalid(format!("choice {index} is empty")).fix("Remove it.")),
        None => texts.iter().try_for_each(|text| phrase(name, text)),
    }
}

fn phrase(name: &str, text: &str) -> Result<(), Error> {
    match text.len() {
        0..=MAX_PHRASE_BYTES => Ok(()),
        bytes => Err(Error::invalid(format!(
            "`{name}` must have at most {MAX_PHRASE_BYTES} bytes. Given: {bytes}"
        ))),
    }
}
