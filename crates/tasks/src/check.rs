//! The ranges of a request's own parameters. Where TGI has a text for a rule, it is used exactly.

use std::fmt::Display;

use engine::{FrequencyPenalty, MAX_BEAMS};

use crate::error::Error;
use crate::parameters::Parameters;
use crate::request::{LongInput, MAX_SEQUENCES};
use crate::service::Service;

/// The longest `prefix`, stop string or `stop_sequence`.
const MAX_PHRASE_BYTES: usize = 8192;
const MAX_STOP_TOKENS: usize = 256;

/// Refuses a value that is set and not `valid`.
fn rule<T: Copy + Display>(
    name: &str,
    value: Option<T>,
    valid: impl Fn(T) -> bool,
    must_be: &str,
) -> Result<(), Error> {
    match value.filter(|&value| !valid(value)) {
        Some(value) => Err(Error::invalid(format!("`{name}` must be {must_be}"))
            .fix(format!("It is {value}; change it or leave it out."))),
        None => Ok(()),
    }
}

/// Refuses a count over a limit that the operator sets with `flag`.
fn limit(given: usize, most: usize, text: &str, flag: &str) -> Result<(), Error> {
    if given <= most {
        return Ok(());
    }
    Err(Error::invalid(format!("{text}. Given: {given}"))
        .fix(format!("Lower it, or start the server with a higher {flag}.")))
}

impl Service {
    pub(crate) fn check(&self, parameters: &Parameters, openai: bool) -> Result<(), Error> {
        self.check_generates()?;
        check_ranges(parameters)?;
        self.check_limits(parameters, openai)?;
        self.check_features(parameters)
    }

    pub(crate) fn check_count(&self, inputs: usize) -> Result<(), Error> {
        let most = self.settings().max_inputs;
        if inputs <= most {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "`inputs` must be a list of at most {most} items. Given: {inputs}"
        ))
        .fix("Send it as several requests."))
    }

    fn check_limits(&self, p: &Parameters, openai: bool) -> Result<(), Error> {
        let settings = self.settings();
        let (best_of, most) = (p.best_of.unwrap_or(1), settings.max_best_of.min(MAX_SEQUENCES));
        if best_of != 1 && most == 1 {
            return Err(Error::invalid("`best_of` != 1 is not allowed for this endpoint")
                .fix("Leave it out, or start the server with a higher --max-best-of."));
        }
        let text = format!("`best_of` must be > 0 and <= {most}");
        if best_of == 0 {
            return Err(Error::invalid(format!("{text}. Given: 0")));
        }
        limit(best_of, most.max(1), &text, "--max-best-of")?;

        let most = settings.most_stops(openai);
        let text = format!("`stop` supports up to {most} stop sequences");
        limit(p.stop.as_ref().map_or(0, Vec::len), most, &text, "--max-stop-sequences")?;

        let most = settings.most_top_tokens(openai);
        let text = format!("`top_n_tokens` must be >= 0 and <= {most}");
        limit(p.top_n_tokens.unwrap_or(0), most, &text, "--max-top-n-tokens")?;

        let most = self.limits().max_input_tokens;
        match p.truncate.filter(|tokens| !(1..=most).contains(tokens)) {
            Some(given) => Err(Error::invalid(format!(
                "`truncate` must be strictly positive and less than {most}. Given: {given}"
            ))),
            None => Ok(()),
        }
    }

    fn check_features(&self, p: &Parameters) -> Result<(), Error> {
        let vocabulary = self.bounds().capacity.vocabulary;
        let lone = [
            ("bos_token_id", p.bos_token_id),
            ("decoder_start_token_id", p.decoder_start_token_id),
        ];
        let biased = p.logit_bias.as_ref().and_then(|biases| biases.keys().max().copied());
        let stopping = p.stop_token_ids.iter().flatten().max().copied();
        let highest = [("logit_bias", biased), ("stop_token_ids", stopping)];
        for (field, token) in lone.into_iter().chain(highest) {
            if let Some(token) = token.filter(|&token| token as usize >= vocabulary) {
                return Err(engine::Refusal::UnknownToken { field, token, vocabulary }.into());
            }
        }
        if p.grammar.is_some() && !self.settings().grammar {
            return Err(Error::invalid("grammar is not supported")
                .fix("The server was started with --disable-grammar-support."));
        }
        if p.long_input == Some(LongInput::Chunk) && !self.task().can_chunk() {
            let task = self.task();
            return Err(Error::invalid(format!(
                "`long_input` \"chunk\" is for summarization and translation, but the \
                 task is {task}"
            ))
            .fix("Use \"truncate\", or start the server with one of those as --task (HF_TASK)."));
        }
        let is_hole = |how: &str| how == "hole";
        let how = p.handle_long_generation.as_deref().map(crate::json::shorten);
        rule("handle_long_generation", how, is_hole, "\"hole\"")
    }
}

