//! One machine's share of a job.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The most shards of one job, since a merge keeps every shard's file open.
const MAX_SHARDS: u64 = 10_000;

/// Every `count`th record, from `index` on. Dealt round-robin, long and short records spread
/// evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shard {
    pub(crate) index: u64,
    pub(crate) count: u64,
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    pub fn new(index: u64, count: u64) -> Result<Self, String> {
        if index < count && count <= MAX_SHARDS {
            return Ok(Self { index, count });
        }
        Err(format!("in I/N, I counts from 0 and is below N, which is at most {MAX_SHARDS}"))
    }

    /// How many of the input's records are this shard's.
    pub(crate) fn share(self, records: u64) -> u64 {
        records.saturating_sub(self.index).div_ceil(self.count)
    }

    /// A record's position in this shard, if it belongs there.
    pub(crate) fn position(self, record: u64) -> Option<u64> {
        (record % self.count == self.index).then_some(record / self.count)
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/').map(|(index, count)| (index.parse(), count.parse())) {
            Some((Ok(index), Ok(count))) => Self::new(index, count),
            _ => Err("it takes I/N, such as 0/4 for the first of four".into()),
        }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl TryFrom<String> for Shard {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        shard.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_deal_out_every_record_once() {
        for (records, count) in [(0, 3), (2, 5), (7, 1), (9, 3), (10, 4)] {
            let shards = || (0..count).map(|index| Shard { index, count });
            assert_eq!(shards().map(|shard| shard.share(records)).sum::<u64>(), records);
            for shard in shards() {
                let positions = (0..records).filter_map(|record| shard.position(record));
                assert!(positions.eq(0..shard.share(records)));
            }
        }
    }
}
