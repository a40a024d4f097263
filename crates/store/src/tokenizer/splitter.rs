//! The stage of a tokenizer that splits a word into tokens, which the library calls its model.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tokenizers::models::TrainerWrapper;
use tokenizers::models::unigram::UnigramTrainer;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Result, Token, TokenizerImpl,
};

use super::marian::Marian;
use super::unigram::Unigram;

pub type Backend = TokenizerImpl<
    Splitter,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub enum Splitter {
    Unigram(Unigram),
    Library(Box<ModelWrapper>),
    Marian(Box<Marian>),
}

impl Splitter {
    pub fn library(model: impl Into<ModelWrapper>) -> Self {
        let mut model = model.into();
        // This cache grows with the words seen, and is kept for each thread.
        if let ModelWrapper::BPE(model) = &mut model {
            model.resize_cache(0);
        }
        Self::Library(Box::new(model))
    }

    pub fn is_bpe(&self) -> bool {
        matches!(self, Self::Library(model) if matches!(**model, ModelWrapper::BPE(_)))
    }

    /// Whether a piece that continues a word is spelled with a mark, as `##ing` is.
    pub fn marks_subwords(&self) -> bool {
        let Self::Library(model) = self else { return false };
        match &**model {
            ModelWrapper::WordPiece(model) => !model.continuing_subword_prefix.is_empty(),
            ModelWrapper::BPE(model) => {
                model.continuing_subword_prefix.as_ref().is_some_and(|mark| !mark.is_empty())
            }
            _ => false,
        }
    }
}

impl Model for Splitter {
    type Trainer = TrainerWrapper;

    fn tokenize(&self, text: &str) -> Result<Vec<Token>> {
        match self {
            Self::Unigram(model) => model.tokenize(text),
            Self::Library(model) => model.tokenize(text),
            Self::Marian(model) => model.tokenize(text),
        }
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        match self {
            Self::Unigram(model) => model.id(token),
            Self::Library(model) => model.token_to_id(token),
            Self::Marian(model) => model.ids.get(token).copied(),
        }
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        match self {
            Self::Unigram(model) => model.piece(id).map(String::from),
            Self::Library(model) => model.id_to_token(id),
            Self::Marian(model) => model.pieces.get(&id).cloned(),
        }
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        match self {
            Self::Unigram(_) => (0..).map_while(|id| Some((self.id_to_token(id)?, id))).collect(),
            Self::Library(model) => model.get_vocab(),
            Self::Marian(model) => model.ids.clone(),
        }
    }

    fn get_vocab_size(&self) -> usize {
        match self {
            Self::Unigram(model) => model.len(),
            Self::Library(model) => model.get_vocab_size(),
            Self::Marian(model) => model.ids.len(),
        }
    }

    fn save(&self, _: &Path, _: Option<&str>) -> Result<Vec<PathBuf>> {
        Err("a tokenizer is never written".into())
    }

    fn get_trainer(&self) -> TrainerWrapper {
        match self {
            Self::Unigram(_) | Self::Marian(_) => UnigramTrainer::default().into(),
            Self::Library(model) => model.get_trainer(),
        }
    }
}
