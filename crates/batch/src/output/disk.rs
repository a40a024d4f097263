//! Output in a file, which is appended to and locked.
//!
//! Lines reach the disk before the progress that counts them, and the progress is replaced in
//! one step. So whenever the process or the machine stops, the two agree up to the saved length.
//! A retry is written in the same way to another file, which is then renamed.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::progress::{Progress, SUFFIX, in_use, unrelated};
use super::store::Store;
use crate::error::{Error, Result};
use crate::location::Location;

pub struct Disk {
    file: File,
    /// Of the lines, which are the output unless it is exported.
    path: PathBuf,
    output: PathBuf,
    /// The text of a retry, which commits then add to.
    retry: Option<File>,
}

impl Disk {
    /// Gives the progress to go on from, which for a new job is `fresh`.
    pub fn open(named: &Path, fresh: Progress) -> Result<(Self, Progress)> {
        let path = &with_suffix(named, fresh.style.format.suffix_of_lines());
        let output = Location::Path(named.into());
        let cannot = |cause| Error::cannot("write", &output, cause);
        let existed = match path.metadata() {
            Ok(metadata) if !metadata.is_file() => {
                let fix = "name a file, or - for standard output";
                return Err(Error::Usage(format!("--output {output} is not a plain file; {fix}")));
            }
            found => found.is_ok(),
        };
        fs::create_dir_all(path.parent().unwrap_or(Path::new(""))).map_err(cannot)?;
        let file = File::options().read(true).append(true).create(true).open(path);
        let disk = Self {
            file: file.map_err(cannot)?,
            path: path.into(),
            output: named.into(),
            retry: None,
        };
        disk.file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => in_use(&output),
            TryLockError::Error(cause) => Error::cannot("lock", &output, cause),
        })?;

        let length = disk.file.metadata()?.len();
        let saved = match File::open(disk.beside(SUFFIX)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            saved => Some(Progress::read::<Progress>(saved.map_err(cannot)?, &output)?),
        };
        // Deleting or emptying the output asks for a new start.
        let has_work = |saved: &Progress| length > 0 || saved.bytes == 0 && !saved.held.is_empty();
        let Some(saved) = saved.filter(|saved| existed && has_work(saved)) else {
            if length > 0 {
                return Err(unrelated(&output));
            }
            disk.save(&fresh).map_err(cannot)?;
            disk.discard_retry();
            return Ok((disk, fresh));
        };
        saved.check_job(&fresh, &output)?;
        let saved = saved.settled(length, || Ok(File::open(path)?))?;
        if saved.retry.is_none() {
            disk.discard_retry();
        }
        if !disk.is_output_of(&saved, length).map_err(cannot)? {
            return Err(unrelated(&output));
        }
        if length > saved.bytes {
            disk.file.set_len(saved.bytes).map_err(cannot)?;
        }
        Ok((disk, saved))
    }

    fn is_output_of(&self, saved: &Progress, length: u64) -> io::Result<bool> {
        let opening = saved.style.opening();
        let mut start = Vec::new();
        let mut file = &self.file;
        // The checksum of no bytes says nothing. A machine that is lost may leave zeros.
        file.take(opening.len() as u64).read_to_end(&mut start)?;
        let opens_well = opening.as_bytes().starts_with(&start) || start.iter().all(|&b| b == 0);
        file.seek(SeekFrom::Start(0))?;
        let was_added_to = saved.is_complete() && length > saved.bytes && saved.bytes > 0;
        Ok(opens_well && !was_added_to && saved.vouches_for(file)?)
    }

    fn beside(&self, suffix: &str) -> PathBuf {
        with_suffix(&self.output, suffix)
    }

    /// The file that the output is, if it is a link, and the retry's file beside that.
    fn retry_paths(&self) -> io::Result<(PathBuf, PathBuf)> {
        let target = self.path.canonicalize()?;
        let retry = with_suffix(&target, &format!("{SUFFIX}.retry"));
        Ok((target, retry))
    }

    fn discard_retry(&self) {
        // There is rarely one, and it harms nothing.
        let _ = self.retry_paths().and_then(|(_, retry)| fs::remove_file(retry));
    }

    fn save(&self, progress: &Progress) -> io::Result<()> {
        let next = self.beside(&format!("{SUFFIX}.next"));
        let write = || {
            let mut file = io::BufWriter::new(File::create(&next)?);
            serde_json::to_writer(&mut file, progress)?;
            file.into_inner()?.sync_data()?;
            fs::rename(&next, self.beside(SUFFIX))
        };
        write().inspect_err(|_| drop(fs::remove_file(&next)))?;
        sync_folder_of(&self.path);
        Ok(())
    }

    fn cannot_write(&self, cause: io::Error) -> Error {
        let cause = format!("{cause}. Once that is mended, the same command continues");
        Error::cannot("write", self.path.display(), cause)
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn sync_folder_of(path: &Path) {
    let folder = path.parent().filter(|folder| *folder != Path::new(""));
    // Some network file systems cannot do this, and have no need to.
    let _ = File::open(folder.unwrap_or(Path::new("."))).and_then(|folder| folder.sync_all());
}

impl Store for Disk {
    fn commit(&mut self, text: &[u8], progress: &Progress) -> Result<()> {
        let (mut file, counted) = match (&self.retry, &progress.retry) {
            (Some(file), Some(retry)) => (file, retry.bytes),
            _ => (&self.file, progress.bytes),
        };
        let written = file.write_all(text).and_then(|()| file.sync_data());
        written.and_then(|()| self.save(progress)).map_err(|cause| {
            // Leave no half of a line, and give back the room.
            let _ = file.set_len(counted - text.len() as u64);
            self.cannot_write(cause)
        })
    }

    fn divert(&mut self, retry: &Progress) -> Result<bool> {
        // This gives up the lock on an earlier text.
        self.retry = None;
        let open = || {
            let path = self.retry_paths()?.1;
            let file = File::options().read(true).append(true).create(true).open(path)?;
            // It will be the output, which this run must still hold then.
            file.try_lock()?;
            // Some file systems have no permissions.
            let _ = file.set_permissions(self.file.metadata()?.permissions());
            let is_there = retry.vouches_for(&file)?;
            file.set_len(if is_there { retry.bytes } else { 0 })?;
            Ok((file, is_there))
        };
        let (file, is_there) = open().map_err(|cause| self.cannot_write(cause))?;
        self.retry = Some(file);
        Ok(is_there)
    }

    fn replace(&mut self, progress: &Progress) -> Result<()> {
        let replace = || {
            let (target, retry) = self.retry_paths()?;
            fs::rename(retry, &target)?;
            sync_folder_of(&target);
            self.save(&progress.retried())
        };
        replace().map_err(|cause| self.cannot_write(cause))
    }
}
