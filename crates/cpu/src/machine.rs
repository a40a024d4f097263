//! Hands each operation's regions of the allocation to its kernel.

use std::ops::Range;

use bytemuck::cast_slice;
use ir::{Batch, Float, Layout, Lora, MatrixId, Op, Region, Stage, Step, Value, VectorId};
use memmap2::MmapMut;

use crate::attention::Attention;
use crate::cache::{self, CacheShape, Paging};
use crate::experts::{Experts, Layer};
use crate::isa::Isa;
use crate::linear::format::{Geometry, Packed};
use crate::linear::prefetch::PrefetchTarget;
use crate::linear::{FEW_ROWS, Form, Linear};
use crate::lora::{Groups, SlotShape, Slots};
use crate::pool::Pool;
use crate::recurrent;
use crate::rows::{self, Rows};
use crate::workers::Workers;

const HUGE_PAGE: usize = 2 << 20;
const SMALLEST_PAGE: usize = 4 << 10;

/// The mutable state that operations run on, and the shapes that they need.
pub struct Machine {
    pub memory: MmapMut,
    pub pool: Pool,
    pub isa: Isa,
    pub scratch: Region,
    pub matrices: Vec<Geometry>,
    pub float: Float,
    pub cache: [CacheShape; 2],
}

/// A stage and the rows that it is to run on.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub stage: &'a Stage,
    pub values: &'a [Region],
    /// See [`crate::handover::handed_over`].
    pub handed_over: &'a [bool],
    pub rows: usize,
    pub batch: &'a Batch,
    pub step: &'a Step,
    pub slots: &'a [SlotShape],
}

impl Pass<'_> {
    pub fn region(&self, value: Value) -> Region {
        self.values[value.0]
    }

    fn form(&self, value: Value) -> Form {
        if self.handed_over[value.0] && self.rows > FEW_ROWS { Form::Tiles } else { Form::Floats }
    }

    pub fn rows<'b>(&self, value: Value, bytes: &'b mut [u8]) -> Rows<'b> {
        Rows::new(bytes, self.rows, self.stage.width(value))
    }
}

impl Machine {
    pub fn touch(&mut self) {
        let mut workers = Workers { isa: self.isa, pool: &mut self.pool, scratch: &mut [] };
        workers.for_chunks(&mut self.memory, HUGE_PAGE, |_, bytes, _| {
            bytes.iter_mut().step_by(SMALLEST_PAGE).for_each(|byte| *byte = 0);
        });
    }

    /// Borrows several regions mutably at once. A layout that overlaps them is a bug, which this
    /// catches.
    pub fn borrow<const N: usize>(
        &mut self,
        regions: [Region; N],
    ) -> (Workers<'_>, [&mut [u8]; N]) {
        // Scratch comes last in a layout.
        let (rest, scratch) = self.memory.split_at_mut(self.scratch.offset);
        let parts = rest.get_disjoint_mut(regions.map(|region| region.offset..region.end()));
        let scratch = &mut scratch[..self.scratch.bytes];
        let workers = Workers { isa: self.isa, pool: &mut self.pool, scratch };
        (workers, parts.expect("an operation's regions lie apart"))
    }

    pub fn run(&mut self, layout: &Layout, pass: Pass, groups: &Groups, ops: Range<usize>) {
        if pass.rows > 0 {
            ops.for_each(|index| self.run_op(layout, pass, groups, index));
        }
    }

