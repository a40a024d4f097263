//! A file of the Hub as it arrives, resumed wherever the connection breaks.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use backon::{BackoffBuilder, ExponentialBackoff};
use bytes::{Buf, Bytes};
use reqwest::{Method, Response, StatusCode, Url};

use super::checksum::Checksum;
use super::client::{Client, Entry, Fault, backoff};
use crate::Progress;

pub struct Stream<'a> {
    client: &'a Client,
    file: String,
    url: Url,
    size: Option<u64>,
    checksum: Checksum,
    /// How much of the file has arrived.
    reached: u64,
    /// The open response, and the position in the file of its next chunk.
    response: Option<(Response, u64)>,
    /// What has arrived and has not been read yet.
    unread: Bytes,
    pauses: ExponentialBackoff,
}

impl<'a> Stream<'a> {
    pub fn new(client: &'a Client, commit: &str, file: &str, entry: &Entry) -> Self {
        Self {
            client,
            file: file.into(),
            url: client.file_url(commit, file),
            size: entry.size,
            checksum: Checksum::new(entry),
            reached: 0,
            response: None,
            unread: Bytes::new(),
            pauses: backoff().build(),
        }
    }

    /// Appends to `partial`, which may hold an earlier run's bytes, until it is the whole file.
    pub fn save(mut self, partial: &mut File) -> Result<(), Fault> {
        let held = partial.metadata()?.len();
        self.reached = if self.size.is_some_and(|size| held < size) { held } else { 0 };
        partial.set_len(self.reached)?;
        partial.rewind()?;
        io::copy(partial, &mut self.checksum)?;
        let client = self.client;
        let mut progress = client.progress(&self.file, self.size);
        while let Err(fault) = client.wait(self.append(partial, &mut progress)) {
            if matches!(fault, Fault::Oversized(_) | Fault::Corrupt) {
                // The partial download belongs to some other file, which the next run must not
                // resume.
                partial.set_len(0)?;
            }
            self.pause(fault)?;
        }
        Ok(())
    }

    async fn append(&mut self, partial: &mut File, progress: &mut Progress) -> Result<(), Fault> {
        while let Some(chunk) = self.next_chunk().await? {
            partial.write_all(&chunk)?;
            progress.reach(self.reached);
        }
        Ok(())
    }

    async fn fill(&mut self, buffer: &mut [u8], filled: &mut usize) -> Result<(), Fault> {
        while *filled < buffer.len() {
            if self.unread.is_empty() {
                let Some(chunk) = self.next_chunk().await? else { break };
                self.unread = chunk;
            }
            let count = self.unread.len().min(buffer.len() - *filled);
            self.unread.copy_to_slice(&mut buffer[*filled..][..count]);
            *filled += count;
        }
        Ok(())
    }

    /// The next bytes, or `None` at the end of the file. After an error, the next call resumes.
    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Fault> {
        let reached = self.reached;
        let (mut response, position) = match self.response.take() {
            Some(open) => open,
            None if self.size == Some(reached) => return Ok(None),
            None => {
                // With no size, `reached` may be the end, and a range from there is refused.
                let from = if self.size.is_some() { reached } else { 0 };
                let response = self.client.send(Method::GET, self.url.clone(), from).await?;
                let is_resumed = response.status() == StatusCode::PARTIAL_CONTENT;
                (response, if is_resumed { from } else { 0 })
            }
        };
        let Some(chunk) = response.chunk().await? else {
            let size = self.size.unwrap_or(reached);
            let short = Fault::transient(format!("got {position} of {size} bytes"));
            return if position < size {
                Err(short)
            } else {
                self.checksum.verify().map(|()| None)
            };
        };
        let end = position + chunk.len() as u64;
        if let Some(size) = self.size.filter(|&size| end > size) {
            return Err(Fault::Oversized(size));
        }
        if end > reached {
            // A long download may break many times, so long as it keeps advancing.
            self.pauses = backoff().build();
            self.reached = end;
        }
        // A server that cannot resume sends again what has arrived already.
        let chunk = chunk.slice((reached.min(end) - position) as usize..);
        self.checksum.write_all(&chunk)?;
        // A reader that knows the size may not ask again, so the last bytes wait for the check.
        if self.size == Some(end) {
            self.checksum.verify()?;
        }
        self.response = Some((response, end));
        Ok(Some(chunk))
    }

    /// Sleeps until the next try, or gives `fault` back if there is to be none.
    fn pause(&mut self, fault: Fault) -> Result<(), Fault> {
        let Some(pause) = fault.pause(self.pauses.next()) else { return Err(fault) };
        fault.warn(&self.file, pause);
        std::thread::sleep(pause);
        Ok(())
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let client = self.client;
        let mut filled = 0;
        if let Err(fault) = client.wait(self.fill(buffer, &mut filled)) {
            self.pause(fault).map_err(io::Error::other)?;
            if filled == 0 {
                // The caller tries again, unless it has been told to stop.
                return Err(io::ErrorKind::Interrupted.into());
            }
        }
        Ok(filled)
    }
}
