//! Adapters that are served beside their base: which of them fit a model's slots, and how one is
//! read into a slot.

use std::collections::BTreeMap;
use std::sync::Arc;

use ir::{AdapterSource, LowRank, Op, Origin, ReadError, Tensor, TensorSource, Vector};
use models::Model;
use serde::{Deserialize, Serialize};
use store::{Adapter, AdapterFiles, Checkpoint, Error, TensorId};

use crate::Tensors;
use crate::merge::{OTHER_BASE, spoken};

const AS_MODEL: &str = "serve it as the model instead, with --model";

/// A layer's weights and bias, as the engine has them.
type BaseLayer = Arc<[Vec<f32>; 2]>;

/// What a model's slots can hold.
pub struct SlotRules {
    model: Model,
    layers: Vec<Layer>,
    /// The labels that the base answers with. Zero if it lacks a part of the classifier.
    pub base_labels: usize,
}

/// A linear layer that has slots.
struct Layer {
    weights: Tensor,
    /// Its outputs and its inputs.
    shape: [usize; 2],
    rank: usize,
    /// Set for a layer of a classifier, which an adapter may replace.
    head: Option<HeadLayer>,
}

struct HeadLayer {
    bias: Tensor,
    values: BaseLayer,
    is_in_base: bool,
    /// Whether it has a row for each label.
    is_last: bool,
}

/// An adapter that has been found to fit, with all that an engine needs to load it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fitted {
    files: AdapterFiles,
    /// The weights and the bias of each layer that it replaces, by the adapter's name for them.
    replaced: BTreeMap<String, BaseLayer>,
}

impl SlotRules {
    /// Reads the base's classifier, if the model has one, and no other weights.
    pub fn new(model: &Model, checkpoint: &Checkpoint) -> Result<Self, Error> {
        let program = &model.program;
        let tensors = Tensors::open(checkpoint, model)?;
        let read = |tensor: &Tensor| {
            let mut values = vec![0.0; tensor.elements()];
            tensors.read(tensor, 0, &mut values).map_err(|error| Error::Model(error.0))?;
            Ok::<_, Error>(values)
        };
        let mut layers = Vec::new();
        for (id, lora) in program.loras() {
            let biases = program.head.ops.iter().filter_map(|op| match op {
                Op::Linear(op) if op.matrix == id && model.purpose.has_classifier() => op.bias,
                _ => None,
            });
            let bias = biases.map(|id| &program.vectors[id.0]).flat_map(Vector::tensors).next();
            for piece in program.matrix(id).sections.iter().map(|pieces| &pieces[0]) {
                let weights = piece.tensor.clone();
                let mut shape = [weights.shape[0], weights.shape[1]];
                if piece.origin == Origin::Transposed {
                    shape.reverse();
                }
                let head = |bias: &Tensor| {
                    Ok::<_, Error>(HeadLayer {
                        values: Arc::new([read(&weights)?, read(bias)?]),
                        bias: bias.clone(),
                        is_in_base: tensors.contains(&weights),
                        is_last: matches!(program.head.ops.last(), Some(Op::Linear(op)) if op.matrix == id),
                    })
                };
                let head = bias.map(head).transpose()?;
                layers.push(Layer { weights, shape, rank: lora.rank, head });
            }
        }
        let is_whole = layers.iter().filter_map(|it| it.head.as_ref()).all(|it| it.is_in_base);
        let last = layers.last().filter(|layer| layer.head.is_some() && is_whole);
        let base_labels =
            last.map_or(0, |layer| tensors.as_stored(&layer.weights).shape[0].min(layer.shape[0]));
        Ok(Self { model: model.clone(), layers, base_labels })
    }

    /// Fails, naming the cause, unless all that the adapter changes can live in a slot.
    pub fn fit(&self, files: AdapterFiles) -> Result<Fitted, Error> {
        let mut adapter = files.open()?;
        let mut replaced = BTreeMap::new();
        for layer in &self.layers {
            layer.check_update(&adapter)?;
            replaced.extend(layer.take_replacement(&mut adapter)?);
        }
        let has_slots = |name: &str| {
            let weights = name.strip_suffix(".bias").map(|module| format!("{module}.weight"));
            let is_added = adapter.updates.contains_key(name) || adapter.biases.contains_key(name);
            let name = weights.as_deref().unwrap_or(name);
            is_added
                && self.layers.iter().any(|layer| layer.weights.names.iter().any(|it| it == name))
        };
        let others = adapter.names().filter(|name| !has_slots(name));
        let mut others = others.chain(adapter.replacements.keys().map(String::as_str));
        // An embedding model leaves out its pooler, which a target such as `dense` matches too.
        let is_idle = |name: &str| name.contains("pooler.") && !self.model.purpose.has_labels();
        let Some(other) = others.find(|name| !is_idle(name)) else {
            return Ok(Fitted { files, replaced });
        };
        let is_lacking = adapter.updates.contains_key(other)
            && !other.contains(".adapted.")
            && !self.model.unused_tensors([other]).is_empty();
        Err(adapter.error(match is_lacking {
            true => format!("it changes {other:.200}, which the base lacks; {OTHER_BASE}"),
            false => format!(
                "it changes {:.200}, and a slot holds only LoRA on linear layers, and a \
                 classifier; {AS_MODEL}",
                spoken(other)
            ),
        }))
    }
}

