//! Where records come from or go.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::Shard;

const SHARD: &str = "{shard}";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// Standard input or output.
    Standard,
    Path(PathBuf),
    S3 {
        bucket: String,
        key: String,
    },
}

impl Location {
    /// This location, with the shard's number in place of `{shard}`.
    pub fn for_shard(&self, shard: Shard) -> Self {
        self.renamed(|name| name.replace(SHARD, &shard.index.to_string()))
    }

    pub(crate) fn is_pattern(&self) -> bool {
        self.to_string().contains(SHARD)
    }

    pub(crate) fn with_suffix(&self, suffix: &str) -> Self {
        self.renamed(|name| format!("{name}{suffix}"))
    }

    fn renamed(&self, rename: impl Fn(&str) -> String) -> Self {
        match self {
            Self::Standard => Self::Standard,
            Self::Path(path) => Self::Path(rename(&path.to_string_lossy()).into()),
            Self::S3 { bucket, key } => Self::S3 { bucket: bucket.clone(), key: rename(key) },
        }
    }

    /// Whether reading this as a folder would read `other`, which need not exist yet.
    pub(crate) fn holds(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Path(folder), Self::Path(file)) => {
                let file = std::path::absolute(file).unwrap_or_default();
                let existing = file.ancestors().find_map(|path| path.canonicalize().ok());
                existing.zip(folder.canonicalize().ok()).is_some_and(|(a, b)| a.starts_with(b))
            }
            (Self::S3 { .. }, Self::S3 { .. }) => {
                Path::new(&other.to_string()).starts_with(self.to_string())
            }
            _ => false,
        }
    }
}

/// A file name's extension, in lower case.
pub(crate) fn extension(name: &str) -> String {
    Path::new(name).extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once("://") {
            None if text == "-" => Ok(Self::Standard),
            None if !text.is_empty() => Ok(Self::Path(text.into())),
            Some(("s3", address)) if !address.is_empty() && !address.starts_with('/') => {
                let (bucket, key) = address.split_once('/').unwrap_or((address, ""));
                Ok(Self::S3 { bucket: bucket.into(), key: key.into() })
            }
            _ => Err("it takes a path, s3://BUCKET/KEY, or -"),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Standard => f.write_str("-"),
            Self::Path(path) => path.display().fmt(f),
            Self::S3 { bucket, key } => write!(f, "s3://{bucket}/{key}"),
        }
    }
}
