//! Programs of a few operations, whose last value is read back, on the emulator and the interpreter.

use std::ops::Range;
use std::sync::Arc;

use ir::{
    Backend, Capacity, Embed, Float, Fp8, Index, Matrix, MatrixId, Op, PAGE_TOKENS, Pick, Piece,
    Precision, Program, Quantization, Shards, Span, Stage, Step, TensorSource, Value, Vector,
    VectorId,
};
use plain::{CoarseWeights, Interpreter};

use crate::{Cuda, CudaSizes, Emulator, Setup};

pub const TOKENS: usize = 50;
/// The two ways through `pipeline.cuh`.
pub const AMPERE: u32 = 80;
pub const TURING: u32 = 75;

pub const fn float(float: Float) -> Precision {
    Precision::new(float, None)
}

pub const fn quantized(to: Quantization) -> Precision {
    Precision::new(Float::Float16, Some(to))
}

pub struct Rig {
    pub program: Program,
    /// The most rows in a step, and the longest sequence. The cache has room for two.
    length: usize,
}

impl Rig {
    /// A program that begins with embeddings, and the value that holds them.
    pub fn new(length: usize, width: usize) -> (Self, Value) {
        let stage = Stage { widths: Vec::new(), ops: Vec::new(), output: Value(0) };
        let program = Program {
            matrices: Vec::new(),
            vectors: Vec::new(),
            encoder: None,
            decoder: stage.clone(),
            head: stage,
        };
        let mut rig = Self { program, length };
        let table = rig.matrix([TOKENS, width], false);
        let output = rig.value(width);
        let scale = (width as f32).sqrt();
        rig.push(Op::Embed(Embed { table, index: Index::Token, scale, add: false, output }));
        (rig, output)
    }

    /// A new value, which is the program's result until there is another.
    pub fn value(&mut self, width: usize) -> Value {
        let Program { decoder, head, .. } = &mut self.program;
        decoder.output = Value(decoder.widths.len());
        decoder.widths.push(width);
        head.widths = vec![width];
        decoder.output
    }

    pub fn vector(&mut self, length: usize, range: Range<f32>) -> VectorId {
        let mut rng = fastrand::Rng::with_seed(self.program.vectors.len() as u64);
        let random = |_| range.start + rng.f32() * (range.end - range.start);
        self.program.vectors.push(Vector::Constant((0..length).map(random).collect()));
        VectorId(self.program.vectors.len() - 1)
    }

    pub fn matrix(&mut self, [outputs, inputs]: [usize; 2], gated: bool) -> MatrixId {
        let id = self.program.matrices.len();
        let whole = Piece::whole(format!("{id}.{}.weight", ir::EXPERT), [outputs, inputs]);
        let section = |outputs| vec![Piece { outputs, ..whole.clone() }];
        let sections = vec![section(0..outputs / 2), section(outputs / 2..outputs)];
        self.program.matrices.push(Matrix::new(sections, gated));
        MatrixId(id)
    }

    pub fn push(&mut self, op: Op) {
        self.program.decoder.ops.push(op);
    }

    fn capacity(&self) -> Capacity {
        Capacity {
            vocabulary: TOKENS,
            sequences: 4,
            source_length: self.length,
            own_length: self.length,
            encoder_rows: 0,
            decoder_rows: 2 * self.length,
            logit_rows: 2 * self.length,
            edits: 0,
            pages: 2 * self.length.div_ceil(PAGE_TOKENS),
            window_pages: self
                .program
                .window()
                .map_or(0, |_| 2 * self.length.div_ceil(PAGE_TOKENS)),
            head_width: Some(self.program.outputs()),
            float_width: 0,
        }
    }

    pub fn load(&self, precision: Precision, capability: u32, source: &dyn TensorSource) -> Cuda {
        let capacity = self.capacity();
        let setup = Setup {
            shards: Arc::new(Shards::whole(&self.program)),
            layouts: vec![plan::lay_out(
                &self.program,
                &capacity,
                &CudaSizes { precision, peers: 1 },
            )],
            capacity,
            precision,
            depth: 1,
            capability,
            timeout: None,
            warms_up: false,
            beside_bytes: 0,
            is_apart: false,
        };
        Cuda::load(Box::new(Emulator::new(1).of_capability(capability)), setup, source).unwrap()
    }

    /// The interpreter's results, on [`CoarseWeights`].
    pub fn expected(&self, step: &Step) -> Vec<Vec<f32>> {
        rows(&mut Interpreter::new(&self.program, &self.capacity(), &CoarseWeights).unwrap(), step)
    }

    pub fn expected_with(&self, cache: Fp8, step: &Step) -> Vec<Vec<f32>> {
        let interpreter =
            Interpreter::new(&self.program, &self.capacity(), &CoarseWeights).unwrap();
        rows(&mut interpreter.with_cache(Some(cache)), step)
    }

    /// A step with these positions of sequence 0 or 1, whose pages alternate. Each row is picked.
    pub fn step(&self, slices: &[(u32, Range<usize>)]) -> Step {
        let mut step = Step::default();
        for (sequence, positions) in slices {
            let batch = &mut step.decoder;
            let first_row = batch.rows();
            let first_page = step.pages.len();
            let length = positions.end;
            batch.positions.extend(positions.clone().map(|position| position as u32));
            let token = |at: usize| ((at * at / 3 + at) as u32 + sequence) % TOKENS as u32;
            batch.tokens.extend(positions.clone().map(token));
            let pages = 0..length.div_ceil(PAGE_TOKENS) as u32;
            step.pages.extend(pages.map(|page| 2 * page + sequence));
            let pages = first_page..step.pages.len();
            batch.states.push(*sequence);
            batch.own.push(Span { rows: first_row..batch.rows(), pages, length });
        }
        step.decoder.source = step.decoder.own.clone();
        step.picks.extend((0..step.decoder.rows()).map(|row| Pick { row, ..Pick::default() }));
        step
    }
}

pub fn rows(backend: &mut dyn Backend, step: &Step) -> Vec<Vec<f32>> {
    backend.run(step).unwrap();
    (0..step.picks.len()).map(|pick| backend.picked(pick).head_output.to_vec()).collect()
}

/// Checks that no error is more than `precision` explains, beside the largest result.
pub fn assert_near(found: &[Vec<f32>], expected: &[Vec<f32>], precision: Precision) {
    let tolerance = match (precision.float, precision.quantization) {
        (Float::Float32, None) => 1e-5,
        (Float::Float16, None) => 3e-3,
        _ => 2e-2,
    };
    let [found, expected] = [found, expected].map(<[_]>::concat);
    assert_eq!(found.len(), expected.len());
    let largest = expected.iter().fold(0f32, |largest, x| largest.max(x.abs()));
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let is_near = (found - expected).abs() <= tolerance * largest;
        assert!(is_near, "{precision}: number {index} is {found}, not {expected}");
    }
}
