//! What sentence-transformers does around the model, as `modules.json` and its companions say.

mod keys;
mod layers;
mod pooling;
mod preprocessing;
mod prompts;
mod template;

use engine::{Limits, Model, Purpose, Rows};
use serde_json::Value;
use store::{Major, PairFrame, Repository};

use self::keys::{Keys, lacking};
pub use self::layers::Layer;
use self::pooling::Pooling;
use self::preprocessing::{Kind, Preprocessing};
pub use self::prompts::Prompt;
use self::prompts::Prompts;
pub use self::template::{Template, Worded};
use crate::error::{Error, StartError};
use crate::helper::Caps;
use crate::parameters::value::excerpt;
use crate::sentence_settings::{Pool, SentenceSettings};
use crate::task::EncoderTask;
use crate::text::WindowedTokenizer;

const LIST: &str = "modules.json";
const MODEL: &str = "config_sentence_transformers.json";
const MAX_MODULES: usize = 32;
/// Keys of [`MODEL`] that change no answer in float32.
const HARMLESS: [&str; 3] = ["__version__", "requirements", "keep_in_fp32_modules"];

pub struct Modules {
    pub preprocessing: Preprocessing,
    /// In place of the model's, if the modules give the tokenizer arguments of their own.
    pub tokenizer: Option<(WindowedTokenizer, PairFrame)>,
    /// A ranker has one row, whose mean is that row.
    pooling: Pooling,
    layers: Vec<Layer>,
    prompts: Prompts,
    /// What a decoder reads in place of the bare texts.
    pub template: Option<Template>,
    /// For a decoder that ranks: the token for yes, and any for no, whose logit is taken from it.
    pub verdicts: Option<Vec<u32>>,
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
    /// None at all: a vector is the mean of rows that are `width` wide.
    pub fn bare(width: usize, settings: &SentenceSettings) -> Self {
        Self {
            preprocessing: Preprocessing::default(),
            tokenizer: None,
            pooling: Pooling::assumed(Pool::Mean, Major::Five),
            layers: Vec::new(),
            prompts: Prompts::of_operator(settings),
            template: None,
            verdicts: None,
            row_width: width,
            width,
        }
    }

    /// CLIP and SigLIP pool for themselves.
    pub fn of_towers(width: usize, settings: &SentenceSettings) -> Result<Self, StartError> {
        if settings.pooling.is_some() {
            return Err(StartError::Setting(
                "--pooling (POOLING) does not suit a model for images; leave it out".into(),
            ));
        }
        let modules = Self::bare(width, settings);
        modules.prompts.check_default().map(|()| modules)
    }

