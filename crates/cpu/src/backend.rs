//! Loads a program into one allocation, and runs its operations in order.

use std::io;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ir::{
    AdapterSource, Backend, Batch, Bias, Capacity, Fault, Layout, Lora, MatrixId, Op, Picked,
    Precision, Program, ReadError, Region, Slot, Stage, Step, TensorSource, Value, VectorId,
};
use memmap2::MmapMut;

use crate::attention::Attention;
use crate::cache::{self, CacheShape, Paging};
use crate::isa::Isa;
use crate::linear::Linear;
use crate::linear::format::{Geometry, Packed};
use crate::linear::pack::pack;
use crate::linear::prefetch::PrefetchTarget;
use crate::lora::{Groups, SlotShape, Slots};
use crate::pick::{PickResult, pick_rows};
use crate::pool::Pool;
use crate::rows::{self, Rows};
use crate::sizes::padded;
use crate::tail::Tail;
use crate::workers::Workers;

const HUGE_PAGE: usize = 2 << 20;
const SMALLEST_PAGE: usize = 4 << 10;

/// What a [`Cpu`] is built from. `layout` must come from the [`crate::CpuSizes`] of the same
/// precision and threads.
pub struct Setup {
    pub program: Program,
    pub capacity: Capacity,
    pub layout: Layout,
    pub precision: Precision,
    pub threads: usize,
    pub isa: Isa,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("the system refused the {bytes} bytes of the plan ({cause}); lower --memory")]
    Memory { bytes: usize, cause: io::Error },
    #[error("the system refused to start {threads} threads ({cause}); lower --threads")]
    Threads { threads: usize, cause: io::Error },
    #[error(transparent)]
    Read(#[from] ReadError),
}

pub struct Cpu {
    setup: Setup,
    machine: Machine,
    tail: Tail,
    /// The shape of a slot of each matrix. Empty if the program has no slots.
    slots: Vec<SlotShape>,
    groups: Groups,
    outcomes: Vec<PickResult>,
}

/// The mutable state that operations run on, and the shapes that they need.
struct Machine {
    memory: MmapMut,
    pool: Pool,
    isa: Isa,
    scratch: Region,
    matrices: Vec<Geometry>,
    cache: CacheShape,
}

/// A stage and the rows that it is to run on.
#[derive(Clone, Copy)]
struct Pass<'a> {
    stage: &'a Stage,
    values: &'a [Region],
    rows: usize,
    batch: &'a Batch,
    pages: &'a [u32],
    slots: &'a [SlotShape],
}

impl Cpu {
    /// Allocates the layout and loads the weights. When this returns, every byte of the layout is
    /// resident.
    pub fn load(setup: Setup, source: &dyn TensorSource) -> Result<Self, LoadError> {
        let Setup { program, capacity, layout, precision, threads, isa } = &setup;
        let memory = MmapMut::map_anon(layout.bytes)
            .map_err(|cause| LoadError::Memory { bytes: layout.bytes, cause })?;
        // Only advice: without huge pages everything works, a little slower.
        #[cfg(target_os = "linux")]
        drop(memory.advise(memmap2::Advice::HugePage));
        let geometry = |matrix| Geometry::new(*precision, *isa, matrix);
        let mut machine = Machine {
            memory,
            pool: Pool::new(*threads)
                .map_err(|cause| LoadError::Threads { threads: *threads, cause })?,
            isa: *isa,
            scratch: layout.scratch,
            matrices: program.matrices.iter().map(geometry).collect(),
            cache: CacheShape::new(program, precision.float, capacity.pages),
        };
        machine.touch();
        for (vector, &region) in program.vectors.iter().zip(&layout.vectors) {
            let (_, [bytes]) = machine.borrow([region]);
            vector.read(source, &mut cast_slice_mut(bytes)[..vector.elements()])?;
        }
        for (index, matrix) in program.matrices.iter().enumerate() {
            let geometry = machine.matrices[index];
            let (mut workers, [packed]) = machine.borrow([layout.matrices[index]]);
            pack(&mut workers, matrix, geometry, source, packed)?;
        }
        let outcomes = vec![PickResult::new(); capacity.decoder_rows];
        let tail = Tail::of(&program.decoder);
        let mut slots = Vec::new();
        for (id, lora) in program.loras() {
            slots.resize_with(program.matrices.len(), SlotShape::default);
            slots[id.0] = SlotShape::new(program.matrix(id), lora.rank, precision.float);
        }
        let groups = Groups::with_capacity(capacity.decoder_rows.max(capacity.encoder_rows));
        Ok(Self { setup, machine, tail, slots, groups, outcomes })
    }

