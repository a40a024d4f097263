//! From a stage's operations to launches on one device.

mod attention;
mod experts;
mod product;
mod rows;

use std::ops::Range;

use ir::{Fault, Op, Program, Region, Stage, Value};

pub use self::experts::Routes;
use crate::device::Device;
use crate::driver::Driver;
use crate::module::Module;
use crate::records::{self, Ptr, Row};
use crate::staging::Held;

/// The warps in a block of a product or of attention.
const WARPS: usize = 4;
/// Enough blocks to fill any GPU, for kernels whose threads stride over their work.
pub const STRIDING_BLOCKS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Encoder,
    /// The encoder, in a step that interrupts a long input.
    Interruption,
    Decoder,
    Head,
}

/// A stage of one device, and the rows that it is to run on.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub device: &'a Device,
    pub stage: &'a Stage,
    part: Part,
    values: &'a [Region],
    held: &'a [Option<Held>],
    program: &'a Program,
    table: Ptr<Row>,
    /// In the head, the picks that its rows are for.
    picks: Ptr<records::Pick>,
    pub rows: usize,
    /// Under tensor parallelism, whether the workspace has a term that the next is added to.
    pub holds_term: bool,
}

impl<'a> Pass<'a> {
    /// Prepares a pass. `rows` must be within the capacity, and described by the device's tables
    /// when they run.
    pub fn new(device: &'a Device, program: &'a Program, part: Part, rows: usize) -> Self {
        let Device { layout, tables, .. } = device;
        let (stage, values, table) = match (part, &program.encoder) {
            (Part::Encoder, Some(encoder)) => (encoder, &layout.encoder, tables.encoder),
            (Part::Interruption, Some(encoder)) => (encoder, &layout.interruption, tables.encoder),
            (Part::Encoder | Part::Interruption, None) => {
                unreachable!("only an encoder has subgraphs")
            }
            (Part::Decoder, _) => (&program.decoder, &layout.decoder, tables.decoder),
            (Part::Head, _) => (&program.head, &layout.head, tables.decoder),
        };
        let held = match part {
            Part::Decoder => &device.held[1],
            Part::Head => &device.held[2],
            Part::Encoder | Part::Interruption => &device.held[0],
        };
        let table = device.in_scratch(table);
        Self {
            device,
            stage,
            part,
            values,
            held,
            program,
            table,
            picks: Ptr::NULL,
            rows,
            holds_term: false,
        }
    }

    pub fn value(&self, value: Value) -> Ptr<f32> {
        self.device.at(self.values[value.0]).take(self.rows * self.stage.width(value))
    }

    /// Whether the operation that makes `value` stages it, and writes no float32.
    pub fn is_staged(&self, value: Value) -> bool {
        self.held[value.0].is_some()
    }

    pub fn bytes(&self, value: Value) -> usize {
        self.rows * self.stage.width(value) * size_of::<f32>()
    }

    fn width(&self, value: Value) -> u32 {
        self.stage.width(value) as u32
    }

    fn launch<R: Copy>(
        &self,
        driver: &mut dyn Driver,
        kernel: (Module, &str),
        grid: [usize; 3],
        record: R,
    ) -> Result<(), Fault> {
        // SAFETY: this module's records point at regions of the layout, which holds these rows,
        // and the indices in the tables were checked when they were written.
        unsafe { self.device.kernels.launch(driver, kernel, grid, record) }
    }

    /// Launches a block for each row. Its size must depend only on the program, as it orders sums.
    fn launch_rows<R: Copy>(
        &self,
        driver: &mut dyn Driver,
        kernel: (Module, &str),
        threads: usize,
        record: R,
    ) -> Result<(), Fault> {
        // SAFETY: as above.
        unsafe {
            self.device.kernels.launch_with(driver, kernel, [self.rows, 1, 1], threads, record)
        }
    }

