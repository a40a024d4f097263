//! Output on S3, where nothing can be appended to or locked.
//!
//! Each commit is an object of its own, and they are joined when the job is complete. The progress
//! is only ever replaced on condition that it is the one that this run wrote, so of two runs one
//! stops at its next commit, before anything of its own counts. A retry's pieces are joined in
//! the same way, over the output.

use std::io::{Read, Write};
use std::time::Duration;

use aws::{Bucket, Version};
use serde::{Deserialize, Serialize};

use super::progress::{Progress, SUFFIX, in_use, unrelated};
use super::store::Store;
use crate::error::{Error, Result};
use crate::location::Location;

const COMMIT_EVERY: Duration = Duration::from_secs(2);
/// A run that has not committed for this long is taken to be dead.
const SILENCE: Duration = Duration::from_secs(5);
/// The pieces that are asked for at once while they are joined.
const PIECES_AHEAD: usize = 4;

/// The pieces of output that have been uploaded. This is saved in the same object as the progress.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Pieces {
    /// Each run's name, and how many pieces it wrote.
    runs: Vec<(String, u64)>,
    /// Counts commits, so that each changes the object.
    commits: u64,
    joined: bool,
}

pub struct Objects {
    bucket: Bucket,
    /// Of the lines, which are the output unless it is exported.
    key: String,
    progress_key: String,
    output: Location,
    pieces: Pieces,
    version: Option<Version>,
}

impl Objects {
    /// Gives the progress to go on from, which for a new job is `fresh`.
    pub fn open(
        output: &Location,
        bucket: &str,
        key: &str,
        fresh: Progress,
    ) -> Result<(Self, Progress)> {
        if key.is_empty() || key.ends_with('/') {
            let problem = format!("--output {output} must name an object, such as out.jsonl");
            return Err(Error::Usage(problem));
        }
        let bucket = Bucket::open(bucket)?;
        let progress_key = format!("{key}{SUFFIX}");
        let key = format!("{key}{}", fresh.style.format.suffix_of_lines());
        let output = output.clone();
        let (saved, version) = bucket.get(&progress_key)?.unzip();
        let read = |bytes: &[u8]| -> Result<(Progress, Pieces)> {
            Ok((Progress::read(bytes, &output)?, Progress::read(bytes, &output)?))
        };
        let saved = saved.as_deref().map(read).transpose()?;
        let existing = bucket.head(&key)?;
        let mut objects =
            Self { bucket, key, progress_key, output, pieces: Pieces::default(), version };
        // Deleting the finished output asks for a new start.
        let progress = match saved.filter(|(_, pieces)| existing.is_some() || !pieces.joined) {
            None if existing.is_some() => return Err(unrelated(&objects.output)),
            None => fresh,
            Some((mut progress, pieces)) => {
                progress.check_job(&fresh, &objects.output)?;
                objects.pieces = pieces;
                if let Some(object) = &existing {
                    let read = || Ok(objects.bucket.read(&objects.key)?);
                    progress = progress.settled(object.bytes, read)?;
                    objects.check_joined(&progress)?;
                }
                if existing.is_none() || progress.retry.is_some() {
                    tracing::info!("waiting {SILENCE:?} to see that no other run is at work");
                    std::thread::sleep(SILENCE);
                }
                progress
            }
        };
        objects.begin_run();
        objects.save(&progress)?;
        Ok((objects, progress))
    }

    fn begin_run(&mut self) {
        self.pieces.runs.push((format!("{:016x}", fastrand::u64(..)), 0));
    }

    /// Saves that the output is whole, and deletes its pieces.
    fn close(&mut self, progress: &Progress) -> Result<()> {
        self.pieces = Pieces { joined: true, ..Pieces::default() };
        self.save(progress)?;
        if let Err(error) = self.bucket.delete_folder(&self.folder()) {
            tracing::warn!("the output is complete, but its pieces remain: {error}");
        }
        Ok(())
    }

    /// Fails unless the object that exists is the whole of this job's output.
    fn check_joined(&mut self, progress: &Progress) -> Result<()> {
        let is_ours = progress.is_complete()
            && self.bucket.head(&self.key)?.is_some_and(|object| object.bytes == progress.bytes)
            && progress.vouches_for(self.bucket.read(&self.key)?)?;
        self.pieces.joined = is_ours;
        if is_ours { Ok(()) } else { Err(unrelated(&self.output)) }
    }

    /// Makes the output of its pieces. It appears whole or not at all.
    fn join(&self, progress: &Progress) -> Result<()> {
        let runs = self.pieces.runs.iter();
        let keys = runs.flat_map(|(run, count)| (0..*count).map(|n| self.piece(run, n)));
        let mut upload = self.bucket.upload(&self.key, progress.bytes)?;
        let mut text = Vec::new();
        let mut checksum = crc32fast::Hasher::new();
        for group in keys.collect::<Vec<_>>().chunks(PIECES_AHEAD) {
            for (key, mut piece) in group.iter().zip(self.bucket.read_all(group)?) {
                text.clear();
                let read = piece.read_to_end(&mut text);
                read.map_err(|cause| Error::cannot("read", self.bucket.url(key), cause))?;
                checksum.update(&text);
                upload.write_all(&text)?;
            }
        }
        if checksum.finalize() != progress.crc32 {
            let cause = "its pieces have changed since they were written";
            return Err(Error::cannot("write", &self.output, cause));
        }
        Ok(upload.finish()?)
    }

    fn folder(&self) -> String {
        format!("{}.pieces", self.progress_key)
    }

    fn piece(&self, run: &str, number: u64) -> String {
        // A job that reads this folder skips names that start with an underscore.
        format!("{}/_{run}-{number}", self.folder())
    }

    fn save(&mut self, progress: &Progress) -> Result<()> {
        #[derive(Serialize)]
        struct Saved<'a> {
            #[serde(flatten)]
            progress: &'a Progress,
            #[serde(flatten)]
            pieces: &'a Pieces,
        }
        self.pieces.commits += 1;
        let saved = Saved { progress, pieces: &self.pieces };
        let bytes = serde_json::to_vec(&saved).expect("every key is a string");
        let put = self.bucket.replace(&self.progress_key, bytes, self.version.take())?;
        self.version = Some(put.ok_or_else(|| in_use(&self.output))?);
        Ok(())
    }
}

impl Store for Objects {
    fn interval(&self) -> Duration {
        COMMIT_EVERY
    }

    fn commit(&mut self, text: &[u8], progress: &Progress) -> Result<()> {
        if !text.is_empty() {
            let last = self.pieces.runs.len() - 1;
            let (run, count) = &self.pieces.runs[last];
            self.bucket.put(&self.piece(run, *count), text.to_vec())?;
            self.pieces.runs[last].1 += 1;
        }
        self.save(progress)
    }

    fn finish(&mut self, progress: &Progress) -> Result<()> {
        if self.bucket.head(&self.key)?.is_some() {
            self.check_joined(progress)?;
        } else {
            self.join(progress)?;
        }
        // The pieces are then those of a retry that has stopped.
        if progress.retry.is_some() { Ok(()) } else { self.close(progress) }
    }

    fn divert(&mut self, retry: &Progress) -> Result<bool> {
        if retry.bytes == 0 {
            self.pieces.runs.clear();
            self.begin_run();
        }
        Ok(true)
    }

    fn replace(&mut self, progress: &Progress) -> Result<()> {
        let retried = progress.retried();
        self.join(&retried)?;
        self.close(&retried)
    }
}
