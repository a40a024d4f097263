//! Chat templates, rendered as transformers' `apply_chat_template` renders them.

mod json;
mod markers;
mod messages;
mod methods;
mod python;

use std::collections::BTreeMap;
use std::io;

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, Result, contain};
use crate::whole::read_text;
use crate::{Major, Repository};

/// The most template instructions that one rendering may execute. A message takes a few dozen.
const FUEL: u64 = 2_000_000;
const MAX_RECURSION: usize = 200;
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A conversation, and how to render it.
#[derive(Clone, Copy, Debug)]
pub struct Chat<'a> {
    pub messages: &'a [Value],
    pub tools: Option<&'a [Value]>,
    /// End with the opening of the assistant's turn.
    pub add_generation_prompt: bool,
    /// End inside the last message, so that the model continues it.
    pub continue_final_message: bool,
    /// More variables for the template, such as `documents`.
    pub variables: Option<&'a Map<String, Value>>,
    /// The longest prompt to render.
    pub max_bytes: usize,
}

impl Default for Chat<'_> {
    fn default() -> Self {
        Self {
            messages: &[],
            tools: None,
            add_generation_prompt: false,
            continue_final_message: false,
            variables: None,
            max_bytes: 16 << 20,
        }
    }
}

/// A model's template, or its several named ones, as text.
#[derive(Serialize, Deserialize)]
pub struct ChatTemplate {
    /// By name.
    pub sources: BTreeMap<String, String>,
    special_tokens: Map<String, Value>,
    #[serde(with = "SerialMajor")]
    major: Major,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Major")]
enum SerialMajor {
    Four,
    Five,
}

/// Compiling and rendering take as much memory as a template likes, so both belong under a cap.
pub struct CompiledTemplate {
    environment: Environment<'static>,
    /// Why a template did not compile. Only a request that needs it fails.
    broken: BTreeMap<String, String>,
    special_tokens: Map<String, Value>,
    major: Major,
}

impl ChatTemplate {
    /// Whether a model may have one, as far as its files show without building the tokenizer.
    pub fn exists(repository: &Repository) -> bool {
        let repository = repository.transformer();
        let config = repository.peek("tokenizer_config.json");
        let has = |file| repository.has(file).unwrap_or(true);
        !config["chat_template"].is_null()
            || has("chat_template.jinja")
            || has("chat_template.json")
    }

    /// The [markers](Self::markers) of a model's template, if it has one, without building the tokenizer.
    pub fn markers_of(repository: &Repository) -> Result<Option<Vec<String>>> {
        if !Self::exists(repository) {
            return Ok(None);
        }
        let repository = repository.transformer();
        let config = repository.peek("tokenizer_config.json").as_object().cloned();
        let template =
            Self::load(&repository, &config.unwrap_or_default(), Map::new(), Major::Five)?;
        Ok(template.map(|template| template.markers()))
    }

    /// A text that has any of these is already in the template's form.
    pub fn markers(&self) -> Vec<String> {
        markers::of(&self.sources.values().map(String::as_str).collect::<String>())
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.sources.values().any(|source| source.contains(text))
    }

    pub(crate) fn load(
        repository: &Repository,
        config: &Map<String, Value>,
        special_tokens: Map<String, Value>,
        major: Major,
    ) -> Result<Option<Self>> {
        let saved = match (repository.file("chat_template.jinja")?, config.get("chat_template")) {
            (Some(path), _) => {
                let mut named = Map::from_iter([(DEFAULT.into(), read_text(&path)?.into())]);
                // Of the other named templates, no request can choose any but this one.
                let tool_use = format!("additional_chat_templates/{TOOL_USE}.jinja");
                if let Some(path) = repository.file(&tool_use)? {
                    named.insert(TOOL_USE.into(), read_text(&path)?.into());
                }
                named.into()
            }
            (None, Some(saved)) if !saved.is_null() => saved.clone(),
            _ => {
                repository.json("chat_template.json")?.unwrap_or_default()["chat_template"].clone()
            }
        };
        if saved.is_null() {
            return Ok(None);
        }
        let sources = sources(&saved).ok_or_else(|| {
            let name = repository.name();
            Error::Model(format!("chat_template of {name} is neither text nor named templates"))
        })?;
        let sources = sources.into_iter().map(|(name, text)| (name.into(), text.into())).collect();
        Ok(Some(Self { sources, special_tokens, major }))
    }

