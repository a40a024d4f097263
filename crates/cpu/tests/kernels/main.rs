//! Every kernel against the plain interpreter, on awkward shapes and every instruction set.
//!
//! These are not unit tests, which would compile all the optimized kernels a second time.

mod attention;
mod linear;
mod lora;
mod picks;
mod rig;
mod rows;
