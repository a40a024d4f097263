//! One replica of a model on its devices. A whole step is queued on all of them at once, and
//! further steps may be queued before the first is waited for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ir::{
    AdapterSource, Backend, Capacity, Fault, Layout, Picked, Pool, Precision, Region, Shards, Slot,
    Step, TensorSource,
};

use crate::allowance;
use crate::device::Device;
use crate::driver::{Driver, Event, Graph};
use crate::load::{self, LoadError};
use crate::lora;
use crate::module::Module;
use crate::ops::{Part, STRIDING_BLOCKS};
use crate::patience::Patience;
use crate::records::Copies;
use crate::replica::{Replica, Way};
use crate::sizes::{CudaSizes, Tables};
use crate::step::{self, Pinned, Results};

/// The decoder is captured as CUDA graphs for these counts of rows, and a step is padded to the
/// next.
const GRAPH_ROWS: [usize; 8] = [1, 8, 16, 32, 48, 64, 96, 128];

/// What a [`Cuda`] is built from. Each layout must come from the [`CudaSizes`] of the same
/// precision and peers.
#[derive(Clone)]
pub struct Setup {
    pub shards: Arc<Shards>,
    pub layouts: Vec<Layout>,
    pub capacity: Capacity,
    pub precision: Precision,
    /// The most steps in flight.
    pub depth: usize,
    /// The devices' compute capability.
    pub capability: u32,
    /// How long the devices may take before they count as hung. `None` goes by the work.
    pub timeout: Option<Duration>,
    /// Whether loading captures the decoder's CUDA graphs, and runs a first step.
    pub warms_up: bool,
    /// What the plan has on each device beyond this layout and its allowance, for another model.
    pub beside_bytes: usize,
    /// Whether each weight and activation, and the cache, gets a further allocation of its own.
    /// Only then can compute-sanitizer see a kernel leave one for the next.
    pub is_apart: bool,
}

pub struct Cuda {
    pub(crate) driver: Box<dyn Driver>,
    pub(crate) replica: Replica,
    tables: Tables,
    patience: Patience,
    /// The host's buffers for each step in flight, used in turn. A device needs only one copy of
    /// the tables, since it takes steps in order.
    flights: Vec<Flight>,
    begun: usize,
    finished: usize,
    results: Results,
    /// The decoder's CUDA graphs for each captured count of rows.
    graphs: Vec<(usize, Vec<Graph>)>,
}

/// The host's buffers and events for one step in flight.
struct Flight {
    pinned: Pinned,
    /// The region of `pinned` that the results are copied back to.
    outcomes: Region,
    /// An event on each device that marks the end of the step.
    ends: Vec<Event>,
    /// The arithmetic that the step has left to do.
    operations: f64,
}

impl Cuda {
    /// Loads one replica. `driver` has a device for each shard.
    pub fn load(
        mut driver: Box<dyn Driver>,
        setup: Setup,
        source: &dyn TensorSource,
    ) -> Result<Self, LoadError> {
        let Setup { shards, layouts, capacity, precision, depth, .. } = setup;
        let patience = Patience::new(&shards, setup.timeout);
        driver.set_patience(patience.for_loading());
        let sizes = CudaSizes { precision, peers: shards.peers() };
        let tables = Tables::new(&capacity);
        // Whatever is missing should be found before minutes of loading.
        if sizes.peers > 1 {
            driver.connect()?;
        }
        let mut devices = Vec::new();
        for (index, layout) in layouts.into_iter().enumerate() {
            let is_apart = setup.is_apart;
            let driver = &mut *driver;
            devices.push(Device::new(driver, index, &shards, layout, &capacity, sizes, is_apart)?);
        }
        let flight = |_| {
            let ends = devices.iter().map(|it| driver.event(it.index)).collect::<Result<_, _>>()?;
            let pinned = Pinned::new(&mut *driver, tables.pinned_bytes())?;
            Ok(Flight { pinned, outcomes: Region::default(), ends, operations: 0.0 })
        };
        let mut flights: Vec<_> = (0..depth).map(flight).collect::<Result<_, Fault>>()?;
        let replica = Replica { shards, capacity, devices };
        let results = Results::new(&capacity);
        if sizes.peers > 1 {
            replica.rehearse_exchanges(&mut *driver, &GRAPH_ROWS)?;
        }
        for (device, program) in replica.devices.iter().zip(&replica.shards.programs) {
            load::fill(&mut *driver, &mut flights[0].pinned, device, program, source)?;
        }
        let (begun, finished, graphs) = Default::default();
        let mut cuda =
            Self { driver, replica, tables, patience, flights, begun, finished, results, graphs };
        if setup.warms_up {
            cuda.record()?;
            cuda.begin_padded(&Step::default(), 1)?;
            cuda.finish()?;
            cuda.check_allowance(
                allowance::device(setup.capability, sizes.peers) + setup.beside_bytes,
            )?;
        }
        Ok(cuda)
    }

