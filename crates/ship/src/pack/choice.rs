//! Which of a model's files are packed: those that serving reads, and those that are asked for.

use std::collections::BTreeSet;

use serde_json::Value;
use store::{Repository, WeightFiles};

use super::names::{self, USUAL};
use super::python::{self, HANDLERS};
use crate::{Error, Result};

/// The files of a sentence-transformers module, unless it has a tokenizer too.
const OF_MODULES: &str = "config.json router_config.json model.safetensors pytorch_model.bin";
const MAX_MODULES: usize = 256;
const EVERYTHING: &str = ".";

/// A model's files other than its weights.
#[derive(Default)]
pub struct Choice {
    pub kept: Vec<String>,
    pub left_out: Vec<String>,
    /// Python that came from the Hub.
    pub untrusted: Vec<String>,
    /// The Python that its configuration names.
    pub classes: Vec<String>,
}

/// `keep` names files and folders that are wanted whatever they look like.
pub fn choose(
    repository: &Repository,
    weights: Option<&WeightFiles>,
    keep: &[String],
    trusts_code: bool,
) -> Result<Choice> {
    let is_hub = repository.commit().is_some();
    let keep: Vec<_> =
        keep.iter().map(|name| name.trim_end_matches('/').trim_start_matches("./")).collect();
    let modules = Modules::of(repository);
    let classes = python::classes(repository, &modules.types);
    let mut names = listed(repository, &modules, &classes)?;
    names.extend(weights.iter().flat_map(|weights| weights.shards.clone()));
    for name in keep.iter().filter(|&&name| name != EVERYTHING) {
        add_kept(repository, name, &mut names)?;
    }

    let mut choice = Choice::default();
    for name in &names {
        let is_asked_for = keep.iter().any(|kept| covers(kept, name));
        let list = match weights {
            // In an archive it would count as the user's own, and be run.
            _ if is_hub && python::is_code(name) && !trusts_code => &mut choice.untrusted,
            Some(used) if used.index.iter().chain(&used.shards).any(|used| used == name) => {
                continue;
            }
            _ if is_asked_for || name.starts_with("code/") => &mut choice.kept,
            _ if classes.contains(name) || (is_hub && python::is_code(name)) => &mut choice.kept,
            _ if names::is_read(name) || modules.read(name, &names) => &mut choice.kept,
            // With this key, transformers loads another file than the usual.
            _ if repository.config()["transformers_weights"] == **name => &mut choice.kept,
            _ if name.starts_with('.') => continue,
            _ => &mut choice.left_out,
        };
        list.push(name.clone());
    }
    // Neither --keep nor an index of shards is a way around trust.
    let shards = weights.iter().flat_map(|weights| &weights.shards).map(String::as_str);
    let wanted: Vec<_> = keep.iter().copied().chain(shards).collect();
    let is_wanted = |name: &&String| wanted.iter().any(|wanted| covers(wanted, name));
    if let Some(name) = choice.untrusted.iter().find(is_wanted) {
        return Err(python::untrusted(repository, &format!("the code {name}"), ""));
    }
    choice.classes = classes.into_iter().filter(|name| choice.kept.contains(name)).collect();
    Ok(choice)
}

fn covers(folder_or_file: &str, name: &str) -> bool {
    let rest = name.strip_prefix(folder_or_file);
    folder_or_file == EVERYTHING
        || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A mirror of the Hub need not list all its files, so the usual ones are asked for by name.
fn listed(
    repository: &Repository,
    modules: &Modules,
    classes: &[String],
) -> Result<BTreeSet<String>> {
    let mut names: BTreeSet<_> = repository.names()?.into_iter().collect();
    if repository.commit().is_none() {
        return Ok(names);
    }
    let mut guesses: Vec<_> = USUAL.split(' ').chain(HANDLERS).map(String::from).collect();
    guesses.extend(classes.iter().cloned().chain(["code/requirements.txt".into()]));
    for folder in &modules.folders {
        let has_tokenizer = repository.has(&format!("{folder}tokenizer_config.json"))?;
        let files = OF_MODULES.split(' ').chain(USUAL.split(' ').filter(|_| has_tokenizer));
        guesses.extend(files.map(|file| format!("{folder}{file}")));
    }
    for name in guesses {
        if !names.contains(&name) && repository.has(&name)? {
            names.insert(name);
        }
    }
    Ok(names)
}

/// Adds what `--keep` names, since no listing has what is hidden.
fn add_kept(repository: &Repository, kept: &str, names: &mut BTreeSet<String>) -> Result<()> {
    let folder = repository.folder().map(|root| root.join(kept));
    if repository.has(kept)? {
        names.insert(kept.into());
    } else if let Some(folder) = folder.filter(|folder| folder.is_dir()) {
        names.extend(store::files_below(&folder)?.iter().map(|it| format!("{kept}/{it}")));
    }
    if names.iter().any(|name| covers(kept, name)) {
        return Ok(());
    }
    let model = repository.name();
    Err(Error::Usage(format!("--keep is {kept}, but {model} has no such file or folder")))
}

/// sentence-transformers' modules, and diffusers' components.
#[derive(Default)]
struct Modules {
    /// The modules' folders, each ending in `/`. The root is not among them.
    folders: Vec<String>,
    /// The classes of sentence-transformers' modules, as `package.Class`.
    types: Vec<String>,
}

impl Modules {
    /// Finds a model's modules. A file that cannot be parsed names none. It is packed, for `check`
    /// and `serve` to refuse.
    fn of(repository: &Repository) -> Self {
        let json = |file: &str| repository.json(file).ok().flatten().unwrap_or_default();
        let mut modules = Self::default();
        let mut unvisited = Vec::new();
        for module in json("modules.json").as_array().into_iter().flatten() {
            unvisited
                .push((module["path"].as_str().unwrap_or("").to_owned(), module["type"].clone()));
        }
        for (name, class) in json("model_index.json").as_object().into_iter().flatten() {
            unvisited.extend(class.is_array().then(|| (name.clone(), Value::Null)));
        }
        for _ in 0..MAX_MODULES {
            let Some((path, class)) = unvisited.pop() else { break };
            let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
            let folder: String = parts.map(|part| format!("{part}/")).collect();
            let class = class.as_str().unwrap_or_default();
            // Such a module has modules of its own.
            let is_router = class.ends_with(".Router") || class.ends_with(".Asym");
            for file in ["router_config.json", "config.json"].iter().filter(|_| is_router) {
                let config = json(&format!("{folder}{file}"));
                let routes = config["types"].as_object().into_iter().flatten();
                unvisited
                    .extend(routes.map(|(name, class)| (format!("{folder}{name}"), class.clone())));
            }
            modules.types.extend((!class.is_empty()).then(|| class.to_owned()));
            modules.folders.extend((!folder.is_empty()).then_some(folder));
        }
        modules
    }

    /// Whether one of the modules reads `name`, which is one of `all`.
    fn read(&self, name: &str, all: &BTreeSet<String>) -> bool {
        self.folders.iter().any(|folder| {
            let Some(rest) = name.strip_prefix(folder) else { return false };
            let has = |file: &str| all.contains(&format!("{folder}{file}"));
            let is_own = names::is_weights(rest, has) || rest.ends_with(".py");
            names::is_read(rest) || (is_own && !rest.contains('/'))
        })
    }
}
