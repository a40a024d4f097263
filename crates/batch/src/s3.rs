//! The few things that a job does with S3, as blocking calls.

use std::io::{self, Read};
use std::sync::LazyLock;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, Error as Refusal, GetResult, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use tokio::runtime::{Builder, Runtime};

pub use object_store::UpdateVersion as Version;

use crate::aws;
use crate::error::{Error, Result};
use crate::input::{Found, MAX_FILES, Spool, is_wanted};

/// Downloads that are begun at once, so that many small objects do not each wait their turn.
const AHEAD: usize = 16;
/// The pieces of a job's output that are held at once while they are joined.
const PIECES_AHEAD: usize = 4;
/// S3 takes at most 10,000 parts, so this allows an output of 80 GB.
const PART_BYTES: usize = 8 << 20;
const USUAL_ATTEMPTS: usize = 11;

/// Its own, so that it can be used before and beside the job's.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).enable_all().build().expect("a thread can be started")
});

pub struct Bucket {
    name: String,
    store: AmazonS3,
}

impl Bucket {
    pub fn open(name: &str) -> Result<Self> {
        let attempts = std::env::var("AWS_MAX_ATTEMPTS").ok().and_then(|count| count.parse().ok());
        let max_retries = attempts.unwrap_or(USUAL_ATTEMPTS).saturating_sub(1);
        let retry = RetryConfig {
            max_retries,
            retry_timeout: Duration::from_secs(600),
            ..Default::default()
        };
        // A large object takes as long as it takes, but it must keep coming.
        let mut builder = (aws::builder()?.with_bucket_name(name).with_retry(retry))
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "1day")
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), "60s");
        if let Some(address) = aws::address("S3") {
            builder = builder.with_allow_http(true).with_endpoint(address);
        }
        let store = builder.build().map_err(|cause| Error::cannot("reach", "S3", cause))?;
        Ok(Self { name: name.into(), store })
    }

    /// Runs `work` on the object `key`. `verb` is for the message if that fails.
    fn call<T>(
        &self,
        verb: &str,
        key: &str,
        work: impl AsyncFnOnce(&Path) -> object_store::Result<T>,
    ) -> Result<T> {
        let result = RUNTIME.block_on(async { work(&Path::parse(key)?).await });
        result.map_err(|cause| Error::cannot(verb, format!("s3://{}/{key}", self.name), cause))
    }

    /// `None` if there is no such object.
    pub fn length(&self, key: &str) -> Result<Option<u64>> {
        self.call("read", key, async |path| {
            if_found(self.store.head(path).await.map(|meta| meta.size))
        })
    }

    /// A small object, if it exists.
    pub fn get(&self, key: &str) -> Result<Option<(Bytes, Version)>> {
        self.call("read", key, async |path| {
            let Some(found) = if_found(self.store.get(path).await)? else { return Ok(None) };
            let version = Version { e_tag: found.meta.e_tag.clone(), version: None };
            Ok(Some((found.bytes().await?, version)))
        })
    }

    pub fn read(&self, key: &str) -> Result<impl Read + use<>> {
        self.call("read", key, async |path| self.store.get(path).await.map(Download::new))
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.call("write", key, async |path| self.store.put(path, bytes.into()).await.map(drop))
    }

    /// Writes an object only if it is still `before`, or absent. `None` if it is not.
    pub fn replace(
        &self,
        key: &str,
        bytes: Vec<u8>,
        before: Option<Version>,
    ) -> Result<Option<Version>> {
        let mode = before.map_or(PutMode::Create, PutMode::Update);
        self.call("write", key, async |path| {
            match self.store.put_opts(path, bytes.into(), mode.into()).await {
                Err(Refusal::Precondition { .. } | Refusal::AlreadyExists { .. }) => Ok(None),
                put => Ok(Some(put?.into())),
            }
        })
    }

    /// Makes one object of several, if together they have this checksum. It appears whole or not
    /// at all.
    pub fn join(&self, pieces: impl Iterator<Item = String>, key: &str, crc32: u32) -> Result<()> {
        self.call("write", key, async |path| {
            let fetch = async |key: String| self.store.get(&Path::parse(key)?).await?.bytes().await;
            let mut pieces = stream::iter(pieces).map(fetch).buffered(PIECES_AHEAD);
            let mut upload = self.store.put_multipart(path).await?;
            let sending = async {
                let (mut part, mut checksum) = (Vec::new(), crc32fast::Hasher::new());
                while let Some(piece) = pieces.try_next().await? {
                    if part.len() >= PART_BYTES {
                        upload.put_part(std::mem::take(&mut part).into()).await?;
                    }
                    checksum.update(&piece);
                    part.extend_from_slice(&piece);
                }
                if checksum.finalize() != crc32 {
                    let source = "its pieces have changed since they were written".into();
                    return Err(Refusal::Generic { store: "S3", source });
                }
                upload.put_part(part.into()).await?;
                upload.complete().await.map(drop)
            };
            let sent = sending.await;
            if sent.is_err() {
                // The parts of an upload that is left open are charged for.
                let _ = upload.abort().await;
            }
            sent
        })
    }

    pub fn delete_folder(&self, key: &str) -> Result<()> {
        self.call("delete", key, async |path| {
            let paths = self.store.list(Some(path)).map_ok(|meta| meta.location).boxed();
            self.store.delete_stream(paths).try_for_each(async |_| Ok(())).await
        })
    }

    /// Copies an object here; or if there is none of that name, those below it.
    pub fn download(&self, key: &str) -> Result<Found> {
        let (spool, address) = (Spool::new()?, format!("s3://{}/{key}", self.name));
        if !key.is_empty() && !key.ends_with('/') && self.length(key)?.is_some() {
            return spool.add(address, self.read(key)?).map(Found::One);
        }
        let folder = key.trim_end_matches('/');
        let below = |path: &Path| path.as_ref()[folder.len()..].trim_start_matches('/').to_owned();
        let mut paths: Vec<Path> = self.call("list", folder, async |path| {
            // The console marks a folder with an empty object.
            let objects =
                self.store.list(Some(path)).try_filter(|meta| std::future::ready(meta.size > 0));
            objects.map_ok(|meta| meta.location).take(MAX_FILES + 1).try_collect().await
        })?;
        if !(1..=MAX_FILES).contains(&paths.len()) {
            let problem = format!("{address} must be an object, or a folder of 1 to {MAX_FILES}");
            return Err(Error::Failed(problem));
        }
        paths.retain(|path| is_wanted(&below(path)));
        paths.sort_by_key(below);

        let mut files = Vec::new();
        for group in paths.chunks(AHEAD) {
            let begin = group.iter().map(|path| self.store.get(path));
            let begun =
                self.call("read", folder, async |_| futures::future::try_join_all(begin).await)?;
            for (path, object) in group.iter().zip(begun) {
                files.push(spool.add(below(path), Download::new(object))?);
            }
        }
        Ok(Found::Folder(files))
    }
}

fn if_found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(Refusal::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// An object's bytes as they arrive.
struct Download {
    chunks: BoxStream<'static, object_store::Result<Bytes>>,
    chunk: Bytes,
}

impl Download {
    fn new(object: GetResult) -> Self {
        Self { chunks: object.into_stream().fuse().boxed(), chunk: Bytes::new() }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = RUNTIME.block_on(self.chunks.next()) else { return Ok(0) };
            self.chunk = chunk.map_err(io::Error::other)?;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
