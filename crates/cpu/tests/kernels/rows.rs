use ir::{Angles, Embed, Extent, Heads, Index, Norm, NormHeads, NormKind, Op, Pairs, Rotate};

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
        rig.push(Op::Norm(Norm {
            kind,
            input,
            scale,
            shift,
            epsilon: 1e-5,
            gain: 0.7,
            add: false,
            output,
        }));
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
        let scales = rig.vector((heads.query + 2) * heads.size, 0.5..1.5);
        let extent = [Extent::Shared, Extent::Head, Extent::Together][seed as usize % 3];
        let kind =
            if heads.size > 2 { rig.any(&[NormKind::Rms, NormKind::Layer]) } else { NormKind::Rms };
        rig.push(Op::NormHeads(NormHeads { kind, value, heads, extent, scales, epsilon: 1e-6 }));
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
        let turned = rig.any(&[1, size / 2, size / 2]);
        let angles = rig.value(2 * turned);
        let frequencies = rig.vector(turned, 0.0..1.0);
        let pairs = rig.any(&[Pairs::Halves, Pairs::Halves, Pairs::Neighbours]);
        rig.push(Op::Angles(Angles { frequencies, extension: None, gain: 1.2, output: angles }));
        rig.push(Op::Rotate(Rotate { value, heads, size, pairs, angles }));
        rig.end(value);
        check(rig);
    }
}
