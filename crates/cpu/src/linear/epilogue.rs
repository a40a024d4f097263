//! From a tile's totals to its results: the channels' scales, the bias, and the epilogue.

use std::ops::Range;

use ir::{Activation, Epilogue};

use super::Linear;
use super::format::PANELS;
use super::tile::{MAX_STRIPS, Totals};
use crate::disjoint::Disjoint;
use crate::rows::Rows;
use crate::simd::math::activate;
use crate::simd::{Floats, LANES, Lanes, Simd, prefetch};
use crate::sizes::GRAIN;

const VECTORS: usize = MAX_STRIPS * PANELS;
/// A gated matrix takes two passes for a grain of results.
const MAX_PASSES: usize = GRAIN / (MAX_STRIPS * LANES);

/// What every tile of a task needs to know of its strips.
pub struct Channels<'a> {
    /// The columns of the result that they make.
    pub columns: Range<usize>,
    passes: [Pass<'a>; MAX_PASSES],
    count: usize,
}

/// The strips that a tile is multiplied by at once.
#[derive(Default)]
pub struct Pass<'a> {
    pub columns: Range<usize>,
    strips: usize,
    /// These four have an entry for each panel.
    steps: [&'a [u8]; VECTORS],
    scales: Totals,
    biases: Totals,
    first_channels: [usize; VECTORS],
}

impl<'a> Channels<'a> {
    #[inline(always)]
    pub fn new(linear: &Linear<'a>, strips: Range<usize>) -> Self {
        let Linear { matrix, bias, .. } = linear;
        let width = matrix.geometry.strip_width();
        let columns = strips.start * width..strips.end * width;
        let count = strips.len().div_ceil(MAX_STRIPS);
        let mut passes: [Pass; MAX_PASSES] = Default::default();
        for (index, strip) in strips.enumerate() {
            let pass = &mut passes[index / MAX_STRIPS];
            pass.columns = (strip - pass.strips) * width..(strip + 1) * width;
            let weights = matrix.strip(strip);
            for panel in 0..PANELS {
                let at = pass.strips * PANELS + panel;
                let first = matrix.geometry.channels(strip, panel).start;
                pass.steps[at] = weights.panels[panel];
                pass.scales[at] = weights.scales[panel];
                pass.first_channels[at] = first;
                if let Some(bias) = bias.and_then(|bias| bias[first..].first_chunk()) {
                    pass.biases[at] = *bias;
                }
            }
            pass.strips += 1;
        }
        Self { columns, passes, count }
    }

    #[inline(always)]
    pub fn passes(&self) -> &[Pass<'a>] {
        &self.passes[..self.count]
    }
}

