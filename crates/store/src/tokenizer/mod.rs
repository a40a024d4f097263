//! Text to token ids and back, as `AutoTokenizer` does it in the major version of transformers
//! that saved the tokenizer.

mod byte_level;
mod class;
mod cleanup;
mod encoding;
mod frame;
mod infilling;
mod keys;
mod marian;
mod normalizer;
mod pipeline;
mod proto;
mod saved_model;
mod sentencepiece;
mod settings;
mod slow;
mod specials;
mod spelling;
mod splitter;
mod stages;
mod stream;
mod unigram;
mod word_piece;

use std::sync::Arc;

use tokenizers::Decoder;

use crate::error::{Error, Result, contain};
use crate::{ChatTemplate, Major, Repository};
use class::Class;
use cleanup::Cleanup;
pub use encoding::{Encoding, PairFrame, Side};
use pipeline::{Assembled, Pipeline};
use settings::Settings;
use spelling::Spelling;
pub use stream::StreamDecoder;

/// The arguments of transformers' `decode`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Decoding {
    pub skip_special_tokens: bool,
    /// transformers' default for this is [`Tokenizer::clean_up_tokenization_spaces`].
    pub clean_up_tokenization_spaces: bool,
}

/// A model's tokenizer. It is cheap to clone. It starts no threads, and its memory does not grow
/// with use.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    backend: splitter::Backend,
    spelling: Spelling,
    trims_offsets: bool,
    size: usize,
    settings: Settings,
    chat_template: Option<Arc<ChatTemplate>>,
}

impl Tokenizer {
    pub(crate) fn load(repository: &Repository) -> Result<Self> {
        let mut settings = Settings::read(repository)?;
        let pipeline = Pipeline::read(repository, &mut settings)?;
        Self::assemble(pipeline, settings, Some(repository))
    }

    /// For a model that takes no text.
    pub fn empty() -> Self {
        Self::assemble(Pipeline::empty(), Settings::empty(), None).expect("it has no part to fail")
    }

    fn assemble(
        pipeline: Pipeline,
        settings: Settings,
        repository: Option<&Repository>,
    ) -> Result<Self> {
        let spelling = Spelling::of(&pipeline.stages.decoder);
        let Assembled { backend, trims_offsets, template_variables } =
            contain(|| pipeline.assemble(&settings)).map_err(|problem| {
                let name = repository.map_or("", Repository::name);
                Error::Model(format!("cannot build the tokenizer of {name}: {problem}"))
            })?;
        let size = backend.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        let load =
            |it| ChatTemplate::load(it, &settings.config, template_variables, settings.major);
        let chat_template = repository.map(load).transpose()?.flatten().map(Arc::new);
        Ok(Self(Arc::new(Parts {
            backend,
            spelling,
            trims_offsets,
            size,
            settings,
            chat_template,
        })))
    }

    /// Why transformers alone can be trusted with this model's tokenizer, if so.
    pub fn lack(repository: &Repository, trusts_code: bool) -> Result<Option<String>> {
        let config = repository.parse(keys::CONFIG)?.unwrap_or_default();
        if trusts_code && keys::has_code(repository, &config) {
            return Ok(Some("its tokenizer has code of its own, which is trusted".into()));
        }
        Ok(keys::judge(repository, &config)?.err())
    }

    /// Tokenizes a text. It never pads or truncates: see [`Encoding::truncate`].
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Encoding> {
        let Parts { backend, settings, .. } = &*self.0;
        contain(|| match infilling::gap(settings, text)? {
            Some(gap) if gap.end < text.len() => {
                infilling::encode(settings, backend, text, gap, add_special_tokens)
            }
            Some(gap) => self.encode_whole(&text[..gap.start], add_special_tokens),
            None => self.encode_whole(text, add_special_tokens),
        })
        .map_err(|problem| Error::Input(format!("the text cannot be tokenized: {problem}")))
    }

    fn encode_whole(&self, text: &str, add_special_tokens: bool) -> tokenizers::Result<Encoding> {
        let backend = &self.0.backend;
        // The library trims one unit for each space, and transformers' unit is the character.
        if self.0.trims_offsets && !text.is_ascii() {
            let mut encoding =
                Encoding::from(&backend.encode_char_offsets(text, add_special_tokens)?);
            let starts: Vec<_> = text.char_indices().map(|(at, _)| at).collect();
            let byte = |character| starts.get(character).copied().unwrap_or(text.len());
            encoding.offsets.iter_mut().for_each(|it| *it = byte(it.start)..byte(it.end));
            return Ok(encoding);
        }
        let mut encoding = Encoding::from(&backend.encode(text, add_special_tokens)?);
        // ByT5 adds no end token to a text that ends with one.
        if let [.., written, added] = encoding.ids[..]
            && self.0.settings.class == Class::Byt5
            && add_special_tokens
            && written == added
        {
            encoding.remove(encoding.ids.len() - 2..encoding.ids.len() - 1);
        }
        Ok(encoding)
    }

