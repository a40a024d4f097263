//! Objects of any size, as streams.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes};
use futures::StreamExt;
use futures::stream::BoxStream;
use object_store::{GetResult, MultipartUpload, WriteMultipart};

use crate::bucket::failed;
use crate::{RUNTIME, Result, wait};

const LEAST_PART_BYTES: u64 = 8 << 20;
/// The parts that an upload is planned for. S3 takes 10,000. The rest are for an object that is
/// larger than was expected.
const PARTS: u64 = 9000;

/// An object's bytes as they arrive.
pub struct Download {
    chunks: BoxStream<'static, object_store::Result<Bytes>>,
    chunk: Bytes,
}

impl Download {
    pub(crate) fn new(object: GetResult) -> Self {
        Self { chunks: object.into_stream().fuse().boxed(), chunk: Bytes::new() }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = wait(self.chunks.next()) else { return Ok(0) };
            self.chunk = chunk.map_err(io::Error::other)?;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

/// An object that appears whole, at [`Self::finish`], or not at all.
pub struct Upload {
    url: String,
    /// The multipart upload, or `None` once it has finished or been aborted.
    parts: Option<WriteMultipart>,
    part_bytes: usize,
    at_once: usize,
}

impl Upload {
    pub(crate) fn new(url: String, upload: Box<dyn MultipartUpload>, expected_bytes: u64) -> Self {
        let part_bytes = LEAST_PART_BYTES.max(expected_bytes / PARTS) as usize;
        let parts = Some(WriteMultipart::new_with_chunk_size(upload, part_bytes));
        Self { url, parts, part_bytes, at_once: 1 }
    }

    /// Sends several parts at once, which is faster and takes their memory.
    pub fn with_connections(mut self, at_once: usize) -> Self {
        self.at_once = at_once;
        self
    }

    pub fn finish(mut self) -> Result<()> {
        let parts = self.parts.take().expect("only finishing and dropping take it");
        wait(parts.finish()).map(drop).map_err(|cause| failed("write", &self.url, &cause))
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let parts = self.parts.as_mut().expect("only finishing and dropping take it");
        let bytes = &bytes[..bytes.len().min(self.part_bytes)];
        wait(parts.wait_for_capacity(self.at_once))
            .map_err(|cause| io::Error::other(failed("write", &self.url, &cause)))?;
        let _entered = RUNTIME.enter();
        parts.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    /// Aborts an unfinished upload, since S3 charges for its parts.
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take() {
            let _ = wait(parts.abort());
        }
    }
}
