//! How long each kernel takes, and the best that the device can do. Timing spoils the cache and
//! the values, so it is only for a model that serves nobody.

use std::time::{Duration, Instant};

use ir::{Backend, Batch, Fault, MatrixId, Memory, Op, Region, Step, Value};

use crate::Cuda;
use crate::driver::Driver;
use crate::module::Module;
use crate::ops::{Part, Pass, STRIDING_BLOCKS};
use crate::records::{Spin, Sweep};
use crate::replica::Way;

/// In a round of `spin`, each of a block's four warps makes eight products of 16 x 16 by 16 x 8.
const SPIN_OPERATIONS: usize = 4 * 8 * 2 * 16 * 16 * 8;

/// What a device does in a second, when it does nothing else.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// The bytes that it reads from its memory.
    pub bytes: f64,
    /// Multiplications and additions, with the instruction that the model's products use. An H100
    /// has a faster one, which cuBLAS uses.
    pub operations: f64,
}

/// One launch of a kernel.
#[derive(Clone, Debug)]
pub struct Timing {
    pub kernel: &'static str,
    pub rows: usize,
    /// The width of a row that it reads, and of one that it makes.
    pub widths: [usize; 2],
    /// The fewest bytes that it could move to and from memory.
    pub bytes: usize,
    pub operations: usize,
    pub seconds: f64,
}

impl Timing {
    /// Its speed, as a share of what the ceilings allow.
    pub fn share(&self, ceilings: Ceilings) -> f64 {
        let moving = self.bytes as f64 / ceilings.bytes;
        moving.max(self.operations as f64 / ceilings.operations) / self.seconds
    }
}

type Launch<'a> = Box<dyn Fn(&mut dyn Driver) -> Result<(), Fault> + 'a>;

impl Cuda {
    /// Measures the bandwidth and the arithmetic rate of the last device, which has the head.
    /// Here and below, launches are repeated for about `duration`.
    pub fn measure_ceilings(&mut self, duration: Duration) -> Result<Ceilings, Fault> {
        let device = self.replica.devices.last().expect("there is a device");
        let driver = &mut *self.driver;
        let kernels = &device.kernels;
        let grid = [STRIDING_BLOCKS, 1, 1];
        let memory = device.at(Region { offset: 0, bytes: device.layout.scratch.offset });
        let sink = device.tables.outcomes;
        let bytes = device.layout.scratch.offset as u64;
        let sweep = Sweep { memory, sink: device.in_scratch(sink), bytes };
        let reading = seconds(driver, device.index, duration, |driver| {
            // SAFETY: it reads up to the scratch, and may write one word of that.
            unsafe { kernels.launch(driver, (Module::Rows, "sweep"), grid, sweep) }
        })?;
        let mut spin = Spin { sink: device.in_scratch(sink), rounds: 1 };
        loop {
            let spinning = seconds(driver, device.index, duration, |driver| {
                // SAFETY: it may write that same word.
                unsafe {
                    kernels.launch(driver, (device.matrix(MatrixId(0)).0, "spin"), grid, spin)
                }
            })?;
            if spinning > duration.as_secs_f64() / 32.0 {
                let operations = STRIDING_BLOCKS * spin.rounds as usize * SPIN_OPERATIONS;
                let operations = operations as f64 / spinning;
                return Ok(Ceilings { bytes: bytes as f64 / reading, operations });
            }
            spin.rounds *= 8;
        }
    }

    /// Runs a step, and then times the last device's kernels for its encoder or else its decoder.
    /// Each shape goes through all its layers in turn, so that no weight is found in a cache.
    pub fn time_kernels(&mut self, step: &Step, duration: Duration) -> Result<Vec<Timing>, Fault> {
        self.run(step)?;
        let replica = &self.replica;
        let driver = &mut *self.driver;
        let last = replica.devices.len() - 1;
        let (part, batch) = match step.encoder.rows() {
            0 => (Part::Decoder, &step.decoder),
            _ => (Part::Encoder, &step.encoder),
        };
        let mut all = launches(replica.pass(last, part, batch.rows()), batch);
        if step.picks.len() == batch.rows() && batch.rows() <= replica.capacity.logit_rows {
            let head = replica.pass(last, Part::Head, batch.rows());
            let logits = head.stage.width(head.stage.output);
            all.extend(launches(head, batch));
            let choose = move |driver: &mut dyn Driver| head.choose(driver, 0);
            all.push((moving("pick", head.rows, [logits, 1]), Box::new(choose)));
        }
        let mut timings: Vec<Timing> = Vec::new();
        for (timing, _) in &all {
            let key = |it: &Timing| (it.kernel, it.widths);
            if timings.iter().all(|timed| key(timed) != key(timing)) {
                let alike = || all.iter().filter(|(other, _)| key(other) == key(timing));
                let each = |driver: &mut dyn Driver| alike().try_for_each(|it| it.1(driver));
                let seconds = seconds(driver, last, duration, each)? / alike().count() as f64;
                timings.push(Timing { seconds, ..timing.clone() });
            }
        }
        Ok(timings)
    }
}

