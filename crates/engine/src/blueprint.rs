//! From `config.json` and the settings to a plan, and from the plan to a loaded back end.

use cpu::{Cpu, CpuSizes, Isa, Setup};
use ir::{Sizes, TensorSource};
use models::Model;
use plan::{Host, Plan, Subject, Wishes};
use sched::MAX_BEAMS;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, host};

/// Whatever is `None` comes from the machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    /// The name of an [`Isa`].
    pub cpu_kernels: Option<String>,
    pub wishes: Wishes,
}

/// All that is decided before a weight is read.
#[derive(Clone, Debug)]
pub struct Blueprint {
    pub model: Model,
    pub plan: Plan,
    pub threads: usize,
    pub isa: Isa,
}

/// Fails with the shortfall and its fixes if the model does not fit.
pub fn prepare(config: &Value, options: &Options) -> Result<Blueprint, Error> {
    let model = models::describe(config)?;
    let threads = host::threads(options.threads)?;
    let isa = host::isa(options.cpu_kernels.as_deref())?;
    let subject = Subject {
        program: &model.program,
        positions: model.positions,
        float: model.float,
        beam_tokens: beam_tokens(config),
    };
    let sizes = |precision| Box::new(CpuSizes { precision, threads }) as Box<dyn Sizes>;
    let host = Host { memory: options.memory.map_or_else(host::memory, Ok)?, sizes: &sizes };
    let plan = plan::plan(subject, &options.wishes, host)?;
    if !plan.fits {
        return Err(Error::DoesNotFit(Box::new(plan)));
    }
    Ok(Blueprint { model, plan, threads, isa })
}

/// A model such as bart-large-cnn searches with beams unasked, so even the smallest cache must
/// have room for them beside the longest input.
fn beam_tokens(config: &Value) -> usize {
    let number = |key, most: usize| config[key].as_u64().map(|number| most.min(number as usize));
    let beams = number("num_beams", MAX_BEAMS).filter(|&beams| beams > 1).unwrap_or(0);
    beams * number("max_length", 1024).unwrap_or(20).next_multiple_of(ir::PAGE_TOKENS)
}

impl Blueprint {
    /// Takes the plan's memory and fills it from `source`.
    pub fn load(&self, source: &dyn TensorSource) -> Result<Cpu, Error> {
        let setup = Setup {
            program: self.model.program.clone(),
            capacity: self.plan.bounds.capacity,
            layout: self.plan.layout.clone(),
            precision: self.plan.precision,
            threads: self.threads,
            isa: self.isa,
        };
        Ok(Cpu::load(setup, source)?)
    }
}