    /// Replaces the adapter in a slot.
    pub fn adapt(&mut self, slot: Slot, source: &dyn AdapterSource) -> Result<(), ReadError> {
        let Setup { program, layout, precision, .. } = &self.setup;
        for (id, _) in program.loras() {
            let matrix = program.matrix(id);
            let shape = &self.slots[id.0];
            let (_, [slots]) = self.machine.borrow([layout.slots[id.0]]);
            let bytes = &mut slots[usize::from(slot.0) * shape.bytes..][..shape.bytes];
            for section in 0..matrix.sections.len() {
                shape.pack(
                    precision.float,
                    bytes,
                    section,
                    matrix.low_rank(section, source)?.as_ref(),
                );
            }
        }
        Ok(())
    }

    /// As [`Backend::run`], but shows each pick's logits to `observe`, with its index.
    pub fn run_observed(&mut self, step: &Step, mut observe: impl FnMut(usize, &[f32])) {
        let Self {
            setup: Setup { program, capacity, layout, .. },
            machine,
            tail,
            slots,
            groups,
            outcomes,
        } = self;
        if !step.copies.is_empty() {
            let shape = machine.cache;
            let (mut workers, [cache]) = machine.borrow([layout.cache]);
            shape.copy_pages(&mut workers, cache, &step.copies);
        }
        let pass = |stage, values, batch, rows| Pass {
            stage,
            values,
            rows,
            batch,
            pages: &step.pages,
            slots,
        };
        // Each pass groups its own rows: after the tail's start they are the picks, renumbered.
        let mut run = |machine: &mut Machine, pass: Pass, ops, origin: &dyn Fn(usize) -> usize| {
            if !slots.is_empty() {
                groups.regroup((0..pass.rows).map(|row| pass.batch.slot(origin(row))));
            }
            machine.run(layout, pass, groups, ops);
        };
        if let Some(stage) = &program.encoder {
            let values =
                if step.encoder_interrupts { &layout.interruption } else { &layout.encoder };
            let encoder = pass(stage, values, &step.encoder, step.encoder.rows());
            run(machine, encoder, step.encoder_ops.clone(), &|row| row);
        }
        let decoder = pass(&program.decoder, &layout.decoder, &step.decoder, step.decoder.rows());
        run(machine, decoder, 0..tail.start, &|row| row);
        for &value in &tail.inputs {
            let (_, [bytes]) = machine.borrow([decoder.region(value)]);
            decoder.rows(value, bytes).keep(step.picks.iter().map(|pick| pick.row));
        }
        let decoder = Pass { rows: step.picks.len(), ..decoder };
        run(machine, decoder, tail.start..decoder.stage.ops.len(), &|row| step.picks[row].row);
        let slices = step.picks.chunks(capacity.logit_rows);
        for (first, picks) in (0..).step_by(capacity.logit_rows).zip(slices) {
            let head = pass(&program.head, &layout.head, &step.decoder, picks.len());
            let (_, [from, to]) =
                machine.borrow([decoder.region(decoder.stage.output), head.region(Value(0))]);
            let (from, to) = (decoder.rows(decoder.stage.output, from), head.rows(Value(0), to));
            to.values.copy_from_slice(from.rows(first..first + picks.len()));
            run(machine, head, 0..head.stage.ops.len(), &|row| picks[row].row);
            let (mut workers, [logits]) = machine.borrow([head.region(head.stage.output)]);
            let logits = head.rows(head.stage.output, logits);
            (0..picks.len()).for_each(|row| observe(first + row, &logits.row(row)[..logits.width]));
            if capacity.head_width.is_none() {
                pick_rows(&mut workers, step, picks, logits, &mut outcomes[first..]);
            }
        }
    }
}

