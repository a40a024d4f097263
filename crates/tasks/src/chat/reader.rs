//! A cursor over text that is still being generated.
//!
//! Its methods wait for as many characters as they need and no more. So a parser is written as if
//! it had the whole text, reads each character once, and cannot depend on where tokens were cut.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;

use serde_json::Value;

use super::message::Delta;
use super::protocol::Protocol;

/// Two of Mistral's templates take no other length.
pub const ID_LENGTH: usize = 9;

/// What passes between a parser and its driver.
#[derive(Clone, Default)]
pub struct Pipe(Arc<Mutex<Queues>>);

#[derive(Default)]
pub struct Queues {
    /// Each character, and whether it is of a special token's name.
    pub input: VecDeque<(char, bool)>,
    pub is_closed: bool,
    pub output: Vec<Delta>,
    /// How many times a character has been looked at.
    #[cfg(test)]
    pub looks: usize,
}

impl Pipe {
    pub fn lock(&self) -> MutexGuard<'_, Queues> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn new_id(random: &mut fastrand::Rng) -> String {
    (0..ID_LENGTH).map(|_| random.alphanumeric()).collect()
}

pub struct Reader {
    pipe: Pipe,
    pub protocol: Arc<Protocol>,
    random: fastrand::Rng,
    /// White space that is content only if more content follows.
    space: String,
    /// What has been read of a call that is not yet whole.
    raw: String,
    /// The JSON of that call's arguments, once it has been announced.
    arguments: Option<String>,
    calls: usize,
}

impl Reader {
    /// The ids of calls come from `seed`.
    pub fn new(pipe: Pipe, protocol: Arc<Protocol>, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let (space, raw) = Default::default();
        Self { pipe, protocol, random, space, raw, arguments: None, calls: 0 }
    }

    /// `None` is the end of the text.
    async fn at(&self, offset: usize) -> Option<(char, bool)> {
        poll_fn(|_| {
            let queues = &mut *self.pipe.lock();
            #[cfg(test)]
            {
                queues.looks += 1;
            }
            match queues.input.get(offset) {
                None if !queues.is_closed => Poll::Pending,
                found => Poll::Ready(found.copied()),
            }
        })
        .await
    }

    /// The next character, unless a special token or the end comes first.
    pub async fn peek(&self) -> Option<char> {
        self.at(0).await.filter(|(_, is_special)| !is_special).map(|(character, _)| character)
    }

    /// Takes a character, be it of a special token's name.
    pub async fn next(&mut self) -> Option<char> {
        let (character, _) = self.at(0).await?;
        self.pipe.lock().input.pop_front();
        self.raw.push(character);
        Some(character)
    }

    /// Whether `mark` is at `offset`. `None` if the text ends before that shows.
    pub async fn finds(&self, offset: usize, mark: &str) -> Option<bool> {
        let is_special = self.protocol.special(mark).is_some();
        for (offset, expected) in (offset..).zip(mark.chars()) {
            if self.at(offset).await? != (expected, is_special) {
                return Some(false);
            }
        }
        Some(true)
    }

    /// Whether `mark` is at `offset`, or after the white space there.
    pub async fn sees(&self, mut offset: usize, mark: &str) -> bool {
        while self.at(offset).await.is_some_and(|(character, _)| character.is_whitespace()) {
            offset += 1;
        }
        self.finds(offset, mark).await == Some(true)
    }

    /// Takes `mark` if it comes next.
    pub async fn eat(&mut self, mark: &str) -> bool {
        let is_there = self.finds(0, mark).await == Some(true);
        for _ in mark.chars().filter(|_| is_there) {
            self.next().await;
        }
        is_there
    }

    /// Takes `mark` and the white space before it, or else nothing.
    pub async fn expect(&mut self, mark: &str) -> Option<()> {
        self.sees(0, mark).await.then_some(())?;
        self.skip_space().await;
        self.eat(mark).await.then_some(())
    }

    /// Takes a mark that only closes a call, or as much of it as the text has before its end.
    pub async fn close(&mut self, mark: &str) {
        self.skip_space().await;
        if self.finds(0, mark).await != Some(false) {
            for _ in mark.chars() {
                self.next().await;
            }
        }
    }

