use ir::{Backend, Candidate, Edit, Embed, Favored, Op, Pick, Sampling, Step};
use plain::RandomWeights;

use crate::rig::{FLOAT32, Rig, instruction_sets, logits};

fn random_pick(rig: &mut Rig, row: usize, step: &mut Step) -> Pick {
    let vocabulary = rig.program.outputs() as u32;
    let first = step.edits.len();
    for _ in 0..rig.any(&[0, 1, 9]) {
        let token = rig.rng.u32(..vocabulary);
        let factor = rig.any(&[0.5, 1.3]);
        let amount = rig.any(&[f32::NEG_INFINITY, -2.0, 5.0]);
        let edits = [
            Edit::Add { token, amount },
            Edit::Penalize { token, factor },
            Edit::Boost { token, factor },
        ];
        step.edits.push(rig.any(&edits));
    }
    let mask = (rig.rng.u8(..4) == 0).then_some(step.masks.len());
    step.masks.extend((0..vocabulary.div_ceil(32)).map(|_| rig.rng.u32(..)));
    // Any row's mask will do, and the first is always there.
    let favored = row.is_multiple_of(5).then_some(Favored { mask: 0, amount: 2.0 });
    let sampling = Sampling {
        temperature: rig.any(&[1.0, 0.3, 1.9]),
        top_k: rig.any(&[0, 0, 1, 50, 1 << 30]),
        top_p: rig.any(&[1.0, 1.0, 1e-9, 0.6, 0.95]),
        min_p: rig.any(&[0.0, 0.0, 0.1]),
        typical_p: rig.any(&[1.0, 1.0, 0.2, 0.9]),
        epsilon_cutoff: rig.any(&[0.0, 0.0, 0.003]),
        eta_cutoff: rig.any(&[0.0, 0.0, 0.01]),
        keep: rig.any(&[1, 1, 3]),
    };
    let beam = rig.rng.u8(..3) == 0;
    Pick {
        row,
        beam,
        unnormalized: beam && !row.is_multiple_of(3),
        favored,
        edits: first..step.edits.len(),
        mask,
        forced: (rig.rng.u8(..10) == 0).then(|| rig.rng.u32(..vocabulary)),
        sampling: rig.rng.bool().then_some(sampling),
        stream: rig.rng.u64(..),
        candidates: rig.any(&[0, 1, 1, 8, 128]),
        alternatives: rig.any(&[0, 5]),
        scored: rig.rng.bool().then(|| rig.rng.u32(..vocabulary)),
        timestamps: (row % 4 == 1).then_some((row as u32 * 37) % vocabulary),
    }
}

fn close(a: f32, b: f32) -> bool {
    a == b || (a - b).abs() <= 1e-5 * b.abs().max(1.0)
}

fn agree(actual: &[Candidate], expected: &[Candidate]) -> bool {
    let same = |(a, b): (&Candidate, &Candidate)| {
        a.token == b.token && close(a.logprob, b.logprob) && close(a.key, b.key)
    };
    actual.len() == expected.len() && actual.iter().zip(expected).all(same)
}

#[test]
fn picks_match_the_interpreter() {
    for (vocabulary, seed) in [2, 16, 31, 65, 300, 2049].into_iter().zip(0..) {
        let mut rig = Rig::new(seed);
        let output = rig.embed(vocabulary);
        if let [Op::Embed(Embed { scale, .. })] = &mut rig.program.decoder.ops[..] {
            *scale = 3.0 * (vocabulary as f32).sqrt();
        }
        rig.end(output);
        let mut step = rig.rows(200);
        step.picks = (0..200).map(|row| random_pick(&mut rig, row, &mut step)).collect();
        for isa in instruction_sets() {
            let mut cpu = rig.load(FLOAT32, isa, 2, &RandomWeights::new(seed));
            let logits = logits(&mut cpu, std::slice::from_ref(&step));
            for (pick, logits) in step.picks.iter().zip(logits.chunks(vocabulary)) {
                let expected = plain::pick(logits, pick, &step.edits, &step.masks);
                let actual = cpu.picked(pick.row);
                assert!(
                    !actual.broken
                        && agree(actual.candidates, &expected.candidates)
                        && agree(actual.alternatives, &expected.alternatives)
                        && close(actual.scored, expected.scored),
                    "{isa}, {pick:?}\n{actual:?}\n{expected:?}"
                );
            }
        }
    }
}
