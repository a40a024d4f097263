//! Python handlers, and the fallback to transformers, in supervised child processes.
//!
//! [`Serving::of`] says what will answer a model's requests, and runs no Python. To start it,
//! [`Imported::start`] imports the script, which settles what it defines, and [`Served::new`]
//! gives the hooks their model. The worker's own source is in `python/plimsoll_worker`.

mod companions;
mod error;
mod exchange;
mod files;
mod frame;
mod growth;
mod handler;
mod imported;
mod launch;
mod pipelines;
mod pool;
mod probe;
mod process;
mod runner;
mod script;
mod served;
mod serving;
mod settings;
mod supervisor;
mod template;
mod trust;

pub use error::{Fault, StartError};
pub use exchange::{Request, Response};
pub use files::Files;
pub use handler::Handler;
pub use imported::Imported;
pub use launch::MOST_STAND_INS;
pub use probe::probe_fallback;
pub use runner::Runner;
pub use script::Script;
pub use served::Served;
pub use serving::Serving;
pub use settings::{Fallback, Settings};
pub use trust::own_module;
