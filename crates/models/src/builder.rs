//! Builds a program, one operation at a time in the order that they run. Each result is a fresh
//! value.

use std::mem;
use std::ops::Range;

use ir::{
    Activation, Angles, Attention, Bias, Embed, Epilogue, Extension, Extent, Heads, Index, Input,
    Linear, Matrix, MatrixId, Memory, Multiply, Norm, NormHeads, NormKind, Op, Pairs, Piece,
    Program, Quantization, Rotate, Stage, Store, Tensor, Unfold, Value, Vector, VectorId,
};

use crate::module::{Module, Projection};
use crate::rope::Rope;

/// Collects the encoder if there is one, then the decoder, then the head.
pub struct Builder {
    norms: Norms,
    epsilon: f32,
    /// Whether layers that name the same tensors get one matrix, as ALBERT's do.
    pub shares_matrices: bool,
    matrices: Vec<Matrix>,
    vectors: Vec<Vector>,
    encoder: Option<Stage>,
    widths: Vec<usize>,
    ops: Vec<Op>,
}

/// The kind of all of a model's norms.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Norms {
    Rms,
    /// Gemma's, which scale by one more than their weights.
    RmsOnePlus,
    Layer,
    LayerWithoutShift,
}

/// A stage's rotary embeddings.
#[derive(Clone, Copy)]
pub struct Rotation {
    angles: Value,
    pairs: Pairs,
}

/// What the attention layers of a stage have in common.
#[derive(Clone, Copy)]
pub struct Attend {
    pub heads: Heads,
    pub memory: Memory,
    pub scale: f32,
    pub softcap: Option<f32>,
    pub bias: Bias,
    pub window: Option<usize>,
    pub sinks: Option<VectorId>,
}

/// What follows the decoder: its last norm if it has one, then the projection to logits.
pub struct Head {
    /// The final norm, and a factor that its output is multiplied by.
    pub norm: Option<(Module, f32)>,
    pub matrix: MatrixId,
    pub bias: Option<Vector>,
    pub softcap: Option<f32>,
}

impl Attend {
    /// Scaled dot-product attention, with no bias, cap or window.
    pub fn scaled(heads: Heads, memory: Memory) -> Self {
        let scale = (heads.size as f64).sqrt().recip() as f32;
        Self { heads, memory, scale, softcap: None, bias: Bias::None, window: None, sinks: None }
    }

    /// The projections to queries, keys and values, given their names within `module`.
    pub fn projections(&self, module: &Module, names: [&str; 3]) -> [Projection; 3] {
        let Heads { query, key_value, size } = self.heads;
        let counts = [query, key_value, key_value];
        std::array::from_fn(|index| module.at(names[index]).outputs(counts[index] * size))
    }
}

impl Head {
    pub fn normed(norm: Module, matrix: MatrixId) -> Self {
        Self { norm: Some((norm, 1.0)), matrix, bias: None, softcap: None }
    }
}

impl Builder {
    pub fn new(norms: Norms, epsilon: f64) -> Self {
        Self {
            norms,
            epsilon: epsilon as f32,
            shares_matrices: false,
            matrices: Vec::new(),
            vectors: Vec::new(),
            encoder: None,
            widths: Vec::new(),
            ops: Vec::new(),
        }
    }

    /// Applies to the norms that follow.
    pub fn set_epsilon(&mut self, epsilon: f64) {
        self.epsilon = epsilon as f32;
    }

    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    pub fn value(&mut self, width: usize) -> Value {
        self.widths.push(width);
        Value(self.widths.len() - 1)
    }

    pub fn vector(&mut self, vector: Vector) -> VectorId {
        self.vectors.push(vector);
        VectorId(self.vectors.len() - 1)
    }

    /// A tensor, whole.
    pub fn stored(&mut self, tensor: Tensor) -> VectorId {
        self.vector(Vector::Stored(whole([tensor])))
    }

    pub fn matrix(&mut self, projections: &[Projection], inputs: usize, gated: bool) -> MatrixId {
        let sections = projections.iter().map(|projection| projection.pieces(inputs)).collect();
        self.declare(Matrix { experts: projections[0].experts(), ..Matrix::new(sections, gated) })
    }

