//! One commit of a Hub model, seen through the cache that Python's `huggingface_hub` keeps.
//!
//! The hf-hub crate is not used, because it cannot resume a download or keep away from Xet, whose
//! buffers no memory plan covers.

mod cache;
mod checksum;
mod client;
mod partial;
mod settings;
mod stream;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use serde_json::Value;

use crate::Source;
use crate::error::{Error, Result};
use crate::repository::{CONFIG, MODULES, stays_inside};
use cache::Cache;
use client::{Client, Entry, Fault, Patience};
pub(crate) use settings::Settings;
use stream::Stream;

/// Every model has one of these at its root. sentence-transformers may keep `config.json` in a
/// module's folder, and an adapter has none.
const FIRST_FILES: [&str; 3] = [CONFIG, MODULES, crate::adapter::CONFIG];
/// How long to wait for a model's task tag, which is optional, unlike the list of its files.
const TAG_TIMEOUT: Duration = Duration::from_secs(3);
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Snapshot {
    model: String,
    commit: String,
    cache: Cache,
    /// None when offline, by choice or because the Hub did not answer.
    client: Option<Client>,
    /// How long to wait for the task tag. A model that is cached starts without it.
    tag_patience: Patience,
    /// The Hub's description of the commit. Each request for it counts against the rate limit.
    card: OnceLock<Result<Value>>,
}

/// Whether `model` has the form `name` or `owner/name`.
pub(crate) fn is_id(model: &str) -> bool {
    let is_name = |part: &str| is_plain(part) && !part.starts_with('-') && !part.contains("--");
    model.split('/').count() <= 2 && model.split('/').all(is_name)
}

