//! `question-answering`: the likeliest span of the context, over windows that slide along it.

use std::ops::Range;
use std::sync::Arc;

use engine::Rows;
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::masks::unwrapped;
use super::numbers::softmax;
use super::pass::Pass;
use super::tokens::{Characters, Fit, Laid, Tokens};
use crate::error::Error;
use crate::request::LongInput;
use crate::text::Piece;

const MAX_ANSWERS: usize = 1024;
/// What a question's object takes besides its texts.
const ROW_BYTES: usize = 640;
/// The logit that transformers gives a token that cannot be in an answer.
const RULED_OUT: f32 = -10_000.0;

#[derive(Clone, Copy)]
struct Options {
    answers: usize,
    answer_tokens: usize,
    window_tokens: usize,
    overlap: usize,
    allows_none: bool,
    whole_words: bool,
    /// Whether a question and context that the model cannot take at once are refused.
    refuses_long: bool,
}

struct Span {
    score: f32,
    bytes: Range<usize>,
}

pub async fn answer(
    pass: &Pass<'_>,
    inputs: Value,
    mut arguments: Arguments,
) -> Result<String, Error> {
    let sizes_windows = arguments.has("max_seq_len") || arguments.has("doc_stride");
    let long_input = arguments.long_input_or_windows(pass, sizes_windows)?;
    let asked = arguments.count("max_seq_len", usize::MAX)?.unwrap_or(pass.usual_length().min(384));
    let window_tokens = asked.min(pass.service.limits().max_input_tokens);
    if window_tokens < asked {
        pass.notice(format!("`max_seq_len` was lowered to the limit of {window_tokens} tokens"));
    }
    let options = Options {
        answers: arguments
            .count("top_k", MAX_ANSWERS)?
            .or(arguments.count("topk", MAX_ANSWERS)?)
            .unwrap_or(1),
        answer_tokens: arguments.count("max_answer_len", usize::MAX)?.unwrap_or(15),
        window_tokens,
        overlap: arguments.take("doc_stride")?.unwrap_or((window_tokens / 2).min(128)),
        allows_none: arguments.take("handle_impossible_answer")?.unwrap_or(false),
        whole_words: arguments.take("align_to_words")?.unwrap_or(true),
        refuses_long: long_input == LongInput::Refuse,
    };
    if arguments.take::<usize>("max_question_len")?.is_some() {
        pass.notice("`max_question_len` was ignored: as in transformers, a question is never cut");
    }
    arguments.finish(pass)?;
    pass.one_or_list(unwrapped(rows_of(pass, inputs)?), |input| ask(pass, input, options)).await
}

/// Questions may come as a list, with a context for each or one for all.
fn rows_of(pass: &Pass, mut inputs: Value) -> Result<Value, Error> {
    let Some(Value::Array(questions)) = inputs.get_mut("question") else { return Ok(inputs) };
    let (questions, contexts) = (std::mem::take(questions), inputs["context"].take());
    pass.service.check_count(questions.len())?;
    pass.hold(questions.len() * (ROW_BYTES + contexts.as_str().map_or(0, str::len)))?;
    let contexts = match contexts {
        Value::Array(each) if each.len() == questions.len() => each,
        Value::String(_) => vec![contexts; questions.len()],
        _ => return Err(pass.misshapen("context", "a text, or one for each question", &contexts)),
    };
    let row =
        |(question, context)| Value::from_iter([("question", question), ("context", context)]);
    Ok(questions.into_iter().zip(contexts).map(row).collect())
}

