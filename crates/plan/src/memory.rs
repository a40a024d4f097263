//! Adds up the memory that a set of limits takes.

use ir::{Layout, Lora, MatrixId, Program, Step};
use sched::{Bounds, Scheduler};
use serde::Serialize;

use crate::{DraftPlan, DraftSpec, Gpu, Limits, Placement, PlanInputs, allowance};

/// The memory of the host or of one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Memory {
    pub name: String,
    pub capacity_bytes: usize,
    pub planned_bytes: usize,
    pub parts: Parts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Parts {
    pub weights: usize,
    /// The KV cache, and any recurrent states.
    pub cache: usize,
    /// The largest step's values and logits, and the kernels' scratch, which loading borrows.
    pub activations: usize,
    /// The scheduler's tables, the step's description, and the tokens and floats of waiting jobs.
    pub scheduler: usize,
    /// Request handling: bodies, tokenizing and queues.
    pub edge: usize,
    /// The processes that run grammars, chat templates and other work under a cap.
    pub helpers: usize,
    /// An allowance for code, stacks and the tokenizer, or for a GPU's context.
    pub runtime: usize,
}

/// Adds up the host's memory. `backend` is the bytes that the back end keeps on the host for each
/// step in flight. `layout` counts only if the model runs on the CPU.
pub(crate) fn host(
    inputs: &PlanInputs,
    placement @ Placement { replicas, shards, .. }: Placement,
    limits: &Limits,
    bounds: &Bounds,
    layout: &Layout,
    backend: usize,
    draft: Option<&DraftPlan>,
) -> Memory {
    // The front keeps each job's floats too, and what they were made from. A few more copies are on
    // their way.
    let floats = (3 * bounds.float_jobs() + 4) * bounds.floats() * size_of::<f32>();
    let jobs = bounds.jobs * limits.max_input_tokens * size_of::<u32>() + floats;
    let mut parts = if inputs.on_gpu() {
        Parts { runtime: cuda::allowance::host(replicas * shards), ..Parts::default() }
    } else {
        Parts::of([layout].into_iter().chain(draft.map(|draft| &draft.layout)))
    };
    parts.activations += replicas * draft.map_or(0, |draft| draft.backend_bytes);
    let steps = replicas * placement.steps_in_flight();
    parts.activations += steps * backend + replicas * adapter_loading(inputs.spec.program);
    let is_quantized =
        |draft: DraftSpec| draft.program.matrices.iter().any(|it| it.quantized.is_some());
    if inputs.spec.is_quantized() || inputs.spec.draft.is_some_and(is_quantized) {
        parts.activations += inputs.machine.threads * allowance::DECODING_BYTES;
    }
    parts.scheduler =
        replicas * Scheduler::bytes(bounds) + steps * Step::bytes(&bounds.capacity) + jobs;
    parts.edge = limits.edge_bytes;
    parts.helpers = (inputs.edge.helpers)(inputs.spec, limits);
    parts.runtime += allowance::runtime(inputs.spec, &parts);
    Memory::new("host", inputs.machine.memory.bytes, parts)
}

/// An adapter comes into its slot a layer at a time: whole, cut for a device, and packed.
fn adapter_loading(program: &Program) -> usize {
    let floats = |(id, lora): (MatrixId, Lora)| {
        lora.rank * (program.matrix(id).inputs() + program.matrix(id).outputs())
    };
    3 * size_of::<f32>() * program.loras().map(floats).max().unwrap_or(0)
}

/// Adds up each GPU's memory. `layouts` has an entry for each shard of one replica.
pub(crate) fn devices(
    inputs: &PlanInputs,
    Placement { replicas, shards, .. }: Placement,
    peers: usize,
    layouts: &[Layout],
    draft: Option<&DraftPlan>,
) -> Vec<Memory> {
    let memory = |(index, gpu): (usize, &Gpu)| {
        let draft = draft.filter(|_| index % shards == 0).map(|draft| &draft.layout);
        let runtime = cuda::allowance::device(gpu.capability, peers)
            + draft.map_or(0, |_| cuda::allowance::DRAFT_BYTES);
        let layouts = [&layouts[index % shards]].into_iter().chain(draft);
        let is_used = index < replicas * shards;
        let parts =
            if is_used { Parts { runtime, ..Parts::of(layouts) } } else { Parts::default() };
        Memory::new(&gpu.name, gpu.memory.bytes, parts)
    };
    inputs.machine.gpus.iter().enumerate().map(memory).collect()
}

impl Parts {
    pub(crate) fn of<'a>(layouts: impl IntoIterator<Item = &'a Layout>) -> Self {
        let mut parts = Self::default();
        for layout in layouts {
            let weights = layout.cache[0].offset;
            let cache: usize = layout.cache.iter().chain(&layout.states).map(|it| it.bytes).sum();
            parts.weights += weights;
            parts.cache += cache;
            parts.activations += layout.bytes - weights - cache;
        }
        parts
    }

    pub fn named(&self) -> [(&'static str, usize); 7] {
        [
            ("weights", self.weights),
            ("cache", self.cache),
            ("activations", self.activations),
            ("scheduler", self.scheduler),
            ("edge", self.edge),
            ("helpers", self.helpers),
            ("runtime", self.runtime),
        ]
    }
}

impl Memory {
    fn new(name: &str, capacity_bytes: usize, parts: Parts) -> Self {
        let planned_bytes =
            parts.named().into_iter().fold(0, |sum, part| part.1.saturating_add(sum));
        Self { name: name.to_owned(), capacity_bytes, planned_bytes, parts }
    }

    pub fn fits(&self) -> bool {
        self.shortfall() == 0
    }

    pub fn shortfall(&self) -> usize {
        self.planned_bytes.saturating_sub(self.capacity_bytes)
    }
}
