//! OpenAI's transcriptions and translations, whose body is a form.

use std::convert::Infallible;
use std::fmt::Write;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::{HeaderMap, header};
use multer::Multipart;
use serde_json::{Map, Value, json};
use tasks::parameters::value::shorten;
use tasks::{
    Answer, File, Given, Leased, Notices, Request, Segment, Service, Task, Transcribe, Transcript,
};

use super::STYLE;
use crate::body::{Body, off_thread_if_long};
use crate::call::{Call, Context, Events, Reply, Writer};
use crate::error::{ApiError, Kind};
use crate::format::{Format, Media};
use crate::layering::layered;
use crate::part::Part;

const PIECE_BYTES: usize = 64 << 10;
const MAX_FIELDS: usize = 64;
const MAX_FIELD_BYTES: usize = 16 << 10;

/// Fields that are text, and those that are JSON, among which vLLM's are ours too.
const TEXTS: [&str; 2] = ["language", "prompt"];
const VALUES: [&str; 7] =
    ["temperature", "seed", "top_p", "top_k", "min_p", "repetition_penalty", "num_beams"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    Json,
    Verbose,
    Text,
    Srt,
    Vtt,
    Events,
}

const LAYOUTS: [(&str, Layout); 5] = [
    ("json", Layout::Json),
    ("verbose_json", Layout::Verbose),
    ("text", Layout::Text),
    ("srt", Layout::Srt),
    ("vtt", Layout::Vtt),
];

pub struct Form {
    file: Option<Vec<u8>>,
    fields: Vec<(String, String)>,
}

impl Form {
    pub fn read(headers: &HeaderMap, body: Body) -> Result<Leased<Self>, ApiError> {
        let mut lease = body.lease.sibling();
        lease.grow(body.len())?;
        Self::parse(headers, &body, true).map(|form| lease.hold(form))
    }

    /// The model that a body names, which is known before the body is read for that model.
    pub fn model(headers: &HeaderMap, body: &[u8]) -> Result<Option<String>, ApiError> {
        Ok(Self::parse(headers, body, false)?.field("model").map(String::from))
    }

    fn parse(headers: &HeaderMap, body: &[u8], keeps_file: bool) -> Result<Self, ApiError> {
        let content_type = headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let boundary = multer::parse_boundary(content_type.unwrap_or_default()).map_err(|_| {
            ApiError::new(Kind::UnknownContentType, "the body must be multipart/form-data")
                .fix("Send the recording in the field `file`, as curl -F file=@PATH does.")
        })?;
        // The parser copies all that is ready, so it is made to wait between the pieces.
        let pieces =
            stream::iter(body.chunks(PIECE_BYTES).enumerate()).then(|(index, piece)| async move {
                if index > 0 {
                    futures::pending!();
                }
                Ok::<_, Infallible>(Bytes::copy_from_slice(piece))
            });
        let room = if keeps_file { body.len() } else { 0 };
        let mut parsing = pin!(Self::collect(Multipart::new(pieces, boundary), room));
        off_thread_if_long(body.len(), || {
            loop {
                if let Some(form) = parsing.as_mut().now_or_never() {
                    return form;
                }
            }
        })
    }

    /// The file is kept if there is `room` for it.
    async fn collect(mut parts: Multipart<'_>, room: usize) -> Result<Self, ApiError> {
        let malformed = |error: multer::Error| {
            ApiError::new(
                Kind::Malformed,
                format!("the form cannot be read: {:.200}", error.to_string()),
            )
            .logged_as("the form cannot be read")
        };
        let mut form = Self { file: None, fields: Vec::new() };
        while let Some(mut field) = parts.next_field().await.map_err(malformed)? {
            let name = shorten(field.name().unwrap_or_default()).to_owned();
            let is_file = name == "file";
            if is_file && form.file.is_some() {
                return Err(ApiError::invalid("the form must have one `file`")
                    .fix("Send a request for each."));
            }
            let mut bytes = Vec::with_capacity(if is_file { room } else { 0 });
            while let Some(chunk) = field.chunk().await.map_err(malformed)? {
                bytes.extend_from_slice(if is_file && room == 0 { &[] } else { &chunk });
                if !is_file && (form.fields.len() == MAX_FIELDS || bytes.len() > MAX_FIELD_BYTES) {
                    return Err(ApiError::invalid(format!(
                        "besides `file`, the form must have at most {MAX_FIELDS} fields of {MAX_FIELD_BYTES} bytes"
                    )));
                }
            }
            if is_file {
                form.file = Some(bytes);
            } else if !bytes.is_empty() {
                let text = String::from_utf8(bytes)
                    .map_err(|_| ApiError::invalid(format!("`{name}` is not UTF-8")))?;
                form.fields.push((name, text));
            }
        }
        Ok(form)
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.fields
            .iter()
            .rfind(|field| field.0 == name)
            .map(|field| field.1.trim())
            .filter(|it| !it.is_empty())
    }

    fn layout(&self) -> Result<Layout, ApiError> {
        let name = self.field("response_format").unwrap_or("json");
        let layout = LAYOUTS.iter().find(|it| it.0 == name).map(|it| it.1).ok_or_else(|| {
            let (names, name) = (LAYOUTS.map(|it| it.0).join(", "), shorten(name));
            ApiError::invalid(format!("`response_format` must be one of {names}. Given: {name:?}"))
        })?;
        match (self.field("stream").map(str::to_lowercase).as_deref(), layout) {
            (None | Some("false" | "0"), _) => Ok(layout),
            (Some("true" | "1"), Layout::Json | Layout::Text) => Ok(Layout::Events),
            _ => Err(ApiError::invalid(
                "`stream` must be false, or true with the `response_format` json or text",
            )),
        }
    }

