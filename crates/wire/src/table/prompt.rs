//! Which of a record's fields make its prompt.

use std::str::FromStr;

use serde_json::{Map, Value, json};

use crate::text::excerpt;

/// The one field of a record that is only text.
pub const TEXT: &str = "text";
/// Wins over every other name, as it makes the record a request.
pub const INPUTS: &str = "inputs";
/// The likeliest first.
const OBVIOUS: &[&str] = &[
    "input",
    TEXT,
    "prompt",
    "prompts",
    MESSAGES,
    QUESTION,
    "query",
    "instruction",
    "article",
    "document",
    "sentence",
];
const QUESTION: &str = "question";
/// Beside this, an obvious column is probably only a part of the prompt.
const CONTEXT: &str = "context";
pub const ID: &str = "id";
pub const ADAPTER_ID: &str = "adapter_id";
pub const PARAMETERS: &str = "parameters";
pub const MESSAGES: &str = "messages";

#[derive(Clone, Debug, Default)]
pub enum Prompt {
    #[default]
    Obvious,
    /// A question and its context.
    Question,
    Column(String),
    Template(Template),
}

/// Text with `{column}` in it.
#[derive(Clone, Debug)]
pub struct Template {
    pub source: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Column(String),
}

impl FromStr for Template {
    type Err = &'static str;

    fn from_str(source: &str) -> Result<Self, Self::Err> {
        const HINT: &str =
            "it takes text with at least one {COLUMN} in it, and {{ or }} for a brace itself";
        let (mut pieces, mut rest) = (Vec::new(), source);
        while let Some(at) = rest.find(['{', '}']) {
            let (brace, after) = rest[at..].split_at(1);
            pieces.push(Piece::Text(rest[..at].into()));
            let (piece, next) = match (after.strip_prefix(brace), after.split_once('}')) {
                (Some(next), _) => (Piece::Text(brace.into()), next),
                (None, Some((name, next))) if brace == "{" && !name.trim().is_empty() => {
                    (Piece::Column(name.trim().into()), next)
                }
                _ => return Err(HINT),
            };
            pieces.push(piece);
            rest = next;
        }
        pieces.push(Piece::Text(rest.into()));
        let template = Self { source: source.into(), pieces };
        if template.columns().is_empty() { Err(HINT) } else { Ok(template) }
    }
}

impl Template {
    pub fn columns(&self) -> Vec<&str> {
        let columns = self.pieces.iter().filter_map(|piece| match piece {
            Piece::Column(name) => Some(name.as_str()),
            Piece::Text(_) => None,
        });
        columns.collect()
    }

    fn fill(&self, fields: &Map<String, Value>) -> Result<String, String> {
        let filled = self.pieces.iter().map(|piece| match piece {
            Piece::Text(text) => Ok(text.clone()),
            Piece::Column(name) => required(fields, name).map(super::write::cell),
        });
        filled.collect()
    }

    /// The characters that the longest column takes, once the template is filled.
    pub fn longest_column(&self, fields: &Map<String, Value>) -> Option<(usize, usize)> {
        let mut end = 0;
        let columns = self.pieces.iter().filter_map(|piece| {
            let start = end;
            end += match piece {
                Piece::Text(text) => text.chars().count(),
                Piece::Column(name) => super::write::cell(field(fields, name)?).chars().count(),
            };
            matches!(piece, Piece::Column(_)).then_some((start, end))
        });
        columns.max_by_key(|(start, end)| end - start)
    }
}

pub fn same_name(a: &str, b: &str) -> bool {
    let (a, b) = (a.trim(), b.trim());
    a.eq_ignore_ascii_case(b) || !a.is_ascii() && a.to_lowercase() == b.to_lowercase()
}

pub(super) fn is_known(name: &str) -> bool {
    OBVIOUS.iter().chain(&[INPUTS, ID]).any(|known| same_name(name, known))
}

