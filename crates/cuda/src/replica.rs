//! Runs a stage's rows through the devices of one replica.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use ir::{Capacity, Fault, Shards, Value};

use crate::device::Device;
use crate::driver::{Driver, Graph};
use crate::ops::{Part, Pass};

/// The parts of a loaded replica that no step changes.
pub struct Replica {
    pub shards: Arc<Shards>,
    pub capacity: Capacity,
    pub devices: Vec<Device>,
    /// Where each device keeps the terms of a shared sum.
    terms: Vec<u64>,
}

/// What becomes of each device's launches from one meeting of devices to the next. The meetings
/// stay outside graphs: launching one that holds a gather may block, and so keep one thread from
/// ever launching those of the peers.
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
        device: usize,
        launches: impl FnOnce(&mut dyn Driver) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        match self {
            Self::Launch => launches(driver),
            Self::Record(graphs) => {
                driver.record(device)?;
                launches(driver)?;
                driver.finish_recording(device).map(|graph| graphs.push(graph))
            }
            Self::Replay(graphs) => {
                let graph = *graphs.next().expect("it was recorded on the same walk");
                // SAFETY: it holds the launches that would be made otherwise.
                unsafe { driver.replay(device, graph) }
            }
        }
    }

    fn runs(&self) -> bool {
        !matches!(self, Self::Record(_))
    }
}

impl Replica {
    pub fn new(shards: Arc<Shards>, capacity: Capacity, devices: Vec<Device>) -> Self {
        let terms = devices.iter().map(|it| it.in_scratch::<f32>(it.workspace.terms).0).collect();
        Self { shards, capacity, devices, terms }
    }

    /// Runs a trial all-gather. NCCL makes its connections, and takes their memory, only at the
    /// first gather.
    pub fn try_gathering(&self, driver: &mut dyn Driver) -> Result<(), Fault> {
        let bytes = self.devices[0].workspace.terms.bytes / self.devices.len();
        // SAFETY: every peer's workspace has this room for each term.
        unsafe { driver.gather(&self.terms, bytes) }?;
        driver.wait()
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
            self.run_together(driver, subgraph.devices.clone(), (part, rows), own, &mut way)?;
        }
        Ok(())
    }

    /// Runs the same operations on each device, and adds up the sums that they share.
    fn run_together(
        &self,
        driver: &mut dyn Driver,
        devices: Range<usize>,
        (part, rows): (Part, usize),
        mut ops: Range<usize>,
        way: &mut Way,
    ) -> Result<(), Fault> {
        let first = self.pass(devices.start, part, rows);
        let mut gathered = None;
        while !ops.is_empty() || gathered.is_some() {
            let sum =
                ops.clone().find_map(|op| Some((op, first.shared_sum(&first.stage.ops[op])?)));
            let end = sum.map_or(ops.end, |(op, _)| op + 1);
            for device in devices.clone() {
                let pass = self.pass(device, part, rows);
                way.take(driver, device, |driver| {
                    gathered.map_or(Ok(()), |value| pass.add_terms(driver, value))?;
                    pass.run(driver, ops.start..end)
                })?;
            }
            (ops.start, gathered) = (end, sum.map(|(_, value)| value));
            if let Some(value) = gathered.filter(|_| way.runs()) {
                // SAFETY: the workspace has room for every peer's term of the widest sum.
                unsafe { driver.gather(&self.terms, first.bytes(value)) }?;
            }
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
