//! An adapter as a model: finding its base, and how the two make one set of files.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::{Adapter, CONFIG};
use crate::error::{Error, Flaw, Result};
use crate::source::Variables;
use crate::{Depth, Repository, Source, hub};

/// The files that hold a tokenizer's vocabulary, and then its other files. They count together: an
/// adapter that has a vocabulary takes none of them from its base.
const VOCABULARIES: [&str; 7] = [
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "vocab.json",
    "vocab.txt",
];
const OF_TOKENIZER: [&str; 8] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "target.spm",
    "target_vocab.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// The values of `task_type` that need a head of their own, and how those classes' names end.
const CLASSES: [(&str, &str); 4] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
    ("FEATURE_EXTRACTION", "Model"),
];
/// PEFT does not save a classifier's labels, so people save a `config.json` beside the adapter.
const LABEL_KEYS: [&str; 3] = ["id2label", "label2id", "problem_type"];

impl Repository {
    pub(crate) fn find_base(
        &mut self,
        source: &Source,
        depth: Depth,
        variables: Variables,
        flaws: &mut Vec<Flaw>,
    ) -> Result<()> {
        // One that is refused needs no base.
        self.adapter()?;
        let settings = self.holder_of_adapter().json(CONFIG)?.unwrap_or_default();
        let Some(of_base) = self.base_source(source, &settings)? else { return Ok(()) };
        let found = Self::find_alone(&of_base, depth, variables, flaws).and_then(|base| match base
            .is_adapter(
        )? {
            true => Err(Error::Model(format!("{} is an adapter too", base.name))),
            false => base.with_config(),
        });
        let mut base = found.map_err(|error| {
            let name = &self.name;
            Error::Model(format!(
                "{name} is a PEFT adapter, whose base cannot be loaded: {error}; or give another \
                 with --base-model"
            ))
        })?;
        self.hidden = self.own_tokenizer()?;
        self.subfolder.clone_from(&base.subfolder);
        self.config = Ok(with_labels(base.config().clone(), self.config()));
        base.account = Arc::clone(&self.account);
        self.base = Some(Arc::new(base));
        Ok(())
    }

    pub(crate) fn trained_config(&self) -> Result<Value> {
        let Some(files) = self.adapter()? else { return self.config.clone() };
        let settings = self.holder_of_adapter().json(CONFIG)?.unwrap_or_default();
        trained(self.config.clone()?, &settings, &files.open()?)
    }

    /// The folder that would hold an adapter's own files.
    pub(crate) fn holder_of_adapter(&self) -> Cow<'_, Self> {
        let is_at_root = self.subfolder.is_empty() || self.has(CONFIG).unwrap_or(true);
        if is_at_root { Cow::Borrowed(self) } else { self.transformer() }
    }

    pub fn is_adapter(&self) -> Result<bool> {
        self.holder_of_adapter().has(CONFIG)
    }

    /// What has the weights: an adapter's base, or else the model itself.
    pub fn base(&self) -> &Self {
        self.base.as_deref().unwrap_or(self)
    }

    /// An adapter's own files and its base's, unless they lie together.
    pub fn parts(&self) -> Option<(Self, &Self)> {
        let base = self.base.as_deref()?;
        let mut own = self.clone();
        own.base = None;
        own.subfolder.clear();
        Some((own, base))
    }

    /// The files of an adapter's base that it does not use, since it has a tokenizer of its own.
    pub fn hidden(&self) -> &[&'static str] {
        &self.hidden
    }

    /// The base, if `file`, which is named from the root, is to come from it.
    pub(crate) fn base_for(&self, file: &str) -> Result<Option<&Self>> {
        let Some(base) = self.base.as_deref() else { return Ok(None) };
        Ok((self.inherits(file) && !self.has_own(file)?).then_some(base))
    }

    /// Whether an adapter that lacks a file has its base's. Code is trusted by where it comes from,
    /// so it never passes for the adapter's own.
    pub(crate) fn inherits(&self, file: &str) -> bool {
        let is_code =
            file.ends_with(".py") || file.starts_with("code/") || file == "requirements.txt";
        !is_code && !self.hidden.contains(&file)
    }

    /// Where the base of this adapter is. `None` if it lies beside it.
    fn base_source(&self, source: &Source, adapter: &Value) -> Result<Option<Source>> {
        let at = |model, revision| Source { model, revision, base: None, ..source.clone() };
        if let Some(given) = &source.base {
            let (model, revision) = Source::split_revision(given);
            return Ok(Some(at(model, revision)));
        }
        if self.require_config().is_ok() && self.has_weights()? {
            return Ok(None);
        }
        let fail = |problem: &str| {
            Error::Model(format!(
                "{} is a PEFT adapter, and its {CONFIG} {problem}; give its base with --base-model",
                self.name()
            ))
        };
        let named = adapter["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
        let named = named.ok_or_else(|| fail("names no base"))?;
        let nearby = self.folder().map(|folder| folder.join(named)).filter(|path| path.exists());
        let model = match (&source.confine, nearby) {
            (Some(confine), nearby) => {
                let nearby = nearby.and_then(|path| path.canonicalize().ok());
                let found = confine(nearby.as_deref().and_then(Path::to_str).unwrap_or(named));
                found.map_err(|why| fail(&format!("names a base that cannot be loaded: {why}")))?
            }
            _ if Path::new(named).exists() => named.into(),
            (_, Some(path)) => path.to_string_lossy().into(),
            _ if hub::is_id(named) => named.into(),
            _ => return Err(fail(&format!("names the base {named:.200}, which is not here"))),
        };
        Ok(Some(at(model, adapter["revision"].as_str().map(String::from))))
    }

    /// The files of its base that an adapter does without, since it has a tokenizer of its own.
    fn own_tokenizer(&self) -> Result<Vec<&'static str>> {
        for file in VOCABULARIES {
            if self.has(file)? {
                return Ok([&VOCABULARIES[..], &OF_TOKENIZER].concat());
            }
        }
        Ok(Vec::new())
    }
}

