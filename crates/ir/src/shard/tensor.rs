//! Tensor parallelism (Shoeybi et al., 2019). A sublayer's first matrix is split by its outputs
//! (column parallel) and its last by its inputs (row parallel), so the devices sum their results
//! once in each sublayer.

use std::ops::Range;
use std::slice;

use super::{Shards, Split, assemble, no_head};
use crate::{
    Experts, Extent, Heads, Matrix, MatrixId, Op, Piece, Program, Quantized, Stage, Vector,
    VectorId,
};

impl Shards {
    /// Splits a program over `devices`. Returns `None` unless the attention heads divide evenly
    /// among them, no norm spans several heads, and quantized matrices can be cut between groups.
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

    /// This device's part of `count` channels, in multiples of `unit`.
    fn channels(&self, count: usize, unit: usize) -> Range<usize> {
        let part = times(&self.part(count.div_ceil(unit)), unit);
        part.start..part.end.min(count)
    }

    /// For each value that the devices share out, the multiple of columns that they cut it at.
    fn units(&self, stage: &Stage) -> Option<Vec<Option<usize>>> {
        let mut units = vec![None; stage.widths.len()];
        for op in stage.ops.iter().rev() {
            match op {
                Op::Linear(op) if op.reduce => units[op.input.0] = Some(self.grain(op.matrix)?),
                Op::Multiply(op) if stage.width(op.by) > 1 => units[op.by.0] = Some(1),
                Op::Store(op) => units[op.input.0] = Some(op.heads.size),
                Op::Attention(op) => units[op.query.0] = Some(op.heads.size),
                Op::Convolve(op) => units[op.input.0] = Some(1),
                Op::DeltaRule(op) => units[op.gates.0] = Some(1),
                _ => {}
            }
        }
        Some(units)
    }

    fn stage(&mut self, whole: &Stage) -> Option<Stage> {
        let mut stage = whole.clone();
        let Stage { widths, ops, output: _ } = &mut stage;
        let units = self.units(whole)?;
        // The columns that this device has of each value that is shared out, for each section.
        let mut columns: Vec<Option<Vec<Range<usize>>>> = vec![None; widths.len()];
        for op in ops {
            match op {
                Op::Embed(_) | Op::Input(_) | Op::Unfold(_) | Op::Mean(_) | Op::Angles(_) => {}
                Op::Norm(op) if columns[op.input.0].is_some() => return None,
                Op::Norm(_) => {}
                Op::Linear(op) if op.reduce => {
                    self.share_inputs(op.matrix, &mut op.bias, &columns[op.input.0].as_ref()?[0])?;
                }
                Op::Linear(op) if columns[op.input.0].is_some() => return None,
                Op::Linear(op) => {
                    // Every device has all of a matrix whose result all need, such as a router.
                    let Some(unit) = units[op.output.0] else { continue };
                    let channels = self.share_outputs(op.matrix, unit);
                    op.bias.map_or(Some(()), |bias| self.select(bias, &channels))?;
                    let matrix = &self.matrices[op.matrix.0];
                    widths[op.output.0] = matrix.width();
                    op.lora.iter().for_each(|lora| widths[lora.addend.0] = matrix.outputs());
                    columns[op.output.0] = Some(channels);
                }
                Op::Experts(op) => self.share_experts(op)?,
                Op::Multiply(op) if columns[op.by.0].is_some() => {
                    (columns[op.by.0] == columns[op.value.0]).then_some(())?;
                }
                Op::Multiply(_) => {}
                Op::Rotate(op) => {
                    let rotated = &columns[op.value.0].as_ref()?[..2];
                    op.heads = rotated.iter().map(Range::len).sum::<usize>() / op.size;
                }
                Op::NormHeads(op) => {
                    let own = columns[op.value.0].as_ref()?;
                    op.heads.query = own[0].len() / op.heads.size;
                    op.heads.key_value = own.get(1).map_or(0, |keys| keys.len() / op.heads.size);
                    match op.extent {
                        Extent::Shared => {}
                        Extent::Head => self.select(op.scales, &own[..2])?,
                        Extent::Together => return None,
                    }
                }
                Op::Store(op) => {
                    op.heads = self.heads(op.heads)?;
                    op.column /= self.devices;
                }
                Op::Attention(op) => {
                    let all = op.heads.query;
                    let part = self.part(op.heads.query);
                    op.heads = self.heads(op.heads)?;
                    for id in op.bias.vector().into_iter().chain(op.sinks) {
                        let each = self.whole.vectors[id.0].elements() / all;
                        self.select(id, &[times(&part, each)])?;
                    }
                    widths[op.output.0] = part.len() * op.heads.size;
                    columns[op.output.0] = Some(vec![times(&part, op.heads.size)]);
                }
                Op::Convolve(op) => {
                    let own = columns[op.input.0].as_ref()?;
                    self.select(
                        op.weights,
                        &Vec::from_iter(own.iter().map(|it| times(it, op.taps))),
                    )?;
                    widths[op.output.0] = widths[op.input.0];
                }
                Op::DeltaRule(op) => {
                    op.heads.keys.is_multiple_of(self.devices).then_some(())?;
                    let part = self.part(op.heads.values);
                    op.heads.keys /= self.devices;
                    op.heads.values = part.len();
                    for id in [op.rates, op.shifts] {
                        self.select(id, slice::from_ref(&part))?;
                    }
                    widths[op.output.0] = part.len() * op.heads.value_size;
                    columns[op.output.0] = Some(vec![times(&part, op.heads.value_size)]);
                }
            }
        }
        Some(stage)
    }

