//! From texts to a model's input, as sentence-transformers goes. The sentence tasks share this.

use std::sync::Arc;

use super::encoder::{EncodedInput, Encoder};
use super::reader::Reader;
use super::tokens::{Fit, Text, Tokens};
use crate::error::Error;
use crate::input::LongInput;
use crate::model::ModelInfo;
use crate::sentence_transformers::{Prompt, Template, Worded};
use crate::settings::Compat;
use crate::task::EncoderTask;
use crate::text::chat;

const MAX_PROMPT_BYTES: usize = 8 << 10;

/// How one request's texts are read.
pub struct Sentences {
    pub fit: Fit,
    pub prompt: Prompt,
    /// Whether to pool as TEI does, where the model does not say how.
    pub as_tei: bool,
}

impl Sentences {
    /// Without `long_input` a text is cut, as sentence-transformers cuts it.
    pub fn read(reader: &mut Reader) -> Result<Self, Error> {
        let (model, name) = (reader.model, reader.take::<String>("prompt_name")?);
        let own = reader.take::<String>("prompt")?;
        if let Some(bytes) = own.as_ref().map(String::len).filter(|&bytes| bytes > MAX_PROMPT_BYTES)
        {
            return Err(Error::invalid(format!(
                "`prompt` must have at most {MAX_PROMPT_BYTES} bytes. Given: {bytes}"
            )));
        }
        let named = model.modules()?.prompt_named(name.as_deref())?;
        Self::new(model, own.as_deref().or(named), reader.long_input()?, Fit::Cut)
    }

    pub fn new(
        model: &ModelInfo,
        prompt: Option<&str>,
        long_input: LongInput,
        usual: fn(usize) -> Fit,
    ) -> Result<Self, Error> {
        let modules = model.modules()?;
        Ok(Self {
            fit: Fit::choose(long_input, usual(model.sentence_length()))?,
            prompt: modules.prompt(prompt, model.tokenizer_for(EncoderTask::Embed))?,
            as_tei: model.settings.compat == Compat::Tei,
        })
    }

    /// A text's tokens after the modules' preprocessing. `is_first` is false for the second of a pair.
    pub async fn tokens(
        &self,
        encoder: &Encoder<'_>,
        text: Text,
        is_first: bool,
    ) -> Result<Tokens, Error> {
        let (model, prompt) =
            (&encoder.service.model, self.prompt.text.as_deref().filter(|_| is_first));
        // Preprocessing copies the text.
        let _copy = encoder.borrow(text.len())?;
        let text = model.modules()?.preprocessing.apply(Arc::unwrap_or_clone(text), prompt);
        encoder.tokens(text.into(), model.limits.max_input_tokens).await
    }

    pub async fn encode(&self, encoder: &Encoder<'_>, text: Text) -> Result<EncodedInput, Error> {
        match &encoder.service.model.modules()?.template {
            Some(template) => self.through(template, encoder, &[&text]).await,
            None => encoder.fit(&self.tokens(encoder, text, true).await?, None, self.fit),
        }
    }

    pub async fn through(
        &self,
        template: &Template,
        encoder: &Encoder<'_>,
        texts: &[&str],
    ) -> Result<EncodedInput, Error> {
        let service = encoder.service;
        let _copies = encoder.borrow(2 * texts.iter().map(|text| text.len()).sum::<usize>())?;
        let text = match template.word(self.prompt.text.as_deref(), texts) {
            Worded::Text(text) => encoder.lease().hold(text),
            Worded::Chat(rendering) => {
                let mut lease = encoder.lease();
                let chat = chat::write(&rendering, &mut lease)?;
                chat::render(&service.helpers, &service.model.tokenizer, lease.hold(chat)).await?
            }
        };
        let tokens =
            encoder.tokens(text.value.into(), service.model.limits.max_input_tokens).await?;
        encoder.fit_as_they_are(&tokens, &template.ending, self.fit)
    }
}