/// The base's configuration, with the labels of the `config.json` that lies beside the adapter.
pub fn with_labels(mut base: Value, beside: &Value) -> Value {
    for key in LABEL_KEYS.into_iter().filter(|&key| !beside[key].is_null()) {
        base[key] = beside[key].clone();
    }
    base
}

/// The configuration of the model that was trained: the base's, with the class, the labels and the
/// vocabulary that the adapter shows.
fn trained(mut config: Value, settings: &Value, adapter: &Adapter) -> Result<Value> {
    let saved = config["architectures"][0].as_str().unwrap_or_default();
    let stem = ["For", "LMHead", "Model"].iter().find_map(|it| Some(saved.split_once(it)?.0));
    let of_task = CLASSES.iter().find(|(task, _)| settings["task_type"] == *task);
    let class = of_task.map(|(_, ending)| format!("{}{ending}", stem.unwrap_or_default()));
    let mapped = settings["auto_mapping"]["base_model_class"].as_str().map(String::from);
    let is_of_transformers = settings["auto_mapping"]["parent_library"].as_str();
    let is_of_transformers = is_of_transformers.is_some_and(|it| it.starts_with("transformers."));
    if let Some(class) = class.or(mapped.filter(|_| is_of_transformers)) {
        config["architectures"] = vec![class].into();
    }
    if let Some(tokens) = adapter.vocabulary() {
        config["vocab_size"] = tokens.into();
    }
    if let Some(labels) = adapter.labels()
        && config["id2label"].as_object().map(Map::len) != Some(labels)
    {
        let keys = config.as_object_mut().expect("it was read as an object");
        keys.retain(|key, _| key != "id2label" && key != "label2id");
        config["num_labels"] = labels.into();
    }
    // These scale inside the table's module, so PEFT's addition missed the scale until 0.18, which
    // is also the first to save its version.
    let scales = match config["model_type"].as_str().unwrap_or_default() {
        "bart" | "mbart" => config["scale_embedding"] == true,
        "m2m_100" => config["scale_embedding"] != false,
        other => other.starts_with("gemma3"),
    };
    let changes_tokens =
        adapter.updates.values().any(|it| it.is_embedding) || !adapter.tokens.is_empty();
    if scales && changes_tokens && settings["peft_version"].is_null() {
        return Err(adapter.error(
            "it changes embeddings that the model scales, which PEFT before 0.18 does \
             otherwise than later versions; load it in a handler's model_fn",
        ));
    }
    Ok(config)
}
