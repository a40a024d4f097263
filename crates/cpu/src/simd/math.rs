//! Exponentials and activations, to within a few units of float32's last place. NaN stays NaN.
//!
//! Each is a long chain of operations that wait for one another, so it takes several vectors, and
//! goes a link at a time through all of them.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use ir::Activation;

use super::{Floats, Simd};

/// Adding this to a float32 of magnitude under 2²² leaves the nearest integer in its low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

type Vectors<S, const N: usize> = [<S as Simd>::Floats; N];

/// Evaluates `$body` for each index, with each of the arrays named standing for its vector there.
macro_rules! each {
    ($first:ident $(, $other:ident)* => $body:expr) => {{
        let mut results = $first;
        for index in 0..results.len() {
            let ($first, $($other,)*) = ($first[index], $($other[index],)*);
            results[index] = $body;
        }
        results
    }};
}

/// `e^x`. It is exactly zero below -87, where results would soon be subnormal and slow. Saturates
/// above 88.
#[inline(always)]
fn exp<S: Simd, const N: usize>(simd: S, x: Vectors<S, N>) -> Vectors<S, N> {
    exp_negative(simd, each!(x => simd.splat(88.0).min(x)))
}

/// [`exp`] where `x` is known not to be large.
#[inline(always)]
pub fn exp_negative<S: Simd, const N: usize>(simd: S, x: Vectors<S, N>) -> Vectors<S, N> {
    // ln 2 in two parts, the first with so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 8] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let lowest = simd.splat(-87.0);
    let biased_rounder = simd.splat(ROUNDER + 127.0);
    let clamped = each!(x => lowest.max(x));
    let exponent = each!(clamped => clamped.mul_add(simd.splat(LOG2_E), biased_rounder));
    let twos = each!(exponent => exponent - biased_rounder);
    let rest = each!(twos, clamped => twos.mul_add(simd.splat(-LN_2[0]), clamped));
    let rest = each!(twos, rest => twos.mul_add(simd.splat(-LN_2[1]), rest));
    let power = polynomial(simd, rest, &TAYLOR);
    each!(x, power, exponent => x.if_below(lowest, simd.splat(0.0), power * exponent.into_exponent()))
}

/// [`exp_negative`] to within 1e-4 of its value, which is far below bfloat16's last place.
#[inline(always)]
pub fn exp_negative_roughly<S: Simd, const N: usize>(simd: S, x: Vectors<S, N>) -> Vectors<S, N> {
    // A minimax fit of `2^x` between -½ and ½.
    const FIT: [f32; 4] = [0.055_171_67, 0.242_611_12, 0.693_261, 0.999_928_1];
    // At -127 the exponent's bits are those of zero.
    power_of_two(simd, each!(x => simd.splat(-127.0).max(x * simd.splat(LOG2_E))), &FIT)
}

#[inline(always)]
pub fn activate<S: Simd, const N: usize>(
    simd: S,
    activation: Activation,
    x: Vectors<S, N>,
) -> Vectors<S, N> {
    let zero = simd.splat(0.0);
    match activation {
        Activation::Relu => each!(x => zero.max(x)),
        Activation::Silu => over_logistic(simd, x, each!(x => zero - x)),
        Activation::QuickGelu => over_logistic(simd, x, each!(x => simd.splat(-1.702) * x)),
        Activation::Sigmoid => over_logistic(simd, [simd.splat(1.0); N], each!(x => zero - x)),
        Activation::Tanh => tanh(simd, x),
        Activation::Softcap(cap) => {
            let capped = tanh(simd, each!(x => x / simd.splat(cap)));
            each!(capped => simd.splat(cap) * capped)
        }
        Activation::Clamp(limit) => each!(x => simd.splat(limit).min(simd.splat(-limit).max(x))),
        Activation::GeluTanh => {
            // (1 + tanh u) / 2 is the logistic function of 2u.
            let slope = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            let factor = polynomial(simd, each!(x => x * x), &[0.044_715 * slope, slope]);
            over_logistic(simd, x, each!(x, factor => x * factor))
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
            // A minimax fit of `2^x` between -½ and ½, to within 8e-8.
            const FIT: [f32; 6] = [
                1.327_648_4e-3,
                9.675_546e-3,
                0.055_507_13,
                0.240_221_2,
                0.693_146_94,
                1.000_000_1,
            ];
            let n = each!(x => simd.splat(-6.0).max((zero - x).min(x)));
            let tail = power_of_two(simd, polynomial(simd, n, &LOG_TAIL), &FIT);
            each!(x, n, tail => n.mul_add(tail, zero.max(x)))
        }
    }
}

/// `top / (1 + e^x)`.
#[inline(always)]
fn over_logistic<S: Simd, const N: usize>(
    simd: S,
    top: Vectors<S, N>,
    x: Vectors<S, N>,
) -> Vectors<S, N> {
    let power = exp(simd, x);
    each!(top, power => top / (simd.splat(1.0) + power))
}

#[inline(always)]
fn tanh<S: Simd, const N: usize>(simd: S, x: Vectors<S, N>) -> Vectors<S, N> {
    let rest = over_logistic(simd, [simd.splat(2.0); N], each!(x => x + x));
    each!(rest => simd.splat(1.0) - rest)
}

/// `2^x`, for `x` between -126 and 127, from a `fit` between -½ and ½.
#[inline(always)]
fn power_of_two<S: Simd, const N: usize, const TERMS: usize>(
    simd: S,
    x: Vectors<S, N>,
    fit: &[f32; TERMS],
) -> Vectors<S, N> {
    let biased_rounder = simd.splat(ROUNDER + 127.0);
    let exponent = each!(x => x + biased_rounder);
    let power = polynomial(simd, each!(x, exponent => x - (exponent - biased_rounder)), fit);
    each!(power, exponent => power * exponent.into_exponent())
}

/// Horner's rule, highest power first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize, const TERMS: usize>(
    simd: S,
    x: Vectors<S, N>,
    terms: &[f32; TERMS],
) -> Vectors<S, N> {
    let mut sum = [simd.splat(terms[0]); N];
    for &term in &terms[1..] {
        sum = each!(sum, x => sum.mul_add(x, simd.splat(term)));
    }
    sum
}
