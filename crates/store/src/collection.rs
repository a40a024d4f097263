//! A folder, an archive or a prefix on S3 that holds several models, and a file that lists them.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::folder::{self, MODELS_FILE};
use crate::hub::Settings;
use crate::packed::{self, Depth, Temporary};
use crate::source::Source;

pub struct Collection {
    folder: PathBuf,
    _temporary: Option<Temporary>,
}

impl Collection {
    /// Whether `path` is such a folder, or such an archive as `plimsoll pack` writes. Of an archive
    /// this reads only the start.
    pub fn is_at(path: &Path) -> bool {
        folder::lists_models(path) || (path.is_file() && packed::begins_with(path, MODELS_FILE))
    }

    /// An archive is unpacked, and a prefix downloaded, as far as `depth` says.
    pub fn open(depth: Depth, source: &Source) -> Result<Self> {
        let name = &source.model;
        if Path::new(name).is_dir() {
            return Ok(Self { folder: name.into(), _temporary: None });
        }
        let mut flaws = Vec::new();
        let settings = Settings::new(source, &|name| std::env::var(name).ok())?;
        let (folder, _temporary) = packed::open(source, &settings, depth, &mut flaws)?;
        if let Some(fatal) = flaws.iter().find(|flaw| flaw.is_fatal) {
            return Err(Error::Model(fatal.to_string()));
        }
        flaws.iter().for_each(|flaw| tracing::warn!("{flaw}"));
        Ok(Self { folder, _temporary })
    }

    /// Where its list is on this machine, if it has one.
    pub fn file(&self) -> PathBuf {
        self.folder.join(MODELS_FILE)
    }
}
