//! One copy of a model on its devices. One thread queues a whole step on all of them, then waits.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ir::{
    Backend, Capacity, Fault, Layout, Leg, Picked, Precision, Region, Shards, Step, TensorSource,
};

use crate::device::Device;
use crate::driver::{Driver, Graph};
use crate::load::{self, LoadError};
use crate::module::Module;
use crate::ops::{Part, Pass, STRIDING_BLOCKS};
use crate::records::{Copies, Sweep};
use crate::sizes::{CudaSizes, Tables, allowance};
use crate::step::{self, Pinned, Results};

/// The decoder is recorded for these counts of rows, and a step is padded to the next.
const GRAPH_ROWS: [usize; 8] = [1, 8, 16, 32, 48, 64, 96, 128];

/// What a [`Cuda`] is built from. Each layout must come from the [`CudaSizes`] of the same
/// precision and peers.
#[derive(Clone)]
pub struct Setup {
    pub shards: Arc<Shards>,
    pub layouts: Vec<Layout>,
    pub capacity: Capacity,
    pub precision: Precision,
}

pub struct Cuda {
    driver: Box<dyn Driver>,
    replica: Replica,
    tables: Tables,
    pinned: Pinned,
    results: Results,
    /// For a count of rows, a graph for each leg of the decoder.
    graphs: Vec<(usize, Vec<Graph>)>,
}

/// All that running does not change.
struct Replica {
    shards: Arc<Shards>,
    capacity: Capacity,
    devices: Vec<Device>,
    /// Where each device keeps the terms of a shared sum.
    terms: Vec<u64>,
}

impl Cuda {
    /// `driver` has a device for each shard. When this returns, each has run the decoder once.
    pub fn load(
        mut driver: Box<dyn Driver>,
        Setup { shards, layouts, capacity, precision }: Setup,
        source: &dyn TensorSource,
    ) -> Result<Self, LoadError> {
        let (sizes, tables) =
            (CudaSizes { precision, peers: shards.peers() }, Tables::new(&capacity));
        // Whatever is missing should be found before minutes of loading.
        if sizes.peers > 1 {
            driver.connect()?;
        }
        let mut devices = Vec::new();
        for (index, (program, layout)) in shards.programs.iter().zip(layouts).enumerate() {
            devices.push(Device::new(&mut *driver, index, program, layout, &capacity, sizes)?);
        }
        let mut pinned = Pinned::new(&mut *driver, tables.pinned_bytes())?;
        for (device, program) in devices.iter().zip(&shards.programs) {
            load::fill(&mut *driver, &mut pinned, device, program, source)?;
        }
        let terms = devices.iter().map(|it| it.in_scratch::<f32>(it.workspace.terms).0).collect();
        let replica = Replica { shards, capacity, devices, terms };
        let (graphs, results) = (replica.record(&mut *driver)?, Results::new(&capacity));
        let mut cuda = Self { driver, replica, tables, pinned, results, graphs };
        cuda.run_padded(&Step::default(), 1)?;
        cuda.check_allowance()?;
        Ok(cuda)
    }

    /// What the driver says is in use on each device.
    pub fn used_bytes(&mut self) -> Result<Vec<usize>, Fault> {
        (0..self.replica.devices.len()).map(|device| self.driver.used_bytes(device)).collect()
    }

    /// Nothing more is allocated from here on, so an excess is only worth a warning.
    fn check_allowance(&mut self) -> Result<(), Fault> {
        for (used, device) in self.used_bytes()?.into_iter().zip(&self.replica.devices) {
            let beyond = used.saturating_sub(device.layout.bytes) >> 20;
            let allowed = allowance::device(device.sizes.peers) >> 20;
            if beyond > allowed {
                tracing::warn!(
                    "CUDA and other processes take {beyond} MiB of a GPU, but the plan allows \
                     {allowed} MiB; lower --gpu-memory if it must stay within a size"
                );
            }
        }
        Ok(())
    }

