//! An image or a recording as a record of its own, whose id is its name.

use std::io::{self, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Map;
use wire::table::ID;

use super::file::InputFile;
use super::record::Row;

/// The largest file that travels inside its request. In base64 it still passes SageMaker.
const MAX_INLINE_BYTES: u64 = 18 << 20;

/// How a job's model gets a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passing {
    /// By its path if it has one, since the model is on this machine.
    ByPath,
    Inline,
}

impl Passing {
    fn path(self, file: &InputFile) -> Option<&str> {
        file.path().filter(|_| self == Self::ByPath)
    }

    /// The memory that a file takes on its way to the model: read, in base64, and read back from that.
    pub fn bytes(self, file: &InputFile) -> usize {
        if self.path(file).is_some() { 0 } else { 4 * file.length.min(MAX_INLINE_BYTES) as usize }
    }

    pub fn row(self, file: &InputFile) -> Row {
        Row::new(1, Map::from_iter([(ID.to_owned(), file.name.as_str().into())]), self.bytes(file))
    }

    /// The `inputs` that stand for a file, or why there are none.
    pub fn inputs(self, file: &InputFile) -> io::Result<Result<String, String>> {
        let mut reader = file.read()?;
        if let Some(path) = self.path(file) {
            return reader.check_unchanged().map(|()| Ok(path.into()));
        }
        if file.length > MAX_INLINE_BYTES {
            return Ok(Err(format!(
                "a file from S3, or for a server, must have at most {MAX_INLINE_BYTES} bytes. Given: {}. \
                 Compress it, or run the job on a copy on this machine.",
                file.length
            )));
        }
        let mut bytes = Vec::with_capacity(file.length as usize);
        reader.read_to_end(&mut bytes)?;
        Ok(Ok(BASE64_STANDARD.encode(bytes)))
    }
}
