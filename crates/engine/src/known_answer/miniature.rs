//! A small model that needs the same kernels as a given one.
//!
//! It has each kind of layer once, with the same operations, formats, head size and grouping of
//! heads. Its widths are cut down, and its weights are whatever a source makes up for their names.

use std::mem::discriminant;

use ir::{
    Angles, Attention, Bias, DeltaHeads, Experts, Extent, Format, Heads, Index, Matrix, MatrixId,
    Op, Piece, Pool, Program, RANK_GRAIN, Stage, Store, Tensor, Value, Vector, VectorId,
};

use super::adapters::ADAPTERS;
use super::steps::LONGEST;

/// The residual stream's greatest width. Like the next, it takes a kernel through several rounds of
/// its loops, and then leaves a part of one.
const STREAM_WIDTH: usize = 328;
/// The greatest width of an MLP, a vocabulary or a head's output. As in real models it is a multiple
/// of 64, without which a gate does not stage its own result.
const OTHER_WIDTH: usize = 1088;
const LEAST_VOCABULARY: usize = 64;
/// The widest window, which the longest context passes.
const WINDOW: usize = 700;
/// The most experts, how many a row has, and each peer's inner width of one.
const EXPERTS: usize = 8;
const CHOSEN: usize = 3;
const EXPERT_WIDTH: usize = 192;

/// The miniature of `whole`. It can be split over `peers` with tensor parallelism, or into `layers`
/// by whole layers, if `whole` can.
pub fn of(whole: &Program, generates: bool, peers: usize, layers: usize) -> Program {
    let mut shrinker = Shrinker {
        whole,
        peers,
        vocabulary: whole.vocabulary().clamp(LEAST_VOCABULARY, OTHER_WIDTH),
        cache_layers: Vec::new(),
        matrices: Vec::new(),
        vectors: Vec::new(),
    };
    let decoder = distinct_layers(whole, &whole.decoder, layers);
    let stores =
        decoder.ops.iter().filter_map(|op| if let Op::Store(op) = op { Some(op) } else { None });
    shrinker.cache_layers = stores.map(|op| (op.pool, op.layer)).collect();
    let encoder = whole.encoder.as_ref().map(|stage| distinct_layers(whole, stage, 1));
    let encoder = encoder.map(|stage| shrinker.stage(stage, false));
    let decoder = shrinker.stage(decoder, false);
    let head = shrinker.stage(whole.head.clone(), generates);
    Program { matrices: shrinker.matrices, vectors: shrinker.vectors, encoder, decoder, head }
}

/// All that decides which kernels a layer needs.
fn kind(program: &Program, ops: &[Op]) -> impl PartialEq + use<> {
    let own = ops.iter().filter(|op| !matches!(op, Op::Embed(_) | Op::Angles(_)));
    let kind = |op: &Op| {
        let formats =
            Vec::from_iter(op.matrices().into_iter().map(|id| program.matrix(id).quantized));
        let (epilogue, attention) = match op {
            Op::Linear(linear) => (Some(linear.epilogue), None),
            Op::Attention(Attention { heads, memory, softcap, bias, window, .. }) => {
                (None, Some((*heads, *memory, *softcap, discriminant(bias), *window)))
            }
            _ => (None, None),
        };
        (discriminant(op), formats, epilogue, attention)
    };
    own.map(kind).collect::<Vec<_>>()
}

/// Keeps the first `least` layers, and the first of each other kind.
fn distinct_layers(program: &Program, whole: &Stage, least: usize) -> Stage {
    let layers = whole.layers();
    let kinds: Vec<_> =
        layers.iter().map(|layer| kind(program, &whole.ops[layer.clone()])).collect();
    let is_kept = |&layer: &usize| layer < least || !kinds[..layer].contains(&kinds[layer]);
    let kept: Vec<_> = (0..layers.len()).filter(is_kept).collect();

    // Whatever read the result of a layer that is dropped reads that of the last one kept.
    let result = |layer: usize| result(&whole.ops[layers[layer].end - 1]);
    let mut aliases: Vec<_> = (0..whole.widths.len()).map(Value).collect();
    for layer in (1..layers.len()).filter(|layer| !kept.contains(layer)) {
        aliases[result(layer).0] = aliases[result(layer - 1).0];
    }
    let tail = layers.last().map_or(0, |layer| layer.end)..whole.ops.len();
    let runs = kept.iter().map(|&layer| layers[layer].clone()).chain([tail]);
    let mut ops: Vec<_> = runs.flat_map(|run| &whole.ops[run]).cloned().collect();
    for value in ops.iter_mut().flat_map(|op| op.operands().values) {
        *value = aliases[value.0];
    }
    Stage { widths: whole.widths.clone(), ops, output: aliases[whole.output.0] }
}

