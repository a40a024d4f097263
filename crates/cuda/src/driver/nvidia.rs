//! NVIDIA's driver, through only those calls that CUDA 11.4 to 13 all have.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use ir::Fault;

use super::feeder::Feeder;
use super::nccl::Communicator;
use super::stream::{Record, Stream, Work, call, check, is_done};
use super::{Driver, Event, Exchange, Function, Graph, Launch, Nvrtc, Properties};
use crate::module::Module;

/// The oldest supported CUDA version: that of driver 470, which SageMaker's T4 and A10G instances
/// have by default.
const LEAST_VERSION: (i32, i32) = (11, 4);
const WITHOUT_TIMING: u32 = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
/// A wait spins for so long, which sees out a step that decodes, and then naps between polls.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(100);

pub struct Nvidia {
    compiler: Nvrtc,
    gpus: Vec<Gpu>,
    pinned: Vec<*mut c_void>,
    functions: Vec<sys::CUfunction>,
    /// Each event, with the index of its device.
    events: Vec<(usize, sys::CUevent)>,
    patience: Duration,
    /// Whether a wait has failed. Any further call might then block for ever.
    has_failed: Cell<bool>,
}

struct Gpu {
    number: c_int,
    device: sys::CUdevice,
    capability: u32,
    context: sys::CUcontext,
    feeder: Feeder,
    graphs: usize,
    allocations: Vec<u64>,
    modules: Vec<(Module, sys::CUmodule)>,
}

