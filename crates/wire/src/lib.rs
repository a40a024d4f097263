//! The formats of requests and answers, which the server and `batch` share.

pub mod text;