/// Gives each operation new weights, in the order of the operations.
struct Shrinker<'a> {
    whole: &'a Program,
    peers: usize,
    vocabulary: usize,
    /// The layers of the whole model's cache that remain.
    cache_layers: Vec<(Pool, usize)>,
    matrices: Vec<Matrix>,
    vectors: Vec<Vector>,
}

impl Shrinker<'_> {
    /// How many remain of `whole` heads, which give so many columns each. Peers can cut a quantized
    /// matrix only between its groups.
    fn count(&self, whole: usize, columns: usize) -> usize {
        let formats = self.whole.matrices.iter().filter_map(|matrix| matrix.quantized?.format);
        let grain = formats.map(Format::grain).max().filter(|_| self.peers > 1).unwrap_or(1);
        let each = (1..grain).find(|each| (each * columns).is_multiple_of(grain)).unwrap_or(grain);
        whole.min((each * self.peers).max(2))
    }

    fn heads(&self, whole: Heads) -> Heads {
        let key_value = self.count(whole.key_value, whole.group() * whole.size);
        Heads { query: key_value * whole.group(), key_value, ..whole }
    }

    fn delta_heads(&self, whole: DeltaHeads) -> DeltaHeads {
        let group = whole.values / whole.keys;
        let keys = self.count(whole.keys, group * whole.value_size);
        DeltaHeads { keys, values: keys * group, ..whole }
    }

    fn stage(&mut self, whole: Stage, gives_logits: bool) -> Stage {
        let stream = self.whole.head.width(Value(0));
        // Each peer's share of an MLP has the greatest width.
        let cut = |width: usize| {
            width.min(if width == stream { STREAM_WIDTH } else { self.peers * OTHER_WIDTH })
        };
        // A value that holds heads has a section for each of queries, keys and values.
        let mut sections: Vec<_> = whole.widths.iter().map(|&width| vec![cut(width)]).collect();
        let mut routers = Vec::new();
        let mut rotated = vec![0; sections.len()];
        for op in whole.ops.iter().rev() {
            match *op {
                Op::Angles(Angles { output, .. }) => sections[output.0] = vec![whole.width(output)],
                Op::Attention(Attention { query, heads, output, .. }) => {
                    let width = self.heads(heads).query * heads.size;
                    [query, output].iter().for_each(|value| sections[value.0] = vec![width]);
                }
                Op::Store(Store { input, column, heads, .. }) => {
                    let Heads { query, key_value, size } = self.heads(heads);
                    let counts = [query, key_value, key_value].into_iter();
                    let counts = counts.skip(usize::from(column == 0));
                    sections[input.0] = counts.map(|count| count * size).collect();
                    rotated[input.0] = query + key_value;
                }
                Op::Experts(Experts { logits, .. }) => {
                    sections[logits.0] = vec![EXPERTS];
                    routers.push(logits);
                }
                Op::DeltaRule(ref op) => {
                    let heads = self.delta_heads(op.heads);
                    sections[op.input.0] = heads.widths().into();
                    sections[op.gates.0] = vec![heads.values; 2];
                    sections[op.output.0] = vec![heads.widths()[2]];
                }
                Op::Convolve(ref op) => sections[op.input.0] = sections[op.output.0].clone(),
                _ => {}
            }
        }
        for op in &whole.ops {
            if let Op::Multiply(op) = op
                && whole.width(op.by) > 1
            {
                sections[op.by.0] = sections[op.value.0].clone();
            }
        }
        if gives_logits {
            sections[whole.output.0] = vec![self.vocabulary];
        }
        let mut widths: Vec<usize> =
            sections.iter().map(|sections| sections.iter().sum()).collect();

        let mut ops: Vec<Op> = Vec::new();
        for mut op in whole.ops {
            match &mut op {
                Op::Embed(op) => {
                    let entries = match op.index {
                        Index::Token => self.vocabulary,
                        Index::Position { offset } => offset + LONGEST,
                        Index::Unpadded { pad } | Index::PaddedPosition { pad } => {
                            pad as usize + 1 + LONGEST
                        }
                        Index::Segment => 2,
                    };
                    self.matrix(&mut op.table, &[entries], widths[op.output.0]);
                    op.scale = (widths[op.output.0] as f32).sqrt();
                }
                Op::Norm(op) => {
                    self.vector(&mut op.scale, "weight", widths[op.input.0]);
                    op.shift.iter_mut().for_each(|id| self.vector(id, "bias", widths[op.input.0]));
                    op.gain = 1.0;
                }
                // A little rounding could change a router's choice, so positions choose instead.
                &mut Op::Linear(ir::Linear { output, .. }) if routers.contains(&output) => {
                    let frequencies =
                        (1..=EXPERTS / 2).map(|index| (index as f32).sqrt()).collect();
                    let frequencies = self.push(Vector::Constant(frequencies));
                    op = Op::Angles(Angles { frequencies, extension: None, gain: 2.0, output });
                }
                Op::Experts(op) => self.experts(op, widths[op.input.0]),
                Op::Unfold(op) => op.before = op.before.min(widths[op.input.0]),
                Op::Input(_) | Op::Mean(_) | Op::Multiply(_) => {}
                Op::Convolve(op) => {
                    self.vector(&mut op.weights, "bias", op.taps * widths[op.input.0])
                }
                Op::DeltaRule(op) => {
                    op.heads = self.delta_heads(op.heads);
                    let rates = (0..op.heads.values).map(|head| -((head % 4) as f32));
                    op.rates = self.push(Vector::Constant(rates.collect()));
                    self.vector(&mut op.shifts, "bias", op.heads.values);
                }
                Op::Linear(op) => {
                    let is_gated = self.whole.matrix(op.matrix).gated;
                    let outputs = sections[op.output.0].repeat(if is_gated { 2 } else { 1 });
                    self.matrix(&mut op.matrix, &outputs, widths[op.input.0]);
                    op.bias.iter_mut().for_each(|id| self.vector(id, "bias", outputs.iter().sum()));
                    if let Some(lora) = &mut op.lora {
                        lora.slots = ADAPTERS.len();
                        lora.rank = RANK_GRAIN;
                        widths[lora.shrunk.0] = outputs.len() * lora.rank;
                        widths[lora.addend.0] = outputs.iter().sum();
                    }
                }
                Op::Angles(_) => {
                    for id in op.operands().vectors {
                        *id = self.push(self.whole.vectors[id.0].clone());
                    }
                }
                Op::Rotate(op) => op.heads = rotated[op.value.0],
                Op::NormHeads(op) => {
                    let count = |section| {
                        sections[op.value.0].get(section).map_or(0, |it| it / op.heads.size)
                    };
                    (op.heads.query, op.heads.key_value) = (count(0), count(1));
                    let heads = if op.extent == Extent::Shared {
                        2
                    } else {
                        op.heads.query + op.heads.key_value
                    };
                    self.vector(&mut op.scales, "weight", heads * op.heads.size);
                }
                Op::Store(op) => {
                    let Some(layer) = self.cache_layer(op.pool, op.layer) else {
                        // It fills a dropped layer's cross-attention, as the product before it does.
                        ops.pop();
                        self.matrices.pop();
                        continue;
                    };
                    op.layer = layer;
                    op.heads = self.heads(op.heads);
                    op.column = op.column.min(op.heads.query * op.heads.size);
                }
                Op::Attention(op) => self.attention(op),
            }
            ops.push(op);
        }
        Stage { widths, ops, output: whole.output }
    }

    fn attention(&mut self, op: &mut Attention) {
        op.layer = self.cache_layer(op.pool(), op.layer).expect("its own layer was kept");
        op.heads = self.heads(op.heads);
        // T5 leaves this to its weights.
        op.scale = (op.heads.size as f32).sqrt().recip();
        op.window = op.window.map(|window| window.min(WINDOW));
        op.sinks.iter_mut().for_each(|id| self.vector(id, "weight", op.heads.query));
        match &mut op.bias {
            Bias::None => {}
            Bias::Relative { table, reach } => {
                self.vector(table, "bias", op.heads.query * (2 * *reach + 1));
            }
            Bias::Disentangled { table, reach } => {
                *reach = LONGEST;
                self.vector(table, "bias", 2 * op.heads.query * op.heads.size * (2 * LONGEST + 1));
            }
            Bias::Alibi { slopes } | Bias::RoundedAlibi { slopes } => {
                let slope = |head| 0.5f32.powi(head as i32 % 8);
                *slopes = self.push(Vector::Constant((0..op.heads.query).map(slope).collect()));
            }
        }
    }

    fn experts(&mut self, op: &mut Experts, width: usize) {
        let inner = self.whole.matrix(op.down).inputs().min(self.peers * EXPERT_WIDTH);
        op.chosen = op.chosen.min(CHOSEN);
        self.matrices_of(EXPERTS, &mut op.up, &[inner; 2], width);
        self.matrices_of(EXPERTS, &mut op.down, &[width], inner);
        op.down_bias.iter_mut().for_each(|id| self.vector(id, "bias", EXPERTS * width));
        if let Some(id) = &mut op.up_bias {
            let tensor = Tensor {
                names: vec![format!("{}.bias", self.vectors.len())],
                shape: vec![EXPERTS, 2 * inner],
            };
            *id = self.push(Vector::Unzipped { tensor, columns: 0..inner });
        }
    }

    fn cache_layer(&self, pool: Pool, whole: usize) -> Option<usize> {
        self.cache_layers.iter().filter(|kept| kept.0 == pool).position(|kept| kept.1 == whole)
    }

    /// Replaces a matrix of the whole model by one of the same format, with these sections.
    fn matrix(&mut self, id: &mut MatrixId, outputs: &[usize], inputs: usize) {
        self.matrices_of(1, id, outputs, inputs);
    }

    fn matrices_of(&mut self, experts: usize, id: &mut MatrixId, outputs: &[usize], inputs: usize) {
        let index = self.matrices.len();
        let expert = if experts > 1 { ir::EXPERT } else { "0" };
        let section = |(section, &outputs)| {
            vec![Piece::whole(format!("{index}.{expert}.{section}.weight"), [outputs, inputs])]
        };
        let sections = outputs.iter().enumerate().map(section).collect();
        self.matrices.push(Matrix { sections, experts, ..*self.whole.matrix(*id) });
        *id = MatrixId(index);
    }

    /// Replaces a vector of the whole model. A `weight` lies around one, and a `bias` around zero.
    fn vector(&mut self, id: &mut VectorId, role: &str, elements: usize) {
        let names = vec![format!("{}.{role}", self.vectors.len())];
        *id =
            self.push(Vector::Stored(vec![(Tensor { names, shape: vec![elements] }, 0..elements)]));
    }

    fn push(&mut self, vector: Vector) -> VectorId {
        self.vectors.push(vector);
        VectorId(self.vectors.len() - 1)
    }
}

