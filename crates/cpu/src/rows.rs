//! Activation buffers, and the kernels that work on one row at a time.

use std::ops::Range;

use ir::{Batch, Embed, Index, Mean, Norm, NormHeads, NormKind, Pairs, Rotate, Unfold};

use crate::isa::with_simd;
use crate::linear::format::Packed;
use crate::linear::unpack::unpack;
use crate::simd::{Floats, LANES, Lanes, Simd};
use crate::sizes::padded;
use crate::workers::Workers;

/// Fewer elements than this are not worth waking another thread for.
const TASK_ELEMENTS: usize = 8192;

/// The rows of a value, each [`padded`]. What the padding holds is unspecified.
pub struct Rows<'a> {
    pub values: &'a mut [f32],
    pub width: usize,
}

impl<'a> Rows<'a> {
    pub fn new(bytes: &'a mut [u8], count: usize, width: usize) -> Self {
        Self { values: &mut bytemuck::cast_slice_mut(bytes)[..count * padded(width)], width }
    }

    pub fn count(&self) -> usize {
        self.values.len() / padded(self.width)
    }

    /// A row with its padding.
    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * padded(self.width)..][..padded(self.width)]
    }

    /// Consecutive rows with their padding.
    pub fn rows(&self, rows: Range<usize>) -> &[f32] {
        &self.values[rows.start * padded(self.width)..rows.end * padded(self.width)]
    }

    pub fn part(&mut self, rows: Range<usize>) -> Rows<'_> {
        let stride = padded(self.width);
        Rows { values: &mut self.values[rows.start * stride..rows.end * stride], width: self.width }
    }

    /// Moves these rows, which must ascend, to the front.
    pub fn keep(self, rows: impl Iterator<Item = usize>) {
        let stride = padded(self.width);
        for (to, from) in rows.enumerate().filter(|(to, from)| to != from) {
            self.values.copy_within(from * stride..(from + 1) * stride, to * stride);
        }
    }

    pub fn fill_padding(&mut self, value: f32) {
        if self.width < padded(self.width) {
            let rows = self.values.chunks_mut(padded(self.width));
            rows.for_each(|row| row[self.width..].fill(value));
        }
    }

    /// Calls `work` with each row's index and its elements, without padding.
    pub fn for_each(self, workers: &mut Workers, work: impl Fn(usize, &mut [f32]) + Sync) {
        let stride = padded(self.width);
        let rows = TASK_ELEMENTS.div_ceil(stride);
        workers.for_chunks(self.values, rows * stride, |task, chunk, _| {
            for (index, row) in (task * rows..).zip(chunk.chunks_mut(stride)) {
                work(index, &mut row[..self.width]);
            }
        });
    }
}

pub fn embed(workers: &mut Workers, op: &Embed, table: Packed, batch: &Batch, output: Rows) {
    let channel = |index: usize| match op.index {
        Index::Token => batch.tokens[index] as usize,
        Index::Position { offset } => batch.positions[index] as usize + offset,
        Index::Unpadded { pad } | Index::PaddedPosition { pad } if batch.tokens[index] == pad => {
            pad as usize
        }
        Index::PaddedPosition { pad } => (pad + 1 + batch.positions[index]) as usize,
        Index::Unpadded { pad } => {
            let so_far = &batch.tokens[index - batch.positions[index] as usize..=index];
            pad as usize + so_far.iter().filter(|&&token| token != pad).count()
        }
        Index::Segment => batch.segments[index].into(),
    };
    // The padding is written too, so that every vector is whole.
    let output = Rows { width: padded(output.width), ..output };
    with_simd!(workers.isa, |simd| output.for_each(workers, |index, row| simd.enter(
        #[inline(always)]
        || {
            let mut vectors = row.as_chunks_mut().0.iter_mut();
            unpack(
                simd,
                table,
                channel(index),
                #[inline(always)]
                |weights| {
                    let Some(lanes) = vectors.next() else { return };
                    let scaled = weights * simd.splat(op.scale);
                    *lanes = if op.add { simd.load(lanes) + scaled } else { scaled }.lanes();
                },
            );
        }
    )));
}

