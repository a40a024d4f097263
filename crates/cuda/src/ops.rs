//! From a stage's operations to launches on one device.

use std::ops::Range;

use ir::{
    Activation, Bias, Epilogue, Fault, Float, Index, Linear, Lora, MatrixId, Memory, NormKind, Op,
    Program, Region, Stage, Value,
};

use crate::device::Device;
use crate::driver::Driver;
use crate::lora::SlotShape;
use crate::module::Module;
use crate::packing::{GROUP_ROWS, padded_head};
use crate::records::{self, Paging, Ptr, Row, Staged};
use crate::sizes::{LIST_BOUNDS, MOST_SPLIT_ROWS};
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
        // SAFETY: this file's records point at regions of the layout, which holds these rows,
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
                self.norm(driver, norm, Some(linear))?;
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

    /// These rows as the input of `matrix`, in `room`, with their `scales` if they have any.
    fn staged(&self, matrix: MatrixId, room: Ptr<u8>, scales: Option<Ptr<f32>>) -> Staged {
        let packing = self.device.packing(matrix);
        Staged {
            rows: room.take(self.rows.next_multiple_of(GROUP_ROWS) * packing.staged_bytes()),
            scales: scales.map_or(Ptr::NULL, |scales| scales.take(self.rows)),
            blocks: packing.blocks as u32,
        }
    }

    /// `value` in its own place, if it is held staged.
    fn held(&self, value: Value) -> Option<Staged> {
        let Held { reader, is_scaled } = self.held[value.0]?;
        let room = self.device.at(self.values[value.0]);
        let row_bytes = self.device.packing(reader).staged_bytes();
        let scales = room.skip(self.rows.next_multiple_of(GROUP_ROWS) * row_bytes).cast();
        Some(self.staged(reader, room, is_scaled.then_some(scales)))
    }

    /// Where a product finds its input.
    fn input(&self, op: &Linear) -> Staged {
        self.held(op.input).unwrap_or_else(|| {
            let Device { workspace, .. } = self.device;
            let is_scaled = self.device.packing(op.matrix).input() == Float::Float16;
            let scales = is_scaled.then(|| self.device.in_scratch(workspace.row_scales));
            self.staged(op.matrix, self.device.in_scratch(workspace.staged), scales)
        })
    }

    /// Where an operation writes `value`: as float32, or staged. The other is null.
    fn output(&self, value: Value) -> (Ptr<f32>, Staged) {
        self.held(value).map_or((self.value(value), Staged::default()), |it| (Ptr::NULL, it))
    }

    /// Stages a product's input, unless the operation that made it has.
    pub fn stage_input(&self, driver: &mut dyn Driver, op: &Linear) -> Result<(), Fault> {
        if self.is_staged(op.input) {
            return Ok(());
        }
        let width = self.width(op.input);
        let record = records::Stage { staged: self.input(op), input: self.value(op.input), width };
        let threads = (width as usize).div_ceil(records::STAGE_HELD);
        self.launch_rows(driver, (self.device.matrix(op.matrix).0, "stage"), threads, record)
    }

    /// Launches a norm. The same kernel stages its result for the `next` product.
    fn norm(
        &self,
        driver: &mut dyn Driver,
        op: &ir::Norm,
        next: Option<&Linear>,
    ) -> Result<(), Fault> {
        let ir::Norm { kind, input, scale, shift, epsilon, gain, output: result } = *op;
        let (output, held) = self.output(result);
        let record = records::Norm {
            staged: next.map_or(held, |next| self.input(next)),
            input: self.value(input),
            output,
            scale: self.device.vector(scale),
            shift: self.device.vector(shift),
            width: self.width(input),
            centered: (kind == NormKind::Layer).into(),
            epsilon,
            gain,
        };
        // If it stages nothing, every format's module has the same norm.
        let reader = self.held[result.0].map(|held| held.reader).or(next.map(|next| next.matrix));
        let (module, _) = self.device.matrix(reader.unwrap_or(MatrixId(0)));
        let threads = self.stage.width(input).div_ceil(records::NORM_HELD);
        self.launch_rows(driver, (module, "normalize"), threads, record)
    }

    /// Launches a matrix product, whose input must have been staged.
    pub fn product(&self, driver: &mut dyn Driver, op: &Linear) -> Result<(), Fault> {
        let addend = op.lora.map(|lora| self.adapt(driver, op, lora)).transpose()?;
        self.product_with(driver, op, addend.unwrap_or(Ptr::NULL))
    }

    /// Launches what the rows' adapters add to a product, and returns where that will be.
    fn adapt(&self, driver: &mut dyn Driver, op: &Linear, lora: Lora) -> Result<Ptr<f32>, Fault> {
        let float = self.device.sizes.precision.float;
        let matrix = self.program.matrix(op.matrix);
        let shape = SlotShape::new(matrix, lora.rank, float);
        let start = |section| matrix.section_outputs().take(section).sum::<usize>() as u32;
        let record = records::Lora {
            rows: self.table,
            picks: self.picks,
            slots: self.device.at(self.device.layout.slots[op.matrix.0]),
            input: self.value(op.input),
            shrunk: self.value(lora.shrunk),
            addend: self.value(lora.addend),
            slot_bytes: shape.bytes as u64,
            bias: shape.bias as u64,
            a: shape.a as u64,
            b: shape.b as u64,
            count: self.rows as u32,
            inputs: matrix.inputs() as u32,
            outputs: matrix.outputs() as u32,
            rank: lora.rank as u32,
            sections: matrix.sections.len() as u32,
            second: start(1),
            third: start(2),
        };
        let tiles = self.rows.div_ceil(records::LORA_ROWS);
        let groups = self.stage.width(lora.shrunk) / records::LORA_RANKS;
        self.launch(driver, (Module::Lora(float), "shrink"), [tiles, groups, 1], record)?;
        let blocks = matrix.outputs().div_ceil(32 * WARPS);
        self.launch(driver, (Module::Lora(float), "expand"), [tiles, blocks, 1], record)?;
        Ok(record.addend)
    }

    /// The same with an `addend` for each row and channel, such as an adapter's, unless it is null.
    pub fn product_with(
        &self,
        driver: &mut dyn Driver,
        op: &Linear,
        addend: Ptr<f32>,
    ) -> Result<(), Fault> {
        let Linear { input: _, matrix: id, bias, epilogue, output, lora: _ } = *op;
        let device = self.device;
        let (module, matrix) = device.matrix(id);
        let (mut output, next) = self.output(output);
        let mut add = epilogue == Epilogue::Add;
        if add && device.sizes.peers > 1 {
            (output, add) = (device.in_scratch(device.workspace.terms), self.holds_term);
        }
        let activation = match epilogue {
            Epilogue::None | Epilogue::Add => records::IDENTITY,
            Epilogue::Activate(activation) | Epilogue::Gate(activation) => match activation {
                Activation::Relu => records::RELU,
                Activation::Gelu => records::GELU,
                Activation::GeluTanh => records::GELU_TANH,
                Activation::Silu => records::SILU,
                Activation::Tanh => records::TANH,
            },
        };
        let mut record = records::Product {
            matrix,
            staged: self.input(op),
            addend,
            bias: device.vector(bias),
            output,
            next,
            partials: Ptr::NULL,
            rows: self.rows as u32,
            activation,
            add: add.into(),
        };
        let packing = device.packing(id);
        let parts = packing.parts();
        // A block's rows and tiles. All the kernels give the same bits.
        let (name, rows, tiles) = match self.rows {
            ..=8 => ("product_of_8", 8, WARPS / parts),
            9..=32 => ("product_of_32", 32, WARPS),
            33..=64 => ("product_of_64", 64, 2 * WARPS),
            _ => ("product_of_128", 128, 2 * WARPS),
        };
        let patches = self.rows.div_ceil(rows) * packing.tiles.div_ceil(tiles);
        if parts == 1 || !(9..=MOST_SPLIT_ROWS).contains(&self.rows) {
            return self.launch(driver, (module, name), [patches, 1, 1], record);
        }
        let partials = device.in_scratch(device.workspace.partials);
        record.partials = partials.take(packing.partial_floats(self.rows));
        self.launch(driver, (module, name), [patches, parts, 1], record)?;
        let blocks = (packing.tiles * self.rows.div_ceil(GROUP_ROWS)).div_ceil(WARPS);
        self.launch(driver, (module, "add_parts"), [blocks, 1, 1], record)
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
        let blocks = rotated.max(op.heads.key_value).div_ceil(WARPS);
        self.launch(driver, (module, "store"), [self.rows, blocks, 1], record)
    }

    fn attend(&self, driver: &mut dyn Driver, op: &ir::Attention) -> Result<(), Fault> {
        let ir::Attention { query, heads, memory, layer, scale, softcap, bias, window, output } =
            *op;
        let Device { tables, workspace, tiling, .. } = self.device;
        let (module, paging) = self.paging(heads, memory, layer);
        let (relative, reach, slopes) = match bias {
            Bias::None => (None, 0, None),
            Bias::Relative { table, reach } => (Some(table), reach, None),
            Bias::Alibi { slopes } => (None, 0, Some(slopes)),
        };
        let list = match (self.part, memory) {
            (Part::Decoder, Memory::Own) => 1,
            (Part::Decoder, Memory::Source) => 2,
            _ => 0,
        };
        let table = self.device.in_scratch::<u32>(tables.tiles);
        let (output, next) = self.output(output);
        let record = records::Attend {
            paging,
            list: table.skip(list).take(2),
            tiles: table.skip(LIST_BOUNDS).cast(),
            queries: self.value(query),
            relative: self.device.vector(relative),
            slopes: self.device.vector(slopes),
            partials: self.device.in_scratch(workspace.partials),
            output,
            next,
            width: self.width(query),
            heads: heads.query as u32,
            size: heads.size as u32,
            group: heads.group() as u32,
            reach: reach as u32,
            window: window.unwrap_or(usize::MAX).min(1 << 30) as u32,
            scale,
            softcap: softcap.unwrap_or(0.0),
        };
        // The grid may depend only on the rows. It has a block for each task of one long prompt, and
        // for each that shorter sequences could have, up to enough for any GPU.
        let per_tile = heads.key_value * heads.group().div_ceil(records::TILE_QUERIES);
        let of_prompt = per_tile * self.rows.div_ceil(tiling.rows);
        let blocks = of_prompt.max(STRIDING_BLOCKS.min(per_tile * self.rows * tiling.chunks));
        self.launch(driver, (module, "attend"), [blocks, 1, 1], record)?;
        if tiling.slots == 0 {
            return Ok(());
        }
        let grid = [self.rows, heads.query.div_ceil(WARPS), 1];
        self.launch(driver, (module, "merge_chunks"), grid, record)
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

/// Whether the keys are the last of the `rotated` heads, so that one warp can rotate and store
/// each.
fn ends_with_keys(rotated: usize, store: &ir::Store) -> bool {
    rotated * store.heads.size == store.column + store.heads.key_value * store.heads.size
}
