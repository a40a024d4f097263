//! Matrix products, and the norms and other launches that stage their inputs.

use ir::{Activation, Epilogue, Fault, Float, Linear, Lora, MatrixId, NormKind, Value};

use super::{Pass, WARPS};
use crate::device::Device;
use crate::driver::Driver;
use crate::lora::SlotShape;
use crate::module::Module;
use crate::packing::GROUP_ROWS;
use crate::records::{self, Ptr, Staged};
use crate::sizes::MOST_SPLIT_ROWS;
use crate::staging::Held;

impl Pass<'_> {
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
        self.held(op.input).unwrap_or_else(|| self.in_workspace(op.matrix))
    }

    pub(super) fn in_workspace(&self, matrix: MatrixId) -> Staged {
        let Device { workspace, .. } = self.device;
        let is_scaled = self.device.packing(matrix).input() == Float::Float16;
        let scales = is_scaled.then(|| self.device.in_scratch(workspace.row_scales));
        self.staged(matrix, self.device.in_scratch(workspace.staged), scales)
    }

    /// Where a result goes that tensor parallelism sums, and whether it is added to what is there.
    pub(super) fn term(&self, output: Ptr<f32>, add: bool) -> (Ptr<f32>, bool) {
        match self.device.sizes.peers {
            ..=1 => (output, add),
            _ => (self.device.in_scratch(self.device.workspace.terms), self.holds_term),
        }
    }

    /// Where an operation writes `value`: as float32, or staged. The other is null.
    pub(super) fn output(&self, value: Value) -> (Ptr<f32>, Staged) {
        self.held(value).map_or((self.value(value), Staged::default()), |it| (Ptr::NULL, it))
    }

    /// Stages a product's input, unless the operation that made it has.
    pub fn stage_input(&self, driver: &mut dyn Driver, op: &Linear) -> Result<(), Fault> {
        if self.is_staged(op.input) {
            return Ok(());
        }
        let width = self.width(op.input);
        let (staged, input, order) =
            (self.input(op), self.value(op.input), self.device.orders(op.matrix));
        let (module, _) = self.device.matrix(op.matrix);
        let threads = (width as usize).div_ceil(records::STAGE_HELD);
        if self.device.packing(op.matrix).order == 0 {
            return self.launch_rows(
                driver,
                (module, "stage"),
                threads,
                records::Stage { staged, input, width },
            );
        }
        let record = records::Gather { staged, input, order, routes: Ptr::NULL, width, chosen: 0 };
        self.launch_rows(driver, (module, "gather"), threads, record)
    }

    /// Whether a norm's kernel can stage the input of the product that follows it.
    pub(super) fn can_stage(&self, norm: &ir::Norm, next: &Linear) -> bool {
        next.input == norm.output && !norm.add && self.device.packing(next.matrix).order == 0
    }

    /// Launches a norm. The same kernel stages its result for the `next` product.
    pub(super) fn norm(
        &self,
        driver: &mut dyn Driver,
        op: &ir::Norm,
        next: Option<&Linear>,
    ) -> Result<(), Fault> {
        let ir::Norm { kind, input, scale, shift, epsilon, gain, add, output: result } = *op;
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
            add: add.into(),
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
        let Linear { input: _, matrix: id, bias, epilogue, reduce, output, lora: _ } = *op;
        let device = self.device;
        let (module, matrix) = device.matrix(id);
        let (output, next) = self.output(output);
        let add = epilogue == Epilogue::Add;
        let (output, add) = if reduce { self.term(output, add) } else { (output, add) };
        let mut record = records::Product {
            matrix,
            staged: self.input(op),
            addend,
            bias: device.vector(bias),
            output,
            next,
            partials: Ptr::NULL,
            rows: self.rows as u32,
            activation: activation(epilogue),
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
}

pub(super) fn activation(epilogue: Epilogue) -> records::Activation {
    let (kind, limit, slope) = match epilogue {
        Epilogue::None | Epilogue::Add => (records::IDENTITY, 0.0, 0.0),
        Epilogue::ClampedGate { slope, limit } => (records::CLAMPED_GATE, limit, slope),
        Epilogue::Activate(activation) | Epilogue::Gate(activation) => match activation {
            Activation::Relu => (records::RELU, 0.0, 0.0),
            Activation::Gelu => (records::GELU, 0.0, 0.0),
            Activation::GeluTanh => (records::GELU_TANH, 0.0, 0.0),
            Activation::QuickGelu => (records::QUICK_GELU, 0.0, 0.0),
            Activation::Silu => (records::SILU, 0.0, 0.0),
            Activation::Tanh => (records::TANH, 0.0, 0.0),
            Activation::Sigmoid => (records::SIGMOID, 0.0, 0.0),
            Activation::Softcap(cap) => (records::SOFTCAP, cap, 0.0),
            Activation::Clamp(limit) => (records::CLAMP, limit, 0.0),
        },
    };
    records::Activation { kind, limit, slope }
}
