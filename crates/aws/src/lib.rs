//! AWS's credentials, signatures and S3, as blocking calls.
//!
//! Nothing is read or contacted before the first call.

mod bucket;
mod client;
mod config;
mod download;
mod endpoint;
mod s3;
mod sign;
mod trust;
mod upload;
mod url;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub use bucket::{Bucket, Object, Version};
pub use client::Client;
pub use config::{choose_region, chosen_region, http, max_retries, required_region};
pub use download::Download;
pub use endpoint::Service;
pub use trust::CaBundle;
pub use upload::{Upload, encrypt_uploads_with};
pub use url::Url;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// This crate's own runtime, so that it can be used before a command has started one, or beside it.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().expect("a thread can be started")
});

/// Blocks on `work`. Unlike `Runtime::block_on`, this does not panic on another runtime's thread.
fn wait<T>(work: impl Future<Output = T>) -> T {
    let _entered = RUNTIME.enter();
    futures::executor::block_on(tokio::task::unconstrained(work))
}
