//! Why a request fails, and why a service does not start.

use std::fmt;

use engine::{Failure, Refusal};

/// A request's failure. It displays as the problem followed by the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    /// What is wrong, in TGI's words where it has some. No full stop.
    pub problem: String,
    /// What to do about it, as a sentence, unless `problem` says so.
    pub fix: Option<String>,
    /// What to log in place of `problem`, if that holds a library's words, which may quote the
    /// request.
    pub summary: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is at fault. 400 in the toolkit, 422 in TGI.
    Validation,
    /// The model has no chat template, or the template refused the messages. 400 or 422.
    Template,
    /// The tools, the choice among them or an earlier call are at fault. 400 or 422.
    Tool,
    /// There is no room for the request now.
    Overloaded,
    /// The request's work or its answer would not fit in the memory for requests, even alone.
    /// 400 or 422.
    OverBudget,
    /// What the request brings would not fit there.
    TooLarge,
    /// The model could not answer this input. 400 in the toolkit, 424 in TGI.
    Generation,
    /// The engine has stopped, through no fault of the request.
    Unavailable,
}

impl Error {
    pub fn new(kind: ErrorKind, problem: impl Into<String>) -> Self {
        Self { kind, problem: problem.into(), fix: None, summary: None }
    }

    pub fn invalid(problem: impl Into<String>) -> Self {
        Self::new(ErrorKind::Validation, problem)
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn logged_as(self, summary: &'static str) -> Self {
        Self { summary: Some(summary), ..self }
    }

    /// Refuses a parameter that asks for something which the engine lacks.
    pub fn unsupported(name: &str, what: &str) -> Self {
        Self::invalid(format!("`{name}` asks for {what}, which is not supported")).fix("Remove it.")
    }

    /// Whether it may succeed once other work has given its memory back.
    pub fn is_shortage(&self) -> bool {
        matches!(self.kind, ErrorKind::Overloaded | ErrorKind::OverBudget)
    }

    /// Says which item of a list failed.
    pub fn at(self, index: usize) -> Self {
        Self { problem: format!("{} (in `inputs[{index}]`)", self.problem), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fix {
            Some(fix) => write!(f, "{}. {fix}", self.problem),
            None => f.write_str(&self.problem),
        }
    }
}

impl std::error::Error for Error {}

impl From<engine::client::Stopped> for Error {
    fn from(stopped: engine::client::Stopped) -> Self {
        Self::new(ErrorKind::Unavailable, format!("the engine has stopped: {}", stopped.0))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::invalid(refusal.to_string())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            Failure::NotFinite | Failure::NoTokenLeft | Failure::AdapterLost => {
                ErrorKind::Generation
            }
            Failure::Invalid => ErrorKind::Validation,
            Failure::QueueFull => ErrorKind::Overloaded,
            Failure::EngineLost => {
                let problem = "the engine died again and again while running only this request";
                return Self::new(ErrorKind::Generation, problem)
                    .fix("Change the request. The server's log gives the cause of each death.");
            }
        };
        Self::new(kind, failure.to_string())
    }
}

/// Once loaded, the tokenizer fails only on an input.
impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        Self::invalid(error.to_string()).logged_as("the tokenizer failed on the input")
    }
}

/// A library panicked on this request's input, which must not take the others with it.
impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(ErrorKind::Generation, format!("this input could not be processed: {error}"))
            .logged_as("this input could not be processed")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// A setting that cannot be honoured with this model: wrong usage.
    #[error("{0}")]
    Setting(String),
    /// The model's files contradict themselves.
    #[error("{0}")]
    Model(String),
    /// Nothing is wrong with the files: they ask for what the engine does not compute.
    #[error("{0}")]
    Lacking(String),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
}
