//! A step's tables in pinned memory. Every index that a kernel will follow is checked here.

use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, from_bytes};
use ir::{Batch, Capacity, Fault, Memory, PAGE_TOKENS, Picked, Pool, Region, Step};

use crate::driver::Driver;
use crate::records::{self, MAX_CANDIDATES, NONE, PageCopy, PickResult, Reach, Row};
use crate::sizes::{LIST_BOUNDS, Tables};
use crate::tiles::Tiling;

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

    /// Two regions at once, of which the `first` lies before the `second`.
    fn get_both<T: Pod, U: Pod>(&mut self, first: Region, second: Region) -> (&mut [T], &mut [U]) {
        let both = Region { offset: first.offset, bytes: second.end() - first.offset };
        let (before, after) = self.get_mut::<u8>(both).split_at_mut(second.offset - first.offset);
        (cast_slice_mut(&mut before[..first.bytes]), cast_slice_mut(after))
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

pub fn require(holds: bool, bound: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault(format!("a step reaches outside {bound}"))) }
}

/// Writes the tables, and gives the part of each that is in use. The decoder is padded to `rows`.
pub fn write(
    pinned: &mut Pinned,
    tables: &Tables,
    (capacity, tiling): (&Capacity, Tiling),
    step: &Step,
    rows: usize,
) -> Result<Tables, Fault> {
    let mut pages = [Region::default(); 2];
    let mut copies = pages;
    for pool in Pool::ALL.into_iter().filter(|&pool| capacity.pages_of(pool) > 0) {
        let (table, copied) = step.paging(pool);
        let mut named =
            table.iter().copied().chain(copied.iter().flat_map(|copy| [copy.from, copy.to]));
        let is_inside = named.all(|page| (page as usize) < capacity.pages_of(pool));
        require(is_inside && table.len() == step.pages.len(), "the cache")?;
        let copied = copied.iter().map(|&ir::PageCopy { from, to }| PageCopy { from, to });
        pages[pool as usize] = pinned.fill(tables.pages[pool as usize], table.iter().copied())?;
        copies[pool as usize] = pinned.fill(tables.copies[pool as usize], copied)?;
    }
    let named = step.picks.iter().flat_map(|pick| pick.forced.into_iter().chain(pick.scored));
    let fed = step.encoder.tokens.iter().chain(&step.decoder.tokens).copied();
    let mut tokens = fed.chain(named).chain(step.edits.iter().map(|it| edit(it).token));
    require(tokens.all(|token| (token as usize) < capacity.vocabulary), "the vocabulary")?;
    let is_mask = |start| start + capacity.mask_words() <= step.masks.len();
    let is_sound = |pick: &ir::Pick| {
        pick.row < step.decoder.rows()
            && pick.edits.end <= step.edits.len()
            && pick.mask.is_none_or(is_mask)
            && pick.favored.is_none_or(|favored| is_mask(favored.mask))
            && pick.candidates.max(pick.alternatives) <= MAX_CANDIDATES
    };
    require(step.picks.iter().all(is_sound), "its rows, edits or masks")?;
    require(capacity.head_width.is_none() || step.picks.len() <= capacity.logit_rows, "the head")?;

    let mut batch = |region, batch: &Batch, rows, memory| {
        let region = pinned.fill(region, (0..rows).map(|_| Row::zeroed()))?;
        write_rows(pinned.get_mut(region), batch, memory, step, capacity).map(|()| region)
    };
    let encoder = batch(tables.encoder, &step.encoder, step.encoder.rows(), Memory::Source)?;
    let decoder = batch(tables.decoder, &step.decoder, rows, Memory::Own)?;
    let mut floats = tables.floats;
    for (region, batch) in floats.iter_mut().zip([&step.encoder, &step.decoder]) {
        *region = pinned.fill(*region, batch.floats.iter().copied())?;
    }
    // A result has room only for what its pick asks for, so that no more is downloaded.
    let mut outcome_bytes = 0;
    let picks = step.picks.iter().map(|it| {
        let result = outcome_bytes;
        outcome_bytes += match capacity.head_width {
            Some(_) => Tables::outcome_bytes(capacity),
            None => Tables::pick_bytes(it.candidates + it.alternatives),
        };
        pick(it, result)
    });
    require(
        u32::try_from(tables.outcomes.bytes).is_ok() || capacity.head_width.is_some(),
        "the results",
    )?;
    Ok(Tables {
        encoder,
        decoder,
        floats,
        pages,
        tiles: write_tiles(pinned, tables, tiling, step)?,
        copies,
        picks: pinned.fill(tables.picks, picks)?,
        edits: pinned.fill(tables.edits, step.edits.iter().map(edit))?,
        masks: pinned.fill(tables.masks, step.masks.iter().copied())?,
        outcomes: Region { bytes: outcome_bytes, ..tables.outcomes },
    })
}

