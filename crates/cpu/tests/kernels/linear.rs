use ir::{
    Activation, Backend, Code, Epilogue, Float, Format, Linear, Op, Precision, Quantized,
    ReadError, Step, Table, Tensor, TensorSource,
};
use plain::{CoarseWeights, RandomWeights};

use crate::rig::{FLOAT32, PRECISIONS, Poisoned, Rig, instruction_sets, logits, pick_all};

/// One linear layer of a random shape, and a step for it.
pub fn layer(seed: u64) -> (Rig, Step) {
    let mut rig = Rig::new(seed);
    let inputs = rig.any(&[1, 3, 17, 63, 64, 65, 200, 513, 1100]);
    let width = rig.any(&[2, 15, 16, 17, 31, 33, 64, 100, 210]);
    let activation =
        rig.any(&[Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu]);
    let epilogues =
        [Epilogue::None, Epilogue::Add, Epilogue::Activate(activation), Epilogue::Gate(activation)];
    let epilogue = epilogues[seed as usize % 4];
    let gated = matches!(epilogue, Epilogue::Gate(_));
    let channels = if gated { 2 * width } else { width };
    let (input, output) = (rig.embed(inputs), rig.embed(width));
    let matrix = rig.matrix("matrix", [channels, inputs], gated);
    let bias = rig.rng.bool().then(|| rig.vector(channels, -1.0..1.0));
    rig.push(Op::Linear(Linear {
        input,
        matrix,
        bias,
        lora: None,
        epilogue,
        reduce: false,
        output,
    }));
    rig.end(output);
    let rows = if seed.is_multiple_of(13) { 270 } else { rig.rng.usize(1..28) };
    let step = rig.rows(rows);
    (rig, step)
}

#[test]
fn products_match_the_interpreter() {
    for seed in 0..40 {
        let (rig, step) = layer(seed);
        for precision in PRECISIONS {
            let tolerance = if precision.quantization.is_some() { 1e-4 } else { 2e-6 };
            rig.check(std::slice::from_ref(&step), precision, tolerance);
        }
    }
}

#[test]
fn so_do_those_in_every_format_that_a_checkpoint_may_have() {
    let tables = [Table::Int4, Table::Nf4, Table::Fp4, Table::E2m1].map(Code::Table);
    let grouped = [Code::Int8, Code::Fp8].into_iter().chain(tables).map(Format::Grouped);
    for (format, seed) in grouped.chain([Format::Int4 { has_zeros: true }]).cycle().zip(0..42) {
        let (mut rig, step) = layer(seed);
        let quantized = Quantized { format: Some(format), is_reordered: seed % 3 == 0 };
        rig.program.matrices.last_mut().unwrap().quantized = Some(quantized);
        // The scales have 16 bits, and int4 rounds its inputs to 8.
        let tolerance = if format.grain() == 64 { 1e-2 } else { 2e-3 };
        rig.check_on(&CoarseWeights, &[step], Precision::new(Float::Float16, None), tolerance);
    }
}

/// Every weight of a channel is the same extreme, and a row is runs of ones that have one sign.
struct Extreme;

impl TensorSource for Extreme {
    fn contains(&self, _: &Tensor) -> bool {
        true
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        for (weight, index) in out.iter_mut().zip(start..) {
            let channel = index / tensor.shape[1];
            let is_set = tensor.names[0] != "table" || index % 32 <= channel / 2 + channel / 48 * 8;
            *weight = if channel.is_multiple_of(2) { 1.0 } else { -1.0 } * f32::from(is_set);
        }
        Ok(())
    }
}

#[test]
fn no_integer_sum_saturates_or_overflows() {
    let mut rig = Rig::new(0);
    let input = rig.embed(128);
    let output = product(&mut rig, input, 64, Epilogue::None);
    rig.end(output);
    let mut step = rig.rows(50);
    step.decoder.tokens = (0..50).collect();
    for &precision in &PRECISIONS[3..] {
        // The coarsest rounding is that of sixteen equal inputs, to 15 levels.
        rig.check_on(&Extreme, std::slice::from_ref(&step), precision, 0.5 / 15.0);
    }
    // Two neighbours alone are what could saturate, and they are rounded finely.
    step.decoder.tokens = [2, 3].repeat(25);
    rig.check_on(&Extreme, &[step], PRECISIONS[3], 0.5 / 63.0);
}

fn product(rig: &mut Rig, input: ir::Value, width: usize, epilogue: Epilogue) -> ir::Value {
    let gated = matches!(epilogue, Epilogue::Gate(_));
    let channels = if gated { 2 * width } else { width };
    let matrix = rig.matrix("matrix", [channels, rig.program.decoder.width(input)], gated);
    let bias = Some(rig.vector(channels, -0.1..0.1));
    let output = rig.value(width);
    rig.push(Op::Linear(Linear {
        input,
        matrix,
        bias,
        lora: None,
        epilogue,
        reduce: false,
        output,
    }));
    output
}

/// Two products, of which the first hands its results on encoded if there are enough rows.
fn feed_forward(seed: u64) -> (Rig, Step) {
    let mut rig = Rig::new(seed);
    let epilogue =
        [Epilogue::Activate(Activation::Gelu), Epilogue::Gate(Activation::Silu)][seed as usize % 2];
    let hidden = rig.any(&[64, 192, 100]);
    let input = rig.embed(70);
    let hidden = product(&mut rig, input, hidden, epilogue);
    let output = product(&mut rig, hidden, 40, Epilogue::None);
    rig.end(output);
    let rows = rig.any(&[5, 13, 50]);
    let step = rig.rows(rows);
    (rig, step)
}

#[test]
fn a_feed_forward_network_matches_the_interpreter() {
    for (rig, step) in (0..6).map(feed_forward) {
        rig.check(&[step], FLOAT32, 2e-6);
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_batch() {
    for seed in 0..24 {
        let (rig, together) = if seed < 16 { layer(seed) } else { feed_forward(seed) };
        let alone = together.decoder.tokens.iter().map(|&token| {
            let mut step = Step { picks: pick_all(1), ..Step::default() };
            (step.decoder.tokens, step.decoder.positions) = (vec![token], vec![0]);
            step
        });
        let (alone, together): (Vec<_>, _) = (alone.collect(), [together.clone()]);
        for precision in PRECISIONS {
            for isa in instruction_sets() {
                let mut cpu = rig.load(precision, isa, 2, &RandomWeights::new(seed));
                let same = logits(&mut cpu, &alone) == logits(&mut cpu, &together);
                assert!(same, "seed {seed}, {isa}, {precision}");
            }
        }
    }
}

#[test]
fn rounding_to_integers_hides_no_nan() {
    let mut rig = Rig::new(0);
    let (input, output) = (rig.embed(100), rig.value(40));
    let matrix = rig.matrix("matrix", [40, 100], false);
    rig.push(Op::Linear(Linear {
        input,
        matrix,
        bias: None,
        lora: None,
        epilogue: Epilogue::None,
        reduce: false,
        output,
    }));
    rig.end(output);
    let mut step = rig.rows(2);
    step.decoder.tokens = vec![0, 1];
    for (tensor, broken) in [("matrix", [true, true]), ("table", [true, false])] {
        for precision in PRECISIONS {
            for isa in instruction_sets() {
                let mut cpu = rig.load(precision, isa, 1, &Poisoned(tensor));
                cpu.run(&step).unwrap();
                assert_eq!(
                    [0, 1].map(|pick| cpu.picked(pick).broken),
                    broken,
                    "{isa}, {precision}"
                );
            }
        }
    }
}
