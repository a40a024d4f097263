//! What is written to one output: a model at its root, or several in folders beside their list.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use indicatif::HumanBytes;
use ir::Float;
use store::{MODELS_FILE, Progress};

use super::input::Watch;
use super::inputs::Inputs;
use super::sinks::{self, Entry, Fill, Sink};
use super::{Output, Package};
use crate::Result;

pub struct Bundle {
    name: String,
    /// The text of [`MODELS_FILE`].
    list: Option<String>,
    /// Each with its folder, which is empty or ends in `/`.
    packages: Vec<(String, Package)>,
    inputs: Inputs,
}

impl From<Package> for Bundle {
    fn from(package: Package) -> Self {
        let name = package.repository.name().to_owned();
        let inputs = package.inputs.clone();
        Self { name, list: None, packages: vec![(String::new(), package)], inputs }
    }
}

impl Bundle {
    /// `origin` is the path or the address on S3 that `list` was made from.
    pub fn of_several(
        origin: &str,
        list: String,
        packages: Vec<(String, Package)>,
    ) -> Result<Self> {
        let mut inputs = Inputs::default();
        match origin.starts_with("s3://") {
            true => inputs.add_s3(&origin.parse()?),
            false => inputs.add_root(Path::new(origin)),
        }
        packages.iter().for_each(|(_, package)| inputs.add_all(&package.inputs));
        Ok(Self { name: origin.into(), list: Some(list), packages, inputs })
    }

    /// Gives the bytes that were stored. If this fails or `stop` is set, nothing is left behind.
    /// An output that exists is an error without `replaces`, and one that is an input always is.
    pub fn write(
        &self,
        output: &Output,
        replaces: bool,
        threads: usize,
        stop: &AtomicBool,
    ) -> Result<u64> {
        output.check(&self.inputs, replaces)?;
        if !output.is_folder()
            && ![".tar.gz", ".tgz"].iter().any(|it| output.to_string().ends_with(it))
        {
            tracing::warn!(
                "{output} will be a .tar.gz, despite its name; end it with / for a folder"
            );
        }
        let packages = || self.packages.iter().map(|(_, package)| package);
        let bytes = packages().map(Package::bytes).sum();
        let growth = if packages().any(|it| it.dtype == Some(Float::Float32)) { 2 } else { 1 };
        let sink = sinks::open(output, replaces, growth * bytes, threads.max(1))?;
        let mut sink = Box::new(InFolder { sink, folder: "" });
        let progress = Progress::start("packing", &self.name, Some(bytes), true);
        let watch = Watch { progress: RefCell::new(progress), stop };
        // The list goes first, so that an archive's start shows that it has several models.
        if let Some(list) = &self.list {
            let bytes = list.len() as u64;
            let entry = Entry { name: MODELS_FILE, bytes, is_program: false, readers: 0o044 };
            sink.add(entry, &mut |output| Ok(output.write_all(list.as_bytes())?))?;
        }
        for (folder, package) in &self.packages {
            sink.folder = folder;
            package.add_to(&mut *sink, &watch)?;
        }
        watch.progress.borrow_mut().finish();
        let stored = sink.finish()?;
        tracing::info!("packed {} into {}", HumanBytes(bytes), HumanBytes(stored));
        Ok(stored)
    }
}

/// Puts each entry into a folder.
struct InFolder<'a> {
    sink: Box<dyn Sink>,
    folder: &'a str,
}

impl Sink for InFolder<'_> {
    fn add(&mut self, entry: Entry, fill: Fill) -> Result<()> {
        self.sink.add(Entry { name: &format!("{}{}", self.folder, entry.name), ..entry }, fill)
    }

    fn finish(self: Box<Self>) -> Result<u64> {
        self.sink.finish()
    }
}
