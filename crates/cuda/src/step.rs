//! A step's tables in pinned memory. Every index that a kernel will follow is checked here.

use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use ir::{Batch, Capacity, Fault, Memory, PAGE_TOKENS, Picked, Region, Step};

use crate::driver::Driver;
use crate::records::{self, MAX_CANDIDATES, NONE, PageCopy, PickResult, Reach, Row};
use crate::sizes::Tables;

/// Host memory that the devices read and write. It is touched only while none of their work
/// refers to it.
pub struct Pinned(NonNull<[u8]>);

// SAFETY: it belongs to one back end, with the driver that owns it.
unsafe impl Send for Pinned {}

impl Pinned {
    /// Allocates pinned memory, which must not outlive `driver`.
    pub fn new(driver: &mut dyn Driver, bytes: usize) -> Result<Self, Fault> {
        Ok(Self(NonNull::slice_from_raw_parts(driver.pin(bytes)?, bytes)))
    }

    pub fn raw(&self, region: Region) -> NonNull<[u8]> {
        assert!(region.end() <= self.0.len());
        // SAFETY: the region lies within it.
        let start = unsafe { self.0.cast::<u8>().add(region.offset) };
        NonNull::slice_from_raw_parts(start, region.bytes)
    }

    pub fn get<T: Pod>(&self, region: Region) -> &[T] {
        // SAFETY: it is initialized, and no device is at work on it.
        cast_slice(unsafe { self.raw(region).as_ref() })
    }

    pub fn get_mut<T: Pod>(&mut self, region: Region) -> &mut [T] {
        // SAFETY: as above, and this borrow is the only one.
        cast_slice_mut(unsafe { self.raw(region).as_mut() })
    }

    /// Writes items into `region`, and returns the part of it that was filled.
    fn fill<T: Pod>(
        &mut self,
        region: Region,
        items: impl ExactSizeIterator<Item = T>,
    ) -> Result<Region, Fault> {
        let filled = Region { bytes: items.len() * size_of::<T>(), ..region };
        require(filled.bytes <= region.bytes, "the capacity")?;
        self.get_mut(filled).iter_mut().zip(items).for_each(|(place, item)| *place = item);
        Ok(filled)
    }
}

fn require(holds: bool, bound: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault(format!("a step reaches outside {bound}"))) }
}

/// Writes the tables, and gives the part of each that is in use. The decoder is padded to `rows`.
pub fn write(
    pinned: &mut Pinned,
    tables: &Tables,
    capacity: &Capacity,
    step: &Step,
    rows: usize,
) -> Result<Tables, Fault> {
    let copied = step.copies.iter().flat_map(|copy| [copy.from, copy.to]);
    let mut pages = step.pages.iter().copied().chain(copied);
    require(pages.all(|page| (page as usize) < capacity.pages), "the cache")?;
    let named = step.picks.iter().flat_map(|pick| pick.forced.into_iter().chain(pick.scored));
    let fed = step.encoder.tokens.iter().chain(&step.decoder.tokens).copied();
    let mut tokens = fed.chain(named).chain(step.edits.iter().map(|it| edit(it).token));
    require(tokens.all(|token| (token as usize) < capacity.vocabulary), "the vocabulary")?;
    let is_sound = |pick: &ir::Pick| {
        pick.row < step.decoder.rows()
            && pick.edits.end <= step.edits.len()
            && pick.mask.is_none_or(|start| start + capacity.mask_words() <= step.masks.len())
            && pick.candidates.max(pick.alternatives) <= MAX_CANDIDATES
    };
    require(step.picks.iter().all(is_sound), "its rows, edits or masks")?;
    require(capacity.head_width.is_none() || step.picks.len() <= capacity.logit_rows, "the head")?;

    let mut batch = |region, batch: &Batch, rows, memory| {
        let region = pinned.fill(region, (0..rows).map(|_| Row::zeroed()))?;
        write_rows(pinned.get_mut(region), batch, memory, step, capacity).map(|()| region)
    };
    let copies = step.copies.iter().map(|&ir::PageCopy { from, to }| PageCopy { from, to });
    Ok(Tables {
        encoder: batch(tables.encoder, &step.encoder, step.encoder.rows(), Memory::Source)?,
        decoder: batch(tables.decoder, &step.decoder, rows, Memory::Own)?,
        pages: pinned.fill(tables.pages, step.pages.iter().copied())?,
        copies: pinned.fill(tables.copies, copies)?,
        picks: pinned.fill(tables.picks, step.picks.iter().map(pick))?,
        edits: pinned.fill(tables.edits, step.edits.iter().map(edit))?,
        masks: pinned.fill(tables.masks, step.masks.iter().copied())?,
        outcomes: Region {
            bytes: step.picks.len() * Tables::outcome_bytes(capacity),
            ..tables.outcomes
        },
    })
}

