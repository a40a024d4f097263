//! Records in, from files as people really save them.
//!
//! The input is read twice. [`Input::open`] reads all of it, to count it and to find what is
//! ambiguous before a model is loaded. [`Input::records`] then reads it as the job goes.

mod file;
mod find;
mod first_edition;
mod format;
mod frame;
mod json;
mod media;
mod names;
mod parquet;
mod record;
mod s3;
mod survey;
#[cfg(test)]
mod tests;

use std::io;

use serde_json::{Value, json};
use wire::table::{self, Edition, Prompt};
use wire::text::{self, Encoding, Line, Lines};

pub(crate) use file::InputFile;
use file::{Found, Wanted};
use find::find;
pub(crate) use find::find_file;
pub use format::Reading;
pub use media::Passing;
pub use names::Format;
pub use parquet::{ParquetMemory, ParquetWork};
pub use record::Defaults;
pub(crate) use record::{Entry, Record, Request};

use crate::digest::Digest;
use crate::error::{Error, Result, excerpt};
use crate::location::Location;
use format::{Layout, TextLayout};
use record::{Row, Rows};
pub(crate) use survey::{MAX_COLUMNS, Survey};

/// The key that only a trial has in its identity.
pub(crate) const TRIAL: &str = "--limit";

pub struct Input {
    parts: Vec<Part>,
    /// Whether a line's number needs its file's name.
    is_folder: bool,
    pub(crate) reading: Reading,
    /// Whether the first edition would read it otherwise, so that their shards cannot be merged.
    is_revised: bool,
    pub defaults: Defaults,
    fingerprint: String,
    pub(crate) survey: Survey,
    /// How many of its records the job has: all, but for a trial.
    pub(crate) count: u64,
    is_trial: bool,
}

struct Part {
    file: InputFile,
    layout: Layout,
}

impl Part {
    fn rows<'a>(&'a self, reading: &'a Reading) -> io::Result<Rows<'a>> {
        let edition = reading.edition;
        let (encoding, layout) = match &self.layout {
            Layout::Media(passing) => {
                return Ok(Box::new([Ok(passing.row(&self.file))].into_iter()));
            }
            Layout::Parquet => return parquet::rows(&self.file, edition, &reading.parquet_memory),
            Layout::Text(encoding, layout) => (encoding, layout),
        };
        let open = || Ok::<_, io::Error>(text::decoded(self.file.unpacked()?, encoding));
        let text = open()?;
        let read: fn(Line) -> Row = match layout {
            TextLayout::JsonValues => return Ok(Box::new(json::Values::new(Box::new(text)))),
            &TextLayout::Frame(shape) => return frame::rows(shape, || Ok(Box::new(open()?))),
            TextLayout::Table(header, _) => {
                let rows = table::Rows::new(Lines::new(text), header, edition);
                let rows = rows.map(|row| Ok(Row::of_table(row?, header)));
                return Ok(Box::new(rows.filter_map(io::Result::transpose)));
            }
            TextLayout::JsonLines => |line| json::row(line.number, line.text()),
            TextLayout::Lines => |line| match line.text() {
                Ok(text) => Row::text(line.number, text.trim_end().into()),
                Err(problem) => Row::bad(line.number, record::explain(problem)),
            },
        };
        let lines = Lines::new(text).filter(|line| !line.as_ref().is_ok_and(Line::is_blank));
        Ok(Box::new(lines.map(move |line| line.map(read))))
    }
}

impl Input {
    pub fn open(location: &Location, reading: Reading, defaults: Defaults) -> Result<Self> {
        let (files, is_folder) = match find(
            location,
            if reading.media.is_some() { Wanted::Media } else { Wanted::Records },
        )? {
            Found::One(file) => (vec![file], false),
            Found::Folder(files) => (files, true),
        };
        let mut parts = Vec::new();
        let mut digest = Digest::new();
        let mut is_revised = false;
        for file in files {
            let is_note = names::is_note(&file.name) && !names::is_media(&file.name);
            if is_folder && reading.edition != Edition::First && is_note {
                tracing::warn!("{} is skipped: its name is that of a note, not of data", file.name);
                continue;
            }
            let mut examine = || {
                digest.add(if is_folder { file.name.as_bytes() } else { &[] })?;
                digest.add(file.read()?)?;
                Layout::of(&file, &reading)
            };
            let (layout, revised) = examine().map_err(|error| error.within(&file.name))?;
            is_revised |= revised;
            if let Layout::Text(_, TextLayout::Table(header, _)) = &layout
                && header.line > 1
            {
                let name = &file.name;
                let line = header.line;
                tracing::warn!(
                    "{name}: the header is on line {line}, and what is above is skipped"
                );
            }
            parts.push(Part { file, layout });
        }
        let fingerprint = digest.finish();
        let survey = Survey::default();
        let mut input = Self {
            parts,
            is_folder,
            reading,
            is_revised,
            defaults,
            fingerprint,
            survey,
            count: 0,
            is_trial: false,
        };
        input.survey = input.survey(location)?;
        input.count = input.survey.records;
        input.is_revised |= input.survey.is_revised;
        input.reading.parquet_memory.end_first_pass();
        Ok(input)
    }

    /// Leaves only so many records, spread evenly over the input.
    pub fn limit(&mut self, most: u64) {
        self.count = self.count.min(most);
        self.is_trial = true;
    }

