//! `question-answering`: the likeliest span of the context, over windows that slide along it.

use std::ops::Range;
use std::sync::Arc;

use engine::Rows;
use serde_json::Value;

use super::encoder::{EncodedInput, Encoder};
use super::reader::{Reader, unwrapped};
use super::tokens::{Characters, Fit, Text};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::input::LongInput;
use crate::math::softmax;
use crate::text::Piece;

const MAX_ANSWERS: usize = 1024;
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

struct Candidate {
    score: f32,
    bytes: Range<usize>,
}

pub struct Questions {
    /// Questions may share a context.
    inputs: Inputs<(Text, Text)>,
    options: Options,
}

impl Questions {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let sizes_windows = reader.has("max_seq_len") || reader.has("doc_stride");
        let long_input = reader.long_input_or_windows(sizes_windows)?;
        let asked =
            reader.count("max_seq_len", usize::MAX)?.unwrap_or(reader.usual_length().min(384));
        let window_tokens = asked.min(reader.model.limits.max_input_tokens);
        if window_tokens < asked {
            reader
                .notices
                .push(format!("`max_seq_len` was lowered to the limit of {window_tokens} tokens"));
        }
        let options = Options {
            answers: reader
                .count("top_k", MAX_ANSWERS)?
                .or(reader.count("topk", MAX_ANSWERS)?)
                .unwrap_or(1),
            answer_tokens: reader.count("max_answer_len", usize::MAX)?.unwrap_or(15),
            window_tokens,
            overlap: reader.take("doc_stride")?.unwrap_or((window_tokens / 2).min(128)),
            allows_none: reader.take("handle_impossible_answer")?.unwrap_or(false),
            whole_words: reader.take("align_to_words")?.unwrap_or(true),
            refuses_long: long_input == LongInput::Refuse,
        };
        if reader.take::<usize>("max_question_len")?.is_some() {
            reader.notices.push(
                "`max_question_len` was ignored: as in transformers, a question is never cut",
            );
        }
        Ok(Self { inputs: questions(reader, inputs)?, options })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let answer = |encoder: Arc<Encoder<'a>>, (question, context)| async move {
            ask(&encoder, question, context, self.options).await
        };
        encoder.answer_each(self.inputs, sink, answer).await
    }
}

