//! What a model's helper is asked, and how it answers. Only this runs under the caps.

use std::fs::File;
use std::sync::Arc;

use engine::helper::Work;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use store::{Chat, ChatTemplate, CompiledTemplate};

use super::parsers::Parsers;
pub use super::parsers::Vocabulary;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The helper builds its shortcuts once it has given this many masks, if ever.
    Vocabulary {
        vocabulary: Arc<Vocabulary>,
        shortcuts_after: Option<usize>,
    },
    /// Compiles a Lark grammar, to find its faults.
    Compile(Arc<str>),
    /// Puts a sequence after these tokens of a grammar, and asks for its mask.
    Replay {
        sequence: u64,
        grammar: Arc<str>,
        tokens: Arc<Vec<u32>>,
    },
    /// Moves a sequence on by a token, and asks for its mask.
    Advance {
        sequence: u64,
        token: u32,
    },
    Forget(u64),
    /// A [`ChatTemplate`] as JSON.
    Template(String),
    /// A [`Rendering`] as JSON, and the longest prompt that the caller has memory for.
    Render {
        chat: Arc<String>,
        max_bytes: usize,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// With any warnings.
    Done(Vec<String>),
    Mask(Vec<u32>),
    Prompt(String),
    /// The prompt has this many bytes, which is more than were allowed.
    Longer(usize),
    Refused(String),
    /// The helper lacks the vocabulary, the template or the sequence.
    Unprepared,
}

impl Reply {
    /// Why this is not the reply that was hoped for.
    pub fn into_problem(self) -> String {
        match self {
            Self::Refused(problem) => problem,
            _ => "the helper's reply is out of turn".into(),
        }
    }
}

/// A chat to be rendered.
#[derive(Default, Serialize, Deserialize)]
pub struct Rendering {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// Whether the answer continues the last message rather than following it.
    pub continued: bool,
    /// Whether no answer is to follow at all.
    pub is_closed: bool,
    pub variables: Option<Map<String, Value>>,
}

pub struct TextWork {
    parsers: Option<Parsers>,
    masks: usize,
    shortcuts_after: Option<usize>,
    template: Option<CompiledTemplate>,
}

impl Work for TextWork {
    const NAME: &str = "text";
    type Request = Request;
    type Reply = Reply;

    fn new(_: File) -> Self {
        Self { parsers: None, masks: 0, shortcuts_after: None, template: None }
    }

    fn answer(&mut self, request: Request) -> Reply {
        let reply = self.try_answer(request);
        if let Some(Ok(Reply::Mask(_))) = reply {
            self.masks += 1;
            // The caller then sends the vocabulary and each sequence again, as to a new helper.
            self.parsers.take_if(|_| self.shortcuts_after == Some(self.masks));
        }
        reply.map_or(Reply::Unprepared, |reply| reply.unwrap_or_else(Reply::Refused))
    }
}

impl TextWork {
    fn try_answer(&mut self, request: Request) -> Option<Result<Reply, String>> {
        Some(match request {
            Request::Vocabulary { vocabulary, shortcuts_after } => {
                self.shortcuts_after = shortcuts_after;
                let with_shortcuts = shortcuts_after.is_some_and(|masks| self.masks >= masks);
                Parsers::new(&vocabulary, with_shortcuts).map(|parsers| {
                    self.parsers = Some(parsers);
                    Reply::Done(Vec::new())
                })
            }
            Request::Compile(grammar) => self.parsers.as_mut()?.check(grammar).map(Reply::Done),
            Request::Replay { sequence, grammar, tokens } => {
                self.parsers.as_mut()?.replay(sequence, grammar, &tokens).map(Reply::Mask)
            }
            Request::Advance { sequence, token } => {
                self.parsers.as_mut()?.advance(sequence, token)?.map(Reply::Mask)
            }
            Request::Forget(sequence) => {
                self.parsers.as_mut()?.forget(sequence);
                Ok(Reply::Done(Vec::new()))
            }
            Request::Template(json) => read(&json).map(|template: ChatTemplate| {
                Reply::Done(self.template.insert(template.compile()).problems())
            }),
            Request::Render { chat, max_bytes } => render(self.template.as_ref()?, chat, max_bytes),
        })
    }
}

fn read<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|error| error.to_string())
}

fn render(template: &CompiledTemplate, json: Arc<String>, most: usize) -> Result<Reply, String> {
    let Rendering { messages, tools, continued, is_closed, variables } = read(&json)?;
    drop(json);
    let chat = Chat {
        messages: &messages,
        tools: tools.as_deref(),
        add_generation_prompt: !continued && !is_closed,
        continue_final_message: continued,
        variables: variables.as_ref(),
        ..Chat::default()
    };
    let prompt = template.render(&chat).map_err(|error| error.to_string())?;
    Ok(if prompt.len() > most { Reply::Longer(prompt.len()) } else { Reply::Prompt(prompt) })
}