/// Writes the three lists of [`Tables::tiles`], once the rows have been written.
fn write_tiles(
    pinned: &mut Pinned,
    tables: &Tables,
    tiling: Tiling,
    step: &Step,
) -> Result<Region, Fault> {
    let lists = [
        (tables.encoder, &step.encoder, Memory::Source),
        (tables.decoder, &step.decoder, Memory::Own),
        (tables.decoder, &step.decoder, Memory::Source),
    ];
    let mut count = 0;
    for (index, (rows, batch, memory)) in lists.into_iter().enumerate() {
        let (rows, table) = pinned.get_both::<Row, u32>(rows, tables.tiles);
        let (bounds, tiles) = table.split_at_mut(LIST_BOUNDS);
        bounds[index] = count as u32;
        tiling.write((batch, memory), rows, cast_slice_mut(tiles), &mut count)?;
        bounds[index + 1] = count as u32;
    }
    Ok(Region { bytes: Tables::tile_bytes(count), ..tables.tiles })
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
            let [pages, length] = [span.pages.start, span.length].map(|n| n as u32);
            for row in &mut rows[span.rows.clone()] {
                *reach(row, memory) = Reach { pages, length, ..Reach::zeroed() };
            }
        }
    }
    for ((row, &token), &position) in rows.iter_mut().zip(&batch.tokens).zip(&batch.positions) {
        require(position < reach(row, stored).length, "a sequence")?;
        (row.token, row.position) = (token, position);
    }
    for (row, slot) in rows.iter_mut().zip(&batch.slots) {
        row.slot = slot.map_or(0, |slot| u32::from(slot.0) + 1);
    }
    for (index, span) in batch.own.iter().enumerate().filter(|(_, span)| !span.rows.is_empty()) {
        require(batch.state(index) < capacity.sequences, "the recurrent states")?;
        let first = &mut rows[span.rows.start];
        (first.state, first.run) = (batch.state(index) as u32, span.rows.len() as u32);
    }
    let with_floats = batch.floats.len().checked_div(capacity.float_width).unwrap_or(0);
    rows.iter_mut().take(with_floats).for_each(|row| row.has_floats = 1);
    rows.iter_mut().zip(&batch.extended).for_each(|(row, &is_so)| row.is_extended = is_so.into());
    rows.iter_mut().zip(&batch.segments).for_each(|(row, &segment)| row.segment = segment.into());
    Ok(())
}

pub fn reach(row: &mut Row, memory: Memory) -> &mut Reach {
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

/// A pick whose result goes `result` bytes into the outcomes.
fn pick(pick: &ir::Pick, result: usize) -> records::Pick {
    let sampling = pick.sampling.unwrap_or_default();
    records::Pick {
        stream: pick.stream,
        row: pick.row as u32,
        beam: pick.beam.into(),
        unnormalized: pick.unnormalized.into(),
        first_edit: pick.edits.start as u32,
        end_edit: pick.edits.end as u32,
        mask: pick.mask.map_or(NONE, |start| start as u32),
        favored: pick.favored.map_or(NONE, |favored| favored.mask as u32),
        favor: pick.favored.map_or(0.0, |favored| favored.amount),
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
        timestamps: pick.timestamps.unwrap_or(NONE),
        result: result as u32,
    }
}

/// The picks' results, with their candidates in the scheduler's own type.
pub struct Results {
    /// Each with where its candidates begin.
    picks: Vec<(PickResult, u32)>,
    candidates: Vec<ir::Candidate>,
}

impl Results {
    pub fn new(capacity: &Capacity) -> Self {
        let picks = capacity.decoder_rows;
        let candidates = Vec::with_capacity(picks * 2 * MAX_CANDIDATES);
        Self { picks: Vec::with_capacity(picks), candidates }
    }

    /// Reads a step's outcomes, as far as they make sense. Only a faulty device's do not.
    pub fn read(&mut self, mut outcomes: &[u8]) {
        self.picks.clear();
        self.candidates.clear();
        while let Some((head, rest)) = outcomes.split_at_checked(size_of::<PickResult>()) {
            let result: PickResult = *from_bytes(head);
            let count = result.candidates as usize + result.alternatives as usize;
            let room = result.room as usize * size_of::<records::Candidate>();
            let Some((list, rest)) = rest.split_at_checked(room) else { return };
            let Some(list) = cast_slice(list).get(..count) else { return };
            self.picks.push((result, self.candidates.len() as u32));
            let convert =
                |&records::Candidate { token, logprob, key }| ir::Candidate { token, logprob, key };
            self.candidates.extend(list.iter().map(convert));
            outcomes = rest;
        }
    }

    pub fn picked(&self, index: usize) -> Picked<'_> {
        let Some(&(result, start)) = self.picks.get(index) else {
            return Picked { broken: true, ..Picked::default() };
        };
        let lists = &self.candidates[start as usize..];
        let (candidates, rest) = lists.split_at(result.candidates as usize);
        Picked {
            broken: result.broken != 0,
            candidates,
            alternatives: &rest[..result.alternatives as usize],
            scored: result.scored,
            head_output: &[],
        }
    }
}
