use bytemuck::cast_slice;
use ir::{
    Activation, Angles, Code, Epilogue, Experts, Float, Format, Linear, Norm, NormKind, Op,
    Quantization, Quantized, Region, Table, Value,
};
use plain::CoarseWeights;

use super::rig::{AMPERE, Rig, TURING, assert_near, float, quantized, rows};
use crate::ops::Part;
use crate::step::Pinned;

const ROWS: usize = 131;

fn norm(rig: &mut Rig, input: Value, kind: NormKind) -> Value {
    let width = rig.program.decoder.width(input);
    let scale = rig.vector(width, 0.5..1.5);
    let shift = (kind == NormKind::Layer).then(|| rig.vector(width, -1.0..1.0));
    let output = rig.value(width);
    rig.push(Op::Norm(Norm {
        kind,
        input,
        scale,
        shift,
        epsilon: 1e-6,
        gain: 1.0,
        add: false,
        output,
    }));
    output
}

pub fn linear(rig: &mut Rig, input: Value, width: usize, epilogue: Epilogue) -> Value {
    let is_gated = matches!(epilogue, Epilogue::Gate(_));
    let outputs = if is_gated { 2 * width } else { width };
    let matrix = rig.matrix([outputs, rig.program.decoder.width(input)], is_gated);
    let bias = Some(rig.vector(outputs, -1.0..1.0));
    let output = rig.value(width);
    rig.push(Op::Linear(Linear {
        input,
        matrix,
        bias,
        epilogue,
        output,
        lora: None,
        reduce: false,
    }));
    output
}

/// The first matrix has four uneven parts, and the second has one.
#[test]
fn every_product_kernel_gives_the_same_bits_and_the_interpreters_result() {
    let (mut rig, x) = Rig::new(ROWS, 2130);
    let x = norm(&mut rig, x, NormKind::Rms);
    let x = linear(&mut rig, x, 64, Epilogue::Gate(Activation::Silu));
    linear(&mut rig, x, 150, Epilogue::None);
    let whole = rig.step(&[(0, 0..ROWS)]);
    let expected = rig.expected(&whole);
    for (precision, capability) in [
        (float(Float::Float32), AMPERE),
        (float(Float::Bfloat16), AMPERE),
        (float(Float::Float16), TURING),
        (quantized(Quantization::Int8), AMPERE),
        (quantized(Quantization::Int4), AMPERE),
    ] {
        let mut cuda = rig.load(precision, capability, &CoarseWeights);
        let together = rows(&mut cuda, &whole);
        assert_near(&together, &expected, precision);
        // A norm stages its own result, and so does a gate in bfloat16.
        let launches = cuda.take_launches();
        let stages = launches.iter().filter(|(name, _)| name.ends_with("/stage"));
        let due = usize::from(precision.float != Float::Bfloat16);
        assert_eq!(stages.map(|(_, count)| count).sum::<usize>(), due, "{launches:?}");
        for slice in [130..131, 3..10, 10..19, 19..52, 52..117] {
            let apart = rows(&mut cuda, &rig.step(&[(0, slice.clone())]));
            assert!(apart == together[slice.clone()], "{precision}, rows {slice:?}");
        }
    }
}

/// Checks the rows against the interpreter's, and then some of them in the smaller kernels.
fn check_slices(rig: &Rig, precision: ir::Precision, capability: u32) {
    let whole = rig.step(&[(0, 0..ROWS)]);
    let mut cuda = rig.load(precision, capability, &CoarseWeights);
    let together = rows(&mut cuda, &whole);
    assert_near(&together, &rig.expected(&whole), precision);
    for slice in [130..131, 3..10, 19..42, 52..117] {
        let apart = rows(&mut cuda, &rig.step(&[(0, slice.clone())]));
        assert!(apart == together[slice.clone()], "{precision}, rows {slice:?}");
    }
}

#[test]
fn so_they_do_in_the_formats_that_checkpoints_have() {
    let grouped = [Code::Int8, Code::Fp8, Code::Table(Table::Nf4)].map(Format::Grouped);
    for (index, format) in grouped.into_iter().chain([Format::Int4 { has_zeros: true }]).enumerate()
    {
        let (mut rig, x) = Rig::new(ROWS, 210);
        linear(&mut rig, x, 21, Epilogue::None);
        rig.program.matrices[1].quantized =
            Some(Quantized { format: Some(format), is_reordered: index == 3 });
        check_slices(&rig, float(Float::Float16), TURING);
    }
}

