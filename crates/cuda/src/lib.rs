//! The CUDA back end. It builds without CUDA: the driver is loaded and the kernels are compiled
//! at run time, for a GPU by NVRTC or for the [`Emulator`] by the system's C++ compiler.
//!
//! A row's arithmetic never depends on its batch. Each sum has one order, whichever kernel makes
//! it, and no scale spans two rows.
#![expect(unsafe_code, reason = "calls to the driver, and memory that a device shares")]

pub mod allowance;
mod backend;
mod device;
mod driver;
mod exchange;
mod load;
mod lora;
mod module;
mod ops;
mod packing;
mod patience;
mod records;
mod replica;
mod sizes;
mod staging;
mod step;
#[cfg(test)]
mod tests;
mod tiles;
mod timing;

pub use backend::{Cuda, Setup};
pub use driver::{Driver, Emulator, Nvidia, Nvrtc, Properties};
pub use exchange::exchanged_bytes;
pub use load::LoadError;
pub use module::Module;
pub use sizes::CudaSizes;
pub use timing::{Ceilings, Timing};

/// The T4's compute capability. Older GPUs lack the matrix instructions that the kernels use.
pub const LEAST_CAPABILITY: u32 = 75;
/// From this compute capability on, the matrix instructions take bfloat16.
pub const BFLOAT16_CAPABILITY: u32 = 80;
/// A recent GPU that has no NVLink.
pub const A10G_CAPABILITY: u32 = 86;
/// Attention keeps a head in registers.
pub const LARGEST_HEAD: usize = 256;
