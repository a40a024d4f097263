//! Constrained decoding: llguidance says which tokens may come next, and the engine gets a mask.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{panic, thread};

use engine::Bounds;
use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, TokenParser, regex_to_lark};
use serde_json::{Value, json};

use crate::budget::Lease;
use crate::cost;
use crate::error::{Error, ErrorKind};
use crate::input::{Grammar, Notices};
use crate::text::WindowedTokenizer;
use crate::text::schema_depth::schema_depth;
use crate::workers::Workers;

const MAX_GRAMMAR_BYTES: usize = 64 << 10;
/// The lexer takes memory by the square of a run of parts that may be empty.
const MAX_OPTIONAL_PARTS: usize = 2048;
const MAX_SCHEMA_DEPTH: usize = 1024;
/// The compiler recurses, and an overflow would end the process. Only what it uses is resident.
const COMPILER_STACK_BYTES: usize = 128 << 20;
/// Each takes a kilobyte or two while its request runs.
const MAX_LEXER_STATES: usize = 25_000;
const MAX_SYMBOLS: usize = 100_000;

pub struct Grammars {
    /// Built by the first request that needs it, since most servers never do.
    vocabulary: OnceLock<Result<Vocabulary, Error>>,
    /// Apart from the validation workers, so that a running sequence never waits behind a
    /// long input.
    workers: Workers,
    bounds: Bounds,
    is_encoder_decoder: bool,
}

impl Grammars {
    pub fn new(workers: usize, bounds: Bounds, is_encoder_decoder: bool) -> Self {
        Self {
            vocabulary: OnceLock::new(),
            workers: Workers::new(workers),
            bounds,
            is_encoder_decoder,
        }
    }

    /// Blocks. Also names the parts of a schema that cannot be enforced.
    pub fn compile(
        &self,
        tokenizer: &WindowedTokenizer,
        grammar: Grammar,
        lease: Lease,
    ) -> Result<(Constraint, Notices), Error> {
        let build =
            || Vocabulary::new(tokenizer, self.bounds.capacity.vocabulary, self.is_encoder_decoder);
        let vocabulary = self.vocabulary.get_or_init(build).as_ref().map_err(Error::clone)?;
        let constraint = on_deep_stack(|| vocabulary.compile(grammar, lease))?;
        let mut notices = Notices::default();
        for warning in constraint.lock().parser.grammar_warnings() {
            notices.push(format!("part of the schema is not enforced: {}", summary(&warning)));
        }
        Ok((constraint, notices))
    }
}

struct Vocabulary {
    factory: ParserFactory,
    /// Whether every answer's first token begins with a space that decoding drops, as in T5.
    hidden_space: bool,
    /// The bytes that JSON needs and no token spells.
    lacks_for_json: String,
}

impl Vocabulary {
    fn new(text: &WindowedTokenizer, size: usize, encoder_decoder: bool) -> Result<Self, Error> {
        // One token past the model's stands for the end, since requests choose their own.
        let mut words: Vec<_> = (0..size as u32).map(|id| text.ordinary_bytes(id)).collect();
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
        let lacks = |byte: &char| !words.iter().any(|word| word[..] == [*byte as u8]);
        let lacks_for_json = "{}".chars().filter(lacks).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size as u32 + 1, size as u32), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(not_valid)?;
        *factory.quiet().limits_mut() = ParserLimits {
            max_lexer_states: MAX_LEXER_STATES,
            max_grammar_size: MAX_SYMBOLS,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        let first = text.ids("a")?.first().map(|&id| text.ordinary_bytes(id));
        let hidden_space = encoder_decoder && first.is_some_and(|bytes| bytes.starts_with(b" "));
        Ok(Self { factory, hidden_space, lacks_for_json })
    }

    fn compile(&self, grammar: Grammar, lease: Lease) -> Result<Constraint, Error> {
        let space = if self.hidden_space { r#"" " "# } else { "" };
        let lark = match grammar {
            Grammar::Regex(pattern) => {
                check_size(&pattern)?;
                // The translation into a Lark literal would drop it in silence.
                if pattern.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
                    return Err(not_valid("the regex ends with a lone backslash"));
                }
                format!("start: TEXT\nTEXT: {space}/{}/", regex_to_lark(&pattern, "d"))
            }
            Grammar::Json { schema, strict } => {
                format!("start: {space}text\ntext: %json {}", self.schema(schema, strict)?)
            }
        };
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark));
        let parser = parser.map_err(not_valid)?;
        let mut matcher = Matcher::new(Ok(parser.clone()));
        // Some faults show only once the parser is asked for something.
        matcher.compute_mask_or_eos().map_err(not_valid)?;
        let constraint = Constraint(Arc::new(Mutex::new(Compiled { matcher, parser, lease })));
        constraint.account()?;
        Ok(constraint)
    }

    fn schema(&self, mut schema: Value, strict: bool) -> Result<String, Error> {
        let text = schema.to_string();
        check_size(&text)?;
        let depth = schema_depth(&schema);
        if depth > MAX_SCHEMA_DEPTH {
            return Err(not_valid(format!(
                "through its references it may nest {depth} levels deep, and the limit is \
                 {MAX_SCHEMA_DEPTH}"
            ))
            .fix("Use fewer distinct `$ref`s."));
        }
        let has_objects = text.contains(r#""object""#) || text.contains(r#""properties""#);
        if has_objects && !self.lacks_for_json.is_empty() {
            return Err(not_valid(format!(
                "this model cannot write a JSON object, having no token for `{}`",
                self.lacks_for_json
            ))
            .fix("Use a regex, or a schema of strings, numbers and arrays."));
        }
        let Some(keywords) = schema.as_object_mut() else {
            return Err(not_valid("a JSON schema must be an object"));
        };
        // TGI's schemas often have only `properties`, which any string or number would satisfy.
        if keywords.contains_key("properties") {
            keywords.entry("type").or_insert("object".into());
        }
        // Left free, a small model can spend its whole length on white space.
        keywords.insert(
            "x-guidance".into(),
            json!({"whitespace_pattern": " ", "coerce_one_of": true, "lenient": !strict}),
        );
        Ok(schema.to_string())
    }
}

fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("grammar".into());
        let thread = builder.stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("no thread could compile the grammar: {cause}"),
            )
        })?;
        thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}

fn check_size(text: &str) -> Result<(), Error> {
    let (bytes, optional) =
        (text.len(), text.matches(['?', '*', '(']).count() + text.matches("{0").count());
    if bytes > MAX_GRAMMAR_BYTES {
        return Err(not_valid(format!(
            "it must have at most {MAX_GRAMMAR_BYTES} bytes. Given: {bytes}"
        )));
    }
    if optional > MAX_OPTIONAL_PARTS {
        return Err(not_valid(format!(
            "it must have at most {MAX_OPTIONAL_PARTS} of `?`, `*`, `(` and `{{0`. \
             Given: {optional}"
        )));
    }
    Ok(())
}

fn not_valid(cause: impl ToString) -> Error {
    Error::invalid(format!("grammar is not valid: {}", summary(&cause.to_string())))
        .logged_as("grammar is not valid")
}

/// llguidance's messages point into the grammar that we generated, and quote it at length.
fn summary(message: &str) -> String {
    if message.starts_with("NoExtensionBias") {
        return "no text that this model's tokens can spell satisfies it".into();
    }
    let is_quote = |line: &str| {
        line.split_once('|').is_some_and(|(n, _)| n.trim().chars().all(|c| c.is_ascii_digit()))
    };
    let located = message.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let lines = located.map_or(message, |(_, rest)| rest).lines().map(str::trim);
    let lines = lines.filter(|line| !is_quote(line) && line.contains(char::is_alphanumeric));
    let starts = lines.map(|line| &line[..line.floor_char_boundary(110)]);
    starts.take(3).collect::<Vec<_>>().join(" ")
}

/// A compiled grammar, at its start.
#[derive(Clone)]
pub struct Constraint(Arc<Mutex<Compiled>>);

struct Compiled {
    matcher: Matcher,
    /// Shares its lexer with every clone of the matcher, and unlike them can tell its size.
    parser: TokenParser,
    lease: Lease,
}

impl Constraint {
    fn lock(&self) -> MutexGuard<'_, Compiled> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Pays for the lexer, which builds its states as they are reached.
    fn account(&self) -> Result<(), Error> {
        let Compiled { parser, lease, .. } = &mut *self.lock();
        let needed = cost::grammar(parser.parser.lexer_stats().num_bytes);
        Ok(lease.extend(needed.saturating_sub(lease.bytes()))?)
    }

    pub fn guide<'a>(&self, end_tokens: &'a [u32], forced_next: bool) -> Guide<'a> {
        Guide {
            constraint: self.clone(),
            matcher: Some(self.lock().matcher.clone()),
            end_tokens,
            forced_next,
        }
    }
}

/// One sequence's place in a grammar.
pub struct Guide<'a> {
    constraint: Constraint,
    /// Absent while a worker has it.
    matcher: Option<Matcher>,
    end_tokens: &'a [u32],
    /// Whether the next token is forced on the model, as BART's first is, whatever the mask.
    forced_next: bool,
}

impl Guide<'_> {
    /// The mask for the token that follows `token`, or for the first.
    pub async fn mask_after(
        &mut self,
        grammars: &Grammars,
        token: Option<u32>,
    ) -> Result<Vec<u32>, Error> {
        let stuck = |cause: String| {
            Error::new(
                ErrorKind::Generation,
                format!("the grammar cannot continue: {}", summary(&cause)),
            )
            .logged_as("the grammar cannot continue")
            .fix("Simplify it, and check that the model's tokens can spell what it asks for.")
        };
        let token = token.filter(|_| !std::mem::take(&mut self.forced_next));
        let mut matcher = self.matcher.take().ok_or_else(|| stuck("it has failed".into()))?;
        let constraint = self.constraint.clone();
        let advance = move || {
            let mask = matcher
                .consume_tokens(token.as_slice())
                .and_then(|()| matcher.compute_mask_or_eos());
            let mask = mask.map_err(|cause| stuck(cause.to_string()))?;
            constraint.account()?;
            Ok((matcher, mask))
        };
        let (matcher, mut mask) = grammars.workers.run(advance).await?;
        self.matcher = Some(matcher);

        let capacity = &grammars.bounds.capacity;
        let end = capacity.vocabulary as u32;
        let complete = mask.is_allowed(end);
        mask.disallow_token(end);
        self.end_tokens.iter().for_each(|&token| mask.set(token as usize, complete));
        Ok(mask.as_slice()[..capacity.mask_words()].to_vec())
    }
}
