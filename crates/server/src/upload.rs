//! Receives a request's body, within a limit on its size and its slowness.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use futures::StreamExt;
use tokio::time::{Instant, timeout, timeout_at};

use tasks::{Lease, Leased};
use wire::{ApiError, Kind};

/// Each this many bytes earn a body another second, so one that trickles runs out of time.
pub const SLOWEST_BYTES_PER_SECOND: f64 = 8192.0;
/// How much of a refused body is read and thrown away, and for how long.
const DRAIN_BYTES: usize = 128 << 20;
const DRAIN_TIME: Duration = Duration::from_secs(10);

pub struct Upload {
    chunks: BodyDataStream,
    /// The body's length as its header gives it, or zero if it is chunked.
    pub declared: usize,
    /// The client sends nothing until we first read, or has stopped sending.
    silent: bool,
}

impl Upload {
    pub fn new(headers: &HeaderMap, body: Body) -> Self {
        let declared = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
        let silent = headers.contains_key(header::EXPECT);
        Self { chunks: body.into_data_stream(), declared, silent }
    }

    /// Bytes are charged as they arrive, so that a mere promise of many keeps nobody out.
    pub async fn read(
        &mut self,
        limit: usize,
        patience: Duration,
        mut lease: Lease,
    ) -> Result<Leased<Vec<u8>>, ApiError> {
        if self.declared > limit {
            return Err(too_large(&self.declared.to_string(), limit));
        }
        self.silent = false;
        let started = Instant::now();
        let mut body = Vec::with_capacity(self.declared);
        loop {
            let earned = Duration::from_secs_f64(body.len() as f64 / SLOWEST_BYTES_PER_SECOND);
            let due = (started + earned).min(Instant::now()) + patience;
            let Ok(next) = timeout_at(due, self.chunks.next()).await else {
                self.silent = true;
                let problem = format!("the body stalled after {} bytes", body.len());
                let fix = "Send it faster, or raise --stall-timeout.";
                return Err(ApiError::new(Kind::SlowBody, problem).fix(fix));
            };
            let Some(chunk) = next else { return Ok(lease.hold(body)) };
            let chunk = chunk.map_err(|error| {
                ApiError::new(Kind::Malformed, format!("the body broke off: {error}"))
            })?;
            if body.len() + chunk.len() > limit {
                return Err(too_large(&format!("at least {}", body.len() + chunk.len()), limit));
            }
            lease.grow(chunk.len())?;
            body.extend_from_slice(&chunk);
        }
    }

    /// Closing a socket with bytes unread resets it, and the client would never see our refusal.
    pub async fn drain(mut self) {
        if self.silent {
            return;
        }
        let discard = async {
            let mut left = DRAIN_BYTES;
            while let Some(Ok(chunk)) = self.chunks.next().await {
                let Some(rest) = left.checked_sub(chunk.len()) else { break };
                left = rest;
            }
        };
        let _ = timeout(DRAIN_TIME, discard).await;
    }
}

/// Reads a request that is being refused.
pub async fn discard(request: Request) {
    let (parts, body) = request.into_parts();
    Upload::new(&parts.headers, body).drain().await;
}

fn too_large(size: &str, limit: usize) -> ApiError {
    ApiError::new(Kind::TooLarge, format!("the body has {size} bytes, but the limit is {limit}"))
        .fix("Send less at once, or raise --payload-limit.")
}
