//! Every kernel against the plain interpreter, on awkward shapes and every instruction set.

mod attention;
mod linear;
mod picks;
mod pool;
mod rig;
mod rows;
