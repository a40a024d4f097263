//! Reading `config.json`. Every value is checked as it is read, and every size has a limit.

use std::cell::RefCell;
use std::collections::BTreeSet;

use ir::{Activation, Heads};
use serde_json::Value;

use crate::{Error, Major, Saved};

/// The largest sizes that a configuration may state. They lie beyond every published model, and
/// keep programs small and arithmetic exact.
pub mod most {
    pub const LAYERS: usize = 256;
    pub const HEADS: usize = 256;
    pub const HEAD_SIZE: usize = 1024;
    pub const WIDTH: usize = 1 << 18;
    pub const VOCABULARY: usize = 1 << 22;
    /// Positions are converted to float32, which is exact up to here.
    pub const POSITIONS: usize = 1 << 24;
    /// How far apart two tokens can be and still have a relative bias of their own.
    pub const DISTANCE: usize = 4096;
    /// The rows of one image, or of one stretch of a recording.
    pub const MEDIA_ROWS: usize = 1 << 14;
    pub const EXPERTS: usize = ir::MOST_EXPERTS;
    pub const LABELS: usize = 1 << 20;
}

/// transformers' names for the activations that programs have.
pub const ACTIVATIONS: &[(&str, Activation)] = &[
    ("relu", Activation::Relu),
    ("gelu", Activation::Gelu),
    ("gelu_python", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_accurate", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("quick_gelu", Activation::QuickGelu),
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
];

/// A key, or several spellings of one, of which the first that is present counts.
pub trait Key: Copy {
    fn spellings(&self) -> &[&'static str];
}

impl Key for &'static str {
    fn spellings(&self) -> &[&'static str] {
        std::slice::from_ref(self)
    }
}

impl<const N: usize> Key for [&'static str; N] {
    fn spellings(&self) -> &[&'static str] {
        self
    }
}

/// `config.json`, or an object within it. A null counts as absent.
pub struct Config<'a> {
    json: &'a Value,
    /// The path to this object, such as `rope_scaling.`, which errors put before a key.
    path: String,
    saved: Saved<'a>,
    /// The keys that have been asked for.
    asked: RefCell<BTreeSet<&'static str>>,
}

impl<'a> Config<'a> {
    pub fn new(saved: Saved<'a>) -> Self {
        Self { json: saved.config, path: String::new(), saved, asked: RefCell::default() }
    }

    pub fn saved_by(&self) -> Major {
        Major::of_config(self.saved.config)
    }

