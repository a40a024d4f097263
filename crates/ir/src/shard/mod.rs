//! Splitting a program over devices. Each gets a program of its own, with only the weights and
//! the cache that it needs.

mod layers;
mod tensor;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Matrix, Op, Program, Stage, Value, Vector};

/// How one replica of a model is spread over its devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    /// One device has the whole model.
    Whole,
    /// Every device runs every operation, on its share of the heads and of the inner channels.
    /// The results of each sublayer are summed over the devices, in their order.
    TensorParallel,
    /// Pipeline parallelism: each device has some of the layers, and hands the rows on to the next.
    Layers,
}

/// A program for each device. Only the last has a head.
#[derive(Clone, Debug, PartialEq)]
pub struct Shards {
    pub split: Split,
    pub programs: Vec<Program>,
    /// The subgraphs of each stage, in the order that they run.
    pub encoder: Vec<Subgraph>,
    pub decoder: Vec<Subgraph>,
}

/// Consecutive operations of a stage that run on the same devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subgraph {
    /// The operations' indices in the unsharded program.
    pub ops: Range<usize>,
    pub devices: Range<usize>,
    /// The index of the first of these operations in those devices' own programs.
    pub first: usize,
    /// The values to copy from the previous subgraph's device. A value has the same index in every
    /// program.
    pub carried: Vec<Value>,
}

impl Shards {
    pub fn whole(program: &Program) -> Self {
        Self::in_step(Split::Whole, vec![program.clone()])
    }

    /// Shards whose programs all run the same list of operations.
    fn in_step(split: Split, programs: Vec<Program>) -> Self {
        let subgraph = |stage: &Stage| Subgraph {
            ops: 0..stage.ops.len(),
            devices: 0..programs.len(),
            first: 0,
            carried: Vec::new(),
        };
        let encoder = programs[0].encoder.iter().map(subgraph).collect();
        let decoder = vec![subgraph(&programs[0].decoder)];
        Self { split, programs, encoder, decoder }
    }

    /// How many devices' results are summed: the tensor-parallel size, or 1.
    pub fn peers(&self) -> usize {
        if self.split == Split::TensorParallel { self.programs.len() } else { 1 }
    }
}

impl Stage {
    /// The lifetime of each value: from the first operation that uses it until after the last. The
    /// output outlives all operations, and an unused value's lifetime is empty.
    pub fn lives(&self) -> Vec<Range<usize>> {
        let mut lives = vec![0..0; self.widths.len()];
        let uses = self.ops.iter().map(Op::values).chain([vec![self.output]]);
        for (time, values) in uses.enumerate() {
            for value in values {
                let life = &mut lives[value.0];
                *life = if life.end == 0 { time } else { life.start }..time + 1;
            }
        }
        lives
    }
}

impl Program {
    /// Drops the weights that no operation uses.
    pub fn pruned(self) -> Self {
        assemble((&self.matrices, &self.vectors), self.encoder, self.decoder, self.head)
    }

    /// Each of its [towers](Stage::second_tower) as a program of its own.
    pub fn towers(&self) -> Vec<Self> {
        let Some(second) = self.decoder.second_tower() else { return vec![self.clone()] };
        let mut towers = vec![self.clone(); 2];
        towers[0].decoder.ops.truncate(second);
        towers[1].decoder.ops.drain(..second);
        towers.into_iter().map(Self::pruned).collect()
    }
}

/// An empty head, for every device but the last.
fn no_head() -> Stage {
    Stage { widths: vec![0], ops: Vec::new(), output: Value(0) }
}

/// Makes a program of these stages, keeping only the weights that they use.
fn assemble(
    (matrices, vectors): (&[Matrix], &[Vector]),
    mut encoder: Option<Stage>,
    mut decoder: Stage,
    mut head: Stage,
) -> Program {
    let (mut matrices, mut vectors) = (Kept::new(matrices), Kept::new(vectors));
    let stages = encoder.iter_mut().chain([&mut decoder, &mut head]);
    for operands in stages.flat_map(|stage| &mut stage.ops).map(Op::operands) {
        operands.matrices.into_iter().for_each(|id| matrices.renumber(&mut id.0));
        operands.vectors.into_iter().for_each(|id| vectors.renumber(&mut id.0));
    }
    Program { matrices: matrices.kept, vectors: vectors.kept, encoder, decoder, head }
}

/// The items of `all` that have been asked for, renumbered in the order of asking.
struct Kept<'a, T> {
    all: &'a [T],
    places: Vec<Option<usize>>,
    kept: Vec<T>,
}

impl<'a, T: Clone> Kept<'a, T> {
    fn new(all: &'a [T]) -> Self {
        Self { all, places: vec![None; all.len()], kept: Vec::new() }
    }

    fn renumber(&mut self, index: &mut usize) {
        *index = *self.places[*index].get_or_insert_with(|| {
            self.kept.push(self.all[*index].clone());
            self.kept.len() - 1
        });
    }
}
