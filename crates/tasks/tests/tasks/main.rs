//! The service as its callers use it, on real small models and tiny random ones.

mod bounds;
mod dialects;
mod encoders;
mod grammar;
mod imports;
mod long_input;
mod recorded;
mod start;
mod support;
mod tgi;
