//! Programs of a few operations, whose last value is read back as logits.

use std::ops::Range;

use fastrand::Rng;
use ir::{
    Backend, Batch, Capacity, Embed, Float, Index, Matrix, MatrixId, Op, Pick, Piece, Precision,
    Program, Quantization, ReadError, Stage, Step, Tensor, TensorSource, Value, Vector, VectorId,
};
use plain::Interpreter;
use plimsoll_cpu::{Cpu, CpuSizes, Isa, Setup};

pub const TOKENS: usize = 50;
pub const PAGES: usize = 64;
const ROWS: usize = 320;

pub fn instruction_sets() -> impl Iterator<Item = Isa> {
    Isa::available().into_iter().chain([Isa::emulated()])
}

/// Whether int8 sums in 16 bits there, as on x86 without VNNI.
pub fn sums_halves(isa: Isa) -> bool {
    ["plain", "avx2", "avx512"].contains(&isa.to_string().as_str())
}

/// Whether attention multiplies pairs of bfloat16 there.
pub fn has_pairs(isa: Isa) -> bool {
    ["emulated", "avx512-bf16"].contains(&isa.to_string().as_str())
}

pub const FLOAT32: Precision = Precision::new(Float::Float32, None);
pub const PRECISIONS: [Precision; 5] = [
    FLOAT32,
    Precision::new(Float::Bfloat16, None),
    Precision::new(Float::Float16, None),
    Precision::new(Float::Float16, Some(Quantization::Int8)),
    Precision::new(Float::Float16, Some(Quantization::Int4)),
];

/// Weights that lose nothing to rounding, so that one tight bound suits every precision.
///
/// They are multiples of 1/128, and every 64 reach 127/128. With `nibbles`, those of a matrix are
/// instead -8 to 7 times a power of two that changes every 64. With `is_peaked`, a table has
/// 127/128 every 32 and small numbers between, which is what [halves](sums_halves) hold exactly.
#[derive(Default)]
pub struct Exact {
    pub nibbles: bool,
    pub is_peaked: bool,
}

impl TensorSource for Exact {
    fn contains(&self, _: &Tensor) -> bool {
        true
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        let is_table = tensor.names[0] == "table";
        for (weight, index) in out.iter_mut().zip(start..) {
            let channel = index / tensor.shape[1];
            let input = index % tensor.shape[1];
            let mut rng = Rng::with_seed(2 * index as u64 + u64::from(is_table));
            let sign = if rng.bool() { 1.0 } else { -1.0 };
            *weight = if self.nibbles && !is_table {
                let step = [0.125, -0.0625, 0.03125][(channel + input / 64) % 3];
                step * if input.is_multiple_of(64) { -8.0 } else { f32::from(rng.i8(-7..8)) }
            } else if self.is_peaked && is_table {
                sign * [127.0, 0.0, f32::from(rng.u8(..9))][(input % 32).min(2)] / 128.0
            } else {
                sign * if input.is_multiple_of(64) { 127.0 } else { f32::from(rng.u8(..128)) }
                    / 128.0
            };
        }
        Ok(())
    }
}

