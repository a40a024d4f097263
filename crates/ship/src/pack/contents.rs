//! The files of a package other than its weights, and what the user is told of the rest.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use store::{DRAFT_FOLDER, Repository, WeightFiles, some_of};

use super::choice::{Choice, choose};
use super::python::{self, HANDLERS, Needs};
use super::{Packing, names};
use crate::{Error, Result};

/// How much of a Python file is searched for imports and file names.
const MAX_SOURCE_BYTES: u64 = 8 << 20;
/// The most files at the root, and folders, that one line of the log names.
const MAX_LISTED: usize = 200;

/// Files by their names in the package, each with its local path unless it is on the Hub.
pub type Files = BTreeMap<String, Option<PathBuf>>;

/// Of an adapter, these are its own files and its base's, so that it comes to lie beside its base.
pub fn gather(
    repository: &Repository,
    weights: Option<&WeightFiles>,
    packing: &Packing,
) -> Result<Files> {
    let Some((adapter, base)) = repository.parts() else {
        return gather_alone(repository, weights, packing);
    };
    let of_base = Packing { code: None, keep: Vec::new(), omits_handler: true, ..packing.clone() };
    let mut files = gather_alone(base, weights, &of_base)?;
    files.retain(|name, _| !repository.hidden().contains(&name.as_str()));
    let own = gather_alone(&adapter, weights, packing)?;
    files.extend(own.into_iter().filter(|(name, _)| name != super::CONFIG));
    Ok(files)
}

fn gather_alone(
    repository: &Repository,
    weights: Option<&WeightFiles>,
    packing: &Packing,
) -> Result<Files> {
    let code = packing.code.as_deref().map(code_files).transpose()?;
    let Choice { kept, mut left_out, untrusted, classes } =
        choose(repository, weights, &packing.keep, packing.trusts_remote_code)?;
    if repository.commit().is_some() && !packing.trusts_remote_code {
        refuse_to_drop(repository, &untrusted, packing)?;
    }
    let is_dropped = |name: &str| match name.starts_with("code/") {
        true => packing.omits_handler || packing.code.is_some(),
        false => packing.omits_handler && HANDLERS.contains(&name),
    };
    let mut files = Files::new();
    add(repository, kept.into_iter().filter(|name| !is_dropped(name)), &mut files)?;
    files.extend(code.into_iter().flatten());
    left_out.retain(|name| !is_dropped(name));

    let text = |name: &str| text(repository, files.get(name).and_then(Option::as_deref), name);
    let sources = files.keys().chain(&left_out).filter(|name| name.ends_with(".py"));
    let (handlers, others): (Vec<_>, Vec<_>) =
        sources.partition(|name| python::is_handler(name, || text(name)));
    let has_handler = !handlers.is_empty() || files.keys().any(|name| name.starts_with("code/"));
    let needs = Needs::of(handlers.iter().copied().chain(&classes).collect(), others, text);
    let is_needed = |name: &&String| {
        handlers.contains(name)
            || needs.include(name)
            || (*name == "requirements.txt" && handlers.iter().any(|it| !it.contains('/')))
            || (has_handler && weights.is_none() && names::may_be_a_model(name))
    };
    let (needed, left_out): (Vec<_>, Vec<_>) = left_out.iter().partition(is_needed);
    let is_data = |name: &&String| name.starts_with("code/") && !name.ends_with(".py");
    let extras: Vec<_> = files.keys().filter(is_data).chain(needed.iter().copied()).collect();
    if !extras.is_empty() {
        tracing::info!("packed, since the model's Python may read them: {}", listing(&extras));
    }
    let advice = format!("left out, unless --keep names them: {}", listing(&left_out));
    match (left_out.is_empty(), has_handler) {
        (true, _) => {}
        (false, true) => tracing::warn!("{advice}; the handler cannot read those"),
        (false, false) => tracing::info!("{advice}"),
    }
    add(repository, needed.into_iter().cloned(), &mut files)?;
    Ok(files)
}

