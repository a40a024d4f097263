//! Python's methods on strings, lists and dictionaries: MiniJinja's set, and some that it lacks.

use minijinja::value::{Tuple, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::python::invalid;

pub fn call(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let argument = || from_args::<(&str,)>(args).map(|(text,)| text);
    let tuple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from).to_vec()));
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "index") => {
            let at = text.find(argument()?).ok_or_else(|| invalid("substring not found"))?;
            text[..at].chars().count().into()
        }
        (Some(text), "partition") => {
            let by = separator(argument()?)?;
            tuple(text.split_once(by).map_or([text, "", ""], |(left, right)| [left, by, right]))
        }
        (Some(text), "rpartition") => {
            let by = separator(argument()?)?;
            tuple(text.rsplit_once(by).map_or(["", "", text], |(left, right)| [left, by, right]))
        }
        (Some(text), "rsplit") => {
            let (by, most): (Option<&str>, Option<i64>) = from_args(args)?;
            let most = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(text.len());
            let parts = match by {
                Some(by) => text.rsplitn(most + 1, separator(by)?).collect(),
                None => words_from_end(text, most),
            };
            parts.into_iter().rev().map(Value::from).collect::<Vec<_>>().into()
        }
        _ => return unknown_method_callback(state, value, name, args),
    })
}

fn separator(text: &str) -> Result<&str, Error> {
    if text.is_empty() { Err(invalid("empty separator")) } else { Ok(text) }
}

/// At most `most` words, last first, and then whatever is before them.
fn words_from_end(text: &str, most: usize) -> Vec<&str> {
    let mut rest = text.trim_end();
    let mut words = Vec::new();
    while !rest.is_empty() {
        let split = rest.rsplit_once(char::is_whitespace).filter(|_| words.len() < most);
        let (before, word) = split.unwrap_or(("", rest));
        words.push(word);
        rest = before.trim_end();
    }
    words
}
