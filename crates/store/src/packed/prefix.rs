//! The objects below an S3 prefix: SageMaker's uncompressed layout.

use std::collections::HashSet;

use aws::{Bucket, Object, Url};

use super::target::{Fault, Target};
use crate::Progress;
use crate::error::{Error, Flaw, Result, some_of};

pub fn download(
    bucket: &Bucket,
    folder: &Url,
    objects: &[Object],
    target: &mut Target,
    progress: &mut Progress,
    flaws: &mut Vec<Flaw>,
) -> Result<()> {
    let name = |object: &Object| object.key.get(folder.key.len()..).unwrap_or("").to_owned();
    let mut folders = HashSet::from([String::new()]);
    for name in objects.iter().map(name) {
        folders.extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()));
    }
    let (markers, files): (Vec<_>, Vec<_>) =
        objects.iter().partition(|object| object.bytes == 0 && folders.contains(&name(object)));
    if !markers.is_empty() {
        let markers = some_of(markers.iter().map(|marker| bucket.url(&marker.key) + "/"));
        flaws.push(Flaw::tolerated(
            format!("SageMaker refuses the empty objects that mark folders: {markers}"),
            "delete them, or copy the model with `plimsoll pack --output s3://BUCKET/FOLDER/`",
        ));
    }
    for object in &files {
        target.admit(&name(object), object.bytes)?;
    }
    for object in files {
        let name = name(object);
        if target.has_enough_before(&name) {
            continue;
        }
        let reader = progress.watch(bucket.read(&object.key)?);
        target.write(&name, object.bytes, 0o644, reader).map_err(|fault| match fault {
            Fault::Target(error) => error,
            Fault::Source(error) => {
                Error::Model(format!("cannot read {}: {error}", bucket.url(&object.key)))
            }
        })?;
    }
    Ok(())
}
