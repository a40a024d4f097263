//! bitsandbytes, in 8 bits and in 4.

use std::ops::Range;

use ir::Group;
use serde::Deserialize;
use store::TensorId;

use super::{FLOATS, Parts, Result, Rows, Unpack, Values};

/// A layer's state is a few keys.
const MOST_STATE_BYTES: usize = 4096;

pub struct Bytes {
    levels: TensorId,
    /// Each row's largest weight.
    largest: TensorId,
}

impl Bytes {
    pub(super) fn find(parts: &Parts) -> Result<Self> {
        Ok(Self {
            levels: parts.get("weight", &["I8"], &[parts.outputs, parts.inputs])?,
            largest: parts.get("SCB", FLOATS, &[parts.outputs])?,
        })
    }
}

impl Unpack for Bytes {
    fn groups(&self, parts: &Parts) -> Result<Vec<u32>> {
        if let Some(id) = parts.optional("weight_format")
            && parts.bytes(id, 0..1)? != [0]
        {
            return Err(parts.weights.fault(id, "says that the weights are in a GPU's tiles; save them again with bitsandbytes 0.45 or later"));
        }
        parts.groups(None, parts.inputs, 1)
    }

    fn rows(&self, parts: &Parts, rows: Range<usize>) -> Result<Rows> {
        let mut levels =
            parts.bytes(self.levels, rows.start * parts.inputs..rows.end * parts.inputs)?;
        levels.iter_mut().for_each(|level| *level ^= 0x80);
        let group = |largest| Group { scale: largest / 127.0, zero: 128.0 };
        let groups = parts.floats(self.largest, rows)?.into_iter().map(group).collect();
        Ok(Rows { values: Values::Integers(8), levels, groups })
    }
}

/// Its blocks are of the flattened weights, and run on from one row into the next.
pub struct Nibbles {
    levels: TensorId,
    table: TensorId,
    scales: TensorId,
    /// If the scales are quantized too: their table, and their own scales.
    nested: Option<[TensorId; 2]>,
    state: TensorId,
}

#[derive(Deserialize)]
struct State {
    shape: [usize; 2],
    blocksize: usize,
    #[serde(default)]
    nested_blocksize: usize,
    #[serde(default)]
    nested_offset: f32,
}

impl Nibbles {
    pub(super) fn find(parts: &Parts) -> Result<Self> {
        let levels = parts.any("weight")?;
        let (bytes, due) =
            (parts.weights.bytes(levels), (parts.outputs * parts.inputs).div_ceil(2));
        if bytes != due {
            return Err(
                parts.fault(format!("has {bytes} bytes of weights, but config.json implies {due}"))
            );
        }
        let nested = match parts.optional("weight.nested_absmax") {
            Some(scales) => Some([parts.get("weight.nested_quant_map", FLOATS, &[256])?, scales]),
            None => None,
        };
        let [blocks, _] = parts.ends(parts.any("weight.absmax")?);
        let fp4 = parts.optional("weight.quant_state.bitsandbytes__fp4");
        Ok(Self {
            levels,
            table: parts.get("weight.quant_map", FLOATS, &[16])?,
            scales: parts.get(
                "weight.absmax",
                if nested.is_some() { &["U8"] } else { FLOATS },
                &[blocks],
            )?,
            nested,
            state: fp4.map_or_else(|| parts.any("weight.quant_state.bitsandbytes__nf4"), Ok)?,
        })
    }

    /// The state, and the most inputs for which every row's groups lie within blocks.
    fn state(&self, parts: &Parts) -> Result<(State, usize)> {
        let json =
            parts.bytes(self.state, 0..parts.weights.bytes(self.state).min(MOST_STATE_BYTES))?;
        let is_sound = |state: &State| {
            state.shape == [parts.outputs, parts.inputs]
                && state.blocksize.is_power_of_two()
                && (self.nested.is_none() || state.nested_blocksize > 0)
        };
        let state = serde_json::from_slice(&json).ok().filter(is_sound);
        let state = state.ok_or_else(|| {
            parts.fault(format!("has the state {}", String::from_utf8_lossy(&json)))
        })?;
        let size = state.blocksize.min(1 << parts.inputs.trailing_zeros());
        Ok((state, size))
    }

    fn scales(&self, parts: &Parts, state: &State, blocks: Range<usize>) -> Result<Vec<f32>> {
        let Some([table, scales]) = self.nested else { return parts.floats(self.scales, blocks) };
        let (table, size) = (parts.floats(table, 0..256)?, state.nested_blocksize);
        let scales = parts.floats(scales, blocks.start / size..blocks.end.div_ceil(size))?;
        let levels =
            parts.bytes(self.scales, blocks.clone())?.into_iter().zip(blocks.start % size..);
        Ok(levels
            .map(|(level, at)| table[usize::from(level)] * scales[at / size] + state.nested_offset)
            .collect())
    }
}

impl Unpack for Nibbles {
    fn groups(&self, parts: &Parts) -> Result<Vec<u32>> {
        let (_, size) = self.state(parts)?;
        parts.groups(None, size, parts.inputs / size)
    }

    fn rows(&self, parts: &Parts, rows: Range<usize>) -> Result<Rows> {
        let (state, size) = self.state(parts)?;
        let weights = rows.start * parts.inputs..rows.end * parts.inputs;
        let pairs = parts.bytes(self.levels, weights.start / 2..weights.end.div_ceil(2))?;
        let levels = pairs.into_iter().flat_map(|pair| [pair >> 4, pair & 15]);
        let first = weights.start / state.blocksize;
        let scales = self.scales(parts, &state, first..weights.end.div_ceil(state.blocksize))?;
        let group = |at| Group { scale: scales[at / state.blocksize - first], zero: 0.0 };
        let mut table = [0.0; 16];
        parts.weights.read(self.table, 0, &mut table)?;
        Ok(Rows {
            values: Values::Table(table),
            levels: levels.skip(weights.start % 2).take(weights.len()).collect(),
            groups: weights.step_by(size).map(group).collect(),
        })
    }
}
