//! A blob while it arrives, in a file that no other process writes to.
//!
//! On Lustre and some other network file systems every lock is granted, so another process may be
//! downloading the same blob. Its file looks like one that a killed run left.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

const KIND: &str = "plimsoll-";
const SUFFIX: &str = ".incomplete";

/// If it is dropped, its file stays for the next run to resume.
pub struct Partial {
    pub file: File,
    path: PathBuf,
}

impl Partial {
    /// Begins with a copy of the longest earlier attempt at `blob`, and removes them all.
    pub fn begin(blob: &Path) -> io::Result<Self> {
        let folder = blob.parent().expect("a blob is in a folder");
        let etag = blob.file_name().unwrap_or_default().to_string_lossy();
        fs::create_dir_all(folder)?;
        // Recent versions of huggingface_hub name theirs otherwise, and would fail without them.
        let prefix = format!("{etag}.{KIND}");
        let is_earlier =
            |name: &str| name.starts_with(&prefix) || name == format!("{etag}{SUFFIX}");
        let entries = fs::read_dir(folder)?.flatten();
        let earlier = entries.filter(|entry| is_earlier(&entry.file_name().to_string_lossy()));
        let earlier: Vec<_> = earlier.map(|entry| entry.path()).collect();
        let opened = earlier.iter().flat_map(File::open);
        let longest = opened.max_by_key(|file| file.metadata().map_or(0, |it| it.len()));

        let (mut file, path) = create(blob, KIND)?.keep()?;
        // They go first, so that a disk with no room for the copy is not left full.
        earlier.iter().for_each(|path| drop(fs::remove_file(path)));
        if let Some(mut longest) = longest {
            // What could not be copied is downloaded again.
            let _ = io::copy(&mut longest, &mut file);
        }
        Ok(Self { file, path })
    }

    pub fn publish(mut self, blob: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        match fs::rename(&self.path, blob) {
            // Another process took it for a leftover, but it is still open here.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let mut copy = create(blob, "copy-")?;
                self.file.rewind()?;
                io::copy(&mut self.file, &mut copy)?;
                copy.as_file().sync_all()?;
                Ok(copy.persist(blob).map(drop)?)
            }
            renamed => renamed,
        }
    }

    pub fn discard(self) {
        let _ = fs::remove_file(self.path);
    }
}

/// A new file beside `blob`, which whoever shares the cache may read.
fn create(blob: &Path, kind: &str) -> io::Result<NamedTempFile> {
    let prefix = blob.with_added_extension(kind);
    let mut builder = tempfile::Builder::new();
    builder.prefix(prefix.file_name().unwrap_or_default()).suffix(SUFFIX);
    builder.permissions(Permissions::from_mode(0o666)).tempfile_in(blob.with_file_name(""))
}
