//! A request for text, and its parameters once they are checked and merged with the model's defaults.

use std::sync::Arc;
use std::time::Duration;

use engine::{Beams, EarlyStopping, FrequencyPenalty, Job, MAX_END_TOKENS, Rules, Sampling, Scope};
use store::Major;

use super::check::check;
use super::length::{Lengths, lengths, truncates_unasked};
use super::turn::Turn;
use crate::adapters::Adapter;
use crate::budget::Lease;
use crate::error::Error;
use crate::input::{Input, Inputs, Notices};
use crate::list::is_bulk;
use crate::model::ModelInfo;
use crate::parameters::Parameters;
use crate::parameters::foreign::lacking_searches;
use crate::parameters::value::shorten;
use crate::settings::Dialect;
use crate::task::Task;
use crate::text::grammar::Constraint;
use engine::client::Priority;

/// Below this a draw is all but certain, and dividing by it only invites overflow.
const GREEDY_BELOW: f32 = 1e-3;
/// transformers' `top_k` when nothing sets it.
const LIBRARY_TOP_K: i64 = 50;

/// A request for text. [`resolve`] checks it before anything reaches the engine.
#[derive(Clone, Debug)]
pub struct Generate {
    pub inputs: Inputs<Input>,
    pub parameters: Parameters,
    /// OpenAI's routes take [`Dialect::Tgi`], with `do_sample` set.
    pub dialect: Dialect,
    /// Whether the text ends with the stop string (both containers) or before it (OpenAI).
    pub keep_stop: bool,
    /// Whether OpenAI's limits apply in place of TGI's.
    pub openai: bool,
    /// Whether no token is wanted, as when a prompt is only scored. Not for a stream.
    pub prompt_only: bool,
    /// Whether each answer carries its input, for the protocol to repeat.
    pub echo: bool,
}

impl Generate {
    pub fn new(dialect: Dialect, inputs: Inputs<Input>, parameters: Parameters) -> Self {
        Self {
            inputs,
            parameters,
            dialect,
            keep_stop: true,
            openai: false,
            prompt_only: false,
            echo: false,
        }
    }
}

/// What is the same for every input of a request.
#[derive(Clone)]
pub struct Options {
    pub dialect: Dialect,
    /// The request's parameters, over the model's defaults.
    pub parameters: Parameters,
    /// The job that every input gets, without the input, the lengths and the seed.
    pub job: Job,
    pub adapter: Option<Arc<Adapter>>,
    pub lengths: Lengths,
    /// The token that says what language the input is in, if not the tokenizer's usual one.
    pub language: Option<u32>,
    /// How many jobs each input takes.
    pub draws: usize,
    /// Sequences returned for each input.
    pub returned: usize,
    pub keep_stop: bool,
    pub prompt_only: bool,
    pub clean_up: bool,
    pub max_time: Option<Duration>,
    /// The compiled grammar, which [`resolve`] leaves to its caller.
    pub constraint: Option<Constraint>,
    /// For chats with tools or reasoning. Then each prompt has its own grammar.
    pub turn: Option<Arc<Turn>>,
    pub priority: Priority,
    /// All that the request holds is in siblings of this.
    pub lease: Arc<Lease>,
    pub long_input_turn: Arc<tokio::sync::Mutex<()>>,
}

