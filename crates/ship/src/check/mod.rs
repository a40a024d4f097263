//! Everything that would stop a model from serving, in the words of the readers that would refuse
//! it.

mod python;

use std::fmt;
use std::path::Path;

use serde::Serialize;
use store::{Checkpoint, Depth, Repository, Source};

/// Batch transform's disk, which holds the model unpacked.
const TRANSFORM_DISK_BYTES: u64 = 30_000_000_000;
/// How many faulty tensors are listed. Another model's weights would lack every one.
const TENSORS_SHOWN: usize = 3;
const COPY_AGAIN: &str = "download or copy the file again";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The part of the model that it is about, such as `weights`.
    pub about: &'static str,
    pub message: String,
    pub fix: Option<String>,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The findings that would stop the model from serving.
    pub problems: Vec<Finding>,
    pub notes: Vec<Finding>,
    /// The model is to be served on this machine, so it matters what Python is installed.
    #[serde(skip)]
    pub is_for_here: bool,
}

impl Report {
    /// Records a problem. Our errors give their fix after a semicolon. `usual_fix` is for one that
    /// does not.
    pub fn problem(&mut self, about: &'static str, error: impl fmt::Display, usual_fix: &str) {
        let error = error.to_string();
        let (message, fix) = error.rsplit_once("; ").unwrap_or((&error, usual_fix));
        // Two readers may meet the same file.
        if self.problems.iter().all(|known| known.message != message) {
            self.problems.push(Finding { about, message: message.into(), fix: Some(fix.into()) });
        }
    }

    pub fn note(&mut self, about: &'static str, message: impl Into<String>, fix: Option<&str>) {
        self.notes.push(Finding { about, message: message.into(), fix: fix.map(String::from) });
    }

    /// Returns the value of a result, or records its error as a problem.
    pub fn expect<T>(
        &mut self,
        about: &'static str,
        result: Result<T, impl fmt::Display>,
        usual_fix: &str,
    ) -> Option<T> {
        result.map_err(|error| self.problem(about, error, usual_fix)).ok()
    }

    /// Reads the model once, as a stream, keeping all but its tensors. `None` if nothing more can
    /// be said of it. It may have no `config.json`.
    pub fn open(&mut self, source: &Source) -> Option<Repository> {
        let mut flaws = Vec::new();
        let repository = Repository::inspect(Depth::Outline, source, &mut flaws);
        flaws.iter().for_each(|flaw| self.problem("packing", flaw, ""));
        let repository = self.expect("files", repository, "mend the file, or copy it again")?;
        match repository.parts() {
            Some((adapter, base)) => [&adapter, base].into_iter().for_each(|it| self.files(it)),
            None => self.files(&repository),
        }
        Some(repository)
    }

    /// Of those files that `pack` would keep, none may be a pointer or a dead link.
    fn files(&mut self, repository: &Repository) {
        let Some(folder) = repository.folder() else { return };
        let weights = repository.weight_files().ok();
        let choice = crate::pack::choose(repository, weights.as_ref(), &[], true);
        let Some(choice) = self.expect("files", choice, "make it readable") else { return };
        for name in &choice.kept {
            let path = self.expect("files", repository.file(name), COPY_AGAIN).flatten();
            self.pointers(path.as_deref());
        }
        let shards = weights.iter().flat_map(|weights| &weights.shards);
        let links =
            choice.kept.iter().chain(shards.clone()).filter(|it| folder.join(it).is_symlink());
        let links = store::some_of(links);
        if !links.is_empty() {
            let message =
                format!("some files are links, which SageMaker refuses in an archive: {links}");
            self.note("files", message, Some("`plimsoll pack` stores the files themselves"));
        }
        let size = |name| folder.join(name).metadata().map_or(0, |file| file.len());
        let bytes: u64 = choice.kept.iter().chain(&choice.left_out).chain(shards).map(size).sum();
        if bytes > TRANSFORM_DISK_BYTES {
            let size = indicatif::DecimalBytes(bytes);
            let message = format!("its files take {size}, and batch transform's disk is 30 GB");
            self.note(
                "files",
                message,
                Some("`plimsoll pack --dtype bfloat16` halves float32 weights"),
            );
        }
    }

    pub(crate) fn pointers<'a>(&mut self, paths: impl IntoIterator<Item = &'a Path>) {
        for pointer in paths.into_iter().filter_map(store::Error::pointer) {
            self.problem("files", pointer, "");
        }
    }

    /// Whether every one of these files can be read. Each that cannot is a problem.
    pub(crate) fn shards<'a>(
        &mut self,
        repository: &Repository,
        names: impl IntoIterator<Item = &'a String>,
    ) -> bool {
        let base = repository.base();
        let open = |name: &String| Checkpoint::new(base.file(name)?.into_iter().collect())?.open();
        let failed = names
            .into_iter()
            .filter(|name| self.expect("weights", open(name), COPY_AGAIN).is_none());
        failed.count() == 0
    }

    /// Whether every file of the weights is there, and can be read.
    pub fn weights(&mut self, repository: &Repository) -> bool {
        let fix = "copy every file of the weights beside config.json";
        let files = self.expect("weights", repository.weight_files(), fix);
        files.is_some_and(|files| self.shards(repository, &files.shards))
    }

    /// The first few faults in a checkpoint's tensors, and a count of the rest.
    pub fn tensors(&mut self, faults: Vec<store::Error>) {
        let fix = "check that these weights belong with this config.json";
        faults.iter().take(TENSORS_SHOWN).for_each(|fault| self.problem("tensors", fault, fix));
        if let more @ 1.. = faults.len().saturating_sub(TENSORS_SHOWN) {
            self.problem("tensors", format!("{more} more tensors are absent or unusable"), fix);
        }
    }

    /// Puts the model's own name in place of its outline's.
    pub fn rename(&mut self, repository: &Repository) {
        for finding in self.problems.iter_mut().chain(&mut self.notes) {
            finding.message = repository.rename_in(&finding.message);
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Names come from the archive, and must not steer a terminal.
        let plain = |text: &str| text.replace(char::is_control, " ");
        for (kind, findings) in [("problem", &self.problems), ("note", &self.notes)] {
            for Finding { message, fix, .. } in findings {
                writeln!(f, "{kind}: {}", plain(message))?;
                fix.iter().try_for_each(|fix| writeln!(f, "  fix: {}", plain(fix)))?;
            }
        }
        Ok(())
    }
}
