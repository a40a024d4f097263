//! An object's bytes as they arrive, resumed wherever the connection breaks.

use std::io::{self, Read};
use std::sync::Arc;

use backon::{BackoffBuilder, ExponentialBackoff};
use bytes::{Buf, Bytes};
use reqwest::{Method, Response, StatusCode};

use crate::s3::{self, Fault, Request, S3};
use crate::wait;

pub struct Download {
    s3: Arc<S3>,
    key: String,
    /// The ETag that the object must keep, so that two versions are never joined.
    pub(crate) tag: String,
    length: Option<u64>,
    /// How much of the object has arrived.
    reached: u64,
    /// The open response, and the position in the object of its next chunk.
    response: Option<(Response, u64)>,
    /// What has arrived and has not been read yet.
    unread: Bytes,
    pauses: ExponentialBackoff,
}

impl Download {
    pub(crate) async fn begin(s3: &Arc<S3>, key: &str) -> Result<Self, Fault> {
        let response = s3.send(&Request::new(Method::GET, key)).await?;
        Ok(Self {
            s3: s3.clone(),
            key: key.into(),
            tag: s3::tag(&response)?,
            length: response.content_length(),
            reached: 0,
            response: Some((response, 0)),
            unread: Bytes::new(),
            pauses: s3.backoff.build(),
        })
    }

    /// The next bytes, which may be none, or `None` at the end of the object.
    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, Fault> {
        loop {
            let fault = match self.attempt().await {
                Err(fault) if fault.may_pass() => fault,
                other => return other,
            };
            let Some(pause) = self.pauses.next() else { return Err(fault) };
            tracing::warn!(
                "{}: {fault}; going on from byte {}",
                self.s3.url(&self.key),
                self.reached
            );
            tokio::time::sleep(pause).await;
        }
    }

    async fn attempt(&mut self) -> Result<Option<Bytes>, Fault> {
        let reached = self.reached;
        let (mut response, position) = match self.response.take() {
            Some(open) => open,
            None if self.length == Some(reached) => return Ok(None),
            None => self.resume().await?,
        };
        let Some(chunk) = s3::chunk(&mut response).await? else {
            let length = *self.length.get_or_insert(reached);
            let short = Fault::Broken(format!("it ended after {position} of {length} bytes"));
            return if position < length { Err(short) } else { Ok(None) };
        };
        let end = position + chunk.len() as u64;
        if end > reached {
            // A long download may break many times, so long as it keeps advancing.
            self.pauses = self.s3.backoff.build();
            self.reached = end;
        }
        self.response = Some((response, end));
        // A store that cannot resume sends again what has arrived already.
        Ok(Some(chunk.slice((reached.min(end) - position) as usize..)))
    }

    async fn resume(&self) -> Result<(Response, u64), Fault> {
        let range = format!("bytes={}-", self.reached);
        let headers = &[("range", range.as_str()), ("if-match", &self.tag)];
        match self.s3.attempt(&Request { headers, ..Request::new(Method::GET, &self.key) }).await {
            Err(fault) if fault.is_conflict() => Err(Fault::changed()),
            Err(fault) => Err(fault),
            Ok(response) if s3::tag(&response)? != self.tag => Err(Fault::changed()),
            Ok(response) => {
                let is_resumed = response.status() == StatusCode::PARTIAL_CONTENT;
                Ok((response, if is_resumed { self.reached } else { 0 }))
            }
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(chunk) = wait(self.next()).map_err(io::Error::other)? else { return Ok(0) };
            self.unread = chunk;
        }
        (&mut self.unread).reader().read(buffer)
    }
}
