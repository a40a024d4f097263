//! Adapters in slots: how they lie in memory, and what they add to a product.
//!
//! `A` and `B` are both stored as *panels*: 16 output channels, one in each lane, with a step for
//! each input. So one kernel multiplies by either, and no sum crosses lanes. Rows are grouped by
//! slot, so that an adapter is read from memory once for all of its rows.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};
use ir::{Float, LowRank, Matrix, Slot};

use crate::cache::with_element;
use crate::disjoint::Disjoint;
use crate::isa::{Isa, with_simd};
use crate::rows::Rows;
use crate::simd::plain::Plain;
use crate::simd::{Element, Floats, LANES, Lanes, Simd, prefetch};
use crate::sizes::{CACHE_LINE, padded};
use crate::workers::Workers;

/// The rows of one task, and how many of them are multiplied at once.
const TASK_ROWS: usize = 16;
const TILE_ROWS: usize = 4;
/// How far ahead of their use weights are fetched.
const AHEAD_BYTES: usize = 2048;

/// How one slot of a matrix lies in memory: its sections, one after another.
#[derive(Clone, Default)]
pub struct SlotShape {
    inputs: usize,
    /// The most that a slot has room for.
    rank: usize,
    sections: Vec<Section>,
    pub bytes: usize,
}

/// A line that holds the adapter's rank, or zero, then the bias, `A` and `B`.
#[derive(Clone)]
struct Section {
    offset: usize,
    channels: Range<usize>,
}

impl Section {
    fn panels(&self) -> usize {
        self.channels.len().div_ceil(LANES)
    }

    fn bias(&self) -> Range<usize> {
        let start = self.offset + CACHE_LINE;
        start..start + self.panels() * size_of::<Lanes>()
    }

    fn rank(&self, slot: &[u8]) -> usize {
        *from_bytes(&slot[self.offset..][..size_of::<usize>()])
    }

    /// The steps of `A` and of `B`, at this rank.
    fn steps(&self, rank: usize, inputs: usize) -> [usize; 2] {
        [rank.div_ceil(LANES) * inputs, self.panels() * rank]
    }
}

impl SlotShape {
    pub fn new(matrix: &Matrix, rank: usize, float: Float) -> Self {
        let mut shape = Self { inputs: matrix.inputs(), rank, ..Self::default() };
        let mut first = 0;
        for outputs in matrix.section_outputs() {
            let section = Section { offset: shape.bytes, channels: first..first + outputs };
            let steps: usize = section.steps(rank, shape.inputs).iter().sum();
            let end = section.bias().end + steps * LANES * float.bytes();
            shape.bytes = end.next_multiple_of(CACHE_LINE);
            shape.sections.push(section);
            first += outputs;
        }
        shape
    }

    /// Replaces what one section of `slot` holds.
    pub fn pack(&self, float: Float, slot: &mut [u8], section: usize, low_rank: Option<&LowRank>) {
        let section = &self.sections[section];
        let rank = low_rank.map_or(0, |it| it.rank);
        assert!(rank <= self.rank, "an adapter is checked before it is loaded");
        *from_bytes_mut(&mut slot[section.offset..][..size_of::<usize>()]) = rank;
        let Some(LowRank { a, b, bias, .. }) = low_rank else { return };
        cast_slice_mut(&mut slot[section.bias()])[..bias.len()].copy_from_slice(bias);
        with_element!(float, |E| {
            let steps: &mut [Lanes<E>] = cast_slice_mut(&mut slot[section.bias().end..]);
            let (of_a, of_b) = steps.split_at_mut(section.steps(rank, self.inputs)[0]);
            pack_panels(a, self.inputs, of_a);
            pack_panels(b, rank, of_b);
        });
    }
}

