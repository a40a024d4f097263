//! What sentence-transformers does around the model, as `modules.json` and its companions say.

mod keys;
mod layers;
mod pooling;
mod preprocessing;

use engine::{Limits, Rows};
use serde_json::Value;
use store::{Major, PairFrame, Repository};

use self::keys::{Keys, lacking};
use self::layers::Layer;
use self::pooling::Pooling;
use self::preprocessing::{Kind, Preprocessing};
use crate::error::StartError;
use crate::parameters::value::excerpt;
use crate::task::EncoderTask;
use crate::text::WindowedTokenizer;

const LIST: &str = "modules.json";
const MODEL: &str = "config_sentence_transformers.json";
const MAX_MODULES: usize = 32;
/// Keys of [`MODEL`] that change no answer in float32. The prompts are those that are not the
/// default, which only a caller can ask for.
const HARMLESS: [&str; 4] = ["__version__", "requirements", "keep_in_fp32_modules", "prompts"];

pub struct Modules {
    pub preprocessing: Preprocessing,
    /// In place of the model's, if the modules give the tokenizer arguments of their own.
    pub tokenizer: Option<(WindowedTokenizer, PairFrame)>,
    /// A ranker has one row, whose mean is that row.
    pooling: Pooling,
    layers: Vec<Layer>,
    /// The width of a row from the engine.
    row_width: usize,
    /// The width of the finished vector.
    pub width: usize,
}

/// An entry of `modules.json`.
struct Listed {
    /// Its full name, such as `sentence_transformers.models.Pooling`.
    class: String,
    /// With its slash, or empty.
    folder: String,
}

impl Modules {
    /// Reads all but the tokenizer. `width` is that of the model's output.
    pub fn read(
        repository: &Repository,
        task: EncoderTask,
        width: usize,
    ) -> Result<Self, StartError> {
        let kind = if task == EncoderTask::Rank { Kind::Ranker } else { Kind::Embedder };
        let listed = list(repository)?;
        let mut model = Keys::read(repository, MODEL.into())?;
        let settings = preprocessing::settings(repository)?;
        let [of_model, of_module] = [&model, &settings].map(|keys| keys.left.clone().into());
        let major = Major::of_sentences(repository.config(), &of_model, &of_module);
        let mut modules = Self {
            preprocessing: Preprocessing::default(),
            tokenizer: None,
            pooling: Pooling::mean(major),
            layers: Vec::new(),
            row_width: width,
            width,
        };
        // Each class passes over the modules of the other, and takes the bare model.
        let saved_as = match model.take::<String>("model_type")?.as_deref() {
            None | Some("SentenceTransformer") => Kind::Embedder,
            Some("CrossEncoder") => Kind::Ranker,
            Some(other) => return Err(model.lacks("model_type", &other.into())),
        };
        if let Some(listed) = listed.filter(|_| saved_as == kind) {
            modules.preprocessing = Preprocessing::read(repository, settings, kind, major)?;
            modules.preprocessing.prompt = prompt(&mut model, major)?;
            modules.add(repository, &listed, kind, major)?;
            if kind == Kind::Embedder {
                modules.width =
                    modules.width.min(model.count("truncate_dim")?.unwrap_or(usize::MAX));
            }
        } else if major == Major::Five && repository.has("chat_template.jinja")? {
            return Err(lacking("chat_template.jinja", "a template around every text"));
        } else {
            settings.report_rest(&[]);
        }
        modules.preprocessing.strips = kind == Kind::Embedder && major == Major::Four;
        if kind == Kind::Ranker {
            modules.layers.push(score_activation(&mut model, repository.config(), width)?);
        }
        // Similarity is the cosine whatever this key says, as in Inference Endpoints.
        let compares = task == EncoderTask::Similarity;
        model.left.retain(|name, value| {
            let is_moot = name == "similarity_fn_name" && (!compares || *value == "cosine");
            !is_moot && !value.is_null()
        });
        model.report_rest(&HARMLESS);
        Ok(modules)
    }

    fn add(
        &mut self,
        repository: &Repository,
        listed: &[Listed],
        kind: Kind,
        major: Major,
    ) -> Result<(), StartError> {
        let mut is_pooled = false;
        for (index, Listed { class, folder }) in listed.iter().enumerate() {
            let layer = match class.rsplit('.').next().unwrap_or_default() {
                "Transformer" if index == 0 && folder == repository.subfolder() => continue,
                "Transformer" if index == 0 => {
                    return Err(lacking(
                        LIST,
                        format!("a Transformer in {folder:.80}, apart from the model"),
                    ));
                }
                "Pooling" if index == 1 && kind == Kind::Embedder => {
                    self.pooling = Pooling::read(Keys::of_module(repository, folder)?, major)?;
                    self.width = self.pooling.width(self.width);
                    is_pooled = true;
                    continue;
                }
                "Dropout" if is_pooled => continue,
                "Dense" if is_pooled => Layer::dense(repository, folder, self.width)?,
                "LayerNorm" if is_pooled => Layer::norm(repository, folder, self.width)?,
                "Normalize" if is_pooled => Layer::normalize(repository, folder)?,
                _ => return Err(lacking(LIST, format!("{class:.200} as module {index}"))),
            };
            self.width = layer.width(self.width);
            self.layers.push(layer);
        }
        if kind == Kind::Embedder && !is_pooled {
            return Err(StartError::Model(format!(
                "{LIST} has no Pooling module, so a text has no one vector; add one, or remove \
                 the file to get the mean"
            )));
        }
        Ok(())
    }

