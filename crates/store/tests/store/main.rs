//! The fixtures are recorded from the reference by `tools/reference/{tokenizer,checkpoint}_*.py`.

mod chat;
mod folder;
mod hub;
mod mock;
mod tokenizer;
mod weights;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use plimsoll_store::{Repository, Source};
use serde_json::{Value, json};
use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn cases(name: &str) -> Vec<Value> {
    let file = fs::File::open(fixture(name)).unwrap();
    let text = match name.ends_with(".gz") {
        true => io::read_to_string(flate2::read::GzDecoder::new(file)),
        false => io::read_to_string(file),
    };
    let text = text.unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn source(model: impl Display) -> Source {
    Source { model: model.to_string(), ..Source::default() }
}

/// Asserts that there is an error, and that its message has all of `words`.
#[track_caller]
fn fails<T>(result: Result<T, impl Display>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    for word in words {
        assert!(message.contains(word), "{message:?} lacks {word:?}");
    }
}

/// A model's folder, put together for one test.
struct Folder(TempDir);

impl Folder {
    fn new(model_type: &str) -> Self {
        Self(TempDir::new().unwrap()).json("config.json", &json!({"model_type": model_type}))
    }

    fn write(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
        self
    }

    fn json(self, name: &str, value: &Value) -> Self {
        self.write(name, value.to_string())
    }

    fn copy(self, name: &str, from: &str) -> Self {
        self.write(name, fs::read(fixture(from)).unwrap())
    }

    fn try_open(&self) -> Result<Repository, plimsoll_store::Error> {
        Repository::open(&source(self.0.path().display()))
    }

    fn open(&self) -> Repository {
        self.try_open().unwrap()
    }
}

const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
