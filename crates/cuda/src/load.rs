//! Weights go from the checkpoint to their device through the pinned buffer, and are packed there.

use std::thread;

use ir::{Fault, Matrix, MatrixId, Program, ReadError, Region, TensorSource};

use crate::device::Device;
use crate::driver::Driver;
use crate::records::Pack;
use crate::sizes::LOADING_BYTES;
use crate::step::Pinned;

/// The fewest weights that are worth a thread.
const THREAD_WEIGHTS: usize = 1 << 18;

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
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let channels = device.at::<f32>(device.layout.scratch);
    for (id, matrix) in program.matrices.iter().enumerate() {
        let (module, packed) = device.matrix(MatrixId(id));
        let (inputs, outputs) = (matrix.inputs(), matrix.outputs());
        let at_once = LOADING_BYTES / floats(inputs).bytes;
        for first in (0..outputs).step_by(at_once) {
            let count = at_once.min(outputs - first);
            let read = floats(count * inputs);
            read_channels(matrix, source, first, pinned.get_mut(read), threads)?;
            let record = Pack {
                matrix: packed,
                channels: channels.take(count * inputs),
                first: first as u32,
            };
            // SAFETY: scratch holds `LOADING_BYTES`, and these channels are the matrix's own.
            unsafe {
                driver.upload(device.index, channels.0, pinned.raw(read))?;
                device.kernels.launch(driver, (module, "pack"), [count, 1, 1], record)?;
            }
            driver.wait()?;
        }
    }
    Ok(())
}

/// Fills `out` with the channels from `first` on. One thread cannot widen weights as fast as a GPU
/// takes them.
fn read_channels(
    matrix: &Matrix,
    source: &dyn TensorSource,
    first: usize,
    out: &mut [f32],
    threads: usize,
) -> Result<(), ReadError> {
    let inputs = matrix.inputs();
    let each = out.len().div_ceil(threads).max(THREAD_WEIGHTS).div_ceil(inputs);
    let read = |(out, first): (&mut [f32], usize)| {
        matrix.read(source, first..first + out.len() / inputs, out)
    };
    let mut parts = out.chunks_mut(each * inputs).zip((first..).step_by(each));
    thread::scope(|scope| {
        let own = parts.next();
        let others: Vec<_> = parts.map(|part| scope.spawn(move || read(part))).collect();
        own.map_or(Ok(()), read)?;
        others.into_iter().try_for_each(|other| other.join().expect("reading does not panic"))
    })
}