/// `weights` is `[outputs, inputs]`.
fn pack_panels<E: Element>(weights: &[f32], inputs: usize, steps: &mut [Lanes<E>]) {
    for (channels, panel) in weights.chunks(LANES * inputs).zip(steps.chunks_mut(inputs)) {
        for (input, step) in panel.iter_mut().enumerate() {
            let lanes = std::array::from_fn(|lane| {
                channels.get(lane * inputs + input).copied().unwrap_or_default()
            });
            *step = E::round(Plain::<false>, &lanes);
        }
    }
}

/// The rows of a pass, grouped by their slots.
pub struct Groups {
    rows: Vec<(Option<Slot>, usize)>,
    /// Ranges of `rows` that have one slot.
    tasks: Vec<Range<usize>>,
}

impl Groups {
    pub fn bytes(rows: usize) -> usize {
        rows * (size_of::<(Option<Slot>, usize)>() + size_of::<Range<usize>>())
    }

    pub fn with_capacity(rows: usize) -> Self {
        Self { rows: Vec::with_capacity(rows), tasks: Vec::with_capacity(rows) }
    }

    /// `slots` has each row's.
    pub fn regroup(&mut self, slots: impl Iterator<Item = Option<Slot>>) {
        self.rows.clear();
        self.tasks.clear();
        self.rows.extend(slots.zip(0..));
        self.rows.sort_unstable();
        let groups = self.rows.chunk_by(|one, next| one.0 == next.0);
        for rows in groups.flat_map(|group| group.chunks(TASK_ROWS)) {
            let start = self.tasks.last().map_or(0, |task| task.end);
            self.tasks.push(start..start + rows.len());
        }
    }
}

/// The slots of one matrix.
pub struct Slots<'a> {
    pub shape: &'a SlotShape,
    pub float: Float,
    pub bytes: &'a [u8],
}

impl Slots<'_> {
    fn slot(&self, slot: Option<Slot>) -> Option<&[u8]> {
        Some(&self.bytes[usize::from(slot?.0) * self.shape.bytes..][..self.shape.bytes])
    }

    /// Whether the adapter of any row adds to this matrix.
    pub fn are_used_by(&self, groups: &Groups) -> bool {
        let mut slots = groups.tasks.iter().filter_map(|task| self.slot(groups.rows[task.start].0));
        slots.any(|slot| self.shape.sections.iter().any(|section| section.rank(slot) > 0))
    }

    /// Fills `addend` with what each row's adapter adds to its product.
    pub fn run(&self, workers: &mut Workers, groups: &Groups, input: &Rows, buffers: [Rows; 2]) {
        let [shrunk, addend] = buffers.map(|it| (padded(it.width), Disjoint::new(it.values)));
        let isa = workers.isa;
        let sections = &self.shape.sections;
        workers.run(groups.tasks.len() * sections.len(), |tasks, _| {
            for task in tasks {
                let index = task % sections.len();
                let rows = &groups.rows[groups.tasks[task / sections.len()].clone()];
                let channels = &sections[index].channels;
                let rank = self.shape.rank;
                for tile in rows.chunks(TILE_ROWS) {
                    let mut work = Tile { count: tile.len(), ..Tile::default() };
                    for (at, &(_, row)) in tile.iter().enumerate() {
                        work.inputs[at] = input.row(row);
                        // SAFETY: no other task has both this row and this section.
                        unsafe {
                            work.shrunk[at] = shrunk.1.part(row * shrunk.0 + index * rank, rank);
                            work.addend[at] =
                                addend.1.part(row * addend.0 + channels.start, channels.len());
                        }
                    }
                    self.run_tile(isa, &sections[index], self.slot(tile[0].0), work);
                }
            }
        });
    }

    fn run_tile(&self, isa: Isa, section: &Section, slot: Option<&[u8]>, mut tile: Tile) {
        let Some(slot) = slot.filter(|slot| section.rank(slot) > 0) else {
            return tile.addend.iter_mut().for_each(|addend| addend.fill(0.0));
        };
        let rank = section.rank(slot);
        let inputs = self.shape.inputs;
        let [of_a, of_b] = section.steps(rank, inputs);
        let bias = cast_slice(&slot[section.bias()]);
        with_element!(self.float, |E| {
            let steps: &[Lanes<E>] = cast_slice(&slot[section.bias().end..]);
            let a = Panels { steps: &steps[..of_a], inputs, bias: &[] };
            a.multiply(isa, &tile.inputs, &mut tile.shrunk[..tile.count]);
            let b = Panels { steps: &steps[of_a..][..of_b], inputs: rank, bias };
            b.multiply(isa, &tile.shrunk.map(|it| &*it), &mut tile.addend[..tile.count]);
        });
    }
}

