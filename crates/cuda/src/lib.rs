//! The CUDA back end: packed layouts, and the sizes that they need as pure functions.

mod packing;
mod records;
mod sizes;

pub use sizes::{CudaSizes, Tables, Workspace, allowance};

/// The T4's compute capability. Older GPUs lack the matrix instructions that the kernels use.
pub const LEAST_CAPABILITY: u32 = 75;
/// From this compute capability on, the matrix instructions take bfloat16.
pub const BFLOAT16_CAPABILITY: u32 = 80;
/// Attention keeps a head in registers.
pub const LARGEST_HEAD: usize = 256;