/// The rules that depend on neither the model nor the settings.
pub(crate) fn check_ranges(parameters: &Parameters) -> Result<(), Error> {
    check_numbers(parameters)?;
    check_phrases(parameters)
}

/// TGI's texts leave out the ends of some ranges, which are harmless and so are answered.
fn check_numbers(p: &Parameters) -> Result<(), Error> {
    const POSITIVE: &str = "strictly positive";
    let is_share = |share: f32| (0.0..=1.0).contains(&share);
    let is_penalty = |penalty: f32| (-2.0..=2.0).contains(&penalty);
    let frequency = p.frequency_penalty.map(|penalty| match penalty {
        FrequencyPenalty::Share(amount) | FrequencyPenalty::Count(amount) => amount,
    });
    rule("temperature", p.temperature, |t| t >= 0.0, POSITIVE)?;
    rule("repetition_penalty", p.repetition_penalty, |r| r > 0.0, POSITIVE)?;
    rule("encoder_repetition_penalty", p.encoder_repetition_penalty, |r| r > 0.0, POSITIVE)?;
    rule("frequency_penalty", frequency, is_penalty, ">= -2.0 and <= 2.0")?;
    rule("presence_penalty", p.presence_penalty, is_penalty, ">= -2.0 and <= 2.0")?;
    rule("top_p", p.top_p, is_share, "> 0.0 and < 1.0")?;
    rule("typical_p", p.typical_p, |t| t > 0.0 && t <= 1.0, "> 0.0 and < 1.0")?;
    rule("min_p", p.min_p, is_share, "from 0 to 1")?;
    rule("epsilon_cutoff", p.epsilon_cutoff, is_share, "from 0 to 1")?;
    rule("eta_cutoff", p.eta_cutoff, is_share, "from 0 to 1")?;
    rule("top_k", p.top_k, |k| k >= 0, POSITIVE)?;
    rule("max_new_tokens", p.max_new_tokens, |n| n > 0, POSITIVE)?;
    rule("max_time", p.max_time, |seconds| seconds > 0.0, POSITIVE)?;
    let stop_tokens = p.stop_token_ids.as_ref().map(Vec::len);
    let range = format!("a list of at most {MAX_STOP_TOKENS} ids");
    rule("stop_token_ids", stop_tokens, |count| count <= MAX_STOP_TOKENS, &range)?;
    let range = format!("from 1 to {MAX_BEAMS}");
    rule("num_beams", p.num_beams, |n| (1..=MAX_BEAMS).contains(&n), &range)?;
    let is_count = |n| (1..=MAX_SEQUENCES).contains(&n);
    let range = format!("from 1 to {MAX_SEQUENCES}");
    rule("num_return_sequences", p.num_return_sequences, is_count, &range)
}

fn check_phrases(p: &Parameters) -> Result<(), Error> {
    let stops = p.stop.iter().flatten().map(|stop| ("stop", stop));
    let prefix = p.prefix.iter().map(|prefix| ("prefix", prefix));
    let end = p.stop_sequence.iter().map(|end| ("stop_sequence", end));
    match stops.chain(prefix).chain(end).find(|(_, text)| text.len() > MAX_PHRASE_BYTES) {
        Some((name, text)) => Err(Error::invalid(format!(
            "`{name}` must have at most {MAX_PHRASE_BYTES} bytes. Given: {}",
            text.len()
        ))),
        None => Ok(()),
    }
}
