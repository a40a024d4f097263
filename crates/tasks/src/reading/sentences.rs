//! Sentence embeddings, similarity and ranking, in the shapes of Hugging Face's Inference
//! Endpoints and with the numbers of sentence-transformers.

use serde_json::{Value, json};

use super::arguments::Arguments;
use super::classes::pair;
use super::modules::Modules;
use super::numbers::{Doubles, JSON_BYTES, dot, normalize, ranked};
use super::pass::Pass;
use super::tokens::{Fit, Laid, Tokens};
use crate::answer::to_json;
use crate::budget::Lease;
use crate::error::Error;
use crate::output::Usage;
use crate::request::{LongInput, Notices};
use crate::service::Service;
use crate::task::Reading;
use engine::client::Priority;

pub struct Embeddings {
    pub vectors: Vec<Vec<f32>>,
    pub usage: Usage,
    pub notices: Notices,
    /// For the vectors, and for writing them as JSON.
    _lease: Lease,
}

impl Service {
    /// A vector for each text, cut to its first `dimensions` if those are given. The caller will
    /// write a number in at most `number_bytes`. As in OpenAI's API, a text over the limit is
    /// refused, unless `long_input` or else the operator says to cut it.
    pub async fn embed(
        &self,
        texts: Vec<String>,
        dimensions: Option<usize>,
        long_input: Option<LongInput>,
        number_bytes: usize,
    ) -> Result<Embeddings, Error> {
        let owned =
            Pass::new(self, Reading::Embeddings, Notices::default(), Priority::Interactive)?;
        let pass = &owned;
        if !self.task().embeds() {
            return Err(Error::invalid(super::no_embeddings(self.task())));
        }
        let modules = modules(self)?;
        let long_input = long_input.unwrap_or(self.settings().long_input);
        let fit = Fit::choose(long_input, Fit::Refuse(max_length(pass)?))?;
        let width = dimensions.unwrap_or(modules.width);
        if !(1..=modules.width).contains(&width) {
            return Err(Error::invalid(format!(
                "`dimensions` must be from 1 to {}. Given: {width}",
                modules.width
            )));
        }
        let bytes = texts.len() * width * number_bytes;
        pass.check_answer(bytes)?;
        pass.hold(3 * bytes)?;
        let cut = |text| async move {
            let mut vector = embed(pass, text, fit).await?;
            if width < vector.len() {
                vector = vector[..width].into();
                if modules.normalizes() {
                    normalize(&mut vector);
                }
            }
            Ok(vector)
        };
        // OpenAI's name for the list.
        let rename = |it: Error| Error { problem: it.problem.replace("`inputs[", "`input["), ..it };
        let vectors = pass.each(texts, cut, |_| Ok(())).await.map_err(rename)?;
        let (usage, notices, _lease) = owned.finish();
        Ok(Embeddings { vectors, usage, notices, _lease })
    }
}

fn modules(service: &Service) -> Result<&Modules, Error> {
    service.reader()?.modules.as_ref().map_err(Error::invalid)
}

/// The most tokens that sentence-transformers would give the model.
fn max_length(pass: &Pass) -> Result<usize, Error> {
    Ok(modules(pass.service)?.preprocessing.max_length.unwrap_or(pass.usual_length()))
}

/// These tasks take only `long_input`. Without it they cut, as sentence-transformers does.
fn fit(pass: &Pass, mut arguments: Arguments) -> Result<Fit, Error> {
    let long_input = arguments.long_input(pass)?;
    arguments.finish(pass)?;
    Fit::choose(long_input, Fit::Cut(max_length(pass)?))
}

/// `is_first` is false for the second text of a pair.
async fn tokens(pass: &Pass<'_>, text: String, is_first: bool) -> Result<Tokens, Error> {
    let _copy = pass.borrow(text.len())?;
    let text = modules(pass.service)?.preprocessing.apply(text, is_first);
    pass.tokens(text, pass.service.limits().max_input_tokens).await
}

async fn embed(pass: &Pass<'_>, text: String, fit: Fit) -> Result<Vec<f32>, Error> {
    let modules = modules(pass.service)?;
    let laid = pass.fit(&tokens(pass, text, true).await?, None, fit)?;
    let rows = modules.rows(laid.ids.len());
    if modules.is_slow() {
        let finish =
            |service: &Service, _: &Laid, rows: Vec<f32>| Ok(self::modules(service)?.finish(&rows));
        return pass.digest(laid, rows, finish).await;
    }
    Ok(modules.finish(&pass.numbers(&laid, rows).await?.0))
}

