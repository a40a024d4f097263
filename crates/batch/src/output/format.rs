//! The formats of output.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::location::{Location, extension};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OutputFormat {
    Jsonl,
    Csv,
    Tsv,
    Parquet,
    Npy,
    /// JSON Lines in the shape of OpenAI's batch files.
    OpenAi,
}

impl FromStr for OutputFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        serde_json::from_value(name.into())
            .map_err(|_| "it takes one of jsonl, csv, tsv, parquet, npy, openai")
    }
}

impl OutputFormat {
    /// The format that the output's extension implies, if any. An extension
    /// of a format that we cannot write is refused.
    pub(crate) fn promised_by(output: &Location) -> Result<Option<Self>> {
        match extension(&output.to_string()).as_str() {
            ending @ ("gz" | "zst" | "zip" | "xlsx" | "xls" | "npz" | "arrow" | "feather"
            | "pkl") => {
                let formats = "JSON Lines, CSV, TSV, Parquet or NumPy's .npy";
                Err(Error::Usage(format!("--output cannot be a .{ending} file; it is {formats}")))
            }
            "pq" => Ok(Some(Self::Parquet)),
            ending => Ok(ending.parse().ok()),
        }
    }

    pub(crate) fn is_sheet(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv)
    }

    pub(crate) fn has_columns(self) -> bool {
        self.is_sheet() || self == Self::Parquet
    }

    /// Whether the file cannot be appended to. It is then [exported](super::export) from lines that
    /// are kept beside it.
    pub(crate) fn is_exported(self) -> bool {
        matches!(self, Self::Parquet | Self::Npy)
    }

    /// What the name of the lines adds to the output's.
    pub(crate) fn suffix_of_lines(self) -> &'static str {
        if self.is_exported() { ".progress.rows" } else { "" }
    }

    pub(crate) fn lines_of(self, output: &Location) -> Location {
        output.with_suffix(self.suffix_of_lines())
    }
}
