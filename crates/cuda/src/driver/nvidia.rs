//! NVIDIA's driver, through only those calls that CUDA 11.4 to 13 all have.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::thread;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use ir::Fault;

use super::nccl::Nccl;
use super::{Driver, Event, Function, Graph, Launch, Nvrtc, Properties};
use crate::module::Module;

/// The oldest supported CUDA version: that of driver 470, which SageMaker's T4 and A10G instances
/// have by default.
const LEAST_VERSION: (i32, i32) = (11, 4);
const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
const WITHOUT_TIMING: u32 = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;

pub struct Nvidia {
    compiler: Nvrtc,
    gpus: Vec<Gpu>,
    pinned: Vec<*mut c_void>,
    functions: Vec<sys::CUfunction>,
    graphs: Vec<sys::CUgraphExec>,
    /// Each event, with the index of its device.
    events: Vec<(usize, sys::CUevent)>,
    nccl: Option<Nccl>,
}

struct Gpu {
    number: c_int,
    device: sys::CUdevice,
    capability: u32,
    context: sys::CUcontext,
    stream: sys::CUstream,
    allocations: Vec<u64>,
    modules: Vec<sys::CUmodule>,
}

// SAFETY: the handles belong to no thread, and each call first makes its context current.
unsafe impl Send for Nvidia {}

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the driver is loaded. Handles came from it, results go to live locals, and
        // device addresses are the caller's promise.
        check(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

fn check(call: &str, result: CUresult) -> Result<(), Fault> {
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

fn is_done(query: &str, result: CUresult) -> Result<bool, Fault> {
    match result {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        result => check(query, result).map(|()| true),
    }
}

impl Nvidia {
    /// The GPUs that this process may use. It makes no context, and so takes none of their memory.
    pub fn list() -> Result<Vec<Properties>, Fault> {
        // SAFETY: this only loads NVIDIA's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Fault(
                "NVIDIA's driver (libcuda.so.1) was not found; install it, or start the \
                 container with --gpus all"
                    .into(),
            ));
        }
        // SAFETY: the driver is loaded.
        match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(Vec::new()),
            result => check("cuInit", result)?,
        }
        let mut count = 0;
        call!(cuDeviceGetCount(&mut count))?;
        let describe = |number| {
            let mut device = 0;
            let mut bytes = 0;
            let mut name = [0u8; 256];
            let [mut major, mut minor] = [0; 2];
            call!(cuDeviceGet(&mut device, number))?;
            call!(cuDeviceTotalMem_v2(&mut bytes, device))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            for (value, attribute) in [
                (&mut major, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                call!(cuDeviceGetAttribute(value, attribute, device))?;
            }
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
            Ok(Properties { name: name.into(), bytes, capability: (10 * major + minor) as u32 })
        };
        (0..count).map(describe).collect()
    }

    /// The compiler for this driver, once [`Self::list`] has found a GPU.
    pub fn compiler() -> Result<Nvrtc, Fault> {
        let mut number = 0;
        call!(cuDriverGetVersion(&mut number))?;
        let version @ (major, minor) = (number / 1000, number % 1000 / 10);
        if version < LEAST_VERSION {
            return Err(Fault(format!(
                "NVIDIA's driver is for CUDA {major}.{minor}; install driver 470 or later"
            )));
        }
        Nvrtc::load(Some(major))
    }

    /// Opens the GPUs that have these indices in [`Self::list`].
    pub fn open(numbers: &[usize]) -> Result<Self, Fault> {
        let listed = Self::list()?;
        let compiler = Self::compiler()?;
        let open = |&number: &usize| {
            let gone = || Fault(format!("the driver does not list GPU {number}"));
            let capability = listed.get(number).ok_or_else(gone)?.capability;
            let mut device = 0;
            let mut context = null_mut();
            let mut stream = null_mut();
            let number = number as c_int;
            call!(cuDeviceGet(&mut device, number))?;
            // NCCL works in the primary context.
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxSetCurrent(context))?;
            call!(cuStreamCreate(&mut stream, NON_BLOCKING))?;
            let (allocations, modules) = Default::default();
            Ok(Gpu { number, device, capability, context, stream, allocations, modules })
        };
        let gpus = numbers.iter().map(open).collect::<Result<_, Fault>>()?;
        let (pinned, functions, graphs, events, nccl) = Default::default();
        Ok(Self { compiler, gpus, pinned, functions, graphs, events, nccl })
    }

    /// Makes a device current, and gives its stream.
    fn enter(&self, device: usize) -> Result<sys::CUstream, Fault> {
        let gpu = &self.gpus[device];
        call!(cuCtxSetCurrent(gpu.context)).map(|()| gpu.stream)
    }

    /// Whether all devices have done all their work. To block on one of them instead would be to
    /// hang, if it waits in a gather for another that has faulted.
    fn poll(&self) -> Result<bool, Fault> {
        (0..self.gpus.len()).try_fold(true, |all, device| {
            let stream = self.enter(device)?;
            // SAFETY: the stream is live.
            Ok(is_done("cuStreamQuery", unsafe { sys::cuStreamQuery(stream) })? && all)
        })
    }
}

