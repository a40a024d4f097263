//! Weights in four bits, with a scale for each channel's every 64 inputs.

use bytemuck::{Pod, Zeroable};

use super::product::round;
use crate::simd::{Floats, LANES, Lanes, Simd};
use crate::sizes::GRAIN;

/// The zero point: it is added to a level from -8 to 7 to store that unsigned.
pub const OFFSET: u8 = 8;

/// What the largest weight of a group may be mapped to. Beyond -8 it is clipped, which can be
/// worth the finer steps for the rest.
const EXTREMES: [f32; 6] = [-8.0, -7.5, -7.0, -8.5, -9.0, -10.0];

/// One quantization group: the weights of a panel's channels for 64 inputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    /// Each holds two steps of four inputs, the first in the low half of each byte.
    pub steps: [Lanes<u32>; LANES / 2],
    pub scales: Lanes,
}

impl Group {
    #[inline(always)]
    pub fn pack<S: Simd>(&mut self, simd: S, lane: usize, weights: &[f32; GRAIN]) {
        let (scale, levels) = fit(simd, weights);
        self.scales[lane] = scale;
        let quads = levels.as_chunks::<4>().0.as_chunks().0;
        for (step, [low, high]) in self.steps.iter_mut().zip(quads) {
            step[lane] = u32::from_le_bytes(*low) | u32::from_le_bytes(*high) << 4;
        }
    }
}

/// The scale and the stored levels with the least squared error, of those that [`EXTREMES`] give.
#[inline(always)]
fn fit<S: Simd>(simd: S, weights: &[f32; GRAIN]) -> (f32, [u8; GRAIN]) {
    let vectors: &[Lanes] = weights.as_chunks().0;
    let mut highest = simd.splat(0.0);
    let mut lowest = simd.splat(0.0);
    for lanes in vectors {
        (highest, lowest) = (highest.max(simd.load(lanes)), lowest.min(simd.load(lanes)));
    }
    let highest = highest.largest();
    let lowest = -(simd.splat(0.0) - lowest).largest();
    let extreme = if highest > -lowest { highest } else { lowest };
    let level = |scaled: f32| round(scaled).clamp(-8, 7);
    let mut explained = 0.0;
    let mut scale = 0.0;
    let mut factor = 0.0;
    for candidate in EXTREMES.map(|level| level / extreme).into_iter().filter(|x| x.is_finite()) {
        let mut products = simd.splat(0.0);
        let mut squares = simd.splat(0.0);
        for lanes in vectors {
            let mut levels = [0.0; LANES];
            let scaled = simd.load(lanes) * simd.splat(candidate);
            for (rounded, scaled) in levels.iter_mut().zip(scaled.lanes()) {
                *rounded = level(scaled) as f32;
            }
            let levels = simd.load(&levels);
            (products, squares) =
                (levels.mul_add(simd.load(lanes), products), levels.mul_add(levels, squares));
        }
        let products = products.sum();
        let squares = squares.sum();
        if products * products / squares > explained {
            (explained, scale, factor) =
                (products * products / squares, products / squares, candidate);
        }
    }
    let mut levels = [0; GRAIN];
    for (stored, weight) in levels.iter_mut().zip(weights) {
        *stored = (level(weight * factor) + i32::from(OFFSET)) as u8;
    }
    (scale, levels)
}
