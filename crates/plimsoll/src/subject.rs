//! What `run` and `batch` must know of a model before they can make a request of a text.

use anyhow::Result;
use batch::{Description, Passing};
use handler::Runner;
use serde_json::Value;
use store::ChatTemplate;
use tasks::Task;
use wire::Direct;

use crate::settings::{Settings, Usage};
use crate::start::Prepared;

#[derive(Clone, Default)]
pub struct Subject {
    /// The task whose inputs a record's columns may make.
    pub task: Option<Task>,
    pub has_handler: bool,
    /// Set if it takes images or recordings.
    pub media: Option<Passing>,
    /// Set if it is known to generate text from text.
    generator: Option<Task>,
    /// Set if it has a chat template.
    markers: Option<Vec<String>>,
    is_native: bool,
}

impl Subject {
    pub fn of_local(prepared: &Prepared) -> Result<Self> {
        let is_native = prepared.serving.is_planned();
        let config = prepared.files.config();
        let takes_files = engine::describe(config).is_ok_and(|it| it.media.is_some());
        let generator = match &prepared.serving.runner {
            // Of transformers' pipelines, only this one takes a chat.
            Runner::Fallback { task, .. } => {
                Task::named(task, config).ok().filter(|it| *it == Task::TextGeneration)
            }
            Runner::Engine | Runner::Script => prepared.task().filter(Task::is_text_to_text),
        };
        Ok(Self {
            task: prepared.task(),
            has_handler: prepared.serving.script.is_some(),
            media: (takes_files && is_native).then_some(Passing::ByPath),
            markers: if generator.is_some() {
                ChatTemplate::markers_of(&prepared.files.0)?
            } else {
                None
            },
            generator,
            is_native,
        })
    }

    /// Before a server has been asked. Its columns follow only a task that the user names.
    pub fn of_remote(settings: &Settings) -> Self {
        let task = settings.task.as_deref().and_then(named);
        let media = task.clone().filter(Task::takes_files).and(Some(Passing::Inline));
        // Where a server cannot say, the user's word is taken that it has a template.
        let markers = settings.system.as_ref().map(|_| Vec::new());
        let generator = markers.as_ref().map(|_| Task::TextGeneration);
        Self { task, media, markers, generator, ..Self::default() }
    }

    pub fn described(self, server: &Description) -> Self {
        let has_handler = server.has_handler;
        let Some(task) = &server.task else { return Self { has_handler, ..self } };
        let generator = named(task).filter(Task::is_text_to_text);
        Self {
            has_handler,
            generator,
            markers: server.chat_markers.clone(),
            is_native: true,
            ..self
        }
    }

    /// A handler decides for itself what a text means.
    pub fn direct(&self, settings: &Settings) -> Result<Option<Direct>, Usage> {
        let Settings { system, raw, .. } = settings;
        let task = self.generator.clone().filter(|_| !self.has_handler);
        let markers = self.markers.clone().filter(|_| task.is_some() && !raw);
        if system.is_some() && markers.is_none() {
            let why = match (raw, self.has_handler) {
                (true, _) => "--raw leaves it out",
                (_, true) => "this model's handler gets each text as it is",
                _ => "this model has none for its task",
            };
            return Err(Usage(format!(
                "--system goes into a chat template, and {why}; put it in the prompt"
            )));
        }
        Ok(task.map(|task| Direct {
            task,
            markers,
            system: system.clone(),
            is_native: self.is_native,
            is_raw: *raw,
        }))
    }

    /// Whether its answers are known to be no vectors.
    pub fn gives_no_vectors(&self) -> bool {
        use tasks::EncoderTask::{Embed, ImageFeatures, Rank, Similarity};
        let gives_them =
            |task: &Task| matches!(task, Task::Encoder(Embed | ImageFeatures | Rank | Similarity));
        !self.has_handler
            && self.task.as_ref().or(self.generator.as_ref()).is_some_and(|it| !gives_them(it))
    }
}

fn named(task: &str) -> Option<Task> {
    Task::named(task, &Value::Null).ok()
}