/// A field in any letter case, though its exact name wins.
pub fn field<'a>(fields: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    fields.get(name).or_else(|| Some(fields.iter().find(|(key, _)| same_name(key, name))?.1))
}

/// The input that several fields make together, in a record that is no request.
pub fn parts(task: &tasks::Task, fields: &Map<String, Value>) -> Option<Value> {
    task.gather(|name| field(fields, name)).filter(|_| field(fields, INPUTS).is_none())
}

/// The parameters that a chat has beside its `messages`, as in OpenAI's bodies and in data sets.
pub fn beside_messages(fields: &Map<String, Value>) -> impl Iterator<Item = (&String, &Value)> {
    let is_chat = field(fields, MESSAGES).is_some_and(Value::is_array);
    let names = ["tools", "tool_choice", "parallel_tool_calls"].into_iter();
    names.filter(move |_| is_chat).filter_map(|name| fields.get_key_value(name))
}

/// The fields by which a record chooses an adapter, as a request would. A data set's own columns
/// may be called `adapters` or `model`, so those count only in what is plainly a request.
pub fn adapter_fields(fields: &Map<String, Value>) -> impl Iterator<Item = (String, Value)> {
    let is_chat = field(fields, MESSAGES).is_some_and(Value::is_array);
    let is_request = is_chat || fields.contains_key(INPUTS);
    let names = [(ADAPTER_ID, true), ("adapters", is_request), ("model", is_chat)];
    names.into_iter().filter(|(_, counts)| *counts).filter_map(|(name, _)| {
        let value = field(fields, name).filter(|it| !it.is_null() && *it != "")?;
        Some((name.to_owned(), value.clone()))
    })
}

/// A record's `parameters`, which is an object or a cell of JSON, over those beside its messages.
pub fn own_parameters(fields: &Map<String, Value>) -> Result<Map<String, Value>, String> {
    let beside = beside_messages(fields).map(|(name, value)| (name.clone(), value.clone()));
    Ok(beside.chain(parameters_field(fields)?).collect())
}

fn parameters_field(fields: &Map<String, Value>) -> Result<Map<String, Value>, String> {
    const PROBLEM: &str = "`parameters` must be a JSON object";
    match field(fields, PARAMETERS) {
        None | Some(Value::Null) => Ok(Map::new()),
        Some(Value::Object(parameters)) => Ok(parameters.clone()),
        Some(Value::String(cell)) if cell.is_empty() => Ok(Map::new()),
        Some(Value::String(cell)) => serde_json::from_str(cell).map_err(|_| PROBLEM.into()),
        Some(_) => Err(PROBLEM.into()),
    }
}

fn required<'a>(fields: &'a Map<String, Value>, name: &str) -> Result<&'a Value, String> {
    match field(fields, name) {
        Some(Value::Null) => Err(format!("`{name}` is null")),
        Some(value) => match tasks::python_json::word(value) {
            Some(word) => Err(format!("`{name}` is {word}")),
            None => Ok(value),
        },
        None => Err(format!("the record has no `{name}`, only {}", list(fields.keys()))),
    }
}

fn list(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let names: Vec<_> = names.take(40).map(|name| format!("`{}`", name.as_ref())).collect();
    if names.is_empty() { "empty braces".into() } else { excerpt(&names.join(", "), 300) }
}

/// The one name that is obviously the prompt's.
fn obvious<'a>(names: impl Iterator<Item = &'a String> + Clone) -> Result<&'a str, String> {
    const FIX: &str = "Choose with --column, or combine several with --template.";
    let among = |known: &[&str]| -> Vec<_> {
        names.clone().filter(|name| known.iter().any(|known| same_name(name, known))).collect()
    };
    match (&among(&[INPUTS])[..], &among(OBVIOUS)[..], &among(&[CONTEXT])[..]) {
        ([name], ..) | ([], [name], []) => Ok(name),
        ([], [], _) => Err(format!("`{INPUTS}` is missing among {}. {FIX}", list(names))),
        (inputs, others, context) => {
            let rivals = inputs.iter().chain(others).chain(context);
            Err(format!("the prompt could be in any of {}. {FIX}", list(rivals)))
        }
    }
}

