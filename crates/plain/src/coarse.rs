//! Weights on which one tight tolerance holds for every precision.

use ir::{ReadError, Tensor, TensorSource};

use crate::RandomWeights;

/// As in the largest T5 models, the weights are within float16's range but the activations are not.
const T5_FACTORS: [(&str, f32); 6] = [
    (".wi.weight", 1.5e5),
    (".wi_1.weight", 1.5e5),
    (".wo.weight", 1e-3),
    (".o.weight", 150.0),
    ("shared.weight", 150.0),
    // T5 does not scale its scores.
    (".q.weight", 0.25),
];

/// Random weights that every format holds almost exactly. Each is zero, or plus or minus a size
/// that varies with its channel and its group.
pub struct CoarseWeights;

impl TensorSource for CoarseWeights {
    fn contains(&self, _: &Tensor) -> bool {
        true
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        RandomWeights::new(1).read(tensor, start, out)?;
        let name = &tensor.names[0];
        let &[.., _, columns] = &tensor.shape[..] else { return Ok(()) };
        let usual = (1.0 / columns as f32).sqrt();
        let t5 = T5_FACTORS.iter().find(|(ending, _)| name.ends_with(ending));
        // BART has a `shared` too.
        let t5 = t5.filter(|_| !name.starts_with("model."));
        let size = usual * t5.map_or(1.0, |&(_, factor)| factor);
        // GPT-2's channels are its tensors' columns.
        let is_transposed = name.contains(".c_");
        for (weight, index) in out.iter_mut().zip(start..) {
            let (row, column) = (index / columns, index % columns);
            let (channel, input) = match tensor.shape[..] {
                // Stacked experts are saved either way round, so each has one size.
                [_, rows, _] => (row / rows, 0),
                _ if is_transposed => (column, row),
                _ => (row, column),
            };
            let factor =
                [1.0, 1.25, 1.5][channel % 3] * [1.0, 4.0 / 7.0][(channel + input / 64) % 2];
            *weight =
                if weight.abs() < 0.5 * usual { 0.0 } else { (size * factor).copysign(*weight) };
        }
        Ok(())
    }
}