    fn declare(&mut self, matrix: Matrix) -> MatrixId {
        let same = self.matrices.iter().position(|it| self.shares_matrices && *it == matrix);
        MatrixId(same.unwrap_or_else(|| {
            self.matrices.push(matrix);
            self.matrices.len() - 1
        }))
    }

    /// A matrix with a section for each piece.
    fn matrix_of(&mut self, pieces: Vec<Piece>) -> MatrixId {
        self.declare(Matrix::new(pieces.into_iter().map(|piece| vec![piece]).collect(), false))
    }

    /// Declares an embedding table or an LM head. Declaring the same tensor again, as tied weights
    /// do, returns the same matrix.
    pub fn table(&mut self, module: Module, entries: usize, width: usize) -> MatrixId {
        let projection = [module.outputs(entries)];
        let sections = [projection[0].pieces(width)];
        if let Some(index) = self.matrices.iter().position(|matrix| matrix.sections == sections) {
            return MatrixId(index);
        }
        let id = self.matrix(&projection, width, false);
        self.matrices[id.0].coarsest = Some(Quantization::Int8);
        id
    }

    pub fn never_quantize(&mut self, matrix: MatrixId) {
        self.matrices[matrix.0].coarsest = None;
    }

    pub fn keep_last_unquantized(&mut self) {
        self.never_quantize(MatrixId(self.matrices.len() - 1));
    }

    /// Each row's floats.
    pub fn input(&mut self, width: usize) -> Value {
        let output = self.value(width);
        self.push(Op::Input(Input { output }));
        output
    }

    /// `width` columns for each row, from `before` ahead of its own.
    pub fn unfold(&mut self, input: Value, before: usize, width: usize) -> Value {
        let output = self.value(width);
        self.push(Op::Unfold(Unfold { input, before, add: false, output }));
        output
    }

    pub fn add_value(&mut self, output: Value, input: Value) {
        self.push(Op::Unfold(Unfold { input, before: 0, add: true, output }));
    }

    /// Each row's entry of a table of these pieces, added to `sum` if that is given.
    pub fn look_up(&mut self, entries: Vec<Piece>, index: Index, sum: Option<Value>) -> Value {
        let output = sum.unwrap_or_else(|| self.value(entries[0].inputs.len()));
        let table = self.matrix_of(entries);
        self.never_quantize(table);
        self.push(Op::Embed(Embed { table, index, scale: 1.0, add: sum.is_some(), output }));
        output
    }

    pub fn embed(&mut self, table: MatrixId, scale: f32) -> Value {
        let output = self.value(self.matrices[table.0].inputs());
        self.ops.push(Op::Embed(Embed { table, index: Index::Token, scale, add: false, output }));
        output
    }

    /// Adds learned embeddings of `positions` positions, which follow `offset` unused entries.
    pub fn add_positions(&mut self, to: Value, module: Module, positions: usize, offset: usize) {
        self.add_entries(to, module, offset + positions, Index::Position { offset });
    }

    /// Adds each row's entry of a table that has so many.
    pub fn add_entries(&mut self, to: Value, module: Module, entries: usize, index: Index) {
        let table = self.table(module, entries, self.widths[to.0]);
        self.ops.push(Op::Embed(Embed { table, index, scale: 1.0, add: true, output: to }));
    }

    /// Adds the token type embeddings. If the model has only one type, both texts of a pair get it.
    pub fn add_segments(&mut self, to: Value, module: Module, types: usize) {
        let entries = module.entries(types, &[0, usize::from(types > 1)]);
        let table = self.matrix(&[entries], self.widths[to.0], false);
        self.never_quantize(table);
        let index = Index::Segment;
        self.ops.push(Op::Embed(Embed { table, index, scale: 1.0, add: true, output: to }));
    }

    pub fn norm(&mut self, input: Value, module: Module) -> Value {
        self.norm_into(input, module, 1.0, None)
    }

