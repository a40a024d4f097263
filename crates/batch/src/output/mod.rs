//! Lines out, in order, with the progress that lets a job continue.

mod bucket;
mod destination;
mod disk;
mod export;
mod format;
mod lines;
mod progress;
mod retry;
mod store;

use std::time::Instant;

use serde_json::{Map, Value};

pub use destination::Destination;
pub use format::OutputFormat;
pub(crate) use lines::Outcome;
pub use progress::Totals;
pub(crate) use progress::{Progress, SUFFIX};

use crate::answer::Answer;
use crate::error::{Result, difference};
use crate::input::{Input, Record, find_file};
use crate::notices::Tally;
use crate::{Location, Shard};
use destination::{delete, exists, unfinished};
use lines::Style;
use retry::Retry;
use store::{Nowhere, StandardOutput, Store};

/// Once this much output waits for earlier lines, the job stops running ahead.
pub(crate) const HELD_BYTES: usize = 4 << 20;
/// Once this much output is unsaved, it is committed without waiting for the next interval.
pub(crate) const UNSAVED_BYTES: usize = 4 << 20;

pub struct Output {
    location: Location,
    store: Box<dyn Store>,
    /// In a retry, this is of the new text.
    progress: Progress,
    retry: Option<Retry>,
    /// Lines in order that the store does not have yet.
    unsaved: Vec<u8>,
    held_bytes: usize,
    saved_at: Instant,
}

impl Output {
    /// Begins or continues a job. `model` is all about the model that decides its answers.
    pub fn open(destination: Destination, input: &Input, model: Value) -> Result<Self> {
        if destination.starts_again {
            destination.clear()?;
        }
        let format = destination.format(&input.survey);
        let Destination { location, shard, finished, .. } = destination;
        let parts = [input.identity(), model, serde_json::json!({"--output-format": format})];
        let job: Map<_, _> = parts
            .iter()
            .flat_map(Value::as_object)
            .flatten()
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        let style = Style::new(format, &input.survey, input.reading.edition)?;
        let mut fresh = Progress::new(job, shard, style, input.count);
        fresh.edition = input.reading.edition;
        let Some(finished) = finished else { return Self::resume(&location, fresh) };

        retry::check(&finished, &fresh, &location)?;
        // Opening an output that is gone would start its job again.
        let file =
            find_file(&format.lines_of(&location)).map_err(|error| unfinished(&location, error))?;
        if file.length == 0 {
            return Err(unfinished(&location, "it is empty"));
        }
        let mut output = Self::resume(&location, finished.restarted())?;
        let finished = output.progress.clone();
        // Another run may have ended since the file was found.
        if !finished.is_complete() || !finished.vouches_for(file.read()?)? {
            return Err(progress::in_use(&location));
        }
        if finished.totals.errors > 0 {
            tracing::info!("answering the {} records in error again", finished.totals.errors);
            if let Some(difference) = finished.difference(&fresh) {
                tracing::warn!("they are not answered as the others were: {difference}");
            }
            output.begin(Retry::of_errors(finished, fresh, file)?)?;
        }
        Ok(output)
    }

    /// For a trial whose answers are not to be kept.
    pub fn nowhere(input: &Input) -> Result<Self> {
        let style = Style::new(OutputFormat::Jsonl, &input.survey, input.reading.edition)?;
        let fresh = Progress::new(Map::new(), Shard::WHOLE, style, input.count);
        Ok(Self { store: Box::new(Nowhere), ..Self::resume(&Location::Standard, fresh)? })
    }

    /// Has a complete output take all its lines anew. It stays as it is until it has them.
    pub(crate) fn rewrite(&mut self) -> Result<()> {
        let finished = Progress { retry: None, ..self.progress.clone() };
        let lines = find_file(&finished.style.format.lines_of(&self.location))?;
        self.begin(Retry::of_all(finished, lines)?)
    }

    /// Goes on with the retry that has stopped, if it had the same settings.
    fn begin(&mut self, mut retry: Retry) -> Result<()> {
        let stopped = retry.finished.retry.take();
        let stopped = stopped.filter(|stopped| stopped.difference(&retry.fresh).is_none());
        self.retry = Some(retry);
        match stopped {
            Some(stopped) if self.store.divert(&stopped)? => self.go_on_from(*stopped),
            _ => self.restart_retry(),
        }
    }

