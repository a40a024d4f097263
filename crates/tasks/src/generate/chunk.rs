//! `long_input: "chunk"`: an input that is too long, summarized or translated in pieces.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use unicode_segmentation::UnicodeSegmentation;

use super::length::{Longest, input_room};
use super::options::Options;
use super::prompt::{Prepared, Prompt, encode, prompt};
use super::sequence::{Emitter, run_prompt};
use crate::answer::{Output, Reason, Sequence, TextToken, Usage};
use crate::chat::Delta;
use crate::error::Error;
use crate::list::is_bulk;
use crate::model::ModelInfo;
use crate::service::Service;
use crate::task::Task;
use crate::text::{Encoded, Passage, WindowedTokenizer};
use engine::client::Priority;

/// The bytes that an input may have for each token of a piece, which in prose makes about 1,000
/// pieces. A limit on the pieces themselves would show only once they had all been tokenized.
const MAX_BYTES_PER_TOKEN: usize = 4096;
/// Bytes that are looked at for each token of a piece.
const BYTES_AHEAD: usize = 8;
/// Most sentences have no more tokens. Given a longer run of them, translators leave some out.
const SENTENCE_TOKENS: usize = 64;

/// The longest input that is left whole. A translation past the length that the model was
/// trained on drops sentences, so there the limit is that length.
pub fn unchunked_limit(model: &ModelInfo, options: &Options) -> usize {
    let room = input_room(model, options.lengths.longest);
    match &model.task {
        Task::Translation(_) => room.min(model.tokenizer.trained_length()),
        _ => room,
    }
}

/// Leaves in `prepared` the pieces of a translation, or the summaries of a text's pieces as
/// one input.
pub async fn chunk(
    service: &Service,
    options: &Options,
    mut passage: Passage,
    prepared: &mut Prepared,
) -> Result<(), Error> {
    let limit = unchunked_limit(&service.model, options);
    let mut size = limit.min(service.model.tokenizer.trained_length());
    if service.model.task != Task::Summarization {
        // A translation may take twice the tokens of its source.
        size = size.min(SENTENCE_TOKENS.max(options.lengths.longest.new_tokens() / 2));
        prepared.prompts = pieces(service, options, &passage, size, prepared).await?;
        return Ok(());
    }

    let interim = interim(options, size);
    loop {
        let prompts = pieces(service, &interim, &passage, size, prepared).await?;
        let began = Instant::now();
        let outputs = run_pieces(service, &interim, prompts).await?;
        prepared.summary.usage.inference += began.elapsed();
        let summaries = outputs.iter().flat_map(|output| &output.sequences);
        let joined = summaries.map(|summary| summary.text.trim()).collect::<Vec<_>>().join(" ");
        let shrank = joined.len() < passage.text.len() - passage.text.len() / 10;
        passage.text = Arc::new(joined);
        if let (Encoded::Fits { ids, .. }, _) = encode(service, &passage, None, limit).await? {
            prepared.prompts =
                vec![prompt(&service.model, options, ids, &mut prepared.summary.notices)?];
            return Ok(());
        }
        if !shrank {
            return Err(Error::invalid(
                "the summaries of the input's pieces are no shorter than the pieces",
            )
            .fix("Lower `max_new_tokens`, or use `long_input` \"truncate\"."));
        }
    }
}

