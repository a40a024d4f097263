//! Chooses the precision, and how the model lies over the GPUs.

use std::fmt;

use ir::{Precision, Program, Quantization, Shards, Split};
use serde::{Deserialize, Serialize};

use crate::fit::Fitter;
use crate::{Conflict, Gpu, Limits, Plan, PlanInputs, Quantize, Requested, conflict, draft};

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
    draft::check(inputs)?;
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

/// Takes the placement that serves best, of those on which the requested limits fit.
///
/// But for the size of the cache, placements are ranked by their plans under the usual limits, and
/// not the requested ones. So a lower limit keeps the placement, and cannot cost capacity.
fn place(inputs: &PlanInputs, precision: Precision, wanted: Limits) -> Result<Plan, Conflict> {
    let placements = placements(inputs);
    let usual = PlanInputs { requested: inputs.requested.with_usual_limits(), ..inputs.clone() };
    let usual_limits = Limits::wanted(&usual)?;
    let is_usual = placements.len() == 1 || usual.requested == inputs.requested;
    let enough = Merit::enough(inputs, &wanted, &usual_limits);

    let mut best: Option<(Merit, Plan)> = None;
    let mut failed: Option<Plan> = None;
    for placement in placements {
        let fit = |inputs, limits| Some(Fitter::new(inputs, precision, placement)?.fit(limits));
        let Some(plan) = fit(inputs, wanted) else { continue };
        if !plan.fits {
            // The one that is spread furthest comes nearest to fitting.
            if failed.as_ref().is_none_or(|other| plan.layouts.len() > other.layouts.len()) {
                failed = Some(plan);
            }
            continue;
        }
        let ranked = if is_usual { None } else { fit(&usual, usual_limits) };
        let merit = Merit::of(&plan, ranked.as_ref().unwrap_or(&plan), enough);
        let is_better = |(other, rival): &(Merit, Plan)| match (placement.split, rival.shards.split)
        {
            // Whole layers take turns, so a request has the speed of one GPU at best.
            (Split::Layers, Split::Whole | Split::TensorParallel) => merit.dwarfs(*other, enough),
            _ => merit > *other,
        };
        if best.as_ref().is_none_or(is_better) {
            best = Some((merit, plan));
            if merit == enough {
                break;
            }
        }
    }
    let shards = inputs.requested.shards.unwrap_or(inputs.machine.gpus.len());
    let reason = "the model's heads do not divide by it, and it has fewer layers";
    let layers = inputs.spec.program.stateful_layers();
    best.map(|(_, plan)| plan).or(failed).ok_or_else(|| conflict::shards(shards, reason, layers))
}

/// The placements that the settings allow, in the order in which they win a tie: replicas, tensor
/// parallel, whole layers (pipeline parallel), and within each the fewest shards.
fn placements(inputs: &PlanInputs) -> Vec<Placement> {
    let gpus = inputs.machine.gpus.len();
    let Requested { shards: asked, split: only, .. } = inputs.requested;
    let whole = Placement { replicas: gpus.max(1), ..Placement::WHOLE };
    let mut placements = Vec::from_iter((gpus == 0 || asked.unwrap_or(1) == 1).then_some(whole));
    // Without --num-shard, try only shard counts that leave no GPU idle.
    let counts = (2..=gpus).filter(|&n| asked.map_or(gpus.is_multiple_of(n), |asked| n == asked));
    for split in [Split::TensorParallel, Split::Layers] {
        let placed = |shards| Placement { replicas: gpus / shards, shards, split };
        if only.is_none_or(|only| only == split) {
            placements.extend(counts.clone().map(placed));
        }
    }
    placements
}

/// How well a placement serves, the weightiest part first. None counts beyond what is needed, so that
/// among placements that suffice the first wins, which has the least traffic between GPUs.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    /// One replica's KV cache, if `--max-batch-total-tokens` asks for a size.
    asked_cache: usize,
    longest_request: usize,
    /// How many usual requests run at once.
    room: usize,
}

impl Merit {
    fn enough(inputs: &PlanInputs, wanted: &Limits, usual: &Limits) -> Self {
        let is_asked = inputs.requested.max_batch_total_tokens.is_some();
        Self {
            asked_cache: if is_asked { wanted.max_batch_total_tokens } else { 0 },
            longest_request: usual.max_total_tokens,
            room: if is_asked { 0 } else { usual.max_concurrent_requests },
        }
    }

    /// `usual` is the same placement's plan under the usual limits.
    fn of(plan: &Plan, usual: &Plan, enough: Self) -> Self {
        let longest_request = if usual.fits { usual.limits.max_total_tokens } else { 0 };
        Self {
            asked_cache: plan.limits.max_batch_total_tokens.min(enough.asked_cache),
            longest_request: longest_request.min(enough.longest_request),
            room: usual.usual_room().min(enough.room),
        }
    }

    /// Whether it alone has the cache that was asked for, or is in some part over twice as good.
    fn dwarfs(self, other: Self, enough: Self) -> bool {
        let parts = |it: Self| [it.asked_cache, it.longest_request, it.room];
        let is_twice =
            parts(self).into_iter().zip(parts(other)).any(|(own, other)| own > 2 * other);
        let alone_obeys =
            self.asked_cache == enough.asked_cache && other.asked_cache < enough.asked_cache;
        self > other && (is_twice || alone_obeys)
    }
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
