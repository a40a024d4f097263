//! The rows of a CSV body, as records.

use crate::table::{self, CELL_BYTES, Edition, Header, INPUTS, NoHeader, PARAMETERS, Prompt, Rows};
use crate::text::{Line, Lines, MAX_RECORD_BYTES, Unreadable, excerpt};
use serde_json::{Map, Value, json};
use tasks::{Lease, Notices, Task};

use super::records::{self, Content, Record, blank, unreadable};
use crate::error::ApiError;

/// What a row's request takes besides its texts and parameters.
const REQUEST_BYTES: usize = 1 << 10;
const NAME_A_COLUMN: &str = "Name a column `inputs` (or two `question` and `context`), quote text \
    that holds commas, or in batch transform choose the column with InputFilter.";

pub struct Table {
    /// In a job, of every line that no quoted cell goes on over. Otherwise of the filled rows.
    pub records: Vec<Record<'static>>,
    pub has_header: bool,
    pub notices: Notices,
}

/// A `job` sends pieces of a file, cut at its line breaks, and needs an answer to each line.
pub fn read(body: &[u8], task: &Task, job: bool, lease: &mut Lease) -> Result<Table, ApiError> {
    let delimiters = |line: &[u8]| line.iter().filter(|byte| b",;\t|".contains(byte)).count();
    let widest = records::lines(body).map(delimiters).max().unwrap_or(0);
    // The records, a list of them, and the lines and cells of the row that is being read.
    lease.grow(2 * body.len() + body.len().min(MAX_RECORD_BYTES) + widest * CELL_BYTES)?;

    let mut notices = Notices::default();
    let asked = if task.answers_questions() { Prompt::Question } else { Prompt::Obvious };
    let found = find_header(body, &asked, job, &mut notices)?;
    let has_header = found.is_some();
    let header = found.unwrap_or_else(Header::none);
    let prompt = settle(&asked, &header, &mut notices);
    let is_used = |name: &str| {
        let mut used = task.part_names().chain([INPUTS, PARAMETERS, table::ADAPTER_ID]);
        matches!(&prompt, Prompt::Column(column) if column == name)
            || used.any(|used| table::same_name(name, used))
    };
    let used: Vec<_> = header.names.iter().enumerate().filter(|(_, name)| is_used(name)).collect();
    let has = |wanted| used.iter().any(|(_, name)| table::same_name(name, wanted));
    let has_parameters = has(PARAMETERS) || has(table::ADAPTER_ID);

    let mut records = Vec::new();
    for line in (1..=header.line).filter(|_| job) {
        let above = ApiError::invalid("this is above the header");
        let content = if line == header.line { Ok(Content::Header) } else { Err(above) };
        records.push(Record { line, content });
    }
    let rows = Rows::new(lines(body, job), &header, Edition::default());
    for row in (if job && !has_header { rows.of_one_line() } else { rows }).map_while(Result::ok) {
        let content = match row.cells {
            Ok(cells) if cells.is_empty() && !job => continue,
            Ok(cells) if cells.is_empty() => Err(blank()),
            Ok(mut cells) => {
                let field = |&(index, name): &(usize, &String)| {
                    Some((name.clone(), std::mem::take(cells.get_mut(index)?).into()))
                };
                let fields: Map<_, _> = used.iter().map_while(field).collect();
                if let Some(Value::String(cell)) = table::field(&fields, PARAMETERS) {
                    lease.grow(tasks::parsing_cost(cell.as_bytes()))?;
                }
                content(&fields, task, &prompt, has_parameters).map_err(ApiError::invalid)
            }
            Err(Unreadable::Cells { row, .. }) if !has_header => {
                let problem =
                    format!("the row has {row} cells, and no header says which is the input");
                Err(ApiError::invalid(problem).fix(NAME_A_COLUMN))
            }
            Err(problem) => Err(unreadable(problem)),
        };
        if let Ok(Content::Request(_)) = content {
            lease.grow(REQUEST_BYTES)?;
        }
        if let Some(notice) = row.notice {
            notices.push(format!("line {}: {notice}", row.line));
        }
        records.push(Record { line: row.line, content });
    }
    Ok(Table { records, has_header, notices })
}

