//! Checks a request's own parameters against the settings and the model. Where TGI has a text for a rule, it is used exactly.

use crate::error::Error;
use crate::input::{LongInput, MAX_SEQUENCES};
use crate::model::ModelInfo;
use crate::parameters::{Parameters, rule};

/// Refuses a count over a limit that the operator sets with `flag`.
fn limit(given: usize, most: usize, text: &str, flag: &str) -> Result<(), Error> {
    if given <= most {
        return Ok(());
    }
    Err(Error::invalid(format!("{text}. Given: {given}"))
        .fix(format!("Lower it, or start the server with a higher {flag}.")))
}

pub fn check(model: &ModelInfo, parameters: &Parameters, openai: bool) -> Result<(), Error> {
    model.check_generates()?;
    parameters.check_ranges()?;
    check_limits(model, parameters, openai)?;
    check_features(model, parameters)
}

fn check_limits(model: &ModelInfo, p: &Parameters, openai: bool) -> Result<(), Error> {
    let settings = &model.settings;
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

    let most = model.limits.max_input_tokens;
    match p.truncate.filter(|tokens| !(1..=most).contains(tokens)) {
        Some(given) => Err(Error::invalid(format!(
            "`truncate` must be strictly positive and less than {most}. Given: {given}"
        ))),
        None => Ok(()),
    }
}

fn check_features(model: &ModelInfo, p: &Parameters) -> Result<(), Error> {
    let vocabulary = model.bounds.capacity.vocabulary;
    let lone =
        [("bos_token_id", p.bos_token_id), ("decoder_start_token_id", p.decoder_start_token_id)];
    let biased = p.logit_bias.as_ref().and_then(|biases| biases.keys().max().copied());
    let stopping = p.stop_token_ids.iter().flatten().max().copied();
    let highest = [("logit_bias", biased), ("stop_token_ids", stopping)];
    for (field, token) in lone.into_iter().chain(highest) {
        if let Some(token) = token.filter(|&token| token as usize >= vocabulary) {
            return Err(engine::Refusal::UnknownToken { field, token, vocabulary }.into());
        }
    }
    if p.long_input == Some(LongInput::Chunk) && !model.task.can_chunk() {
        let task = &model.task;
        return Err(Error::invalid(format!(
            "`long_input` \"chunk\" is for summarization and translation, but the \
             task is {task}"
        ))
        .fix("Use \"truncate\", or start the server with one of those as --task (HF_TASK)."));
    }
    let is_hole = |how: &str| how == "hole";
    let how = p.handle_long_generation.as_deref().map(crate::parameters::value::shorten);
    how.map_or(Ok(()), |how| rule(is_hole, "\"hole\"")("handle_long_generation", &how))
}
