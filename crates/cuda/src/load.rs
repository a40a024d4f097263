//! Weights go from the checkpoint to their device through the pinned buffer, and are packed there.

use std::thread;

use bytemuck::cast_slice_mut;
use ir::{Channel, Fault, Format, Matrix, MatrixId, Program, ReadError, Region, TensorSource};

use crate::device::Device;
use crate::driver::Driver;
use crate::records::Pack;
use crate::sizes::LOADING_BYTES;
use crate::step::Pinned;

/// The fewest weights that are worth a thread.
const THREAD_WEIGHTS: usize = 1 << 18;
/// The part of the pinned buffer in which floats wait to be rounded to levels.
const ROUNDING_BYTES: usize = LOADING_BYTES / 4;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Device(#[from] Fault),
    #[error(transparent)]
    Read(#[from] ReadError),
}

pub fn fill(
    driver: &mut dyn Driver,
    pinned: &mut Pinned,
    device: &Device,
    program: &Program,
    source: &dyn TensorSource,
) -> Result<(), LoadError> {
    let floats = |count: usize| Region { offset: 0, bytes: count * size_of::<f32>() };
    for (vector, &region) in program.vectors.iter().zip(&device.layout.vectors) {
        let read = floats(vector.elements());
        assert_eq!(read.bytes, region.bytes, "the layout was made for other sizes");
        vector.read(source, pinned.get_mut(read))?;
        // SAFETY: the region is of this size, and the buffer is left alone until the wait.
        unsafe { driver.upload(device.index, device.at::<u8>(region).0, pinned.raw(read)) }?;
        driver.wait()?;
    }
    for (id, matrix) in program.matrices.iter().enumerate() {
        for expert in 0..matrix.experts {
            let format = device.packing(MatrixId(id)).format;
            fill_expert(
                driver,
                pinned,
                (device, MatrixId(id)),
                Reader { matrix, format, expert, source },
            )?;
        }
    }
    Ok(())
}

fn fill_expert(
    driver: &mut dyn Driver,
    pinned: &mut Pinned,
    (device, id): (&Device, MatrixId),
    reader: Reader,
) -> Result<(), LoadError> {
    let Reader { matrix, expert, source, .. } = reader;
    let (module, packed) = device.matrix(id);
    let (channel_bytes, rounding_bytes) = reader.sizes();
    let at_once = (LOADING_BYTES - rounding_bytes) / channel_bytes;
    for first in (0..matrix.outputs()).step_by(at_once) {
        let count = at_once.min(matrix.outputs() - first);
        let read = Region { offset: 0, bytes: count * channel_bytes };
        let buffer = pinned.get_mut::<u8>(Region { bytes: read.bytes + rounding_bytes, ..read });
        let (channels, floats) = buffer.split_at_mut(read.bytes);
        reader.read_in_parallel(first, channels, cast_slice_mut(floats))?;
        let channels = device.at::<u8>(device.layout.scratch).take(read.bytes).cast();
        let channel_words = (channel_bytes / size_of::<f32>()) as u32;
        let record = Pack {
            matrix: packed,
            channels,
            channel_words,
            expert: expert as u32,
            first: first as u32,
        };
        // SAFETY: scratch holds `LOADING_BYTES`, and these channels are the matrix's own.
        unsafe {
            driver.upload(device.index, channels.0, pinned.raw(read))?;
            device.kernels.launch(driver, (module, "pack"), [count, 1, 1], record)?;
        }
        driver.wait()?;
    }
    if let length @ 1.. = device.packing(id).order {
        let read = Region { offset: 0, bytes: length * size_of::<u32>() };
        pinned.get_mut(read).copy_from_slice(&matrix.order(source, expert)?);
        let to = device.orders(id).skip(expert * length).take(length);
        // SAFETY: the place is of this size, and the buffer is left alone until the wait.
        unsafe { driver.upload(device.index, to.0, pinned.raw(read)) }?;
        driver.wait()?;
    }
    Ok(())
}

/// Reads one expert's channels: as float32 for a float format, and else as [records](Channel).
#[derive(Clone, Copy)]
struct Reader<'a> {
    matrix: &'a Matrix,
    format: Format,
    expert: usize,
    source: &'a dyn TensorSource,
}

impl Reader<'_> {
    /// The bytes of a channel, and of the working space.
    fn sizes(self) -> (usize, usize) {
        match self.format {
            Format::Float(_) => (self.matrix.inputs() * size_of::<f32>(), 0),
            _ => (Channel::bytes(self.matrix.inputs()), ROUNDING_BYTES),
        }
    }

    fn read(self, first: usize, out: &mut [u8], floats: &mut [f32]) -> Result<(), ReadError> {
        let Self { matrix, format, expert, source } = self;
        let outputs = first..first + out.len() / self.sizes().0;
        match format {
            Format::Float(_) => matrix.read(source, expert, outputs, cast_slice_mut(out)),
            _ => matrix.read_levels((source, format), expert, outputs, out, floats),
        }
    }

    /// Fills `out` with the channels from `first` on. One thread cannot read weights as fast as a GPU
    /// takes them.
    fn read_in_parallel(
        self,
        first: usize,
        out: &mut [u8],
        mut floats: &mut [f32],
    ) -> Result<(), ReadError> {
        let (inputs, channel_bytes) = (self.matrix.inputs(), self.sizes().0);
        let mut threads = thread::available_parallelism().map_or(1, usize::from);
        if !floats.is_empty() {
            threads = threads.min(floats.len() / inputs).max(1);
        }
        let each =
            (out.len() / channel_bytes).div_ceil(threads).max(THREAD_WEIGHTS.div_ceil(inputs));
        let share = floats.len() / threads;
        let mut parts = out.chunks_mut(each * channel_bytes).zip((first..).step_by(each)).map(
            |(out, first)| {
                let floats = floats.split_off_mut(..share).expect("each thread has a share");
                move || self.read(first, out, floats)
            },
        );
        thread::scope(|scope| {
            let own = parts.next();
            let others: Vec<_> = parts.map(|part| scope.spawn(part)).collect();
            own.map_or(Ok(()), |mut read| read())?;
            others.into_iter().try_for_each(|other| other.join().expect("reading does not panic"))
        })
    }
}
