//! Arguments as Qwen3-Coder writes them, each between tags. Strings are bare, so only the tool's
//! schema tells `1` from `"1"`.

use serde_json::{Value, json};

use super::from_python;
use crate::chat::lark::{Lark, any_of, literal};
use crate::chat::reader::Reader;
use crate::chat::schema::{Case, Schema, arguments_schema};
use crate::chat::syntax::{FUNCTION_END, PARAMETER, PARAMETER_END};
use crate::parameters::tools::Tool;

/// Reads up to and including `</function>`.
pub async fn read(reader: &mut Reader, name: &str, tool: Option<&Tool>) -> Option<()> {
    let schema = Schema(tool.map_or(&Value::Null, Tool::parameters));
    reader.begin_call(name);
    reader.argue("{");
    let mut comma = "";
    while reader.expect(PARAMETER).await.is_some() {
        let key = reader.take_while(|it| !">\n".contains(it)).await;
        reader.eat(">").await.then_some(())?;
        reader.eat("\n").await;
        reader.argue(&format!("{comma}{}: ", json!(key)));
        comma = ", ";
        let cases = schema.cases_of_member(&key);
        if cases.iter().all(|case| case.kind == "string") {
            reader.argue("\"");
            value(reader, Reader::argue_escaped).await?;
            reader.argue("\"");
        } else {
            let mut text = String::new();
            value(reader, |_, character| text.push(character)).await?;
            reader.argue(&typed(&text, &cases));
        }
    }
    reader.expect(FUNCTION_END).await?;
    reader.end_call()
}

/// Passes a value's characters on. A closing tag is part of it unless another tag follows.
async fn value(reader: &mut Reader, mut pass: impl FnMut(&mut Reader, char)) -> Option<()> {
    loop {
        let at = usize::from(reader.peek().await == Some('\n'));
        let after = at + PARAMETER_END.len();
        if reader.finds(at, PARAMETER_END).await?
            && (reader.sees(after, PARAMETER).await || reader.sees(after, FUNCTION_END).await)
        {
            return reader.expect(PARAMETER_END).await;
        }
        let character = reader.next().await?;
        pass(reader, character);
    }
}

/// The JSON for a value's text. What fits none of the cases stays a string, for the caller to see.
fn typed(text: &str, cases: &[Case]) -> String {
    let json = from_python(text.trim());
    let fits = |value: Value| !value.is_string() && cases.iter().any(|case| case.admits(&value));
    if serde_json::from_str(json).is_ok_and(fits) { json.into() } else { json!(text).to_string() }
}

pub fn grammar(lark: &mut Lark, tool: &Tool) -> String {
    let root = arguments_schema(tool);
    let schema = Schema(&root);
    let mut objects = Vec::new();
    let cases = schema.cases(&root, &mut lark.lacks(tool));
    for object in cases {
        let mut tags = String::new();
        let members = object.members(&mut lark.lacks(tool));
        for member in members {
            let open = literal(&format!("{PARAMETER}{}>\n", member.key));
            let value = value_grammar(lark, tool, schema, member.schema);
            tags +=
                &format!(r#"({open} {value} "\n"){} "#, if member.is_required { "" } else { "?" });
        }
        if let Some(others) = object.free_members() {
            let value = value_grammar(lark, tool, schema, others);
            tags += &format!(r#"(/{PARAMETER}[\w-]+>\n/ {value} "\n")* "#);
        }
        objects.push(tags + &lark.mark(FUNCTION_END));
    }
    any_of(objects)
}

/// A value and its closing tag.
fn value_grammar(lark: &mut Lark, tool: &Tool, schema: Schema, of: &Value) -> String {
    if lark.is_too_large() {
        return String::new();
    }
    let close = format!(r#""\n" {}"#, lark.mark(PARAMETER_END));
    let is_json = |case: &Case| matches!(case.kind, "object" | "array" | "number" | "integer");
    if schema.cases(of, &mut |_| ()).iter().all(is_json) {
        return format!("{} {close}", lark.json(schema.part(of), tool.is_strict()));
    }
    let mut values = Vec::new();
    let cases = schema.cases(of, &mut lark.lacks(tool));
    for case in cases {
        let value = match (case.constant, case.kind) {
            (Some(Value::String(text)), _) => literal(text),
            (Some(constant), _) => literal(&constant.to_string()),
            (None, "boolean") => "/true|false|True|False/".into(),
            (None, "null") => "/null|None/".into(),
            (None, "string") => {
                let text = case.text_pattern(&mut lark.lacks(tool));
                values.push(lark.text_until(&text, "\n", PARAMETER_END));
                continue;
            }
            (None, _) if lark.is_too_large() => break,
            (None, _) => lark.json(schema.part(&case.alone()), tool.is_strict()),
        };
        values.push(format!("{value} {close}"));
    }
    any_of(values)
}
