//! Estimates a plan's speed from its programs and its devices' rates.
//!
//! A pass of some rows through a stage reads the weights and multiplies by them. The two overlap,
//! but not wholly where they are about equal, so its time is their hypotenuse. Attention is the same
//! with the cache in place of the weights.

use cuda::{CudaSizes, exchanged_bytes};
use ir::{Layout, Memory, Op, Precision, Program, Shards, Split, Stage};
use sched::{DraftModel, StepCost};

use crate::{Placement, Plan, Rates, RequestSize};

/// The time of a request outside the engine: HTTP, JSON and tokenizing.
const REQUEST_SECONDS: f64 = 1e-3;
/// The time of a step outside the programs: scheduling, picking tokens and reporting them.
const STEP_SECONDS: f64 = 2e-4;
/// The latency of one sum over the GPUs, under tensor parallelism.
const SUM_SECONDS: f64 = 4e-5;
/// The length of prompt for which a plan states its speed on prompts.
const USUAL_PROMPT_TOKENS: usize = 1024;

/// The estimated speed of one machine under a steady load.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub requests_per_second: f64,
    /// Generated tokens a second, over all requests, with the time for their prompts counted in. For
    /// an encoder task, tokens of input.
    pub tokens_per_second: f64,
    /// Tokens of input a second, when the machine does nothing else.
    pub prompt_tokens_per_second: f64,
    /// The time from a request's arrival to its last token.
    pub request_seconds: f64,
}

/// What one stage of one device costs.
#[derive(Default)]
struct Cost {
    /// The bytes of each matrix, and the share of it that one row needs.
    matrices: Vec<(f64, f64)>,
    attentions: Vec<Attending>,
    /// The time of one row's multiplications.
    row_seconds: f64,
    /// The time for each row that overlaps with nothing: sums over GPUs, and recurrent states.
    serial_row_seconds: f64,
    /// The time of a pass however few its rows.
    fixed_seconds: f64,
}

/// What one layer's attention costs for each key that a row sees.
struct Attending {
    memory: Memory,
    window: f64,
    bytes: f64,
    multiply_adds: f64,
}

pub(crate) struct Estimator<'a> {
    plan: &'a Plan,
    rates: &'a Rates,
    /// The encoder, the decoder and the head of each device that a row passes through in turn.
    devices: Vec<[Cost; 3]>,
}

impl<'a> Estimator<'a> {
    pub fn new(plan: &'a Plan, rates: &'a Rates) -> Self {
        Self::of(plan, rates, &plan.shards, &plan.layouts)
    }

    /// For the plan's model or for its draft model.
    fn of(plan: &'a Plan, rates: &'a Rates, shards: &Shards, layouts: &[Layout]) -> Self {
        let costs = |(program, layout): (&Program, &Layout)| {
            let stages = [program.encoder.as_ref(), Some(&program.decoder), Some(&program.head)];
            let cost =
                |stage| Cost::new(plan.precision, shards.peers(), rates, program, layout, stage);
            stages.map(|stage| stage.map(cost).unwrap_or_default())
        };
        // Tensor-parallel devices work in step, and the last, which has the head, takes longest.
        let in_step = shards.peers() - 1;
        let devices = shards.programs.iter().zip(layouts).skip(in_step);
        Self { plan, rates, devices: devices.map(costs).collect() }
    }

