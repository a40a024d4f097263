//! Makes a record mean the same whichever format it was saved in.

use serde_json::{Map, Value};
use tasks::python_json;

use super::prompt::{MESSAGES, PARAMETERS, Prompt, field, own_parameters, same_name};

const RESPONSE_FORMAT: &str = "response_format";

/// A record's fields as they are meant.
#[derive(Default)]
pub struct Revised {
    /// `None` if they are as they were.
    pub fields: Option<Map<String, Value>>,
    pub notices: Vec<String>,
}

/// `is_whole` leaves all but a template's cells alone, for a handler to read.
pub fn revise(
    fields: &Map<String, Value>,
    prompt: &Prompt,
    is_whole: bool,
) -> Result<Revised, String> {
    let mut revised = Revised::default();
    let mut set = |name: &str, value: Value| {
        let key = fields.keys().find(|key| *key == name);
        let key = key.or(fields.keys().find(|key| same_name(key, name))).map_or(name, |key| key);
        revised.fields.get_or_insert_with(|| fields.clone()).insert(key.to_owned(), value);
    };
    // CSV cannot tell a missing value from an empty text.
    let is_empty =
        |value: &Value| value.is_null() || value == "" || python_json::word(value) == Some("NaN");
    if let Prompt::Template(template) = prompt {
        let columns = template.columns();
        let empty: Vec<_> =
            columns.iter().filter(|name| field(fields, name).is_some_and(is_empty)).collect();
        if empty.len() == columns.len() {
            return Err(format!("`{}` is empty", columns[0]));
        }
        for name in empty {
            set(name, "".into());
            revised.notices.push(format!("`{name}` is empty"));
        }
    }
    if is_whole {
        return Ok(revised);
    }
    let chat = match prompt {
        Prompt::Obvious => Some(MESSAGES),
        Prompt::Column(name) => Some(name.as_str()),
        Prompt::Question | Prompt::Template(_) => None,
    };
    if let Some(name) = chat
        && let Some(messages) = chat_in(fields, name)?
    {
        set(name, messages);
        json_in(fields, "tools")?.into_iter().for_each(|tools| set("tools", tools));
    }
    if let Some(format) =
        json_in(fields, RESPONSE_FORMAT)?.filter(|it| it.is_object() && it["type"] != "text")
    {
        let mut parameters = own_parameters(fields)?;
        parameters.entry("grammar").or_insert(format);
        set(PARAMETERS, parameters.into());
    }
    Ok(revised)
}

/// The messages that a cell holds as JSON. In any column but `messages`, other text is a prompt.
fn chat_in(fields: &Map<String, Value>, name: &str) -> Result<Option<Value>, String> {
    let Some(Value::String(cell)) = field(fields, name) else { return Ok(None) };
    if !cell.trim_start().strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{')) {
        return Ok(None);
    }
    match json_in(fields, name) {
        Err(problem) if same_name(name, MESSAGES) => Err(problem),
        parsed => Ok(parsed.ok().flatten().filter(|it| it[0]["role"].is_string())),
    }
}

/// A field that is a list or an object, or a cell that holds one.
fn json_in(fields: &Map<String, Value>, name: &str) -> Result<Option<Value>, String> {
    match field(fields, name) {
        Some(Value::String(cell)) if cell.trim_start().starts_with(['[', '{']) => {
            let fix = "Write such cells with json.dumps, not as Python prints them.";
            let not_json = |error| format!("`{name}` is not JSON: {error}. {fix}");
            python_json::from_slice(cell.as_bytes()).map(Some).map_err(not_json)
        }
        value => Ok(value.filter(|it| it.is_array() || it.is_object()).cloned()),
    }
}
