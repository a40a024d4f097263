//! What a decoder's process is asked, and how it answers. Only this runs under the caps.

use std::fs::File;
use std::io::{BufReader, Cursor};
use std::path::PathBuf;

use engine::helper::Work;
use media::audio::{MediaSource, Recording};
use media::image::ImageProcessor;
use media::{Refusal, Spectrogram};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Where there is no path, the file is what has been sent.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The next piece of a file of `length` bytes. Pieces keep the copies that a message takes small.
    Piece {
        bytes: ByteBuf,
        is_first: bool,
        length: usize,
    },
    Image {
        path: Option<PathBuf>,
        processor: ImageProcessor,
        most_pixels: usize,
    },
    Open {
        path: Option<PathBuf>,
        spectrogram: Spectrogram,
        most_seconds: usize,
    },
    /// Decodes about this many more numbers of the open recording.
    Read {
        count: usize,
        is_wanted: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Pixels(ByteBuf),
    /// `count` numbers, which are here if they were wanted.
    Frames {
        frames: Vec<f32>,
        count: usize,
        end: Option<End>,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct End {
    pub seconds: f64,
    pub damaged_packets: usize,
    /// What the file says that it lasts, if that is more than `seconds`.
    pub whole_seconds: Option<f64>,
}

impl End {
    /// What was not heard.
    pub fn notices(self) -> impl Iterator<Item = String> {
        let Self { seconds, damaged_packets: count, whole_seconds } = self;
        let damaged = (count > 0)
            .then(|| format!("{count} damaged packets of the recording were passed over"));
        let short = whole_seconds.map(|whole| {
            format!(
                "only {seconds:.1} of the recording's {whole:.1} seconds were heard: \
                 it is damaged, is cut short or has gaps"
            )
        });
        damaged.into_iter().chain(short)
    }
}

#[derive(Default)]
pub struct MediaWork {
    sent: Vec<u8>,
    recording: Option<Recording>,
}

impl Work for MediaWork {
    const NAME: &str = "media";
    type Request = Request;
    type Reply = Result<Reply, Refusal>;

    fn new(_: File) -> Self {
        Self::default()
    }

    fn answer(&mut self, request: Request) -> Self::Reply {
        match request {
            Request::Piece { bytes, is_first, length } => {
                if is_first {
                    *self = Self::default();
                    self.sent.reserve_exact(length);
                }
                self.sent.extend_from_slice(&bytes);
                Ok(Reply::Done)
            }
            Request::Image { path, processor, most_pixels } => {
                let pixels = processor.pixels(BufReader::new(self.take(path)?), most_pixels)?;
                Ok(Reply::Pixels(pixels.into()))
            }
            Request::Open { path, spectrogram, most_seconds } => {
                self.recording =
                    Some(Recording::open(self.take(path)?, spectrogram, most_seconds)?);
                Ok(Reply::Done)
            }
            Request::Read { count, is_wanted } => {
                let mut recording = self.recording.take().ok_or(Refusal::Unknown)?;
                let mut frames = Vec::new();
                let seconds = recording.read(&mut frames, count)?;
                let end = seconds.map(|seconds| End {
                    seconds,
                    damaged_packets: recording.damaged_packets(),
                    whole_seconds: recording.whole_seconds(seconds),
                });
                self.recording = seconds.is_none().then_some(recording);
                let count = frames.len();
                Ok(Reply::Frames {
                    frames: if is_wanted { frames } else { Vec::new() },
                    count,
                    end,
                })
            }
        }
    }
}

impl MediaWork {
    fn take(&mut self, path: Option<PathBuf>) -> Result<Box<dyn MediaSource>, Refusal> {
        let sent = std::mem::take(self).sent;
        match path.map(File::open) {
            None => Ok(Box::new(Cursor::new(sent))),
            Some(Ok(file)) => Ok(Box::new(file)),
            Some(Err(error)) => Err(Refusal::Undecodable(error.to_string())),
        }
    }
}
