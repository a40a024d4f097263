//! Exponentials and activations, to within a few units of float32's last place. NaN stays NaN.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use ir::Activation;

use super::{Floats, Simd};

/// Adding this to a float32 of magnitude under 2²² leaves the nearest integer in its low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// `e^x`. It is exactly zero below -87, where results would soon be subnormal and slow. Saturates
/// above 88.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    exp_negative(simd, simd.splat(88.0).min(x))
}

/// [`exp`] where `x` is known not to be large.
#[inline(always)]
pub fn exp_negative<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // ln 2 in two parts, the first with so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 8] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let lowest = simd.splat(-87.0);
    let biased_rounder = simd.splat(ROUNDER + 127.0);
    let clamped = lowest.max(x);
    let exponent = clamped.mul_add(simd.splat(LOG2_E), biased_rounder);
    let twos = exponent - biased_rounder;
    let rest = twos.mul_add(simd.splat(-LN_2[1]), twos.mul_add(simd.splat(-LN_2[0]), clamped));
    x.if_below(lowest, simd.splat(0.0), polynomial(simd, rest, TAYLOR) * exponent.into_exponent())
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    let zero = simd.splat(0.0);
    let one = simd.splat(1.0);
    match activation {
        Activation::Relu => zero.max(x),
        Activation::Silu => x / (one + exp(simd, zero - x)),
        Activation::QuickGelu => x / (one + exp(simd, simd.splat(-1.702) * x)),
        Activation::Sigmoid => one / (one + exp(simd, zero - x)),
        Activation::Tanh => tanh(simd, x),
        Activation::Softcap(cap) => simd.splat(cap) * tanh(simd, x / simd.splat(cap)),
        Activation::Clamp(limit) => simd.splat(limit).min(simd.splat(-limit).max(x)),
        Activation::GeluTanh => {
            // (1 + tanh u) / 2 is the logistic function of 2u.
            let slope = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            x / (one + exp(simd, x * polynomial(simd, x * x, [0.044_715 * slope, slope])))
        }
        Activation::Gelu => {
            // x Φ(x) is max(x, 0) + n Φ(n), where n = -|x|. Below -6 that term is under 1e-8, and
            // above it this minimax fit of log₂ Φ gives it to within 5e-8.
            const LOG_TAIL: [f32; 8] = [
                -5.184_974e-6,
                -2.272_255_4e-5,
                5.336_688e-4,
                7.583_144e-3,
                0.052_855_88,
                -0.459_089_7,
                1.151_119_5,
                -0.999_999_7,
            ];
            let n = simd.splat(-6.0).max((zero - x).min(x));
            n.mul_add(power_of_two(simd, polynomial(simd, n, LOG_TAIL)), zero.max(x))
        }
    }
}

#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let one = simd.splat(1.0);
    one - simd.splat(2.0) / (one + exp(simd, x + x))
}

/// `2^x`, for `x` between -126 and 127.
#[inline(always)]
fn power_of_two<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // A minimax fit between -½ and ½, to within 8e-8.
    const FIT: [f32; 6] =
        [1.327_648_4e-3, 9.675_546e-3, 0.055_507_13, 0.240_221_2, 0.693_146_94, 1.000_000_1];
    let biased_rounder = simd.splat(ROUNDER + 127.0);
    let exponent = x + biased_rounder;
    polynomial(simd, x - (exponent - biased_rounder), FIT) * exponent.into_exponent()
}

/// Horner's rule, highest power first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::Floats, terms: [f32; N]) -> S::Floats {
    let mut sum = simd.splat(terms[0]);
    for &term in &terms[1..] {
        sum = sum.mul_add(x, simd.splat(term));
    }
    sum
}