/// A kernel that only reads and writes rows of float32.
fn moving(kernel: &'static str, rows: usize, widths: [usize; 2]) -> Timing {
    let bytes = rows * (widths[0] + widths[1]) * size_of::<f32>();
    Timing { kernel, rows, widths, bytes, operations: 0, seconds: 0.0 }
}

/// Each operation's kernels, with what they cost.
fn launches<'a>(pass: Pass<'a>, batch: &Batch) -> Vec<(Timing, Launch<'a>)> {
    let rows = pass.rows;
    let element = pass.device.sizes.precision.float.bytes();
    let cached_bytes = pass.device.sizes.precision.cache_bytes();
    let width = |value: Value| pass.stage.width(value);
    let mut all: Vec<(Timing, Launch)> = Vec::new();
    for (index, op) in pass.stage.ops.iter().enumerate() {
        let timing = match op {
            Op::Linear(op) => {
                let matrix = pass.device.matrix(op.matrix).1;
                let widths @ [inputs, outputs] =
                    [matrix.inputs, matrix.outputs].map(|n| n as usize);
                let bytes = rows * inputs * (size_of::<f32>() + element);
                let staging = Timing { bytes, ..moving("stage", rows, [inputs; 2]) };
                if !pass.is_staged(op.input) {
                    all.push((staging, Box::new(move |driver| pass.stage_input(driver, op))));
                }
                let weights = pass.device.layout.matrices[op.matrix.0].bytes;
                let bytes = weights + rows * inputs * element + pass.bytes(op.output);
                let operations = 2 * rows * inputs * outputs;
                let product = Timing { bytes, operations, ..moving("product", rows, widths) };
                all.push((product, Box::new(move |driver| pass.product(driver, op))));
                continue;
            }
            Op::Attention(op) => {
                let spans = batch.spans(op.memory).iter();
                let is_own = op.memory == Memory::Own;
                let cached: usize = spans.clone().map(|span| span.length).sum();
                let pairs = spans.map(|span| {
                    let rows = span.rows.len();
                    rows * span.length - if is_own { rows * (rows - 1) / 2 } else { 0 }
                });
                let kernel = if is_own { "attend" } else { "attend to input" };
                let mut timing = moving(kernel, rows, [width(op.output); 2]);
                timing.bytes += 2 * cached * op.heads.key_value * op.heads.size * cached_bytes;
                Timing { operations: 4 * pairs.sum::<usize>() * width(op.output), ..timing }
            }
            Op::Store(op) => {
                let stored = 2 * op.heads.key_value * op.heads.size;
                let bytes = rows * stored * (size_of::<f32>() + cached_bytes);
                Timing { bytes, ..moving("store", rows, [stored; 2]) }
            }
            Op::Embed(op) => moving("embed", rows, [1, width(op.output)]),
            Op::Input(op) => moving("take floats", rows, [width(op.output); 2]),
            Op::Unfold(op) => moving("unfold", rows, [width(op.input), width(op.output)]),
            Op::Mean(op) => moving("mean", rows, [width(op.input); 2]),
            Op::Norm(op) => moving("normalize", rows, [width(op.input); 2]),
            Op::NormHeads(op) => moving("norm heads", rows, [width(op.value); 2]),
            Op::Angles(op) => moving("angles", rows, [1, width(op.output)]),
            Op::Rotate(op) => moving("rotate", rows, [op.heads * width(op.angles); 2]),
            Op::Multiply(op) => moving("multiply", rows, [width(op.by), width(op.value)]),
            Op::Convolve(op) => moving("convolve", rows, [width(op.input); 2]),
            Op::DeltaRule(op) => moving("delta rule", rows, [width(op.input), width(op.output)]),
            Op::Experts(op) => {
                let mut timing = moving("experts", rows, [width(op.input); 2]);
                for id in [op.up, op.down] {
                    let matrix = pass.device.matrix(id).1;
                    timing.bytes +=
                        pass.device.layout.matrices[id.0].bytes / width(op.logits) * op.chosen;
                    timing.operations +=
                        2 * rows * op.chosen * matrix.inputs as usize * matrix.outputs as usize;
                }
                timing
            }
        };
        all.push((timing, Box::new(move |driver| pass.run(driver, index..index + 1))));
    }
    all
}

/// The time that launches take from a graph, once the device is warm.
fn seconds(
    driver: &mut dyn Driver,
    device: usize,
    duration: Duration,
    launches: impl FnOnce(&mut dyn Driver) -> Result<(), Fault>,
) -> Result<f64, Fault> {
    let mut graphs = Vec::new();
    Way::Record(&mut graphs).take(driver, device..device + 1, launches)?;
    let wanted = duration.as_secs_f64();
    let mut repeats = 1;
    loop {
        let began = Instant::now();
        // SAFETY: the launches were the caller's to make.
        (0..repeats).try_for_each(|_| unsafe { driver.replay(device, graphs[0]) })?;
        driver.wait()?;
        let took = began.elapsed().as_secs_f64();
        if took > wanted / 2.0 {
            return Ok(took / repeats as f64);
        }
        repeats = (repeats as f64 * wanted / took) as usize;
    }
}
