//! Builds a step's batch: gives its rows, oldest job first, to jobs that already hold the pages for
//! them.

use std::ops::Range;

use ir::{Batch, Span, Step};

use crate::Bounds;
use crate::draft::Drafter;
use crate::group::{SequenceGroup, State};
use crate::pages::pages_for;
use crate::picks;
use crate::token_sums::TokenSums;

/// Fills the encoder's half of a step. Inputs go in order, so an input that is part-way through the
/// encoder's layers always comes first.
pub fn encode(bounds: &Bounds, groups: &mut [SequenceGroup], step: &mut Step) {
    let budget = bounds.prefill_tokens.min(bounds.capacity.encoder_rows);
    for group in groups {
        let State::Encoding(done) = group.state else { continue };
        let source = &group.entry.job.source;
        let start = step.encoder.rows();
        if start > 0 && start + source.len() > budget {
            return;
        }
        let stride = bounds.encoder_ops.div_ceil(source.len().div_ceil(budget));
        let end = bounds.encoder_ops.min(done + stride);
        step.encoder_ops = done..end;
        let rows = push_rows(&mut step.encoder, source, 0..source.len());
        step.encoder.source.push(span(&mut step.pages, rows, &group.buffers.source, source.len()));
        group.state =
            if end == bounds.encoder_ops { State::Decoding } else { State::Encoding(end) };
    }
}

/// Fills the decoder's half of a step, and returns its count of decode rows. Rows for decoding
/// sequences are set aside first, and prefill chunks share the rest. When `overlap` steps are in
/// flight together, each takes its share of the decoding sequences.
pub fn decode(
    bounds: &Bounds,
    overlap: usize,
    groups: &mut [SequenceGroup],
    drafter: &mut Drafter,
    token_sums: &mut TokenSums,
    step: &mut Step,
) -> usize {
    let is_decoding =
        |group: &SequenceGroup| group.state == State::Decoding && group.prefill_left() == 0;
    let set_aside: usize =
        groups.iter().filter(|group| is_decoding(group)).map(|group| group.live).sum();
    let budget = bounds.prefill_tokens.min(bounds.capacity.decoder_rows - set_aside);
    let share = groups.iter().map(|group| group.live).sum::<usize>().div_ceil(overlap);
    let mut prefill = 0;
    let mut taken = 0;
    for index in 0..groups.len() {
        let (group, older) = groups[..=index].split_last_mut().expect("the range is not empty");
        let waits_for_prefix = |group: &SequenceGroup| {
            bounds.reuses_prefixes() && older.iter().any(|o| group.waits_for_prefix(o))
        };
        if group.awaited_step.is_some() || is_decoding(group) && taken >= share {
            continue;
        } else if is_decoding(group) {
            taken += feed(bounds, group, group.live, drafter, token_sums, step).min(group.live);
        } else if group.state == State::Decoding && !waits_for_prefix(group) {
            prefill += feed(bounds, group, budget - prefill, drafter, token_sums, step);
        }
    }
    step.decoder.rows() - prefill
}

/// Gives a job up to `allowed` rows plus any drafts, and returns how many in all. The last rows of
/// its sequences run all together or not at all, since logits do not outlive their step.
fn feed(
    bounds: &Bounds,
    group: &mut SequenceGroup,
    allowed: usize,
    drafter: &mut Drafter,
    token_sums: &mut TokenSums,
    step: &mut Step,
) -> usize {
    let first_row = step.decoder.rows();
    let first_pick = step.picks.len();
    let runnable = group.runnable();
    let can_pick = runnable == group.live
        && group.prefill_left() + group.live <= allowed
        && !group.entry.awaits_mask();
    let edits =
        can_pick.then(|| picks::edit(group, token_sums, step, bounds.capacity.edits)).flatten();

    for beam in 0..runnable {
        let sequence = &group.buffers.sequences[beam];
        let wanted = sequence.prefill_left() + usize::from(edits.is_some());
        let count = wanted.min(allowed - (step.decoder.rows() - first_row));
        if count == 0 {
            continue;
        }
        let positions = sequence.computed..sequence.computed + count;
        let mut rows = push_rows(&mut step.decoder, &sequence.tokens, positions.clone());
        picks::score_prompt(group, positions.clone(), rows.start, step);
        if let Some(edits) = &edits {
            picks::next_token(group, beam, rows.end - 1, edits[beam].clone(), step);
            rows.end += drafter.extend(group, token_sums, step);
        }
        let sequence = &mut group.buffers.sequences[beam];
        let length = positions.start + rows.len();
        step.decoder.own.push(span(&mut step.pages, rows, &sequence.table, length));
        sequence.computed = positions.end;
    }

    let rows = first_row..step.decoder.rows();
    let source = group.entry.job.source.len();
    if source > 0 && !rows.is_empty() {
        step.decoder.source.push(span(
            &mut step.pages,
            rows.clone(),
            &group.buffers.source,
            source,
        ));
    }
    group.picks = first_pick..step.picks.len();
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
