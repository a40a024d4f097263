//! The known-answer check, which GPUs must pass before they get a model.
//!
//! A [`miniature`] of the model runs a few [`steps`] on them, through the code that
//! will serve, and every result is compared with the plain interpreter's. It is gone again before
//! the model takes its memory.

mod adapters;
mod miniature;
mod steps;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cuda::{Cuda, CudaSizes, Driver, LoadError, Setup};
use ir::{Backend, Fault, Float, Fp8, Program, Shards, Split};
use plain::{CoarseWeights, Interpreter};

use crate::Error;

/// The steps that are run again as CUDA graphs, which launch the same kernels.
const GRAPH_STEPS: [usize; 3] = [0, 1, 2];

/// How often each kernel was launched in a step.
type Launches = BTreeMap<String, usize>;

/// The devices of one replica, and what they are about to load.
pub struct Check<'a> {
    pub setup: &'a Setup,
    /// Splits a program as the model is split.
    pub shard: &'a dyn Fn(&Program) -> Shards,
    /// The devices' indices, and how to open one of them by itself.
    pub numbers: &'a [usize],
    pub open: &'a dyn Fn(usize) -> Result<Box<dyn Driver>, Fault>,
}

/// A program, and how it is to run.
#[derive(Clone, Copy)]
struct Trial<'a> {
    program: &'a Program,
    generates: bool,
    is_split: bool,
    uses_graphs: bool,
    steps: &'a [usize],
}

/// A trial ends with its first wrong step.
struct Outcome {
    /// The first step's launches include those that load the weights.
    launches: Vec<Launches>,
    /// How far the worst result is from the interpreter's.
    error: f32,
}

impl Check<'_> {
    /// Gives the driver back, empty, if its devices pass.
    pub fn run(&self, driver: Box<dyn Driver>, model: &Program) -> Result<Box<dyn Driver>, Error> {
        model.towers().iter().try_fold(driver, |driver, tower| self.run_tower(driver, tower))
    }

    fn run_tower(
        &self,
        driver: Box<dyn Driver>,
        model: &Program,
    ) -> Result<Box<dyn Driver>, Error> {
        let Setup { shards, capacity, .. } = self.setup;
        let generates = capacity.head_width.is_none();
        let layers = if shards.split == Split::Layers { shards.programs.len() } else { 1 };
        let program = &miniature::of(model, generates, shards.peers(), layers);
        let steps = &Vec::from_iter(0..steps::STEPS);
        let trial = Trial { program, generates, is_split: true, uses_graphs: false, steps };
        let allowed = tolerance(self.setup);
        let wrong = |culprit: String, error: f32| {
            Error::WrongAnswer(format!(
                "the GPU failed its known-answer check: {culprit} is off by {error:.3}, and \
                 {allowed} is allowed; `plimsoll selftest` tries the other precisions, and --device \
                 cpu serves without the GPU"
            ))
        };

        let (direct, driver) = self.attempt(driver, trial)?;
        if direct.error > allowed {
            return Err(wrong(self.blame(trial, &direct)?, direct.error));
        }
        let replay = Trial { uses_graphs: true, steps: &GRAPH_STEPS, ..trial };
        let (replayed, driver) = self.attempt(driver, replay)?;
        if replayed.error > allowed {
            return Err(wrong("a CUDA graph of kernels that are right".into(), replayed.error));
        }
        let kernels: BTreeSet<_> = direct.launches.iter().flat_map(Launches::keys).collect();
        tracing::debug!("known answers are off by {:.1e}, with {kernels:?}", direct.error);
        Ok(driver)
    }

    fn attempt(
        &self,
        driver: Box<dyn Driver>,
        trial: Trial,
    ) -> Result<(Outcome, Box<dyn Driver>), LoadError> {
        let program = trial.program;
        let capacity = steps::capacity(program, (!trial.generates).then(|| program.outputs()));
        let shards = if trial.is_split { (self.shard)(program) } else { Shards::whole(program) };
        let precision = self.setup.precision;
        let sizes = CudaSizes { precision, peers: shards.peers() };
        let setup = Setup {
            layouts: plan::lay_out_shards(&shards, &capacity, &sizes),
            shards: Arc::new(shards),
            capacity,
            depth: 1,
            warms_up: trial.uses_graphs,
            ..*self.setup
        };
        let mut device = Cuda::load(driver, setup, &CoarseWeights)?;
        let mut plain =
            Interpreter::new(program, &capacity, &CoarseWeights)?.with_cache(precision.cache);
        for (slot, adapter) in &adapters::ADAPTERS {
            device.adapt(*slot, adapter)?;
            plain.adapt(*slot, adapter)?;
        }
        let mut outcome = Outcome { launches: Vec::new(), error: 0.0 };
        for &index in trial.steps {
            let step = steps::step(index, program, &capacity);
            plain.run(&step)?;
            let ran = device.run(&step);
            outcome.launches.push(device.take_launches());
            if let Err(fault) = ran {
                // The device is lost, so nothing more can be tried on it.
                let earlier = outcome.launches.iter().rev().skip(1).flat_map(Launches::keys);
                let culprit = named(&outcome.untried(&earlier.cloned().collect()));
                return Err(
                    Fault(format!("{culprit} failed the known-answer check: {fault}")).into()
                );
            }
            let distance =
                |pick| plain::distance(device.picked(pick), plain.picked(pick), !trial.generates);
            outcome.error = (0..step.picks.len()).map(distance).fold(outcome.error, f32::max);
            if outcome.error > tolerance(self.setup) {
                break;
            }
        }
        Ok((outcome, device.unload()?))
    }

    /// Finds what went wrong. Each device runs ever more of the miniature by itself, and the
    /// kernels that come in with the first wrong result are to blame.
    fn blame(&self, failed: Trial, outcome: &Outcome) -> Result<String, LoadError> {
        let mut steps = vec![0, outcome.launches.len() - 1];
        steps.dedup();
        let alone = Trial { is_split: false, steps: &steps, ..failed };
        let prefixes: Vec<_> = miniature::prefixes(failed.program).collect();
        let mut cleared = BTreeSet::new();
        for &number in self.numbers {
            let mut driver = (self.open)(number)?;
            let mut before = Vec::new();
            cleared.clear();
            let parts = prefixes.iter().map(|program| Trial { program, generates: false, ..alone });
            for trial in parts.chain([alone]) {
                let outcome;
                (outcome, driver) = self.attempt(driver, trial)?;
                if outcome.error > tolerance(self.setup) {
                    // An earlier step clears nothing, since a kernel may have had no work in it.
                    let mut suspects = outcome.untried(&cleared);
                    if suspects.is_empty() {
                        suspects = outcome.busier_than(&before);
                    }
                    return Ok(format!("on GPU {number}, {}", named(&suspects)));
                }
                cleared.extend(outcome.launches.iter().flat_map(Launches::keys).cloned());
                before = outcome.launches;
            }
        }
        let shared = outcome.untried(&cleared);
        let or_else = if shared.is_empty() { "".into() } else { format!("{} or ", named(&shared)) };
        Ok(format!("{or_else}the link between GPUs {:?}", self.numbers))
    }
}

