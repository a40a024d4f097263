use ir::{
    Attention, Bias, Epilogue, Float, Fp8, Heads, Memory, Op, Precision, ReadError, Store, Tensor,
    TensorSource,
};
use plain::CoarseWeights;

use super::products::linear;
use super::rig::{AMPERE, Rig, TURING, assert_near, float, rows};

/// Self-attention whose queries, keys and values are the embeddings, as `vary` leaves it.
fn layer(length: usize, heads: Heads, vary: impl FnOnce(&mut Rig, &mut Attention)) -> Rig {
    let column = heads.query * heads.size;
    let (mut rig, input) = Rig::new(length, column + 2 * heads.key_value * heads.size);
    let mut op = Attention {
        query: input,
        heads,
        memory: Memory::Own,
        layer: 0,
        scale: (heads.size as f32).sqrt().recip(),
        softcap: None,
        bias: Bias::None,
        window: None,
        sinks: None,
        output: rig.value(column),
    };
    vary(&mut rig, &mut op);
    rig.push(Op::Store(Store {
        input,
        column,
        heads,
        memory: op.memory,
        pool: op.pool(),
        layer: 0,
    }));
    rig.push(Op::Attention(op));
    rig
}

/// Runs two prompts, and then some of their rows again in smaller steps. The prompts' tiles have
/// too many chunks to be split, and the smaller steps' are split.
fn check_slices(rig: &Rig, length: usize, float_type: Float, capability: u32) {
    let precision = float(float_type);
    let mut cuda = rig.load(precision, capability, &CoarseWeights);
    let whole = rig.step(&[(0, 0..length), (1, 0..length)]);
    let together = rows(&mut cuda, &whole);
    assert_near(&together, &rig.expected(&whole), precision);
    for own in [length - 1..length, 256..257, 255..256, 0..1, 240..310, 500..513] {
        let apart = rows(&mut cuda, &rig.step(&[(1, 299..300), (0, own.clone())]));
        assert!(apart[0] == together[length + 299], "{precision}, beside {own:?}");
        assert!(apart[1..] == together[own.clone()], "{precision}, rows {own:?}");
    }
}

#[test]
fn a_row_has_the_same_bits_however_its_chunks_are_shared_out() {
    const LENGTH: usize = 700;
    // The product after it makes attention stage its result.
    let mut grouped = layer(LENGTH, Heads { query: 2, key_value: 1, size: 32 }, |_, _| ());
    let output = grouped.program.decoder.output;
    linear(&mut grouped, output, 16, Epilogue::None);
    check_slices(&grouped, LENGTH, Float::Bfloat16, AMPERE);

    let capped = layer(LENGTH, Heads { query: 1, key_value: 1, size: 21 }, |rig, op| {
        op.window = Some(300);
        op.softcap = Some(1.5);
        op.sinks = Some(rig.vector(1, 3.0..4.0));
        op.bias = Bias::Relative { table: rig.vector(2 * 40 + 1, -2.0..2.0), reach: 40 };
    });
    check_slices(&capped, LENGTH, Float::Float16, TURING);
    check_slices(&capped, LENGTH, Float::Float32, AMPERE);
}

#[test]
#[ignore = "it takes a minute"]
fn heads_of_128_at_realistic_lengths() {
    const LENGTH: usize = 2200;
    let heads = Heads { query: 4, key_value: 1, size: 128 };
    check_slices(&layer(LENGTH, heads, |_, _| ()), LENGTH, Float::Bfloat16, AMPERE);
    let heads = Heads { query: 2, key_value: 2, size: 128 };
    let windowed = layer(2 * LENGTH, heads, |_, op| op.window = Some(4096));
    check_slices(&windowed, 2 * LENGTH, Float::Float16, TURING);
}

#[test]
fn a_window_works_both_ways_and_a_group_may_be_larger_than_a_tile() {
    let two_way = layer(300, Heads { query: 1, key_value: 1, size: 8 }, |_, op| {
        op.memory = Memory::Source;
        op.window = Some(20);
    });
    let falcon = layer(5, Heads { query: 142, key_value: 2, size: 8 }, |rig, op| {
        op.bias = Bias::RoundedAlibi { slopes: rig.vector(142, 0.0..0.5) };
    });
    for (rig, length) in [(two_way, 300), (falcon, 5)] {
        let step = rig.step(&[(0, 0..length)]);
        for precision in [Float::Float16, Float::Float32].map(float) {
            let found = rows(&mut rig.load(precision, AMPERE, &CoarseWeights), &step);
            assert_near(&found, &rig.expected(&step), precision);
        }
    }
}

#[test]
fn a_cache_of_8_bits_rounds_as_the_interpreter_does() {
    let rig = layer(50, Heads { query: 2, key_value: 1, size: 20 }, |rig, op| {
        op.bias = Bias::Alibi { slopes: rig.vector(2, 0.0..0.5) };
    });
    let step = rig.step(&[(0, 0..50), (1, 0..7)]);
    for fp8 in [Fp8::E4m3, Fp8::E5m2] {
        let precision = Precision { cache: Some(fp8), ..float(Float::Float16) };
        let found = rows(&mut rig.load(precision, TURING, &CoarseWeights), &step);
        assert_near(&found, &rig.expected_with(fp8, &step), precision);
    }
}

/// Pages that were never written hold NaN, which even a weight of zero would let through.
#[test]
fn pages_outside_the_window_are_not_read() {
    let rig = layer(330, Heads { query: 1, key_value: 1, size: 8 }, |_, op| op.window = Some(9));
    let precision = float(Float::Float16);
    let mut cuda = rig.load(precision, AMPERE, &CoarseWeights);
    rows(&mut cuda, &rig.step(&[(0, 288..329)]));
    let found = rows(&mut cuda, &rig.step(&[(0, 329..330)]));
    assert_near(&found, &rig.expected(&rig.step(&[(0, 0..330)]))[329..], precision);
}

/// Embeddings that are all alike, but for one number.
struct Spoiled {
    index: usize,
    value: f32,
}

impl TensorSource for Spoiled {
    fn contains(&self, _: &Tensor) -> bool {
        true
    }

    fn read(&self, _: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        for (weight, index) in out.iter_mut().zip(start..) {
            *weight = if index == self.index { self.value } else { 0.125 };
        }
        Ok(())
    }
}

/// Other requests may reuse the earlier rows' pages, and the later row may be a wrong draft.
#[test]
fn a_number_out_of_range_reaches_only_the_rows_that_see_it() {
    const SIZE: usize = 12;
    let rig = layer(3, Heads { query: 1, key_value: 1, size: SIZE }, |_, _| ());
    let mut step = rig.step(&[(0, 0..3)]);
    step.decoder.tokens = vec![0, 1, 0];
    // Each token is a query, a key and a value. These are in the second token's.
    let in_query = 3 * SIZE + 7;
    let in_value = 5 * SIZE + 7;
    let spoilers = [
        (in_value, f32::NAN, 1),
        (in_value, f32::INFINITY, 1),
        (in_value, 1e6, 3),
        (in_query, 1e6, 3),
    ];
    for precision in [Float::Float32, Float::Float16, Float::Bfloat16].map(float) {
        for (index, value, sound_rows) in spoilers {
            let found = rows(&mut rig.load(precision, AMPERE, &Spoiled { index, value }), &step);
            assert_eq!(found[0], [0.75; SIZE], "{precision}, {value}");
            let sound = found.iter().filter(|row| row.iter().all(|x| x.is_finite()));
            assert_eq!(sound.count(), sound_rows, "{precision}, {value}");
        }
    }
}