/// Positions choose the experts, so that no rounding changes a choice. The first matrix has two parts.
#[test]
fn and_with_experts_however_the_rows_fall() {
    const EXPERTS: usize = 6;
    const WIDTH: usize = 1030;
    let (mut rig, input) = Rig::new(ROWS, WIDTH);
    let logits = rig.value(EXPERTS);
    let frequencies = rig.vector(EXPERTS / 2, 0.0..2.0);
    rig.push(Op::Angles(Angles { frequencies, extension: None, gain: 2.0, output: logits }));
    let output = linear(&mut rig, input, 20, Epilogue::None);
    let [up, down] = [rig.matrix([2 * 12, WIDTH], true), rig.matrix([20, 12], false)];
    [up, down].iter().for_each(|id| rig.program.matrices[id.0].experts = EXPERTS);
    let [up_bias, down_bias] =
        [24, 20].map(|outputs| Some(rig.vector(EXPERTS * outputs, -1.0..1.0)));
    let epilogue = Epilogue::ClampedGate { slope: 1.7, limit: 0.9 };
    for (renormalizes, precision, capability) in
        [(true, float(Float::Float32), AMPERE), (false, float(Float::Float16), TURING)]
    {
        rig.push(Op::Experts(Experts {
            input,
            logits,
            chosen: 2,
            renormalizes,
            up,
            up_bias,
            epilogue,
            down,
            down_bias,
            output,
        }));
        check_slices(&rig, precision, capability);
        rig.program.decoder.ops.pop();
    }
}

#[test]
fn a_row_may_be_wider_than_a_block_can_hold() {
    let (mut rig, x) = Rig::new(2, 16_500);
    let x = norm(&mut rig, x, NormKind::Layer);
    linear(&mut rig, x, 2, Epilogue::None);
    let step = rig.step(&[(0, 0..2)]);
    let precision = float(Float::Float16);
    let found = rows(&mut rig.load(precision, TURING, &CoarseWeights), &step);
    assert_near(&found, &rig.expected(&step), precision);
}

/// The addend is the same for every row, so the interpreter can take it as the bias.
#[test]
fn an_addend_comes_before_the_activation_and_the_gate() {
    const WIDTH: usize = 20;
    let (mut rig, x) = Rig::new(9, 1024);
    // This value only gives the addend a place.
    let place = linear(&mut rig, x, 2 * WIDTH, Epilogue::None);
    let output = linear(&mut rig, x, WIDTH, Epilogue::Gate(Activation::Gelu));
    let Some(Op::Linear(gate)) = rig.program.decoder.ops.last().cloned() else { unreachable!() };
    let ir::Vector::Constant(bias) = rig.program.vectors[gate.bias.unwrap().0].clone() else {
        unreachable!()
    };
    let result = Region { offset: 0, bytes: 9 * WIDTH * size_of::<f32>() };
    let step = rig.step(&[(0, 0..9)]);
    let expected = rig.expected(&step);
    // Reading it at the end keeps the place apart from the other values.
    linear(&mut rig, place, 2, Epilogue::None);
    rig.program.decoder.output = output;
    rig.program.head.widths = vec![WIDTH];

    let precision = float(Float::Float16);
    let mut cuda = rig.load(precision, TURING, &CoarseWeights);
    rows(&mut cuda, &step);
    let driver = &mut *cuda.driver;
    let pass = cuda.replica.pass(0, Part::Decoder, 9);
    let addend = Region { offset: 0, bytes: 2 * result.bytes };
    let mut pinned = Pinned::new(driver, addend.bytes).unwrap();
    pinned.get_mut::<u8>(addend).copy_from_slice(cast_slice(&bias.repeat(9)));
    // SAFETY: both values have room for these rows.
    unsafe {
        pass.run(driver, 0..1).unwrap();
        driver.upload(0, pass.value(place).0, pinned.raw(addend)).unwrap();
        pass.stage_input(driver, &gate).unwrap();
        pass.product_with(driver, &Linear { bias: None, ..gate }, pass.value(place)).unwrap();
        driver.download(0, pass.value(output).0, pinned.raw(result)).unwrap();
    }
    driver.wait().unwrap();
    assert_near(&[pinned.get(result).to_vec()], &expected, precision);
}
