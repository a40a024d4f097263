//! A draft model's part of a plan. It is an allocation of its own beside the model's, on the CPU or
//! on the first GPU of each replica, at the same precision and with as many pages.

use std::sync::Arc;

use ir::{Capacity, Layout, Program, Shards, Sizes};
use sched::{DraftModel, StepCost};

use crate::layout::Footprint;
use crate::{Conflict, PlanInputs};

/// The draft model to be planned for.
#[derive(Clone, Copy, Debug)]
pub struct DraftSpec<'a> {
    pub program: &'a Program,
    pub positions: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct DraftPlan {
    /// Its program, whole.
    pub shards: Arc<Shards>,
    pub capacity: Capacity,
    pub layout: Layout,
    /// What its back end keeps on the host.
    pub(crate) backend_bytes: usize,
}

impl DraftSpec<'_> {
    pub(crate) fn bounds(self) -> DraftModel {
        DraftModel {
            vocabulary: self.program.vocabulary(),
            positions: self.positions.unwrap_or(usize::MAX),
            encoder_ops: self.program.encoder.as_ref().map_or(0, |stage| stage.ops.len()),
            cost: StepCost::default(),
        }
    }
}

/// What does not depend on the limits.
pub(crate) struct DraftFitter {
    bounds: DraftModel,
    shards: Arc<Shards>,
    sizes: Box<dyn Sizes>,
    footprint: Footprint,
}

impl DraftFitter {
    pub fn new(spec: DraftSpec, sizes: Box<dyn Sizes>) -> Self {
        let shards = Arc::new(Shards::whole(spec.program));
        let footprint = Footprint::of_each(&shards, &*sizes).remove(0);
        Self { bounds: spec.bounds(), shards, sizes, footprint }
    }

    /// Beside a model with this capacity.
    pub fn plan(&self, beside: &Capacity) -> DraftPlan {
        let program = &self.shards.programs[0];
        let capacity = Capacity {
            vocabulary: self.bounds.vocabulary,
            source_length: beside.source_length.min(self.bounds.positions),
            own_length: beside.own_length.min(self.bounds.positions),
            window_pages: program.window().map_or(0, |_| beside.pages),
            ..*beside
        };
        DraftPlan {
            shards: Arc::clone(&self.shards),
            capacity,
            layout: self.footprint.lay_out(&capacity, self.sizes.scratch(program, &capacity)),
            backend_bytes: self.sizes.host(&capacity),
        }
    }
}

/// Refuses a draft model whose program cannot work beside the model's.
pub(crate) fn check(inputs: &PlanInputs) -> Result<(), Conflict> {
    let Some(draft) = inputs.spec.draft.map(|draft| draft.program) else { return Ok(()) };
    let is_wide = draft.stores().any(|store| store.heads.size > cuda::LARGEST_HEAD);
    if is_wide && inputs.on_gpu() {
        return Err(Conflict::Draft("its heads are too wide for a GPU".into()));
    }
    let generates = !inputs.spec.is_encoder_task && inputs.spec.media_rows.is_none();
    check_draft(inputs.spec.program, generates, draft)
}

/// The part of that which holds on any machine. `generates` is whether the model makes text of text.
pub fn check_draft(
    program: &ir::Program,
    generates: bool,
    draft: &ir::Program,
) -> Result<(), Conflict> {
    let reason = match (program.encoder.is_some(), draft.encoder.is_some()) {
        _ if !generates => "the model does not generate text from text",
        _ if program.is_recurrent() => {
            "the model has recurrent layers, which cannot take back a draft"
        }
        _ if draft.is_recurrent() => "it has recurrent layers, which cannot take back a draft",
        (true, false) => "the model is an encoder-decoder and it is not",
        (false, true) => "it is an encoder-decoder and the model is not",
        _ => return Ok(()),
    };
    Err(Conflict::Draft(reason.into()))
}
