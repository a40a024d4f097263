//! Tells one state of a model's files from another, without reading them.

use std::path::{Path, PathBuf};

use aws::Bucket;

use super::subject::{Place, Subject};

const MOST_OBJECTS: usize = 100_000;

/// Text that changes when the files do. `None` if there is no such text to be had.
pub fn of(subject: &Subject, keep: &[String]) -> Option<String> {
    let Subject { model_settings, place, base, adapters, models, .. } = subject;
    // The models of a file may lie anywhere.
    if models.is_some() {
        return None;
    }
    let source = &model_settings.source;
    let path = Path::new(&source.model);
    let stamp = |path: PathBuf| {
        let file = path.metadata().ok()?;
        Some(format!("{:?}", (path, file.len(), file.modified().ok()?)))
    };
    let settings_name_others = source.base.is_some()
        || !model_settings.tasks.adapters.named.is_empty()
        || model_settings.draft.named().is_some();
    let files: Vec<String> = match place {
        Place::Hub { commit } => vec![source.model.clone(), commit.clone()],
        Place::Archive => vec![stamp(path.into())?],
        // An adapter's base may be a folder of its own, somewhere else.
        Place::Folder
            if settings_name_others
                || (base.is_none() && path.join("adapter_config.json").exists()) =>
        {
            return None;
        }
        Place::Folder => store::files_below(path)
            .ok()?
            .iter()
            .map(|name| stamp(path.join(name)))
            .collect::<Option<_>>()?,
        Place::S3(url) => {
            let bucket = Bucket::open(&url.bucket).ok()?;
            let objects = match url.is_folder() {
                true => bucket.list(&url.key, MOST_OBJECTS).ok()?,
                false => vec![bucket.head(&url.key).ok()??],
            };
            objects.into_iter().map(|it| it.key + &it.tag).collect()
        }
    };
    let files = [files, Vec::from_iter(subject.draft.clone())].concat();
    Some(format!("{:?}", (files, base, adapters, keep)))
}