    fn first_matrix(&self, layout: &Layout, ops: &[Op]) -> Option<PrefetchTarget> {
        // Which experts come first is not known until their rows are routed.
        let first = ops.iter().find(|op| matches!(op, Op::Linear(_) | Op::Experts(_)))?;
        let &Op::Linear(ir::Linear { matrix: MatrixId(index), .. }) = first else { return None };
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
        let float = self.float;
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
        let shapes = self.cache;
        let Pass { batch, step, .. } = pass;
        let paging = |memory, pool: ir::Pool| Paging {
            shape: shapes[pool as usize],
            spans: batch.spans(memory),
            pages: step.paging(pool).0,
            positions: &batch.positions,
        };
        match pass.stage.ops[index] {
            Op::Embed(ref op) => {
                let (table, geometry) = matrix(op.table);
                let (mut workers, [bytes, output]) = self.borrow([table, pass.region(op.output)]);
                let output = pass.rows(op.output, output);
                rows::embed(&mut workers, op, Packed { geometry, bytes }, batch, output);
            }
            Op::Input(ir::Input { output }) => {
                let (mut workers, [bytes]) = self.borrow([pass.region(output)]);
                rows::input(&mut workers, batch, pass.rows(output, bytes));
            }
            Op::Unfold(ref op) => {
                let (mut workers, [input, output]) =
                    self.borrow([op.input, op.output].map(|it| pass.region(it)));
                let input = pass.rows(op.input, input);
                rows::unfold(&mut workers, op, batch, &input, pass.rows(op.output, output));
            }
            Op::Mean(ref op) => {
                let (mut workers, [input, output]) =
                    self.borrow([op.input, op.output].map(|it| pass.region(it)));
                let input = pass.rows(op.input, input);
                rows::mean(&mut workers, op, batch, &input, pass.rows(op.output, output));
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
                let rows = (pass.rows(op.input, input), pass.rows(op.output, output));
                let (input, output) = (pass.form(op.input), pass.form(op.output));
                let linear =
                    Linear { matrix, bias, addend, epilogue: op.epilogue, input, output, upcoming };
                linear.run(&mut workers, rows.0, rows.1);
            }
            Op::Experts(ref op) => {
                let [(up, up_geometry), (down, down_geometry)] = [op.up, op.down].map(matrix);
                let upcoming = self.first_matrix(layout, &pass.stage.ops[index + 1..]);
                let [input, logits, output] =
                    [op.input, op.logits, op.output].map(|it| pass.region(it));
                let (mut workers, [up, up_bias, down, down_bias, input, logits, output]) = self
                    .borrow([
                        up,
                        vector(op.up_bias),
                        down,
                        vector(op.down_bias),
                        input,
                        logits,
                        output,
                    ]);
                let up = Layer {
                    matrix: Packed { geometry: up_geometry, bytes: up },
                    biases: op.up_bias.map(|_| cast_slice(up_bias)),
                };
                let down = Layer {
                    matrix: Packed { geometry: down_geometry, bytes: down },
                    biases: op.down_bias.map(|_| cast_slice(down_bias)),
                };
                let (input, logits) = (pass.rows(op.input, input), pass.rows(op.logits, logits));
                Experts { op, up, down, upcoming }.run(
                    &mut workers,
                    &input,
                    &logits,
                    pass.rows(op.output, output),
                );
            }
            Op::Multiply(ref op) => {
                let (mut workers, [by, value]) =
                    self.borrow([op.by, op.value].map(|it| pass.region(it)));
                rows::multiply(&mut workers, &pass.rows(op.by, by), pass.rows(op.value, value));
            }
            Op::Angles(ref op) => {
                let extended = vector(op.extension.map(|it| it.frequencies));
                let (mut workers, [usual, extended, output]) =
                    self.borrow([vector(Some(op.frequencies)), extended, pass.region(op.output)]);
                let usual = cast_slice(usual);
                let frequencies = [usual, op.extension.map_or(usual, |_| cast_slice(extended))];
                rows::angles(
                    &mut workers,
                    frequencies,
                    op.gain,
                    batch,
                    pass.rows(op.output, output),
                );
            }
            Op::Rotate(ref op) => {
                let (mut workers, [angles, value]) =
                    self.borrow([op.angles, op.value].map(|it| pass.region(it)));
                rows::rotate(
                    &mut workers,
                    op,
                    &pass.rows(op.angles, angles),
                    pass.rows(op.value, value),
                );
            }
            Op::NormHeads(ref op) => {
                let (mut workers, [scales, value]) =
                    self.borrow([vector(Some(op.scales)), pass.region(op.value)]);
                rows::norm_heads(&mut workers, op, cast_slice(scales), pass.rows(op.value, value));
            }
            Op::Store(ref op) => {
                let (mut workers, [input, cache]) =
                    self.borrow([pass.region(op.input), layout.cache[op.pool as usize]]);
                let input = pass.rows(op.input, input);
                cache::store(&mut workers, op, paging(op.memory, op.pool), &input, cache);
            }
            Op::Attention(ref op) => {
                let [query, output] = [op.query, op.output].map(|value| pass.region(value));
                let cache = layout.cache[op.pool() as usize];
                let (mut workers, [bias, sinks, query, cache, output]) =
                    self.borrow([vector(op.bias.vector()), vector(op.sinks), query, cache, output]);
                let query = &pass.rows(op.query, query);
                let output = pass.rows(op.output, output);
                let paging = paging(op.memory, op.pool());
                let (bias, sinks) = (cast_slice(bias), op.sinks.map(|_| cast_slice(sinks)));
                Attention { op, paging, bias, sinks, query, cache }.run(&mut workers, output);
            }
            Op::Convolve(ref op) => {
                let [input, output] = [op.input, op.output].map(|value| pass.region(value));
                let (mut workers, [weights, states, input, output]) =
                    self.borrow([vector(Some(op.weights)), layout.states[index], input, output]);
                let values = [pass.rows(op.input, input), pass.rows(op.output, output)];
                recurrent::convolve(&mut workers, op, cast_slice(weights), batch, states, values);
            }
            Op::DeltaRule(ref op) => {
                let [input, gates, output] =
                    [op.input, op.gates, op.output].map(|it| pass.region(it));
                let [rates, shifts] = [op.rates, op.shifts].map(|id| vector(Some(id)));
                let (mut workers, [rates, shifts, states, input, gates, output]) =
                    self.borrow([rates, shifts, layout.states[index], input, gates, output]);
                let weights = [cast_slice(rates), cast_slice(shifts)];
                let values = [
                    pass.rows(op.input, input),
                    pass.rows(op.gates, gates),
                    pass.rows(op.output, output),
                ];
                recurrent::delta_rule(&mut workers, op, weights, batch, states, values);
            }
        }
    }
}
