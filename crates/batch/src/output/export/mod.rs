//! Parquet and NumPy files, which cannot be appended to, made from a finished job's lines.

mod npy;
mod parquet;
mod rows;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};

use aws::Bucket;
use flate2::CrcWriter;

use super::format::OutputFormat;
use super::progress::{Progress, SUFFIX};
use crate::error::{Error, Result};
use crate::input::find_file;
use crate::location::Location;

/// The output appears whole or not at all, and only once `save` has kept its checksum.
pub fn export(
    progress: &Progress,
    output: &Location,
    save: impl FnOnce(u32) -> Result<()>,
) -> Result<()> {
    let format = progress.style.format;
    let lines = find_file(&format.lines_of(output))?;
    let cannot = |cause| Error::cannot("write", output, cause);
    let write = |into: &mut (dyn Write + Send)| {
        let mut into = CrcWriter::new(into);
        let written = match format {
            OutputFormat::Parquet => parquet::write(&lines, &progress.style, &mut into),
            _ => npy::write(&lines, progress.written, &mut into),
        };
        written.map_err(cannot).and_then(|()| save(into.crc().sum()))
    };
    if let Location::S3 { bucket, key } = output {
        let mut upload = Bucket::open(bucket)?.upload(key, lines.length)?;
        write(&mut upload)?;
        return Ok(upload.finish()?);
    }
    let partial = output.with_suffix(&format!("{SUFFIX}.export")).to_string();
    let written = File::create(&partial).map_err(cannot).and_then(|file| {
        let mut buffered = BufWriter::new(&file);
        write(&mut buffered)?;
        let synced = buffered.flush().and_then(|()| file.sync_data());
        synced.and_then(|()| fs::rename(&partial, output.to_string())).map_err(cannot)
    });
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Whether the output is as this job exported it.
pub fn is_intact(progress: &Progress, output: &Location) -> Result<bool> {
    let mut sink = CrcWriter::new(io::sink());
    io::copy(&mut find_file(output)?.read()?, &mut sink)?;
    Ok(progress.exported_crc32 == Some(sink.crc().sum()))
}
