//! OpenAI's `logprobs`, which has one shape in chats and another in completions.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tasks::{PromptToken, Token};

/// How far on a prompt's token is looked for, where the tokenizer has changed the text before it.
const SEARCHED_BYTES: usize = 32;

/// Lists that are text already. As values, a long answer's would take many megabytes.
pub type Scores = BTreeMap<&'static str, Box<RawValue>>;

fn list(items: impl Iterator<Item = Value>) -> Box<RawValue> {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    RawValue::from_string(format!("[{}]", items.join(","))).expect("each item is JSON")
}

/// How many characters a token adds to the answer's text.
pub fn characters(token: &Token) -> usize {
    if token.special { 0 } else { token.text.chars().count() }
}

pub fn of_chat<'a>(tokens: impl Iterator<Item = &'a Token>) -> Scores {
    let entry = |Token { text, logprob, bytes, .. }: &Token| json!({"token": text, "logprob": logprob, "bytes": bytes});
    let content = tokens.map(|token| {
        let mut chosen = entry(token);
        chosen["top_logprobs"] = token.top.iter().map(entry).collect();
        chosen
    });
    Scores::from([("content", list(content))])
}

/// One token of a completion or of its prompt.
struct Position<'a> {
    id: u32,
    text: &'a str,
    logprob: Option<f32>,
    top: &'a [Token],
    /// The characters before it in the choice's text.
    offset: usize,
}

/// `offset` is the number of characters between the echo and the first of `tokens`.
pub fn of_completion<'a>(
    echo: &'a str,
    prefill: &'a [PromptToken],
    tokens: impl Iterator<Item = &'a Token>,
    mut offset: usize,
) -> Scores {
    let mut positions = locate(echo, prefill);
    offset += echo.chars().count();
    for token @ Token { id, text, logprob, top, .. } in tokens {
        positions.push(Position { id: *id, text, logprob: Some(*logprob), top, offset });
        offset += characters(token);
    }
    let column = |cell: fn(&Position) -> Value| list(positions.iter().map(cell));
    Scores::from([
        ("tokens", column(|position| position.text.into())),
        ("token_logprobs", column(|position| position.logprob.into())),
        ("top_logprobs", column(likeliest)),
        ("text_offset", column(|position| position.offset.into())),
    ])
}

/// Finds a prompt's tokens in its text. As in an answer, a character belongs to the token that
/// completes it. A token that the text lacks, such as an added BOS, takes no room.
fn locate<'a>(echo: &'a str, prefill: &'a [PromptToken]) -> Vec<Position<'a>> {
    let mut at = kept_from(echo, prefill);
    let mut offset = echo[..at].chars().count();
    let position = |PromptToken { id, text, bytes, logprob, top }: &'a PromptToken| {
        let mut position = Position { id: *id, text, logprob: *logprob, top, offset };
        let rest = &echo.as_bytes()[at..];
        // SentencePiece puts a space before the first word.
        let mut spellings = [&bytes[..], bytes.trim_ascii_start()].into_iter();
        let here = spellings.find(|it| rest.starts_with(it)).map(<[u8]>::len);
        let later = || {
            let skipped =
                rest.windows(bytes.len()).take(SEARCHED_BYTES).position(|it| *it == **bytes);
            skipped.filter(|_| logprob.is_some()).map(|skipped| skipped + bytes.len())
        };
        if let Some(length) = here.or_else(later) {
            position.text =
                &echo[echo.floor_char_boundary(at)..echo.floor_char_boundary(at + length)];
            offset += position.text.chars().count();
            at += length;
        }
        position
    };
    prefill.iter().map(position).collect()
}

/// Where the tokens begin in the text. A prompt that was truncated keeps its end, after any BOS.
fn kept_from(echo: &str, prefill: &[PromptToken]) -> usize {
    let start = |tokens: &[PromptToken]| {
        let kept: Vec<u8> = tokens.iter().flat_map(|token| token.bytes.iter().copied()).collect();
        echo.as_bytes().strip_suffix(&kept[..]).filter(|_| !kept.is_empty()).map(<[u8]>::len)
    };
    let start = start(prefill).or_else(|| start(prefill.get(1..)?));
    start.filter(|&at| echo.is_char_boundary(at)).unwrap_or(0)
}

/// The alternatives and the token itself, by their texts. Of two with one text, the likelier stays.
fn likeliest(position: &Position) -> Value {
    let Some(logprob) = position.logprob else { return Value::Null };
    let mut scores = Map::new();
    for other in position.top {
        let text = match str::from_utf8(&other.bytes) {
            _ if other.id == position.id => position.text.to_owned(),
            Ok(text) => text.to_owned(),
            Err(_) => format!("bytes:{}", other.bytes.escape_ascii()),
        };
        scores.entry(text).or_insert(other.logprob.into());
    }
    scores.entry(position.text).or_insert(logprob.into());
    scores.into()
}
