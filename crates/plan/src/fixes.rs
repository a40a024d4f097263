//! Ways to make a model fit. Each is offered only if planning it succeeds.

use ir::{Float, Quantization};
use serde::Serialize;

use crate::bytes::{MB, MIB};
use crate::limits::{RESERVED_OUTPUT_TOKENS, USUAL_REQUESTS, USUAL_SEQUENCES};
use crate::{Bytes, Gpu, Plan, PlanInputs, Quantize, place};

/// The lowest `--max-total-tokens` that is worth suggesting.
const SHORTEST_REQUEST: usize = 64;
/// The most GPUs that one SageMaker instance has.
const MOST_GPUS: usize = 8;
/// The most memory to suggest: more than any machine has, and less than the largest value that a
/// flag takes.
const MOST_MEMORY: usize = 1 << 48;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Fix {
    pub summary: String,
    /// Flags that make the model fit when they are added to the same command.
    pub flags: Vec<String>,
}

/// Changed inputs to the planner, with the flags that would make that change.
#[derive(Clone)]
struct Trial<'a> {
    inputs: PlanInputs<'a>,
    fix: Fix,
}

impl<'a> Trial<'a> {
    fn with(
        &self,
        summary: &str,
        flags: &[(&str, &dyn ToString)],
        change: impl FnOnce(&mut PlanInputs<'a>),
    ) -> Self {
        let Self { mut inputs, mut fix } = self.clone();
        change(&mut inputs);
        fix.summary += if fix.summary.is_empty() { "" } else { " and " };
        fix.summary += summary;
        for (flag, value) in flags {
            fix.flags.extend([flag.to_string(), value.to_string()]);
        }
        Self { inputs, fix }
    }

    fn fits(&self) -> bool {
        place::choose(&self.inputs).is_ok_and(|plan| plan.fits)
    }
}

pub(crate) fn find(inputs: &PlanInputs, failed: &Plan) -> Vec<Fix> {
    let same = Trial { inputs: inputs.clone(), fix: Fix::default() };
    let mut found = Vec::new();
    found.extend(smaller_batches(&same).filter(Trial::fits));
    found.extend(without_draft_model(&same).filter(Trial::fits));
    found.extend(shorter(&same, failed));
    for trial in precisions(&same, failed) {
        found.extend(if trial.fits() { Some(trial) } else { shorter(&trial, failed) });
    }
    found.extend(more_shards(&same).find(Trial::fits));
    found.extend(more_gpus(&same).find(Trial::fits));
    found.extend(more_memory(&same, failed).filter(Trial::fits));
    found.into_iter().map(|trial| trial.fix).collect()
}

fn without_draft_model<'a>(same: &Trial<'a>) -> Option<Trial<'a>> {
    let change = |inputs: &mut PlanInputs| inputs.spec.draft = None;
    same.inputs
        .spec
        .draft
        .map(|_| same.with("do without the draft model", &[("--speculate", &0)], change))
}

/// A trial for each precision that is smaller than that of the plan that failed.
fn precisions<'a>(same: &Trial<'a>, failed: &Plan) -> Vec<Trial<'a>> {
    let mut trials = Vec::new();
    if failed.precision.float == Float::Float32 {
        let float = same.inputs.sixteen_bits();
        let change = |inputs: &mut PlanInputs| inputs.requested.dtype = Some(float);
        trials.push(same.with("use 16 bits", &[("--dtype", &float)], change));
    }
    let smaller: &[_] = match failed.precision.quantization {
        None => &[Quantization::Int8, Quantization::Int4],
        Some(Quantization::Int8) => &[Quantization::Int4],
        Some(Quantization::Int4) => &[],
    };
    trials.extend(smaller.iter().map(|&to| {
        let change = |inputs: &mut PlanInputs| inputs.requested.quantize = Quantize::To(to);
        same.with(&format!("quantize the weights to {to}"), &[("--quantize", &to)], change)
    }));
    trials
}

/// The trial with the highest `--max-total-tokens` that fits, if any does.
fn shorter<'a>(base: &Trial<'a>, failed: &Plan) -> Option<Trial<'a>> {
    let has_encoder = base.inputs.spec.program.encoder.is_some();
    let limited = |total: usize| {
        let reserved = if has_encoder { RESERVED_OUTPUT_TOKENS.min(total / 2) } else { 1 };
        let input = failed.limits.max_input_tokens.min(total - reserved);
        let flags: [(_, &dyn ToString); 2] =
            [("--max-input-tokens", &input), ("--max-total-tokens", &total)];
        base.with(&format!("limit requests to {total} tokens"), &flags, |inputs| {
            inputs.requested.max_input_tokens = Some(input);
            inputs.requested.max_total_tokens = Some(total);
        })
    };
    let unit = SHORTEST_REQUEST;
    let (mut fitting, mut too_many) = (1, failed.limits.max_total_tokens.div_ceil(unit));
    if too_many <= fitting || !limited(unit).fits() {
        return None;
    }
    while fitting + 1 < too_many {
        let units = fitting.midpoint(too_many);
        *if limited(units * unit).fits() { &mut fitting } else { &mut too_many } = units;
    }
    Some(limited(fitting * unit))
}

