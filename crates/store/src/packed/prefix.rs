//! The objects below an S3 prefix: SageMaker's uncompressed layout.

use aws::{Bucket, Object, Url};

use super::target::{Fault, Target, tidy};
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
    let (markers, files): (Vec<_>, Vec<_>) =
        objects.iter().partition(|object| object.bytes == 0 && object.key.ends_with('/'));
    // `a//b` becomes `a/b`, as it does when `aws s3 sync` copies it.
    let name = |object: &Object| tidy(&object.key.as_bytes()[folder.key.len()..]);
    if !markers.is_empty() {
        let markers = some_of(markers.iter().map(|marker| bucket.url(&marker.key)));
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
        let reader = progress.watch(bucket.read_unchanged(object)?);
        target.write(&name, object.bytes, 0o644, reader).map_err(|fault| match fault {
            Fault::Target(error) => error,
            Fault::Source(error) => {
                Error::Model(format!("cannot read {}: {error}", bucket.url(&object.key)))
            }
        })?;
    }
    Ok(())
}
