//! What the parts of an answer in the making take of the [`crate::Budget`], with the allocator's
//! share and the copies that are made on the way out.

use engine::{EVENT_NUMBERS, Event, Job};
use serde_json::Value;

use crate::options::Options;
use crate::request::Input;

/// A job's future, its channel, its decoder and its entry in the ledger.
const JOB: usize = 6 << 10;
/// A vector or a string, apart from its contents.
const SMALL_VECTOR: usize = 64;
/// A token, its bytes, its text, and that text again in the sequence's.
const TOKEN: usize = 208;
/// The same token as JSON.
const DETAIL: usize = 256;
/// A token that waits for a stream's reader.
const EVENT: usize = 336;
/// A compiled grammar apart from its lexer, and the masks of its sequence.
const GRAMMAR: usize = 96 << 10;
/// The rows that a grammar's parser keeps for each token.
const PARSED: usize = 256;

pub fn ids(count: usize) -> usize {
    count * size_of::<u32>()
}

/// A reading's numbers, as the engine's events and then side by side.
pub fn numbers(count: usize) -> usize {
    count.div_ceil(EVENT_NUMBERS) * size_of::<Event>() + count * size_of::<f32>()
}

/// A job is held in the ledger, and once more on its way to the engine or in it. The plan has the
/// engine's copy of the input.
pub fn job(template: &Job, input_tokens: usize) -> usize {
    let rules = &template.rules;
    let phrases = rules.sequence_bias.iter().map(|(tokens, _)| tokens).chain(&rules.bad_words);
    let phrases: usize = phrases.map(|phrase| SMALL_VECTOR + ids(phrase.len())).sum();
    let suppressed = ids(rules.suppress_tokens.len() + rules.begin_suppress_tokens.len());
    JOB + ids(input_tokens) + 2 * (phrases + suppressed)
}

/// What is kept of an engine's event.
pub fn kept(event: &Event, options: &Options) -> usize {
    let when = |is_so, bytes| if is_so { bytes } else { 0 };
    match event {
        Event::Token { .. } => {
            let has_details = options.parameters.details == Some(true);
            TOKEN + when(has_details, DETAIL) + when(options.job.masked, PARSED)
        }
        Event::Alternative { .. } | Event::PromptAlternative { .. } | Event::PromptScore { .. } => {
            TOKEN + DETAIL
        }
        _ => 0,
    }
}

/// The lexer counts what its tables hold, and they may have just doubled.
pub fn grammar(lexer_bytes: usize) -> usize {
    GRAMMAR + 2 * lexer_bytes
}

pub fn streamed(event: &crate::Event) -> usize {
    let end = event.end.as_ref().map_or(0, |end| end.text.len());
    EVENT + event.token.top.len() * TOKEN + end
}

/// The JSON of a list's item, which is then joined with the others and put in brackets.
pub fn item(json: &str) -> usize {
    3 * json.len() + SMALL_VECTOR
}

/// One copy of an input.
pub fn input(input: &Input) -> usize {
    match input {
        Input::Text(text) => text.len(),
        Input::Tokens(tokens) => ids(tokens.len()),
        Input::Chat(messages) => messages.iter().map(value).sum(),
    }
}

fn value(json: &Value) -> usize {
    let inside = match json {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(value).sum(),
        Value::Object(entries) => {
            entries.iter().map(|(key, item)| SMALL_VECTOR + key.len() + value(item)).sum()
        }
        _ => 0,
    };
    size_of::<Value>() + inside
}

/// An input that each of these sequences repeats. Its body's lease covers two of the copies, and
/// a stream's framing makes one more.
pub fn echo(bytes: usize, sequences: usize, is_streamed: bool) -> usize {
    bytes.saturating_mul(3 * sequences - 2 + usize::from(is_streamed))
}

/// A chat while its template runs: the template's copy, its joined strings, and its output.
pub fn rendering(bytes: usize) -> usize {
    3 * bytes
}
