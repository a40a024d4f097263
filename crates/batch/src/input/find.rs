//! Finds the input's files: on disk, on S3, or on standard input.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::file::{Found, InputFile, MAX_FILES, Spool, Wanted, is_hidden, keep_input, on_disk};
use crate::error::{Error, Result};
use crate::location::Location;

/// Deeper than this, a link must be leading in a circle.
const MAX_DEPTH: usize = 32;

pub fn find(location: &Location, wanted: Wanted) -> Result<Found> {
    let path = match location {
        Location::Path(path) => path,
        Location::S3 { bucket, key } => {
            return super::s3::download(&aws::Bucket::open(bucket)?, key, wanted);
        }
        Location::Standard => {
            return Spool::new()?.add("standard input".into(), io::stdin().lock()).map(Found::One);
        }
    };
    let cannot = |cause| Error::cannot("read", location, cause);
    if !path.exists() && location.to_string().contains(['*', '?']) {
        let fix = "give the folder, and all of its files are read";
        return Err(Error::Usage(format!("--input {location} is a pattern, not a file; {fix}")));
    }
    let metadata = path.metadata().map_err(cannot)?;
    if metadata.is_dir() {
        let mut files = Vec::new();
        walk(path, Path::new(""), &mut files)?;
        keep_input(&mut files, wanted, |file| file.name.clone());
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Found::Folder(files))
    } else if metadata.is_file() {
        Ok(Found::One(on_disk(location.to_string(), path.clone(), &metadata)))
    } else {
        Spool::new()?.add(location.to_string(), File::open(path).map_err(cannot)?).map(Found::One)
    }
}

pub fn find_file(location: &Location) -> Result<InputFile> {
    match find(location, Wanted::Records)? {
        Found::One(file) => Ok(file),
        Found::Folder(_) => Err(Error::Failed(format!("{location} is not a file"))),
    }
}

fn walk(root: &Path, below: &Path, files: &mut Vec<InputFile>) -> Result<()> {
    let cannot = |path: &Path, cause| Error::cannot("read", path.display(), cause);
    let folder = root.join(below);
    for entry in fs::read_dir(&folder).map_err(|cause| cannot(&folder, cause))? {
        let below = below.join(entry?.file_name());
        let name = below.to_string_lossy().into_owned();
        let path = root.join(&below);
        if is_hidden(&name) {
            continue;
        }
        if files.len() == MAX_FILES || below.components().count() > MAX_DEPTH {
            let limits = format!("at most {MAX_FILES} files, {MAX_DEPTH} folders deep");
            return Err(Error::Failed(format!("{} must hold {limits}", root.display())));
        }
        let metadata = path.metadata().map_err(|cause| cannot(&path, cause))?;
        if metadata.is_dir() {
            walk(root, &below, files)?;
        } else if metadata.is_file() {
            files.push(on_disk(name, path, &metadata));
        }
    }
    Ok(())
}
