//! Parquet and NumPy files, which cannot be appended to, made from a finished job's lines.

mod npy;
mod parquet;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};

use aws::Bucket;
use serde_json::Value;

use super::format::OutputFormat;
use super::progress::{Progress, SUFFIX};
use crate::error::{Error, Result};
use crate::input::{InputFile, find_file};
use crate::location::Location;

/// The output appears whole or not at all.
pub fn export(progress: &Progress, output: &Location) -> Result<()> {
    let format = progress.style.format;
    let lines = find_file(&format.lines_of(output))?;
    let write = |into: &mut (dyn Write + Send)| match format {
        OutputFormat::Parquet => parquet::write(&lines, &progress.style, into),
        _ => npy::write(&lines, progress.written, into),
    };
    let cannot = |cause| Error::cannot("write", output, cause);
    match output {
        Location::S3 { bucket, key } => {
            let mut upload = Bucket::open(bucket)?.upload(key, lines.length)?;
            write(&mut upload).map_err(cannot)?;
            Ok(upload.finish()?)
        }
        _ => {
            let partial = output.with_suffix(&format!("{SUFFIX}.export")).to_string();
            let write = || {
                let mut file = BufWriter::new(File::create(&partial)?);
                write(&mut file)?;
                file.into_inner()?.sync_data()?;
                fs::rename(&partial, output.to_string())
            };
            write().inspect_err(|_| drop(fs::remove_file(&partial))).map_err(cannot)
        }
    }
}

/// What each line has under `key`, and the line's length.
fn each(
    lines: &InputFile,
    key: &'static str,
) -> io::Result<impl Iterator<Item = io::Result<(Value, usize)>>> {
    Ok(BufReader::new(lines.read()?).lines().map(move |line| {
        let line = line?;
        let mut parsed: Value =
            tasks::python_json::from_slice(line.as_bytes()).map_err(io::Error::other)?;
        Ok((parsed[key].take(), line.len()))
    }))
}
