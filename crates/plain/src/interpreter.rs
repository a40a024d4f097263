//! Running a step, one operation and one row at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use half::bf16;
use ir::{
    AdapterSource, Angles, Attention, Backend, Batch, Bias, Capacity, Convolve, DeltaRule, Embed,
    Epilogue, Experts, Fault, Fp8, Heads, Index, Input, Linear, LowRank, MatrixId, Mean, Memory,
    Multiply, Norm, NormHeads, Op, Picked, Pool, Program, ReadError, Rotate, Slot, Stage, Step,
    Store, TensorSource, Unfold, Value, VectorId,
};

use crate::cache::Cache;
use crate::math::{dot, finish, normalize, rotate, softmax, sum, update};
use crate::pick::{PickResult, pick};
use crate::recurrent::{convolve, delta_rule};

pub struct Interpreter {
    program: Program,
    machine: Machine,
    /// The encoder's rows. They are kept between steps, since one input may take several.
    encoder: Vec<Row>,
    /// The logits and the result of each of the latest step's picks.
    picks: Vec<(Vec<f32>, PickResult)>,
}

/// Everything that an operation sees beyond its row.
struct Machine {
    /// The weights of each matrix, as `[experts, outputs × inputs]`.
    matrices: Vec<Vec<Vec<f32>>>,
    /// The inputs of each.
    widths: Vec<usize>,
    vectors: Vec<Vec<f32>>,
    /// The adapters, by slot and matrix.
    slots: BTreeMap<(Slot, usize), Sections>,
    cache: [Cache; 2],
    /// What keys and values are rounded to.
    cached_as: Option<Fp8>,
    states: States,
}

/// The recurrent states, by the sequence's and by the operation's first vector.
type States = BTreeMap<(usize, usize), Vec<Vec<f32>>>;

/// For each section of a matrix, its outputs and what an adapter adds to them.
type Sections = Vec<(usize, Option<LowRank>)>;

/// One token on its way through a stage.
#[derive(Default)]
struct Row {
    token: usize,
    position: usize,
    floats: Vec<f32>,
    /// The rows of its input.
    run: Range<usize>,
    segment: bool,
    is_extended: bool,
    state: usize,
    slot: Option<Slot>,
    /// The tokens before it in its sequence, as far as this step has them.
    earlier: Vec<u32>,
    own: Table,
    source: Table,
    /// The row's activations. Each is empty until it is written.
    values: Vec<Vec<f32>>,
}

/// A page table, and how many of its tokens a row sees.
#[derive(Default)]
struct Table {
    /// For each pool.
    pages: [Vec<u32>; 2],
    visible: usize,
}

impl Interpreter {
    pub fn new(
        program: &Program,
        capacity: &Capacity,
        source: &dyn TensorSource,
    ) -> Result<Self, ReadError> {
        let mut machine = Machine {
            matrices: Vec::new(),
            widths: program.matrices.iter().map(ir::Matrix::inputs).collect(),
            vectors: Vec::new(),
            slots: BTreeMap::new(),
            cache: Pool::ALL.map(|pool| Cache::new(capacity.pages_of(pool))),
            cached_as: None,
            states: BTreeMap::new(),
        };
        for matrix in &program.matrices {
            let read = |expert| {
                let mut weights = vec![0.0; matrix.outputs() * matrix.inputs()];
                matrix.read(source, expert, 0..matrix.outputs(), &mut weights).map(|()| weights)
            };
            machine.matrices.push((0..matrix.experts).map(read).collect::<Result<_, _>>()?);
        }
        for vector in &program.vectors {
            let mut elements = vec![0.0; vector.elements()];
            vector.read(source, &mut elements)?;
            machine.vectors.push(elements);
        }
        Ok(Self { program: program.clone(), machine, encoder: Vec::new(), picks: Vec::new() })
    }

    /// Rounds keys and values as an 8-bit cache does, if one is given.
    pub fn with_cache(mut self, cache: Option<Fp8>) -> Self {
        self.machine.cached_as = cache;
        self
    }

    /// Replaces the adapter in a slot.
    pub fn adapt(&mut self, slot: Slot, source: &dyn AdapterSource) -> Result<(), ReadError> {
        for (id, _) in self.program.loras() {
            let matrix = self.program.matrix(id);
            let read = |(index, outputs)| Ok((outputs, matrix.low_rank(index, source)?));
            let sections = matrix.section_outputs().enumerate().map(read);
            self.machine.slots.insert((slot, id.0), sections.collect::<Result<_, _>>()?);
        }
        Ok(())
    }

    /// The logits that `step.picks[index]` of the latest step started from.
    pub fn logits(&self, index: usize) -> &[f32] {
        &self.picks[index].0
    }
}

