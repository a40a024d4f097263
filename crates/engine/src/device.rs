//! The back ends, and how a plan is loaded onto one.

use std::sync::Arc;

use cpu::Cpu;
use cuda::{Cuda, Driver, Emulator, Nvidia, Properties};
use ir::{
    AdapterSource, Backend, Fault, Layout, Picked, Precision, Program, ReadError, Slot, Step,
    TensorSource,
};
use plan::{Gpu, MemoryBudget, Placement};
use sched::Bounds;
use serde::{Deserialize, Serialize};

use crate::{Blueprint, Error, Pipeline, host};

/// GPUs of this machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    pub described: Vec<Gpu>,
    /// The CUDA device index of each GPU in `described`.
    pub numbers: Vec<usize>,
    pub are_emulated: bool,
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

    fn new(listed: Vec<Properties>, are_emulated: bool) -> Self {
        let numbers = (0..listed.len()).collect();
        let describe = |Properties { name, bytes, capability }| Gpu {
            name,
            memory: MemoryBudget::installed(bytes),
            capability,
            bandwidth: None,
        };
        Self { described: listed.into_iter().map(describe).collect(), numbers, are_emulated }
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
            Self::Cuda(_) => Err(ReadError("slots are not supported on a GPU".into())),
        }
    }
}

/// The part of a [`Blueprint`] that loading needs, down to each buffer's offset. It is
/// serializable, so that it can be sent to the engine's process.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoadPlan {
    precision: Precision,
    pub bounds: Bounds,
    pub placement: Placement,
    layouts: Vec<Layout>,
    gpus: Gpus,
    threads: usize,
    isa: String,
}

impl LoadPlan {
    pub fn new(Blueprint { plan, threads, isa, gpus, .. }: &Blueprint) -> Self {
        Self {
            precision: plan.precision,
            bounds: plan.bounds,
            placement: plan.placement.unwrap_or(Placement::WHOLE),
            layouts: plan.layouts.clone(),
            gpus: gpus.clone(),
            threads: *threads,
            isa: isa.to_string(),
        }
    }

    /// Loads one replica. `program` must be the one that was planned.
    pub fn load(
        &self,
        program: &Program,
        source: &dyn TensorSource,
        replica: usize,
    ) -> Result<Device, Error> {
        let Self { precision, placement, threads, ref gpus, .. } = *self;
        let capacity = self.bounds.capacity;
        let mut layouts = self.layouts.clone();
        if gpus.described.is_empty() {
            let program = program.clone();
            let layout = layouts.remove(0);
            let isa = host::isa(Some(&self.isa))?;
            let setup = cpu::Setup { program, capacity, layout, precision, threads, isa };
            return Ok(Device::Cpu(Box::new(Cpu::load(setup, source)?)));
        }
        let driver: Box<dyn Driver> = if gpus.are_emulated {
            Box::new(Emulator::new(placement.shards))
        } else {
            let numbers = &gpus.numbers[replica * placement.shards..][..placement.shards];
            Box::new(Nvidia::open(numbers).map_err(cuda::LoadError::from)?)
        };
        let shards = placement.shard(program, &gpus.described).expect("it was planned so");
        let shards = Arc::new(shards);
        let depth = placement.steps_in_flight();
        let capability = gpus.described.iter().map(|gpu| gpu.capability).min().unwrap_or(0);
        let (timeout, warms_up) = (None, true);
        let setup = cuda::Setup {
            shards,
            layouts,
            capacity,
            precision,
            depth,
            capability,
            timeout,
            warms_up,
        };
        Ok(Device::Cuda(Box::new(Cuda::load(driver, setup, source)?)))
    }

    /// Loads every replica, each on a thread of its own.
    pub fn load_all(
        &self,
        program: &Program,
        source: &dyn TensorSource,
    ) -> Result<Vec<Device>, Error> {
        std::thread::scope(|scope| {
            let start = |replica| scope.spawn(move || self.load(program, source, replica));
            let others: Vec<_> = (1..self.placement.replicas).map(start).collect();
            let first = self.load(program, source, 0);
            let others = others.into_iter().map(|it| it.join().expect("loading does not panic"));
            [first].into_iter().chain(others).collect()
        })
    }
}
