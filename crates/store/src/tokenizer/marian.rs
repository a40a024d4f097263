//! Marian's tokenizer, and M2M100's: a SentencePiece model splits a text, and `vocab.json` numbers
//! the pieces.

use std::collections::HashMap;
use std::iter::once;
use std::ops::Range;

use tokenizers::{Model, Token};

use super::class::Class;
use super::normalizer::{Normalized, Normalizer};
use super::proto::Type;
use super::sentencepiece;
use super::settings::{ADDITIONAL, EXTRA, Settings, content};
use super::splitter::Splitter;
use crate::error::{Error, Result};
use crate::whole::read_json;
use crate::{Major, Repository};

pub struct Marian {
    /// The version whose rule finds codes such as `>>fra<<`. M2M100 has no such codes.
    codes: Option<Major>,
    normalizer: Normalizer,
    splitter: Splitter,
    /// The user-defined pieces, which a BPE model's merges would not put together.
    symbols: Vec<String>,
    /// The id of each piece of the input.
    pub ids: HashMap<String, u32>,
    unknown: u32,
    /// The piece for each id of the output. With `separate_vocabs` these ids differ from the
    /// input's.
    pub pieces: HashMap<u32, String>,
}

pub fn convert(
    repository: &Repository,
    settings: &Settings,
    source: &str,
) -> Result<Option<Splitter>> {
    let (Some(source), Some(path)) = (repository.file(source)?, repository.file("vocab.json")?)
    else {
        return Ok(None);
    };
    let mut ids: HashMap<String, u32> = read_json(&path)?;
    add_languages(&mut ids, settings).map_err(|problem| Error::file(&path, problem))?;
    let unknown = settings.token("unk_token").and_then(|token| ids.get(token).copied());
    let unknown =
        unknown.ok_or_else(|| Error::file(&path, "it lacks the tokenizer's unk_token"))?;
    let target = match settings.flag("separate_vocabs") {
        Some(true) => repository
            .parse("target_vocab.json")?
            .ok_or_else(|| repository.lacks("target_vocab.json, which `separate_vocabs` needs"))?,
        _ => ids.clone(),
    };
    let pieces = target.into_iter().map(|(piece, id)| (id, piece)).collect();
    sentencepiece::read(&source, |proto| {
        let mut scored = sentencepiece::pieces(proto);
        // No text spells a control piece, such as `<s>`.
        for (piece, saved) in scored.iter_mut().zip(&proto.pieces) {
            if matches!(saved.r#type(), Type::Control | Type::Unused) {
                piece.0.clear();
            }
        }
        let byte_fallback = proto.trainer.as_ref().is_some_and(|trainer| trainer.byte_fallback());
        let mut splitter = sentencepiece::model(proto, scored, byte_fallback, 0)?;
        let mut symbols = Vec::new();
        match &mut splitter {
            Splitter::Unigram(model) => model.sum_in_float32(),
            _ => {
                let defined = proto.pieces.iter().filter(|it| it.r#type() == Type::UserDefined);
                symbols.extend(defined.map(|it| it.piece().to_owned()).filter(|it| !it.is_empty()));
            }
        }
        let normalizer = Normalizer::new(proto.normalizer.as_ref().ok_or("it is cut short")?)?;
        let codes = (settings.class == Class::Marian).then_some(settings.major);
        let marian = Marian { codes, normalizer, splitter, symbols, ids, unknown, pieces };
        Ok(Some(Splitter::Marian(Box::new(marian))))
    })
}

/// M2M100's languages follow the vocabulary, whether or not the settings list them.
fn add_languages(ids: &mut HashMap<String, u32>, settings: &Settings) -> Result<(), String> {
    let token = |code| settings.class.language_token(code);
    let languages: Vec<_> = settings.languages().into_iter().map(token).collect();
    // transformers numbers added tokens from the same place, so any other would share an id.
    let declared = settings.declared.values().map(|token| token.content.as_str());
    let listed = settings.list(ADDITIONAL).iter().chain(settings.list(EXTRA)).filter_map(content);
    let new = declared.chain(listed).filter(|token| !ids.contains_key(*token));
    if let Some((token, language)) = new.zip(&languages).find(|(token, it)| *token != it.as_str()) {
        return Err(format!("the added token {token:.80} would have the id of {language}"));
    }
    let first = ids.len() as u32;
    ids.extend(languages.into_iter().zip(first..));
    Ok(())
}

impl Marian {
    /// Whether the SentencePiece model has a piece. `vocab.json` may have others.
    pub fn has_piece(&self, piece: &str) -> bool {
        self.splitter.token_to_id(piece).is_some()
    }

    pub fn tokenize(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let token = |piece: String, offsets| {
            Token::new(self.ids.get(&piece).copied().unwrap_or(self.unknown), piece, offsets)
        };
        let mut tokens = Vec::new();
        // The text without its codes, and for each of its bytes the place in the whole.
        let mut rest = String::new();
        let mut places = Vec::new();
        let mut from = 0;
        for code in self.language_codes(text).into_iter().chain(once(text.len()..text.len())) {
            if code.start == 0 && !code.is_empty() {
                tokens.push(token(text[code.clone()].into(), (0, code.end)));
            }
            rest.push_str(&text[from..code.start]);
            places.extend(from..code.start);
            from = code.end;
        }
        places.push(text.len());

        let Normalized { text, origins } = self.normalizer.normalize(&rest);
        for Token { value, offsets: (start, end), .. } in self.split(&text)? {
            // BPE spells a piece that it lacks as `<unk>`, and SentencePiece as it is written.
            let is_unknown = self.ids.get(&value) == Some(&self.unknown);
            let value = text.get(start..end).filter(|_| is_unknown).map_or(value, String::from);
            tokens.push(token(value, (places[origins[start]], places[origins[end]])));
        }
        Ok(tokens)
    }

    fn split(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        let mut from = 0;
        loop {
            let symbol = text[from..].char_indices().find_map(|(at, _)| {
                let found = self.symbols.iter().filter(|it| text[from + at..].starts_with(*it));
                Some((from + at, found.max_by_key(|it| it.len())?))
            });
            let mut plain =
                self.splitter.tokenize(&text[from..symbol.map_or(text.len(), |it| it.0)])?;
            plain.iter_mut().for_each(|it| it.offsets = (from + it.offsets.0, from + it.offsets.1));
            tokens.append(&mut plain);
            let Some((at, symbol)) = symbol else { return Ok(tokens) };
            from = at + symbol.len();
            tokens.push(Token::new(0, symbol.clone(), (at, from)));
        }
    }

    /// A model of several target languages is told which by a first token such as `>>fra<<`.
    /// 4 takes the longest stretch of that shape in each line for a code, and drops later ones.
    fn language_codes(&self, text: &str) -> Vec<Range<usize>> {
        let Some(major) = self.codes else { return Vec::new() };
        if major == Major::Five {
            let end = text.find("<<").filter(|_| text.starts_with(">>"));
            return Vec::from_iter(end.map(|end| 0..end + 2));
        }
        let mut next_line = 0;
        let code = |line: &str| {
            let at = next_line;
            next_line += line.len();
            let (start, end) = line.find(">>").zip(line.rfind("<<"))?;
            (end > start + 2).then_some(at + start..at + end + 2)
        };
        text.split_inclusive('\n').filter_map(code).collect()
    }
}
