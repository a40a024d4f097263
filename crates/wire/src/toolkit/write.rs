//! The answers of both containers: each pipeline's keys, and TGI's details.

use serde::Serialize;
use serde_json::{Map, Value, json};
use tasks::{
    Answer, Chunk, Dialect, Encode, EncoderTask, Finish, Generate, Input, Message, Output,
    PromptToken, Rank, Reason, Request, Sequence, Span, Task, Token, ToolCall, Usage, content,
    continues,
};

use crate::call::Writer;
use crate::format::Format;
use crate::part::{Part, Record};

pub struct Pipeline {
    format: Format,
    /// The key that the whole answer goes under, if any.
    pub key: Option<&'static str>,
    texts: Option<Texts>,
    /// Whether a transcript's chunks have their times, and their language.
    chunks: [bool; 2],
}

/// How generated texts are written.
struct Texts {
    /// The keys for a text, and for token ids.
    keys: (&'static str, &'static str),
    /// Whether an input's one sequence is written alone, and not as a list of one.
    is_bare: bool,
    has_ids: bool,
    has_details: bool,
    has_top_tokens: bool,
    has_confidence: bool,
    continue_final_message: Option<bool>,
}

/// The key that a task's answer to a list goes under, if any.
pub fn key(task: &Task) -> Option<&'static str> {
    match task {
        Task::Encoder(EncoderTask::Embed | EncoderTask::Sparse) => Some("embeddings"),
        Task::Encoder(EncoderTask::Similarity) => Some("similarities"),
        Task::Encoder(EncoderTask::Rank) => Some("scores"),
        _ => None,
    }
}

pub fn under(key: Option<&'static str>, answers: Part, format: Format) -> Part {
    match key {
        Some(key) => format.record().part(key, answers).end(),
        None => answers,
    }
}

impl Pipeline {
    /// If `is_generate`, the route is TGI's `/generate`, which answers one input with an object.
    pub fn new(task: &Task, request: &Request, format: Format, is_generate: bool) -> Self {
        let is_query = matches!(request, Request::Encode(Encode::Rank(Rank::Query { .. }), _));
        let key = key(task).filter(|_| !is_query);
        let texts = if let Request::Generate(request) = request {
            Some(Texts::new(task, request, is_generate))
        } else {
            None
        };
        let chunks = match request {
            Request::Transcribe(request) => [request.shows_timestamps(), request.shows_language()],
            _ => [false; 2],
        };
        Self { format, key, texts, chunks }
    }

