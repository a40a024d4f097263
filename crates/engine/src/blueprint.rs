//! From `config.json` and the settings to a plan, and from the plan to a loaded back end.

use std::collections::BTreeSet;

use cpu::Isa;
use ir::TensorSource;
use models::{Model, Purpose, Saved};
use plan::{Edge, Machine, Plan, Question, Room, Subject, Wishes};
use sched::MAX_BEAMS;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use store::{Major, Repository};

use crate::device::Recipe;
use crate::{Device, Error, Gpus, host};

/// Whatever else is `None` comes from the machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// Which of its heads the model runs with. `None` is the one that it was saved with.
    pub purpose: Option<Purpose>,
    pub facts: Facts,
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    /// The name of an [`Isa`].
    pub cpu_kernels: Option<String>,
    /// With none, the model runs on the CPU.
    pub gpus: Gpus,
    pub wishes: Wishes,
}

/// What a model's other files add to `config.json`, as far as that bears on its memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    /// As in [`Saved::tensors`].
    pub tensors: Option<BTreeSet<String>>,
    /// The cache that the beams of `generation_config.json` take.
    beam_tokens: usize,
}

impl Facts {
    /// Whether it takes the names of a model's tensors to tell which of them are tied.
    pub fn needs_tensors(repository: &Repository) -> bool {
        repository.saved_by() == Major::Five && repository.config()["tie_word_embeddings"] != false
    }

    pub fn read(repository: &Repository) -> Result<Self, store::Error> {
        let tensors = Self::needs_tensors(repository).then(|| repository.tensor_names());
        let tensors = tensors.transpose()?;
        Ok(Self { tensors, ..Self::without_tensors(repository) })
    }

    /// For a plan, which needs no weights.
    pub fn at_hand(repository: &Repository) -> Self {
        Self::read(repository).unwrap_or_else(|_| Self::without_tensors(repository))
    }

    /// A start reports a broken file when it reads the model's defaults.
    fn without_tensors(repository: &Repository) -> Self {
        let generation = repository.json("generation_config.json").ok().flatten();
        Self { tensors: None, beam_tokens: generation.as_ref().map_or(0, beam_tokens) }
    }
}

/// All that is decided before a weight is read.
#[derive(Clone, Debug)]
pub struct Blueprint {
    pub model: Model,
    pub facts: Facts,
    pub plan: Plan,
    pub threads: usize,
    pub isa: Isa,
    pub gpus: Gpus,
}

/// A blueprint with the usual memory for the edge.
pub fn prepare(config: &Value, options: &Options) -> Result<Blueprint, Error> {
    Blueprint::new(config, options, Edge::default())
}

impl Options {
    /// The model that would run.
    pub fn model(&self, config: &Value) -> Result<Model, models::Error> {
        models::describe_for(Saved { config, tensors: self.facts.tensors.as_ref() }, self.purpose)
    }

    pub fn threads(&self) -> Result<usize, Error> {
        host::threads(self.threads)
    }

    /// This machine.
    pub fn machine(&self) -> Result<Machine, Error> {
        let memory = Room::of(self.memory.map_or_else(host::memory, Ok)?);
        Ok(Machine { memory, threads: self.threads()?, gpus: self.gpus.described.clone() })
    }

    /// What the planner is asked, for the `model` that `config` describes.
    pub fn question<'a>(
        &self,
        config: &Value,
        model: &'a Model,
        machine: Machine,
        edge: Edge<'a>,
    ) -> Question<'a> {
        let beam_tokens = beam_tokens(config).max(self.facts.beam_tokens);
        let subject = Subject {
            program: &model.program,
            positions: model.positions,
            float: model.float,
            reads: model.reads(),
            beam_tokens: if model.reads() { 0 } else { beam_tokens },
        };
        Question { subject, wishes: self.wishes.clone(), machine, edge }
    }
}

/// A model such as bart-large-cnn searches with beams unasked, so even the smallest cache must
/// have room for them beside the longest input.
fn beam_tokens(config: &Value) -> usize {
    let number = |key, most: usize| config[key].as_u64().map(|number| most.min(number as usize));
    let beams = number("num_beams", MAX_BEAMS).filter(|&beams| beams > 1).unwrap_or(0);
    beams * number("max_length", 1024).unwrap_or(20).next_multiple_of(ir::PAGE_TOKENS)
}

impl Blueprint {
    /// Fails with the shortfall and its fixes if the model does not fit.
    pub fn new(config: &Value, options: &Options, edge: Edge) -> Result<Self, Error> {
        let model = options.model(config)?;
        let (machine, isa) = (options.machine()?, host::isa(options.cpu_kernels.as_deref())?);
        let threads = machine.threads;
        let plan = options.question(config, &model, machine, edge).plan()?;
        if !plan.fits {
            return Err(Error::DoesNotFit(Box::new(plan)));
        }
        Ok(Self {
            model,
            facts: options.facts.clone(),
            plan,
            threads,
            isa,
            gpus: options.gpus.clone(),
        })
    }

    /// Takes the memory of the plan's first replica, and fills it from `source`.
    pub fn load(&self, source: &dyn TensorSource) -> Result<Device, Error> {
        Recipe::new(self).load(&self.model.program, source, 0)
    }
}
