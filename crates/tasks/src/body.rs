//! Both containers' request bodies: `{"inputs": …, "parameters": {…}, "stream": …}`.

use serde_json::{Map, Value};

use crate::check::check_ranges;
use crate::conversation::{self, Conversation};
use crate::error::{Error, StartError};
use crate::foreign::{self, Treatment};
use crate::json::{FromJson, excerpt, shorten};
use crate::parameters::Parameters;
use crate::reading::Asked;
use crate::request::{Input, Notices, Request};
use crate::service::Service;
use crate::settings::Dialect;
use crate::task::Task;

/// Keys under which clients nest more parameters.
const NESTS: [&str; 2] = ["generate_parameters", "generate_kwargs"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// `/`, `/invocations` and batch records, which follow `--compat`.
    Invocations,
    /// `/generate` and `/generate_stream`, which always follow TGI.
    Generate,
}

/// A body that has been read, and knows the shape of its answer.
#[derive(Clone, Debug)]
pub struct Call {
    pub request: Request,
    /// Whether the body asks for a stream.
    pub stream: bool,
    pub(crate) route: Route,
    /// Whether `inputs` was a list, even of one.
    pub(crate) listed: bool,
    pub(crate) form: Form,
}

/// What a task's body holds besides a [`Request`], or in place of its inputs.
#[derive(Clone, Debug)]
pub enum Form {
    Texts,
    Conversation(Conversation),
    Reading(Asked),
}

impl Service {
    /// Checks names and types. Ranges and lengths are checked when the call is answered.
    pub fn parse(&self, body: Value, route: Route) -> Result<Call, Error> {
        let dialect = if route == Route::Generate { Dialect::Tgi } else { self.dialect() };
        let example = r#"Send {"inputs": "TEXT", "parameters": {...}}."#;
        let Value::Object(mut body) = body else {
            let problem = format!("the body must be a JSON object. Given: {}", kind(&body));
            return Err(Error::invalid(problem).fix(example));
        };
        body.retain(|_, value| !value.is_null());
        let task = if route == Route::Generate { &Task::TextGeneration } else { self.task() };
        if let Task::Reading(task) = *task {
            let mut request = Request::new(dialect, Vec::new(), Parameters::default());
            let form = Form::Reading(Asked::new(task, body, &mut request.notices)?);
            return Ok(Call { request, stream: false, route, listed: false, form });
        }
        if *task == Task::Conversational && !body.contains_key("inputs") {
            let parts = task.part_names().filter_map(|name| body.shift_remove_entry(name));
            let inputs = parts.collect();
            body.insert("inputs".into(), inputs);
        }
        let Some(inputs) = body.shift_remove("inputs") else {
            return Err(Error::invalid("`inputs` is missing").fix(example));
        };
        let mut reader = Reader::new(dialect, self.settings().ignores_as_tgi());
        task.flag_strays(&inputs, &mut reader.notices);
        let ((mut inputs, listed), form) = match task {
            Task::Conversational => {
                (Default::default(), Form::Conversation(Conversation::read(inputs, &mut body)?))
            }
            _ => (read_inputs(inputs)?, Form::Texts),
        };

        let mut stream = false;
        match body.shift_remove("parameters") {
            Some(parameters) => reader.read_all("parameters", &parameters)?,
            None if dialect == Dialect::Tgi => reader.parameters.do_sample = Some(true),
            None => {}
        }
        if let Some(value) = body.shift_remove("stream") {
            stream = bool::from_json(&value).ok_or_else(|| {
                Error::invalid(format!("`stream` must be true or false. Given: {}", kind(&value)))
            })?;
        }
        reader.flag_strays(&body);

        let Reader { mut parameters, mut notices, .. } = reader;
        if let Form::Conversation(conversation) = &form {
            if parameters.num_return_sequences > Some(1) {
                notices.push("a conversation keeps only the first of `num_return_sequences`");
            }
            inputs.push(self.conversation_input(conversation, &mut parameters));
        }
        let request = Request { notices, ..Request::new(dialect, inputs, parameters) };
        Ok(Call { request, stream, route, listed, form })
    }
}

impl Task {
    /// Refuses what no model would take, so that an operator's mistake shows before the first
    /// request and not in every one. A task that reads needs [`Service::try_parameters`].
    pub fn check_parameters(&self, parameters: &Map<String, Value>) -> Result<(), StartError> {
        let check = || {
            let mut parameters = Value::from(parameters.clone());
            match self {
                Self::Reading(_) => return Ok(()),
                Self::Conversational => _ = conversation::minimum_tokens(&mut parameters)?,
                _ => {}
            }
            let mut reader = Reader::new(Dialect::Toolkit, false);
            reader.read_all("parameters", &parameters)?;
            check_ranges(&reader.parameters)
        };
        check().map_err(|error| self.unsuited(&error))
    }

    pub(crate) fn unsuited(&self, error: &Error) -> StartError {
        StartError::Setting(format!(
            "--parameters (PLIMSOLL_PARAMETERS) does not suit {self}: {error}"
        ))
    }
}

