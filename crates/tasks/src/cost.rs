//! What the parts of a request take of the [`crate::Budget`], with the allocator's
//! share and the copies that are made on the way out.

use engine::{EVENT_VALUES, Event, Job};
use serde_json::Value;

use crate::answer::{self, Answer};
use crate::input::{Grammar, Input};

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
/// A sequence's mask on its way from a helper to the engine: three copies, for 262,144 tokens.
const MASKS: usize = 96 << 10;
/// A token that is kept for a new helper to replay, in a vector that may be doubling.
const REPLAYED: usize = 3 * size_of::<u32>();
/// A label, a span or the like, apart from its text: the answer, and its keys and numbers as written.
const RESULT: usize = 512;
/// The most bytes of a float in JSON, with its comma.
pub const FLOAT: usize = 24;

pub fn ids(count: usize) -> usize {
    count * size_of::<u32>()
}

/// An encoder's outputs, as the engine's events and then side by side.
pub fn outputs(count: usize) -> usize {
    count.div_ceil(EVENT_VALUES) * size_of::<Event>() + count * size_of::<f32>()
}

/// A job is held in the ledger, and once more on its way to the engine or in it. The plan has the
/// engine's copy of the input.
pub fn job(template: &Job, input_tokens: usize) -> usize {
    let rules = &template.rules;
    let phrases = rules.sequence_bias.iter().map(|(tokens, _)| tokens).chain(&rules.bad_words);
    let phrases = phrases.chain(template.choices.iter().flat_map(|choices| &choices.tokens));
    let phrases: usize = phrases.map(|phrase| SMALL_VECTOR + ids(phrase.len())).sum();
    let suppressed = ids(rules.suppress_tokens.len() + rules.begin_suppress_tokens.len());
    JOB + ids(input_tokens) + 2 * (phrases + suppressed)
}

/// What is kept of an engine's event, and what that takes when it is written.
pub fn kept(event: &Event, has_details: bool, has_grammar: bool) -> usize {
    let when = |is_so, bytes| if is_so { bytes } else { 0 };
    match event {
        Event::Token { .. } => TOKEN + when(has_details, DETAIL) + when(has_grammar, REPLAYED),
        Event::Alternative { .. } | Event::PromptAlternative { .. } | Event::PromptScore { .. } => {
            TOKEN + DETAIL
        }
        _ => 0,
    }
}

/// A grammar's text, its copy on the way to a helper, and its masks. The helper holds its parser.
pub fn grammar(text_bytes: usize) -> usize {
    MASKS + 2 * text_bytes
}

pub fn streamed(event: &answer::Event) -> usize {
    let end = event.end.as_ref().map_or(0, |end| end.text.len() + end.message.bytes());
    let deltas = event.deltas.iter().map(|delta| size_of_val(delta) + delta.text().len());
    EVENT + event.token.top.len() * TOKEN + end + deltas.sum::<usize>()
}

/// The parser of a chat's answer, apart from its text.
pub const CHAT_PARSER: usize = 8 << 10;

/// Text in a chat's parser. A call is there as it was written, as JSON and in the message, and
/// for a moment as parsed values, which is by far the most.
pub fn parsed_chat(bytes: usize) -> usize {
    32 * bytes
}

/// What a message gains when it is fitted to a template: its reasoning under two more names, and its
/// calls with their arguments parsed, as turns of their own or as text.
pub(crate) fn fitting(message: &Value) -> usize {
    let reasoning = ["reasoning", "reasoning_content", "thinking"].map(|key| value(&message[key]));
    let call = |call: &Value| {
        let text = call["function"]["arguments"].as_str().unwrap_or_default();
        4 * value(call) + crate::parsing::parsing_cost(text.as_bytes())
    };
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    3 * reasoning.iter().sum::<usize>() + calls.map(call).sum::<usize>()
}

/// A grammar that has been built for tools, and its text on the way to the compiler.
pub fn rules(grammar: &Grammar) -> usize {
    match grammar {
        Grammar::Json { schema, .. } => 2 * value(schema),
        Grammar::Regex(pattern) => 2 * pattern.len(),
        Grammar::Rules { lark, parts } => 3 * lark.len() + parts.iter().map(rules).sum::<usize>(),
    }
}

/// An item of a list once it is written: its bytes, and their copy in the whole answer. That may be
/// copied once more, but only when the items have been dropped.
pub fn item(bytes: usize) -> usize {
    2 * (bytes + SMALL_VECTOR)
}

/// A result with a text, while it is written. The text is there three times: in the answer, and in
/// a buffer that may have just doubled.
pub fn result(text_bytes: usize) -> usize {
    RESULT + 3 * text_bytes
}

/// An answer while it is written.
pub fn writing(answer: &Answer) -> usize {
    match answer {
        // These took their memory before the work, so as not to fail after it.
        Answer::Texts(_) | Answer::Conversation { .. } | Answer::Tokens { .. } => 0,
        Answer::Label { label, .. } => result(value(label)),
        Answer::Labels { text, labels, .. } => {
            result(text.len() + labels.iter().map(value).sum::<usize>())
        }
        Answer::Entity { span, .. } | Answer::Span(span) => result(span.text.len()),
        Answer::Filled { text, .. } => result(text.len()),
        Answer::Ranked { text, .. } => result(text.as_ref().map_or(0, String::len)),
        Answer::Score(_) => result(0),
        Answer::Text(text) => result(text.len()),
        Answer::Sparse(elements) => result(elements.len() * 2 * FLOAT),
        Answer::Spelled(tokens) => result(tokens.iter().map(|it| 4 * FLOAT + it.text.len()).sum()),
        Answer::Transcript(transcript) => {
            let parts = transcript.chunks.len() + transcript.segments.len();
            let tokens: usize = transcript.segments.iter().map(|it| it.tokens.len()).sum();
            parts * RESULT + result(2 * transcript.text.len() + 8 * tokens)
        }
        Answer::Vector(values) | Answer::HiddenStates { values, .. } => {
            RESULT + values.len() * (size_of::<f32>() + FLOAT)
        }
        Answer::List(answers) => answers.iter().map(writing).sum(),
    }
}

/// About how many bytes an answer is written as, which says whether that takes long.
pub fn effort(answer: &Answer) -> usize {
    match answer {
        Answer::Texts(output) => {
            DETAIL * (output.summary.usage.generated_tokens + output.prefill.len())
        }
        Answer::Tokens { tokens, .. } => DETAIL * tokens.len(),
        other => writing(other),
    }
}

/// The tokens of a text of this length, listed and written, if every byte is a token.
pub fn listed_tokens(bytes: usize) -> usize {
    bytes * (size_of::<answer::TextToken>() + 72)
}

/// One copy of an input.
pub fn input(input: &Input) -> usize {
    match input {
        Input::Text(text) => text.len(),
        Input::Tokens(tokens) => ids(tokens.len()),
        Input::Chat(messages) => messages.iter().map(value).sum(),
    }
}

pub fn value(json: &Value) -> usize {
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

/// An input that each of these sequences repeats. Each repeats it three times: joined to the new
/// text, as JSON, and in the whole answer. The request's own lease covers one of those copies, and
/// a stream's framing makes one more.
pub fn echo(bytes: usize, sequences: usize, is_streamed: bool) -> usize {
    bytes.saturating_mul(3 * sequences - 1 + usize::from(is_streamed))
}

/// A chat while its template runs: the template's copy, its joined strings, and its output.
pub fn rendering(bytes: usize) -> usize {
    3 * bytes
}
