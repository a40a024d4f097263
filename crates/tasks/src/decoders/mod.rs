//! Decodes files in capped processes: a few *small* ones for the usual file, and one *large* one, in
//! which the rest take turns. So the plan holds the largest file once, and it delays no small one.

mod pool;
mod work;

use std::io;
use std::sync::Arc;

use engine::client::acquire;
use engine::helper::{CODE_BYTES, Failure};
use engine::{Bounds, Bytes, Media};
use media::image::{ImageProcessor, PIXEL_BYTES};
use media::{Refusal, Spectrogram, audio, image};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::pool::File;
use self::pool::{Decoder, Fault, Pool, TIME};
pub use self::work::MediaWork;
use self::work::{End, Reply, Request};
use crate::error::{Error, ErrorKind};

/// The largest file and image that a small decoder takes. Of a recording it takes one window.
const SMALL_BYTES: usize = 6 << 20;
const SMALL_PIXELS: usize = 2_100_000;

/// A decoder's own tables and buffers, and its reply.
const WORKING_BYTES: usize = 16 << 20;

const FRAMES_A_SECOND: usize = Spectrogram::RATE / Spectrogram::HOP;

#[derive(Clone, Copy, Debug)]
pub struct FileSettings {
    pub max_pixels: usize,
    pub max_seconds: usize,
    /// The largest file that comes inside a request.
    pub max_bytes: usize,
    /// Whether a request may name a file of this machine instead.
    pub reads_paths: bool,
}

impl Default for FileSettings {
    fn default() -> Self {
        Self { max_pixels: 32_000_000, max_seconds: 3600, max_bytes: 25 << 20, reads_paths: false }
    }
}

pub struct Decoders {
    settings: FileSettings,
    small: Pool,
    large: Pool,
    /// A permit for each image or window that may be held as floats.
    places: Arc<Semaphore>,
    /// A permit for each frame of the recordings that are longer than a window.
    frames: Arc<Semaphore>,
}

/// A recording as the frames of its spectrogram.
pub struct Recording {
    pub frames: Vec<f32>,
    pub end: End,
    /// Whether it has a [place](Decoders::place) of its own, as one that fits in a window has.
    pub has_place: bool,
    _held: OwnedSemaphorePermit,
}

impl FileSettings {
    /// The memory caps of a small decoder and of the large one.
    fn caps(self, media: Media) -> [usize; 2] {
        let cap = |bytes: usize, pixels: usize| {
            let pixels = if matches!(media, Media::Image { .. }) { pixels } else { 0 };
            pixels.saturating_mul(PIXEL_BYTES).saturating_add(bytes).saturating_add(WORKING_BYTES)
        };
        let Self { max_bytes, max_pixels, .. } = self;
        [cap(max_bytes.min(SMALL_BYTES), max_pixels.min(SMALL_PIXELS)), cap(max_bytes, max_pixels)]
    }

    fn most_frames(self) -> usize {
        self.max_seconds.saturating_mul(FRAMES_A_SECOND).min(u32::MAX as usize)
    }

    /// The most that the decoders and the frames of long recordings hold.
    pub(crate) fn planned_bytes(self, media: Media, workers: usize) -> usize {
        let [small, large] = self.caps(media).map(|cap| cap.saturating_add(CODE_BYTES));
        let bins = if let Media::Audio { bins, .. } = media { bins } else { 0 };
        let frames = self.most_frames() * bins * size_of::<f32>();
        small.saturating_mul(workers).saturating_add(large).saturating_add(frames)
    }
}

impl Decoders {
    /// Starts no process yet.
    pub fn new(
        settings: FileSettings,
        media: Media,
        workers: usize,
        bounds: &Bounds,
    ) -> io::Result<Self> {
        let [small, large] = settings.caps(media);
        Ok(Self {
            settings,
            small: Pool::new(workers, small)?,
            large: Pool::new(1, large)?,
            places: Arc::new(Semaphore::new(bounds.float_jobs())),
            frames: Arc::new(Semaphore::new(settings.most_frames())),
        })
    }

    /// Waits for the memory of one job's floats.
    pub async fn place(&self) -> OwnedSemaphorePermit {
        acquire(&self.places, 1).await
    }