    /// The multiple of inputs that a matrix can be cut at. If its groups are scattered, there is none.
    fn grain(&self, id: MatrixId) -> Option<usize> {
        match self.whole.matrix(id).quantized {
            Some(Quantized { format: Some(format), is_reordered }) => {
                (!is_reordered).then_some(format.grain())
            }
            _ => Some(1),
        }
    }

    /// Every device has every expert, and its part of each one's inner channels.
    fn share_experts(&mut self, op: &mut Experts) -> Option<()> {
        let inner = self.share_outputs(op.up, self.grain(op.down)?).swap_remove(0);
        if let Some(bias) = op.up_bias {
            let Vector::Unzipped { columns, .. } = &mut self.vectors[bias.0] else { return None };
            *columns = inner.clone();
        }
        self.share_inputs(op.down, &mut op.down_bias, &inner)
    }

    /// Column parallel: keeps this device's part of every section, in multiples of `unit` channels.
    /// Returns the channels that it has kept of each.
    fn share_outputs(&mut self, id: MatrixId, unit: usize) -> Vec<Range<usize>> {
        let whole = self.whole.matrix(id);
        let mut first = 0;
        let mut channels = Vec::new();
        let mut sections = Vec::new();
        for (pieces, count) in whole.sections.iter().zip(whole.section_outputs()) {
            let part = self.channels(count, unit);
            let runs = pieces.iter().map(|piece| (piece, piece.outputs.clone()));
            let kept = cut(runs, &part).map(|(piece, outputs)| Piece { outputs, ..piece.clone() });
            sections.push(kept.collect());
            channels.push(first + part.start..first + part.end);
            first += count;
        }
        self.matrices[id.0].sections = sections;
        channels
    }

    /// Row parallel. No two devices may have the same column, or the sum would hold it twice.
    fn share_inputs(
        &mut self,
        id: MatrixId,
        bias: &mut Option<VectorId>,
        columns: &Range<usize>,
    ) -> Option<()> {
        let grain = self.grain(id)?;
        let has_enough = self.whole.matrix(id).inputs().div_ceil(grain) >= self.devices;
        (has_enough && columns.start.is_multiple_of(grain)).then_some(())?;
        // Layers that share a matrix each cut it from the whole.
        self.matrices[id.0] = self.whole.matrix(id).clone();
        for piece in self.matrices[id.0].sections.iter_mut().flatten() {
            piece.inputs = piece.inputs.start + columns.start..piece.inputs.start + columns.end;
        }
        // The sum over the devices must hold the bias once, so only the first adds it.
        *bias = bias.filter(|_| self.rank == 0);
        Some(())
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
            Vector::Rows(pieces) if pieces.iter().all(|piece| piece.inputs.len() == 1) => {
                let within = |range| cut(pieces.iter().map(|it| (it, it.outputs.clone())), range);
                let kept = ranges.iter().flat_map(within);
                Vector::Rows(kept.map(|(it, outputs)| Piece { outputs, ..it.clone() }).collect())
            }
            Vector::Rows(_)
            | Vector::OnePlus(_)
            | Vector::Unzipped { .. }
            | Vector::Optional(_) => {
                return None;
            }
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
