//! Cuts a step's attention into tiles: the work of one block, for each key-value head.
//!
//! A tile is rows that share a page table. Its block goes through all their keys, unless the tile
//! is split, and each chunk of keys has a block. Both give the same bits, so the choice is free.

use std::ops::Range;

use ir::{Batch, Capacity, Fault, Float, Memory, Op, Program};

use crate::packing::padded_head;
use crate::records::{CHUNK_KEYS, NONE, Row, TILE_QUERIES, Tile};
use crate::step::{reach, require};

/// Room for this many results of one chunk for one row is enough to fill any GPU.
const USUAL_SLOTS: usize = 1024;
/// The float32 kernel takes a query at a time, and needs more blocks.
const FLOAT32_QUERIES: usize = 16;

/// How one model's steps are cut.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The most rows in a tile.
    pub rows: usize,
    /// The most chunks that a row has.
    pub chunks: usize,
    /// How many results of one chunk for one row may wait to be merged, and the floats of each.
    pub slots: usize,
    pub slot_floats: usize,
}

impl Tiling {
    pub fn new(program: &Program, float: Float, capacity: &Capacity) -> Self {
        let ops = program.stages().flat_map(|stage| &stage.ops);
        let heads =
            ops.filter_map(|op| if let Op::Attention(op) = op { Some(op.heads) } else { None });
        let (group, slot_floats) = heads.fold((1, 0), |(group, floats), heads| {
            (heads.group().max(group), (heads.query * (padded_head(heads) + 2)).max(floats))
        });
        let (queries, slots) = match float {
            Float::Float32 => (FLOAT32_QUERIES, 0),
            Float::Float16 | Float::Bfloat16 => (TILE_QUERIES, most_slots(capacity)),
        };
        Self { rows: (queries / group).max(1), chunks: most_chunks(capacity), slots, slot_floats }
    }

    /// Appends the tiles of a batch's attention over `memory` to the `count` that `list` has, and
    /// marks the rows that are split. The batch's spans must have been checked.
    pub fn write(
        self,
        (batch, memory): (&Batch, Memory),
        rows: &mut [Row],
        list: &mut [Tile],
        count: &mut usize,
    ) -> Result<(), Fault> {
        // The longest tiles would end last, so those are the ones to split if not all can be.
        let slots_to_split = |longest_whole: usize| {
            let split = self.tiles(batch, memory).filter(|&(_, chunks)| chunks > longest_whole);
            split.map(|(rows, chunks)| rows.len() * chunks).sum::<usize>()
        };
        let mut longest_whole = 1;
        while slots_to_split(longest_whole) > self.slots {
            longest_whole *= 2;
        }
        let mut next_slot = 0;
        for (own, chunks) in self.tiles(batch, memory) {
            let is_split = chunks > longest_whole;
            let blocks = if is_split { chunks } else { 1 };
            require(*count + blocks <= list.len(), "the capacity")?;
            for chunk in 0..blocks as u32 {
                let chunk = if is_split { chunk } else { NONE };
                list[*count] = Tile { first_row: own.start as u32, rows: own.len() as u32, chunk };
                *count += 1;
            }
            for row in rows[own].iter_mut().filter(|_| is_split) {
                let reach = reach(row, memory);
                reach.is_split = 1;
                reach.first_slot = next_slot as u32;
                next_slot += chunks;
            }
        }
        Ok(())
    }

    /// Each tile's rows and its count of chunks. A prompt's last tile has the most keys, and comes
    /// first so that it does not end last.
    fn tiles(self, batch: &Batch, memory: Memory) -> impl Iterator<Item = (Range<usize>, usize)> {
        batch.spans(memory).iter().flat_map(move |span| {
            span.rows.clone().step_by(self.rows).rev().map(move |first| {
                let rows = first..span.rows.end.min(first + self.rows);
                let last = batch.positions[rows.clone()].iter().fold(0, |last, &it| it.max(last));
                let keys = if memory == Memory::Own { last as usize + 1 } else { span.length };
                (rows, keys.div_ceil(CHUNK_KEYS))
            })
        })
    }
}

/// The longest that a step's three lists are together, for any model.
pub fn most_tiles(capacity: &Capacity) -> usize {
    capacity.encoder_rows + 2 * capacity.decoder_rows + 3 * most_slots(capacity)
}

fn most_chunks(capacity: &Capacity) -> usize {
    capacity.own_length.max(capacity.source_length).div_ceil(CHUNK_KEYS)
}

/// One row of the longest sequence can always be split.
fn most_slots(capacity: &Capacity) -> usize {
    let rows = capacity.encoder_rows.max(capacity.decoder_rows);
    match most_chunks(capacity) {
        ..=1 => 0,
        chunks => USUAL_SLOTS.clamp(chunks, rows.max(1) * chunks),
    }
}
