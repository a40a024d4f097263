//! From a checkpoint into a packed matrix, a slice at a time.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut, from_bytes_mut};
use half::f16;
use ir::{Channel, Code, Float, Format, GROUP, Matrix, Origin, ReadError, TensorSource};

use super::bytes::largest_magnitude;
use super::format::{Geometry, PANELS, Packing};
use super::groups::{Bytes, Group, Int4Group, Nibbles};
use crate::isa::with_simd;
use crate::simd::{Element, LANES, Lanes, Simd, map, round_to_bf16};
use crate::sizes::GRAIN;
use crate::workers::Workers;

/// The buffer that weights are read into. It is small enough to stay in a core's cache between
/// reading and packing.
const STAGING_BYTES: usize = 256 << 10;
/// A transposed tensor takes a read for each input, so more channels at once are worth more. Most
/// quantized ones are transposed.
const TRANSPOSED_STAGING_BYTES: usize = 1 << 20;
const QUANTIZED_STAGING_BYTES: usize = 2 << 20;

/// A thread's scratch while it packs: the channels of some strips, and then floats to round.
#[derive(Clone, Copy)]
pub struct Staging {
    strips: usize,
    /// A channel is its floats, or its [record](Channel).
    channel_bytes: usize,
    float_bytes: usize,
}

impl Staging {
    pub fn new(matrix: &Matrix, format: Format) -> Self {
        let floats = matrix.inputs() * size_of::<f32>();
        let is_float = matches!(format, Format::Float(_));
        let channel_bytes = if is_float { floats } else { Channel::bytes(matrix.inputs()) };
        let budget = match matrix.quantized {
            Some(_) => QUANTIZED_STAGING_BYTES,
            None if matrix.pieces().any(|it| it.origin == Origin::Transposed) => {
                TRANSPOSED_STAGING_BYTES
            }
            None => STAGING_BYTES,
        };
        let is_kept = matrix.keeps(format);
        let strips = budget / (PANELS * LANES * if is_kept { channel_bytes } else { floats });
        let strips = strips.clamp(1, matrix.outputs().div_ceil(PANELS * LANES));
        let rounded = if is_kept { LANES } else { strips * PANELS * LANES };
        Self { strips, channel_bytes, float_bytes: if is_float { 0 } else { rounded * floats } }
    }

    pub fn bytes(self) -> usize {
        self.strips * PANELS * LANES * self.channel_bytes + self.float_bytes
    }
}

/// Fills `packed`, which must be all zeros.
pub fn pack(
    workers: &mut Workers,
    matrix: &Matrix,
    geometry: Geometry,
    source: &dyn TensorSource,
    packed: &mut [u8],
) -> Result<(), ReadError> {
    for (expert, packed) in packed.chunks_mut(geometry.bytes()).take(matrix.experts).enumerate() {
        let (strips, order) = packed.split_at_mut(geometry.bytes() - geometry.order_bytes());
        if geometry.is_reordered {
            let columns = matrix.order(source, expert)?.into_iter().chain(geometry.inputs as u32..);
            cast_slice_mut(order).iter_mut().zip(columns).for_each(|(to, column)| *to = column);
        }
        let read =
            |channels: Range<usize>, staged: &mut [u8], floats: &mut [u8]| match geometry.format {
                Format::Float(_) => matrix.read(source, expert, channels, cast_slice_mut(staged)),
                format => matrix.read_levels(
                    (source, format),
                    expert,
                    channels,
                    staged,
                    cast_slice_mut(floats),
                ),
            };
        pack_strips(workers, geometry, Staging::new(matrix, geometry.format), read, strips)?;
    }
    Ok(())
}

