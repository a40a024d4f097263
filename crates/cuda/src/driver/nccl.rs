//! The few calls to NCCL. cudarc would look for it only as `libnccl.so`, which neither its wheel
//! nor its run-time package has.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t};
use ir::Fault;

use super::calls::calls;
use super::{Collective, Exchange};

const LIBRARY: &str = "libnccl.so.2";
/// Where our image keeps the build for CUDA 11. It has the same name as the one for CUDA 12, which
/// alone has code for the H100.
const LIBRARY_FOR_CUDA_11: &str = "/usr/local/lib/cuda-11/libnccl.so.2";

calls! {
    ncclCommInitAll(*mut ncclComm_t, c_int, *const c_int) -> c_int;
    ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    ncclCommAbort(ncclComm_t) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
}

/// One GPU's end of a group. Only one thread may use it at a time.
pub struct Communicator {
    calls: Arc<Calls>,
    handle: ncclComm_t,
    peers: usize,
}

// SAFETY: NCCL lets a communicator pass from one thread to another.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Makes one for each of `gpus`, which are CUDA device indices. `cuda` is the driver's major
    /// version.
    pub fn connect(gpus: &[c_int], cuda: i32) -> Result<Vec<Self>, Fault> {
        let is_old = cuda == 11 && Path::new(LIBRARY_FOR_CUDA_11).exists();
        let calls = Calls::load(if is_old { LIBRARY_FOR_CUDA_11 } else { LIBRARY });
        let calls = Arc::new(calls.map_err(|cause| {
            Fault(format!(
                "tensor parallel needs NCCL 2.13 or later ({cause}); install it, as with `pip \
                 install nvidia-nccl-cu{cuda}`, and put its folder in LD_LIBRARY_PATH"
            ))
        })?);
        let peers = gpus.len();
        let mut handles = vec![null_mut(); peers];
        let all = handles.as_mut_ptr();
        // SAFETY: both lists have an entry for each peer.
        calls.check(unsafe { (calls.ncclCommInitAll)(all, peers as c_int, gpus.as_ptr()) })?;
        let end = |handle| Self { calls: Arc::clone(&calls), handle, peers };
        Ok(handles.into_iter().map(end).collect())
    }

    /// # Safety
    ///
    /// As [`super::Driver::exchange`]. `stream` is of this communicator's GPU.
    pub unsafe fn exchange(&self, exchange: Exchange, stream: CUstream) -> Result<(), Fault> {
        let Exchange { collective, from, to, bytes } = exchange;
        let calls = &*self.calls;
        let handle = self.handle;
        let unit = ncclDataType_t::ncclUint8;
        // SAFETY: the buffers are the caller's promise.
        unsafe {
            if collective == Collective::AllGather {
                let queued = (calls.ncclAllGather)(from as _, to as _, bytes, unit, handle, stream);
                return calls.check(queued);
            }
            // Outside a group, each send would wait for its receiver, who is sending too.
            calls.check((calls.ncclGroupStart)())?;
            let queued = (0..self.peers).try_for_each(|peer| {
                let [from, to] = [from, to].map(|buffer| buffer as usize + peer * bytes);
                let peer = peer as c_int;
                calls.check((calls.ncclSend)(from as _, bytes, unit, peer, handle, stream))?;
                calls.check((calls.ncclRecv)(to as _, bytes, unit, peer, handle, stream))
            });
            queued.and(calls.check((calls.ncclGroupEnd)()))
        }
    }

    /// Fails if NCCL's own threads have met an error, after which its kernels wait for ever.
    pub fn check(&self) -> Result<(), Fault> {
        let mut error = 0;
        // SAFETY: it writes one integer.
        self.calls.check(unsafe { (self.calls.ncclCommGetAsyncError)(self.handle, &mut error) })?;
        self.calls.check(error)
    }

    /// Frees the communicator. This waits until every graph that holds one of its exchanges has
    /// been destroyed, and may wait for its peers to be closed too.
    pub fn close(self) {
        // SAFETY: it is not used again.
        unsafe { (self.calls.ncclCommAbort)(self.handle) };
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
