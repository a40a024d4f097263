//! The decoder's last norms and products, which only rows that are picked from need.

use std::ops::Range;

use ir::{Op, Stage, Value};

pub struct Tail {
    /// The index of the tail's first operation. From there on, no operation depends on a row's
    /// token or position, nor on its sequence but through its adapter's slot.
    pub start: usize,
    /// The values that the tail, or the head, takes over from earlier operations.
    pub inputs: Vec<Value>,
}

impl Tail {
    /// The tail of the tower that has these operations.
    pub fn of(decoder: &Stage, tower: Range<usize>) -> Self {
        let ops = &decoder.ops[tower.clone()];
        let start = ops.iter().rposition(|op| !op.is_local()).map_or(0, |op| op + 1);
        let (before, after) = ops.split_at(start);
        let mut inputs: Vec<_> =
            after.iter().flat_map(Op::values).chain([decoder.output]).collect();
        inputs.sort_by_key(|value| value.0);
        inputs.dedup();
        inputs.retain(|value| before.iter().any(|op| op.values().contains(value)));
        Self { start: tower.start + start, inputs }
    }
}