fn lines(body: &[u8], job: bool) -> Box<dyn Iterator<Item = std::io::Result<Line>> + '_> {
    // A job does not cut at a lone CR, so its lines would not match ours.
    let line = |(number, bytes): (_, &[u8])| {
        Ok(Line { number, bytes: bytes.into(), cut: bytes.len() > MAX_RECORD_BYTES })
    };
    if job {
        Box::new((1..).zip(records::lines(body)).map(line))
    } else {
        Box::new(Lines::new(body))
    }
}

fn find_header(
    body: &[u8],
    asked: &Prompt,
    job: bool,
    notices: &mut Notices,
) -> Result<Option<Header>, ApiError> {
    let sample = table::sample(lines(&body[..body.len().min(table::SAMPLE_BYTES)], job), None);
    let refusal = |problem, fix| {
        Err(ApiError::invalid(problem).fix(fix).logged_as("the table's header is unclear"))
    };
    match Header::find(&sample, asked, Edition::default()) {
        Ok(header) if job && !is_certain(&header, sample.len()) => Ok(None),
        Ok(header) => {
            if header.line > 1 && !job {
                notices.push("the lines above the header were skipped");
            }
            Ok(Some(header))
        }
        // Only the first piece of a file has the header.
        Err(_) if job => Ok(None),
        Err(NoHeader::Doubtful(problem)) => {
            refusal(problem, "Put the header on the first line, with a column named `inputs`.")
        }
        Err(NoHeader::Absent(problem)) if sample.len() > 1 && table::is_table(&sample, asked) => {
            refusal(format!("line {}: {problem}", sample[0].number), NAME_A_COLUMN)
        }
        Err(NoHeader::Absent(_)) => {
            notices.push("no column is named `inputs`, so every line is an input");
            Ok(None)
        }
    }
}

/// A job's piece may begin anywhere in its file, so there a word such as `document` is a record,
/// unless rows follow it.
fn is_certain(header: &Header, lines: usize) -> bool {
    let has = |name| header.cells.iter().any(|cell| table::same_name(cell, name));
    has(INPUTS)
        || has("question") && has("context")
        || header.line == 1 && (lines > 1 || ["input", "text", "prompt"].into_iter().any(has))
}

/// A caller has no flag to choose a column with, so the choice is made and named.
fn settle(asked: &Prompt, header: &Header, notices: &mut Notices) -> Prompt {
    let settled = asked.settle(&header.cells);
    let likeliest = Prompt::likeliest(&header.cells).filter(|_| matches!(asked, Prompt::Obvious));
    let (prompt, doubt) = match (settled, likeliest) {
        (Ok(prompt), _) => (prompt.clone(), asked.doubt(&prompt)),
        (Err(_), Some(name)) => {
            let doubt = format!("`{name}` is taken for the prompt; to choose, name one `inputs`");
            (Prompt::Column(name.clone()), Some(doubt))
        }
        (Err(problem), None) => (asked.clone(), Some(excerpt(&problem, 200))),
    };
    doubt.into_iter().for_each(|doubt| notices.push(doubt));
    prompt
}

fn content(
    fields: &Map<String, Value>,
    task: &Task,
    prompt: &Prompt,
    has_parameters: bool,
) -> Result<Content<'static>, String> {
    // The toolkit answers an empty cell of `inputs`.
    let given = fields.get(INPUTS).cloned().or_else(|| table::parts(task, fields));
    let body = match given.map_or_else(|| prompt.inputs(fields), Ok)? {
        Value::String(text) if !has_parameters => return Ok(Content::Text(text.into())),
        inputs if !has_parameters => json!({INPUTS: inputs}),
        inputs => {
            let mut parameters = table::own_parameters(fields)?;
            parameters.extend(table::adapter_fields(fields));
            json!({INPUTS: inputs, PARAMETERS: parameters})
        }
    };
    Ok(Content::Request(Box::new(body)))
}
