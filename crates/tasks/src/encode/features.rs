//! `feature-extraction`: the last layer's output for every token, not pooled.

use std::sync::Arc;

use engine::Rows;
use serde_json::Value;

use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::{Fit, Text};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;

pub struct Features {
    inputs: Inputs<Text>,
    fit: Fit,
}

impl Features {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        reader.value("padding");
        if reader.value("max_length").is_some() {
            reader
                .notices
                .push("`max_length` was ignored: as in transformers, it goes in `tokenize_kwargs`");
        }
        reader.unnest("tokenize_kwargs")?;
        if reader.is("padding", "max_length") {
            reader.notices.push("`padding` was ignored: there are no rows for padding");
        }
        let fit = reader.fit()?;
        Ok(Self { inputs: reader.text_inputs(inputs)?, fit })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let extract = |encoder: Arc<Encoder<'a>>, text| async move {
            let encoded = encoder.encode(text, None, self.fit).await?;
            let (values, _held) = encoder.outputs(&encoded, Rows::All).await?;
            Ok(Answer::HiddenStates { width: values.len() / encoded.ids.len(), values })
        };
        encoder.answer_each(self.inputs, sink, extract).await
    }
}
