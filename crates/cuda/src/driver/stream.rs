//! The work that is queued on one GPU, as data, and the calls to NVIDIA's driver that queue it.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null, null_mut};

use cudarc::driver::sys::{self, CUresult};
use ir::Fault;

use super::Exchange;
use super::nccl::Communicator;

/// The room for a kernel's argument.
const RECORD_BYTES: usize = 512;

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the driver is loaded. Handles came from it, results go to live locals, and
        // device addresses are the caller's promise.
        $crate::driver::stream::check(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

pub(super) use call;

pub fn check(call: &str, result: CUresult) -> Result<(), Fault> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver points `text` at a static string, or leaves it null.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"an unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Fault(format!(
        "CUDA's {call} failed with error {}: {}",
        result as u32,
        text.to_string_lossy()
    )))
}

pub fn is_done(query: &str, result: CUresult) -> Result<bool, Fault> {
    match result {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        result => check(query, result).map(|()| true),
    }
}

/// A copy of a kernel's argument.
pub struct Record([MaybeUninit<u8>; RECORD_BYTES]);

impl Record {
    pub fn new(bytes: &[MaybeUninit<u8>]) -> Self {
        let mut record = Self([MaybeUninit::uninit(); RECORD_BYTES]);
        record.0[..bytes.len()].copy_from_slice(bytes);
        record
    }
}

/// Each variant is the method of [`super::Driver`] with that name.
#[expect(clippy::large_enum_variant, reason = "a step may not allocate")]
pub enum Work {
    Launch {
        function: sys::CUfunction,
        grid: [u32; 3],
        threads: u32,
        record: Record,
    },
    Upload {
        to: u64,
        from: NonNull<[u8]>,
    },
    Download {
        from: u64,
        to: NonNull<[u8]>,
    },
    Fetch {
        sender: sys::CUcontext,
        from: u64,
        to: u64,
        bytes: usize,
    },
    Exchange(Exchange),
    Record,
    FinishRecording,
    /// Graphs are numbered in the order that they were recorded.
    Replay(usize),
    Signal(sys::CUevent),
    Follow(sys::CUevent),
}

pub struct Stream {
    context: sys::CUcontext,
    handle: sys::CUstream,
    graphs: Vec<sys::CUgraphExec>,
    is_recording: bool,
    pub communicator: Option<Communicator>,
}

// SAFETY: the handles belong to no thread, and each call first makes its context current.
unsafe impl Send for Stream {}
// SAFETY: likewise, and the host leaves pinned memory alone until it has waited.
unsafe impl Send for Work {}

impl Stream {
    pub fn new(context: sys::CUcontext) -> Result<Self, Fault> {
        let mut handle = null_mut();
        call!(cuCtxSetCurrent(context))?;
        call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Self { context, handle, graphs: Vec::new(), is_recording: false, communicator: None })
    }

    /// Queues work whose addresses keep the contract of [`super::Driver`]. A recording must end on
    /// the thread that began it.
    pub fn queue(&mut self, work: Work) -> Result<(), Fault> {
        let stream = self.handle;
        call!(cuCtxSetCurrent(self.context))?;
        match work {
            Work::Launch { function, grid: [x, y, z], threads, mut record } => {
                let arguments = &mut record.0.as_mut_ptr().cast::<c_void>();
                let extra = null_mut();
                call!(cuLaunchKernel(function, x, y, z, threads, 1, 1, 0, stream, arguments, extra))
            }
            Work::Upload { to, from } => {
                call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream))
            }
            Work::Download { from, to } => {
                call!(cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from, to.len(), stream))
            }
            Work::Fetch { sender, from, to, bytes } => {
                call!(cuMemcpyPeerAsync(to, self.context, from, sender, bytes, stream))
            }
            Work::Exchange(exchange) => {
                let communicator = self.communicator.as_ref().expect("it was connected");
                // SAFETY: the buffers are the caller's promise.
                unsafe { communicator.exchange(exchange, stream) }
            }
            Work::Record => {
                self.is_recording = true;
                // Other threads go on meanwhile, with their own GPUs.
                let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
                call!(cuStreamBeginCapture_v2(stream, mode))
            }
            Work::FinishRecording => {
                let mut recorded = null_mut();
                let mut graph = null_mut();
                call!(cuStreamEndCapture(stream, &mut recorded))?;
                self.is_recording = false;
                call!(cuGraphInstantiateWithFlags(&mut graph, recorded, 0))?;
                call!(cuGraphDestroy(recorded))?;
                self.graphs.push(graph);
                // Upload the graph so that its memory is taken now, and not at its first use.
                call!(cuGraphUpload(graph, stream))
            }
            Work::Replay(graph) => call!(cuGraphLaunch(self.graphs[graph], stream)),
            Work::Signal(event) => call!(cuEventRecord(event, stream)),
            Work::Follow(event) => call!(cuStreamWaitEvent(stream, event, 0)),
        }
    }

    /// Whether all its work is done. Fails if the GPU has faulted, or NCCL has.
    pub fn poll(&self) -> Result<bool, Fault> {
        // Nothing runs during a recording, and a query would end that with an error.
        if self.is_recording {
            return Ok(true);
        }
        self.communicator.iter().try_for_each(Communicator::check)?;
        call!(cuCtxSetCurrent(self.context))?;
        // SAFETY: the stream is live.
        is_done("cuStreamQuery", unsafe { sys::cuStreamQuery(self.handle) })
    }

    pub fn destroy_graphs(&mut self) -> Result<(), Fault> {
        self.graphs.drain(..).try_for_each(|graph| call!(cuGraphExecDestroy(graph)))
    }

    pub fn destroy(&mut self) -> Result<(), Fault> {
        call!(cuStreamDestroy_v2(self.handle))
    }
}
