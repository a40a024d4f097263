//! `automatic-speech-recognition`, as transformers has it for Whisper.

mod listener;
mod options;
mod segments;

use engine::Job;
use engine::client::Priority;
use serde_json::{Map, Value};

use self::listener::Listener;
use self::options::Options;
use crate::answer::{Answer, Sink, Summary};
use crate::budget::Lease;
use crate::cost;
use crate::decoders::File;
use crate::error::Error;
use crate::files::Given;
use crate::input::{Inputs, Notices};
use crate::list::is_bulk;
use crate::model::ModelInfo;
use crate::service::Service;
use crate::task::Task;
use crate::whisper::Speech;

/// A request to transcribe or translate, which has been checked against the model.
pub struct Transcribe {
    inputs: Inputs<File>,
    options: Box<Options>,
    /// Whether each segment must say how likely it is to be silence, which takes a step more.
    pub weighs_silence: bool,
}

impl Transcribe {
    /// `is_pipeline` adds the defaults of transformers' pipeline to those of the model.
    pub fn read(
        model: &ModelInfo,
        inputs: Given,
        parameters: Map<String, Value>,
        is_pipeline: bool,
        notices: &mut Notices,
    ) -> Result<Self, Error> {
        let options = Options::read(model, speech(model)?, parameters, is_pipeline, notices)?;
        let weighs_silence = options.most_silence.is_some();
        Ok(Self {
            inputs: inputs.files(model.settings.files)?,
            options: Box::new(options),
            weighs_silence,
        })
    }

    pub fn shows_timestamps(&self) -> bool {
        self.options.has_timestamps
    }

    pub fn shows_language(&self) -> bool {
        self.options.shows_language
    }

    pub(crate) async fn answer(
        self,
        service: &Service,
        priority: Priority,
        sink: Sink<'_>,
    ) -> Result<Summary, Error> {
        let Self { inputs: Inputs { items, is_list }, ref options, weighs_silence } = self;
        service.model.check_count(items.len())?;
        let speech = speech(&service.model)?;
        let priority =
            if is_bulk(items.len(), speech.spectrogram.window) { Priority::Bulk } else { priority };
        let transcribe = |file: File| async move {
            let recording = service.decoders()?.recording(&file, speech.spectrogram).await?;
            Listener::new(service, speech, options, priority, weighs_silence).hear(&recording).await
        };
        let mut summary = Summary::default();
        let keep = |index, (transcript, own, mut lease): (_, Summary, Lease)| {
            let answer = Answer::Transcript(Box::new(transcript));
            lease.extend(cost::writing(&answer))?;
            sink(is_list.then_some(index), &answer).map(|()| summary.merge(&own))
        };
        service.inputs.each(items, is_list, 1, transcribe, keep).await?;
        Ok(summary)
    }
}

fn speech(model: &ModelInfo) -> Result<&Speech, Error> {
    model.check_does(&Task::Transcription)?;
    Ok(model.speech.as_ref().expect("a model that transcribes has it"))
}

/// Checks the model's own defaults, and takes a window of silence through the engine.
pub async fn warm_up(service: &Service) -> Result<(), Error> {
    let speech = speech(&service.model)?;
    let options = Options::read(&service.model, speech, Map::new(), true, &mut Notices::default())?;
    let floats = speech.spectrogram.input(&[], 0.0, 0).into();
    let job = Job { prompt: vec![0], floats, max_new_tokens: 1, ..Job::default() };
    Listener::new(service, speech, &options, Priority::Interactive, false).run(job).await.map(drop)
}