impl Backend for Interpreter {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        let Program { encoder, decoder, head, .. } = &self.program;
        let machine = &mut self.machine;
        let float_width = self.program.float_width();
        for pool in Pool::ALL.into_iter().filter(|&pool| self.program.cache_layers(pool) > 0) {
            step.paging(pool).1.iter().for_each(|&copy| machine.cache[pool as usize].copy(copy));
        }

        if let Some(encoder) = encoder.as_ref().filter(|_| !step.encoder_ops.is_empty()) {
            let encoded = if step.encoder_interrupts { &mut Vec::new() } else { &mut self.encoder };
            if step.encoder_ops.start == 0 {
                *encoded = rows(step, &step.encoder, encoder.widths.len(), float_width);
            }
            machine.run(encoder, step.encoder_ops.clone(), encoded)?;
        }

        let mut decoded = rows(step, &step.decoder, decoder.widths.len(), float_width);
        let ops = step.decoder_ops(decoder.second_tower(), decoder.ops.len());
        machine.run(decoder, ops, &mut decoded)?;

        self.picks.clear();
        for request in &step.picks {
            let mut row = [Row { values: vec![Vec::new(); head.widths.len()], ..Row::default() }];
            row[0].values[0] = decoded[request.row].value(decoder.output).to_vec();
            row[0].slot = decoded[request.row].slot;
            machine.run(head, 0..head.ops.len(), &mut row)?;
            let logits = row[0].value(head.output);
            self.picks.push((logits.to_vec(), pick(logits, request, &step.edits, &step.masks)));
        }
        Ok(())
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        let (head_output, outcome) = &self.picks[index];
        Picked { head_output, ..outcome.as_picked() }
    }
}

fn rows(step: &Step, batch: &Batch, values: usize, float_width: usize) -> Vec<Row> {
    let row = |index: usize| {
        let position = batch.positions[index] as usize;
        let table = |memory| {
            let span = batch.spans(memory).iter().find(|span| span.rows.contains(&index))?;
            let visible = if memory == Memory::Own { position + 1 } else { span.length };
            let pages = Pool::ALL.map(|pool| step.paging(pool).0[span.pages.clone()].to_vec());
            Some(Table { pages, visible })
        };
        Row {
            token: batch.tokens[index] as usize,
            position,
            floats: batch.floats_of(index, float_width).map_or(vec![0.0; float_width], Vec::from),
            run: batch.run_of(index, usize::MAX),
            earlier: batch.tokens[index.saturating_sub(batch.positions[index] as usize)..index]
                .into(),
            segment: batch.segments.get(index) == Some(&true),
            is_extended: batch.is_extended(index),
            state: batch.state(batch.own.partition_point(|span| span.rows.end <= index)),
            slot: batch.slot(index),
            own: table(Memory::Own).unwrap_or_default(),
            source: table(Memory::Source).unwrap_or_default(),
            values: vec![Vec::new(); values],
        }
    };
    (0..batch.rows()).map(row).collect()
}

fn apply_low_rank(LowRank { rank, a, b, bias }: &LowRank, input: &[f32]) -> Vec<f32> {
    let shrunk: Vec<_> = a.chunks(input.len()).map(|weights| dot(input, weights)).collect();
    b.chunks(*rank).zip(bias).map(|(weights, bias)| dot(&shrunk, weights) + bias).collect()
}

impl Row {
    fn value(&self, value: Value) -> &[f32] {
        &self.values[value.0]
    }

    fn write(&mut self, output: Value, result: Vec<f32>, add: bool) {
        if add {
            update(&mut self.values[output.0], &result, |x, y| x + y);
        } else {
            self.values[output.0] = result;
        }
    }

    /// Its entry in a table of embeddings.
    fn entry(&self, index: Index) -> usize {
        match index {
            Index::Token => self.token,
            Index::Position { offset } => self.position + offset,
            Index::Unpadded { pad } | Index::PaddedPosition { pad }
                if self.token == pad as usize =>
            {
                self.token
            }
            Index::Unpadded { pad } => {
                pad as usize + 1 + self.earlier.iter().filter(|&&token| token != pad).count()
            }
            Index::PaddedPosition { pad } => pad as usize + 1 + self.position,
            Index::Segment => self.segment.into(),
        }
    }

    /// Its sequence's state for the operation that has `vector`.
    fn state_in<'a>(&self, states: &'a mut States, vector: VectorId) -> &'a mut Vec<Vec<f32>> {
        let state = states.entry((self.state, vector.0)).or_default();
        if self.position == 0 {
            state.clear();
        }
        state
    }

    fn table(&self, memory: Memory) -> &Table {
        match memory {
            Memory::Own => &self.own,
            Memory::Source => &self.source,
        }
    }
}

impl Machine {
    fn run(&mut self, stage: &Stage, ops: Range<usize>, rows: &mut [Row]) -> Result<(), Fault> {
        let mut each = stage.ops[ops].iter();
        each.try_for_each(|op| (0..rows.len()).try_for_each(|at| self.apply(stage, op, rows, at)))
    }

