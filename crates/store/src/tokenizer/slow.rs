//! Decoding for Marian, M2M100 and ByT5, which transformers does in Python.

use tokenizers::Model;

use super::Parts;
use super::class::Class;
use super::splitter::Splitter;
use crate::Major;

/// The text of tokens that are given as the vocabulary spells them.
pub fn join(parts: &Parts, tokens: &[String]) -> String {
    if parts.settings.major == Major::Five {
        return join_run(parts, tokens);
    }
    // 4 puts spaces around the tokens that were added to the vocabulary.
    let added = parts.backend.get_added_vocabulary();
    let stands_apart = |token: &String| {
        let Parts { backend, settings, .. } = parts;
        let is_language = |code| settings.class.language_token(code) == *token;
        let is_new = || {
            backend.get_model().token_to_id(token).is_none()
                || settings.languages().into_iter().any(is_language)
        };
        added.get_vocab().contains_key(token) && (!added.is_special_token(token) || is_new())
    };
    let runs = tokens.chunk_by(|left, right| !stands_apart(left) && !stands_apart(right));
    let mut texts: Vec<_> = runs.map(|run| join_run(parts, run)).collect();
    // An empty run takes no space, unless it is the last.
    let last = texts.pop();
    texts.retain(|text| !text.is_empty());
    texts.extend(last);
    texts.join(" ")
}

fn join_run(parts: &Parts, tokens: &[String]) -> String {
    let spell = |token: &String| match parts.backend.get_model() {
        // SentencePiece leaves the `▁` in a piece that it lacks, and only Marian replaces it later.
        Splitter::Marian(model)
            if parts.settings.class == Class::M2m100 && !model.has_piece(token) =>
        {
            token.clone().into_bytes()
        }
        _ => parts.spelling.bytes(token),
    };
    let bytes: Vec<_> = tokens.iter().flat_map(spell).collect();
    let chunks = bytes.utf8_chunks();
    // Of each byte that is not UTF-8, ByT5 shows nothing and Marian U+FFFD.
    if parts.settings.class == Class::Byt5 {
        return chunks.map(|chunk| chunk.valid()).collect();
    }
    let text: String = chunks
        .map(|chunk| chunk.valid().to_owned() + &"\u{fffd}".repeat(chunk.invalid().len()))
        .collect();
    // To Python, the four separators of ASCII are white space too.
    text.trim_matches(|it: char| it.is_whitespace() || ('\x1c'..='\x1f').contains(&it)).into()
}
