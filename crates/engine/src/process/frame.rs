//! Messages on a stream: four bytes of length, then the message in postcard's encoding.
//!
//! Both ends are the same build of one program, so the format needs no version.

use std::io::{self, Read, Write};

use postcard::ser_flavors::Size;
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER_BYTES: usize = size_of::<u32>();
/// The longest frame. It holds a job of the highest token limit, so only a corrupt stream exceeds
/// it.
const MAX_BYTES: usize = 128 << 20;

pub struct Writer<W> {
    sink: W,
    buffer: Vec<u8>,
}

impl<W: Write> Writer<W> {
    /// Writing a frame of up to `capacity` bytes allocates nothing, and is one system call.
    pub fn new(sink: W, capacity: usize) -> Self {
        Self { sink, buffer: Vec::with_capacity(capacity) }
    }

    pub fn write(&mut self, message: &(impl Serialize + ?Sized)) -> io::Result<()> {
        let mut frame = std::mem::take(&mut self.buffer);
        frame.clear();
        // A buffer that grew by doubling would hold a long message up to three times over.
        let size = postcard::serialize_with_flavor(message, Size::default());
        frame.reserve_exact(HEADER_BYTES + size.map_err(io::Error::other)?);
        frame.extend([0; HEADER_BYTES]);
        self.buffer = postcard::to_extend(message, frame).map_err(io::Error::other)?;
        let length = (self.buffer.len() - HEADER_BYTES) as u32;
        self.buffer[..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
        self.sink.write_all(&self.buffer)
    }
}

pub struct Reader<R> {
    source: R,
    buffer: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: Vec::new() }
    }

    pub fn source(&mut self) -> &mut R {
        &mut self.source
    }

    /// A frame that was cut short is an error, so a batch of reports arrives whole or not at all.
    pub fn read<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut header = [0; HEADER_BYTES];
        self.source.read_exact(&mut header)?;
        let length = u32::from_le_bytes(header) as usize;
        if length > MAX_BYTES {
            return Err(io::Error::other(format!("a frame claims {length} bytes")));
        }
        // The buffer grows with what arrives, so a corrupt length takes no memory.
        self.buffer.clear();
        if (&mut self.source).take(length as u64).read_to_end(&mut self.buffer)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        postcard::from_bytes(&self.buffer).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use sched::{Event, Job, JobId, Rules};

    use super::*;
    use crate::{Command, Report};

    fn framed(message: &(impl Serialize + ?Sized)) -> Vec<u8> {
        let mut bytes = Vec::new();
        Writer::new(&mut bytes, 0).write(message).unwrap();
        bytes
    }

    #[test]
    fn a_job_arrives_as_it_was_sent() {
        let rules = Rules { sequence_bias: vec![(vec![7], f32::NEG_INFINITY)], ..Rules::default() };
        let job = Job { prompt: vec![0, u32::MAX], seed: u64::MAX, rules, ..Job::default() };
        let command = Command::Submit(JobId(3), Box::new(job));
        assert_eq!(Reader::new(&framed(&command)[..]).read::<Command>().unwrap(), command);
    }

    #[test]
    fn a_batch_of_reports_is_small_and_arrives_whole_or_not_at_all() {
        let token = Report::Job(JobId(1 << 40), Event::Token { token: 50_000, logprob: -0.1 });
        let report_batch = vec![token; 100];
        let bytes = framed(&report_batch[..]);
        assert!(bytes.len() <= 16 * report_batch.len());
        assert_eq!(Reader::new(&bytes[..]).read::<Vec<Report>>().unwrap(), report_batch);
        for cut in 0..bytes.len() {
            assert!(Reader::new(&bytes[..cut]).read::<Vec<Report>>().is_err());
        }
    }

    #[test]
    fn a_corrupt_length_is_not_allocated() {
        let error = Reader::new(&[0xff; 8][..]).read::<Command>().unwrap_err();
        assert!(error.to_string().contains("claims"));
    }
}