    /// Reads all but the tokenizer. `width` is that of the model's output.
    pub fn read(
        repository: &Repository,
        model: &Model,
        task: EncoderTask,
        width: usize,
        settings: &SentenceSettings,
    ) -> Result<Self, StartError> {
        let kind = match task {
            EncoderTask::Rank if model.purpose == Purpose::Verdicts => Kind::Judge,
            EncoderTask::Rank => Kind::Ranker,
            EncoderTask::Sparse => Kind::Sparse,
            _ => Kind::Embedder,
        };
        let listed = list(repository)?;
        let mut keys = Keys::read(repository, MODEL.into())?;
        let of_transformer = preprocessing::settings(repository)?;
        let [of_model, of_module] = [&keys, &of_transformer].map(|keys| keys.left.clone().into());
        let major = Major::of_sentences(repository.config(), &of_model, &of_module);
        let mut modules = Self::bare(if kind == Kind::Judge { 1 } else { width }, settings);
        let class = repository.config()["architectures"][0].as_str().unwrap_or_default();
        let is_causal = class.ends_with("ForCausalLM") && model.program.is_causal();
        let pool = match kind {
            Kind::Sparse => Pool::Splade,
            Kind::Embedder if is_causal && major == Major::Five => Pool::LastToken,
            _ => Pool::Mean,
        };
        modules.pooling = Pooling::assumed(pool, major);
        modules.verdicts = (kind == Kind::Judge).then(Vec::new);
        // Each class passes over the modules of the others, and takes the bare model.
        let is_own = match keys.take::<String>("model_type")?.as_deref() {
            None | Some("SentenceTransformer") => kind == Kind::Embedder,
            Some("CrossEncoder") => matches!(kind, Kind::Ranker | Kind::Judge),
            Some("SparseEncoder") => kind == Kind::Sparse,
            Some(other) => return Err(keys.lacks("model_type", &other.into())),
        };
        let listed = listed.filter(|_| is_own);
        let is_saved = listed.is_some();
        if let Some(listed) = listed {
            (modules.preprocessing, modules.template) =
                Preprocessing::read(repository, of_transformer, kind, major)?;
            modules.prompts = Prompts::read(&mut keys, major, settings)?;
            modules.add(repository, &listed, kind, major)?;
            if kind == Kind::Embedder {
                modules.width =
                    modules.width.min(keys.count("truncate_dim")?.unwrap_or(usize::MAX));
            }
        } else {
            keys.left.remove("prompts");
            of_transformer.report_rest(&[]);
            let has_template = match model.is_decoder {
                true => store::ChatTemplate::exists(repository),
                false => major == Major::Five && repository.has("chat_template.jinja")?,
            };
            modules.template = (has_template && (major == Major::Five || kind == Kind::Judge))
                .then(Template::default);
        }
        if modules.template.is_some() && !model.is_decoder {
            let asker = if is_saved {
                "`modality_config.message` in sentence_bert_config.json"
            } else {
                "chat_template.jinja"
            };
            return Err(lacking(asker, "a template around every text"));
        }
        modules.prompts.check_default()?;
        modules
            .template
            .iter_mut()
            .for_each(|it| it.takes_pairs = matches!(kind, Kind::Ranker | Kind::Judge));
        modules.preprocessing.strips = kind == Kind::Embedder && major == Major::Four;
        match (kind, settings.pooling) {
            (Kind::Ranker | Kind::Judge, _) => {
                modules.layers.push(score_activation(
                    &mut keys,
                    repository.config(),
                    modules.width,
                )?);
            }
            (Kind::Sparse, _) => modules.layers.push(Layer::SPLADE),
            (Kind::Embedder, Some(pool)) => modules.pooling.replace(pool)?,
            (Kind::Embedder, None) => {}
        }
        // Similarity is the cosine whatever this key says, as in Inference Endpoints.
        let compares = task == EncoderTask::Similarity;
        keys.left.retain(|name, value| {
            let is_moot = name == "similarity_fn_name" && (!compares || *value == "cosine");
            !is_moot && !value.is_null()
        });
        keys.report_rest(&HARMLESS);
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
            let keys = || Keys::of_module(repository, folder);
            let layer = match class.rsplit('.').next().unwrap_or_default() {
                "Transformer" | "MLMTransformer"
                    if index == 0 && folder == repository.subfolder() =>
                {
                    continue;
                }
                "Transformer" if index == 0 => {
                    return Err(lacking(
                        LIST,
                        format!("a Transformer in {folder:.80}, apart from the model"),
                    ));
                }
                "Pooling" if index == 1 && kind == Kind::Embedder => {
                    self.pooling = Pooling::read(keys()?, major)?;
                    self.width = self.pooling.width(self.width);
                    is_pooled = true;
                    continue;
                }
                "SpladePooling" if index == 1 && kind == Kind::Sparse => {
                    let mut keys = keys()?;
                    keys.allow("pooling_strategy", &["max".into()])?;
                    keys.allow("activation_function", &["relu".into()])?;
                    keys.report_rest(&[
                        "embedding_dimension",
                        "word_embedding_dimension",
                        "chunk_size",
                    ]);
                    continue;
                }
                "LogitScore" if index == 1 && kind == Kind::Judge => {
                    let mut keys = keys()?;
                    let tokens = [keys.take::<u32>("true_token_id")?, keys.take("false_token_id")?];
                    self.verdicts = Some(tokens.into_iter().map_while(|token| token).collect());
                    keys.allow("module_input_name", &["causal_logits".into()])?;
                    keys.report_rest(&[]);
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
        caps: Caps,
    ) -> Result<Self, StartError> {
        let own = self.preprocessing.own_tokenizer(repository, limits)?;
        let tokenizer = own.as_ref().map_or(usual, |own| &own.0);
        if let Some(verdicts) = self.verdicts.as_mut().filter(|it| it.is_empty()) {
            let tokens: Option<_> =
                ["yes", "no"].iter().map(|it| tokenizer.token_to_id(it)).collect();
            let problem =
                "a model that generates ranks by its tokens `yes` and `no`, and this lacks them";
            *verdicts = tokens.ok_or_else(|| StartError::Model(problem.into()))?;
        }
        let is_qwen = self.verdicts.is_some() && repository.config()["model_type"] == "qwen3";
        self.template.iter_mut().try_for_each(|it| it.examine(tokenizer, is_qwen, caps))?;
        self.tokenizer = own;
        Ok(self)
    }

    /// The text of the prompt that has this name, or of the default one.
    pub fn prompt_named(&self, name: Option<&str>) -> Result<Option<&str>, Error> {
        self.prompts.named(name)
    }

    pub fn prompt(
        &self,
        text: Option<&str>,
        tokenizer: &WindowedTokenizer,
    ) -> Result<Prompt, Error> {
        let is_skipped = text.is_some() && !self.pooling.includes_prompt && self.template.is_none();
        let alone = is_skipped.then(|| self.preprocessing.apply(String::new(), text));
        let skipped = alone.map_or(Ok(0), |alone| self.pooling.count(&alone, tokenizer))?;
        Ok(Prompt { text: text.map(String::from), skipped })
    }

    /// The rows that [`Self::finish`] needs of an input with so many tokens. Where no file and no
    /// setting says how to pool, TEI takes the first token.
    pub fn rows(&self, tokens: usize, prompt: &Prompt, as_tei: bool) -> Rows {
        if as_tei && self.pooling.is_assumed_mean() {
            Rows::At(vec![0])
        } else {
            self.pooling.rows(tokens, prompt.skipped)
        }
    }

    pub fn pooling_name(&self) -> Option<&'static str> {
        if self.pooling.is_assumed_mean() { Some("cls") } else { self.pooling.name() }
    }

    /// Whether [`Self::finish`] is too long to run beside other requests.
    pub fn is_slow(&self, rows: &Rows) -> bool {
        matches!(rows, Rows::All | Rows::Max)
            || self.layers.iter().any(|layer| matches!(layer, Layer::Dense { .. }))
    }

    pub fn normalizes(&self) -> bool {
        matches!(self.layers.last(), Some(Layer::Normalize))
    }

    /// A text's vector, or a pair's scores. If `is_raw`, a last `Normalize` is left out.
    pub fn finish(&self, rows: &[f32], skipped: usize, is_raw: bool) -> Vec<f32> {
        let pooled = self.pooling.apply(rows, self.row_width, skipped);
        let layers = &self.layers[..self.layers.len() - usize::from(is_raw && self.normalizes())];
        let mut vector = layers.iter().fold(pooled, |vector, layer| layer.apply(vector));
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
