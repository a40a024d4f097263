//! What every kernel runs on.

use crate::disjoint::Disjoint;
use crate::isa::Isa;
use crate::pool::{Pool, Tasks};

/// The threads, their instruction set, and the scratch that they divide between them.
pub struct Workers<'a> {
    pub isa: Isa,
    pub pool: &'a mut Pool,
    pub scratch: &'a mut [u8],
}

impl Workers<'_> {
    /// See [`Pool::run`].
    pub fn run(&mut self, count: usize, work: impl Fn(Tasks, &mut [u8]) + Sync) {
        self.pool.run(count, self.scratch, work);
    }

    /// Calls `work` on each piece of `items` that is `size` long, the last one perhaps shorter.
    pub fn for_chunks<T: Send>(
        &mut self,
        items: &mut [T],
        size: usize,
        work: impl Fn(usize, &mut [T], &mut [u8]) + Sync,
    ) {
        let length = items.len();
        let items = Disjoint::new(items);
        self.run(length.div_ceil(size), |tasks, scratch| {
            for task in tasks {
                // SAFETY: each task is given out once, and has its own piece.
                let chunk = unsafe { items.part(task * size, size.min(length - task * size)) };
                work(task, chunk, scratch);
            }
        });
    }
}
