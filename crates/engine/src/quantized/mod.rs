//! The layers of a checkpoint that is already quantized, read as their own levels or as floats.
//!
//! Each method only unpacks its tensors into [`Rows`]. Finding them reads nothing but headers, so
//! `plimsoll check` can judge an outline.

mod bitsandbytes;
mod gptq;
mod mxfp4;
mod scaled;

use std::ops::Range;

use ir::{ChannelMut, Code, Format, Fp8, GROUP, Group, PackedTensor, ReadError, Table, Tensor};
use models::{Method, Scheme};
use store::{Error, TensorId, Weights};

type Result<T> = std::result::Result<T, Error>;

/// The most levels that are unpacked at once.
const MOST_LEVELS: usize = 3 << 19;
const MISMATCH: &str = "check that `quantization_config` in config.json belongs with these weights";

/// Some output channels. A weight is `(its level's value − zero) × scale`.
struct Rows {
    values: Values,
    /// `[rows, inputs]`
    levels: Vec<u8>,
    /// `[rows, groups]`
    groups: Vec<Group>,
}

/// What levels stand for.
#[derive(Clone, Copy)]
enum Values {
    /// Themselves, in so many bits.
    Integers(usize),
    Fp8,
    Table([f32; 16]),
}

trait Unpack {
    /// The group of each input. Every row's groups are counted from zero.
    fn groups(&self, parts: &Parts) -> Result<Vec<u32>>;
    fn rows(&self, parts: &Parts, rows: Range<usize>) -> Result<Rows>;
}

/// The tensors of one layer.
struct Parts<'a> {
    weights: &'a Weights,
    /// What their names begin with.
    prefix: String,
    /// The layer's own, over all the experts that it holds.
    outputs: usize,
    inputs: usize,
}

pub struct Layer<'a> {
    parts: Parts<'a>,
    method: Box<dyn Unpack>,
}

impl<'a> Layer<'a> {
    /// The quantized layer that stands for `tensor`, if there is one. Fails if its parts are not of the
    /// shapes that `tensor` implies.
    pub fn find(weights: &'a Weights, scheme: &Scheme, tensor: &Tensor) -> Result<Option<Self>> {
        let prefix = scheme.layer(tensor, |name| weights.contains(&[name.into()]));
        let (Some(prefix), &[.., _, inputs]) = (prefix, &tensor.shape[..]) else {
            return match weights.named(&tensor.names) {
                Some(id) if weights.dtype(id).starts_with("F8") => Err(weights
                    .fault(id, "is quantized, with scales in a layout that is not supported")),
                _ => Ok(None),
            };
        };
        let parts = Parts { weights, prefix, outputs: tensor.elements() / inputs, inputs };
        scheme.required.iter().try_for_each(|part| parts.any(part).map(drop))?;
        let method: Box<dyn Unpack> = match scheme.method {
            Method::Gptq(zeros) => Box::new(gptq::Gptq::find(&parts, scheme, Some(zeros))?),
            Method::Awq => Box::new(gptq::Gptq::find(&parts, scheme, None)?),
            Method::Scaled => Box::new(scaled::Scaled::find(&parts, scheme)?),
            Method::Bitsandbytes if parts.optional("SCB").is_some() => {
                Box::new(bitsandbytes::Bytes::find(&parts)?)
            }
            Method::Bitsandbytes => Box::new(bitsandbytes::Nibbles::find(&parts)?),
            Method::Mxfp4 => Box::new(mxfp4::Mxfp4::find(&parts, &tensor.shape)?),
        };
        Ok(Some(Self { parts, method }))
    }

    /// Fills `out` with the row-major weights from `start` on.
    pub fn decode(&self, start: usize, mut out: &mut [f32]) -> Result<()> {
        let inputs = self.parts.inputs;
        let group_of = self.method.groups(&self.parts)?;
        let mut skipped = start % inputs;
        let end = (start + out.len()).div_ceil(inputs);
        self.each_row(start / inputs..end, |_, values, levels, groups| {
            let row =
                out.split_off_mut(..out.len().min(inputs - skipped)).expect("it is no longer");
            for (weight, (&level, &group)) in
                row.iter_mut().zip(levels.iter().zip(&group_of).skip(skipped))
            {
                let Group { scale, zero } = groups[group as usize];
                *weight = scale
                    * match values {
                        Values::Integers(_) => f32::from(level) - zero,
                        Values::Fp8 => Fp8::E4m3.widen(level),
                        Values::Table(table) => table[usize::from(level)],
                    };
            }
            skipped = 0;
            Ok(())
        })
    }

