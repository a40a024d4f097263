//! Builds a grammar in llguidance's dialect of Lark.
//!
//! Its lexer is greedy and never goes back, so free text must be one terminal with the mark that
//! ends it.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::protocol::Protocol;
use crate::error::Error;
use crate::input::{Grammar, Notices};
use crate::parameters::tools::{Tool, refusal};

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// A schema's definitions are copied for each argument that refers to them.
const MAX_BYTES: usize = 512 << 10;

pub struct Lark<'a> {
    pub protocol: &'a Protocol,
    rules: String,
    names: usize,
    parts: Vec<Grammar>,
    /// Where each schema is among the parts, by its text and whether it is strict.
    schemas: HashMap<(String, bool), usize>,
    schemas_bytes: usize,
    /// The keywords that are not enforced, each after whether its tool is strict, and that name.
    lacking: BTreeSet<(bool, String, String)>,
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn any_of(choices: Vec<String>) -> String {
    format!("({})", choices.join(" | "))
}

impl<'a> Lark<'a> {
    pub fn new(protocol: &'a Protocol) -> Self {
        let (rules, parts, schemas, lacking) = Default::default();
        Self { protocol, rules, names: 0, parts, schemas, schemas_bytes: 0, lacking }
    }

    /// A name for a rule that is yet to be defined.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.rules += &format!("{name}: {body}\n");
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    pub fn terminal(&mut self, body: &str) -> String {
        let name = self.name().to_uppercase();
        self.define(&name, body);
        name
    }

    pub fn json(&mut self, schema: Value, strict: bool) -> String {
        let key = (schema.to_string(), strict);
        self.schemas_bytes += key.0.len();
        if !self.is_too_large() && !self.schemas.contains_key(&key) {
            self.schemas.insert(key.clone(), self.parts.len());
            self.parts.push(Grammar::Json { schema, strict });
        }
        format!("part{}", self.schemas.get(&key).unwrap_or(&0))
    }

    pub fn part(&mut self, grammar: Grammar) -> String {
        self.parts.push(grammar);
        format!("part{}", self.parts.len() - 1)
    }

    /// If so, [`Self::finish`] refuses it, and there is no point in building more.
    pub fn is_too_large(&self) -> bool {
        self.schemas_bytes + self.rules.len() > MAX_BYTES
    }

    pub fn mark(&self, mark: &str) -> String {
        self.protocol.special(mark).map_or_else(|| literal(mark), |id| format!("<[{id}]>"))
    }

    /// A terminal for the `text` that spells none of `marks`.
    pub fn without(&mut self, text: &str, marks: &[&str]) -> String {
        let spelled =
            marks.iter().filter(|it| !it.is_empty() && self.protocol.special(it).is_none());
        let exclude = |mark: &&str| format!(" & ~({ANY_TEXT} {} {ANY_TEXT})", literal(mark));
        let exclusions: String = spelled.map(exclude).collect();
        self.terminal(&format!("{text}{exclusions}"))
    }

    /// The terminal `text`, then `space` and `mark`.
    pub fn then(&mut self, text: &str, space: &str, mark: &str) -> String {
        match self.protocol.special(mark) {
            Some(id) => {
                format!("{} <[{id}]>", self.terminal(&format!("{text} {}", literal(space))))
            }
            None => self.terminal(&format!("{text} {}", literal(&[space, mark].concat()))),
        }
    }

    /// `text` up to the first `mark`, which follows `space`.
    pub fn text_until(&mut self, text: &str, space: &str, mark: &str) -> String {
        let text = self.without(text, &[mark]);
        self.then(&text, space, mark)
    }

    /// Notes the keywords of this tool's schema that the grammar does not enforce.
    pub fn lacks(&mut self, tool: &Tool) -> impl FnMut(&str) {
        |keyword| _ = self.lacking.insert((tool.is_strict(), tool.name.clone(), keyword.into()))
    }

    pub fn finish(mut self, answer: &str, notices: &mut Notices) -> Result<Grammar, Error> {
        if self.is_too_large() {
            let problem = format!("the grammar for `tools` must have at most {MAX_BYTES} bytes");
            return Err(refusal(problem).fix("Offer fewer tools, or use fewer `$ref`s."));
        }
        if let Some((true, name, keyword)) = self.lacking.last() {
            return Err(refusal(format!(
                "the tool `{name}` is strict, but its `{keyword}` cannot be enforced in this \
                 model's syntax"
            ))
            .fix("Remove that keyword, or `strict`."));
        }
        for (_, _, keyword) in &self.lacking {
            notices.push(format!("part of the schema is not enforced: `{keyword}`"));
        }
        self.define("answer", answer);
        Ok(Grammar::Rules { lark: self.rules, parts: self.parts })
    }
}
