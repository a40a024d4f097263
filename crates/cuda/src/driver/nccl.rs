//! The few calls to NCCL. cudarc would look for it only as `libnccl.so`, which neither its wheel
//! nor its run-time package has.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t};
use ir::Fault;

use super::calls::calls;

/// A communicator for each GPU of a group.
pub struct Nccl {
    calls: Calls,
    communicators: Vec<ncclComm_t>,
}

calls! {
    ncclCommInitAll(*mut ncclComm_t, c_int, *const c_int) -> c_int;
    ncclCommAbort(ncclComm_t) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
}

impl Nccl {
    /// Makes a communicator for each of `gpus`, which are CUDA device indices.
    pub fn connect(gpus: &[c_int]) -> Result<Self, Fault> {
        let calls = Calls::load("libnccl.so.2").map_err(|cause| {
            Fault(format!(
                "tensor parallel needs NCCL 2.13 or later ({cause}); install it, as with `pip \
                 install nvidia-nccl-cu12` (or -cu11 for driver 470), and put its folder in \
                 LD_LIBRARY_PATH"
            ))
        })?;
        let mut communicators = vec![null_mut(); gpus.len()];
        let all = communicators.as_mut_ptr();
        let count = gpus.len() as c_int;
        // SAFETY: both lists have `count` entries.
        calls.check(unsafe { (calls.ncclCommInitAll)(all, count, gpus.as_ptr()) })?;
        Ok(Self { calls, communicators })
    }

    /// # Safety
    ///
    /// As [`super::Driver::gather`], with each GPU's stream beside its buffer.
    pub unsafe fn gather(
        &self,
        ends: impl Iterator<Item = (CUstream, u64)>,
        bytes: usize,
    ) -> Result<(), Fault> {
        let calls = &self.calls;
        let unit = ncclDataType_t::ncclUint8;
        // SAFETY: the buffers are the caller's promise. NCCL works in place on this layout.
        unsafe {
            // One thread may start a collective on several devices only within a group.
            calls.check((calls.ncclGroupStart)())?;
            let queued = ends.enumerate().try_for_each(|(rank, (stream, all))| {
                let own = all as usize + rank * bytes;
                let peer = self.communicators[rank];
                calls.check((calls.ncclAllGather)(own as _, all as _, bytes, unit, peer, stream))
            });
            queued.and(calls.check((calls.ncclGroupEnd)()))
        }
    }
}

impl Calls {
    fn check(&self, result: c_int) -> Result<(), Fault> {
        if result == 0 {
            return Ok(());
        }
        // SAFETY: both give static strings, and the second does not look at its argument.
        let [kind, cause] = unsafe {
            [(self.ncclGetErrorString)(result), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let fix = if cause.contains("/dev/shm") {
            "; give the container --shm-size 1g, or set NCCL_SHM_DISABLE=1"
        } else {
            ""
        };
        Err(Fault(format!("NCCL failed: {kind}: {cause}{fix}")))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        for &communicator in &self.communicators {
            // SAFETY: it is not used again. Unlike destroying it, this cannot wait for a dead peer.
            unsafe { (self.calls.ncclCommAbort)(communicator) };
        }
    }
}