/// Of a table of two columns, the one that is not the id.
fn beside_id(names: &[String]) -> Option<&String> {
    let mut named = names.iter().filter(|name| !name.is_empty());
    match (named.next()?, named.next()?, named.next()) {
        (id, other, None) | (other, id, None) if same_name(id, ID) => Some(other),
        _ => None,
    }
}

impl Prompt {
    /// The columns that the user named.
    fn asked(&self) -> Vec<&str> {
        match self {
            Self::Obvious => Vec::new(),
            Self::Question => vec![QUESTION, CONTEXT],
            Self::Column(name) => vec![name],
            Self::Template(template) => template.columns(),
        }
    }

    pub fn suits_plain_text(&self) -> bool {
        self.asked().iter().all(|name| same_name(name, TEXT))
    }

    /// Whether these cells could be the header.
    pub(super) fn is_among(&self, cells: &[String]) -> bool {
        let has = |name: &&str| cells.iter().any(|cell| same_name(cell, name));
        match self {
            Self::Obvious => has(&INPUTS) || OBVIOUS.iter().any(has) || beside_id(cells).is_some(),
            _ => self.asked().iter().all(has),
        }
    }

    /// Why no header was found.
    pub fn absence(&self) -> String {
        match self {
            Self::Obvious => "no column is obviously the prompt".into(),
            _ => format!("no header has {}", list(self.asked().iter())),
        }
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Question => "Rename the columns",
            Self::Template(_) => "Write the columns' own names in --template",
            _ => "Name the column with --column",
        }
    }

    /// What this comes to for a table with these columns.
    pub fn settle(&self, names: &[String]) -> Result<Self, String> {
        let repeated = |asked: &&str| {
            let alike = names.iter().filter(|name| same_name(name, asked)).count();
            alike > 1 && names.iter().filter(|name| name == asked).count() != 1
        };
        if let Some(name) = self.asked().into_iter().find(repeated) {
            return Err(format!("several columns are named `{name}`; rename all but one"));
        }
        let Self::Obvious = self else { return Ok(self.clone()) };
        let name = beside_id(names).map_or_else(|| obvious(names.iter()), |name| Ok(name))?;
        Ok(Self::Column(name.into()))
    }

    /// Of several columns that could be the prompt, the one for a caller who cannot choose.
    pub fn likeliest(names: &[String]) -> Option<&String> {
        let named = |known: &&str| names.iter().find(|name| same_name(name, known));
        [INPUTS].iter().chain(OBVIOUS).find_map(named)
    }

    /// Says so if a column was settled on for want of another, and not for its name.
    pub fn doubt(&self, settled: &Self) -> Option<String> {
        let (Self::Obvious, Self::Column(name)) = (self, settled) else { return None };
        let name = Some(excerpt(name, 80)).filter(|name| !is_known(name))?;
        Some(format!("`{name}` is taken for the prompt, as the only column beside `id`"))
    }

    /// The `inputs` of a record's request.
    pub fn inputs(&self, fields: &Map<String, Value>) -> Result<Value, String> {
        let name = match self {
            Self::Template(template) => return template.fill(fields).map(Value::from),
            Self::Column(name) => name,
            // A request means what it means to the server, even with an empty input.
            Self::Obvious | Self::Question if fields.contains_key(INPUTS) => {
                return required(fields, INPUTS).cloned();
            }
            Self::Question => {
                let (question, context) = (required(fields, QUESTION)?, required(fields, CONTEXT)?);
                return Ok(json!({QUESTION: question, CONTEXT: context}));
            }
            Self::Obvious => obvious(fields.keys())?,
        };
        match required(fields, name)? {
            Value::String(text) if text.trim().is_empty() => Err(format!("`{name}` is empty")),
            value => Ok(value.clone()),
        }
    }
}
