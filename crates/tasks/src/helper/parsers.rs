//! llguidance's parsers, which say which tokens may come next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, TokenParser};
use serde::{Deserialize, Serialize};

/// Grammars that stay compiled for later requests, and the most that all but the newest may hold.
const RECENT_GRAMMARS: usize = 8;
const RECENT_BYTES: usize = 1 << 20;
/// The longest message of llguidance's that is sent on. It may quote all of a grammar.
const MESSAGE_BYTES: usize = 256 << 10;

/// What each token adds to a text.
#[derive(Default, Serialize, Deserialize)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    lengths: Vec<u32>,
}

impl Vocabulary {
    pub fn push(&mut self, token: &[u8]) {
        self.bytes.extend(token);
        self.lengths.push(token.len() as u32);
    }

    pub fn tokens(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        self.lengths.iter().filter_map(move |&length| rest.split_off(..length as usize))
    }
}

pub struct Parsers {
    factory: ParserFactory,
    /// Each at its start, newest first. Its clones share its lexer, which learns as it is used.
    recent: VecDeque<(Arc<str>, TokenParser)>,
    sequences: HashMap<u64, Matcher>,
}

impl Parsers {
    /// Shortcuts take memory and save time. They change no mask.
    pub fn new(vocabulary: &Vocabulary, with_shortcuts: bool) -> Result<Self, String> {
        // One token past the model's stands for the end, since requests choose their own.
        let end = [&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat();
        let words: Vec<_> = vocabulary.tokens().map(Vec::from).chain([end]).collect();
        let size = words.len() as u32;
        let trie = TokTrie::from(&TokRxInfo::new(size, size - 1), &words);
        drop(words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let slices = if with_shortcuts { SlicedBiasComputer::general_slices() } else { Vec::new() };
        let mut factory =
            ParserFactory::new(&environment, Default::default(), &slices).map_err(message)?;
        // The helper's caps stand in for the limits on a step. Those depend on what the lexer has
        // learnt from other requests, and their messages mean nothing to a caller.
        let unlimited = u32::MAX as usize;
        *factory.quiet().limits_mut() = ParserLimits {
            max_items_in_row: unlimited,
            step_max_items: unlimited,
            step_lexer_fuel: unlimited as u64,
            initial_lexer_fuel: unlimited as u64,
            max_lexer_states: unlimited,
            max_grammar_size: unlimited,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { factory, recent: VecDeque::new(), sequences: HashMap::new() })
    }

    /// Names the parts of a grammar that are not enforced.
    pub fn check(&mut self, grammar: Arc<str>) -> Result<Vec<String>, String> {
        let mut matcher = self.start(grammar)?;
        // Some faults show only once the parser is asked for something.
        mask_after(&mut matcher, &[])?;
        Ok(matcher.grammar_warnings())
    }

    pub fn replay(
        &mut self,
        sequence: u64,
        grammar: Arc<str>,
        tokens: &[u32],
    ) -> Result<Vec<u32>, String> {
        let matcher = self.start(grammar)?;
        mask_after(self.sequences.entry(sequence).insert_entry(matcher).get_mut(), tokens)
    }

    /// `None` if the sequence is not known.
    pub fn advance(&mut self, sequence: u64, token: u32) -> Option<Result<Vec<u32>, String>> {
        Some(mask_after(self.sequences.get_mut(&sequence)?, &[token]))
    }

    pub fn forget(&mut self, sequence: u64) {
        self.sequences.remove(&sequence);
    }

    fn start(&mut self, grammar: Arc<str>) -> Result<Matcher, String> {
        let known = self.recent.iter().position(|(text, _)| *text == grammar);
        let known = known.and_then(|index| self.recent.remove(index));
        let mut bytes = 0;
        self.recent.truncate(RECENT_GRAMMARS - 1);
        self.recent.retain(|(_, parser)| {
            bytes += parser.parser.lexer_stats().num_bytes;
            bytes <= RECENT_BYTES
        });
        let compile =
            || self.factory.create_parser(TopLevelGrammar::from_lark(grammar.to_string()));
        let parser = known.map_or_else(compile, |(_, parser)| Ok(parser)).map_err(message)?;
        self.recent.push_front((grammar, parser.clone()));
        Ok(Matcher::new(Ok(parser)))
    }
}

fn mask_after(matcher: &mut Matcher, tokens: &[u32]) -> Result<Vec<u32>, String> {
    if !tokens.is_empty() {
        matcher.consume_tokens(tokens).map_err(message)?;
    }
    Ok(matcher.compute_mask_or_eos().map_err(message)?.as_slice().to_vec())
}

fn message(error: impl ToString) -> String {
    let mut message = error.to_string();
    message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
    message
}