    /// Drops what a retry has answered, none of which is in the output yet. Otherwise does nothing.
    pub(crate) fn restart_retry(&mut self) -> Result<()> {
        let Some(Retry { fresh, .. }) = &self.retry else { return Ok(()) };
        self.store.divert(fresh)?;
        self.go_on_from(fresh.clone())
    }

    fn go_on_from(&mut self, progress: Progress) -> Result<()> {
        self.retry.iter_mut().try_for_each(|retry| retry.seek(progress.written))?;
        self.held_bytes = progress.held.values().map(String::len).sum();
        self.progress = progress;
        self.unsaved.clear();
        if self.progress.bytes == 0 {
            self.append(&self.progress.style.header());
        }
        Ok(())
    }

    pub(crate) fn resume(location: &Location, fresh: Progress) -> Result<Self> {
        let format = fresh.style.format;
        if format.is_exported() && exists(location)? && !exists(&format.lines_of(location))? {
            return Err(progress::unrelated(location));
        }
        let (store, progress): (Box<dyn Store>, _) = match location {
            Location::Standard => (Box::new(StandardOutput), fresh),
            Location::Path(path) => {
                let (disk, progress) = disk::Disk::open(path, fresh)?;
                (Box::new(disk), progress)
            }
            Location::S3 { bucket, key } => {
                let (objects, progress) = bucket::Objects::open(location, bucket, key, fresh)?;
                (Box::new(objects), progress)
            }
        };
        if format.is_exported() && exists(location)? && !export::is_intact(&progress, location)? {
            return Err(progress::unrelated(location));
        }
        let mut output = Self {
            location: location.clone(),
            store,
            progress: progress.restarted(),
            retry: None,
            unsaved: Vec::new(),
            held_bytes: 0,
            saved_at: Instant::now(),
        };
        output.go_on_from(progress)?;
        if output.done() > 0 {
            tracing::info!("{location} has {} of its {} records", output.done(), output.share());
        }
        Ok(output)
    }

    /// Adds to what decides the answers, before the first is put. Fails if they had other details,
    /// but for a retry, which starts again.
    pub fn pin(&mut self, details: Map<String, Value>) -> Result<()> {
        if let Some(Retry { finished, .. }) = &self.retry
            && self.details() != Some(&details)
        {
            if let Some(change) = finished.details.as_ref().and_then(|it| difference(it, &details))
            {
                tracing::warn!("the errors are not answered as the others were: {change}");
            }
            if self.details().is_some() {
                self.restart_retry()?;
            }
        }
        self.progress.pin(details, &self.location)
    }

    pub(crate) fn details(&self) -> Option<&Map<String, Value>> {
        self.progress.details.as_ref()
    }

    pub fn is_complete(&self) -> bool {
        self.progress.is_complete()
    }

    /// How many of the input's records belong to this shard.
    pub(crate) fn share(&self) -> u64 {
        self.progress.shard.share(self.progress.records)
    }

    pub(crate) fn done(&self) -> u64 {
        match self.retry {
            Some(_) => self.progress.totals.records,
            None => self.progress.written + self.progress.held.len() as u64,
        }
    }

    pub(crate) fn totals(&self) -> Totals {
        self.progress.totals
    }

    /// Returns a test of whether a record belongs to this shard and has no line of output yet.
    pub(crate) fn lacking(&self) -> impl Fn(u64) -> bool + use<> {
        let Progress { shard, written, .. } = self.progress;
        let held: Vec<_> = self.progress.held.keys().copied().collect();
        let again = self.retry.as_ref().map(|retry| retry.again.clone());
        let is_wanted = move |at| again.as_ref().is_none_or(|again| again.contains(at));
        let is_lacking = move |at| at >= written && held.binary_search(&at).is_err();
        move |index| shard.position(index).is_some_and(|at| is_lacking(at) && is_wanted(at))
    }

