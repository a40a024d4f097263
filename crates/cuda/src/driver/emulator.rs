//! Pretend GPUs, which run the kernels' own source on the CPU. They are for tests, and slow.
//!
//! They are as unforgiving as they can be. Fresh memory is full of NaN, a copy that leaves its
//! device's memory is a fault, and `checks.h` watches every access of a kernel. Work is put off until
//! the host waits. Then, by turns, the devices do only what is waited for, or each gets as far ahead
//! of the next as its events allow.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use ir::{Fault, Region};
use libloading::Library;

use super::{Collective, Driver, Event, Exchange, Function, Graph, Launch, Properties};
use crate::module::{EMULATION, Module, cached};

/// If the file that this variable names exists, it is removed and the device faults.
const FAULT_FILE: &str = "EMULATED_GPU_FAULT_FILE";
/// If the file that this variable names holds a kernel's name, that kernel does nothing.
const BROKEN_FILE: &str = "EMULATED_GPU_BROKEN_FILE";
const GPU_BYTES: usize = 2 << 30;
/// The C++ compiler's options. Like NVRTC's, they leave the rounding of each operation as it is
/// written. The sanitizer calls the hooks of `checks.h`, and its own library is left out.
const OPTIONS: &str = "-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE \
                       -fno-gnu-unique -fcf-protection=none -w -shared -fPIC -fsanitize=thread \
                       --param=tsan-instrument-func-entry-exit=0 -nodefaultlibs -lm -lc -lgcc";
const HEADERS: [(&str, &str); 3] = [
    ("emulation.h", include_str!("../../kernels/emulation.h")),
    ("checks.h", include_str!("../../kernels/checks.h")),
    ("fibers.h", include_str!("../../kernels/fibers.h")),
];

/// A kernel, as `KERNEL` in `emulation.h` defines it.
type Entry =
    unsafe extern "C" fn(grid: *const u32, threads: u32, record: *const u8) -> *const c_char;

/// The modules, each compiled for a capability. They stay loaded, so that their fibers are made once.
static LIBRARIES: Mutex<Vec<((Module, u32), Library)>> = Mutex::new(Vec::new());

#[derive(Default)]
pub struct Emulator {
    /// Each allocation's device and addresses. One with no device is pinned host memory.
    allocations: Vec<(Option<usize>, Range<u64>)>,
    functions: Vec<(usize, &'static str, Entry)>,
    streams: Vec<Stream>,
    events: Vec<Place>,
    is_eager: bool,
    capability: u32,
    graphs: Vec<(usize, Vec<Work>)>,
    fault_file: Option<PathBuf>,
    broken_kernel: Option<String>,
}

/// The work of one device.
#[derive(Clone, Default)]
struct Stream {
    done: usize,
    queue: VecDeque<Work>,
    recording: Option<Vec<Work>>,
}

/// A device, and a count of its pieces of work.
type Place = (usize, usize);

#[derive(Clone)]
enum Work {
    Follow(Place),
    Exchange(usize, Exchange),
    Kernel { function: usize, grid: [u32; 3], threads: u32, record: Vec<MaybeUninit<u64>> },
    Copy { from: u64, to: u64, bytes: usize },
}

impl Emulator {
    pub fn new(devices: usize) -> Self {
        let mut emulator = Self::default();
        emulator.capability = Self::properties().capability;
        emulator.streams = vec![Stream::default(); devices];
        emulator.fault_file = env::var_os(FAULT_FILE).map(PathBuf::from);
        emulator.broken_kernel =
            env::var_os(BROKEN_FILE).and_then(|it| fs::read_to_string(it).ok());
        emulator
    }

    /// Runs the kernels as they are compiled for this compute capability.
    pub fn of_capability(mut self, capability: u32) -> Self {
        self.capability = capability;
        self
    }

    pub fn properties() -> Properties {
        let capability = crate::A10G_CAPABILITY;
        Properties { name: "emulated GPU".into(), bytes: GPU_BYTES, capability }
    }

    fn take(&mut self, device: Option<usize>, bytes: usize, fill: u8) -> Result<u64, Fault> {
        // SAFETY: the size is not zero, and the memory is written only if it was given.
        let start = unsafe {
            let memory = NonNull::new(alloc::alloc(layout(bytes)));
            let memory = memory.ok_or_else(|| Fault("out of memory".into()))?;
            memory.write_bytes(fill, bytes);
            memory.as_ptr() as u64
        };
        self.allocations.push((device, start..start + bytes as u64));
        Ok(start)
    }

    fn push(&mut self, device: usize, work: Work) {
        let stream = &mut self.streams[device];
        match &mut stream.recording {
            Some(recording) => recording.push(work),
            None => stream.queue.push_back(work),
        }
    }

    fn ends(&self) -> Vec<Place> {
        self.streams.iter().map(|stream| stream.done + stream.queue.len()).enumerate().collect()
    }

