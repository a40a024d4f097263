//! Decoders' processes, and the jobs that wait for them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;
use std::{io, thread};

use engine::helper::{Failure, Helper};
use media::{Refusal, Spectrogram};
use tokio::sync::oneshot;

use super::work::{End, MediaWork, Reply, Request};

/// An image or a recording that has not been decoded. Clones share it.
#[derive(Clone, Debug)]
pub enum File {
    Bytes(Arc<Vec<u8>>),
    Path(PathBuf),
}

const PIECE_BYTES: usize = 512 << 10;

/// The processor time for one image, or for one window of a recording.
pub const TIME: Duration = Duration::from_secs(30);

pub enum Fault {
    Refused(Refusal),
    Died(Failure),
}

impl Fault {
    pub fn out_of_turn() -> Self {
        Self::Died(Failure::Lost("the decoder's reply is out of turn".into()))
    }

    /// Whether the large decoder might do what a small one could not.
    pub fn needs_room(&self) -> bool {
        matches!(
            self,
            Self::Died(Failure::Memory) | Self::Refused(Refusal::TooLarge(_) | Refusal::TooLong(_))
        )
    }
}

type Job = Box<dyn FnOnce(&mut Decoder) + Send>;

/// Decoders of one size, each with a thread that waits for it.
pub struct Pool {
    jobs: mpsc::Sender<Job>,
    pub cap: usize,
    /// For a job that must hold something scarce while it is queued, so that only one does.
    pub turn: tokio::sync::Mutex<()>,
}

impl Pool {
    pub fn new(count: usize, cap: usize) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..count {
            let queue = Arc::clone(&queue);
            let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            let mut decoder = Decoder(Helper::new(cap));
            let work = move || std::iter::from_fn(next).for_each(|job| job(&mut decoder));
            thread::Builder::new().name("decoder".into()).spawn(work)?;
        }
        Ok(Self { jobs, cap, turn: Default::default() })
    }

    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Decoder) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (sender, outcome) = oneshot::channel();
        // A caller that has gone takes its file with it, however long the queue is.
        let job = Arc::new(Mutex::new(Some(job)));
        let queued = Arc::downgrade(&job);
        drop(self.jobs.send(Box::new(move |decoder| {
            if let Some(job) = queued.upgrade().and_then(|job| job.lock().ok()?.take()) {
                drop(sender.send(job(decoder)));
            }
        })));
        outcome.await.unwrap_or_else(|_| Err(Fault::out_of_turn()))
    }
}

pub struct Decoder(Helper<MediaWork>);

impl Decoder {
    pub fn ask(&mut self, request: &Request) -> Result<Reply, Fault> {
        self.0.call(request, TIME).map_err(Fault::Died)?.map_err(Fault::Refused)
    }

    /// Gives the path of a file that has one, and sends any other.
    pub fn send(&mut self, file: &File) -> Result<Option<PathBuf>, Fault> {
        // An idle decoder may have been killed, which is no fault of this file.
        let empty = Request::Piece { bytes: Default::default(), is_first: true, length: 0 };
        drop(self.ask(&empty));
        let bytes = match file {
            File::Path(path) => return Ok(Some(path.clone())),
            File::Bytes(bytes) => bytes,
        };
        for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
            let (is_first, length) = (index == 0, bytes.len());
            self.ask(&Request::Piece { bytes: piece.to_vec().into(), is_first, length })?;
        }
        Ok(None)
    }

    /// A recording's frames if there is `room` for so many numbers, and in any case their count.
    pub fn frames(
        &mut self,
        file: &File,
        spectrogram: Spectrogram,
        most_seconds: usize,
        room: Option<usize>,
    ) -> Result<(Vec<f32>, usize, End), Fault> {
        let path = self.send(file)?;
        self.ask(&Request::Open { path, spectrogram, most_seconds })?;
        let (mut all, mut total) = (Vec::with_capacity(room.unwrap_or(0)), 0);
        let read = Request::Read {
            count: spectrogram.window * spectrogram.bins,
            is_wanted: room.is_some(),
        };
        loop {
            let Reply::Frames { frames, count, end } = self.ask(&read)? else {
                return Err(Fault::out_of_turn());
            };
            total += count;
            if room.is_some_and(|room| total > room) {
                return Err(Fault::Refused(Refusal::Undecodable(
                    "it grew while it was read".into(),
                )));
            }
            all.extend(frames);
            if let Some(end) = end {
                return Ok((all, total, end));
            }
        }
    }
}
