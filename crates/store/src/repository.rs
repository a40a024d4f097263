//! A model's files, wherever they are.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Flaw, Result};
use crate::hub::Snapshot;
use crate::packed::{self, Depth, Temporary, outline};
use crate::source::{Place, Source, Variables};
use crate::whole::read_json;
use crate::{Account, Checkpoint, Major, Tokenizer, WeightFiles, folder};

pub(crate) const CONFIG: &str = "config.json";
/// sentence-transformers' list of a model's parts.
pub(crate) const MODULES: &str = "modules.json";

/// A folder, perhaps unpacked, or one commit of a Hub model. Its methods block while they download.
///
/// If it is an adapter, it also has those files of its base that it lacks itself.
#[derive(Clone)]
pub struct Repository {
    pub(crate) name: String,
    place: Arc<Place>,
    /// The folder that names of files are relative to, with its slash. Empty for the root.
    scope: String,
    /// See [`Self::subfolder`].
    pub(crate) subfolder: String,
    /// Keys that replace those of `tokenizer_config.json`.
    tokenizer_arguments: Map<String, Value>,
    /// The parsed `config.json`, or why there is none.
    pub(crate) config: Result<Value>,
    /// Holds the stand-ins for files that are not wanted whole, or a copy that is not to be kept.
    temporary: Option<Arc<Temporary>>,
    pub(crate) account: Arc<Account>,
    /// Set for an adapter whose base is elsewhere.
    pub(crate) base: Option<Arc<Repository>>,
    /// The base's files that the adapter's own tokenizer stands in for.
    pub(crate) hidden: Vec<&'static str>,
}

impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Repository {
    /// Of a Hub model, fetches `config.json` only, and settles which commit every other file will
    /// come from. An archive is unpacked, and an S3 prefix downloaded, unless that was done before.
    pub fn open(source: &Source) -> Result<Self> {
        Self::open_to(Depth::Whole, source)?.with_config()
    }

    /// As [`Self::open`], with `variables` in place of the process's environment.
    pub fn open_with(source: &Source, variables: Variables) -> Result<Self> {
        Self::tolerating(source, Depth::Whole, variables)?.with_config()
    }

    /// As [`Self::open`], but a folder need have no `config.json`, as a handler's need not.
    pub fn open_to(depth: Depth, source: &Source) -> Result<Self> {
        Self::tolerating(source, depth, &environment)
    }

    /// As [`Self::open_to`], but collects the flaws of its packing, and goes on where it can.
    pub fn inspect(depth: Depth, source: &Source, flaws: &mut Vec<Flaw>) -> Result<Self> {
        Self::find(source, depth, &environment, flaws)
    }

    /// Fails unless there is a `config.json`.
    pub fn with_config(self) -> Result<Self> {
        self.require_config().map(|()| self)
    }

    pub fn require_config(&self) -> Result<()> {
        self.config.as_ref().map(drop).map_err(Error::clone)
    }

    fn lacks_config(&self) -> Error {
        if let Some(kind) = self.first_module()["type"].as_str()
            && !kind.ends_with(".Transformer")
        {
            return self.lacks(format!(
                "{CONFIG}: its {MODULES} begins with the module {kind:.80}, which the engine \
                 lacks; load it in a handler's model_fn"
            ));
        }
        let names = self.names().unwrap_or_default();
        let hint = match names
            .iter()
            .find(|name| name.ends_with("/config.json") || packed::is_archive_name(name))
        {
            Some(name) if name.ends_with(CONFIG) => {
                format!("move {name} and the files beside it up")
            }
            Some(name) => format!("it holds the archive {name}, so give that one"),
            None if names.is_empty() => "it holds no files, so give the model's folder".into(),
            None => format!(
                "it holds {}, so save the model with save_pretrained",
                crate::some_of(names)
            ),
        };
        self.lacks(format!("{CONFIG}; {hint}"))
    }

    fn tolerating(source: &Source, depth: Depth, variables: Variables) -> Result<Self> {
        Self::tolerating_in(|flaws| Self::find(source, depth, variables, flaws))
    }

    fn tolerating_in(find: impl FnOnce(&mut Vec<Flaw>) -> Result<Self>) -> Result<Self> {
        let mut flaws = Vec::new();
        let found = find(&mut flaws);
        if let Some(fatal) = flaws.iter().find(|flaw| flaw.is_fatal) {
            return Err(Error::Model(fatal.to_string()));
        }
        flaws.iter().for_each(|flaw| tracing::warn!("{flaw}"));
        found
    }

    fn find(
        source: &Source,
        depth: Depth,
        variables: Variables,
        flaws: &mut Vec<Flaw>,
    ) -> Result<Self> {
        let mut repository = Self::find_alone(source, depth, variables, flaws)?;
        if !repository.is_adapter()? {
            if let Some(base) = source.base.as_ref().filter(|_| source.confine.is_none()) {
                tracing::warn!("the base {base} is ignored: {} is no adapter", source.model);
            }
        } else if depth == Depth::Config {
            // The shapes of an adapter's tensors are part of its configuration.
            return Self::find(source, Depth::Outline, variables, &mut Vec::new());
        } else {
            // A handler may still load an adapter that we cannot.
            let found = repository.find_base(source, depth, variables, flaws);
            repository.config = found.and_then(|()| repository.trained_config());
        }
        Ok(repository)
    }

    /// Opens no base. It is for an adapter that is to be served beside one.
    pub fn open_alone(depth: Depth, source: &Source) -> Result<Self> {
        Self::tolerating_in(|flaws| Self::find_alone(source, depth, &environment, flaws))
    }

    pub(crate) fn find_alone(
        source: &Source,
        depth: Depth,
        variables: Variables,
        flaws: &mut Vec<Flaw>,
    ) -> Result<Self> {
        let (place, temporary) = source.locate(depth, variables, flaws)?;
        let mut repository = Self {
            name: source.model.clone(),
            place: Arc::new(place),
            scope: String::new(),
            subfolder: String::new(),
            tokenizer_arguments: Map::new(),
            config: Ok(Value::Null),
            temporary: temporary.map(Arc::new),
            account: Arc::default(),
            base: None,
            hidden: Vec::new(),
        };
        repository.subfolder = repository.find_subfolder();
        let config = repository.transformer().parse(CONFIG).transpose();
        repository.config =
            config.unwrap_or_else(|| Err(repository.lacks_config())).map(with_model_type);
        repository.add_quantization_config()?;
        Ok(repository)
    }

    /// Early GPTQ and AWQ checkpoints describe their format in a file of its own, which TGI reads.
    fn add_quantization_config(&mut self) -> Result<()> {
        if !self.config.as_ref().is_ok_and(|config| config["quantization_config"].is_null()) {
            return Ok(());
        }
        for (file, method) in [("quantize_config.json", "gptq"), ("quant_config.json", "awq")] {
            if self.has(file).unwrap_or(false)
                && let Some(mut scheme) = self.parse::<Map<_, _>>(file)?
                && let Ok(config) = &mut self.config
            {
                let is_awq = scheme.contains_key("zero_point");
                scheme.entry("quant_method").or_insert(if is_awq { "awq" } else { method }.into());
                config["quantization_config"] = scheme.into();
                break;
            }
        }
        Ok(())
    }

    /// Empty unless `modules.json` puts the transformers model in a folder. A model at the root
    /// that has a head is the one that its author means, so the Hub is asked no further.
    fn find_subfolder(&self) -> String {
        let config = self.peek(CONFIG);
        if config["architectures"][0].as_str().is_some_and(|class| !class.ends_with("Model")) {
            return String::new();
        }
        let module = self.first_module();
        let is_transformer = module["type"].as_str().is_some_and(|it| it.ends_with(".Transformer"));
        let folder = module["path"].as_str().unwrap_or_default().trim_matches('/');
        let folder = format!("{}/", folder.trim_start_matches("./"));
        let has_config = || self.has(&format!("{folder}{CONFIG}")).unwrap_or(false);
        if is_transformer && has_config() { folder } else { String::new() }
    }

    fn first_module(&self) -> Value {
        self.peek(MODULES)[0].clone()
    }

    /// Reads a JSON file without recording it as used. Null if it is missing or damaged, which is
    /// for the reader that needs it to report.
    pub(crate) fn peek(&self, file: &str) -> Value {
        let path = self.locate(file).ok().flatten();
        path.and_then(|path| read_json(&path).ok()).unwrap_or_default()
    }

    /// The folder, with its slash, that holds the configuration, the weights and the tokenizer.
    /// It is empty but in sentence-transformers' old layout, where it is like `0_Transformer/`.
    pub fn subfolder(&self) -> &str {
        &self.subfolder
    }

    /// The files that transformers would load, under the names that it knows them by.
    pub fn transformer(&self) -> Cow<'_, Self> {
        if self.subfolder.is_empty() {
            return Cow::Borrowed(self);
        }
        self.account.add_file(MODULES);
        Cow::Owned(Self { scope: self.subfolder.clone(), subfolder: String::new(), ..self.clone() })
    }

    /// Where all its files are, unless it is on the Hub.
    pub fn folder(&self) -> Option<&Path> {
        match &*self.place {
            Place::Folder(path) => Some(path),
            Place::Hub(_) => None,
        }
    }

    /// `message`, with the model's own name in place of a temporary folder's.
    pub fn rename_in(&self, message: &str) -> String {
        let message = self.base.as_ref().map_or(message.into(), |base| base.rename_in(message));
        let Some(temporary) = &self.temporary else { return message };
        message.replace(&*temporary.path().to_string_lossy(), self.name.trim_end_matches('/'))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn commit(&self) -> Option<&str> {
        self.snapshot().map(Snapshot::commit)
    }

    /// The Hub's name for all of its files, as they are now. `None` if some are not from the Hub.
    pub fn version(&self) -> Option<String> {
        let own = format!("{}@{}", self.name, self.commit()?);
        self.base
            .as_ref()
            .map_or(Some(own.clone()), |it| Some(format!("{own} on {}", it.version()?)))
    }

    /// The task that the Hub lists for the model. It is asked for once, unless offline.
    pub fn pipeline_tag(&self) -> Option<String> {
        self.snapshot()?.pipeline_tag()
    }

    /// The parsed `config.json`. Null if there is none that can be read.
    pub fn config(&self) -> &Value {
        self.config.as_ref().unwrap_or(&Value::Null)
    }

    /// The version of transformers whose answers this model must give.
    pub fn saved_by(&self) -> Major {
        Major::of_config(self.config())
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    /// A JSON file such as `generation_config.json`, if the model has it.
    pub fn json(&self, file: &str) -> Result<Option<Value>> {
        self.parse(file)
    }

    /// Whether the model has a file. Downloads nothing.
    pub fn has(&self, file: &str) -> Result<bool> {
        let file = &self.full_name(file)?;
        self.base_for(file)?.unwrap_or(self).has_own(file)
    }

    pub(crate) fn has_own(&self, file: &str) -> Result<bool> {
        match &*self.place {
            Place::Folder(_) => Ok(self.locate(file)?.is_some()),
            Place::Hub(snapshot) => snapshot.has(file),
        }
    }

    /// Where a file is on this machine, once downloaded, if the model has it.
    pub fn file(&self, file: &str) -> Result<Option<PathBuf>> {
        let file = &self.full_name(file)?;
        let holder = self.base_for(file)?.unwrap_or(self);
        Ok(holder.locate(file)?.inspect(|_| self.account.add_file(file)))
    }

    fn locate(&self, file: &str) -> Result<Option<PathBuf>> {
        match &*self.place {
            Place::Folder(folder) => {
                let path = folder.join(file);
                match path.metadata() {
                    Ok(metadata) => Ok(metadata.is_file().then_some(path)),
                    Err(_) if path.is_symlink() => Err(Error::file(
                        &path,
                        "this link leads nowhere; copy the model with `cp -L` or `tar -h`",
                    )),
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                    Err(error) => Err(Error::file(&path, error)),
                }
            }
            Place::Hub(snapshot) => match self.outline(snapshot, file)? {
                None => snapshot.fetch(file),
                found => Ok(found),
            },
        }
    }

    /// The names of a Hub model's files. A folder has none to download, and nor has the cache.
    pub fn files_to_download(&self) -> Result<Vec<String>> {
        self.snapshot().map_or(Ok(Vec::new()), Snapshot::files)
    }

    /// A file's length and its bytes, if the model has it. A Hub model's are streamed without being
    /// cached.
    pub fn stream(&self, file: &str) -> Result<Option<(u64, Box<dyn Read + '_>)>> {
        let name = &self.full_name(file)?;
        let path = match self.base_for(name)?.unwrap_or(self).snapshot() {
            Some(snapshot) => match snapshot.stream(name)? {
                Some((bytes, stream)) => return Ok(Some((bytes, Box::new(stream)))),
                None => snapshot.fetch(name)?,
            },
            None => self.file(file)?,
        };
        let Some(path) = path else { return Ok(None) };
        let opened = File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (bytes, opened) = opened.map_err(|error| Error::file(&path, error))?;
        Ok(Some((bytes, Box::new(opened))))
    }

    /// The names of its files, in order. A Hub mirror may list too few, or list files that it does
    /// not have.
    pub fn names(&self) -> Result<Vec<String>> {
        let mut names = match &*self.place {
            Place::Folder(path) => folder::list(path)?,
            Place::Hub(snapshot) => snapshot.names(),
        };
        if let Some(base) = &self.base {
            names.extend(base.names()?.into_iter().filter(|name| self.inherits(name)));
        }
        let in_scope = names.iter().filter_map(|name| name.strip_prefix(&self.scope));
        let mut names: Vec<_> = in_scope.map(String::from).collect();
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// Whether it has weights under a name that transformers would look for.
    pub fn has_weights(&self) -> Result<bool> {
        WeightFiles::exist(&self.base().transformer())
    }

    /// Finds the weights, and downloads no more than their index.
    pub fn weight_files(&self) -> Result<WeightFiles> {
        let WeightFiles { index, shards } = WeightFiles::find(&self.base().transformer())?;
        let placed = |name| format!("{}{name}", self.subfolder);
        Ok(WeightFiles {
            index: index.map(placed),
            shards: shards.into_iter().map(placed).collect(),
        })
    }

    /// The settings of its `image_processor` or its `feature_extractor`. transformers 5 saves them
    /// under that key of the processor's file, and 4 in a file of their own.
    pub fn processor(&self, part: &str) -> Result<Option<Value>> {
        let nested =
            self.json("processor_config.json")?.map(|mut all| all.get_mut(part).map(Value::take));
        match nested.flatten().filter(Value::is_object) {
            Some(settings) => Ok(Some(settings)),
            None => self.json("preprocessor_config.json"),
        }
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(&self.transformer())
    }

    /// The tokenizer that `AutoTokenizer.from_pretrained` makes when given these arguments.
    pub fn tokenizer_with(&self, tokenizer_arguments: Map<String, Value>) -> Result<Tokenizer> {
        Tokenizer::load(&Self { tokenizer_arguments, ..self.transformer().into_owned() })
    }

    /// Finds the weights, and downloads them in one format only.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Checkpoint::fetch(self)
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let path = self.file(file)?;
        if file != "tokenizer_config.json" || self.tokenizer_arguments.is_empty() {
            return path.map(|path| read_json(&path)).transpose();
        }
        let mut keys: Map<_, _> = path.as_deref().map(read_json).transpose()?.unwrap_or_default();
        keys.extend(self.tokenizer_arguments.clone());
        serde_json::from_value(keys.into()).map_err(|error| Error::file(file.as_ref(), error))
    }

    pub(crate) fn lacks(&self, what: impl fmt::Display) -> Error {
        let name = &self.name;
        Error::Model(match self.snapshot() {
            Some(snapshot) if snapshot.is_offline() => {
                format!("the cache has no {what} for {name}; run once with the Hub in reach")
            }
            _ => format!("{name} has no {what}"),
        })
    }

    /// The stand-in for a Hub model's weights, if that is all that is wanted of them.
    fn outline(&self, snapshot: &Snapshot, file: &str) -> Result<Option<PathBuf>> {
        let folder = self.temporary.as_ref().filter(|_| outline::is_weights(file));
        let Some(path) = folder.map(|folder| folder.path().join(file)) else { return Ok(None) };
        if !path.is_file() {
            let Some((bytes, stream)) = snapshot.stream(file)? else { return Ok(None) };
            let made = path.parent().map_or(Ok(()), std::fs::create_dir_all);
            made.and_then(|()| outline::write(stream, bytes, &File::create(&path)?))
                .inspect_err(|_| drop(std::fs::remove_file(&path)))
                .map_err(|error| {
                    Error::Model(format!("cannot read {file} of {}: {error}", self.name))
                })?;
        }
        Ok(Some(path))
    }

    fn snapshot(&self) -> Option<&Snapshot> {
        match &*self.place {
            Place::Folder(_) => None,
            Place::Hub(snapshot) => Some(snapshot),
        }
    }

    /// A file's name from the root.
    fn full_name(&self, file: &str) -> Result<String> {
        if stays_inside(file) {
            return Ok(format!("{}{file}", self.scope));
        }
        Err(Error::Model(format!("{file:?} lies outside the folder of {}", self.name)))
    }
}

/// Early BERT checkpoints have no `model_type`, which transformers guesses from their names.
fn with_model_type(config: Map<String, Value>) -> Value {
    let mut config = Value::Object(config);
    let class = config["architectures"][0].as_str().unwrap_or_default();
    if config["model_type"].is_null() && (class.starts_with("BertFor") || class == "BertModel") {
        config["model_type"] = "bert".into();
    }
    config
}

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// Whether joining `name` to a folder gives a path inside that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', '\0']))
}