/// Checks a request against what the model can do. It takes the request's parameters.
pub fn resolve(
    model: &ModelInfo,
    request: &mut Generate,
    turn: Option<Arc<Turn>>,
    lease: Lease,
    priority: Priority,
    notices: &mut Notices,
) -> Result<Options, Error> {
    let dialect = request.dialect;
    let mut asked = std::mem::take(&mut request.parameters);
    if request.prompt_only {
        // Every job of the engine's ends with a token, which is then dropped.
        asked.max_new_tokens = Some(1);
    }
    let is_constrained =
        asked.grammar.is_some() || turn.as_ref().is_some_and(|it| it.protocol.needs_grammar());
    check(model, &asked, request.openai)?;
    if is_constrained && !model.settings.grammar {
        return Err(Error::invalid("grammar is not supported")
            .fix("The server was started with --disable-grammar-support."));
    }
    let is_text = |input| matches!(input, &Input::Text(_));
    if dialect == Dialect::Toolkit && request.inputs.items.iter().all(is_text) {
        asked.truncation = asked.truncation.or(Some(truncates_unasked(model, &asked)));
    }
    let mut p = asked.clone().or(&defaults_for(model, &asked, dialect, is_constrained));

    let source_language = language(model, "src_lang", &p.src_lang, notices)?;
    let target = language(model, "tgt_lang", &p.tgt_lang, notices)?;
    p.forced_bos_token_id = target.or(p.forced_bos_token_id);
    check_target_language(model, &p)?;
    let sampling = sampling(&p, dialect);
    let beams = beams(&p);
    let (draws, returned) = counts(&p, dialect, sampling.is_some(), beams.is_some())?;
    check_search(&asked, &p, dialect, model.settings.ignores_as_tgi(), notices)?;
    let end_tokens = end_tokens(model, &p)?;
    let adapter = model.adapters.choose(p.adapter_id.as_deref())?;
    let salt = p.cache_salt.take().map(|salt| model.adapters.hash_salt(&salt));
    let job = Job {
        rules: rules(model, &p, &end_tokens),
        end_tokens,
        sampling,
        beams,
        alternatives: p.top_n_tokens.unwrap_or(0),
        score_prompt: p.decoder_input_details == Some(true),
        masked: is_constrained,
        scope: Scope { adapter: None, salt },
        ..Job::default()
    };
    // Tidying spaces could take the text out of its grammar, or change a call's arguments.
    let tidy = model.task == Task::TextGeneration
        && dialect == Dialect::Toolkit
        && model.tokenizer.cleans_up_generated_text();
    let lengths = lengths(model, &asked, &p, dialect)?;
    let is_bulk = is_bulk(request.inputs.items.len() * draws, lengths.longest.new_tokens());
    Ok(Options {
        dialect,
        language: source_language,
        lengths,
        clean_up: !job.masked && turn.is_none() && p.clean_up_tokenization_spaces.unwrap_or(tidy),
        max_time: p
            .max_time
            .filter(|_| beams.is_none())
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        priority: if is_bulk { Priority::Bulk } else { priority },
        lease: Arc::new(lease),
        long_input_turn: Arc::default(),
        keep_stop: request.keep_stop,
        prompt_only: request.prompt_only,
        parameters: p,
        job,
        adapter,
        draws,
        returned,
        constraint: None,
        turn,
    })
}

/// The model's defaults, less those that would defeat what the request asks for.
fn defaults_for(
    model: &ModelInfo,
    asked: &Parameters,
    dialect: Dialect,
    constrained: bool,
) -> Parameters {
    let mut defaults = model.defaults.of(dialect).clone();
    if constrained || asked.top_n_tokens > Some(0) || asked.best_of > Some(1) {
        defaults.num_beams = None;
    }
    if constrained {
        defaults.min_length = None;
        defaults.min_new_tokens = None;
        defaults.no_repeat_ngram_size = None;
        defaults.forced_eos_token_id = None;
    }
    defaults
}

/// The token of a language, for a model that has such tokens.
fn language(
    model: &ModelInfo,
    name: &str,
    code: &Option<String>,
    notices: &mut Notices,
) -> Result<Option<u32>, Error> {
    let (Some(code), tokenizer) = (code, &model.tokenizer) else { return Ok(None) };
    let codes: Vec<_> = tokenizer.languages().collect();
    if codes.is_empty() {
        notices.ignored(name, "the task or `prefix` selects this model's languages");
    } else if !codes.contains(&code.as_str()) {
        let (codes, code) = (codes.join(", "), shorten(code));
        return Err(Error::invalid(format!("`{name}` must be one of {codes}. Given: {code:?}")));
    }
    Ok(tokenizer.language_id(code))
}

/// A model of many languages that is told none would translate into any of them.
fn check_target_language(model: &ModelInfo, p: &Parameters) -> Result<(), Error> {
    let tokenizer = &model.tokenizer;
    let is_start = |code| tokenizer.language_id(code) == p.decoder_start_token_id;
    let is_told =
        p.forced_bos_token_id.is_some() || !matches!(model.task, Task::Translation { .. });
    match tokenizer.languages().next() {
        Some(code) if !is_told && !tokenizer.languages().any(is_start) => {
            Err(Error::invalid(format!("translating needs a `tgt_lang`, such as {code}")))
        }
        _ => Ok(()),
    }
}

