use ir::{Embed, Heads, Index, Norm, NormHeads, NormKind, Op};

use crate::rig::{PRECISIONS, Rig, TOKENS};

fn check(mut rig: Rig) {
    let rows = rig.any(&[1, 5, 40]);
    let step = [rig.rows(rows)];
    PRECISIONS.into_iter().for_each(|precision| rig.check(&step, precision, 2e-6));
}

#[test]
fn embeddings_and_norms_match_the_interpreter() {
    for seed in 0..16 {
        let mut rig = Rig::new(seed);
        let width = rig.any(&[3, 15, 16, 17, 64, 100, 777]);
        let (input, output) = (rig.embed(width), rig.value(width));
        let table = rig.matrix("table", [TOKENS, width], false);
        let index = Index::Position { offset: 2 };
        rig.push(Op::Embed(Embed { table, index, scale: 1.7, add: true, output: input }));
        let kind = rig.any(&[NormKind::Rms, NormKind::Layer]);
        let scale = rig.vector(width, 0.5..1.5);
        let shift = rig.rng.bool().then(|| rig.vector(width, -1.0..1.0));
        rig.push(Op::Norm(Norm { kind, input, scale, shift, epsilon: 1e-5, gain: 0.7, output }));
        rig.end(output);
        check(rig);
    }
}

#[test]
fn norms_of_heads_match_the_interpreter() {
    for seed in 0..10 {
        let mut rig = Rig::new(seed);
        let heads = Heads { query: rig.any(&[2, 6]), key_value: 2, size: rig.any(&[2, 18, 64]) };
        let value = rig.embed((heads.query + 4) * heads.size);
        let scales = rig.vector(2 * heads.size, 0.5..1.5);
        rig.push(Op::NormHeads(NormHeads { value, heads, scales, epsilon: 1e-6 }));
        rig.end(value);
        check(rig);
    }
}

#[test]
fn rotations_match_the_interpreter() {
    for seed in 0..10 {
        let mut rig = Rig::new(seed);
        let size = rig.any(&[2, 6, 32, 64, 80]);
        let heads = rig.any(&[1, 3, 7]);
        let value = rig.embed((heads + 1) * size);
        let angles = rig.value(size);
        let frequencies = rig.vector(size / 2, 0.0..1.0);
        rig.push(Op::Angles { frequencies, output: angles });
        rig.push(Op::Rotate { value, heads, angles });
        rig.end(value);
        check(rig);
    }
}
