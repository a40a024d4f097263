//! What a chat template does with tools, found by rendering a few chats with it.

use std::sync::Arc;

use serde_json::{Value, json};

use super::offer::Offer;
use super::parser::Parser;
use super::protocol::{Protocol, Start};
use super::syntax::{HARMONY, Reasoning, SYNTAXES, Syntax, TGI};
use crate::parameters::tools::Tools;

// Texts that no template has of its own.
const QUESTION: &str = "probe-question";
const TOOL: &str = "probe_tool";
const ARGUMENT: &str = "probe-argument";
const RESULT: &str = "probe-result";
const CONTENT: &str = "probe-content";

/// Messages, and the tools to render them with.
pub type Chat = (Vec<Value>, Option<Vec<Value>>);

#[derive(Clone, Copy, Debug)]
pub struct Template {
    /// The model's own, or else TGI's.
    pub syntax: &'static Syntax,
    pub shows_tools: bool,
    /// Whether it fails on a tool that lacks a description or parameters.
    needs_whole_tools: bool,
    pub refuses_content_with_calls: bool,
    /// What it shows when there are tools, and when there are none. Those may be two templates.
    pub with_tools: Shows,
    pub without_tools: Shows,
}

/// Which parts of earlier turns a template puts in the prompt.
#[derive(Clone, Copy, Debug)]
pub struct Shows {
    pub calls: bool,
    pub results: bool,
}

impl Template {
    /// What to render, with the generation prompt, for [`Self::read`].
    pub fn probes() -> [Chat; 5] {
        let tools = Some(vec![tool()]);
        let bare = Some(vec![json!({"type": "function", "function": {"name": TOOL}})]);
        let question = chat("")[..1].to_vec();
        [
            (question.clone(), tools.clone()),
            (question, bare),
            (chat(""), tools.clone()),
            (chat(CONTENT), tools),
            (chat(""), None),
        ]
    }

    /// A rendering is empty if the template refused it. `mentions` says whether the template's
    /// source holds a text.
    pub fn read(renderings: &[String; 5], mentions: &dyn Fn(&str) -> bool) -> Self {
        let [prompt, with_bare_tool, with_tools, with_content, without_tools] = renderings;
        let shows =
            |text: &str| Shows { calls: text.contains(ARGUMENT), results: text.contains(RESULT) };
        let shows_tools = prompt.contains(TOOL);
        // The prompt may end with marks of reasoning that an earlier turn does not have.
        let turn = with_tools.strip_prefix(prompt).or(with_tools.rsplit(QUESTION).next());
        let is_its = |syntax: &&'static Syntax| match shows(with_tools).calls {
            true => reads_back(syntax, turn.unwrap_or_default()),
            // Such a template only tells the model which marks to use.
            false => !syntax.is_unmarked() && syntax.usual_marks().all(mentions),
        };
        let syntax = SYNTAXES.iter().chain([&HARMONY]).filter(|_| shows_tools).find(is_its);
        Self {
            syntax: syntax.unwrap_or(&TGI),
            shows_tools,
            needs_whole_tools: with_bare_tool.is_empty(),
            refuses_content_with_calls: with_content.is_empty(),
            with_tools: shows(with_tools),
            without_tools: shows(without_tools),
        }
    }

    /// The tools as the template is to get them, if at all.
    pub fn declarations(&self, tools: impl Iterator<Item = Value>) -> Option<Vec<Value>> {
        let complete = |mut tool: Value| {
            if let Some(it) = tool["function"].as_object_mut().filter(|_| self.needs_whole_tools) {
                it.entry("description").or_insert("".into());
                let parameters = it.entry("parameters").or_insert(json!({"type": "object"}));
                parameters["properties"] =
                    parameters.get("properties").cloned().unwrap_or(json!({}));
            }
            tool
        };
        self.shows_tools.then(|| tools.map(complete).collect())
    }
}

fn tool() -> Value {
    let text = json!({"type": "string", "description": "A text"});
    let parameters = json!({"type": "object", "properties": {"a": text}, "required": ["a"]});
    let function = json!({"name": TOOL, "description": "A tool", "parameters": parameters});
    json!({"type": "function", "function": function})
}

/// A question, a call beside this content, and its result.
fn chat(content: &str) -> Vec<Value> {
    let id = "a1b2c3d4e";
    let function = json!({"name": TOOL, "arguments": {"a": ARGUMENT}});
    let call = json!({"id": id, "type": "function", "function": function});
    vec![
        json!({"role": "user", "content": QUESTION}),
        json!({"role": "assistant", "content": content, "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": id, "name": TOOL, "content": RESULT}),
    ]
}

/// Whether a syntax finds the probe's call in the assistant's turn.
fn reads_back(syntax: &'static Syntax, turn: &str) -> bool {
    let offer = Offer::all(Tools::read(&json!([tool()])).expect("it is a valid tool"));
    let reasoning = (*syntax == HARMONY).then_some(Reasoning::Harmony);
    let protocol = Protocol::new(reasoning, Some((offer, syntax)), |_| None);
    let mut parser = Parser::new(&Arc::new(protocol), Start::Turn, 0);
    parser.push(turn, 0, true);
    let is_probe = |arguments| serde_json::from_str(arguments).ok() == Some(json!({"a": ARGUMENT}));
    parser.message.calls.iter().any(|call| call.name == TOOL && is_probe(&call.arguments))
        && syntax.usual_marks().all(|mark| *syntax == HARMONY || turn.contains(mark))
}
