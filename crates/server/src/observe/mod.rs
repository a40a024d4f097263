//! What operators see of requests: a log line, metrics and a trace.

mod log_queue;
mod metrics;
mod otlp;
mod record;
mod redact;

pub use log_queue::LogQueue;
pub use metrics::{Metrics, OnStep, exposition, labelled};
pub use otlp::{Collector, Exporter, OtlpProtocol};
pub use record::Record;
