//! gpt-oss's answers, which are messages: a header with a channel and perhaps a recipient, and a
//! body.

use super::message::Delta;
use super::notation::json;
use super::protocol::{ENDS, START, Start};
use super::reader::Reader;
use crate::parameters::tools::is_in_name;

pub const CHANNEL: &str = "<|channel|>";
pub const MESSAGE: &str = "<|message|>";
const CONSTRAIN: &str = "<|constrain|>";
/// What a header's words may be, apart from a recipient.
const WORDS: [&str; 5] = ["assistant", "analysis", "commentary", "final", "json"];

#[derive(Default)]
struct Header {
    is_analysis: bool,
    recipient: Option<String>,
}

/// Reads messages until the answer is over. True if it has left the final one's body unread, for a
/// syntax that is not Harmony's.
pub async fn read(reader: &mut Reader, start: Start) -> bool {
    let offer = reader.protocol.tools.as_ref().map(|(offer, _)| offer.is_parallel);
    let mut has_header = start != Start::Answer;
    loop {
        let header = if has_header { header(reader).await } else { Some(Header::default()) };
        let end = match header {
            Some(Header { recipient: Some(name), .. }) if offer.is_some() => {
                let name = name.strip_prefix("functions.").unwrap_or(&name);
                if json::read(reader, name).await.is_some() {
                    reader.skip_space().await;
                    reader.eat_any(&ENDS).await.or(Some(ENDS[0])).filter(|_| offer == Some(true))
                } else {
                    reader.give_up(true);
                    reader.text_until(&ENDS, Delta::Content).await
                }
            }
            Some(Header { is_analysis: true, recipient: None }) => {
                reader.reasoning_until(&ENDS).await
            }
            Some(_) if reader.protocol.uses_tgi_method() => return true,
            _ => reader.text_until(&ENDS, Delta::Content).await,
        };
        if end != Some(ENDS[0]) || !reader.has_more().await {
            return false;
        }
        has_header = true;
    }
}

/// Reads up to a message's body. What is no header is given out as content.
async fn header(reader: &mut Reader) -> Option<Header> {
    let mut header = Header::default();
    let mut is_marked = false;
    loop {
        reader.skip_space().await;
        if reader.eat(MESSAGE).await {
            return Some(header);
        } else if reader.eat("to=").await {
            header.recipient = Some(reader.take_while(is_in_name).await);
        } else if reader.eat_any(&[START, CHANNEL, CONSTRAIN]).await.is_some() {
            is_marked = true;
        } else if let Some(word) = reader.eat_any(&WORDS).await {
            header.is_analysis |= word == "analysis";
        } else if is_marked && !reader.take_while(is_in_name).await.is_empty() {
            // Another type of content, or a word that the token limit has cut.
        } else {
            // A header that is only cut off says nothing, unless it is a call's.
            if header.recipient.is_some() || !is_marked || reader.has_more().await {
                reader.give_up(header.recipient.is_some());
            }
            return None;
        }
    }
}
