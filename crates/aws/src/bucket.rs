//! One S3 bucket. A key is taken as it is, whatever slashes it has.

use std::sync::Arc;

use bytes::Bytes;
use futures::{TryStreamExt, future, stream};
use percent_encoding::percent_decode_str;
use reqwest::Method;
use serde::Deserialize;

use crate::s3::{self, Fault, Request, S3};
use crate::{Download, Result, Upload, wait};

const DELETIONS_AT_ONCE: usize = 32;

#[derive(Clone)]
pub struct Bucket(Arc<S3>);

#[derive(Clone, Debug, Deserialize)]
pub struct Object {
    #[serde(rename = "Key")]
    pub key: String,
    #[serde(rename = "Size")]
    pub bytes: u64,
    /// The ETag, which changes when the object does.
    #[serde(rename = "ETag", default)]
    pub tag: String,
}

/// What an object held when it was read or written.
#[derive(Clone, Debug)]
pub struct Version(String);

/// A page of a listing.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    contents: Vec<Object>,
    encoding_type: Option<String>,
    next_continuation_token: Option<String>,
}

impl Bucket {
    /// Finds credentials for a bucket, without sending it a request.
    pub fn open(name: &str) -> Result<Self> {
        S3::new(name).map(Arc::new).map(Self)
    }

    pub fn url(&self, key: &str) -> String {
        self.0.url(key)
    }

    /// Waits for `work` on the object `key`. `verb` is for the message if that fails.
    fn call<T>(
        &self,
        verb: &str,
        key: &str,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T> {
        wait(work).map_err(|fault| self.0.failed(verb, key, &fault))
    }

    /// An object's size and ETag, or `None` if it does not exist.
    pub fn head(&self, key: &str) -> Result<Option<Object>> {
        self.call("read", key, async {
            let found = if_found(self.0.send(&Request::new(Method::HEAD, key)).await)?;
            let Some(response) = found else { return Ok(None) };
            let bytes = s3::header(&response, "content-length").and_then(|it| it.parse().ok());
            let bytes = bytes.ok_or_else(|| Fault::malformed("it has no length"))?;
            Ok(Some(Object { key: key.into(), bytes, tag: s3::tag(&response)? }))
        })
    }

    /// The objects below a folder, in order. It stops at `most + 1`, so that the caller can tell
    /// there are too many.
    pub fn list(&self, folder: &str, most: usize) -> Result<Vec<Object>> {
        let slash = if folder.is_empty() || folder.ends_with('/') { "" } else { "/" };
        self.list_prefix(&format!("{folder}{slash}"), most)
    }

    /// The same for the objects whose keys begin with `prefix`, which need not be a folder.
    pub fn list_prefix(&self, prefix: &str, most: usize) -> Result<Vec<Object>> {
        self.call("list", prefix, async {
            let mut objects = Vec::new();
            let mut token = None;
            while objects.len() <= most {
                let page = self.page(prefix, token.as_deref()).await?;
                objects.extend(page.contents);
                token = page.next_continuation_token;
                if token.is_none() {
                    break;
                }
            }
            objects.truncate(most.saturating_add(1));
            Ok(objects)
        })
    }

    async fn page(&self, prefix: &str, token: Option<&str>) -> Result<Page, Fault> {
        // XML cannot hold every character that a key can.
        let mut query = vec![("list-type", "2"), ("encoding-type", "url"), ("prefix", prefix)];
        query.extend(token.map(|token| ("continuation-token", token)));
        let request = Request { query: &query, ..Request::new(Method::GET, "") };
        let mut page: Page = self.0.ask(&request).await?;
        page.next_continuation_token.take_if(|token| token.is_empty());
        for object in &mut page.contents {
            if page.encoding_type.as_deref() == Some("url") {
                let spaced = object.key.replace('+', " ");
                object.key = percent_decode_str(&spaced).decode_utf8_lossy().into();
            }
            if !object.key.starts_with(prefix) {
                return Err(Fault::malformed(format!("it lists {:?}", object.key)));
            }
        }
        Ok(page)
    }

    /// A small object, if it exists.
    pub fn get(&self, key: &str) -> Result<Option<(Bytes, Version)>> {
        self.call("read", key, async {
            let found = if_found(Download::begin(&self.0, key).await)?;
            let Some(mut download) = found else { return Ok(None) };
            let mut bytes = Vec::new();
            while let Some(chunk) = download.next().await? {
                bytes.extend_from_slice(&chunk);
            }
            Ok(Some((bytes.into(), Version(download.tag))))
        })
    }

    pub fn read(&self, key: &str) -> Result<Download> {
        self.call("read", key, Download::begin(&self.0, key))
    }

    /// Reads an object as it was when it was listed or described.
    pub fn read_unchanged(&self, Object { key, tag, .. }: &Object) -> Result<Download> {
        self.call("read", key, async {
            let download = Download::begin(&self.0, key).await?;
            // Some stores list an ETag without its quotes, or list none.
            if download.tag.contains(tag) { Ok(download) } else { Err(Fault::changed()) }
        })
    }

    /// Begins several downloads at once, so that small objects do not each wait their turn.
    pub fn read_all(&self, keys: &[String]) -> Result<Vec<Download>> {
        wait(future::try_join_all(keys.iter().map(async |key| {
            Download::begin(&self.0, key).await.map_err(|fault| self.0.failed("read", key, &fault))
        })))
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        let headers = &crate::upload::encryption();
        let request = Request { headers, body: bytes.into(), ..Request::new(Method::PUT, key) };
        self.call("write", key, self.0.send(&request)).map(drop)
    }

    /// A conditional write: it succeeds only if the object is still at version `before`, or for no
    /// version is absent. Otherwise it returns `None`.
    pub fn replace(
        &self,
        key: &str,
        bytes: Vec<u8>,
        before: Option<Version>,
    ) -> Result<Option<Version>> {
        let headers = &[before.as_ref().map_or(("if-none-match", "*"), |it| ("if-match", &it.0))];
        let request = Request { headers, body: bytes.into(), ..Request::new(Method::PUT, key) };
        self.call("write", key, async {
            match self.0.send(&request).await {
                Err(fault) if fault.is_conflict() || fault.is_absence() => Ok(None),
                put => Ok(Some(Version(s3::tag(&put?)?))),
            }
        })
    }

    /// Begins a multipart upload. `expected_bytes` sets the size of the parts, and may be 0 for an
    /// object below 80 GB.
    pub fn upload(&self, key: &str, expected_bytes: u64) -> Result<Upload> {
        self.call("write", key, Upload::begin(&self.0, key, expected_bytes))
    }

    /// Deletes an object. It is no error if the object does not exist.
    pub fn delete(&self, key: &str) -> Result<()> {
        wait(self.deletion(key))
    }

    pub fn delete_folder(&self, folder: &str) -> Result<()> {
        let objects = self.list(folder, usize::MAX)?;
        let keys = stream::iter(objects.iter().map(|object| Ok(&object.key)));
        wait(keys.try_for_each_concurrent(DELETIONS_AT_ONCE, |key| self.deletion(key)))
    }

    async fn deletion(&self, key: &str) -> Result<()> {
        let deleted = if_found(self.0.send(&Request::new(Method::DELETE, key)).await);
        deleted.map(drop).map_err(|fault| self.0.failed("delete", key, &fault))
    }
}

fn if_found<T>(result: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match result {
        Err(fault) if fault.is_absence() => Ok(None),
        other => other.map(Some),
    }
}
