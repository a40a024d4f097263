//! What whole models reach too seldom, on the emulator. `plimsoll selftest` checks the rest.

mod attention;
mod faults;
mod products;
mod recurrent;
mod rig;

use bytemuck::cast_slice;
use fastrand::Rng;
use ir::{Batch, Capacity, Edit, Favored, Pick, Region, Sampling, Span, Step};

use crate::device::Kernels;
use crate::records::{Picks, Ptr};
use crate::sizes::Tables;
use crate::step::{self, Pinned, Results};
use crate::tiles::Tiling;
use crate::{Driver, Emulator, Module};

/// The threads of a pick take it in several rounds.
const VOCABULARY: usize = 2700;
const CAPACITY: Capacity = Capacity {
    vocabulary: VOCABULARY,
    sequences: 1,
    source_length: 0,
    own_length: 20,
    encoder_rows: 0,
    decoder_rows: 1,
    logit_rows: 1,
    edits: 64,
    pages: 2,
    window_pages: 0,
    head_width: None,
    float_width: 0,
};

const BOUNDS: (&Capacity, Tiling) =
    (&CAPACITY, Tiling { rows: 1, chunks: 1, slots: 0, slot_floats: 0 });

fn one_row(pick: Pick) -> Step {
    let own = vec![Span { rows: 0..1, pages: 0..1, length: 1 }];
    let decoder = Batch { tokens: vec![0], positions: vec![0], own, ..Batch::default() };
    Step { decoder, pages: vec![1], picks: vec![pick], ..Step::default() }
}

fn random_step(rng: &mut Rng) -> Step {
    let mut or = |usual: f32, other: f32| if rng.u8(..3) == 0 { other * rng.f32() } else { usual };
    let sampling = Sampling {
        temperature: 1e-5 + or(1.0, 2.0),
        top_k: or(0.0, 900.0) as u32,
        top_p: or(1.0, 1.0),
        min_p: or(0.0, 0.5),
        typical_p: or(1.0, 1.0),
        epsilon_cutoff: or(0.0, 0.02),
        eta_cutoff: or(0.0, 0.02),
        keep: 1 + or(0.0, 8.0) as u32,
    };
    let edit = |rng: &mut Rng| {
        // Few tokens, so that some are edited twice.
        let token = rng.u32(..20) * 33;
        let factor = 0.5 + rng.f32();
        match rng.u8(..4) {
            0 => Edit::Add { token, amount: f32::NEG_INFINITY },
            1 => Edit::Add { token, amount: 4.0 * factor },
            2 => Edit::Penalize { token, factor },
            _ => Edit::Boost { token, factor },
        }
    };
    let edits: Vec<_> = (0..rng.usize(..40)).map(|_| edit(rng)).collect();
    let sparseness = rng.choice([1, 3, 8, 40]).unwrap();
    let word = |_| (0..sparseness).fold(u32::MAX, |word, _| word & rng.u32(..));
    let masks = (0..CAPACITY.mask_words()).map(word).collect();
    let pick = Pick {
        favored: (rng.u8(..4) == 0).then(|| Favored { mask: 0, amount: 4.0 * rng.f32() }),
        row: 0,
        beam: rng.bool(),
        unnormalized: rng.bool(),
        edits: edits.len() / 4..edits.len(),
        mask: (rng.u8(..3) == 0).then_some(0),
        forced: (rng.u8(..12) == 0).then(|| rng.u32(..VOCABULARY as u32)),
        sampling: (rng.u8(..4) > 0).then_some(sampling),
        stream: rng.u64(..),
        candidates: rng.choice([0, 1, 2, 32, 128]).unwrap(),
        alternatives: rng.choice([0, 1, 5, 128]).unwrap(),
        scored: rng.bool().then(|| rng.u32(..VOCABULARY as u32)),
        timestamps: None,
    };
    Step { edits, masks, ..one_row(pick) }
}

