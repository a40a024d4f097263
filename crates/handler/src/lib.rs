//! Python handlers, and the fallback to transformers, in supervised child processes.
//!
//! [`Serving::of`] says what will answer a model's requests, and runs no Python. To start it,
//! [`Imported::start`] imports the script, which settles what it defines, and [`Imported::load`]
//! gives the hooks their model. The worker's own source is in `python/plimsoll_worker`.

mod companions;
mod error;
mod exchange;
mod files;
mod growth;
mod launch;
mod pipelines;
mod pool;
mod probe;
mod process;
mod script;
mod serving;
mod settings;
mod supervisor;
mod template;
mod trust;
mod wire;

pub use error::{Fault, StartError};
pub use exchange::{Request, Response};
pub use files::Files;
pub use launch::{Backing, Imported};
pub use pool::Handler;
pub use probe::probe_fallback;
pub use script::Script;
pub use serving::{Runner, Serving};
pub use settings::{Fallback, Settings};
pub use trust::own_module;
