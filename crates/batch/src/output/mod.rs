//! Lines out, in order, with the progress that lets a job continue.

mod bucket;
mod disk;
mod lines;
mod progress;
mod retry;
mod store;

use std::time::Instant;

use serde_json::{Map, Value};
use wire::table::Edition;

pub use lines::OutputFormat;
pub use progress::Totals;
pub(crate) use progress::{Progress, SUFFIX};

use crate::error::{Error, Result, difference};
use crate::input::{Input, Record, find_file};
use crate::{Location, Shard};
use lines::Style;
use retry::Retry;
use store::{StandardOutput, Store};

/// Once this much output waits for earlier lines, the job stops running ahead.
pub(crate) const HELD_BYTES: usize = 4 << 20;
/// Once this much output is unsaved, it is committed without waiting for the next interval.
pub(crate) const UNSAVED_BYTES: usize = 4 << 20;

/// Where a shard's lines go, and in what form.
pub struct Destination {
    location: Location,
    format: OutputFormat,
    shard: Shard,
    /// The finished job whose errors are to be answered again.
    finished: Option<Progress>,
}

impl Destination {
    /// Without a `format`, the output's extension decides it.
    pub fn new(
        location: &Location,
        format: Option<OutputFormat>,
        shard: Shard,
        input: &Location,
    ) -> Result<Self> {
        let location = location.for_shard(shard);
        if input.holds(&location) {
            let problem = format!("--output {location} would be part of --input {input}");
            return Err(Error::Usage(format!("{problem}; put it elsewhere")));
        }
        if location.to_string().ends_with('/') {
            let fix = format!("name a file, such as {location}answers.jsonl");
            return Err(Error::Usage(format!("--output {location} is a folder; {fix}")));
        }
        let format = format.or(OutputFormat::promised_by(&location)?);
        Ok(Self { location, format: format.unwrap_or(OutputFormat::Jsonl), shard, finished: None })
    }

    /// Asks for the errors of the job that has finished here to be answered again.
    pub fn for_retry(self) -> Result<Self> {
        let location = &self.location;
        if *location == Location::Standard {
            let problem = "--retry-errors needs the --output of a finished job, which - cannot be";
            return Err(Error::Usage(problem.into()));
        }
        let finished = self.saved().map_err(|error| unfinished(location, error))?;
        if !finished.is_complete() {
            let share = finished.shard.share(finished.records);
            let problem = format!("it has {} of its {share} records", finished.written);
            return Err(unfinished(location, problem));
        }
        Ok(Self { finished: Some(finished), ..self })
    }

    fn saved(&self) -> Result<Progress> {
        Progress::read(find_file(&self.location.with_suffix(SUFFIX))?.read()?, &self.location)
    }

    /// The edition of the rules by which a job begun here read its input.
    pub fn edition(&self) -> Edition {
        self.begun().map(|begun| begun.edition).unwrap_or_default()
    }

    /// The identity of a job that an earlier release began here, under its own defaults.
    pub fn earlier_job(&self) -> Option<Map<String, Value>> {
        let begun = self.begun().filter(|_| self.finished.is_none())?;
        (begun.edition != Edition::default()).then_some(begun.job)
    }

    /// Progress that cannot be read is reported when the output is opened.
    fn begun(&self) -> Option<Progress> {
        let is_new = match &self.location {
            Location::Standard => true,
            Location::Path(path) => !path.exists(),
            Location::S3 { .. } => false,
        };
        (!is_new).then(|| self.saved().ok()).flatten()
    }
}

fn unfinished(output: &Location, problem: impl std::fmt::Display) -> Error {
    Error::Failed(format!(
        "--retry-errors needs a finished job, and {output} is none: {problem}. Run the job to its \
         end without that flag first"
    ))
}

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
        let Destination { location, format, shard, finished } = destination;
        let parts = [input.identity(), model, serde_json::json!({"--output-format": format})];
        let job: Map<_, _> = parts
            .iter()
            .flat_map(Value::as_object)
            .flatten()
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        let style = Style::new(format, &input.survey)?;
        let mut fresh = Progress::new(job, shard, style, input.survey.records);
        fresh.edition = input.reading.edition;
        let Some(finished) = finished else { return Self::resume(&location, fresh) };

        retry::check(&finished, &fresh, &location)?;
        // Opening an output that is gone would start its job again.
        let file = find_file(&location).map_err(|error| unfinished(&location, error))?;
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

    /// Has a complete output take all its lines anew. It stays as it is until it has them.
    pub(crate) fn rewrite(&mut self) -> Result<()> {
        let finished = Progress { retry: None, ..self.progress.clone() };
        self.begin(Retry::of_all(finished, find_file(&self.location)?)?)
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

    /// Takes a record's answer, or why it has none.
    pub(crate) fn put(
        &mut self,
        record: &Record,
        outcome: std::result::Result<&str, &str>,
        totals: Totals,
    ) {
        self.put_line(record.index, self.progress.style.line(record, outcome), totals);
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
        match self.with_retry() {
            Some(progress) => self.store.replace(&progress)?,
            None => self.store.finish(&self.progress)?,
        }
        Ok(self.progress.totals)
    }
}
