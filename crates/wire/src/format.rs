//! The formats of bodies and answers, and how headers choose them.

use http::{HeaderMap, HeaderName, header};
use mime::Mime;
use tasks::Dialect;

use crate::error::{ApiError, Kind};
use crate::text::{Encoding, UTF_8, excerpt};

pub const JSON: &str = "application/json";
/// What clients send when they are told nothing.
const VAGUE: [&str; 2] = ["application/octet-stream", "application/x-www-form-urlencoded"];
const OFFERED: &str = "application/json, application/jsonlines, text/csv or text/plain";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    JsonLines,
    Csv,
    Text,
    /// JSON Lines for a table whose header has a line too, which lists the keys of the results.
    HeadedJsonLines,
    /// NumPy's, in which only hidden states are written.
    Npy,
}

/// A format under the name that the caller used for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Media {
    pub format: Format,
    pub name: &'static str,
}

impl Media {
    pub const JSON: Self = Self { format: Format::Json, name: JSON };
    pub const JSON_LINES: Self = Self { format: Format::JsonLines, name: "application/jsonlines" };

    pub const NPY: Self = Self { format: Format::Npy, name: "application/x-npy" };

    const KNOWN: &[Self] = &[
        Self::JSON,
        Self::JSON_LINES,
        Self { format: Format::JsonLines, name: "application/jsonl" },
        Self { format: Format::JsonLines, name: "application/x-jsonlines" },
        Self { format: Format::JsonLines, name: "application/x-ndjson" },
        Self { format: Format::Csv, name: "text/csv; charset=utf-8" },
        Self { format: Format::Text, name: "text/plain; charset=utf-8" },
    ];

    fn named(mime: &Mime) -> Option<Self> {
        Self::KNOWN
            .iter()
            .find(|media| media.name.split(';').next() == Some(mime.essence_str()))
            .copied()
    }
}

fn text(headers: &HeaderMap, name: HeaderName) -> String {
    let value = headers.get(name).map_or(&[][..], |value| value.as_bytes());
    String::from_utf8_lossy(value).trim().trim_end_matches(';').to_lowercase()
}

/// Whether a body for a model that takes images or recordings is one, and not JSON or a table.
pub fn is_file(headers: &HeaderMap, body: &[u8]) -> bool {
    let given = text(headers, header::CONTENT_TYPE);
    let essence = given.split(';').next().unwrap_or_default().trim();
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
    match essence.is_empty() || VAGUE.contains(&essence) {
        true => !matches!(text.first(), None | Some(b'{' | b'[')),
        false => ["image", "audio", "video", "ogg"].iter().any(|kind| essence.contains(kind)),
    }
}

/// A body's format, and the encoding that it claims.
pub fn content_type(headers: &HeaderMap) -> Result<(Format, &'static Encoding), ApiError> {
    let given = text(headers, header::CONTENT_TYPE);
    if given.is_empty() {
        return Ok((Format::Json, UTF_8));
    }
    let unknown = |problem: &str, fix: &str| {
        let problem = format!("Content type {} {problem}", excerpt(&given, 80));
        ApiError::new(Kind::UnknownContentType, problem)
            .fix(fix.to_owned())
            .logged_as("the content type is not supported")
    };
    let unsupported = || unknown("is not supported", &format!("Send {OFFERED}."));
    let mime: Mime = given.parse().map_err(|_| unsupported())?;
    let is_json = VAGUE.contains(&mime.essence_str()) || mime.suffix() == Some(mime::JSON);
    let media = Media::named(&mime).or(is_json.then_some(Media::JSON)).ok_or_else(unsupported)?;
    let charset = mime.get_param(mime::CHARSET).map_or("utf-8", |charset| charset.as_str());
    let encoding = Encoding::for_label_no_replacement(charset.as_bytes());
    Ok((media.format, encoding.ok_or_else(|| unknown("has an unknown charset", "Send UTF-8."))?))
}

/// The format that `Accept` asks for, or `None` if any will do. Among equals JSON wins, since
/// many libraries list text first and mean nothing by it.
pub fn wanted(headers: &HeaderMap, dialect: Dialect) -> Result<Option<Media>, ApiError> {
    let accept = text(headers, header::ACCEPT);
    let ranges = accept.split(',').filter_map(|range| range.trim().parse::<Mime>().ok());
    let quality = |mime: &Mime| mime.get_param("q").and_then(|q| q.as_str().parse().ok());
    let ranges = ranges.map(|mime| (quality(&mime).unwrap_or(1.0f32), mime));
    let mut best = None;
    // TGI does not look at the header at all.
    let mut any = accept.is_empty() || dialect == Dialect::Tgi;
    for (quality, mime) in ranges.filter(|&(quality, _)| quality > 0.0) {
        any |= mime.subtype() == mime::STAR || mime.subtype() == mime::EVENT_STREAM;
        let Some(media) = Media::named(&mime) else { continue };
        let rank = (quality, media == Media::JSON);
        if best.is_none_or(|(best, _)| rank > best) {
            best = Some((rank, media));
        }
    }
    if best.is_none() && !any {
        let problem = format!("Accept type {} is not supported", excerpt(&accept, 80));
        return Err(ApiError::new(Kind::NotAcceptable, problem)
            .fix(format!("Ask for {OFFERED}."))
            .logged_as("no type in `Accept` is supported"));
    }
    Ok(best.map(|(_, media)| media))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accept_lists_are_ranked() {
        for (accept, expected) in [
            ("*/*", None),
            ("text/html, *; q=.2, */*; q=.2", None),
            ("text/plain, application/json, */*", Some(Format::Json)),
            ("application/json;q=0.5, Text/CSV; charset=utf-8", Some(Format::Csv)),
            ("text/csv;q=0, application/x-ndjson", Some(Format::JsonLines)),
        ] {
            let headers = HeaderMap::from_iter([(header::ACCEPT, accept.try_into().unwrap())]);
            let media = wanted(&headers, Dialect::Toolkit).unwrap();
            assert_eq!(media.map(|media| media.format), expected, "{accept}");
        }
    }
}