/// Each takes the place of any that the model has under its name.
pub fn add_adapters(adapters: &[(String, Repository)], files: &mut Files) -> Result<()> {
    for (name, adapter) in adapters {
        if name.split('/').any(|part| part.is_empty() || part.starts_with('.')) {
            let problem =
                format!("the adapter's name `{name}` cannot be a folder's; give it as NAME=PATH");
            return Err(Error::Usage(problem));
        }
        adapter.adapter()?.map(|files| files.open()).transpose()?;
        let folder = format!("adapters/{name}/");
        files.retain(|file, _| !file.starts_with(&folder));
        for file in adapter.account().files() {
            files.insert(format!("{folder}{file}"), adapter.file(&file)?);
        }
    }
    Ok(())
}

/// It takes the place of any that the model has.
pub fn add_draft(draft: &Repository, files: &mut Files) -> Result<()> {
    let folder = format!("{DRAFT_FOLDER}/");
    files.retain(|file, _| !file.starts_with(&folder));
    // Reading them shows which files they need.
    draft.tokenizer()?;
    draft.checkpoint()?.open()?;
    let WeightFiles { index, shards } = draft.weight_files()?;
    for file in draft.account().files().into_iter().chain(index).chain(shards) {
        files.insert(format!("{folder}{file}"), draft.file(&file)?);
    }
    Ok(())
}

/// A mirror may list more than it holds.
fn add(repository: &Repository, names: impl Iterator<Item = String>, to: &mut Files) -> Result<()> {
    for name in names {
        if repository.has(&name)? {
            let path = repository.folder().map(|folder| folder.join(&name));
            to.insert(name, path);
        }
    }
    Ok(())
}

/// A file's text, or nothing if it cannot be read. Without a `path`, it is read from the
/// repository.
pub fn text(repository: &Repository, path: Option<&Path>, name: &str) -> String {
    let reader: Option<Box<dyn Read>> = match path {
        Some(path) => std::fs::File::open(path).ok().map(|file| Box::new(file) as _),
        None => repository.stream(name).ok().flatten().map(|(_, reader)| reader),
    };
    let mut bytes = Vec::new();
    let _ = reader.map(|reader| reader.take(MAX_SOURCE_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Fails if a Hub model's handler is among its `untrusted` code, and nothing takes its place.
fn refuse_to_drop(repository: &Repository, untrusted: &[String], packing: &Packing) -> Result<()> {
    // It is not even fetched, so it is taken for what its name suggests.
    let is_handler = |name: &&String| HANDLERS.contains(&name.as_str());
    let is_wanted = packing.code.is_none() && !packing.omits_handler;
    if let Some(name) = untrusted.iter().filter(|_| is_wanted).find(is_handler) {
        let other_fix = ", or leave it out with --handler none";
        return Err(python::untrusted(repository, &format!("the handler {name}"), other_fix));
    }
    if !untrusted.is_empty() {
        let names = some_of(untrusted);
        tracing::warn!("code from the Hub is left out, without --trust-remote-code: {names}");
    }
    Ok(())
}

/// Each file at the root, and the first few of each folder.
fn listing(names: &[&String]) -> String {
    let top = |name: &'_ str| name.split('/').next().map(String::from);
    let mut groups = names.chunk_by(|one, next| top(one) == top(next)).map(some_of);
    let listed = groups.by_ref().take(MAX_LISTED).collect::<Vec<_>>().join(", ");
    match groups.count() {
        0 => listed,
        more => format!("{listed}, and {more} other files and folders"),
    }
}

fn code_files(code: &Path) -> Result<Files> {
    let item = |name: &str, path| (format!("code/{name}"), Some(path));
    if code.is_file() {
        return Ok([item("inference.py", code.into())].into());
    }
    let names = if code.is_dir() { store::files_below(code)? } else { Vec::new() };
    let is_usual = names.iter().any(|name| HANDLERS.contains(&&*format!("code/{name}")));
    if !is_usual && !names.iter().any(|name| !name.contains('/') && name.ends_with(".py")) {
        let problem = format!(
            "--code is {}, which is neither a file nor a folder with inference.py",
            code.display()
        );
        return Err(Error::Usage(format!("{problem}; give the handler's own folder")));
    } else if !is_usual {
        tracing::warn!("--code has no inference.py, so SAGEMAKER_PROGRAM must name the handler");
    }
    Ok(names.iter().map(|name| item(name, code.join(name))).collect())
}
