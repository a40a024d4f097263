//! One S3 bucket.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, CredentialProvider, Error as Refusal, GetOptions, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, RetryConfig,
};

pub use object_store::UpdateVersion as Version;

use crate::{Download, Error, Result, Upload, config, wait};

const USUAL_ATTEMPTS: usize = 11;

#[derive(Clone)]
pub struct Bucket {
    name: String,
    store: AmazonS3,
}

#[derive(Clone, Debug)]
pub struct Object {
    /// The object's key. That of a folder's marker lacks its final `/`.
    pub key: String,
    pub bytes: u64,
    /// The ETag, which changes when the object does.
    pub tag: String,
}

impl From<ObjectMeta> for Object {
    fn from(meta: ObjectMeta) -> Self {
        let tag = meta.e_tag.unwrap_or_else(|| meta.last_modified.to_string());
        Self { key: meta.location.into(), bytes: meta.size, tag }
    }
}

impl Bucket {
    /// Finds credentials for a bucket, without sending it a request.
    pub fn open(name: &str) -> Result<Self> {
        config::credentials()?;
        let max_retries = config::max_retries(USUAL_ATTEMPTS);
        let retry_timeout = Duration::from_secs(600);
        // A large object takes as long as it takes, but it must keep coming.
        let mut builder = (AmazonS3Builder::from_env().with_bucket_name(name))
            .with_credentials(Arc::new(Chain))
            .with_retry(RetryConfig { max_retries, retry_timeout, ..Default::default() })
            .with_config(Key::Client(ClientConfigKey::Timeout), "1day")
            .with_config(Key::Client(ClientConfigKey::ReadTimeout), "60s");
        let region = config::region().unwrap_or("us-east-1".into());
        if let Some(address) = config::address("S3") {
            builder = builder.with_allow_http(true).with_endpoint(address);
        } else if region.starts_with("cn-") {
            // object_store knows only the usual domain.
            let domain = config::domain(&region);
            builder = builder.with_endpoint(format!("https://s3.{region}.{domain}"));
        }
        let store = builder.with_region(region).build();
        Ok(Self { name: name.into(), store: store.map_err(|cause| failed("reach", "S3", &cause))? })
    }

    pub fn url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.name)
    }

    /// Runs `work` on the object `key`. `verb` is for the message if that fails.
    fn call<T>(
        &self,
        verb: &str,
        key: &str,
        work: impl AsyncFnOnce(&Path) -> object_store::Result<T>,
    ) -> Result<T> {
        wait(async { work(&Path::parse(key)?).await })
            .map_err(|cause| failed(verb, &self.url(key), &cause))
    }

    /// An object's size and ETag, or `None` if it does not exist.
    pub fn head(&self, key: &str) -> Result<Option<Object>> {
        self.call("read", key, async |path| if_found(self.store.head(path).await.map(Object::from)))
    }

    /// The objects below a folder, in order. It stops at `most + 1`, so that the caller can tell
    /// there are too many.
    pub fn list(&self, folder: &str, most: usize) -> Result<Vec<Object>> {
        self.call("list", folder, async |path| {
            self.store.list(Some(path)).map_ok(Object::from).take(most + 1).try_collect().await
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

    pub fn read(&self, key: &str) -> Result<Download> {
        self.call("read", key, async |path| self.store.get(path).await.map(Download::new))
    }

    /// Downloads a range of an object's bytes, which must not be empty.
    pub fn read_range(&self, key: &str, range: Range<u64>) -> Result<Download> {
        let options = GetOptions { range: Some(range.into()), ..Default::default() };
        self.call("read", key, async |path| {
            self.store.get_opts(path, options).await.map(Download::new)
        })
    }

    /// Begins several downloads at once, so that small objects do not each wait their turn.
    pub fn read_all(&self, keys: &[String]) -> Result<Vec<Download>> {
        wait(future::try_join_all(keys.iter().map(async |key| {
            let begun = async { self.store.get(&Path::parse(key)?).await }.await;
            begun.map(Download::new).map_err(|cause| failed("read", &self.url(key), &cause))
        })))
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.call("write", key, async |path| self.store.put(path, bytes.into()).await.map(drop))
    }

    /// A conditional write: it succeeds only if the object is still at version `before`, or for no
    /// version is absent. Otherwise it returns `None`.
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

    /// Begins a multipart upload. `expected_bytes` sets the size of the parts, and may be 0 for an
    /// object below 80 GB.
    pub fn upload(&self, key: &str, expected_bytes: u64) -> Result<Upload> {
        let upload = self.call("write", key, async |path| self.store.put_multipart(path).await)?;
        Ok(Upload::new(self.url(key), upload, expected_bytes))
    }

    /// Deletes an object. It is no error if the object does not exist.
    pub fn delete(&self, key: &str) -> Result<()> {
        self.call("delete", key, async |path| if_found(self.store.delete(path).await).map(drop))
    }

    pub fn delete_folder(&self, key: &str) -> Result<()> {
        self.call("delete", key, async |path| {
            let paths = self.store.list(Some(path)).map_ok(|meta| meta.location).boxed();
            self.store.delete_stream(paths).try_for_each(async |_| Ok(())).await
        })
    }
}

fn if_found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(Refusal::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn failed(verb: &str, url: &str, cause: &Refusal) -> Error {
    let text = cause.to_string();
    let problem = match cause {
        _ if text.contains("NoSuchBucket") => "there is no such bucket".into(),
        _ if text.contains("redirect without LOCATION") => {
            "the bucket is in another region; set AWS_REGION to that one".into()
        }
        _ => text,
    };
    Error(format!("cannot {verb} {url}: {problem}"))
}

/// The standard chain, as object_store asks for it.
#[derive(Debug)]
struct Chain;

#[async_trait::async_trait]
impl CredentialProvider for Chain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let found = config::credentials_async().await;
        let found =
            found.map_err(|cause| Refusal::Generic { store: "S3", source: cause.into() })?;
        Ok(Arc::new(AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(String::from),
        }))
    }
}
