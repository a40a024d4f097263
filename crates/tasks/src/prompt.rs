//! From an input to the tokens and lengths that the engine gets.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use engine::Job;
use serde_json::Value;
use store::Decoding;

use crate::budget::Lease;
use crate::cost;
use crate::error::Error;
use crate::options::Options;
use crate::output::{TextToken, Usage};
use crate::parameters::Parameters;
use crate::request::{Input, Notices};
use crate::service::Service;
use crate::text::{Count, Cut, Encoded, Keep, Passage, Text};

/// Tokens are counted exactly in this much of an input that is being refused.
const COUNTED_BYTES: usize = 1 << 20;
/// The longest text whose tokens are listed, unless the model can take more.
const LISTED_BYTES: usize = 256 << 10;

/// What a job adds to [`Options::job`].
#[derive(Debug)]
pub struct Prompt {
    source: Vec<u32>,
    /// What the decoder starts from.
    pub start: Vec<u32>,
    pub max_new_tokens: usize,
    min_new_tokens: usize,
    _lease: Lease,
}

impl Prompt {
    pub fn job(&self, options: &Options, seed: u64) -> Job {
        Job {
            source: self.source.clone(),
            prompt: self.start.clone(),
            max_new_tokens: self.max_new_tokens,
            min_new_tokens: self.min_new_tokens,
            seed,
            ..options.job.clone()
        }
    }

    pub fn input_tokens(&self) -> usize {
        if self.source.is_empty() { self.start.len() } else { self.source.len() }
    }
}

/// An input that has passed validation.
pub struct Prepared {
    /// One, or the pieces of a chunked translation.
    pub prompts: Vec<Prompt>,
    pub usage: Usage,
    pub notices: Notices,
}

impl Service {
    pub(crate) async fn prepare(&self, options: &Options, input: Input) -> Result<Prepared, Error> {
        if let Input::Tokens(ids) = input {
            return self.prepare_tokens(options, ids);
        }
        let began = Instant::now();
        let passage = self.passage(input, &options.parameters).await?;
        if passage.text.is_empty() && options.dialect == crate::Dialect::Tgi {
            return Err(Error::invalid("`inputs` cannot be empty"));
        }
        let mut prepared =
            Prepared { prompts: Vec::new(), usage: Usage::default(), notices: Notices::default() };
        let chunk = options.lengths.chunk;
        let limit =
            if chunk { self.unchunked_limit(options) } else { self.limits().max_input_tokens };
        let (encoded, characters) = self.encode(&passage, options.lengths.cut, limit).await?;
        prepared.usage.input_characters = characters;
        match encoded {
            Encoded::Fits { ids, kept } => {
                if let Some(kept) = kept {
                    prepared.notices.push(truncated(kept, ids.len()));
                }
                prepared.prompts = vec![self.prompt(options, ids, &mut prepared.notices)?];
                prepared.usage.input_tokens = prepared.prompts[0].input_tokens();
            }
            Encoded::Long(_) if chunk => self.chunk(options, passage, &mut prepared).await?,
            Encoded::Long(count) => {
                let count = match count {
                    Some(count) => Count::Exactly(count),
                    None => self.count(&passage).await?,
                };
                return Err(self.too_long(count, &options.lengths, options.dialect));
            }
        }
        let Prepared { prompts, usage, .. } = &mut prepared;
        usage.max_new_tokens = prompts.iter().map(|prompt| prompt.max_new_tokens).sum();
        usage.validation = began.elapsed().saturating_sub(usage.queue + usage.inference);
        Ok(prepared)
    }

