//! How long an input and its answer may be.

use engine::{Job, Limits};

use crate::error::Error;
use crate::parameters::Parameters;
use crate::request::{LongInput, Notices};
use crate::service::Service;
use crate::settings::Dialect;
use crate::task::Task;
use crate::text::{Count, Cut, Keep};

/// transformers' `max_length`. Left at this value, it means that many new tokens.
const LIBRARY_LENGTH: usize = 20;
/// Room left for the answer when a prompt is cut and nothing says how long the answer will be.
const ROOM_AFTER_CUT: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub longest: Longest,
    shortest: Shortest,
    pub cut: Option<Cut>,
    /// Whether an input that is too long is chunked.
    pub chunk: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Longest {
    /// The request's `max_new_tokens`, refused if there is no room for it.
    Asked(usize),
    /// A default number of new tokens, lowered to the room there is.
    UpTo(usize),
    /// `max_length`, which counts what the decoder starts from.
    Total { length: usize, asked: bool },
}

impl Longest {
    /// The most new tokens that this can come to.
    pub fn new_tokens(self) -> usize {
        match self {
            Self::Asked(new) | Self::UpTo(new) => new,
            Self::Total { length, .. } => length.saturating_sub(1),
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Shortest {
    New(usize),
    Total(usize),
}

impl Service {
    /// `p` is `asked` over the model's defaults.
    pub(crate) fn lengths(
        &self,
        asked: &Parameters,
        p: &Parameters,
        dialect: Dialect,
    ) -> Result<Lengths, Error> {
        // The text-generation pipeline does not count its prefix against the lengths.
        let prefix = match &p.prefix {
            Some(prefix) if *self.task() == Task::TextGeneration => self.text().ids(prefix)?.len(),
            _ => 0,
        };
        let longest = match (p.max_new_tokens, p.max_length) {
            (Some(new), _) if asked.max_new_tokens.is_some() => Longest::Asked(new),
            (Some(new), _) => Longest::UpTo(new),
            (None, None) if dialect == Dialect::Tgi => Longest::UpTo(usize::MAX),
            (None, None | Some(LIBRARY_LENGTH)) if asked.max_length.is_none() && prefix == 0 => {
                Longest::UpTo(LIBRARY_LENGTH)
            }
            (None, length) => Longest::Total {
                length: length.unwrap_or(LIBRARY_LENGTH).saturating_add(prefix),
                asked: asked.max_length.is_some(),
            },
        };
        let shortest = match (p.min_new_tokens, asked.min_length) {
            (Some(new), _) => Shortest::New(new),
            (None, Some(length)) => Shortest::Total(length.saturating_add(prefix)),
            (None, None) => Shortest::Total(p.min_length.unwrap_or(0)),
        };
        let cut = if asked.long_input == Some(LongInput::Chunk) {
            None
        } else {
            self.cut(asked, longest)
        };
        let chunk = cut.is_none() && self.long_input(asked) == LongInput::Chunk;
        match longest {
            // No cut could make room for this.
            Longest::Asked(new)
                if (cut.is_some() || chunk) && new > self.limits().max_output_tokens =>
            {
                Err(self.over_output(new))
            }
            _ => Ok(Lengths { longest, shortest, cut, chunk }),
        }
    }

    /// The text-generation pipeline gives `max_length` to its tokenizer, which takes that as an
    /// order to truncate. The request then fails, unless one of these leaves room for an answer.
    pub(crate) fn truncates_unasked(&self, asked: &Parameters) -> bool {
        *self.task() == Task::TextGeneration
            && asked.max_length.is_some()
            && (asked.max_new_tokens.is_some() || asked.prefix.is_some())
            && asked.long_input.is_none_or(|it| it == LongInput::Auto)
            && self.long_input(asked) != LongInput::Refuse
    }

    /// What the request, or else the operator, chose for an input over the limit.
    pub(crate) fn long_input(&self, asked: &Parameters) -> LongInput {
        asked.long_input.unwrap_or(self.settings().long_input)
    }

    fn cut(&self, asked: &Parameters, longest: Longest) -> Option<Cut> {
        let room = self.input_room(longest);
        let trained = self.text().trained_length();
        let (tokens, keep) = if let Some(tokens) = asked.truncate {
            (tokens, Keep::End)
        } else if asked.truncation == Some(true) {
            // Only the text-generation pipeline passes `max_length` on to its tokenizer.
            let length = asked.max_length.filter(|_| *self.task() == Task::TextGeneration);
            (length.unwrap_or(trained).min(room), self.text().kept_side())
        } else if asked.handle_long_generation.is_some() {
            (room, Keep::End)
        } else if self.long_input(asked) == LongInput::Truncate {
            (room, if self.is_encoder_decoder() { Keep::Start } else { Keep::End })
        } else {
            return None;
        };
        Some(Cut { tokens: tokens.max(1), keep })
    }

    /// The longest input that leaves room for its answer.
    pub(crate) fn input_room(&self, longest: Longest) -> usize {
        let Limits { max_input_tokens, max_total_tokens, .. } = *self.limits();
        let modest = ROOM_AFTER_CUT.min(max_total_tokens / 4);
        let answer = match longest {
            Longest::Asked(new) => new,
            Longest::UpTo(new) => new.min(modest),
            Longest::Total { .. } => 1,
        };
        max_input_tokens.min(max_total_tokens.saturating_sub(answer))
    }

    /// Sets the lengths of a job that has its input.
    pub(crate) fn fit(
        &self,
        job: &mut Job,
        lengths: &Lengths,
        notices: &mut Notices,
    ) -> Result<(), Error> {
        let limits = self.limits();
        let input = if self.is_encoder_decoder() { job.source.len() } else { job.prompt.len() };
        let room = limits.max_output_tokens.min(limits.max_total_tokens.saturating_sub(input));
        let start = job.prompt.len();
        let wanted = match lengths.longest {
            Longest::Asked(new) if new > room => return Err(self.no_room(input, new, room)),
            Longest::Asked(new) | Longest::UpTo(new) => new,
            Longest::Total { length, .. } if length > start => length - start,
            // TGI answers this, having ignored `max_length`.
            Longest::Total { .. } if self.settings().ignores_as_tgi() => {
                notices.ignored("max_length", "the prompt is already that long");
                room
            }
            Longest::Total { length, asked } => {
                let whose = if asked { "" } else { "the model's default " };
                return Err(Error::invalid(format!(
                    "{whose}`max_length` of {length} counts the prompt, which has {start} tokens"
                ))
                .fix("Set `max_new_tokens` instead."));
            }
        };
        job.max_new_tokens = wanted.min(room);
        if !matches!(lengths.longest, Longest::Asked(_)) {
            // Each beam needs cache of its own.
            while job.max_new_tokens > 1 && job.most_pages() > self.bounds().capacity.pages {
                job.max_new_tokens -= job.max_new_tokens.div_ceil(16);
            }
        }
        if matches!(lengths.longest, Longest::Total { asked: true, .. })
            && job.max_new_tokens < wanted
        {
            notices.push("`max_length` was lowered to the server's limit");
        }
        let shortest = match lengths.shortest {
            Shortest::New(new) => new,
            Shortest::Total(length) => length.saturating_sub(start),
        };
        job.min_new_tokens = shortest.min(job.max_new_tokens);
        Ok(())
    }

    fn no_room(&self, input: usize, new: usize, room: usize) -> Error {
        let error = if input.saturating_add(new) > self.limits().max_total_tokens {
            self.over_total(Count::Exactly(input), new)
        } else {
            self.over_output(new)
        };
        error.fix(format!("Lower `max_new_tokens` to {room}, or shorten the input."))
    }

    fn over_output(&self, new: usize) -> Error {
        let most = self.limits().max_output_tokens;
        Error::invalid(format!("`max_new_tokens` must be <= {most}. Given: {new}"))
    }

    fn over_total(&self, input: Count, new: usize) -> Error {
        Error::invalid(format!(
            "`inputs` tokens + `max_new_tokens` must be <= {}. \
             Given: {input} `inputs` tokens and {new} `max_new_tokens`",
            self.limits().max_total_tokens
        ))
    }

    /// The refusal of an input that is over the limit.
    pub(crate) fn too_long(&self, input: Count, lengths: &Lengths, dialect: Dialect) -> Error {
        let Limits { max_input_tokens, max_total_tokens, .. } = *self.limits();
        let error = match lengths.longest {
            Longest::Asked(new)
                if dialect == Dialect::Tgi
                    && input.at_least().saturating_add(new) > max_total_tokens =>
            {
                self.over_total(input, new)
            }
            _ => Error::invalid(format!(
                "`inputs` must have less than {max_input_tokens} tokens. Given: {input}"
            )),
        };
        let chunk = if self.task().can_chunk() { ", or \"chunk\" to work in pieces" } else { "" };
        error.fix(format!(
            "Send at most {max_input_tokens} tokens, or set one of the parameters `truncation` \
             (true), `truncate` (how many of the last tokens to keep) and `long_input` \
             (\"truncate\"{chunk})."
        ))
    }
}
