//! `zero-shot-image-classification`: each label is put in a sentence, whose embedding is compared with
//! the image's.

use std::sync::Arc;

use engine::Rows;
use serde_json::Value;

use super::encoder::{EncodedInput, Encoder};
use super::images;
use super::reader::Reader;
use super::tokens::Fit;
use super::zero_shot::{Template, labels};
use crate::answer::{Answer, Sink};
use crate::cost;
use crate::decoders::File;
use crate::error::Error;
use crate::input::Inputs;
use crate::math::{dot, normalize, ranked, sigmoid, softmax};
use crate::vision::{Contrast, TextRow};

pub struct ZeroShotImage {
    inputs: Inputs<File>,
    labels: Vec<Value>,
    template: Template,
}

impl ZeroShotImage {
    pub fn read(mut inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        // InferenceClient once sent both inside `inputs`.
        let inside = inputs.get_mut("candidate_labels").map(Value::take);
        let inputs = inputs.get_mut("image").map(Value::take).unwrap_or(inputs);
        let labels = labels(reader.value("candidate_labels").or(inside));
        let labels = labels.map_err(|error| error.fix(reader.task.example()))?;
        let template = reader.take::<String>("hypothesis_template")?;
        let template = Template::parse(template.as_deref().unwrap_or("This is a photo of {}."))?;
        Ok(Self { inputs: reader.files(inputs)?, labels, template })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let Self { inputs, ref labels, ref template } = self;
        let contrast = images::vision(encoder.head.vision.as_ref())?.contrast.as_ref();
        let contrast = contrast.expect("the task suits only a model that has one");
        let is_siglip = contrast.text_row == TextRow::Padded;
        let fit = if is_siglip { Fit::Cut } else { Fit::Refuse }(contrast.length);
        let _lease =
            encoder.borrow(cost::outputs(labels.len() * encoder.service.model.modules()?.width))?;
        let direction = |label: usize| async move {
            let encoded = encoder.encode(template.fill(&labels[label]), None, fit).await;
            let encoded = encoded
                .map_err(|error| error.fix("Shorten the label or `hypothesis_template`."))?;
            let mut vector = embed_text(encoder, contrast, encoded).await?;
            normalize(&mut vector);
            Ok(vector)
        };
        let texts = &encoder.parts(labels.len(), direction).await?;
        let classify = |encoder: Arc<Encoder<'a>>, file| async move {
            let mut image = images::rows(&encoder, &file, Rows::At(vec![0])).await?;
            normalize(&mut image);
            let mut scores = Vec::from_iter(
                texts.iter().map(|text| dot(text, &image) * contrast.scale + contrast.bias),
            );
            if is_siglip {
                sigmoid(&mut scores)
            } else {
                softmax(&mut scores)
            }
            let entry = |at: usize| Answer::Label { label: labels[at].clone(), score: scores[at] };
            Ok(Answer::List(ranked(&scores, usize::MAX).into_iter().map(entry).collect()))
        };
        encoder.answer_each(inputs, sink, classify).await
    }
}

pub async fn embed_text(
    encoder: &Encoder<'_>,
    contrast: &Contrast,
    mut encoded: EncodedInput,
) -> Result<Vec<f32>, Error> {
    let (tokenizer, ids) = (&encoder.service.model.tokenizer, &mut encoded.ids);
    let first = |wanted: Option<u32>| ids.iter().position(|&id| Some(id) == wanted).unwrap_or(0);
    let row = match contrast.text_row {
        TextRow::FirstOf(end) => first(Some(end)),
        TextRow::Largest => first(ids.iter().copied().max()),
        TextRow::Padded => {
            encoded.padding =
                if tokenizer.masks_padding() { contrast.length - ids.len() } else { 0 };
            ids.resize(contrast.length, tokenizer.pad_token_id().unwrap_or(0));
            contrast.length - 1
        }
    };
    Ok(encoder.outputs(&encoded, Rows::At(vec![row])).await?.0)
}