    fn prepare_tokens(&self, options: &Options, mut ids: Vec<u32>) -> Result<Prepared, Error> {
        let mut notices = Notices::default();
        if let Some(Cut { tokens, keep }) = options.lengths.cut.filter(|cut| ids.len() > cut.tokens)
        {
            ids.drain(if keep == Keep::Start { tokens..ids.len() } else { 0..ids.len() - tokens });
            notices.push(truncated(keep, tokens));
        }
        let input_tokens = ids.len();
        if input_tokens > self.limits().max_input_tokens {
            return Err(self.too_long(
                Count::Exactly(input_tokens),
                &options.lengths,
                options.dialect,
            ));
        }
        let prompt = self.prompt(options, ids, &mut notices)?;
        let usage =
            Usage { input_tokens, max_new_tokens: prompt.max_new_tokens, ..Usage::default() };
        Ok(Prepared { prompts: vec![prompt], usage, notices })
    }

    /// The text of an input as its sender sees it. Token ids are decoded, special ones too.
    pub async fn spell(&self, input: Input) -> Result<String, Error> {
        let passage = self.passage(input, &Parameters::default()).await?;
        Ok(Arc::unwrap_or_clone(passage.text))
    }

    /// The tokens, and the number of characters.
    pub(crate) async fn encode(
        &self,
        passage: &Passage,
        cut: Option<Cut>,
        limit: usize,
    ) -> Result<(Encoded, usize), Error> {
        let passage = passage.clone();
        self.work_on(passage.prefix.len() + passage.text.len(), move |text| {
            Ok((text.encode(&passage, cut, limit)?, passage.text.chars().count()))
        })
        .await
    }

    /// Gives an input's tokens their lengths, and has the result checked as the engine will.
    pub(crate) fn prompt(
        &self,
        options: &Options,
        mut ids: Vec<u32>,
        notices: &mut Notices,
    ) -> Result<Prompt, Error> {
        let p = &options.parameters;
        if let Some(language) = options.language {
            // It comes first in mBART-50, and last in mBART.
            let place =
                if self.text().frame(true).0.is_empty() { ids.last_mut() } else { ids.first_mut() };
            let usual = self.text().tokenizer().language_token_id();
            place.into_iter().filter(|id| Some(**id) == usual).for_each(|id| *id = language);
        }
        let (source, prompt) = if self.is_encoder_decoder() {
            (ids, Vec::from_iter(p.decoder_start_token_id.or(p.bos_token_id)))
        } else if ids.is_empty() {
            (ids, Vec::from_iter(p.bos_token_id))
        } else {
            (Vec::new(), ids)
        };
        if prompt.is_empty() || (self.is_encoder_decoder() && source.is_empty()) {
            return Err(Error::invalid("`inputs` cannot be empty"));
        }
        let mut job = Job { source, prompt, ..options.job.clone() };
        self.fit(&mut job, &options.lengths, notices)?;
        self.bounds().check(&job)?;
        let Job { mut source, prompt: mut start, max_new_tokens, min_new_tokens, .. } = job;
        // An input that was cut still has room for a whole window's tokens.
        source.shrink_to_fit();
        start.shrink_to_fit();
        let mut _lease = options.lease.sibling();
        _lease.grow(cost::ids(source.len() + start.len()))?;
        Ok(Prompt { source, start, max_new_tokens, min_new_tokens, _lease })
    }

    /// The text that stands for an input. A chat's template supplies its own special tokens.
    async fn passage(&self, input: Input, p: &Parameters) -> Result<Passage, Error> {
        let bytes = cost::input(&input);
        match input {
            Input::Text(text) => Ok(Passage {
                prefix: p.prefix.as_deref().unwrap_or_default().into(),
                text: Arc::new(text),
                special_tokens: p.add_special_tokens.unwrap_or(true),
            }),
            Input::Tokens(ids) => {
                let how =
                    Decoding { skip_special_tokens: false, clean_up_tokenization_spaces: false };
                let text = self.work(move |text| Ok(text.tokenizer().decode(&ids, how)?)).await?;
                Ok(Passage { prefix: "".into(), text: Arc::new(text), special_tokens: false })
            }
            Input::Chat(messages) => {
                let continued = continues(&messages, p);
                let (mut lease, variables) =
                    (self.budget().lease(), p.chat_template_kwargs.clone());
                let render = move |text: &Text| {
                    lease.grow(cost::rendering(bytes))?;
                    text.render(&plain(messages)?, continued, variables.as_ref())
                };
                let text = self.work(render).await?;
                Ok(Passage { prefix: "".into(), text: Arc::new(text), special_tokens: false })
            }
        }
    }