    /// An image's processed pixels, and the place for its floats.
    pub async fn image(
        &self,
        file: &File,
        processor: &ImageProcessor,
    ) -> Result<(Vec<u8>, OwnedSemaphorePermit), Error> {
        let decode = |most_pixels| {
            let (file, processor) = (file.clone(), processor.clone());
            move |decoder: &mut Decoder| {
                let path = decoder.send(&file)?;
                match decoder.ask(&Request::Image { path, processor, most_pixels })? {
                    Reply::Pixels(pixels) => Ok(pixels.into_vec()),
                    _ => Err(Fault::out_of_turn()),
                }
            }
        };
        let refusal = |fault| self.refusal(fault, "image", image::FORMATS);
        let most = self.settings.max_pixels;
        if is_small(file) {
            let place = self.place().await;
            match self.small.run(decode(most.min(SMALL_PIXELS))).await {
                Err(fault) if fault.needs_room() => {}
                outcome => return Ok((outcome.map_err(refusal)?, place)),
            }
        }
        let _turn = self.large.turn.lock().await;
        let place = self.place().await;
        Ok((self.large.run(decode(most)).await.map_err(refusal)?, place))
    }

    /// A recording that is longer than a window is decoded twice. The first time shows how much memory
    /// to wait for, since a header may not say, and two that grew side by side could wait for each other.
    pub async fn recording(
        &self,
        file: &File,
        spectrogram: Spectrogram,
    ) -> Result<Recording, Error> {
        let decode = |most_seconds, room: Option<usize>| {
            let file = file.clone();
            move |decoder: &mut Decoder| decoder.frames(&file, spectrogram, most_seconds, room)
        };
        let refusal = |fault| self.refusal(fault, "recording", audio::FORMATS);
        let (most, window) = (self.settings.max_seconds, spectrogram.window * spectrogram.bins);
        let made = |(frames, _, end), has_place, _held| Recording { frames, end, has_place, _held };
        if is_small(file) {
            let place = self.place().await;
            let seconds = most.min(spectrogram.window / FRAMES_A_SECOND);
            match self.small.run(decode(seconds, Some(window))).await {
                Err(fault) if fault.needs_room() => {}
                outcome => return Ok(made(outcome.map_err(refusal)?, true, place)),
            }
        }
        let count = self.large.run(decode(most, None)).await.map_err(refusal)?.1;
        let held =
            acquire(&self.frames, self.settings.most_frames().min(count / spectrogram.bins)).await;
        Ok(made(self.large.run(decode(most, Some(count))).await.map_err(refusal)?, false, held))
    }

    fn refusal(&self, fault: Fault, what: &str, formats: &str) -> Error {
        let FileSettings { max_pixels, max_seconds, .. } = self.settings;
        let save = format!("Save it again as {formats}.");
        let (problem, fix) = match fault {
            Fault::Refused(Refusal::Unknown) => {
                (format!("the file is no {what} in a known format"), format!("Send {formats}."))
            }
            Fault::Refused(Refusal::Undecodable(why)) => {
                let problem = format!("the {what} cannot be decoded: {why:.200}");
                return Error::invalid(problem).fix(save).logged_as("a file cannot be decoded");
            }
            Fault::Refused(Refusal::TooLarge([height, width])) => (
                format!(
                    "an image must have at most {max_pixels} pixels. Given: {width} by {height}"
                ),
                "Make it smaller, or raise --max-image-pixels.".into(),
            ),
            Fault::Refused(Refusal::TooLong(seconds)) => (
                format!(
                    "a recording must last at most {max_seconds} seconds. Given: {}",
                    seconds.map_or("more".into(), |it| format!("{:.1}", (it * 10.0).ceil() / 10.0))
                ),
                "Send it in parts, or raise --max-audio-seconds.".into(),
            ),
            Fault::Died(Failure::Memory) => (
                format!("decoding the {what} needs more than its cap of {}", Bytes(self.large.cap)),
                save,
            ),
            Fault::Died(Failure::Time) => {
                (format!("decoding the {what} needs more than its cap of {TIME:?}"), save)
            }
            Fault::Died(Failure::Lost(cause)) => {
                let problem = format!("decoding the {what} failed: {cause}");
                return Error::new(ErrorKind::Generation, problem).fix(save);
            }
        };
        Error::invalid(problem).fix(fix)
    }
}

/// A path costs its decoder no memory.
fn is_small(file: &File) -> bool {
    !matches!(file, File::Bytes(bytes) if bytes.len() > SMALL_BYTES)
}
