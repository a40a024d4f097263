//! The bodies of `/invocations`: each task's inputs and parameters, and an example.

use serde_json::{Map, Value, json};
use tasks::parameters::value::{list_of as list, one_or_list_of as one_or_list, typed as of};
use tasks::parameters::{described, pipelines};
use tasks::{EncoderTask, Task};

use super::schema::{ANY_REQUEST, about, named, object, with_example};
use crate::format::JSON;

/// A task that a server has, with what an example for it must say.
pub struct Offered {
    pub task: Task,
    /// The name that chooses the model, on a server of several.
    pub model: Option<String>,
    pub mask_token: Option<String>,
}

impl Offered {
    pub(super) fn every_task() -> Vec<Self> {
        Task::all().map(|task| Self { task, model: None, mask_token: None }).collect()
    }

    fn example(&self) -> Value {
        let ship = "The Mary Anne left Bristol on Monday with a cargo of tea.";
        let texts = ["The ship is loaded.", "I like tea."];
        let labels = json!({"candidate_labels": ["shipping", "cooking"]});
        let file = "THE FILE IN BASE64";
        let mut body = match self.task {
            Task::Transcription => json!({"inputs": file}),
            Task::Conversational => json!({"inputs": {"text": "Name a colour."}}),
            Task::Encoder(task) => match task {
                EncoderTask::Questions => {
                    json!({"inputs": {"question": "What is the cargo?", "context": ship}})
                }
                EncoderTask::FillMask => {
                    let mask = self.mask_token.as_deref().unwrap_or("[MASK]");
                    json!({"inputs": format!("The ship is in the {mask}.")})
                }
                EncoderTask::ZeroShot => json!({"inputs": ship, "parameters": labels}),
                EncoderTask::Similarity => {
                    json!({"inputs": {"source_sentence": ship, "sentences": texts}})
                }
                EncoderTask::Rank => json!({"inputs": {"query": "Is it loaded?", "texts": texts}}),
                EncoderTask::ClassifyImage | EncoderTask::ImageFeatures => json!({"inputs": file}),
                EncoderTask::ZeroShotImage => json!({"inputs": file, "parameters": labels}),
                EncoderTask::Classify
                | EncoderTask::Entities
                | EncoderTask::Features
                | EncoderTask::Embed
                | EncoderTask::Sparse => json!({"inputs": ship}),
            },
            _ => json!({"inputs": ship, "parameters": {"max_new_tokens": 20}}),
        };
        if let Some(name) = &self.model {
            body["model"] = name.as_str().into();
        }
        body
    }
}

/// Begins the names of a task's schemas, as `FillMask` does. The tasks that take a prompt share theirs.
fn title(task: &Task) -> String {
    if task.is_text_to_text() {
        return "Generate".into();
    }
    task.to_string().split('-').map(|word| word[..1].to_uppercase() + &word[1..]).collect()
}

/// The name of the schema of a task's `parameters`.
pub fn parameters_name(task: &Task) -> String {
    match task {
        Task::Encoder(_) | Task::Transcription => format!("{}Parameters", title(task)),
        _ => "Parameters".into(),
    }
}