    pub fn compile(&self) -> CompiledTemplate {
        let mut environment = python::environment();
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(MAX_RECURSION);
        let mut broken = BTreeMap::new();
        for (name, source) in &self.sources {
            let add = || environment.add_template_owned(name.clone(), python::translate(source));
            if let Err(problem) = contain(add) {
                broken.insert(name.clone(), problem);
            }
        }
        let special_tokens = self.special_tokens.clone();
        CompiledTemplate { environment, broken, special_tokens, major: self.major }
    }
}

impl CompiledTemplate {
    /// Why each template that did not compile did not.
    pub fn problems(&self) -> Vec<String> {
        self.broken.values().cloned().collect()
    }

    /// The prompt. It holds its special tokens already, so encode it without adding any.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let Some(last) = chat.messages.last() else {
            return Err(Error::Input("messages is empty; give at least one".into()));
        };
        if chat.add_generation_prompt && chat.continue_final_message {
            let problem = "set add_generation_prompt or continue_final_message, not both";
            return Err(Error::Input(problem.into()));
        }
        let template = self.select(chat.tools.is_some())?;
        let messages = messages::prepare(chat, self.major);
        let chat = &Chat { messages: &messages, ..*chat };
        let mut output = Bounded { bytes: Vec::new(), limit: chat.max_bytes };
        contain(|| match template.render_captured_to(self.context(chat), &mut output) {
            Ok(_) => Ok(()),
            Err(error) => Err(match error.kind() {
                ErrorKind::OutOfFuel => format!("it took over {FUEL} steps; send fewer messages"),
                ErrorKind::WriteFailure => {
                    format!("the prompt is over {} bytes; shorten the chat", chat.max_bytes)
                }
                _ => error.to_string(),
            }),
        })
        .map_err(|problem| Error::Input(format!("the chat template failed: {problem}")))?;
        let prompt = String::from_utf8(output.bytes).expect("templates write text");
        match chat.continue_final_message {
            true => messages::reopen(prompt, last, self.major),
            false => Ok(prompt),
        }
    }

    fn select(&self, has_tools: bool) -> Result<minijinja::Template<'_, '_>> {
        for name in has_tools.then_some(TOOL_USE).into_iter().chain([DEFAULT]) {
            if let Some(problem) = self.broken.get(name) {
                return Err(Error::Model(format!("the chat template does not compile: {problem}")));
            }
            if let Ok(template) = self.environment.get_template(name) {
                return Ok(template);
            }
        }
        Err(Error::Model(format!("none of the model's chat templates is named {DEFAULT:?}")))
    }

    fn context(&self, chat: &Chat) -> minijinja::Value {
        let given = self.special_tokens.iter().chain(chat.variables.into_iter().flatten());
        let mut context = BTreeMap::from([("documents", minijinja::Value::from(()))]);
        context.extend(given.map(|(name, value)| (name.as_str(), Serde(value).into())));
        context.extend([
            ("messages", Serde(chat.messages).into()),
            ("tools", Serde(chat.tools).into()),
            ("add_generation_prompt", chat.add_generation_prompt.into()),
        ]);
        minijinja::Value::from_pairs(context)
    }
}

/// The templates' names and sources, from text, a list of named templates, or an object.
fn sources(saved: &Value) -> Option<Vec<(&str, &str)>> {
    match saved {
        Value::Array(list) => {
            list.iter().map(|one| one["name"].as_str().zip(one["template"].as_str())).collect()
        }
        Value::Object(map) => {
            map.iter().map(|(name, one)| Some((&**name, one.as_str()?))).collect()
        }
        _ => Some(vec![(DEFAULT, saved.as_str()?)]),
    }
}

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.limit - self.bytes.len() {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
