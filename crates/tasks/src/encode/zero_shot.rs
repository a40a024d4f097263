//! `zero-shot-classification`: each label is put in a sentence, and the model says whether the
//! text entails that.

use std::sync::Arc;

use serde_json::Value;

use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::{Fit, Text};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::math::{ranked, softmax};
use crate::parameters::value::{FromJson, excerpt};

const MAX_LABELS: usize = 1024;
/// The most bytes in a template or in a label.
const MAX_PHRASE_BYTES: usize = 4096;

pub struct ZeroShot {
    inputs: Inputs<Text>,
    labels: Vec<Value>,
    template: Template,
    /// Whether each label is scored alone, and not against the others.
    each_alone: bool,
    fit: Fit,
}

impl ZeroShot {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let labels = labels(reader.value("candidate_labels"))
            .map_err(|error| error.fix(reader.task.example()))?;
        let template = reader.take::<String>("hypothesis_template")?;
        let template = Template::parse(template.as_deref().unwrap_or("This example is {}."))?;
        let each_alone = reader.take("multi_class")?.or(reader.take("multi_label")?);
        let each_alone = each_alone == Some(true) || labels.len() == 1;
        let length = reader.usual_length();
        let fit = Fit::choose(reader.long_input()?, Fit::CutFirst(length))?;
        let inputs = reader.inputs(inputs, |input| match reader.text("inputs", input)? {
            text if text.is_empty() => Err(Error::invalid("`inputs` cannot be empty")),
            text => Ok(text),
        })?;
        Ok(Self { inputs, labels, template, each_alone, fit })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let Self { inputs, ref labels, ref template, each_alone, fit } = self;
        let length = fit.length();
        let (entailment, contradiction) = verdicts(encoder);
        let classify = |encoder: Arc<Encoder<'a>>, text| async move {
            let encoder = &encoder;
            let premise = &encoder.tokens(text, length).await?;
            let judge = |label: usize| async move {
                let hypothesis = encoder.tokens(template.fill(&labels[label]), length).await?;
                let encoded =
                    encoder.fit(premise, Some(&hypothesis), fit).map_err(|error| match fit {
                        Fit::Refuse(_) => error,
                        _ => error.fix("Shorten the label or `hypothesis_template`."),
                    });
                let scores = encoder.logits(encoded?).await?;
                let mut pair = [scores[entailment], scores[contradiction]];
                if each_alone {
                    softmax(&mut pair);
                }
                Ok(pair[0])
            };
            let mut scores = encoder.parts(labels.len(), judge).await?;
            if !each_alone {
                softmax(&mut scores);
            }
            let order = ranked(&scores, usize::MAX).into_iter();
            let (labels, scores): (Vec<_>, Vec<_>) =
                order.map(|at| (labels[at].clone(), scores[at])).unzip();
            Ok(Answer::Labels { text: premise.text.clone(), labels, scores })
        };
        encoder.answer_each(inputs, sink, classify).await
    }
}

pub fn labels(given: Option<Value>) -> Result<Vec<Value>, Error> {
    let given =
        given.ok_or_else(|| Error::invalid("the parameter `candidate_labels` is missing"))?;
    let labels: Vec<Value> = match &given {
        Value::String(text) => text
            .split(',')
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .take(MAX_LABELS + 1)
            .map(Value::from)
            .collect(),
        Value::Array(items) => items.iter().take(MAX_LABELS + 1).cloned().collect(),
        _ => Vec::new(),
    };
    let is_label = |label: &Value| match label {
        Value::String(text) => text.len() <= MAX_PHRASE_BYTES,
        other => other.is_boolean() || f64::from_json(other).is_some(),
    };
    if (1..=MAX_LABELS).contains(&labels.len()) && labels.iter().all(is_label) {
        return Ok(labels);
    }
    Err(Error::invalid(format!(
        "`candidate_labels` must be 1 to {MAX_LABELS} strings of up to {MAX_PHRASE_BYTES} \
         bytes, or numbers. Given: {}",
        excerpt(&given)
    )))
}

/// A label as Python's `format` writes it.
fn spelling(label: &Value) -> String {
    match label {
        Value::String(text) => text.clone(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        number => number.to_string(),
    }
}

/// The labels that mean entailment and contradiction. The pipeline looks only in `label2id`, which
/// training often leaves out or leaves as `LABEL_0` and so on.
fn verdicts(encoder: &Encoder) -> (usize, usize) {
    let labels = &encoder.chosen.labels.names;
    let last = labels.len() - 1;
    let entails = |name: &str| name.to_lowercase().starts_with("entail");
    let mut ids = encoder.chosen.labels.config["label2id"].as_object().into_iter().flatten();
    let id = ids.find(|(name, _)| entails(name)).and_then(|(_, id)| usize::from_json(id));
    let by_name = || labels.iter().position(|name| name.as_str().is_some_and(entails));
    match id.filter(|&id| id <= last).or_else(by_name) {
        Some(0) => (0, last),
        other => (other.unwrap_or(last), 0),
    }
}

/// The text between the places of a Python format string.
pub struct Template(Vec<String>);

impl Template {
    const MAX_PLACES: usize = 8;

    pub fn fill(&self, label: &Value) -> Text {
        self.0.join(&spelling(label)).into()
    }

    pub fn parse(source: &str) -> Result<Self, Error> {
        let refusal = || {
            Error::invalid(format!(
                "`hypothesis_template` must be up to {MAX_PHRASE_BYTES} bytes with {{}} where the \
                 label goes. Given: {}",
                excerpt(&source.into())
            ))
            .fix("For a brace itself, write two.")
        };
        let (mut parts, mut part, mut rest) = (Vec::new(), String::new(), source);
        while let Some(at) = rest.find(['{', '}']).filter(|_| source.len() <= MAX_PHRASE_BYTES) {
            part += &rest[..at];
            let mark = ["{{", "}}", "{}", "{0}"]
                .into_iter()
                .find(|it| rest[at..].starts_with(it))
                .ok_or_else(refusal)?;
            match mark {
                "{{" | "}}" => part += &mark[1..],
                _ => parts.push(std::mem::take(&mut part)),
            }
            rest = &rest[at + mark.len()..];
        }
        if !(1..=Self::MAX_PLACES).contains(&parts.len()) {
            return Err(refusal());
        }
        parts.push(part + rest);
        Ok(Self(parts))
    }
}