/// Programs that each go one operation further into a miniature, and give that operation's result
/// as hidden states.
pub fn prefixes(miniature: &Program) -> impl Iterator<Item = Program> {
    let Program { encoder, decoder, head, .. } = miniature;
    let identity = |width: usize| Stage { widths: vec![width], ops: Vec::new(), output: Value(0) };
    let as_decoder = move |encoder: Option<Stage>, stage: Stage| {
        (encoder, identity(stage.width(stage.output)), stage)
    };
    // An encoder alone is a decoder stage, as BERT is.
    let encoders = encoder.iter().flat_map(cuts).map(move |stage| as_decoder(None, stage));
    let decoders = cuts(decoder).map(move |stage| as_decoder(encoder.clone(), stage));
    let heads = cuts(head).map(|stage| (encoder.clone(), stage, decoder.clone()));
    encoders.chain(decoders).chain(heads).map(|(encoder, head, decoder)| {
        let mut prefix = Program { encoder, decoder, head, ..miniature.clone() };
        let used = prefix.ops().flat_map(Op::matrices).count();
        prefix.matrices.truncate(used);
        prefix
    })
}

fn cuts(stage: &Stage) -> impl Iterator<Item = Stage> {
    // What a kernel writes to the cache shows only in attention, and it may rotate as it writes.
    let shows = |&end: &usize| !matches!(stage.ops[end], Op::Rotate(_) | Op::Store(_));
    (0..stage.ops.len()).filter(shows).map(|end| {
        let output = result(&stage.ops[end]);
        Stage { widths: stage.widths.clone(), ops: stage.ops[..=end].to_vec(), output }
    })
}

fn result(op: &Op) -> Value {
    *op.values().last().expect("every operation has a value")
}
