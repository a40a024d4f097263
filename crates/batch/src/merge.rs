//! Puts shards together, into the very output that one run would have given.

use std::io::BufReader;

use crate::error::{Error, Result};
use crate::input::{InputFile, find_file};
use crate::notices::Tally;
use crate::output::{Output, OutputFormat, Progress, SUFFIX, Totals};
use crate::{Location, Shard};

/// A shard's output, which is complete and as its job left it.
struct Finished {
    location: Location,
    progress: Progress,
    file: InputFile,
}

/// Merges `shards`, which may be in any order. A single one with `{shard}` in its name stands for
/// all.
pub fn merge(shards: &[Location], into: &Location) -> Result<Totals> {
    // If the limit on open files cannot be raised, fewer shards can be merged.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let shards = gather(shards)?;
    let Progress { job, style, records, edition, .. } = shards[0].progress.clone();
    let written =
        if style.format == OutputFormat::OpenAi { OutputFormat::Jsonl } else { style.format };
    let cannot_stream = *into == Location::Standard && written.is_exported();
    if cannot_stream || OutputFormat::promised_by(into)?.is_some_and(|format| format != written) {
        return Err(Error::Usage(format!("the shards are not in the format that {into} suggests")));
    }
    let mut fresh = Progress::new(job, Shard::WHOLE, style.clone(), records);
    fresh.edition = edition;
    // What an earlier merge has written, if the shards are still as they were.
    let mut earlier = fresh.clone();
    earlier.count(style.header().as_bytes());
    let mut totals = Totals::default();
    shards.iter().for_each(|shard| totals += shard.progress.totals);
    let mut output = Output::resume(into, fresh)?;
    if output.is_complete() && totals.errors < output.totals().errors {
        tracing::info!("the shards have fewer errors than {into}, which is written anew");
        output.rewrite()?;
    }
    if let Some(details) = shards.iter().find_map(|shard| shard.progress.details.clone()) {
        output.pin(details)?;
    }

    let mut notices = Tally::default();
    shards.iter().for_each(|shard| notices.merge(&shard.progress.notices));
    output.set_notices(notices);

    let mut readers = Vec::new();
    for shard in &shards {
        readers.push(BufReader::new(shard.file.read_from(style.header().len() as u64)?));
    }
    let lacking = output.lacking();
    let first_lacking = output.done();
    for (index, turn) in (0..records).zip((0..shards.len()).cycle()) {
        let name = &shards[turn].location;
        let line = style.read_line(&mut readers[turn])?;
        if !line.ends_with('\n') || !style.may_be_of(index, &line) {
            return Err(Error::Failed(format!("{name} does not have record {index} in its place")));
        }
        if index == first_lacking && !output.has_written(&earlier) {
            return Err(Error::Failed(format!(
                "the shards have changed since {into} was begun; delete it and {into}{SUFFIX}"
            )));
        }
        if lacking(index) {
            let counted = if index + 1 == records { totals } else { Totals::default() };
            output.put_line(index, line, counted);
            output.advance()?;
        } else {
            earlier.count(line.as_bytes());
        }
    }
    output.finish()
}

/// Opens the shards and puts them in order. Fails unless they are every shard of one job, once
/// each.
fn gather(locations: &[Location]) -> Result<Vec<Finished>> {
    let mut shards = Vec::new();
    if let [pattern] = locations
        && pattern.is_pattern()
    {
        shards.push(Finished::open(&pattern.for_shard(Shard::WHOLE))?);
        let count = shards[0].progress.shard.count;
        for index in 1..count {
            shards.push(Finished::open(&pattern.for_shard(Shard { index, count }))?);
        }
    } else {
        // A shell's `out-*` names the progress files too.
        let outputs = locations.iter().filter(|name| !is_progress(&name.to_string()));
        shards = outputs.map(Finished::open).collect::<Result<_>>()?;
    }
    shards.sort_by_key(|shard| shard.progress.shard.index);
    // Progress without details agrees with any, so it cannot be the measure of the others.
    let first = shards.iter().find(|shard| shard.progress.details.is_some()).or(shards.first());
    let first = first.ok_or(Error::Usage("name the shards' outputs".into()))?;
    let count = first.progress.shard.count;
    for (position, Finished { location, progress, .. }) in (0..).zip(&shards) {
        let shard = progress.shard;
        let other = &first.location;
        let problem = match first.progress.difference(progress) {
            Some(difference) => format!("{other} and {location} are of two jobs: {difference}"),
            None if shard.count != count => {
                format!("{other} is one of {count} shards, but {location} is {shard}")
            }
            None if shard.index < position => {
                format!("shard {shard} is given twice, as {location}")
            }
            None if shard.index > position => format!("shard {position}/{count} is missing"),
            None => continue,
        };
        return Err(Error::Failed(problem));
    }
    if (shards.len() as u64) < count {
        return Err(Error::Failed(format!("shard {}/{count} is missing", shards.len())));
    }
    Ok(shards)
}

fn is_progress(name: &str) -> bool {
    let endings = [".retry", ".next", ".rows", ".export"];
    endings.iter().fold(name, |name, ending| name.trim_end_matches(ending)).ends_with(SUFFIX)
}

impl Finished {
    fn open(location: &Location) -> Result<Self> {
        let saved = find_file(&location.with_suffix(SUFFIX)).map_err(|error| {
            Error::Failed(format!("a shard needs the progress that is written beside it; {error}"))
        })?;
        let progress: Progress = Progress::read(saved.read()?, location)?;
        if !progress.is_complete() {
            let shard = progress.shard;
            let share = progress.shard.share(progress.records);
            return Err(Error::Failed(format!(
                "{location} has {} of its {share} records; run shard {shard} again to finish it",
                progress.written
            )));
        }
        let file = find_file(&progress.style.format.lines_of(location))?;
        let progress = progress.settled(file.length, || Ok(file.read()?))?;
        if file.length != progress.bytes || !progress.vouches_for(file.read()?)? {
            return Err(Error::Failed(format!(
                "{location} has changed since it was written; delete it, and run shard {} again",
                progress.shard
            )));
        }
        Ok(Self { location: location.clone(), progress, file })
    }
}
