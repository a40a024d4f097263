//! Builds a step's batch: gives its rows, oldest job first, to jobs that already hold the pages for
//! them.

use std::ops::Range;

use ir::{Batch, Span, Step};

use crate::Bounds;
use crate::draft::Drafter;
use crate::pages::pages_for;
use crate::picks;
use crate::run::{Run, State};
use crate::tally::Tally;

/// Fills the encoder's half of a step. Inputs go in order, so an input that is part-way through the
/// encoder's layers always comes first.
pub fn encode(bounds: &Bounds, runs: &mut [Run], step: &mut Step) {
    let budget = bounds.prefill_tokens.min(bounds.capacity.encoder_rows);
    for run in runs {
        let State::Encoding(done) = run.state else { continue };
        let source = &run.ticket.job.source;
        let start = step.encoder.rows();
        if start > 0 && start + source.len() > budget {
            return;
        }
        let stride = bounds.encoder_ops.div_ceil(source.len().div_ceil(budget));
        let end = bounds.encoder_ops.min(done + stride);
        step.encoder_ops = done..end;
        let rows = push_rows(&mut step.encoder, source, 0..source.len());
        step.encoder.source.push(span(&mut step.pages, rows, &run.seat.source, source.len()));
        run.state = if end == bounds.encoder_ops { State::Decoding } else { State::Encoding(end) };
    }
}

/// Fills the decoder's half of a step, and returns its count of decode rows. Rows for decoding
/// sequences are set aside first, and prefill chunks share the rest. When `overlap` steps are in
/// flight together, each takes its share of the decoding sequences.
pub fn decode(
    bounds: &Bounds,
    overlap: usize,
    runs: &mut [Run],
    drafter: &mut Drafter,
    tally: &mut Tally,
    step: &mut Step,
) -> usize {
    let is_current = |run: &Run| run.state == State::Decoding && run.backlog() == 0;
    let set_aside: usize = runs.iter().filter(|run| is_current(run)).map(|run| run.live).sum();
    let budget = bounds.prefill_tokens.min(bounds.capacity.decoder_rows - set_aside);
    let share = runs.iter().map(|run| run.live).sum::<usize>().div_ceil(overlap);
    let (mut prefill, mut taken) = (0, 0);
    for index in 0..runs.len() {
        let (run, older) = runs[..=index].split_last_mut().expect("the range is not empty");
        let trails = |run: &Run| bounds.reuses_prefixes() && older.iter().any(|o| run.trails(o));
        if run.awaited_step.is_some() || is_current(run) && taken >= share {
            continue;
        } else if is_current(run) {
            taken += feed(bounds, run, run.live, drafter, tally, step).min(run.live);
        } else if run.state == State::Decoding && !trails(run) {
            prefill += feed(bounds, run, budget - prefill, drafter, tally, step);
        }
    }
    step.decoder.rows() - prefill
}

/// Gives a job up to `allowed` rows plus any drafts, and returns how many in all. The last rows of
/// its sequences run all together or not at all, since logits do not outlive their step.
fn feed(
    bounds: &Bounds,
    run: &mut Run,
    allowed: usize,
    drafter: &mut Drafter,
    tally: &mut Tally,
    step: &mut Step,
) -> usize {
    let (first_row, first_pick) = (step.decoder.rows(), step.picks.len());
    let runnable = run.runnable();
    let can_pick =
        runnable == run.live && run.backlog() + run.live <= allowed && !run.ticket.awaits_mask();
    let edits = can_pick.then(|| picks::edit(run, tally, step, bounds.capacity.edits)).flatten();

    for beam in 0..runnable {
        let lane = &run.seat.lanes[beam];
        let wanted = lane.backlog() + usize::from(edits.is_some());
        let count = wanted.min(allowed - (step.decoder.rows() - first_row));
        if count == 0 {
            continue;
        }
        let positions = lane.computed..lane.computed + count;
        let mut rows = push_rows(&mut step.decoder, &lane.tokens, positions.clone());
        picks::score_prompt(run, positions.clone(), rows.start, step);
        if let Some(edits) = &edits {
            picks::next_token(run, beam, rows.end - 1, edits[beam].clone(), step);
            rows.end += drafter.extend(run, tally, step);
        }
        let (lane, length) = (&mut run.seat.lanes[beam], positions.start + rows.len());
        step.decoder.own.push(span(&mut step.pages, rows, &lane.table, length));
        lane.computed = positions.end;
    }

    let (rows, source) = (first_row..step.decoder.rows(), run.ticket.job.source.len());
    if source > 0 && !rows.is_empty() {
        step.decoder.source.push(span(&mut step.pages, rows.clone(), &run.seat.source, source));
    }
    run.picks = first_pick..step.picks.len();
    rows.len()
}

pub fn push_rows(batch: &mut Batch, tokens: &[u32], positions: Range<usize>) -> Range<usize> {
    let start = batch.rows();
    batch.tokens.extend_from_slice(&tokens[positions.clone()]);
    batch.positions.extend(positions.map(|position| position as u32));
    start..batch.rows()
}

fn span(pages: &mut Vec<u32>, rows: Range<usize>, table: &[u32], length: usize) -> Span {
    let start = pages.len();
    pages.extend_from_slice(&table[..pages_for(length)]);
    Span { rows, pages: start..pages.len(), length }
}
