//! `choices`: the answer is the likeliest of some whole texts, and each gets a score.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use engine::client::Delivery;
use engine::{Event as Report, MAX_RULE_TOKENS};

use super::options::{Generate, Options};
use super::prompt::Prompt;
use super::sequence::{Emitter, spelled};
use crate::answer::{Choice, Finish, Output, Reason, Sequence, Summary, Usage};
use crate::chat::{Delta, Message};
use crate::cost;
use crate::error::Error;
use crate::input::{Input, Notices};
use crate::model::ModelInfo;
use crate::parameters::Parameters;
use crate::service::Service;
use crate::settings::Dialect;

/// Leaves in a request that has `choices` only the parameters that bear on them, and gives each
/// one's tokens.
pub async fn prepare(
    service: &Service,
    request: &mut Generate,
    notices: &mut Notices,
) -> Result<Option<engine::Choices>, Error> {
    let Some(texts) = request.parameters.choices.clone() else { return Ok(None) };
    service.model.check_generates()?;
    if !service.model.tokenizer.encodes_answers() {
        let problem =
            "`choices` are not supported for a model whose answers have a tokenizer of their own";
        return Err(Error::invalid(problem).fix("Leave them out, or use another model."));
    }
    let p = &mut request.parameters;
    p.check_ranges()?;
    refuse_others(p, request.prompt_only)?;
    drop_idle(p, notices);
    let is_chat = request.inputs.items.iter().any(|input| matches!(input, Input::Chat(_)));
    let (before, end) = frame(&service.model, p, request.dialect, is_chat)?;
    let bytes = texts.iter().map(String::len).sum();
    let spell = move |model: &ModelInfo| {
        let ids = |text: &String| Ok([&before[..], &model.tokenizer.ids(text)?, &[end]].concat());
        texts.iter().map(ids).collect::<Result<Vec<_>, Error>>()
    };
    let tokens = service.work_on(bytes, spell).await?;
    check(&service.model, &tokens, notices)?;
    p.max_new_tokens = tokens.iter().map(Vec::len).max();
    Ok(Some(engine::Choices { tokens, width: 1 }))
}

fn refuse_others(p: &Parameters, prompt_only: bool) -> Result<(), Error> {
    let others = [
        ("`grammar` or `response_format`", p.grammar.is_some()),
        ("`tools`", p.tools.is_some()),
        ("`num_return_sequences` or `n`", p.num_return_sequences > Some(1)),
        ("`best_of`", p.best_of > Some(1)),
        ("`top_n_tokens` or `top_logprobs`", p.top_n_tokens > Some(0)),
        ("the prompt's scores", p.decoder_input_details == Some(true) || prompt_only),
    ];
    match others.into_iter().find(|&(_, is_asked)| is_asked) {
        Some((other, _)) => {
            Err(Error::invalid(format!("`choices` cannot be combined with {other}"))
                .fix("Send one of them."))
        }
        None => Ok(()),
    }
}

/// Unsets all that is about searching, and overrides the model's own search.
fn drop_idle(p: &mut Parameters, notices: &mut Notices) {
    macro_rules! drop_all {
        ($($name:ident)*) => {
            $(if p.$name.take().is_some() {
                notices.ignored(stringify!($name), "`choices` are scored whole, as they are");
            })*
        };
    }
    // Clients send these unasked.
    p.stop.take_if(|stops| stops.is_empty());
    p.watermark.take_if(|is_on| !*is_on);
    drop_all!(
        max_new_tokens max_length min_new_tokens min_length max_time stop stop_token_ids stop_sequence
        temperature top_k top_p min_p typical_p epsilon_cutoff eta_cutoff
        num_beams length_penalty early_stopping num_beam_groups diversity_penalty penalty_alpha
        watermark repetition_penalty encoder_repetition_penalty frequency_penalty presence_penalty
        no_repeat_ngram_size encoder_no_repeat_ngram_size exponential_decay_length_penalty
        bad_words_ids sequence_bias logit_bias suppress_tokens begin_suppress_tokens forced_eos_token_id
    );
    p.do_sample = Some(false);
    p.num_beams = Some(1);
    p.num_return_sequences = Some(1);
}