    /// The bytes a second at which the first device can read its allocation.
    pub fn measure_bandwidth(&mut self) -> Result<f64, Fault> {
        let (device, driver) = (&self.replica.devices[0], &mut *self.driver);
        let (memory, sink) =
            (device.at(Region::default()), device.in_scratch(self.tables.outcomes));
        let record = Sweep { memory, sink, bytes: device.layout.scratch.offset as u64 };
        let mut best = 0f64;
        for _ in 0..3 {
            let began = Instant::now();
            // SAFETY: it reads up to the scratch, and may write one word of that.
            unsafe {
                device.kernels.launch(
                    driver,
                    (Module::Rows, "sweep"),
                    [STRIDING_BLOCKS, 1, 1],
                    record,
                )
            }?;
            driver.wait()?;
            best = best.max(record.bytes as f64 / began.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    /// The decoder runs on `rows`, of which those beyond the step's touch no cache.
    fn run_padded(&mut self, step: &Step, rows: usize) -> Result<(), Fault> {
        let Self { driver, replica, tables, pinned, results, graphs } = self;
        let (driver, Shards { encoder, decoder, programs, .. }) = (&mut **driver, &*replica.shards);
        let used = step::write(pinned, tables, &replica.capacity, step, rows)?;
        let last = replica.devices.last().expect("there is a device");
        for device in &replica.devices {
            let for_all = [used.encoder, used.decoder, used.pages, used.copies];
            let for_head = [used.picks, used.edits, used.masks];
            let regions =
                for_all.iter().chain(for_head.iter().filter(|_| device.index == last.index));
            for &region in regions.filter(|region| region.bytes > 0) {
                let to = device.in_scratch::<u8>(region).0;
                // SAFETY: both copies of the tables are laid out alike.
                unsafe { driver.upload(device.index, to, pinned.raw(region)) }?;
            }
            copy_pages(driver, device, step.copies.len())?;
        }

        if step.encoder.rows() > 0 {
            let (rows, ops) = (step.encoder.rows(), step.encoder_ops.clone());
            replica.walk(driver, Part::Encoder, encoder, ops, rows, None)?;
        }
        if rows > 0 {
            let graphs = graphs.iter().find(|graph| graph.0 == rows).map(|graph| &graph.1[..]);
            replica.walk(driver, Part::Decoder, decoder, 0..usize::MAX, rows, graphs)?;
        }
        let pass = |part, rows| Pass::new(last, &programs[last.index], part, rows);
        for first in (0..step.picks.len()).step_by(replica.capacity.logit_rows) {
            let count = replica.capacity.logit_rows.min(step.picks.len() - first);
            pass(Part::Head, count).pick(driver, &pass(Part::Decoder, rows), first)?;
        }
        if !step.picks.is_empty() {
            let from = last.in_scratch::<u8>(used.outcomes).0;
            // SAFETY: as above.
            unsafe { driver.download(last.index, from, pinned.raw(used.outcomes)) }?;
        }
        driver.wait()?;
        results.read(pinned.get(used.outcomes));
        Ok(())
    }
}

impl Backend for Cuda {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        let rows = step.decoder.rows();
        let padded = self.graphs.iter().map(|graph| graph.0).find(|&it| rows > 0 && it >= rows);
        self.run_padded(step, padded.unwrap_or(rows))
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        self.results.picked(self.pinned.get(self.tables.outcomes), index)
    }
}

fn copy_pages(driver: &mut dyn Driver, device: &Device, count: usize) -> Result<(), Fault> {
    if count == 0 {
        return Ok(());
    }
    let record = Copies {
        copies: device.in_scratch(device.tables.copies),
        cache: device.at(device.layout.cache),
        page_bytes: device.page_bytes as u64,
        count: count as u32,
    };
    let blocks = device.page_bytes.div_ceil(4096).min(STRIDING_BLOCKS);
    // SAFETY: the pages were checked when the table was written.
    unsafe { device.kernels.launch(driver, (Module::Rows, "copy_pages"), [blocks, 1, 1], record) }
}

impl Replica {
    fn pass(&self, device: usize, part: Part, rows: usize) -> Pass<'_> {
        Pass::new(&self.devices[device], &self.shards.programs[device], part, rows)
    }

    /// Tensor parallel has no graphs, since its devices meet in every layer.
    fn record(&self, driver: &mut dyn Driver) -> Result<Vec<(usize, Vec<Graph>)>, Fault> {
        let is_used =
            |rows: &usize| self.shards.peers() == 1 && *rows <= self.capacity.decoder_rows;
        let record = |rows| {
            let graphs = self.shards.decoder.iter().map(|leg| {
                let (device, ops) = (leg.devices.start, leg.first..leg.first + leg.ops.len());
                driver.record(device)?;
                self.pass(device, Part::Decoder, rows).run(driver, ops)?;
                driver.finish_recording(device)
            });
            Ok((rows, graphs.collect::<Result<_, Fault>>()?))
        };
        GRAPH_ROWS.into_iter().filter(is_used).map(record).collect()
    }

    /// Runs `ops` of a stage, as the whole program numbers them, on the devices that have them.
    fn walk(
        &self,
        driver: &mut dyn Driver,
        part: Part,
        legs: &[Leg],
        ops: Range<usize>,
        rows: usize,
        graphs: Option<&[Graph]>,
    ) -> Result<(), Fault> {
        for (index, leg) in legs.iter().enumerate() {
            let (start, end) = (ops.start.max(leg.ops.start), ops.end.min(leg.ops.end));
            if start >= end {
                continue;
            }
            let device = leg.devices.start;
            for &value in leg.carried.iter().filter(|_| start == leg.ops.start) {
                let ends = [legs[index - 1].devices.start, device];
                let [from, to] = ends.map(|it| (it, self.pass(it, part, rows).value(value).0));
                // SAFETY: both devices have the value, for these rows.
                unsafe { driver.send(from, to, self.pass(device, part, rows).bytes(value)) }?;
            }
            let own = start - leg.ops.start + leg.first..end - leg.ops.start + leg.first;
            match graphs {
                // SAFETY: it holds the launches that would be made otherwise.
                Some(graphs) => unsafe { driver.replay(device, graphs[index]) }?,
                None => self.run_together(driver, leg.devices.clone(), part, own, rows)?,
            }
        }
        Ok(())
    }

    /// Runs the same operations on each device, and adds up the sums that they share.
    fn run_together(
        &self,
        driver: &mut dyn Driver,
        devices: Range<usize>,
        part: Part,
        mut ops: Range<usize>,
        rows: usize,
    ) -> Result<(), Fault> {
        let passes = || devices.clone().map(|device| self.pass(device, part, rows));
        let first = self.pass(devices.start, part, rows);
        while !ops.is_empty() {
            let sum =
                ops.clone().find_map(|op| Some((op, first.shared_sum(&first.stage.ops[op])?)));
            let end = sum.map_or(ops.end, |(op, _)| op + 1);
            passes().try_for_each(|pass| pass.run(driver, ops.start..end))?;
            if let Some((_, value)) = sum {
                // SAFETY: the workspace has room for every peer's term of the widest sum.
                unsafe { driver.gather(&self.terms, first.bytes(value)) }?;
                passes().try_for_each(|pass| pass.add_terms(driver, value))?;
            }
            ops.start = end;
        }
        Ok(())
    }
}
