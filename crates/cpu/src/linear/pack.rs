//! From a checkpoint into a packed matrix, a slice at a time, and back out for embeddings.

use std::sync::OnceLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut, from_bytes_mut};
use half::{bf16, f16};
use ir::{Matrix, ReadError, TensorSource};

use super::format::{Format, Geometry, PANELS, Packed};
use super::nibbles::Group;
use super::product::{largest_magnitude, round};
use crate::isa::with_simd;
use crate::simd::{Element, LANES, Lanes, Simd, round_to_bf16, widen_bf16};
use crate::sizes::{GRAIN, padded};
use crate::workers::Workers;

/// The buffer that weights are read into. It is small enough to stay in a core's cache between
/// reading and packing.
const STAGING_BYTES: usize = 256 << 10;
/// A transposed tensor takes a read for each input, so more channels at once are worth more.
const TRANSPOSED_STAGING_BYTES: usize = 1 << 20;

fn strips_per_task(matrix: &Matrix) -> usize {
    let transposed = matrix.pieces().any(|piece| piece.origin == ir::Origin::Transposed);
    let budget = if transposed { TRANSPOSED_STAGING_BYTES } else { STAGING_BYTES };
    (budget / (PANELS * size_of::<Lanes>() * matrix.inputs())).max(1)
}

/// The scratch that each thread needs to pack `matrix`.
pub fn staging_bytes(matrix: &Matrix) -> usize {
    strips_per_task(matrix) * PANELS * size_of::<Lanes>() * matrix.inputs()
}

