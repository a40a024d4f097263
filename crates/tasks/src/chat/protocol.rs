//! What one request's answers may hold, and in which marks.

use super::offer::Offer;
use super::syntax::{HARMONY, Reasoning, Syntax, TGI};

/// The marks of Harmony's messages, besides those of a call's header.
pub const START: &str = "<|start|>";
pub const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];

#[derive(Clone, Debug, Default)]
pub struct Protocol {
    pub reasoning: Option<Reasoning>,
    /// Without them, the marks of calls are text like any other.
    pub tools: Option<(Offer, &'static Syntax)>,
    /// The marks that are special tokens, with their ids. Text that spells one is only text.
    pub specials: Vec<(&'static str, u32)>,
}

/// Where a prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// It may begin with reasoning.
    Turn,
    Reasoning,
    Answer,
}

impl Protocol {
    /// `special` gives the id of a special token.
    pub fn new(
        reasoning: Option<Reasoning>,
        tools: Option<(Offer, &'static Syntax)>,
        special: impl Fn(&str) -> Option<u32>,
    ) -> Self {
        let mut marks = tools.as_ref().map_or(Vec::new(), |(_, syntax)| syntax.marks());
        match reasoning {
            Some(Reasoning::Marked(it)) => marks.extend([it.open, it.close]),
            Some(Reasoning::Harmony) => {
                marks.extend(HARMONY.marks().into_iter().chain([START]).chain(ENDS))
            }
            None => {}
        }
        let specials = marks.into_iter().filter_map(|mark| Some((mark, special(mark)?))).collect();
        Self { reasoning, tools, specials }
    }

    pub fn special(&self, mark: &str) -> Option<u32> {
        self.specials.iter().find(|(special, _)| *special == mark).map(|&(_, id)| id)
    }

    pub fn uses_tgi_method(&self) -> bool {
        self.tools.as_ref().is_some_and(|(_, syntax)| **syntax == TGI)
    }

    /// Whether the model may decline every tool, and must then be asked again without them.
    pub fn may_decline(&self) -> bool {
        self.uses_tgi_method() && self.tools.as_ref().is_some_and(|(offer, _)| !offer.is_required)
    }

    pub fn needs_grammar(&self) -> bool {
        self.uses_tgi_method()
            || self.tools.as_ref().is_some_and(|(offer, _)| offer.needs_grammar())
    }

    /// `begun` is the assistant's message that the prompt ends with, if it is to be continued. Only
    /// that and the template's own last words count, so no mark in another message does.
    pub fn start(&self, prompt: &str, begun: Option<&str>) -> Start {
        let marks = match self.reasoning {
            Some(Reasoning::Marked(marks)) => marks,
            Some(Reasoning::Harmony) if begun.is_none() => return Start::Turn,
            _ => return Start::Answer,
        };
        let begun = begun.unwrap_or_default().trim();
        let before = prompt.trim_end().strip_suffix(begun).unwrap_or_default().trim_end();
        let is_open = before.strip_suffix(marks.label).is_some_and(|it| it.ends_with(marks.open));
        if (is_open || begun.starts_with(marks.open)) && !begun.contains(marks.close) {
            Start::Reasoning
        } else if begun.is_empty() && !before.ends_with(marks.close) {
            Start::Turn
        } else {
            Start::Answer
        }
    }
}
