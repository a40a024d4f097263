//! Builds a program, one operation at a time in the order that they run. Each result is a fresh
//! value.

use std::mem;

use ir::{
    Activation, Attention, Bias, Embed, Epilogue, Heads, Index, Linear, Matrix, MatrixId, Memory,
    Norm, NormHeads, NormKind, Op, Program, Quantization, Stage, Store, Value, Vector, VectorId,
};

use crate::module::{Module, Projection};

/// Collects the encoder if there is one, then the decoder, then the head.
pub struct Builder {
    norm: NormKind,
    epsilon: f32,
    matrices: Vec<Matrix>,
    vectors: Vec<Vector>,
    encoder: Option<Stage>,
    widths: Vec<usize>,
    ops: Vec<Op>,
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
}

/// What follows the decoder: its last norm if it has one, then the projection to logits.
pub struct Head {
    /// The final norm, and a factor that its output is multiplied by.
    pub norm: Option<(Module, f32)>,
    pub matrix: MatrixId,
    pub bias: Option<Vector>,
}

impl Attend {
    /// Scaled dot-product attention, with no bias, cap or window.
    pub fn scaled(heads: Heads, memory: Memory) -> Self {
        let scale = (heads.size as f64).sqrt().recip() as f32;
        Self { heads, memory, scale, softcap: None, bias: Bias::None, window: None }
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
        Self { norm: Some((norm, 1.0)), matrix, bias: None }
    }
}

impl Builder {
    /// Starts a program whose norms are all of one kind.
    pub fn new(norm: NormKind, epsilon: f64) -> Self {
        Self {
            norm,
            epsilon: epsilon as f32,
            matrices: Vec::new(),
            vectors: Vec::new(),
            encoder: None,
            widths: Vec::new(),
            ops: Vec::new(),
        }
    }

    fn value(&mut self, width: usize) -> Value {
        self.widths.push(width);
        Value(self.widths.len() - 1)
    }

    pub fn vector(&mut self, vector: Vector) -> VectorId {
        self.vectors.push(vector);
        VectorId(self.vectors.len() - 1)
    }

