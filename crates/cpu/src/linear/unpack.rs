//! One channel back out of a packed matrix, as an embedding needs it.

use bytemuck::{Pod, cast, cast_slice};
use half::{bf16, f16};

use super::format::{PANELS, Packed, Packing};
use crate::simd::{Element, LANES, Lanes, Simd, map};

/// Calls `visit` with the weights of `channel`, padded, sixteen at a time and in order.
#[inline(always)]
pub fn unpack<S: Simd>(simd: S, table: Packed, channel: usize, mut visit: impl FnMut(S::Floats)) {
    debug_assert!(!table.geometry.gated);
    let strip = table.strip(channel / (PANELS * LANES));
    let panel = channel / LANES % PANELS;
    let lane = channel % LANES;
    let steps = strip.panels[panel];
    let scale = simd.splat(strip.scales[panel][lane]);
    // Sixteen weights are in `$count` steps, each of which has a `$word` for this lane.
    macro_rules! gather {
        ($word:ty, $count:literal, |$words:ident| $weights:expr) => {
            for steps in cast_slice::<u8, Lanes<$word>>(steps).as_chunks::<$count>().0 {
                let $words = column(steps, lane);
                visit($weights * scale);
            }
        };
    }
    match table.geometry.packing {
        Packing::Float32 => gather!(f32, 16, |words| simd.load(&words)),
        Packing::Float16 => gather!(f16, 16, |words| f16::load(simd, &words)),
        Packing::Bf16Pairs => gather!(u32, 8, |words| bf16::load(simd, &cast(words))),
        Packing::Int8Quads { offset, .. } => gather!(u32, 4, |words| {
            let stored: Lanes<u8> = cast(words);
            i8::load(simd, &map(&stored, |byte| byte.wrapping_sub(offset).cast_signed()))
        }),
        Packing::Int4Groups | Packing::Grouped(_) => unreachable!("tables stay in int8"),
    }
}

#[inline(always)]
fn column<T: Pod, const N: usize>(steps: &[Lanes<T>; N], lane: usize) -> [T; N] {
    let mut column = [T::zeroed(); N];
    for (word, step) in column.iter_mut().zip(steps) {
        *word = step[lane];
    }
    column
}
