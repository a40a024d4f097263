//! A request that has been read, and how it becomes a reply. This is the same for every protocol.

use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, HeaderValue, Response, header};
use serde_json::{Map, Value};
use tasks::{
    Answer, Encode, Error, Event, Input, Leased, ModelInfo, Notices, Priority, Request, Service,
    Streamed, Summary, Update, Usage, cost,
};

use crate::body::off_thread_if_long;
use crate::error::ApiError;
use crate::format::{Format, Media};
use crate::part::Part;
use crate::sheet;

const SAMPLED_VECTORS: usize = 16;

/// Reads one route's body.
pub type Read = fn(&Context, Value) -> Result<Call, ApiError>;

/// What a protocol may need besides the body.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub model: &'a ModelInfo,
    pub model_id: &'a str,
    /// The operator's `--parameters`, which go beneath each request's own.
    pub defaults: &'a Map<String, Value>,
    pub max_client_batch_size: Option<usize>,
    pub headers: &'a HeaderMap,
    pub format: Format,
}

pub struct Call {
    pub request: Request,
    /// What the protocol has to tell the caller, such as a key that it ignored.
    pub notices: Notices,
    pub(crate) writer: Box<dyn Writer>,
    pub(crate) stream: Option<(Style, Events)>,
}

/// Writes a whole answer.
pub trait Writer: Send + Sync {
    /// Writes the answer to the input at `index`.
    fn item(&self, index: usize, answer: &Answer) -> Part;

    /// Finishes the one item, or the list of them.
    fn whole(&self, answers: Part, _usage: &Usage) -> Part {
        answers
    }

    /// What to tell a caller whose list's answer is over the limit. `None` lifts the limit.
    fn if_too_long(&self) -> Option<&'static str> {
        Some("Send the list as several requests.")
    }

    fn reword(&self, error: Error) -> Error {
        error
    }
}

/// Writes the tokens as they come. It also gets the inputs that are to be echoed.
type WriteTokens = dyn FnOnce(Streamed<Event>, Echoes) -> Updates + Send;
type Echoes = Vec<Leased<Input>>;

/// Where a stream's events come from.
pub(crate) enum Events {
    Live(Box<WriteTokens>),
    /// The whole answer is written first, as a list of events.
    Afterwards,
}

/// A stream's events, each a line of JSON.
pub type Updates = BoxStream<'static, Result<Update<String>, Error>>;

/// How a protocol's streams report an error, and how they end.
#[derive(Clone, Copy)]
pub struct Style {
    /// It also gets the number of events before it.
    pub error: fn(&ApiError, usize) -> Value,
    pub ending: &'static str,
    /// Whether each event is named after its `type`, which is its first key.
    pub names_events: bool,
}

impl Style {
    /// An error is its usual body, and nothing marks the end.
    pub(crate) const TGI: Self =
        Self { error: |error, _| error.body(tasks::Dialect::Tgi), ending: "", names_events: false };

    pub fn name_of(self, event: &str) -> Option<&str> {
        event.strip_prefix(r#"{"type":""#).filter(|_| self.names_events)?.split('"').next()
    }
}

/// A whole answer that is not yet joined into a body. Its lease covers the joining.
pub struct Written {
    pub answer: Leased<Part>,
    pub summary: Summary,
}

pub struct Reply {
    pub content: Content,
    pub summary: Summary,
}

pub enum Content {
    /// The body is in pieces, since joining them would take their memory twice.
    Whole(Response<Leased<Vec<Vec<u8>>>>),
    Events(Leased<Updates>, Style),
}

impl Call {
    pub(crate) fn new(request: Request, notices: Notices, writer: impl Writer + 'static) -> Self {
        Self { request, notices, writer: Box::new(writer), stream: None }
    }

