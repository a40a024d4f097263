//! Bulk work: records in, and one line for each out, in order, whatever crashes on the way.
//!
//! An [`Input`] gives records, a [`Target`] answers them, and an [`Output`] puts the answers in
//! order and saves its progress. A record's line depends on nothing but the record, its index and
//! the job, so a run that is resumed, or cut into shards and [`merge`]d, gives the same bytes.

mod answer;
mod digest;
mod error;
mod gist;
mod input;
mod location;
mod merge;
mod meter;
mod notices;
mod output;
mod remote;
mod run;
mod shard;
mod target;
mod trial;

pub use digest::{digest, fingerprint};
pub use error::Error;
pub use input::{Defaults, Format, Input, ParquetMemory, ParquetWork, Passing, Reading};
pub use location::Location;
pub use merge::merge;
pub use output::{Destination, Output, OutputFormat, Totals};
pub use remote::{Address, Description, Remote};
pub use run::{Observer, WORKING_BYTES, run};
pub use shard::Shard;
pub use target::Target;
pub use trial::{Footprint, Report, Trial};
pub use wire::table::{Prompt, Template};
pub use wire::text::Encoding;