    /// Adds what depends on the tokenizer. `usual` is the model's.
    pub fn with_tokenizer(
        mut self,
        repository: &Repository,
        usual: &WindowedTokenizer,
        limits: &Limits,
    ) -> Result<Self, StartError> {
        let own = self.preprocessing.own_tokenizer(repository, limits)?;
        if self.preprocessing.prompt.is_some() && !self.pooling.includes_prompt {
            let prompt = self.preprocessing.apply(String::new(), true);
            let skipped = self.pooling.skip(&prompt, own.as_ref().map_or(usual, |own| &own.0));
            skipped
                .map_err(|error| StartError::Model(format!("the prompt in {MODEL}: {error}")))?;
        }
        self.tokenizer = own;
        Ok(self)
    }

    /// The rows that [`Self::finish`] needs of an input with so many tokens.
    pub fn rows(&self, tokens: usize) -> Rows {
        self.pooling.rows(tokens)
    }

    /// Whether [`Self::finish`] is too long to run beside other requests.
    pub fn is_slow(&self) -> bool {
        self.rows(1) == Rows::All
            || self.layers.iter().any(|layer| matches!(layer, Layer::Dense { .. }))
    }

    pub fn normalizes(&self) -> bool {
        matches!(self.layers.last(), Some(Layer::Normalize))
    }

    /// A text's vector, or a pair's scores.
    pub fn finish(&self, rows: &[f32]) -> Vec<f32> {
        let pooled = self.pooling.apply(rows, self.row_width);
        let mut vector = self.layers.iter().fold(pooled, |vector, layer| layer.apply(vector));
        vector.truncate(self.width);
        vector.shrink_to_fit();
        vector
    }
}

/// A module of the model's own is refused here, since nothing can be known about it.
fn list(repository: &Repository) -> Result<Option<Vec<Listed>>, StartError> {
    let Some(json) = repository.json(LIST)? else { return Ok(None) };
    let misshapen = || {
        StartError::Model(format!(
            "{LIST} must be a list of 1 to {MAX_MODULES} objects with `type` and `path`. Given: {}",
            excerpt(&json)
        ))
    };
    let entries = json.as_array().filter(|it| (1..=MAX_MODULES).contains(&it.len()));
    let read = |entry: &Value| {
        let (class, path) =
            entry["type"].as_str().zip(entry["path"].as_str()).ok_or_else(misshapen)?;
        if !class.starts_with("sentence_transformers.") {
            return Err(lacking(LIST, format!("the module {class:.200}")));
        }
        let known = ["idx", "name", "path", "type", "kwargs"];
        let keys = entry.as_object().into_iter().flat_map(|entry| entry.keys());
        repository.account().add_unused(LIST, keys.filter(|key| !known.contains(&key.as_str())));
        let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
        Ok(Listed { class: class.into(), folder: parts.flat_map(|part| [part, "/"]).collect() })
    };
    entries.ok_or_else(misshapen)?.iter().map(read).collect::<Result<_, _>>().map(Some)
}

/// The default prompt. To version 4 an empty one is still a prompt, which pooling may skip.
fn prompt(model: &mut Keys, major: Major) -> Result<Option<String>, StartError> {
    let Some(name) = model.take::<String>("default_prompt_name")? else { return Ok(None) };
    let mut prompts = model.object(&["prompts"])?;
    if !prompts.left.contains_key(&name) && !["query", "document"].contains(&name.as_str()) {
        return Err(model.invalid("default_prompt_name", "a key of `prompts`", &name.into()));
    }
    Ok(prompts.take::<String>(&name)?.filter(|prompt| major == Major::Four || !prompt.is_empty()))
}

/// Versions have kept a ranker's activation in three places. Without one, a single score goes
/// through a sigmoid.
fn score_activation(model: &mut Keys, config: &Value, scores: usize) -> Result<Layer, StartError> {
    let older = config["sentence_transformers"].get("activation_fn");
    let older = older.unwrap_or(&config["sbert_ce_default_activation_function"]).as_str();
    let newer = model.take::<String>("activation_fn")?;
    let usual = if scores == 1 { "torch.nn.Sigmoid" } else { "torch.nn.Identity" };
    let class = newer.as_deref().or(older).unwrap_or(usual);
    let file = if newer.is_some() { MODEL } else { "config.json" };
    let activation = layers::activation(class).map(Layer::Activation);
    activation.ok_or_else(|| lacking(file, format!("the activation {class:.200}")))
}
