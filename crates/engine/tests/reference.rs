//! The engine against transformers, on the tiny checkpoints that `tools/reference/tiny.py` records,
//! against the libraries that wrote those of `tools/reference/quantized.py`, and against PEFT on the adapters that `tools/reference/lora.py` gives them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use plimsoll_engine::{
    Beams, Command, EarlyStopping, Engine, Event, Facts, Failure, Finish, Float, Fp8, Isa, Job,
    JobId, Options, Quantization, Quantize, Report, Requested, Rules, prepare,
};
use serde::Deserialize;
use store::{Repository, Source};

/// The most that a log-probability may differ from the reference's in float32.
const TOLERANCE: f32 = 2e-4;

#[derive(Deserialize)]
struct Expected {
    scored: Vec<Scored>,
    generated: Vec<Generated>,
}

/// The log-probabilities of a prompt's tokens, and of every token that could follow it.
#[derive(Deserialize)]
struct Scored {
    source: Vec<u32>,
    prompt: Vec<u32>,
    logprobs: Vec<f32>,
    next: Vec<f32>,
}

#[derive(Deserialize)]
struct Generated {
    source: Vec<u32>,
    prompt: Vec<u32>,
    options: GenerateOptions,
    sequences: Vec<Sequence>,
    #[serde(skip)]
    is_of_version_5: bool,
}