impl Parameters {
    /// The generation parameters among the operator's, which were checked at the start.
    pub fn among(parameters: &Map<String, Value>) -> Self {
        let mut reader = Reader::new(Dialect::Tgi, true);
        // Any other is meant for a handler, or for a task that generates nothing.
        parameters.iter().for_each(|(name, value)| _ = reader.read(name, value));
        reader.parameters
    }
}

/// The inputs, and whether they were a list.
fn read_inputs(inputs: Value) -> Result<(Vec<Input>, bool), Error> {
    let is_chat = |items: &[Value]| items.first().is_some_and(Value::is_object);
    let read = |input| match input {
        Value::String(text) => Ok(Input::Text(text)),
        Value::Array(messages) if is_chat(&messages) => Ok(Input::Chat(messages)),
        other => Err(Error::invalid(format!(
            "`inputs` must be a string, a list of chat messages, or a list of either. Given: {}",
            kind(&other)
        ))),
    };
    match inputs {
        Value::Array(items) if !is_chat(&items) => {
            let items = items.into_iter().enumerate();
            let inputs = items.map(|(index, item)| read(item).map_err(|error| error.at(index)));
            Ok((inputs.collect::<Result<_, _>>()?, true))
        }
        single => Ok((vec![read(single)?], false)),
    }
}

/// Describes a value without quoting it, since errors are logged and it may be a prompt.
pub(crate) fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => store::python_json::word(value).unwrap_or("a number"),
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

struct Reader {
    dialect: Dialect,
    ignores_as_tgi: bool,
    parameters: Parameters,
    notices: Notices,
}

impl Reader {
    fn new(dialect: Dialect, ignores_as_tgi: bool) -> Self {
        Self {
            dialect,
            ignores_as_tgi,
            parameters: Parameters::default(),
            notices: Notices::default(),
        }
    }

    fn read_all(&mut self, key: &str, value: &Value) -> Result<(), Error> {
        let Value::Object(entries) = value else {
            let problem = format!("`{key}` must be an object. Given: {}", excerpt(value));
            return Err(Error::invalid(problem));
        };
        let mut entries = entries.iter().filter(|(_, value)| !value.is_null());
        entries.try_for_each(|(name, value)| self.read(name, value))
    }

    fn read(&mut self, name: &str, value: &Value) -> Result<(), Error> {
        if NESTS.contains(&name) {
            return self.read_all(name, value);
        }
        if self.parameters.set(name, value)? {
            return Ok(());
        }
        let may_ignore = self.ignores_as_tgi && !foreign::OF_TGI.contains(&name);
        let reason = match foreign::treatment(name, value) {
            Some(Treatment::Harmless) => return Ok(()),
            Some(Treatment::Idle(reason)) => reason.into(),
            Some(Treatment::Unsupported(what)) if !may_ignore => {
                return Err(unsupported(name, what));
            }
            Some(Treatment::Unsupported(what)) => format!("{what} is not supported"),
            None if self.dialect == Dialect::Toolkit => {
                let problem = format!("`{}` is not a parameter", shorten(name));
                return Err(Error::invalid(problem).fix(match suggestion(name) {
                    Some(near) => format!("Did you mean {near}?"),
                    None => "Remove it; docs/parameters.md lists the names.".into(),
                }));
            }
            None if self.notices.is_full() => return Ok(()),
            None => match suggestion(name) {
                Some(near) => format!("it is unknown; did you mean {near}?"),
                None => "it is unknown".into(),
            },
        };
        self.notices.ignored(shorten(name), &reason);
        Ok(())
    }

    /// Both containers drop these in silence, which leaves users wondering.
    fn flag_strays(&mut self, body: &Map<String, Value>) {
        for name in body.keys() {
            if NESTS.contains(&name.as_str()) || foreign::known_names().any(|known| known == name) {
                self.notices.ignored(name, "it belongs inside `parameters`");
            } else if name == "max_tokens" {
                self.notices.ignored(name, "it is `max_new_tokens`, inside `parameters`");
            } else if name == "params" || strsim::osa_distance(shorten(name), "parameters") <= 2 {
                self.notices.ignored(name, "did you mean `parameters`?");
            }
        }
    }
}

pub(crate) fn unsupported(name: &str, what: &str) -> Error {
    Error::invalid(format!("`{name}` asks for {what}, which is not supported")).fix("Remove it.")
}

/// The known name nearest to an unknown one, quoted.
fn suggestion(name: &str) -> Option<String> {
    let nearest = match name {
        "stream" => return Some("`stream` beside `parameters`, not inside".into()),
        "stop_words" => "stop",
        "max_tokens" => "max_new_tokens",
        "n" => "num_return_sequences",
        _ => nearest(name, foreign::known_names())?,
    };
    Some(format!("`{nearest}`"))
}

pub(crate) fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |known| (strsim::jaro_winkler(shorten(name), known), known);
    let best = known.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0));
    Some(best.filter(|&(likeness, _)| likeness > 0.8)?.1)
}