    pub fn write(&self, answer: &Answer) -> Part {
        let record = self.format.record();
        let span = |record: Record, Span { start, end, .. }: &Span| {
            record.json("start", start).json("end", end)
        };
        match answer {
            Answer::List(answers) => {
                return self.format.list(answers.iter().map(|it| self.write(it)));
            }
            Answer::Texts(output) => {
                let texts = self.texts.as_ref().expect("only a request for texts gets them");
                return texts.write(self.format, output);
            }
            Answer::Tokens { tokens, .. } => return Part::json(tokens),
            Answer::Spelled(tokens) => return Part::json(tokens),
            Answer::Text(text) => return Part::json(text),
            Answer::Sparse(elements) => {
                let element = |&(index, value): &(u32, f32)| {
                    self.format
                        .record()
                        .json("index", &index)
                        .json("value", &f64::from(value))
                        .end()
                };
                return self.format.list(elements.iter().map(element));
            }
            Answer::Transcript(transcript) => {
                let [has_times, has_language] = self.chunks;
                let chunk = |Chunk { text, seconds }: &Chunk| {
                    let record = Format::Json
                        .record()
                        .maybe("language", has_language.then_some(&transcript.language));
                    record.maybe("timestamp", has_times.then_some(seconds)).text("text", text).end()
                };
                let record = record.text("text", &transcript.text);
                match has_times || has_language {
                    true => record
                        .part("chunks", Part::List(transcript.chunks.iter().map(chunk).collect())),
                    false => record,
                }
            }
            Answer::Score(score) => return Part::json(&f64::from(*score)),
            Answer::Vector(values) => return Part::floats(values, None),
            Answer::HiddenStates { values, width } if self.format == Format::Npy => {
                let mut bytes = Vec::with_capacity(values.len() * size_of::<f64>());
                values.iter().for_each(|&value| bytes.extend(f64::from(value).to_le_bytes()));
                return Part::Array { shape: vec![1, values.len() / width, *width], bytes };
            }
            Answer::HiddenStates { values, width } => return Part::floats(values, Some(*width)),
            Answer::Conversation { inputs, responses } => {
                let turns = Format::Json
                    .record()
                    .json("past_user_inputs", inputs)
                    .json("generated_responses", responses);
                record
                    .text("generated_text", responses.last().map_or("", String::as_str))
                    .part("conversation", turns.end())
            }
            Answer::Label { label, score } => record.value("label", label).score(*score),
            Answer::Labels { text, labels, scores } => record
                .text("sequence", text)
                .json("labels", labels)
                .part("scores", Part::floats(scores, None))
                .about(&crate::table::cell(&labels[0])),
            Answer::Entity { label, span: found, token } => {
                let record =
                    record.value(if token.is_some() { "entity" } else { "entity_group" }, label);
                span(
                    record.score(found.score).maybe("index", *token).text("word", &found.text),
                    found,
                )
                .about(&found.text)
            }
            Answer::Span(found) => span(record.score(found.score), found)
                .text("answer", &found.text)
                .about(&found.text),
            Answer::Filled { score, token, word, text } => record
                .score(*score)
                .json("token", token)
                .text("token_str", word)
                .text("sequence", text)
                .about(text),
            Answer::Ranked { index, score, text: None } => {
                record.json("index", index).score(*score)
            }
            Answer::Ranked { index, score, text: Some(text) } => {
                record.json("index", index).score(*score).text("text", text)
            }
        }
        .end()
    }
}

impl Writer for Pipeline {
    fn item(&self, _: usize, answer: &Answer) -> Part {
        self.write(answer)
    }

    fn whole(&self, answers: Part, _: &Usage) -> Part {
        under(self.key, answers, self.format)
    }

    fn if_too_long(&self) -> Option<&'static str> {
        Some(match self.texts {
            Some(_) => "Send the list as several requests, or leave out `details`.",
            None => "Send the list as several requests.",
        })
    }
}

#[derive(Serialize)]
struct Details<'a> {
    /// Only in `best_of_sequences`.
    #[serde(skip_serializing_if = "Option::is_none")]
    generated_text: Option<Value>,
    finish_reason: &'static str,
    generated_tokens: usize,
    seed: Option<u64>,
    prefill: &'a [PromptToken],
    tokens: &'a [Token],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<Details<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<&'a [Token]>,
}

impl Texts {
    fn new(task: &Task, request: &Generate, is_generate: bool) -> Self {
        let is_toolkit = request.dialect == Dialect::Toolkit;
        let keys = match task {
            Task::Summarization if is_toolkit => ("summary_text", "summary_token_ids"),
            Task::Translation(_) if is_toolkit => ("translation_text", "translation_token_ids"),
            _ => ("generated_text", "generated_token_ids"),
        };
        let is_bare = if request.inputs.is_list {
            !is_toolkit || *task != Task::TextGeneration
        } else {
            is_generate
        };
        let asked = &request.parameters;
        Self {
            keys,
            is_bare,
            has_ids: asked.return_tensors == Some(true),
            has_details: asked.details == Some(true) || asked.decoder_input_details == Some(true),
            has_top_tokens: asked.top_n_tokens > Some(0),
            has_confidence: asked.confidence == Some(true),
            continue_final_message: asked.continue_final_message,
        }
    }

    fn write(&self, format: Format, output: &Output) -> Part {
        let mut records =
            output.sequences.iter().map(|it| self.record(format.record(), output, it));
        if self.is_bare
            && output.is_single
            && let Some(only) = records.next()
        {
            return only;
        }
        format.list(records)
    }

