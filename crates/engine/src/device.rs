//! The back ends, and how a plan is loaded onto one.

use std::sync::Arc;
use std::time::Duration;

use cpu::Cpu;
use cuda::{Cuda, Driver, Emulator, Nvidia, Properties, allowance};
use ir::{
    AdapterSource, Backend, Capacity, Fault, Layout, Picked, Precision, Program, ReadError, Shards,
    Slot, Split, Step, TensorSource,
};
use plan::{Gpu, MemoryBudget, Placement};
use sched::Bounds;
use serde::{Deserialize, Serialize};

use crate::known_answer::Check;
use crate::{Blueprint, Error, Pair, Pipeline, host};

/// GPUs of this machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    pub described: Vec<Gpu>,
    /// The CUDA device index of each GPU in `described`.
    pub numbers: Vec<usize>,
    pub are_emulated: bool,
    /// Whether they run under compute-sanitizer.
    pub are_sanitized: bool,
}

impl Gpus {
    /// Every GPU that NVIDIA's driver lists. Fails if a library that they need is missing or unfit.
    pub fn present() -> Result<Self, Fault> {
        let listed = Nvidia::list()?;
        if !listed.is_empty() {
            Nvidia::compiler()?;
        }
        Ok(Self::new(listed, false))
    }

    pub fn emulated(count: usize) -> Self {
        Self::new(vec![Emulator::properties(); count], true)
    }

    /// Those at these places in `described`.
    pub fn only(&self, places: &[usize]) -> Self {
        Self {
            described: places.iter().map(|&place| self.described[place].clone()).collect(),
            numbers: places.iter().map(|&place| self.numbers[place]).collect(),
            ..*self
        }
    }

    /// Opens the GPUs with these device indices, for one replica.
    pub fn open(&self, numbers: &[usize]) -> Result<Box<dyn Driver>, Fault> {
        Ok(match self.are_emulated {
            true => Box::new(Emulator::new(numbers.len())),
            false => Box::new(Nvidia::open(numbers)?),
        })
    }

    fn new(listed: Vec<Properties>, are_emulated: bool) -> Self {
        let numbers = (0..listed.len()).collect();
        let describe = |Properties { name, bytes, capability }| Gpu {
            name,
            memory: MemoryBudget::installed(bytes),
            capability,
            bandwidth: None,
        };
        let described = listed.into_iter().map(describe).collect();
        Self { described, numbers, are_emulated, are_sanitized: false }
    }
}

/// One replica of the model, loaded on its back end.
pub enum Device {
    Cpu(Box<Cpu>),
    Cuda(Box<Cuda>),
}

impl Backend for Device {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        match self {
            Self::Cpu(cpu) => cpu.run(step),
            Self::Cuda(cuda) => cuda.run(step),
        }
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        match self {
            Self::Cpu(cpu) => cpu.picked(index),
            Self::Cuda(cuda) => cuda.picked(index),
        }
    }
}

impl Pipeline for Device {
    fn depth(&self) -> usize {
        match self {
            Self::Cpu(_) => 1,
            Self::Cuda(cuda) => cuda.depth(),
        }
    }

    fn begin(&mut self, step: &Step) -> Result<(), Fault> {
        match self {
            Self::Cpu(cpu) => cpu.run(step),
            Self::Cuda(cuda) => cuda.begin(step),
        }
    }

    fn finish(&mut self) -> Result<(), Fault> {
        match self {
            Self::Cpu(_) => Ok(()),
            Self::Cuda(cuda) => cuda.finish(),
        }
    }

    fn adapt(&mut self, slot: Slot, source: &dyn AdapterSource) -> Result<(), ReadError> {
        match self {
            Self::Cpu(cpu) => cpu.adapt(slot, source),
            Self::Cuda(cuda) => {
                cuda.adapt(slot, source).map_err(|error| ReadError(error.to_string()))
            }
        }
    }
}

/// A program, and where its weights come from.
pub type Loadable<'a> = (&'a Program, &'a dyn TensorSource);

/// The part of a [`Blueprint`] that loading needs, down to each buffer's offset. It is
/// serializable, so that it can be sent to the engine's process.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoadPlan {
    precision: Precision,
    pub bounds: Bounds,
    pub placement: Placement,
    layouts: Vec<Layout>,
    draft: Option<(Capacity, Layout)>,
    gpus: Gpus,
    threads: usize,
    isa: String,
    /// Whether GPUs must pass the known-answer check before they get the model.
    pub checks_gpus: bool,
    /// How long GPUs may take before they count as hung, if the user has said.
    pub gpu_timeout: Option<Duration>,
}

impl LoadPlan {
    pub fn new(Blueprint { plan, threads, isa, gpus, .. }: &Blueprint) -> Self {
        Self {
            precision: plan.precision,
            bounds: plan.bounds,
            placement: plan.placement.unwrap_or(Placement::WHOLE),
            layouts: plan.layouts.clone(),
            draft: plan.draft.as_ref().map(|draft| (draft.capacity, draft.layout.clone())),
            gpus: gpus.clone(),
            threads: *threads,
            isa: isa.to_string(),
            checks_gpus: true,
            gpu_timeout: gpus.are_sanitized.then_some(Duration::MAX),
        }
    }

