//! Text to token ids and back, as `AutoTokenizer` of transformers 4.51.3 does it.

mod byte_level;
mod class;
mod cleanup;
mod encoding;
mod marian;
mod pipeline;
mod saved_model;
mod sentencepiece;
mod settings;
mod splitter;
mod stream;
mod unigram;
mod word_piece;

use std::sync::Arc;

use tokenizers::{Decoder, Model};

use crate::error::{Error, Result, contain};
use crate::{ChatTemplate, Major, Repository};
use class::Class;
use cleanup::Cleanup;
pub use encoding::{Encoding, PairFrame, Side};
use pipeline::{Pipeline, Spelling};
use settings::Settings;
pub use stream::StreamDecoder;

/// The arguments of transformers' `decode`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Decoding {
    pub skip_special_tokens: bool,
    /// transformers' default for this is [`Tokenizer::clean_up_tokenization_spaces`].
    pub clean_up_tokenization_spaces: bool,
}

/// Cheap to clone. It starts no threads, and its memory does not grow with use.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    backend: splitter::Backend,
    spelling: Spelling,
    size: usize,
    settings: Settings,
    chat_template: Option<ChatTemplate>,
}

impl Tokenizer {
    pub(crate) fn load(repository: &Repository) -> Result<Self> {
        let mut settings = Settings::read(repository)?;
        let pipeline = Pipeline::read(repository, &mut settings)?;
        let spelling = pipeline.spelling();
        let backend = contain(|| pipeline.assemble(&settings)).map_err(|problem| {
            Error::Model(format!("cannot build the tokenizer of {}: {problem}", repository.name()))
        })?;
        let size = backend.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        let chat_template =
            ChatTemplate::load(repository, &settings.config, settings.template_variables())?;
        Ok(Self(Arc::new(Parts { backend, spelling, size, settings, chat_template })))
    }

    /// Why transformers alone can be trusted with this model's tokenizer, if so.
    pub fn lack(repository: &Repository, trusts_code: bool) -> Result<Option<String>> {
        let config: serde_json::Map<_, _> = repository.parse(settings::CONFIG)?.unwrap_or_default();
        if trusts_code && config.contains_key("auto_map") {
            return Ok(Some("its tokenizer has code of its own, which is trusted".into()));
        }
        let has = |file| repository.has(file);
        Ok(match Class::of(&config, repository.config()) {
            // Such a class may split words in Python, whatever tokenizer.json says.
            Err(name) if !name.ends_with("Fast") => Some(format!("its tokenizer is a {name}")),
            Ok(Class::Fairseq | Class::Qwen) if !has("tokenizer.json")? => {
                let is_slow =
                    has("vocab.txt")? || has("vocab.json")? || has("sentencepiece.bpe.model")?;
                is_slow.then(|| "it has no tokenizer.json".into())
            }
            _ => None,
        })
    }

    /// Never pads or truncates: see [`Encoding::truncate`].
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Encoding> {
        contain(|| self.0.backend.encode(text, add_special_tokens))
            .map(|encoding| Encoding::from(&encoding))
            .map_err(|problem| Error::Input(format!("the text cannot be tokenized: {problem}")))
    }

    pub fn pair_frame(&self) -> Result<PairFrame> {
        contain(|| self.0.backend.encode(("a", "a"), true))
            .map(|sample| PairFrame::of(&sample, self.0.settings.has_segments()))
            .map_err(|problem| {
                Error::Model(format!("the tokenizer cannot take a pair of texts: {problem}"))
            })
    }

    /// Ids that the tokenizer does not have decode to nothing.
    pub fn decode(&self, ids: &[u32], how: Decoding) -> Result<String> {
        let text = self.join(ids.iter().filter_map(|&id| self.shown(id, how)).collect())?;
        Ok(if how.clean_up_tokenization_spaces { Cleanup::default().finish(text) } else { text })
    }

