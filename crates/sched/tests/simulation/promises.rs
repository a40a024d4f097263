//! Everything that a back end may assume about a step.

use std::collections::HashMap;

use ir::{Batch, Edit, MAX_CANDIDATES, PAGE_TOKENS, Span, Step};
use plimsoll_sched::Bounds;

pub fn check(bounds: &Bounds, previous: &Step, step: &Step) {
    check_sizes(bounds, step);
    check_encoder(bounds, previous, step);
    check_decoder(bounds, step);
    check_writes(bounds, step);
    check_picks(bounds, step);
}

fn check_sizes(bounds: &Bounds, step: &Step) {
    let capacity = bounds.capacity;
    assert!(step.encoder.rows() <= capacity.encoder_rows);
    assert!(step.decoder.rows() <= capacity.decoder_rows);
    assert!(step.encoder.source.len() <= capacity.sequences);
    assert!(step.decoder.own.len() <= capacity.sequences);
    assert!(step.copies.len() <= capacity.sequences);
    assert!(step.pages.len() <= capacity.page_references());
    assert!(step.edits.len() <= capacity.edits);
    assert!(step.masks.len() <= capacity.sequences * capacity.mask_words());
    assert!(step.pages.iter().all(|&page| (page as usize) < capacity.pages));
    let mut tokens = step.encoder.tokens.iter().chain(&step.decoder.tokens);
    assert!(tokens.all(|&token| (token as usize) < capacity.vocabulary));
    assert!(!step.is_empty() || step.copies.is_empty(), "nobody runs an empty step's copies");
}

/// Spans are in row order, cover every row, and have tables that are just long enough.
fn check_cover(batch: &Batch, spans: &[Span], longest: usize) {
    let mut next = 0;
    for span in spans {
        assert!(span.rows.start == next && span.rows.end > next);
        assert!((1..=longest).contains(&span.length));
        assert_eq!(span.pages.len(), span.length.div_ceil(PAGE_TOKENS));
        next = span.rows.end;
    }
    assert_eq!((next, next), (batch.tokens.len(), batch.positions.len()));
}

fn check_positions(batch: &Batch, span: &Span) {
    let positions = batch.positions[span.rows.clone()].iter().map(|&position| position as usize);
    assert!(positions.eq(span.length - span.rows.len()..span.length));
}

fn check_encoder(bounds: &Bounds, previous: &Step, step: &Step) {
    let encoder = &step.encoder;
    let ops = &step.encoder_ops;
    assert!(encoder.own.is_empty());
    check_cover(encoder, &encoder.source, bounds.capacity.source_length);
    for span in &encoder.source {
        assert_eq!(span.rows.len(), span.length, "inputs run whole");
        check_positions(encoder, span);
    }
    assert_eq!(ops.is_empty(), encoder.rows() == 0);
    assert!(ops.end <= bounds.encoder_ops);
    if encoder.rows() > bounds.prefill_tokens {
        assert_eq!(encoder.source.len(), 1, "a long input runs alone");
    }
    if encoder.source.len() > 1 || step.encoder_interrupts {
        assert_eq!(*ops, 0..bounds.encoder_ops);
    }
    assert!(!step.encoder_interrupts || encoder.rows() <= bounds.short_rows);
    if ops.start > 0 {
        let table = |step: &Step| step.pages[step.encoder.source[0].pages.clone()].to_vec();
        assert_eq!(ops.start, previous.encoder_ops.end);
        assert_eq!((&encoder.tokens, table(step)), (&previous.encoder.tokens, table(previous)));
    }
}

fn check_decoder(bounds: &Bounds, step: &Step) {
    let decoder = &step.decoder;
    check_cover(decoder, &decoder.own, bounds.capacity.own_length);
    decoder.own.iter().for_each(|span| check_positions(decoder, span));
    if bounds.capacity.source_length == 0 {
        assert!(decoder.source.is_empty());
    } else {
        check_cover(decoder, &decoder.source, bounds.capacity.source_length);
    }
    let mut inputs: Vec<_> = decoder.source.iter().map(|s| step.pages[s.pages.start]).collect();
    inputs.sort_unstable();
    assert!(inputs.is_sorted_by(|left, right| left < right), "beams share one source span");
    let starts = |span: &Span| decoder.own.iter().any(|own| own.rows.start == span.rows.start);
    assert!(decoder.source.iter().all(starts), "a sequence has one source");
}

/// A page that is written belongs to one table, so the order of spans and of copies is free.
fn check_writes(bounds: &Bounds, step: &Step) {
    let table = |span: &Span| &step.pages[span.pages.clone()];
    let uses = |spans: &[&Vec<Span>]| {
        let mut uses = HashMap::<u32, usize>::new();
        let pages = spans.iter().copied().flatten().flat_map(table);
        pages.for_each(|&page| *uses.entry(page).or_default() += 1);
        uses
    };
    let (encoder, decoder) = (&step.encoder, &step.decoder);
    let all = uses(&[&encoder.source, &decoder.own, &decoder.source]);
    for span in &decoder.own {
        let first = (span.length - span.rows.len()) / PAGE_TOKENS;
        assert!(table(span)[first..].iter().all(|page| all[page] == 1), "a shared page is written");
    }
    let is_complete = step.encoder_ops.end == bounds.encoder_ops;
    let rivals = if is_complete { uses(&[&encoder.source, &decoder.own]) } else { all };
    assert!(encoder.source.iter().flat_map(table).all(|page| rivals[page] == 1));
    for copy in &step.copies {
        assert!((copy.from.max(copy.to) as usize) < bounds.capacity.pages);
        let touches = step.copies.iter().filter(|other| [other.from, other.to].contains(&copy.to));
        assert!(copy.from != copy.to && touches.count() == 1);
    }
}

fn check_picks(bounds: &Bounds, step: &Step) {
    let is_token = |token: u32| (token as usize) < bounds.capacity.vocabulary;
    assert!(step.picks.is_sorted_by(|left, right| left.row < right.row));
    for span in &step.decoder.own {
        let chooses = |pick: &&ir::Pick| pick.scored.is_none() && span.rows.contains(&pick.row);
        assert!(step.picks.iter().filter(chooses).count() <= 1 + bounds.speculate);
    }
    for pick in &step.picks {
        assert!(pick.row < step.decoder.rows());
        assert!(pick.edits.start <= pick.edits.end && pick.edits.end <= step.edits.len());
        assert!(pick.mask.is_none_or(|at| at + bounds.capacity.mask_words() <= step.masks.len()));
        assert!(pick.candidates.max(pick.alternatives) <= MAX_CANDIDATES);
        assert!(pick.forced.into_iter().chain(pick.scored).all(is_token));
        assert!(pick.sampling.is_none_or(|sampling| sampling.keep >= 1));
    }
    for &edit in &step.edits {
        let (Edit::Add { token, amount: number }
        | Edit::Penalize { token, factor: number }
        | Edit::Boost { token, factor: number }) = edit;
        assert!(is_token(token) && number < f32::INFINITY);
    }
}
