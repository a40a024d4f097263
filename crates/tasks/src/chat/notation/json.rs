//! Arguments in JSON, alone or in an object that names the tool.

use serde_json::{Value, json};

use crate::chat::lark::Lark;
use crate::chat::reader::Reader;
use crate::chat::schema::{Schema, arguments_schema, resolved};
use crate::parameters::tools::Tool;

/// Reads `{…}`.
pub async fn read(reader: &mut Reader, name: &str) -> Option<()> {
    reader.expect("{").await?;
    reader.begin_call(name);
    members(reader).await
}

/// Gives out the arguments after their opening brace.
async fn members(reader: &mut Reader) -> Option<()> {
    reader.argue("{");
    scan(reader, &['}'], Reader::argue).await?;
    reader.next().await;
    reader.end_call()
}

/// Reads `{"_name": "f", …}`.
pub async fn read_named(reader: &mut Reader) -> Option<()> {
    reader.expect("{").await?;
    (value(reader).await? == "_name").then_some(())?;
    reader.expect(":").await?;
    reader.skip_space().await;
    let name = value(reader).await?;
    reader.begin_call(name.as_str()?);
    reader.expect(",").await;
    reader.skip_space().await;
    members(reader).await
}

/// Reads an object with a `name` that `is_tool`, and `arguments` or `parameters`, in any order.
pub async fn read_object(
    reader: &mut Reader,
    is_tool: &(dyn Fn(&str) -> bool + Sync),
) -> Option<()> {
    reader.expect("{").await?;
    let mut name = None;
    let mut arguments = None;
    let mut has_others = false;
    loop {
        let key = value(reader).await?;
        reader.expect(":").await?;
        match (key.as_str()?, &name) {
            ("arguments" | "parameters", Some(Value::String(name)))
                if reader.sees(0, "{").await =>
            {
                read(reader, name).await?;
                // What is left, such as Mistral's `id`, cannot undo the call.
                scan(reader, &['}'], |_, _| ()).await;
                reader.close("}").await;
                return Some(());
            }
            ("arguments" | "parameters", _) => arguments = Some(value(reader).await?),
            ("name", _) => {
                name = Some(value(reader).await.filter(|it| it.as_str().is_some_and(is_tool))?)
            }
            (key, _) => {
                has_others |= !["id", "type"].contains(&key);
                value(reader).await?;
            }
        }
        if reader.expect(",").await.is_none() {
            break;
        }
    }
    reader.expect("}").await?;
    let arguments = match arguments {
        // As OpenAI's API has them.
        Some(Value::String(text)) => serde_json::from_str(&text).ok()?,
        // Arguments under another key must not pass for none.
        None if has_others => return None,
        None | Some(Value::Null) => json!({}),
        Some(other) => other,
    };
    let text = arguments.is_object().then(|| arguments.to_string())?;
    reader.begin_call(name?.as_str()?);
    reader.argue(&text[..text.len() - 1]);
    reader.end_call()
}

/// Reads a key or a value, up to the punctuation that follows it.
async fn value(reader: &mut Reader) -> Option<Value> {
    let mut text = String::new();
    scan(reader, &[':', ',', '}'], |_, piece| text += piece).await?;
    serde_json::from_str(&text).ok()
}

/// Passes JSON on, up to one of `ends` that is in no string or bracket. It stops short at a
/// character that JSON has only in strings, as every mark does.
async fn scan(
    reader: &mut Reader,
    ends: &[char],
    mut pass: impl FnMut(&mut Reader, &str),
) -> Option<()> {
    let mut depth = 0_usize;
    loop {
        let character = reader.peek().await?;
        match character {
            _ if depth == 0 && ends.contains(&character) => return Some(()),
            '"' => {
                string(reader, &mut pass).await?;
                continue;
            }
            '{' | '[' => depth += 1,
            '}' | ']' => depth = depth.checked_sub(1)?,
            _ if character.is_ascii_alphanumeric() || ",:+-. \t\r\n".contains(character) => {}
            _ => return None,
        }
        reader.next().await;
        pass(reader, character.encode_utf8(&mut [0; 4]));
    }
}

/// Passes a string on, with its quotes. A mark within it is text.
pub async fn string(reader: &mut Reader, pass: &mut impl FnMut(&mut Reader, &str)) -> Option<()> {
    reader.next().await;
    pass(reader, "\"");
    let mut is_escaped = false;
    loop {
        let character = reader.next().await?;
        match character {
            // Models often leave a line break unescaped, and it can mean only itself.
            // After a backslash it may mean either of two things, so it stays invalid.
            ..' ' if !is_escaped => pass(reader, &format!("\\u{:04x}", u32::from(character))),
            _ => pass(reader, character.encode_utf8(&mut [0; 4])),
        }
        if character == '"' && !is_escaped {
            return Some(());
        }
        is_escaped = character == '\\' && !is_escaped;
    }
}

pub fn grammar(lark: &mut Lark, tool: &Tool) -> String {
    lark.json(arguments_schema(tool), tool.is_strict())
}

/// The grammar of `{"_name": "f", …}`.
pub fn named_grammar(lark: &mut Lark, tool: &Tool) -> String {
    let arguments = &arguments_schema(tool);
    // A reference to the whole schema must not ask for `_name` again.
    let mut schema = Schema(arguments).part(resolved(arguments));
    let mut properties = json!({"_name": {"const": tool.name}});
    let mut required = vec![Value::from("_name")];
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        properties[key] = property.clone();
    }
    required.extend(schema["required"].as_array().into_iter().flatten().cloned());
    schema["properties"] = properties;
    schema["required"] = required.into();
    lark.json(schema, tool.is_strict())
}