    pub async fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> String {
        let mut taken = String::new();
        while self.peek().await.is_some_and(&is_wanted) {
            taken.extend(self.next().await);
        }
        taken
    }

    pub async fn skip_space(&mut self) {
        self.take_while(char::is_whitespace).await;
    }

    /// Takes the first of `marks` that comes next.
    pub async fn eat_any(&mut self, marks: &[&'static str]) -> Option<&'static str> {
        for &mark in marks {
            if !mark.is_empty() && self.eat(mark).await {
                return Some(mark);
            }
        }
        None
    }

    /// Gives out the text before the first of `marks`, less the white space at its end, and takes
    /// the mark. Stray special tokens are dropped, as in any answer.
    pub async fn text_until(
        &mut self,
        marks: &[&'static str],
        kind: fn(String) -> Delta,
    ) -> Option<&'static str> {
        loop {
            self.raw.clear();
            if let Some(mark) = self.eat_any(marks).await {
                return Some(mark);
            }
            let Some((character, is_special)) = self.at(0).await else { break };
            self.next().await;
            self.space.extend((!is_special).then_some(character));
            if !is_special && (!character.is_whitespace() || marks.is_empty()) {
                self.release_space(kind);
            }
        }
        self.release_space(kind);
        None
    }

    fn release_space(&mut self, kind: fn(String) -> Delta) {
        let text = std::mem::take(&mut self.space);
        if !text.is_empty() {
            self.emit(kind(text));
        }
    }

    /// Gives out reasoning, less the white space around it, and takes the mark that ends it.
    pub async fn reasoning_until(&mut self, marks: &[&'static str]) -> Option<&'static str> {
        let held = std::mem::take(&mut self.space);
        let mark = self.text_until(marks, Delta::Reasoning).await;
        self.space = held;
        // The closing mark counts among the reasoning's tokens.
        self.emit(Delta::Reasoning(String::new()));
        mark
    }

    /// Takes the white space after a call or reasoning, and says whether any text is left.
    pub async fn has_more(&mut self) -> bool {
        self.skip_space().await;
        self.raw.clear();
        self.at(0).await.is_some()
    }

    pub fn emit(&mut self, delta: Delta) {
        let output = &mut self.pipe.lock().output;
        match (output.last_mut(), delta) {
            (Some(Delta::Reasoning(text)), Delta::Reasoning(more))
            | (Some(Delta::Content(text)), Delta::Content(more))
            | (Some(Delta::Arguments { text, .. }), Delta::Arguments { text: more, .. }) => {
                *text += &more
            }
            (_, delta) => output.push(delta),
        }
    }

    /// Announces a call, whose arguments are to follow.
    pub fn begin_call(&mut self, name: &str) {
        let id = new_id(&mut self.random);
        self.emit(Delta::Call { index: self.calls, id, name: name.into() });
        self.calls += 1;
        self.arguments = Some(String::new());
    }

    /// Gives out more of the arguments' JSON.
    pub fn argue(&mut self, json: &str) {
        self.arguments.iter_mut().for_each(|all| *all += json);
        self.emit(Delta::Arguments { index: self.calls - 1, text: json.into() });
    }

    /// Gives out a character of a string among the arguments.
    pub fn argue_escaped(&mut self, character: char) {
        let quoted = Value::from(String::from(character)).to_string();
        self.argue(&quoted[1..quoted.len() - 1]);
    }

    /// Ends the arguments with their brace, if that makes them valid.
    pub fn end_call(&mut self) -> Option<()> {
        serde_json::from_str::<Value>(&format!("{}}}", self.arguments.as_ref()?)).ok()?;
        self.argue("}");
        self.arguments = None;
        self.raw.clear();
        Some(())
    }

    /// Gives out as content what was read in the hope of a call. Unless `is_marked` or announced,
    /// it was just text.
    pub fn give_up(&mut self, is_marked: bool) {
        let had_begun = self.arguments.take().is_some();
        if had_begun || is_marked {
            self.emit(Delta::Broken { had_begun });
        }
        self.space += &std::mem::take(&mut self.raw);
        self.release_space(Delta::Content);
    }
}
