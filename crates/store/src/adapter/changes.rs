//! What an adapter's tensors do to those of its base.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::config::Config;
use crate::error::{Error, Result};
use crate::{Listed, TensorId, Weights};

/// How the paths end of the modules that have a vector for each token.
const EMBEDDINGS: [&str; 4] = [".embed_tokens", ".wte", ".word_embeddings", ".shared"];
const HEADS: [&str; 4] =
    [".lm_head", ".vocab_projector", ".predictions.decoder", ".lm_head.decoder"];
/// How the names end of the matrices that have a row for each label.
const CLASSIFIERS: [&str; 4] = [
    "classifier.weight",
    "classifier.out_proj.weight",
    "classification_head.out_proj.weight",
    "score.weight",
];
/// What PEFT's wrappers add to a module's path.
const WRAPPERS: [&str; 4] = ["base_layer", "original_module", "modules_to_save", "token_adapter"];

/// An open adapter. Each change is under the name of the base's tensor that it applies to.
///
/// Tied tables are one tensor, and an adapter may change one of them alone. Such a change is under
/// `MODULE.adapted.weight`, a name that no checkpoint has, and that a program puts first.
#[derive(Debug)]
pub struct Adapter {
    pub weights: Weights,
    pub path: PathBuf,
    /// Tensors that take the place of the base's.
    pub replacements: BTreeMap<String, TensorId>,
    /// Vectors that are added to biases, each with its factor.
    pub biases: BTreeMap<String, (TensorId, f32)>,
    /// Rows that take the place of a table's, for these tokens.
    pub tokens: BTreeMap<String, (TensorId, Vec<usize>)>,
    pub updates: BTreeMap<String, Update>,
}

/// A low-rank update: `scale × B·A` is added to a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// `[rank, inputs]`
    pub a: TensorId,
    /// `[outputs, rank]`
    pub b: TensorId,
    pub rank: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub scale: f32,
    /// DoRA's: the length that each output's weights are then given.
    pub magnitudes: Option<TensorId>,
    /// Whether the matrix is an embedding table, whose inputs are the tokens.
    pub is_embedding: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    A,
    B,
    EmbeddingA,
    EmbeddingB,
    Magnitudes,
    AddedBias,
    Tokens,
    Weight,
    Bias,
}

/// How a tensor's name ends, for each role. Of two alike, the longer is first.
const ENDINGS: [(&str, Role); 10] = [
    (".lora_A.weight", Role::A),
    (".lora_B.weight", Role::B),
    (".lora_embedding_A", Role::EmbeddingA),
    (".lora_embedding_B", Role::EmbeddingB),
    (".lora_magnitude_vector", Role::Magnitudes),
    (".lora_magnitude_vector.weight", Role::Magnitudes),
    (".lora_B.bias", Role::AddedBias),
    (".trainable_tokens_delta", Role::Tokens),
    (".weight", Role::Weight),
    (".bias", Role::Bias),
];

/// The tensors of one module.
type Parts<'a> = BTreeMap<Role, Listed<'a>>;

impl Adapter {
    pub(crate) fn new(config: &Config, weights: Weights, path: PathBuf) -> Result<Self> {
        let mut adapter = Self {
            weights: Weights::default(),
            path,
            replacements: BTreeMap::new(),
            biases: BTreeMap::new(),
            tokens: BTreeMap::new(),
            updates: BTreeMap::new(),
        };
        let added = by_module(&weights).and_then(|modules| {
            modules.iter().try_for_each(|(module, parts)| adapter.add(config, module, parts))
        });
        added.map_err(|problem| adapter.error(problem))?;
        Ok(Self { weights, ..adapter })
    }

