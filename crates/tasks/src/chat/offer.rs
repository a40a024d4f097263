//! The tools of one request, and what the model may do with them.

use crate::error::Error;
use crate::parameters::Parameters;
use crate::parameters::tools::{Tool, ToolChoice, Tools, refusal};
use crate::parameters::value::shorten;

#[derive(Clone, Debug)]
pub struct Offer {
    pub tools: Tools,
    /// The names of those that may be called, unless all may.
    allowed: Option<Vec<String>>,
    /// Whether the answer must be a call.
    pub is_required: bool,
    /// Whether it may have several.
    pub is_parallel: bool,
}

impl Offer {
    pub fn all(tools: Tools) -> Self {
        Self { tools, allowed: None, is_required: false, is_parallel: true }
    }

    /// `None` if no tool may be called.
    pub fn of(p: &Parameters) -> Result<Option<Self>, Error> {
        let tools = p.tools.clone().unwrap_or_default();
        let has = |name: &str| tools.0.iter().any(|tool| tool.name == name);
        let choice = p.tool_choice.clone().unwrap_or_default();
        let is_named = matches!(&choice, ToolChoice::Named(name) if has(name));
        let (allowed, is_required) = match choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto => (None, false),
            ToolChoice::Required => (None, true),
            // Mistral's and LangChain's word for `required`.
            ToolChoice::Named(name) if name == "any" && !is_named => (None, true),
            ToolChoice::Named(name) => (Some(vec![name]), true),
            ToolChoice::Among { names, is_required } => (Some(names), is_required),
        };
        if let Some(unknown) = allowed.iter().flatten().find(|name| !has(name)) {
            let name = shorten(unknown);
            return Err(refusal(format!("`tool_choice` names `{name}`, which is not in `tools`"))
                .fix(r#"Name one of them, or send "auto", "none" or "required"."#));
        }
        let is_parallel = p.parallel_tool_calls != Some(false) && !is_named;
        let offer = Self { tools, allowed, is_required, is_parallel };
        let is_empty = offer.callable().next().is_none();
        if is_empty && is_required {
            return Err(refusal("`tool_choice` requires a call, but `tools` offers none")
                .fix("Send `tools`, or leave `tool_choice` out."));
        }
        Ok((!is_empty).then_some(offer))
    }

    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        let is_allowed =
            |tool: &&Tool| self.allowed.as_ref().is_none_or(|it| it.contains(&tool.name));
        self.tools.0.iter().filter(is_allowed)
    }

    pub fn find(&self, name: &str) -> Option<&Tool> {
        self.callable().find(|tool| tool.name == name)
    }

    /// Whether the request promises more than a model keeps to unaided.
    pub fn needs_grammar(&self) -> bool {
        self.is_required || self.allowed.is_some() || self.callable().any(Tool::is_strict)
    }
}
