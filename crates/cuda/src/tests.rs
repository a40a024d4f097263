//! What whole models reach too seldom, on the emulator. `plimsoll selftest` checks the rest.

use bytemuck::cast_slice;
use fastrand::Rng;
use ir::{Batch, Capacity, Edit, Float, Pick, Region, Sampling, Span, Step};

use crate::device::Kernels;
use crate::records::{Attend, Paging, Picks, Ptr, Store};
use crate::sizes::Tables;
use crate::step::{self, Pinned, Results};
use crate::{Driver, Emulator, Module};

const VOCABULARY: usize = 700;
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
    head_width: None,
};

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
        favored: None,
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
    let at = |region: Region| base + region.offset as u64;
    let record = Picks {
        picks: Ptr::at(at(tables.picks)),
        edits: Ptr::at(at(tables.edits)),
        masks: Ptr::at(at(tables.masks)),
        logits: Ptr::at(at(logits)),
        outcomes: Ptr::at(at(tables.outcomes)),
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
        step::write(&mut pinned, &tables, &CAPACITY, &step, 1).unwrap();
        pinned.get_mut::<u8>(logits).copy_from_slice(cast_slice(&scores));
        // SAFETY: the device's memory is laid out as the pinned.
        unsafe {
            driver.upload(0, base, pinned.raw(whole)).unwrap();
            kernels.launch(driver, (Module::Pick, "pick"), [1; 3], record).unwrap();
            driver.download(0, base, pinned.raw(whole)).unwrap();
        }
        driver.wait().unwrap();
        results.read(pinned.get(tables.outcomes));

        let found = results.picked(pinned.get(tables.outcomes), 0);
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
    let spoilers: [fn(&mut Step); 13] = [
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
        |step| step.picks[0].row = 1,
        |step| step.picks.push(Pick::default()),
    ];
    for (index, spoil) in spoilers.into_iter().enumerate() {
        let mut step = one_row(Pick::default());
        spoil(&mut step);
        let written = step::write(&mut pinned, &tables, &CAPACITY, &step, 1);
        assert_eq!(written.is_ok(), index == 0, "spoiler {index}");
    }
}

/// Other requests may reuse the earlier rows' pages, and the later row may be a wrong draft.
#[test]
fn a_value_that_is_not_finite_reaches_only_the_rows_that_see_it() {
    const HEAD: usize = 32;
    let capacity = Capacity { decoder_rows: 3, ..CAPACITY };
    let driver = &mut Emulator::new(1);
    let tables = Tables::new(&capacity);
    let offset = tables.outcomes.end().next_multiple_of(Region::ALIGNMENT);
    let [input, output, cache] =
        [0, 1, 2].map(|n| Region { offset: offset + n * 4096, bytes: 4096 });
    let whole = Region { offset: 0, bytes: cache.end() };
    let base = driver.allocate(0, whole.bytes).unwrap();
    let at = |region: Region| base + region.offset as u64;
    let mut pinned = Pinned::new(driver, whole.bytes).unwrap();
    let own = vec![Span { rows: 0..3, pages: 0..1, length: 3 }];
    let decoder = Batch { tokens: vec![0; 3], positions: vec![0, 1, 2], own, ..Batch::default() };
    let step = Step { decoder, pages: vec![0], ..Step::default() };
    step::write(&mut pinned, &tables, &capacity, &step, 3).unwrap();

    let rows = Ptr::at(at(tables.decoder));
    let pages = Ptr::at(at(tables.pages));
    let layer = at(cache);
    let paging = Paging { rows, pages, layer: Ptr::at(layer), page_bytes: 4096, is_source: 0 };
    let value = Ptr::at(at(input));
    let size = HEAD as u32;
    let width = 3 * HEAD as u32;
    let none = Ptr::NULL;
    let store =
        Store { paging, value, angles: none, width, size, rotated: 0, column: size, heads: 1 };
    let attend = Attend {
        paging,
        queries: value,
        output: Ptr::at(at(output)),
        relative: none,
        slopes: none,
        width,
        size,
        group: 1,
        reach: 0,
        window: 3,
        scale: 1.0,
        softcap: 0.0,
    };
    for float in [Float::Float32, Float::Float16, Float::Bfloat16] {
        let module = Module::Attention(float, HEAD);
        let kernels = Kernels::load(driver, 0, &[module]).unwrap();
        for (spoiler, sound_rows) in [(f32::NAN, 1), (f32::INFINITY, 1), (1e6, 3)] {
            // Each row is a query, a key and a value. This is in the second row's value.
            pinned.get_mut(input).fill(0.5f32);
            pinned.get_mut(input)[5 * HEAD + 7] = spoiler;
            // SAFETY: the device's memory is laid out as the pinned.
            unsafe {
                driver.upload(0, base, pinned.raw(whole)).unwrap();
                kernels.launch(driver, (module, "store"), [3, 1, 1], store).unwrap();
                kernels.launch(driver, (module, "attend"), [3, 1, 1], attend).unwrap();
                driver.download(0, at(output), pinned.raw(output)).unwrap();
            }
            driver.wait().unwrap();
            let rows: Vec<_> = pinned.get::<f32>(output).chunks(HEAD).take(3).collect();
            assert_eq!(rows[0], [0.5; HEAD], "{float}, {spoiler}");
            let sound = rows.iter().filter(|row| row.iter().all(|x| x.is_finite()));
            assert_eq!(sound.count(), sound_rows, "{float}, {spoiler}");
        }
    }
}