    /// Loads the first replica. `program` must be the one that was planned.
    pub fn load(&self, program: &Program, source: &dyn TensorSource) -> Result<Device, Error> {
        if !self.gpus.described.is_empty() {
            return self.open(program, 0)?.load(source);
        }
        self.load_on_cpu((program, source), self.bounds.capacity, self.layouts[0].clone())
    }

    fn load_on_cpu(
        &self,
        (program, source): Loadable,
        capacity: Capacity,
        layout: Layout,
    ) -> Result<Device, Error> {
        let setup = cpu::Setup {
            program: program.clone(),
            capacity,
            layout,
            precision: self.precision,
            threads: self.threads,
            isa: host::isa(Some(&self.isa))?,
        };
        Ok(Device::Cpu(Box::new(Cpu::load(setup, source)?)))
    }

    /// Opens one replica's GPUs, and checks them.
    fn open(&self, program: &Program, replica: usize) -> Result<Opened, Error> {
        let Self { precision, placement, ref gpus, .. } = *self;
        let numbers = &gpus.numbers[replica * placement.shards..][..placement.shards];
        let shard = |it: &Program| placement.shard(it, &gpus.described).expect("it was planned so");
        let setup = cuda::Setup {
            shards: Arc::new(shard(program)),
            layouts: self.layouts.clone(),
            capacity: self.bounds.capacity,
            precision,
            depth: placement.steps_in_flight(),
            capability: gpus.described[replica * placement.shards].capability,
            timeout: self.gpu_timeout,
            warms_up: true,
            beside_bytes: 0,
            is_apart: gpus.are_sanitized,
        };
        let mut driver = gpus.open(numbers).map_err(cuda::LoadError::from)?;
        if self.checks_gpus {
            let open = |number| gpus.open(&[number]);
            let check = Check { setup: &setup, shard: &shard, numbers, open: &open };
            driver = check.run(driver, program)?;
        }
        Ok(Opened { driver, setup })
    }

    /// Loads every replica, and then the draft model beside each, if one was planned.
    pub fn load_all(&self, model: Loadable, draft: Option<Loadable>) -> Result<Vec<Pair>, Error> {
        let pair = |(replica, model)| {
            let draft = draft.zip(self.draft.clone());
            let draft = draft.map(|(draft, planned)| self.load_draft(draft, planned, replica));
            Ok(Pair::new(model, draft.transpose()?))
        };
        self.load_replicas(model)?.into_iter().enumerate().map(pair).collect()
    }

    /// It needs no known-answer check, since the model verifies all that it proposes.
    fn load_draft(
        &self,
        (program, source): Loadable,
        (capacity, layout): (Capacity, Layout),
        replica: usize,
    ) -> Result<Device, Error> {
        let first = replica * self.placement.shards;
        let Some(&Gpu { capability, .. }) = self.gpus.described.get(first) else {
            return self.load_on_cpu((program, source), capacity, layout);
        };
        let peers =
            if self.placement.split == Split::TensorParallel { self.placement.shards } else { 1 };
        let nccl = allowance::device(capability, peers) - allowance::device(capability, 1);
        let setup = cuda::Setup {
            shards: Arc::new(Shards::whole(program)),
            layouts: vec![layout],
            capacity,
            precision: self.precision,
            depth: 1,
            capability,
            timeout: self.gpu_timeout,
            warms_up: true,
            beside_bytes: self.layouts[0].bytes + nccl + allowance::DRAFT_BYTES,
            is_apart: self.gpus.are_sanitized,
        };
        let driver = self.gpus.open(&[self.gpus.numbers[first]]).map_err(cuda::LoadError::from)?;
        Opened { driver, setup }.load(source)
    }

    /// Each loads on a thread of its own.
    fn load_replicas(&self, (program, source): Loadable) -> Result<Vec<Device>, Error> {
        let replicas = 0..self.placement.replicas;
        if replicas.len() == 1 {
            return Ok(vec![self.load(program, source)?]);
        }
        let open = |replica| self.open(program, replica);
        // A check frees pinned memory, which waits for every GPU and holds up their launches. If
        // another replica had launched only part of an exchange, neither could go on
        // (NVIDIA/nccl issue 48).
        let opened = match self.placement.split {
            Split::TensorParallel => replicas.map(open).collect(),
            Split::Whole | Split::Layers => on_threads(replicas, open),
        };
        on_threads(opened?, |opened| opened.load(source))
    }
}

/// The GPUs of one replica, ready for its weights.
struct Opened {
    driver: Box<dyn Driver>,
    setup: cuda::Setup,
}

impl Opened {
    fn load(self, source: &dyn TensorSource) -> Result<Device, Error> {
        Ok(Device::Cuda(Box::new(Cuda::load(self.driver, self.setup, source)?)))
    }
}

fn on_threads<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<U, Error> + Sync,
) -> Result<Vec<U>, Error> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|it| it.join().expect("loading does not panic")).collect()
    })
}
