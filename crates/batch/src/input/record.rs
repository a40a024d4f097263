//! From a row of any format to the request that it stands for.

use std::io;

use serde_json::{Map, Value, json};
use tasks::python_json;
use wire::openai::batch::{self as openai, Route};
use wire::table::{
    self, CELL_BYTES, Edition, Header, ID, INPUTS, PARAMETERS, Prompt, Revised, TEXT,
    own_parameters,
};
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
    /// The numbers that `fields` may have rounded, each as the text that it was written in.
    pub exact: Map<String, Value>,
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
            exact: Map::new(),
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
    /// Its index among the job's records, which in a trial are only some of the input's.
    pub ordinal: u64,
    /// Where the record is, for messages: `line 2`, for example.
    pub place: String,
    /// The record's id, as JSON text.
    pub id: Option<String>,
    pub fields: Map<String, Value>,
    pub notices: Vec<String>,
    pub weight: usize,
    /// The length of its prompt, which says how long it will take.
    pub prompt_bytes: usize,
    /// Whether an answer that is cut will have a notice, so that one without has ended by itself.
    pub reports_cuts: bool,
    /// Whether its answer will have a finish reason of its own, in OpenAI's shape.
    pub is_openai_generation: bool,
    /// Whether the first edition would read it otherwise.
    pub is_revised: bool,
}

#[derive(Clone)]
pub struct Request {
    /// `inputs`, any keys that choose an adapter, and for a handler the record's other keys.
    pub body: Map<String, Value>,
    /// The record's parameters, merged over the job's. `None` leaves the key out.
    pub parameters: Option<Map<String, Value>>,
    /// The sampling seed, for a record that has none of its own.
    pub seed: Option<u64>,
    /// Set if `body` is one of OpenAI's.
    pub route: Option<Route>,
}

impl Request {
    pub fn into_body(mut self) -> Value {
        if let Some(route) = self.route {
            let seed = self.seed.filter(|_| route != Route::Embeddings);
            self.body.extend(seed.map(|seed| ("seed".to_owned(), seed.into())));
            return self.body.into();
        }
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
    pub direct: Option<wire::Direct>,
    pub id_column: Option<String>,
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
            Request { body, parameters, seed: Some(seed(defaults.seed, index)), route: None }
        });
        let (id, fields) = (Some(Value::from(&*name).to_string()), row.fields.unwrap_or_default());
        (Self { id, fields, ..Self::new(index, name, row.weight) }, request)
    }

    fn new(index: u64, place: String, weight: usize) -> Self {
        let (id, fields, notices, reports_cuts, is_openai_generation, is_revised) =
            Default::default();
        let (ordinal, prompt_bytes) = (index, weight);
        Self {
            index,
            ordinal,
            place,
            id,
            fields,
            notices,
            weight,
            prompt_bytes,
            reports_cuts,
            is_openai_generation,
            is_revised,
        }
    }

    pub fn read(
        index: u64,
        place: String,
        row: Row,
        (prompt, edition): (&Prompt, Edition),
        defaults: &Defaults,
    ) -> Entry {
        let Row { fields, weight, notice, exact, is_text, .. } = row;
        let mut record =
            Self { notices: Vec::from_iter(notice), ..Self::new(index, place, weight) };
        let is_current = edition != Edition::First;
        let is_openai = is_current && fields.as_ref().is_ok_and(openai::is_request);
        let is_whole = defaults.has_handler && !is_text;
        let request = fields.as_ref().map_err(String::clone).and_then(|fields| {
            if is_openai {
                record.is_revised = true;
                return Request::of_openai(index, fields, defaults);
            }
            let revised = if is_current {
                table::revise(fields, prompt, is_whole)
            } else {
                Ok(Revised::default())
            };
            record.is_revised = !revised.as_ref().is_ok_and(|it| it.fields.is_none());
            let Revised { fields: revised, notices } = revised?;
            let fields = revised.as_ref().unwrap_or(fields);
            record.notices.extend(notices);
            if matches!(prompt, Prompt::Obvious) && !defaults.has_handler {
                record.notices.extend(strays(fields));
            }
            Request::read(index, fields, prompt, is_whole, defaults, &mut record.notices)
        });
        record.fields = fields.unwrap_or_default();
        let name =
            defaults.id_column.as_deref().unwrap_or(if is_openai { openai::CUSTOM_ID } else { ID });
        let digits = table::field(&exact, name).and_then(Value::as_str).map(String::from);
        record.id = digits.or_else(|| id_text(table::field(&record.fields, name)?));
        // No type of a table's columns holds these, so they are repeated as text.
        let is_whole_number = |digits: &str| !digits.contains(['.', 'e', 'E']);
        let long = exact.into_iter().filter(|(_, it)| it.as_str().is_some_and(is_whole_number));
        record.fields.extend(long);
        if let Ok(Request { body, parameters, route, .. }) = &request {
            record.prompt_bytes = body.values().map(text_bytes).sum();
            let asked = parameters.as_ref().and_then(|it| it.get(wire::WHOLE_ANSWERS));
            record.is_openai_generation = route.is_some_and(|route| route != Route::Embeddings);
            record.reports_cuts = record.is_openai_generation || asked.is_some_and(|it| it == true);
        }
        (record, request)
    }
}

