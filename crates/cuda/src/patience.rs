//! How long a replica's GPUs may take before they count as hung.
//!
//! The host polls them, so to the engine's watchdog a GPU that has hung looks like one at work.

use std::time::Duration;

use ir::{Batch, Memory, Op, Program, Shards, Split, Stage, Step};

/// Loading includes NCCL's search for its links, and may include a driver's compiling of NCCL.
const LOADING: Duration = Duration::from_secs(300);
/// What any step may take, even on a GPU that it shares.
const LEAST: Duration = Duration::from_secs(10);
/// Operations a second that any GPU passes: a fortieth of a T4's peak without its tensor cores.
const SLOWEST_RATE: f64 = 2e11;

pub struct Patience {
    /// The user's own limit, which replaces ours.
    timeout: Option<Duration>,
    encoder: Cost,
    /// It includes the head, as if every row were picked from.
    decoder: Cost,
}

/// The arithmetic of one row: in its products, and for each key that it attends to.
#[derive(Default)]
struct Cost {
    products: usize,
    own_key: usize,
    source_key: usize,
}

impl Cost {
    fn add(&mut self, program: &Program, stage: &Stage) {
        for op in &stage.ops {
            let products = op.products(program).into_iter();
            self.products += products
                .map(|(id, share)| (2.0 * share * program.matrix(id).weights() as f64) as usize)
                .sum::<usize>();
            if let Op::Attention(op) = op {
                let is_own = op.memory == Memory::Own;
                let key = if is_own { &mut self.own_key } else { &mut self.source_key };
                *key += 4 * op.heads.query * op.heads.size;
            }
        }
    }

    fn of(&self, batch: &Batch) -> f64 {
        let keys = |memory| -> f64 {
            batch.spans(memory).iter().map(|span| (span.rows.len() * span.length) as f64).sum()
        };
        batch.rows() as f64 * self.products as f64
            + keys(Memory::Own) * self.own_key as f64
            + keys(Memory::Source) * self.source_key as f64
    }
}

impl Patience {
    pub fn new(shards: &Shards, timeout: Option<Duration>) -> Self {
        let mut patience = Self { timeout, encoder: Cost::default(), decoder: Cost::default() };
        // Peers work at the same time, and the last of them has the head too.
        let in_turn = if shards.split == Split::Layers { shards.programs.len() } else { 1 };
        for program in shards.programs.iter().rev().take(in_turn) {
            program.encoder.iter().for_each(|stage| patience.encoder.add(program, stage));
            patience.decoder.add(program, &program.decoder);
            patience.decoder.add(program, &program.head);
        }
        patience
    }

    /// An upper bound on a step's multiplications and additions.
    pub fn operations(&self, step: &Step) -> f64 {
        self.encoder.of(&step.encoder) + self.decoder.of(&step.decoder)
    }

    pub fn for_loading(&self) -> Duration {
        self.timeout.unwrap_or(LOADING)
    }

    /// The limit while the steps in flight have so many `operations` between them.
    pub fn for_steps(&self, operations: f64) -> Duration {
        self.timeout.unwrap_or_else(|| LEAST + Duration::from_secs_f64(operations / SLOWEST_RATE))
    }
}