pub fn input(workers: &mut Workers, batch: &Batch, output: Rows) {
    output.for_each(workers, |index, row| match batch.floats_of(index, row.len()) {
        Some(floats) => row.copy_from_slice(floats),
        None => row.fill(0.0),
    });
}

pub fn unfold(workers: &mut Workers, op: &Unfold, batch: &Batch, input: &Rows, output: Rows) {
    let Unfold { before, add, input: _, output: _ } = *op;
    let width = input.width;
    output.for_each(workers, |index, row| {
        if !add {
            row.fill(0.0);
        }
        for neighbour in batch.run_of(index, before.max(row.len()).div_ceil(width)) {
            // Where the neighbour's columns begin in the row, which may be before its start.
            let start = (neighbour * width + before) as isize - (index * width) as isize;
            let columns = input.row(neighbour)[..width].iter().skip((-start).max(0) as usize);
            row.iter_mut().skip(start.max(0) as usize).zip(columns).for_each(|(sum, x)| *sum += x);
        }
    });
}

pub fn mean(workers: &mut Workers, op: &Mean, batch: &Batch, input: &Rows, output: Rows) {
    let Mean { skipped, input: _, output: _ } = *op;
    output.for_each(workers, |index, row| {
        row.fill(0.0);
        if batch.positions[index] == 0 {
            let counted = index + skipped..batch.run_of(index, usize::MAX).end;
            for other in counted.clone() {
                row.iter_mut().zip(input.row(other)).for_each(|(sum, x)| *sum += x);
            }
            row.iter_mut().for_each(|sum| *sum /= counted.len().max(1) as f32);
        }
    });
}

pub fn norm(
    workers: &mut Workers,
    op: &Norm,
    (scale, shift): (&[f32], Option<&[f32]>),
    input: &Rows,
    output: Rows,
) {
    with_simd!(workers.isa, |simd| output.for_each(workers, |index, row| simd.enter(
        #[inline(always)]
        || norm_row(simd, op, scale, shift, &input.row(index)[..input.width], row)
    )));
}

#[inline(always)]
fn norm_row<S: Simd>(
    simd: S,
    op: &Norm,
    scale: &[f32],
    shift: Option<&[f32]>,
    input: &[f32],
    output: &mut [f32],
) {
    let (mean, factor) = moments(simd, op.kind, op.epsilon, input);
    let elements = output.iter_mut().zip(input).zip(scale);
    match shift {
        Some(shift) => {
            for (((output, x), scale), shift) in elements.zip(shift) {
                *output = ((x - mean) * factor * scale + shift) * op.gain;
            }
        }
        None if op.add => {
            for ((output, x), scale) in elements {
                *output += (x - mean) * factor * scale;
            }
        }
        None => {
            for ((output, x), scale) in elements {
                *output = (x - mean) * factor * scale * op.gain;
            }
        }
    }
}

/// A norm's statistics: what to subtract from each element, and what to multiply it by then.
#[inline(always)]
fn moments<S: Simd>(simd: S, kind: NormKind, epsilon: f32, input: &[f32]) -> (f32, f32) {
    let mut mean = 0.0;
    if kind == NormKind::Layer {
        mean = sum_of(
            simd,
            input,
            0.0,
            #[inline(always)]
            |x, sums| x + sums,
        ) / input.len() as f32;
    }
    let centre = simd.splat(mean);
    let squares = sum_of(
        simd,
        input,
        mean,
        #[inline(always)]
        |x, sums| (x - centre).mul_add(x - centre, sums),
    );
    (mean, (squares / input.len() as f32 + epsilon).sqrt().recip())
}

