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
mod images;
mod questions;
mod rank;
mod reader;
mod sentences;
mod similarity;
mod sparse;
mod tokens;
mod zero_shot;
mod zero_shot_image;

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
use crate::files::Given;
use crate::input::Notices;
use crate::labels::Labels;
use crate::model::{Chosen, ModelInfo};
use crate::service::Service;
use crate::task::{EncoderTask, Task};
use crate::text::Keep;

macro_rules! encoder_tasks {
    ($($file:ident::$task:ident),* $(,)?) => {
        /// A request for an encoder task, which has been checked against the model.
        pub enum Encode {
            $($task($file::$task),)*
        }

        impl Encode {
            pub fn read(model: &ModelInfo, chosen: &mut Chosen, task: EncoderTask, inputs: Given, parameters: Map<String, Value>, notices: &mut Notices) -> Result<Self, Error> {
                model.check_does(&Task::Encoder(task))?;
                let mut reader = Reader::new(model, &chosen.labels, task, parameters, notices)?;
                let inputs = reader.attach(inputs)?;
                chosen.keep = reader.choice("truncation_direction", &[("left", Keep::End), ("right", Keep::Start)])?;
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
    sparse::Sparse,
    images::ClassifyImage,
    images::ImageFeatures,
    zero_shot_image::ZeroShotImage,
}

impl Encode {
    /// Has it pool as TEI does, where the model does not say how.
    pub fn pool_as_tei(&mut self) {
        if let Self::Embed(Embed { sentences, .. })
        | Self::Similarity(similarity::Similarity { sentences, .. }) = self
        {
            sentences.as_tei = true;
        }
    }
}

/// Takes a short text or a blank image through tokenizer and engine.
pub async fn warm_up(service: &Service, task: EncoderTask) -> Result<(), Error> {
    let chosen =
        Chosen { adapter: None, labels: Arc::new(Labels::new(Value::Null, 0)), keep: None };
    let encoder = Encoder::new(service, &chosen, task, Priority::Interactive)?;
    let encoded = match &encoder.head.vision {
        Some(vision) => {
            images::input(vision, &vec![0; 3 * vision.processor.size[0] * vision.processor.size[1]])
        }
        None => encoder.encode(Arc::new("Hello".into()), None, Fit::Cut(usize::MAX)).await?,
    };
    // A decoder that ranks gives a logit for every token, of which one is enough here.
    encoder.outputs(&encoded, engine::Rows::Columns(vec![0])).await.map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::tests::without_engine;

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
                &mut model.choose(None).unwrap(),
                *task,
                Given::Json(inputs),
                parameters,
                &mut Notices::default(),
            );
            let error = read.err().unwrap().to_string();
            assert!(error.contains(problem), "{error}");
        }
    }
}
