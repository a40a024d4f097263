//! `token-classification`: a label for each token, perhaps settled by word and grouped.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use engine::Rows;
use serde_json::Value;
use store::Tokenizer;

use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::{Characters, Fit, Text};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::input::LongInput;
use crate::math::{best, softmax};
use crate::parameters::value::excerpt;
use crate::text::Piece;

/// An entity besides its word. It is in its window's list, and then in one that may have doubled.
const ENTITY_BYTES: usize = 3 * size_of::<Entity>() + 64;
/// The tokens that windows share unless `stride` says, as in question answering.
const USUAL_STRIDE: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Strategy {
    None,
    /// Groups tokens.
    Simple,
    /// These three settle on one label for each word, and group words.
    First,
    Average,
    Max,
}

const STRATEGIES: [(&str, Strategy); 5] = [
    ("none", Strategy::None),
    ("simple", Strategy::Simple),
    ("first", Strategy::First),
    ("average", Strategy::Average),
    ("max", Strategy::Max),
];

struct Options {
    strategy: Strategy,
    stride: Option<usize>,
    long_input: LongInput,
    ignored: Arc<HashSet<Value>>,
}

struct Token<'a> {
    spelling: String,
    continues_word: bool,
    scores: &'a [f32],
    index: usize,
    bytes: Range<usize>,
}

/// A token, a word or a group.
struct Entity {
    label: Value,
    score: f32,
    word: String,
    /// The position of its first token, as if the whole text were one input.
    index: usize,
    bytes: Range<usize>,
}

pub struct Entities {
    inputs: Inputs<Text>,
    options: Options,
}

impl Entities {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let named = reader.choice("aggregation_strategy", &STRATEGIES)?.unwrap_or(Strategy::None);
        let strategy = match (reader.take("grouped_entities")?, reader.take("ignore_subwords")?) {
            (None, None) => named,
            (Some(true), Some(true)) => Strategy::First,
            (Some(true), _) => Strategy::Simple,
            _ => Strategy::None,
        };
        let ignored = match reader.value("ignore_labels").unwrap_or("O".into()) {
            Value::Array(labels) => labels,
            label => vec![label],
        };
        if let Some(odd) = ignored.iter().find(|label| label.is_array() || label.is_object()) {
            let problem =
                format!("`ignore_labels` must be a list of labels. Given: {}", excerpt(odd));
            return Err(Error::invalid(problem));
        }
        let stride = reader.take("stride")?;
        let long_input = reader.long_input_or_windows(stride.is_some())?;
        let ignored = Arc::new(ignored.into_iter().collect());
        let options = Options { strategy, stride, long_input, ignored };
        Ok(Self { inputs: reader.text_inputs(inputs)?, options })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let options = &self.options;
        let answer =
            |encoder: Arc<Encoder<'a>>, text| async move { find(&encoder, text, options).await };
        encoder.answer_each(self.inputs, sink, answer).await
    }
}

async fn find(encoder: &Encoder<'_>, text: Text, options: &Options) -> Result<Answer, Error> {
    let &Options { strategy, stride, long_input, ref ignored } = options;
    let length = encoder.service.model.usual_length(encoder.task);
    let room = length.saturating_sub(encoder.special_tokens(false));
    let reads_all = matches!(long_input, LongInput::Auto | LongInput::Chunk);
    let (tokens, windows) = if reads_all {
        encoder
            .windows(text, room, ("stride", stride.unwrap_or(USUAL_STRIDE.min(room / 2))))
            .await?
    } else {
        let tokens = encoder.tokens(text, room).await?;
        // This refuses the input, or gives notice of its cut.
        encoder.fit(&tokens, None, Fit::choose(long_input, Fit::Cut(length))?)?;
        let kept = encoder.kept(tokens.pieces.len(), room);
        (tokens, vec![kept])
    };
    let label = |index: usize| {
        let window = &windows[index];
        let pieces = tokens.pieces[window.clone()].to_vec();
        let text = Arc::clone(&tokens.text);
        let ignored = Arc::clone(ignored);
        let labels = Arc::clone(&encoder.chosen.labels);
        let encoded = encoder.frame(&pieces, None);
        let mut lease = encoder.lease();
        let first = if reads_all { window.start } else { 0 };
        encoder.digest(encoded, Rows::All, 0, move |model, encoded, mut scores| {
            let tokenizer = &model.tokenizer;
            let labels = &labels.names;
            scores.chunks_mut(labels.len()).for_each(softmax);
            let rows = (first..).zip(scores.chunks(labels.len())).skip(encoded.start);
            let tokens = pieces
                .iter()
                .zip(rows)
                .map(|(piece, row)| Token::new(tokenizer, &text, piece, row));
            let mut entities = aggregate(tokenizer, labels, strategy, tokens.collect())?;
            entities.retain(|entity| !ignored.contains(&entity.label));
            entities.shrink_to_fit();
            lease.extend(entities.iter().map(|entity| ENTITY_BYTES + entity.word.len()).sum())?;
            Ok((entities, lease))
        })
    };
    let (found, _leases): (Vec<_>, Vec<_>) =
        encoder.parts(windows.len(), label).await?.into_iter().unzip();
    let mut entities: Vec<Entity> = found.into_iter().flatten().collect();
    if windows.len() > 1 && strategy == Strategy::None {
        // Of a token that two windows share, the likelier label wins.
        entities.sort_by(|a, b| a.index.cmp(&b.index).then(b.score.total_cmp(&a.score)));
        entities.dedup_by_key(|entity| entity.index);
    } else if windows.len() > 1 {
        entities = without_overlaps(&tokens.text, entities);
    }
    Ok(listed(&tokens.text, entities, strategy))
}

