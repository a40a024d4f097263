//! An archive's links, which end up as further names of its files.

use std::collections::BTreeMap;

use super::archive::PACK;
use super::target::Target;
use crate::error::{Flaw, Result, some_of};

const MAX_LINK_BYTES: usize = 1024;
/// Linux's limit. A longer chain of links counts as a circle.
const MAX_HOPS: usize = 40;

/// As when tar extracts them, a hard link gets the file that its original is at that point of the
/// archive, and a symbolic link the one that it is at the end.
#[derive(Default)]
pub struct Links {
    /// Each symbolic link's name, and the path that it points to.
    symbolic: BTreeMap<String, String>,
    dead: Vec<String>,
}

impl Links {
    /// Forgets a link whose name a later entry takes.
    pub fn forget(&mut self, name: &str) {
        self.symbolic.remove(name);
    }

    pub fn add_symbolic(&mut self, name: &str, text: &str, target: &Target) -> Result<()> {
        target.remove(name)?;
        match name.len().max(text.len()) > MAX_LINK_BYTES {
            true => self.add_dead(name),
            false => drop(self.symbolic.insert(name.into(), text.into())),
        }
        Ok(())
    }

    /// Adds a hard link. `original` is a path from the archive's root.
    pub fn add_hard(&mut self, name: &str, original: &str, target: &Target) -> Result<()> {
        if let Some(text) = self.symbolic.get(original).cloned() {
            return self.add_symbolic(name, &text, target);
        }
        self.forget(name);
        if !target.link(name, original)? {
            self.add_dead(name);
        }
        Ok(())
    }

    fn add_dead(&mut self, name: &str) {
        self.dead.push(name[..name.floor_char_boundary(MAX_LINK_BYTES)].into());
    }

    /// Gives each symbolic link's name to the archive's own file, if that is what it leads to.
    pub fn resolve(mut self, target: &Target, flaws: &mut Vec<Flaw>) -> Result<()> {
        let mut alive = Vec::new();
        for name in self.symbolic.keys() {
            match self.follow(name) {
                Some(original) if target.link(name, &original)? => alive.push(name),
                _ => self.dead.push(name.clone()),
            }
        }
        let model = target.model;
        let fix = format!("{PACK} or `tar -h`, which store the files themselves");
        if !self.dead.is_empty() {
            let problem = format!("{model} has links in place of files: {}", some_of(&self.dead));
            flaws.push(Flaw::fatal(problem, &fix));
        }
        if !alive.is_empty() {
            let links = some_of(alive);
            let problem = format!("{model} has symbolic links, which SageMaker refuses: {links}");
            flaws.push(Flaw::tolerated(problem, &fix));
        }
        Ok(())
    }

    /// The name at the end of a chain of links, unless that leads out of the archive or in a circle.
    fn follow(&self, name: &str) -> Option<String> {
        let mut name = name.to_owned();
        for _ in 0..=MAX_HOPS {
            let Some(text) = self.symbolic.get(&name) else { return Some(name) };
            if text.starts_with('/') {
                return None;
            }
            let mut parts: Vec<_> = name.split('/').collect();
            parts.pop();
            for part in text.split('/').filter(|part| !matches!(*part, "" | ".")) {
                match part {
                    ".." => _ = parts.pop()?,
                    _ => parts.push(part),
                }
            }
            name = parts.join("/");
        }
        None
    }
}
