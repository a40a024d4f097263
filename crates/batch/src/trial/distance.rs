//! How far apart two answers to one record are.

use serde::Serialize;
use serde_json::Value;

use crate::gist;

/// Vectors that are closer count as the same answer.
const SAME_VECTOR: f64 = 0.01;
/// Texts are compared by so many words at most, since the time grows with their square.
const WORDS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Measure {
    #[serde(rename = "difference in a score")]
    Score,
    #[serde(rename = "cosine distance")]
    Cosine,
    #[serde(rename = "share of words that differ")]
    Words,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Distance {
    /// Whether a user would take it for another answer: another label, text or span.
    pub is_changed: bool,
    pub measure: Measure,
    pub amount: f64,
}

pub fn between(first: &Value, second: &Value) -> Distance {
    let (labels, others) = (gist::labels(first), gist::labels(second));
    if let ([(label, score), ..], [(other, other_score), ..]) = (&labels[..], &others[..]) {
        // A label that is no longer listed has at most what the others leave.
        let same = others.iter().find(|it| it.0 == *label);
        let now = same.map_or((1.0 - other_score).min(*other_score), |it| it.1);
        return Distance {
            is_changed: label != other,
            measure: Measure::Score,
            amount: (score - now).abs(),
        };
    }
    if let Some((a, b)) = gist::vector(first)
        .zip(gist::vector(second))
        .filter(|(a, b)| a.len() == b.len() && a.len() > 1)
    {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let amount = if a == b {
            0.0
        } else {
            (1.0 - dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()).clamp(0.0, 2.0)
        };
        return Distance {
            is_changed: amount > SAME_VECTOR || amount.is_nan(),
            measure: Measure::Cosine,
            amount,
        };
    }
    let [(words, numbers), (other_words, other_numbers)] = [first, second].map(|answer| {
        let mut parts = Default::default();
        split(gist::only(answer).unwrap_or(answer), &mut parts);
        parts
    });
    if words == other_words && !numbers.is_empty() && numbers.len() == other_numbers.len() {
        let amount =
            numbers.iter().zip(other_numbers).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        return Distance {
            is_changed: words.is_empty() && amount > SAME_VECTOR,
            measure: Measure::Score,
            amount,
        };
    }
    let [a, b] = [&words, &other_words].map(|all| Vec::from_iter(all.iter().take(WORDS)));
    let amount = strsim::generic_levenshtein(&a, &b) as f64 / a.len().max(b.len()).max(1) as f64;
    let is_changed = gist::only(first).unwrap_or(first) != gist::only(second).unwrap_or(second);
    Distance { is_changed, measure: Measure::Words, amount }
}

/// An answer's words and whole numbers, and apart from them its scores.
fn split(value: &Value, parts: &mut (Vec<String>, Vec<f64>)) {
    match value {
        Value::String(text) => parts.0.extend(text.split_whitespace().map(String::from)),
        Value::Array(items) => items.iter().for_each(|item| split(item, parts)),
        Value::Object(entries) => entries.values().for_each(|item| split(item, parts)),
        _ if value.is_f64() => parts.1.extend(value.as_f64()),
        _ => parts.0.push(value.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_answer_has_its_measure() {
        let label = |label: &str, score: f64| json!([{"label": label, "score": score}]);
        let text = |text: &str| json!([{"generated_text": text}]);
        let entity = |word: &str, score: f64| json!([{"word": word, "score": score, "start": 0}]);
        for (first, second, is_changed, measure, amount) in [
            (label("a", 0.75), label("a", 0.5), false, Measure::Score, 0.25),
            (label("a", 0.75), label("b", 0.875), true, Measure::Score, 0.625),
            (text("a b c d"), text("a b c d"), false, Measure::Words, 0.0),
            (text("a b c d"), text("a x c d"), true, Measure::Words, 0.25),
            (
                json!({"embeddings": [1.0, 0.0]}),
                json!({"embeddings": [2.0, 0.0]}),
                false,
                Measure::Cosine,
                0.0,
            ),
            (json!([1.0, 0.0]), json!([0.0, 1.0]), true, Measure::Cosine, 1.0),
            (entity("a", 0.5), entity("a", 0.75), false, Measure::Score, 0.25),
            (entity("a", 0.5), entity("b", 0.5), true, Measure::Words, 0.5),
            (json!({"scores": 0.5}), json!({"scores": 0.25}), true, Measure::Score, 0.25),
        ] {
            assert_eq!(
                between(&first, &second),
                Distance { is_changed, measure, amount },
                "{first}"
            );
        }
    }
}
