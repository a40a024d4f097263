//! Vocabularies that come from a SentencePiece model, which each class numbers in its own way.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use super::class::Class;
use super::proto::{ModelType, SentencePieceModel, Type};
use super::saved_model::{bpe_of_class, unigram_of_class};
use super::settings::Settings;
use super::splitter::Splitter;
use super::unigram::Unigram;
use crate::Major;
use crate::error::{Error, Result, contain};

/// Pieces and their scores, by id.
pub type Pieces = Vec<(String, f64)>;

pub struct Converted {
    pub model: Splitter,
    /// Its map of characters, as a normalizer of `tokenizer.json`.
    pub charsmap: Option<Value>,
    /// The pieces that become added tokens.
    pub reserved: Vec<AddedToken>,
}

pub fn convert(path: &Path, settings: &Settings) -> Result<Converted> {
    read(path, |proto| build(proto, settings))
}

pub fn read<T>(
    path: &Path,
    build: impl FnOnce(&SentencePieceModel) -> tokenizers::Result<T>,
) -> Result<T> {
    let bytes = crate::whole::read_bytes(path)?;
    contain(|| {
        let proto = SentencePieceModel::decode(bytes.as_slice())?;
        match proto.trainer {
            Some(_) if proto.pieces.len() >= 3 => build(&proto),
            _ => Err("it is cut short".into()),
        }
    })
    .map_err(|problem| Error::damaged(path, format!("not a SentencePiece model: {problem}")))
}

fn build(proto: &SentencePieceModel, settings: &Settings) -> tokenizers::Result<Converted> {
    let is_llama = matches!(settings.class, Class::Llama | Class::CodeLlama);
    let (pieces, moved) = renumber(pieces(proto), settings);
    let model = match settings.major {
        Major::Four => model(proto, pieces, is_llama, moved)?,
        Major::Five if is_llama => {
            // 5 ranks merges by the id of the piece that they make, and shorter halves first.
            let ranked =
                pieces.into_iter().zip(0..).map(|((piece, _), id)| (piece, -f64::from(id)));
            bpe_of_class(bpe(&ranked.collect(), false).build()?, settings)
        }
        Major::Five => unigram_of_class(pieces, settings)?,
    };
    let keeps_user_defined = settings.major == Major::Four || is_llama;
    let reserved = proto.pieces.iter().filter_map(|piece| {
        let special = piece.r#type() == Type::Control;
        (special || keeps_user_defined && piece.r#type() == Type::UserDefined)
            .then(|| AddedToken::from(piece.piece(), special).normalized(false))
    });
    let charsmap = proto.normalizer.as_ref().map(|spec| spec.precompiled_charsmap());
    let charsmap = charsmap.filter(|map| !map.is_empty()).map(
        |map| json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(map)}),
    );
    Ok(Converted { model, charsmap, reserved: reserved.collect() })
}

/// The class's vocabulary, and how far that moves the unknown token.
fn renumber(mut pieces: Pieces, settings: &Settings) -> (Pieces, usize) {
    let unscored = |piece: &str| (piece.to_owned(), 0.0);
    let moved = match settings.class {
        Class::T5 => {
            let sentinels = (0..settings.extra_ids()).rev();
            pieces.extend(sentinels.map(|n| (format!("<extra_id_{n}>"), 0.0)));
            0
        }
        // In 4, the settings may rename the unknown, first and last tokens.
        Class::Llama | Class::CodeLlama => {
            let renamed = |id| settings.declared.get(&id).filter(|_| settings.major == Major::Four);
            for (piece, id) in pieces.iter_mut().zip(0..3) {
                *piece = unscored(renamed(id).map_or(&piece.0, |token| &token.content));
            }
            0
        }
        Class::Pegasus => {
            // transformers 5 swaps the two masks if the settings name them.
            let mut masks = vec!["<mask_1>", "<mask_2>"];
            for (mask, role) in masks.iter_mut().zip(["mask_token", "mask_token_sent"]) {
                if settings.major == Major::Five && settings.config.contains_key(role) {
                    *mask = settings.token(role).unwrap_or_default();
                }
            }
            masks.retain(|mask| !mask.is_empty());
            masks.dedup();
            let spare = (2..settings.offset()).map(|n| (format!("<unk_{n}>"), -100.0));
            let before = pieces.len();
            pieces.splice(2..2, masks.into_iter().map(unscored).chain(spare));
            pieces.len() - before
        }
        Class::Camembert => {
            let first = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>"].map(unscored);
            pieces.splice(..1, first.into_iter().chain([("<unk>NOTUSED".into(), -100.0)]));
            pieces.push(unscored("<mask>"));
            3
        }
        // This keeps a comma out of the number before it.
        Class::Albert if settings.major == Major::Four => {
            let ends_number = |piece: &str| {
                piece.strip_suffix(',').is_some_and(|it| it.ends_with(char::is_numeric))
            };
            pieces.iter_mut().filter(|it| ends_number(&it.0)).for_each(|it| it.1 -= 100.0);
            0
        }
        Class::Albert | Class::Deberta | Class::Siglip => 0,
        // fairseq's order.
        class => {
            pieces.splice(..3, ["<s>", "<pad>", "</s>", "<unk>"].map(unscored));
            pieces.extend(class.languages().chain(["<mask>"]).map(unscored));
            3
        }
    };
    (pieces, moved)
}

pub fn pieces(proto: &SentencePieceModel) -> Pieces {
    proto.pieces.iter().map(|piece| (piece.piece().into(), piece.score().into())).collect()
}

/// A model of the type that the file states, whose unknown token has `moved` up.
pub fn model(
    proto: &SentencePieceModel,
    pieces: Pieces,
    byte_fallback: bool,
    moved: usize,
) -> tokenizers::Result<Splitter> {
    let trainer = proto.trainer.as_ref().ok_or("it is cut short")?;
    match trainer.model_type() {
        ModelType::Unigram => {
            let unknown = usize::try_from(trainer.unk_id()).ok().map(|id| id + moved);
            Ok(Splitter::Unigram(Unigram::new(pieces, unknown, byte_fallback)?))
        }
        ModelType::Bpe => {
            let builder = bpe(&pieces, true).byte_fallback(byte_fallback).fuse_unk(true);
            Ok(Splitter::library(builder.unk_token(trainer.unk_piece().into()).build()?))
        }
        other => Err(format!("its type is {other:?}, not Unigram or BPE").into()),
    }
}

/// Derives BPE merges, which SentencePiece does not store. Any two pieces that spell a third are
/// one, ranked by the third's score and then by their lengths.
fn bpe(pieces: &Pieces, longer_first: bool) -> BpeBuilder {
    let vocab: Vocab = pieces.iter().map(|(piece, _)| piece.clone()).zip(0..).collect();
    let mut merges = Vec::new();
    for (piece, score) in pieces {
        let length = piece.chars().count();
        for (left_length, (at, _)) in piece.char_indices().enumerate().skip(1) {
            let (left, right) = piece.split_at(at);
            if vocab.contains_key(left) && vocab.contains_key(right) {
                // Adding zero makes -0.0 rank with 0.0.
                merges.push((score + 0.0, (left_length, length - left_length), left, right));
            }
        }
    }
    merges.sort_by(|a, b| {
        b.0.total_cmp(&a.0).then(if longer_first { b.1.cmp(&a.1) } else { a.1.cmp(&b.1) })
    });
    let merges = merges.into_iter().map(|(_, _, left, right)| (left.into(), right.into()));
    BPE::builder().vocab_and_merges(vocab, merges.collect())
}
