//! Input on S3, which is copied here first.

use aws::Bucket;

use super::file::{Found, MAX_FILES, Spool, Wanted, keep_input};
use crate::error::{Error, Result};

/// How many downloads are begun at once.
const AHEAD: usize = 16;

/// Copies an object; or if there is none of that name, those below it.
pub fn download(bucket: &Bucket, key: &str, wanted: Wanted) -> Result<Found> {
    let spool = Spool::new()?;
    let address = bucket.url(key);
    if !key.is_empty() && !key.ends_with('/') && bucket.head(key)?.is_some() {
        return spool.add(address, bucket.read(key)?).map(Found::One);
    }
    let folder = key.strip_suffix('/').unwrap_or(key);
    let below = |key: &str| key[folder.len()..].trim_start_matches('/').to_owned();
    let objects = bucket.list(key, MAX_FILES)?;
    let is_too_many = objects.len() > MAX_FILES;
    // The console marks a folder with an empty object.
    let objects = objects.into_iter().filter(|object| object.bytes > 0);
    let mut keys: Vec<_> = objects.map(|object| object.key).collect();
    if keys.is_empty() || is_too_many {
        let problem = format!("{address} must be an object, or a folder of 1 to {MAX_FILES}");
        return Err(Error::Failed(problem));
    }
    keep_input(&mut keys, wanted, |key| below(key));
    keys.sort();

    let mut files = Vec::new();
    for group in keys.chunks(AHEAD) {
        for (key, object) in group.iter().zip(bucket.read_all(group)?) {
            files.push(spool.add(below(key), object)?);
        }
    }
    Ok(Found::Folder(files))
}