    /// The speed with `at_once` requests in progress, each followed by another.
    pub fn speed(&self, size: RequestSize, at_once: usize) -> Speed {
        let placement = self.plan.placement.unwrap_or(Placement::WHOLE);
        let each = at_once.div_ceil(placement.replicas).max(1);
        // With whole layers, the requests share out among the steps that are in flight.
        let in_flight = if self.plan.draft.is_some() { 1 } else { placement.steps_in_flight() };
        let batch = each as f64 / in_flight.min(each) as f64;
        let decoding = size.output as f64 * self.step_seconds(size, batch);
        let engine = batch * self.prompt_seconds(size.input, batch) + decoding;
        // The front works beside the engine, but one request waits for both.
        let request_seconds = (engine + REQUEST_SECONDS).max(at_once as f64 * REQUEST_SECONDS);
        let requests_per_second = at_once as f64 / request_seconds;
        let counted = if size.output == 0 { size.input } else { size.output };
        let prompts = at_once as f64 / batch / self.prompt_seconds(size.input, batch);
        Speed {
            requests_per_second,
            tokens_per_second: requests_per_second * counted as f64,
            prompt_tokens_per_second: prompts * size.input as f64,
            request_seconds,
        }
    }

    /// The time for one of `batch` prompts, which share their steps.
    fn prompt_seconds(&self, tokens: usize, batch: f64) -> f64 {
        let tokens = tokens as f64;
        let rows = (batch * tokens).min(self.plan.bounds.prefill_tokens as f64);
        let stages = match (self.plan.bounds.encoder_ops, self.plan.bounds.capacity.head_width) {
            (0, _) => 1..2,
            (_, None) => 0..1,
            // An encoder task passes its input through both.
            (_, Some(_)) => 0..2,
        };
        let seconds = |cost: &Cost| {
            let pairs = |layer: &Attending| {
                let keys = if layer.memory == Memory::Own { tokens / 2.0 } else { tokens };
                tokens * keys.min(layer.window) * layer.multiply_adds
            };
            cost.pass_seconds(self.rates, rows) * tokens / rows
                + cost.attentions.iter().map(pairs).sum::<f64>() / self.rates.attention
        };
        self.devices.iter().flat_map(|costs| &costs[stages.clone()]).map(seconds).sum()
    }

    /// The time of a step that gives each of `batch` requests a token, half-way through their output.
    fn step_seconds(&self, size: RequestSize, batch: f64) -> f64 {
        let beams = size.beams as f64;
        let input = size.input as f64;
        let generated = size.output as f64 / 2.0;
        let attention = |layer: &Attending| {
            // Beams share their input's pages, which are read once for all of them.
            let (shared, own) = match (layer.memory, self.plan.bounds.encoder_ops) {
                (Memory::Source, _) => (input, 0.0),
                (Memory::Own, 0) => (input, generated),
                (Memory::Own, _) => (0.0, generated),
            };
            let read = (shared + beams * own).min(beams * layer.window) * layer.bytes;
            let multiplied = beams * (shared + own).min(layer.window) * layer.multiply_adds;
            batch * (read / self.rates.bandwidth).hypot(multiplied / self.rates.attention)
        };
        let seconds = |cost: &Cost| {
            cost.pass_seconds(self.rates, batch * beams)
                + cost.attentions.iter().map(attention).sum::<f64>()
        };
        STEP_SECONDS + self.devices.iter().flat_map(|costs| &costs[1..]).map(seconds).sum::<f64>()
    }

    /// The same estimate, in the form that the scheduler weighs drafts by.
    fn step_cost(&self) -> StepCost {
        let costs = || self.devices.iter().flat_map(|costs| &costs[1..]);
        let step = |rows| costs().map(|cost| cost.pass_seconds(self.rates, rows)).sum::<f64>();
        // Cross-attention costs as much for each key, and the scheduler counts its keys too.
        let own = costs().flat_map(|cost| &cost.attentions).filter(|it| it.memory == Memory::Own);
        StepCost {
            steps: std::array::from_fn(|index| (STEP_SECONDS + step(f64::from(1 << index))) as f32),
            row: costs().map(|cost| cost.row_seconds + cost.serial_row_seconds).sum::<f64>() as f32,
            key: (own.map(|layer| layer.multiply_adds).sum::<f64>() / self.rates.attention) as f32,
        }
    }
}

