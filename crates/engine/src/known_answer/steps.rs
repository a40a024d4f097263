//! The steps of the check. The first fills two pages of the cache, and each later one needs only
//! those: a long context is a page table that repeats them.

use ir::{
    Batch, Capacity, Edit, Favored, MAX_CANDIDATES, Memory, PAGE_TOKENS, PageCopy, Pick, Program,
    Sampling, Span, Step,
};

use super::adapters::assign_slots;

/// The longest sequence or input.
pub const LONGEST: usize = 1120;
/// Each step's sequences, as the tokens that each has in the cache and the rows that it adds. The
/// steps' sizes reach every size class of the kernels, and fill no tile.
const SHAPES: [&[[usize; 2]]; STEPS] = [
    &[[0, 2 * PAGE_TOKENS]],
    &[[1099, 1]],
    &[[20, 1], [300, 1], [0, 5]],
    &[[15, 1], [16, 1], [37, 11]],
    &[[600, 1], [500, 43]],
    &[[5, 1], [0, 50], [21, 50]],
    &[[40, 1], [0, 70], [0, 60]],
];
pub const STEPS: usize = 7;
const MOST_ROWS: usize = 131;
/// The first of the two pages that the first step fills: for the decoder, and for an encoder.
const OWN_PAGE: u32 = 0;
const SOURCE_PAGE: u32 = 2;
const FIRST_FREE_PAGE: u32 = 4;
const PAGES: usize = 16;
/// The tokens that a sampling pick has a say in, and its temperature.
const LADDER: u32 = 12;
const TEMPERATURE: f32 = 100.0;

/// Room for the steps. `head_width` is as in [`Capacity`].
pub fn capacity(program: &Program, head_width: Option<usize>) -> Capacity {
    let encoders = usize::from(program.encoder.is_some());
    Capacity {
        vocabulary: program.vocabulary(),
        sequences: 4,
        source_length: encoders * LONGEST,
        own_length: LONGEST,
        encoder_rows: encoders * 2 * PAGE_TOKENS,
        decoder_rows: MOST_ROWS,
        logit_rows: MOST_ROWS,
        edits: 2 * LADDER as usize,
        pages: PAGES,
        window_pages: program.window().map_or(0, |_| PAGES),
        head_width,
        float_width: program.float_width(),
    }
}

pub fn step(index: usize, program: &Program, capacity: &Capacity) -> Step {
    let mut step = Step::default();
    let token = |seed: usize| ((11 + 37 * seed + 5 * index) % capacity.vocabulary) as u32;
    let mut free = if index == 0 { OWN_PAGE } else { FIRST_FREE_PAGE }..;
    // The later steps' other sequences must find their recurrent states begun.
    let others: &[_] = if index == 0 && program.is_recurrent() { &[[0, 1]; 2] } else { &[] };
    for &[context, count] in SHAPES[index].iter().chain(others) {
        let rows = step.decoder.rows()..step.decoder.rows() + count;
        let length = context + count;
        step.decoder.tokens.extend(rows.clone().map(token));
        step.decoder.positions.extend(context as u32..length as u32);

        let first = step.pages.len();
        let full = context / PAGE_TOKENS;
        step.pages.extend(repeated(OWN_PAGE).take(full));
        step.pages.extend(free.by_ref().take(length.div_ceil(PAGE_TOKENS) - full));
        if context % PAGE_TOKENS > 0 && program.stores().next().is_some() {
            step.copies.push(PageCopy { from: OWN_PAGE + 1, to: step.pages[first + full] });
        }
        let own = Span { rows: rows.clone(), pages: first..step.pages.len(), length };
        if program.encoder.is_some() {
            let source = source(&mut step.pages, context + PAGE_TOKENS + 1);
            step.decoder.source.push(Span { rows, ..source });
        } else if program.stores().any(|store| store.memory == Memory::Source) {
            step.decoder.source.push(own.clone());
        }
        step.decoder.own.push(own);
    }
    if let Some(encoder) = program.encoder.as_ref().filter(|_| index == 0) {
        let rows = capacity.encoder_rows;
        step.encoder_ops = 0..encoder.ops.len();
        step.encoder = Batch {
            tokens: (MOST_ROWS..).take(rows).map(token).collect(),
            positions: (0..rows as u32).collect(),
            source: vec![source(&mut step.pages, rows)],
            ..Batch::default()
        };
    }
    let batch = if program.encoder.is_some() { &mut step.encoder } else { &mut step.decoder };
    let floats = 0..batch.rows() * capacity.float_width;
    batch.floats.extend(floats.map(|at| ((at * 37 + index) % 17) as f32 / 4.0 - 2.0));
    if program.loras().next().is_some() {
        assign_slots(&mut step.encoder);
        assign_slots(&mut step.decoder);
    }

    let rows = 0..step.decoder.rows();
    step.decoder.extended.extend(rows.clone().map(|row| row % 2 == 1));
    if capacity.head_width.is_some() {
        step.decoder.segments.extend(rows.clone().map(|row| row % 3 == 0));
        step.picks.extend(rows.map(|row| Pick { row, ..Pick::default() }));
    } else {
        let greedy = |row| Pick { row, candidates: 1, scored: Some(token(row)), ..Pick::default() };
        step.picks.extend(rows.map(greedy));
        vary_picks(&mut step, capacity);
    }
    step
}