    fn each_row(
        &self,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &Values, &[u8], &[Group]) -> Result<()>,
    ) -> Result<()> {
        let inputs = self.parts.inputs;
        let at_once = MOST_LEVELS.div_ceil(inputs);
        for first in rows.clone().step_by(at_once) {
            let count = at_once.min(rows.end - first);
            let Rows { values, levels, groups } =
                self.method.rows(&self.parts, first..first + count)?;
            let each = levels.chunks(inputs).zip(groups.chunks(groups.len() / count));
            (first..)
                .zip(each)
                .try_for_each(|(row, (levels, groups))| visit(row, &values, levels, groups))?;
        }
        Ok(())
    }

    /// Gives `channel` the levels of `inputs`, of which each run of [`GROUP`] is in one of `runs`.
    fn copy(
        &self,
        (format, values): (Format, &Values),
        (levels, groups): (&[u8], &[Group]),
        (inputs, runs): (&[u32], &[u32]),
        channel: &mut ChannelMut,
    ) -> Result<()> {
        let from = inputs.chunks(GROUP).zip(runs);
        for ((to, own), (inputs, &run)) in
            channel.levels.chunks_mut(GROUP).zip(&mut *channel.groups).zip(from)
        {
            *own = groups[run as usize];
            let shift = shift(format, values, own.zero).ok_or_else(|| {
                self.parts.fault(format!(
                    "has levels or a zero point ({}) that {format} cannot hold",
                    own.zero
                ))
            })?;
            own.zero += f32::from(shift);
            for (to, &input) in to.iter_mut().zip(inputs) {
                *to = levels[input as usize].wrapping_add(shift as u8);
            }
        }
        Ok(())
    }
}

/// What to add to levels with this zero point, so that they mean the same in `format`.
fn shift(format: Format, values: &Values, zero: f32) -> Option<i16> {
    let onto = |bits: usize, own_zero: i16, range: Range<i16>| {
        let shift = own_zero - zero as i16;
        (range.start <= shift && shift + (1 << bits) <= range.end).then_some(shift)
    };
    match (format, values) {
        (Format::Int4 { has_zeros: true }, Values::Integers(..=4)) => Some(0),
        (
            Format::Int4 { has_zeros: false } | Format::Grouped(Code::Table(Table::Int4)),
            &Values::Integers(bits),
        ) => onto(bits, 8, 0..16),
        (Format::Int8 | Format::Grouped(Code::Int8), &Values::Integers(bits)) => {
            onto(bits, 0, -128..128)
        }
        (Format::Grouped(Code::Fp8), Values::Fp8) => Some(0),
        (Format::Grouped(Code::Table(table)), Values::Table(own)) => {
            table.values().iter().zip(own).all(|(a, b)| (a - b).abs() < 1e-6).then_some(0)
        }
        _ => None,
    }
}

