//! Where a plan gives less than was asked for, or than is usual, and why.

use std::collections::BTreeSet;

use ir::{Lora, PAGE_TOKENS, Split};

use crate::{Bytes, Limits, Parts, Placement, Plan, PlanInputs, Requested};

pub(crate) fn of(inputs: &PlanInputs, wanted: &Limits, plan: &Plan) -> Vec<String> {
    let PlanInputs { spec, edge, requested, .. } = inputs;
    let mut notes = Vec::from_iter(on_formats(inputs, plan));
    notes.extend(on_limits(requested, wanted, &plan.limits));
    if let Some((_, Lora { slots, rank, .. })) = spec.program.loras().next() {
        let bytes = Bytes(plan.layouts.iter().flat_map(|it| &it.slots).map(|it| it.bytes).sum());
        notes.push(format!(
            "{bytes} of the weights are slots for adapters: {slots}, of rank {rank}"
        ));
    }
    if let Some(draft) = &plan.draft {
        let Parts { weights, cache, activations, .. } = Parts::of([&draft.layout]);
        let [weights, cache, activations] = [weights, cache, activations].map(Bytes);
        notes.push(format!(
            "the draft model takes {weights} of the weights, {cache} of the cache and \
             {activations} of the activations"
        ));
        if plan.shards.split == Split::Layers {
            notes.push("with a draft model, GPUs that hold whole layers work one at a time".into());
        }
    }
    let (layers, capacity) = (plan.bounds.layers, plan.bounds.capacity);
    if let Some(window) = layers.window.filter(|_| capacity.window_pages < capacity.pages) {
        let tokens = capacity.window_pages * PAGE_TOKENS;
        notes.push(format!("the layers with a window keep each sequence's last {window} tokens, and {tokens} in all"));
    }
    if layers.is_recurrent && !spec.is_encoder_task {
        notes.push(
            "with recurrent layers there is no beam search, speculation or prefix caching".into(),
        );
    }
    if plan.host.parts.helpers < (edge.helpers)(*spec, wanted) {
        notes.push("one helper runs all grammars and chats, to fit the memory".into());
    }
    if let Some(Placement { replicas, shards, .. }) = plan.placement
        && let idle @ 1.. = plan.devices.len().saturating_sub(replicas * shards)
    {
        notes.push(format!("--num-shard {shards} leaves {idle} of the GPUs idle"));
    }
    notes
}

/// What becomes of the matrices that the checkpoint has quantized.
fn on_formats(inputs: &PlanInputs, plan: &Plan) -> Option<String> {
    let quantized = inputs.spec.program.matrices.iter().filter(|it| it.quantized.is_some());
    let fate = |matrix| match plan.precision.format_of(matrix) {
        format if matrix.keeps(format) => format!("kept as they are ({format})"),
        ir::Format::Float(float) => format!("decoded to {float}"),
        format => format!("rounded again, to {format}"),
    };
    let fates = Vec::from_iter(quantized.map(fate).collect::<BTreeSet<_>>());
    (!fates.is_empty()).then(|| {
        format!("the checkpoint's quantized weights are {}", fates.join(", or in some layers "))
    })
}

/// A note for each limit that differs from what was wanted or asked for.
fn on_limits(requested: &Requested, wanted: &Limits, limits: &Limits) -> Vec<String> {
    let values = |limits: &Limits| {
        [
            ("--max-input-tokens", limits.max_input_tokens, requested.max_input_tokens),
            ("--max-total-tokens", limits.max_total_tokens, requested.max_total_tokens),
            (
                "--max-batch-total-tokens",
                limits.max_batch_total_tokens,
                requested.max_batch_total_tokens,
            ),
            ("--max-batch-prefill-tokens", limits.max_batch_prefill_tokens, None),
            ("--max-batch-size", limits.max_batch_size, None),
        ]
    };
    let lowered = values(limits).into_iter().zip(values(wanted));
    let notes = lowered.filter_map(|((flag, value, asked), (_, wanted, _))| match asked {
        _ if value < wanted => {
            Some(format!("{flag} is lowered from {wanted} to {value}, to fit the memory"))
        }
        Some(asked) if value < asked => {
            Some(format!("{flag} is lowered from {asked} to {value}, as no more can be used"))
        }
        Some(asked) if value > asked => {
            Some(format!("{flag} is raised from {asked} to {value}, to hold the model's beams"))
        }
        _ => None,
    });
    notes.collect()
}