impl<'a> Token<'a> {
    fn new(
        tokenizer: &Tokenizer,
        text: &str,
        piece: &Piece,
        (index, scores): (usize, &'a [f32]),
    ) -> Self {
        let (bytes, written) = (piece.bytes.clone(), &text[piece.bytes.clone()]);
        if Some(piece.id) == tokenizer.named("unk_token") {
            return Self { spelling: written.into(), continues_word: false, scores, index, bytes };
        }
        // These are transformers' tests, which its answers depend on.
        let spelling = tokenizer.id_to_token(piece.id).unwrap_or_default();
        let continues_word = if tokenizer.marks_subwords() {
            spelling.chars().count() != written.chars().count()
        } else {
            let (before, after) = text.split_at(bytes.start);
            !(before.is_empty() || before.ends_with(' ') || after.starts_with(' '))
        };
        Self { spelling, continues_word, scores, index, bytes }
    }
}

fn aggregate(
    tokenizer: &Tokenizer,
    labels: &[Value],
    strategy: Strategy,
    tokens: Vec<Token>,
) -> Result<Vec<Entity>, Error> {
    let by_word = !matches!(strategy, Strategy::None | Strategy::Simple);
    let settle = |word: &[Token]| {
        let largest = |token: &Token| token.scores[best(token.scores)];
        let mean = |label: usize| {
            word.iter().map(|token| token.scores[label]).sum::<f32>() / word.len() as f32
        };
        let scores = match strategy {
            Strategy::Average => &(0..labels.len()).map(mean).collect::<Vec<_>>(),
            Strategy::Max => word[best(&word.iter().map(largest).collect::<Vec<_>>())].scores,
            _ => word[0].scores,
        };
        let spellings: Vec<_> = word.iter().map(|token| token.spelling.clone()).collect();
        Ok::<_, Error>(Entity {
            label: labels[best(scores)].clone(),
            score: scores[best(scores)],
            word: if by_word { tokenizer.join(spellings)? } else { spellings.concat() },
            index: word[0].index,
            bytes: word[0].bytes.start..word[word.len() - 1].bytes.end,
        })
    };
    let words = tokens.chunk_by(|_, next| by_word && next.continues_word);
    let words = words.map(settle).collect::<Result<Vec<_>, _>>()?;
    if strategy == Strategy::None {
        return Ok(words);
    }
    let join = |group: &[Entity]| {
        let first = &group[0];
        let tagged = first.label.as_str().and_then(|label| label.split_once('-'));
        Ok(Entity {
            label: tagged.map_or_else(|| first.label.clone(), |it| it.1.into()),
            score: group.iter().map(|it| it.score).sum::<f32>() / group.len() as f32,
            word: tokenizer.join(group.iter().map(|it| it.word.clone()).collect())?,
            index: first.index,
            bytes: first.bytes.start..group[group.len() - 1].bytes.end,
        })
    };
    words.chunk_by(continues).map(join).collect()
}

fn continues(last: &Entity, next: &Entity) -> bool {
    match last.label.as_str().zip(next.label.as_str()) {
        Some((last, next)) => !next.starts_with("B-") && kind(last) == kind(next),
        None => last.label == next.label,
    }
}

fn kind(label: &str) -> &str {
    label.strip_prefix("B-").or(label.strip_prefix("I-")).unwrap_or(label)
}

/// Where windows overlap, the longer entity wins, and then the likelier.
fn without_overlaps(text: &str, mut entities: Vec<Entity>) -> Vec<Entity> {
    entities.sort_by_key(|entity| entity.bytes.start);
    let merit =
        |it: &Entity| (text.get(it.bytes.clone()).map_or(0, |it| it.chars().count()), it.score);
    let mut kept: Vec<Entity> = Vec::new();
    for entity in entities {
        match kept.last_mut().filter(|last| last.bytes.contains(&entity.bytes.start)) {
            Some(last) if merit(&entity) > merit(last) => *last = entity,
            Some(_) => {}
            None => kept.push(entity),
        }
    }
    kept
}

fn listed(text: &str, entities: Vec<Entity>, strategy: Strategy) -> Answer {
    let mut characters = Characters::new(text);
    let answer = |Entity { label, score, word, index, bytes }| {
        let token = (strategy == Strategy::None).then_some(index);
        Answer::Entity { label, span: characters.span(&bytes, score, word), token }
    };
    Answer::List(entities.into_iter().map(answer).collect())
}
