//! The arithmetic of one row.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use ir::{Activation, Epilogue, NormKind, Pairs};

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

pub fn sum(terms: impl IntoIterator<Item = f32>) -> f32 {
    terms.into_iter().map(f64::from).sum::<f64>() as f32
}

pub fn max(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Combines each element of `row` with its counterpart in `other`.
pub fn update(row: &mut [f32], other: &[f32], combine: impl Fn(f32, f32) -> f32) {
    assert_eq!(row.len(), other.len());
    row.iter_mut().zip(other).for_each(|(x, &y)| *x = combine(*x, y));
}

/// The log-softmax. Minus infinity stays minus infinity, even if every score is.
pub fn log_softmax(scores: &[f32]) -> Vec<f32> {
    let max = max(scores);
    let log_total = sum(scores.iter().map(|score| (score - max).exp())).ln();
    let normalize =
        |score| if score == f32::NEG_INFINITY { score } else { score - max - log_total };
    scores.iter().copied().map(normalize).collect()
}

pub fn softmax(scores: &[f32]) -> Vec<f32> {
    let max = max(scores);
    let weights: Vec<_> = scores.iter().map(|score| (score - max).exp()).collect();
    let total = sum(weights.iter().copied());
    weights.iter().map(|weight| weight / total).collect()
}

pub fn normalize(row: &[f32], kind: NormKind, epsilon: f32) -> Vec<f32> {
    let width = row.len() as f32;
    let mean = match kind {
        NormKind::Rms => 0.0,
        NormKind::Layer => sum(row.iter().copied()) / width,
    };
    let centered: Vec<_> = row.iter().map(|x| x - mean).collect();
    let deviation = (dot(&centered, &centered) / width + epsilon).sqrt();
    centered.iter().map(|x| x / deviation).collect()
}

pub fn activate(activation: Activation, x: f32) -> f32 {
    let x = f64::from(x);
    let passed = match activation {
        Activation::Relu => f64::from(x > 0.0),
        Activation::Gelu => (1.0 + libm::erf(x / SQRT_2)) / 2.0,
        Activation::GeluTanh => {
            (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
        }
        Activation::Tanh => return x.tanh() as f32,
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
        Activation::QuickGelu => 1.0 / (1.0 + (-1.702 * x).exp()),
        Activation::Sigmoid => return (1.0 / (1.0 + (-x).exp())) as f32,
        Activation::Softcap(cap) => return cap * (x / f64::from(cap)).tanh() as f32,
        Activation::Clamp(limit) => return (x as f32).clamp(-limit, limit),
    };
    (x * passed) as f32
}

/// What an epilogue makes of a product, before any adding.
pub fn finish(epilogue: Epilogue, product: Vec<f32>) -> Vec<f32> {
    let (gate, up) = product.split_at(product.len() / 2);
    let pairs = gate.iter().copied().zip(up.iter().copied());
    match epilogue {
        Epilogue::None | Epilogue::Add => product,
        Epilogue::Activate(f) => product.iter().map(|&x| activate(f, x)).collect(),
        Epilogue::Gate(f) => pairs.map(|(gate, up)| activate(f, gate) * up).collect(),
        Epilogue::ClampedGate { slope, limit } => pairs
            .map(|(gate, up)| (gate.clamp(f32::MIN, limit), up.clamp(-limit, limit)))
            .map(|(gate, up)| gate * activate(Activation::Sigmoid, slope * gate) * (up + 1.0))
            .collect(),
    }
}

pub fn rotate(head: &mut [f32], pairs: Pairs, angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for (index, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
        let (first, second) = match pairs {
            Pairs::Halves => (index, cosines.len() + index),
            Pairs::Neighbours => (2 * index, 2 * index + 1),
        };
        let (x, y) = (head[first], head[second]);
        head[first] = x * cos - y * sin;
        head[second] = y * cos + x * sin;
    }
}