    /// Each answer is written as soon as it is ready, since that is many times smaller.
    pub async fn write(self, service: &Service, priority: Priority) -> Result<Written, Error> {
        let Self { request, notices, writer, .. } = self;
        let most = service.model.settings.max_answer_bytes;
        let vectors =
            if let Request::Encode(Encode::Embed(texts), _) = &request { texts.count() } else { 0 };
        let mut lease = service.budget.lease();
        let mut items = Vec::new();
        let mut bytes = 0;
        let mut keep = |position: Option<usize>, answer: &Answer| {
            let part = off_thread_if_long(cost::effort(answer), || {
                writer.item(position.unwrap_or(0), answer)
            });
            if position.is_none() {
                lease.settle(part.bytes());
            } else {
                lease.extend(cost::item(part.bytes()))?;
            }
            bytes += part.bytes();
            // Vectors are all of about one size, so the first few show that the rest will not fit.
            let foreseen = bytes / (items.len() + 1).max(SAMPLED_VECTORS) * vectors / 10 * 9;
            let is_too_long = position.is_some() && bytes.max(foreseen) > most;
            if let Some(fix) = writer.if_too_long().filter(|_| is_too_long) {
                let problem = format!("the answer to a list must have at most {most} bytes");
                return Err(Error::invalid(problem).fix(fix));
            }
            items.push((position, part));
            Ok(())
        };
        let answered = tasks::answer(service, request, priority, &mut keep).await;
        let mut summary = Summary { notices, ..Summary::default() };
        summary.merge(&answered.map_err(|error| writer.reword(error))?);
        items.sort_unstable_by_key(|item| item.0);
        let answers = match items.pop_if(|item| item.0.is_none()) {
            Some((_, only)) => only,
            None => Part::List(items.into_iter().map(|item| item.1).collect()),
        };
        let answer = off_thread_if_long(bytes, || writer.whole(answers, &summary.usage));
        Ok(Written { answer: lease.hold(answer), summary })
    }
}

impl Reply {
    /// Answers a call, whole or as the stream that it asks for.
    pub async fn to(
        call: Leased<Call>,
        service: &Arc<Service>,
        media: Media,
    ) -> Result<Self, ApiError> {
        let Leased { value: mut call, lease } = call;
        let Some((style, events)) = call.stream.take() else {
            return Self::written(call.write(service, Priority::Interactive).await?, media);
        };
        let (updates, summary) = match (events, call.request) {
            (Events::Live(write), Request::Generate(request) | Request::Converse(_, request)) => {
                let (streamed, echoes) = tasks::stream(service, request).await?;
                let mut summary = Summary { notices: call.notices, ..Summary::default() };
                summary.merge(&streamed.summary);
                (lease.hold(write(streamed, echoes)), summary)
            }
            (_, request) => {
                let Written { answer, summary } =
                    Call { request, ..call }.write(service, Priority::Interactive).await?;
                let events =
                    answer.value.into_items().into_iter().map(|it| Update::Event(it.into_json()));
                let updates = stream::iter(events.chain([Update::Done(summary.usage)]).map(Ok));
                (answer.lease.hold(updates.boxed()), summary)
            }
        };
        Ok(Self { content: Content::Events(updates, style), summary })
    }

    pub fn written(
        Written { mut answer, mut summary }: Written,
        media: Media,
    ) -> Result<Self, ApiError> {
        let bytes = answer.bytes();
        answer.lease.grow(sheet::joining_cost(bytes, media.format))?;
        let join =
            |answer| sheet::document(answer, media.format, &mut summary.notices).map(|it| vec![it]);
        let body = off_thread_if_long(bytes, || answer.try_map(join))?;
        Ok(Self::whole(body, media, summary))
    }

    pub fn whole(mut body: Leased<Vec<Vec<u8>>>, media: Media, summary: Summary) -> Self {
        body.value.iter_mut().for_each(Vec::shrink_to_fit);
        body.lease.settle(body.iter().map(|piece| size_of_val(piece) + piece.len()).sum());
        let mut response = Response::new(body);
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media.name));
        Self { content: Content::Whole(response), summary }
    }
}
