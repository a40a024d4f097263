//! A model that must be copied before it can be read: an archive, or objects on S3.

mod archive;
mod cache;
mod links;
pub(crate) mod outline;
mod prefix;
mod sparse;
mod target;
mod unfinished;

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aws::{Bucket, Object, Url};
use tempfile::TempDir;

use crate::error::{Error, Flaw, Result};
use crate::hub::Settings;
use crate::{Progress, Source};
use target::Target;

pub(crate) use archive::begins_with;
pub use archive::{ARCHIVE_LABEL, is_archive_name};
pub use unfinished::remove_unfinished;

/// How much of a model is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every file, whole.
    Whole,
    /// Every file, but of weights only their headers. Tensors may read as zeros.
    Outline,
    /// The configuration. Any other file may seem to be absent.
    Config,
}

enum Packed {
    File(PathBuf),
    Object(Bucket, Object),
    Prefix(Bucket, Url, Vec<Object>),
}

/// A folder that is removed when this is dropped.
pub(crate) enum Temporary {
    Outlines(TempDir),
    Whole(cache::Discarded),
}

impl Temporary {
    pub fn path(&self) -> &Path {
        match self {
            Self::Outlines(folder) => folder.path(),
            Self::Whole(copy) => copy.path(),
        }
    }
}

/// Copies the model into a folder: of the cache if it is wanted whole, and else a temporary one.
pub(crate) fn open(
    source: &Source,
    settings: &Settings,
    depth: Depth,
    flaws: &mut Vec<Flaw>,
) -> Result<(PathBuf, Option<Temporary>)> {
    let name = &source.model;
    let packed = Packed::find(&source.model)?;
    let mut fill = |folder: &Path| {
        let bytes = packed.bytes()?;
        let mut target = Target::new(name, folder, depth, bytes, source.max_unpacked_bytes);
        let (doing, is_shown) = match (depth, &packed) {
            (Depth::Whole, Packed::Prefix(..)) => ("downloading", true),
            (Depth::Whole, _) => ("unpacking", true),
            (_, packed) => ("reading", !matches!(packed, Packed::Prefix(..))),
        };
        let size = is_shown.then_some(bytes);
        let mut progress = Progress::start(doing, name, size, settings.progress_bars);
        let mut unpack =
            |from: &mut dyn Read| archive::unpack(progress.watch(from), &mut target, flaws);
        match &packed {
            Packed::File(path) => unpack(&mut File::open(path).map_err(|e| Error::file(path, e))?),
            Packed::Object(bucket, object) => unpack(&mut bucket.read_unchanged(object)?),
            Packed::Prefix(bucket, url, objects) => {
                prefix::download(bucket, url, objects, &mut target, &mut progress, flaws)
            }
        }?;
        // A model that can never be served is not kept in the cache.
        let fatal = flaws.iter().find(|flaw| flaw.is_fatal && depth == Depth::Whole);
        fatal.map_or_else(|| target.finish(), |flaw| Err(Error::Model(flaw.to_string())))
    };
    let folder = if depth == Depth::Whole {
        let (place, version) = packed.identity()?;
        let copy = cache::find_or_fill(&settings.unpack_root, &place, &version, fill)?;
        if !source.discards_copy {
            return Ok((copy.keep(), None));
        }
        Temporary::Whole(copy.discard_on_drop())
    } else {
        let folder = outline::folder()?;
        unfinished::while_filling(folder.path(), || fill(folder.path()))?;
        Temporary::Outlines(folder)
    };
    Ok((folder.path().into(), Some(folder)))
}

impl Packed {
    fn find(model: &str) -> Result<Self> {
        if !model.starts_with("s3://") {
            return Ok(Self::File(model.into()));
        }
        let url: Url = model.parse()?;
        let bucket = Bucket::open(&url.bucket)?;
        if !url.is_folder()
            && let Some(object) = bucket.head(&url.key)?
        {
            return Ok(Self::Object(bucket, object));
        }
        let objects = bucket.list(&url.key, target::MAX_FILES)?;
        if objects.is_empty() {
            return Err(Error::Model(format!(
                "there is no object {model}, and none below it; check the spelling and the account"
            )));
        }
        Ok(Self::Prefix(bucket, url.join(""), objects))
    }

    fn bytes(&self) -> Result<u64> {
        Ok(match self {
            Self::File(path) => path.metadata().map_err(|error| Error::file(path, error))?.len(),
            Self::Object(_, object) => object.bytes,
            Self::Prefix(_, _, objects) => objects.iter().map(|object| object.bytes).sum(),
        })
    }

    /// The source's location, and a version that changes when its contents do.
    fn identity(&self) -> Result<(String, String)> {
        Ok(match self {
            Self::File(path) => {
                let found = path.canonicalize().and_then(|path| Ok((path.metadata()?, path)));
                let (file, path) = found.map_err(|error| Error::file(path, error))?;
                // Unlike the time of modification, that of the last change cannot be copied.
                let version = (file.len(), file.ino(), file.ctime(), file.ctime_nsec());
                (format!("{path:?}"), format!("{version:?}"))
            }
            Self::Object(bucket, object) => (bucket.url(&object.key), format!("{object:?}")),
            Self::Prefix(_, url, objects) => (url.to_string(), format!("{objects:?}")),
        })
    }
}