/// The arguments of transformers' `generate`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GenerateOptions {
    max_new_tokens: Option<usize>,
    max_length: usize,
    min_new_tokens: Option<usize>,
    min_length: usize,
    eos_token_id: Vec<u32>,
    num_beams: Option<usize>,
    num_return_sequences: usize,
    length_penalty: f64,
    early_stopping: serde_json::Value,
    repetition_penalty: Option<f32>,
    encoder_repetition_penalty: Option<f32>,
    no_repeat_ngram_size: usize,
    encoder_no_repeat_ngram_size: usize,
    bad_words_ids: Vec<Vec<u32>>,
    sequence_bias: Vec<(Vec<u32>, f32)>,
    forced_bos_token_id: Option<u32>,
    forced_eos_token_id: Option<u32>,
    exponential_decay_length_penalty: Option<(usize, f32)>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    renormalize_logits: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct Sequence {
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

/// All that the engine said about a job.
#[derive(Clone, Debug, Default, PartialEq)]
struct Answer {
    prompt_scores: Vec<f32>,
    alternatives: Vec<(u32, f32)>,
    sequences: Vec<(Sequence, Finish)>,
    is_stuck: bool,
}

struct Fixture {
    engine: Engine,
    reports: Receiver<Report>,
    jobs_sent: u64,
    preemptions: usize,
}

impl Scored {
    fn job(&self) -> Job {
        Job {
            source: self.source.clone(),
            prompt: self.prompt.clone(),
            max_new_tokens: 1,
            alternatives: self.next.len(),
            score_prompt: true,
            ..Job::default()
        }
    }

    fn error(&self, answer: &Answer) -> f32 {
        let mut next = answer.alternatives.clone();
        next.sort_by_key(|&(token, _)| token);
        let next: Vec<_> = next.iter().map(|&(_, logprob)| logprob).collect();
        distance(&answer.prompt_scores, &self.logprobs).max(distance(&next, &self.next))
    }
}

impl Generated {
    fn job(&self) -> Job {
        let options = self.options.clone();
        let after_prompt = |length: usize| length.saturating_sub(self.prompt.len());
        Job {
            source: self.source.clone(),
            prompt: self.prompt.clone(),
            max_new_tokens: options.max_new_tokens.unwrap_or(after_prompt(options.max_length)),
            min_new_tokens: options.min_new_tokens.unwrap_or(after_prompt(options.min_length)),
            end_tokens: options.eos_token_id,
            beams: options.num_beams.map(|width| Beams {
                width,
                returned: options.num_return_sequences,
                length_penalty: options.length_penalty,
                early_stopping: match options.early_stopping.as_bool() {
                    Some(true) => EarlyStopping::Eager,
                    Some(false) => EarlyStopping::Heuristic,
                    None => EarlyStopping::Never,
                },
            }),
            rules: Rules {
                sequence_bias: options.sequence_bias,
                encoder_repetition_penalty: options.encoder_repetition_penalty,
                penalizes_every_beam: self.is_of_version_5,
                repetition_penalty: options.repetition_penalty,
                no_repeat_ngram_size: options.no_repeat_ngram_size,
                encoder_no_repeat_ngram_size: options.encoder_no_repeat_ngram_size,
                bad_words: options.bad_words_ids,
                forced_second: options.forced_bos_token_id,
                forced_last: options.forced_eos_token_id,
                exponential_decay_length_penalty: options.exponential_decay_length_penalty,
                suppress_tokens: options.suppress_tokens,
                begin_suppress_tokens: options.begin_suppress_tokens,
                renormalize_logits: options.renormalize_logits,
                ..Rules::default()
            },
            ..Job::default()
        }
    }

    fn is_met_by(&self, answer: &Answer) -> bool {
        let agrees = |((actual, finish), expected): (&(Sequence, Finish), &Sequence)| {
            let ended = self.options.eos_token_id.contains(expected.tokens.last().unwrap());
            actual.tokens == expected.tokens
                && distance(&actual.logprobs, &expected.logprobs) <= TOLERANCE
                && (*finish == Finish::EndToken) == ended
        };
        answer.sequences.len() == self.sequences.len()
            && answer.sequences.iter().zip(&self.sequences).all(agrees)
    }
}

impl Expected {
    fn read(folder: &Path) -> Self {
        let text = fs::read(folder.join("expected.json")).unwrap();
        let mut expected: Self = serde_json::from_slice(&text).unwrap();
        for case in &mut expected.generated {
            case.is_of_version_5 = folder.parent().unwrap().ends_with("tiny-5");
        }
        expected
    }

    fn jobs(&self) -> Vec<Job> {
        let scored = self.scored.iter().map(Scored::job);
        scored.chain(self.generated.iter().map(Generated::job)).collect()
    }
}

impl Fixture {
    fn start(folder: &Path, threads: usize, requested: Requested) -> Self {
        Self::with(folder, Options { threads: Some(threads), requested, ..Options::default() })
    }

    fn with(folder: &Path, options: Options) -> Self {
        let source = Source { model: folder.to_str().unwrap().to_owned(), ..Source::default() };
        let repository = Repository::open(&source).unwrap();
        let facts = Facts::read(&repository).unwrap();
        let options = Options { facts, ..options };
        let blueprint = prepare(repository.config(), &options).unwrap();
        let (sender, reports) = mpsc::channel();
        let listener = move |reports: &[Report]| {
            reports.iter().for_each(|report| drop(sender.send(report.clone())));
        };
        let engine =
            Engine::start(&blueprint, &repository.checkpoint().unwrap(), listener).unwrap();
        Self { engine, reports, jobs_sent: 0, preemptions: 0 }
    }

    fn run_together(&mut self, jobs: &[Job]) -> Vec<Answer> {
        let first = self.jobs_sent;
        for job in jobs {
            self.engine.send(Command::Submit(JobId(self.jobs_sent), Box::new(job.clone())));
            self.jobs_sent += 1;
        }
        let mut events = vec![Vec::new(); jobs.len()];
        let mut unfinished = jobs.len();
        while unfinished > 0 {
            match self.reports.recv_timeout(Duration::from_secs(120)).unwrap() {
                Report::Job(JobId(id), event) => {
                    unfinished -= usize::from(event.is_final());
                    events[(id - first) as usize].push(event);
                }
                Report::Step { load, .. } => self.preemptions = load.preemptions,
                Report::NotAdapted(_, reason) | Report::Stopped(reason) => {
                    panic!("the engine stopped: {reason}")
                }
            }
        }
        events.into_iter().map(answer).collect()
    }

    fn run_alone(&mut self, jobs: &[Job]) -> Vec<Answer> {
        jobs.chunks(1).flat_map(|job| self.run_together(job)).collect()
    }
}

fn answer(events: Vec<Event>) -> Answer {
    let mut answer = Answer::default();
    let mut sequence = Sequence::default();
    for event in events {
        match event {
            Event::Started | Event::PromptAlternative { .. } => {}
            Event::PromptScore { logprob } => answer.prompt_scores.push(logprob),
            Event::Alternative { token, logprob } => answer.alternatives.push((token, logprob)),
            Event::Token { token, logprob } => {
                sequence.tokens.push(token);
                sequence.logprobs.push(logprob);
            }
            Event::Finished { reason, .. } => {
                answer.sequences.push((std::mem::take(&mut sequence), reason));
            }
            Event::HeadOutput { .. } => {
                panic!("a job that generates gave an encoder task's output")
            }
            // At a low precision, a search may take a way on which the rules ban every token.
            Event::Failed(Failure::NoTokenLeft) => answer.is_stuck = true,
            Event::Failed(failure) => panic!("a job failed: {failure}"),
        }
    }
    answer
}

/// The largest difference between counterparts, or infinity if one is missing or not a number.
fn distance(actual: &[f32], expected: &[f32]) -> f32 {
    if actual.len() != expected.len() || actual.iter().any(|number| number.is_nan()) {
        return f32::INFINITY;
    }
    actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny")
}

/// The checkpoints that one version of transformers saved, or the adapters.
fn folders(set: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(fixtures().with_file_name(set)).unwrap();
    let folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() >= 20);
    folders
}