impl PackedTensor for Layer<'_> {
    fn order(&self) -> std::result::Result<Vec<u32>, ReadError> {
        let group_of = self.method.groups(&self.parts).map_err(unreadable)?;
        let mut order = Vec::from_iter(0..group_of.len() as u32);
        order.sort_by_key(|&input| group_of[input as usize]);
        Ok(order)
    }

    fn read(
        &self,
        format: Format,
        first: usize,
        step: usize,
        inputs: &[u32],
        channels: &mut [ChannelMut],
    ) -> std::result::Result<(), ReadError> {
        let group_of = self.method.groups(&self.parts).map_err(unreadable)?;
        let group_of = |&input: &u32| group_of[input as usize];
        let shared = if format == Format::Int8 { inputs.len() } else { format.grain() };
        if inputs
            .chunks(shared)
            .any(|run| run.iter().any(|input| group_of(input) != group_of(&run[0])))
        {
            return Err(unreadable(
                self.parts.fault(format!("has no groups of {shared} inputs in a row")),
            ));
        }
        let runs = Vec::from_iter(inputs.iter().step_by(GROUP).map(group_of));
        let rows = first..first + (channels.len() - 1) * step + 1;
        let read = self.each_row(rows, |row, values, levels, groups| match (row - first) % step {
            0 => self.copy(
                (format, values),
                (levels, groups),
                (inputs, &runs),
                &mut channels[(row - first) / step],
            ),
            _ => Ok(()),
        });
        read.map_err(unreadable)
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
pub fn unreadable(error: Error) -> ReadError {
    ReadError(error.to_string())
}

impl Parts<'_> {
    fn optional(&self, part: &str) -> Option<TensorId> {
        self.weights.named(&[format!("{}{part}", self.prefix)])
    }

    fn any(&self, part: &str) -> Result<TensorId> {
        self.optional(part).ok_or_else(|| self.fault(format!("has no `{part}`")))
    }

    /// The part of this name, which must have this shape and a dtype that `dtypes` begins one of.
    fn get(&self, part: &str, dtypes: &[&str], shape: &[usize]) -> Result<TensorId> {
        let id = self.any(part)?;
        let (dtype, own) = (self.weights.dtype(id), self.weights.shape(id));
        if dtypes.iter().any(|start| dtype.starts_with(start)) && own == shape {
            return Ok(id);
        }
        let implied = format!("config.json implies {} of shape {shape:?}", dtypes.join(" or "));
        Err(self
            .weights
            .fault(id, format!("is {dtype} of shape {own:?}, but {implied}; {MISMATCH}")))
    }

    fn fault(&self, problem: String) -> Error {
        Error::Model(format!(
            "the quantized layer {} {problem}; {MISMATCH}",
            self.prefix.trim_end_matches(['.', '_'])
        ))
    }

    fn bytes(&self, id: TensorId, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.weights.read_bytes(id, range.start, &mut bytes).map(|()| bytes)
    }

    fn floats(&self, id: TensorId, range: Range<usize>) -> Result<Vec<f32>> {
        let mut floats = vec![0.0; range.len()];
        self.weights.read(id, range.start, &mut floats).map(|()| floats)
    }

    /// The group of each input, from a tensor of `count` groups if there is one, and else by their `size`.
    fn groups(&self, indices: Option<TensorId>, size: usize, count: usize) -> Result<Vec<u32>> {
        let Some(id) = indices else {
            return Ok((0..self.inputs).map(|input| (input / size) as u32).collect());
        };
        let mut groups = vec![0u32; self.inputs];
        self.weights.read_bytes(id, 0, bytemuck::cast_slice_mut(&mut groups))?;
        match groups.iter().find(|&&group| group as usize >= count) {
            Some(group) => {
                Err(self.weights.fault(id, format!("names group {group}, but there are {count}")))
            }
            None => Ok(groups),
        }
    }

    /// The inputs in each of `count` groups, or the outputs: what the configuration has `stated` if that
    /// agrees, since the last may be short.
    fn size(&self, whole: usize, count: usize, stated: Option<usize>) -> Result<usize> {
        let even = (count > 0 && whole.is_multiple_of(count)).then(|| whole / count);
        let size = stated.filter(|&size| whole.div_ceil(size) == count).or(even);
        size.ok_or_else(|| self.fault(format!("has {count} scales for {whole} weights")))
    }

    /// The first and the last of a part's dimensions, which are 1 if it has none.
    fn ends(&self, id: TensorId) -> [usize; 2] {
        let shape = self.weights.shape(id);
        [shape.first(), shape.last()].map(|size| size.copied().unwrap_or(1))
    }
}

/// The dtypes of scales.
const FLOATS: &[&str] = &["F16", "BF16", "F32"];

/// Field `index` of a stream of fields of so many bits, which starts at the lowest bit of `byte(0)`.
#[inline]
fn field(bits: usize, index: usize, byte: impl Fn(usize) -> u8) -> u8 {
    let (at, shift) = (index * bits / 8, index * bits % 8);
    let high = if shift + bits > 8 { byte(at + 1) } else { 0 };
    (u16::from_le_bytes([byte(at), high]) >> shift & ((1 << bits) - 1)) as u8
}