impl Request {
    fn read(
        index: u64,
        fields: &Map<String, Value>,
        prompt: &Prompt,
        is_whole: bool,
        defaults: &Defaults,
        notices: &mut Vec<String>,
    ) -> Result<Self, String> {
        let mut parameters = wire::layered(&defaults.parameters, own_parameters(fields)?);
        let seed = (!parameters.contains_key("seed")).then(|| seed(defaults.seed, index));
        let gathered = defaults.task.as_ref().and_then(|task| table::parts(task, fields));
        let inputs = gathered.map_or_else(|| prompt.inputs(fields), Ok);
        let mut body =
            if is_whole { fields.clone() } else { table::adapter_fields(fields).collect() };
        // A request, or a record that only the handler understands, goes as to a server.
        let is_chosen = matches!(prompt, Prompt::Column(_) | Prompt::Template(_));
        if is_whole && !is_chosen && (fields.contains_key(INPUTS) || inputs.is_err()) {
            let has_parameters = fields.contains_key(PARAMETERS) || !parameters.is_empty();
            return Ok(Self {
                body,
                parameters: has_parameters.then_some(parameters),
                seed,
                route: None,
            });
        }
        let mut inputs = inputs?;
        if let Some(direct) = &defaults.direct {
            let filled = if let Prompt::Template(it) = prompt { Some((it, fields)) } else { None };
            notices.extend(direct.adapt(&mut inputs, &mut parameters, filled).map(String::from));
        }
        body.insert(INPUTS.into(), inputs);
        Ok(Self { body, parameters: Some(parameters), seed, route: None })
    }

    fn of_openai(
        index: u64,
        fields: &Map<String, Value>,
        defaults: &Defaults,
    ) -> Result<Self, String> {
        let (route, mut body) = openai::read(fields)?;
        let seed = body.get("seed").is_none_or(Value::is_null).then(|| seed(defaults.seed, index));
        if let Some((direct, messages)) =
            defaults.direct.as_ref().zip(body.get_mut(table::MESSAGES))
        {
            direct.add_system(messages);
        }
        Ok(Self { body, parameters: Some(defaults.parameters.clone()), seed, route: Some(route) })
    }
}

/// An id as strict JSON, which has no `NaN` or `Infinity`. `None` is an empty cell, which pandas
/// writes as `NaN`.
fn id_text(id: &Value) -> Option<String> {
    if id.is_null() || *id == "" || python_json::word(id) == Some("NaN") {
        return None;
    }
    let text = python_json::to_string(id);
    Some(if python_json::is_finite(id) { text } else { Value::from(text).to_string() })
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(entries) => entries.values().map(text_bytes).sum(),
        _ => 1,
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
