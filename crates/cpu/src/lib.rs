//! The CPU back end: threaded kernels on packed weights, chosen for the processor at run time.
//!
//! A row's arithmetic never depends on its batch or on the threads. Each sum is made by one
//! thread in a fixed order, whatever the shape of the tile that it happens to be in.
#![expect(unsafe_code, reason = "vector instructions, and buffers that threads share")]

mod attention;
mod backend;
mod cache;
mod disjoint;
mod experts;
mod handover;
mod isa;
mod linear;
mod lora;
mod machine;
mod pick;
mod pool;
mod recurrent;
mod rows;
mod simd;
mod sizes;
mod split;
mod tail;
mod workers;

pub use backend::{Cpu, LoadError, Setup};
pub use isa::Isa;
pub use sizes::CpuSizes;