/// Questions may also come as one list, with a context for each or one for all.
fn questions(reader: &Reader, mut inputs: Value) -> Result<Inputs<(Text, Text)>, Error> {
    let mut shared = None;
    if let Some(Value::Array(questions)) = inputs.get_mut("question") {
        let questions = std::mem::take(questions);
        reader.model.check_count(questions.len())?;
        let contexts = match inputs["context"].take() {
            Value::Array(each) if each.len() == questions.len() => each,
            Value::String(text) => {
                shared = Some(Arc::new(text));
                vec![Value::Null; questions.len()]
            }
            other => {
                return Err(reader.misshapen(
                    "context",
                    "a text, or one for each question",
                    &other,
                ));
            }
        };
        let is_list = questions.len() != 1;
        let read = |(index, (question, context))| {
            pair(reader, question, context, &shared)
                .map_err(|error| if is_list { error.at(index) } else { error })
        };
        let items =
            questions.into_iter().zip(contexts).enumerate().map(read).collect::<Result<_, _>>()?;
        return Ok(Inputs { items, is_list });
    }
    reader.inputs(unwrapped(inputs), |mut input| match input.is_object() {
        true => pair(reader, input["question"].take(), input["context"].take(), &None),
        false => {
            Err(reader.misshapen("inputs", r#"{"question", "context"} or a list of them"#, &input))
        }
    })
}

fn pair(
    reader: &Reader,
    question: Value,
    context: Value,
    shared: &Option<Text>,
) -> Result<(Text, Text), Error> {
    let filled = |name, text: &str| match text {
        "" => Err(Error::invalid(format!("`{name}` cannot be empty"))),
        _ => Ok(()),
    };
    let question = reader.text("question", question)?;
    filled("question", &question)?;
    let context = shared.clone().map_or_else(|| reader.text("context", context), Ok)?;
    filled("context", &context).map(|()| (question, context))
}

async fn ask(
    encoder: &Encoder<'_>,
    question: Text,
    context: Text,
    options: Options,
) -> Result<Answer, Error> {
    let asked = encoder.tokens(question, options.window_tokens).await?;
    let question = &asked.pieces;
    let taken = encoder.special_tokens(true) + question.len();
    let Some(room @ 1..) = options.window_tokens.checked_sub(taken) else {
        return Err(Error::invalid(format!(
            "the question must leave room for the context in a window of {} tokens. It \
             takes {taken}",
            options.window_tokens
        ))
        .fix("Shorten it, or raise `max_seq_len`."));
    };
    if options.refuses_long {
        let length = encoder.service.model.usual_length(encoder.task);
        let start = encoder.apart().tokens(Arc::clone(&context), length).await?;
        encoder.fit(&asked, Some(&start), Fit::Refuse(length))?;
    }
    let (context, windows) =
        encoder.windows(context, room, ("doc_stride", options.overlap)).await?;
    // Each window's candidates are kept, and then copied into one list.
    let _spans =
        encoder.borrow(2 * windows.len() * (options.answers + 2) * size_of::<Candidate>())?;
    let class_token = encoder.service.model.tokenizer.named("cls_token");
    let search = |index: usize| {
        let pieces = context.pieces[windows[index].clone()].to_vec();
        let encoded = encoder.frame(question, Some(&pieces));
        encoder.digest(encoded, Rows::All, 0, move |_, encoded, outputs| {
            Ok(spans(encoded, &pieces, class_token, &outputs, options))
        })
    };
    let (nones, found): (Vec<f32>, Vec<_>) =
        encoder.parts(windows.len(), search).await?.into_iter().unzip();
    let mut found: Vec<Candidate> = found.into_iter().flatten().collect();
    if options.allows_none {
        found.push(Candidate { score: nones.into_iter().fold(1.0, f32::min), bytes: 0..0 });
    }
    keep_best(&mut found, options.answers);
    // Answers may overlap, and so together be far longer than the context.
    let _texts = encoder.borrow(found.iter().map(|it| it.bytes.len()).sum())?;
    let mut characters = Characters::new(&context.text);
    // In the order of the text, so that its characters are counted once.
    let mut found: Vec<_> = found.into_iter().enumerate().collect();
    found.sort_by_key(|(_, candidate)| candidate.bytes.start);
    let mut answers: Vec<_> = found.iter().map(|_| Answer::List(Vec::new())).collect();
    for (rank, Candidate { score, bytes }) in found {
        let text = context.text.get(bytes.clone()).unwrap_or_default();
        answers[rank] = Answer::Span(characters.span(&bytes, score, text.into()));
    }
    Ok(if answers.len() == 1 { answers.remove(0) } else { Answer::List(answers) })
}

/// A window's score for having no answer, and its best spans.
fn spans(
    encoded: &EncodedInput,
    context: &[Piece],
    class_token: Option<u32>,
    outputs: &[f32],
    options: Options,
) -> (f32, Vec<Candidate>) {
    let within = encoded.start..encoded.start + context.len();
    let [starts, ends] = [0, 1].map(|column| {
        let is_allowed = |at: usize| within.contains(&at) || Some(encoded.ids[at]) == class_token;
        let logit = |at: usize| if is_allowed(at) { outputs[2 * at + column] } else { RULED_OUT };
        let mut scores: Vec<_> = (0..encoded.ids.len()).map(logit).collect();
        softmax(&mut scores);
        scores
    });
    let widens =
        |at: usize| options.whole_words && context.get(at).is_some_and(|it| !it.starts_word);
    // The pipeline keeps the class token as a candidate, with its score set to zero.
    let mut spans = vec![Candidate { score: 0.0, bytes: 0..0 }];
    for first in 0..context.len() {
        let start = (1..=first).rev().find(|&at| !widens(at)).unwrap_or(0);
        let mut end = first;
        for last in (first..context.len()).take(options.answer_tokens) {
            end = (end.max(last)..).find(|&at| !widens(at + 1)).unwrap_or(last);
            let score = starts[encoded.start + first] * ends[encoded.start + last];
            spans.push(Candidate {
                score,
                bytes: context[start].bytes.start..context[end].bytes.end,
            });
        }
        if spans.len() > 2 * MAX_ANSWERS {
            keep_best(&mut spans, options.answers);
        }
    }
    keep_best(&mut spans, options.answers);
    spans.shrink_to_fit();
    (starts[0] * ends[0], spans)
}

fn keep_best(spans: &mut Vec<Candidate>, count: usize) {
    spans.sort_by(|a, b| b.score.total_cmp(&a.score));
    spans.truncate(count);
}