impl Backend for Cpu {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        self.run_observed(step, |_, _| ());
        Ok(())
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        let Setup { program, capacity, layout, .. } = &self.setup;
        let Some(width) = capacity.head_width else { return self.outcomes[index].as_picked() };
        let region = layout.head[program.head.output.0];
        let rows: &[f32] = cast_slice(&self.machine.memory[region.offset..region.end()]);
        Picked { head_output: &rows[index * padded(width)..][..width], ..Picked::default() }
    }
}

impl Pass<'_> {
    fn region(&self, value: Value) -> Region {
        self.values[value.0]
    }

    fn rows<'b>(&self, value: Value, bytes: &'b mut [u8]) -> Rows<'b> {
        Rows::new(bytes, self.rows, self.stage.width(value))
    }
}

impl Machine {
    fn touch(&mut self) {
        let mut workers = Workers { isa: self.isa, pool: &mut self.pool, scratch: &mut [] };
        workers.for_chunks(&mut self.memory, HUGE_PAGE, |_, bytes, _| {
            bytes.iter_mut().step_by(SMALLEST_PAGE).for_each(|byte| *byte = 0);
        });
    }

    /// Borrows several regions mutably at once. A layout that overlaps them is a bug, which this
    /// catches.
    fn borrow<const N: usize>(&mut self, regions: [Region; N]) -> (Workers<'_>, [&mut [u8]; N]) {
        // Scratch comes last in a layout.
        let (rest, scratch) = self.memory.split_at_mut(self.scratch.offset);
        let parts = rest.get_disjoint_mut(regions.map(|region| region.offset..region.end()));
        let scratch = &mut scratch[..self.scratch.bytes];
        let workers = Workers { isa: self.isa, pool: &mut self.pool, scratch };
        (workers, parts.expect("an operation's regions lie apart"))
    }

    fn run(&mut self, layout: &Layout, pass: Pass, groups: &Groups, ops: Range<usize>) {
        if pass.rows > 0 {
            ops.for_each(|index| self.run_op(layout, pass, groups, index));
        }
    }

    fn first_matrix(&self, layout: &Layout, ops: &[Op]) -> Option<PrefetchTarget> {
        let MatrixId(index) = ops
            .iter()
            .find_map(|op| if let Op::Linear(op) = op { Some(op.matrix) } else { None })?;
        let address = self.memory.as_ptr().addr() + layout.matrices[index].offset;
        Some(PrefetchTarget { address, geometry: self.matrices[index] })
    }

    /// Computes what the rows' adapters add to a product. False, with nothing written, if none does.
    fn run_lora(
        &mut self,
        layout: &Layout,
        pass: Pass,
        groups: &Groups,
        op: &ir::Linear,
        lora: Lora,
    ) -> bool {
        let float = self.cache.float;
        let values = [op.input, lora.shrunk, lora.addend];
        let [input, shrunk, addend] = values.map(|value| pass.region(value));
        let (mut workers, [bytes, input, shrunk, addend]) =
            self.borrow([layout.slots[op.matrix.0], input, shrunk, addend]);
        let slots = Slots { shape: &pass.slots[op.matrix.0], float, bytes };
        let is_used = slots.are_used_by(groups);
        if is_used {
            let buffers = [pass.rows(lora.shrunk, shrunk), pass.rows(lora.addend, addend)];
            slots.run(&mut workers, groups, &pass.rows(op.input, input), buffers);
        }
        is_used
    }

