//! A mixture of experts (Shazeer et al., 2017): a router chooses a few MLPs of many for each token.

use ir::{Epilogue, Experts, MOST_CHOSEN, Op, Value, VectorId};

use crate::Error;
use crate::builder::Builder;
use crate::config::{Config, most};
use crate::module::{Module, Projection};

#[derive(Clone, Copy)]
pub struct Mixture {
    pub count: usize,
    chosen: usize,
    /// The width inside each expert.
    pub inner: usize,
    /// Whether the weights of the chosen experts sum to one.
    pub renormalizes: bool,
    epilogue: Epilogue,
}

/// Where a checkpoint has a layer's experts.
pub struct ExpertWeights {
    pub gate_up: [Projection; 2],
    pub down: Module,
    pub biases: Option<[VectorId; 2]>,
}

impl Mixture {
    /// `usual` has the defaults of the count of experts, and of how many a token has.
    pub fn read(
        config: &Config,
        usual: [usize; 2],
        inner: usize,
        epilogue: Epilogue,
    ) -> Result<Self, Error> {
        let count = config.size(["num_local_experts", "num_experts"], usual[0], most::EXPERTS)?;
        let chosen = config.size("num_experts_per_tok", usual[1], count.min(MOST_CHOSEN))?;
        Ok(Self { count, chosen, inner, renormalizes: true, epilogue })
    }

    /// Experts with tensors of their own, under the `names` of the gate, the up and the down projection.
    /// transformers 5 holds them stacked, and a checkpoint may have been saved so.
    pub fn weights(&self, config: &Config, experts: &Module, names: [&str; 3]) -> ExpertWeights {
        let is_stacked = |all: &std::collections::BTreeSet<String>| {
            all.iter().any(|name| name.ends_with(".experts.gate_up_proj"))
        };
        if config.tensors().is_some_and(is_stacked) {
            return self.stacked(experts.at("gate_up_proj"), experts.at("down_proj"));
        }
        let [gate, up, down] = names.map(|name| experts.each_expert(self.count).at(name));
        ExpertWeights { gate_up: [gate, up].map(|it| it.outputs(self.inner)), down, biases: None }
    }

    pub fn stacked(&self, gate_up: Module, down: Module) -> ExpertWeights {
        let gate_up = gate_up.stacked(self.count).interleaved(1, [self.inner; 2]);
        ExpertWeights { gate_up, down: down.stacked(self.count), biases: None }
    }

    /// Adds what the experts make of `input` to the residual stream.
    pub fn add(
        &self,
        net: &mut Builder,
        output: Value,
        input: Value,
        router: Module,
        weights: ExpertWeights,
    ) {
        let Self { count, chosen, inner, renormalizes, epilogue } = *self;
        let logits = net.scores(input, &[router.outputs(count)]);
        let width = net.width(input);
        let up = net.matrix(&weights.gate_up, width, true);
        let down = net.matrix(&[weights.down.outputs(width)], inner, false);
        let [up_bias, down_bias] = weights.biases.map_or([None; 2], |biases| biases.map(Some));
        net.push(Op::Experts(Experts {
            input,
            logits,
            chosen,
            renormalizes,
            up,
            up_bias,
            epilogue,
            down,
            down_bias,
            output,
        }));
    }
}
