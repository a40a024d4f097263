//! A job's notices, counted by kind for its summary.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::excerpt;

const MAX_KINDS: usize = 32;
const OTHERS: &str = "other notices";

/// How many records have each kind. Notices that differ only in their numbers are of one kind.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub fn count(&mut self, notices: &[String]) {
        for notice in notices {
            let is_number = |word: &str| word.trim_end_matches([',', ':']).parse::<u64>().is_ok();
            let words = notice.split(' ').map(|word| if is_number(word) { "N" } else { word });
            self.add(excerpt(&words.collect::<Vec<_>>().join(" "), 200), 1);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(kind, &count)| self.add(kind.clone(), count));
    }

    fn add(&mut self, kind: String, count: u64) {
        let has_place = self.0.len() < MAX_KINDS || self.0.contains_key(&kind);
        *self.0.entry(if has_place { kind } else { OTHERS.into() }).or_default() += count;
    }

    pub fn log(&self, records: u64) {
        for (kind, count) in &self.0 {
            tracing::warn!("{count} of {records} records: {kind}");
        }
    }
}
