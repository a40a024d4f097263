//! Sizes for people to read.

use std::fmt;

pub const MB: usize = 1_000_000;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// A size that displays in whole MiB, rounded up, or from 2 GiB upwards in tenths of a GiB.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 2 * GIB {
            f.pad(&format!("{} MiB", self.0.div_ceil(MIB)))
        } else {
            f.pad(&format!("{:.1} GiB", self.0 as f64 / GIB as f64))
        }
    }
}
