//! Resizing with the very bytes that Pillow gives: a pass across and a pass down, each in fixed point
//! and rounded to 8 bits.

use std::f64::consts::PI;
use std::ops::Range;

use image::RgbImage;
use serde::{Deserialize, Serialize};

const FRACTION_BITS: u32 = 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

impl Filter {
    fn support(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match (self, distance.abs()) {
            (_, x) if x >= self.support() => 0.0,
            (Self::Bilinear, x) => 1.0 - x,
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For place `at` of `to`: the first of the `from` places that it is made of, and their weights.
    fn taps(self, at: usize, from: usize, to: usize) -> (usize, Vec<i32>) {
        let scale = from as f64 / to as f64;
        let stretch = scale.max(1.0);
        let centre = (at as f64 + 0.5) * scale;
        let [first, end] = [-1.0, 1.0]
            .map(|side| ((centre + side * self.support() * stretch + 0.5) as usize).min(from));
        let weight = |place: usize| self.weight((place as f64 - centre + 0.5) / stretch);
        let total: f64 = (first..end).map(weight).sum();
        let fixed = |place| (weight(place) / total * f64::from(1 << FRACTION_BITS)).round() as i32;
        (first, (first..end).map(fixed).collect())
    }
}

/// Resizes an image to a height and a width, and gives only the rows and columns that are `kept`. So
/// a long thin image takes no more work than its crop.
pub fn resize(
    image: &RgbImage,
    filter: Filter,
    to: [usize; 2],
    kept: [Range<usize>; 2],
) -> Vec<u8> {
    let from = [image.height() as usize, image.width() as usize];
    let [down, across] = [0, 1].map(|side| {
        Vec::from_iter(kept[side].clone().map(|at| filter.taps(at, from[side], to[side])))
    });
    // The order changes the rounding. Pillow 13 goes down first where that leaves much less to do.
    if from[0] > to[0] && from[0] + 2 * to[1] > to[0] + 2 * from[1] {
        return narrow(&shorten(image, from[1], 0, &down), from[1], &across);
    }
    let top = down[0].0;
    let bottom = down.last().map_or(top, |(first, weights)| first + weights.len());
    let rows = &image.as_raw()[3 * from[1] * top..3 * from[1] * bottom];
    shorten(&narrow(rows, from[1], &across), across.len(), top, &down)
}

type Taps = (usize, Vec<i32>);

const HALF: i32 = 1 << (FRACTION_BITS - 1);

fn rounded(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

fn narrow(rows: &[u8], width: usize, taps: &[Taps]) -> Vec<u8> {
    let mut narrowed = Vec::with_capacity(rows.len() / width * taps.len());
    for row in rows.chunks(3 * width) {
        for (first, weights) in taps {
            let mut sums = [HALF; 3];
            for (pixel, weight) in row.as_chunks::<3>().0[*first..].iter().zip(weights) {
                sums = [0, 1, 2].map(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
            }
            narrowed.extend(sums.map(rounded));
        }
    }
    narrowed
}

/// `rows` begin with the image's row `top`.
fn shorten(rows: &[u8], width: usize, top: usize, taps: &[Taps]) -> Vec<u8> {
    let mut shortened = Vec::with_capacity(taps.len() * 3 * width);
    for (first, weights) in taps {
        let mut sums = vec![HALF; 3 * width];
        for (row, weight) in rows.chunks(sums.len()).skip(first - top).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &byte)| *sum += i32::from(byte) * weight);
        }
        shortened.extend(sums.into_iter().map(rounded));
    }
    shortened
}