impl Layer {
    fn check_update(&self, adapter: &Adapter) -> Result<(), Error> {
        let Some((name, update)) = find(&adapter.updates, &self.weights) else { return Ok(()) };
        let shape = [update.outputs, update.inputs];
        let bias = adapter.biases.get(&bias_of(name)).map(|(id, _)| adapter.weights.shape(*id));
        let problem = if update.magnitudes.is_some() {
            format!("it is DoRA (`use_dora`), which a slot cannot hold; {AS_MODEL}")
        } else if shape != self.shape || bias.is_some_and(|it| it != [update.outputs]) {
            let own = self.shape;
            format!(
                "it is for a {name} of shape {shape:?}, but the base's has {own:?}; {OTHER_BASE}"
            )
        } else if update.rank > self.rank {
            let rank = update.rank;
            format!(
                "it has rank {rank}, but a slot has room for {}; raise --max-lora-rank",
                self.rank
            )
        } else {
            return Ok(());
        };
        Err(adapter.error(problem))
    }

    /// Takes the weights and the bias that replace this layer's out of `adapter`, if a slot can hold
    /// them. Returns their entry for [`Fitted::replaced`].
    fn take_replacement(
        &self,
        adapter: &mut Adapter,
    ) -> Result<Option<(String, BaseLayer)>, Error> {
        let Some(head) = &self.head else { return Ok(None) };
        let found = find(&adapter.replacements, &self.weights)
            .zip(find(&adapter.replacements, &head.bias))
            .filter(|_| find(&adapter.updates, &self.weights).is_none());
        let Some(((name, &weights), (_, &bias))) = found else {
            let name = &self.weights.names[0];
            let problem = format!("neither it nor the base has {name}; {OTHER_BASE}");
            return if head.is_in_base { Ok(None) } else { Err(adapter.error(problem)) };
        };
        let [most, inputs] = self.shape;
        let shapes = [weights, bias].map(|id| adapter.weights.shape(id));
        let outputs =
            if head.is_last { shapes[0].first().map_or(1, |&it| it.max(1)) } else { most };
        if shapes != [&[outputs, inputs][..], &[outputs]] {
            let problem =
                format!("its {name} has shape {:?}, not [{outputs}, {inputs}]", shapes[0]);
            return Err(adapter.error(format!("{problem}; {OTHER_BASE}")));
        } else if outputs > most {
            return Err(adapter.error(format!(
                "it has {outputs} labels, but a slot has room for {most}; start the server with \
                 it among --lora-adapters"
            )));
        }
        let name = name.clone();
        adapter.replacements.retain(|other, _| *other != name && *other != bias_of(&name));
        Ok(Some((name, Arc::clone(&head.values))))
    }
}

impl Fitted {
    pub fn open(&self) -> Result<impl AdapterSource, Error> {
        Ok(Reader { adapter: self.files.open()?, fitted: self })
    }
}

struct Reader<'a> {
    adapter: Adapter,
    fitted: &'a Fitted,
}

impl Reader<'_> {
    fn read(&self, weights: &Tensor) -> Result<Option<LowRank>, Error> {
        let Self { adapter, fitted } = self;
        let times = |id: TensorId, factor: f32| {
            Ok::<Vec<_>, Error>(adapter.read(id)?.into_iter().map(|it| it * factor).collect())
        };
        if let Some((name, update)) = find(&adapter.updates, weights) {
            let bias = adapter.biases.get(&bias_of(name)).map(|&(id, factor)| times(id, factor));
            return Ok(Some(LowRank {
                rank: update.rank,
                a: adapter.read(update.a)?,
                b: times(update.b, update.scale)?,
                bias: bias.transpose()?.unwrap_or(vec![0.0; update.outputs]),
            }));
        }
        // A layer is replaced by adding the difference, with `B` the identity.
        let Some((name, base)) = find(&fitted.replaced, weights) else { return Ok(None) };
        let difference = |name: &str, base: &[f32]| {
            let own =
                adapter.read(adapter.replacements[name])?.into_iter().chain(std::iter::repeat(0.0));
            Ok::<Vec<_>, Error>(own.zip(base).map(|(own, base)| own - base).collect())
        };
        let rank = weights.shape[0];
        Ok(Some(LowRank {
            rank,
            a: difference(name, &base[0])?,
            b: (0..rank * rank).map(|index| f32::from(index / rank == index % rank)).collect(),
            bias: difference(&bias_of(name), &base[1])?,
        }))
    }
}

impl AdapterSource for Reader<'_> {
    fn low_rank(&self, weights: &Tensor) -> Result<Option<LowRank>, ReadError> {
        self.read(weights).map_err(|error| ReadError(error.to_string()))
    }
}

fn find<'a, T>(changes: &'a BTreeMap<String, T>, tensor: &Tensor) -> Option<(&'a String, &'a T)> {
    tensor.names.iter().find_map(|name| changes.get_key_value(name))
}

fn bias_of(weights: &str) -> String {
    format!("{}bias", weights.trim_end_matches("weight"))
}