    /// The names of the checkpoint's tensors, if they are known.
    pub fn tensors(&self) -> Option<&'a BTreeSet<String>> {
        self.saved.tensors
    }

    pub fn image_size(&self) -> Option<[usize; 2]> {
        self.saved.image_size
    }

    /// The whole of `config.json`, which this may be a part of.
    pub fn root(&self) -> Self {
        Self::new(self.saved)
    }

    pub fn is_read(&self, key: &str) -> bool {
        self.asked.borrow().contains(key)
    }

    /// The keys that are present, and that nothing has asked for so far.
    pub fn unread(&self) -> impl Iterator<Item = &'a str> {
        let entries = self.json.as_object().into_iter().flatten();
        let present = entries.filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str());
        present.filter(|key| !self.asked.borrow().contains(key))
    }

    /// Marks a key as read although it is not used, because the rest of the configuration makes it
    /// irrelevant.
    pub fn pass_over(&self, key: impl Key) {
        self.find(key);
    }

    pub fn has(&self, key: impl Key) -> bool {
        self.find(key).is_some()
    }

    fn find(&self, key: impl Key) -> Option<(&'static str, &'a Value)> {
        self.asked.borrow_mut().extend(key.spellings());
        let entries = key.spellings().iter().map(|&name| (name, &self.json[name]));
        entries.into_iter().find(|(_, value)| !value.is_null())
    }

    /// An error that names the key and its value.
    pub fn refuse(&self, key: impl Key, expected: impl Into<String>) -> Error {
        let (name, value) = match self.find(key) {
            Some((name, value)) => (name, abridge(value.to_string())),
            None => (key.spellings()[0], "missing".to_owned()),
        };
        Error {
            key: format!("{}{name}", self.path),
            value,
            expected: expected.into(),
            is_lacking: false,
        }
    }

    /// Like [`Self::refuse`], for a value that transformers supports and the engine does not. The
    /// fallback may serve such a model.
    pub fn lacking(&self, key: impl Key, expected: impl Into<String>) -> Error {
        Error { is_lacking: true, ..self.refuse(key, expected) }
    }

    fn read<T>(
        &self,
        key: impl Key,
        expected: &str,
        parse: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let parse = |(_, value)| parse(value).ok_or_else(|| self.refuse(key, expected));
        self.find(key).map(parse).transpose()
    }

    /// The object under `key`. An empty object counts as absent.
    pub fn object(&self, key: &'static str) -> Result<Option<Self>, Error> {
        let object = self.read(key, "an object", Value::as_object)?.filter(|it| !it.is_empty());
        let path = format!("{}{key}.", self.path);
        Ok(object.map(|_| Self { json: &self.json[key], path, ..Self::new(self.saved) }))
    }

    /// The first of these objects that is present, or else one that has no keys.
    pub fn first_object(&self, [first, second]: [&'static str; 2]) -> Result<Self, Error> {
        let empty = || Self { json: &Value::Null, path: format!("{second}."), ..self.root() };
        Ok(self.object(first)?.or(self.object(second)?).unwrap_or_else(empty))
    }

    /// Each object within this one, whatever its key.
    pub fn objects(&self) -> impl Iterator<Item = Self> {
        let entries = self.json.as_object().into_iter().flatten().filter(|(_, it)| it.is_object());
        entries.map(|(key, json)| Self {
            json,
            path: format!("{}{key:.80}.", self.path),
            ..self.root()
        })
    }

    /// A value as it stands.
    pub fn value(&self, key: impl Key) -> Option<&'a Value> {
        Some(self.find(key)?.1)
    }

    /// Refuses any other value than `usual`.
    pub fn require(&self, key: &'static str, usual: impl Into<Value>) -> Result<(), Error> {
        let usual = usual.into();
        let is_usual =
            |it: &Value| *it == usual || (it.is_number() && it.as_f64() == usual.as_f64());
        if self.value(key).is_none_or(is_usual) {
            Ok(())
        } else {
            Err(self.lacking(key, usual.to_string()))
        }
    }

    /// Whether the key is there and null, which for a few keys is not the same as its default.
    pub fn is_null(&self, key: &str) -> bool {
        self.json.get(key).is_some_and(Value::is_null)
    }

    /// How many classes a classifier has.
    pub fn labels(&self, default: usize) -> Result<usize, Error> {
        let own = match self.read("id2label", "an object", Value::as_object)? {
            Some(labels) if (1..=most::LABELS).contains(&labels.len()) => Ok(labels.len()),
            Some(_) => Err(self.refuse("id2label", format!("from 1 to {} labels", most::LABELS))),
            None => self.size("num_labels", default, most::LABELS),
        };
        Ok(own?.max(self.saved.slots.map_or(0, |slots| slots.labels.min(most::LABELS))))
    }

    pub fn flag(&self, key: impl Key, default: bool) -> Result<bool, Error> {
        Ok(self.read(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    /// Refuses a feature that is turned on.
    pub fn require_unset(&self, key: &'static str, advice: &str) -> Result<(), Error> {
        let is_unset = |value: &Value| {
            *value == false || value.as_object().is_some_and(|object| object.is_empty())
        };
        match self.find(key) {
            Some((_, value)) if !is_unset(value) => {
                Err(self.lacking(key, format!("left out: {advice}")))
            }
            _ => Ok(()),
        }
    }

    /// Reads a whole number from 1 to `most`. The default may come from other keys, so it is
    /// checked too.
    pub fn size(&self, key: impl Key, default: usize, most: usize) -> Result<usize, Error> {
        let expected = format!("a whole number from 1 to {most}");
        let size = self.read(key, &expected, |value| usize::try_from(value.as_u64()?).ok())?;
        let size = size.unwrap_or(default);
        if (1..=most).contains(&size) { Ok(size) } else { Err(self.refuse(key, expected)) }
    }

    /// Reads a height and a width from 1 to `most`, or one number for both.
    pub fn pair(
        &self,
        key: &'static str,
        default: usize,
        most: usize,
    ) -> Result<[usize; 2], Error> {
        let side =
            |it: &Value| usize::try_from(it.as_u64()?).ok().filter(|it| (1..=most).contains(it));
        let parse = |value: &Value| match value.as_array().map(Vec::as_slice) {
            Some([height, width]) => Some([side(height)?, side(width)?]),
            _ => Some([side(value)?; 2]),
        };
        let expected = format!("a whole number from 1 to {most}, or two of them");
        Ok(self.read(key, &expected, parse)?.unwrap_or([default; 2]))
    }

    /// Reads an index that is below `count`.
    pub fn index(&self, key: impl Key, default: usize, count: usize) -> Result<usize, Error> {
        let parse = |value: &Value| usize::try_from(value.as_u64()?).ok().filter(|&it| it < count);
        Ok(self.read(key, &format!("a whole number below {count}"), parse)?.unwrap_or(default))
    }

    /// Reads a positive number that float32 can hold. It is required if it has no default.
    pub fn number(&self, key: impl Key, default: impl Into<Option<f64>>) -> Result<f64, Error> {
        let expected = "a number from 1e-30 to 1e30";
        let parse = |value: &Value| value.as_f64().filter(|number| (1e-30..=1e30).contains(number));
        self.read(key, expected, parse)?
            .or(default.into())
            .ok_or_else(|| self.refuse(key, expected))
    }

    /// Like [`Self::number`], for one that a null turns off.
    pub fn optional(&self, key: &'static str, default: Option<f64>) -> Result<Option<f64>, Error> {
        let is_set = self.has(key) || (default.is_some() && !self.is_null(key));
        is_set.then(|| self.number(key, default)).transpose()
    }

    /// A list of numbers. It is empty if it is absent.
    pub fn numbers(&self, key: impl Key) -> Result<Vec<f64>, Error> {
        let parse = |value: &Value| value.as_array()?.iter().map(Value::as_f64).collect();
        Ok(self.read(key, "a list of numbers", parse)?.unwrap_or_default())
    }

    pub fn text(&self, key: impl Key) -> Result<Option<&'a str>, Error> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn texts(&self, key: impl Key) -> Result<Vec<&'a str>, Error> {
        let parse = |value: &'a Value| value.as_array()?.iter().map(Value::as_str).collect();
        Ok(self.read(key, "a list of strings", parse)?.unwrap_or_default())
    }

    pub fn choice<T: Copy>(&self, key: impl Key, among: &[(&str, T)]) -> Result<Option<T>, Error> {
        let is_lacking = self.find(key).is_some_and(|(_, value)| value.is_string());
        let chosen = self.read(key, &names(among), |value| look_up(value.as_str()?, among));
        chosen.map_err(|error| Error { is_lacking, ..error })
    }

    pub fn required_choice<T: Copy>(&self, key: impl Key, among: &[(&str, T)]) -> Result<T, Error> {
        self.choice(key, among)?.ok_or_else(|| self.refuse(key, names(among)))
    }

    pub fn activation(&self, key: impl Key, default: Activation) -> Result<Activation, Error> {
        Ok(self.choice(key, ACTIVATIONS)?.unwrap_or(default))
    }

    /// Reads a count of attention heads, which must divide `whole`.
    pub fn divisor(&self, key: impl Key, default: usize, whole: usize) -> Result<usize, Error> {
        let count = self.size(key, default, most::HEADS)?;
        if whole.is_multiple_of(count) {
            Ok(count)
        } else {
            Err(self.refuse(key, format!("a divisor of {whole}")))
        }
    }

    /// Reads a count of heads for multi-head attention: they divide `width` evenly, and each has
    /// its own keys and values.
    pub fn heads(&self, key: impl Key, default: usize, width: usize) -> Result<Heads, Error> {
        let count = self.divisor(key, default, width)?;
        if width / count > most::HEAD_SIZE {
            return Err(self.refuse(key, format!("at least {}", width.div_ceil(most::HEAD_SIZE))));
        }
        Ok(Heads { query: count, key_value: count, size: width / count })
    }
}

pub fn look_up<T: Copy>(name: &str, among: &[(&str, T)]) -> Option<T> {
    among.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
}

pub fn names<T>(among: &[(&str, T)]) -> String {
    one_of(among.iter().map(|entry| entry.0))
}

pub fn one_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!("one of those supported: {}", names.collect::<Vec<_>>().join(", "))
}

fn abridge(text: String) -> String {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
