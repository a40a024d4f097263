//! A small model that needs the same kernels as a given one.
//!
//! It has each kind of layer once, with the same operations, formats, head size and grouping of
//! heads. Its widths are cut down, and its weights are whatever a source makes up for their names.

use std::mem::discriminant;
use std::ops::Range;

use ir::{
    Attention, Bias, Epilogue, Heads, Index, Matrix, MatrixId, Op, Origin, Piece, Program,
    RANK_GRAIN, Stage, Store, Tensor, Value, Vector, VectorId,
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

/// The miniature of `whole`. It can be split over `peers` with tensor parallelism, or into `layers`
/// by whole layers, if `whole` can.
pub fn of(whole: &Program, generates: bool, peers: usize, layers: usize) -> Program {
    let mut shrinker = Shrinker {
        whole,
        key_value_heads: peers.max(2),
        other_width: peers * OTHER_WIDTH,
        vocabulary: whole.vocabulary().clamp(LEAST_VOCABULARY, OTHER_WIDTH),
        cache_layers: Vec::new(),
        matrices: Vec::new(),
        vectors: Vec::new(),
    };
    let (decoder, kept) = distinct_layers(&whole.decoder, layers);
    shrinker.cache_layers = kept;
    let encoder = whole.encoder.as_ref().map(|stage| distinct_layers(stage, 1).0);
    let encoder = encoder.map(|stage| shrinker.stage(stage, false));
    let decoder = shrinker.stage(decoder, false);
    let head = shrinker.stage(whole.head.clone(), generates);
    Program { matrices: shrinker.matrices, vectors: shrinker.vectors, encoder, decoder, head }
}

/// The operations of each layer. A layer ends with the last residual addition before the next
/// stores its keys.
fn layers(stage: &Stage) -> Vec<Range<usize>> {
    let last_attention = stage.ops.iter().rposition(|op| matches!(op, Op::Attention(_)));
    let mut bounds = Vec::new();
    let mut after_sum = 0;
    for (index, op) in stage.ops.iter().enumerate() {
        match op {
            Op::Linear(op) if op.epilogue == Epilogue::Add => after_sum = index + 1,
            Op::Store(_) if Some(index) < last_attention => bounds.push(after_sum),
            _ => {}
        }
    }
    bounds.push(after_sum);
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// All that decides which kernels a layer needs.
fn kind(ops: &[Op]) -> impl PartialEq + use<> {
    let own = ops.iter().filter(|op| !matches!(op, Op::Embed(_) | Op::Angles { .. }));
    let kind = |op: &Op| match op {
        Op::Linear(linear) => (discriminant(op), Some(linear.epilogue), None),
        Op::Attention(Attention { heads, memory, softcap, bias, window, .. }) => {
            (discriminant(op), None, Some((*heads, *memory, *softcap, discriminant(bias), *window)))
        }
        _ => (discriminant(op), None, None),
    };
    own.map(kind).collect::<Vec<_>>()
}

/// Keeps the first `least` layers, and the first of each other kind. It also gives their indices.
fn distinct_layers(whole: &Stage, least: usize) -> (Stage, Vec<usize>) {
    let layers = layers(whole);
    let kinds: Vec<_> = layers.iter().map(|layer| kind(&whole.ops[layer.clone()])).collect();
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
    for op in &mut ops {
        if let Op::Norm(op) = op {
            op.input = aliases[op.input.0];
        } else if let Op::Linear(op) = op {
            op.input = aliases[op.input.0];
            op.output = aliases[op.output.0];
        }
    }
    (Stage { widths: whole.widths.clone(), ops, output: aliases[whole.output.0] }, kept)
}

/// Gives each operation new weights, in the order of the operations.
struct Shrinker<'a> {
    whole: &'a Program,
    key_value_heads: usize,
    /// Each peer's share of an MLP has the greatest width.
    other_width: usize,
    vocabulary: usize,
    /// The layers of the whole model's cache that remain.
    cache_layers: Vec<usize>,
    matrices: Vec<Matrix>,
    vectors: Vec<Vector>,
}

impl Shrinker<'_> {
    fn heads(&self, whole: Heads) -> Heads {
        let key_value = whole.key_value.min(self.key_value_heads);
        Heads { query: key_value * whole.group(), key_value, ..whole }
    }

    fn stage(&mut self, whole: Stage, gives_logits: bool) -> Stage {
        let stream = self.whole.head.width(Value(0));
        let cut =
            |width: usize| width.min(if width == stream { STREAM_WIDTH } else { self.other_width });
        // A value that holds heads has a section for each of queries, keys and values.
        let mut sections: Vec<_> = whole.widths.iter().map(|&width| vec![cut(width)]).collect();
        let mut rotated = vec![0; sections.len()];
        for op in whole.ops.iter().rev() {
            match *op {
                Op::Angles { output, .. } => sections[output.0] = vec![whole.width(output)],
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
                _ => {}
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
                        Index::Unpadded { pad } => pad as usize + 1 + LONGEST,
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
                Op::Angles { frequencies, .. } => {
                    *frequencies = self.push(self.whole.vectors[frequencies.0].clone());
                }
                Op::Rotate { value, heads, .. } => *heads = rotated[value.0],
                Op::NormHeads(op) => {
                    op.heads = self.heads(op.heads);
                    self.vector(&mut op.scales, "weight", 2 * op.heads.size);
                }
                Op::Store(op) => {
                    let Some(layer) = self.cache_layer(op.layer) else {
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
        op.layer = self.cache_layer(op.layer).expect("its own layer was kept");
        op.heads = self.heads(op.heads);
        // T5 leaves this to its weights.
        op.scale = (op.heads.size as f32).sqrt().recip();
        op.window = op.window.map(|window| window.min(WINDOW));
        match &mut op.bias {
            Bias::None => {}
            Bias::Relative { table, reach } => {
                self.vector(table, "bias", op.heads.query * (2 * *reach + 1));
            }
            Bias::Alibi { slopes } => {
                let slope = |head| 0.5f32.powi(head as i32 % 8);
                *slopes = self.push(Vector::Constant((0..op.heads.query).map(slope).collect()));
            }
        }
    }

    fn cache_layer(&self, whole: usize) -> Option<usize> {
        self.cache_layers.iter().position(|&kept| kept == whole)
    }

    /// Replaces a matrix of the whole model by one of the same format, with these sections.
    fn matrix(&mut self, id: &mut MatrixId, outputs: &[usize], inputs: usize) {
        let index = self.matrices.len();
        let section = |(section, &outputs): (usize, &usize)| {
            let names = vec![format!("{index}.{section}.weight")];
            let tensor = Tensor { names, shape: vec![outputs, inputs] };
            vec![Piece { tensor, origin: Origin::Stored, outputs: 0..outputs, inputs: 0..inputs }]
        };
        let sections = outputs.iter().enumerate().map(section).collect();
        self.matrices.push(Matrix { sections, ..*self.whole.matrix(*id) });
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
        let ops = prefix.stages().flat_map(|stage| &stage.ops);
        let used = ops.filter(|op| matches!(op, Op::Embed(_) | Op::Linear(_))).count();
        prefix.matrices.truncate(used);
        prefix
    })
}

fn cuts(stage: &Stage) -> impl Iterator<Item = Stage> {
    // What a kernel writes to the cache shows only in attention, and it may rotate as it writes.
    let shows = |&end: &usize| !matches!(stage.ops[end], Op::Rotate { .. } | Op::Store(_));
    (0..stage.ops.len()).filter(shows).map(|end| {
        let output = result(&stage.ops[end]);
        Stage { widths: stage.widths.clone(), ops: stage.ops[..=end].to_vec(), output }
    })
}

fn result(op: &Op) -> Value {
    *op.values().last().expect("every operation has a value")
}
