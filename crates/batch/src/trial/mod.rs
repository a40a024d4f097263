//! A trial: some of a job's records, under one set of settings or two, and a report on them.

mod distance;
mod report;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use tokio::runtime::Runtime;

use self::report::{Difference, Run, Sample};
pub use self::report::{Footprint, Report};
use crate::error::{Error, Result, excerpt};
use crate::gist;
use crate::input::{Input, Record};
use crate::output::{Output, Totals};
use crate::run::{Observer, run};
use crate::target::Target;

/// A trial keeps where each answer is, for a comparison.
const MAX_RECORDS: u64 = 100_000;
const SAMPLES: u64 = 3;
/// What a record costs besides its prompt, as a length of prompt.
const RECORD_BYTES: u64 = 64;
const SHOWN_BYTES: usize = 2000;

type Outcome = std::result::Result<String, String>;

pub struct Trial {
    /// The first run's outcomes, and where each record's is.
    kept: File,
    places: BTreeMap<u64, (u64, usize)>,
    pub report: Report,
}

/// One run of a trial, while it lasts.
struct Watch<'a> {
    trial: &'a mut Trial,
    others: &'a mut dyn Observer,
    prompt_bytes: u64,
}

impl Trial {
    pub fn new() -> Result<Self> {
        Ok(Self { kept: tempfile::tempfile()?, places: BTreeMap::new(), report: Report::default() })
    }

    /// Answers the records, and compares the answers with the first run's if there has been one.
    pub fn run(
        &mut self,
        input: &Input,
        output: Output,
        (target, footprint): (Target, Footprint),
        runtime: &Runtime,
        others: &mut dyn Observer,
    ) -> Result<Totals> {
        if input.count > MAX_RECORDS {
            let problem =
                format!("a trial may have {MAX_RECORDS} records, and this has {}", input.count);
            return Err(Error::Usage(format!("{problem}; give a lower --limit")));
        }
        if self.report.runs.is_empty() {
            (self.report.records, self.report.of_records) = (input.count, input.survey.records);
            for entry in input.records(|_| true).take(SAMPLES as usize) {
                let (Record { index, .. }, request) = entry?;
                let prompt = request.map(|request| runtime.block_on(target.render(request)));
                let prompt = prompt.ok().map(|prompt| shortened(&prompt));
                self.report.samples.push(Sample {
                    index,
                    prompt,
                    answer: String::new(),
                    notices: Vec::new(),
                });
            }
        }
        let began = Instant::now();
        let mut watch = Watch { trial: self, others, prompt_bytes: 0 };
        let totals = run(input, output, target, runtime, &mut watch)?;
        let seconds = began.elapsed().as_secs_f64();
        let work = |bytes, records| (bytes + RECORD_BYTES * records) as f64;
        let whole = work(input.survey.prompt_bytes, input.survey.records)
            / work(watch.prompt_bytes, input.count);
        self.report.runs.push(Run {
            footprint,
            errors: totals.errors,
            seconds,
            records_per_second: input.count as f64 / seconds,
            estimated_seconds: seconds * whole,
        });
        Ok(totals)
    }

    fn keep(
        &mut self,
        &Record { index, ref notices, .. }: &Record,
        outcome: &Outcome,
    ) -> io::Result<()> {
        let start = self.kept.metadata()?.len();
        let bytes = serde_json::to_vec(outcome)?;
        self.kept.write_all(&bytes)?;
        self.places.insert(index, (start, bytes.len()));
        let samples = self.report.samples.iter_mut().filter(|sample| sample.index == index);
        samples
            .for_each(|sample| (sample.answer, sample.notices) = (shown(outcome), notices.clone()));
        Ok(())
    }

    fn compare(&mut self, record: &Record, second: &Outcome) -> io::Result<()> {
        let missing = || io::Error::other("the two settings read the input as different records");
        let &(start, length) = self.places.get(&record.index).ok_or_else(missing)?;
        let mut bytes = vec![0; length];
        self.kept.read_exact_at(&mut bytes, start)?;
        let first: Outcome = serde_json::from_slice(&bytes)?;
        let comparison = self.report.comparison.get_or_insert_default();
        let distance = match (&first, second) {
            (Ok(first), Ok(second)) => {
                Some(distance::between(&gist::read(first), &gist::read(second)))
            }
            _ => None,
        };
        distance.into_iter().for_each(|distance| comparison.measure(distance));
        if distance.map_or(first.is_ok() != second.is_ok(), |it| it.is_changed) {
            comparison.add(Difference {
                index: record.index,
                id: record.id.as_ref().and_then(|id| serde_json::from_str(id).ok()),
                first: shown(&first),
                second: shown(second),
                distance: distance.map(|it| it.amount),
            });
        }
        Ok(())
    }
}

impl Observer for Watch<'_> {
    fn progress(&mut self, done: u64, records: u64) {
        self.others.progress(done, records);
    }

    fn ended(
        &mut self,
        record: &Record,
        outcome: std::result::Result<&str, &str>,
    ) -> io::Result<()> {
        self.prompt_bytes += record.prompt_bytes as u64;
        let outcome = outcome.map(String::from).map_err(String::from);
        match self.trial.report.runs.is_empty() {
            true => self.trial.keep(record, &outcome),
            false => self.trial.compare(record, &outcome),
        }
    }
}

/// An outcome for a person to read.
fn shown(outcome: &Outcome) -> String {
    let answer = match outcome {
        Ok(json) => gist::read(json),
        Err(problem) => return format!("error: {problem}"),
    };
    let text = wire::table::cell(gist::only(&answer).unwrap_or(&answer));
    match gist::labels(&answer).first() {
        Some((label, score)) => format!("{} ({score:.3})", wire::table::cell(label)),
        None => excerpt(&text, if gist::vector(&answer).is_some() { 80 } else { SHOWN_BYTES }),
    }
}

/// A prompt's instructions are at its start and its end.
fn shortened(text: &str) -> String {
    if text.len() <= SHOWN_BYTES {
        return text.into();
    }
    let start = &text[..text.floor_char_boundary(SHOWN_BYTES / 2)];
    format!("{start} [...] {}", &text[text.ceil_char_boundary(text.len() - SHOWN_BYTES / 2)..])
}
