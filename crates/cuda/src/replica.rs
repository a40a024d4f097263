//! Runs a stage's rows through the devices of one replica.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use ir::{Capacity, Fault, Shards, Value};

use crate::device::Device;
use crate::driver::{Driver, Graph};
use crate::exchange::{self, Sum};
use crate::ops::{Part, Pass};

/// The parts of a loaded replica that no step changes.
pub struct Replica {
    pub shards: Arc<Shards>,
    pub capacity: Capacity,
    pub devices: Vec<Device>,
}

/// What becomes of a subgraph's launches and exchanges. Each of its devices has one CUDA graph for
/// them all.
pub enum Way<'a> {
    Launch,
    Record(&'a mut Vec<Graph>),
    /// Replays the CUDA graphs that were captured for the same operations and count of rows.
    Replay(slice::Iter<'a, Graph>),
}

impl Way<'_> {
    pub fn take(
        &mut self,
        driver: &mut dyn Driver,
        mut devices: Range<usize>,
        launches: impl FnOnce(&mut dyn Driver) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        match self {
            Self::Launch => launches(driver),
            Self::Record(graphs) => {
                devices.clone().try_for_each(|device| driver.record(device))?;
                launches(driver)?;
                devices.try_for_each(|it| driver.finish_recording(it).map(|it| graphs.push(it)))
            }
            Self::Replay(graphs) => devices.try_for_each(|device| {
                let graph = *graphs.next().expect("it was recorded on the same walk");
                // SAFETY: it holds the launches that would be made otherwise.
                unsafe { driver.replay(device, graph) }
            }),
        }
    }

    fn runs(&self) -> bool {
        !matches!(self, Self::Record(_))
    }
}

impl Replica {
    /// Makes the exchanges of each stage once, for each count of `rows` and for the most. NCCL then
    /// has all its memory, and has nothing to set up during a recording.
    pub fn rehearse_exchanges(&self, driver: &mut dyn Driver, rows: &[usize]) -> Result<(), Fault> {
        let program = &self.shards.programs[0];
        let encoder = program.encoder.iter().map(|stage| (stage, self.capacity.encoder_rows));
        for (stage, most) in encoder.chain([(&program.decoder, self.capacity.decoder_rows)]) {
            let Some(total) = stage.ops.iter().find_map(exchange::summed) else { continue };
            for &rows in rows.iter().filter(|&&rows| rows < most).chain([&most]) {
                let sum = Sum::new(self.devices[0].sizes, rows, stage.width(total.stream));
                self.devices.iter().try_for_each(|device| sum.rehearse(driver, device))?;
            }
        }
        driver.wait()
    }

    pub fn second_tower(&self) -> Option<usize> {
        self.shards.programs[0].decoder.second_tower()
    }

    pub fn pass(&self, device: usize, part: Part, rows: usize) -> Pass<'_> {
        Pass::new(&self.devices[device], &self.shards.programs[device], part, rows)
    }

    /// Runs `ops` of the encoder or the decoder, as the whole program numbers them, on the devices
    /// that have them.
    pub fn walk(
        &self,
        driver: &mut dyn Driver,
        part: Part,
        ops: Range<usize>,
        rows: usize,
        mut way: Way,
    ) -> Result<(), Fault> {
        let subgraphs =
            if part == Part::Decoder { &self.shards.decoder } else { &self.shards.encoder };
        for (index, subgraph) in subgraphs.iter().enumerate() {
            let (start, end) = (ops.start.max(subgraph.ops.start), ops.end.min(subgraph.ops.end));
            if start >= end {
                continue;
            }
            if index > 0 && start == subgraph.ops.start && way.runs() {
                let ends = [&subgraphs[index - 1], subgraph]
                    .map(|it| self.pass(it.devices.start, part, rows));
                hand_over(driver, ends, &subgraph.carried)?;
            }
            let own = start - subgraph.ops.start + subgraph.first
                ..end - subgraph.ops.start + subgraph.first;
            way.take(driver, subgraph.devices.clone(), |driver| match subgraph.devices.len() {
                1 => self.pass(subgraph.devices.start, part, rows).run(driver, own),
                _ => self.run_in_parallel(driver, part, rows, own),
            })?;
        }
        Ok(())
    }

    /// Runs the same operations on every device, and adds up the sums that they share.
    fn run_in_parallel(
        &self,
        driver: &mut dyn Driver,
        part: Part,
        rows: usize,
        mut ops: Range<usize>,
    ) -> Result<(), Fault> {
        let all = &self.pass(0, part, rows).stage.ops;
        let mut holds_term = false;
        while !ops.is_empty() {
            let sum = ops.clone().find(|&op| exchange::summed(&all[op]).is_some());
            let last = sum.unwrap_or(ops.end - 1);
            // An encoder may stop after any operation, and other steps then use the workspace.
            let waits = part == Part::Decoder && exchange::can_wait(&all[last..]);
            for device in 0..self.devices.len() {
                let mut pass = self.pass(device, part, rows);
                pass.holds_term = holds_term;
                pass.run(driver, ops.start..last + 1)?;
                if let Some(total) = exchange::summed(&all[last]).filter(|_| !waits) {
                    exchange::add_terms(driver, &pass, total)?;
                }
            }
            holds_term = waits;
            ops.start = last + 1;
        }
        Ok(())
    }
}

/// Copies a subgraph's inputs from the previous device. The receiver waits for the values, and the
/// sender's next step until they have been fetched.
fn hand_over(
    driver: &mut dyn Driver,
    [from, to]: [Pass; 2],
    values: &[Value],
) -> Result<(), Fault> {
    driver.signal(from.device.handover)?;
    driver.follow(to.device.index, from.device.handover)?;
    for &value in values {
        let [source, target] = [from, to].map(|pass| (pass.device.index, pass.value(value).0));
        // SAFETY: both devices have the value, for these rows.
        unsafe { driver.fetch(source, target, to.bytes(value)) }?;
    }
    driver.signal(to.device.handover)?;
    driver.follow(from.device.index, to.device.handover)
}