/// Whether `name` is safe as a file's name.
fn is_plain(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(allowed)
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Snapshot {
    pub fn open(source: &Source, variables: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let model = source.model.clone();
        let revision = source.revision.as_deref().filter(|name| !name.is_empty()).unwrap_or("main");
        if !stays_inside(revision) {
            return Err(Error::Model(format!("{revision:?} is not a branch, tag or commit")));
        }
        let settings = Settings::new(source, variables)?;
        let cache = Cache::new(&settings.cache, &model);
        let is_begun =
            |commit: &String| FIRST_FILES.iter().any(|it| cache.file(commit, it).is_some());
        let cached = cache.commit(revision).filter(is_begun);
        let at = |commit, client, tag_patience| Self {
            model: model.clone(),
            commit,
            cache: cache.clone(),
            client,
            tag_patience,
            card: OnceLock::new(),
        };
        if settings.offline {
            let commit = cached.ok_or_else(|| {
                Error::Model(format!(
                    "offline mode is on, and {model} is neither a folder nor in the cache at {} \
                     (revision {revision}); turn it off for one run to download the model",
                    settings.cache.display()
                ))
            })?;
            return Ok(at(commit, None, Patience::Cached));
        }

        let client = Client::new(&settings, &model)?;
        // Ask even about a cached commit, so as to learn now whether the Hub is in reach.
        let patience = if cached.is_some() { Patience::Cached } else { Patience::Full };
        let ask = |file| client.entry(revision, file, patience).map(|entry| (file, entry));
        let mut first = ask(FIRST_FILES[0]);
        for file in &FIRST_FILES[1..] {
            first = first.or_else(|fault| match fault {
                Fault::NoFile | Fault::NotFound => ask(file).map_err(|next| match next {
                    Fault::Limited { .. } => next,
                    _ => fault,
                }),
                fault => Err(fault),
            });
        }
        match (first, cached) {
            (Ok((file, entry)), _) => {
                let snapshot = at(entry.commit.clone(), Some(client), Patience::Optional);
                if let (None, Some(client)) = (snapshot.cached(file), &snapshot.client) {
                    snapshot.download(client, file, &entry)?;
                }
                snapshot.cache.note_commit(revision, &snapshot.commit);
                Ok(snapshot)
            }
            (Err(fault), Some(commit)) if !matches!(fault, Fault::NoRevision) => {
                tracing::warn!("{fault}; using the cached copy of {model}, commit {commit}");
                // A rate limit passes, so a file that the cache lacks is waited for.
                let client = matches!(fault, Fault::Limited { .. }).then_some(client);
                Ok(at(commit, client, Patience::Cached))
            }
            (Err(fault), _) => Err(Error::Model(explain(&fault, &model, revision, &settings))),
        }
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn is_offline(&self) -> bool {
        self.client.is_none()
    }

    pub fn pipeline_tag(&self) -> Option<String> {
        if self.card.get().is_none() {
            let card =
                self.client.as_ref()?.card(&self.commit, TAG_TIMEOUT, self.tag_patience).ok()?;
            let _ = self.card.set(Ok(card));
        }
        self.card.get()?.as_ref().ok()?["pipeline_tag"].as_str().map(String::from)
    }

    pub fn files(&self) -> Result<Vec<String>> {
        let Some(client) = &self.client else { return Ok(Vec::new()) };
        let card = self.card.get_or_init(|| {
            let card = client.card(&self.commit, LIST_TIMEOUT, Patience::Full);
            card.map_err(|fault| self.failed("the list of files", &fault))
        });
        let card = card.as_ref().map_err(Error::clone)?;
        let files = card["siblings"].as_array().into_iter().flatten();
        Ok(files.filter_map(|file| file["rfilename"].as_str().map(String::from)).collect())
    }

    pub fn has(&self, file: &str) -> Result<bool> {
        Ok(self.cached(file).is_some() || self.entry(file)?.is_some())
    }

    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        self.entry(file)?.map(|(client, entry)| self.download(client, file, &entry)).transpose()
    }

    /// The names that the Hub lists, which a mirror may not, and those in the cache.
    pub fn names(&self) -> Vec<String> {
        let mut names = crate::folder::list(&self.cache.snapshot(&self.commit)).unwrap_or_default();
        match self.files() {
            Ok(listed) => names.extend(listed.into_iter().filter(|name| stays_inside(name))),
            Err(error) => tracing::warn!("{error}, so only the usual names are tried"),
        }
        names
    }

    /// A file's length and bytes, streamed from the Hub without being cached. `None` if it is
    /// cached already or cannot be streamed.
    pub fn stream(&self, file: &str) -> Result<Option<(u64, impl Read + use<'_>)>> {
        if self.cached(file).is_some() {
            return Ok(None);
        }
        let Some((client, entry)) = self.entry(file)? else { return Ok(None) };
        Ok(entry.size.map(|size| (size, Stream::new(client, &self.commit, file, &entry))))
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache.file(&self.commit, file)
    }

    fn entry(&self, file: &str) -> Result<Option<(&Client, Entry)>> {
        let Some(client) = &self.client else { return Ok(None) };
        if self.cache.is_absent(&self.commit, file) {
            return Ok(None);
        }
        match client.entry(&self.commit, file, Patience::Full) {
            Ok(entry) => Ok(Some((client, entry))),
            Err(Fault::NoFile) => {
                self.cache.note_absent(&self.commit, file);
                Ok(None)
            }
            // A mirror may hold only some files, so its word is not worth remembering.
            Err(Fault::NotFound) => Ok(None),
            Err(fault) => Err(self.failed(file, &fault)),
        }
    }

    fn download(&self, client: &Client, file: &str, entry: &Entry) -> Result<PathBuf> {
        let unwritable = |error| {
            let fix = "set HF_HOME to a writable folder with room for the model";
            Error::file(self.cache.folder(), format!("cannot store {file}: {error}; {fix}"))
        };
        self.cache.store(&self.commit, file, entry, unwritable, |partial| {
            let mut save = || Stream::new(client, &self.commit, file, entry).save(partial);
            // The wrong bytes may have been an earlier run's, so they get one fresh start.
            let saved = match save() {
                Err(fault @ Fault::Corrupt) => {
                    fault.warn(file, Duration::ZERO);
                    save()
                }
                saved => saved,
            };
            saved.map_err(|fault| match fault {
                Fault::Disk(error) => unwritable(error),
                fault => self.failed(file, &fault),
            })
        })
    }

    fn failed(&self, file: &str, fault: &Fault) -> Error {
        Error::Model(format!("cannot download {file} of {}: {fault}", self.model))
    }
}

/// Says why a model could not be opened, and what to do about it.
fn explain(fault: &Fault, model: &str, revision: &str, settings: &Settings) -> String {
    let access = match settings.token {
        Some(_) => "check that the token is valid and that its account has access",
        None => "set HF_TOKEN to the token of an account that has access",
    };
    match fault {
        Fault::Gated => format!("{model} is gated: accept its terms on the Hub, and {access}"),
        Fault::NoRevision => format!("{model} has no branch, tag or commit {revision:?}"),
        Fault::NoFile => format!("{model} has no {CONFIG}, so it is not a transformers model"),
        Fault::NotFound | Fault::Denied(_) => {
            let here = std::path::absolute(Path::new(model)).unwrap_or_else(|_| model.into());
            format!(
                "there is no folder {}, and no model {model} (revision {revision}) that we may \
                 read: {fault}; check the spelling, and if the model is private, {access}",
                here.display()
            )
        }
        _ => format!("{model} is neither a folder nor in the cache, and {fault}"),
    }
}
