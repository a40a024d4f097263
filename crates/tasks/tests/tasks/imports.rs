//! No module of the front imports one that imports it, directly or through others.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::in_project;

const FRONT: [&str; 6] = ["engine", "tasks", "wire", "handler", "server", "batch"];

/// A module's path below its crate, such as `["text", "stop"]`.
type Module = Vec<String>;

/// Each file's code, without comments and unit tests.
fn modules(name: &str) -> BTreeMap<Module, String> {
    let folder = in_project(&format!("crates/{name}/src"));
    let read = |file: String| {
        let path = file.strip_suffix(".rs").filter(|path| !path.ends_with("tests"))?;
        let module = path.split('/').filter(|part| !["mod", "lib"].contains(part));
        let text = std::fs::read_to_string(folder.join(&file)).unwrap();
        let code =
            text.split("mod tests {").next()?.lines().filter(|it| !it.trim().starts_with("//"));
        Some((module.map(String::from).collect(), code.collect::<Vec<_>>().join(" ")))
    };
    store::files_below(&folder).unwrap().into_iter().filter_map(read).collect()
}

/// Every path with a `::` in it, those of `a::{b, c::d}` included.
fn paths(code: &str) -> Vec<Vec<String>> {
    let spaced =
        code.replace("::", " § ").replace('{', " { ").replace('}', " } ").replace(',', " , ");
    let words = spaced.split(|it: char| !(it.is_alphanumeric() || "_§{},".contains(it)));
    let mut found = Vec::new();
    let mut prefixes: Vec<Vec<String>> = Vec::new();
    let mut path: Vec<String> = Vec::new();
    let mut goes_on = false;
    for word in words.filter(|word| !word.is_empty()) {
        match (word, std::mem::replace(&mut goes_on, word == "§")) {
            ("§", _) => {}
            ("{", true) => prefixes.push(std::mem::take(&mut path)),
            (_, true) => path.push(word.to_owned()),
            _ => {
                let is_name = path.last().is_some_and(|last| !"{},".contains(last));
                found.extend((path.len() > 1 && is_name).then(|| path.clone()));
                if word == "}" {
                    prefixes.pop();
                }
                path = prefixes.last().cloned().unwrap_or_default();
                path.push(word.to_owned());
            }
        }
    }
    found.push(path);
    found
}

/// The module that defines what `path` names in `from`, following any `pub use`.
fn owner(all: &BTreeMap<Module, String>, from: &Module, path: &[String]) -> Option<Module> {
    let mut at = from.clone();
    for (index, part) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(part)].concat();
        match part.as_str() {
            "crate" => at.clear(),
            "super" => drop(at.pop()),
            "self" => {}
            _ if all.contains_key(&child) => at = child,
            _ if index == 0 => return None,
            _ => {
                let exports = all[&at]
                    .split("pub use ")
                    .skip(1)
                    .flat_map(|it| paths(it.split(';').next().unwrap()));
                let export = exports.into_iter().find(|export| export.last() == Some(part));
                return export.map_or(Some(at.clone()), |export| owner(all, &at, &export));
            }
        }
    }
    Some(at)
}

/// The modules that are in a circle of imports, or import one, each with what it imports.
fn circles(all: &BTreeMap<Module, String>) -> BTreeMap<&Module, BTreeSet<Module>> {
    let imports = |(module, code): (_, &String)| {
        let owners = paths(code).into_iter().filter_map(|path| owner(all, module, &path));
        (module, owners.filter(|owner| owner != module).collect())
    };
    let mut left: BTreeMap<_, BTreeSet<_>> = all.iter().map(imports).collect();
    while let Some(leaf) = left.iter().find(|(_, imports)| imports.is_empty()).map(|it| *it.0) {
        left.remove(leaf);
        left.values_mut().for_each(|imports| _ = imports.remove(leaf));
    }
    left
}

#[test]
fn imports_run_in_one_direction() {
    for name in FRONT {
        let mut all = modules(name);
        if name == "engine" {
            all.iter_mut()
                .filter(|it| it.0.first().is_none_or(|top| top != "client"))
                .for_each(|it| it.1.clear());
        }
        assert!(all.len() > 5);
        assert_eq!(circles(&all), BTreeMap::new(), "in {name}");
    }
}

#[test]
fn a_circle_is_found_behind_an_export() {
    let files = [
        ("", "pub use a::{A, B};"),
        ("a", "use crate::{b::C, c};"),
        ("b", "fn f(_: crate::B) {}"),
        ("c", ""),
    ];
    let module = |name: &str| name.split_terminator('/').map(String::from).collect();
    let all = BTreeMap::from(files.map(|(name, code)| (module(name), code.to_owned())));
    assert_eq!(circles(&all).len(), 3);
}
