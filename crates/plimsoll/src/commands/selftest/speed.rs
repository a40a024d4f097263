//! A full-size model on random weights: its memory against its plan, and its speed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use engine::{Blueprint, Bytes, Device, Event, Job, Options};
use ir::Op;
use plain::RandomWeights;
use serde_json::{Value, json};

use super::compare::{generate, job};
use super::print;

const PROMPT_TOKENS: usize = 512;
const NEW_TOKENS: usize = 32;
const BATCH: usize = 32;

/// A Llama too large for any cache of the device, and quick to fill.
pub fn usual_model(is_for_gpu: bool) -> Value {
    let (width, layers) = if is_for_gpu { (4096, 6) } else { (1024, 8) };
    json!({"model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": width,
        "intermediate_size": 3 * width, "num_attention_heads": width / 128,
        "num_hidden_layers": layers})
}

pub fn report(config: &Value, options: &Options) -> Result<()> {
    let blueprint = engine::prepare(config, options)?;
    let (plan, began) = (&blueprint.plan, Instant::now());
    print(&format!("{plan}\n"))?;
    let mut device = blueprint.load(&RandomWeights::new(1))?;
    print(&format!("One copy took {:.1?} to load, on random weights.\n", began.elapsed()))?;

    let limits = plan.limits;
    let longest = limits.max_input_tokens.min(limits.max_total_tokens - 1);
    let new_tokens = NEW_TOKENS.min(limits.max_output_tokens).min(limits.max_total_tokens - 1);
    let mut time = |count, input, new| time(&mut device, &blueprint, count, input, new);
    // The longest input is the heaviest load, and warms everything up.
    time(1, longest, 1)?;
    let prompt = longest.min(PROMPT_TOKENS);
    let (prompts, _) = time(1, prompt, 1)?;
    print(&format!("A prompt of {prompt} tokens: {prompts:.0} tokens a second\n"))?;
    let (_, alone) = time(1, 1, new_tokens)?;
    print(&format!("Decoding one request: {alone:.1} tokens a second\n"))?;
    let batch = BATCH.min(limits.max_batch_size);
    let (_, together) = time(batch, 1, new_tokens)?;
    print(&format!("Decoding {batch} requests: {together:.1} tokens a second\n"))?;

    let Device::Cuda(cuda) = &mut device else { return Ok(()) };
    let (program, layout) = (&plan.shards.programs[0], &plan.layouts[0]);
    let read = program.decoder.ops.iter().chain(&program.head.ops).map(|op| match op {
        Op::Linear(op) => layout.matrices[op.matrix.0].bytes,
        _ => 0,
    });
    let (rate, ceiling) = (alone * read.sum::<usize>() as f64, cuda.measure_bandwidth()?);
    print(&format!(
        "One request reads the first GPU's weights at {:.0} GB/s: {:.0}% of its measured {:.0} GB/s\n",
        rate / 1e9,
        100.0 * rate / ceiling,
        ceiling / 1e9
    ))?;
    let mut is_within = true;
    for (index, (used, memory)) in cuda.used_bytes()?.into_iter().zip(&plan.devices).enumerate() {
        let [used_mib, planned_mib] = [used, memory.planned_bytes].map(|bytes| bytes >> 20);
        let capacity = Bytes(memory.capacity_bytes);
        print(&format!(
            "GPU {index}: {used_mib} MiB used, {planned_mib} MiB planned, of {capacity}\n"
        ))?;
        is_within &= used <= memory.planned_bytes;
    }
    ensure!(is_within, "a GPU's memory passed its plan, or another process is using it");
    Ok(())
}

/// Tokens a second of the inputs, and of what follows each job's first token.
fn time(
    device: &mut Device,
    blueprint: &Blueprint,
    count: usize,
    input: usize,
    max_new_tokens: usize,
) -> Result<(f64, f64)> {
    let (model, bounds) = (&blueprint.model, blueprint.plan.bounds);
    let job = |seed| Job {
        max_new_tokens,
        ..job(model.is_encoder_decoder(), input, seed, bounds.capacity.vocabulary)
    };
    let jobs: Vec<_> = (0..count).map(job).collect();
    let (mut last, mut first_picks) = (Instant::now(), 0);
    let (mut reading, mut decoding, mut decoded) = (Duration::ZERO, Duration::ZERO, 0);
    let events = generate(device, bounds, &jobs, |_, step| {
        let took = std::mem::replace(&mut last, Instant::now()).elapsed();
        if first_picks < count {
            (reading, first_picks) = (reading + took, first_picks + step.picks.len());
        } else {
            (decoding, decoded) = (decoding + took, decoded + step.picks.len());
        }
        Ok(())
    })?;
    if let Some(Event::Failed(failure)) =
        events.iter().flatten().find(|it| matches!(it, Event::Failed(_)))
    {
        return Err((*failure).into());
    }
    let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64().max(1e-9);
    Ok((rate(count * input, reading), rate(decoded, decoding)))
}
