//! From one text or a pair to the tokens that the model gets: cut to fit, or in windows.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::encoder::{EncodedInput, Encoder};
use crate::answer::{Span, Usage};
use crate::budget::Lease;
use crate::error::Error;
use crate::input::LongInput;
use crate::task::EncoderTask;
use crate::text::{Count, Keep, Piece, WindowedTokenizer};

/// An input's text, which workers and attempts share.
pub type Text = Arc<String>;

/// What a token takes, in a list that may have just doubled.
const PIECE_BYTES: usize = 2 * size_of::<Piece>();
/// Prose has about this many bytes to a token.
const PROSE_BYTES: usize = 4;

/// What to do with an input that has too many tokens. Each length counts the special ones, and
/// is lowered to the server's limit.
#[derive(Clone, Copy, Debug)]
pub enum Fit {
    Refuse(usize),
    /// Takes from the longer text of a pair.
    Cut(usize),
    CutFirst(usize),
    CutSecond(usize),
}

impl Fit {
    /// Obeys `long_input` at the length of `usual`, which is the task's own way.
    pub fn choose(long_input: LongInput, usual: Self) -> Result<Self, Error> {
        match (long_input, usual) {
            (LongInput::Refuse, _) => Ok(Self::Refuse(usual.length())),
            (LongInput::Truncate, Self::Refuse(length)) => Ok(Self::Cut(length)),
            (LongInput::Auto | LongInput::Truncate, _) => Ok(usual),
            (LongInput::Chunk, _) => {
                Err(Error::invalid("`long_input` \"chunk\" is for summarization and translation")
                    .fix("Use \"truncate\"."))
            }
        }
    }

    pub fn length(self) -> usize {
        let (Self::Refuse(length)
        | Self::Cut(length)
        | Self::CutFirst(length)
        | Self::CutSecond(length)) = self;
        length
    }
}

pub struct Tokens {
    pub text: Text,
    pub pieces: Vec<Piece>,
    /// False if the text goes on beyond the pieces.
    is_whole: bool,
    _lease: Lease,
}

