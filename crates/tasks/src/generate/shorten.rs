//! What to give up of a prompt that is too long, so that its instructions and its question stay.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::length::input_room;
use super::options::Options;
use super::prompt::{content, encode, passage};
use super::turn::Turn;
use crate::cost;
use crate::error::Error;
use crate::input::{Input, Notices};
use crate::service::Service;
use crate::text::{Encoded, Passage};

/// The passage for an input that `long_input` may cut or chunk. Of a chat that is too long, the oldest
/// turns go first. If that is not enough, all but the part to cut is in its prefix and suffix.
pub async fn framed(
    service: &Service,
    options: &Options,
    input: Input,
    turn: Option<&Arc<Turn>>,
    notices: &mut Notices,
) -> Result<Passage, Error> {
    let p = &options.parameters;
    let Input::Chat(messages) = input else {
        let whole = passage(service, input, p, turn).await?;
        let part = p.cut_range.map(|range| bytes_of(&whole.text, range)).transpose()?;
        return Ok(frame(service, whole, part));
    };
    let mut lease = options.lease.sibling();
    lease.grow(messages.iter().map(cost::value).sum())?;
    let room = input_room(&service.model, options.lengths.longest);
    let room = options.lengths.cut.map_or(room, |cut| cut.tokens);
    let is_system = |it: &&Value| it["role"] == "system";
    let system = messages.iter().take_while(is_system).count();
    let from = async |start: usize| {
        let kept = [&messages[..system], &messages[start..]].concat();
        let passage = passage(service, Input::Chat(kept), p, turn).await?;
        let fits = matches!(encode(service, &passage, None, room).await?.0, Encoded::Fits { .. });
        Ok::<_, Error>((passage, fits))
    };
    if let (whole, true) = from(system).await? {
        return Ok(whole);
    }

    // A turn starts with the user's message, so no tool's result is left without its call.
    let later = (system + 1..messages.len()).filter(|&index| messages[index]["role"] == "user");
    let starts: Vec<_> = [system].into_iter().chain(later).collect();
    let (mut too_early, mut kept) = (0, starts.len() - 1);
    while too_early + 1 < kept {
        let middle = too_early.midpoint(kept);
        *(if from(starts[middle]).await?.1 { &mut kept } else { &mut too_early }) = middle;
    }
    let start = starts[kept];
    if start > system {
        notices.push(format!(
            "input was truncated: its {} oldest messages were dropped",
            start - system
        ));
    }
    let (shortest, fits) = from(start).await?;
    if fits {
        return Ok(shortest);
    }
    let part = match (p.cut_range, messages.last().and_then(content)) {
        (Some(range), Some(last)) => Some(last[bytes_of(&last, range)?].to_owned()),
        _ => messages[..system]
            .iter()
            .chain(&messages[start..])
            .filter_map(content)
            .max_by_key(String::len),
    };
    // Templates trim a message.
    let place = part
        .as_deref()
        .map(str::trim)
        .and_then(|part| shortest.text.rfind(part).map(|at| at..at + part.len()));
    Ok(frame(service, shortest, place))
}

/// Where the characters of `cut_range` are in `text`.
fn bytes_of(text: &str, (start, end): (usize, usize)) -> Result<Range<usize>, Error> {
    let at = |count| text.char_indices().map(|(at, _)| at).chain([text.len()]).nth(count);
    match (at(start), at(end)) {
        (Some(start), Some(end)) if start <= end => Ok(start..end),
        _ => Err(Error::invalid(format!(
            "`cut_range` must be in order, and within the text's {} characters. Given: [{start}, {end}]",
            text.chars().count()
        ))),
    }
}

/// Leaves only `part` as the passage's text. What is around it is encoded whole, so if that is too
/// long for a window, the passage stays as it is.
fn frame(service: &Service, whole: Passage, part: Option<Range<usize>>) -> Passage {
    let most = service.model.tokenizer.window() / 2;
    let text = whole.text.as_str();
    let is_usable = |part: &Range<usize>| !part.is_empty() && text.len() - part.len() <= most;
    let Some(part) = part.filter(is_usable) else { return whole };
    Passage {
        prefix: [&*whole.prefix, &text[..part.start]].concat().into(),
        suffix: text[part.end..].into(),
        text: Arc::new(text[part].into()),
        ..whole.clone()
    }
}
