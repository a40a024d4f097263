//! What a parent tells its child to load.

use cpu::{Cpu, Setup};
use ir::{Layout, Precision};
use sched::Bounds;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use store::Checkpoint;

use crate::{Blueprint, Error, Tensors, host};

/// The parent's decisions, down to each offset. The child plans nothing, so it cannot differ,
/// whatever has become of the machine's free memory or of `config.json` since.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    /// As JSON.
    config: String,
    checkpoint: Checkpoint,
    precision: Precision,
    pub bounds: Bounds,
    layout: Layout,
    threads: usize,
    isa: String,
    pub rehearse: bool,
}

/// The child's answer: it is ready, or why it is not.
pub type Outcome = Result<(), String>;

impl Order {
    pub fn new(config: &Value, blueprint: &Blueprint, checkpoint: Checkpoint) -> Self {
        Self {
            config: config.to_string(),
            checkpoint,
            precision: blueprint.plan.precision,
            bounds: blueprint.plan.bounds,
            layout: blueprint.plan.layouts[0].clone(),
            threads: blueprint.threads,
            isa: blueprint.isa.to_string(),
            rehearse: false,
        }
    }

    pub fn load(self) -> Result<Cpu, Error> {
        let Self { config, checkpoint, precision, bounds, layout, threads, isa, .. } = self;
        let config = serde_json::from_str(&config).expect("it was written from a value");
        let program = models::describe(&config)?.program;
        let tensors = Tensors::open(&checkpoint, &program)?;
        let (capacity, isa) = (bounds.capacity, host::isa(Some(&isa))?);
        Ok(Cpu::load(Setup { program, capacity, layout, precision, threads, isa }, &tensors)?)
    }
}