    /// Whether `text` is what has been written so far.
    pub(crate) fn has_written(&self, text: &Progress) -> bool {
        (text.bytes, text.crc32) == (self.progress.bytes, self.progress.crc32)
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.held_bytes > HELD_BYTES
    }

    /// Why this answer cannot be written, if it cannot.
    pub(crate) fn refusal(&self, answer: &Answer) -> Option<&'static str> {
        self.progress.style.refusal(answer)
    }

    pub(crate) fn put(&mut self, record: &Record, outcome: Outcome) {
        let totals = match outcome {
            Ok(&Answer { input_tokens, generated_tokens, .. }) => {
                self.progress.notices.count(&record.notices);
                let noticed = u64::from(!record.notices.is_empty());
                Totals { records: 1, errors: 0, noticed, input_tokens, generated_tokens }
            }
            Err(_) => Totals { records: 1, errors: 1, ..Totals::default() },
        };
        self.put_line(record.ordinal, self.progress.style.line(record, outcome), totals);
    }

    /// For a merge, whose lines were counted by their shards.
    pub(crate) fn set_notices(&mut self, notices: Tally) {
        self.progress.notices = notices;
    }

    pub(crate) fn put_line(&mut self, index: u64, line: String, totals: Totals) {
        let position = self.progress.shard.position(index).expect("the record is this shard's");
        self.progress.totals += totals;
        self.held_bytes += line.len();
        self.progress.held.insert(position, line);
    }

    /// The line that comes next in the text, if it is known.
    fn next_line(&mut self) -> Result<Option<String>> {
        let position = self.progress.written;
        let held = self.progress.held.remove(&position);
        self.held_bytes -= held.as_ref().map_or(0, String::len);
        match &mut self.retry {
            Some(retry) if held.is_some() => retry.next_line().map(|_replaced| held),
            Some(retry) if !self.progress.is_complete() && !retry.again.contains(position) => {
                retry.next_line().map(Some)
            }
            _ => Ok(held),
        }
    }

    fn append(&mut self, text: &str) {
        self.progress.count(text.as_bytes());
        self.unsaved.extend_from_slice(text.as_bytes());
    }

    /// Adds the lines whose turn has come to the text, and commits it if that is due.
    pub(crate) fn advance(&mut self) -> Result<()> {
        while let Some(line) = self.next_line()? {
            self.progress.written += 1;
            self.append(&line);
            if self.unsaved.len() >= UNSAVED_BYTES {
                self.save()?;
            }
        }
        if self.saved_at.elapsed() >= self.store.interval() { self.save() } else { Ok(()) }
    }

    /// What is saved during a retry: the output's own progress, with the new text's inside it.
    fn with_retry(&self) -> Option<Progress> {
        let finished = self.retry.as_ref()?.finished.clone();
        Some(Progress { retry: Some(Box::new(self.progress.clone())), ..finished })
    }

    /// Commits the unsaved lines and the progress. After a failure, this must not be called again.
    pub(crate) fn save(&mut self) -> Result<()> {
        let with_retry = self.with_retry();
        self.store.commit(&self.unsaved, with_retry.as_ref().unwrap_or(&self.progress))?;
        self.unsaved.clear();
        self.saved_at = Instant::now();
        Ok(())
    }

    /// Ends an output that is complete.
    pub fn finish(mut self) -> Result<Totals> {
        assert!(self.is_complete(), "every record has a line");
        self.save()?;
        let is_exported = self.progress.style.format.is_exported();
        let finished = match self.with_retry() {
            Some(progress) => {
                // Whenever this run stops, no export of the earlier lines outlives them.
                if is_exported {
                    delete(&self.location)?;
                }
                self.store.replace(&progress)?;
                progress.retried()
            }
            None => self.store.finish(&self.progress).map(|()| self.progress.clone())?,
        };
        if is_exported && !exists(&self.location)? {
            let save = |crc32| {
                self.store
                    .commit(&[], &Progress { exported_crc32: Some(crc32), ..finished.clone() })
            };
            export::export(&finished, &self.location, save)?;
        }
        self.progress.notices.log(self.share());
        Ok(self.progress.totals)
    }
}
