//! A draft model: its files, whether it suits the model, and the back end that runs the two.

use ir::{AdapterSource, Backend, Fault, Picked, ReadError, Slot, Step};
use models::{Model, Purpose};
use plan::Conflict;
use store::{Repository, Tokenizer};

use crate::{Device, Error, Facts, Pipeline, os};

/// A draft model of which no weight has been read.
#[derive(Debug)]
pub struct Draft {
    pub repository: Repository,
    pub facts: Facts,
    pub model: Model,
}

impl Draft {
    pub fn new(repository: Repository, facts: Facts) -> Result<Self, Error> {
        let name = repository.name();
        let refuse = |reason| Err(Conflict::Draft(reason).into());
        if repository.is_adapter()? {
            return refuse(format!("{name} is an adapter, and not a whole model"));
        }
        match models::describe_for(facts.saved(repository.config(), None), None) {
            Ok(model) if model.purpose == Purpose::Generation => {
                Ok(Self { repository, facts, model })
            }
            Ok(_) => refuse(format!("{name} does not generate text from text")),
            Err(error) => refuse(format!("the engine cannot run {name}: {error}")),
        }
    }

    /// Fails unless every id means the same token to both models.
    pub fn check_vocabulary(&self, model: &Repository) -> Result<(), Error> {
        // One tokenizer at a time, since the plan has room to build only one.
        let tokens = |tokenizer: Tokenizer| {
            Vec::from_iter((0..tokenizer.vocab_size() as u32).map(|id| tokenizer.id_to_token(id)))
        };
        let own = tokens(self.repository.tokenizer()?);
        let wanted = tokens(model.tokenizer()?);
        let difference = if own.len() != wanted.len() {
            Some(format!("it has {} tokens, and the model {}", own.len(), wanted.len()))
        } else {
            (0..own.len()).find(|&id| own[id] != wanted[id]).map(|id| {
                let [own, wanted] = [&own[id], &wanted[id]].map(|it| it.as_deref().unwrap_or(""));
                format!("token {id} is {own:?} to it, and {wanted:?} to the model")
            })
        };
        drop((own, wanted));
        os::release_free_memory();
        let name = self.repository.name();
        difference.map_or(Ok(()), |difference| {
            Err(Conflict::Draft(format!("{name} has another vocabulary: {difference}")).into())
        })
    }
}

/// One replica of the model, with its draft model if it has one.
pub struct Pair {
    model: Device,
    draft: Option<Device>,
    /// Whether the latest step was the draft model's.
    is_drafting: bool,
}

impl Pair {
    pub fn new(model: Device, draft: Option<Device>) -> Self {
        Self { model, draft, is_drafting: false }
    }

    fn turn_to(&mut self, is_drafting: bool) {
        if std::mem::replace(&mut self.is_drafting, is_drafting) != is_drafting
            && let (Device::Cpu(model), Some(Device::Cpu(draft))) =
                (&mut self.model, &mut self.draft)
        {
            model.swap_threads(draft);
        }
    }
}

impl Backend for Pair {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        self.begin(step)?;
        self.finish()
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        self.draft.as_ref().filter(|_| self.is_drafting).unwrap_or(&self.model).picked(index)
    }
}

impl Pipeline for Pair {
    fn depth(&self) -> usize {
        if self.draft.is_some() { 1 } else { self.model.depth() }
    }

    fn begin(&mut self, step: &Step) -> Result<(), Fault> {
        self.turn_to(false);
        self.model.begin(step)
    }

    fn finish(&mut self) -> Result<(), Fault> {
        self.model.finish()
    }

    fn run_draft(&mut self, step: &Step) -> Result<(), Fault> {
        self.turn_to(true);
        self.draft.as_mut().expect("the plan has a draft model").run(step)
    }

    fn adapt(&mut self, slot: Slot, source: &dyn AdapterSource) -> Result<(), ReadError> {
        self.model.adapt(slot, source)
    }
}
