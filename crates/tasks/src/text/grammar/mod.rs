//! Constrained decoding: a helper says which tokens may come next, and the engine gets a mask.

mod lark;
mod schema_depth;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use engine::Bounds;
use engine::helper::Failure;
use llguidance::toktrie::TokTrie;
use tokio::sync::OnceCell;

use self::lark::{Spelling, not_valid, summary};
use crate::budget::Lease;
use crate::cost;
use crate::error::{Error, ErrorKind};
use crate::helper::work::{Reply, Request, Vocabulary};
use crate::helper::{Helpers, Session, Subject};
use crate::input::{Grammar, Notices};
use crate::text::WindowedTokenizer;

pub struct Grammars {
    /// Read by the first request that needs it, since most servers never do.
    pub tokens: OnceCell<Tokens>,
    helpers: Arc<Helpers>,
    bounds: Bounds,
    in_use: Mutex<Vec<Weak<Shared>>>,
    sequences: AtomicU64,
}

/// What grammars must know of a model's tokens.
pub struct Tokens {
    vocabulary: Arc<Vocabulary>,
    spelling: Spelling,
}

impl Tokens {
    /// Blocks.
    pub fn read(
        tokenizer: &WindowedTokenizer,
        count: usize,
        is_encoder_decoder: bool,
    ) -> Result<Self, Error> {
        let mut vocabulary = Vocabulary::default();
        for id in 0..count as u32 {
            // No text matches a special token, but a grammar may name it by its id.
            let marker = tokenizer.is_special(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            let bytes = tokenizer.token_bytes(id).unwrap_or_default();
            vocabulary.push(&Vec::from_iter(marker.into_iter().chain(bytes)));
        }
        let lacks = |byte: &char| !vocabulary.tokens().any(|token| token == [*byte as u8]);
        let first = tokenizer.ids("a")?.first().and_then(|&id| tokenizer.token_bytes(id));
        let spelling = Spelling {
            hidden_space: is_encoder_decoder && first.is_some_and(|bytes| bytes.starts_with(b" ")),
            lacks_for_json: "{}".chars().filter(lacks).collect(),
        };
        Ok(Self { vocabulary: Arc::new(vocabulary), spelling })
    }
}

impl Grammars {
    pub fn new(helpers: Arc<Helpers>, bounds: Bounds) -> Self {
        Self {
            tokens: OnceCell::new(),
            helpers,
            bounds,
            in_use: Mutex::default(),
            sequences: 0.into(),
        }
    }

    /// Also names the parts of a schema that cannot be enforced.
    pub async fn compile(
        &self,
        tokens: &Tokens,
        grammar: Grammar,
        mut lease: Lease,
    ) -> Result<(Constraint, Notices), Error> {
        let lark: Arc<str> = tokens.spelling.lark(grammar)?.into();
        lease.extend(cost::grammar(lark.len()))?;
        let constraint = Constraint { shared: self.share(lark, tokens), _lease: Arc::new(lease) };
        let shared = Arc::clone(&constraint.shared);
        let compile = move |session: &mut Session| {
            shared.ask(session, &Request::Compile(Arc::clone(&shared.lark)))
        };
        let Shared { subject, lark, .. } = &*constraint.shared;
        let mut notices = Notices::default();
        match self.helpers.run_new(subject, lark.len(), compile).await? {
            Reply::Done(warnings) => warnings.iter().for_each(|warning| {
                notices.push(format!("part of the schema is not enforced: {}", summary(warning)));
            }),
            reply => return Err(not_valid(reply.into_problem())),
        }
        Ok((constraint, notices))
    }

    /// Requests with the same grammar have one place in a helper between them.
    fn share(&self, lark: Arc<str>, tokens: &Tokens) -> Arc<Shared> {
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|shared| shared.strong_count() > 0);
        let same = in_use.iter().filter_map(Weak::upgrade).find(|shared| shared.lark == lark);
        same.unwrap_or_else(|| {
            let subject = self.helpers.admit(Subject::new("the grammar", "Simplify it"));
            let vocabulary = Arc::clone(&tokens.vocabulary);
            let shared = Arc::new(Shared { lark, vocabulary, subject });
            in_use.push(Arc::downgrade(&shared));
            shared
        })
    }
}