/// The pipelines turn `stop_sequence` into end tokens: all its tokens, or only the first.
fn end_tokens(model: &ModelInfo, p: &Parameters) -> Result<Vec<u32>, Error> {
    let Some(phrase) = p.stop_sequence.as_ref().filter(|phrase| !phrase.is_empty()) else {
        return Ok(p.eos_token_id.clone().unwrap_or_default());
    };
    let mut tokens = model.tokenizer.ids(phrase)?;
    if model.task != Task::TextGeneration {
        tokens.truncate(1);
    }
    if !(1..=MAX_END_TOKENS).contains(&tokens.len()) {
        return Err(Error::invalid(format!(
            "`stop_sequence` must have from 1 to {MAX_END_TOKENS} tokens. Given: {}",
            tokens.len()
        ))
        .fix("Use `stop`, which matches the whole string."));
    }
    Ok(tokens)
}

/// A job that searches and stops as these parameters say, with no input yet.
pub fn search(model: &ModelInfo, p: &Parameters) -> Job {
    let end_tokens = p.eos_token_id.clone().unwrap_or_default();
    let (sampling, rules) = (sampling(p, Dialect::Toolkit), rules(model, p, &end_tokens));
    Job { sampling, beams: beams(p), rules, end_tokens, ..Job::default() }
}

fn sampling(p: &Parameters, dialect: Dialect) -> Option<Sampling> {
    let neutral = Sampling::default();
    let top_k = p.top_k.unwrap_or(if dialect == Dialect::Toolkit { LIBRARY_TOP_K } else { 0 });
    let cutoff = |share: Option<f32>| share.filter(|&share| share < 1.0).unwrap_or(0.0);
    let sampling = Sampling {
        temperature: p.temperature.unwrap_or(neutral.temperature),
        top_k: u32::try_from(top_k).unwrap_or(0),
        top_p: p.top_p.unwrap_or(neutral.top_p),
        min_p: p.min_p.unwrap_or(neutral.min_p),
        typical_p: p.typical_p.unwrap_or(neutral.typical_p),
        epsilon_cutoff: cutoff(p.epsilon_cutoff),
        eta_cutoff: cutoff(p.eta_cutoff),
        ..neutral
    };
    let on = p.do_sample == Some(true) || (dialect == Dialect::Tgi && sampling != neutral);
    (on && sampling.temperature >= GREEDY_BELOW).then_some(sampling)
}

fn beams(p: &Parameters) -> Option<Beams> {
    Some(Beams {
        width: p.num_beams.filter(|&width| width > 1)?,
        returned: p.num_return_sequences.unwrap_or(1),
        length_penalty: p.length_penalty.unwrap_or(1.0),
        early_stopping: p.early_stopping.unwrap_or(EarlyStopping::Heuristic),
    })
}

/// How many jobs each input takes, and how many sequences it returns.
fn counts(
    p: &Parameters,
    dialect: Dialect,
    samples: bool,
    searches: bool,
) -> Result<(usize, usize), Error> {
    let returned = p.num_return_sequences.unwrap_or(1).max(1);
    let best_of = p.best_of.unwrap_or(1);
    if best_of > 1 && searches {
        return Err(engine::Refusal::NotWithBeams("`best_of`").into());
    }
    if best_of > 1 && !samples {
        return Err(Error::invalid("you must use sampling when `best_of` is > 1")
            .fix("Set `do_sample`, with a `temperature` above 0."));
    }
    if best_of > 1 && best_of < returned {
        return Err(Error::invalid(format!(
            "`best_of` must be at least `num_return_sequences`, {returned}. Given: {best_of}"
        )));
    }
    // TGI answers such a request, having ignored the count, and so must its dialect.
    let refused = dialect == Dialect::Toolkit && p.do_sample != Some(true);
    if returned > 1 && !searches && refused {
        return Err(Error::invalid(format!(
            "greedy search gives one sequence, but `num_return_sequences` is {returned}"
        ))
        .fix(format!("Set `do_sample`, or `num_beams` to at least {returned}.")));
    }
    Ok((if searches { 1 } else { returned.max(best_of) }, returned))
}