/// The tokens that the model's own answers have before their text, and the one after it.
fn frame(
    model: &ModelInfo,
    p: &Parameters,
    dialect: Dialect,
    is_chat: bool,
) -> Result<(Vec<u32>, u32), Error> {
    let tokenizer = &model.tokenizer;
    let defaults = model.defaults.of(dialect);
    let language = p.tgt_lang.as_ref().and_then(|code| tokenizer.language_id(code));
    let before = match language.or(p.forced_bos_token_id).or(defaults.forced_bos_token_id) {
        _ if !model.is_encoder_decoder => Vec::new(),
        Some(forced) => vec![forced],
        None => tokenizer.frame(true).0.to_vec(),
    };
    let asked = p.eos_token_id.iter().flatten().copied();
    let own = tokenizer.eos_token_id().into_iter();
    let mut ends = own.chain(defaults.eos_token_id.iter().flatten().copied());
    // Gemma's turns, for one, do not end with its tokenizer's end token.
    let ends_turns = |&id: &u32| {
        let (token, template) = (tokenizer.id_to_token(id), tokenizer.chat_template());
        is_chat && token.zip(template).is_some_and(|(token, it)| it.mentions(&token))
    };
    let end = asked.chain(ends.clone().find(ends_turns)).next().or(ends.next());
    let lack = || Error::invalid("`choices` need an end token, and the model has none");
    Ok((before, end.ok_or_else(|| lack().fix("Send `eos_token_id`."))?))
}

fn check(model: &ModelInfo, choices: &[Vec<u32>], notices: &mut Notices) -> Result<(), Error> {
    let count: usize = choices.iter().map(Vec::len).sum();
    if count > MAX_RULE_TOKENS {
        let problem = format!("`choices` must have at most {MAX_RULE_TOKENS} tokens in all");
        return Err(Error::invalid(format!("{problem}. Given: {count}")).fix("Shorten them."));
    }
    let unknown = model.tokenizer.named("unk_token");
    let mut seen = HashMap::new();
    for (index, tokens) in choices.iter().enumerate() {
        if let Some(first) = seen.insert(tokens, index) {
            let problem = format!("choices {first} and {index} are the same tokens to this model");
            return Err(Error::invalid(problem).fix("Remove or reword one."));
        }
        if tokens[..tokens.len() - 1].iter().any(|&token| Some(token) == unknown) {
            notices.push(format!("choice {index} has characters that the model does not know"));
        }
    }
    Ok(())
}

/// Scores the choices after one prompt. The output's usage has only the times.
pub async fn run(
    service: &Service,
    options: &Options,
    prompt: Prompt,
    emitter: Option<Emitter<'_>>,
) -> Result<Output, Error> {
    let began = Instant::now();
    let texts = options.parameters.choices.as_deref().unwrap_or_default();
    let length = prompt.input_tokens();
    let mut lease = options.lease.sibling();
    let written: usize = texts.iter().map(|text| cost::result(text.len())).sum();
    lease.extend(cost::job(&options.job, length) + written)?;
    let job = || {
        let mut job = prompt.job(options, 0);
        service.model.bounds.widen(&mut job);
        job
    };
    let lora = options.adapter.as_ref().map(|adapter| &adapter.lora);
    let mut ticket =
        service.engine.submit(options.priority, length, Delivery::AtTheEnd, lora, job).await?;
    let mut started = began;
    let mut scored = vec![Vec::new(); texts.len()];
    let mut index = 0;
    while index < texts.len() {
        match ticket.next().await? {
            Report::Started => started = Instant::now(),
            report @ Report::Token { token, logprob } => {
                lease.extend(cost::kept(
                    &report,
                    options.parameters.details == Some(true),
                    false,
                ))?;
                scored[index].push(spelled(&service.model, token, logprob));
            }
            Report::Finished { .. } => index += 1,
            Report::Failed(failure) => return Err(failure.into()),
            _ => {}
        }
    }

    let sums = scored.iter().map(|tokens| tokens.iter().map(|it| f64::from(it.logprob)).sum());
    let mut ranked: Vec<(usize, f64)> = sums.enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (best, most) = ranked[0];
    let total: f64 = ranked.iter().map(|(_, sum)| (sum - most).exp()).sum();
    let choice = |&(index, sum): &(usize, f64)| Choice {
        label: texts[index].clone(),
        score: (sum - most).exp() / total,
    };
    let sequence = Sequence {
        text: texts[best].clone(),
        message: Message::default(),
        tokens: scored.swap_remove(best),
        choices: ranked.iter().map(choice).collect(),
        finish: Finish { reason: Reason::EosToken, is_full: false },
        seed: None,
        _lease: Arc::new(lease),
    };
    emitter.inspect(|emitter| replay(&sequence, *emitter));
    let usage = Usage { queue: started - began, inference: started.elapsed(), ..Usage::default() };
    Ok(Output {
        sequences: vec![sequence],
        prompt_ids: prompt.start,
        summary: Summary { usage, ..Summary::default() },
        ..Output::default()
    })
}

/// Tokens need not spell a choice as it was written, so its text goes out whole with the last.
fn replay(sequence: &Sequence, emitter: Emitter<'_>) {
    for (index, token) in (1..).zip(&sequence.tokens) {
        let ended = (index == sequence.tokens.len()).then_some(sequence);
        let deltas = Vec::from_iter(ended.map(|it| Delta::Content(it.text.clone())));
        emitter.send(index, token.clone(), deltas, ended);
    }
}
