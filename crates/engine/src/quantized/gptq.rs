//! GPTQ and AWQ, whose tensors have a column for each output.
//!
//! Both pack zero points along the outputs. GPTQ packs levels along the inputs, and AWQ along the
//! outputs, in an order of its own.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ir::Group;
use models::{Scheme, Zeros};
use store::TensorId;

use super::{FLOATS, Parts, Result, Rows, Unpack, Values, field};

/// Which of an AWQ word's nibbles each of its eight outputs has.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub struct Gptq {
    /// `None` for AWQ.
    version: Option<Zeros>,
    bits: usize,
    levels: TensorId,
    zeros: TensorId,
    scales: TensorId,
    indices: Option<TensorId>,
    /// How many groups there are, and the inputs of each.
    count: usize,
    size: usize,
}

impl Gptq {
    pub(super) fn find(parts: &Parts, scheme: &Scheme, version: Option<Zeros>) -> Result<Self> {
        let Parts { outputs, inputs, .. } = *parts;
        let [count, _] = parts.ends(parts.any("scales")?);
        // GPTQModel may give each layer its own bits.
        let [height, _] = parts.ends(parts.any("qweight")?);
        let mut widths = [8, 3, 2].into_iter().filter(|_| version.is_some());
        let bits = widths.find(|bits| height == (inputs * bits).div_ceil(32)).unwrap_or(4);
        let words = |fields: usize| (fields * bits).div_ceil(32);
        let shape =
            if version.is_some() { [words(inputs), outputs] } else { [inputs, words(outputs)] };
        Ok(Self {
            version,
            bits,
            levels: parts.get("qweight", &["I32"], &shape)?,
            zeros: parts.get("qzeros", &["I32"], &[count, words(outputs)])?,
            scales: parts.get("scales", FLOATS, &[count, outputs])?,
            indices: parts
                .optional("g_idx")
                .map(|_| parts.get("g_idx", &["I32"], &[inputs]))
                .transpose()?,
            count,
            size: parts.size(inputs, count, scheme.block[1])?,
        })
    }

    /// Calls `visit` with the number and the `fields` of each row of a tensor that is packed along its
    /// outputs. `added` is added to each word first.
    fn each_line(
        &self,
        parts: &Parts,
        (id, added): (TensorId, u32),
        fields: &Range<usize>,
        mut visit: impl FnMut(usize, &mut dyn Iterator<Item = u8>),
    ) -> Result<()> {
        let [height, stride] = parts.ends(id);
        // So many fields are whole words, whatever their bits.
        let skipped = fields.start / 32 * 32;
        let first = skipped * self.bits / 32;
        let mut words = vec![0u32; (fields.end * self.bits).div_ceil(32) - first];
        for line in 0..height {
            parts.weights.read_bytes(
                id,
                4 * (line * stride + first),
                cast_slice_mut(&mut words),
            )?;
            words.iter_mut().for_each(|word| *word = word.wrapping_add(added));
            let bytes: &[u8] = cast_slice(&words);
            let place = |at: usize| {
                if self.version.is_some() { at } else { at / 8 * 8 + AWQ_NIBBLES[at % 8] }
            };
            visit(
                line,
                &mut fields.clone().map(|at| field(self.bits, place(at - skipped), |at| bytes[at])),
            );
        }
        Ok(())
    }

    fn levels(&self, parts: &Parts, rows: &Range<usize>) -> Result<Vec<u8>> {
        let Parts { outputs, inputs, .. } = *parts;
        let mut levels = vec![0; rows.len() * inputs];
        if self.version.is_none() {
            self.each_line(parts, (self.levels, 0), rows, |input, line| {
                levels[input..]
                    .iter_mut()
                    .step_by(inputs)
                    .zip(line)
                    .for_each(|(to, level)| *to = level);
            })?;
            return Ok(levels);
        }
        // So many lines of words hold 32 inputs.
        let mut lines = vec![[0u8; 4]; self.bits * rows.len()];
        for first in (0..inputs).step_by(32) {
            let numbers = first * self.bits / 32..parts.ends(self.levels)[0];
            for (words, line) in lines.chunks_mut(rows.len()).zip(numbers) {
                parts.weights.read_bytes(
                    self.levels,
                    4 * (line * outputs + rows.start),
                    words.as_flattened_mut(),
                )?;
            }
            for (row, levels) in levels.chunks_mut(inputs).enumerate() {
                for (index, level) in levels[first..].iter_mut().take(32).enumerate() {
                    *level = field(self.bits, index, |at| lines[at / 4 * rows.len() + row][at % 4]);
                }
            }
        }
        Ok(levels)
    }
}

impl Unpack for Gptq {
    fn groups(&self, parts: &Parts) -> Result<Vec<u32>> {
        parts.groups(self.indices, self.size, self.count)
    }

    fn rows(&self, parts: &Parts, rows: Range<usize>) -> Result<Rows> {
        let mask = (1 << self.bits) - 1;
        let (to_word, to_field) = match self.version {
            None | Some(Zeros::Exact) => (0, 0),
            Some(Zeros::Borrowing) if self.bits != 3 => (u32::MAX / mask, 0),
            Some(Zeros::Borrowing | Zeros::LessOne) => (0, 1),
        };
        let mut groups = vec![Group { scale: 0.0, zero: 0.0 }; rows.len() * self.count];
        self.each_line(parts, (self.zeros, to_word), &rows, |group, zeros| {
            for (to, zero) in groups[group..].iter_mut().step_by(self.count).zip(zeros) {
                to.zero = ((u32::from(zero) + to_field) & mask) as f32;
            }
        })?;
        for group in 0..self.count {
            let start = group * parts.outputs;
            let scales = parts.floats(self.scales, start + rows.start..start + rows.end)?;
            groups[group..]
                .iter_mut()
                .step_by(self.count)
                .zip(scales)
                .for_each(|(to, scale)| to.scale = scale);
        }
        Ok(Rows { values: Values::Integers(self.bits), levels: self.levels(parts, &rows)?, groups })
    }
}
