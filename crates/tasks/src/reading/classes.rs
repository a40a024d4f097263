//! `text-classification`.

use serde_json::{Value, json};
use store::Major;

use super::arguments::Arguments;
use super::numbers::{best, ranked, sigmoid, softmax};
use super::pass::Pass;
use crate::error::Error;

type Squash = fn(&mut [f32]);
const AS_THEY_ARE: Squash = |_| ();

/// Which labels an answer has.
#[derive(Clone, Copy)]
enum Shown {
    Best,
    Top(usize),
    AllInOrder,
}

pub async fn answer(
    pass: &Pass<'_>,
    inputs: Value,
    mut arguments: Arguments,
) -> Result<String, Error> {
    let (config, labels) = (&pass.reader.config, &pass.reader.labels);
    let usual = config["return_all_scores"].as_bool().filter(|_| pass.reader.major == Major::Four);
    let all = arguments.take("return_all_scores")?.or(usual);
    let shown = match (arguments.has("top_k"), arguments.take("top_k")?) {
        (true, count) => Shown::Top(count.unwrap_or(usize::MAX)),
        _ if all == Some(true) => Shown::AllInOrder,
        _ => Shown::Best,
    };
    let functions = [("softmax", softmax as Squash), ("sigmoid", sigmoid), ("none", AS_THEY_ARE)];
    let squash =
        arguments.choice("function_to_apply", &functions)?.unwrap_or(match config["problem_type"]
            .as_str()
        {
            Some("regression") => AS_THEY_ARE,
            Some("multi_label_classification") => sigmoid,
            _ if labels.len() == 1 => sigmoid,
            _ => softmax,
        });
    let fit = arguments.fit(pass)?;
    arguments.finish(pass)?;

    let is_wrapped = inputs.is_string() && !matches!(shown, Shown::Top(_));
    let classify = |input| async move {
        let (first, second) = pair(pass, input)?;
        // To the pipeline's tokenizer, an empty second text is none.
        let second = second.filter(|it| !it.is_empty());
        let mut scores = pass.summary(pass.lay_out(first, second, fit).await?).await?;
        squash(&mut scores);
        let entry = |label: usize| json!({"label": labels[label], "score": scores[label]});
        let result: Value = match shown {
            Shown::Best => entry(best(&scores)),
            Shown::Top(count) => ranked(&scores, count).into_iter().map(entry).collect(),
            Shown::AllInOrder => (0..scores.len()).map(entry).collect(),
        };
        Ok(result.to_string())
    };
    let json = pass.one_or_list(inputs, classify).await?;
    Ok(if is_wrapped { format!("[{json}]") } else { json })
}

/// A text, or two of them as an object or a list.
pub fn pair(pass: &Pass, input: Value) -> Result<(String, Option<String>), Error> {
    match input {
        Value::String(text) => Ok((text, None)),
        Value::Object(mut fields) if fields.contains_key("text") => {
            let second = fields.shift_remove("text_pair").filter(|it| !it.is_null());
            let second = second.map(|it| pass.text("text_pair", it)).transpose()?;
            Ok((pass.text("text", fields["text"].take())?, second))
        }
        Value::Array(mut items) => match &mut items[..] {
            [only @ Value::Array(_)] => pair(pass, only.take()),
            [first, second] => Ok((
                pass.text("inputs[][0]", first.take())?,
                Some(pass.text("inputs[][1]", second.take())?),
            )),
            _ => Err(Error::invalid(format!("a pair must have 2 texts. Given: {}", items.len()))
                .fix(pass.task.example())),
        },
        other => Err(pass.misshapen(
            "inputs",
            r#"a string, {"text", "text_pair"}, or a list of either"#,
            &other,
        )),
    }
}