fn pack_strips(
    workers: &mut Workers,
    geometry: Geometry,
    staging: Staging,
    read: impl Fn(Range<usize>, &mut [u8], &mut [u8]) -> Result<(), ReadError> + Sync,
    packed: &mut [u8],
) -> Result<(), ReadError> {
    let Staging { strips, channel_bytes, float_bytes } = staging;
    let isa = workers.isa;
    let failure = OnceLock::new();
    workers.for_chunks(packed, strips * geometry.strip_bytes(), |task, packed, scratch| {
        let (floats, staged) = scratch.split_at_mut(float_bytes);
        let first = task * strips;
        let last = first + packed.len() / geometry.strip_bytes() - 1;
        // A gate's two panels are from two runs of channels, and any other matrix's from one.
        let runs: &[Range<usize>] = if geometry.gated { &[0..1, 1..2] } else { &[0..PANELS, 0..0] };
        for panels in runs.iter().filter(|panels| !panels.is_empty() && failure.get().is_none()) {
            let start = geometry.channels(first, panels.start).start;
            let run = start..geometry.channels(last, panels.end - 1).end;
            let staged = &mut staged[..run.len() * channel_bytes];
            if let Err(error) = read(run, staged, floats) {
                return drop(failure.set(error));
            }
            for (strip, bytes) in (first..).zip(packed.chunks_mut(geometry.strip_bytes())) {
                let (steps, scales) = bytes.split_at_mut(PANELS * geometry.panel_bytes());
                let scales: &mut [Lanes] = cast_slice_mut(scales);
                for panel in panels.clone() {
                    let steps = &mut steps[panel * geometry.panel_bytes()..];
                    for (lane, channel) in geometry.channels(strip, panel).enumerate() {
                        let staged = &staged[(channel - start) * channel_bytes..][..channel_bytes];
                        scales[panel][lane] = match geometry.format {
                            Format::Float(float) => with_simd!(isa, |simd| simd.enter(
                                #[inline(always)]
                                || pack_floats(simd, float, cast_slice(staged), steps, lane)
                            )),
                            _ => pack_levels(geometry.packing, Channel::new(staged), steps, lane),
                        };
                    }
                }
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Writes one channel into its lane of a panel, and returns its scale.
#[inline(always)]
fn pack_floats<S: Simd>(
    simd: S,
    float: Float,
    weights: &[f32],
    panel: &mut [u8],
    lane: usize,
) -> f32 {
    let scale = match float {
        // A power of two brings weights beyond float16's range into it, at no cost in precision.
        Float::Float16 => {
            (largest_magnitude(weights) / f16::MAX.to_f32_const()).log2().ceil().max(0.0).exp2()
        }
        Float::Float32 | Float::Bfloat16 => 1.0,
    };
    let inverse = scale.recip();
    for (weights, steps) in
        weights.chunks(GRAIN).zip(panel.chunks_mut(GRAIN * LANES * float.bytes()))
    {
        let mut grain = [0.0; GRAIN];
        for (scaled, weight) in grain.iter_mut().zip(weights) {
            *scaled = weight * inverse;
        }
        match float {
            Float::Float32 => scatter::<_, 1>(grain, steps, lane),
            Float::Float16 => {
                let mut rounded = [[f16::ZERO; LANES]; GRAIN / LANES];
                for (rounded, lanes) in rounded.iter_mut().zip(grain.as_chunks().0) {
                    *rounded = f16::round(simd, lanes);
                }
                scatter::<f16, 1>(bytemuck::cast(rounded), steps, lane);
            }
            Float::Bfloat16 => scatter::<_, 2>(map(&grain, round_to_bf16), steps, lane),
        }
    }
    scale
}

/// The same for a channel of levels.
fn pack_levels(packing: Packing, channel: Channel, panel: &mut [u8], lane: usize) -> f32 {
    let grains = channel.levels.chunks(GRAIN).zip(channel.groups.chunks(GRAIN / GROUP));
    for ((levels, groups), steps) in grains.zip(panel.chunks_mut(packing.grain_bytes())) {
        let mut grain = [0; GRAIN];
        grain[..levels.len()].copy_from_slice(levels);
        let parts = levels.chunks(GROUP).zip(groups.iter().map(|group| f16::from_f32(group.scale)));
        match packing {
            Packing::Int8Quads { offset, .. } => {
                scatter::<_, 4>(grain.map(|level| level.wrapping_add(offset)), steps, lane);
            }
            Packing::Int4Groups => from_bytes_mut::<Int4Group>(steps).pack(lane, &grain, groups[0]),
            Packing::Grouped(Code::Int8 | Code::Fp8) => {
                for (to, (levels, scale)) in
                    cast_slice_mut::<_, Group<Bytes<u8>>>(steps).iter_mut().zip(parts)
                {
                    to.levels.iter_mut().zip(levels).for_each(|(step, &level)| step[lane] = level);
                    to.scales[lane] = scale;
                }
            }
            Packing::Grouped(Code::Table(_)) => {
                for (to, (levels, scale)) in
                    cast_slice_mut::<_, Group<Nibbles>>(steps).iter_mut().zip(parts)
                {
                    for (words, levels) in to.levels.iter_mut().zip(levels.chunks(8)) {
                        words[lane] =
                            levels.iter().rfold(0, |word, &level| word << 4 | u32::from(level));
                    }
                    to.scales[lane] = scale;
                }
            }
            Packing::Float32 | Packing::Float16 | Packing::Bf16Pairs => {
                unreachable!("floats have no levels")
            }
        }
    }
    channel.scale
}

#[inline(always)]
fn scatter<T: Pod, const DEPTH: usize>(grain: [T; GRAIN], steps: &mut [u8], lane: usize) {
    let steps = &mut cast_slice_mut::<u8, T>(steps)[..GRAIN * LANES];
    let steps = steps.as_chunks_mut::<DEPTH>().0.as_chunks_mut::<LANES>().0;
    for (step, inputs) in steps.iter_mut().zip(grain.as_chunks().0) {
        step[lane] = *inputs;
    }
}
