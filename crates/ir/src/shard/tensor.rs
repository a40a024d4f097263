//! Tensor parallelism (Shoeybi et al., 2019). A sublayer's first matrix is split by its outputs
//! (column parallel) and its last by its inputs (row parallel), so the devices sum their results
//! once in each sublayer.

use std::ops::Range;

use super::{Shards, Split, assemble, no_head};
use crate::{Bias, Epilogue, Heads, Linear, Matrix, Op, Piece, Program, Stage, Vector, VectorId};

impl Shards {
    /// Splits a program over `devices`. Returns `None` unless the attention heads divide evenly
    /// among them.
    pub fn tensor_parallel(whole: &Program, devices: usize) -> Option<Self> {
        let program = |rank| {
            let (matrices, vectors) = (whole.matrices.clone(), whole.vectors.clone());
            let mut share = Share { whole, rank, devices, matrices, vectors };
            let encoder = match &whole.encoder {
                Some(stage) => Some(share.stage(stage)?),
                None => None,
            };
            let decoder = share.stage(&whole.decoder)?;
            let head = if rank + 1 == devices { whole.head.clone() } else { no_head() };
            Some(assemble((&share.matrices, &share.vectors), encoder, decoder, head))
        };
        let programs = (0..devices).map(program).collect::<Option<_>>()?;
        Some(Self::in_step(Split::TensorParallel, programs))
    }
}

/// One device's weights, which start whole and are cut as their operations are met.
struct Share<'a> {
    whole: &'a Program,
    rank: usize,
    devices: usize,
    matrices: Vec<Matrix>,
    vectors: Vec<Vector>,
}

impl Share<'_> {
    /// This device's part of `count` things. With fewer things than devices, each is replicated on
    /// several.
    fn part(&self, count: usize) -> Range<usize> {
        let start = self.rank * count / self.devices;
        start..((self.rank + 1) * count / self.devices).max(start + 1)
    }

    fn heads(&self, Heads { query, key_value, size }: Heads) -> Option<Heads> {
        let divides = query.is_multiple_of(self.devices)
            && (key_value.is_multiple_of(self.devices) || self.devices.is_multiple_of(key_value));
        let (query, key_value) = (self.part(query).len(), self.part(key_value).len());
        divides.then_some(Heads { query, key_value, size })
    }

    fn stage(&mut self, whole: &Stage) -> Option<Stage> {
        let mut stage = whole.clone();
        // The heads that each value holds, and the columns that this device has of it.
        let mut heads = vec![None; whole.widths.len()];
        let mut columns = vec![None; whole.widths.len()];
        for op in &whole.ops {
            match op {
                Op::Store(op) => heads[op.input.0] = Some(op.heads),
                Op::Attention(op) => heads[op.query.0] = Some(op.heads),
                _ => {}
            }
        }
        for op in &mut stage.ops {
            match op {
                Op::Embed(_) | Op::Angles { .. } => {}
                Op::Norm(op) if columns[op.input.0].is_some() => return None,
                Op::Norm(_) => {}
                Op::Linear(op) if op.epilogue == Epilogue::Add => {
                    self.share_inputs(op, columns[op.input.0].clone()?);
                }
                Op::Linear(op) if columns[op.input.0].is_some() => return None,
                Op::Linear(op) => {
                    let width = whole.width(op.output);
                    let unit = match heads[op.output.0] {
                        Some(heads) => self.heads(heads)?.size,
                        None if width >= self.devices => 1,
                        None => return None,
                    };
                    self.share_outputs(op, unit)?;
                    let matrix = &self.matrices[op.matrix.0];
                    stage.widths[op.output.0] = matrix.outputs() / if matrix.gated { 2 } else { 1 };
                    op.lora.iter().for_each(|lora| stage.widths[lora.addend.0] = matrix.outputs());
                    columns[op.output.0] = Some(self.part(width));
                }
                Op::Rotate { value, heads: count, .. } => {
                    let heads = self.heads(heads[value.0]?)?;
                    *count = heads.query + heads.key_value;
                }
                Op::NormHeads(op) => op.heads = self.heads(op.heads)?,
                Op::Store(op) => {
                    op.heads = self.heads(op.heads)?;
                    op.column /= self.devices;
                }
                Op::Attention(op) => {
                    let all = op.heads.query;
                    let part = self.part(op.heads.query);
                    op.heads = self.heads(op.heads)?;
                    if let Bias::Relative { table: id, .. } | Bias::Alibi { slopes: id } = op.bias {
                        let each = self.whole.vectors[id.0].elements() / all;
                        self.select(id, &[times(&part, each)])?;
                    }
                    stage.widths[op.output.0] = part.len() * op.heads.size;
                    columns[op.output.0] = Some(times(&part, op.heads.size));
                }
            }
        }
        Some(stage)
    }

    /// Column parallel: keeps this device's part of every section, in multiples of `unit` channels.
    fn share_outputs(&mut self, op: &Linear, unit: usize) -> Option<()> {
        let mut first = 0;
        let mut channels = Vec::new();
        let mut sections = Vec::new();
        for pieces in &self.whole.matrix(op.matrix).sections {
            let count: usize = pieces.iter().map(|piece| piece.outputs.len()).sum();
            let part = times(&self.part(count / unit), unit);
            let runs = pieces.iter().map(|piece| (piece, piece.outputs.clone()));
            let kept = cut(runs, &part).map(|(piece, outputs)| Piece { outputs, ..piece.clone() });
            sections.push(kept.collect());
            channels.push(first + part.start..first + part.end);
            first += count;
        }
        self.matrices[op.matrix.0].sections = sections;
        op.bias.map_or(Some(()), |bias| self.select(bias, &channels))
    }

    fn share_inputs(&mut self, op: &mut Linear, columns: Range<usize>) {
        for piece in self.matrices[op.matrix.0].sections.iter_mut().flatten() {
            piece.inputs = piece.inputs.start + columns.start..piece.inputs.start + columns.end;
        }
        // The sum over the devices must hold the bias once, so only the first adds it.
        op.bias = op.bias.filter(|_| self.rank == 0);
    }

    fn select(&mut self, id: VectorId, ranges: &[Range<usize>]) -> Option<()> {
        let chosen = || ranges.iter().cloned().flatten();
        self.vectors[id.0] = match &self.whole.vectors[id.0] {
            Vector::Stored(parts) => {
                let within = |range| cut(parts.iter().cloned(), range);
                Vector::Stored(ranges.iter().flat_map(within).collect())
            }
            Vector::Gathered { tensor, indices } => Vector::Gathered {
                tensor: tensor.clone(),
                indices: chosen().map(|index| indices[index]).collect(),
            },
            Vector::Constant(values) => {
                Vector::Constant(chosen().map(|index| values[index]).collect())
            }
            Vector::Optional(_) => return None,
        };
        Some(())
    }
}

fn times(range: &Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

/// Lays `runs` end to end, and yields the part of each that lies within `wanted`.
fn cut<T>(
    runs: impl Iterator<Item = (T, Range<usize>)>,
    wanted: &Range<usize>,
) -> impl Iterator<Item = (T, Range<usize>)> {
    let mut passed = 0;
    runs.filter_map(move |(owner, run)| {
        let place = |at: usize| run.start + at.saturating_sub(passed).min(run.len());
        let kept = place(wanted.start)..place(wanted.end);
        passed += run.len();
        (!kept.is_empty()).then_some((owner, kept))
    })
}
