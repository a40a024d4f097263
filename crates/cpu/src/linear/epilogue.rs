//! From a tile's totals to its results: the channels' scales, the bias, and the epilogue.

use std::ops::Range;

use ir::{Activation, Epilogue};

use super::Linear;
use super::format::PANELS;
use super::tile::{MAX_STRIPS, Totals};
use crate::simd::math::activate;
use crate::simd::{Floats, LANES, Lanes, Simd};
use crate::sizes::GRAIN;

/// A gated matrix takes two passes for a grain of results.
const MAX_PASSES: usize = GRAIN / (MAX_STRIPS * LANES);

/// What every tile of a task needs to know of its strips.
pub struct Channels<'a> {
    /// The columns of the result that they make.
    pub columns: Range<usize>,
    passes: [Option<Pass<'a>>; MAX_PASSES],
}

/// The strips that a tile is multiplied by at once.
#[derive(Default)]
pub struct Pass<'a> {
    pub columns: Range<usize>,
    strips: usize,
    /// These four have an entry for each panel.
    steps: [&'a [u8]; MAX_STRIPS * PANELS],
    scales: Totals,
    biases: Totals,
    first_channels: [usize; MAX_STRIPS * PANELS],
}

impl<'a> Channels<'a> {
    #[inline(always)]
    pub fn new(linear: &Linear<'a>, strips: Range<usize>) -> Self {
        let Linear { matrix, bias, .. } = linear;
        let width = matrix.geometry.strip_width();
        let columns = strips.start * width..strips.end * width;
        let mut passes = [const { None }; MAX_PASSES];
        for (index, strip) in strips.enumerate() {
            let pass = passes[index / MAX_STRIPS].get_or_insert_with(|| Pass {
                columns: strip * width..strip * width,
                ..Pass::default()
            });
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
            pass.columns.end += width;
        }
        Self { columns, passes }
    }

    #[inline(always)]
    pub fn passes(&self) -> impl Iterator<Item = &Pass<'a>> {
        self.passes.iter().flatten()
    }
}

impl Pass<'_> {
    #[inline(always)]
    pub fn panels(&self) -> &[&[u8]] {
        &self.steps[..self.strips * PANELS]
    }

    /// `results` gives the place for a row's columns.
    #[inline(always)]
    pub fn finish<'r, S: Simd>(
        &self,
        simd: S,
        linear: &Linear,
        rows: Range<usize>,
        totals: &[Totals],
        results: impl Fn(usize) -> &'r mut [f32],
    ) {
        // A loop for each epilogue, so that none of them branches.
        macro_rules! finish {
            ($($epilogue:pat => $vectors:literal),*) => {
                match linear.epilogue {
                    $(epilogue @ $epilogue => for (row, totals) in rows.zip(totals) {
                        let places = results(row).as_chunks_mut().0.as_chunks_mut::<$vectors>().0;
                        for (strip, place) in places.iter_mut().enumerate().take(MAX_STRIPS) {
                            let first = self.product(simd, linear, row, totals, strip * PANELS);
                            let second = self.product(simd, linear, row, totals, strip * PANELS + 1);
                            apply(simd, epilogue, [first, second], place);
                        }
                    })*
                }
            };
        }
        finish!(
            Epilogue::None => 2,
            Epilogue::Add => 2,
            Epilogue::Activate(Activation::Gelu) => 2,
            Epilogue::Activate(_) => 2,
            Epilogue::Gate(_) => 1,
            Epilogue::ClampedGate { .. } => 1
        );
    }

    #[inline(always)]
    fn product<S: Simd>(
        &self,
        simd: S,
        linear: &Linear,
        row: usize,
        totals: &Totals,
        panel: usize,
    ) -> S::Floats {
        let mut added = simd.load(&self.biases[panel]);
        if let Some(addend) = &linear.addend
            && let Some(lanes) = addend.row(row)[self.first_channels[panel]..].first_chunk()
        {
            added = added + simd.load(lanes);
        }
        simd.load(&totals[panel]).mul_add(simd.load(&self.scales[panel]), added)
    }
}

#[inline(always)]
fn apply<S: Simd>(
    simd: S,
    epilogue: Epilogue,
    [first, second]: [S::Floats; PANELS],
    columns: &mut [Lanes],
) {
    let finished = match epilogue {
        Epilogue::None => [first, second],
        Epilogue::Add => [first + simd.load(&columns[0]), second + simd.load(&columns[1])],
        Epilogue::Activate(how) => [activate(simd, how, first), activate(simd, how, second)],
        Epilogue::Gate(how) => return columns[0] = (activate(simd, how, first) * second).lanes(),
        Epilogue::ClampedGate { slope, limit } => {
            let gate = simd.splat(limit).min(first);
            let opening = activate(simd, Activation::Sigmoid, simd.splat(slope) * gate);
            let up = activate(simd, Activation::Clamp(limit), second) + simd.splat(1.0);
            return columns[0] = (gate * opening * up).lanes();
        }
    };
    (columns[0], columns[1]) = (finished[0].lanes(), finished[1].lanes());
}
