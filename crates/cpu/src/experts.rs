//! A mixture of experts: the rows are sorted by expert, so that each expert's weights are read once.
//!
//! A *route* is one row's use of one expert. Its result has a place of its own, and a row's results are
//! summed at the end, so that their order does not depend on the other rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use ir::{Epilogue, MOST_EXPERTS, Program};

use crate::linear::format::Packed;
use crate::linear::prefetch::PrefetchTarget;
use crate::linear::{Form, Linear};
use crate::rows::Rows;
use crate::sizes::padded;
use crate::workers::Workers;

/// Fewer rows than this are not worth waking another thread to route.
const ROUTED_ROWS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Route {
    expert: u32,
    weight: f32,
    /// Its place among all the routes, once they are sorted by expert.
    place: u32,
}

/// The bytes of each buffer that the threads share: the routes, the row at each place, one expert's
/// inputs and inner values, and the result at each place.
fn buffers(chosen: usize, [hidden, inner]: [usize; 2], rows: usize) -> [usize; 5] {
    let routes = padded(rows * chosen);
    let floats = |count: usize, width| count * padded(width) * size_of::<f32>();
    let sorting = [size_of::<Route>(), size_of::<u32>()].map(|size| routes * size);
    [
        sorting[0],
        sorting[1],
        floats(rows, hidden),
        floats(rows, inner),
        floats(rows * chosen, hidden),
    ]
}

/// The scratch that is needed beside each thread's own.
pub fn shared_bytes(program: &Program, op: &ir::Experts, rows: usize) -> usize {
    let widths = [op.up, op.down].map(|id| program.matrix(id).inputs());
    buffers(op.chosen, widths, rows).iter().sum()
}

/// One of the two products, for all the experts.
pub struct Layer<'a> {
    pub matrix: Packed<'a>,
    pub biases: Option<&'a [f32]>,
}

impl Layer<'_> {
    fn of(
        &self,
        expert: usize,
        epilogue: Epilogue,
        upcoming: Option<PrefetchTarget>,
    ) -> Linear<'_> {
        let geometry = self.matrix.geometry;
        let bias =
            self.biases.map(|all| &all[expert * (geometry.width << u8::from(geometry.gated))..]);
        Linear {
            matrix: self.matrix.expert(expert),
            bias,
            addend: None,
            epilogue,
            input: Form::Floats,
            output: Form::Floats,
            upcoming,
        }
    }
}

pub struct Experts<'a> {
    pub op: &'a ir::Experts,
    pub up: Layer<'a>,
    pub down: Layer<'a>,
    /// The matrix of the product that follows.
    pub upcoming: Option<PrefetchTarget>,
}

impl Experts<'_> {
    pub fn run(&self, workers: &mut Workers, input: &Rows, logits: &Rows, output: Rows) {
        let Self { op, up, down, upcoming } = self;
        let (rows, hidden, inner) = (input.count(), input.width, down.matrix.geometry.inputs);
        let mut scratch = &mut *workers.scratch;
        let [routes, members, inputs, inners, results] = buffers(op.chosen, [hidden, inner], rows)
            .map(|bytes| scratch.split_off_mut(..bytes).expect("the plan has room for them"));
        let workers = &mut Workers { isa: workers.isa, pool: workers.pool, scratch };
        let routes: &mut [Route] = &mut cast_slice_mut(routes)[..rows * op.chosen];
        workers.for_chunks(routes, ROUTED_ROWS * op.chosen, |task, routes, _| {
            for (row, routes) in (task * ROUTED_ROWS..).zip(routes.chunks_mut(op.chosen)) {
                route(&logits.row(row)[..logits.width], op.renormalizes, routes);
            }
        });
        let members: &mut [u32] = cast_slice_mut(members);
        let mut bounds = [0; MOST_EXPERTS + 1];
        let bounds = &mut bounds[..=logits.width];
        sort(routes, op.chosen, bounds, members);

        let mut results = Rows::new(results, routes.len(), hidden);
        let places = |expert: usize| -> Range<usize> {
            bounds[expert] as usize..bounds[expert + 1] as usize
        };
        let mut used = (0..logits.width).filter(|&expert| !places(expert).is_empty()).peekable();
        while let Some(expert) = used.next() {
            let members = &members[places(expert)];
            Rows::new(inputs, members.len(), hidden).for_each(workers, |index, row| {
                row.copy_from_slice(&input.row(members[index] as usize)[..hidden]);
            });
            let mut inners = Rows::new(inners, members.len(), inner);
            let first =
                up.of(expert, op.epilogue, Some(down.matrix.expert(expert).prefetch_target()));
            first.run(
                workers,
                Rows::new(inputs, members.len(), hidden),
                inners.part(0..members.len()),
            );
            let next = used.peek().map(|&next| up.matrix.expert(next).prefetch_target());
            down.of(expert, Epilogue::None, next.or(*upcoming)).run(
                workers,
                inners,
                results.part(places(expert)),
            );
        }
        output.for_each(workers, |index, row| {
            for Route { weight, place, expert: _ } in &routes[index * op.chosen..][..op.chosen] {
                row.iter_mut()
                    .zip(results.row(*place as usize))
                    .for_each(|(x, y)| *x += weight * y);
            }
        });
    }
}

/// Fills `routes` with the experts that have the highest logits, the highest first.
fn route(logits: &[f32], renormalizes: bool, routes: &mut [Route]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let filled = expert.min(routes.len());
        let rank = routes[..filled].partition_point(|other| other.weight.total_cmp(&logit).is_ge());
        if rank < routes.len() {
            routes[rank..].rotate_right(1);
            routes[rank] = Route { expert: expert as u32, weight: logit, place: 0 };
        }
    }
    let largest = routes[0].weight;
    routes.iter_mut().for_each(|route| route.weight = (route.weight - largest).exp());
    let sum: f32 = match renormalizes {
        true => routes.iter().map(|route| route.weight).sum(),
        false => logits.iter().map(|logit| (logit - largest).exp()).sum(),
    };
    routes.iter_mut().for_each(|route| route.weight /= sum);
}

/// A counting sort. Afterwards `bounds`, which must be zeros, has each expert's first place.
fn sort(routes: &mut [Route], chosen: usize, bounds: &mut [u32], members: &mut [u32]) {
    routes.iter().for_each(|route| bounds[route.expert as usize] += 1);
    (1..bounds.len()).for_each(|expert| bounds[expert] += bounds[expert - 1]);
    for (index, route) in routes.iter_mut().enumerate().rev() {
        bounds[route.expert as usize] -= 1;
        route.place = bounds[route.expert as usize];
        members[route.place as usize] = (index / chosen) as u32;
    }
}