    /// Replaces the adapter in a slot, while fewer than [`Self::depth`] steps are in flight.
    pub fn adapt(&mut self, slot: Slot, source: &dyn AdapterSource) -> Result<(), LoadError> {
        assert!(self.begun - self.finished < self.depth(), "too many steps are in flight");
        let turn = self.begun % self.depth();
        self.driver.set_patience(self.patience.for_loading());
        for shard in self.replica.devices.iter().zip(&self.replica.shards.programs) {
            lora::fill(&mut *self.driver, &mut self.flights[turn].pinned, shard, slot, source)?;
        }
        Ok(())
    }

    /// Frees the model, and gives back the devices.
    pub fn unload(mut self) -> Result<Box<dyn Driver>, Fault> {
        self.driver.reset().map(|()| self.driver)
    }

    /// How often each kernel was launched or recorded since the last call, on all devices together.
    pub fn take_launches(&self) -> BTreeMap<String, usize> {
        let mut all = BTreeMap::new();
        let each = self.replica.devices.iter().flat_map(|device| device.kernels.take_launches());
        for (name, launches) in each.filter(|&(_, launches)| launches > 0) {
            *all.entry(name).or_default() += launches;
        }
        all
    }

    /// Captures the decoder's CUDA graphs. Graphs take memory that only the driver knows, so they
    /// stop at their share of the allowance. Those for few rows come first, as they save the most.
    fn record(&mut self) -> Result<(), Fault> {
        // A graph has all of the decoder's operations, where a step has one tower's.
        if self.replica.second_tower().is_some() {
            return Ok(());
        }
        let before = self.used_bytes()?;
        let most_rows = self.replica.capacity.decoder_rows;
        for (rows, count) in GRAPH_ROWS.into_iter().filter(|&rows| rows <= most_rows).zip(1..) {
            let mut graphs = Vec::new();
            let way = Way::Record(&mut graphs);
            self.replica.walk(&mut *self.driver, Part::Decoder, 0..usize::MAX, rows, way)?;
            self.graphs.push((rows, graphs));
            let now = self.used_bytes()?.into_iter().zip(&before);
            let taken = now.map(|(now, &before)| now.saturating_sub(before)).max().unwrap_or(0);
            if taken + taken / count > allowance::GRAPH_BYTES {
                tracing::info!("CUDA graphs take {} MiB, and stop at {rows} rows", taken >> 20);
                break;
            }
        }
        Ok(())
    }

    /// What the driver says is in use on each device.
    pub fn used_bytes(&mut self) -> Result<Vec<usize>, Fault> {
        (0..self.replica.devices.len()).map(|device| self.driver.used_bytes(device)).collect()
    }

    /// Compares the driver's memory use with the plan's allowance. Nothing more is allocated from
    /// here on, so an excess is only worth a warning.
    fn check_allowance(&mut self, allowed_bytes: usize) -> Result<(), Fault> {
        for (used, device) in self.used_bytes()?.into_iter().zip(&self.replica.devices) {
            let beyond = used.saturating_sub(device.layout.bytes) >> 20;
            let allowed = allowed_bytes >> 20;
            if beyond > allowed {
                tracing::warn!(
                    "CUDA and other processes take {beyond} MiB of a GPU, but the plan allows \
                     {allowed} MiB; lower --gpu-memory if it must stay within a size"
                );
            }
        }
        Ok(())
    }

    pub fn depth(&self) -> usize {
        self.flights.len()
    }

    /// Queues a step, while fewer than [`Self::depth`] are in flight.
    pub fn begin(&mut self, step: &Step) -> Result<(), Fault> {
        let rows = step.decoder.rows();
        let padded = self.graphs.iter().map(|graph| graph.0).find(|&it| rows > 0 && it >= rows);
        let turn = self.begun % self.depth();
        self.flights[turn].operations = self.patience.operations(step);
        let in_flight = self.flights.iter().map(|flight| flight.operations).sum();
        self.driver.set_patience(self.patience.for_steps(in_flight));
        self.begin_padded(step, padded.unwrap_or(rows))
    }

