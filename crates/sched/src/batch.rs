//! Builds a step's batch: gives its rows, in order, to jobs that already hold the pages for them.

use std::ops::Range;

use ir::{Batch, Span, Step};

use crate::draft::Drafter;
use crate::group::{SequenceGroup, State};
use crate::pages::pages_for;
use crate::picks;
use crate::token_sums::TokenSums;
use crate::{Bounds, Job};

/// Fills the encoder's half of a step. Urgent inputs and the others take turns to go first. A long
/// input takes several steps, and an urgent one may interrupt it.
pub fn encode(
    bounds: &Bounds,
    groups: &mut [SequenceGroup],
    urgent_led: &mut bool,
    step: &mut Step,
) {
    let is_new = |group: &SequenceGroup| group.state == State::Encoding(0);
    let first_new =
        |urgent| groups.iter().position(|it| is_new(it) && bounds.is_urgent(it) == urgent);
    let paused = groups.iter().position(|group| matches!(group.state, State::Encoding(1..)));
    let urgent = first_new(true);
    let other = paused.or(first_new(false));
    let Some(lead) = (if *urgent_led { other.or(urgent) } else { urgent.or(other) }) else {
        return;
    };
    *urgent_led = Some(lead) == urgent;
    step.encoder_interrupts = *urgent_led && paused.is_some();

    let room = if step.encoder_interrupts { bounds.short_rows } else { usize::MAX };
    let room = room.min(bounds.prefill_tokens).min(bounds.capacity.encoder_rows);
    let allowance = room.min(bounds.allowance(groups));
    let State::Encoding(done) = groups[lead].state else { unreachable!("the lead is encoding") };
    let length = groups[lead].entry.job.source.len();
    let slices = if *urgent_led { 1 } else { length.div_ceil(allowance) };
    step.encoder_ops = done..bounds.encoder_ops.min(done + bounds.encoder_ops.div_ceil(slices));
    push_input(bounds, &mut groups[lead], step);
    if done > 0 || slices > 1 {
        return;
    }
    for group in groups.iter_mut().filter(|group| is_new(group)) {
        let most = if bounds.is_urgent(group) { room } else { allowance };
        if step.encoder.rows() + group.entry.job.source.len() <= most {
            push_input(bounds, group, step);
        }
    }
}

fn push_input(bounds: &Bounds, group: &mut SequenceGroup, step: &mut Step) {
    let source = &group.entry.job.source;
    let rows = push_rows(&mut step.encoder, source, 0..source.len());
    assign_slot(&mut step.encoder, &group.entry.job);
    if step.encoder_ops.start == 0 {
        step.encoder.floats.extend_from_slice(&group.entry.job.floats);
    }
    step.encoder.source.push(span(&mut step.pages, rows, &group.buffers.source, source.len()));
    let end = step.encoder_ops.end;
    group.state = if end == bounds.encoder_ops { State::Decoding } else { State::Encoding(end) };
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
    let allowance = bounds.allowance(groups);
    let [mut urgent_budget, mut other_budget] = divide(bounds, groups, budget, allowance);
    let share = groups.iter().map(|group| group.live).sum::<usize>().div_ceil(overlap);
    let mut prefill = 0;
    let mut taken = 0;
    let mut beams = 0;
    for index in 0..groups.len() {
        let (group, ahead) = groups[..=index].split_last_mut().expect("the range is not empty");
        let waits_for_prefix = |group: &SequenceGroup| {
            bounds.reuses_prefixes() && ahead.iter().any(|it| group.waits_for_prefix(it))
        };
        let is_urgent = bounds.is_urgent(group);
        if group.awaited_step.is_some() {
            continue;
        } else if is_decoding(group) {
            // A single sequence may be a stream, and gets its row whatever else is urgent.
            let gives_way = group.live > 1 && !is_urgent;
            if taken < share && !(gives_way && beams >= allowance) {
                let rows = feed(bounds, group, group.live, drafter, token_sums, step);
                taken += rows.min(group.live);
                beams += if gives_way { rows } else { 0 };
            }
        } else if group.state == State::Decoding && !waits_for_prefix(group) {
            let left = if is_urgent { &mut urgent_budget } else { &mut other_budget };
            let rows = feed(bounds, group, *left, drafter, token_sums, step);
            *left -= rows;
            prefill += rows;
        }
    }
    step.decoder.rows() - prefill
}

/// Divides a step's prefill rows between the urgent jobs and the others. Each side can have half,
/// and whatever the other has no use for, but the others never pass their `allowance`.
fn divide(
    bounds: &Bounds,
    groups: &[SequenceGroup],
    budget: usize,
    allowance: usize,
) -> [usize; 2] {
    let mut wanted = [0; 2];
    for group in groups.iter().filter(|it| it.state == State::Decoding && it.prefill_left() > 0) {
        wanted[usize::from(!bounds.is_urgent(group))] += group.prefill_left() + group.live;
    }
    let [urgent, others] = wanted;
    let others = others.min(allowance).min(budget - urgent.min(budget / 2));
    [budget - others, others]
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
    let masks = step.masks.len() / bounds.capacity.mask_words();
    let has_masks = masks + group.live * group.entry.job.masks() <= bounds.capacity.sequences;
    let can_pick = runnable == group.live
        && group.prefill_left() + group.live <= allowed
        && has_masks
        && group.detection().is_none()
        && !group.awaits_fork()
        && !group.entry.awaits_mask();
    let edits =
        can_pick.then(|| picks::edit(group, token_sums, step, bounds.capacity.edits)).flatten();

    if let Some(detection) = group.detection().filter(|_| has_masks && allowed > 0) {
        let sequence = &group.buffers.sequences[0];
        let rows = push_rows(&mut step.decoder, &sequence.tokens[detection.start..], 0..1);
        detection.pick(rows.start, bounds.capacity.mask_words(), step);
        step.decoder.own.push(span(&mut step.pages, rows, &sequence.table, 1));
        step.decoder.states.push(sequence.state);
    }
    for beam in 0..if group.detection().is_some() { 0 } else { runnable } {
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
            picks::next_token(group, beam, rows.end - 1, edits[beam].clone(), token_sums, step);
            rows.end += drafter.extend(group, token_sums, step);
        }
        let sequence = &mut group.buffers.sequences[beam];
        let length = positions.start + rows.len();
        step.decoder.own.push(span(&mut step.pages, rows, &sequence.table, length));
        step.decoder.states.push(sequence.state);
        sequence.computed = positions.end;
    }

    assign_slot(&mut step.decoder, &group.entry.job);
    step.decoder.extended.resize(step.decoder.rows(), group.lineage.is_extended);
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

/// Gives the rows that `job` has just added, drafts included, its adapter.
pub fn assign_slot(batch: &mut Batch, job: &Job) {
    batch.slots.resize(batch.rows(), job.scope.adapter.map(|adapter| adapter.slot));
}

pub fn span(pages: &mut Vec<u32>, rows: Range<usize>, table: &[u32], length: usize) -> Span {
    let start = pages.len();
    pages.extend_from_slice(&table[..pages_for(length)]);
    Span { rows, pages: start..pages.len(), length }
}
