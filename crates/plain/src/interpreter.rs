//! Running a step, one operation and one row at a time.

use std::collections::BTreeMap;

use half::bf16;
use ir::{
    AdapterSource, Attention, Backend, Batch, Bias, Capacity, Embed, Epilogue, Fault, Index,
    Linear, LowRank, Memory, Norm, NormKind, Op, Picked, Program, ReadError, Slot, Step,
    TensorSource, Value,
};

use crate::cache::Cache;
use crate::math::{activate, dot, normalize, rotate, softmax, sum, update};
use crate::pick::{PickResult, pick};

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
    /// The weights of each matrix, as `[outputs, inputs]`.
    matrices: Vec<Vec<Vec<f32>>>,
    vectors: Vec<Vec<f32>>,
    /// The adapters, by slot and matrix.
    slots: BTreeMap<(Slot, usize), Sections>,
    cache: Cache,
}

/// For each section of a matrix, its outputs and what an adapter adds to them.
type Sections = Vec<(usize, Option<LowRank>)>;

/// One token on its way through a stage.
#[derive(Default)]
struct Row {
    token: usize,
    position: usize,
    segment: bool,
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
    pages: Vec<u32>,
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
            vectors: Vec::new(),
            slots: BTreeMap::new(),
            cache: Cache::new(capacity.pages),
        };
        for matrix in &program.matrices {
            let mut weights = vec![0.0; matrix.outputs() * matrix.inputs()];
            matrix.read(source, 0..matrix.outputs(), &mut weights)?;
            machine.matrices.push(weights.chunks(matrix.inputs()).map(Vec::from).collect());
        }
        for vector in &program.vectors {
            let mut elements = vec![0.0; vector.elements()];
            vector.read(source, &mut elements)?;
            machine.vectors.push(elements);
        }
        Ok(Self { program: program.clone(), machine, encoder: Vec::new(), picks: Vec::new() })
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
        let Self { program: Program { encoder, decoder, head, .. }, machine, .. } = self;
        step.copies.iter().for_each(|&copy| machine.cache.copy(copy));

        if let Some(encoder) = encoder.as_ref().filter(|_| !step.encoder_ops.is_empty()) {
            let encoded = if step.encoder_interrupts { &mut Vec::new() } else { &mut self.encoder };
            if step.encoder_ops.start == 0 {
                *encoded = rows(step, &step.encoder, encoder.widths.len());
            }
            machine.run(&encoder.ops[step.encoder_ops.clone()], encoded)?;
        }

        let mut decoded = rows(step, &step.decoder, decoder.widths.len());
        machine.run(&decoder.ops, &mut decoded)?;

        self.picks.clear();
        for request in &step.picks {
            let mut row = [Row { values: vec![Vec::new(); head.widths.len()], ..Row::default() }];
            row[0].values[0] = decoded[request.row].value(decoder.output).to_vec();
            row[0].slot = decoded[request.row].slot;
            machine.run(&head.ops, &mut row)?;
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

fn rows(step: &Step, batch: &Batch, values: usize) -> Vec<Row> {
    let row = |index: usize| {
        let position = batch.positions[index] as usize;
        let table = |memory| {
            let span = batch.spans(memory).iter().find(|span| span.rows.contains(&index))?;
            let visible = if memory == Memory::Own { position + 1 } else { span.length };
            Some(Table { pages: step.pages[span.pages.clone()].to_vec(), visible })
        };
        Row {
            token: batch.tokens[index] as usize,
            position,
            earlier: batch.tokens[index.saturating_sub(batch.positions[index] as usize)..index]
                .into(),
            segment: batch.segments.get(index) == Some(&true),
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

    fn table(&self, memory: Memory) -> &Table {
        match memory {
            Memory::Own => &self.own,
            Memory::Source => &self.source,
        }
    }
}

impl Machine {
    fn run(&mut self, ops: &[Op], rows: &mut [Row]) -> Result<(), Fault> {
        ops.iter().try_for_each(|op| rows.iter_mut().try_for_each(|row| self.apply(op, row)))
    }

    fn apply(&mut self, op: &Op, row: &mut Row) -> Result<(), Fault> {
        match op {
            Op::Embed(op) => row.write(op.output, self.embed(op, row), op.add),
            Op::Norm(op) => row.write(op.output, self.norm(op, row), false),
            Op::Linear(op) => {
                row.write(op.output, self.linear(op, row), op.epilogue == Epilogue::Add)
            }
            Op::Attention(op) => row.write(op.output, self.attention(op, row)?, false),
            Op::Angles { frequencies, output } => {
                let angles = self.vectors[frequencies.0].iter().map(|f| row.position as f32 * f);
                let result = angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect();
                row.write(*output, result, false);
            }
            Op::Rotate { value, heads, angles } => {
                let angles = row.value(*angles).to_vec();
                let heads = row.values[value.0].chunks_mut(angles.len()).take(*heads);
                heads.for_each(|head| rotate(head, &angles));
            }
            Op::NormHeads(op) => {
                let (query, key) = self.vectors[op.scales.0].split_at(op.heads.size);
                let scales = [vec![query; op.heads.query], vec![key; op.heads.key_value]].concat();
                for (head, scale) in row.values[op.value.0].chunks_mut(op.heads.size).zip(scales) {
                    head.copy_from_slice(&normalize(head, NormKind::Rms, op.epsilon));
                    update(head, scale, |x, scale| x * scale);
                }
            }
            Op::Store(op) => {
                let width = 2 * op.heads.key_value * op.heads.size;
                let entry = &row.value(op.input)[op.column..][..width];
                self.cache.write(&row.table(op.memory).pages, op.layer, row.position, entry);
            }
        }
        Ok(())
    }

    fn embed(&self, op: &Embed, row: &Row) -> Vec<f32> {
        let entry = match op.index {
            Index::Token => row.token,
            Index::Position { offset } => row.position + offset,
            Index::Unpadded { pad } if row.token == pad as usize => row.token,
            Index::Unpadded { pad } => {
                pad as usize + 1 + row.earlier.iter().filter(|&&token| token != pad).count()
            }
            Index::Segment => row.segment.into(),
        };
        self.matrices[op.table.0][entry].iter().map(|x| x * op.scale).collect()
    }

    fn norm(&self, op: &Norm, row: &Row) -> Vec<f32> {
        let mut result = normalize(row.value(op.input), op.kind, op.epsilon);
        update(&mut result, &self.vectors[op.scale.0], |x, scale| x * scale);
        if let Some(shift) = op.shift {
            update(&mut result, &self.vectors[shift.0], |x, shift| x + shift);
        }
        result.iter().map(|x| x * op.gain).collect()
    }

    fn linear(&self, op: &Linear, row: &Row) -> Vec<f32> {
        let channels = self.matrices[op.matrix.0].iter();
        let mut result: Vec<_> =
            channels.map(|weights| dot(row.value(op.input), weights)).collect();
        if let Some(bias) = op.bias {
            update(&mut result, &self.vectors[bias.0], |x, bias| x + bias);
        }
        if let Some(sections) = row.slot.and_then(|slot| self.slots.get(&(slot, op.matrix.0))) {
            let addend = sections.iter().flat_map(|(outputs, low_rank)| match low_rank {
                Some(low_rank) => apply_low_rank(low_rank, row.value(op.input)),
                None => vec![0.0; *outputs],
            });
            update(&mut result, &addend.collect::<Vec<_>>(), |x, addend| x + addend);
        }
        match op.epilogue {
            Epilogue::None | Epilogue::Add => result,
            Epilogue::Activate(f) => result.iter().map(|&x| activate(f, x)).collect(),
            Epilogue::Gate(f) => {
                let (gate, up) = result.split_at(result.len() / 2);
                gate.iter().zip(up).map(|(&gate, up)| activate(f, gate) * up).collect()
            }
        }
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
            output: _,
        } = *op;
        let Table { pages, visible } = row.table(memory);
        let positions = op.visible(row.position, *visible);
        let entries = positions.clone().map(|position| self.cache.read(pages, layer, position));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        let size = heads.size;
        let mut result = Vec::new();
        for head in 0..heads.query {
            let query = &row.value(query)[head * size..][..size];
            let key_column = head / heads.group() * size;
            let value_column = key_column + heads.key_value * size;
            let score = |(position, entry): (usize, &&[f32])| {
                let scaled = dot(query, &entry[key_column..][..size]) * scale;
                let capped = softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh());
                capped + self.bias(op, head, row.position, position)
            };
            let weights = softmax(&positions.clone().zip(&entries).map(score).collect::<Vec<_>>());
            result.extend((value_column..value_column + size).map(|column| {
                sum(weights.iter().zip(&entries).map(|(weight, entry)| weight * entry[column]))
            }));
        }
        Ok(result)
    }

    /// The attention bias of one head, between the positions `query` and `key`.
    fn bias(&self, op: &Attention, head: usize, query: usize, key: usize) -> f32 {
        match op.bias {
            Bias::None => 0.0,
            Bias::Relative { table, reach } => {
                let column = (reach + key).saturating_sub(query).min(2 * reach);
                self.vectors[table.0][head * (2 * reach + 1) + column]
            }
            Bias::Alibi { slopes } => {
                let round = |x| bf16::from_f32(x).to_f32();
                round(self.vectors[slopes.0][head] * round(key as f32)) * op.scale
            }
        }
    }
}