/// Fills `packed`, which must be all zeros.
pub fn pack(
    workers: &mut Workers,
    matrix: &Matrix,
    geometry: Geometry,
    source: &dyn TensorSource,
    packed: &mut [u8],
) -> Result<(), ReadError> {
    let isa = workers.isa;
    let strips = strips_per_task(matrix);
    let failure = OnceLock::new();
    workers.for_chunks(packed, strips * geometry.strip_bytes(), |task, packed, scratch| {
        if failure.get().is_some() {
            return;
        }
        let first = task * strips;
        let count = packed.len() / geometry.strip_bytes();
        let staged = match stage(matrix, geometry, source, first, count, cast_slice_mut(scratch)) {
            Ok(staged) => staged,
            Err(error) => return drop(failure.set(error)),
        };
        for (index, strip) in packed.chunks_mut(geometry.strip_bytes()).enumerate() {
            let (panels, scales) = strip.split_at_mut(PANELS * geometry.panel_bytes());
            let scales: &mut [Lanes] = cast_slice_mut(scales);
            for (panel, steps) in panels.chunks_mut(geometry.panel_bytes()).enumerate() {
                let channels = geometry.channels(first + index, panel);
                let skipped = channels.start - geometry.channels(first, panel).start;
                let rows = staged[panel].chunks(geometry.inputs).skip(skipped).take(channels.len());
                for (lane, weights) in rows.enumerate() {
                    scales[panel][lane] = with_simd!(isa, |simd| simd.enter(
                        #[inline(always)]
                        || pack_channel(simd, geometry.format, weights, steps, lane)
                    ));
                }
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Reads the channels of `count` strips. Returns them from each of the first strip's panels on.
fn stage<'a>(
    matrix: &Matrix,
    geometry: Geometry,
    source: &dyn TensorSource,
    first: usize,
    count: usize,
    staging: &'a mut [f32],
) -> Result<[&'a [f32]; PANELS], ReadError> {
    let channels = |from, to| {
        geometry.channels(first, from).start..geometry.channels(first + count - 1, to).end
    };
    let mut read = |channels: std::ops::Range<usize>, at: usize| {
        let end = at + channels.len() * geometry.inputs;
        matrix.read(source, channels, &mut staging[at..end]).map(|()| end)
    };
    let second = if geometry.gated {
        let second = read(channels(0, 0), 0)?;
        read(channels(1, 1), second)?;
        second
    } else {
        read(channels(0, 1), 0)?;
        geometry.channels(first, 0).len() * geometry.inputs
    };
    Ok([staging, &staging[second..]])
}

/// Writes one channel into its lane of a panel, and returns its scale.
#[inline(always)]
fn pack_channel<S: Simd>(
    simd: S,
    format: Format,
    weights: &[f32],
    panel: &mut [u8],
    lane: usize,
) -> f32 {
    let scale = match format {
        Format::Int8Pairs | Format::Int8Quads { .. } => {
            (largest_magnitude(weights) / 127.0).max(f32::MIN_POSITIVE)
        }
        // A power of two brings weights beyond float16's range into it, at no cost in precision.
        Format::Float16 => {
            (largest_magnitude(weights) / f16::MAX.to_f32_const()).log2().ceil().max(0.0).exp2()
        }
        Format::Float32 | Format::Bf16Pairs | Format::Int4Groups => 1.0,
    };
    let inverse = scale.recip();
    // Rounding to an integer would hide a NaN, so the scale carries it to the results instead.
    let mut check = 0;
    for (index, weights) in weights.chunks(GRAIN).enumerate() {
        let mut grain = [0.0; GRAIN];
        for (scaled, weight) in grain.iter_mut().zip(weights) {
            *scaled = weight * inverse;
            check |= u32::from(weight.is_nan());
        }
        let steps = &mut panel[index * format.grain_bytes()..][..format.grain_bytes()];
        match format {
            Format::Float32 => scatter::<_, 1>(grain, steps, lane),
            Format::Float16 => {
                let mut rounded = [[f16::ZERO; LANES]; GRAIN / LANES];
                for (rounded, lanes) in rounded.iter_mut().zip(grain.as_chunks().0) {
                    *rounded = f16::round(simd, lanes);
                }
                scatter::<f16, 1>(bytemuck::cast(rounded), steps, lane);
            }
            Format::Bf16Pairs => scatter::<_, 2>(map(&grain, round_to_bf16), steps, lane),
            Format::Int8Pairs => scatter::<_, 2>(map(&grain, |x| round(x) as i8), steps, lane),
            Format::Int8Quads { offset } => {
                scatter::<_, 4>(
                    map(&grain, |x| (round(x) as u8).wrapping_add(offset)),
                    steps,
                    lane,
                );
            }
            Format::Int4Groups => from_bytes_mut::<Group>(steps).pack(simd, lane, &grain),
        }
    }
    if check == 0 { scale } else { f32::NAN }
}

/// Like `array::map`, but sure to be inlined.
#[inline(always)]
fn map<T: Pod>(grain: &[f32; GRAIN], convert: impl Fn(f32) -> T) -> [T; GRAIN] {
    let mut converted = [T::zeroed(); GRAIN];
    for (converted, &value) in converted.iter_mut().zip(grain) {
        *converted = convert(value);
    }
    converted
}

#[inline(always)]
fn scatter<T: Pod, const DEPTH: usize>(grain: [T; GRAIN], steps: &mut [u8], lane: usize) {
    let steps = &mut cast_slice_mut::<u8, T>(steps)[..GRAIN * LANES];
    let steps = steps.as_chunks_mut::<DEPTH>().0.as_chunks_mut::<LANES>().0;
    for (step, inputs) in steps.iter_mut().zip(grain.as_chunks().0) {
        step[lane] = *inputs;
    }
}

/// Calls `visit` with each element of `row` and the weight of `channel` in that column.
pub fn unpack(table: Packed, channel: usize, row: &mut [f32], visit: impl Fn(&mut f32, f32)) {
    fn gather<T: Pod, const DEPTH: usize>(
        panel: &[u8],
        lane: usize,
        row: &mut [f32],
        visit: impl Fn(&mut f32, T),
    ) {
        let steps = cast_slice::<u8, T>(panel).as_chunks::<DEPTH>().0.as_chunks::<LANES>().0;
        for (row, step) in row.chunks_mut(DEPTH).zip(steps) {
            row.iter_mut().zip(step[lane]).for_each(|(element, weight)| visit(element, weight));
        }
    }

    debug_assert!(!table.geometry.gated && row.len() <= padded(table.geometry.inputs));
    let strip = table.strip(channel / (PANELS * LANES));
    let panel = channel / LANES % PANELS;
    let lane = channel % LANES;
    let steps = strip.panels[panel];
    let scale = strip.scales[panel][lane];
    let visit = |element: &mut f32, weight: f32| visit(element, weight * scale);
    match table.geometry.format {
        Format::Float32 => gather::<_, 1>(steps, lane, row, visit),
        Format::Float16 => {
            gather::<f16, 1>(steps, lane, row, |x, weight| visit(x, weight.to_f32()));
        }
        Format::Bf16Pairs => gather::<bf16, 2>(steps, lane, row, |x, w| visit(x, widen_bf16(w))),
        Format::Int8Pairs => gather::<i8, 2>(steps, lane, row, |x, w| visit(x, f32::from(w))),
        Format::Int8Quads { offset } => gather::<u8, 4>(steps, lane, row, |x, stored| {
            visit(x, stored.wrapping_sub(offset).cast_signed().into());
        }),
        Format::Int4Groups => unreachable!("tables stay in int8"),
    }
}