    /// Decodes a token at a time. Given the `prompt` that the tokens continue, the first of them
    /// keeps its leading space; given none, the pieces join to exactly [`Self::decode`].
    pub fn stream(&self, prompt: &[u32], how: Decoding) -> StreamDecoder {
        StreamDecoder::new(self.clone(), prompt, how)
    }

    /// One more than the largest id. A model's logits may be wider.
    pub fn vocab_size(&self) -> usize {
        self.0.size
    }

    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.backend.token_to_id(token)
    }

    /// The token as the vocabulary spells it, such as `▁the` or `Ġthe`.
    pub fn id_to_token(&self, id: u32) -> Option<String> {
        // The library's own lookup gives an added token normalized; the reference does not.
        let added = self.added(id).map(|token| token.content.clone());
        added.or_else(|| self.0.backend.get_model().id_to_token(id))
    }

    /// What a token adds in the middle of a text, which may be part of a character. A special
    /// token gives its name.
    pub fn token_bytes(&self, id: u32) -> Option<Vec<u8>> {
        self.id_to_token(id).map(|token| self.0.spelling.bytes(&token))
    }

    /// Whether `skip_special_tokens` drops it.
    pub fn is_special(&self, id: u32) -> bool {
        let added = self.0.backend.get_added_vocabulary();
        self.added(id).is_some_and(|token| added.is_special_token(&token.content))
    }

    pub fn bos_token_id(&self) -> Option<u32> {
        self.named("bos_token")
    }

    pub fn eos_token_id(&self) -> Option<u32> {
        self.named("eos_token")
    }

    pub fn pad_token_id(&self) -> Option<u32> {
        self.named("pad_token")
    }

    /// None when the tokenizer states no limit.
    pub fn model_max_length(&self) -> Option<usize> {
        self.0.settings.model_max_length()
    }

    pub fn truncation_side(&self) -> Side {
        self.0.settings.truncation_side()
    }

    pub fn clean_up_tokenization_spaces(&self) -> bool {
        self.0.settings.flag("clean_up_tokenization_spaces").unwrap_or(false)
    }

    /// What the text-generation pipeline takes `clean_up_tokenization_spaces` to be.
    pub fn cleans_up_generated_text(&self) -> bool {
        self.0.settings.major == Major::Four || self.clean_up_tokenization_spaces()
    }

    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.0.chat_template.as_ref()
    }

    /// The codes of the languages that have a token each.
    pub fn languages(&self) -> impl Iterator<Item = &'static str> {
        self.0.settings.class.languages()
    }

    /// The token of the language that texts are taken to be in, if the model has such tokens.
    pub fn language_token_id(&self) -> Option<u32> {
        self.token_to_id(self.0.settings.language()?)
    }

    /// Whether a piece that continues a word is spelled with a mark, as `##ing` is.
    pub fn marks_subwords(&self) -> bool {
        self.0.backend.get_model().marks_subwords()
    }

    /// The token that has a role, such as `mask_token`.
    pub fn named(&self, role: &str) -> Option<u32> {
        self.token_to_id(self.0.settings.special(role)?)
    }

    fn added(&self, id: u32) -> Option<&tokenizers::AddedToken> {
        self.0.backend.get_added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    /// The token, unless decoding passes over it.
    fn shown(&self, id: u32, how: Decoding) -> Option<String> {
        self.id_to_token(id).filter(|_| !(how.skip_special_tokens && self.is_special(id)))
    }

    /// The text of tokens that are given as the vocabulary spells them.
    pub fn join(&self, tokens: Vec<String>) -> Result<String> {
        match self.0.backend.get_decoder() {
            Some(decoder) if !tokens.is_empty() => {
                contain(|| decoder.decode(tokens)).map_err(|problem| {
                    Error::Input(format!("the tokens cannot be decoded: {problem}"))
                })
            }
            _ => Ok(tokens.join(" ")),
        }
    }
}
