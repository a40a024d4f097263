//! How an adapter lies in a matrix's slot, and how it gets there.

use half::{bf16, f16};
use ir::{AdapterSource, Float, LowRank, Matrix, Program, ReadError, Region, Slot};

use crate::device::Device;
use crate::driver::Driver;
use crate::load::LoadError;
use crate::sizes::LOADING_BYTES;
use crate::step::Pinned;

/// The bytes that a lane loads at once. Each row of `A` is padded to a multiple.
const WORDS_BYTES: usize = 16;
/// Queries, keys and values.
pub const MOST_SECTIONS: usize = 3;

/// Where each part of a slot starts. Before them is the adapter's rank in each section, or zero.
pub struct SlotShape {
    /// `[outputs]`, in float32.
    pub bias: usize,
    /// `[sections, rank, inputs]`
    pub a: usize,
    /// `[rank, outputs]`
    pub b: usize,
    pub bytes: usize,
    rank: usize,
    row_bytes: usize,
    float: Float,
}

impl SlotShape {
    pub fn new(matrix: &Matrix, rank: usize, float: Float) -> Self {
        assert!(matrix.sections.len() <= MOST_SECTIONS, "no family fuses more");
        let whole = |bytes: usize| bytes.next_multiple_of(WORDS_BYTES);
        let row_bytes = whole(matrix.inputs() * float.bytes());
        let bias = whole(MOST_SECTIONS * size_of::<u32>());
        let a = bias + whole(matrix.outputs() * size_of::<f32>());
        let b = a + matrix.sections.len() * rank * row_bytes;
        let bytes = b + whole(rank * matrix.outputs() * float.bytes());
        Self { bias, a, b, bytes, rank, row_bytes, float }
    }

    fn pack(&self, matrix: &Matrix, source: &dyn AdapterSource) -> Result<Vec<u8>, ReadError> {
        let mut slot = vec![0; self.bytes];
        let mut put = |at: usize, bytes: &[u8]| slot[at..][..bytes.len()].copy_from_slice(bytes);
        let size = self.float.bytes();
        let round = |value: f32| match self.float {
            Float::Float32 => value.to_le_bytes(),
            Float::Bfloat16 => u32::from(bf16::from_f32(value).to_bits()).to_le_bytes(),
            Float::Float16 => u32::from(f16::from_f32(value).to_bits()).to_le_bytes(),
        };
        let outputs = matrix.outputs();
        let mut first = 0;
        for (section, channels) in matrix.section_outputs().enumerate() {
            if let Some(LowRank { rank, a, b, bias }) = matrix.low_rank(section, source)? {
                assert!(rank <= self.rank, "an adapter is checked before it is loaded");
                put(section * size_of::<u32>(), &(rank as u32).to_le_bytes());
                put(self.bias + first * size_of::<f32>(), bytemuck::cast_slice(&bias));
                for (row, weights) in (section * self.rank..).zip(a.chunks(matrix.inputs())) {
                    for (input, &weight) in weights.iter().enumerate() {
                        put(self.a + row * self.row_bytes + input * size, &round(weight)[..size]);
                    }
                }
                for (channel, weights) in (first..).zip(b.chunks(rank)) {
                    for (row, &weight) in weights.iter().enumerate() {
                        put(self.b + (row * outputs + channel) * size, &round(weight)[..size]);
                    }
                }
            }
            first += channels;
        }
        Ok(slot)
    }
}

/// Replaces one device's part of the adapter in a slot. No step may be using `pinned`.
pub fn fill(
    driver: &mut dyn Driver,
    pinned: &mut Pinned,
    (device, program): (&Device, &Program),
    slot: Slot,
    source: &dyn AdapterSource,
) -> Result<(), LoadError> {
    for (id, lora) in program.loras() {
        assert!(usize::from(slot.0) < lora.slots, "the client has the planned count of slots");
        let matrix = program.matrix(id);
        let shape = SlotShape::new(matrix, lora.rank, device.sizes.precision.float);
        let mut to =
            device.at::<u8>(device.layout.slots[id.0]).skip(usize::from(slot.0) * shape.bytes);
        for part in shape.pack(matrix, source)?.chunks(LOADING_BYTES) {
            let staged = Region { offset: 0, bytes: part.len() };
            pinned.get_mut(staged).copy_from_slice(part);
            // SAFETY: the slot has room for the part, and the buffer is left alone until the wait.
            unsafe { driver.upload(device.index, to.take(part.len()).0, pinned.raw(staged)) }?;
            driver.wait()?;
            to = to.skip(part.len());
        }
    }
    Ok(())
}
