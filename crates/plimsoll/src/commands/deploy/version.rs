//! Tells one state of a model's files from another, without reading them.

use std::path::{Path, PathBuf};

use aws::Bucket;
use store::Repository;

use super::subject::{Place, Subject, locate};

const MOST_OBJECTS: usize = 100_000;

/// Text that changes when the files do. `None` if there is no such text to be had.
pub fn of(subject: &Subject, keep: &[String]) -> Option<String> {
    let Subject { model_settings, place, base, adapters, draft, stamps, .. } = subject;
    let files = match place {
        Place::Folder => stamps.clone()?,
        _ => stamps_at(&model_settings.source.model, place)?,
    };
    let files = [files, Vec::from_iter(draft.clone())].concat();
    Some(format!("{:?}", (files, base, adapters, keep)))
}

/// A stamp for each file of a model, of its base, its adapters and its draft model, which may all
/// lie apart.
pub fn stamps(
    model: &Repository,
    adapters: &[(String, Repository)],
    draft: Option<&Repository>,
) -> Option<Vec<String>> {
    let mut all = match (model.parts(), model.commit()) {
        (Some((own, base)), _) => [stamps(&own, &[], None)?, stamps(base, &[], None)?].concat(),
        (None, Some(commit)) => stamps_at(model.name(), &Place::Hub { commit: commit.into() })?,
        (None, None) => stamps_at(model.name(), &locate(model.name(), None).ok()?.0)?,
    };
    for (name, adapter) in adapters {
        all.push(name.clone());
        all.extend(stamps(adapter, &[], None)?);
    }
    if let Some(draft) = draft {
        all.extend(stamps(draft, &[], None)?);
    }
    Some(all)
}

fn stamps_at(model: &str, place: &Place) -> Option<Vec<String>> {
    let path = Path::new(model);
    let stamp = |path: PathBuf| {
        let file = path.metadata().ok()?;
        Some(format!("{:?}", (path, file.len(), file.modified().ok()?)))
    };
    match place {
        Place::Hub { commit } => Some(vec![model.into(), commit.clone()]),
        Place::Archive => Some(vec![stamp(path.into())?]),
        Place::Folder => {
            store::files_below(path).ok()?.iter().map(|name| stamp(path.join(name))).collect()
        }
        Place::S3(url) => {
            let bucket = Bucket::open(&url.bucket).ok()?;
            let objects = match url.is_folder() {
                true => bucket.list(&url.key, MOST_OBJECTS).ok()?,
                false => vec![bucket.head(&url.key).ok()??],
            };
            Some(objects.into_iter().map(|it| it.key + &it.tag).collect())
        }
    }
}
