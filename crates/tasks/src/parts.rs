//! Inputs that are objects, and the names of their parts.

use serde_json::{Map, Value};

use crate::input::Notices;
use crate::parameters::value::shorten;
use crate::task::{EncoderTask, Task};

const QUESTION: [&str; 2] = ["question", "context"];
const TEXTS: [&str; 2] = ["text", "text_pair"];

impl Task {
    /// The parts of each kind of object that it takes, the one that it cannot do without first.
    fn shapes(&self) -> &'static [&'static [&'static str]] {
        match self {
            Self::Conversational => &[&["text", "past_user_inputs", "generated_responses"]],
            Self::Encoder(EncoderTask::Questions) => &[&QUESTION],
            Self::Encoder(EncoderTask::Classify) => &[&TEXTS],
            Self::Encoder(EncoderTask::Similarity) => &[&["source_sentence", "sentences"]],
            Self::Encoder(EncoderTask::Rank) => {
                &[&["query", "texts", "return_documents"], &TEXTS, &["sentences"]]
            }
            _ => &[],
        }
    }

    pub fn part_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.shapes().iter().copied().flatten().copied()
    }

    /// The input that a record's fields make, if it has several parts.
    pub fn gather<'a>(&self, field: impl Fn(&str) -> Option<&'a Value>) -> Option<Value> {
        self.shapes().iter().find_map(|shape| {
            field(shape[0])?;
            let part = |&name: &&str| Some((name.to_owned(), field(name)?.clone()));
            let parts: Map<_, _> = shape.iter().filter_map(part).collect();
            (parts.len() >= shape.len().min(2)).then(|| parts.into())
        })
    }

    /// Names the keys of its objects that are no part, such as a parameter in the wrong place.
    pub fn flag_strays(&self, inputs: &Value, notices: &mut Notices) {
        let inputs = inputs.as_array().map_or(std::slice::from_ref(inputs), Vec::as_slice);
        let objects = inputs.iter().filter(|_| !self.shapes().is_empty());
        let keys = objects.filter_map(Value::as_object).flat_map(Map::keys);
        for key in keys.filter(|key| self.part_names().all(|name| name != *key)) {
            if !notices.is_full() {
                let parts = self.part_names().collect::<Vec<_>>().join("`, `");
                notices.ignored(shorten(key), &format!("an input has only `{parts}`"));
            }
        }
    }
}
