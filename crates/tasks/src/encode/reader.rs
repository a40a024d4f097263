//! Reads an encoder task's inputs and parameters. Parameters are taken out by name, until only those
//! that the task does not know are left.

use serde_json::{Map, Value};

use super::tokens::{Fit, Text};
use crate::decoders::File;
use crate::error::Error;
use crate::files::Given;
use crate::head::Head;
use crate::input::{Inputs, LongInput, Notices};
use crate::labels::Labels;
use crate::model::ModelInfo;
use crate::parameters::pipelines;
use crate::parameters::value::{self, FromJson, kind, nearest, object, shorten};
use crate::task::EncoderTask;

/// Parameters that cannot change an answer. A batch job gives every record a seed.
const HARMLESS: [&str; 7] =
    ["cache_salt", "batch_size", "num_workers", "padding", "return_tensors", "seed", "timeout"];
/// Parameters that are sent to every task by habit. The pipelines that have no use for them ignore them.
const HABITUAL: [&str; 2] = ["truncation", "max_length"];

pub struct Reader<'a> {
    pub model: &'a ModelInfo,
    pub head: &'a Head,
    pub labels: &'a Labels,
    pub task: EncoderTask,
    pub notices: &'a mut Notices,
    given: Map<String, Value>,
    known: Vec<&'static str>,
    /// A file that came in place of `inputs`.
    attached: Option<File>,
}

impl<'a> Reader<'a> {
    pub fn new(
        model: &'a ModelInfo,
        labels: &'a Labels,
        task: EncoderTask,
        given: Map<String, Value>,
        notices: &'a mut Notices,
    ) -> Result<Self, Error> {
        Ok(Self {
            model,
            head: model.head()?,
            labels,
            task,
            notices,
            given,
            known: Vec::new(),
            attached: None,
        })
    }

    /// The inputs as JSON. A file is kept for [`Self::files`].
    pub fn attach(&mut self, inputs: Given) -> Result<Value, Error> {
        match inputs {
            Given::Json(inputs) => return Ok(inputs),
            Given::File(file) if self.head.vision.is_some() => self.attached = Some(file),
            Given::File(_) => {
                return Err(Error::invalid("this model takes only text").fix(self.task.example()));
            }
        }
        Ok(Value::Null)
    }

    pub fn attached(&mut self) -> Option<File> {
        self.attached.take()
    }

    /// One image, or a list of them.
    pub fn files(&mut self, inputs: Value) -> Result<Inputs<File>, Error> {
        self.attached().map_or(Given::Json(inputs), Given::File).files(self.model.settings.files)
    }

    /// One input, or a list of them.
    pub fn inputs<T>(
        &self,
        inputs: Value,
        read: impl Fn(Value) -> Result<T, Error>,
    ) -> Result<Inputs<T>, Error> {
        let Value::Array(items) = inputs else { return read(inputs).map(Inputs::one) };
        self.model.check_count(items.len())?;
        Inputs::read(items, read)
    }

    /// One text, or a list of them.
    pub fn text_inputs(&self, inputs: Value) -> Result<Inputs<Text>, Error> {
        self.inputs(inputs, |input| self.text("inputs", input))
    }

    /// The refusal of an input that is not what `name` must be.
    pub fn misshapen(&self, name: &str, expected: &str, given: &Value) -> Error {
        Error::invalid(format!("`{name}` must be {expected}. Given: {}", kind(given)))
            .fix(self.task.example())
    }

    pub fn text(&self, name: &str, value: Value) -> Result<Text, Error> {
        match value {
            Value::String(text) => Ok(text.into()),
            other => Err(self.misshapen(name, "a string", &other)),
        }
    }

    pub fn texts(&self, name: &str, value: Value) -> Result<Vec<Text>, Error> {
        let Value::Array(items) = value else {
            return Err(self.misshapen(name, "a list of strings", &value));
        };
        let name = format!("{name}[]");
        items.into_iter().map(|item| self.text(&name, item)).collect()
    }

    /// The longest input that both the tokenizer and the server take.
    pub fn usual_length(&self) -> usize {
        self.model.usual_length(self.task)
    }

    pub fn is(&self, name: &str, word: &str) -> bool {
        self.given.get(name).is_some_and(|value| value == word)
    }

