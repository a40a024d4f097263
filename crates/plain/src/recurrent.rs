//! The operations that carry a state from one row of a sequence to the next. An empty state is a new one.

use ir::{Activation, DeltaHeads, DeltaRule};

use crate::math::{activate, dot, sum};

/// `earlier` holds the rows before this one, the oldest first.
pub fn convolve(
    earlier: &mut Vec<Vec<f32>>,
    input: &[f32],
    weights: &[f32],
    taps: usize,
) -> Vec<f32> {
    earlier.resize(taps - 1, vec![0.0; input.len()]);
    earlier.push(input.to_vec());
    let column = |(column, weights): (usize, &[f32])| {
        activate(
            Activation::Silu,
            sum(earlier.iter().zip(weights).map(|(row, weight)| row[column] * weight)),
        )
    };
    let result = weights.chunks(taps).enumerate().map(column).collect();
    earlier.remove(0);
    result
}

/// `state` holds each column of each head's matrix.
pub fn delta_rule(
    state: &mut Vec<Vec<f32>>,
    heads: DeltaHeads,
    input: &[f32],
    gates: &[f32],
    [rates, shifts]: [&[f32]; 2],
) -> Vec<f32> {
    let DeltaHeads { keys: _, key_size, values, value_size } = heads;
    state.resize(values * value_size, vec![0.0; key_size]);
    let unit = |start: usize| {
        let vector = &input[start..][..key_size];
        let length = (dot(vector, vector) + DeltaRule::EPSILON).sqrt();
        Vec::from_iter(vector.iter().map(|x| x / length))
    };
    let mut result = Vec::new();
    for (head, columns) in state.chunks_mut(value_size).enumerate() {
        let [query, key, value] = heads.columns(head);
        let (query, key) = (unit(query), unit(key));
        let strength = activate(Activation::Sigmoid, gates[head]);
        let softplus = f64::from(gates[values + head] + shifts[head]).exp().ln_1p() as f32;
        let decay = (-rates[head].exp() * softplus).exp();
        for (column, value) in columns.iter_mut().zip(&input[value..]) {
            column.iter_mut().for_each(|x| *x *= decay);
            let change = strength * (value - dot(column, &key));
            column.iter_mut().zip(&key).for_each(|(x, key)| *x += key * change);
            result.push(dot(column, &query) / (key_size as f32).sqrt());
        }
    }
    result
}