    /// Launches a thread for each column of each row.
    fn launch_columns<R: Copy>(
        &self,
        driver: &mut dyn Driver,
        kernel: (Module, &str),
        value: Value,
        record: R,
    ) -> Result<(), Fault> {
        self.launch(
            driver,
            kernel,
            [self.rows, self.stage.width(value).div_ceil(32 * WARPS), 1],
            record,
        )
    }

    /// Launches `ops`. An operation whose result is summed over devices writes only this device's
    /// term, so it must be the last.
    pub fn run(&self, driver: &mut dyn Driver, mut ops: Range<usize>) -> Result<(), Fault> {
        while !ops.is_empty() {
            ops.start += match &self.stage.ops[ops.clone()] {
                [Op::Norm(norm), Op::Linear(linear), ..] if self.can_stage(norm, linear) => {
                    self.norm(driver, norm, Some(linear))?;
                    self.product(driver, linear).map(|()| 2)
                }
                [Op::Rotate(rotate), Op::Store(store), ..]
                    if attention::ends_with_keys(rotate, store) =>
                {
                    self.store(driver, store, Some(rotate)).map(|()| 2)
                }
                _ => self.run_alone(driver, ops.start).map(|()| 1),
            }?;
        }
        Ok(())
    }

    fn run_alone(&self, driver: &mut dyn Driver, index: usize) -> Result<(), Fault> {
        match &self.stage.ops[index] {
            Op::Embed(op) => self.embed(driver, op),
            Op::Input(op) => self.take_floats(driver, op),
            Op::Unfold(op) => self.unfold(driver, op),
            Op::Mean(op) => self.mean(driver, op),
            Op::Norm(op) => self.norm(driver, op, None),
            Op::Linear(op) => self.stage_input(driver, op).and_then(|()| self.product(driver, op)),
            Op::Experts(op) => self.experts(driver, op),
            Op::Multiply(op) => self.multiply(driver, op),
            Op::Angles(op) => self.angles(driver, op),
            Op::Rotate(op) => self.rotate(driver, op),
            Op::NormHeads(op) => self.norm_heads(driver, op),
            Op::Store(op) => self.store(driver, op, None),
            Op::Attention(op) => self.attend(driver, op),
            Op::Convolve(op) => self.convolve(driver, op, self.device.layout.states[index]),
            Op::DeltaRule(op) => self.delta_rule(driver, op, self.device.layout.states[index]),
        }
    }

    /// Runs the head on the rows of the picks from `first` on.
    pub fn run_picked(
        &self,
        driver: &mut dyn Driver,
        decoder: &Self,
        first: usize,
    ) -> Result<(), Fault> {
        let device = self.device;
        let tables = &self.device.tables;
        let each_row = [self.rows, 1, 1];
        let picks = device.in_scratch(tables.picks).skip(first);
        let record = records::PickedRows {
            picks,
            input: decoder.value(decoder.stage.output),
            output: self.value(Value(0)),
            width: self.width(Value(0)),
        };
        self.launch(driver, (Module::Rows, "take_picked_rows"), each_row, record)?;
        Self { picks, ..*self }.run(driver, 0..self.stage.ops.len())
    }

    /// Launches the sampling kernel for the picks from `first` on. The head must have run.
    pub fn choose(&self, driver: &mut dyn Driver, first: usize) -> Result<(), Fault> {
        let device = self.device;
        let tables = &self.device.tables;
        let record = records::Picks {
            picks: device.in_scratch(tables.picks).skip(first),
            edits: device.in_scratch(tables.edits),
            masks: device.in_scratch(tables.masks),
            logits: self.value(self.stage.output),
            outcomes: device.in_scratch(tables.outcomes),
            vocabulary: self.width(self.stage.output),
        };
        let threads = (record.vocabulary as usize).div_ceil(records::PICK_HELD).next_power_of_two();
        self.launch_rows(
            driver,
            (Module::Pick, "pick"),
            threads.max(records::LEAST_PICK_THREADS),
            record,
        )
    }
}
