//! Refusals and failures, and how each dialect puts them on the wire.

use std::borrow::Cow;
use std::time::Duration;

use http::{HeaderValue, Response, StatusCode, header};
use serde_json::{Value, json};
use tasks::{Dialect, ErrorKind, Shortage};

#[derive(Clone, Debug)]
pub struct ApiError {
    pub kind: Kind,
    pub problem: String,
    fix: Option<Cow<'static, str>>,
    /// What to log in place of `problem`, if that may quote the request anywhere.
    pub summary: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The body is not in the format that it claims.
    Malformed,
    Invalid,
    /// A list has no inputs, which TEI tells from other mistakes.
    Empty,
    /// The model has no head for the route.
    Unsuited,
    /// Invalid, under an `error_type` that TGI has for just this case.
    Named(&'static str),
    Template,
    Generation,
    UnknownContentType,
    NotAcceptable,
    TooLarge,
    SlowBody,
    Unauthorized,
    Forbidden,
    NoRoute,
    NoModel,
    WrongMethod,
    /// A model of that name is loaded.
    Conflict,
    /// A model does not fit beside those that are loaded.
    NoRoom,
    WorkerDied,
    Overloaded {
        retry_after: Duration,
    },
    Unavailable,
    Deadline,
}

impl Kind {
    pub const TOOL: Self = Self::Named("tool_error");

    /// TGI's status; its `error_type`, from which its clients pick an exception; and the
    /// toolkit's `type`.
    fn wire(self) -> (u16, &'static str, &'static str) {
        const ANY: &str = "InternalServerException";
        match self {
            Self::Malformed => (400, "validation", ANY),
            Self::Invalid => (422, "validation", ANY),
            Self::Empty => (400, "validation", ANY),
            Self::Unsuited => (424, "validation", ANY),
            Self::Named(name) => (422, name, ANY),
            Self::Template => (422, "template_error", ANY),
            Self::Generation => (424, "generation", ANY),
            Self::UnknownContentType => (415, "validation", ANY),
            Self::NotAcceptable => (406, "validation", ANY),
            Self::TooLarge => (413, "validation", "PayloadTooLargeException"),
            Self::SlowBody => (408, "timeout", "RequestTimeoutException"),
            Self::Unauthorized => (401, "unauthorized", "UnauthorizedException"),
            Self::Forbidden => (403, "forbidden", "AccessDeniedException"),
            Self::NoRoute => (404, "not_found", "ResourceNotFoundException"),
            Self::NoModel => (404, "not_found", "ModelNotFoundException"),
            Self::WrongMethod => (405, "method_not_allowed", "MethodNotAllowedException"),
            Self::Conflict => (409, "conflict", "ConflictStatusException"),
            Self::NoRoom => (507, "out_of_memory", ANY),
            Self::WorkerDied => (500, "worker_died", ANY),
            Self::Overloaded { .. } => (429, "overloaded", "ServiceUnavailableException"),
            Self::Unavailable => (503, "unavailable", "ServiceUnavailableException"),
            Self::Deadline => (504, "deadline", "RequestTimeoutException"),
        }
    }

    pub fn name(self) -> &'static str {
        self.wire().1
    }

    /// Whether what was sent is at fault, so that sending it again cannot help.
    pub fn is_bad_input(self) -> bool {
        matches!(
            self,
            Self::Malformed
                | Self::Invalid
                | Self::Empty
                | Self::Unsuited
                | Self::Named(_)
                | Self::Template
                | Self::Generation
        )
    }

    pub fn status(self, dialect: Dialect) -> StatusCode {
        let is_format = matches!(self, Self::UnknownContentType | Self::NotAcceptable);
        if dialect == Dialect::Toolkit && (self.is_bad_input() || is_format) {
            return StatusCode::BAD_REQUEST;
        }
        StatusCode::from_u16(self.wire().0).expect("the table holds statuses")
    }
}

impl ApiError {
    /// The problem has no full stop.
    pub fn new(kind: Kind, problem: impl Into<String>) -> Self {
        Self { kind, problem: problem.into(), fix: None, summary: None }
    }

    pub fn invalid(problem: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, problem)
    }

    /// Adds what to do about it, as a sentence.
    pub fn fix(self, fix: impl Into<Cow<'static, str>>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn logged_as(self, summary: &'static str) -> Self {
        Self { summary: Some(summary), ..self }
    }

    pub fn at_line(self, line: usize) -> Self {
        Self { problem: format!("line {line}: {}", self.problem), ..self }
    }

    /// A reader's refusal of a body, as the error of one record among several.
    pub(crate) fn into_refusal(self) -> tasks::Error {
        let Self { kind, problem, fix, summary } = self;
        let kind = if kind == Kind::TOOL { ErrorKind::Tool } else { ErrorKind::Validation };
        tasks::Error { kind, problem, fix: fix.map(Cow::into_owned), summary }
    }

    pub fn message(&self) -> String {
        match &self.fix {
            Some(fix) => format!("{}. {fix}", self.problem),
            None => self.problem.clone(),
        }
    }

    /// Both containers' keys. Under `error`, TGI's dialect has exactly TGI's text.
    pub fn body(&self, dialect: Dialect) -> Value {
        let in_tgi = |prefix| format!("{prefix}: {}", self.problem);
        let error = match self.kind {
            _ if dialect == Dialect::Toolkit => self.message(),
            Kind::Invalid => in_tgi("Input validation error"),
            Kind::Template => in_tgi("Template error"),
            Kind::Generation => in_tgi("Request failed during generation"),
            Kind::Overloaded { .. } => "Model is overloaded".into(),
            _ => self.message(),
        };
        let (_, error_type, exception) = self.kind.wire();
        json!({
            "code": self.kind.status(dialect).as_u16(),
            "type": exception,
            "message": self.message(),
            "error": error,
            "error_type": error_type,
        })
    }

    /// The error stays among its extensions, for a protocol that words errors in its own way.
    pub fn response(&self, dialect: Dialect) -> Response<String> {
        let mut response = Response::new(self.body(dialect).to_string());
        *response.status_mut() = self.kind.status(dialect);
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response.extensions_mut().insert(self.clone());
        let (name, value) = match self.kind {
            Kind::Overloaded { retry_after } => {
                // Its connection is of more use to someone who is not being told to go away.
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
                (header::RETRY_AFTER, retry_after.as_millis().div_ceil(1000).max(1).to_string())
            }
            Kind::Unavailable => (header::RETRY_AFTER, "5".to_owned()),
            Kind::Unauthorized => (header::WWW_AUTHENTICATE, "Bearer".to_owned()),
            _ => return response,
        };
        response.headers_mut().insert(name, value.try_into().expect("it is ASCII"));
        response
    }
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message())
    }
}

impl From<tasks::Error> for ApiError {
    fn from(error: tasks::Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Validation | ErrorKind::OverBudget => Kind::Invalid,
            ErrorKind::Template => Kind::Template,
            ErrorKind::Tool => Kind::TOOL,
            ErrorKind::Generation => Kind::Generation,
            ErrorKind::Overloaded => Kind::Overloaded { retry_after: Duration::ZERO },
            ErrorKind::TooLarge => Kind::TooLarge,
            ErrorKind::Unavailable => Kind::Unavailable,
        };
        Self {
            kind,
            problem: error.problem,
            fix: error.fix.map(Cow::Owned),
            summary: error.summary,
        }
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> Self {
        shortage.of_body().into()
    }
}
