//! Every request parameter, declared once, under the name that users know it by.

pub(crate) mod defaults;
pub mod foreign;
mod guided;
mod meaning;
pub mod pipelines;
pub mod tools;
pub mod value;

use std::fmt::Display;

use engine::{EarlyStopping, FrequencyPenalty, MAX_BEAMS};
use serde_json::{Map, Value};

pub use self::guided::is_guided;
pub use self::meaning::described;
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
/// every value of the type is valid. The doc comment is the meaning that the OpenAPI document
/// shows, and ends with any default: see [`described`].
macro_rules! parameters {
    ($($(#[doc = $doc:literal])* $name:ident: $kind:ty $([$file:ident])? $(=> $check:expr)?,)*) => {
        /// The parameters of both containers, and ours. `None` is unset.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Parameters {
            $($(#[doc = $doc])* pub $name: Option<$kind>,)*
        }

        impl Parameters {
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            pub const OF_FILES: &[&str] = &[$($(parameters!($file $name),)?)*];

            /// The JSON schema of one of [`Self::NAMES`], or of another name of `stop`.
            pub fn schema(name: &str) -> Option<Value> {
                let (schema, meaning) = match if STOP_NAMES.contains(&name) { "stop" } else { name } {
                    $(stringify!($name) => (<$kind>::schema(), concat!($($doc),*)),)*
                    _ => return None,
                };
                Some(meaning::of_generation(schema, meaning, Self::OF_FILES.contains(&name)))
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
    /// The most tokens to generate. Default: all the room that is left, or 20 in the toolkit's
    /// dialect.
    max_new_tokens: usize [file] => rule(|it| it > 0, POSITIVE),
    /// The most tokens, counting the prompt or the start token. `max_new_tokens` wins.
    max_length: usize [file],
    /// End tokens are banned until this many tokens are generated. Default: 0.
    min_new_tokens: usize [file],
    /// The fewest tokens, counting the prompt or the start token. Default: 0.
    min_length: usize [file],
    /// Whether an answer runs to its end, where neither the request nor the model has a length, and
    /// draws a notice if a limit cuts it. Default: false.
    whole_answers: bool,
    /// Seconds of generation after which the text so far is returned.
    max_time: f64 [file] => rule(|it| it > 0.0, POSITIVE),
    /// A string or a list of them. The text ends with the first to be completed.
    stop: Vec<String> => |name, stops| stops.iter().try_for_each(|it| phrase(name, it)),
    /// Each stops a sequence as a stop string does. The end tokens stay in force.
    stop_token_ids: Vec<u32> => |name, ids| stop_tokens(name, ids),
    /// The toolkit's: a text whose tokens replace the end token.
    stop_sequence: String => |name, text| phrase(name, text),

    /// Draws tokens at random. Default: false, but in TGI's dialect true with any sampling filter,
    /// a `temperature` other than 1, or no `parameters` at all.
    do_sample: bool [file],
    /// Divides the scores when sampling. Zero, or nearly, is greedy. Default: 1.
    temperature: f32 [file] => rule(|it| it >= 0.0, POSITIVE),
    /// Samples among this many of the likeliest tokens. Default: all, or 50 in the toolkit's
    /// dialect.
    top_k: i64 [file] => rule(|it| it >= 0, POSITIVE),
    /// Samples among the likeliest tokens whose probabilities add up to this. Default: 1.
    top_p: f32 [file] => within(0.0, 1.0, FRACTION),
    /// Samples among tokens at least this share as likely as the likeliest. Default: 0.
    min_p: f32 [file] => within(0.0, 1.0, "from 0 to 1"),
    /// Samples among the most typical tokens whose probabilities add up to this. Default: 1.
    typical_p: f32 [file] => rule(|it| it > 0.0 && it <= 1.0, FRACTION),
    /// Samples among tokens with at least this probability. Default: 0.
    epsilon_cutoff: f32 [file] => within(0.0, 1.0, "from 0 to 1"),
    /// Like `epsilon_cutoff`, but lower where the entropy is high. Default: 0.
    eta_cutoff: f32 [file] => within(0.0, 1.0, "from 0 to 1"),
    /// Gives the same sample in any batch. Default: a random one.
    seed: u64,
    /// How many samples or beams are returned for each input. Default: 1.
    num_return_sequences: usize [file] => count(MAX_SEQUENCES),
    /// Draws this many samples, and returns the likeliest by its mean. Default: 1.
    best_of: usize,

    /// The width of a beam search, up to 16. Default: 1.
    num_beams: usize [file] => count(MAX_BEAMS),
    /// The exponent of the length by which a finished beam's score is divided. Default: 1.
    length_penalty: f64 [file],
    /// Whether a beam search ends once `num_beams` beams have finished. Default: false.
    early_stopping: EarlyStopping [file],
    /// For diverse beam search, which is refused. Default: 1.
    num_beam_groups: usize [file],
    /// For diverse beam search, which is refused. Default: 0.
    diversity_penalty: f32 [file],
    /// For contrastive search, which is refused.
    penalty_alpha: f32 [file],
    /// Makes a beam's scores log-probabilities again after penalties and bans. Default: false.
    renormalize_logits: bool [file],

    /// Marks the answer as TGI does, for transformers' detector to find. Default: false.
    watermark: bool,
    /// Above 1, makes tokens that have appeared less likely. Default: 1.
    repetition_penalty: f32 [file] => rule(|it| it > 0.0, POSITIVE),
    /// Above 1, makes the input's tokens more likely. Default: 1.
    encoder_repetition_penalty: f32 [file] => rule(|it| it > 0.0, POSITIVE),
    /// From -2 to 2, subtracted from a token's score times its share of the sequence, or on
    /// OpenAI's routes times its count. Default: 0.
    frequency_penalty: FrequencyPenalty => |name, penalty| {
        let (FrequencyPenalty::Share(amount) | FrequencyPenalty::Count(amount)) = penalty;
        within(-2.0, 2.0, PENALTY)(name, amount)
    },
    /// From -2 to 2, subtracted from the score of every token generated so far. Default: 0.
    presence_penalty: f32 => within(-2.0, 2.0, PENALTY),
    /// No run of this many tokens occurs twice. Zero is off. Default: 0.
    no_repeat_ngram_size: usize [file],
    /// No run of this many tokens is copied from the input. Zero is off. Default: 0.
    encoder_no_repeat_ngram_size: usize [file],
    /// `[start index, factor]`: from that index on, the end token grows likelier.
    exponential_decay_length_penalty: (usize, f32) [file],
    /// Sequences of token ids that are never generated.
    bad_words_ids: Vec<Vec<u32>> [file],
    /// `[[[ids], bias], …]`: each bias is added to the token that would complete its sequence.
    sequence_bias: Vec<(Vec<u32>, f32)> [file],
    /// An object from token id to a bias that is added to its score.
    logit_bias: std::collections::BTreeMap<u32, f32>,
    /// Token ids that are never generated.
    suppress_tokens: Vec<u32> [file],
    /// Token ids that do not begin the answer.
    begin_suppress_tokens: Vec<u32> [file],
    /// A JSON schema or a regex for the answer: TGI's `{type, value}`, or OpenAI's
    /// `response_format`. vLLM's `guided_json`, `guided_regex`, `guided_choice` and
    /// `structured_outputs` set it too.
    grammar: Grammar,
    /// Whole texts, of which the likeliest is the answer. Each gets a score, and the scores sum to one.
    choices: Vec<String> => |name, texts| choices(name, texts),

    /// The end token, or up to 7 of them. Default: the model's.
    eos_token_id: Vec<u32> [file],
    /// The token that begins an empty prompt. Default: the model's.
    bos_token_id: u32 [file],
    /// The token that pads the rows of `return_tensors`. Default: the model's.
    pad_token_id: i64 [file],
    /// The token that an encoder-decoder starts from. Default: the model's.
    decoder_start_token_id: u32 [file],
    /// The token that is generated first. Default: the model's.
    forced_bos_token_id: u32 [file],
    /// The token that is generated last, when the length runs out.
    forced_eos_token_id: u32 [file],

    /// The input's language for mBART, NLLB or M2M100, such as `en_XX`. Default: the tokenizer's.
    src_lang: String,
    /// The language to translate into, for mBART, NLLB or M2M100. Default: the model's.
    tgt_lang: String,
    /// Goes before each text. Default: the task's.
    prefix: String [file] => |name, text| phrase(name, text),
    /// Whether a text gets the tokenizer's special tokens. Default: true.
    add_special_tokens: bool,
    /// Continues a chat's last message. Default: true if it is the assistant's.
    continue_final_message: bool,
    /// More variables for the chat template, such as Qwen3's `enable_thinking`.
    chat_template_kwargs: Map<String, Value>,
    /// Up to 128 functions that the model may call in a chat.
    tools: Tools,
    /// `auto`, `none`, `required`, or the function to call. Default: "auto".
    tool_choice: ToolChoice,
    /// If false, the answer ends with its first call. Default: true.
    parallel_tool_calls: bool,
    /// An instruction about the tools, which is added to the last message.
    tool_prompt: String => |name, text| phrase(name, text),
    /// Goes to the chat template. `none` turns thinking off. Default: the template's.
    reasoning_effort: String => |name, text| phrase(name, text),
    /// Whether reasoning is returned beside the content, or dropped. Default: true on OpenAI's
    /// routes and with `tools`; otherwise it stays in the text.
    include_reasoning: bool,
    /// Keeps only this many of the input's last tokens.
    truncate: usize,
    /// Cuts the input to the tokenizer's `model_max_length`. Default: false.
    truncation: bool,
    /// `hole` drops the start of the prompt to leave room for the answer.
    handle_long_generation: String,
    /// What becomes of an input over the limit. Default: that of `--long-input`.
    long_input: LongInput,
    /// The characters of a text, or of a chat's last message, that `long_input` may cut or chunk. Default: all.
    cut_range: (usize, usize),

    /// Puts the input in front of the answer. Default: false on `/generate`; elsewhere true for
    /// most decoder-only models.
    return_full_text: bool,
    /// Returns token ids in place of text. Default: false.
    return_tensors: bool,
    /// Removes spaces before punctuation. Default: true for the toolkit's `text-generation`.
    clean_up_tokenization_spaces: bool,
    /// Adds the finish reason, the seed, and each token with its log-probability. Default: false.
    details: bool,
    /// Adds the prompt's tokens and their log-probabilities. Not in streams. Default: false.
    decoder_input_details: bool,
    /// Adds this many of the likeliest tokens at each position. Default: 0.
    top_n_tokens: usize,
    /// Adds `confidence_score`, the product of the tokens' probabilities. Default: false.
    confidence: bool,

    /// The name of a LoRA adapter that is served beside the model. Default: the base answers.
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
