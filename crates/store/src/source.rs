//! What `--model` names, and where that is.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Flaw, Result};
use crate::folder;
use crate::hub::{self, Settings, Snapshot};
use crate::packed::{self, Depth, Temporary, outline};

pub(crate) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Gives the path that a name stands for, or the reason why it may not be loaded.
pub type Confine = Arc<dyn Fn(&str) -> std::io::Result<String> + Send + Sync>;

/// Which model to load. What is left unset comes from the Hub's usual environment variables.
#[derive(Clone, Default)]
pub struct Source {
    /// A Hub id, a folder, an archive or an `s3://` URL. A path that exists wins.
    pub model: String,
    pub revision: Option<String>,
    /// The base of an adapter, in place of the one that it names. A Hub id may end in `@REVISION`.
    pub base: Option<String>,
    /// Set where callers choose what is loaded, so that neither they nor their adapters' files can
    /// name just any path.
    pub confine: Option<Confine>,
    pub token: Option<String>,
    /// The folder that holds `models--*`.
    pub cache: Option<PathBuf>,
    pub offline: bool,
    /// The most that an archive or an S3 prefix may hold.
    pub max_unpacked_bytes: Option<u64>,
    /// Whether an unpacked copy is removed with the last clone of its repository, instead of being
    /// kept for the next run.
    pub discards_copy: bool,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source")
            .field("model", &self.model)
            .field("revision", &self.revision)
            .field("base", &self.base)
            .field("token", &self.token.as_ref().map(|_| "<hidden>"))
            .field("cache", &self.cache)
            .field("offline", &self.offline)
            .field("max_unpacked_bytes", &self.max_unpacked_bytes)
            .field("discards_copy", &self.discards_copy)
            .finish()
    }
}

pub(crate) enum Place {
    Folder(PathBuf),
    Hub(Box<Snapshot>),
}

impl Source {
    /// Splits a Hub model's `ID@REVISION`. Anything else is a model with no revision.
    pub fn split_revision(name: &str) -> (String, Option<String>) {
        match name.split_once('@') {
            Some((id, revision)) if hub::is_id(id) && !Path::new(name).exists() => {
                (id.into(), Some(revision.into()))
            }
            _ => (name.into(), None),
        }
    }

    /// Finds the model. Also returns the temporary folder that holds its files, if there is one.
    pub(crate) fn locate(
        &self,
        depth: Depth,
        variables: Variables,
        flaws: &mut Vec<Flaw>,
    ) -> Result<(Place, Option<Temporary>)> {
        let name = &self.model;
        let path = Path::new(&self.model);
        let is_packed = name.starts_with("s3://") || path.is_file();
        Ok(if is_packed || path.is_dir() {
            if let Some(revision) = &self.revision {
                tracing::warn!("revision {revision} is ignored: {name} is not on the Hub");
            }
            let (root, temporary) = match is_packed {
                true => packed::open(self, &Settings::new(self, variables)?, depth, flaws)?,
                false => (std::path::absolute(path).map_err(|e| Error::file(path, e))?, None),
            };
            (Place::Folder(folder::unwrap(name, &root, flaws)?), temporary)
        } else if path.exists() {
            return Err(Error::file(
                path,
                "this is neither a file nor a folder; copy it to a file",
            ));
        } else if packed::is_archive_name(name) {
            return Err(Error::file(path, "there is no such archive; check the path"));
        } else if hub::is_id(name) {
            let outlines = (depth == Depth::Outline).then(outline::folder).transpose()?;
            (
                Place::Hub(Box::new(Snapshot::open(self, variables)?)),
                outlines.map(Temporary::Outlines),
            )
        } else {
            return Err(Error::Model(format!(
                "{name:?} is neither a folder that exists nor a Hub id such as \
                 google/flan-t5-small; check the path"
            )));
        })
    }
}
