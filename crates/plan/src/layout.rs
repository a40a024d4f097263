//! Gives each buffer an offset in one allocation.

use std::cmp::Reverse;
use std::ops::Range;

use ir::{
    Capacity, INTERRUPTING_ROWS, Layout, Pool, Program, Region, Shards, Sizes, Stage, Subgraph,
};

/// The layout of a program that one device has to itself.
pub fn lay_out(program: &Program, capacity: &Capacity, sizes: &dyn Sizes) -> Layout {
    let scratch = sizes.scratch(program, capacity);
    Footprint::new(program, [&[], &[]], sizes).lay_out(capacity, scratch)
}

/// The layout of each device of one replica.
pub fn lay_out_shards(shards: &Shards, capacity: &Capacity, sizes: &dyn Sizes) -> Vec<Layout> {
    let each = Footprint::of_each(shards, sizes).into_iter().zip(&shards.programs);
    each.map(|(it, program)| it.lay_out(capacity, sizes.scratch(program, capacity))).collect()
}

/// The part of a layout that does not depend on the limits. It is computed once, so that trying
/// many limits is cheap.
pub(crate) struct Footprint {
    matrices: Vec<Region>,
    vectors: Vec<Region>,
    slots: Vec<Region>,
    /// The bytes of the matrices, the vectors and the slots.
    pub weights: usize,
    /// The bytes of a page of each pool, and of one sequence's state for each operation of the decoder.
    pages: [usize; 2],
    states: Vec<usize>,
    /// The values of the encoder, the decoder and the head, as they would lie for one row.
    /// Stages do not share, since a long input stays in the encoder while others are decoded.
    stages: [Vec<Region>; 3],
}

impl Footprint {
    pub fn of_each(shards: &Shards, sizes: &dyn Sizes) -> Vec<Self> {
        let subgraphs = [&shards.encoder[..], &shards.decoder[..]];
        shards.programs.iter().map(|program| Self::new(program, subgraphs, sizes)).collect()
    }

    fn new(program: &Program, [encoder, decoder]: [&[Subgraph]; 2], sizes: &dyn Sizes) -> Self {
        let mut space = Space::default();
        let matrices = program.matrices.iter().map(|m| space.take(sizes.matrix(m))).collect();
        let vectors =
            program.vectors.iter().map(|v| space.take(sizes.vector(v.elements()))).collect();
        let mut slots = vec![Region::default(); program.matrices.len()];
        for (id, lora) in program.loras() {
            slots[id.0] = space.take(lora.slots * sizes.slot(program.matrix(id), lora.rank));
        }
        let stages = [
            program.encoder.as_ref().map_or(Vec::new(), |stage| overlap(stage, encoder, sizes)),
            overlap(&program.decoder, decoder, sizes),
            overlap(&program.head, &[], sizes),
        ];
        let pages = Pool::ALL.map(|pool| sizes.page(program, pool));
        let states =
            program.decoder.ops.iter().map(|op| sizes.state(&program.decoder, op)).collect();
        Self { matrices, vectors, slots, weights: space.end, pages, states, stages }
    }

    pub fn lay_out(&self, capacity: &Capacity, scratch: usize) -> Layout {
        let mut space = Space { end: self.weights };
        let cache =
            Pool::ALL.map(|pool| space.take(capacity.pages_of(pool) * self.pages[pool as usize]));
        let states =
            self.states.iter().map(|bytes| space.take(capacity.sequences * bytes)).collect();
        let rows = [capacity.encoder_rows, capacity.decoder_rows, capacity.logit_rows];
        let [encoder, decoder, head] =
            std::array::from_fn(|stage| space.take_rows(&self.stages[stage], rows[stage]));
        let interrupting = match capacity.head_width {
            Some(_) => 0,
            None => capacity.encoder_rows.min(INTERRUPTING_ROWS),
        };
        let interruption = space.take_rows(&self.stages[0], interrupting);
        let scratch = space.take(scratch);
        let (matrices, vectors) = (self.matrices.clone(), self.vectors.clone());
        let bytes = space.end;
        Layout {
            matrices,
            vectors,
            slots: self.slots.clone(),
            encoder,
            interruption,
            decoder,
            head,
            cache,
            states,
            scratch,
            bytes,
        }
    }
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

    /// Takes space for `rows` rows, by scaling up the regions that `values` have for one row.
    fn take_rows(&mut self, values: &[Region], rows: usize) -> Vec<Region> {
        let whole = self.take(rows * values.iter().map(|value| value.end()).max().unwrap_or(0));
        let stretch = |value: &Region| Region {
            offset: whole.offset + rows * value.offset,
            bytes: rows * value.bytes,
        };
        values.iter().map(stretch).collect()
    }
}

/// Places a stage's activations, widest first, each in the lowest gap that is free for its whole
/// lifetime.
fn overlap(stage: &Stage, subgraphs: &[Subgraph], sizes: &dyn Sizes) -> Vec<Region> {
    let mut lives = stage.lives();
    // A value that passes between devices arrives before this device's operations or leaves after
    // them, so it shares memory with no other.
    subgraphs
        .iter()
        .flat_map(|subgraph| &subgraph.carried)
        .for_each(|value| lives[value.0] = 0..usize::MAX);
    let mut regions = vec![Region::default(); lives.len()];
    let mut order: Vec<_> = (0..lives.len()).filter(|&value| stage.widths[value] > 0).collect();
    order.sort_by_key(|&value| Reverse(stage.widths[value]));
    for (placed, &value) in order.iter().enumerate() {
        let life = &lives[value];
        let bytes = sizes.row(stage.widths[value]);
        let meets = |other: &Range<usize>| other.start < life.end && life.start < other.end;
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