    /// Waits for the oldest step in flight. Its results last until another begins.
    pub fn finish(&mut self) -> Result<(), Fault> {
        assert!(self.finished < self.begun, "no step is in flight");
        let turn = self.finished % self.depth();
        let flight = &mut self.flights[turn];
        self.driver.wait_for(&flight.ends)?;
        flight.operations = 0.0;
        if self.replica.capacity.head_width.is_none() {
            self.results.read(flight.pinned.get(flight.outcomes));
        }
        self.finished += 1;
        Ok(())
    }

    /// Queues a step with its decoder padded to `rows`. The padding rows do not touch the KV cache.
    fn begin_padded(&mut self, step: &Step, rows: usize) -> Result<(), Fault> {
        assert!(self.begun - self.finished < self.depth(), "too many steps are in flight");
        let turn = self.begun % self.depth();
        let Self { driver, replica, tables, flights, graphs, .. } = self;
        let driver = &mut **driver;
        let Flight { pinned, outcomes, ends, .. } = &mut flights[turn];
        // The devices share their tiles, and one without attention would take any.
        let tiling = replica.devices.iter().map(|it| it.tiling).min_by_key(|it| it.rows);
        let bounds = (&replica.capacity, tiling.expect("there is a device"));
        let used = step::write(pinned, tables, bounds, step, rows)?;
        let last = replica.devices.last().expect("there is a device");
        for device in &replica.devices {
            let for_rows = [used.encoder, used.decoder, used.tiles];
            let for_all =
                for_rows.iter().chain(&used.floats).chain(&used.pages).chain(&used.copies);
            let for_head = [used.picks, used.edits, used.masks];
            let regions = for_all.chain(for_head.iter().filter(|_| device.index == last.index));
            for &region in regions.filter(|region| region.bytes > 0) {
                let to = device.in_scratch::<u8>(region).0;
                // SAFETY: both copies of the tables are laid out alike.
                unsafe { driver.upload(device.index, to, pinned.raw(region)) }?;
            }
            for pool in Pool::ALL {
                copy_pages(driver, device, pool, step.paging(pool).1.len())?;
            }
        }

        if step.encoder.rows() > 0 {
            let rows = step.encoder.rows();
            let ops = step.encoder_ops.clone();
            let part = if step.encoder_interrupts { Part::Interruption } else { Part::Encoder };
            replica.walk(driver, part, ops, rows, Way::Launch)?;
        }
        if rows > 0 {
            let graphs = graphs.iter().find(|graph| graph.0 == rows);
            let way = graphs.map_or(Way::Launch, |(_, graphs)| Way::Replay(graphs.iter()));
            let ops = step.decoder_ops(replica.second_tower(), usize::MAX);
            replica.walk(driver, Part::Decoder, ops, rows, way)?;
        }
        let pass = |part, rows| replica.pass(last.index, part, rows);
        let mut from = last.in_scratch::<u8>(used.outcomes).0;
        for first in (0..step.picks.len()).step_by(replica.capacity.logit_rows) {
            let count = replica.capacity.logit_rows.min(step.picks.len() - first);
            let head = pass(Part::Head, count);
            head.run_picked(driver, &pass(Part::Decoder, rows), first)?;
            match replica.capacity.head_width {
                Some(_) => from = head.value(head.stage.output).0,
                None => head.choose(driver, first)?,
            }
        }
        if !step.picks.is_empty() {
            // SAFETY: as above; numbers are those of the one slice that a reading has.
            unsafe { driver.download(last.index, from, pinned.raw(used.outcomes)) }?;
        }
        ends.iter().try_for_each(|&end| driver.signal(end))?;
        *outcomes = used.outcomes;
        self.begun += 1;
        Ok(())
    }
}

impl Backend for Cuda {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        self.begin(step)?;
        self.finish()
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        let flight = &self.flights[(self.finished - 1) % self.depth()];
        let Some(width) = self.replica.capacity.head_width else {
            return self.results.picked(index);
        };
        let head_output = &flight.pinned.get(flight.outcomes)[index * width..][..width];
        Picked { head_output, ..Picked::default() }
    }
}

fn copy_pages(
    driver: &mut dyn Driver,
    device: &Device,
    pool: Pool,
    count: usize,
) -> Result<(), Fault> {
    let page_bytes = device.page_bytes[pool as usize];
    if count == 0 || page_bytes == 0 {
        return Ok(());
    }
    let record = Copies {
        copies: device.in_scratch(device.tables.copies[pool as usize]),
        cache: device.at(device.layout.cache[pool as usize]),
        page_bytes: page_bytes as u64,
        count: count as u32,
    };
    let blocks = page_bytes.div_ceil(4096).min(STRIDING_BLOCKS);
    // SAFETY: the pages were checked when the table was written.
    unsafe { device.kernels.launch(driver, (Module::Rows, "copy_pages"), [blocks, 1, 1], record) }
}