async fn score(
    pass: &Pass<'_>,
    first: &Tokens,
    second: String,
    fit: Fit,
) -> Result<Vec<f32>, Error> {
    let laid = pass.fit(first, Some(&tokens(pass, second, false).await?), fit)?;
    Ok(modules(pass.service)?.finish(&pass.summary(laid).await?))
}

pub async fn embeddings(
    pass: &Pass<'_>,
    inputs: Value,
    arguments: Arguments,
) -> Result<String, Error> {
    let fit = fit(pass, arguments)?;
    let write = |input| async move {
        Ok(to_json(&Doubles(&embed(pass, pass.text("inputs", input)?, fit).await?)))
    };
    Ok(format!(r#"{{"embeddings":{}}}"#, pass.one_or_list(inputs, write).await?))
}

pub async fn similarity(
    pass: &Pass<'_>,
    mut inputs: Value,
    arguments: Arguments,
) -> Result<String, Error> {
    let fit = fit(pass, arguments)?;
    if !inputs.is_object() {
        return Err(pass.misshapen("inputs", r#"{"source_sentence", "sentences"}"#, &inputs));
    }
    let sentences = pass.texts("sentences", inputs["sentences"].take())?;
    let direction = |text| async move {
        let mut vector = embed(pass, text, fit).await?;
        normalize(&mut vector);
        Ok::<_, Error>(vector)
    };
    let source =
        &direction(pass.text("source_sentence", inputs["source_sentence"].take())?).await?;
    let compare = |text| async move { Ok(dot(source, &direction(text).await?)) };
    Ok(json!({"similarities": pass.each(sentences, compare, |_| Ok(())).await?}).to_string())
}

pub async fn ranking(
    pass: &Pass<'_>,
    mut inputs: Value,
    arguments: Arguments,
) -> Result<String, Error> {
    let fit = fit(pass, arguments)?;
    if inputs.get("query").is_some() {
        return rank(pass, inputs, fit).await;
    }
    let pairs = inputs.get_mut("sentences").map(Value::take).unwrap_or(inputs);
    let write = |input: Value| async move {
        let (first, Some(second)) = pair(pass, input)? else {
            return Err(
                Error::invalid("each input must be a pair of texts").fix(pass.task.example())
            );
        };
        Ok(match &score(pass, &tokens(pass, first, true).await?, second, fit).await?[..] {
            &[score] => json!(score).to_string(),
            scores => to_json(&Doubles(scores)),
        })
    };
    let scores = if pairs[0].is_string() {
        write(pairs).await
    } else {
        pass.one_or_list(pairs, write).await
    };
    Ok(format!(r#"{{"scores":{}}}"#, scores?))
}

/// Texts in the order of how well they answer a query.
async fn rank(pass: &Pass<'_>, mut inputs: Value, fit: Fit) -> Result<String, Error> {
    if let labels @ 2.. = pass.reader.labels.len() {
        return Err(Error::invalid(format!(
            "ranking needs a model with one score, and this has {labels}"
        ))
        .fix("Send pairs instead."));
    }
    let shows_texts = match &inputs["return_documents"] {
        Value::Null => false,
        flag => {
            flag.as_bool().ok_or_else(|| pass.misshapen("return_documents", "a boolean", flag))?
        }
    };
    let texts = &pass.texts("texts", inputs["texts"].take())?;
    let query = &tokens(pass, pass.text("query", inputs["query"].take())?, true).await?;
    let judge =
        |index: usize| async move { Ok(score(pass, query, texts[index].clone(), fit).await?[0]) };
    pass.hold(texts.iter().map(|text| 3 * (text.len() + 2 * JSON_BYTES)).sum())?;
    let scores = pass.each((0..texts.len()).collect(), judge, |_| Ok(())).await?;
    let entry = |index: usize| {
        let mut entry = json!({"index": index, "score": scores[index]});
        if shows_texts {
            entry["text"] = texts[index].as_str().into();
        }
        entry.to_string()
    };
    Ok(format!(
        "[{}]",
        ranked(&scores, usize::MAX).into_iter().map(entry).collect::<Vec<_>>().join(",")
    ))
}
