//! `image-classification` and `image-feature-extraction`.

use std::sync::Arc;

use engine::Rows;
use serde_json::Value;

use super::classify::{Squash, squash};
use super::encoder::{EncodedInput, Encoder};
use super::reader::Reader;
use crate::answer::{Answer, Sink};
use crate::decoders::File;
use crate::error::Error;
use crate::input::Inputs;
use crate::math::ranked;
use crate::vision::Vision;

pub struct ClassifyImage {
    inputs: Inputs<File>,
    shown: usize,
    squash: Squash,
}

impl ClassifyImage {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let shown = reader.count("top_k", usize::MAX)?.unwrap_or(5);
        Ok(Self { shown, squash: squash(reader)?, inputs: reader.files(inputs)? })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let classify = |encoder: Arc<Encoder<'a>>, file| async move {
            let mut scores = rows(&encoder, &file, Rows::At(vec![0])).await?;
            (self.squash)(&mut scores);
            let names = &encoder.chosen.labels.names;
            let entry = |at: usize| Answer::Label { label: names[at].clone(), score: scores[at] };
            Ok(Answer::List(ranked(&scores, self.shown).into_iter().map(entry).collect()))
        };
        encoder.answer_each(self.inputs, sink, classify).await
    }
}

pub struct ImageFeatures {
    inputs: Inputs<File>,
    /// Whether an image gets one vector, and not one for each patch.
    pools: bool,
}

impl ImageFeatures {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let vision = vision(reader.head.vision.as_ref())?;
        let pools = reader.take("pool")?.unwrap_or(false) || vision.contrast.is_some();
        if let (true, Err(why)) = (pools, &vision.pooler) {
            return Err(Error::invalid(format!("`pool` does not suit this model: {why}"))
                .fix("Leave it out, and take the first row."));
        }
        if reader.value("image_processor_kwargs").is_some_and(|it| it != serde_json::json!({})) {
            return Err(Error::unsupported(
                "image_processor_kwargs",
                "other processing than the model's",
            ));
        }
        Ok(Self { pools, inputs: reader.files(inputs)? })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let vision = vision(encoder.head.vision.as_ref())?;
        let extract = |encoder: Arc<Encoder<'a>>, file| async move {
            if !self.pools {
                let values = rows(&encoder, &file, Rows::All).await?;
                return Ok(Answer::HiddenStates { width: values.len() / vision.rows, values });
            }
            let first = rows(&encoder, &file, Rows::At(vec![0])).await?;
            let pooled = vision.pooler.iter().flatten().fold(first, |row, layer| layer.apply(row));
            Ok(Answer::List(vec![Answer::Vector(pooled)]))
        };
        encoder.answer_each(self.inputs, sink, extract).await
    }
}

pub fn vision(vision: Option<&Vision>) -> Result<&Vision, Error> {
    vision.ok_or_else(|| Error::invalid("this model takes no images"))
}

/// Decodes an image, and gives these rows of the model's output.
pub async fn rows(encoder: &Encoder<'_>, file: &File, rows: Rows) -> Result<Vec<f32>, Error> {
    let vision = vision(encoder.head.vision.as_ref())?;
    let (pixels, _place) = encoder.service.decoders()?.image(file, &vision.processor).await?;
    let encoded = input(vision, &pixels);
    drop(pixels);
    Ok(encoder.outputs(&encoded, rows).await?.0)
}

/// A class token is the first segment, and the patches are the second.
pub fn input(vision: &Vision, pixels: &[u8]) -> EncodedInput {
    let class = usize::from(vision.has_class);
    let floats = vision.processor.patches(pixels, vision.patch, class).into();
    EncodedInput {
        ids: vec![0; vision.rows],
        second_segment: class,
        floats,
        ..EncodedInput::default()
    }
}