impl Driver for Nvidia {
    fn allocate(&mut self, device: usize, bytes: usize) -> Result<u64, Fault> {
        let mut address = 0;
        self.enter(device)?;
        call!(cuMemAlloc_v2(&mut address, bytes))?;
        self.gpus[device].allocations.push(address);
        Ok(address)
    }

    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, Fault> {
        let mut memory = null_mut();
        self.enter(0)?;
        call!(cuMemHostAlloc(&mut memory, bytes, sys::CU_MEMHOSTALLOC_PORTABLE))?;
        self.pinned.push(memory);
        let memory = NonNull::new(memory.cast::<u8>()).expect("the allocation succeeded");
        // SAFETY: it is ours, and of that size.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(memory)
    }

    fn used_bytes(&mut self, device: usize) -> Result<usize, Fault> {
        let mut free = 0;
        let mut total = 0;
        self.enter(device)?;
        call!(cuMemGetInfo_v2(&mut free, &mut total)).map(|()| total - free)
    }

    fn load(&mut self, device: usize, module: Module) -> Result<Vec<Function>, Fault> {
        let code = self.compiler.machine_code(module, self.gpus[device].capability)?;
        let mut loaded = null_mut();
        self.enter(device)?;
        call!(cuModuleLoadData(&mut loaded, code.as_ptr().cast()))?;
        self.gpus[device].modules.push(loaded);
        let find = |&(name, _): &(&str, u32)| {
            let name = CString::new(name).expect("it is a name");
            let mut function = null_mut();
            call!(cuModuleGetFunction(&mut function, loaded, name.as_ptr()))?;
            self.functions.push(function);
            Ok(Function(self.functions.len() - 1))
        };
        module.kernels().iter().map(find).collect()
    }

    fn connect(&mut self) -> Result<(), Fault> {
        let numbers: Vec<_> = self.gpus.iter().map(|gpu| gpu.number).collect();
        self.nccl = Some(Nccl::connect(&numbers)?);
        Ok(())
    }

    unsafe fn launch(&mut self, device: usize, launch: Launch) -> Result<(), Fault> {
        let Launch { function, grid: [x, y, z], threads, record } = launch;
        let function = self.functions[function.0];
        let stream = self.enter(device)?;
        let mut record = record.as_ptr().cast_mut().cast::<c_void>();
        call!(cuLaunchKernel(function, x, y, z, threads, 1, 1, 0, stream, &mut record, null_mut()))
    }