/// Lowers the batch size and the concurrent requests to their defaults, if either was set higher.
fn smaller_batches<'a>(same: &Trial<'a>) -> Option<Trial<'a>> {
    let requested = &same.inputs.requested;
    let size = requested.max_batch_size.map(|size| size.min(USUAL_SEQUENCES));
    let requests = requested.max_concurrent_requests.map(|count| count.min(USUAL_REQUESTS));
    let mut flags: Vec<(_, &dyn ToString)> = Vec::new();
    if size != requested.max_batch_size {
        flags.push(("--max-batch-size", &USUAL_SEQUENCES));
    }
    if requests != requested.max_concurrent_requests {
        flags.push(("--max-concurrent-requests", &USUAL_REQUESTS));
    }
    let change = |PlanInputs { requested, .. }: &mut PlanInputs| {
        (requested.max_batch_size, requested.max_concurrent_requests) = (size, requests);
    };
    (!flags.is_empty()).then(|| same.with("take fewer requests at once", &flags, change))
}

fn more_shards<'a>(same: &Trial<'a>) -> impl Iterator<Item = Trial<'a>> {
    let gpus = same.inputs.machine.gpus.len();
    (same.inputs.requested.shards.unwrap_or(gpus) + 1..=gpus).map(|shards| {
        let change = |inputs: &mut PlanInputs| inputs.requested.shards = Some(shards);
        same.with(&format!("split it over {shards} GPUs"), &[("--num-shard", &shards)], change)
    })
}

/// Trials with more GPUs. There are none for real hardware, only for GPUs that `--gpu-memory`
/// describes.
fn more_gpus<'a>(same: &Trial<'a>) -> impl Iterator<Item = Trial<'a>> {
    let gpus = &same.inputs.machine.gpus;
    let imagined = gpus.iter().filter(|gpu| gpu.memory.installed.is_none());
    let size = imagined.map(|gpu| gpu.memory.bytes).max();
    let counts = (gpus.len() + 1..=MOST_GPUS).filter(|count| count.is_power_of_two());
    counts.filter_map(move |count| {
        let size = readable_size(size?);
        let sizes = vec![size_flag(size); count].join(",");
        let flags: [(_, &dyn ToString); 2] = [("--gpu-memory", &sizes), ("--num-shard", &count)];
        Some(same.with(&format!("use {count} GPUs of {}", Bytes(size)), &flags, |inputs| {
            inputs.machine.gpus = vec![Gpu::of(size); count];
            inputs.requested.shards = Some(count);
        }))
    })
}

fn more_memory<'a>(same: &Trial<'a>, failed: &Plan) -> Option<Trial<'a>> {
    let needed = |bytes: usize| (bytes <= MOST_MEMORY).then(|| bytes.next_multiple_of(MIB));
    let mut trial = same.clone();
    if failed.devices.iter().any(|device| !device.fits()) {
        let bytes = needed(failed.devices.iter().map(|device| device.planned_bytes).max()?)?;
        let sizes = vec![size_flag(bytes); failed.devices.len()].join(",");
        let summary = format!("give it at least {} on each GPU", Bytes(bytes));
        trial = trial.with(&summary, &[("--gpu-memory", &sizes)], |inputs| {
            for gpu in &mut inputs.machine.gpus {
                match gpu.memory.installed {
                    Some(_) => gpu.memory = gpu.memory.set(bytes),
                    None => *gpu = Gpu::of(bytes),
                }
            }
        });
    }
    if !failed.host.fits() {
        let bytes = needed(failed.host.planned_bytes)?;
        let whole = bytes + same.inputs.requested.withheld_bytes.next_multiple_of(MIB);
        let summary = format!("run where there is at least {} of memory", Bytes(whole));
        trial = trial.with(&summary, &[("--memory", &size_flag(whole))], |inputs| {
            inputs.machine.memory = inputs.machine.memory.set(bytes);
        });
    }
    Some(trial)
}

/// Spells a size exactly, in the form that `--memory` and `--gpu-memory` take.
pub fn size_flag(bytes: usize) -> String {
    match bytes {
        _ if bytes.is_multiple_of(MIB << 10) => format!("{}GiB", bytes >> 30),
        _ if bytes.is_multiple_of(MIB) => format!("{}MiB", bytes / MIB),
        _ if bytes.is_multiple_of(1000 * MB) => format!("{}GB", bytes / (1000 * MB)),
        _ if bytes.is_multiple_of(MB) => format!("{}MB", bytes / MB),
        _ => bytes.to_string(),
    }
}

/// Rounds down, by less than a MiB, to a size that [`size_flag`] writes with a unit.
pub fn readable_size(bytes: usize) -> usize {
    if bytes < MIB || bytes.is_multiple_of(MB) { bytes } else { bytes / MIB * MIB }
}
