//! What `run` and `batch` make of a text. They serve a person, who wants the model's whole reply,
//! where the routes keep the containers' defaults.

use serde_json::{Map, Value, json};
use tasks::Task;

use crate::table::Template;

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
    /// `filled` is the template that made the text, and the record's fields. Gives any notice.
    pub fn adapt(
        &self,
        inputs: &mut Value,
        parameters: &mut Map<String, Value>,
        filled: Option<(&Template, &Map<String, Value>)>,
    ) -> Option<&'static str> {
        let is_text = inputs.is_string() || inputs[0].is_string();
        let template = filled.map(|(template, _)| template);
        let mut column = filled.and_then(|(template, fields)| template.longest_column(fields));
        let notice = match inputs {
            Value::Array(items) if !items.first().is_some_and(Value::is_object) => items
                .iter_mut()
                .fold(None, |notice, item| notice.or(self.make_turn(item, None, &mut None))),
            one => self.make_turn(one, template, &mut column),
        };
        let format = parameters.shift_remove("response_format").filter(|it| it["type"] != "text");
        let mut default = |name: &str, value: Value| _ = parameters.entry(name).or_insert(value);
        format.into_iter().for_each(|format| default("grammar", format));
        // The answer to these tasks is no continuation of the text.
        let replaces = matches!(self.task, Task::Summarization | Task::Translation(_));
        if is_text && !self.is_raw && (self.markers.is_some() || replaces && self.is_native) {
            default("return_full_text", false.into());
        }
        if self.is_native {
            default(WHOLE_ANSWERS, true.into());
            column.into_iter().for_each(|range| default("cut_range", json!(range)));
        }
        notice
    }

    fn make_turn(
        &self,
        input: &mut Value,
        template: Option<&Template>,
        column: &mut Option<(usize, usize)>,
    ) -> Option<&'static str> {
        let markers = self.markers.as_ref()?;
        let mut notice = None;
        if let Value::String(text) = input {
            // What a column quotes is the user's text, so only the template's own words count.
            let own = template.map_or(text.as_str(), |template| &template.source);
            if markers.iter().any(|marker| own.contains(marker)) {
                let notice = "--system was ignored: the text has the chat template's markers";
                return self.system.as_ref().map(|_| notice);
            }
            match self.task {
                _ if template.is_some() || self.system.is_some() => {}
                Task::Summarization => {
                    *column = Some((SUMMARIZE.len(), SUMMARIZE.len() + text.chars().count()));
                    text.insert_str(0, SUMMARIZE);
                }
                Task::Translation(_) => {
                    notice =
                        Some("--task does not tell a chat model to translate: say so in --system");
                }
                _ => {}
            }
            *input = json!([{"role": "user", "content": std::mem::take(text)}]);
        }
        self.add_system(input);
        notice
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
