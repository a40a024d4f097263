//! What each precision costs on real models: the mean KL divergence from float32, over positions
//! of plain prose that are fed to the model. Each test prints a row of docs/performance.md.

use ir::{Backend, Step};
use plimsoll_engine::{
    Device, Float, Fp8, Job, JobId, Options, Quantization, Quantize, Requested, Tensors, prepare,
};
use sched::Scheduler;
use serde::Deserialize;
use store::{Repository, Source};

/// In nats.
const INT8_BAR: f64 = 0.015;

/// A decoder reads both as one text. An encoder reads the passage, and its decoder the retelling.
#[derive(Deserialize)]
struct Prose {
    passage: String,
    retelling: String,
}

/// The log-probabilities of every token, at each position of the prose.
fn distributions(
    repository: &Repository,
    precision: Requested,
    kernels: Option<&str>,
) -> Vec<Vec<f32>> {
    let requested = Requested { max_batch_size: Some(1), ..precision };
    let options = Options { requested, cpu_kernels: kernels.map(Into::into), ..Options::default() };
    let blueprint = prepare(repository.config(), &options).unwrap();
    let tensors = Tensors::open(&repository.checkpoint().unwrap(), &blueprint.model);
    let Device::Cpu(mut backend) = blueprint.load(&tensors.unwrap()).unwrap() else {
        panic!("no GPU was asked for")
    };
    let tokenizer = repository.tokenizer().unwrap();
    let encode = |text: &str| tokenizer.encode(text, true).unwrap().ids;
    let mut scheduler = Scheduler::new(blueprint.plan.bounds);
    let mut step = Step::with_capacity(&blueprint.plan.bounds.capacity);
    let texts: Vec<Prose> = serde_json::from_str(include_str!("prose.json")).unwrap();
    let mut distributions = Vec::new();
    for (id, Prose { passage, retelling }) in (0..).zip(texts) {
        let (source, prompt) = match repository.config()["decoder_start_token_id"].as_u64() {
            Some(start) => (encode(&passage), [vec![start as u32], encode(&retelling)].concat()),
            None => (Vec::new(), encode(&format!("{passage}\n\n{retelling}"))),
        };
        let job = Job { source, prompt, max_new_tokens: 1, score_prompt: true, ..Job::default() };
        scheduler.submit(JobId(id), Box::new(job)).unwrap();
        loop {
            scheduler.schedule(&mut step, &mut |_, _| ());
            if step.is_empty() {
                break;
            }
            backend.run_observed(&step, |_, logits| distributions.push(log_softmax(logits)));
            scheduler.advance(&step, |index| backend.picked(index), &mut |_, _| ());
        }
    }
    distributions
}

fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from(logit - largest).exp()).sum();
    logits.iter().map(|logit| (f64::from(logit - largest) - sum.ln()) as f32).collect()
}

/// The mean divergence, and the share of positions whose likeliest token is the same.
fn compare(exact: &[Vec<f32>], rounded: &[Vec<f32>]) -> (f64, f64) {
    assert_eq!(exact.len(), rounded.len());
    let likeliest = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let mut divergence = 0.0;
    let mut agreed = 0.0;
    for (exact, rounded) in exact.iter().zip(rounded) {
        let terms = exact.iter().zip(rounded).map(|(p, q)| f64::from(p.exp() * (p - q)));
        divergence += terms.sum::<f64>();
        agreed += f64::from(likeliest(exact) == likeliest(rounded));
    }
    (divergence / exact.len() as f64, agreed / exact.len() as f64)
}

/// `int4_bar` is about a quarter above the model's figure in docs/performance.md.
fn check(model: &str, int4_bar: f64) {
    let repository =
        Repository::open(&Source { model: model.into(), ..Source::default() }).unwrap();
    let float = |dtype| Requested { dtype: Some(dtype), ..Requested::default() };
    let rounded = |to| Requested { quantize: Quantize::To(to), ..Requested::default() };
    let cached = |fp8| Requested { cache: Some(fp8), ..float(Float::Float32) };
    let exact = distributions(&repository, float(Float::Float32), None);
    assert!(exact.len() >= 256);
    let without_vnni = if cfg!(target_arch = "x86_64") { "avx2" } else { "plain" };
    let precisions = [
        (float(Float::Bfloat16), None),
        (rounded(Quantization::Int8), None),
        (rounded(Quantization::Int8), Some(without_vnni)),
        (rounded(Quantization::Int4), None),
        (cached(Fp8::E4m3), None),
        (cached(Fp8::E5m2), None),
    ];
    let costs = precisions.map(|(precision, kernels)| {
        compare(&exact, &distributions(&repository, precision, kernels))
    });
    let cells =
        costs.map(|(divergence, agreed)| format!("{divergence:.4}, {:.1}%", 100.0 * agreed));
    println!("\n| {model} | {} | {} |", exact.len(), cells.join(" | "));
    let [bfloat16, int8, halves, int4, e4m3, e5m2] = costs.map(|(divergence, _)| divergence);
    assert!(bfloat16 <= INT8_BAR && int8 <= INT8_BAR && halves <= INT8_BAR, "{costs:?}");
    // A cost no higher than int8's would mean that the weights were not rounded to 4 bits.
    assert!(int8 < int4 && int4 <= int4_bar, "{costs:?}");
    assert!(0.0 < e4m3 && e4m3 < e5m2 && e4m3 < int4, "{costs:?}");
}

#[test]
fn smollm2() {
    check("HuggingFaceTB/SmolLM2-135M-Instruct", 0.35);
}

#[test]
#[ignore = "a large model: needs --full"]
fn flan_t5_base() {
    check("google/flan-t5-base", 0.048);
}

#[test]
#[ignore = "a large model: needs --full"]
fn flan_t5_large() {
    check("google/flan-t5-large", 0.038);
}

#[test]
#[ignore = "a large model: needs --full"]
fn bart_large_cnn() {
    check("facebook/bart-large-cnn", 0.165);
}

#[test]
#[ignore = "a large model: needs --full"]
fn gpt2() {
    check("openai-community/gpt2", 0.11);
}
