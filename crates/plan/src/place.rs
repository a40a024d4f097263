//! Chooses the precision, and how the model lies over the GPUs.

use std::fmt;

use ir::{Precision, Program, Quantization, Shards, Split};
use serde::{Deserialize, Serialize};

use crate::fit::Fitter;
use crate::{Conflict, Gpu, Limits, Plan, PlanInputs, Quantize, conflict};

/// `replicas` copies of the model, each on the next `shards` GPUs. On a CPU both are 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub replicas: usize,
    pub shards: usize,
    pub split: Split,
}

/// Makes the plan at the requested precision, or with `--quantize auto` at the finest that fits. It
/// lists no fixes.
pub(crate) fn choose(inputs: &PlanInputs) -> Result<Plan, Conflict> {
    let wanted = Limits::wanted(inputs)?;
    conflict::check_gpus(inputs)?;
    let at = |quantization| place(inputs, inputs.precision(quantization), wanted);
    match inputs.requested.quantize {
        Quantize::Already if !inputs.spec.is_quantized() => Err(Conflict::NotQuantized),
        Quantize::Never | Quantize::Already => at(None),
        Quantize::To(quantization) => at(Some(quantization)),
        Quantize::IfNeeded => {
            let mut plan = at(None)?;
            for quantization in [Quantization::Int8, Quantization::Int4] {
                if !plan.fits {
                    plan = at(Some(quantization))?;
                    let note = "the weights are quantized, since they do not fit as they are";
                    plan.notes.insert(0, note.into());
                }
            }
            Ok(plan)
        }
    }
}

/// Places the model: a replica on each GPU if one fits there; else with tensor parallelism; else by
/// whole layers (pipeline parallelism).
fn place(inputs: &PlanInputs, precision: Precision, wanted: Limits) -> Result<Plan, Conflict> {
    let gpus = inputs.machine.gpus.len();
    let asked = inputs.requested.shards;
    let fit = |split, shards| {
        let placement = Placement { replicas: gpus.max(1) / shards, shards, split };
        Fitter::new(inputs, precision, placement).map(|fitter| fitter.fit(wanted))
    };
    let mut failed = None;
    if gpus == 0 || asked.is_none_or(|shards| shards == 1) {
        let mut plan = fit(Split::Whole, 1).expect("any program can stay whole");
        if plan.fits && gpus > 1 && plan.limits.max_total_tokens < wanted.max_total_tokens {
            plan.notes.push("with --num-shard 2 or more, requests could be longer".into());
        }
        if plan.fits || gpus == 0 {
            return Ok(plan);
        }
        failed = Some(plan);
    }
    // Without --num-shard, try only shard counts that leave no GPU idle.
    let counts = (2..=gpus).filter(|&n| asked.map_or(gpus.is_multiple_of(n), |asked| n == asked));
    let is_allowed = |split: &Split| inputs.requested.split.is_none_or(|only| only == *split);
    for split in [Split::TensorParallel, Split::Layers].into_iter().filter(is_allowed) {
        // Take the fewest shards that lower no limit, or else the most that fit.
        let mut fitting = None;
        for plan in counts.clone().filter_map(|shards| fit(split, shards)) {
            if !plan.fits {
                let spread = |plan: &Plan| plan.shards.programs.len();
                let is_nearer = |other: &Plan| spread(&plan) > spread(other);
                if failed.as_ref().is_none_or(is_nearer) {
                    failed = Some(plan);
                }
            } else if plan.limits.reach(&wanted) {
                return Ok(plan);
            } else {
                fitting = Some(plan);
            }
        }
        if let Some(plan) = fitting {
            return Ok(plan);
        }
    }
    let reason = "the model's heads do not divide by it, and it has fewer layers";
    let layers = inputs.spec.program.stateful_layers();
    failed.ok_or_else(|| conflict::shards(asked.unwrap_or(gpus), reason, layers))
}

impl Placement {
    pub const WHOLE: Self = Self { replicas: 1, shards: 1, split: Split::Whole };

    /// How many steps run at once. A model that is split by layers keeps one in flight for each
    /// GPU.
    pub fn steps_in_flight(self) -> usize {
        if self.split == Split::Layers { self.shards } else { 1 }
    }

    /// The program for each GPU of one replica. `None` if the model cannot be split this way.
    pub fn shard(self, program: &Program, gpus: &[Gpu]) -> Option<Shards> {
        match self.split {
            Split::Whole => Some(Shards::whole(program)),
            Split::TensorParallel => Shards::tensor_parallel(program, self.shards),
            Split::Layers => {
                // Every replica is split alike, so each shard must fit the smallest GPU that holds
                // it.
                let least = |shard| {
                    let hosts = gpus.chunks_exact(self.shards).map(|copy| &copy[shard]);
                    let room = |gpu: &Gpu| {
                        gpu.memory.bytes.saturating_sub(cuda::allowance::device(gpu.capability, 1))
                    };
                    hosts.map(room).min().unwrap_or(0).max(1)
                };
                Shards::layers(program, &(0..self.shards).map(least).collect::<Vec<usize>>())
            }
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { replicas, shards, split } = *self;
        match (replicas, split) {
            (1, Split::Whole) => return write!(f, "one GPU"),
            (_, Split::Whole) => return write!(f, "{replicas} replicas"),
            (1, _) => {}
            _ => write!(f, "{replicas} replicas, each ")?,
        }
        let how = if split == Split::Layers { "whole layers" } else { "tensor parallel" };
        write!(f, "{how} over {shards} GPUs")
    }
}