/// Makes the first channel of the tensor of this name NaN.
pub struct Poisoned(pub &'static str);

impl TensorSource for Poisoned {
    fn contains(&self, _: &Tensor) -> bool {
        true
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        Exact::default().read(tensor, start, out)?;
        if tensor.names[0] == self.0 {
            out.iter_mut().take(tensor.shape[1].saturating_sub(start)).for_each(|x| *x = f32::NAN);
        }
        Ok(())
    }
}

pub struct Rig {
    pub program: Program,
    pub rng: Rng,
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        let stage = Stage { widths: Vec::new(), ops: Vec::new(), output: Value(0) };
        let (matrices, vectors) = Default::default();
        let program =
            Program { matrices, vectors, encoder: None, decoder: stage.clone(), head: stage };
        Self { program, rng: Rng::with_seed(seed) }
    }

    pub fn any<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn value(&mut self, width: usize) -> Value {
        self.program.decoder.widths.push(width);
        Value(self.program.decoder.widths.len() - 1)
    }

    pub fn vector(&mut self, length: usize, range: Range<f32>) -> VectorId {
        let random = |_| range.start + self.rng.f32() * (range.end - range.start);
        self.program.vectors.push(Vector::Constant((0..length).map(random).collect()));
        VectorId(self.program.vectors.len() - 1)
    }

    pub fn matrix(&mut self, name: &str, [outputs, inputs]: [usize; 2], gated: bool) -> MatrixId {
        let whole = Piece::whole(name.into(), [outputs, inputs]);
        let section = |outputs| vec![Piece { outputs, ..whole.clone() }];
        let sections = vec![section(0..outputs / 2), section(outputs / 2..outputs)];
        let coarsest = Some(if name == "table" { Quantization::Int8 } else { Quantization::Int4 });
        self.program.matrices.push(Matrix { coarsest, ..Matrix::new(sections, gated) });
        MatrixId(self.program.matrices.len() - 1)
    }

    /// A new value that holds each row's embedding.
    pub fn embed(&mut self, width: usize) -> Value {
        let table = self.matrix("table", [TOKENS, width], false);
        let output = self.value(width);
        self.push(Op::Embed(Embed { table, index: Index::Token, scale: 1.0, add: false, output }));
        output
    }

    pub fn push(&mut self, op: Op) {
        self.program.decoder.ops.push(op);
    }

    pub fn end(&mut self, output: Value) {
        self.program.decoder.output = output;
        self.program.head.widths = vec![self.program.decoder.width(output)];
    }

    /// A step of unrelated rows.
    pub fn rows(&mut self, count: usize) -> Step {
        let mut decoder = Batch::default();
        for _ in 0..count {
            decoder.tokens.push(self.rng.u32(..TOKENS as u32));
            decoder.positions.push(self.rng.u32(..TOKENS as u32 - 2));
        }
        Step { decoder, picks: pick_all(count), ..Step::default() }
    }

    pub fn capacity(&self) -> Capacity {
        Capacity {
            vocabulary: self.program.vocabulary(),
            sequences: ROWS,
            source_length: ROWS,
            own_length: ROWS,
            encoder_rows: 0,
            decoder_rows: ROWS,
            logit_rows: 7,
            edits: 0,
            pages: PAGES,
            window_pages: PAGES,
            head_width: None,
            float_width: 0,
        }
    }

    pub fn load(
        &self,
        precision: Precision,
        isa: Isa,
        threads: usize,
        source: &dyn TensorSource,
    ) -> Cpu {
        let program = self.program.clone();
        let capacity = self.capacity();
        let layout = plan::lay_out(&program, &capacity, &CpuSizes { precision, threads });
        Cpu::load(Setup { program, capacity, layout, precision, threads, isa }, source).unwrap()
    }

    /// Checks that `steps` give the interpreter's results everywhere, and the same bits with one
    /// thread as with three.
    pub fn check(&self, steps: &[Step], precision: Precision, tolerance: f32) {
        let nibbles = precision.quantization == Some(Quantization::Int4);
        let is_int8 = precision.quantization == Some(Quantization::Int8);
        for is_peaked in [false, true] {
            let isas = instruction_sets().filter(|&isa| is_peaked == (is_int8 && sums_halves(isa)));
            self.check_with(isas, &Exact { nibbles, is_peaked }, steps, precision, tolerance);
        }
    }

    pub fn check_on(
        &self,
        source: &dyn TensorSource,
        steps: &[Step],
        precision: Precision,
        tolerance: f32,
    ) {
        self.check_with(instruction_sets(), source, steps, precision, tolerance);
    }

    pub fn check_with(
        &self,
        isas: impl Iterator<Item = Isa>,
        source: &dyn TensorSource,
        steps: &[Step],
        precision: Precision,
        tolerance: f32,
    ) {
        let interpreter = Interpreter::new(&self.program, &self.capacity(), source).unwrap();
        let mut interpreter = interpreter.with_cache(precision.cache);
        let mut expected = Vec::new();
        for step in steps {
            interpreter.run(step).unwrap();
            (0..step.picks.len()).for_each(|pick| expected.extend(interpreter.logits(pick)));
        }
        let largest = expected.iter().fold(1.0f32, |largest, x: &f32| largest.max(x.abs()));
        for isa in isas {
            let run = |threads| logits(&mut self.load(precision, isa, threads, source), steps);
            let actual = run(3);
            let context = format!("{isa}, {precision}, {:?}", self.program.decoder);
            assert_eq!(actual.len(), expected.len());
            for (actual, expected) in actual.iter().zip(&expected) {
                let error = (actual - expected).abs() / largest;
                assert!(error <= tolerance, "{actual} for {expected}: {context}");
            }
            assert!(run(1) == actual, "the threads changed a result: {context}");
        }
    }
}

pub fn pick_all(rows: usize) -> Vec<Pick> {
    (0..rows).map(|row| Pick { row, ..Pick::default() }).collect()
}

pub fn logits(cpu: &mut Cpu, steps: &[Step]) -> Vec<f32> {
    let mut all = Vec::new();
    steps.iter().for_each(|step| cpu.run_observed(step, |_, logits| all.extend(logits)));
    all
}
