//! Gives each buffer an offset in one allocation.

use std::ops::RangeInclusive;

use ir::{Capacity, Layout, Program, Region, Sizes, Stage};

pub fn lay_out(program: &Program, capacity: &Capacity, sizes: &dyn Sizes) -> Layout {
    let mut space = Space::default();
    let matrices = program.matrices.iter().map(|matrix| space.take(sizes.matrix(matrix))).collect();
    let vectors = program.vectors.iter().map(|v| space.take(sizes.vector(v.elements()))).collect();
    let cache = space.take(capacity.pages * sizes.page(program));
    // Stages do not share, since a long input stays in the encoder while others are decoded.
    let mut values = |stage, rows| space.take_overlapped(overlap(stage, rows, sizes));
    let encoder = program.encoder.as_ref().map(|stage| values(stage, capacity.encoder_rows));
    let decoder = values(&program.decoder, capacity.decoder_rows);
    let head = values(&program.head, capacity.logit_rows);
    let scratch = space.take(sizes.scratch(program, capacity));
    let encoder = encoder.unwrap_or_default();
    Layout { matrices, vectors, encoder, decoder, head, cache, scratch, bytes: space.end }
}

#[derive(Default)]
struct Space {
    end: usize,
}

impl Space {
    fn take(&mut self, bytes: usize) -> Region {
        let offset = self.end;
        self.end += bytes.next_multiple_of(Region::ALIGNMENT);
        Region { offset, bytes }
    }

    /// Takes room for regions whose offsets count from zero, and moves them there.
    fn take_overlapped(&mut self, mut regions: Vec<Region>) -> Vec<Region> {
        let whole = self.take(regions.iter().map(|region| region.end()).max().unwrap_or(0));
        regions.iter_mut().for_each(|region| region.offset += whole.offset);
        regions
    }
}

/// Places a stage's values, widest first, each in the lowest gap that is free all its life.
fn overlap(stage: &Stage, rows: usize, sizes: &dyn Sizes) -> Vec<Region> {
    let lives = lives(stage);
    let mut regions = vec![Region::default(); lives.len()];
    let mut order: Vec<_> = (0..lives.len()).collect();
    order.sort_by_key(|&value| std::cmp::Reverse(stage.widths[value]));
    for (placed, &value) in order.iter().enumerate() {
        let (life, bytes) = (&lives[value], rows * sizes.row(stage.widths[value]));
        let meets = |other: &RangeInclusive<usize>| {
            other.start() <= life.end() && life.start() <= other.end()
        };
        let rivals = order[..placed].iter().filter(|&&other| meets(&lives[other]));
        let mut taken: Vec<_> = rivals.map(|&other| regions[other]).collect();
        taken.sort_by_key(|region| region.offset);
        let mut offset = 0;
        for region in taken {
            if offset + bytes <= region.offset {
                break;
            }
            offset = offset.max(region.end().next_multiple_of(Region::ALIGNMENT));
        }
        regions[value] = Region { offset, bytes };
    }
    regions
}

/// From the first operation that uses each value to the last. The output outlives them all.
fn lives(stage: &Stage) -> Vec<RangeInclusive<usize>> {
    let mut lives = vec![None; stage.widths.len()];
    let uses = stage.ops.iter().map(|op| op.values()).chain([vec![stage.output]]);
    for (time, values) in uses.enumerate() {
        for value in values {
            lives[value.0].get_or_insert((time, time)).1 = time;
        }
    }
    lives.into_iter().map(|life| life.map_or(0..=0, |(first, last)| first..=last)).collect()
}
