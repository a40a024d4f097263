//! Where a shard's lines go and in what form, and what an earlier run has left there.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;

use aws::Bucket;
use serde_json::{Map, Value};
use wire::table::Edition;

use super::export;
use super::format::OutputFormat;
use super::progress::{Progress, SUFFIX, in_use};
use crate::error::{Error, Result};
use crate::input::{Survey, TRIAL, find_file};
use crate::{Location, Shard};

const SEARCHED_SHARDS: u64 = 8;

pub struct Destination {
    pub(super) location: Location,
    /// As `--output-format` or the extension gives it.
    format: Option<OutputFormat>,
    is_format_named: bool,
    pub(super) shard: Shard,
    /// The job that was begun here. Progress that cannot be read is reported when the output is opened.
    begun: Option<Progress>,
    /// Whether what is here is to be deleted first.
    pub(super) starts_again: bool,
    /// The finished job whose errors are to be answered again.
    pub(super) finished: Option<Progress>,
}

impl Destination {
    /// Without a `format`, the output's extension decides it. A trial's output is always replaced.
    pub fn new(
        location: &Location,
        format: Option<OutputFormat>,
        shard: Shard,
        input: &Location,
        overwrites: bool,
    ) -> Result<Self> {
        let pattern = location;
        let location = location.for_shard(shard);
        if input.holds(&location) {
            let problem = format!("--output {location} would be part of --input {input}");
            return Err(Error::Usage(format!("{problem}; put it elsewhere")));
        }
        if location.to_string().ends_with('/') {
            let fix = format!("name a file, such as {location}answers.jsonl");
            return Err(Error::Usage(format!("--output {location} is a folder; {fix}")));
        }
        let is_format_named = format.is_some();
        let format =
            format.or(OutputFormat::promised_by(&location).or_else(|error| {
                match saved(&location) {
                    Ok(_) => Ok(None),
                    Err(_) => Err(error),
                }
            })?);
        let is_new = match &location {
            Location::Standard if format.is_some_and(OutputFormat::is_exported) => {
                return Err(Error::Usage(
                    "Parquet and .npy need a file for --output, not -".into(),
                ));
            }
            Location::Standard => true,
            Location::Path(_) => {
                !exists(&location)? && !exists(&OutputFormat::Npy.lines_of(&location))?
            }
            Location::S3 { .. } => false,
        };
        let begun = (!is_new).then(|| saved(&location).ok()).flatten();
        let is_trials = |it: &Progress| it.job.contains_key(TRIAL) && is_untouched(it, &location);
        let starts_again = overwrites || begun.as_ref().is_some_and(is_trials);
        let begun = begun.or_else(|| earlier_shard(pattern, shard)).filter(|_| !starts_again);
        Ok(Self { location, format, is_format_named, shard, begun, starts_again, finished: None })
    }

    /// Asks for the errors of the job that has finished here to be answered again.
    pub fn for_retry(self) -> Result<Self> {
        let location = &self.location;
        if *location == Location::Standard {
            let problem = "--retry-errors needs the --output of a finished job, which - cannot be";
            return Err(Error::Usage(problem.into()));
        }
        let finished = saved(location).map_err(|error| unfinished(location, error))?;
        if finished.job.contains_key(TRIAL) {
            return Err(unfinished(location, "it is a trial's"));
        }
        if !finished.is_complete() {
            let share = finished.shard.share(finished.records);
            let problem = format!("it has {} of its {share} records", finished.written);
            return Err(unfinished(location, problem));
        }
        Ok(Self { finished: Some(finished), ..self })
    }

    /// The edition of the rules by which a job begun here read its input.
    pub fn edition(&self) -> Edition {
        self.begun.as_ref().map(|begun| begun.edition).unwrap_or_default()
    }

    /// The identity of a job that an earlier release began here, under its own defaults.
    pub fn earlier_job(&self) -> Option<Map<String, Value>> {
        let begun = self.begun.as_ref().filter(|_| self.finished.is_none())?;
        (begun.edition != Edition::default()).then(|| begun.job.clone())
    }

