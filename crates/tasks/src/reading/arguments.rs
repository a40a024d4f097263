//! A task's parameters, taken out by name until only those that it does not know are left.

use serde_json::{Map, Value};

use super::pass::Pass;
use super::tokens::Fit;
use crate::error::Error;
use crate::json::{FromJson, excerpt, shorten};
use crate::request::LongInput;
use crate::task::Reading;

/// They cannot change an answer. A batch job gives every record a seed.
const HARMLESS: [&str; 5] = ["batch_size", "num_workers", "padding", "return_tensors", "seed"];
/// Sent to every task by habit. The pipelines that have no use for them ignore them.
const HABITUAL: [&str; 2] = ["truncation", "max_length"];

pub struct Arguments {
    given: Map<String, Value>,
    known: Vec<&'static str>,
}

pub fn object(name: &str, value: Option<Value>) -> Result<Map<String, Value>, Error> {
    match value {
        None | Some(Value::Null) => Ok(Map::new()),
        Some(Value::Object(entries)) => Ok(entries),
        Some(other) => {
            Err(Error::invalid(format!("`{name}` must be an object. Given: {}", excerpt(&other))))
        }
    }
}

impl Arguments {
    pub fn new(given: Map<String, Value>) -> Self {
        Self { given, known: Vec::new() }
    }

    pub fn is(&self, name: &str, word: &str) -> bool {
        self.given.get(name).is_some_and(|value| value == word)
    }

    /// Even as null.
    pub fn has(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    pub fn value(&mut self, name: &'static str) -> Option<Value> {
        self.known.push(name);
        self.given.shift_remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: FromJson>(&mut self, name: &'static str) -> Result<Option<T>, Error> {
        let refuse = |value| {
            Error::invalid(format!("`{name}` must be {}. Given: {}", T::expected(), excerpt(value)))
        };
        let value = self.value(name);
        value.as_ref().map(|value| T::from_json(value).ok_or_else(|| refuse(value))).transpose()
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

    /// One of some words, in any letter case.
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
    pub fn long_input(&mut self, pass: &Pass) -> Result<LongInput, Error> {
        Ok(self.take("long_input")?.unwrap_or(pass.service.settings().long_input))
    }

    /// The same for a task that can read windows, given whether the request sizes them. One that
    /// does has asked for windows, whatever the operator chose.
    pub fn long_input_or_windows(
        &mut self,
        pass: &Pass,
        sizes_windows: bool,
    ) -> Result<LongInput, Error> {
        let usual =
            if sizes_windows { LongInput::Auto } else { pass.service.settings().long_input };
        Ok(self.take("long_input")?.unwrap_or(usual))
    }

    /// What the tokenizer's parameters say to do with a long input.
    pub fn fit(&mut self, pass: &Pass) -> Result<Fit, Error> {
        let length = self.count("max_length", usize::MAX)?;
        let cut = length.unwrap_or(pass.service.text().trained_length());
        let long_input = self.long_input(pass)?;
        if self.take("add_special_tokens")? == Some(false) {
            return Err(crate::body::unsupported(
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
    pub fn finish(self, pass: &Pass) -> Result<(), Error> {
        let is_strict = matches!(pass.task, Reading::Classes | Reading::Entities | Reading::Masks);
        for (name, value) in &self.given {
            if HABITUAL.contains(&name.as_str()) {
                pass.notice(format!("`{name}` was ignored: this task takes `long_input` instead"));
            } else if !(value.is_null() || HARMLESS.contains(&name.as_str())) {
                let (name, task) = (shorten(name), pass.service.task());
                let fix = match crate::body::nearest(name, self.known.iter().copied()) {
                    Some(near) => format!("Did you mean `{near}`?"),
                    None => "Remove it; docs/tasks.md lists the names.".into(),
                };
                if is_strict {
                    let problem = format!("`{name}` is not a parameter of {task}");
                    return Err(Error::invalid(problem).fix(fix));
                }
                pass.notice(format!("`{name}` was ignored: {task} has no such parameter. {fix}"));
            }
        }
        Ok(())
    }
}
