//! A step allocates nothing, on any thread. This runs without the test harness, whose own thread
//! would be counted too.

use std::alloc::System;
use std::cell::Cell;
use std::fs;
use std::path::Path;

use plain::RandomWeights;
use plimsoll_engine::{
    Beams, Command, Draft, EarlyStopping, Event, Facts, Float, FrequencyPenalty, Job, JobId, Load,
    Options, Quantization, Quantize, Report, Requested, Rules, Runner, Sampling, prepare,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const JOBS: u64 = 24;

/// Between them, these use every way to search and every rule.
fn job(index: u64, has_encoder: bool) -> Job {
    let input: Vec<_> = (0..10 + index as u32).map(|position| 3 + position % 7).collect();
    let (source, prompt) = if has_encoder { (input, vec![0]) } else { (Vec::new(), input) };
    let plain = Job { source, prompt, max_new_tokens: 90, seed: index, ..Job::default() };
    let rules = Rules {
        repetition_penalty: Some(1.3),
        frequency_penalty: Some(FrequencyPenalty::Count(0.2)),
        no_repeat_ngram_size: 3,
        encoder_no_repeat_ngram_size: 4,
        bad_words: vec![vec![4, 5]],
        sequence_bias: vec![(vec![6], 1.0)],
        ..Rules::default()
    };
    let sampling = Sampling { top_k: 30, top_p: 0.9, typical_p: 0.9, ..Sampling::default() };
    let early_stopping = EarlyStopping::Never;
    let beams = Beams { width: 3, returned: 2, length_penalty: 1.0, early_stopping };
    match index % 4 {
        0 => plain,
        1 => Job { sampling: Some(sampling), rules, ..plain },
        2 => Job { beams: Some(beams), end_tokens: vec![2], rules, ..plain },
        _ => Job { alternatives: 5, score_prompt: true, ..plain },
    }
}

/// Runs all the jobs in a cache that is too small for them, and returns the last load.
fn run(name: &str, dtype: Float, quantize: Quantize, drafts_for_itself: bool) -> Load {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny").join(name);
    let config = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    let requested = Requested {
        dtype: Some(dtype),
        quantize,
        max_input_tokens: Some(100),
        max_total_tokens: Some(160),
        max_batch_total_tokens: Some(400),
        max_batch_prefill_tokens: Some(37),
        speculate: 3,
        ..Requested::default()
    };
    let source = store::Source { model: folder.display().to_string(), ..Default::default() };
    let draft = || Draft::new(store::Repository::open(&source).unwrap(), Facts::default()).unwrap();
    let draft = drafts_for_itself.then(|| draft().into());
    let options = Options { threads: Some(2), requested, draft, ..Options::default() };
    let mut blueprint = prepare(&config, &options).unwrap();
    // At its true cost it would never run.
    blueprint.plan.bounds.draft_model.iter_mut().for_each(|it| it.cost = Default::default());
    let finished = Cell::new(0);
    let last_load = Cell::new(Load::default());
    let listener = |reports: &[Report]| {
        for report in reports {
            match report {
                Report::Job(_, Event::Failed(failure)) => panic!("{failure}"),
                Report::Job(_, event) => finished.set(finished.get() + u64::from(event.is_final())),
                Report::Step { load, .. } => last_load.set(*load),
                Report::NotAdapted(_, reason) | Report::Stopped(reason) => panic!("{reason}"),
            }
        }
    };
    let backend = blueprint.load_pair(&RandomWeights::new(1)).unwrap();
    let mut runner = Runner::new(backend, blueprint.plan.bounds, listener);
    for index in 0..JOBS {
        let job = job(index, blueprint.model.is_encoder_decoder());
        runner.handle(Command::Submit(JobId(index), Box::new(job)));
    }

    let region = Region::new(ALLOCATOR);
    while runner.step().unwrap() {}
    let change = region.change();

    assert_eq!((change.allocations, change.reallocations), (0, 0), "{name}, {quantize:?}");
    assert_eq!(finished.get(), JOBS);
    last_load.get()
}

fn main() {
    let precisions = [
        (Float::Float32, Quantize::Never),
        (Float::Bfloat16, Quantize::Never),
        (Float::Float16, Quantize::To(Quantization::Int8)),
        (Float::Float16, Quantize::To(Quantization::Int4)),
    ];
    let mut preemptions = 0;
    for name in ["t5-flan", "bart", "llama-3", "falcon-alibi", "gpt2"] {
        for (dtype, quantize) in precisions {
            preemptions += run(name, dtype, quantize, false).preemptions;
        }
        // The same weights propose nothing wrong, and samples give prompt lookup little to copy.
        let [looked_up, proposed] =
            [false, true].map(|it| run(name, Float::Float32, Quantize::Never, it).accepted_tokens);
        assert!(proposed > looked_up + 200, "{name}: {proposed} against {looked_up}");
    }
    assert!(preemptions > 0);
    eprintln!("a step allocates nothing ... ok");
}
