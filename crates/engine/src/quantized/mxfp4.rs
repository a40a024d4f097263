//! MXFP4: floats of four bits, and a power of two for every 32.

use std::ops::Range;

use ir::{GROUP, Group, Table};
use store::TensorId;

use super::{Parts, Result, Rows, Unpack, Values};

pub struct Mxfp4 {
    levels: TensorId,
    exponents: TensorId,
}

impl Mxfp4 {
    pub(super) fn find(parts: &Parts, shape: &[usize]) -> Result<Self> {
        let count = parts.inputs / GROUP;
        if count * GROUP != parts.inputs {
            return Err(parts
                .fault(format!("has {} inputs, which is no multiple of {GROUP}", parts.inputs)));
        }
        let groups = [&shape[..shape.len() - 1], &[count]].concat();
        Ok(Self {
            levels: parts.get("blocks", &["U8"], &[&groups[..], &[GROUP / 2]].concat())?,
            exponents: parts.get("scales", &["U8"], &groups)?,
        })
    }
}

impl Unpack for Mxfp4 {
    fn groups(&self, parts: &Parts) -> Result<Vec<u32>> {
        parts.groups(None, GROUP, parts.inputs / GROUP)
    }

    fn rows(&self, parts: &Parts, rows: Range<usize>) -> Result<Rows> {
        let read = |id, weights_in_byte: usize| {
            let stride = parts.inputs / weights_in_byte;
            parts.bytes(id, rows.start * stride..rows.end * stride)
        };
        let group =
            |exponent: u8| Group { scale: 2f64.powi(i32::from(exponent) - 127) as f32, zero: 0.0 };
        Ok(Rows {
            values: Values::Table(Table::E2m1.values()),
            levels: read(self.levels, 2)?
                .into_iter()
                .flat_map(|pair| [pair & 15, pair >> 4])
                .collect(),
            groups: read(self.exponents, GROUP)?.into_iter().map(group).collect(),
        })
    }
}