    /// Brings every other device to its next exchange, and then makes all the copies.
    fn meet(&mut self, device: usize, own: Exchange) -> Result<(), Fault> {
        let mut shares = vec![own; self.streams.len()];
        for peer in (0..shares.len()).filter(|&peer| peer != device) {
            shares[peer] = loop {
                self.streams[peer].done += 1;
                match self.streams[peer].queue.pop_front() {
                    Some(Work::Exchange(_, share))
                        if (share.collective, share.bytes) == (own.collective, own.bytes) =>
                    {
                        break share;
                    }
                    Some(Work::Exchange(..)) | None => {
                        return Err(Fault("a device has no share in an exchange".into()));
                    }
                    Some(work) => self.run(&work)?,
                }
            };
        }
        let bytes = own.bytes;
        for (sender, receiver) in
            (0..shares.len().pow(2)).map(|n| (n / shares.len(), n % shares.len()))
        {
            let part = if own.collective == Collective::AllToAll { receiver } else { 0 };
            let from = shares[sender].from + (part * bytes) as u64;
            let to = shares[receiver].to + (sender * bytes) as u64;
            self.check_copy([(Some(sender), from), (Some(receiver), to)], bytes)?;
            self.run(&Work::Copy { from, to, bytes })?;
        }
        Ok(())
    }

    /// Each of `ends` is a device, or `None` for the host, and an address.
    fn check_copy(&self, ends: [(Option<usize>, u64); 2], bytes: usize) -> Result<(), Fault> {
        for (owner, start) in ends {
            let holds = |(device, range): &(_, Range<u64>)| {
                *device == owner && range.start <= start && start + bytes as u64 <= range.end
            };
            let is_recording = owner.is_some_and(|it| self.streams[it].recording.is_some());
            if is_recording || !self.allocations.iter().any(holds) {
                return Err(Fault("a copy leaves its memory, or is made while recording".into()));
            }
        }
        Ok(())
    }

    fn copy(&mut self, ends: [(Option<usize>, u64); 2], bytes: usize) -> Result<(), Fault> {
        self.check_copy(ends, bytes)?;
        let device = ends[1].0.or(ends[0].0).expect("one end is a device");
        self.push(device, Work::Copy { from: ends[0].1, to: ends[1].1, bytes });
        Ok(())
    }

    fn reach(&mut self, places: Vec<Place>) -> Result<(), Fault> {
        if self.fault_file.as_ref().is_some_and(|file| fs::remove_file(file).is_ok()) {
            return Err(Fault(format!("a fault was injected through {FAULT_FILE}")));
        }
        self.is_eager ^= true;
        let places = if self.is_eager { self.ends() } else { places.into_iter().rev().collect() };
        places.into_iter().try_for_each(|place| self.run(&Work::Follow(place)))
    }

    fn run(&mut self, work: &Work) -> Result<(), Fault> {
        match work {
            &Work::Follow((device, count)) => {
                while self.streams[device].done < count {
                    let work = self.streams[device].queue.pop_front().expect("it was counted");
                    self.streams[device].done += 1;
                    self.run(&work)?;
                }
                Ok(())
            }
            &Work::Exchange(device, share) => self.meet(device, share),
            &Work::Copy { from, to, bytes } => {
                // SAFETY: both ends were found within allocations.
                unsafe { ptr::copy(from as *const u8, to as *mut u8, bytes) };
                Ok(())
            }
            Work::Kernel { function, grid, threads, record } => {
                let (_, name, entry) = self.functions[*function];
                // SAFETY: the record is the launcher's promise, and a fault is a static string.
                let fault = unsafe {
                    let fault = entry(grid.as_ptr(), *threads, record.as_ptr().cast());
                    (!fault.is_null()).then(|| CStr::from_ptr(fault).to_string_lossy())
                };
                fault.map_or(Ok(()), |fault| Err(Fault(format!("in the kernel {name}, {fault}"))))
            }
        }
    }
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes.max(1), Region::ALIGNMENT).expect("it is of a plan's size")
}

fn build(module: Module, capability: u32) -> Result<Library, Fault> {
    let compiler = env::var("CXX").unwrap_or_else(|_| "g++".into());
    let failed = |cause: &dyn ToString| {
        Fault(format!(
            "the emulator could not build {module} with {compiler}: {}",
            cause.to_string()
        ))
    };
    let folder = tempfile::tempdir().map_err(|error| failed(&error))?;
    let [input, output] = ["module.cpp", "module.so"].map(|name| folder.path().join(name));
    let source = format!("#define __CUDA_ARCH__ {capability}0\n{}", module.source(EMULATION));
    let code = cached(module, (&compiler, OPTIONS, env::consts::ARCH, HEADERS, &source), || {
        fs::write(&input, &source).map_err(|error| failed(&error))?;
        for (name, text) in HEADERS {
            fs::write(folder.path().join(name), text).map_err(|error| failed(&error))?;
        }
        let mut command = Command::new(&compiler);
        command.arg(&input).arg("-o").arg(&output).args(OPTIONS.split(' '));
        let ended = command.output().map_err(|error| failed(&error))?;
        fs::read(&output).map_err(|_| failed(&String::from_utf8_lossy(&ended.stderr)))
    })?;
    fs::write(&output, code).map_err(|error| failed(&error))?;
    // SAFETY: it was built from our source, which runs nothing when it is loaded.
    unsafe { Library::new(&output) }.map_err(|error| failed(&error))
}

