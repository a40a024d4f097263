//! TEI's answers. Most are a pipeline's, with no key around them.

use serde_json::json;
use tasks::{Answer, Error, Usage};

use crate::call::Writer;
use crate::format::Format;
use crate::part::Part;
use crate::toolkit::write::Pipeline;

pub enum Shape {
    Plain,
    /// Exactly the pipeline's.
    Pipeline,
    /// vLLM's ranking, by the model of this name.
    Results(String),
}

pub struct Tei {
    pub shape: Shape,
    pub pipeline: Pipeline,
    pub format: Format,
}

impl Writer for Tei {
    fn item(&self, _: usize, answer: &Answer) -> Part {
        match (&self.shape, answer) {
            // Half as many digits as the toolkit's doubles.
            (Shape::Plain, Answer::Vector(values)) => Part::json(values),
            (Shape::Plain, Answer::HiddenStates { values, width }) => {
                Part::json(&Vec::from_iter(values.chunks(*width)))
            }
            (Shape::Plain, Answer::Labels { labels, scores, .. }) => {
                let entry =
                    |(label, &score)| self.format.record().value("label", label).score(score).end();
                self.format.list(labels.iter().zip(scores).map(entry))
            }
            (Shape::Results(_), Answer::List(ranked)) => {
                Format::Json.list(ranked.iter().map(result))
            }
            _ => self.pipeline.write(answer),
        }
    }

    fn whole(&self, answers: Part, &Usage { input_tokens, .. }: &Usage) -> Part {
        let Shape::Results(model) = &self.shape else { return answers };
        let usage = json!({"prompt_tokens": input_tokens, "total_tokens": input_tokens});
        let record =
            self.format.record().text("id", &format!("rerank-{:032x}", fastrand::u128(..)));
        record.text("model", model).json("usage", &usage).part("results", answers).end()
    }

    /// Uses TEI's name for the key that cuts an input.
    fn reword(&self, error: Error) -> Error {
        match &error.fix {
            Some(fix) if fix.starts_with("Shorten it, or set") => {
                error.fix("Shorten it, or set `truncate` to true.")
            }
            _ => error,
        }
    }
}

fn result(ranked: &Answer) -> Part {
    let Answer::Ranked { index, score, text } = ranked else {
        unreachable!("a ranking was asked for")
    };
    let document = text.as_ref().map(|text| json!({"text": text}));
    Format::Json
        .record()
        .json("index", index)
        .maybe("document", document)
        .json("relevance_score", score)
        .end()
}
