//! Where a model is packed to, and whether that may be written.

use std::fmt;
use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use aws::{Bucket, Url};

use super::inputs::{Inputs, address};
use crate::{Error, Result};

/// A folder on S3 with more objects is no model.
const MAX_OBJECTS: usize = 100_000;
/// What was packed has one of these at its root.
const MARKS: [&str; 6] = [
    "config.json",
    "modules.json",
    "model_index.json",
    "handler.py",
    "code/inference.py",
    store::MODELS_FILE,
];

/// An archive, or if it ends in `/`, a folder of uncompressed files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Path(PathBuf),
    S3(Url),
}

impl Output {
    pub fn is_folder(&self) -> bool {
        self.to_string().ends_with('/')
    }

    /// Fails if it is one of the inputs, or if it exists and is not to be replaced.
    pub(super) fn check(&self, inputs: &Inputs, replaces: bool) -> Result<()> {
        inputs.protect_from(self, false)?;
        self.check_kind()?;
        if !self.is_folder() {
            return if replaces { Ok(()) } else { self.require_absent() };
        }
        let held = self.held()?;
        inputs.protect_from(self, !held.is_empty())?;
        let has_folders = held.iter().any(|name| name.contains('/'));
        let problem = if has_folders && !held.iter().any(|name| MARKS.contains(&name.as_str())) {
            // Its user must have meant a new folder within it.
            "is not empty, and holds other folders rather than a model, so not even --force \
             replaces it; give --output a new folder"
        } else if !held.is_empty() && !replaces {
            "is not empty; give --output another folder, or --force to delete all that it holds"
        } else {
            return Ok(());
        };
        Err(Error::Failed(format!("{self} {problem}")))
    }

    /// Renaming would replace a device such as /dev/null.
    fn check_kind(&self) -> Result<()> {
        let Self::Path(path) = self else { return Ok(()) };
        let problem = match (address(path).metadata(), self.is_folder()) {
            (Ok(found), true) if !found.is_dir() => "is not a folder; name another",
            (Ok(found), false) if !found.is_file() => {
                "is not a file; name one such as model.tar.gz, or end a folder's name with / for \
                 uncompressed files"
            }
            _ => return Ok(()),
        };
        Err(Error::Usage(format!("--output is {self}, which {problem}")))
    }

    /// Fails if an archive's name is taken.
    pub(super) fn require_absent(&self) -> Result<()> {
        let exists = match self {
            Self::Path(path) => address(path).symlink_metadata().is_ok(),
            Self::S3(url) => {
                let found = Bucket::open(&url.bucket)?.head(&url.key);
                let unknown =
                    |cause| Error::Failed(format!("{cause}; --force writes without looking"));
                found.map_err(unknown)?.is_some()
            }
        };
        if exists {
            let fix = "give another --output, or --force to replace it";
            return Err(Error::Failed(format!("{self} already exists; {fix}")));
        }
        Ok(())
    }

    /// The names of what a folder holds. On this machine, a folder within it stands for its files.
    fn held(&self) -> Result<Vec<String>> {
        Ok(match self {
            Self::Path(path) => {
                let folder = address(path);
                let name = |entry: fs::DirEntry| {
                    let slash = if entry.path().is_dir() { "/" } else { "" };
                    format!("{}{slash}", entry.file_name().to_string_lossy())
                };
                let entries = fs::read_dir(&folder).into_iter().flatten().flatten().map(name);
                let marks = MARKS.into_iter().filter(|mark| folder.join(mark).is_file());
                entries.chain(marks.map(String::from)).collect()
            }
            Self::S3(url) => {
                let objects = Bucket::open(&url.bucket)?.list(&url.key, MAX_OBJECTS)?;
                let start = url.key.len();
                objects.iter().map(|object| object.key.get(start..).unwrap_or("").into()).collect()
            }
        })
    }
}

impl FromStr for Output {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text.split_once("://") {
            Some(_) => text.parse().map(Self::S3).map_err(|error| error.to_string()),
            None if matches!(text, "" | "-") => Err("it takes a path or s3://BUCKET/KEY".into()),
            None => Ok(Self::Path(text.into())),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::S3(url) => url.fmt(f),
        }
    }
}
