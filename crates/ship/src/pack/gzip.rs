//! One ordinary gzip stream, compressed on many threads.
//!
//! Blocks are cut at fixed places and compressed apart, so the bytes do not depend on how many
//! threads there are.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use crc32fast::Hasher;
use zlib_rs::{Deflate, DeflateConfig, DeflateFlush, Strategy};

const BLOCK_BYTES: usize = 1 << 20;
const SAMPLE_BYTES: usize = 8 << 10;
/// The gzip header: deflate, with a comment, and with no time or system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0x10, 0, 0, 0, 0, 0, 255];
const EMPTY_LAST_BLOCK: [u8; 2] = [3, 0];

type Compressed = (Vec<u8>, Hasher);

pub struct Gzip<W> {
    output: W,
    block: Vec<u8>,
    jobs: Sender<(Vec<u8>, Sender<Compressed>)>,
    /// The blocks being compressed, in order. Its capacity bounds `jobs` too.
    pending: VecDeque<Receiver<Compressed>>,
    most_pending: usize,
    checksum: Hasher,
    length: u64,
}

impl<W: Write> Gzip<W> {
    pub fn new(mut output: W, comment: &str, threads: usize) -> io::Result<Self> {
        output.write_all(&[&HEADER, comment.as_bytes(), &[0]].concat())?;
        let (jobs, queue) = mpsc::channel::<(Vec<u8>, Sender<Compressed>)>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..threads {
            let queue = Arc::clone(&queue);
            let next = move || queue.lock().ok()?.recv().ok();
            std::thread::Builder::new().name("gzip".into()).spawn(move || {
                while let Some((block, done)) = next() {
                    let _ = done.send(compress(&block));
                }
            })?;
        }
        let block = Vec::new();
        let pending = VecDeque::new();
        let checksum = Hasher::new();
        Ok(Self {
            output,
            block,
            jobs,
            pending,
            most_pending: 2 * threads + 2,
            checksum,
            length: 0,
        })
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.submit(0)?;
        let checksum = self.checksum.finalize();
        let length = self.length as u32;
        let end = [&EMPTY_LAST_BLOCK[..], &checksum.to_le_bytes(), &length.to_le_bytes()];
        self.output.write_all(&end.concat())?;
        Ok(self.output)
    }

    /// Hands the block over, and writes finished ones until no more than `most` are pending.
    fn submit(&mut self, most: usize) -> io::Result<()> {
        let (done, result) = mpsc::channel();
        let block = std::mem::replace(&mut self.block, Vec::with_capacity(BLOCK_BYTES));
        self.jobs.send((block, done)).map_err(io::Error::other)?;
        self.pending.push_back(result);
        for result in self.pending.drain(..self.pending.len().saturating_sub(most)) {
            let (bytes, checksum) = result.recv().map_err(io::Error::other)?;
            self.checksum.combine(&checksum);
            self.output.write_all(&bytes)?;
        }
        Ok(())
    }
}

impl<W: Write> Write for Gzip<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.block.len() == BLOCK_BYTES {
            self.submit(self.most_pending)?;
        }
        let count = bytes.len().min(BLOCK_BYTES - self.block.len());
        self.block.extend_from_slice(&bytes[..count]);
        self.length += count as u64;
        Ok(count)
    }

    /// Does nothing, since ending a block early would change the archive's bytes.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Weights hardly repeat, so searching them for matches takes most of gzip's time and saves
/// nothing. What they do save comes from their exponents, which Huffman's code alone gets.
fn compress(block: &[u8]) -> Compressed {
    let middle = block.len().saturating_sub(SAMPLE_BYTES) / 2;
    let sample = &block[middle..block.len().min(middle + SAMPLE_BYTES)];
    let size = |strategy| deflate(sample, strategy).len();
    let repeats = 8 * size(Strategy::Default) < 7 * size(Strategy::HuffmanOnly);
    let mut checksum = Hasher::new();
    checksum.update(block);
    (deflate(block, if repeats { Strategy::Default } else { Strategy::HuffmanOnly }), checksum)
}

/// Raw deflate that ends on a byte's boundary, so that more can follow.
fn deflate(bytes: &[u8], strategy: Strategy) -> Vec<u8> {
    let config = DeflateConfig { level: 3, window_bits: -15, strategy, ..DeflateConfig::default() };
    let mut deflate = Deflate::new_with_config(config);
    let mut output = vec![0; bytes.len() + bytes.len() / 4 + 1024];
    deflate.compress(bytes, &mut output, DeflateFlush::SyncFlush).expect("the stream is new");
    assert!(deflate.total_in() == bytes.len() as u64 && deflate.total_out() < output.len() as u64);
    output.truncate(deflate.total_out() as usize);
    output
}
