//! From a row of any format to the request that it stands for.

use std::io;

use serde_json::{Map, Value, json};
use wire::table::{self, CELL_BYTES, Header, ID, INPUTS, PARAMETERS, Prompt, TEXT, own_parameters};
use wire::text::Unreadable;

pub type Rows<'a> = Box<dyn Iterator<Item = io::Result<Row>> + 'a>;

/// What a row and its request take besides their text.
const ROW_BYTES: usize = 1 << 10;

/// A record as its file has it.
pub struct Row {
    /// The line on which the row starts, counting from 1.
    pub line: usize,
    pub fields: Result<Map<String, Value>, String>,
    /// Roughly the bytes of memory that the row takes.
    pub weight: usize,
    pub notice: Option<String>,
    /// The id as it was written, if `fields` could not keep it.
    pub exact_id: Option<String>,
    /// Whether it is a bare text, whose one field has a name of our making.
    pub is_text: bool,
}

impl Row {
    pub fn new(line: usize, fields: Map<String, Value>, weight: usize) -> Self {
        Self {
            line,
            fields: Ok(fields),
            weight: ROW_BYTES + weight,
            notice: None,
            exact_id: None,
            is_text: false,
        }
    }

    pub fn text(line: usize, text: String) -> Self {
        let weight = text.len();
        let fields = Map::from_iter([(TEXT.to_owned(), text.into())]);
        Self { is_text: true, ..Self::new(line, fields, weight) }
    }

    /// `None` if it is blank.
    pub fn of_table(row: table::Row, header: &Header) -> Option<Self> {
        let cells = match row.cells {
            Ok(cells) if cells.is_empty() => return None,
            Ok(cells) => header.names.iter().cloned().zip(cells),
            Err(problem) => return Some(Self::bad(row.line, explain(problem))),
        };
        let mut weight = 0;
        let field = |(name, cell): (String, String)| {
            weight += CELL_BYTES + name.len() + cell.len();
            (name, cell.into())
        };
        let fields = cells.map(field).collect();
        Some(Self { notice: row.notice, ..Self::new(row.line, fields, weight) })
    }

    pub fn bad(line: usize, problem: String) -> Self {
        Self { fields: Err(problem), ..Self::new(line, Map::new(), 0) }
    }
}

pub fn explain(problem: Unreadable) -> String {
    format!("{problem}. {}", problem.fix().unwrap_or("Name its encoding with --encoding."))
}

/// All that the output says of a record besides its answer.
pub struct Record {
    /// The record's index among all of the input's records, from 0.
    pub index: u64,
    /// Where the record is, for messages: `line 2`, for example.
    pub place: String,
    /// The record's id, as JSON text.
    pub id: Option<String>,
    pub fields: Map<String, Value>,
    pub notices: Vec<String>,
    pub weight: usize,
}

#[derive(Clone)]
pub struct Request {
    /// `inputs`, any keys that choose an adapter, and for a handler the record's other keys.
    pub body: Map<String, Value>,
    /// The record's parameters, merged over the job's. `None` leaves the key out.
    pub parameters: Option<Map<String, Value>>,
    /// The sampling seed, for a record that has none of its own.
    pub seed: Option<u64>,
}

impl Request {
    pub fn into_body(mut self) -> Value {
        if let Some(seed) = self.seed {
            self.parameters.get_or_insert_default().insert("seed".into(), seed.into());
        }
        self.body.extend(self.parameters.map(|all| (PARAMETERS.to_owned(), all.into())));
        self.body.into()
    }
}

/// A record with its request, or with what is wrong with it.
pub type Entry = (Record, Result<Request, String>);

/// What every record of a job gets.
#[derive(Clone, Default)]
pub struct Defaults {
    pub parameters: Map<String, Value>,
    pub seed: u64,
    /// The task, whose inputs may have several parts, unless the user has said what the prompt is.
    pub task: Option<tasks::Task>,
    /// A handler gets the whole record.
    pub has_handler: bool,
}

impl Record {
    /// The output repeats a file's name, and never the `inputs` that stand for the file.
    pub fn of_file(
        index: u64,
        name: String,
        row: Row,
        inputs: Result<String, String>,
        defaults: &Defaults,
    ) -> Entry {
        let parameters = Some(defaults.parameters.clone());
        let request = inputs.map(|inputs| {
            // A task that takes texts too must be told which this is.
            let takes_texts = defaults.task.as_ref().is_some_and(|task| !task.takes_files());
            let inputs = if takes_texts { json!({"image": inputs}) } else { inputs.into() };
            let body = Map::from_iter([(INPUTS.into(), inputs)]);
            Request { body, parameters, seed: Some(seed(defaults.seed, index)) }
        });
        let (id, fields) = (Some(Value::from(&*name).to_string()), row.fields.unwrap_or_default());
        (Self { index, place: name, id, fields, notices: Vec::new(), weight: row.weight }, request)
    }

    pub fn read(
        index: u64,
        place: String,
        row: Row,
        prompt: &Prompt,
        defaults: &Defaults,
    ) -> Entry {
        let Row { fields, weight, notice, exact_id, is_text, .. } = row;
        let request = fields.as_ref().map_err(String::clone).and_then(|fields| {
            let parameters = wire::layered(&defaults.parameters, own_parameters(fields)?);
            let seed = (!parameters.contains_key("seed")).then(|| seed(defaults.seed, index));
            let gathered = defaults.task.as_ref().and_then(|task| table::parts(task, fields));
            let inputs = gathered.map_or_else(|| prompt.inputs(fields), Ok);
            let is_whole = defaults.has_handler && !is_text;
            let mut body =
                if is_whole { fields.clone() } else { table::adapter_fields(fields).collect() };
            // A request, or a record that only the handler understands, goes as to a server.
            let is_chosen = matches!(prompt, Prompt::Column(_) | Prompt::Template(_));
            if is_whole && !is_chosen && (fields.contains_key(INPUTS) || inputs.is_err()) {
                let has_parameters = fields.contains_key(PARAMETERS) || !parameters.is_empty();
                return Ok(Request {
                    body,
                    parameters: has_parameters.then_some(parameters),
                    seed,
                });
            }
            body.insert(INPUTS.into(), inputs?);
            Ok(Request { body, parameters: Some(parameters), seed })
        });
        let fields = fields.unwrap_or_default();
        let id = table::field(&fields, ID).filter(|id| !id.is_null() && *id != "");
        // pandas writes an empty cell as `NaN`, which the output's JSON cannot hold.
        let id = id.filter(|id| tasks::python_json::is_finite(id));
        let id = exact_id.or_else(|| id.map(Value::to_string));
        let mut notices = Vec::from_iter(notice);
        if matches!(prompt, Prompt::Obvious) && !defaults.has_handler {
            notices.extend(strays(&fields));
        }
        (Self { index, place, id, fields, notices, weight }, request)
    }
}

fn strays(fields: &Map<String, Value>) -> impl Iterator<Item = String> {
    let is_parameter =
        |key: &&String| *key == "max_tokens" || tasks::Parameters::NAMES.contains(&key.as_str());
    let notice = |key| format!("`{key}` was ignored: it belongs inside `parameters`");
    let is_unread = |key: &&String| {
        *key != table::ADAPTER_ID && table::beside_messages(fields).all(|(name, _)| name != *key)
    };
    fields.keys().filter(is_parameter).filter(is_unread).map(notice)
}

/// SplitMix64's output number `index`, cut to what a JSON reader keeps exactly. A change to this
/// needs a new version of the progress format.
fn seed(job: u64, index: u64) -> u64 {
    let mut state = job.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (state ^ (state >> 31)) >> 11
}
