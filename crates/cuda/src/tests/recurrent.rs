use ir::{Convolve, DeltaHeads, DeltaRule, Epilogue, Float, Op};
use plain::CoarseWeights;

use super::products::linear;
use super::rig::{AMPERE, Rig, assert_near, float, rows};

#[test]
fn a_state_is_the_same_however_its_sequence_is_sliced() {
    let heads = DeltaHeads { keys: 1, key_size: 37, values: 2, value_size: 35 };
    let width = heads.widths().iter().sum();
    let (mut rig, embedded) = Rig::new(24, width);
    let gates = linear(&mut rig, embedded, 2 * heads.values, Epilogue::None);
    let (weights, input) = (rig.vector(3 * width, -1.0..1.0), rig.value(width));
    rig.push(Op::Convolve(Convolve { input: embedded, weights, taps: 3, output: input }));
    let [rates, shifts] = [(); 2].map(|()| rig.vector(heads.values, -2.0..0.0));
    let output = rig.value(heads.widths()[2]);
    rig.push(Op::DeltaRule(DeltaRule { input, gates, rates, shifts, heads, output }));

    let precision = float(Float::Float32);
    let mut cuda = rig.load(precision, AMPERE, &CoarseWeights);
    let whole = rig.step(&[(0, 0..20), (1, 0..4)]);
    let together = rows(&mut cuda, &whole);
    assert_near(&together, &rig.expected(&whole), precision);
    for (index, own) in [0..1, 1..10, 10..11, 11..20].into_iter().enumerate() {
        let apart = rows(&mut cuda, &rig.step(&[(1, index..index + 1), (0, own.clone())]));
        assert!(
            apart[0] == together[20 + index] && apart[1..] == together[own.clone()],
            "rows {own:?}"
        );
    }
}
