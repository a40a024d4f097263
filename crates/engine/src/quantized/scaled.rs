//! compressed-tensors, and FP8 in blocks: a row of levels for each output, and a grid of scales.

use std::ops::Range;

use ir::Group;
use models::Scheme;
use store::TensorId;

use super::{FLOATS, Parts, Result, Rows, Unpack, Values, field};

pub struct Scaled {
    levels: TensorId,
    values: Values,
    /// Set if the levels are packed into words, each with half its range added.
    is_packed: bool,
    scales: TensorId,
    zeros: Option<TensorId>,
    indices: Option<TensorId>,
    /// The scales in a row of the grid, and the outputs and inputs that each is for.
    count: usize,
    block: [usize; 2],
}

impl Scaled {
    pub(super) fn find(parts: &Parts, scheme: &Scheme) -> Result<Self> {
        let Parts { outputs, inputs, weights, .. } = *parts;
        let packed = parts.optional("weight_packed");
        let bits =
            if packed.is_some_and(|id| parts.ends(id)[1] == inputs.div_ceil(8)) { 4 } else { 8 };
        let words = |fields: usize| fields.div_ceil(32 / bits);
        let levels = match packed {
            Some(_) => parts.get("weight_packed", &["I32"], &[outputs, words(inputs)])?,
            None => parts.get("weight", &["I8", "F8_E4M3"], &[outputs, inputs])?,
        };
        let is_float = weights.dtype(levels) == "F8_E4M3";
        // Despite its name, this too is multiplied by.
        let name = if parts.optional("weight_scale").is_some() {
            "weight_scale"
        } else {
            "weight_scale_inv"
        };
        let shape = weights.shape(parts.any(name)?);
        let [height, count] = [0, 1].map(|axis| shape.get(axis).copied().unwrap_or(1));
        let zeros =
            parts.optional("weight_zero_point").filter(|_| !is_float).map(|id| {
                match weights.dtype(id) {
                    "I32" => parts.get("weight_zero_point", &["I32"], &[words(height), count]),
                    _ => parts.get("weight_zero_point", &["I8"], shape),
                }
            });
        Ok(Self {
            levels,
            values: if is_float { Values::Fp8 } else { Values::Integers(bits) },
            is_packed: packed.is_some(),
            scales: parts.get(name, FLOATS, &shape[..shape.len().min(2)])?,
            zeros: zeros.transpose()?,
            indices: parts
                .optional("weight_g_idx")
                .map(|_| parts.get("weight_g_idx", &["I32"], &[inputs]))
                .transpose()?,
            count,
            block: [
                parts.size(outputs, height, scheme.block[0])?,
                parts.size(inputs, count, scheme.block[1])?,
            ],
        })
    }

    /// The zero points of one row of the grid.
    fn zeros(&self, parts: &Parts, line: usize) -> Result<Vec<u8>> {
        let Values::Integers(bits) = self.values else { return Ok(vec![0; self.count]) };
        let middle = 1u8 << (bits - 1);
        let read =
            |id, line: usize, bytes: usize| parts.bytes(id, line * bytes..(line + 1) * bytes);
        Ok(match self.zeros {
            None => vec![middle; self.count],
            Some(id) if parts.weights.dtype(id) == "I8" => {
                read(id, line, self.count)?.iter().map(|zero| zero.wrapping_add(middle)).collect()
            }
            Some(id) => {
                let words = read(id, line * bits / 32, 4 * self.count)?;
                words.chunks(4).map(|word| field(bits, line % (32 / bits), |at| word[at])).collect()
            }
        })
    }
}

impl Unpack for Scaled {
    fn groups(&self, parts: &Parts) -> Result<Vec<u32>> {
        parts.groups(self.indices, self.block[1], self.count)
    }

    fn rows(&self, parts: &Parts, rows: Range<usize>) -> Result<Rows> {
        let stride = parts.weights.bytes(self.levels) / parts.outputs;
        let mut levels = parts.bytes(self.levels, rows.start * stride..rows.end * stride)?;
        match self.values {
            Values::Integers(bits) if self.is_packed => {
                let packed = std::mem::take(&mut levels);
                for row in packed.chunks(stride) {
                    levels.extend((0..parts.inputs).map(|index| field(bits, index, |at| row[at])));
                }
            }
            Values::Integers(_) => levels.iter_mut().for_each(|level| *level ^= 0x80),
            Values::Fp8 | Values::Table(_) => {}
        }
        let mut groups = Vec::with_capacity(rows.len() * self.count);
        for line in rows.map(|row| row / self.block[0]) {
            let scales = parts.floats(self.scales, line * self.count..(line + 1) * self.count)?;
            let pairs = scales.into_iter().zip(self.zeros(parts, line)?);
            groups.extend(pairs.map(|(scale, zero)| Group { scale, zero: zero.into() }));
        }
        Ok(Rows { values: self.values, levels, groups })
    }
}
