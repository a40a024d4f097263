//! From a recording's file to the frames of its spectrogram, a stretch at a time, so that its length
//! costs no memory here.

use std::io::ErrorKind;
use std::ops::RangeInclusive;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatOptions, FormatReader, Track, TrackType};
pub use symphonia::core::io::MediaSource;
use symphonia::core::io::MediaSourceStream;
use symphonia::core::meta::MetadataOptions;
use symphonia::default::get_probe;

use crate::codec::Codec;
use crate::length::{Length, stated_seconds};
use crate::mel::Frames;
use crate::{Refusal, Spectrogram, undecodable};

pub const FORMATS: &str = "WAV, FLAC, MP3, Ogg, WebM or M4A";
const RATES: RangeInclusive<usize> = 1000..=384_000;
/// The fewest samples that are resampled at once. More make the filter sharper.
const CHUNK: usize = 2048;

pub struct Recording {
    format: Box<dyn FormatReader>,
    codec: Codec,
    track: u32,
    most_seconds: usize,
    /// Made for the first packet, since a header's rate may not be the codec's.
    resampler: Option<Resampler>,
    frames: Frames,
    length: Length,
    /// Why the latest packet that could not be decoded was passed over, and how many were.
    damage: (String, usize),
}

impl Recording {
    /// A recording of more than `most_seconds` is refused: from its header, if that has its length.
    pub fn open(
        file: Box<dyn MediaSource>,
        spectrogram: Spectrogram,
        most_seconds: usize,
    ) -> Result<Self, Refusal> {
        let stream = MediaSourceStream::new(file, Default::default());
        let probed = get_probe().probe(
            &Hint::new(),
            stream,
            FormatOptions::default(),
            MetadataOptions::default(),
        );
        let format = probed.map_err(|error| match error {
            Error::Unsupported(why) if why.contains("probe") => Refusal::Unknown,
            error => broken(error),
        })?;
        let (track, codec) = sound(&*format)?;
        let seconds = stated_seconds(track, codec);
        if seconds > Some(most_seconds as f64) {
            return Err(Refusal::TooLong(seconds));
        }
        Ok(Self {
            codec: Codec::new(codec)?,
            track: track.id,
            length: Length::new(track, codec),
            format,
            most_seconds,
            resampler: None,
            frames: Frames::new(spectrogram),
            damage: (String::new(), 0),
        })
    }

    /// How many packets could not be decoded, and were passed over as ffmpeg does.
    pub fn damaged_packets(&self) -> usize {
        self.damage.1
    }

    /// The seconds that the file has by its own account, if fewer were `decoded`. A reader passes
    /// over a damaged stretch, or stops at a cut, and says nothing.
    pub fn whole_seconds(&self, decoded: f64) -> Option<f64> {
        self.length.if_over(decoded)
    }

