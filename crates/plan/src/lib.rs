//! Decides whether a program fits, and gives every buffer its place.
//!
//! Planning needs neither weights nor a device, and the engine takes memory from the plan and
//! from nowhere else, so a prediction cannot drift from what runs.

mod allowance;
mod bytes;
mod conflict;
mod display;
mod draft;
mod estimate;
mod fit;
mod fixes;
mod hardware;
mod instances;
mod joint;
mod layout;
mod limits;
mod machine;
mod memory;
mod notes;
mod place;
mod requested;
mod sizing;
mod table;
mod workload;

use std::sync::Arc;

use ir::{Float, Layout, Precision, Program, Shards};
use sched::Bounds;
use serde::Serialize;

pub use self::allowance::CODE_BYTES;
pub use bytes::Bytes;
pub use conflict::Conflict;
pub use draft::{DraftPlan, DraftSpec, check_draft};
pub use estimate::Speed;
pub use fixes::{Fix, readable_size, size_flag};
pub use hardware::{Processor, Rates};
pub use instances::{Basis, Instance, PRICES, Price};
pub use joint::{JointInputs, JointPlan, Member, MemberConflict, Share, Total};
pub use layout::{lay_out, lay_out_shards};
pub use limits::{Limits, USUAL_REQUESTS};
pub use machine::{Gpu, Machine, MemoryBudget};
pub use memory::{Memory, Parts};
pub use place::Placement;
pub use requested::{Quantize, Requested};
pub use sizing::{Fleet, MOST_USERS_EACH, Sizer};
pub use workload::{Demand, RequestSize, Workload};

/// All that a plan depends on.
#[derive(Clone)]
pub struct PlanInputs<'a> {
    pub spec: ModelSpec<'a>,
    pub requested: Requested,
    pub machine: Machine,
    pub edge: RequestMemory<'a>,
}

/// The model to be planned for.
#[derive(Clone, Copy, Debug)]
pub struct ModelSpec<'a> {
    pub program: &'a Program,
    /// The longest sequence that the model can take, if there is a limit.
    pub positions: Option<usize>,
    /// The dtype that the checkpoint was saved in.
    pub float: Float,
    /// Whether the model runs an encoder task: it generates nothing, and each input passes through
    /// it once, whole.
    pub is_encoder_task: bool,
    /// Whether the head runs on every row of an input, however wide it is.
    pub reads_every_row: bool,
    /// The rows of an image or of a stretch of a recording, which no limit can lower.
    pub media_rows: Option<usize>,
    /// The tokens of KV cache that the model's default beam search needs beyond greedy decoding's.
    pub beam_tokens: usize,
    /// How many JSON values its `config.json` has.
    pub config_values: usize,
    pub draft: Option<DraftSpec<'a>>,
}

impl ModelSpec<'_> {
    fn is_quantized(&self) -> bool {
        self.program.matrices.iter().any(|matrix| matrix.quantized.is_some())
    }
}

/// The memory for request handling (bodies, answers and connections), unless `--edge-memory` sets
/// it. The plan gives from `least` to `wanted` bytes, and shows the total as `edge`.
#[derive(Clone, Copy)]
pub struct RequestMemory<'a> {
    pub wanted: usize,
    pub least: usize,
    /// The further bytes that tokenizing takes under given limits.
    pub tokenizing: &'a dyn Fn(&Limits) -> usize,
    /// The bytes for helper processes, which the plan shows as a part of its own.
    pub helpers: &'a dyn Fn(ModelSpec, &Limits) -> usize,
}

impl Default for RequestMemory<'_> {
    fn default() -> Self {
        let usual = allowance::USUAL_EDGE_BYTES;
        Self { wanted: usual, least: usual, tokenizing: &|_| 0, helpers: &|_, _| 0 }
    }
}

/// The limits and the memory that a model would be served with. If it does not fit, this describes
/// the smallest plan that the requested settings allow.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub fits: bool,
    pub precision: Precision,
    /// How the model is spread over the GPUs. `None` on a CPU.
    pub placement: Option<Placement>,
    pub host: Memory,
    /// The memory of each GPU.
    pub devices: Vec<Memory>,
    /// The limits on requests and batches. Those on batches apply to each replica.
    pub limits: Limits,
    /// A ceiling on one request's decode speed, from the devices' bandwidth if that is known.
    pub estimated_tokens_per_second: Option<f64>,
    /// How fast it takes in one request's prompt. Only [`Plan::estimate`] sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_prompt_tokens_per_second: Option<f64>,
    /// Where the plan gives less than was asked for, or than is usual, and why.
    pub notes: Vec<String>,
    pub fixes: Vec<Fix>,
    #[serde(skip)]
    pub bounds: Bounds,
    /// The program and the layout of each device of one replica.
    #[serde(skip)]
    pub shards: Arc<Shards>,
    #[serde(skip)]
    pub layouts: Vec<Layout>,
    #[serde(skip)]
    pub draft: Option<DraftPlan>,
}

impl PlanInputs<'_> {
    /// Makes the plan. If the model does not fit, the plan lists ways to make it fit.
    pub fn plan(&self) -> Result<Plan, Conflict> {
        let mut plan = self.plan_without_fixes()?;
        if !plan.fits {
            plan.fixes = fixes::find(self, &plan);
        }
        Ok(plan)
    }

    pub fn plan_without_fixes(&self) -> Result<Plan, Conflict> {
        place::choose(self)
    }

    fn on_gpu(&self) -> bool {
        !self.machine.gpus.is_empty()
    }
}