/// Sums what `add` makes of each vector of `input`, whose last is filled up with `padding`. Four sums
/// take turns, so that no addition waits for the one before.
#[inline(always)]
fn sum_of<S: Simd>(
    simd: S,
    input: &[f32],
    padding: f32,
    add: impl Fn(S::Floats, S::Floats) -> S::Floats,
) -> f32 {
    let (vectors, rest): (&[Lanes], _) = input.as_chunks();
    let (fours, others) = vectors.as_chunks::<4>();
    let mut sums = [simd.splat(0.0); 4];
    for four in fours {
        for (sum, lanes) in sums.iter_mut().zip(four) {
            *sum = add(simd.load(lanes), *sum);
        }
    }
    let mut sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for lanes in others {
        sum = add(simd.load(lanes), sum);
    }
    if !rest.is_empty() {
        let mut lanes = [padding; LANES];
        lanes[..rest.len()].copy_from_slice(rest);
        sum = add(simd.load(&lanes), sum);
    }
    sum.sum()
}

pub fn norm_heads(workers: &mut Workers, op: &NormHeads, scales: &[f32], value: Rows) {
    with_simd!(workers.isa, |simd| value.for_each(workers, |_, row| simd.enter(
        #[inline(always)]
        || {
            for (columns, first_scale) in op.each_run() {
                let run = &mut row[columns];
                let (mean, factor) = moments(simd, op.kind, op.epsilon, run);
                for (x, scale) in run.iter_mut().zip(&scales[first_scale..]) {
                    *x = (*x - mean) * factor * scale;
                }
            }
        }
    )));
}

pub fn multiply(workers: &mut Workers, by: &Rows, value: Rows) {
    value.for_each(workers, |index, row| match by.row(index)[..by.width] {
        [factor] => row.iter_mut().for_each(|x| *x *= factor),
        ref factors => row.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor),
    });
}

/// `frequencies` are the usual ones, and those of an extended sequence.
pub fn angles(
    workers: &mut Workers,
    frequencies: [&[f32]; 2],
    gain: f32,
    batch: &Batch,
    output: Rows,
) {
    output.for_each(workers, |index, row| {
        let (cosines, sines) = row.split_at_mut(row.len() / 2);
        let frequencies = frequencies[usize::from(batch.is_extended(index))];
        for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
            let (sin, cos) = (batch.positions[index] as f32 * frequency).sin_cos();
            (*sine, *cosine) = (sin * gain, cos * gain);
        }
    });
}

pub fn rotate(workers: &mut Workers, op: &Rotate, angles: &Rows, value: Rows) {
    with_simd!(workers.isa, |simd| value.for_each(workers, |index, row| simd.enter(
        #[inline(always)]
        || {
            let angles = &angles.row(index)[..angles.width];
            for head in row.chunks_exact_mut(op.size).take(op.heads) {
                match op.pairs {
                    Pairs::Halves => rotate_halves(simd, angles, &mut head[..angles.len()]),
                    Pairs::Neighbours => rotate_neighbours(angles, head),
                }
            }
        }
    )));
}

#[inline(always)]
fn rotate_neighbours(angles: &[f32], head: &mut [f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for (([x, y], cosine), sine) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
        (*x, *y) = (*x * cosine - *y * sine, *y * cosine + *x * sine);
    }
}

#[inline(always)]
fn rotate_halves<S: Simd>(simd: S, angles: &[f32], head: &mut [f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let (first, second) = head.split_at_mut(cosines.len());
    let (xs, last_xs) = first.as_chunks_mut();
    let (ys, last_ys) = second.as_chunks_mut();
    let (cosines, last_cosines) = cosines.as_chunks();
    let (sines, last_sines) = sines.as_chunks();
    for (((xs, ys), cosines), sines) in xs.iter_mut().zip(ys).zip(cosines).zip(sines) {
        let [x, y, cosine, sine] =
            [simd.load(xs), simd.load(ys), simd.load(cosines), simd.load(sines)];
        (*xs, *ys) = ((x * cosine - y * sine).lanes(), (y * cosine + x * sine).lanes());
    }
    for (((x, y), cosine), sine) in
        last_xs.iter_mut().zip(last_ys).zip(last_cosines).zip(last_sines)
    {
        (*x, *y) = (*x * cosine - *y * sine, *y * cosine + *x * sine);
    }
}
