//! From the models of `--models` to their joint plan. `serve`, `plan`, `check` and `deploy` all
//! come through here.

use anyhow::Result;
use engine::{Blueprint, Facts, Gpus, Model, Options};
use handler::Serving;
use plan::{JointInputs, JointPlan, Machine, Member, Share};
use server::Config;
use store::Repository;

use crate::model::NO_BODIES;
use crate::models_file::{Entry, ModelsFile};
use crate::settings::{Device, Usage};

/// A model of the file that the engine is to serve.
pub struct Candidate<'a> {
    entry: &'a Entry,
    repository: Repository,
    tasks: tasks::Settings,
    options: Options,
    model: Model,
}

impl<'a> Candidate<'a> {
    /// The adapters of `tasks` must have been opened.
    pub fn new(
        entry: &'a Entry,
        repository: &Repository,
        tasks: &tasks::Settings,
        options: &Options,
        facts: Facts,
    ) -> Result<Self> {
        let purpose = tasks.purpose(repository);
        let mut options =
            Options { purpose, facts, slots: tasks.adapters.slots, ..options.clone() };
        // `--edge-memory` is for the bodies of all models together.
        options.requested.edge_bytes = None;
        let model = options.model(repository.config())?;
        Ok(Self { entry, repository: repository.clone(), tasks: tasks.clone(), options, model })
    }

    /// What its engine is started with. `all` are the GPUs that the plan was made for.
    pub fn blueprint(self, share: &Share, all: &Gpus) -> Result<Blueprint> {
        let gpus = Gpus { described: share.offered.clone(), ..all.only(&share.gpus) };
        Ok(Blueprint::planned(self.model, &Options { gpus, ..self.options }, share.plan.clone())?)
    }

    /// The indices of those among the server's GPUs that it may use. `numbers` are what CUDA calls
    /// them.
    fn gpus(&self, numbers: &[usize]) -> Result<Vec<usize>, Usage> {
        let origin = self.entry.given.origin("device");
        let index = |number: &usize| {
            numbers.iter().position(|it| it == number).ok_or_else(|| {
                Usage(format!("{origin} names GPU {number}, but the server's are {numbers:?}"))
            })
        };
        match Some(&self.entry.settings.device).filter(|_| self.entry.has_own("device")) {
            Some(Device::Cpu) => Ok(Vec::new()),
            Some(Device::Cuda(_)) if numbers.is_empty() => {
                Err(Usage(format!("{origin} asks for CUDA, but the server uses no GPU")))
            }
            Some(Device::Cuda(Some(chosen))) => chosen.iter().map(index).collect(),
            _ => Ok((0..numbers.len()).collect()),
        }
    }
}

/// Divides `machine` among the candidates, beside `python_bytes` that Python holds.
pub fn plan(
    file: &ModelsFile,
    candidates: &[Candidate],
    machine: Machine,
    config: &Config,
    python_bytes: usize,
) -> Result<JointPlan> {
    let numbers = match &file.settings.device {
        Device::Cuda(Some(numbers)) => numbers.clone(),
        _ => (0..machine.gpus.len()).collect(),
    };
    let costs = Vec::from_iter(candidates.iter().map(|Candidate { tasks, repository, .. }| {
        (|limits: &_| tasks.tokenizing_bytes(limits), tasks.helper_bytes(repository))
    }));
    let mut models = Vec::new();
    let mut notes = Vec::new();
    for (candidate, (tokenizing, helpers)) in candidates.iter().zip(&costs) {
        let Candidate { entry, repository, options, model, .. } = candidate;
        let threads = match options.threads {
            Some(_) => entry.within(|| Ok(options.threads()?))?,
            None => machine.threads,
        };
        let machine = Machine { threads, ..machine.clone() };
        let edge = NO_BODIES.with(tokenizing, helpers);
        let inputs = options.plan_inputs(repository.config(), model, machine, edge);
        let gpus = candidate.gpus(&numbers)?;
        if gpus.is_empty() && entry.has_own("num_shard") {
            notes.push(format!("{} has no effect on the CPU", entry.given.origin("num_shard")));
        }
        models.push(Member { name: &entry.name, inputs, gpus });
    }
    let request_bytes = match config.edge_bytes {
        Some(bytes) => config.check_memory(bytes, 0).map(|()| bytes..=bytes)?,
        None => config.least_bytes()..=config.wanted_bytes(),
    };
    let inputs = JointInputs { models, machine, request_bytes, python_bytes };
    let plan = inputs.plan().map_err(|conflict| Usage(conflict.to_string()))?;
    Ok(JointPlan { notes, ..plan })
}

/// What a plan says of a model that needs Python.
pub fn python_note(entry: &Entry, serving: &Serving, plan: &JointPlan) -> Option<String> {
    let gpus = match serving.is_planned() || plan.devices.is_empty() {
        true => "",
        false => "; its use of a GPU is not counted, so leave it room with --gpu-memory",
    };
    serving.needs_python().then(|| format!("for {}, {serving}{gpus}", entry.name))
}