/// Splits a passage into prompts of at most `size` tokens, each with the prefix.
async fn pieces(
    service: &Service,
    options: &Options,
    passage: &Passage,
    size: usize,
    prepared: &mut Prepared,
) -> Result<Vec<Prompt>, Error> {
    let (mut prompts, mut at) = (Vec::new(), 0);
    let aim =
        if service.model.task == Task::Summarization { size } else { size.min(SENTENCE_TOKENS) };
    let room = aim.min(size.saturating_sub(service.model.tokenizer.overhead(passage)?));
    let most = room * MAX_BYTES_PER_TOKEN;
    if room > 0 && passage.text.len() > most {
        return Err(Error::invalid(format!(
            "`inputs` must have at most {most} bytes to be split into pieces of {aim} tokens. \
             Given: {}",
            passage.text.len()
        ))
        .fix("Send it as several requests."));
    }
    while !passage.text[at..].trim_start().is_empty() {
        let passage = passage.clone();
        let next = move |model: &ModelInfo| next_piece(&model.tokenizer, &passage, at, size, aim);
        let (ids, end) = service.work_on(size * BYTES_AHEAD, next).await?;
        prompts.push(prompt(&service.model, options, ids, &mut prepared.summary.notices)?);
        at = end;
    }
    if prompts.is_empty() {
        return Err(Error::invalid("`inputs` cannot be empty"));
    }
    // Later rounds work on our own summaries, which are not the caller's input.
    if prepared.summary.usage.input_tokens == 0 {
        prepared.summary.usage.input_tokens = prompts.iter().map(Prompt::input_tokens).sum();
        prepared.summary.notices.push(format!("input was chunked into {} pieces", prompts.len()));
    }
    Ok(prompts)
}

async fn run_pieces(
    service: &Service,
    options: &Options,
    pieces: Vec<Prompt>,
) -> Result<Vec<Output>, Error> {
    let is_bulk = is_bulk(pieces.len() * options.draws, options.lengths.longest.new_tokens());
    let priority = if is_bulk { Priority::Bulk } else { options.priority };
    let options = &Options { priority, ..options.clone() };
    let runs = stream::iter(pieces).map(|piece| run_prompt(service, options, piece, None));
    runs.buffered(2 * service.engine.bulk_jobs).try_collect().await
}

/// Translates pieces, and joins them: the best of each, then the second best, and so on.
pub async fn run_joined(
    service: &Service,
    options: &Options,
    pieces: Vec<Prompt>,
    emitter: Option<Emitter<'_>>,
) -> Result<Output, Error> {
    let began = Instant::now();
    let mut outputs = run_pieces(service, options, pieces).await?.into_iter();
    let mut joined = Output { runners_up: Vec::new(), ..outputs.next().unwrap_or_default() };
    for output in outputs {
        joined
            .sequences
            .iter_mut()
            .zip(output.sequences)
            .for_each(|(whole, next)| append(whole, next));
    }
    let queue = joined.summary.usage.queue;
    joined.summary.usage =
        Usage { queue, inference: began.elapsed().saturating_sub(queue), ..Usage::default() };
    if let Some(emitter) = emitter {
        joined.sequences.iter().enumerate().for_each(|(n, whole)| replay(whole, emitter.later(n)));
    }
    Ok(joined)
}

/// Options for the summaries that are to be summarized: one for each piece, and at most half
/// its size, so that every round shortens the text.
fn interim(options: &Options, size: usize) -> Options {
    let mut interim = Options { draws: 1, returned: 1, constraint: None, ..options.clone() };
    interim.lengths.longest =
        Longest::UpTo(options.lengths.longest.new_tokens().min(size / 2).max(1));
    interim.job.beams = options.job.beams.map(|beams| engine::Beams { returned: 1, ..beams });
    (interim.job.masked, interim.job.alternatives, interim.job.score_prompt) = (false, 0, false);
    interim
}

/// The tokens of the longest run of whole sentences from `at` that fits `aim`, or failing that
/// `size`, and its end.
fn next_piece(
    text: &WindowedTokenizer,
    passage: &Passage,
    at: usize,
    size: usize,
    aim: usize,
) -> Result<(Vec<u32>, usize), Error> {
    let whole = passage.text.as_str();
    let start = whole.len() - whole[at..].trim_start().len();
    let bytes = (size * BYTES_AHEAD).min(text.window());
    let ahead = start..whole.floor_char_boundary(start + bytes);
    let tokens = text.tokens_in(passage, ahead.clone())?;
    let overhead = text.overhead(passage)?;
    let mut budget = size.saturating_sub(overhead);
    while budget > 0 {
        let reach =
            |budget| tokens.get(budget).map_or(ahead.end, |left_out: &TextToken| left_out.start);
        let end = sentence_end(whole, start..reach(budget.min(aim)));
        let end = end.unwrap_or_else(|| break_within(whole, start..reach(budget)));
        let piece =
            Passage { text: Arc::new(whole[start..end].trim_end().into()), ..passage.clone() };
        // Tokens can differ at the edges, so only the piece itself tells whether it fits.
        match text.encode_passage(&piece, None, size)? {
            Encoded::Fits { ids, .. } if end > start => return Ok((ids, end)),
            Encoded::Fits { .. } => break,
            Encoded::Long(count) => {
                budget = budget.min(tokens.len()).saturating_sub(count.unwrap_or(size + 1) - size);
            }
        }
    }
    Err(Error::invalid(format!(
        "pieces of {size} tokens leave no room beside the {overhead} of the prefix and \
         special tokens"
    ))
    .fix("Shorten `prefix` or `max_new_tokens`, or raise --max-input-tokens."))
}

