//! How long an input and its answer may be.

use engine::{Job, Limits};

use crate::error::Error;
use crate::input::{LongInput, Notices};
use crate::model::ModelInfo;
use crate::parameters::Parameters;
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
    /// Whether a cut spares a prompt's template. The containers' parameters do not, without `cut_range`.
    pub keeps_frame: bool,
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

/// `p` is `asked` over the model's defaults.
pub fn lengths(
    model: &ModelInfo,
    asked: &Parameters,
    p: &Parameters,
    dialect: Dialect,
) -> Result<Lengths, Error> {
    // The text-generation pipeline does not count its prefix against the lengths.
    let prefix = match &p.prefix {
        Some(prefix) if model.task == Task::TextGeneration => model.tokenizer.ids(prefix)?.len(),
        _ => 0,
    };
    let longest = match (p.max_new_tokens, p.max_length) {
        (Some(new), _) if asked.max_new_tokens.is_some() => Longest::Asked(new),
        (Some(new), _) => Longest::UpTo(new),
        (None, None) if dialect == Dialect::Tgi => Longest::UpTo(usize::MAX),
        (None, None | Some(LIBRARY_LENGTH))
            if asked.max_length.is_none() && p.whole_answers == Some(true) =>
        {
            Longest::UpTo(usize::MAX)
        }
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
        choose_cut(model, asked, longest)
    };
    let policy = model.long_input(asked.long_input);
    let chunk = cut.is_none() && policy == LongInput::Chunk && asked.choices.is_none();
    let keeps_frame = match (asked.truncate, asked.truncation) {
        (Some(_), _) => false,
        (None, Some(true)) => asked.cut_range.is_some(),
        _ => chunk || policy == LongInput::Truncate && asked.handle_long_generation.is_none(),
    };
    match longest {
        // No cut could make room for this.
        Longest::Asked(new) if (cut.is_some() || chunk) && new > model.limits.max_output_tokens => {
            Err(over_output(model, new))
        }
        _ => Ok(Lengths { longest, shortest, cut, chunk, keeps_frame }),
    }
}

/// The text-generation pipeline gives `max_length` to its tokenizer, which takes that as an
/// order to truncate. The request then fails, unless one of these leaves room for an answer.
pub fn truncates_unasked(model: &ModelInfo, asked: &Parameters) -> bool {
    model.task == Task::TextGeneration
        && asked.max_length.is_some()
        && (asked.max_new_tokens.is_some() || asked.prefix.is_some())
        && asked.long_input.is_none_or(|it| it == LongInput::Auto)
        && model.long_input(asked.long_input) != LongInput::Refuse
}

fn choose_cut(model: &ModelInfo, asked: &Parameters, longest: Longest) -> Option<Cut> {
    let room = input_room(model, longest);
    let trained = model.tokenizer.trained_length();
    let (tokens, keep) = if let Some(tokens) = asked.truncate {
        (tokens, Keep::End)
    } else if asked.truncation == Some(true) {
        // Only the text-generation pipeline passes `max_length` on to its tokenizer.
        let length = asked.max_length.filter(|_| model.task == Task::TextGeneration);
        (length.unwrap_or(trained).min(room), model.tokenizer.kept_side())
    } else if asked.handle_long_generation.is_some() {
        (room, Keep::End)
    } else if model.long_input(asked.long_input) == LongInput::Truncate {
        let is_document = model.is_encoder_decoder || asked.cut_range.is_some();
        (room, if is_document { Keep::Start } else { Keep::End })
    } else {
        return None;
    };
    Some(Cut { tokens: tokens.max(1), keep })
}

/// The longest input that leaves room for its answer.
pub fn input_room(model: &ModelInfo, longest: Longest) -> usize {
    let Limits { max_input_tokens, max_total_tokens, .. } = model.limits;
    let modest = ROOM_AFTER_CUT.min(max_total_tokens / 4);
    let answer = match longest {
        Longest::Asked(new) => new,
        Longest::UpTo(new) => new.min(modest),
        Longest::Total { .. } => 1,
    };
    max_input_tokens.min(max_total_tokens.saturating_sub(answer))
}

/// Sets the lengths of a job that has its input.
pub fn fit(
    model: &ModelInfo,
    job: &mut Job,
    lengths: &Lengths,
    notices: &mut Notices,
) -> Result<(), Error> {
    let limits = &model.limits;
    let input = if model.is_encoder_decoder { job.source.len() } else { job.prompt.len() };
    let room = limits.max_output_tokens.min(limits.max_total_tokens.saturating_sub(input));
    let start = job.prompt.len();
    let wanted = match lengths.longest {
        Longest::Asked(new) if new > room => return Err(no_room(model, input, new, room)),
        Longest::Asked(new) | Longest::UpTo(new) => new,
        Longest::Total { length, .. } if length > start => length - start,
        // TGI answers this, having ignored `max_length`.
        Longest::Total { .. } if model.settings.ignores_as_tgi() => {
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
        while job.max_new_tokens > 1 && job.most_pages() > model.bounds.capacity.pages {
            job.max_new_tokens -= job.max_new_tokens.div_ceil(16);
        }
    }
    if matches!(lengths.longest, Longest::Total { asked: true, .. }) && job.max_new_tokens < wanted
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

fn no_room(model: &ModelInfo, input: usize, new: usize, room: usize) -> Error {
    let error = if input.saturating_add(new) > model.limits.max_total_tokens {
        over_total(model, Count::Exactly(input), new)
    } else {
        over_output(model, new)
    };
    error.fix(format!("Lower `max_new_tokens` to {room}, or shorten the input."))
}

fn over_output(model: &ModelInfo, new: usize) -> Error {
    let most = model.limits.max_output_tokens;
    Error::invalid(format!("`max_new_tokens` must be <= {most}. Given: {new}"))
}

fn over_total(model: &ModelInfo, input: Count, new: usize) -> Error {
    Error::invalid(format!(
        "`inputs` tokens + `max_new_tokens` must be <= {}. \
         Given: {input} `inputs` tokens and {new} `max_new_tokens`",
        model.limits.max_total_tokens
    ))
}

/// The refusal of an input that is over the limit.
pub fn too_long(model: &ModelInfo, input: Count, lengths: &Lengths, dialect: Dialect) -> Error {
    let Limits { max_input_tokens, max_total_tokens, .. } = model.limits;
    let error = match lengths.longest {
        Longest::Asked(new)
            if dialect == Dialect::Tgi
                && input.at_least().saturating_add(new) > max_total_tokens =>
        {
            over_total(model, input, new)
        }
        _ => Error::invalid(format!(
            "`inputs` must have less than {max_input_tokens} tokens. Given: {input}"
        )),
    };
    let chunk = if model.task.can_chunk() { ", or \"chunk\" to work in pieces" } else { "" };
    error.fix(format!(
        "Send at most {max_input_tokens} tokens, or set one of the parameters `truncation` \
         (true), `truncate` (how many of the last tokens to keep) and `long_input` \
         (\"truncate\"{chunk})."
    ))
}
