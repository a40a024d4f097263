//! An object of any size, written in parts.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use quick_xml::escape::escape;
use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::task::JoinHandle;

use crate::s3::{self, Fault, Request, S3};
use crate::{Error, RUNTIME, Result, wait};

const LEAST_PART_BYTES: u64 = 8 << 20;
/// The parts that an upload is planned for. S3 takes 10,000. The rest are for an object that is
/// larger than was expected.
const PARTS: u64 = 9000;

static KMS_KEY: OnceLock<String> = OnceLock::new();

/// Has S3 encrypt each object that is uploaded from now on with a KMS key, in place of the bucket's default.
pub fn encrypt_uploads_with(key: &str) {
    KMS_KEY.get_or_init(|| key.into());
}

/// The headers that ask for that encryption.
pub(crate) fn encryption() -> Vec<(&'static str, &'static str)> {
    let Some(key) = KMS_KEY.get() else { return Vec::new() };
    vec![
        ("x-amz-server-side-encryption", "aws:kms"),
        ("x-amz-server-side-encryption-aws-kms-key-id", key),
    ]
}

/// An object that appears whole, at [`Self::finish`], or not at all.
pub struct Upload {
    s3: Arc<S3>,
    key: String,
    id: String,
    part_bytes: usize,
    at_once: usize,
    /// The part that is being filled.
    part: Vec<u8>,
    /// The parts on their way, in order. Each gives its ETag.
    sending: VecDeque<JoinHandle<Result<String, Fault>>>,
    /// The ETags of the parts before those, or why one of them failed.
    sent: Result<Vec<String>>,
    is_finished: bool,
}

impl Upload {
    pub(crate) async fn begin(s3: &Arc<S3>, key: &str, expected_bytes: u64) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Begun {
            upload_id: String,
        }
        let headers = &encryption();
        let request =
            Request { query: &[("uploads", "")], headers, ..Request::new(Method::POST, key) };
        Ok(Self {
            s3: s3.clone(),
            key: key.into(),
            id: s3.ask::<Begun>(&request).await?.upload_id,
            part_bytes: LEAST_PART_BYTES.max(expected_bytes / PARTS) as usize,
            at_once: 1,
            part: Vec::new(),
            sending: VecDeque::new(),
            sent: Ok(Vec::new()),
            is_finished: false,
        })
    }

    /// Sends several parts at once, which is faster and takes their memory.
    pub fn with_connections(mut self, at_once: usize) -> Self {
        self.at_once = at_once;
        self
    }

    pub fn finish(mut self) -> Result<()> {
        // An empty object needs one part too.
        if !self.part.is_empty() || self.next_number() == 1 {
            self.send_part();
        }
        let part = |(tag, number): (&String, usize)| {
            format!("<Part><PartNumber>{number}</PartNumber><ETag>{}</ETag></Part>", escape(tag))
        };
        let parts: String = self.wait_for_parts(0)?.iter().zip(1..).map(part).collect();
        let request = Request {
            query: &[("uploadId", &self.id)],
            body: format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>").into(),
            ..Request::new(Method::POST, &self.key)
        };
        let joined = wait(self.s3.ask::<IgnoredAny>(&request));
        self.is_finished = joined.is_ok();
        joined.map(drop).map_err(|fault| self.s3.failed("write", &self.key, &fault))
    }

    fn next_number(&self) -> usize {
        self.sent.as_ref().map_or(0, Vec::len) + self.sending.len() + 1
    }

    fn send_part(&mut self) {
        let s3 = self.s3.clone();
        let key = self.key.clone();
        let id = self.id.clone();
        let number = self.next_number().to_string();
        let body = std::mem::take(&mut self.part).into();
        self.sending.push_back(RUNTIME.spawn(async move {
            let query = &[("partNumber", number.as_str()), ("uploadId", &id)];
            s3::tag(&s3.send(&Request { query, body, ..Request::new(Method::PUT, &key) }).await?)
        }));
    }

    /// Waits until at most `most` parts are on their way, and gives the others' ETags.
    fn wait_for_parts(&mut self, most: usize) -> Result<&[String]> {
        while self.sending.len() > most
            && let Ok(tags) = &mut self.sent
            && let Some(part) = self.sending.pop_front()
        {
            match wait(part).unwrap_or_else(|panic| Err(Error(panic.to_string()).into())) {
                Ok(tag) => tags.push(tag),
                Err(fault) => self.sent = Err(self.s3.failed("write", &self.key, &fault)),
            }
        }
        self.sent.as_deref().map_err(Error::clone)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.wait_for_parts(self.at_once.saturating_sub(1)).map_err(io::Error::other)?;
        let room = self.part_bytes - self.part.len();
        let bytes = &bytes[..bytes.len().min(room)];
        self.part.reserve_exact(room);
        self.part.extend_from_slice(bytes);
        if bytes.len() == room {
            self.send_part();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    /// Aborts an unfinished upload, since S3 charges for its parts.
    fn drop(&mut self) {
        self.sending.iter().for_each(JoinHandle::abort);
        if !self.is_finished {
            let query = &[("uploadId", self.id.as_str())];
            let request = Request { query, ..Request::new(Method::DELETE, &self.key) };
            let _ = wait(self.s3.send(&request));
        }
    }
}