    /// Refuses a trial here if the output is a job's.
    pub fn for_trial(self) -> Result<Self> {
        if self.begun.as_ref().is_some_and(|begun| !begun.job.contains_key(TRIAL)) {
            let problem =
                format!("{} is a job's output, which a trial does not replace", self.location);
            return Err(Error::Failed(format!(
                "{problem}. Leave out --output, or give --overwrite"
            )));
        }
        Ok(self)
    }

    pub fn takes_only_vectors(&self) -> bool {
        self.format(&Survey::default()) == OutputFormat::Npy
    }

    pub(super) fn format(&self, survey: &Survey) -> OutputFormat {
        let is_openai = survey.of_openai > 0 && survey.of_openai + survey.bad == survey.records;
        match (self.format, &self.begun) {
            (Some(named), _) if self.is_format_named => named,
            // The first edition wrote JSON Lines under names that now stand for other formats.
            (format, Some(begun)) if begun.edition == Edition::First => {
                format.filter(|it| it.is_sheet()).unwrap_or(OutputFormat::Jsonl)
            }
            (None | Some(OutputFormat::Jsonl), _) if is_openai => OutputFormat::OpenAi,
            (format, _) => format.unwrap_or(OutputFormat::Jsonl),
        }
    }

    /// Deletes the output and its progress, unless a run on this disk is writing them.
    pub(super) fn clear(&self) -> Result<()> {
        let all = [OutputFormat::Npy.suffix_of_lines(), "", SUFFIX]
            .map(|it| self.location.with_suffix(it));
        let mut locks = Vec::new();
        for location in &all {
            let Location::Path(path) = location else { continue };
            if path.metadata().is_ok_and(|it| !it.is_file()) {
                return Err(Error::Usage(format!(
                    "{location} is not a plain file, and is not overwritten"
                )));
            }
            let Ok(file) = File::open(path) else { continue };
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return Err(in_use(&self.location));
            }
            locks.push(file);
        }
        all.iter().try_for_each(delete)
    }
}

/// Another shard of this job, if an earlier release began it. This one must follow the same rules, or
/// they could not be merged. Shards start in order, so only the first few are looked for.
fn earlier_shard(pattern: &Location, Shard { count, .. }: Shard) -> Option<Progress> {
    let mut shards = (0..count.min(SEARCHED_SHARDS)).filter(|_| pattern.is_pattern());
    let other = shards.find_map(|index| saved(&pattern.for_shard(Shard { index, count })).ok())?;
    (other.edition == Edition::First && other.shard.count == count).then(|| {
        tracing::info!(
            "an earlier release began shard {}, so this one keeps its rules",
            other.shard
        );
        other
    })
}

/// Whether the output holds nothing but what its progress counts, or what a stopped run left after that.
fn is_untouched(progress: &Progress, output: &Location) -> bool {
    let check = || match progress.style.format.is_exported() {
        _ if !exists(output)? => Ok(true),
        true => export::is_intact(progress, output),
        false => {
            let file = find_file(output)?;
            let may_be_longer = !progress.is_complete();
            Ok((may_be_longer || file.length == progress.bytes)
                && progress.vouches_for(file.read()?)?)
        }
    };
    check().unwrap_or(false)
}

fn saved(output: &Location) -> Result<Progress> {
    if *output == Location::Standard {
        return Err(Error::Failed("standard output keeps no progress".into()));
    }
    Progress::read(find_file(&output.with_suffix(SUFFIX))?.read()?, output)
}

pub(super) fn exists(location: &Location) -> Result<bool> {
    Ok(match location {
        Location::Standard => false,
        Location::Path(path) => path.exists(),
        Location::S3 { bucket, key } => Bucket::open(bucket)?.head(key)?.is_some(),
    })
}

pub(super) fn delete(location: &Location) -> Result<()> {
    match location {
        Location::Standard => Ok(()),
        Location::Path(path) => match fs::remove_file(path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::cannot("delete", location, cause))
            }
            _ => Ok(()),
        },
        Location::S3 { bucket, key } => Ok(Bucket::open(bucket)?.delete(key)?),
    }
}

pub(super) fn unfinished(output: &Location, problem: impl std::fmt::Display) -> Error {
    Error::Failed(format!(
        "--retry-errors needs a finished job, and {output} is none: {problem}. Run the job to its \
         end without that flag first"
    ))
}
