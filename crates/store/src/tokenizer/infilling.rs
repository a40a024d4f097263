//! Code Llama's prompt for filling a gap, which a text asks for with `<FILL_ME>`.

use std::ops::Range;

use tokenizers::normalizers::Replace;
use tokenizers::{Model, OffsetType, PreTokenizer, Result};

use super::Encoding;
use super::class::Class;
use super::settings::Settings;
use super::splitter::Backend;

/// Where the gap is marked, if the tokenizer fills gaps and the text has one.
pub fn gap(settings: &Settings, text: &str) -> Result<Option<Range<usize>>> {
    let mark = settings.token("fill_token").filter(|_| settings.class == Class::CodeLlama);
    let Some(mark) = mark else { return Ok(None) };
    match text.matches(mark).count() {
        0 | 1 => Ok(text.find(mark).map(|start| start..start + mark.len())),
        count => Err(format!("it has {mark} {count} times; mark one gap only").into()),
    }
}

/// Encodes a text with a gap. Within the usual special tokens come `<PRE>`, the text before the
/// gap, `<SUF>`, the rest, `<MID>`.
pub fn encode(
    settings: &Settings,
    backend: &Backend,
    text: &str,
    gap: Range<usize>,
    add_special_tokens: bool,
) -> Result<Encoding> {
    let id = |role| settings.token(role).and_then(|token| backend.token_to_id(token));
    let mark = |role, bytes| -> Result<_> {
        Ok((id(role).ok_or(format!("it marks a gap, but the tokenizer has no `{role}`"))?, bytes))
    };
    let mut tokens = vec![mark("prefix_token", 0..0)?];
    let before = half(backend, &format!(" {}", &text[..gap.start]))?;
    tokens
        .extend(before.map(|(id, at)| (id, at.start.saturating_sub(1)..at.end.saturating_sub(1))));
    tokens.push(mark("suffix_token", gap.clone())?);
    let after = half(backend, &text[gap.end..])?;
    tokens.extend(after.map(|(id, at)| (id, gap.end + at.start..gap.end + at.end)));
    tokens.push(mark("middle_token", text.len()..text.len())?);

    let mut encoding = Encoding::from(&backend.encode("", add_special_tokens)?);
    let at = usize::from(encoding.ids.first().is_some_and(|&first| Some(first) == id("bos_token")));
    let (ids, offsets): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
    encoding.special_tokens_mask.splice(at..at, vec![false; ids.len()]);
    encoding.word_starts.splice(at..at, vec![true; ids.len()]);
    encoding.ids.splice(at..at, ids);
    encoding.offsets.splice(at..at, offsets);
    Ok(encoding)
}

/// The ids and offsets of one side of the gap, before which the normalizer must put no space.
fn half(
    backend: &Backend,
    text: &str,
) -> Result<impl Iterator<Item = (u32, Range<usize>)> + use<>> {
    let normalizer = Replace::new(" ", "▁")?;
    let mut words = backend.get_added_vocabulary().extract_and_normalize(Some(&normalizer), text);
    if let Some(stage) = backend.get_pre_tokenizer() {
        stage.pre_tokenize(&mut words)?;
    }
    words.tokenize(|word| backend.get_model().tokenize(word.get()))?;
    let Encoding { ids, offsets, .. } =
        Encoding::from(&words.into_encoding(None, 0, OffsetType::Byte)?);
    Ok(ids.into_iter().zip(offsets))
}