/// Writes a batch's rows. `stored` names the page table that their positions refer to.
fn write_rows(
    rows: &mut [Row],
    batch: &Batch,
    stored: Memory,
    step: &Step,
    capacity: &Capacity,
) -> Result<(), Fault> {
    for memory in [Memory::Own, Memory::Source] {
        // A model that is only an encoder has its own rows for a source.
        let is_own = memory == Memory::Own || capacity.source_length == 0;
        let longest = if is_own { capacity.own_length } else { capacity.source_length };
        for span in batch.spans(memory) {
            let is_sound = span.rows.end <= batch.rows()
                && span.pages.end <= step.pages.len()
                && span.length <= longest.min(span.pages.len() * PAGE_TOKENS);
            require(is_sound, "a page table")?;
            let [pages, first_row, end_row, length] =
                [span.pages.start, span.rows.start, span.rows.end, span.length].map(|n| n as u32);
            for row in &mut rows[span.rows.clone()] {
                *reach(row, memory) = Reach { pages, first_row, end_row, length };
            }
        }
    }
    for ((row, &token), &position) in rows.iter_mut().zip(&batch.tokens).zip(&batch.positions) {
        require(position < reach(row, stored).length, "a sequence")?;
        (row.token, row.position) = (token, position);
    }
    rows.iter_mut().zip(&batch.segments).for_each(|(row, &segment)| row.segment = segment.into());
    Ok(())
}

fn reach(row: &mut Row, memory: Memory) -> &mut Reach {
    match memory {
        Memory::Own => &mut row.own,
        Memory::Source => &mut row.source,
    }
}

fn edit(edit: &ir::Edit) -> records::Edit {
    let (kind, token, amount) = match *edit {
        ir::Edit::Add { token, amount } => (records::ADD, token, amount),
        ir::Edit::Penalize { token, factor } => (records::PENALIZE, token, factor),
        ir::Edit::Boost { token, factor } => (records::BOOST, token, factor),
    };
    records::Edit { kind, token, amount }
}

fn pick(pick: &ir::Pick) -> records::Pick {
    let sampling = pick.sampling.unwrap_or_default();
    records::Pick {
        stream: pick.stream,
        row: pick.row as u32,
        beam: pick.beam.into(),
        unnormalized: pick.unnormalized.into(),
        first_edit: pick.edits.start as u32,
        end_edit: pick.edits.end as u32,
        mask: pick.mask.map_or(NONE, |start| start as u32),
        forced: pick.forced.unwrap_or(NONE),
        scored: pick.scored.unwrap_or(NONE),
        candidates: pick.candidates as u32,
        alternatives: pick.alternatives as u32,
        sampling: pick.sampling.is_some().into(),
        temperature: sampling.temperature,
        top_k: sampling.top_k,
        top_p: sampling.top_p,
        min_p: sampling.min_p,
        typical_p: sampling.typical_p,
        epsilon_cutoff: sampling.epsilon_cutoff,
        eta_cutoff: sampling.eta_cutoff,
        keep: sampling.keep,
    }
}

/// The picks' candidates and alternatives, in the scheduler's own type.
pub struct Results(Vec<[[ir::Candidate; MAX_CANDIDATES]; 2]>);

impl Results {
    pub fn new(capacity: &Capacity) -> Self {
        Self(vec![[[ir::Candidate::default(); MAX_CANDIDATES]; 2]; capacity.decoder_rows])
    }

    pub fn read(&mut self, outcomes: &[PickResult]) {
        for (lists, outcome) in self.0.iter_mut().zip(outcomes) {
            let candidates = &outcome.candidates[..outcome.candidate_count as usize];
            let alternatives = &outcome.alternatives[..outcome.alternative_count as usize];
            for (list, given) in lists.iter_mut().zip([candidates, alternatives]) {
                for (place, &records::Candidate { token, logprob, key }) in
                    list.iter_mut().zip(given)
                {
                    *place = ir::Candidate { token, logprob, key };
                }
            }
        }
    }

    pub fn picked(&self, outcomes: &[PickResult], index: usize) -> Picked<'_> {
        let [candidates, alternatives] = &self.0[index];
        let outcome = &outcomes[index];
        Picked {
            broken: outcome.broken != 0,
            candidates: &candidates[..outcome.candidate_count as usize],
            alternatives: &alternatives[..outcome.alternative_count as usize],
            scored: outcome.scored,
            head_output: &[],
        }
    }
}
