//! `text-classification`.

use std::sync::Arc;

use serde_json::Value;
use store::Major;

use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::{Fit, Text};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::labels::Labels;
use crate::math::{best, ranked, sigmoid, softmax};

pub type Squash = fn(&mut [f32]);
const AS_THEY_ARE: Squash = |_| ();

pub const FUNCTIONS: [(&str, Squash); 3] =
    [("softmax", softmax), ("sigmoid", sigmoid), ("none", AS_THEY_ARE)];

/// Which labels an answer has.
#[derive(Clone, Copy)]
enum Shown {
    Best,
    Top(usize),
    AllInOrder,
}

pub struct Classify {
    inputs: Inputs<(Text, Option<Text>)>,
    shown: Shown,
    squash: Squash,
    fit: Fit,
    /// The pipeline answers one text as a list of one, unless `top_k` is given.
    is_wrapped: bool,
}

impl Classify {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let config = &reader.labels.config;
        let usual =
            config["return_all_scores"].as_bool().filter(|_| reader.head.major == Major::Four);
        let all = reader.take("return_all_scores")?.or(usual);
        let shown = match (reader.has("top_k"), reader.take("top_k")?) {
            (true, count) => Shown::Top(count.unwrap_or(usize::MAX)),
            _ if all == Some(true) => Shown::AllInOrder,
            _ => Shown::Best,
        };
        let squash = squash(reader)?;
        let fit = reader.fit()?;
        let is_wrapped = inputs.is_string() && !matches!(shown, Shown::Top(_));
        let inputs = reader.inputs(inputs, |input| pair(reader, input))?;
        Ok(Self { inputs, shown, squash, fit, is_wrapped })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let Self { inputs, shown, squash, fit, is_wrapped } = self;
        let classify = |encoder: Arc<Encoder<'a>>, (first, second): (Text, Option<Text>)| async move {
            // To the pipeline's tokenizer, an empty second text is none.
            let second = second.filter(|it| !it.is_empty());
            let mut scores = encoder.logits(encoder.encode(first, second, fit).await?).await?;
            squash(&mut scores);
            let entry = |label: usize| Answer::Label {
                label: encoder.chosen.labels.names[label].clone(),
                score: scores[label],
            };
            let answer = match shown {
                Shown::Best => entry(best(&scores)),
                Shown::Top(count) => {
                    Answer::List(ranked(&scores, count).into_iter().map(entry).collect())
                }
                Shown::AllInOrder => Answer::List((0..scores.len()).map(entry).collect()),
            };
            Ok(if is_wrapped { Answer::List(vec![answer]) } else { answer })
        };
        encoder.answer_each(inputs, sink, classify).await
    }
}

/// What turns a classifier's logits into scores.
pub fn squash(reader: &mut Reader) -> Result<Squash, Error> {
    let Labels { config, names } = reader.labels;
    Ok(reader.choice("function_to_apply", &FUNCTIONS)?.unwrap_or(
        match config["problem_type"].as_str() {
            Some("regression") => AS_THEY_ARE,
            Some("multi_label_classification") => sigmoid,
            _ if names.len() == 1 => sigmoid,
            _ => softmax,
        },
    ))
}

/// A text, or two of them as an object or a list.
pub fn pair(reader: &Reader, input: Value) -> Result<(Text, Option<Text>), Error> {
    match input {
        Value::String(text) => Ok((text.into(), None)),
        Value::Object(mut fields) if fields.contains_key("text") => {
            let second = fields.shift_remove("text_pair").filter(|it| !it.is_null());
            let second = second.map(|it| reader.text("text_pair", it)).transpose()?;
            Ok((reader.text("text", fields["text"].take())?, second))
        }
        Value::Array(mut items) => match &mut items[..] {
            [only @ Value::Array(_)] => pair(reader, only.take()),
            [first, second] => Ok((
                reader.text("inputs[][0]", first.take())?,
                Some(reader.text("inputs[][1]", second.take())?),
            )),
            _ => Err(Error::invalid(format!("a pair must have 2 texts. Given: {}", items.len()))
                .fix(reader.task.example())),
        },
        other => Err(reader.misshapen(
            "inputs",
            r#"a string, {"text", "text_pair"}, or a list of either"#,
            &other,
        )),
    }
}
