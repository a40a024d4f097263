//! From a stage's operations to launches on one device.

use std::ops::Range;

use ir::{
    Activation, Bias, Epilogue, Fault, Index, Linear, MatrixId, Memory, NormKind, Op, Program,
    Region, Stage, Value,
};

use crate::device::Device;
use crate::driver::Driver;
use crate::module::Module;
use crate::packing::padded_head;
use crate::records::{self, Paging, Ptr, Row, Staged};

/// The queries that a block of attention takes.
const TILE_QUERIES: usize = 16;
/// The heads that a block writes to the cache.
const STORED_HEADS: usize = 4;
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
    values: &'a [Region],
    table: Ptr<Row>,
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
        Self { device, stage, values, table: device.in_scratch(table), rows, holds_term: false }
    }

    pub fn value(&self, value: Value) -> Ptr<f32> {
        assert!(self.bytes(value) <= self.values[value.0].bytes);
        self.device.at(self.values[value.0])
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
        // SAFETY: this file's records point at regions of the layout, which holds these rows,
        // and the indices in the tables were checked when they were written.
        unsafe { self.device.kernels.launch(driver, kernel, grid, record) }
    }

    /// Launches `ops`. An operation whose result is summed over devices writes only this device's
    /// term, so it must be the last.
    pub fn run(&self, driver: &mut dyn Driver, ops: Range<usize>) -> Result<(), Fault> {
        let mut ops = &self.stage.ops[ops];
        while !ops.is_empty() {
            ops = &ops[self.run_first(driver, ops)?..];
        }
        Ok(())
    }

    /// Runs the first operation, and the second if the two fuse. Returns how many operations ran.
    fn run_first(&self, driver: &mut dyn Driver, ops: &[Op]) -> Result<usize, Fault> {
        let each_row = [self.rows, 1, 1];
        match ops {
            [Op::Norm(norm), Op::Linear(linear), ..] if linear.input == norm.output => {
                self.norm(driver, norm, Some(linear.matrix))?;
                return self.product(driver, linear).map(|()| 2);
            }
            [Op::Rotate { value, heads, angles }, Op::Store(store), ..]
                if store.input == *value && ends_with_keys(*heads, store) =>
            {
                return self.store(driver, store, *heads, self.value(*angles)).map(|()| 2);
            }
            &[Op::Rotate { value, heads: rotated, angles }, ..] => {
                let heads = ir::Heads { query: 0, key_value: 0, size: self.stage.width(angles) };
                let none =
                    ir::Store { input: value, column: 0, heads, memory: Memory::Own, layer: 0 };
                self.store(driver, &none, rotated, self.value(angles))
            }
            [Op::Norm(op), ..] => self.norm(driver, op, None),
            [Op::Linear(op), ..] => {
                self.stage_input(driver, op)?;
                self.product(driver, op)
            }
            [Op::Store(op), ..] => self.store(driver, op, 0, Ptr::NULL),
            [Op::Attention(op), ..] => self.attend(driver, op),
            [Op::Embed(op), ..] => {
                let (module, table) = self.device.matrix(op.table);
                let (index, offset) = match op.index {
                    Index::Token => (records::BY_TOKEN, 0),
                    Index::Position { offset } => (records::BY_POSITION, offset),
                    Index::Unpadded { pad } => (records::BY_UNPADDED_POSITION, pad as usize),
                    Index::Segment => (records::BY_SEGMENT, 0),
                };
                let record = records::Embed {
                    table,
                    rows: self.table,
                    output: self.value(op.output),
                    index,
                    position_offset: offset as u32,
                    scale: op.scale,
                    add: op.add.into(),
                };
                self.launch(driver, (module, "embed"), each_row, record)
            }
            &[Op::Angles { frequencies, output }, ..] => {
                let record = records::Angles {
                    rows: self.table,
                    frequencies: self.device.vector(frequencies),
                    output: self.value(output),
                    count: self.width(output) / 2,
                };
                self.launch(driver, (Module::Rows, "angles"), each_row, record)
            }
            [Op::NormHeads(op), ..] => {
                let record = records::NormHeads {
                    value: self.value(op.value),
                    scales: self.device.vector(op.scales),
                    width: self.width(op.value),
                    size: op.heads.size as u32,
                    queries: op.heads.query as u32,
                    keys: op.heads.key_value as u32,
                    epsilon: op.epsilon,
                };
                self.launch(driver, (Module::Rows, "norm_heads"), each_row, record)
            }
            [] => Ok(()),
        }
        .map(|()| 1)
    }

    fn staged(&self, matrix: MatrixId) -> Staged {
        let device = self.device;
        let workspace = &self.device.workspace;
        Staged {
            rows: device.in_scratch(workspace.staged),
            scales: device.in_scratch(workspace.row_scales),
            blocks: device.matrix(matrix).1.blocks,
        }
    }

    pub fn stage_input(&self, driver: &mut dyn Driver, op: &Linear) -> Result<(), Fault> {
        let input = self.value(op.input);
        let width = self.width(op.input);
        let record = records::Stage { staged: self.staged(op.matrix), input, width };
        self.launch(driver, (self.device.matrix(op.matrix).0, "stage"), [self.rows, 1, 1], record)
    }

    /// Launches a norm. The same kernel stages its result as the input of the `next` matrix.
    fn norm(
        &self,
        driver: &mut dyn Driver,
        op: &ir::Norm,
        next: Option<MatrixId>,
    ) -> Result<(), Fault> {
        let record = records::Norm {
            staged: next.map(|matrix| self.staged(matrix)).unwrap_or_default(),
            input: self.value(op.input),
            output: self.value(op.output),
            scale: self.device.vector(op.scale),
            shift: self.device.vector(op.shift),
            width: self.width(op.input),
            centered: (op.kind == NormKind::Layer).into(),
            epsilon: op.epsilon,
            gain: op.gain,
        };
        // Every format's module has the same norm.
        let (module, _) = self.device.matrix(next.unwrap_or(MatrixId(0)));
        self.launch(driver, (module, "normalize"), [self.rows, 1, 1], record)
    }

    /// Launches a matrix product, whose input must have been staged.
    pub fn product(&self, driver: &mut dyn Driver, op: &Linear) -> Result<(), Fault> {
        let device = self.device;
        let (module, matrix) = self.device.matrix(op.matrix);
        let mut output = self.value(op.output);
        let mut add = op.epilogue == Epilogue::Add;
        if add && device.sizes.peers > 1 {
            (output, add) = (device.in_scratch(device.workspace.terms), self.holds_term);
        }
        let activation = match op.epilogue {
            Epilogue::None | Epilogue::Add => records::IDENTITY,
            Epilogue::Activate(activation) | Epilogue::Gate(activation) => match activation {
                Activation::Relu => records::RELU,
                Activation::Gelu => records::GELU,
                Activation::GeluTanh => records::GELU_TANH,
                Activation::Silu => records::SILU,
                Activation::Tanh => records::TANH,
            },
        };
        // A block's rows and tiles. All three kernels give the same bits.
        let (name, rows, tiles) = match self.rows {
            ..=8 => ("product_of_8", 8, 1),
            9..=64 => ("product_of_32", 32, 2),
            // Larger blocks would be too few to fill a GPU.
            65..=128 if matrix.tiles < 512 => ("product_of_32", 32, 2),
            _ => ("product_of_128", 128, 8),
        };
        let blocks = self.rows.div_ceil(rows) * (matrix.tiles as usize).div_ceil(tiles);
        let record = records::Product {
            matrix,
            staged: self.staged(op.matrix),
            bias: device.vector(op.bias),
            output,
            rows: self.rows as u32,
            activation,
            add: add.into(),
        };
        self.launch(driver, (module, name), [blocks, 1, 1], record)
    }

    fn paging(&self, heads: ir::Heads, memory: Memory, layer: usize) -> (Module, Paging) {
        let device = self.device;
        let paging = Paging {
            rows: self.table,
            pages: device.in_scratch(device.tables.pages),
            layer: device.at(device.layout.cache).skip(layer * device.layer_bytes),
            page_bytes: device.page_bytes as u64,
            is_source: (memory == Memory::Source).into(),
        };
        (Module::Attention(device.sizes.precision.float, padded_head(heads)), paging)
    }

    fn store(
        &self,
        driver: &mut dyn Driver,
        op: &ir::Store,
        rotated: usize,
        angles: Ptr<f32>,
    ) -> Result<(), Fault> {
        let (module, paging) = self.paging(op.heads, op.memory, op.layer);
        let record = records::Store {
            paging,
            value: self.value(op.input),
            angles,
            width: self.width(op.input),
            size: op.heads.size as u32,
            rotated: rotated as u32,
            column: op.column as u32,
            heads: op.heads.key_value as u32,
        };
        let blocks = rotated.max(op.heads.key_value).div_ceil(STORED_HEADS);
        self.launch(driver, (module, "store"), [self.rows, blocks, 1], record)
    }

    fn attend(&self, driver: &mut dyn Driver, op: &ir::Attention) -> Result<(), Fault> {
        let (module, paging) = self.paging(op.heads, op.memory, op.layer);
        let (relative, reach, slopes) = match op.bias {
            Bias::None => (None, 0, None),
            Bias::Relative { table, reach } => (Some(table), reach, None),
            Bias::Alibi { slopes } => (None, 0, Some(slopes)),
        };
        let record = records::Attend {
            paging,
            queries: self.value(op.query),
            output: self.value(op.output),
            relative: self.device.vector(relative),
            slopes: self.device.vector(slopes),
            width: self.width(op.query),
            size: op.heads.size as u32,
            group: op.heads.group() as u32,
            reach: reach as u32,
            window: op.window.unwrap_or(1 << 30) as u32,
            scale: op.scale,
            softcap: op.softcap.unwrap_or(0.0),
        };
        let grid = [self.rows, op.heads.key_value, op.heads.group().div_ceil(TILE_QUERIES)];
        self.launch(driver, (module, "attend"), grid, record)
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
        self.run(driver, 0..self.stage.ops.len())
    }

    /// Launches the sampling kernel for the picks from `first` on. The head must have run.
    pub fn choose(&self, driver: &mut dyn Driver, first: usize) -> Result<(), Fault> {
        let device = self.device;
        let tables = &self.device.tables;
        let each_row = [self.rows, 1, 1];
        let record = records::Picks {
            picks: device.in_scratch(tables.picks).skip(first),
            edits: device.in_scratch(tables.edits),
            masks: device.in_scratch(tables.masks),
            logits: self.value(self.stage.output),
            outcomes: device.in_scratch(tables.outcomes).skip(first),
            vocabulary: self.width(self.stage.output),
        };
        self.launch(driver, (Module::Pick, "pick"), each_row, record)
    }
}

/// Whether the keys are the last of the `rotated` heads, so that one warp can rotate and store
/// each.
fn ends_with_keys(rotated: usize, store: &ir::Store) -> bool {
    rotated * store.heads.size == store.column + store.heads.key_value * store.heads.size
}