    /// Decodes until `frames` has `enough` numbers. At the end it gives the recording's seconds.
    pub fn read(&mut self, frames: &mut Vec<f32>, enough: usize) -> Result<Option<f64>, Refusal> {
        let mut samples: Vec<f32> = Vec::new();
        while frames.len() < enough {
            let packet = match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => continue,
                Ok(Some(packet)) => packet,
                Ok(None) => return self.finish(frames).map(Some),
                // One Ogg stream has followed another.
                Err(Error::ResetRequired) => {
                    let (track, codec) = sound(&*self.format)?;
                    (self.track, self.codec) = (track.id, Codec::new(codec)?);
                    self.length.follow_with(track, codec);
                    continue;
                }
                Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                    return self.finish(frames).map(Some);
                }
                Err(error) => return Err(broken(error)),
            };
            self.length.see(&packet);
            let rate = match self.codec.decode(packet, &mut samples) {
                Ok(rate) => rate,
                Err(error @ (Error::DecodeError(_) | Error::IoError(_))) => {
                    self.damage = (error.to_string(), self.damage.1 + 1);
                    continue;
                }
                Err(error) => return Err(undecodable(error)),
            };
            if !samples.iter().all(|sample| sample.is_finite()) {
                return Err(undecodable("a sample is not a number"));
            }
            let resampler = match &mut self.resampler {
                Some(resampler) if resampler.rate == rate => resampler,
                Some(_) => return Err(undecodable("its sampling rate changes")),
                none => none.insert(Resampler::new(rate)?),
            };
            self.frames.push(&resampler.push(samples.iter().copied(), usize::MAX), frames);
            if resampler.taken > self.most_seconds.saturating_mul(rate) {
                return Err(Refusal::TooLong(None));
            }
        }
        Ok(None)
    }

    fn finish(&mut self, frames: &mut Vec<f32>) -> Result<f64, Refusal> {
        let Some(resampler) = self.resampler.as_mut().filter(|it| it.taken > 0) else {
            return Err(undecodable(if self.damage.1 > 0 {
                &self.damage.0
            } else {
                "it has no samples"
            }));
        };
        let seconds = resampler.taken as f64 / resampler.rate as f64;
        let all = (resampler.taken * Spectrogram::RATE).div_ceil(resampler.rate);
        while self.frames.samples < all {
            let silence = std::iter::repeat_n(0.0, CHUNK);
            self.frames.push(&resampler.push(silence, all - self.frames.samples), frames);
        }
        self.frames.finish(frames);
        Ok(seconds)
    }
}

/// A container's reader names only the part at which it gave up.
fn broken(error: Error) -> Refusal {
    undecodable(format!("it is damaged, cut short or of an unusual kind ({error})"))
}

fn sound(format: &dyn FormatReader) -> Result<(&Track, &AudioCodecParameters), Refusal> {
    let track = format.default_track(TrackType::Audio);
    let sound = track.and_then(|track| Some((track, track.codec_params.as_ref()?.audio()?)));
    sound.ok_or_else(|| undecodable("it has no sound"))
}

/// Brings one channel to the spectrogram's rate.
struct Resampler {
    rate: usize,
    /// `None` if it has that rate already.
    fft: Option<Fft<f32>>,
    pending: Vec<f32>,
    taken: usize,
    /// The filter's delay that has yet to be dropped.
    delay: usize,
}

impl Resampler {
    fn new(rate: usize) -> Result<Self, Refusal> {
        if !RATES.contains(&rate) {
            let (least, most) = RATES.into_inner();
            return Err(undecodable(format!(
                "it has {rate} samples a second, not {least} to {most}"
            )));
        }
        let new = || Fft::new(rate, Spectrogram::RATE, CHUNK, 1, FixedSync::Both);
        let fft = (rate != Spectrogram::RATE).then(new).transpose().map_err(undecodable)?;
        let delay = fft.as_ref().map_or(0, Fft::output_delay);
        Ok(Self { rate, fft, pending: Vec::new(), taken: 0, delay })
    }

    /// Takes samples, and gives up to `most` of those that are ready.
    fn push(&mut self, samples: impl ExactSizeIterator<Item = f32>, most: usize) -> Vec<f32> {
        self.taken += samples.len();
        self.pending.extend(samples);
        let Some(fft) = &mut self.fft else { return std::mem::take(&mut self.pending) };
        let (from, to) = (fft.input_frames_next(), fft.output_frames_next());
        let mut ready = vec![0.0; self.pending.len() / from * to];
        for (input, output) in self.pending.chunks_exact(from).zip(ready.chunks_exact_mut(to)) {
            let input = InterleavedSlice::new(input, 1, from).expect("it is that long");
            let mut output = InterleavedSlice::new_mut(output, 1, to).expect("it is that long");
            fft.process_into_buffer(&input, &mut output, None).expect("it asked for these sizes");
        }
        self.pending.drain(..self.pending.len() / from * from);
        self.delay -= ready.drain(..self.delay.min(ready.len())).len();
        ready.truncate(most);
        ready
    }
}