#[test]
fn picks_equal_the_plain_ones() {
    let driver = &mut Emulator::new(1);
    let tables = Tables::new(&CAPACITY);
    let offset = tables.outcomes.end().next_multiple_of(Region::ALIGNMENT);
    let logits = Region { offset, bytes: 4 * VOCABULARY };
    let whole = Region { offset: 0, bytes: logits.end() };
    let base = driver.allocate(0, whole.bytes).unwrap();
    let mut results = Results::new(&CAPACITY);
    let mut pinned = Pinned::new(driver, whole.bytes).unwrap();
    let kernels = Kernels::load(driver, 0, &[Module::Pick]).unwrap();
    let at = |region: Region| Ptr::<u8>::new(base + region.offset as u64, region.bytes);
    let record = Picks {
        picks: at(tables.picks).cast(),
        edits: at(tables.edits).cast(),
        masks: at(tables.masks).cast(),
        logits: at(logits).cast(),
        outcomes: at(tables.outcomes).cast(),
        vocabulary: VOCABULARY as u32,
    };
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let step = random_step(rng);
        // Coarse logits have ties.
        let grain = rng.choice([0.5, 1e-3]).unwrap();
        let mut scores: Vec<_> = (0..VOCABULARY)
            .map(|_| ((12.0 * rng.f32().powi(3) - 4.0) / grain).round() * grain)
            .collect();
        if seed % 40 == 0 {
            scores[rng.usize(..VOCABULARY)] = rng.choice([f32::NAN, f32::NEG_INFINITY]).unwrap();
        }
        let used = step::write(&mut pinned, &tables, BOUNDS, &step, 1).unwrap();
        let Pick { candidates, alternatives, .. } = step.picks[0];
        assert_eq!(used.outcomes.bytes, 20 + 12 * (candidates + alternatives));
        pinned.get_mut::<u8>(logits).copy_from_slice(cast_slice(&scores));
        let threads = if seed % 16 == 1 { 1024 } else { 128 };
        // SAFETY: the device's memory is laid out as the pinned.
        unsafe {
            driver.upload(0, base, pinned.raw(whole)).unwrap();
            kernels.launch_with(driver, (Module::Pick, "pick"), [1; 3], threads, record).unwrap();
            driver.download(0, base, pinned.raw(whole)).unwrap();
        }
        driver.wait().unwrap();
        results.read(pinned.get(used.outcomes));

        let found = results.picked(0);
        let expected = plain::pick(&scores, &step.picks[0], &step.edits, &step.masks);
        let is_near = |a: f32, b: f32| a == b || (a - b).abs() < 2e-5 * b.abs().max(1.0);
        let is_alike = |found: &[ir::Candidate], expected: &[ir::Candidate]| {
            found.len() == expected.len()
                && found.iter().zip(expected).all(|(a, b)| {
                    a.token == b.token && is_near(a.logprob, b.logprob) && is_near(a.key, b.key)
                })
        };
        let is_right = found.broken == expected.broken
            && is_near(found.scored, expected.scored)
            && is_alike(found.candidates, &expected.candidates)
            && is_alike(found.alternatives, &expected.alternatives);
        assert!(is_right, "seed {seed}: {:?}\n{found:?}\n{expected:?}", step.picks[0]);
    }
}

#[test]
fn no_index_out_of_range_reaches_a_kernel() {
    let driver = &mut Emulator::new(1);
    let tables = Tables::new(&CAPACITY);
    let mut pinned = Pinned::new(driver, tables.outcomes.end()).unwrap();
    const BEYOND: u32 = VOCABULARY as u32;
    let spoilers: [fn(&mut Step); 14] = [
        |_| (),
        |step| step.decoder.tokens[0] = BEYOND,
        |step| step.decoder.positions[0] = 1,
        |step| step.decoder.own[0].length = 17,
        |step| step.decoder.own.clear(),
        |step| step.pages[0] = 2,
        |step| step.copies.push(ir::PageCopy { from: 0, to: 2 }),
        |step| step.edits.push(Edit::Add { token: BEYOND, amount: 1.0 }),
        |step| step.picks[0].forced = Some(BEYOND),
        |step| step.picks[0].scored = Some(BEYOND),
        |step| step.picks[0].mask = Some(0),
        |step| step.picks[0].favored = Some(Favored { mask: 0, amount: 1.0 }),
        |step| step.picks[0].row = 1,
        |step| step.picks.push(Pick::default()),
    ];
    for (index, spoil) in spoilers.into_iter().enumerate() {
        let mut step = one_row(Pick::default());
        spoil(&mut step);
        let written = step::write(&mut pinned, &tables, BOUNDS, &step, 1);
        assert_eq!(written.is_ok(), index == 0, "spoiler {index}");
    }
}