    /// The tokens that start in `range`. Other requests get the workers between such calls.
    async fn tokens_in(
        &self,
        passage: &Passage,
        range: Range<usize>,
    ) -> Result<Vec<TextToken>, Error> {
        let passage = passage.clone();
        self.work_on(range.len(), move |text| text.tokens_in(&passage, range)).await
    }

    async fn count(&self, passage: &Passage) -> Result<Count, Error> {
        let bytes = passage.text.len().min(COUNTED_BYTES.max(self.text().window()));
        let mut count = self.text().overhead(passage)?;
        for range in self.text().windows(bytes) {
            count += self.tokens_in(passage, range).await?.len();
        }
        Ok(if bytes == passage.text.len() { Count::Exactly(count) } else { Count::Over(count) })
    }

    /// The text that the model would get, a chat being rendered by its template, and its tokens.
    /// Of the parameters, `truncate`, `add_special_tokens` and `continue_final_message` count.
    pub async fn tokenize(
        &self,
        input: Input,
        parameters: Parameters,
    ) -> Result<(String, Vec<TextToken>), Error> {
        let passage = self.passage(input, &Parameters { prefix: None, ..parameters }).await?;
        let (bytes, most) = (passage.text.len(), LISTED_BYTES.max(self.text().window()));
        if bytes > most {
            return Err(Error::invalid(format!(
                "`inputs` must have at most {most} bytes to be tokenized. Given: {bytes}"
            ))
            .fix("Send it in parts."));
        }
        let (before, after) = self.text().frame(passage.special_tokens);
        let special = |&id| TextToken { id, text: String::new(), start: 0, stop: 0 };
        let mut tokens: Vec<_> = before.iter().map(special).collect();
        for range in self.text().windows(bytes) {
            tokens.extend(self.tokens_in(&passage, range).await?);
        }
        tokens.extend(after.iter().map(special));
        let kept = parameters.truncate.unwrap_or(usize::MAX).max(before.len());
        tokens.drain(before.len()..before.len() + tokens.len().saturating_sub(kept));
        Ok((Arc::unwrap_or_clone(passage.text), tokens))
    }
}

fn truncated(kept: Keep, tokens: usize) -> String {
    let side = if kept == Keep::Start { "first" } else { "last" };
    format!("input was truncated to its {side} {tokens} tokens")
}

/// Whether the answer continues a chat's last message rather than following it.
pub(crate) fn continues(messages: &[Value], p: &Parameters) -> bool {
    p.continue_final_message
        .unwrap_or_else(|| messages.last().is_some_and(|last| last["role"] == "assistant"))
}

/// Checks a chat, and makes each message's content one string, as text models' templates expect.
fn plain(mut messages: Vec<Value>) -> Result<Vec<Value>, Error> {
    let example = r#"Send messages such as {"role": "user", "content": "TEXT"}."#;
    if messages.is_empty() {
        return Err(Error::invalid("a chat needs at least one message").fix(example));
    }
    for (index, message) in messages.iter_mut().enumerate() {
        let (true, Some(content)) = (message["role"].is_string(), content(message)) else {
            let problem = format!("message {index} must have a `role`, and text as its `content`");
            return Err(Error::invalid(problem).fix(example));
        };
        message["content"] = content.into();
    }
    Ok(messages)
}

pub(crate) fn content(message: &Value) -> Option<String> {
    match &message["content"] {
        Value::String(text) => Some(text.clone()),
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        Value::Null if message["tool_calls"].is_array() => Some(String::new()),
        _ => None,
    }
}