/// Refuses the kinds of search that the engine lacks, where transformers would have used them,
/// and names the parameters that the chosen kind has no use for.
fn check_search(
    asked: &Parameters,
    p: &Parameters,
    dialect: Dialect,
    ignores_as_tgi: bool,
    notices: &mut Notices,
) -> Result<(), Error> {
    if let Some(search) = lacking_searches(asked, p).find(|it| it.applies && !ignores_as_tgi) {
        return Err(Error::unsupported(search.parameter, search.name));
    }
    for search in lacking_searches(p, p) {
        notices.ignored(search.parameter, &format!("{} is not supported", search.name));
    }
    if p.num_beams > Some(1) && asked.max_time.is_some() {
        if dialect == Dialect::Tgi && !ignores_as_tgi {
            return Err(engine::Refusal::NotWithBeams("`max_time`").into());
        }
        notices.ignored("max_time", "a beam search has no result until it ends");
    }
    let tuned = asked.temperature.is_some_and(|t| t >= GREEDY_BELOW && t != 1.0)
        || asked.top_k > Some(1)
        || asked.top_p.or(asked.typical_p).is_some_and(|share| share < 1.0);
    if tuned && dialect == Dialect::Toolkit && p.do_sample.is_none() {
        notices.push("sampling options were ignored: `do_sample` is not set");
    }
    Ok(())
}

fn rules(model: &ModelInfo, p: &Parameters, end_tokens: &[u32]) -> Rules {
    let factor = |factor: Option<f32>| factor.filter(|&factor| factor != 1.0);
    let mut sequence_bias = p.sequence_bias.clone().unwrap_or_default();
    sequence_bias.extend(p.logit_bias.iter().flatten().map(|(&token, &bias)| (vec![token], bias)));
    let mut bad_words = p.bad_words_ids.clone().unwrap_or_default();
    // transformers never lets an end token be a bad word.
    bad_words.retain(|word| !matches!(word[..], [token] if end_tokens.contains(&token)));
    Rules {
        watermark: (p.watermark == Some(true)).then_some(model.settings.watermark),
        sequence_bias,
        encoder_repetition_penalty: factor(p.encoder_repetition_penalty),
        penalizes_every_beam: model.defaults.saved_by == Major::Five,
        repetition_penalty: factor(p.repetition_penalty),
        frequency_penalty: p.frequency_penalty.filter(|&penalty| {
            !matches!(penalty, FrequencyPenalty::Share(0.0) | FrequencyPenalty::Count(0.0))
        }),
        presence_penalty: p.presence_penalty.filter(|&penalty| penalty != 0.0),
        no_repeat_ngram_size: p.no_repeat_ngram_size.unwrap_or(0),
        encoder_no_repeat_ngram_size: p.encoder_no_repeat_ngram_size.unwrap_or(0),
        bad_words,
        forced_second: p.forced_bos_token_id,
        forced_last: p.forced_eos_token_id,
        exponential_decay_length_penalty: p.exponential_decay_length_penalty,
        suppress_tokens: p.suppress_tokens.clone().unwrap_or_default(),
        begin_suppress_tokens: p.begin_suppress_tokens.clone().unwrap_or_default(),
        renormalize_logits: p.renormalize_logits == Some(true),
        timestamps: None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::budget::Budget;

    fn resolved(name: &str, dialect: Dialect, given: Value) -> Result<Options, Error> {
        let mut parameters = Parameters::default();
        for (name, value) in given.as_object().unwrap() {
            parameters.set(name, value)?;
        }
        let model = crate::model::tests::without_engine(name, None);
        let mut request = Generate::new(dialect, Inputs::one(Input::Text("a".into())), parameters);
        resolve(
            &model,
            &mut request,
            None,
            Budget::new(0).lease(),
            Priority::Interactive,
            &mut Notices::default(),
        )
    }

    #[test]
    fn a_sampling_option_samples_only_in_tgis_dialect() {
        let samples = |dialect| {
            resolved("tiny/t5", dialect, json!({"top_p": 0.5})).unwrap().job.sampling.is_some()
        };
        assert!(samples(Dialect::Tgi) && !samples(Dialect::Toolkit));
    }

    #[test]
    fn what_the_model_cannot_do_is_refused() {
        for (model, given, problem) in [
            ("tiny/t5", json!({"logit_bias": {"999999": 1}}), "999999"),
            ("tiny/t5", json!({"long_input": "chunk"}), "the task is text2text-generation"),
            ("tiny/t5", json!({"num_beams": 0}), "`num_beams` must be from 1"),
            ("tasks/bert-qa", json!({}), "generates no text"),
        ] {
            let error = resolved(model, Dialect::Toolkit, given).err().unwrap();
            assert!(error.problem.contains(problem), "{error}");
        }
    }
}
