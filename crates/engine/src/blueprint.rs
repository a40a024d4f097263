//! From `config.json` and the settings to a plan, and from the plan to a loaded back end.

use std::collections::BTreeSet;
use std::sync::Arc;

use cpu::Isa;
use ir::TensorSource;
use media::image::ImageProcessor;
use models::{Media, Model, Purpose, Saved, Slots};
use plan::{
    DraftSpec, Machine, MemoryBudget, ModelSpec, Plan, PlanInputs, Rates, RequestMemory, Requested,
};
use sched::MAX_BEAMS;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use store::{Major, Repository};

use crate::device::LoadPlan;
use crate::{Device, Draft, Error, Gpus, Pair, Tensors, host};

/// The settings that an engine is planned with. A size or count left `None` comes from the machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// The task head that the model runs with. `None` is the one that it was saved with.
    pub purpose: Option<Purpose>,
    pub facts: Facts,
    pub slots: Option<Slots>,
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    /// The name of an [`Isa`].
    pub cpu_kernels: Option<String>,
    /// The GPUs to use. If there are none, the model runs on the CPU.
    pub gpus: Gpus,
    pub requested: Requested,
    #[serde(skip)]
    pub draft: Option<Arc<Draft>>,
}

/// What a model's other files add to `config.json`, as far as that bears on its memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    /// The names of the checkpoint's tensors, where they matter: see [`Saved::tensors`].
    pub tensors: Option<BTreeSet<String>>,
    /// See [`Saved::decoded`].
    decoded: BTreeSet<String>,
    /// The tokens of KV cache that the default beam search of `generation_config.json` takes.
    beam_tokens: usize,
    /// See [`Saved::image_size`].
    image_size: Option<[usize; 2]>,
}

impl Facts {
    pub fn read(repository: &Repository) -> Result<Self, store::Error> {
        let is_quantized = !repository.config()["quantization_config"].is_null();
        let needs_names = is_quantized || repository.saved_by() == Major::Five;
        let mut tensors = needs_names.then(|| repository.base().tensor_names()).transpose()?;
        let mut decoded = BTreeSet::new();
        if let Some(files) = repository.adapter()? {
            let adapter = files.open()?;
            decoded.extend(adapter.names().filter(|_| is_quantized).map(String::from));
            let apart = adapter.names().filter(|name| name.contains(".adapted."));
            tensors.get_or_insert_default().extend(apart.map(String::from));
        }
        let mut facts = Self { tensors, decoded, ..Self::without_tensors(repository) };
        if is_quantized && repository.base().folder().is_some() {
            facts.decode_if_unordered(repository)?;
        }
        Ok(facts)
    }

    /// Fused projections share one order of their inputs. Any whose `g_idx` differ must be decoded.
    fn decode_if_unordered(&mut self, repository: &Repository) -> Result<(), store::Error> {
        let model = models::describe_for(self.saved(repository.config(), None), None);
        let Some(model) =
            model.ok().filter(|it| it.scheme.as_ref().is_some_and(|it| it.matrices.is_reordered))
        else {
            return Ok(());
        };
        let source = Tensors::unchecked(&repository.checkpoint()?, &model)?;
        for matrix in model.program.matrices.iter().filter(|matrix| matrix.sections.len() > 1) {
            if (0..matrix.experts).any(|expert| matrix.order(&source, expert).is_err()) {
                self.decoded.extend(matrix.tensors().next().map(|tensor| tensor.names[0].clone()));
            }
        }
        Ok(())
    }

    pub fn saved<'a>(&'a self, config: &'a Value, slots: Option<Slots>) -> Saved<'a> {
        Saved {
            config,
            tensors: self.tensors.as_ref(),
            decoded: Some(&self.decoded),
            slots,
            image_size: self.image_size,
        }
    }

    /// Like [`Self::read`], but does without the tensor names if they cannot be read. That is
    /// enough for a plan.
    pub fn at_hand(repository: &Repository) -> Self {
        Self::read(repository).unwrap_or_else(|_| Self::without_tensors(repository))
    }

    /// A broken `generation_config.json` or processor is ignored here. It is reported later, when the
    /// front reads it.
    fn without_tensors(repository: &Repository) -> Self {
        let generation = repository.json("generation_config.json").ok().flatten();
        // Looking for a file of a Hub model costs a request.
        let is_resizable = repository.config()["model_type"] == "dinov2";
        let processor =
            is_resizable.then(|| repository.processor("image_processor").ok()?).flatten();
        let processor = processor.and_then(|json| ImageProcessor::read(&json, "dinov2").ok());
        Self {
            beam_tokens: generation.as_ref().map_or(0, beam_tokens),
            image_size: processor.map(|processor| processor.size),
            ..Self::default()
        }
    }
}

