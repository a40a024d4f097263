//! Rows that a spreadsheet opens without running anything.

use serde_json::Value;

/// Text as it is, and anything else as JSON.
pub fn cell(value: &Value) -> String {
    value.as_str().map_or_else(|| tasks::python_json::to_string(value), str::to_owned)
}

/// Whether a spreadsheet would run this cell.
pub fn is_formula(cell: &str) -> bool {
    let cell = cell.trim();
    // As any country writes one, such as `-1.234,50` or `-5 %`.
    let is_number = cell.strip_prefix(['+', '-']).is_some_and(|rest| {
        rest.contains(|it: char| it.is_ascii_digit())
            && rest.chars().all(|it| it.is_ascii_digit() || ".,'% \u{a0}\u{202f}$€£¥".contains(it))
    });
    cell.starts_with(['=', '+', '-', '@']) && !is_number && cell.parse::<f64>().is_err()
}

/// One row, in which a formula gets an apostrophe in front. It ends with LF or CRLF.
pub fn write_row(mut cells: Vec<String>, delimiter: u8, crlf: bool) -> String {
    for cell in cells.iter_mut().filter(|cell| is_formula(cell)) {
        cell.insert(0, '\'');
    }
    let ending = if crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
    let mut builder = csv::WriterBuilder::new();
    builder.delimiter(delimiter).terminator(ending);
    // A spreadsheet that splits at semicolons or tabs must not find a formula after one.
    if cells.iter().any(|cell| cell.split([';', '\t']).skip(1).any(is_formula)) {
        builder.quote_style(csv::QuoteStyle::Always);
    }
    let mut writer = builder.from_writer(Vec::new());
    writer.write_record(&cells).expect("memory takes any row");
    let bytes = writer.into_inner().expect("memory takes any row");
    String::from_utf8(bytes).expect("cells are text")
}
