//! What has been read of a model's files, and what was in them that nothing used.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The record of files read and of keys and tensors left unused. It is filled in by every reader of
/// one [`crate::Repository`].
#[derive(Default)]
pub struct Account(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    files: BTreeSet<String>,
    unused: BTreeMap<String, BTreeSet<String>>,
}

impl Account {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add_file(&self, file: &str) {
        self.entries().files.insert(file.into());
    }

    /// Every file that was asked for and found, in order.
    pub fn files(&self) -> Vec<String> {
        self.entries().files.iter().cloned().collect()
    }

    /// Records keys or tensors of `file` that are neither used nor known to change nothing.
    ///
    /// One that is known to change the answer does not belong here: its reader must refuse it.
    pub fn add_unused(&self, file: &str, names: impl IntoIterator<Item = impl Into<String>>) {
        for name in names {
            self.entries().unused.entry(file.into()).or_default().insert(name.into());
        }
    }

    /// A sentence, with no full stop, for each file that has something unused.
    pub fn unused(&self) -> Vec<String> {
        let describe = |(file, names): (&String, &BTreeSet<String>)| {
            let names = crate::some_of(names.iter().map(|name| format!("`{name:.80}`")));
            format!("nothing uses {names} in {file}")
        };
        self.entries().unused.iter().map(describe).collect()
    }
}
