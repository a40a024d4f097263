//! `zero-shot-classification`: each label is put in a sentence, and the model says whether the
//! text entails that.

use serde_json::{Value, json};

use super::arguments::Arguments;
use super::numbers::{ranked, softmax};
use super::pass::Pass;
use super::tokens::Fit;
use crate::error::Error;
use crate::json::{FromJson, excerpt};

const MAX_LABELS: usize = 1024;
/// Of a template, and of a label.
const MAX_PHRASE_BYTES: usize = 4096;

pub async fn answer(
    pass: &Pass<'_>,
    inputs: Value,
    mut arguments: Arguments,
) -> Result<String, Error> {
    let labels = &labels(arguments.value("candidate_labels"))
        .map_err(|error| error.fix(pass.task.example()))?;
    let template = arguments.take::<String>("hypothesis_template")?;
    let template = &Template::parse(template.as_deref().unwrap_or("This example is {}."))?;
    let each_alone = arguments.take("multi_class")?.or(arguments.take("multi_label")?);
    let each_alone = each_alone == Some(true) || labels.len() == 1;
    let length = pass.usual_length();
    let fit = Fit::choose(arguments.long_input(pass)?, Fit::CutFirst(length))?;
    arguments.finish(pass)?;
    let (entailment, contradiction) = verdicts(pass);

    let classify = |input| async move {
        let text = pass.text("inputs", input)?;
        if text.is_empty() {
            return Err(Error::invalid("`inputs` cannot be empty"));
        }
        let premise = &pass.tokens(text, length).await?;
        let judge = |label: usize| async move {
            let hypothesis =
                pass.tokens(template.0.join(&spelling(&labels[label])), length).await?;
            let laid = pass.fit(premise, Some(&hypothesis), fit).map_err(|error| match fit {
                Fit::Refuse(_) => error,
                _ => error.fix("Shorten the label or `hypothesis_template`."),
            });
            let scores = pass.summary(laid?).await?;
            let mut pair = [scores[entailment], scores[contradiction]];
            if each_alone {
                softmax(&mut pair);
            }
            Ok(pair[0])
        };
        let mut scores = pass.parts(labels.len(), judge).await?;
        if !each_alone {
            softmax(&mut scores);
        }
        let order = ranked(&scores, usize::MAX).into_iter();
        let (labels, scores): (Vec<_>, Vec<_>) = order.map(|at| (&labels[at], scores[at])).unzip();
        let _echo = pass.borrow(3 * premise.text.len())?;
        Ok(json!({"sequence": premise.text, "labels": labels, "scores": scores}).to_string())
    };
    pass.one_or_list(inputs, classify).await
}

fn labels(given: Option<Value>) -> Result<Vec<Value>, Error> {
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
fn verdicts(pass: &Pass) -> (usize, usize) {
    let labels = &pass.reader.labels;
    let last = labels.len() - 1;
    let entails = |name: &str| name.to_lowercase().starts_with("entail");
    let mut ids = pass.reader.config["label2id"].as_object().into_iter().flatten();
    let id = ids.find(|(name, _)| entails(name)).and_then(|(_, id)| usize::from_json(id));
    let by_name = || labels.iter().position(|name| name.as_str().is_some_and(entails));
    match id.filter(|&id| id <= last).or_else(by_name) {
        Some(0) => (0, last),
        other => (other.unwrap_or(last), 0),
    }
}

/// The text between the places of a Python format string.
struct Template(Vec<String>);

impl Template {
    const MAX_PLACES: usize = 8;

    fn parse(source: &str) -> Result<Self, Error> {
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