    fn record(&self, record: Record, output: &Output, sequence: &Sequence) -> Part {
        let record = if self.has_ids {
            record.json(self.keys.1, &ids(output, sequence))
        } else {
            let (text, reply) = self.text(output, sequence);
            let record = record.value(self.keys.0, &text);
            // An echoed chat has these in its last message.
            let mut parts =
                if reply.is_some() { Map::new() } else { beside_content(&sequence.message) };
            let record = record
                .maybe("reasoning", parts.remove("reasoning"))
                .maybe("tool_calls", parts.remove("tool_calls"));
            match reply {
                _ if !sequence.message.calls.is_empty() => record.about(&sequence.as_text()),
                Some(reply) => record.about(&reply),
                None => record,
            }
        };
        let record = record.maybe("choices", Some(&sequence.choices).filter(|it| !it.is_empty()));
        let runner_up = |other| Details {
            generated_text: Some(self.text(output, other).0),
            ..self.details(output, other)
        };
        let details = self.has_details.then(|| Details {
            best_of_sequences: output.runners_up.iter().map(runner_up).collect(),
            ..self.details(output, sequence)
        });
        let confidence = self.has_confidence.then(|| sequence.confidence());
        record.maybe("details", details).maybe("confidence_score", confidence).end()
    }

    /// The new text after any echo. An echoed chat is a list of messages, and comes with the last
    /// one's text.
    fn text(&self, output: &Output, sequence: &Sequence) -> (Value, Option<String>) {
        let messages = match output.echo.as_deref() {
            None | Some(Input::Tokens(_)) => return (sequence.text.as_str().into(), None),
            Some(Input::Text(input)) => {
                return ([input.as_str(), &sequence.text].concat().into(), None);
            }
            Some(Input::Chat(messages)) => messages,
        };
        let (earlier, role, begun) = match messages.split_last() {
            Some((last, earlier)) if continues(messages, self.continue_final_message) => {
                (earlier, last["role"].clone(), content(last).unwrap_or_default())
            }
            _ => (&messages[..], "assistant".into(), String::new()),
        };
        let reply = begun + &sequence.text;
        let last = [("role".into(), role), ("content".into(), reply.as_str().into())];
        let last = last.into_iter().chain(beside_content(&sequence.message)).collect();
        (earlier.iter().cloned().chain([last]).collect(), Some(reply))
    }

    fn details<'a>(&self, output: &'a Output, sequence: &'a Sequence) -> Details<'a> {
        let tokens = &sequence.tokens;
        let top = tokens.iter().map(|token| &token.top[..]);
        Details {
            generated_text: None,
            finish_reason: finish_reason(sequence.finish),
            generated_tokens: tokens.len(),
            seed: sequence.seed,
            prefill: &output.prefill,
            tokens,
            best_of_sequences: Vec::new(),
            top_tokens: if self.has_top_tokens { top.collect() } else { Vec::new() },
        }
    }
}

/// A message's reasoning and calls, if it has any. Arguments are an object, as in transformers.
pub fn beside_content(message: &Message) -> Map<String, Value> {
    let call = |ToolCall { id, name, arguments }: &ToolCall| {
        let arguments: Value = serde_json::from_str(arguments).expect("the parser has read them");
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
    };
    let mut parts = Map::new();
    if !message.reasoning.is_empty() {
        parts.insert("reasoning".into(), message.reasoning.as_str().into());
    }
    if !message.calls.is_empty() {
        parts.insert("tool_calls".into(), message.calls.iter().map(call).collect());
    }
    parts
}

/// A row of the tensor that `generate` returns: the prompt, the answer and any padding.
fn ids(output: &Output, sequence: &Sequence) -> Vec<i64> {
    let longest = output.sequences.iter().map(|other| other.tokens.len()).max();
    let new =
        sequence.tokens.iter().map(|token| token.id.into()).chain(std::iter::repeat(output.pad_id));
    output.prompt_ids.iter().map(|&id| id.into()).chain(new.take(longest.unwrap_or(0))).collect()
}

/// TGI tests the length before anything else.
pub fn finish_reason(finish: Finish) -> &'static str {
    match finish.reason {
        _ if finish.is_full => "length",
        Reason::Length => "length",
        Reason::EosToken => "eos_token",
        Reason::StopSequence => "stop_sequence",
    }
}
