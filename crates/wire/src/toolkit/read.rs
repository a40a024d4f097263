//! Both containers' request bodies: `{"inputs": …, "parameters": {…}, "stream": …}`.

use serde_json::{Map, Value};
use tasks::parameters::foreign::{self, Treatment};
use tasks::parameters::value::{FromJson, excerpt, kind, nearest, object, shorten};
use tasks::{
    Conversation, Dialect, Encode, Error, File, Generate, Given, Input, Inputs, ModelInfo, Notices,
    Parameters, Request, Task, Transcribe,
};

use crate::adapter;

/// Keys under which clients nest more parameters.
const NESTS: [&str; 2] = ["generate_parameters", "generate_kwargs"];
/// How many of a body's other keys are looked through for a misplaced parameter.
const CHECKED_KEYS: usize = 256;

/// A body that has been read.
pub struct Parsed {
    pub request: Request,
    pub notices: Notices,
    /// Whether it asks for a stream.
    pub stream: bool,
}

/// Reads a body for `task` in `dialect`. A request for text has its ranges checked when it runs.
pub fn parse(
    model: &ModelInfo,
    task: &Task,
    dialect: Dialect,
    body: Value,
) -> Result<Parsed, Error> {
    let example = r#"Send {"inputs": "TEXT", "parameters": {...}}."#;
    let Value::Object(mut body) = body else {
        let problem = format!("the body must be a JSON object. Given: {}", kind(&body));
        return Err(Error::invalid(problem).fix(example));
    };
    body.retain(|_, value| !value.is_null());
    let adapter_id = adapter::take(model, &mut body)?;
    if matches!(task, Task::Encoder(_) | Task::Transcription) {
        return parse_pipeline(model, task, body, adapter_id, None);
    }
    if *task == Task::Conversational && !body.contains_key("inputs") {
        let parts = task.part_names().filter_map(|name| body.shift_remove_entry(name));
        let inputs = parts.collect();
        body.insert("inputs".into(), inputs);
    }
    let Some(inputs) = body.shift_remove("inputs") else {
        return Err(Error::invalid("`inputs` is missing").fix(example));
    };
    let mut reader = Reader::new(dialect, model.settings.ignores_as_tgi());
    task.flag_strays(&inputs, &mut reader.notices);
    let (mut inputs, conversation) = match task {
        Task::Conversational => (
            Inputs { items: Vec::new(), is_list: false },
            Some(Conversation::read(inputs, &mut body)?),
        ),
        _ => (read_inputs(inputs)?, None),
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
    // vLLM has it here, and a caller who sends it counts on sharing no prefix.
    if let Some(salt) = body.shift_remove("cache_salt") {
        reader.read("cache_salt", &salt)?;
    }
    reader.flag_strays(&body);

    let Reader { mut parameters, mut notices, .. } = reader;
    parameters.adapter_id = adapter_id.or(parameters.adapter_id);
    if let Some(conversation) = &conversation {
        if parameters.tools.is_some() {
            return Err(Error::invalid("a conversation has no place for tool calls")
                .fix("Send `tools` to /v1/chat/completions."));
        }
        if parameters.num_return_sequences > Some(1) {
            notices.push("a conversation keeps only the first of `num_return_sequences`");
        }
        inputs.items.push(conversation.input(model, &mut parameters));
    }
    let generate = Generate::new(dialect, inputs, parameters);
    let request = match conversation {
        Some(conversation) => Request::Converse(conversation, generate),
        None => Request::Generate(generate),
    };
    Ok(Parsed { request, notices, stream })
}

/// Reads a body for a task that takes no prompt. As in the toolkit, a body without `inputs` is itself
/// the input, unless a `file` is.
pub fn parse_pipeline(
    model: &ModelInfo,
    task: &Task,
    mut body: Map<String, Value>,
    adapter_id: Option<String>,
    file: Option<File>,
) -> Result<Parsed, Error> {
    let mut parameters = object("parameters", body.shift_remove("parameters"))?;
    let own = parameters.shift_remove("adapter_id").filter(|name| !name.is_null());
    let adapter_id = adapter_id.or(own.map(adapter::text).transpose()?);
    body.shift_remove("options");
    let mut notices = Notices::default();
    let inputs = match file {
        Some(file) => Given::File(file),
        None if body.is_empty() => {
            let example = if let Task::Encoder(task) = task {
                task.example()
            } else {
                "Send a recording as the body.".into()
            };
            return Err(Error::invalid("`inputs` is missing").fix(example));
        }
        None => Given::Json(
            body.shift_remove("inputs").unwrap_or_else(|| std::mem::take(&mut body).into()),
        ),
    };
    for name in body.keys() {
        notices.ignored(shorten(name), "only `inputs` and `parameters` are read");
    }
    if let Given::Json(inputs) = &inputs {
        task.flag_strays(inputs, &mut notices);
    }
    let request = if let Task::Encoder(task) = *task {
        let mut chosen = model.choose(adapter_id.as_deref())?;
        Request::Encode(
            Encode::read(model, &mut chosen, task, inputs, parameters, &mut notices)?,
            chosen,
        )
    } else {
        model.adapters.choose(adapter_id.as_deref())?;
        Request::Transcribe(Transcribe::read(model, inputs, parameters, true, &mut notices)?)
    };
    Ok(Parsed { request, notices, stream: false })
}

/// Refuses generation parameters that no model would take.
pub fn check(task: &Task, parameters: &Map<String, Value>) -> Result<(), Error> {
    let mut parameters = Value::from(parameters.clone());
    if *task == Task::Conversational {
        tasks::minimum_tokens(&mut parameters)?;
    }
    let mut reader = Reader::new(Dialect::Toolkit, false);
    reader.read_all("parameters", &parameters)?;
    reader.parameters.check_ranges()
}

/// The generation parameters among the operator's, which were checked at the start.
pub fn generation_parameters(parameters: &Map<String, Value>) -> Parameters {
    let mut reader = Reader::new(Dialect::Tgi, true);
    // Any other is meant for a handler, or for a task that generates nothing.
    parameters.iter().for_each(|(name, value)| _ = reader.read(name, value));
    reader.parameters
}

fn read_inputs(inputs: Value) -> Result<Inputs<Input>, Error> {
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
        Value::Array(items) if !is_chat(&items) => Inputs::read(items, read),
        single => read(single).map(Inputs::one),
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
        let reason = match foreign::treatment(name, value) {
            Some(Treatment::Harmless) => return Ok(()),
            Some(Treatment::Idle(reason)) => reason.into(),
            Some(Treatment::Unsupported(what)) if !self.ignores_as_tgi => {
                return Err(Error::unsupported(name, what));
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
        for name in body.keys().take(CHECKED_KEYS) {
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

/// The known name nearest to an unknown one, quoted.
fn suggestion(name: &str) -> Option<String> {
    let nearest = match name {
        "stream" => return Some("`stream` beside `parameters`, not inside".into()),
        "stop_words" => "stop",
        "response_format" => "grammar",
        "max_tokens" => "max_new_tokens",
        "n" => "num_return_sequences",
        _ => nearest(name, foreign::known_names())?,
    };
    Some(format!("`{nearest}`"))
}