    fn parameters(&self, notices: &mut Notices) -> Result<Map<String, Value>, ApiError> {
        let mut parameters = Map::new();
        for (name, text) in self.fields.iter().filter(|field| !field.1.trim().is_empty()) {
            match name.trim_end_matches("[]") {
                "model" | "response_format" | "stream" => {}
                "timestamp_granularities" if text == "segment" => {}
                "timestamp_granularities" => {
                    let problem = format!(
                        "`timestamp_granularities` must be segment. Given: {:?}",
                        shorten(text)
                    );
                    return Err(
                        ApiError::invalid(problem).fix("The engine does not time single words.")
                    );
                }
                name if TEXTS.contains(&name) => {
                    drop(parameters.insert(name.into(), text.as_str().into()))
                }
                name if VALUES.contains(&name) => {
                    let value = serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into());
                    parameters.insert(name.into(), value);
                }
                name => notices.ignored(name, "it is not supported"),
            }
        }
        Ok(parameters)
    }
}

/// Answers a form. A translation is into English.
pub async fn answer(
    context: &Context<'_>,
    service: &Arc<Service>,
    form: Leased<Form>,
    translates: bool,
) -> Result<Reply, ApiError> {
    context.model.check_does(&Task::Transcription)?;
    let layout = form.layout()?;
    let call = form.try_map(|form| {
        let mut notices = Notices::default();
        let mut parameters = form.parameters(&mut notices)?;
        let is_timed = matches!(layout, Layout::Verbose | Layout::Srt | Layout::Vtt);
        parameters.extend(is_timed.then(|| ("return_timestamps".into(), true.into())));
        parameters.extend(translates.then(|| ("task".into(), "translate".into())));
        let parameters = layered(context.defaults, parameters);
        let file = form.file.ok_or_else(|| {
            ApiError::invalid("`file` is missing").fix("Send the recording in that field.")
        })?;
        let file = Given::File(File::of_bytes(file, context.model.settings.files)?);
        let mut request = Transcribe::read(context.model, file, parameters, false, &mut notices)?;
        request.weighs_silence |= layout == Layout::Verbose;
        let call =
            Call::new(Request::Transcribe(request), notices, Transcription { layout, translates });
        Ok::<_, ApiError>(Call {
            stream: (layout == Layout::Events).then_some((STYLE, Events::Afterwards)),
            ..call
        })
    })?;
    let media = match layout {
        Layout::Text | Layout::Srt | Layout::Vtt => {
            Media { format: Format::Text, name: "text/plain; charset=utf-8" }
        }
        Layout::Json | Layout::Verbose | Layout::Events => Media::JSON,
    };
    Reply::to(call, service, media).await
}

struct Transcription {
    layout: Layout,
    translates: bool,
}

impl Writer for Transcription {
    fn item(&self, _: usize, answer: &Answer) -> Part {
        let Answer::Transcript(transcript) = answer else {
            unreachable!("a transcript was asked for")
        };
        let Transcript { text, language, seconds, chunks, segments } = &**transcript;
        let plain = |text: String| Format::Text.record().text("text", &text).end();
        let record = Format::Json.record();
        let usage = json!({"type": "duration", "seconds": seconds.ceil() as u64});
        match self.layout {
            Layout::Json => record.text("text", text.trim()).json("usage", &usage).end(),
            Layout::Verbose => record
                .text("task", if self.translates { "translate" } else { "transcribe" })
                .text("language", language.as_deref().unwrap_or("english"))
                .json("duration", seconds)
                .text("text", text.trim())
                .json("segments", segments)
                .json("usage", &usage)
                .end(),
            Layout::Text => plain(format!("{}\n", text.trim())),
            Layout::Srt => plain(subtitles(segments, false)),
            Layout::Vtt => plain(subtitles(segments, true)),
            Layout::Events => {
                // The pieces of the text once it is trimmed.
                let (mut rest, mut unseen) = (text.trim(), text.len() - text.trim_start().len());
                let mut events = Vec::new();
                for chunk in chunks {
                    let length = chunk.text.len().saturating_sub(unseen).min(rest.len());
                    unseen = unseen.saturating_sub(chunk.text.len());
                    let delta;
                    (delta, rest) = rest.split_at(length);
                    events.extend(
                        (length > 0)
                            .then(|| json!({"type": "transcript.text.delta", "delta": delta})),
                    );
                }
                events.push(json!({"type": "transcript.text.done", "text": text.trim()}));
                Part::List(events.iter().map(Part::json).collect())
            }
        }
    }
}

/// A cue's text stays on one line, and can be neither a time nor, in WebVTT, a tag.
fn subtitles(segments: &[Segment], is_vtt: bool) -> String {
    let time = |seconds: f64| {
        let thousandths = (seconds * 1000.0).round() as u64;
        let (whole, mark) = (thousandths / 1000, if is_vtt { '.' } else { ',' });
        format!(
            "{:02}:{:02}:{:02}{mark}{:03}",
            whole / 3600,
            whole / 60 % 60,
            whole % 60,
            thousandths % 1000
        )
    };
    let mut cues = String::from(if is_vtt { "WEBVTT\n\n" } else { "" });
    for Segment { id, start, end, text, .. } in segments {
        let text = text.trim().replace(['\r', '\n'], " ").replace("-->", "->");
        let (number, text) = match is_vtt {
            true => (String::new(), text.replace('&', "&amp;").replace('<', "&lt;")),
            false => (format!("{}\n", id + 1), text),
        };
        write!(cues, "{number}{} --> {}\n{text}\n\n", time(*start), time(*end))
            .expect("memory takes any write");
    }
    cues
}
