//! A matrix as levels and scales: the checkpoint's own, or else rounded here from its floats. A back
//! end only packs them, so every device has the same weights.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};

use crate::{Format, GROUP, Matrix, ReadError, TensorSource, rounding};

/// What [`GROUP`] levels of a channel have in common.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    pub scale: f32,
    /// Only [`Format::Int4`] has one.
    pub zero: f32,
}

/// One output channel. A weight is `(level's value − zero) × group's scale × scale`.
///
/// Its *record* is these fields, one after another, with the levels padded to whole groups.
#[derive(Clone, Copy)]
pub struct Channel<'a> {
    pub scale: f32,
    /// Their scales are under 256 and, in [`Format::Int8`], one. float16 holds them.
    pub groups: &'a [Group],
    /// One in each byte.
    pub levels: &'a [u8],
}

/// A channel that is being read. Its groups have their whole scales.
pub struct ChannelMut<'a> {
    pub groups: &'a mut [Group],
    pub levels: &'a mut [u8],
}

/// A tensor that a checkpoint has as levels, with a row for each output channel.
pub trait PackedTensor {
    /// The inputs, sorted by their groups.
    fn order(&self) -> Result<Vec<u32>, ReadError>;

    /// Fills `channels` from every `step`th row from `first` on. Each gets the levels of `inputs`.
    fn read(
        &self,
        format: Format,
        first: usize,
        step: usize,
        inputs: &[u32],
        channels: &mut [ChannelMut],
    ) -> Result<(), ReadError>;
}

impl<'a> Channel<'a> {
    /// The bytes of a record.
    pub const fn bytes(inputs: usize) -> usize {
        size_of::<f32>() + inputs.div_ceil(GROUP) * (size_of::<Group>() + GROUP)
    }

    #[inline]
    pub fn new(record: &'a [u8]) -> Self {
        let (scale, rest) = record.split_at(size_of::<f32>());
        let (groups, levels) = rest.split_at(group_bytes(rest));
        Self { scale: *from_bytes(scale), groups: cast_slice(groups), levels }
    }
}

#[inline]
fn group_bytes(groups_and_levels: &[u8]) -> usize {
    groups_and_levels.len() / (size_of::<Group>() + GROUP) * size_of::<Group>()
}

fn split(record: &mut [u8]) -> (&mut f32, ChannelMut<'_>) {
    let (scale, rest) = record.split_at_mut(size_of::<f32>());
    let (groups, levels) = rest.split_at_mut(group_bytes(rest));
    (from_bytes_mut(scale), ChannelMut { groups: cast_slice_mut(groups), levels })
}

impl Matrix {
    /// Whether `format` is the one that holds the checkpoint's own levels.
    pub fn keeps(&self, format: Format) -> bool {
        self.quantized.is_some_and(|it| it.format == Some(format))
    }

    /// For each of an expert's levels in a channel, the input that it multiplies, where the matrix
    /// [keeps](Self::keeps) them.
    pub fn order(&self, source: &dyn TensorSource, expert: usize) -> Result<Vec<u32>, ReadError> {
        let inputs = self.sections[0][0].inputs.clone();
        let mut shared: Option<Vec<u32>> = None;
        for pieces in
            self.sections.iter().filter(|_| self.quantized.is_some_and(|it| it.is_reordered))
        {
            let tensor = pieces[0].tensor.of_expert(expert).0;
            let Some(packed) = source.packed(&tensor)? else { continue };
            let order = packed.order()?;
            if *shared.get_or_insert_with(|| order.clone()) != order {
                return Err(ReadError(format!(
                    "tensor {} has another `g_idx` than the projections beside it; download the \
                     model, and give its folder",
                    tensor.names[0]
                )));
            }
        }
        Ok(shared.unwrap_or_else(|| (inputs.start as u32..inputs.end as u32).collect()))
    }

    /// Fills `records` with an expert's channels `outputs`, in a format that is no float.
    /// `floats` is working space for at least one channel.
    pub fn read_levels(
        &self,
        (source, format): (&dyn TensorSource, Format),
        expert: usize,
        outputs: Range<usize>,
        records: &mut [u8],
        floats: &mut [f32],
    ) -> Result<(), ReadError> {
        let inputs = self.inputs();
        let bytes = Channel::bytes(inputs);
        let records = &mut records[..outputs.len() * bytes];
        records.fill(0);
        let order = self.keeps(format).then(|| self.order(source, expert)).transpose()?;
        for (piece, first, places) in self.within(outputs) {
            let own = records[places.start * bytes..places.end * bytes].chunks_mut(bytes);
            let mut channels: Vec<_> = own.map(|record| split(record).1).collect();
            let (tensor, before) = piece.tensor.of_expert(expert);
            if let Some(order) = &order
                && let Some(packed) = source.packed(&tensor)?
            {
                let (row, step) = piece.locate(first);
                let row = before * tensor.matrix_shape()[0] + row;
                packed.read(format, row, step, order, &mut channels)?;
                continue;
            }
            let at_once = floats.len() / inputs;
            for (channels, first) in channels.chunks_mut(at_once).zip((first..).step_by(at_once)) {
                let floats = &mut floats[..channels.len() * inputs];
                piece.read(source, expert, first, floats)?;
                for (channel, weights) in channels.iter_mut().zip(floats.chunks(inputs)) {
                    rounding::round(format, weights, channel);
                }
            }
        }
        records.chunks_mut(bytes).for_each(factor_scales);
        Ok(())
    }
}

/// Moves most of each group's scale into the channel's. Equal scales move whole, and otherwise a power
/// of two does. So 16-bit scales stay exact, and a NaN reaches every result of its channel.
fn factor_scales(record: &mut [u8]) {
    let (scale, ChannelMut { groups, levels: _ }) = split(record);
    let largest = groups.iter().map(|group| group.scale.abs().to_bits()).max().unwrap_or(0);
    let first = groups[0].scale;
    if groups.iter().all(|group| group.scale == first) {
        *scale = first;
        groups.iter_mut().for_each(|group| group.scale = 1.0);
    } else if !f32::from_bits(largest).is_finite() {
        *scale = f32::NAN;
    } else {
        *scale = f32::from_bits(((largest >> 23).max(8) - 7) << 23);
        groups.iter_mut().for_each(|group| group.scale /= *scale);
    }
}