    fn norm_into(&mut self, input: Value, module: Module, gain: f32, sum: Option<Value>) -> Value {
        let width = self.widths[input.0];
        let (kind, scale) = self.scales([module.tensor("weight", &[width])]);
        let shift =
            (self.norms == Norms::Layer).then(|| self.stored(module.tensor("bias", &[width])));
        let output = sum.unwrap_or_else(|| self.value(width));
        let epsilon = self.epsilon;
        let add = sum.is_some();
        self.ops.push(Op::Norm(Norm { kind, input, scale, shift, epsilon, gain, add, output }));
        output
    }

    fn scales<const N: usize>(&mut self, weights: [Tensor; N]) -> (NormKind, VectorId) {
        let (kind, scales) = match self.norms {
            Norms::Rms => (NormKind::Rms, Vector::Stored(whole(weights))),
            Norms::RmsOnePlus => (NormKind::Rms, Vector::OnePlus(whole(weights))),
            Norms::Layer | Norms::LayerWithoutShift => {
                (NormKind::Layer, Vector::Stored(whole(weights)))
            }
        };
        (kind, self.vector(scales))
    }

    /// Applies several projections at once, and leaves their results side by side.
    pub fn linear(&mut self, input: Value, projections: &[Projection]) -> Value {
        self.project(input, projections, Epilogue::None, false, None)
    }

    pub fn activate(&mut self, input: Value, up: &[Projection], activation: Activation) -> Value {
        self.project(input, up, Epilogue::Activate(activation), false, None)
    }

    /// `activation(gate) × up`.
    pub fn gate(
        &mut self,
        input: Value,
        gate_up: [Projection; 2],
        activation: Activation,
    ) -> Value {
        self.project(input, &gate_up, Epilogue::Gate(activation), false, None)
    }

    /// Projects `input` through `module`, and adds the result to the residual stream.
    pub fn add(&mut self, residual: Value, input: Value, module: Module) {
        let down = module.outputs(self.widths[residual.0]);
        self.project(input, &[down], Epilogue::Add, true, Some(residual));
    }

    /// The same through a matrix of these pieces.
    pub fn add_product(
        &mut self,
        residual: Value,
        input: Value,
        pieces: Vec<Piece>,
        bias: Option<Vector>,
    ) {
        let matrix = self.matrix_of(pieces);
        self.multiply_by(input, matrix, bias, Epilogue::Add, true, Some(residual));
    }

    /// Multiplies by a matrix of these pieces, which every device has whole.
    pub fn product(
        &mut self,
        input: Value,
        pieces: Vec<Piece>,
        bias: Option<Vector>,
        epilogue: Epilogue,
        output: Option<Value>,
    ) -> Value {
        let matrix = self.matrix_of(pieces);
        self.multiply_by(input, matrix, bias, epilogue, false, output)
    }

    /// Projects `input` through `module`, in place of what `output` holds.
    pub fn replace(&mut self, output: Value, input: Value, module: Module, ends_sublayer: bool) {
        let layer = module.outputs(self.widths[output.0]);
        self.project(input, &[layer], Epilogue::None, ends_sublayer, Some(output));
    }

    /// As [`Self::add`], with a norm on the projection, before it is added.
    pub fn add_normed(&mut self, residual: Value, input: Value, module: Module, norm: Module) {
        let down = module.outputs(self.widths[residual.0]);
        let branch = self.project(input, &[down], Epilogue::None, true, None);
        self.norm_into(branch, norm, 1.0, Some(residual));
    }

    /// Adds what `inner` makes of `x`, through `down`, to `x`. The norm comes first or last.
    pub fn sublayer(
        &mut self,
        x: Value,
        norms_first: bool,
        [norm, down]: [Module; 2],
        inner: impl FnOnce(&mut Self, Value) -> Value,
    ) -> Value {
        let h = if norms_first { self.norm(x, norm.clone()) } else { x };
        let h = inner(self, h);
        self.add(x, h, down);
        if norms_first { x } else { self.norm(x, norm) }
    }

    /// Multiplies `value` by an activated projection of `input`.
    pub fn multiply(&mut self, value: Value, input: Value, gate: Projection, how: Activation) {
        let by = self.activate(input, &[gate], how);
        if self.widths[by.0] == 1 {
            self.keep_last_unquantized();
        }
        self.ops.push(Op::Multiply(Multiply { by, value }));
    }

