//! The encoder tasks, which generate nothing. Each has a file, with a type for its request.
//!
//! That type's `read` takes a body's inputs and parameters and checks them against the model. Its
//! `answer` has the engine encode each input, and turns the logits or hidden states that come back
//! into what transformers' pipeline gives.

mod classify;
mod embed;
mod encoder;
mod entities;
mod features;
mod fill_mask;
mod questions;
mod rank;
mod reader;
mod similarity;
mod tokens;
mod zero_shot;

use std::sync::Arc;

use engine::client::Priority;
use serde_json::{Map, Value};

pub use self::embed::Embed;
use self::encoder::Encoder;
pub use self::rank::Rank;
use self::reader::Reader;
use self::tokens::Fit;
use crate::answer::{Sink, Summary};
use crate::error::Error;
use crate::input::Notices;
use crate::labels::Labels;
use crate::model::{Chosen, ModelInfo};
use crate::service::Service;
use crate::task::EncoderTask;

macro_rules! encoder_tasks {
    ($($file:ident::$task:ident),* $(,)?) => {
        /// A request for an encoder task, which has been checked against the model.
        pub enum Encode {
            $($task($file::$task),)*
        }

        impl Encode {
            pub fn read(model: &ModelInfo, chosen: &Chosen, task: EncoderTask, inputs: Value, parameters: Map<String, Value>, notices: &mut Notices) -> Result<Self, Error> {
                let mut reader = Reader::new(model, &chosen.labels, task, parameters, notices)?;
                let request = match task {
                    $(EncoderTask::$task => Self::$task($file::$task::read(inputs, &mut reader)?),)*
                };
                reader.finish().map(|()| request)
            }

            pub(crate) async fn answer(self, service: &Service, chosen: Chosen, priority: Priority, sink: Sink<'_>) -> Result<Summary, Error> {
                match self {
                    $(Self::$task(request) => {
                        let encoder = Encoder::new(service, &chosen, EncoderTask::$task, priority)?;
                        // Boxed, so that a request is not as large as the largest task.
                        Box::pin(request.answer(&encoder, sink)).await?;
                        Ok(std::mem::take(&mut encoder.summary()))
                    })*
                }
            }
        }
    };
}

encoder_tasks! {
    classify::Classify,
    entities::Entities,
    questions::Questions,
    fill_mask::FillMask,
    features::Features,
    zero_shot::ZeroShot,
    embed::Embed,
    similarity::Similarity,
    rank::Rank,
}

/// Takes a short text through tokenizer and engine.
pub async fn warm_up(service: &Service, task: EncoderTask) -> Result<(), Error> {
    let chosen = Chosen { adapter: None, labels: Arc::new(Labels::new(Value::Null, 0)) };
    let encoder = Encoder::new(service, &chosen, task, Priority::Interactive)?;
    let encoded = encoder.encode(Arc::new("Hello".into()), None, Fit::Cut(usize::MAX)).await?;
    encoder.logits(encoded).await.map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::tests::without_engine;
    use crate::task::Task;

    #[test]
    fn a_request_is_checked_with_no_engine() {
        for (task, inputs, parameters, problem) in [
            ("ner", json!(["a", 1]), json!({}), "a string. Given: a number (in `inputs[1]`)"),
            ("ner", json!("a"), json!({"strid": 1}), "Did you mean `stride`?"),
            ("fill-mask", json!("a"), json!({"top_k": 0}), "`top_k` must be at least 1"),
            ("zero-shot-classification", json!("a"), json!({}), "`candidate_labels` is missing"),
            ("sentence-similarity", json!({"sentences": []}), json!({}), "`source_sentence`"),
        ] {
            let model = without_engine("tasks/bert", Some(task));
            let (Task::Encoder(task), Value::Object(parameters)) = (&model.task, parameters) else {
                panic!("{task}")
            };
            let read = Encode::read(
                &model,
                &model.choose(None).unwrap(),
                *task,
                inputs,
                parameters,
                &mut Notices::default(),
            );
            let error = read.err().unwrap().to_string();
            assert!(error.contains(problem), "{error}");
        }
    }
}
