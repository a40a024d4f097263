//! Weights go from the checkpoint to their device through the pinned buffer, and are packed there.

use ir::{Fault, MatrixId, Program, ReadError, Region, TensorSource};

use crate::device::Device;
use crate::driver::Driver;
use crate::records::Pack;
use crate::sizes::LOADING_BYTES;
use crate::step::Pinned;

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
    let channels = device.at::<f32>(device.layout.scratch);
    for (id, matrix) in program.matrices.iter().enumerate() {
        let (module, packed) = device.matrix(MatrixId(id));
        let (inputs, outputs) = (matrix.inputs(), matrix.outputs());
        let at_once = LOADING_BYTES / floats(inputs).bytes;
        for first in (0..outputs).step_by(at_once) {
            let count = at_once.min(outputs - first);
            let read = floats(count * inputs);
            matrix.read(source, first..first + count, pinned.get_mut(read))?;
            let record = Pack { matrix: packed, channels, first: first as u32 };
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
