//! Finds a model's files and reads them.
//!
//! A [`Repository`] is a folder, an archive, objects on S3, or one commit of a Hub model. It gives
//! the configuration, a [`Tokenizer`] and a [`Checkpoint`]. Nothing here writes into a model's
//! folder or runs its code.

mod account;
mod adapter;
mod chat;
mod collection;
mod error;
mod folder;
mod hub;
mod packed;
mod progress;
pub mod python_json;
mod repository;
mod source;
mod tokenizer;
mod weights;
mod whole;

pub use account::Account;
pub use adapter::base::with_labels;
pub use adapter::{Adapter, AdapterFiles, Update};
pub use chat::{Chat, ChatTemplate, CompiledTemplate};
pub use collection::Collection;
pub use error::{Error, Flaw, some_of};
pub use folder::{DRAFT_FOLDER, MODELS_FILE, list as files_below};
pub use packed::{ARCHIVE_LABEL, Depth, is_archive_name, remove_unfinished};
pub use progress::Progress;
pub use reference::Major;
pub use repository::Repository;
pub use source::{Confine, Source};
pub use tokenizer::{Decoding, Encoding, PairFrame, Side, StreamDecoder, Tokenizer};
pub use weights::{Checkpoint, Listed, TensorId, WeightFiles, Weights};
