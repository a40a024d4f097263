//! The folder that a multi-model server loads from. A model may bring code, so whoever can call
//! `POST /models` must not be able to name just any path.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use server::LoadError;

#[derive(Clone)]
pub struct ModelsDir(pub PathBuf);

impl ModelsDir {
    /// Keeps adapters, and the bases that they name, within the folder too.
    pub fn confine(&self) -> store::Confine {
        let folder = self.clone();
        std::sync::Arc::new(move |name| match folder.resolve(name) {
            Ok(path) => Ok(path.to_string_lossy().into()),
            Err(LoadError::Missing(problem)) => Err(io::Error::new(ErrorKind::NotFound, problem)),
            Err(error) => Err(io::Error::other(error.to_string())),
        })
    }

    /// The path that `url` names. A refusal does not tell what exists outside the folder.
    pub fn resolve(&self, url: &str) -> Result<PathBuf, LoadError> {
        let folder = std::path::absolute(&self.0).unwrap_or_else(|_| self.0.clone());
        let real_folder = folder.canonicalize().unwrap_or_else(|_| folder.clone());
        let outside = |what: &str| {
            LoadError::Forbidden(format!(
                "{url:?} {what} outside {}; put the model there, or set --models-dir",
                folder.display()
            ))
        };
        let path = folder.join(url);
        let climbs = path.components().skip(folder.components().count()).any(is_parent);
        let is_inside = match path.ancestors().find_map(|path| path.canonicalize().ok()) {
            Some(real) if folder.exists() => real.starts_with(&real_folder),
            _ => path.starts_with(&folder),
        };
        if climbs || !is_inside || url.contains("://") {
            return Err(outside("is"));
        }
        if url.is_empty() || !path.exists() {
            let folder = folder.display();
            return Err(LoadError::Missing(format!("{url:?} is no folder or archive in {folder}")));
        }
        if has_link_out(&path, &real_folder) {
            return Err(outside("holds a link that leads"));
        }
        Ok(path)
    }
}

fn is_parent(component: Component) -> bool {
    component == Component::ParentDir
}

/// A snapshot in the Hub's cache is made of links to that cache's files, so those are allowed.
fn has_link_out(model: &Path, folder: &Path) -> bool {
    let mut seen = HashSet::new();
    let mut waiting = vec![model.to_owned()];
    while let Some(path) = waiting.pop() {
        // What cannot be followed here cannot be loaded either.
        let Ok(real) = path.canonicalize() else { continue };
        if !real.starts_with(folder) && !is_hub_blob(&real) {
            return true;
        }
        if let Ok(entries) = real.read_dir()
            && seen.insert(real)
        {
            waiting.extend(entries.flatten().map(|entry| entry.path()));
        }
    }
    false
}

fn is_hub_blob(path: &Path) -> bool {
    let mut folders = path.iter().rev().skip(1).map(|name| name.to_string_lossy());
    folders.next().is_some_and(|name| name == "blobs")
        && folders.next().is_some_and(|name| name.starts_with("models--"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn nothing_outside_the_folder_is_reached() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        for folder in ["disk/a/model", "disk/leaky", "disk-2", "out", "models--a--b/blobs/1"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        for (link, target) in [
            ("models", "disk"),
            ("disk/alias", "disk/a"),
            ("disk/a/model/circle", "disk/a"),
            ("disk/a/model/weights", "models--a--b/blobs/1"),
            ("disk/door", "out"),
            ("disk/leaky/code", "out"),
        ] {
            symlink(at(target), at(link)).unwrap();
        }
        let status = |folder, url: &str| {
            let url = url.replace('~', &root.path().to_string_lossy());
            match ModelsDir(at(folder)).resolve(&url) {
                Ok(_) => 200,
                Err(LoadError::Missing(_)) => 404,
                Err(_) => 403,
            }
        };
        for (expected, urls) in [
            (200, "~/models/a/model ~/disk/a/model/ a/model alias/model"),
            (404, "~/models/b some/hub-id "),
            (403, "~/out ~/absent ~/disk-2 ../out b/../../out door door/absent leaky s3://b/k ~"),
        ] {
            for url in urls.split(' ') {
                assert_eq!(status("models", url), expected, "{url}");
            }
        }
        assert_eq!([status("absent", "a"), status("absent", "~/out")], [404, 403]);
    }
}