    unsafe fn upload(&mut self, device: usize, to: u64, from: NonNull<[u8]>) -> Result<(), Fault> {
        let stream = self.enter(device)?;
        call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream))
    }

    unsafe fn download(
        &mut self,
        device: usize,
        from: u64,
        to: NonNull<[u8]>,
    ) -> Result<(), Fault> {
        let stream = self.enter(device)?;
        call!(cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from, to.len(), stream))
    }

    unsafe fn fetch(
        &mut self,
        from: (usize, u64),
        to: (usize, u64),
        bytes: usize,
    ) -> Result<(), Fault> {
        let sender = &self.gpus[from.0];
        let receiver = &self.gpus[to.0];
        let stream = self.enter(to.0)?;
        call!(cuMemcpyPeerAsync(to.1, receiver.context, from.1, sender.context, bytes, stream))
    }

    unsafe fn gather(&mut self, buffers: &[u64], bytes: usize) -> Result<(), Fault> {
        let ends = self.gpus.iter().zip(buffers).map(|(gpu, &buffer)| (gpu.stream, buffer));
        // SAFETY: the buffers are the caller's promise.
        unsafe { self.nccl.as_ref().expect("it was connected").gather(ends, bytes) }
    }

    fn record(&mut self, device: usize) -> Result<(), Fault> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let stream = self.enter(device)?;
        call!(cuStreamBeginCapture_v2(stream, mode))
    }

    fn finish_recording(&mut self, device: usize) -> Result<Graph, Fault> {
        let stream = self.enter(device)?;
        let mut recorded = null_mut();
        let mut graph = null_mut();
        call!(cuStreamEndCapture(stream, &mut recorded))?;
        call!(cuGraphInstantiateWithFlags(&mut graph, recorded, 0))?;
        call!(cuGraphDestroy(recorded))?;
        self.graphs.push(graph);
        // Upload the graph so that its memory is taken now, and not at its first use.
        call!(cuGraphUpload(graph, stream)).map(|()| Graph(self.graphs.len() - 1))
    }

    unsafe fn replay(&mut self, device: usize, graph: Graph) -> Result<(), Fault> {
        let stream = self.enter(device)?;
        call!(cuGraphLaunch(self.graphs[graph.0], stream))
    }

    fn event(&mut self, device: usize) -> Result<Event, Fault> {
        let mut event = null_mut();
        self.enter(device)?;
        call!(cuEventCreate(&mut event, WITHOUT_TIMING))?;
        self.events.push((device, event));
        Ok(Event(self.events.len() - 1))
    }

    fn signal(&mut self, event: Event) -> Result<(), Fault> {
        let (device, event) = self.events[event.0];
        let stream = self.enter(device)?;
        call!(cuEventRecord(event, stream))
    }

    fn follow(&mut self, device: usize, event: Event) -> Result<(), Fault> {
        let stream = self.enter(device)?;
        call!(cuStreamWaitEvent(stream, self.events[event.0].1, 0))
    }

    fn wait_for(&mut self, events: &[Event]) -> Result<(), Fault> {
        for event in events {
            // SAFETY: the event is live.
            while !is_done("cuEventQuery", unsafe { sys::cuEventQuery(self.events[event.0].1) })? {
                self.poll()?;
                thread::yield_now();
            }
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<(), Fault> {
        while !self.poll()? {
            thread::yield_now();
        }
        Ok(())
    }
}

/// Errors are ignored: after a fault every call fails, and the process is about to end anyway.
impl Drop for Nvidia {
    fn drop(&mut self) {
        self.nccl = None;
        let _ = self.wait();
        self.graphs.iter().for_each(|&graph| drop(call!(cuGraphExecDestroy(graph))));
        self.events.iter().for_each(|&(_, event)| drop(call!(cuEventDestroy_v2(event))));
        self.pinned.iter().for_each(|&memory| drop(call!(cuMemFreeHost(memory))));
        for (device, gpu) in self.gpus.iter().enumerate() {
            let _ = self.enter(device);
            gpu.allocations.iter().for_each(|&address| drop(call!(cuMemFree_v2(address))));
            // NCCL keeps the context alive, so releasing it would not free these.
            gpu.modules.iter().for_each(|&module| drop(call!(cuModuleUnload(module))));
            let _ = call!(cuStreamDestroy_v2(gpu.stream));
            let _ = call!(cuDevicePrimaryCtxRelease_v2(gpu.device));
        }
    }
}
