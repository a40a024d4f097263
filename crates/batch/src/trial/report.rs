//! What a trial found, as JSON and for a terminal.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use engine::Bytes;
use indicatif::HumanDuration;
use serde::Serialize;
use serde_json::Value;

use super::distance::{Distance, Measure};

/// The rows that differ, of which a report has those with the lowest indices.
const KEPT_ROWS: usize = 1000;
const PRINTED_ROWS: usize = 20;

#[derive(Default, Serialize)]
pub struct Report {
    pub records: u64,
    pub of_records: u64,
    pub samples: Vec<Sample>,
    pub runs: Vec<Run>,
    pub comparison: Option<Comparison>,
}

#[derive(Serialize)]
pub struct Sample {
    pub index: u64,
    /// Before any cut. `None` if the record cannot be read.
    pub prompt: Option<String>,
    pub answer: String,
    pub notices: Vec<String>,
}

/// What is known of a run's settings. Only the engine has a plan.
#[derive(Clone, Default, Serialize)]
pub struct Footprint {
    /// Those that `--compare` added.
    pub flags: String,
    pub precision: Option<String>,
    pub planned_bytes: Option<usize>,
    pub weights_bytes: Option<usize>,
}

#[derive(Serialize)]
pub struct Run {
    #[serde(flatten)]
    pub footprint: Footprint,
    pub errors: u64,
    pub seconds: f64,
    pub records_per_second: f64,
    /// For all of the input, without loading the model.
    pub estimated_seconds: f64,
}

#[derive(Default, Serialize)]
pub struct Comparison {
    changed: u64,
    distances: BTreeMap<Measure, Spread>,
    rows: Vec<Difference>,
}

/// Of the distances over all records, changed or not.
#[derive(Default, Serialize)]
struct Spread {
    records: u64,
    mean: f64,
    largest: f64,
}

#[derive(Serialize)]
pub struct Difference {
    pub index: u64,
    pub id: Option<Value>,
    pub first: String,
    pub second: String,
    /// `None` if one of them is an error.
    pub distance: Option<f64>,
}

impl Comparison {
    pub fn measure(&mut self, Distance { measure, amount, .. }: Distance) {
        let spread = self.distances.entry(measure).or_default();
        spread.records += 1;
        spread.mean += (amount - spread.mean) / spread.records as f64;
        spread.largest = spread.largest.max(amount);
    }

    pub fn add(&mut self, row: Difference) {
        self.changed += 1;
        self.rows.insert(self.rows.partition_point(|it| it.index < row.index), row);
        self.rows.truncate(KEPT_ROWS);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { records, of_records, .. } = self;
        writeln!(f, "A trial of {records} of the {of_records} records.")?;
        for Sample { index, prompt, answer, notices } in &self.samples {
            writeln!(f, "\nRecord {index}")?;
            prompt.iter().try_for_each(|prompt| write_text(f, "prompt", prompt))?;
            write_text(f, "answer", answer)?;
            notices.iter().try_for_each(|notice| write_text(f, "notice", notice))?;
        }
        for run in &self.runs {
            write!(f, "\n{run}")?;
        }
        if self.records < self.of_records {
            writeln!(f, "\nA trial too short to fill the batch overstates the whole job's time.")?;
        }
        let (Some(comparison), [first, second]) = (&self.comparison, &self.runs[..]) else {
            return Ok(());
        };
        let Comparison { changed, distances, rows } = comparison;
        let share = 100.0 * *changed as f64 / *records as f64;
        let speed = first.seconds / second.seconds;
        writeln!(
            f,
            "\nWith {}, {changed} of {records} answers changed ({share:.1}%), at {speed:.2} times the speed.",
            second.footprint.flags
        )?;
        for (measure, Spread { mean, largest, .. }) in distances {
            let name = wire::table::cell(&serde_json::json!(measure));
            writeln!(f, "The {name} is {mean:.4} on average, and {largest:.4} at most.")?;
        }
        for Difference { index, id, first, second, .. } in rows.iter().take(PRINTED_ROWS) {
            writeln!(
                f,
                "\nRecord {index}{}",
                id.as_ref().map(|id| format!(", id {id}")).unwrap_or_default()
            )?;
            write_text(f, "first", first)?;
            write_text(f, "second", second)?;
        }
        if rows.len() > PRINTED_ROWS {
            writeln!(f, "\n--json lists {} of the rows that differ.", rows.len())?;
        }
        Ok(())
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            footprint: Footprint { flags, precision, planned_bytes, weights_bytes },
            errors,
            seconds,
            ..
        } = self;
        let name = if flags.is_empty() { "As given".into() } else { format!("With {flags}") };
        writeln!(
            f,
            "{name}{}",
            precision.as_ref().map(|it| format!(" ({it})")).unwrap_or_default()
        )?;
        writeln!(
            f,
            "  speed   {:.1} records a second, for {seconds:.1} s; {errors} in error",
            self.records_per_second
        )?;
        if let Some((planned, weights)) = planned_bytes.zip(*weights_bytes) {
            writeln!(
                f,
                "  memory  {} planned, of which weights take {}",
                Bytes(planned),
                Bytes(weights)
            )?;
        }
        let whole =
            Duration::try_from_secs_f64(self.estimated_seconds.max(1.0)).unwrap_or_default();
        writeln!(f, "  time    the whole job is estimated at {}", HumanDuration(whole))
    }
}

/// Indents a text, and spells out the characters that a terminal would obey.
fn write_text(f: &mut fmt::Formatter<'_>, name: &str, text: &str) -> fmt::Result {
    write!(f, "  {name:8}")?;
    for character in text.trim_end().chars() {
        match character {
            '\n' => write!(f, "\n{:10}", "")?,
            _ if character.is_control() => write!(f, "{}", character.escape_default())?,
            _ => write!(f, "{character}")?,
        }
    }
    writeln!(f)
}
