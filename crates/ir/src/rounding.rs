//! Rounds a channel's weights to levels.

use crate::{ChannelMut, Code, Format, Fp8, GROUP, Group};

/// What the largest weight of a group may be mapped to in int4. Beyond -8 it is clipped, which can be
/// worth the finer steps for the rest.
const EXTREMES: [f32; 6] = [-8.0, -7.5, -7.0, -8.5, -9.0, -10.0];
/// Sums are kept in this many parts, so that the compiler can use vectors.
const LANES: usize = 8;

/// If any weight is NaN then so is a scale, since a level would hide it.
pub fn round(format: Format, weights: &[f32], channel: &mut ChannelMut) {
    let size = if format == Format::Int8 { channel.levels.len() } else { format.grain() };
    let groups = channel.groups.chunks_mut(size.div_ceil(GROUP));
    let runs = weights.chunks(size).zip(channel.levels.chunks_mut(size)).zip(groups);
    for (index, ((weights, levels), groups)) in runs.enumerate() {
        let largest = weights.iter().map(|it| it.abs().to_bits().cast_signed()).max();
        let largest = f32::from_bits(largest.unwrap_or(0).cast_unsigned());
        let mut zero = 0.0;
        let mut to = |top: f32, level: &dyn Fn(f32) -> u8| {
            let scale = (largest / top).max(f32::MIN_POSITIVE);
            levels.iter_mut().zip(weights).for_each(|(out, weight)| *out = level(weight / scale));
            scale
        };
        // Only the first two can be asked for. The others are for made-up weights.
        let scale = match format {
            Format::Int8 | Format::Grouped(Code::Int8) => to_int8(weights, largest, levels),
            Format::Int4 { has_zeros: false } => {
                zero = 8.0;
                to_int4(weights, largest, levels)
            }
            Format::Int4 { has_zeros: true } => {
                zero = [7.0, 8.0][index % 2];
                to(7.0, &|scaled| (nearest(scaled) + zero) as u8)
            }
            Format::Grouped(Code::Fp8) => to(448.0, &|scaled| Fp8::E4m3.round(scaled)),
            Format::Grouped(Code::Table(table)) => {
                let values = table.values();
                to(values.into_iter().fold(0.0, f32::max), &|scaled| {
                    let error = |&level: &u8| (values[usize::from(level)] - scaled).abs().to_bits();
                    (0..16).min_by_key(error).unwrap_or(0)
                })
            }
            Format::Float(_) => unreachable!("floats have no levels"),
        };
        groups.fill(Group { scale: if largest.is_nan() { largest } else { scale }, zero });
    }
}

/// Adding this to a float32 of magnitude under 2²² leaves the nearest integer in its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

fn nearest(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

fn to_int8(weights: &[f32], largest: f32, levels: &mut [u8]) -> f32 {
    let scale = (largest / 127.0).max(f32::MIN_POSITIVE);
    let factor = scale.recip();
    for (level, weight) in levels.iter_mut().zip(weights) {
        *level = (weight * factor + ROUNDER).to_bits() as u8;
    }
    scale
}

/// The scale with the least squared error, of those that [`EXTREMES`] give.
fn to_int4(weights: &[f32], largest: f32, levels: &mut [u8]) -> f32 {
    let mut padded = [0.0; 2 * GROUP];
    padded[..weights.len()].copy_from_slice(weights);
    let extreme = if weights.contains(&-largest) { -largest } else { largest };
    let level = |scaled: f32| nearest(scaled).clamp(-8.0, 7.0);
    let (mut explained, mut scale, mut factor) = (0.0, 0.0, 0.0);
    for candidate in EXTREMES.map(|level| level / extreme).into_iter().filter(|it| it.is_finite()) {
        let mut products = [0.0; LANES];
        let mut squares = [0.0; LANES];
        for lanes in padded.as_chunks::<LANES>().0 {
            for (lane, &weight) in lanes.iter().enumerate() {
                let level = level(weight * candidate);
                products[lane] += level * weight;
                squares[lane] += level * level;
            }
        }
        let [products, squares] = [products, squares].map(|parts| parts.iter().sum::<f32>());
        if products * products / squares > explained {
            (explained, scale, factor) =
                (products * products / squares, products / squares, candidate);
        }
    }
    for (stored, weight) in levels.iter_mut().zip(padded) {
        *stored = (level(weight * factor) + 8.0 + ROUNDER).to_bits() as u8;
    }
    scale
}
