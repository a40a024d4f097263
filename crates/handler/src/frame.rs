//! The frames that pass between us and a worker: two lengths, a head in JSON, and a body.

use std::io;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MOST_HEAD_BYTES: usize = 1 << 20;
const MOST_BODY_BYTES: usize = 256 << 20;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToWorker<'a> {
    /// Whether the fallback could load the model.
    Probe {
        task: &'a str,
        /// A clause that names a sentence-transformers module which is not the library's.
        own_module: Option<String>,
    },
    /// Whether it could be a template.
    TryFork,
    /// To a template. The copy talks on a connection to `address`.
    Fork {
        address: &'a str,
        worker: usize,
    },
    /// To a template, about a copy that has been killed.
    Reap {
        process: u32,
    },
    Load {
        by: &'a str,
        task: Option<String>,
        width: usize,
    },
    Request {
        id: u64,
        request_id: &'a str,
        headers: &'a [(String, String)],
        seed: Option<u64>,
    },
    /// The engine's, to a call.
    Answer {
        id: u64,
        call: u64,
        error: Option<String>,
    },
    Abandon {
        id: u64,
    },
}

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromWorker {
    Imported {
        hooks: Vec<String>,
    },
    Ready,
    /// It has its model. Unless `leaves_room`, another copy would not fit on the GPUs.
    Loaded {
        leaves_room: bool,
    },
    Forkable {
        is_safe: bool,
    },
    Forked {
        process: u32,
    },
    Reaped {
        status: i32,
    },
    Failed {
        cause: String,
        out_of_memory: bool,
    },
    /// Python runs for this request now, and for no other.
    Turn {
        id: u64,
    },
    /// The body is for the engine. If it `yields`, the request's turn ends here.
    Call {
        id: u64,
        call: u64,
        yields: bool,
    },
    /// If the device is `broken`, the worker starts nothing more.
    Done {
        id: u64,
        outcome: Completion,
        broken: bool,
    },
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Completion {
    Answered { status: u16, headers: Vec<(String, String)> },
    Raised(String),
    OutOfMemory(String),
}

pub struct Frame {
    head: Vec<u8>,
    body: Bytes,
}

impl ToWorker<'_> {
    pub fn with(&self, body: Bytes) -> Frame {
        let mut head = vec![0; 8];
        serde_json::to_writer(&mut head, self).expect("every key is a string");
        let lengths = [head.len() - 8, body.len()].map(|length| (length as u32).to_le_bytes());
        head[..8].copy_from_slice(lengths.as_flattened());
        Frame { head, body }
    }

    pub fn alone(&self) -> Frame {
        self.with(Bytes::new())
    }
}

impl Frame {
    pub async fn write(&self, socket: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        socket.write_all(&self.head).await?;
        socket.write_all(&self.body).await
    }
}

pub async fn read(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<(FromWorker, Vec<u8>)> {
    let (head, body) = (socket.read_u32_le().await? as usize, socket.read_u32_le().await? as usize);
    if head > MOST_HEAD_BYTES || body > MOST_BODY_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let (mut head, mut body) = (vec![0; head], vec![0; body]);
    socket.read_exact(&mut head).await?;
    socket.read_exact(&mut body).await?;
    Ok((serde_json::from_slice(&head)?, body))
}