fn precision(dtype: Float) -> Requested {
    Requested { dtype: Some(dtype), ..Requested::default() }
}

/// Some of `jobs`, made so long that they outgrow the room that they were admitted with.
fn lengthened(jobs: &[Job]) -> Vec<Job> {
    let lengthen = |job: &Job| Job {
        max_new_tokens: 110,
        end_tokens: Vec::new(),
        rules: Rules::default(),
        ..job.clone()
    };
    jobs.iter().filter(|job| !job.score_prompt && job.width() <= 4).take(6).map(lengthen).collect()
}

#[test]
fn float32_gives_the_answers_of_transformers_and_peft() {
    let mut faults = Vec::new();
    for folder in
        [folders("tiny"), folders("tiny-5"), folders("adapters"), folders("quantized")].concat()
    {
        let name = folder.display();
        let expected = Expected::read(&folder);
        let answers =
            Fixture::start(&folder, 1, precision(Float::Float32)).run_alone(&expected.jobs());
        let (scored, generated) = answers.split_at(expected.scored.len());
        for (index, (case, answer)) in expected.scored.iter().zip(scored).enumerate() {
            if case.error(answer) > TOLERANCE {
                faults.push(format!("{name}, scored {index}: off by {}", case.error(answer)));
            }
        }
        for (index, (case, answer)) in expected.generated.iter().zip(generated).enumerate() {
            if !case.is_met_by(answer) {
                let Generated { options, sequences, .. } = case;
                faults.push(format!(
                    "{name}, generated {index}: {options:?}\n{sequences:?}\n{answer:?}"
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{} cases differ:\n{}", faults.len(), faults.join("\n\n"));
}

#[test]
fn answers_are_the_same_alone_and_all_at_once_at_every_precision() {
    let quantized = [Quantization::Int8, Quantization::Int4]
        .map(|to| Requested { quantize: Quantize::To(to), ..Requested::default() });
    let floats = [Float::Float32, Float::Bfloat16, Float::Float16].map(precision);
    let fp8 = Requested { cache: Some(Fp8::E4m3), ..Requested::default() };
    let [oldest, newest] = ["tiny", "tiny-5"].map(folders);
    let newest = newest.into_iter().filter(|it| !fixtures().join(it.file_name().unwrap()).exists());
    let all: Vec<_> = oldest.into_iter().chain(newest).collect();
    for roomy in floats.into_iter().chain(quantized).chain([fp8]) {
        // A cache that forces preemptions, and steps that slice prompts and encoders, or draft.
        let crowded = Requested {
            max_input_tokens: Some(300),
            max_total_tokens: Some(320),
            max_batch_total_tokens: Some(768),
            max_batch_prefill_tokens: Some(37),
            speculate: 5,
            ..roomy.clone()
        };
        let mut preemptions = 0;
        for folder in &all {
            let mut jobs = Expected::read(folder).jobs();
            jobs.extend(lengthened(&jobs));
            let unshared = Requested { prefix_caching: Some(false), ..roomy.clone() };
            let alone = Fixture::start(folder, 1, unshared).run_alone(&jobs);
            for (threads, requested) in [(1, &roomy), (2, &crowded)] {
                let mut fixture = Fixture::start(folder, threads, requested.clone());
                for (index, together) in fixture.run_together(&jobs).iter().enumerate() {
                    assert_eq!(together, &alone[index], "{}, job {index}", folder.display());
                }
                preemptions += fixture.preemptions;
            }
        }
        assert!(preemptions > 0);
    }
}

/// The mean distance of a prompt's scores from the reference's. A rounding may change one token's
/// experts, so the largest would say little.
fn mean_error(case: &Scored, answer: &Answer) -> f32 {
    let errors = answer.prompt_scores.iter().zip(&case.logprobs).map(|(a, b)| (a - b).abs());
    errors.sum::<f32>() / case.logprobs.len() as f32
}

#[test]
fn a_quantized_checkpoint_is_near_its_exact_weights_when_it_keeps_its_levels() {
    for folder in folders("quantized") {
        let expected = Expected::read(&folder);
        let jobs = expected.jobs();
        for isa in Isa::available() {
            let cpu_kernels = Some(isa.to_string());
            let mut fixture = Fixture::with(
                &folder,
                Options { cpu_kernels, threads: Some(2), ..Options::default() },
            );
            let together = fixture.run_together(&jobs);
            let error = mean_error(&expected.scored[0], &together[0]);
            // Most of this is from the products that round their inputs to 8 bits.
            assert!(error < 0.06, "{}, {isa}: off by {error}", folder.display());
            assert!(together == fixture.run_alone(&jobs), "{}, {isa}", folder.display());
        }
    }
}

#[test]
fn windows_that_have_a_pool_of_their_own_change_no_answer() {
    let folder = fixtures().join("gemma-3");
    let mut jobs = Expected::read(&folder).jobs();
    jobs.retain(|job| job.width() == 1);
    jobs.extend(lengthened(&jobs));
    // With few sequences and short steps, that pool is smaller than one long sequence.
    let few = Requested {
        max_batch_size: Some(1),
        max_batch_prefill_tokens: Some(20),
        max_batch_total_tokens: Some(4096),
        ..precision(Float::Float32)
    };
    let config = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    let capacity = prepare(&config, &Options { requested: few.clone(), ..Options::default() })
        .unwrap()
        .plan
        .bounds
        .capacity;
    assert!(capacity.window_pages < capacity.pages / 2);
    let shared = Requested { max_batch_total_tokens: Some(512), ..precision(Float::Float32) };
    assert!(
        Fixture::start(&folder, 1, few).run_together(&jobs)
            == Fixture::start(&folder, 1, shared).run_alone(&jobs)
    );
}

/// This model's feed-forward outputs pass 65,504, as those of the large T5s do.
#[test]
fn float16_tracks_float32_where_activations_would_overflow_it() {
    let folder = fixtures().join("t5-overflow");
    let mut fixture = Fixture::start(&folder, 1, precision(Float::Float16));
    for case in Expected::read(&folder).scored {
        let error = case.error(&fixture.run_together(&[case.job()])[0]);
        assert!(error < 0.05, "off by {error}");
    }
}

#[test]
fn a_short_input_that_interrupts_a_long_one_changes_neither_answer() {
    let folder = fixtures().join("t5-flan");
    let job = |length: u32| Job {
        source: (0..length).map(|at| 2 + at * at % 61).collect(),
        prompt: vec![0],
        max_new_tokens: 3,
        ..Job::default()
    };
    // The last inputs wait in the queue until the first is part of the way through the encoder.
    let jobs = [900, 250, 240, 9, 700, 230, 220].map(job);
    let requested = Requested { max_batch_prefill_tokens: Some(64), ..precision(Float::Float32) };
    let mut fixture = Fixture::start(&folder, 1, requested);
    assert_eq!(fixture.run_together(&jobs), fixture.run_alone(&jobs));
}
