//! Runs each fuzz target on its seeds, its past crashes, and seeded changes to both.

use std::panic::catch_unwind;

use fastrand::Rng;
use plimsoll_fuzz::TARGETS;

const MUTATIONS: usize = 200;

fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..input.len());
    let end = input.len().min(at + rng.usize(1..9));
    match rng.u8(..4) {
        0 => input[at] = rng.u8(..),
        1 => input[at..end].fill(0xff),
        2 => drop(input.drain(at + 1..end)),
        _ => drop(input.splice(at..at, input[at..end].to_vec())),
    }
}

#[test]
fn no_input_breaks_a_parser() {
    let mut rng = Rng::with_seed(1);
    for target in &TARGETS {
        let run = |input: &[u8]| {
            let outcome = catch_unwind(|| target.run(input));
            outcome.unwrap_or_else(|_| panic!("{} fails on {}", target.name, input.escape_ascii()))
        };
        let mut inputs = (target.seeds)();
        for seed in &inputs {
            assert!(run(seed), "{} refuses its seed {}", target.name, seed.escape_ascii());
        }
        inputs.extend(target.crashes().into_iter().inspect(|crash| _ = run(crash)));
        for mut input in inputs.iter().cycle().take(MUTATIONS).cloned() {
            (0..rng.usize(1..4)).for_each(|_| mutate(&mut input, &mut rng));
            run(&input);
        }
    }
}
