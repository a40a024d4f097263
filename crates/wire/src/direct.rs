//! What `run` and `batch` make of a text. They serve a person, who wants the model's whole reply,
//! where the routes keep the containers' defaults.

use serde_json::{Map, Value, json};
use tasks::Task;

/// A chat model does not know what `--task` it is served for.
const SUMMARIZE: &str = "Summarize this text.\n\n";
pub const WHOLE_ANSWERS: &str = "whole_answers";

/// For a model that generates text from text.
#[derive(Clone)]
pub struct Direct {
    pub task: Task,
    /// Set if a text is to be the user's turn, unless it has one of these.
    pub markers: Option<Vec<String>>,
    pub system: Option<String>,
    /// Whether the engine answers, and so takes parameters that transformers and TGI do not.
    pub is_native: bool,
    pub is_raw: bool,
}

impl Direct {
    /// `column` is the characters that a template took from the record's longest column.
    pub fn adapt(
        &self,
        inputs: &mut Value,
        parameters: &mut Map<String, Value>,
        mut column: Option<(usize, usize)>,
    ) {
        let is_text = inputs.is_string() || inputs[0].is_string();
        match inputs {
            Value::Array(items) if !items.first().is_some_and(Value::is_object) => {
                items.iter_mut().for_each(|item| self.make_turn(item, &mut None));
            }
            one => self.make_turn(one, &mut column),
        }
        let mut default = |name: &str, value: Value| _ = parameters.entry(name).or_insert(value);
        // The answer to these tasks is no continuation of the text.
        let replaces = matches!(self.task, Task::Summarization | Task::Translation(_));
        if is_text && !self.is_raw && (self.markers.is_some() || replaces && self.is_native) {
            default("return_full_text", false.into());
        }
        if self.is_native {
            default(WHOLE_ANSWERS, true.into());
            column.into_iter().for_each(|range| default("cut_range", json!(range)));
        }
    }

    fn make_turn(&self, input: &mut Value, column: &mut Option<(usize, usize)>) {
        let Some(markers) = &self.markers else { return };
        // What a column quotes is the user's text, so only the template's own words count.
        let own = |text: &str| match *column {
            Some((start, end)) => text.chars().take(start).chain(text.chars().skip(end)).collect(),
            None => text.to_owned(),
        };
        let has_marker = |text: String| markers.iter().any(|marker| text.contains(marker));
        if let Value::String(text) = input
            && !has_marker(own(text))
        {
            if self.task == Task::Summarization && column.is_none() && self.system.is_none() {
                *column = Some((SUMMARIZE.len(), SUMMARIZE.len() + text.chars().count()));
                text.insert_str(0, SUMMARIZE);
            }
            *input = json!([{"role": "user", "content": std::mem::take(text)}]);
        }
        self.add_system(input);
    }

    /// Gives a chat `--system`, unless it has its own.
    pub fn add_system(&self, input: &mut Value) {
        if let (Some(system), Value::Array(messages)) = (&self.system, input)
            && messages.first().is_some_and(|first| first["role"] != "system")
        {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
    }

    /// What it changes of a job's answers, under names for a message.
    pub fn identity(&self, parameters: &Map<String, Value>) -> Map<String, Value> {
        let has_length =
            ["max_new_tokens", "max_length"].iter().any(|it| parameters.contains_key(*it));
        let all = [
            ("whether a text is the user's turn", self.markers.as_ref().map(|_| true.into())),
            ("--system", self.system.as_deref().map(Value::from)),
            ("--raw", self.is_raw.then_some(true.into())),
            (
                "whether answers run to their end",
                (self.is_native && !has_length).then_some(true.into()),
            ),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }
}
