//! What packing reads. It must not write there, nor be led from there to other files.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use aws::Url;

use super::Output;
use crate::{Error, Result};

/// huggingface_hub puts this among the blobs that the models of one cache share.
const SHARED_BLOBS: &str = ".huggingface-shared-blobs";

/// The inputs of a pack. Each is kept as its address: a path without links, or for S3,
/// `s3:/BUCKET/KEY`.
#[derive(Clone, Default)]
pub struct Inputs {
    /// The folders, archives and prefixes that were given, and the folders that stand for them.
    roots: Vec<PathBuf>,
    files: Vec<PathBuf>,
}

impl Inputs {
    pub fn add_root(&mut self, path: &Path) {
        self.roots.push(address(path));
    }

    pub fn add_s3(&mut self, url: &Url) {
        self.roots.push(s3_address(url));
    }

    pub fn add_all(&mut self, other: &Self) {
        self.roots.extend_from_slice(&other.roots);
        self.files.extend_from_slice(&other.files);
    }

    /// Fails if links lead from `path` out of the roots, other than into the Hub's cache.
    pub fn add_file(&mut self, name: &str, path: &Path) -> Result<()> {
        let file = address(path);
        if !self.roots.iter().any(|root| file.starts_with(root)) && !is_in_hub_cache(&file) {
            return Err(Error::Failed(format!(
                "{name} is a link that leads out of its folder, to {}; if that file is meant to be \
                 shipped, put a copy or a hard link in its place",
                file.display()
            )));
        }
        self.files.push(file);
        Ok(())
    }

    /// Fails if writing `output` would change one of them. `is_taken` says that it exists.
    pub fn protect_from(&self, output: &Output, is_taken: bool) -> Result<()> {
        let places = match output {
            Output::S3(url) => vec![s3_address(url)],
            // If it is a link: where that is, and where it leads.
            Output::Path(path) => {
                let own = path.parent().zip(path.file_name());
                let own =
                    own.map(|(folder, name)| address(&Path::new(".").join(folder)).join(name));
                own.into_iter().chain([address(path)]).collect()
            }
        };
        for place in &places {
            let is_hit = |input: &&PathBuf| input.starts_with(place) || is_same_file(input, place);
            // A model may have packed copies of itself beside its files, but nothing in their place.
            let is_copy = match output.is_folder() {
                true => !is_taken,
                false => store::is_archive_name(&place.to_string_lossy()),
            };
            let around = self.roots.iter().find(|root| place.starts_with(root) && !is_copy);
            if let Some(input) = self.roots.iter().chain(&self.files).find(is_hit).or(around) {
                let input = input.to_string_lossy().replacen("s3:/", "s3://", 1);
                return Err(Error::Usage(format!(
                    "--output is {output}, which would write over the input {input}; give another \
                     --output"
                )));
            }
        }
        Ok(())
    }
}

/// Where a path leads, though its end need not exist.
pub fn address(path: &Path) -> PathBuf {
    let mut address = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or(path.into()).components() {
        match part {
            Component::ParentDir => _ = address.pop(),
            _ => address.push(part),
        }
        address = address.canonicalize().unwrap_or(address);
    }
    address
}

fn s3_address(url: &Url) -> PathBuf {
    format!("s3:/{}/{}", url.bucket, url.key.trim_matches('/')).into()
}

/// Whether two paths are one file. That is true of hard links, and of one folder that is mounted
/// twice.
fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    one.is_absolute() && identity(one).is_some_and(|it| Some(it) == identity(other))
}

fn is_in_hub_cache(file: &Path) -> bool {
    let is_models = |folder: &Path| {
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
    };
    file.ancestors().any(|folder| {
        let is_store = folder.ends_with("blobs") || folder.ends_with("snapshots");
        is_store && (folder.parent().is_some_and(is_models) || folder.join(SHARED_BLOBS).is_file())
    })
}