/// The last place in `range` to end a piece: a sentence's end, else a word's, else anywhere.
fn break_within(text: &str, range: Range<usize>) -> usize {
    let word = || text[range.clone()].rfind(char::is_whitespace).filter(|&at| at > 0);
    sentence_end(text, range.clone()).unwrap_or_else(|| range.start + word().unwrap_or(range.len()))
}

/// The last place in `range` where a sentence ends, or the text does.
fn sentence_end(text: &str, range: Range<usize>) -> Option<usize> {
    if range.end == text.len() {
        return Some(range.end);
    }
    // Whether a full stop ends a sentence depends on what follows it.
    let seen = &text[range.start..text.floor_char_boundary(range.end + 64)];
    let starts = seen.split_sentence_bound_indices().map(|(at, _)| at).skip(1);
    let ends = starts.map(|at| seen[..at].trim_end()).take_while(|kept| kept.len() <= range.len());
    ends.filter(|kept| ends_sentence(kept)).last().map(|kept| range.start + kept.len())
}

/// Unicode's rules also break after a title or an initial, and at every line of wrapped text.
fn ends_sentence(text: &str) -> bool {
    const TITLES: [&str; 8] = ["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Jr", "vs"];
    let word = text.rsplit(char::is_whitespace).next().unwrap_or(text);
    let is_initial = |stem: &str| stem.len() == 1 && stem.starts_with(char::is_uppercase);
    match word.strip_suffix('.') {
        Some(stem) => !TITLES.contains(&stem) && !is_initial(stem),
        None => !word.ends_with(|last: char| last.is_alphanumeric() || last == ','),
    }
}

fn append(whole: &mut Sequence, mut next: Sequence) {
    if whole.text.ends_with(|last: char| !last.is_whitespace())
        && !next.text.starts_with(char::is_whitespace)
    {
        whole.text.push(' ');
        if let Some(first) = next.tokens.iter_mut().find(|token| !token.special) {
            first.text.insert(0, ' ');
        }
    }
    whole.text += &next.text;
    whole.tokens.extend(next.tokens);
    // If any piece was cut short, so was the whole.
    if whole.finish.reason != Reason::Length {
        whole.finish.reason = next.finish.reason;
    }
    whole.finish.is_full &= next.finish.is_full;
}

fn replay(whole: &Sequence, emitter: Emitter<'_>) {
    for (index, token) in (1..).zip(&whole.tokens) {
        let text = if token.special { String::new() } else { token.text.clone() };
        emitter.send(
            index,
            token.clone(),
            vec![Delta::Content(text)],
            (index == whole.tokens.len()).then_some(whole),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_end_with_a_sentence_else_a_word() {
        let text =
            "It rained. Then Dr. Okafor and J. Ruiz came\nHome at 3.5 past. 東京です。次の文";
        let before = |marker| &text[..break_within(text, 0..text.find(marker).unwrap())];
        assert_eq!(before("Ruiz"), "It rained.");
        assert_eq!(before("past"), "It rained.");
        assert!(before(" 東京").ends_with("past."));
        assert!(before("の文").ends_with("です。"));
        assert_eq!(before("ned"), "It");
        assert_eq!(before("t rained"), "I");
    }
}