    /// Whether the parameter is given, even as null.
    pub fn has(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    pub fn value(&mut self, name: &'static str) -> Option<Value> {
        debug_assert!(
            HARMLESS.contains(&name) || pipelines::of(self.task).any(|it| it.name == name),
            "`{name}` is not declared in parameters/pipelines.rs"
        );
        self.known.push(name);
        self.given.shift_remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: FromJson>(&mut self, name: &'static str) -> Result<Option<T>, Error> {
        value::read(name, &self.value(name).unwrap_or_default())
    }

    pub fn count(&mut self, name: &'static str, most: usize) -> Result<Option<usize>, Error> {
        match self.take(name)? {
            Some(count) if !(1..=most).contains(&count) => {
                let range = if most == usize::MAX {
                    "at least 1".into()
                } else {
                    format!("from 1 to {most}")
                };
                Err(Error::invalid(format!("`{name}` must be {range}. Given: {count}")))
            }
            count => Ok(count),
        }
    }

    /// Takes a parameter that is one of some words, in any letter case.
    pub fn choice<T: Copy>(
        &mut self,
        name: &'static str,
        among: &[(&str, T)],
    ) -> Result<Option<T>, Error> {
        let Some(word) = self.take::<String>(name)? else { return Ok(None) };
        let chosen = among.iter().find(|choice| choice.0.eq_ignore_ascii_case(&word));
        chosen.map(|choice| Some(choice.1)).ok_or_else(|| {
            let words: Vec<_> = among.iter().map(|choice| choice.0).collect();
            Error::invalid(format!(
                "`{name}` must be one of {}. Given: {:?}",
                words.join(", "),
                shorten(&word)
            ))
        })
    }

    /// Takes the entries of an object such as `tokenizer_kwargs` for parameters.
    pub fn unnest(&mut self, name: &'static str) -> Result<(), Error> {
        let entries = object(name, self.value(name))?;
        self.given.extend(entries);
        Ok(())
    }

    /// What the request, or else the operator, chose for an input over the limit.
    pub fn long_input(&mut self) -> Result<LongInput, Error> {
        Ok(self.take("long_input")?.unwrap_or(self.model.settings.long_input))
    }

    /// As [`Self::long_input`], for a task that can read windows, given whether the request sizes them. One that
    /// does has asked for windows, whatever the operator chose.
    pub fn long_input_or_windows(&mut self, sizes_windows: bool) -> Result<LongInput, Error> {
        let usual = if sizes_windows { LongInput::Auto } else { self.model.settings.long_input };
        Ok(self.take("long_input")?.unwrap_or(usual))
    }

    /// What the tokenizer's parameters say to do with a long input.
    pub fn fit(&mut self) -> Result<Fit, Error> {
        let length = self.count("max_length", usize::MAX)?;
        let cut = length.unwrap_or(self.model.tokenizer.trained_length());
        let long_input = self.long_input()?;
        if self.take("add_special_tokens")? == Some(false) {
            return Err(Error::unsupported(
                "add_special_tokens",
                "an input without its special tokens",
            ));
        }
        let strategies = [
            ("longest_first", Some(Fit::Cut(cut))),
            ("only_first", Some(Fit::CutFirst(cut))),
            ("only_second", Some(Fit::CutSecond(cut))),
            ("do_not_truncate", None),
        ];
        let asked = if self.given.get("truncation").is_some_and(Value::is_string) {
            self.choice("truncation", &strategies)?.flatten()
        } else {
            // A length alone is an order to truncate, unless it is one to pad to.
            let implied =
                length.is_some() && self.given.get("padding").is_none_or(|it| it == false);
            self.take("truncation")?.unwrap_or(implied).then_some(Fit::Cut(cut))
        };
        asked.map_or_else(|| Fit::choose(long_input, Fit::Refuse(usize::MAX)), Ok)
    }

    /// Refuses a name that is left if the pipeline would, and suggests the nearest that it has.
    pub fn finish(self) -> Result<(), Error> {
        let is_strict = matches!(
            self.task,
            EncoderTask::Classify
                | EncoderTask::Entities
                | EncoderTask::FillMask
                | EncoderTask::ClassifyImage
        );
        for (name, value) in &self.given {
            if self.notices.is_full() && !is_strict {
                break;
            }
            if HABITUAL.contains(&name.as_str()) {
                self.notices
                    .push(format!("`{name}` was ignored: this task takes `long_input` instead"));
            } else if !(value.is_null() || HARMLESS.contains(&name.as_str())) {
                let name = shorten(name);
                let task = &self.model.task;
                let fix = match nearest(name, self.known.iter().copied()) {
                    Some(near) => format!("Did you mean `{near}`?"),
                    None => "Remove it; docs/tasks.md lists the names.".into(),
                };
                if is_strict {
                    let problem = format!("`{name}` is not a parameter of {task}");
                    return Err(Error::invalid(problem).fix(fix));
                }
                self.notices
                    .push(format!("`{name}` was ignored: {task} has no such parameter. {fix}"));
            }
        }
        Ok(())
    }
}

/// Some pipelines answer a list of one as they answer its item.
pub fn unwrapped(inputs: Value) -> Value {
    match inputs {
        Value::Array(mut items) if items.len() == 1 && !items[0].is_array() => items.remove(0),
        other => other,
    }
}