impl Outcome {
    /// The last step's kernels that are not `cleared`.
    fn untried(&self, cleared: &BTreeSet<String>) -> Vec<&String> {
        let last = self.launches.last().into_iter().flat_map(Launches::keys);
        last.filter(|kernel| !cleared.contains(*kernel)).collect()
    }

    /// The last step's kernels that were launched more often than in that step of another trial.
    fn busier_than(&self, other: &[Launches]) -> Vec<&String> {
        let step = self.launches.len() - 1;
        let before = |kernel| other.get(step).and_then(|launches| launches.get(kernel));
        let busier = self.launches[step].iter().filter(|&(it, count)| Some(count) > before(it));
        busier.map(|(kernel, _)| kernel).collect()
    }
}

fn named(kernels: &[&String]) -> String {
    let names: Vec<_> = kernels.iter().map(|kernel| kernel.as_str()).collect();
    if names.is_empty() { "a kernel".into() } else { format!("the kernel {}", names.join(" or ")) }
}

/// How far a log-probability or a hidden state may be from the interpreter's. It is several times
/// what rounding causes, since a false alarm would keep a sound GPU from serving. Quantizing adds
/// little, as the weights are ones that every format holds.
fn tolerance(Setup { precision, shards, .. }: &Setup) -> f32 {
    let mut matrices = shards.programs.iter().flat_map(|program| &program.matrices);
    let has_levels = matrices.any(|matrix| precision.format_of(matrix).bits() < 16);
    match (precision.float, has_levels, precision.cache) {
        // A little rounding can move a key to the next of so few values.
        (_, _, Some(Fp8::E5m2)) => 0.9,
        (_, _, Some(Fp8::E4m3)) => 0.6,
        (Float::Float32, false, None) => 2e-3,
        (Float::Float16, false, None) => 0.04,
        _ => 0.2,
    }
}
