//! CSV and TSV, read and written in one way for the server and for `batch`.
//!
//! [`Header::find`] takes a [`sample`] of the first lines, [`Rows`] splits the lines below it into
//! cells, and a [`Prompt`] says which of them make the input.

mod header;
mod prompt;
mod rows;
#[cfg(test)]
mod tests;
mod write;

pub use header::{Header, NoHeader, SAMPLE_BYTES, is_table, sample};
pub use prompt::{ID, INPUTS, PARAMETERS, Prompt, TEXT, Template};
pub use prompt::{field, own_parameters, parts, same_name};
pub use rows::{CELL_BYTES, Row, Rows};
pub use write::{cell, is_formula, write_row};

/// Which edition of the rules reads an input. A job keeps the one that it began with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Edition {
    First,
    #[default]
    Second,
}

/// The names made distinct: a second `name` becomes `name_2`, and so on. A blank is `column`.
pub fn distinct_names(names: &[String]) -> Vec<String> {
    // For each name that is taken, the last number that was tried after it.
    let mut taken = std::collections::HashMap::new();
    let distinct = |name: &String| {
        let stem = if name.is_empty() { "column" } else { name };
        let mut name = stem.to_owned();
        while taken.contains_key(&name) {
            let number: &mut usize = taken.get_mut(stem).expect("the stem was tried first");
            *number += 1;
            name = format!("{stem}_{number}");
        }
        taken.insert(name.clone(), 1);
        name
    };
    names.iter().map(distinct).collect()
}
