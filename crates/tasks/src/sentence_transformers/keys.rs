//! One of sentence-transformers' JSON files, whose keys are taken by name until only those that
//! nothing uses are left.

use std::fmt::Display;

use serde_json::{Map, Value};
use store::Repository;

use crate::error::StartError;
use crate::parameters::value::{FromJson, excerpt};

pub struct Keys<'a> {
    repository: &'a Repository,
    file: String,
    /// The keys that lead to this object, each with a full stop after it.
    path: String,
    /// The keys that have not been taken.
    pub left: Map<String, Value>,
}

impl<'a> Keys<'a> {
    /// A file that is missing has no keys.
    pub fn read(repository: &'a Repository, file: String) -> Result<Self, StartError> {
        let left = match repository.json(&file)? {
            None => Map::new(),
            Some(Value::Object(keys)) => keys,
            Some(other) => {
                let given = excerpt(&other);
                return Err(StartError::Model(format!("{file} must be an object. Given: {given}")));
            }
        };
        Ok(Self { repository, file, path: String::new(), left })
    }

    /// The `config.json` of a module that cannot do without one.
    pub fn of_module(repository: &'a Repository, folder: &str) -> Result<Self, StartError> {
        let file = format!("{folder}config.json");
        if !repository.has(&file)? {
            return Err(StartError::Model(format!("modules.json needs {file}, which is missing")));
        }
        Self::read(repository, file)
    }

    fn value(&mut self, name: &str) -> Option<Value> {
        self.left.shift_remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: FromJson>(&mut self, name: &str) -> Result<Option<T>, StartError> {
        let Some(value) = self.value(name) else { return Ok(None) };
        T::from_json(&value).map(Some).ok_or_else(|| self.invalid(name, T::EXPECTED, &value))
    }

    pub fn count(&mut self, name: &str) -> Result<Option<usize>, StartError> {
        match self.take(name)? {
            Some(0) => Err(self.invalid(name, "at least 1", &0.into())),
            count => Ok(count),
        }
    }

    /// The object under the first of `names` that is set. The others are older or newer spellings.
    pub fn object(&mut self, names: &[&str]) -> Result<Self, StartError> {
        let found = names.iter().find_map(|&name| Some((name, self.value(name)?)));
        let (name, left) = match found {
            None => (names[0], Map::new()),
            Some((name, Value::Object(keys))) => (name, keys),
            Some((name, other)) => return Err(self.invalid(name, "an object", &other)),
        };
        let path = format!("{}{name}.", self.path);
        Ok(Self { repository: self.repository, file: self.file.clone(), path, left })
    }

    /// Takes a key for which the engine has only the `usual` values.
    pub fn allow(&mut self, name: &str, usual: &[Value]) -> Result<(), StartError> {
        match self.value(name) {
            Some(value) if !usual.contains(&value) => Err(self.lacks(name, &value)),
            _ => Ok(()),
        }
    }

    pub fn lacks(&self, name: &str, value: &Value) -> StartError {
        lacking(&self.file, format!("`{}{name:.80}`: {}", self.path, excerpt(value)))
    }

    pub fn invalid(&self, name: &str, expected: impl Display, value: &Value) -> StartError {
        let Self { file, path, .. } = self;
        let given = excerpt(value);
        StartError::Model(format!("`{path}{name}` in {file} must be {expected}. Given: {given}"))
    }

    /// Reports what is left, but for the `harmless` keys.
    pub fn report_rest(self, harmless: &[&str]) {
        let names = self.left.keys().filter(|name| !harmless.contains(&name.as_str()));
        let names = names.map(|name| format!("{}{name}", self.path));
        self.repository.account().add_unused(&self.file, names);
    }

    /// For arguments that the library passes on to the model or the tokenizer, which obeys them.
    pub fn refuse_rest(self, harmless: &[&str]) -> Result<(), StartError> {
        let is_obeyed = |name: &str, value: &Value| !value.is_null() && !harmless.contains(&name);
        let obeyed = self.left.iter().find(|(name, value)| is_obeyed(name, value));
        obeyed.map_or(Ok(()), |(name, value)| Err(self.lacks(name, value)))
    }
}

pub fn lacking(file: &str, what: impl Display) -> StartError {
    StartError::Lacking(format!("{file} asks for {what}, which the engine lacks"))
}
