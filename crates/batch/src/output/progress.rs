//! What is saved beside the output, so that the same command can continue it.

use std::collections::BTreeMap;
use std::io::Read;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use wire::table::Edition;

use super::lines::Style;
use crate::error::{Error, Result, difference};
use crate::notices::Tally;
use crate::{Location, Shard};

const VERSION: u64 = 1;
pub const SUFFIX: &str = ".progress";
/// The largest progress file that is read: far above the answers that a job holds back.
const MAX_BYTES: u64 = 1 << 30;

#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    pub(super) version: u64,
    /// Everything that decides the output, keyed by the names that a message uses for it.
    pub job: Map<String, Value>,
    /// Further things that decide the output, such as each file that the model read. Progress may
    /// lack it: a job pins it only once its model has loaded, and the first release saved none.
    #[serde(default)]
    pub details: Option<Map<String, Value>>,
    /// Of the rules that read the input.
    #[serde(default = "first_edition")]
    pub edition: Edition,
    pub shard: Shard,
    pub style: Style,
    /// How many records the whole input has.
    pub records: u64,
    /// The records of this shard that the output holds.
    pub written: u64,
    /// The output's length and checksum at that point. Any more bytes are not to be trusted.
    pub bytes: u64,
    pub crc32: u32,
    /// The checksum of the output that was exported from the lines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exported_crc32: Option<u32>,
    /// The totals over the records that are written or held.
    pub totals: Totals,
    #[serde(default)]
    pub notices: Tally,
    /// Lines that wait for an earlier one, by their position in the shard.
    pub held: BTreeMap<u64, String>,
    /// Of the text that is to replace this complete output, in which errors are answered again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry: Option<Box<Progress>>,
}

fn first_edition() -> Edition {
    Edition::First
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub records: u64,
    pub errors: u64,
    /// The answers that have notices.
    #[serde(default)]
    pub noticed: u64,
    pub input_tokens: u64,
    pub generated_tokens: u64,
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.errors += other.errors;
        self.noticed += other.noticed;
        self.input_tokens += other.input_tokens;
        self.generated_tokens += other.generated_tokens;
    }
}

impl Progress {
    pub fn new(job: Map<String, Value>, shard: Shard, style: Style, records: u64) -> Self {
        let (written, bytes, crc32, totals, notices, held) = Default::default();
        Self {
            version: VERSION,
            job,
            details: None,
            edition: Edition::default(),
            shard,
            style,
            records,
            written,
            bytes,
            crc32,
            exported_crc32: None,
            totals,
            notices,
            held,
            retry: None,
        }
    }

    /// Of the same job, with no record answered.
    pub fn restarted(&self) -> Self {
        let fresh = Self::new(self.job.clone(), self.shard, self.style.clone(), self.records);
        Self { edition: self.edition, ..fresh }
    }

    /// Once the retry's text has replaced the output. The job stays the one that was begun, so that
    /// its shards still merge.
    pub fn retried(&self) -> Self {
        let Self { bytes, crc32, totals, ref notices, .. } = *self.retry.as_deref().unwrap_or(self);
        Self { bytes, crc32, totals, notices: notices.clone(), retry: None, ..self.clone() }
    }

    /// The output is replaced before its progress says so, and a run may have died in between.
    pub fn settled<R: Read>(self, length: u64, output: impl FnOnce() -> Result<R>) -> Result<Self> {
        match self.retry.as_ref().filter(|retry| retry.is_complete() && retry.bytes == length) {
            Some(retry) if retry.vouches_for(output()?)? => Ok(self.retried()),
            _ => Ok(self),
        }
    }

    /// Parses saved progress. `output` is the file that it belongs to, for messages.
    pub fn read<T: for<'a> Deserialize<'a>>(saved: impl Read, output: &Location) -> Result<T> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let name = output.with_suffix(SUFFIX);
        let mut bytes = Vec::new();
        let reading = saved.take(MAX_BYTES).read_to_end(&mut bytes);
        reading.map_err(|cause| Error::cannot("read", &name, cause))?;
        let problem = match serde_json::from_slice(&bytes) {
            Ok(Versioned { version: VERSION }) => match serde_json::from_slice(&bytes) {
                Ok(progress) => return Ok(progress),
                Err(_) => "is damaged".into(),
            },
            Ok(Versioned { version }) => {
                format!("has version {version}, and this program reads version {VERSION}")
            }
            Err(_) => "is not a job's progress".into(),
        };
        Err(Error::Failed(format!("{name} {problem}. Move it away, or choose another --output")))
    }

    pub fn is_complete(&self) -> bool {
        self.written >= self.shard.share(self.records)
    }

    /// How another's job differs from this one's, if it does.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let details = || difference(self.details.as_ref()?, other.details.as_ref()?);
        let columns = self.style.names() != other.style.names() && self.style.format.has_columns();
        let columns = columns.then(|| "the input is read into other columns".into());
        difference(&self.job, &other.job).or_else(details).or(columns)
    }

    /// Fails unless this saved progress is of the job that is `wanted`.
    pub fn check_job(&self, wanted: &Self, output: &Location) -> Result<()> {
        let was = self.shard;
        let now = wanted.shard;
        let shard = (was != now).then(|| format!("--shard has changed, from {was} to {now}"));
        let edition =
            (self.edition != wanted.edition).then(|| "its input was read by other rules".into());
        self.difference(wanted)
            .or(shard)
            .or(edition)
            .map_or(Ok(()), |it| Err(another_job(output, &it)))
    }

    /// Records `details`. Fails if different ones were saved earlier.
    pub fn pin(&mut self, details: Map<String, Value>, output: &Location) -> Result<()> {
        let saved = self.details.get_or_insert_with(|| details.clone());
        difference(saved, &details).map_or(Ok(()), |it| Err(another_job(output, &it)))
    }

    /// Whether `text` starts with the bytes that this counts.
    pub fn vouches_for(&self, text: impl Read) -> std::io::Result<bool> {
        let mut text = text.take(self.bytes);
        let mut buffer = vec![0; 64 << 10];
        let mut checksum = crc32fast::Hasher::new();
        loop {
            match text.read(&mut buffer)? {
                0 => return Ok(text.limit() == 0 && checksum.finalize() == self.crc32),
                count => checksum.update(&buffer[..count]),
            }
        }
    }

    /// Counts text that is added to the output.
    pub fn count(&mut self, text: &[u8]) {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.crc32);
        checksum.update(text);
        (self.crc32, self.bytes) = (checksum.finalize(), self.bytes + text.len() as u64);
    }
}

fn another_job(output: &Location, difference: &str) -> Error {
    Error::Failed(format!(
        "{output} belongs to another job: {difference}. Undo that, choose another --output, or \
         start again with --overwrite"
    ))
}

pub fn unrelated(output: &Location) -> Error {
    Error::Failed(format!(
        "{output} exists, and is not this job's output as it left it, so it will not be \
         overwritten. Delete it, give --overwrite, or choose another --output"
    ))
}

pub fn in_use(output: &Location) -> Error {
    Error::Failed(format!(
        "another run is writing {output}. Wait for it to end, or give each run its own --output"
    ))
}