    fn matrix(&mut self, projections: &[Projection], inputs: usize, gated: bool) -> MatrixId {
        let sections = projections.iter().map(|projection| projection.pieces(inputs)).collect();
        self.matrices.push(Matrix { sections, gated, coarsest: Some(Quantization::Int4) });
        MatrixId(self.matrices.len() - 1)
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

    pub fn embed(&mut self, table: MatrixId, scale: f32) -> Value {
        let output = self.value(self.matrices[table.0].inputs());
        self.ops.push(Op::Embed(Embed { table, index: Index::Token, scale, add: false, output }));
        output
    }

    /// Adds learned embeddings of `positions` positions, which follow `offset` unused entries.
    pub fn add_positions(&mut self, to: Value, module: Module, positions: usize, offset: usize) {
        let table = self.table(module, offset + positions, self.widths[to.0]);
        let index = Index::Position { offset };
        self.ops.push(Op::Embed(Embed { table, index, scale: 1.0, add: true, output: to }));
    }

    /// Adds learned positions as fairseq's encoders, such as RoBERTa, count them: they start after
    /// the id `pad`, and skip padding tokens.
    pub fn add_unpadded_positions(
        &mut self,
        to: Value,
        module: Module,
        entries: usize,
        pad: usize,
    ) {
        let table = self.table(module, entries, self.widths[to.0]);
        let index = Index::Unpadded { pad: pad as u32 };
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
        self.norm_with_gain(input, module, 1.0)
    }

    fn norm_with_gain(&mut self, input: Value, module: Module, gain: f32) -> Value {
        let kind = self.norm;
        let epsilon = self.epsilon;
        let width = self.widths[input.0];
        let stored = |name| Vector::Stored(vec![(module.tensor(name, &[width]), 0..width)]);
        let scale = self.vector(stored("weight"));
        let shift = (kind == NormKind::Layer).then(|| self.vector(stored("bias")));
        let output = self.value(width);
        self.ops.push(Op::Norm(Norm { kind, input, scale, shift, epsilon, gain, output }));
        output
    }

    /// Applies several projections at once, and leaves their results side by side.
    pub fn linear(&mut self, input: Value, projections: &[Projection]) -> Value {
        self.project(input, projections, Epilogue::None, None)
    }

    pub fn activate(&mut self, input: Value, up: Projection, activation: Activation) -> Value {
        self.project(input, &[up], Epilogue::Activate(activation), None)
    }

    /// `activation(gate) × up`.
    pub fn gate(
        &mut self,
        input: Value,
        gate_up: [Projection; 2],
        activation: Activation,
    ) -> Value {
        self.project(input, &gate_up, Epilogue::Gate(activation), None)
    }

    /// Projects `input` through `module`, and adds the result to the residual stream.
    pub fn add(&mut self, residual: Value, input: Value, module: Module) {
        let down = module.outputs(self.widths[residual.0]);
        self.project(input, &[down], Epilogue::Add, Some(residual));
    }

    fn project(
        &mut self,
        input: Value,
        projections: &[Projection],
        epilogue: Epilogue,
        output: Option<Value>,
    ) -> Value {
        let gated = matches!(epilogue, Epilogue::Gate(_));
        let matrix = self.matrix(projections, self.widths[input.0], gated);
        let bias: Vec<_> = projections.iter().flat_map(Projection::bias).collect();
        let bias = (!bias.is_empty()).then(|| self.vector(Vector::Stored(bias)));
        let width = self.matrices[matrix.0].outputs() / if gated { 2 } else { 1 };
        let output = output.unwrap_or_else(|| self.value(width));
        self.ops.push(Op::Linear(Linear { input, matrix, bias, lora: None, epilogue, output }));
        output
    }

    pub fn angles(&mut self, frequencies: Vec<f32>) -> Value {
        let output = self.value(2 * frequencies.len());
        let frequencies = self.vector(Vector::Constant(frequencies));
        self.ops.push(Op::Angles { frequencies, output });
        output
    }

    /// Normalizes each query and key of `fused`, with the scales of these two modules.
    pub fn norm_heads(&mut self, fused: Value, heads: Heads, modules: [Module; 2]) {
        let scales = modules.map(|module| (module.tensor("weight", &[heads.size]), 0..heads.size));
        let scales = self.vector(Vector::Stored(scales.into()));
        let epsilon = self.epsilon;
        self.ops.push(Op::NormHeads(NormHeads { value: fused, heads, scales, epsilon }));
    }

    /// Rotates the queries and keys of `fused`, which holds queries, keys and values.
    pub fn rotate(&mut self, fused: Value, heads: Heads, angles: Value) {
        self.ops.push(Op::Rotate { value: fused, heads: heads.query + heads.key_value, angles });
    }

    /// Caches the keys and values of `fused`, then attends from its queries.
    pub fn self_attention(&mut self, fused: Value, attend: Attend, layer: usize) -> Value {
        // An encoder layer is done with its keys before the next begins, so all use layer 0 of the
        // cache.
        let layer = if attend.memory == Memory::Source { 0 } else { layer };
        self.store(fused, attend.heads.query * attend.heads.size, attend, layer);
        self.attention(fused, attend, layer)
    }

    /// Caches the keys and values that start at `column` of `input`.
    pub fn store(&mut self, input: Value, column: usize, attend: Attend, layer: usize) {
        let Attend { heads, memory, .. } = attend;
        self.ops.push(Op::Store(Store { input, column, heads, memory, layer }));
    }

    /// Attends from `query` to what the cache holds.
    pub fn attention(&mut self, query: Value, attend: Attend, layer: usize) -> Value {
        let Attend { heads, memory, scale, softcap, bias, window } = attend;
        let output = self.value(heads.query * heads.size);
        let attention =
            Attention { query, heads, memory, layer, scale, softcap, bias, window, output };
        self.ops.push(Op::Attention(attention));
        output
    }

    fn end_stage(&mut self, output: Value) -> Stage {
        Stage { widths: mem::take(&mut self.widths), ops: mem::take(&mut self.ops), output }
    }

    pub fn end_encoder(&mut self, output: Value) {
        self.encoder = Some(self.end_stage(output));
    }

    /// Ends the decoder at `output`, and adds the head that gives logits.
    pub fn finish(self, output: Value, Head { norm, matrix, bias }: Head) -> Program {
        self.finish_with(output, |net, mut x| {
            if let Some((module, gain)) = norm {
                x = net.norm_with_gain(x, module, gain);
            }
            net.logits(x, matrix, bias)
        })
    }

    /// The LM head: projects `input` to a logit for each token of the vocabulary.
    pub fn logits(&mut self, input: Value, matrix: MatrixId, bias: Option<Vector>) -> Value {
        let bias = bias.map(|bias| self.vector(bias));
        let output = self.value(self.matrices[matrix.0].outputs());
        self.ops.push(Op::Linear(Linear {
            input,
            matrix,
            bias,
            lora: None,
            epilogue: Epilogue::None,
            output,
        }));
        output
    }

    /// A sequence classification head: a pooler layer, then the projection to labels. Both are too
    /// small to be worth quantizing.
    pub fn classify(&mut self, x: Value, pool: (Module, Activation), labels: Projection) -> Value {
        let pooled = self.activate(x, pool.0.outputs(self.widths[x.0]), pool.1);
        self.never_quantize(MatrixId(self.matrices.len() - 1));
        self.label(pooled, labels)
    }

    pub fn label(&mut self, x: Value, labels: Projection) -> Value {
        let scores = self.linear(x, &[labels]);
        self.never_quantize(MatrixId(self.matrices.len() - 1));
        scores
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
