//! Which values are held as the matrix instructions take them, and never as float32.
//!
//! The operation that makes such a value stages it in the value's own place, which saves a launch
//! and half the bytes. The choice depends only on the program, so no step changes a bit by it.

use ir::{Epilogue, Float, MatrixId, Op, Precision, Program, Stage, Value};

use crate::packing::{BLOCK_INPUTS, Cached, GROUP_ROWS, Packing};

#[derive(Clone, Copy, Debug)]
pub struct Held {
    /// One of the matrices that it is the input of.
    pub reader: MatrixId,
    /// Whether its rows have scales, which follow them.
    pub is_scaled: bool,
}

/// How each value of `stage` is held, if it is staged. Each has room for at least `rows` rows of
/// float32. Those that are `carried` pass between devices.
pub fn plan(
    (program, stage): (&Program, &Stage),
    precision: Precision,
    rows: usize,
    carried: &[Value],
) -> Vec<Option<Held>> {
    let mut users = vec![Vec::new(); stage.widths.len()];
    for op in &stage.ops {
        op.values().into_iter().for_each(|value| users[value.0].push(op));
    }
    let packing = |matrix| Packing::new(precision, program.matrix(matrix));
    let held = |value: Value, users: &[&Op]| {
        let (writer, readers) = users.split_first()?;
        let reader = |op: &Op| match op {
            // An adapter reads its input as float32, and so does the kernel that reorders it.
            Op::Linear(op)
                if op.input == value && op.lora.is_none() && packing(op.matrix).order == 0 =>
            {
                Some(op.matrix)
            }
            _ => None,
        };
        let first = reader(readers.first()?)?;
        let float = packing(first).input();
        let width = stage.width(value);
        // Only a norm fills the rest of the last block with zeros.
        let is_whole = width.is_multiple_of(BLOCK_INPUTS);
        let can_stage = match writer {
            Op::Norm(op) => op.output == value && !op.add,
            Op::Attention(op) => {
                op.output == value && is_whole && float == Cached::of(precision).float()
            }
            Op::Linear(op) => {
                let is_bfloat16 = [packing(op.matrix).input(), float] == [Float::Bfloat16; 2];
                op.output == value
                    && op.epilogue != Epilogue::Add
                    && !op.reduce
                    && is_whole
                    && is_bfloat16
            }
            _ => false,
        };
        let row_bytes = packing(first).staged_bytes() + size_of::<f32>();
        // Rows are padded to a whole group. If these fit, so do more in a larger place.
        let fits = (rows + GROUP_ROWS - 1) * row_bytes <= rows * width * size_of::<f32>();
        let all_agree =
            readers.iter().all(|op| reader(op).map(|it| packing(it).input()) == Some(float));
        let stays = value != stage.output && !carried.contains(&value);
        let is_scaled = float == Float::Float16 && matches!(writer, Op::Norm(_));
        (can_stage && fits && all_agree && stays).then_some(Held { reader: first, is_scaled })
    };
    users.iter().enumerate().map(|(index, users)| held(Value(index), users)).collect()
}