async fn ask(pass: &Pass<'_>, mut input: Value, options: Options) -> Result<String, Error> {
    if !input.is_object() {
        return Err(pass.misshapen(
            "inputs",
            r#"{"question", "context"} or a list of them"#,
            &input,
        ));
    }
    let mut field = |name| match pass.text(name, input[name].take())? {
        text if text.is_empty() => Err(Error::invalid(format!("`{name}` cannot be empty"))),
        text => Ok(text),
    };
    let (question, context) = (field("question")?, field("context")?);
    let asked = pass.tokens(question, options.window_tokens).await?;
    let question = &asked.pieces;
    let taken = pass.special_tokens(true) + question.len();
    let Some(room @ 1..) = options.window_tokens.checked_sub(taken) else {
        return Err(Error::invalid(format!(
            "the question must leave room for the context in a window of {} tokens. It \
             takes {taken}",
            options.window_tokens
        ))
        .fix("Shorten it, or raise `max_seq_len`."));
    };
    let context = &Arc::new(pass.tokens(context, usize::MAX).await?);
    if options.refuses_long {
        pass.fit(&asked, Some(context), Fit::Refuse(pass.usual_length()))?;
    }
    let windows = &pass.windows(context.pieces.len(), room, ("doc_stride", options.overlap))?;
    let _spans = pass.borrow(2 * windows.len() * (options.answers + 2) * size_of::<Span>())?;
    let class_token = pass.service.text().tokenizer().named("cls_token");
    let search = |index: usize| {
        let (context, window) = (Arc::clone(context), windows[index].clone());
        let laid = pass.frame(question, Some(&context.pieces[window.clone()]));
        pass.digest(laid, Rows::All, move |_, laid, numbers| {
            Ok(spans(laid, &context.pieces[window], class_token, &numbers, options))
        })
    };
    let (nones, found): (Vec<f32>, Vec<_>) =
        pass.parts(windows.len(), search).await?.into_iter().unzip();
    let mut found: Vec<Span> = found.into_iter().flatten().collect();
    if options.allows_none {
        found.push(Span { score: nones.into_iter().fold(1.0, f32::min), bytes: 0..0 });
    }
    keep_best(&mut found, options.answers);
    let _texts = pass.borrow(3 * found.iter().map(|span| span.bytes.len()).sum::<usize>())?;
    Ok(unwrapped(write(context, &found)).to_string())
}

/// A window's score for having no answer, and its best spans.
fn spans(
    laid: &Laid,
    context: &[Piece],
    class_token: Option<u32>,
    numbers: &[f32],
    options: Options,
) -> (f32, Vec<Span>) {
    let within = laid.start..laid.start + context.len();
    let [starts, ends] = [0, 1].map(|column| {
        let is_allowed = |at: usize| within.contains(&at) || Some(laid.ids[at]) == class_token;
        let logit = |at: usize| if is_allowed(at) { numbers[2 * at + column] } else { RULED_OUT };
        let mut scores: Vec<_> = (0..laid.ids.len()).map(logit).collect();
        softmax(&mut scores);
        scores
    });
    let widens =
        |at: usize| options.whole_words && context.get(at).is_some_and(|it| !it.starts_word);
    // The pipeline keeps the class token as a candidate, with its score set to zero.
    let mut spans = vec![Span { score: 0.0, bytes: 0..0 }];
    for first in 0..context.len() {
        let start = (1..=first).rev().find(|&at| !widens(at)).unwrap_or(0);
        let mut end = first;
        for last in (first..context.len()).take(options.answer_tokens) {
            end = (end.max(last)..).find(|&at| !widens(at + 1)).unwrap_or(last);
            let score = starts[laid.start + first] * ends[laid.start + last];
            spans.push(Span { score, bytes: context[start].bytes.start..context[end].bytes.end });
        }
        if spans.len() > 2 * MAX_ANSWERS {
            keep_best(&mut spans, options.answers);
        }
    }
    keep_best(&mut spans, options.answers);
    spans.shrink_to_fit();
    (starts[0] * ends[0], spans)
}

fn keep_best(spans: &mut Vec<Span>, count: usize) {
    spans.sort_by(|a, b| b.score.total_cmp(&a.score));
    spans.truncate(count);
}

fn write(context: &Tokens, spans: &[Span]) -> Value {
    let mut characters = Characters::new(&context.text);
    let entry = |Span { score, bytes }: &Span| {
        let (start, end) = (characters.before(bytes.start), characters.before(bytes.end));
        let answer = context.text.get(bytes.clone()).unwrap_or_default();
        json!({"score": score, "start": start, "end": end, "answer": answer})
    };
    spans.iter().map(entry).collect()
}