    fn run_op(&mut self, layout: &Layout, pass: Pass, groups: &Groups, index: usize) {
        let matrix = |id: MatrixId| (layout.matrices[id.0], self.matrices[id.0]);
        let vector = |id: Option<VectorId>| id.map_or(Region::default(), |id| layout.vectors[id.0]);
        let shape = self.cache;
        let Pass { batch, pages, .. } = pass;
        let paging = |memory| Paging {
            shape,
            spans: batch.spans(memory),
            pages,
            positions: &batch.positions,
        };
        match pass.stage.ops[index] {
            Op::Embed(ref op) => {
                let (table, geometry) = matrix(op.table);
                let (mut workers, [bytes, output]) = self.borrow([table, pass.region(op.output)]);
                let output = pass.rows(op.output, output);
                rows::embed(&mut workers, op, Packed { geometry, bytes }, batch, output);
            }
            Op::Norm(ref op) => {
                let [input, output] = [op.input, op.output].map(|value| pass.region(value));
                let (mut workers, [scale, shift, input, output]) =
                    self.borrow([vector(Some(op.scale)), vector(op.shift), input, output]);
                let weights = (cast_slice(scale), op.shift.map(|_| cast_slice(shift)));
                let (input, output) = (pass.rows(op.input, input), pass.rows(op.output, output));
                rows::norm(&mut workers, op, weights, &input, output);
            }
            Op::Linear(ref op) => {
                let (weights, geometry) = matrix(op.matrix);
                let upcoming = self.first_matrix(layout, &pass.stage.ops[index + 1..]);
                let [input, output] = [op.input, op.output].map(|value| pass.region(value));
                let lora = op.lora.filter(|&lora| self.run_lora(layout, pass, groups, op, lora));
                let addend = lora.map_or(Region::default(), |lora| pass.region(lora.addend));
                let (mut workers, [bytes, bias, addend, input, output]) =
                    self.borrow([weights, vector(op.bias), addend, input, output]);
                let addend = lora.map(|lora| pass.rows(lora.addend, addend));
                let matrix = Packed { geometry, bytes };
                let bias = op.bias.map(|_| cast_slice(bias));
                let (input, output) = (pass.rows(op.input, input), pass.rows(op.output, output));
                Linear { matrix, bias, addend, epilogue: op.epilogue, upcoming }.run(
                    &mut workers,
                    input,
                    output,
                );
            }
            Op::Angles { frequencies, output } => {
                let (mut workers, [frequencies, angles]) =
                    self.borrow([vector(Some(frequencies)), pass.region(output)]);
                let output = pass.rows(output, angles);
                rows::angles(&mut workers, cast_slice(frequencies), &batch.positions, output);
            }
            Op::Rotate { value, heads, angles } => {
                let (mut workers, [table, rotated]) =
                    self.borrow([pass.region(angles), pass.region(value)]);
                let angles = pass.rows(angles, table);
                let value = pass.rows(value, rotated);
                rows::rotate(&mut workers, heads, &angles, value);
            }
            Op::NormHeads(ref op) => {
                let (mut workers, [scales, value]) =
                    self.borrow([vector(Some(op.scales)), pass.region(op.value)]);
                rows::norm_heads(&mut workers, op, cast_slice(scales), pass.rows(op.value, value));
            }
            Op::Store(ref op) => {
                let (mut workers, [input, cache]) =
                    self.borrow([pass.region(op.input), layout.cache]);
                let input = pass.rows(op.input, input);
                cache::store(&mut workers, op, paging(op.memory), &input, cache);
            }
            Op::Attention(ref op) => {
                let bias = vector(match op.bias {
                    Bias::None => None,
                    Bias::Relative { table: id, .. } | Bias::Alibi { slopes: id } => Some(id),
                });
                let [query, output] = [op.query, op.output].map(|value| pass.region(value));
                let (mut workers, [bias, query, cache, output]) =
                    self.borrow([bias, query, layout.cache, output]);
                let query = &pass.rows(op.query, query);
                let output = pass.rows(op.output, output);
                let paging = paging(op.memory);
                let bias = cast_slice(bias);
                Attention { op, paging, bias, query, cache }.run(&mut workers, output);
            }
        }
    }
}
