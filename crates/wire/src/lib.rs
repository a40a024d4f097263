//! The protocols and formats of requests and answers, which the server and `batch` share.
//!
//! A protocol is a folder. It reads a JSON body into a [`Call`]: a typed [`tasks::Request`], with
//! the [`Writer`] of its answer. A writer makes a [`Part`] of each answer as it comes, in the
//! [`Format`] that the caller wants.

mod adapter;
pub mod body;
mod call;
mod direct;
mod error;
pub mod format;
mod layering;
pub mod openai;
pub mod openapi;
mod part;
pub mod sagemaker;
pub mod sheet;
pub mod table;
pub mod tei;
pub mod text;
pub mod tgi;
pub mod toolkit;

pub use adapter::choosing;
pub use call::{Call, Content, Context, Read, Reply, Style, Updates, Writer, Written};
pub use direct::{Direct, WHOLE_ANSWERS};
pub use error::{ApiError, Kind};
pub use format::{Format, Media};
pub use layering::{layered, with_defaults};
pub use part::Part;
