//! A model in a folder of this machine.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, Flaw, Result, some_of};
use crate::repository::{CONFIG, MODULES};

/// Lists the models of a folder that has several.
pub const MODELS_FILE: &str = "models.toml";
/// The folder of a model that holds its draft model.
pub const DRAFT_FOLDER: &str = "draft-model";
/// The files that show a folder to be a model's root. A handler, diffusers and
/// sentence-transformers may find their weights in folders below it.
const MARKS: [&str; 6] = [
    CONFIG,
    crate::adapter::CONFIG,
    MODULES,
    "code/inference.py",
    "handler.py",
    "model_index.json",
];
/// How far, and among how many folders, a wrapped model is looked for.
const MAX_WRAPPINGS: usize = 8;
const MAX_FOLDERS: usize = 1000;
const MAX_FILES: usize = 100_000;
/// Deeper than this, a link must be leading in a circle.
const MAX_DEPTH: usize = 32;

/// Whether a folder has a list of models, and is no model itself.
pub fn lists_models(folder: &Path) -> bool {
    let holds = |name| folder.join(name).symlink_metadata().is_ok();
    holds(MODELS_FILE) && !MARKS.into_iter().chain(["code"]).any(holds)
}

/// The folder that holds the model: `root`, or the one that is wrapped in it.
pub fn unwrap(name: &str, root: &Path, flaws: &mut Vec<Flaw>) -> Result<PathBuf> {
    let is_model = |folder: &Path| {
        let holds = |name| root.join(folder).join(name).symlink_metadata().is_ok();
        MARKS.into_iter().any(holds) || (folder == Path::new("") && holds("code"))
    };
    let mut level = vec![PathBuf::new()];
    for _ in 0..=MAX_WRAPPINGS {
        match level.iter().filter(|folder| is_model(folder)).collect::<Vec<_>>()[..] {
            [] if let Some(folder) = level.iter().find(|it| lists_models(&root.join(it))) => {
                return Err(Error::Model(format!(
                    "{name} holds the several models of {}; give one model's folder, or give the \
                     folder or archive with that file at its root as --models",
                    folder.join(MODELS_FILE).display()
                )));
            }
            [] => {}
            [only] if only.as_os_str().is_empty() => break,
            [only] => {
                let inner = only.display();
                flaws.push(Flaw::tolerated(
                    format!(
                        "{name} holds the model in the wrapping folder {inner}/, not at its root"
                    ),
                    "pack it again with `plimsoll pack`, or with `tar -C FOLDER -czf \
                     model.tar.gz .`",
                ));
                return Ok(root.join(only));
            }
            ref several => {
                let several =
                    some_of(several.iter().map(|folder| format!("{}/", folder.display())));
                return Err(Error::Model(format!(
                    "{name} has no {CONFIG} at its root, and several models below it: {several}; \
                     give the folder of one, or pack that one"
                )));
            }
        }
        level =
            level.iter().flat_map(|folder| folders_in(root, folder)).take(MAX_FOLDERS).collect();
        level.sort();
    }
    Ok(root.into())
}

fn folders_in(root: &Path, folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let names = entries.map(|entry| entry.file_name());
    names.filter(|name| !name.as_encoded_bytes().starts_with(b".")).map(|name| folder.join(name))
}

/// The names of the files below `root`, in order. Links are followed, and one that leads nowhere
/// counts as a file. What is hidden and Python's caches are passed over.
pub fn list(root: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut folders = vec![String::new()];
    let mut seen = 0;
    while let Some(folder) = folders.pop() {
        let path = root.join(&folder);
        for entry in fs::read_dir(&path).map_err(|error| Error::file(&path, error))? {
            let entry = entry.map_err(|error| Error::file(&path, error))?;
            let name = entry.file_name().into_string();
            let name =
                name.map_err(|_| Error::file(&entry.path(), "its name is not UTF-8; rename it"))?;
            seen += 1;
            if seen > MAX_FILES || folder.matches('/').count() > MAX_DEPTH {
                let limits = format!("over {MAX_FILES} files, or folders over {MAX_DEPTH} deep");
                return Err(Error::file(
                    root,
                    format!("it holds {limits}; look for a circle of links"),
                ));
            } else if name.starts_with('.') || name == "__pycache__" || name == "__MACOSX" {
                continue;
            } else if entry.path().is_dir() {
                folders.push(format!("{folder}{name}/"));
            } else {
                names.push(format!("{folder}{name}"));
            }
        }
    }
    names.sort();
    Ok(names)
}
