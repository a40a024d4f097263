//! The values that one product hands to the next as [tiles](crate::linear::Form::Tiles).

use ir::{Epilogue, Op, Stage};

use crate::linear::format::Geometry;
use crate::sizes::GRAIN;

/// For each of a stage's values, whether it only ever goes from one product to the very next, as
/// the hidden layer of a feed-forward network does.
pub fn handed_over(stage: &Stage, matrices: &[Geometry]) -> Vec<bool> {
    let mut other_uses = vec![0; stage.widths.len()];
    stage
        .ops
        .iter()
        .flat_map(Op::values)
        .chain([stage.output])
        .for_each(|it| other_uses[it.0] += 1);
    for pair in stage.ops.windows(2) {
        let [Op::Linear(first), Op::Linear(second)] = pair else { continue };
        let [from, to] = [first, second].map(|op| matrices[op.matrix.0]);
        if first.output == second.input
            && first.epilogue != Epilogue::Add
            && second.lora.is_none()
            && from.packing == to.packing
            && from.width.is_multiple_of(GRAIN)
            && !to.is_reordered
        {
            other_uses[first.output.0] -= 2;
        }
    }
    other_uses.into_iter().map(|uses| uses == 0).collect()
}
