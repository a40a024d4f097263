//! What one pass over the input shows.

use serde_json::Value;

use super::record::{Entry, Request};

/// The most columns that a table's output repeats, and the most that schemas add to it.
pub const MAX_COLUMNS: usize = 1024;

#[derive(Default)]
pub struct Survey {
    pub records: u64,
    /// Those that cannot be read, and why the first cannot.
    pub bad: u64,
    pub first_problem: Option<String>,
    pub of_openai: u64,
    pub has_ids: bool,
    pub is_revised: bool,
    pub prompt_bytes: u64,
    /// Of all records, in order of first appearance. At most one more than [`MAX_COLUMNS`].
    pub columns: Vec<String>,
    /// The properties of the JSON schemas that answers follow, likewise.
    pub properties: Vec<String>,
    pub asks_for_confidence: bool,
    pub has_choices: bool,
}

impl Survey {
    pub fn add(&mut self, (record, request): Entry) {
        self.records += 1;
        self.has_ids |= record.id.is_some();
        self.is_revised |= record.is_revised;
        self.prompt_bytes += record.prompt_bytes as u64;
        extend(&mut self.columns, record.fields.keys());
        match request {
            Ok(Request { mut body, parameters, route, .. }) => {
                let mut parameters = parameters.unwrap_or_default();
                if route.is_some() {
                    parameters
                        .extend(body.remove("response_format").map(|it| ("grammar".into(), it)));
                    parameters.extend(body);
                }
                self.of_openai += u64::from(route.is_some());
                self.asks_for_confidence |= parameters.contains_key("confidence");
                self.has_choices |= parameters.contains_key("choices");
                let schemas = parameters.iter().filter_map(|(name, value)| schema(name, value));
                for schema in schemas {
                    extend(
                        &mut self.properties,
                        schema["properties"].as_object().into_iter().flat_map(|it| it.keys()),
                    );
                }
            }
            Err(problem) => {
                self.bad += 1;
                self.first_problem.get_or_insert_with(|| format!("{}: {problem}", record.place));
            }
        }
    }
}

fn extend<'a>(known: &mut Vec<String>, names: impl Iterator<Item = &'a String>) {
    for (place, name) in names.enumerate() {
        // Most records have the columns of the first, in its order.
        if known.get(place) != Some(name) && known.len() <= MAX_COLUMNS && !known.contains(name) {
            known.push(name.clone());
        }
    }
}

/// The JSON schema that a parameter asks for, if it does.
fn schema(name: &str, value: &Value) -> Option<Value> {
    if name != "grammar" && !tasks::parameters::is_guided(name) {
        return None;
    }
    let mut parameters = tasks::Parameters::default();
    parameters.set(name, value).ok()?;
    if let tasks::Grammar::Json { schema, .. } = parameters.grammar? { Some(schema) } else { None }
}
