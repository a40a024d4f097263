//! The formats of requests and answers, which the server and `batch` share.

pub mod table;
pub mod text;