impl Pass<'_> {
    #[inline(always)]
    pub fn panels(&self) -> &[&[u8]] {
        &self.steps[..self.strips * PANELS]
    }

    /// What adapters add lies a whole row apart, too far for the processor to foresee.
    #[inline(always)]
    pub fn prefetch_addend(&self, linear: &Linear, rows: Range<usize>) {
        let Some(addend) = &linear.addend else { return };
        for start in rows.map(|row| addend.row(row).as_ptr().addr()) {
            self.first_channels.iter().for_each(|at| prefetch(start + at * size_of::<f32>()));
        }
    }

    /// Turns `totals` into results. Each row's go `stride` after the last one's.
    ///
    /// # Safety
    ///
    /// Nothing else may use those places of `results`.
    #[inline(always)]
    pub unsafe fn finish<S: Simd>(
        &self,
        simd: S,
        linear: &Linear,
        first_row: usize,
        totals: &mut [Totals],
        place: (&Disjoint<Lanes>, usize, usize),
    ) {
        // Entering again makes one copy for each instruction set, and not one for each format too.
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { self.finish_within(simd, linear, first_row, totals, place) },
        );
    }

    /// # Safety
    ///
    /// As for [`Self::finish`].
    #[inline(always)]
    unsafe fn finish_within<S: Simd>(
        &self,
        simd: S,
        linear: &Linear,
        first_row: usize,
        totals: &mut [Totals],
        (results, start, stride): (&Disjoint<Lanes>, usize, usize),
    ) {
        let mut scales = [simd.splat(1.0); VECTORS];
        let mut biases = [simd.splat(0.0); VECTORS];
        match &linear.addend {
            Some(addend) => self.add(simd, addend, first_row, totals),
            None => {
                scales = load(simd, &self.scales);
                biases = load(simd, &self.biases);
            }
        }
        let vectors = self.columns.len() / LANES;
        // A loop for each epilogue, so that none of them branches.
        macro_rules! finish {
            ($($epilogue:pat),*) => {
                match linear.epilogue {
                    $(epilogue @ $epilogue => for (row, totals) in totals.iter().enumerate() {
                        let mut products = load(simd, totals);
                        for at in 0..VECTORS {
                            products[at] = products[at].mul_add(scales[at], biases[at]);
                        }
                        // SAFETY: the caller's promise.
                        let place = unsafe { results.part(start + row * stride, vectors) };
                        apply(simd, epilogue, products, place);
                    })*
                }
            };
        }
        finish!(
            Epilogue::None,
            Epilogue::Add,
            Epilogue::Activate(Activation::Gelu),
            Epilogue::Activate(_),
            Epilogue::Gate(_),
            Epilogue::ClampedGate { .. }
        );
    }

    /// Scales `totals`, and adds the bias and what adapters add.
    #[inline(always)]
    fn add<S: Simd>(&self, simd: S, addend: &Rows, first_row: usize, totals: &mut [Totals]) {
        for (row, totals) in (first_row..).zip(totals) {
            for (at, total) in totals[..self.strips * PANELS].iter_mut().enumerate() {
                let mut added = simd.load(&self.biases[at]);
                if let Some(lanes) = addend.row(row)[self.first_channels[at]..].first_chunk() {
                    added = added + simd.load(lanes);
                }
                *total = simd.load(total).mul_add(simd.load(&self.scales[at]), added).lanes();
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, [a, b, c, d]: &Totals) -> [S::Floats; VECTORS] {
    [simd.load(a), simd.load(b), simd.load(c), simd.load(d)]
}

/// `place` is shorter where a pass has one strip, and the other's `products` then mean nothing.
#[inline(always)]
fn apply<S: Simd>(
    simd: S,
    epilogue: Epilogue,
    products: [S::Floats; VECTORS],
    place: &mut [Lanes],
) {
    let [first_gate, first_up, second_gate, second_up] = products;
    let gates = [first_gate, second_gate];
    match epilogue {
        Epilogue::None => write(products, place),
        Epilogue::Add => {
            for (at, products) in products.iter().enumerate() {
                if let Some(lanes) = place.get_mut(at) {
                    *lanes = (*products + simd.load(lanes)).lanes();
                }
            }
        }
        Epilogue::Activate(how) => write(activate(simd, how, products), place),
        Epilogue::Gate(how) => {
            let gates = activate(simd, how, gates);
            write([gates[0] * first_up, gates[1] * second_up], place);
        }
        Epilogue::ClampedGate { slope, limit } => {
            for (lanes, [gate, up]) in place.iter_mut().zip(products.as_chunks().0) {
                let gate = simd.splat(limit).min(*gate);
                let [opening] = activate(simd, Activation::Sigmoid, [simd.splat(slope) * gate]);
                let [up] = activate(simd, Activation::Clamp(limit), [*up]);
                *lanes = (gate * opening * (up + simd.splat(1.0))).lanes();
            }
        }
    }
}

#[inline(always)]
fn write<F: Floats, const N: usize>(results: [F; N], place: &mut [Lanes]) {
    for (at, results) in results.iter().enumerate() {
        if let Some(lanes) = place.get_mut(at) {
            *lanes = results.lanes();
        }
    }
}