    fn apply(&mut self, stage: &Stage, op: &Op, rows: &mut [Row], at: usize) -> Result<(), Fault> {
        let row = &mut rows[at];
        match *op {
            Op::Input(Input { output }) => row.write(output, row.floats.clone(), false),
            Op::Unfold(Unfold { input, before, add, output }) => {
                let width = stage.width(input);
                let run = row.run.clone();
                let value = |column: usize| {
                    let flat = (at * width + column).checked_sub(before)?;
                    run.contains(&(flat / width))
                        .then(|| rows[flat / width].value(input)[flat % width])
                };
                let result = (0..stage.width(output)).map(|it| value(it).unwrap_or(0.0)).collect();
                rows[at].write(output, result, add);
            }
            Op::Mean(Mean { input, skipped, output }) => {
                let end = if row.position == 0 { row.run.end } else { 0 };
                let counted = rows.get(at + skipped..end).unwrap_or_default();
                let mean = |column| {
                    sum(counted.iter().map(|row| row.value(input)[column]))
                        / counted.len().max(1) as f32
                };
                let result = (0..stage.width(output)).map(mean).collect();
                rows[at].write(output, result, false);
            }
            Op::Embed(Embed { table, index, scale, add, output }) => {
                let width = self.widths[table.0];
                let entry = &self.matrices[table.0][0][row.entry(index) * width..][..width];
                row.write(output, entry.iter().map(|x| x * scale).collect(), add);
            }
            Op::Norm(Norm { kind, input, scale, shift, epsilon, gain, add, output }) => {
                let mut result = normalize(row.value(input), kind, epsilon);
                update(&mut result, &self.vectors[scale.0], |x, scale| x * scale);
                if let Some(shift) = shift {
                    update(&mut result, &self.vectors[shift.0], |x, shift| x + shift);
                }
                row.write(output, result.iter().map(|x| x * gain).collect(), add);
            }
            Op::Linear(ref op) => {
                row.write(op.output, self.linear(op, row), op.epilogue == Epilogue::Add)
            }
            Op::Experts(ref op) => row.write(op.output, self.experts(op, row), true),
            Op::Multiply(Multiply { by, value }) => {
                let factors = row.value(by).to_vec();
                row.values[value.0]
                    .iter_mut()
                    .zip(factors.iter().cycle())
                    .for_each(|(x, by)| *x *= by);
            }
            Op::Attention(ref op) => row.write(op.output, self.attention(op, row)?, false),
            Op::Angles(Angles { frequencies, extension, gain, output }) => {
                let own =
                    extension.filter(|_| row.is_extended).map_or(frequencies, |it| it.frequencies);
                let angles = self.vectors[own.0].iter().map(|f| row.position as f32 * f);
                let result = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
                row.write(output, result.map(|x| x * gain).collect(), false);
            }
            Op::Rotate(Rotate { value, heads, size, pairs, angles }) => {
                let angles = row.value(angles).to_vec();
                let heads = row.values[value.0].chunks_mut(size).take(heads);
                heads.for_each(|head| rotate(head, pairs, &angles));
            }
            Op::NormHeads(
                ref op @ NormHeads { kind, value, heads: _, extent: _, scales, epsilon },
            ) => {
                for (columns, first_scale) in op.each_run() {
                    let run = &mut row.values[value.0][columns];
                    run.copy_from_slice(&normalize(run, kind, epsilon));
                    let scales = &self.vectors[scales.0][first_scale..][..run.len()];
                    update(run, scales, |x, scale| x * scale);
                }
            }
            Op::Store(Store { input, column, heads, memory, pool, layer }) => {
                let entry = row.value(input)[column..][..2 * heads.key_value * heads.size].iter();
                let round = |&x: &f32| self.cached_as.map_or(x, |fp8| fp8.widen(fp8.round(x)));
                let entry: Vec<_> = entry.map(round).collect();
                let pages = &row.table(memory).pages[pool as usize];
                self.cache[pool as usize].write(pages, layer, row.position, &entry);
            }
            Op::Convolve(Convolve { input, weights, taps, output }) => {
                let state = row.state_in(&mut self.states, weights);
                row.write(
                    output,
                    convolve(state, row.value(input), &self.vectors[weights.0], taps),
                    false,
                );
            }
            Op::DeltaRule(DeltaRule { input, gates, rates, shifts, heads, output }) => {
                let state = row.state_in(&mut self.states, rates);
                let weights = [rates, shifts].map(|id| &self.vectors[id.0][..]);
                row.write(
                    output,
                    delta_rule(state, heads, row.value(input), row.value(gates), weights),
                    false,
                );
            }
        }
        Ok(())
    }

