//! Weights that are computed from a checkpoint's tensors as they load, so that no back end needs an
//! operation for what is the same in every step.

use std::ops::Range;

use crate::{ReadError, Tensor, TensorSource};

/// A matrix of `width` columns, which `formula` makes of a [piece](crate::Piece)'s tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Derived {
    pub width: usize,
    pub formula: Formula,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Formula {
    /// The tensor's own elements, whatever its shape.
    Reshaped,
    Zeros,
    /// The same with each row times its element of a vector: LayerScale.
    Scaled(Tensor),
    /// A convolution's `[outputs, channels, taps]`, as rows that have one tap's channels after
    /// another's. They begin `shift` taps into a row of zeros.
    Taps {
        shift: usize,
    },
    /// Positions for a class token and a square grid of patches, resampled to a grid of this height
    /// and width as PyTorch's bicubic interpolation does it.
    Resampled([usize; 2]),
    /// What a linear layer makes of some entries of a table: a row for each of its outputs, and a
    /// column for each of `entries`.
    Projected {
        bias: Tensor,
        table: Tensor,
        norm: Option<LayerNorm>,
        entries: Vec<usize>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    pub scale: Tensor,
    pub shift: Tensor,
    pub epsilon: f32,
}

impl Derived {
    /// The tensors that it needs besides the piece's own.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match &self.formula {
            Formula::Reshaped | Formula::Zeros | Formula::Taps { .. } | Formula::Resampled(_) => {
                Vec::new()
            }
            Formula::Scaled(by) => vec![by],
            Formula::Projected { bias, table, norm, entries: _ } => {
                let of_norm = norm.iter().flat_map(|norm| [&norm.scale, &norm.shift]);
                [bias, table].into_iter().chain(of_norm).collect()
            }
        }
    }

    /// Fills `out` with these `columns` of each row from `first` on.
    pub(crate) fn read(
        &self,
        source: &dyn TensorSource,
        tensor: &Tensor,
        first: usize,
        columns: &Range<usize>,
        out: &mut [f32],
    ) -> Result<(), ReadError> {
        let width = self.width;
        let part = |tensor, start, count| {
            let mut values = vec![0.0; count];
            source.read(tensor, start, &mut values).map(|()| values)
        };
        let normed = match &self.formula {
            Formula::Projected { table, norm, .. } => read_normed(source, table, norm.as_ref())?,
            _ => Vec::new(),
        };
        for (out, index) in out.chunks_mut(columns.len()).zip(first..) {
            let row = match &self.formula {
                Formula::Reshaped => part(tensor, index * width, width)?,
                Formula::Zeros => vec![0.0; width],
                Formula::Scaled(by) => {
                    let factor = part(by, index, 1)?[0];
                    part(tensor, index * width, width)?.iter().map(|x| x * factor).collect()
                }
                Formula::Taps { shift } => {
                    let [channels, taps] = tensor.matrix_shape();
                    let mut row = vec![0.0; width];
                    let weights = part(tensor, index * channels * taps, channels * taps)?;
                    for (at, weight) in weights.into_iter().enumerate() {
                        row[(shift + at % taps) * channels + at / taps] = weight;
                    }
                    row
                }
                Formula::Resampled(_) if index == 0 => part(tensor, 0, width)?,
                &Formula::Resampled([height, across]) => {
                    let side = (tensor.matrix_shape()[0] - 1).isqrt();
                    let mut row = vec![0.0; width];
                    for (y, of_y) in bicubic((index - 1) / across, side, height) {
                        for (x, of_x) in bicubic((index - 1) % across, side, across) {
                            let entry = part(tensor, (1 + y * side + x) * width, width)?;
                            row.iter_mut()
                                .zip(entry)
                                .for_each(|(sum, it)| *sum += of_y * of_x * it);
                        }
                    }
                    row
                }
                Formula::Projected { bias, entries, .. } => {
                    let inputs = tensor.matrix_shape()[1];
                    let weights = part(tensor, index * inputs, inputs)?;
                    let bias = part(bias, index, 1)?[0];
                    let results = normed.chunks(inputs).map(|entry| dot(entry, &weights) + bias);
                    let results: Vec<_> = results.collect();
                    entries.iter().map(|&entry| results[entry]).collect()
                }
            };
            out.copy_from_slice(&row[columns.clone()]);
        }
        Ok(())
    }
}

fn read_normed(
    source: &dyn TensorSource,
    table: &Tensor,
    norm: Option<&LayerNorm>,
) -> Result<Vec<f32>, ReadError> {
    let whole = |tensor: &Tensor| {
        let mut values = vec![0.0; tensor.elements()];
        source.read(tensor, 0, &mut values).map(|()| values)
    };
    let mut entries = whole(table)?;
    let Some(LayerNorm { scale, shift, epsilon }) = norm else { return Ok(entries) };
    let [scale, shift] = [whole(scale)?, whole(shift)?];
    for entry in entries.chunks_mut(scale.len()) {
        let count = entry.len() as f32;
        let mean = entry.iter().sum::<f32>() / count;
        entry.iter_mut().for_each(|x| *x -= mean);
        let deviation = (dot(entry, entry) / count + epsilon).sqrt();
        for ((x, scale), shift) in entry.iter_mut().zip(&scale).zip(&shift) {
            *x = *x / deviation * scale + shift;
        }
    }
    Ok(entries)
}

/// Sixteen sums side by side, which the compiler can keep in vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).chain(sums).sum()
}

/// The four of `from` places that place `at` of `to` is made of, with their weights (Keys, 1981).
fn bicubic(at: usize, from: usize, to: usize) -> [(usize, f32); 4] {
    const A: f32 = -0.75;
    let centre = from as f32 / to as f32 * (at as f32 + 0.5) - 0.5;
    [-1.0, 0.0, 1.0, 2.0].map(|step| {
        let place = centre.floor() + step;
        let weight = match (place - centre).abs() {
            x @ ..=1.0 => ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0,
            x => ((A * x - 5.0 * A) * x + 8.0 * A) * x - 4.0 * A,
        };
        ((place.max(0.0) as usize).min(from - 1), weight)
    })
}
