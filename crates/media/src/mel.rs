//! Whisper's log-mel spectrogram, computed as the samples come.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Unsupported, unsupported};

/// The settings of a `WhisperFeatureExtractor`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spectrogram {
    pub bins: usize,
    /// The frames that the model takes at once.
    pub window: usize,
}

impl Spectrogram {
    /// Samples in a second, in a frame, and from one frame to the next.
    pub const RATE: usize = 16_000;
    const SPAN: usize = 400;
    pub const HOP: usize = 160;
    /// The keys of its file that are read, or that change nothing.
    pub const KEYS: &str = "feature_size sampling_rate hop_length n_fft chunk_length padding_value \
        padding_side dither n_samples nb_max_frames mel_filters return_attention_mask \
        feature_extractor_type processor_class";

    /// Refuses a file that describes another spectrogram than this.
    pub fn check(self, json: &Value) -> Result<(), Unsupported> {
        let seconds = (self.window * Self::HOP) as f64 / Self::RATE as f64;
        let needed = [
            ("feature_size", 80.0, self.bins as f64),
            ("chunk_length", 30.0, seconds),
            ("sampling_rate", 16_000.0, Self::RATE as f64),
            ("hop_length", 160.0, Self::HOP as f64),
            ("n_fft", 400.0, Self::SPAN as f64),
            ("padding_value", 0.0, 0.0),
            ("dither", 0.0, 0.0),
        ];
        match needed
            .iter()
            .find(|(key, usual, needed)| json[key].as_f64().unwrap_or(*usual) != *needed)
        {
            Some(&(key, _, needed)) => Err(unsupported(key, needed.to_string())),
            None => Ok(()),
        }
    }

    /// The model's input from frame `first` on. `loudest` is the largest of all the `frames`.
    pub fn input(self, frames: &[f32], loudest: f32, first: usize) -> Vec<f32> {
        let scaled = frames[first * self.bins..].iter().map(|x| (x.max(loudest - 8.0) + 4.0) / 4.0);
        scaled.chain(std::iter::repeat(0.0)).take(self.window * self.bins).collect()
    }
}

/// Turns samples into frames, each with the logarithm of every bin's power.
pub struct Frames {
    spectrogram: Spectrogram,
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    /// For each bin, its first frequency and their weights.
    filters: Vec<(usize, Vec<f32>)>,
    /// The samples from the start of the next frame on.
    pending: Vec<f32>,
    pub samples: usize,
    made: usize,
}

impl Frames {
    pub fn new(spectrogram: Spectrogram) -> Self {
        let span = Spectrogram::SPAN;
        let hann = |at| (0.5 - 0.5 * (TAU * at as f64 / span as f64).cos()) as f32;
        Self {
            spectrogram,
            fft: RealFftPlanner::new().plan_fft_forward(span),
            hann: (0..span).map(hann).collect(),
            filters: filters(spectrogram.bins),
            pending: Vec::new(),
            samples: 0,
            made: 0,
        }
    }

    /// Appends the frames that these samples complete.
    pub fn push(&mut self, samples: &[f32], frames: &mut Vec<f32>) {
        const HALF: usize = Spectrogram::SPAN / 2;
        self.pending.extend(samples);
        let is_first = self.samples <= HALF;
        self.samples += samples.len();
        // A frame is centred on its time, so the recording is reflected at each end.
        if is_first && self.samples > HALF {
            let reflected: Vec<_> = self.pending[1..=HALF].iter().rev().copied().collect();
            self.pending.splice(..0, reflected);
        }
        self.transform(usize::MAX, frames);
    }

    /// Appends the last frames. Silence first makes a short recording a whole window.
    pub fn finish(&mut self, frames: &mut Vec<f32>) {
        let window = self.spectrogram.window * Spectrogram::HOP;
        self.push(&vec![0.0; window.saturating_sub(self.samples)], frames);
        let reflected = self.pending.iter().rev().skip(1).take(Spectrogram::SPAN / 2);
        self.pending.extend(reflected.copied().collect::<Vec<_>>());
        self.transform(self.samples / Spectrogram::HOP - self.made, frames);
    }

    fn transform(&mut self, most: usize, frames: &mut Vec<f32>) {
        let (mut input, mut spectrum) = (self.fft.make_input_vec(), self.fft.make_output_vec());
        let mut scratch = self.fft.make_scratch_vec();
        let before = self.made;
        for samples in self.pending.windows(Spectrogram::SPAN).step_by(Spectrogram::HOP).take(most)
        {
            input
                .iter_mut()
                .zip(samples)
                .zip(&self.hann)
                .for_each(|((x, it), hann)| *x = it * hann);
            let done = self.fft.process_with_scratch(&mut input, &mut spectrum, &mut scratch);
            done.expect("the plan made the buffers");
            frames.extend(self.filters.iter().map(|(first, weights)| {
                let powers =
                    spectrum[*first..].iter().zip(weights).map(|(it, w)| it.norm_sqr() * w);
                powers.sum::<f32>().max(1e-10).log10()
            }));
            self.made += 1;
        }
        self.pending.drain(..(self.made - before) * Spectrogram::HOP);
    }
}

/// Triangles of equal area, evenly spaced on Slaney's mel scale up to half the rate.
fn filters(bins: usize) -> Vec<(usize, Vec<f32>)> {
    let step = 6.4f64.ln() / 27.0;
    let highest = 15.0 + (Spectrogram::RATE as f64 / 2000.0).ln() / step;
    let hertz = |edge: usize| match highest * edge as f64 / (bins + 1) as f64 {
        mel @ ..15.0 => 200.0 * mel / 3.0,
        mel => 1000.0 * (step * (mel - 15.0)).exp(),
    };
    let filter = |bin: usize| {
        let [low, centre, high] = [bin, bin + 1, bin + 2].map(hertz);
        let weight = |index: usize| {
            let at = (index * Spectrogram::RATE) as f64 / Spectrogram::SPAN as f64;
            (((at - low) / (centre - low)).min((high - at) / (high - centre)) * 2.0 / (high - low))
                as f32
        };
        let inside = (0..=Spectrogram::SPAN / 2).filter(|&index| weight(index) > 0.0);
        (inside.clone().next().unwrap_or(0), inside.map(weight).collect())
    };
    (0..bins).map(filter).collect()
}