fn inputs(task: &Task) -> Value {
    let text = || of("string");
    let texts = || list(of("string"));
    let file = || about(one_or_list(text()), "A file in base64 or as a `data:` URL, or a list.");
    let pair =
        |keys: [&str; 2], second: Value| object(&keys, json!({keys[0]: text(), keys[1]: second}));
    match task {
        Task::Transcription => file(),
        Task::Conversational => about(
            object(
                &["text"],
                json!({"text": text(), "past_user_inputs": texts(), "generated_responses": texts()}),
            ),
            "The user's turn, and the earlier turns of each side. The oldest tokens are dropped to \
             leave room for the parameter `minimum_tokens`, which is 10 by default.",
        ),
        Task::Encoder(task) => match task {
            EncoderTask::Classify => about(
                one_or_list(json!({"anyOf": [text(), pair(["text", "text_pair"], text())]})),
                "A text, a pair of texts, or a list of either.",
            ),
            EncoderTask::Questions => about(
                one_or_list(pair(["question", "context"], text())),
                "A question and the text that holds its answer, or a list of such pairs.",
            ),
            EncoderTask::Similarity => about(
                pair(["source_sentence", "sentences"], texts()),
                "A text, and the texts to compare it with.",
            ),
            EncoderTask::Rank => about(
                json!({"anyOf": [pair(["query", "texts"], texts()), one_or_list(texts())]}),
                "A query and the texts to rank; or a pair of texts to score, or a list of pairs.",
            ),
            EncoderTask::FillMask => {
                about(one_or_list(text()), "A text that holds the mask token, or a list of them.")
            }
            EncoderTask::ClassifyImage
            | EncoderTask::ImageFeatures
            | EncoderTask::ZeroShotImage => file(),
            EncoderTask::Entities
            | EncoderTask::Features
            | EncoderTask::ZeroShot
            | EncoderTask::Embed
            | EncoderTask::Sparse => about(one_or_list(text()), "A text, or a list of them."),
        },
        _ => about(
            one_or_list(json!({"anyOf": [text(), list(named("Message"))]})),
            "A prompt, a chat's messages, or a list of either.",
        ),
    }
}

pub(super) fn schemas(offered: &[Offered]) -> Value {
    let mut any = Vec::new();
    for Offered { task, .. } in offered {
        let others: &[&str] = match task {
            Task::Encoder(_) if task.embeds() => &["Embedding"],
            Task::Encoder(_) | Task::Transcription => &[],
            _ => &["Chat", "Response", "Completion"],
        };
        for title in [&title(task)[..]].iter().chain(others) {
            let schema = named(&format!("{title}Request"));
            if !any.contains(&schema) {
                any.push(schema);
            }
        }
    }
    let mut schemas = json!({ANY_REQUEST: {"anyOf": any}});
    for offered in Offered::every_task() {
        let task = &offered.task;
        let parameters = parameters_name(task);
        let mut keys = json!({
            "inputs": inputs(task),
            "parameters": named(&parameters),
            "model": super::requests::model(),
        });
        if !matches!(task, Task::Encoder(_) | Task::Transcription) {
            keys["stream"] = described(
                of("boolean"),
                "Gives an event for each token, on `/invocations`. Default: false.",
            );
        }
        schemas[format!("{}Request", title(task))] =
            with_example(object(&["inputs"], keys), offered.example());
        schemas[parameters] = object(&[], pipelines::schemas(task));
    }
    schemas
}

/// The media types that `/invocations` takes. A viewer shows the first.
pub(super) fn content(offered: &[Offered]) -> Value {
    let example = |it: &Offered| {
        let name = it.model.as_ref().map_or(String::new(), |name| format!("{name}: "));
        (format!("{name}{}", it.task), json!({"value": it.example()}))
    };
    let text = |meaning, example: String| json!({"schema": about(of("string"), meaning), "example": example});
    let file = json!({"type": "string", "format": "binary"});
    let file = json!({"schema": about(file, "An image or a recording.")});
    let mut content = Map::new();
    if offered.iter().all(|it| it.task.takes_files()) {
        content.insert("application/octet-stream".into(), file.clone());
    }
    let examples = Map::from_iter(offered.iter().map(example));
    content.insert(JSON.into(), json!({"schema": named(ANY_REQUEST), "examples": examples}));
    if offered.iter().any(|it| !it.task.takes_files()) {
        let rows = "inputs\nThe ship is loaded.\nI like tea.";
        content.insert("text/csv".into(), text("An input in each row.", rows.into()));
        content.insert("text/plain".into(), text("One input.", "The ship is loaded.".into()));
    }
    if offered.iter().any(|it| it.task.takes_files()) {
        content.insert("application/octet-stream".into(), file);
    }
    content.into()
}