// SAFETY: the handles belong to no thread, and each call first makes its context current.
unsafe impl Send for Nvidia {}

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

    /// The driver's version of CUDA.
    fn version() -> Result<(i32, i32), Fault> {
        let mut number = 0;
        call!(cuDriverGetVersion(&mut number)).map(|()| (number / 1000, number % 1000 / 10))
    }

    /// The compiler for this driver, once [`Self::list`] has found a GPU.
    pub fn compiler() -> Result<Nvrtc, Fault> {
        let version @ (major, minor) = Self::version()?;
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
            let number = number as c_int;
            call!(cuDeviceGet(&mut device, number))?;
            // NCCL works in the primary context.
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            let feeder = Feeder::new(Stream::new(context)?);
            let (graphs, allocations, modules) = Default::default();
            Ok(Gpu { number, device, capability, context, feeder, graphs, allocations, modules })
        };
        let gpus = numbers.iter().map(open).collect::<Result<_, Fault>>()?;
        let (pinned, functions, events, has_failed) = Default::default();
        let patience = Duration::MAX;
        let opened = Self { compiler, gpus, pinned, functions, events, patience, has_failed };
        opened.enable_peer_access().map(|()| opened)
    }

    /// Lets the GPUs copy directly wherever they can, and not through the host.
    fn enable_peer_access(&self) -> Result<(), Fault> {
        for (device, gpu) in self.gpus.iter().enumerate() {
            self.enter(device)?;
            for peer in self.gpus.iter().filter(|peer| peer.number != gpu.number) {
                let mut is_linked = 0;
                call!(cuDeviceCanAccessPeer(&mut is_linked, gpu.device, peer.device))?;
                // It fails if access was enabled before, or to too many. Copies work all the same.
                if is_linked != 0
                    && let Err(fault) = call!(cuCtxEnablePeerAccess(peer.context, 0))
                {
                    tracing::debug!("from GPU {} to GPU {}, {fault}", gpu.number, peer.number);
                }
            }
        }
        Ok(())
    }

    fn enter(&self, device: usize) -> Result<(), Fault> {
        call!(cuCtxSetCurrent(self.gpus[device].context))
    }

    /// Makes a device current, and loads a module there unless it has it.
    fn module(&mut self, device: usize, module: Module) -> Result<sys::CUmodule, Fault> {
        self.enter(device)?;
        let gpu = &mut self.gpus[device];
        if let Some(&(_, loaded)) = gpu.modules.iter().find(|(known, _)| *known == module) {
            return Ok(loaded);
        }
        let code = self.compiler.machine_code(module, gpu.capability)?;
        let mut loaded = null_mut();
        call!(cuModuleLoadData(&mut loaded, code.as_ptr().cast()))?;
        gpu.modules.push((module, loaded));
        Ok(loaded)
    }

    fn feed(&mut self, device: usize, work: Work) -> Result<(), Fault> {
        if !self.gpus[device].feeder.has_room() {
            self.until(|_| Ok(self.gpus[device].feeder.has_room()))?;
        }
        self.gpus[device].feeder.feed(work)
    }

    /// Polls every device until `is_over`, which is told whether they have done all their work. To
    /// block on one of them instead would be to hang, if it waits for a peer that has faulted.
    fn until(&self, is_over: impl Fn(bool) -> Result<bool, Fault>) -> Result<(), Fault> {
        let waited = self.poll_until(is_over);
        self.has_failed.set(self.has_failed.get() || waited.is_err());
        waited
    }

    fn poll_until(&self, is_over: impl Fn(bool) -> Result<bool, Fault>) -> Result<(), Fault> {
        let mut since = Instant::now();
        let mut backlog = self.backlog();
        loop {
            // The time is read first, so that work that ends while we are suspended is not late.
            let waited = since.elapsed();
            let are_idle =
                self.gpus.iter().try_fold(true, |all, gpu| Ok(gpu.feeder.poll()? && all));
            if is_over(are_idle?)? {
                return Ok(());
            } else if self.backlog() < backlog {
                (since, backlog) = (Instant::now(), self.backlog());
            } else if waited > self.patience {
                return Err(Fault(format!(
                    "a GPU hung: its work was not done in {:.0?}; if it is only slow, raise \
                     --step-timeout",
                    self.patience
                )));
            }
            if waited < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
        }
    }

    fn backlog(&self) -> usize {
        self.gpus.iter().map(|gpu| gpu.feeder.backlog()).sum()
    }

    fn close(&mut self) -> Result<(), Fault> {
        self.reset()?;
        // One may wait for the others, so each is closed on a thread of its own.
        thread::scope(|scope| {
            for end in self.gpus.iter().filter_map(|gpu| gpu.feeder.stream().communicator.take()) {
                scope.spawn(|| end.close());
            }
        });
        for gpu in &self.gpus {
            call!(cuCtxSetCurrent(gpu.context))?;
            // NCCL keeps the context alive, so releasing it would not free these.
            gpu.modules.iter().try_for_each(|&(_, module)| call!(cuModuleUnload(module)))?;
            gpu.feeder.stream().destroy()?;
            call!(cuDevicePrimaryCtxRelease_v2(gpu.device))?;
        }
        Ok(())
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
        self.wait()?;
        self.enter(device)?;
        call!(cuMemGetInfo_v2(&mut free, &mut total)).map(|()| total - free)
    }

    fn load(&mut self, device: usize, module: Module) -> Result<Vec<Function>, Fault> {
        let loaded = self.module(device, module)?;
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
        if self.gpus[0].feeder.stream().communicator.is_some() {
            return Ok(());
        }
        let numbers: Vec<_> = self.gpus.iter().map(|gpu| gpu.number).collect();
        let (cuda, _) = Self::version()?;
        // It has a thread, so that it can be given up on.
        let connecting = thread::spawn(move || Communicator::connect(&numbers, cuda));
        self.until(|_| Ok(connecting.is_finished()))?;
        let communicators = connecting.join().expect("connecting does not panic")?;
        self.gpus.iter_mut().zip(communicators).try_for_each(|(gpu, communicator)| {
            gpu.feeder.stream().communicator = Some(communicator);
            gpu.feeder.start_thread()
        })
    }

    unsafe fn launch(&mut self, device: usize, launch: Launch) -> Result<(), Fault> {
        let Launch { function, grid, threads, record } = launch;
        let function = self.functions[function.0];
        self.feed(device, Work::Launch { function, grid, threads, record: Record::new(record) })
    }

    unsafe fn upload(&mut self, device: usize, to: u64, from: NonNull<[u8]>) -> Result<(), Fault> {
        self.feed(device, Work::Upload { to, from })
    }

    unsafe fn download(
        &mut self,
        device: usize,
        from: u64,
        to: NonNull<[u8]>,
    ) -> Result<(), Fault> {
        self.feed(device, Work::Download { from, to })
    }

    unsafe fn fetch(
        &mut self,
        (sender, from): (usize, u64),
        (receiver, to): (usize, u64),
        bytes: usize,
    ) -> Result<(), Fault> {
        self.feed(receiver, Work::Fetch { sender: self.gpus[sender].context, from, to, bytes })
    }

    unsafe fn exchange(&mut self, device: usize, exchange: Exchange) -> Result<(), Fault> {
        self.feed(device, Work::Exchange(exchange))
    }

    fn record(&mut self, device: usize) -> Result<(), Fault> {
        self.feed(device, Work::Record)
    }

    fn finish_recording(&mut self, device: usize) -> Result<Graph, Fault> {
        self.feed(device, Work::FinishRecording)?;
        self.gpus[device].graphs += 1;
        Ok(Graph(self.gpus[device].graphs - 1))
    }

    unsafe fn replay(&mut self, device: usize, graph: Graph) -> Result<(), Fault> {
        self.feed(device, Work::Replay(graph.0))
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
        self.feed(device, Work::Signal(event))
    }

    fn follow(&mut self, device: usize, event: Event) -> Result<(), Fault> {
        self.feed(device, Work::Follow(self.events[event.0].1))
    }

    fn wait_for(&mut self, events: &[Event]) -> Result<(), Fault> {
        events.iter().try_for_each(|event| {
            let (device, event) = self.events[event.0];
            // Until the device's thread has moved the event, it marks an earlier step.
            let is_moved = || self.gpus[device].feeder.backlog() == 0;
            // SAFETY: the event is live.
            let is_reached = || is_done("cuEventQuery", unsafe { sys::cuEventQuery(event) });
            self.until(|_| Ok(is_moved() && is_reached()?))
        })
    }

    fn wait(&mut self) -> Result<(), Fault> {
        self.until(Ok)
    }

    fn set_patience(&mut self, patience: Duration) {
        self.patience = patience;
    }

    fn reset(&mut self) -> Result<(), Fault> {
        self.wait()?;
        self.functions.clear();
        self.events.drain(..).try_for_each(|(_, event)| call!(cuEventDestroy_v2(event)))?;
        self.pinned.drain(..).try_for_each(|memory| call!(cuMemFreeHost(memory)))?;
        // NCCL may have lent any GPU's buffers to its peers, for as long as the graphs live.
        self.gpus.iter().try_for_each(|gpu| gpu.feeder.stream().destroy_graphs())?;
        self.gpus.iter_mut().try_for_each(|gpu| {
            gpu.graphs = 0;
            call!(cuCtxSetCurrent(gpu.context))?;
            gpu.allocations.drain(..).try_for_each(|address| call!(cuMemFree_v2(address)))
        })
    }
}

/// After a failure nothing is freed, since that may hang. The process is about to end anyway.
impl Drop for Nvidia {
    fn drop(&mut self) {
        if !self.has_failed.get() {
            drop(self.close());
        }
    }
}