/// The two pages from `first` on, in long runs, so that no stretch of a context is like the whole.
fn repeated(first: u32) -> impl Iterator<Item = u32> {
    (23..).map(move |index| first + index / 24 % 2)
}

/// Adds the page table of an input, and gives the span of an encoder that reads it.
fn source(pages: &mut Vec<u32>, length: usize) -> Span {
    let first = pages.len();
    pages.extend(repeated(SOURCE_PAGE).take(length.div_ceil(PAGE_TOKENS)));
    Span { rows: 0..length, pages: first..pages.len(), length }
}

/// Turns the first picks of a small step into one of each other kind.
fn vary_picks(step: &mut Step, capacity: &Capacity) {
    let (7, [edited, beam, sampled @ ..]) = (step.picks.len(), &mut step.picks[..]) else { return };
    // A little rounding could move a token across a filter's edge, and so change every score. So
    // edits outweigh the logits, and make each of a few tokens e times less likely than the last.
    let rung = |token| Edit::Add { token, amount: TEMPERATURE * (2 * LADDER - token) as f32 };
    step.edits.extend((0..LADDER).map(rung));
    let ladder = 0..step.edits.len();
    let plain = Sampling { temperature: TEMPERATURE, ..Sampling::default() };
    let filters = [
        Sampling { top_k: 6, ..plain },
        Sampling { top_p: 0.9, ..plain },
        Sampling { min_p: 0.08, ..plain },
        Sampling { typical_p: 0.75, ..plain },
        Sampling { epsilon_cutoff: 0.02, eta_cutoff: 0.05, ..plain },
    ];
    for (pick, sampling) in sampled.iter_mut().zip(filters) {
        pick.sampling = Some(sampling);
        pick.edits = ladder.clone();
        pick.stream = pick.row as u64;
        pick.candidates = LADDER as usize;
    }

    step.edits.extend([1, 2, 3].map(|token| Edit::Penalize { token, factor: 1.5 }));
    step.edits.push(Edit::Boost { token: 5, factor: 0.5 });
    step.masks.resize(capacity.mask_words(), 0x8000_002f);
    edited.edits = ladder.end..step.edits.len();
    edited.mask = Some(0);
    edited.alternatives = MAX_CANDIDATES;
    beam.favored = Some(Favored { mask: 0, amount: 2.0 });
    beam.beam = true;
    beam.unnormalized = true;
    beam.candidates = 8;
    // A timestamp outweighs all else by far, so a token that would come second is banned.
    beam.timestamps = Some(4);
    beam.edits = step.edits.len()..step.edits.len() + 2;
    step.edits.extend([(1, 30.0), (7, 60.0)].map(|(token, amount)| Edit::Add { token, amount }));
}