    fn project(
        &mut self,
        input: Value,
        projections: &[Projection],
        epilogue: Epilogue,
        reduce: bool,
        output: Option<Value>,
    ) -> Value {
        let matrix = self.matrix(projections, self.widths[input.0], epilogue.is_gate());
        let bias = Projection::joint_bias(projections, self.widths[input.0]);
        self.multiply_by(input, matrix, bias, epilogue, reduce, output)
    }

    fn multiply_by(
        &mut self,
        input: Value,
        matrix: MatrixId,
        bias: Option<Vector>,
        epilogue: Epilogue,
        reduce: bool,
        output: Option<Value>,
    ) -> Value {
        let bias = bias.map(|bias| self.vector(bias));
        let output = output.unwrap_or_else(|| self.value(self.matrices[matrix.0].width()));
        self.push(Op::Linear(Linear { input, matrix, bias, lora: None, epilogue, reduce, output }));
        output
    }

    pub fn rotation(&mut self, rope: &Rope, pairs: Pairs) -> Rotation {
        let output = self.value(2 * rope.frequencies.len());
        let mut constant = |values: &[f32]| self.vector(Vector::Constant(values.to_vec()));
        let frequencies = constant(&rope.frequencies);
        let extension = (rope.extension.as_ref())
            .map(|(after, extended)| Extension { after: *after, frequencies: constant(extended) });
        self.ops.push(Op::Angles(Angles { frequencies, extension, gain: rope.gain, output }));
        Rotation { angles: output, pairs }
    }

    /// Normalizes the queries and keys of `value`, with the `q_norm` and `k_norm` of `module`.
    pub fn norm_heads(&mut self, value: Value, heads: Heads, extent: Extent, module: &Module) {
        let weights =
            [("q_norm", heads.query), ("k_norm", heads.key_value)].map(|(name, count)| {
                let shape = match extent {
                    Extent::Shared => vec![heads.size],
                    Extent::Head => vec![count, heads.size],
                    Extent::Together => vec![count * heads.size],
                };
                module.at(name).tensor("weight", &shape)
            });
        let (kind, scales) = self.scales(weights);
        let epsilon = self.epsilon;
        self.ops.push(Op::NormHeads(NormHeads { kind, value, heads, extent, scales, epsilon }));
    }

    /// Rotates the queries and keys of `value`, which holds queries, keys and values.
    pub fn rotate(&mut self, value: Value, heads: Heads, Rotation { angles, pairs }: Rotation) {
        let size = heads.size;
        let heads = heads.query + heads.key_value;
        self.ops.push(Op::Rotate(Rotate { value, heads, size, pairs, angles }));
    }

    /// Caches the keys and values of `fused` in a new layer, then attends from its queries.
    pub fn self_attention(&mut self, fused: Value, attend: Attend) -> Value {
        let mut op = self.attending(fused, attend, 0);
        let Attend { heads, memory, .. } = attend;
        let pool = op.pool();
        // An encoder layer is done with its keys before the next begins, so all use layer 0 of the
        // cache.
        if memory == Memory::Own {
            let is_alike = |op: &&Op| matches!(op, Op::Store(op) if op.pool == pool);
            op.layer = self.ops.iter().filter(is_alike).count();
        }
        let column = heads.query * heads.size;
        self.push(Op::Store(Store { input: fused, column, heads, memory, pool, layer: op.layer }));
        self.attend(op)
    }

    /// Caches the keys and values of an encoder's output, for one layer of the decoder.
    pub fn store(&mut self, input: Value, attend: Attend, layer: usize) {
        let Attend { heads, memory, .. } = attend;
        self.push(Op::Store(Store {
            input,
            column: 0,
            heads,
            memory,
            pool: ir::Pool::Main,
            layer,
        }));
    }

    /// Attends from `query` to what the cache holds.
    pub fn attention(&mut self, query: Value, attend: Attend, layer: usize) -> Value {
        let op = self.attending(query, attend, layer);
        self.attend(op)
    }

