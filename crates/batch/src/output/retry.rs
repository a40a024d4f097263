//! A complete output that is being written anew, with some records answered again.

use std::io::{BufRead, BufReader};
use std::rc::Rc;

use super::progress::Progress;
use crate::error::{Error, Result, difference};
use crate::input::InputFile;
use crate::location::Location;

/// What a retry must share with its job. Any other setting may differ.
const FIXED: [&str; 3] = ["the input", "the number of records", "--output-format"];

pub struct Retry {
    /// Of the output as it stands, which it does until the new text is complete.
    pub finished: Progress,
    /// The retry with no line written.
    pub fresh: Progress,
    pub again: Positions,
    file: InputFile,
    /// The output's lines, from that of the new text's next record on.
    lines: Box<dyn BufRead>,
}

/// A set of positions in a shard, at a bit each.
#[derive(Clone)]
pub struct Positions(Rc<[u64]>);

impl Positions {
    pub fn contains(&self, position: u64) -> bool {
        self.0[(position / 64) as usize] >> (position % 64) & 1 == 1
    }
}

impl Retry {
    /// Of the records in error. `wanted` has the settings under which they are answered.
    pub fn of_errors(finished: Progress, wanted: Progress, file: InputFile) -> Result<Self> {
        let mut totals = finished.totals;
        totals.records -= std::mem::take(&mut totals.errors);
        let style = finished.style.clone();
        let fresh =
            Progress { totals, notices: finished.notices.clone(), style: style.clone(), ..wanted };
        Self::new(finished, fresh, file, |line| style.is_error(line))
    }

    pub fn of_all(finished: Progress, file: InputFile) -> Result<Self> {
        let fresh = finished.restarted();
        Self::new(finished, fresh, file, |_| true)
    }

    fn new(
        finished: Progress,
        fresh: Progress,
        file: InputFile,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let mut lines = lines(&file, &finished)?;
        let mut bits = vec![0; finished.written.div_ceil(64) as usize];
        for position in 0..finished.written {
            let is_wanted = is_wanted(&finished.style.read_line(&mut lines)?);
            bits[(position / 64) as usize] |= u64::from(is_wanted) << (position % 64);
        }
        Ok(Self { finished, fresh, again: Positions(bits.into()), file, lines })
    }

    /// Goes to the line of the record at `position`.
    pub fn seek(&mut self, position: u64) -> Result<()> {
        self.lines = lines(&self.file, &self.finished)?;
        (0..position).try_for_each(|_| self.next_line().map(drop))
    }

    pub fn next_line(&mut self) -> Result<String> {
        let line = self.finished.style.read_line(&mut self.lines);
        line.map_err(|cause| Error::cannot("read", &self.file.name, cause))
    }
}

fn lines(file: &InputFile, progress: &Progress) -> Result<Box<dyn BufRead>> {
    Ok(Box::new(BufReader::new(file.read_from(progress.style.header().len() as u64)?)))
}

/// Fails unless the records that are `wanted` are those of the `finished` job, in the same form.
pub fn check(finished: &Progress, wanted: &Progress, output: &Location) -> Result<()> {
    let fixed = |progress: &Progress| {
        let mut fixed = progress.job.clone();
        fixed.retain(|name, _| FIXED.contains(&name.as_str()));
        fixed.insert("--shard".into(), progress.shard.to_string().into());
        fixed.insert("the list of columns".into(), progress.style.columns.clone().into());
        fixed
    };
    let lacks_column = wanted.style.confidence && !finished.style.confidence;
    let lacks_column = (lacks_column && finished.style.format.has_columns())
        .then(|| "it has no column for the `confidence` that is asked for".into());
    match difference(&fixed(finished), &fixed(wanted)).or(lacks_column) {
        Some(problem) => Err(Error::Failed(format!(
            "the errors of {output} cannot be answered again: {problem}. Undo that, or choose \
             another --output and leave out --retry-errors"
        ))),
        None => Ok(()),
    }
}