    pub fn pair_frame(&self) -> Result<PairFrame> {
        contain(|| self.0.backend.encode(("a", "a"), true))
            .map(|sample| PairFrame::of(&sample, self.0.settings.has_segments()))
            .map_err(|problem| {
                Error::Model(format!("the tokenizer cannot take a pair of texts: {problem}"))
            })
    }

    /// Turns ids into text. Ids that the tokenizer does not have decode to nothing.
    pub fn decode(&self, ids: &[u32], how: Decoding) -> Result<String> {
        let text = self.join(ids.iter().filter_map(|&id| self.shown(id, how)).collect())?;
        let cleans_up = how.clean_up_tokenization_spaces && self.can_clean_up();
        Ok(if cleans_up { Cleanup::default().finish(text) } else { text })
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
        // The library gives an added token normalized, and the older one under 4 does not.
        let added = self.0.backend.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        match added.filter(|_| self.0.settings.major == Major::Four) {
            Some(token) => Some(token.content.clone()),
            None => self.0.backend.id_to_token(id),
        }
    }

    /// What a token adds in the middle of a text, which may be part of a character. A special
    /// token gives its name.
    pub fn token_bytes(&self, id: u32) -> Option<Vec<u8>> {
        self.id_to_token(id).map(|token| self.0.spelling.bytes(&token))
    }

    /// Whether `skip_special_tokens` drops this token.
    pub fn is_special(&self, id: u32) -> bool {
        let added = self.0.backend.get_added_vocabulary();
        added.get_added_tokens_decoder().contains_key(&id)
            && self.id_to_token(id).is_some_and(|token| added.is_special_token(&token))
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

    /// The tokenizer's limit on an input's tokens, or `None` if it states none.
    pub fn model_max_length(&self) -> Option<usize> {
        self.0.settings.model_max_length()
    }

    /// Whether the model is told which tokens are padding.
    pub fn masks_padding(&self) -> bool {
        self.0.settings.gives("attention_mask").unwrap_or(true)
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

    pub fn chat_template(&self) -> Option<&Arc<ChatTemplate>> {
        self.0.chat_template.as_ref()
    }

    /// The codes of the languages that have a token each.
    pub fn languages(&self) -> impl Iterator<Item = &str> {
        self.0.settings.languages().into_iter()
    }

    /// The token of one of [`Self::languages`].
    pub fn language_id(&self, code: &str) -> Option<u32> {
        self.languages().find(|it| *it == code)?;
        self.token_to_id(&self.0.settings.class.language_token(code))
    }

    /// The token of the language that texts are taken to be in, if the model has such tokens.
    pub fn language_token_id(&self) -> Option<u32> {
        self.token_to_id(&self.0.settings.language()?)
    }

    /// Whether an answer is split into tokens as an input is. Marian has a model for each language.
    pub fn encodes_answers(&self) -> bool {
        self.0.settings.class != Class::Marian
    }

    /// Whether a piece that continues a word is spelled with a mark, as `##ing` is.
    pub fn marks_subwords(&self) -> bool {
        self.0.backend.get_model().marks_subwords()
    }

    /// The token that has a role, such as `mask_token`.
    pub fn named(&self, role: &str) -> Option<u32> {
        self.token_to_id(self.0.settings.token(role)?)
    }

    /// Whether `clean_up_tokenization_spaces` is obeyed. transformers 5 ignores it for a BPE
    /// vocabulary.
    fn can_clean_up(&self) -> bool {
        const ANYWAY: &str =
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
        let Parts { backend, settings, .. } = &*self.0;
        settings.major == Major::Four
            || settings.class.is_slow()
            || !backend.get_model().is_bpe()
            || settings.flag(ANYWAY) == Some(true)
    }

    /// The token, unless decoding passes over it.
    fn shown(&self, id: u32, how: Decoding) -> Option<String> {
        self.id_to_token(id).filter(|_| !(how.skip_special_tokens && self.is_special(id)))
    }

    /// The text of tokens that are given as the vocabulary spells them.
    pub fn join(&self, tokens: Vec<String>) -> Result<String> {
        if self.0.settings.class.is_slow() {
            return Ok(slow::join(&self.0, &tokens));
        }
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
