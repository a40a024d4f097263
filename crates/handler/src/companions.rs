//! The files that a script may import or read, as far as its text tells.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{Files, Script};

/// Below this, a link must be leading in a circle.
const MOST_DEPTH: usize = 8;

impl Script {
    /// All of the model's `code/`, and whatever the code names in the model's folder or beside an
    /// outside script. Each has a name that stays the same when its folder moves.
    pub fn companions(&self, files: &Files) -> Result<BTreeMap<String, PathBuf>, store::Error> {
        let mut search = Search::default();
        for source in self.sources(files)? {
            search.read(&source);
        }
        // A Hub model's files are known by their commit.
        let model = files.0.folder();
        if let (Some(model), None) = (model, &self.outside) {
            let names = files.0.names()?.into_iter().filter(|name| name.starts_with("code/"));
            search.found.extend(names.map(|name| (name.clone(), model.join(name))));
        }
        let beside = self.outside.as_deref().and_then(Path::parent);
        // A module that is found may name more.
        let mut searched = 0;
        while search.code.len() > searched {
            searched = search.code.len();
            model.into_iter().for_each(|folder| search.visit(folder, "", false));
            beside.into_iter().for_each(|folder| search.visit(folder, "./", false));
        }
        Ok(search.found)
    }

    /// Its own file, and those of its companions that are Python.
    pub(crate) fn modules(&self, files: &Files) -> Result<Vec<PathBuf>, store::Error> {
        let others = self.companions(files)?.into_iter().filter(|(name, _)| name.ends_with(".py"));
        Ok(others.map(|(_, path)| path).chain([self.path(files)]).collect())
    }
}

#[derive(Default)]
struct Search {
    code: String,
    found: BTreeMap<String, PathBuf>,
}

impl Search {
    /// Whoever needs a file's contents reports one that cannot be read.
    fn read(&mut self, source: &Path) {
        self.code += &String::from_utf8_lossy(&std::fs::read(source).unwrap_or_default());
        self.code.push('\n');
    }

    /// Every file counts in a folder that `is_quoted`, since the code may build their names.
    fn visit(&mut self, folder: &Path, prefix: &str, is_quoted: bool) {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            let module = name.strip_suffix(".py");
            let is_named = module == Some("__init__") || self.mentions(module.unwrap_or(&name));
            if !(is_named || is_quoted) || name == "__pycache__" {
                continue;
            }
            let is_quoted = is_quoted || self.code.split(['"', '\'', '/']).any(|part| part == name);
            let name = format!("{prefix}{name}");
            if path.is_dir() && prefix.matches('/').count() < MOST_DEPTH {
                self.visit(&path, &format!("{name}/"), is_quoted);
            } else if path.is_file() && !self.found.contains_key(&name) {
                if module.is_some() {
                    self.read(&path);
                }
                self.found.insert(name, path);
            }
        }
    }

    fn mentions(&self, word: &str) -> bool {
        let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
        self.code.match_indices(word).any(|(start, _)| {
            !self.code[..start].ends_with(is_in_word)
                && !self.code[start + word.len()..].starts_with(is_in_word)
        })
    }
}