    /// A record's place among the job's, if it has one. Of a trial's equal stretches of the input,
    /// each gives its middle record.
    fn ordinal(&self, index: u64) -> Option<u64> {
        if !self.is_trial {
            return Some(index);
        }
        let [index, count, all] = [index, self.count, self.survey.records].map(u128::from);
        let stretch = (2 * index + 1) * count / (2 * all);
        ((2 * stretch + 1) * all / (2 * count) == index).then_some(stretch as u64)
    }

    /// The memory of the helper that decodes it, if it needs one, or of its largest file on its way.
    pub fn helper_bytes(&self) -> usize {
        let bytes = |part: &Part| match part.layout {
            Layout::Media(passing) => passing.bytes(&part.file),
            Layout::Parquet => self.reading.parquet_memory.planned_bytes(),
            Layout::Text(..) => 0,
        };
        self.parts.iter().map(bytes).max().unwrap_or(0)
    }

    /// Whether it is images or recordings, and not records that might name any file.
    pub fn is_media(&self) -> bool {
        self.parts.iter().all(|part| matches!(part.layout, Layout::Media(_)))
    }

    fn survey(&self, location: &Location) -> Result<Survey> {
        let mut survey = Survey::default();
        self.records(|_| true).try_for_each(|entry| entry.map(|entry| survey.add(entry)))?;
        let bad = survey.bad;
        let name = match &self.parts[..] {
            [only] if !self.is_folder => format!("{} ({})", only.file.name, only.layout.describe()),
            parts => format!("{location} ({} files)", parts.len()),
        };
        match (survey.records, &survey.first_problem) {
            (0, _) => return Err(Error::Failed(format!("{name} has no records"))),
            (records, Some(problem)) if records == bad => {
                return Err(Error::Usage(format!("no record of {name} can be read; {problem}")));
            }
            (records, Some(problem)) => {
                tracing::warn!(
                    "{bad} of the {records} records of {name} cannot be read; {problem}"
                );
            }
            (records, None) => tracing::info!("{name} has {records} records"),
        }
        if let Some(column) = self.defaults.id_column.as_ref().filter(|_| !survey.has_ids) {
            let columns = excerpt(&survey.columns.join("`, `"), 300);
            let problem =
                format!("--id-column is `{column}`, but no record of {name} has a value there");
            return Err(Error::Usage(format!("{problem}; its columns are `{columns}`")));
        }
        Ok(survey)
    }

    /// The records whose [ordinal](Record::ordinal) is `wanted`.
    pub(crate) fn records<'a>(
        &'a self,
        wanted: impl Fn(u64) -> bool + 'a,
    ) -> impl Iterator<Item = Result<Entry>> + 'a {
        let rows = self.parts.iter().flat_map(|part| {
            let rows =
                part.rows(&self.reading).unwrap_or_else(|error| Box::new([Err(error)].into_iter()));
            rows.map(move |row| (part, row))
        });
        (0..).zip(rows).filter_map(move |(index, (part, row))| match row {
            Ok(row) => {
                let ordinal = self.ordinal(index).filter(|&ordinal| wanted(ordinal))?;
                Some(
                    self.record(index, part, row)
                        .map(|(it, request)| (Record { ordinal, ..it }, request)),
                )
            }
            Err(cause) => Some(Err(Error::cannot("read", &part.file.name, cause))),
        })
    }

    fn record(&self, index: u64, part: &Part, row: Row) -> Result<Entry> {
        let (unit, prompt) = match &part.layout {
            Layout::Media(passing) => {
                let inputs = passing
                    .inputs(&part.file)
                    .map_err(|cause| Error::cannot("read", &part.file.name, cause))?;
                return Ok(Record::of_file(
                    index,
                    part.file.name.clone(),
                    row,
                    inputs,
                    &self.defaults,
                ));
            }
            Layout::Parquet | Layout::Text(_, TextLayout::Frame(_)) => {
                ("row", &self.reading.prompt)
            }
            Layout::Text(_, TextLayout::Table(_, prompt)) => ("line", prompt),
            Layout::Text(..) => ("line", &self.reading.prompt),
        };
        let file = if self.is_folder { format!(" of {}", part.file.name) } else { String::new() };
        Ok(Record::read(
            index,
            format!("{unit} {}{file}", row.line),
            row,
            (prompt, self.reading.edition),
            &self.defaults,
        ))
    }

    /// All about the input that decides the output, under names for a message.
    pub(crate) fn identity(&self) -> Value {
        let Reading { prompt, format, encoding, header_line, edition, .. } = &self.reading;
        let (column, template) = match prompt {
            Prompt::Obvious | Prompt::Question => (None, None),
            Prompt::Column(name) => (Some(name), None),
            Prompt::Template(template) => (None, Some(&template.source)),
        };
        let mut identity = json!({
            "the input": self.fingerprint,
            "--input-format": format.map(|format| format!("{format:?}").to_lowercase()),
            "--encoding": encoding.map(Encoding::name),
            "--header-line": header_line,
            "--column": column,
            "--template": template,
            "--parameters": self.defaults.parameters,
            "--seed": self.defaults.seed,
            "the number of records": self.survey.records,
        });
        if self.is_revised {
            identity["the edition of the rules that read the input"] = json!(edition);
        }
        let Defaults { direct, parameters, id_column, .. } = &self.defaults;
        let more = [
            ("--id-column", id_column.as_deref().map(Value::from)),
            (TRIAL, self.is_trial.then(|| self.count.into())),
        ];
        let more = more.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        for (name, value) in more.chain(direct.iter().flat_map(|it| it.identity(parameters))) {
            identity[name] = value;
        }
        identity
    }
}
