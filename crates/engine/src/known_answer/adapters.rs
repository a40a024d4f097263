//! Made-up adapters, for the miniature of a model that has slots.

use ir::{AdapterSource, Batch, LowRank, RANK_GRAIN, ReadError, Slot, Tensor, TensorSource};
use plain::RandomWeights;

/// One for each slot. The first fills its slot, and the second fills no group of ranks.
pub const ADAPTERS: [(Slot, Adapter); 2] =
    [(Slot(0), Adapter { rank: RANK_GRAIN }), (Slot(1), Adapter { rank: 5 })];

/// It changes every layer, by about half as much as the layer gives.
pub struct Adapter {
    rank: usize,
}

impl AdapterSource for Adapter {
    fn low_rank(&self, weights: &Tensor) -> Result<Option<LowRank>, ReadError> {
        let &[outputs, inputs] = &weights.shape[..] else { unreachable!("it is a matrix") };
        let rank = self.rank;
        let read = |role: &str, shape: Vec<usize>| {
            let tensor = Tensor { names: vec![format!("{}.{role}", weights.names[0])], shape };
            let mut elements = vec![0.0; tensor.elements()];
            RandomWeights::new(rank as u64).read(&tensor, 0, &mut elements).map(|()| elements)
        };
        let a = read("a", vec![rank, inputs])?;
        let b = read("b", vec![outputs, rank])?.iter().map(|weight| weight / 2.0).collect();
        Ok(Some(LowRank { rank, a, b, bias: read("bias", vec![outputs])? }))
    }
}

/// Gives the rows their slots, so that neighbours have the same adapter, another, or none.
pub fn assign_slots(batch: &mut Batch) {
    let [first, second] = ADAPTERS.map(|(slot, _)| Some(slot));
    let turns = [first, first, second, None, second];
    batch.slots = turns.into_iter().cycle().take(batch.rows()).collect();
}
