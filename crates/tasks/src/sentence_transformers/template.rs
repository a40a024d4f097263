//! The chat template that a decoder wants around a text or a pair.

use serde_json::{Map, Value, json};

use crate::error::{Error, StartError};
use crate::helper::Caps;
use crate::text::WindowedTokenizer;
use crate::text::chat::{self, Rendering};

/// The question that Qwen3's rankers were trained to answer. Their first uploads have only a template
/// for chat, which does not ask it.
const QWEN_TASK: &str =
    "Given a web search query, retrieve relevant passages that answer the query";
const QWEN_START: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on \
    the Query and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n\
    <|im_start|>user\n";
const QWEN_END: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

#[derive(Default)]
pub struct Template {
    /// Whether a message's content is a list of parts, if the model's files say.
    pub(super) has_parts: Option<bool>,
    pub(super) variables: Map<String, Value>,
    pub(super) takes_pairs: bool,
    is_qwens: bool,
    /// The tokens that it puts after the last text. They survive a cut, since the last is the one that
    /// is read.
    pub ending: Vec<u32>,
}

pub enum Worded {
    Text(String),
    Chat(Rendering),
}

impl Template {
    /// Finds out what the model's template does with texts. It blocks.
    pub(super) fn examine(
        &mut self,
        tokenizer: &WindowedTokenizer,
        may_be_qwens: bool,
        caps: Caps,
    ) -> Result<(), StartError> {
        let failed = |problem: String| {
            StartError::Model(format!("the chat template cannot frame a text: {problem}"))
        };
        let template =
            tokenizer.chat_template().ok_or_else(|| failed("the model has none".into()))?;
        let signs = ["content[0]", ".type", "'type'", "\"type\"", "message.content["];
        let reads_parts =
            template.sources.values().any(|source| signs.iter().any(|it| source.contains(it)));
        self.has_parts.get_or_insert(reads_parts);
        let samples = [["17 zebras", "42 otters"], ["a question", "and an answer 9"]];
        let samples = samples.each_ref().map(|pair| &pair[..1 + usize::from(self.takes_pairs)]);
        let rendered =
            chat::render_now(template, caps, samples.map(|texts| self.chat(None, texts)));
        let has_texts = |all: &[String; 2]| samples[0].iter().all(|text| all[0].contains(text));
        let ids = |text: &str| tokenizer.ids(text).map_err(|error: Error| failed(error.problem));
        match rendered {
            Ok(all) if has_texts(&all) => {
                let [first, second] = [ids(&all[0])?, ids(&all[1])?];
                let shared =
                    first.iter().rev().zip(second.iter().rev()).take_while(|(a, b)| a == b).count();
                self.ending = first[first.len() - shared..].into();
            }
            _ if may_be_qwens => (self.is_qwens, self.ending) = (true, ids(QWEN_END)?),
            Ok(_) => {
                let roles = if self.takes_pairs { "`query` and `document`" } else { "`user`" };
                return Err(failed(format!(
                    "it drops messages with the role {roles}; mend chat_template.jinja"
                )));
            }
            Err(problem) => return Err(failed(problem)),
        }
        Ok(())
    }

    /// What the model reads for one text, or for a query and a document.
    pub fn word(&self, prompt: Option<&str>, texts: &[&str]) -> Worded {
        match texts {
            [query, document] if self.is_qwens => {
                let task = prompt.unwrap_or(QWEN_TASK);
                Worded::Text(format!(
                    "{QWEN_START}<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}{QWEN_END}"
                ))
            }
            _ => Worded::Chat(self.chat(prompt, texts)),
        }
    }

    fn chat(&self, prompt: Option<&str>, texts: &[&str]) -> Rendering {
        let roles: &[&str] = if self.takes_pairs { &["query", "document"] } else { &["user"] };
        let turns = prompt.map(|prompt| ("system", prompt)).into_iter();
        let turns = turns.chain(roles.iter().copied().zip(texts.iter().copied()));
        let message = |(role, text)| match self.has_parts {
            Some(true) => json!({"role": role, "content": [{"type": "text", "text": text}]}),
            _ => json!({"role": role, "content": text}),
        };
        let mut variables = self.variables.clone();
        let is_closed = variables.shift_remove("add_generation_prompt") != Some(true.into());
        Rendering {
            messages: turns.map(message).collect(),
            is_closed,
            variables: Some(variables),
            ..Rendering::default()
        }
    }
}