    fn attending(&mut self, query: Value, attend: Attend, layer: usize) -> Attention {
        let Attend { heads, memory, scale, softcap, bias, window, sinks } = attend;
        let output = self.value(heads.query * heads.size);
        Attention { query, heads, memory, layer, scale, softcap, bias, window, sinks, output }
    }

    fn attend(&mut self, op: Attention) -> Value {
        let output = op.output;
        self.ops.push(Op::Attention(op));
        output
    }

    fn end_stage(&mut self, output: Value) -> Stage {
        Stage { widths: mem::take(&mut self.widths), ops: mem::take(&mut self.ops), output }
    }

    pub fn end_encoder(&mut self, output: Value) {
        self.encoder = Some(self.end_stage(output));
    }

    /// Ends the decoder at `output`, and adds the head that gives logits.
    pub fn finish(self, output: Value, Head { norm, matrix, bias, softcap }: Head) -> Program {
        self.finish_with(output, |net, mut x| {
            if let Some((module, gain)) = norm {
                x = net.norm_into(x, module, gain, None);
            }
            net.logits(x, matrix, bias, softcap)
        })
    }

    /// The LM head: projects `input` to a logit for each token of the vocabulary.
    pub fn logits(
        &mut self,
        input: Value,
        matrix: MatrixId,
        bias: Option<Vector>,
        softcap: Option<f32>,
    ) -> Value {
        let bias = bias.map(|bias| self.vector(bias));
        let output = self.value(self.matrices[matrix.0].outputs());
        let epilogue = softcap.map(Activation::Softcap).map_or(Epilogue::None, Epilogue::Activate);
        let reduce = false;
        self.push(Op::Linear(Linear { input, matrix, bias, lora: None, epilogue, reduce, output }));
        output
    }

    /// A sequence classification head: a pooler layer, then the projection to labels. Both are too
    /// small to be worth quantizing.
    pub fn classify(&mut self, x: Value, pool: (Module, Activation), labels: Projection) -> Value {
        let pooled = self.activate(x, &[pool.0.outputs(self.widths[x.0])], pool.1);
        self.keep_last_unquantized();
        self.scores(pooled, &[labels])
    }

    /// Projections to a few scores, such as a classifier's or a router's, which are never quantized.
    pub fn scores(&mut self, x: Value, projections: &[Projection]) -> Value {
        let scores = self.linear(x, projections);
        self.keep_last_unquantized();
        scores
    }

    /// Takes the projection to the vocabulary off a decoder's head, and puts `scores` in its place.
    pub fn replace_logits(program: Program, scores: Option<Projection>) -> Program {
        let Program { matrices, vectors, encoder, decoder, head: Stage { widths, ops, output } } =
            program;
        let mut net = Self { matrices, vectors, widths, ops, ..Self::new(Norms::Rms, 0.0) };
        let Some(Op::Linear(logits)) = net.ops.pop() else { unreachable!("a head ends in logits") };
        net.widths[output.0] = 0;
        for op in &mut net.ops {
            // It was there to scale the logits.
            if let Op::Norm(norm) = op {
                norm.gain = 1.0;
            }
        }
        let output = scores.map_or(logits.input, |scores| net.scores(logits.input, &[scores]));
        let head = net.end_stage(output);
        Program { matrices: net.matrices, vectors: net.vectors, encoder, decoder, head }.pruned()
    }

    /// Ends the decoder at `output`, and calls `head` to build the head from that value.
    pub fn finish_with(
        mut self,
        output: Value,
        head: impl FnOnce(&mut Self, Value) -> Value,
    ) -> Program {
        let decoder = self.end_stage(output);
        let input = self.value(decoder.width(output));
        let output = head(&mut self, input);
        let head = self.end_stage(output);
        let Self { matrices, vectors, encoder, .. } = self;
        Program { matrices, vectors, encoder, decoder, head }
    }
}

pub fn whole<const N: usize>(tensors: [Tensor; N]) -> Vec<(Tensor, Range<usize>)> {
    let with_range = |tensor: Tensor| (0..tensor.elements(), tensor);
    tensors.into_iter().map(with_range).map(|(range, tensor)| (tensor, range)).collect()
}
