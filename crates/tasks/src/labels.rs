//! What a classifier's logits stand for.

use serde_json::Value;

pub struct Labels {
    /// The model's configuration, for its `label2id` and its `problem_type`.
    pub config: Value,
    /// The labels as `id2label` has them, which may be numbers.
    pub names: Vec<Value>,
}

impl Labels {
    /// Names that are for another count of labels belong to another classifier.
    pub fn new(mut config: Value, count: usize) -> Self {
        if config["id2label"].as_object().is_some_and(|names| names.len() != count) {
            config["id2label"].take();
            config["label2id"].take();
        }
        let name = |id: usize| {
            let named = config["id2label"].get(id.to_string());
            named.cloned().unwrap_or_else(|| format!("LABEL_{id}").into())
        };
        Self { names: (0..count).map(name).collect(), config }
    }
}