impl Encoder<'_> {
    fn tokenizer(&self) -> &WindowedTokenizer {
        self.service.model.tokenizer_for(self.task)
    }

    fn kept_side(&self) -> Keep {
        self.chosen.keep.unwrap_or(self.tokenizer().kept_side())
    }

    /// Tokens that a request gives by their ids.
    pub fn given(&self, ids: &[u32]) -> Result<Tokens, Error> {
        let _lease = self.borrow(PIECE_BYTES * ids.len())?;
        let pieces = ids.iter().map(|&id| Piece { id, starts_word: true, bytes: 0..0 }).collect();
        Ok(Tokens { text: Text::default(), pieces, is_whole: true, _lease })
    }

    /// All of a text's tokens, or at least `enough` of those at the end that a cut would keep.
    pub async fn tokens(&self, text: Text, enough: usize) -> Result<Tokens, Error> {
        let began = Instant::now();
        let mut ranges: Vec<_> = self.tokenizer().windows(text.len()).collect();
        let is_backward = self.kept_side() == Keep::End;
        if !is_backward {
            ranges.reverse();
        }
        let mut pieces = Vec::new();
        // A text that is too long for the memory is refused before it is read.
        let mut lease = self.lease();
        lease.grow(PIECE_BYTES * enough.min(text.len() / PROSE_BYTES))?;
        while pieces.len() <= enough
            && let Some(range) = ranges.pop()
        {
            let text = Arc::clone(&text);
            let task = self.task;
            let more = self.service.work_on(range.len(), move |model| {
                model.tokenizer_for(task).pieces_in(&text, range)
            });
            let more = more.await?;
            lease
                .grow((PIECE_BYTES * (pieces.len() + more.len())).saturating_sub(lease.bytes()))?;
            let at = if is_backward { 0 } else { pieces.len() };
            pieces.splice(at..at, more);
        }
        lease.settle(PIECE_BYTES * pieces.len());
        let input_characters = text.chars().count();
        self.count(Usage { input_characters, validation: began.elapsed(), ..Usage::default() });
        Ok(Tokens { text, pieces, is_whole: ranges.is_empty(), _lease: lease })
    }

    pub async fn encode(
        &self,
        first: Text,
        second: Option<Text>,
        fit: Fit,
    ) -> Result<EncodedInput, Error> {
        let most = self.service.model.limits.max_input_tokens;
        let first = self.tokens(first, most).await?;
        match second {
            Some(second) => self.fit(&first, Some(&self.tokens(second, most).await?), fit),
            None => self.fit(&first, None, fit),
        }
    }

    pub fn fit(
        &self,
        first: &Tokens,
        second: Option<&Tokens>,
        fit: Fit,
    ) -> Result<EncodedInput, Error> {
        let (a, b) = self.cut(first, second, self.special_tokens(second.is_some()), fit)?;
        Ok(self.frame(a, second.and(Some(b))))
    }

    /// The same for tokens that have their special ones among them. `ending` survives a cut.
    pub fn fit_as_they_are(
        &self,
        tokens: &Tokens,
        ending: &[u32],
        fit: Fit,
    ) -> Result<EncodedInput, Error> {
        let mut ids =
            Vec::from_iter(self.cut(tokens, None, 0, fit)?.0.iter().map(|piece| piece.id));
        if ids.len() < tokens.pieces.len() {
            ids.iter_mut().rev().zip(ending.iter().rev()).for_each(|(id, end)| *id = *end);
        }
        Ok(EncodedInput { second_segment: ids.len(), ids, ..EncodedInput::default() })
    }

    /// What is kept of each text beside so many `special` tokens.
    fn cut<'t>(
        &self,
        first: &'t Tokens,
        second: Option<&'t Tokens>,
        special: usize,
        fit: Fit,
    ) -> Result<(&'t [Piece], &'t [Piece]), Error> {
        let most = self.service.model.limits.max_input_tokens;
        let (a, b) = (first.pieces.len(), second.map_or(0, |it| it.pieces.len()));
        let length = fit.length().min(most);
        let kept = length.checked_sub(special).and_then(|room| match fit {
            _ if a + b <= room => Some((a, b)),
            Fit::Refuse(_) => None,
            Fit::CutFirst(_) => (b < room).then(|| (room - b, b)),
            Fit::CutSecond(_) => (a < room).then(|| (a, room - a)),
            Fit::Cut(_) if a <= b => Some((a.min(room / 2), room - a.min(room / 2))),
            Fit::Cut(_) => Some((room - b.min(room / 2), b.min(room / 2))),
        });
        let Some(kept) = kept else {
            let is_counted = first.is_whole && second.is_none_or(|it| it.is_whole);
            let count = if is_counted { Count::Exactly } else { Count::Over }(special + a + b);
            let error = Error::invalid(format!(
                "the input must have at most {length} tokens. Given: {count}"
            ));
            return Err(error.fix(match (fit, self.task) {
                (
                    Fit::Refuse(_),
                    EncoderTask::Classify | EncoderTask::FillMask | EncoderTask::Features,
                ) => "Shorten it, or set the parameter `truncation` to true.",
                (Fit::Refuse(_), EncoderTask::Entities | EncoderTask::Questions) => {
                    "Shorten it, or set `long_input` to \"auto\" to have it read in windows."
                }
                (Fit::Refuse(_), _) => "Shorten it, or set `long_input` to \"truncate\".",
                _ => "Shorten the text that may not be cut, or raise `max_length`.",
            }));
        };
        if kept != (a, b) {
            self.notice(format!("input was truncated to {length} tokens"));
        }
        let second = second.map_or(&[][..], |it| &it.pieces[self.kept(b, kept.1)]);
        Ok((&first.pieces[self.kept(a, kept.0)], second))
    }

    /// The `kept` of `count` tokens that a cut leaves.
    pub fn kept(&self, count: usize, kept: usize) -> Range<usize> {
        match self.kept_side() {
            Keep::Start => 0..kept.min(count),
            Keep::End => count.saturating_sub(kept)..count,
        }
    }

    pub fn special_tokens(&self, is_pair: bool) -> usize {
        self.frame(&[], is_pair.then_some(&[])).ids.len()
    }

    /// Puts the special tokens around one text or a pair.
    pub fn frame(&self, first: &[Piece], second: Option<&[Piece]>) -> EncodedInput {
        let ids = |pieces: &[Piece]| pieces.iter().map(|piece| piece.id).collect::<Vec<_>>();
        let Some(second) = second else {
            let (before, after) = self.tokenizer().frame(true);
            let ids = [before, &ids(first), after].concat();
            return EncodedInput {
                second_segment: ids.len(),
                ids,
                start: before.len(),
                ..EncodedInput::default()
            };
        };
        let pair =
            self.service.model.own_tokenizer(self.task).map_or(&self.head.pair, |own| &own.1);
        let start = pair.before.len() + first.len() + pair.between.len();
        let ids =
            [&pair.before[..], &ids(first), &pair.between, &ids(second), &pair.after].concat();
        let second_segment =
            pair.second_segment.map_or(ids.len(), |early| start.saturating_sub(early));
        EncodedInput { ids, second_segment, start, ..EncodedInput::default() }
    }

    /// A text's tokens, and windows of `room` over them, each sharing `overlap` with the one before.
    /// No more is tokenized than the most windows can hold.
    pub async fn windows(
        &self,
        text: Text,
        room: usize,
        (name, overlap): (&str, usize),
    ) -> Result<(Tokens, Vec<Range<usize>>), Error> {
        let most = self.service.model.settings.max_inputs;
        let step = room.saturating_sub(overlap);
        let tokens = self.tokens(text, step.saturating_mul(most - 1).saturating_add(room)).await?;
        let count = tokens.pieces.len();
        if count <= room {
            return Ok((tokens, std::iter::once(0..count).collect()));
        }
        if overlap >= room {
            return Err(Error::invalid(format!(
                "`{name}` must be less than the {room} tokens that a window has room for. \
                 Given: {overlap}"
            ))
            .fix("Lower it, or shorten the input."));
        }
        let windows = 1 + (count - room).div_ceil(step);
        if windows > most {
            let windows = if tokens.is_whole { Count::Exactly } else { Count::Over }(windows);
            return Err(Error::invalid(format!(
                "the input must make at most {most} windows. Given: {windows}"
            ))
            .fix(format!("Lower `{name}`, or shorten the input.")));
        }
        let starts = (0..windows).map(|window| window * step);
        let windows = starts.map(|start| start..count.min(start + room));
        let windows = match self.kept_side() {
            Keep::Start => windows.collect(),
            Keep::End => windows.map(|it| count - it.end..count - it.start).collect(),
        };
        Ok((tokens, windows))
    }
}

/// Turns offsets in bytes into Python's, which count characters. It is quick for near ones.
pub struct Characters<'a> {
    text: &'a str,
    bytes: usize,
    count: usize,
}

impl<'a> Characters<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, bytes: 0, count: 0 }
    }

    /// The span of these bytes of the text.
    pub fn span(&mut self, bytes: &Range<usize>, score: f32, text: String) -> Span {
        Span { score, text, start: self.before(bytes.start), end: self.before(bytes.end) }
    }

    fn before(&mut self, bytes: usize) -> usize {
        let between = self.text[bytes.min(self.bytes)..bytes.max(self.bytes)].chars().count();
        self.count = if bytes < self.bytes { self.count - between } else { self.count + between };
        self.bytes = bytes;
        self.count
    }
}
