//! The little that the back end needs of a driver, so that an emulator can stand in for it.

mod calls;
mod emulator;
mod feeder;
mod nccl;
mod nvidia;
mod nvrtc;
mod stream;

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use ir::Fault;

pub use emulator::Emulator;
pub use nvidia::Nvidia;
pub use nvrtc::Nvrtc;

use crate::module::Module;

/// A GPU, as its driver describes it.
#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    pub bytes: usize,
    pub capability: u32,
}

/// A kernel that is loaded on one device.
#[derive(Clone, Copy, Debug)]
pub struct Function(usize);

/// A CUDA graph: launches on one device, captured to be replayed.
#[derive(Clone, Copy, Debug)]
pub struct Graph(usize);

/// A CUDA event, which marks a place in one device's stream.
#[derive(Clone, Copy, Debug)]
pub struct Event(usize);

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub function: Function,
    pub grid: [u32; 3],
    pub threads: u32,
    /// The kernel's one argument.
    pub record: &'a [MaybeUninit<u8>],
}

/// One device's share in an exchange, which moves `bytes` from every device to every device.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub collective: Collective,
    pub from: u64,
    /// A buffer that gets each device's part, in the order of their ranks.
    pub to: u64,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// `from` has one part, for all devices. It may be the device's own place in `to`.
    AllGather,
    /// `from` has a part for each device.
    AllToAll,
}

/// The devices of one copy of a model, numbered from zero. Each does its work in order, but
/// keeps pace with the host and with the others only through events and waits. What is allocated
/// lives as long as the driver, or until [`Self::reset`].
///
/// The unsafe methods need every address that they reach to lie in an allocation of the device
/// in question, or in pinned memory that the host then leaves alone until it has waited.
#[expect(clippy::missing_safety_doc, reason = "one contract holds for all")]
pub trait Driver: Send {
    fn allocate(&mut self, device: usize, bytes: usize) -> Result<u64, Fault>;

    /// Zeroed host memory that every device can reach, aligned to [`ir::Region::ALIGNMENT`].
    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, Fault>;

    /// The bytes of a device that are in use, by any process.
    fn used_bytes(&mut self, device: usize) -> Result<usize, Fault>;

    /// Compiles a module, and gives its kernels in their order.
    fn load(&mut self, device: usize, module: Module) -> Result<Vec<Function>, Fault>;

    /// Prepares for [`Self::exchange`]. From then on, no device may [follow](Self::follow) another.
    fn connect(&mut self) -> Result<(), Fault>;

    unsafe fn launch(&mut self, device: usize, launch: Launch) -> Result<(), Fault>;

    unsafe fn upload(&mut self, device: usize, to: u64, from: NonNull<[u8]>) -> Result<(), Fault>;

    unsafe fn download(&mut self, device: usize, from: u64, to: NonNull<[u8]>)
    -> Result<(), Fault>;

    /// A peer-to-peer copy, queued on the receiver's stream. Each end is a device and an address.
    unsafe fn fetch(
        &mut self,
        from: (usize, u64),
        to: (usize, u64),
        bytes: usize,
    ) -> Result<(), Fault>;

    /// Every device must be given its share before any is given much more work. Either all shares
    /// are recorded, or none.
    unsafe fn exchange(&mut self, device: usize, exchange: Exchange) -> Result<(), Fault>;

    /// Until [`Self::finish_recording`], the device's launches and exchanges go into a graph
    /// instead of running.
    fn record(&mut self, device: usize) -> Result<(), Fault>;

    fn finish_recording(&mut self, device: usize) -> Result<Graph, Fault>;

    unsafe fn replay(&mut self, device: usize, graph: Graph) -> Result<(), Fault>;

    fn event(&mut self, device: usize) -> Result<Event, Fault>;

    /// Moves an event to the end of its device's work so far.
    fn signal(&mut self, event: Event) -> Result<(), Fault>;

    /// The device's later work waits until the event's present place has been reached.
    fn follow(&mut self, device: usize, event: Event) -> Result<(), Fault>;

    fn wait_for(&mut self, events: &[Event]) -> Result<(), Fault>;

    /// Blocks until every device has finished all its work.
    fn wait(&mut self) -> Result<(), Fault>;

    /// Makes a wait fail after so long. Devices that cannot hang ignore it.
    fn set_patience(&mut self, _: Duration) {}

    /// Frees all memory, graphs and events, so that another model can be loaded. The devices stay
    /// connected, and compile no module twice.
    fn reset(&mut self) -> Result<(), Fault>;
}