/// One section's part of a few rows that have the same slot.
#[derive(Default)]
struct Tile<'a> {
    count: usize,
    inputs: [&'a [f32]; TILE_ROWS],
    shrunk: [&'a mut [f32]; TILE_ROWS],
    addend: [&'a mut [f32]; TILE_ROWS],
}

struct Panels<'a, E> {
    steps: &'a [Lanes<E>],
    inputs: usize,
    /// What each panel's sums start from. Empty for zeros.
    bias: &'a [Lanes],
}

impl<E: Element> Panels<'_, E> {
    fn multiply(&self, isa: Isa, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
        with_simd!(isa, |simd| simd.enter(
            #[inline(always)]
            || match outputs.len() {
                1 => self.multiply_rows::<_, 1>(simd, inputs, outputs),
                _ => self.multiply_rows::<_, TILE_ROWS>(simd, inputs, outputs),
            }
        ));
    }

    /// With fewer outputs than `ROWS`, the last input is multiplied several times.
    #[inline(always)]
    fn multiply_rows<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        inputs: &[&[f32]],
        outputs: &mut [&mut [f32]],
    ) {
        // Where there are registers for it, even and odd inputs have a sum each, so that fewer wait.
        let odd = usize::from(S::REGISTERS > 2 * TILE_ROWS);
        let count = self.inputs / 2;
        let mut rows = [&[][..]; ROWS];
        let mut pairs = [&[][..]; ROWS];
        for at in 0..ROWS {
            rows[at] = &inputs[at.min(outputs.len() - 1)][..self.inputs];
            pairs[at] = &rows[at].as_chunks::<2>().0[..count];
        }
        for (index, panel) in self.steps.chunks_exact(self.inputs).enumerate() {
            let bias = simd.load(self.bias.get(index).unwrap_or(&[0.0; LANES]));
            let mut sums = [[bias, simd.splat(0.0)]; ROWS];
            let (steps, last) = panel.as_chunks::<2>();
            for (at, steps) in steps[..count].iter().enumerate() {
                for line in 0..size_of_val(steps) / CACHE_LINE {
                    prefetch(steps.as_ptr().addr() + AHEAD_BYTES + line * CACHE_LINE);
                }
                let weights = [E::load(simd, &steps[0]), E::load(simd, &steps[1])];
                for (sums, pairs) in sums.iter_mut().zip(&pairs) {
                    sums[0] = weights[0].mul_add(simd.splat(pairs[at][0]), sums[0]);
                    sums[odd] = weights[1].mul_add(simd.splat(pairs[at][1]), sums[odd]);
                }
            }
            if let [step] = last {
                for (sums, row) in sums.iter_mut().zip(&rows) {
                    sums[0] = E::load(simd, step).mul_add(simd.splat(row[2 * count]), sums[0]);
                }
            }
            for (output, [even, odd]) in outputs.iter_mut().zip(sums) {
                let sum = even + odd;
                let rest = &mut output[index * LANES..];
                match rest.first_chunk_mut() {
                    Some(lanes) => *lanes = sum.lanes(),
                    None => rest.copy_from_slice(&sum.lanes()[..rest.len()]),
                }
            }
        }
    }
}