impl Driver for Emulator {
    fn allocate(&mut self, device: usize, bytes: usize) -> Result<u64, Fault> {
        self.take(Some(device), bytes, 0xff)
    }

    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, Fault> {
        self.take(None, bytes, 0).map(|start| NonNull::new(start as *mut u8).expect("it was given"))
    }

    fn used_bytes(&mut self, device: usize) -> Result<usize, Fault> {
        let own = self.allocations.iter().filter(|(owner, _)| *owner == Some(device));
        Ok(own.map(|(_, range)| (range.end - range.start) as usize).sum())
    }

    fn load(&mut self, device: usize, module: Module) -> Result<Vec<Function>, Fault> {
        let mut libraries = LIBRARIES.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = (module, self.capability);
        if libraries.iter().all(|(built, _)| *built != wanted) {
            libraries.push((wanted, build(module, self.capability)?));
        }
        let (_, library) =
            libraries.iter().find(|(built, _)| *built == wanted).expect("it is built");
        let find = |&(name, _): &(&'static str, u32)| {
            // SAFETY: every kernel has this type, and its library is never unloaded.
            let entry = unsafe { library.get::<Entry>(name) };
            self.functions.push((device, name, *entry.map_err(|error| Fault(error.to_string()))?));
            Ok(Function(self.functions.len() - 1))
        };
        module.kernels().iter().map(find).collect()
    }

    fn connect(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    unsafe fn launch(&mut self, device: usize, launch: Launch) -> Result<(), Fault> {
        let Launch { function: Function(function), grid, threads, record: bytes } = launch;
        let (owner, name, _) = self.functions[function];
        if owner != device {
            return Err(Fault(format!("the kernel {name} was loaded on another device")));
        }
        if self.broken_kernel.as_deref() == Some(name) {
            return Ok(());
        }
        let mut record = vec![MaybeUninit::<u64>::uninit(); bytes.len().div_ceil(8)];
        // SAFETY: the copy has room for it.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), record.as_mut_ptr().cast(), bytes.len())
        };
        self.push(device, Work::Kernel { function, grid, threads, record });
        Ok(())
    }

    unsafe fn upload(&mut self, device: usize, to: u64, from: NonNull<[u8]>) -> Result<(), Fault> {
        self.copy([(None, from.as_ptr().cast::<u8>() as u64), (Some(device), to)], from.len())
    }

    unsafe fn download(
        &mut self,
        device: usize,
        from: u64,
        to: NonNull<[u8]>,
    ) -> Result<(), Fault> {
        self.copy([(Some(device), from), (None, to.as_ptr().cast::<u8>() as u64)], to.len())
    }

    unsafe fn fetch(
        &mut self,
        from: (usize, u64),
        to: (usize, u64),
        bytes: usize,
    ) -> Result<(), Fault> {
        self.copy([(Some(from.0), from.1), (Some(to.0), to.1)], bytes)
    }

    unsafe fn exchange(&mut self, device: usize, exchange: Exchange) -> Result<(), Fault> {
        self.push(device, Work::Exchange(device, exchange));
        Ok(())
    }

    fn record(&mut self, device: usize) -> Result<(), Fault> {
        self.streams[device].recording = Some(Vec::new());
        Ok(())
    }

    fn finish_recording(&mut self, device: usize) -> Result<Graph, Fault> {
        self.graphs.push((device, self.streams[device].recording.take().unwrap_or_default()));
        Ok(Graph(self.graphs.len() - 1))
    }

    unsafe fn replay(&mut self, device: usize, Graph(graph): Graph) -> Result<(), Fault> {
        let (owner, work) = &self.graphs[graph];
        if *owner != device {
            return Err(Fault("a graph was recorded on another device".into()));
        }
        self.streams[device].queue.extend(work.iter().cloned());
        Ok(())
    }

    fn event(&mut self, device: usize) -> Result<Event, Fault> {
        self.events.push((device, 0));
        Ok(Event(self.events.len() - 1))
    }

    fn signal(&mut self, Event(event): Event) -> Result<(), Fault> {
        self.events[event] = self.ends()[self.events[event].0];
        Ok(())
    }

    fn follow(&mut self, device: usize, Event(event): Event) -> Result<(), Fault> {
        self.push(device, Work::Follow(self.events[event]));
        Ok(())
    }

    fn wait_for(&mut self, events: &[Event]) -> Result<(), Fault> {
        self.reach(events.iter().map(|event| self.events[event.0]).collect())
    }

    fn wait(&mut self) -> Result<(), Fault> {
        self.reach(self.ends())
    }

    fn reset(&mut self) -> Result<(), Fault> {
        *self = Self::new(self.streams.len()).of_capability(self.capability);
        Ok(())
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        for (_, Range { start, end }) in self.allocations.drain(..) {
            // SAFETY: it was allocated with this layout, and the work that could reach it is gone.
            unsafe { alloc::dealloc(start as *mut u8, layout((end - start) as usize)) };
        }
    }
}
