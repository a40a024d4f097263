//! Arguments as Gemma 4 writes them: JSON with bare keys, and with a mark around strings in place
//! of quotes and escapes.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{from_python, json};
use crate::chat::lark::{ANY_TEXT, Lark, any_of, literal};
use crate::chat::reader::Reader;
use crate::chat::schema::{Case, Schema, arguments_schema};
use crate::chat::syntax::GEMMA_QUOTE;
use crate::parameters::tools::Tool;

pub async fn read(reader: &mut Reader, name: &str) -> Option<()> {
    reader.expect("{").await?;
    reader.begin_call(name);
    reader.argue("{");
    let mut depth = 0_usize;
    loop {
        reader.skip_space().await;
        if reader.eat(GEMMA_QUOTE).await {
            reader.argue("\"");
            while !reader.eat(GEMMA_QUOTE).await {
                let character = reader.next().await?;
                reader.argue_escaped(character);
            }
            reader.argue("\"");
            continue;
        }
        let character = reader.peek().await?;
        match character {
            '}' if depth == 0 => {
                reader.next().await;
                return reader.end_call();
            }
            '{' | '[' => depth += 1,
            '}' | ']' => depth = depth.checked_sub(1)?,
            ',' | ':' => {}
            '<' => return None,
            '"' => {
                json::string(reader, &mut Reader::argue).await?;
                continue;
            }
            _ => {
                let word = reader.take_while(|it| !"{}[],:<".contains(it)).await;
                match reader.peek().await? {
                    ':' => reader.argue(&json!(word.trim()).to_string()),
                    _ => reader.argue(from_python(word.trim())),
                }
                continue;
            }
        }
        reader.next().await;
        reader.argue(character.encode_utf8(&mut [0; 4]));
    }
}

pub fn grammar(lark: &mut Lark, tool: &Tool) -> String {
    let root = arguments_schema(tool);
    let mut compiler = Compiler {
        lark,
        tool,
        schema: Schema(&root),
        rules: HashMap::new(),
        unwritten: Vec::new(),
    };
    let start = compiler.rule(&root);
    while let Some((rule, of)) = compiler.unwritten.pop_if(|_| !compiler.lark.is_too_large()) {
        let cases = compiler.schema.cases(of, &mut compiler.lark.lacks(tool));
        let values = cases.iter().map(|case| compiler.value(case)).collect();
        compiler.lark.define(&rule, &any_of(values));
    }
    start
}

/// Writes a rule for each part of a schema, which may refer to itself.
struct Compiler<'a, 'p> {
    lark: &'a mut Lark<'p>,
    tool: &'a Tool,
    schema: Schema<'a>,
    rules: HashMap<*const Value, String>,
    unwritten: Vec<(String, &'a Value)>,
}

impl<'a> Compiler<'a, '_> {
    fn rule(&mut self, of: &'a Value) -> String {
        let new = || {
            let rule = self.lark.name();
            self.unwritten.push((rule.clone(), of));
            rule
        };
        self.rules.entry(of).or_insert_with(new).clone()
    }

    fn value(&mut self, case: &Case<'a>) -> String {
        match (case.constant, case.kind) {
            (Some(constant), _) => self.constant(constant),
            (None, "object") => self.object(case),
            (None, "array") => {
                let (items, least, most) = case.items(&mut self.lark.lacks(self.tool));
                let item = self.rule(items);
                let more = most.map_or(String::new(), |most| most.saturating_sub(1).to_string());
                let list =
                    format!(r#"({item} ("," {item}){{{},{more}}})"#, least.saturating_sub(1));
                // Lark has no range that ends at 0.
                let list = if most == Some(1) { item } else { list };
                match (least, most) {
                    (_, Some(0)) => r#""[" "]""#.into(),
                    (0, _) => format!(r#""[" {list}? "]""#),
                    _ => format!(r#""[" {list} "]""#),
                }
            }
            (None, "string") => {
                let text = case.text_pattern(&mut self.lark.lacks(self.tool));
                let text = self.lark.text_until(&text, "", GEMMA_QUOTE);
                format!("{} {text}", self.lark.mark(GEMMA_QUOTE))
            }
            (None, "null") => "/null|None/".into(),
            (None, _) => self.lark.json(case.alone(), self.tool.is_strict()),
        }
    }

    fn constant(&mut self, value: &Value) -> String {
        let (open, parts, close): (_, Vec<_>, _) = match value {
            Value::String(text) => {
                // As one with its closing mark, like any string that could stand in its place.
                let text = format!("{} & {ANY_TEXT}", literal(text));
                let text = self.lark.text_until(&text, "", GEMMA_QUOTE);
                return format!("{} {text}", self.lark.mark(GEMMA_QUOTE));
            }
            Value::Array(items) => ('[', items.iter().map(|it| self.constant(it)).collect(), ']'),
            Value::Object(members) => {
                let member = |(key, it)| format!("{} {}", self::key(key), self.constant(it));
                ('{', members.iter().map(|(key, it)| (&**key, it)).map(member).collect(), '}')
            }
            other => return literal(&other.to_string()),
        };
        format!(r#""{open}" {} "{close}""#, parts.join(r#" "," "#))
    }

    fn object(&mut self, case: &Case<'a>) -> String {
        let mut members = case.members(&mut self.lark.lacks(self.tool));
        // The template sorts them, so that is the order which the model has learnt.
        members.sort_by_key(|member| member.key.to_lowercase());
        // The members from some point on, as the object's first, and after another.
        let (mut first, mut later) = (literal(""), literal(""));
        if let Some(others) = case.free_members() {
            let member = format!(r"/[\w-]+:/ {}", self.rule(others));
            later = format!(r#"("," {member})*"#);
            first = format!("({member} {later})?");
        }
        for member in members.iter().rev() {
            let this = format!("{} {} {later}", key(member.key), self.rule(member.schema));
            let this = self.lark.rule(&this);
            let or =
                |rest: &str| if member.is_required { String::new() } else { format!("| {rest}") };
            first = self.lark.rule(&format!("{this} {}", or(&first)));
            later = self.lark.rule(&format!(r#""," {this} {}"#, or(&later)));
        }
        format!(r#""{{" {first} "}}""#)
    }
}

/// A key and its colon. One that could not be read back bare is quoted.
fn key(key: &str) -> String {
    let is_bare =
        !key.is_empty() && key == key.trim() && !key.contains(|it| "{}[],:<\"".contains(it));
    literal(&if is_bare { format!("{key}:") } else { format!("{}:", json!(key)) })
}
