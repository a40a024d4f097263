//! What becomes of one record.

use crate::error::Error;

pub(crate) struct Answer {
    /// The answer as JSON, on one line.
    pub json: String,
    pub notices: Vec<String>,
    pub input_tokens: u64,
    pub generated_tokens: u64,
}

impl Answer {
    pub fn value(&self) -> serde_json::Value {
        crate::gist::read(&self.json)
    }
}

pub(crate) enum Fault {
    /// A failure of this record alone, which its line reports.
    Record(String),
    /// No record could be answered now, so this one is left for the next run.
    Job(Error),
}