    fn add(&mut self, config: &Config, module: &str, parts: &Parts) -> Result<(), String> {
        let shared = format!("{module}.weight");
        let bias = format!("{module}.bias");
        let own =
            if is_table(module) { format!("{module}.adapted.weight") } else { shared.clone() };
        if let Some(update) = update(config, module, parts)? {
            self.updates.insert(own.clone(), update);
        }
        for (role, tensor) in parts {
            match role {
                Role::Weight => {
                    let name = if config.has_own_copy(module) { &own } else { &shared };
                    self.replacements.insert(name.clone(), tensor.id);
                }
                Role::Bias => _ = self.replacements.insert(bias.clone(), tensor.id),
                Role::AddedBias => {
                    self.biases.insert(bias.clone(), (tensor.id, config.scale(module)));
                }
                Role::Tokens => {
                    let tokens = config.trained_tokens(module);
                    let tokens = tokens.filter(|it| tensor.shape.first() == Some(&it.len()));
                    let tokens = tokens.ok_or(format!(
                        "tensor {} does not have a row for each of `trainable_token_indices`",
                        tensor.name
                    ))?;
                    let name = if ends_in(module, &HEADS) { &own } else { &shared };
                    self.tokens.insert(name.clone(), (tensor.id, tokens));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The names of all the tensors that it changes.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let replaced = self.replacements.keys().chain(self.tokens.keys());
        replaced.chain(self.biases.keys()).chain(self.updates.keys()).map(String::as_str)
    }

    /// The tokens of the tables that it replaces, if any. Training may have added some.
    pub fn vocabulary(&self) -> Option<usize> {
        let is_of_table = |name: &str| {
            name.strip_suffix(".weight").is_some_and(|it| is_table(it.trim_end_matches(".adapted")))
        };
        self.height_of(is_of_table)
    }

    /// The labels of the classifier that it brings, if any.
    pub fn labels(&self) -> Option<usize> {
        self.height_of(|name| CLASSIFIERS.contains(&name))
    }

    fn height_of(&self, is_wanted: impl Fn(&str) -> bool) -> Option<usize> {
        let (_, &id) = self.replacements.iter().find(|(name, _)| is_wanted(name))?;
        self.weights.shape(id).first().copied()
    }

    /// One of its tensors, whole.
    pub fn read(&self, tensor: TensorId) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.weights.shape(tensor).iter().product()];
        self.weights.read(tensor, 0, &mut values).map(|()| values)
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.path, problem)
    }
}

fn by_module(weights: &Weights) -> Result<BTreeMap<String, Parts<'_>>, String> {
    let mut modules = BTreeMap::<_, Parts>::new();
    for tensor in weights.list() {
        let name = crate::weights::unwrapped(tensor.name);
        let split = |&(ending, role)| Some((name.strip_suffix(ending)?, role));
        let found = ENDINGS.iter().find_map(split);
        let found = found.filter(|(path, _)| !path.contains(".lora_") && tensor.is_float);
        let Some((path, role)) = found else {
            return Err(format!(
                "tensor {:.200} is no part of a LoRA adapter; save the adapter with PEFT's \
                 save_pretrained",
                tensor.name
            ));
        };
        let module: Vec<_> = path.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
        let parts = modules.entry(module.join(".")).or_default();
        // Beside a module's trained copy, PEFT may save the original.
        if !(path.contains(".original_module") && parts.contains_key(&role)) {
            parts.insert(role, tensor);
        }
    }
    if modules.is_empty() {
        return Err("it holds no tensors; save the adapter again, unwrapped and unsharded".into());
    }
    Ok(modules)
}

fn update(config: &Config, module: &str, parts: &Parts) -> Result<Option<Update>, String> {
    if parts.keys().all(|role| matches!(role, Role::Tokens | Role::Weight | Role::Bias)) {
        return Ok(None);
    }
    let is_embedding = parts.contains_key(&Role::EmbeddingA);
    let roles =
        if is_embedding { [Role::EmbeddingA, Role::EmbeddingB] } else { [Role::A, Role::B] };
    let [Some(a), Some(b)] = roles.map(|role| parts.get(&role)) else {
        return Err(format!(
            "{module:.200} lacks its lora_A or its lora_B; save the adapter again"
        ));
    };
    let rank = config.rank(module);
    let (inputs, outputs) = match (a.shape, b.shape) {
        (&[height, inputs], &[outputs, width]) if rank > 0 && [height, width] == [rank; 2] => {
            (inputs, outputs)
        }
        shapes => {
            return Err(format!(
                "lora_A and lora_B of {module:.200} have the shapes {shapes:?}, but `r` and \
                 `rank_pattern` give it rank {rank}; {MISMATCHED}"
            ));
        }
    };
    let magnitudes = parts.get(&Role::Magnitudes);
    if magnitudes.map(|it| it.shape) != config.is_dora.then_some(&[outputs][..]) {
        let has = if config.is_dora { format!("no {outputs}") } else { "its own".into() };
        return Err(format!(
            "`use_dora` is {}, but {module:.200} has {has} magnitudes; {MISMATCHED}",
            config.is_dora
        ));
    }
    let magnitudes = magnitudes.map(|it| it.id);
    let scale = config.scale(module);
    Ok(Some(Update { a: a.id, b: b.id, rank, inputs, outputs, scale, magnitudes, is_embedding }))
}

const MISMATCHED: &str = "check that these weights belong with this adapter_config.json";

fn is_table(module: &str) -> bool {
    ends_in(module, &EMBEDDINGS) || ends_in(module, &HEADS)
}

fn ends_in(module: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| module.ends_with(ending) || module == &ending[1..])
}