/// A grammar that compiles.
#[derive(Clone)]
pub struct Constraint {
    shared: Arc<Shared>,
    _lease: Arc<Lease>,
}

struct Shared {
    lark: Arc<str>,
    vocabulary: Arc<Vocabulary>,
    subject: Subject,
}

impl Shared {
    /// Gives a new helper the vocabulary first.
    fn ask(&self, session: &mut Session, request: &Request) -> Result<Reply, Failure> {
        match session.ask(request)? {
            Reply::Unprepared => {}
            reply => return Ok(reply),
        }
        match session.send_vocabulary(Arc::clone(&self.vocabulary))? {
            Reply::Done(_) => session.ask(request),
            refusal => Ok(refusal),
        }
    }
}

impl Constraint {
    pub fn guide<'a>(
        &self,
        grammars: &'a Grammars,
        end_tokens: &'a [u32],
        forced_next: bool,
    ) -> Guide<'a> {
        Guide {
            grammars,
            constraint: self.clone(),
            sequence: grammars.sequences.fetch_add(1, Relaxed),
            tokens: Arc::default(),
            end_tokens,
            forced_next,
        }
    }
}

/// One sequence's place in a grammar.
pub struct Guide<'a> {
    grammars: &'a Grammars,
    constraint: Constraint,
    sequence: u64,
    /// All so far, which bring a helper that does not know the sequence to the same place.
    tokens: Arc<Vec<u32>>,
    end_tokens: &'a [u32],
    /// Whether the next token is forced on the model, as BART's first is, whatever the mask.
    forced_next: bool,
}

impl Guide<'_> {
    /// The mask for the token that follows `token`, or for the first.
    pub async fn mask_after(&mut self, token: Option<u32>) -> Result<Vec<u32>, Error> {
        let token = token.filter(|_| !std::mem::take(&mut self.forced_next));
        Arc::make_mut(&mut self.tokens).extend(token);
        let sequence = self.sequence;
        let shared = Arc::clone(&self.constraint.shared);
        let tokens = Arc::clone(&self.tokens);
        let advance = move |session: &mut Session| {
            let known = token.map(|token| session.ask(&Request::Advance { sequence, token }));
            match known.transpose()? {
                None | Some(Reply::Unprepared) => {
                    let grammar = Arc::clone(&shared.lark);
                    let tokens = Arc::clone(&tokens);
                    shared.ask(session, &Request::Replay { sequence, grammar, tokens })
                }
                Some(reply) => Ok(reply),
            }
        };
        let mut mask =
            match self.grammars.helpers.run(&self.constraint.shared.subject, advance).await? {
                Reply::Mask(mask) => mask,
                reply => return Err(stuck(&reply.into_problem())),
            };

        // The parser's end is one token past the model's.
        let capacity = &self.grammars.bounds.capacity;
        let is_complete = replace_bit(&mut mask, capacity.vocabulary, false);
        for &token in self.end_tokens {
            replace_bit(&mut mask, token as usize, is_complete);
        }
        mask.truncate(capacity.mask_words());
        Ok(mask)
    }
}

impl Drop for Guide<'_> {
    fn drop(&mut self) {
        self.grammars.helpers.forget(self.sequence);
    }
}

/// Gives what the bit was.
fn replace_bit(mask: &mut [u32], index: usize, is_set: bool) -> bool {
    let word = &mut mask[index / 32];
    let bit = 1 << (index % 32);
    std::mem::replace(word, if is_set { *word | bit } else { *word & !bit }) & bit != 0
}

fn stuck(cause: &str) -> Error {
    Error::new(ErrorKind::Generation, format!("the grammar cannot continue: {}", summary(cause)))
        .logged_as("the grammar cannot continue")
        .fix("Simplify it, and check that the model's tokens can spell what it asks for.")
}