    fn product(
        &self,
        input: &[f32],
        matrix: MatrixId,
        bias: Option<VectorId>,
        expert: usize,
    ) -> Vec<f32> {
        let channels = self.matrices[matrix.0][expert].chunks(input.len());
        let mut result: Vec<_> = channels.map(|weights| dot(input, weights)).collect();
        if let Some(bias) = bias {
            let bias = &self.vectors[bias.0][expert * result.len()..][..result.len()];
            update(&mut result, bias, |x, bias| x + bias);
        }
        result
    }

    fn linear(&self, op: &Linear, row: &Row) -> Vec<f32> {
        let Linear { input, matrix, bias, lora: _, epilogue, reduce: _, output: _ } = *op;
        let mut result = self.product(row.value(input), matrix, bias, 0);
        if let Some(sections) = row.slot.and_then(|slot| self.slots.get(&(slot, matrix.0))) {
            let addend = sections.iter().flat_map(|(outputs, low_rank)| match low_rank {
                Some(low_rank) => apply_low_rank(low_rank, row.value(input)),
                None => vec![0.0; *outputs],
            });
            update(&mut result, &addend.collect::<Vec<_>>(), |x, addend| x + addend);
        }
        finish(epilogue, result)
    }

    fn experts(&self, op: &Experts, row: &Row) -> Vec<f32> {
        let Experts {
            input,
            logits,
            chosen,
            renormalizes,
            up,
            up_bias,
            epilogue,
            down,
            down_bias,
            output,
        } = *op;
        let logits = row.value(logits);
        let mut ranked: Vec<_> = (0..logits.len()).collect();
        ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        ranked.truncate(if renormalizes { chosen } else { logits.len() });
        let weights = softmax(&Vec::from_iter(ranked.iter().map(|&expert| logits[expert])));
        let mut total = vec![0.0; row.value(output).len()];
        for (expert, weight) in ranked.into_iter().zip(weights).take(chosen) {
            let inner = finish(epilogue, self.product(row.value(input), up, up_bias, expert));
            update(&mut total, &self.product(&inner, down, down_bias, expert), |x, y| {
                x + weight * y
            });
        }
        total
    }

    fn attention(&self, op: &Attention, row: &Row) -> Result<Vec<f32>, Fault> {
        let Attention {
            query,
            heads,
            memory,
            layer,
            scale,
            softcap,
            bias: _,
            window: _,
            sinks,
            output: _,
        } = *op;
        let Table { pages, visible } = row.table(memory);
        let pool = op.pool() as usize;
        let positions = op.visible(row.position, *visible);
        let entries =
            positions.clone().map(|position| self.cache[pool].read(&pages[pool], layer, position));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        let size = heads.size;
        let mut result = Vec::new();
        for head in 0..heads.query {
            let query = &row.value(query)[head * size..][..size];
            let key_column = head / heads.group() * size;
            let value_column = key_column + heads.key_value * size;
            let score = |(position, entry): (usize, &&[f32])| {
                let key = &entry[key_column..][..size];
                let scaled = dot(query, key) * scale;
                let capped = softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh());
                capped + self.bias(op, head, [query, key], row.position, position)
            };
            let sink = sinks.map(|id| self.vectors[id.0][head]);
            let weights =
                softmax(&Vec::from_iter(positions.clone().zip(&entries).map(score).chain(sink)));
            result.extend((value_column..value_column + size).map(|column| {
                sum(weights.iter().zip(&entries).map(|(weight, entry)| weight * entry[column]))
            }));
        }
        Ok(result)
    }

    /// The attention bias of one head, between the positions `query` and `key`, which have these
    /// `contents`.
    fn bias(
        &self,
        op: &Attention,
        head: usize,
        contents: [&[f32]; 2],
        query: usize,
        key: usize,
    ) -> f32 {
        match op.bias {
            Bias::None => 0.0,
            Bias::Relative { table, reach } => {
                let column = (reach + key).saturating_sub(query).min(2 * reach);
                self.vectors[table.0][head * (2 * reach + 1) + column]
            }
            Bias::Disentangled { table, reach } => {
                let Heads { query: heads, size, .. } = op.heads;
                let term = |side: usize| {
                    let columns = self.vectors[table.0].chunks(2 * reach + 1);
                    let columns = columns.skip((side * heads + head) * size).take(size);
                    dot(contents[side], &Vec::from_iter(columns.map(|it| it[reach + key - query])))
                };
                (term(0) + term(1)) * op.scale
            }
            Bias::Alibi { slopes } => self.vectors[slopes.0][head] * (key as f32 - query as f32),
            Bias::RoundedAlibi { slopes } => {
                let round = |x| bf16::from_f32(x).to_f32();
                round(self.vectors[slopes.0][head] * round(key as f32)) * op.scale
            }
        }
    }
}
