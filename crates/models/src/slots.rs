//! Gives a program's linear layers slots for adapters.

use ir::{Lora, Op, Program, RANK_GRAIN, Value};
use serde::{Deserialize, Serialize};

use crate::Purpose;

/// The room for adapters that are served beside their base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots {
    /// How many adapters one step can have.
    pub count: usize,
    pub rank: usize,
    /// The most labels of an adapter's own classifier. The program gives this many logits.
    pub labels: usize,
}

impl Slots {
    pub(crate) fn add_to(self, program: &mut Program, purpose: Purpose) {
        let Program { matrices, encoder, decoder, head, .. } = program;
        // The projection to the vocabulary has no slots: PEFT saves that whole table with its LoRA.
        let has_table = matches!(
            purpose,
            Purpose::Generation | Purpose::Masks | Purpose::Sparse | Purpose::Verdicts
        );
        let stages = encoder.iter_mut().chain([decoder]).map(|stage| (stage, false));
        for (stage, is_head) in stages.chain([(head, true)]) {
            let count = stage.ops.len() - usize::from(is_head && has_table);
            for op in &mut stage.ops[..count] {
                let Op::Linear(op) = op else { continue };
                let matrix = &matrices[op.matrix.0];
                // An adapter may bring its own head, whose difference from the base's has full rank.
                let full = if is_head && !has_table { matrix.outputs() } else { 0 };
                let rank = self.rank.max(full).next_multiple_of(RANK_GRAIN);
                let [shrunk, addend] = [0, 1].map(|index| Value(stage.widths.len() + index));
                stage.widths.extend([matrix.sections.len() * rank, matrix.outputs()]);
                op.lora = Some(Lora { slots: self.count, rank, shrunk, addend });
            }
        }
    }
}
