//! Lines out, in order, with the progress that lets a job continue.

mod bucket;
mod disk;
mod lines;
mod progress;
mod store;

use std::time::Instant;

use serde_json::{Map, Value};
use wire::table::Edition;

pub use lines::OutputFormat;
pub use progress::Totals;
pub(crate) use progress::{Progress, SUFFIX};

use crate::error::{Error, Result};
use crate::input::{Found, Input, Record, find};
use crate::{Location, Shard};
use lines::Style;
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
        Ok(Self { location, format: format.unwrap_or(OutputFormat::Jsonl), shard })
    }

    /// Of the rules that a job begun here read its input by. Progress that cannot be read is
    /// reported when the output is opened.
    pub fn edition(&self) -> Edition {
        let is_new = match &self.location {
            Location::Standard => true,
            Location::Path(path) => !path.exists(),
            Location::S3 { .. } => false,
        };
        let saved = || {
            let Found::One(file) = find(&self.location.with_suffix(SUFFIX)).ok()? else {
                return None;
            };
            Progress::read::<Progress>(file.read().ok()?, &self.location).ok()
        };
        (!is_new).then(saved).flatten().map(|saved| saved.edition).unwrap_or_default()
    }
}

pub struct Output {
    location: Location,
    store: Box<dyn Store>,
    progress: Progress,
    /// Lines in order that the store does not have yet.
    unsaved: Vec<u8>,
    held_bytes: usize,
    saved_at: Instant,
}

impl Output {
    /// Begins or continues a job. `model` is all about the model that decides its answers.
    pub fn open(destination: Destination, input: &Input, model: Value) -> Result<Self> {
        let Destination { location, format, shard } = destination;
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
        Self::resume(&location, fresh)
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
        let held_bytes = progress.held.values().map(String::len).sum();
        let mut output = Self {
            location: location.clone(),
            store,
            progress,
            unsaved: Vec::new(),
            held_bytes,
            saved_at: Instant::now(),
        };
        if output.progress.bytes == 0 {
            output.append(&output.progress.style.header());
        }
        if output.done() > 0 {
            tracing::info!("{location} has {} of its {} records", output.done(), output.share());
        }
        Ok(output)
    }

    /// Adds to what decides the answers, before the first is put. Fails if they had other details.
    pub fn pin(&mut self, details: Map<String, Value>) -> Result<()> {
        self.progress.pin(details, &self.location)
    }

    pub fn is_complete(&self) -> bool {
        self.progress.is_complete()
    }

    /// How many of the input's records belong to this shard.
    pub(crate) fn share(&self) -> u64 {
        self.progress.shard.share(self.progress.records)
    }

    pub(crate) fn done(&self) -> u64 {
        self.progress.written + self.progress.held.len() as u64
    }

    pub(crate) fn totals(&self) -> Totals {
        self.progress.totals
    }

    /// Returns a test of whether a record belongs to this shard and has no line of output yet.
    pub(crate) fn lacking(&self) -> impl Fn(u64) -> bool + use<> {
        let Progress { shard, written, .. } = self.progress;
        let held: Vec<_> = self.progress.held.keys().copied().collect();
        move |index| {
            shard
                .position(index)
                .is_some_and(|at| at >= written && held.binary_search(&at).is_err())
        }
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
        while let Some(line) = self.progress.held.remove(&self.progress.written) {
            self.held_bytes -= line.len();
            self.progress.written += 1;
            self.append(&line);
        }
    }

    fn append(&mut self, text: &str) {
        self.progress.count(text.as_bytes());
        self.unsaved.extend_from_slice(text.as_bytes());
    }

    pub(crate) fn save_if_due(&mut self) -> Result<()> {
        let is_due = self.saved_at.elapsed() >= self.store.interval();
        if is_due || self.unsaved.len() >= UNSAVED_BYTES { self.save() } else { Ok(()) }
    }

    /// Commits the unsaved lines and the progress. After a failure, this must not be called again.
    pub(crate) fn save(&mut self) -> Result<()> {
        self.store.commit(&self.unsaved, &self.progress)?;
        self.unsaved.clear();
        self.saved_at = Instant::now();
        Ok(())
    }

    /// Ends an output that is complete.
    pub fn finish(mut self) -> Result<Totals> {
        assert!(self.is_complete(), "every record has a line");
        self.save()?;
        self.store.finish(&self.progress)?;
        Ok(self.progress.totals)
    }
}
