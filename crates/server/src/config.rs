//! What the operator chooses for the server, and the memory that those choices take.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Serialize;

use crate::admission::Places;
use crate::cross_site::{Hosts, Origins};
use crate::observe::Collector;

/// The most that a connection buffers each way, and so the limit on a request's headers.
pub const BUFFER_BYTES: usize = 16 << 10;
/// What a connection takes: both buffers, and its task.
const CONNECTION_BYTES: usize = 2 * BUFFER_BYTES + (8 << 10);
/// What SageMaker lets through to a real-time endpoint.
const DEFAULT_PAYLOAD_LIMIT: usize = 25 << 20;
/// Enough for a few hundred ordinary requests, their tokens and their answers.
const LEAST_BODY_BYTES: usize = 12 << 20;

#[derive(Clone)]
pub struct Config {
    pub address: SocketAddr,
    pub platform: Platform,
    /// Whether every route but OpenAI's has TEI's errors.
    pub is_tei: bool,
    pub api_key: Option<String>,
    pub origins: Origins,
    pub hosts: Hosts,
    /// `None` takes SageMaker's limit, or less if there is little memory for requests.
    pub payload_limit: Option<usize>,
    /// `--edge-memory`, for a server that has no one plan to take it from.
    pub edge_bytes: Option<usize>,
    pub max_concurrent_requests: usize,
    pub max_queued_requests: usize,
    pub max_connections: usize,
    pub max_client_batch_size: Option<usize>,
    pub deadline: Duration,
    pub stream_deadline: Duration,
    pub idle_timeout: Duration,
    pub stall_timeout: Duration,
    pub batch_strategy: Option<BatchStrategy>,
    pub max_concurrent_transforms: Option<usize>,
    pub compute_type: Option<String>,
    pub collector: Option<Collector>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    SageMaker,
    BatchTransform,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum BatchStrategy {
    SingleRecord,
    MultiRecord,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "request handling has {}, but its connections, tokenizing and bodies need {}; raise \
     --edge-memory, or lower --payload-limit or --max-connections",
    engine::Bytes(self.available),
    engine::Bytes(self.needed)
)]
pub struct TooLittleMemory {
    needed: usize,
    available: usize,
}

/// How the memory for requests is spent.
pub(crate) struct Allowance {
    /// The memory for bodies, their parsed form, and answers.
    pub body_bytes: usize,
    pub payload_limit: usize,
}

impl Config {
    /// The memory that connections and bodies should have. Tokenizing comes on top.
    pub fn wanted_bytes(&self) -> usize {
        let payload_limit = self.payload_limit.unwrap_or(DEFAULT_PAYLOAD_LIMIT);
        self.connection_bytes() + body_bytes_for(payload_limit).max(LEAST_BODY_BYTES)
    }

    /// The memory for requests in a server that has no one plan.
    pub fn unplanned_bytes(&self) -> usize {
        self.edge_bytes.unwrap_or_else(|| self.wanted_bytes())
    }

    /// The least that connections and bodies can do with.
    pub fn least_bytes(&self) -> usize {
        let bodies = self.payload_limit.map_or(0, body_bytes_for);
        self.connection_bytes() + bodies.max(LEAST_BODY_BYTES)
    }

    /// Fails unless `edge_bytes` of memory for requests can keep these limits beside `tokenizing_bytes`.
    pub fn check_memory(
        &self,
        edge_bytes: usize,
        tokenizing_bytes: usize,
    ) -> Result<(), TooLittleMemory> {
        let needed = self.least_bytes() + tokenizing_bytes;
        if needed > edge_bytes {
            return Err(TooLittleMemory { needed, available: edge_bytes });
        }
        Ok(())
    }

    pub(crate) fn allowance(
        &self,
        edge_bytes: usize,
        tokenizing_bytes: usize,
    ) -> Result<Allowance, TooLittleMemory> {
        self.check_memory(edge_bytes, tokenizing_bytes)?;
        let body_bytes = edge_bytes - tokenizing_bytes - self.connection_bytes();
        let affordable = DEFAULT_PAYLOAD_LIMIT.min(body_bytes * 2 / 5);
        Ok(Allowance { body_bytes, payload_limit: self.payload_limit.unwrap_or(affordable) })
    }

    /// In batch transform an error status would lose a whole file, and lines must match one to one.
    pub(crate) fn is_job(&self) -> bool {
        self.platform == Platform::BatchTransform
    }

    pub(crate) fn places(&self) -> Places {
        Places { running: self.max_concurrent_requests, queued: self.max_queued_requests }
    }

    fn connection_bytes(&self) -> usize {
        self.max_connections * CONNECTION_BYTES
    }
}

/// A body is held twice while it is parsed, and must leave room for small requests.
fn body_bytes_for(payload_limit: usize) -> usize {
    payload_limit * 5 / 2
}