impl Cost {
    fn new(
        precision: Precision,
        peers: usize,
        rates: &Rates,
        program: &Program,
        layout: &Layout,
        stage: &Stage,
    ) -> Self {
        let mut cost = Self::default();
        for op in &stage.ops {
            cost.fixed_seconds += rates.op_seconds;
            for (id, share) in op.products(program) {
                let matrix = program.matrix(id);
                let rate = rates.product(precision.format_of(matrix));
                cost.matrices.push((layout.matrices[id.0].bytes as f64, share));
                cost.row_seconds += matrix.weights() as f64 * share / rate;
            }
            if let Op::Attention(op) = op {
                // Keys and values are two numbers, and two products, for each column of a head.
                let columns = |heads: usize| (2 * heads * op.heads.size) as f64;
                cost.attentions.push(Attending {
                    memory: op.memory,
                    window: op.window.map_or(f64::INFINITY, |window| window as f64),
                    bytes: columns(op.heads.key_value) * precision.cache_bytes() as f64,
                    multiply_adds: columns(op.heads.query),
                });
            } else if let Op::DeltaRule(op) = op {
                // A row reads its state for its key, rewrites it, and reads it for its query.
                let state = op.heads.values * op.heads.key_size * op.heads.value_size;
                cost.serial_row_seconds += 3.0 * state as f64 / rates.attention;
            }
        }
        if peers > 1 {
            const ROWS: usize = 64;
            let sizes = CudaSizes { precision, peers };
            let sums = stage.ops.iter().filter(|op| op.ends_sublayer()).count();
            cost.fixed_seconds += sums as f64 * SUM_SECONDS;
            cost.serial_row_seconds +=
                (exchanged_bytes(stage, sizes, ROWS) / ROWS) as f64 / rates.link;
        }
        cost
    }

    fn pass_seconds(&self, rates: &Rates, rows: f64) -> f64 {
        // An expert is read if any of the rows takes it.
        let read = |&(bytes, share): &(f64, f64)| bytes * (1.0 - (1.0 - share).powf(rows));
        let reading = self.matrices.iter().map(read).sum::<f64>() / rates.bandwidth;
        reading.hypot(rows * self.row_seconds) + rows * self.serial_row_seconds + self.fixed_seconds
    }
}

impl Plan {
    /// Tells the scheduler what its steps cost on devices with these rates. It changes no size.
    pub fn price_steps(&mut self, rates: &Rates) {
        self.bounds.cost = Estimator::new(self, rates).step_cost();
        if let Some((draft, model)) = self.draft.as_ref().zip(self.bounds.draft_model) {
            let layouts = std::slice::from_ref(&draft.layout);
            let cost = Estimator::of(self, rates, &draft.shards, layouts).step_cost();
            self.bounds.draft_model = Some(DraftModel { cost, ..model });
        }
    }

    /// Adds the speeds of one request, on devices with these rates.
    pub fn estimate(&mut self, rates: &Rates) {
        let tokens = USUAL_PROMPT_TOKENS.min(self.limits.max_input_tokens);
        let seconds = Estimator::new(self, rates).prompt_seconds(tokens, 1.0);
        self.estimated_prompt_tokens_per_second = Some(tokens as f64 / seconds);
        self.estimated_tokens_per_second = self.ceiling(|_| Some(rates.peak_bandwidth));
    }

    /// An upper bound on one request's decode speed, in tokens a second, given each device's
    /// bandwidth. A token reads every matrix of the decoder and the head once, but only its own experts.
    pub(crate) fn ceiling(&self, bandwidth: impl Fn(usize) -> Option<f64>) -> Option<f64> {
        if self.bounds.capacity.head_width.is_some() {
            return None;
        }
        let mut seconds = 0f64;
        for (shard, (program, layout)) in self.shards.programs.iter().zip(&self.layouts).enumerate()
        {
            let own =
                program.bytes_read(|id| layout.matrices[id.0].bytes) as f64 / bandwidth(shard)?;
            seconds =
                if self.shards.split == Split::Layers { seconds + own } else { seconds.max(own) };
        }
        Some(seconds.recip())
    }
}
