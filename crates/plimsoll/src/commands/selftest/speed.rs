//! A full-size model on random weights: its memory against its plan, and its speed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda::CudaSizes;
use engine::{Blueprint, Bounds, Device, Event, Job, Options, Plan, Rows};
use ir::Step;
use plain::RandomWeights;
use serde_json::{Value, json};

use super::compare::{encoder_job, generate, job};
use super::decoding::{self, bytes_in_turn};
use super::figures::{Figures, OnGpus, Run};
use super::print;

/// The input and the output of each request whose decoding is timed.
const DECODED: [usize; 2] = [32, 32];
const BATCH: usize = 32;
const MIXED_BATCH: usize = 64;
/// How long a kernel is repeated for, and a whole step for five times as long. An emulated device
/// only rehearses.
const REPEATS: Duration = Duration::from_millis(50);
const EMULATED_REPEATS: Duration = Duration::from_millis(1);

/// A Llama too large for any cache of the device, and quick to fill.
pub fn usual_model(is_for_gpu: bool) -> Value {
    let (width, layers) = if is_for_gpu { (4096, 6) } else { (1024, 8) };
    json!({"model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": width,
        "intermediate_size": 3 * width, "num_attention_heads": width / 128,
        "num_hidden_layers": layers})
}

pub fn report(config: &Value, options: &Options, as_json: bool) -> Result<()> {
    let tell = |text: String| if as_json { Ok(()) } else { print(&text) };
    let blueprint = engine::prepare(config, options)?;
    tell(format!("{}\n", blueprint.plan))?;
    let began = Instant::now();
    let device = blueprint.load(&RandomWeights::new(1))?;
    tell(format!("One copy took {:.1?} to load, on random weights.\n", began.elapsed()))?;
    if blueprint.model.is_encoder_task() {
        let rate = reading_rate(&blueprint, device)?;
        let json = json!({"reading_tokens_per_second": rate});
        return print(&if as_json {
            format!("{json}\n")
        } else {
            format!("Reading: {rate:.0} tokens a second.\n")
        });
    }
    let figures = Bench { blueprint: &blueprint, device }.measure()?;
    print(&if as_json { format!("{}\n", figures.json()) } else { figures.to_string() })?;
    let mut memory = figures.on_gpus.iter().flat_map(|on_gpus| &on_gpus.memory);
    let is_within = memory.all(|(used, memory)| *used <= memory.planned_bytes);
    ensure!(is_within, "a GPU's memory passed its plan, or another process is using it");
    Ok(())
}

/// Tokens a second for a model that generates nothing, on inputs of every length.
fn reading_rate(blueprint: &Blueprint, mut device: Device) -> Result<f64> {
    let Blueprint { model, plan: Plan { limits, bounds, .. }, .. } = blueprint;
    let count = BATCH.min(bounds.jobs);
    let lengths = (1..=count).map(|part| (part * limits.max_input_tokens).div_ceil(count));
    let job = |length| {
        encoder_job(
            model.is_encoder_decoder(),
            length,
            bounds.capacity.vocabulary,
            Rows::At(vec![0]),
        )
    };
    let jobs = lengths.clone().map(|length| with_floats(job(length), bounds));
    let (jobs, began): (Vec<_>, _) = (jobs.collect(), Instant::now());
    generate(&mut device, *bounds, &jobs, |_, _, _| Ok(()))?;
    Ok(lengths.sum::<usize>() as f64 / began.elapsed().as_secs_f64())
}

/// Makes the input an image or a recording, if the model takes one.
fn with_floats(job: Job, bounds: &Bounds) -> Job {
    let rows = if job.source.is_empty() { job.prompt.len() } else { job.source.len() };
    let floats = (0..rows * bounds.capacity.float_width).map(|at| (at % 17) as f32 / 8.0 - 1.0);
    Job { floats: floats.collect(), ..job }
}

struct Bench<'a> {
    blueprint: &'a Blueprint,
    device: Device,
}

