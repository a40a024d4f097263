//! CSV and TSV, read and written in one way for the server and for `batch`.
//!
//! [`Header::find`] takes a [`sample`] of the first lines, [`Rows`] splits the lines below it into
//! cells, and a [`Prompt`] says which of them make the input.

mod cells;
mod header;
mod prompt;
mod revise;
mod rows;
#[cfg(test)]
mod tests;
mod write;

pub use cells::{CELL_BYTES, Edition};
pub use header::{Header, NoHeader, SAMPLE_BYTES, distinct_names, is_table, sample};
pub use prompt::{
    ADAPTER_ID, adapter_fields, beside_messages, field, own_parameters, parts, same_name,
};
pub use prompt::{ID, INPUTS, MESSAGES, PARAMETERS, Prompt, TEXT, Template};
pub use revise::{Revised, revise};
pub use rows::{Row, Rows};
pub use write::{cell, is_formula, write_row};