/// The model's program, its memory plan and its hardware: all that is decided before a weight is
/// read.
#[derive(Clone, Debug)]
pub struct Blueprint {
    pub model: Model,
    pub facts: Facts,
    pub slots: Option<Slots>,
    pub draft: Option<Arc<Draft>>,
    pub plan: Plan,
    pub threads: usize,
    pub isa: Isa,
    pub gpus: Gpus,
}

/// Plans a model, with the default amount of memory for request handling.
pub fn prepare(config: &Value, options: &Options) -> Result<Blueprint, Error> {
    Blueprint::new(config, options, RequestMemory::default())
}

impl Options {
    /// Builds the program for `config`, with the head that these options ask for.
    pub fn model(&self, config: &Value) -> Result<Model, models::Error> {
        models::describe_for(self.facts.saved(config, self.slots), self.purpose)
    }

    pub fn threads(&self) -> Result<usize, Error> {
        host::threads(self.threads)
    }

    /// The memory, threads and GPUs of this machine that the options let the engine use.
    pub fn machine(&self) -> Result<Machine, Error> {
        let memory = MemoryBudget::of(self.memory.map_or_else(host::memory, Ok)?);
        Ok(Machine { memory, threads: self.threads()?, gpus: self.gpus.described.clone() })
    }

    /// The planner's inputs for `model`, which was built from `config`.
    pub fn plan_inputs<'a>(
        &'a self,
        config: &Value,
        model: &'a Model,
        machine: Machine,
        edge: RequestMemory<'a>,
    ) -> PlanInputs<'a> {
        let beam_tokens = beam_tokens(config).max(self.facts.beam_tokens);
        let spec = ModelSpec {
            program: &model.program,
            positions: model.positions,
            float: model.float,
            is_encoder_task: model.is_encoder_task(),
            reads_every_row: model.purpose == Purpose::Sparse,
            media_rows: model.media.map(Media::rows),
            beam_tokens: if model.is_encoder_task() { 0 } else { beam_tokens },
            config_values: store::python_json::count_values(config.to_string().as_bytes()),
            draft: self.draft.as_deref().map(|Draft { model, .. }| DraftSpec {
                program: &model.program,
                positions: model.positions,
            }),
        };
        PlanInputs { spec, requested: self.requested.clone(), machine, edge }
    }
}

/// The tokens of KV cache that a configuration's default beam search needs. A model such as
/// bart-large-cnn uses beams by default, so even the smallest cache must have room for them beside
/// the longest input.
fn beam_tokens(config: &Value) -> usize {
    let number = |key, most: usize| config[key].as_u64().map(|number| most.min(number as usize));
    let beams = number("num_beams", MAX_BEAMS).filter(|&beams| beams > 1).unwrap_or(0);
    beams * number("max_length", 1024).unwrap_or(20).next_multiple_of(ir::PAGE_TOKENS)
}

impl Blueprint {
    /// Fails with the shortfall and its fixes if the model does not fit.
    pub fn new(config: &Value, options: &Options, edge: RequestMemory) -> Result<Self, Error> {
        let model = options.model(config)?;
        let plan = options.plan_inputs(config, &model, options.machine()?, edge).plan()?;
        Self::planned(model, options, plan)
    }

    /// For a plan that has been made for `model` with these options.
    pub fn planned(model: Model, options: &Options, mut plan: Plan) -> Result<Self, Error> {
        let isa = host::isa(options.cpu_kernels.as_deref())?;
        let threads = options.threads()?;
        if !plan.fits {
            return Err(Error::DoesNotFit(Box::new(plan)));
        }
        let gpu = options.gpus.described.first();
        plan.price_steps(&Rates::cautious(gpu, &isa.to_string(), threads));
        Ok(Self {
            model,
            facts: options.facts.clone(),
            slots: options.slots,
            draft: options.draft.clone(),
            plan,
            threads,
            isa,
            gpus: options.gpus.clone(),
        })
    }

    /// Allocates the plan's first replica, and loads its weights from `source`.
    pub fn load(&self, source: &dyn TensorSource) -> Result<Device, Error> {
        LoadPlan::new(self).load(&self.model.program, source)
    }

    /// The same beside its draft model, if it has one, with the weights of both from `source`.
    pub fn load_pair(&self, source: &dyn TensorSource) -> Result<Pair, Error> {
        let draft = self.draft.as_ref().map(|draft| (&draft.model.program, source));
        Ok(LoadPlan::new(self).load_all((&self.model.program, source), draft)?.remove(0))
    }

    /// The same as [`Self::load`] with no known-answer check, for a caller that compares every result itself.
    pub fn load_unchecked(&self, source: &dyn TensorSource) -> Result<Device, Error> {
        let mut plan = LoadPlan::new(self);
        plan.checks_gpus = false;
        plan.load(&self.model.program, source)
    }
}