impl Bench<'_> {
    fn measure(&mut self) -> Result<Figures> {
        let plan = &self.blueprint.plan;
        let most = plan.limits.max_batch_size;
        let is_on_gpus = plan.placement.is_some();
        // The longest input beside a full batch is the heaviest load, and warms everything up.
        let beside = if is_on_gpus { most - 1 } else { 0 };
        self.run([vec![[DECODED[0], 8]; beside], vec![[usize::MAX, 1]]].concat())?;
        let (prompt, prompt_step) = self.run(vec![[plan.bounds.prefill_tokens, 1]])?;
        let (alone, alone_step) = self.run(vec![DECODED])?;
        let input = if is_on_gpus { DECODED[0] } else { 1 };
        let (together, together_step) = self.run(vec![[input, DECODED[1]]; BATCH.min(most)])?;
        let steps = [prompt_step, alone_step, together_step];
        let on_gpus = is_on_gpus.then(|| self.measure_gpus(&alone, &steps)).transpose()?;
        Ok(Figures { prompt, alone, together, on_gpus })
    }

    fn measure_gpus(&mut self, alone: &Run, steps: &[Step]) -> Result<OnGpus> {
        let plan = &self.blueprint.plan;
        // As in real traffic, most are short and a few are long.
        let skewed = |turn: usize, least, most: usize| {
            least + (most - least) * (turn % MIXED_BATCH).pow(2) / (MIXED_BATCH - 1).pow(2)
        };
        let lengths = |index| [skewed(index * 37, 16, 512), skewed(index * 23, 8, 256)];
        let count = MIXED_BATCH.min(plan.limits.max_batch_size);
        let (mixed, _) = self.run((0..count).map(lengths).collect())?;
        let Device::Cuda(cuda) = &mut self.device else { unreachable!("it was placed on GPUs") };
        // Timing makes graphs of its own, which are no part of the plan.
        let memory = cuda.used_bytes()?.into_iter().zip(plan.devices.clone()).collect();
        let duration = if self.blueprint.gpus.are_emulated { EMULATED_REPEATS } else { REPEATS };
        let ceilings = cuda.measure_ceilings(duration)?;
        let mut kernels = Vec::new();
        for step in steps {
            kernels.extend(cuda.time_kernels(step, duration)?);
        }
        let decoding = match self.blueprint.model.is_encoder_decoder() {
            true => Vec::new(),
            false => decoding::measure(&mut self.device, plan, 5 * duration)?,
        };
        let bandwidth_share = alone.decoding * bytes_in_turn(plan, 1, 1) as f64 / ceilings.bytes;
        let sizes = CudaSizes { precision: plan.precision, peers: plan.shards.peers() };
        let rows = plan.bounds.prefill_tokens;
        let exchanged = cuda::exchanged_bytes(&plan.shards.programs[0].decoder, sizes, rows) / rows;
        Ok(OnGpus { mixed, memory, ceilings, bandwidth_share, exchanged, decoding, kernels })
    }

    /// Lengths are cut to the limits. It also gives the fullest step that decodes, or if none
    /// does the fullest of all.
    fn run(&mut self, mut lengths: Vec<[usize; 2]>) -> Result<(Run, Step)> {
        let Blueprint { model, plan: Plan { limits, bounds, .. }, .. } = self.blueprint;
        for [input, output] in &mut lengths {
            *output = limits.max_output_tokens.min(limits.max_total_tokens - 1).min(*output);
            *input = limits.max_input_tokens.min(limits.max_total_tokens - *output).min(*input);
        }
        let job = |(seed, &[input, max_new_tokens]): (_, &[usize; 2])| Job {
            max_new_tokens,
            ..job(model.is_encoder_decoder(), input, seed, bounds.capacity.vocabulary)
        };
        let jobs: Vec<_> =
            lengths.iter().enumerate().map(|it| with_floats(job(it), bounds)).collect();
        let mut last = Instant::now();
        let mut fullest = ((false, 0), Step::default());
        let mut reading = Duration::ZERO;
        let mut decoding = Duration::ZERO;
        let mut decoded = 0;
        // Random weights repeat themselves, so drafts would flatter the speed.
        let bounds = Bounds { speculate: 0, ..*bounds };
        let events = generate(&mut self.device, bounds, &jobs, |_, step, _| {
            let took = std::mem::replace(&mut last, Instant::now()).elapsed();
            let rows = step.encoder.rows() + step.decoder.rows();
            let decodes = step.picks.len() == rows && !step.decoder.positions.contains(&0);
            if decodes {
                (decoding, decoded) = (decoding + took, decoded + rows);
            } else {
                reading += took;
            }
            if (decodes, rows) >= fullest.0 {
                fullest = ((decodes, rows), step);
            }
            Ok(())
        })?;
        if let Some(Event::Failed(failure)) =
            events.iter().flatten().find(|it| matches!(it, Event::Failed(_)))
        {
            return Err((*failure).into());
        }
        let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64().max(1e-9);
        let run = Run {
            seconds: (reading + decoding).as_secs_f64(),
            reading: rate(lengths.iter().map(|[input, _]| input).sum(), reading),
            decoding: rate(decoded, decoding),
            lengths,
        };
        Ok((run, fullest.1))
    }
}
