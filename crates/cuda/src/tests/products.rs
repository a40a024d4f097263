use bytemuck::cast_slice;
use ir::{Activation, Epilogue, Float, Linear, Norm, NormKind, Op, Quantization, Region, Value};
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
    rig.push(Op::Norm(Norm { kind, input, scale, shift, epsilon: 1e-6, gain: 1.0, output }));
    output
}

pub fn linear(rig: &mut Rig, input: Value, width: usize, epilogue: Epilogue) -> Value {
    let is_gated = matches!(epilogue, Epilogue::Gate(_));
    let outputs = if is_gated { 2 * width } else { width };
    let matrix = rig.matrix([outputs, rig.program.decoder.width(input)], is_gated);
    let bias = Some(rig.vector(outputs, -1.0..1.0));
    let output = rig.value(width);
    rig.push(Op::Linear(Linear { input, matrix, bias, epilogue, output, lora: None }));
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
