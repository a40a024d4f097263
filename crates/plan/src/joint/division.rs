//! Which model has how much of the host and of each GPU.

use std::cmp::Reverse;

use ir::{Quantization, Split};

use super::{JointInputs, JointPlan, Member, MemberConflict, Share, Total};
use crate::{Conflict, Gpu, Machine, MemoryBudget, Plan, PlanInputs, Quantize, Requested};

/// A memory that is divided.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pool {
    Host,
    Gpu(usize),
}

/// A model on its GPUs, with the plan that it has so far.
struct Claim<'a> {
    /// The model's index among the inputs.
    model: usize,
    inputs: PlanInputs<'a>,
    gpus: Vec<usize>,
    plan: Plan,
}

pub(super) struct Division<'a> {
    inputs: &'a JointInputs<'a>,
    /// The largest model comes first.
    claims: Vec<Claim<'a>>,
    request_bytes: usize,
}

impl Claim<'_> {
    fn pools(&self) -> impl Iterator<Item = Pool> {
        self.gpus.iter().map(|&gpu| Pool::Gpu(gpu)).chain([Pool::Host])
    }

    fn bytes_in(&self, pool: Pool) -> usize {
        let memories = self.plan.devices.iter().chain([&self.plan.host]);
        self.pools().zip(memories).find(|(it, _)| *it == pool).map_or(0, |it| it.1.planned_bytes)
    }

    fn bytes(&self) -> usize {
        self.pools().map(|pool| self.bytes_in(pool)).fold(0, usize::saturating_add)
    }

    /// The same model, planned with `extra` bytes more of each pool. `None` unless that fits.
    fn grown(&self, extra: impl Fn(Pool) -> usize) -> Option<Self> {
        let budget = |pool| MemoryBudget::of(self.bytes_in(pool) + extra(pool));
        let mut inputs = self.inputs.clone();
        inputs.machine.memory = budget(Pool::Host);
        for (gpu, &index) in inputs.machine.gpus.iter_mut().zip(&self.gpus) {
            gpu.memory = budget(Pool::Gpu(index));
        }
        let plan = inputs.plan_without_fixes().ok().filter(|plan| plan.fits)?;
        Some(Self { model: self.model, inputs, gpus: self.gpus.clone(), plan })
    }
}

impl<'a> Division<'a> {
    /// Gives each model its least plan. While they do not fit, the largest of those with
    /// `--quantize auto` that lies where memory is short is quantized a step further.
    pub fn least(inputs: &'a JointInputs<'a>) -> Result<Self, MemberConflict> {
        let asked = |model: usize| inputs.models[model].inputs.requested.quantize;
        let finest = |model| match asked(model) {
            Quantize::IfNeeded => Quantize::Never,
            other => other,
        };
        let mut quantize: Vec<_> = (0..inputs.models.len()).map(finest).collect();
        loop {
            let division = Self::place_all(inputs, &quantize)?;
            let may_shrink = |claim: &&Claim| {
                asked(claim.model) == Quantize::IfNeeded
                    && quantize[claim.model] != Quantize::To(Quantization::Int4)
                    && claim.pools().any(|pool| division.is_overdrawn(pool))
            };
            let largest = division.claims.iter().filter(may_shrink).max_by_key(|it| it.bytes());
            let Some(model) = largest.map(|claim| claim.model) else { return Ok(division) };
            quantize[model] = Quantize::To(match quantize[model] {
                Quantize::Never => Quantization::Int8,
                _ => Quantization::Int4,
            });
        }
    }

    /// Models that have fewer GPUs to choose from go first, and among equals the larger.
    fn place_all(
        inputs: &'a JointInputs<'a>,
        quantize: &[Quantize],
    ) -> Result<Self, MemberConflict> {
        let request_bytes = *inputs.request_bytes.start();
        let mut division = Self { inputs, claims: Vec::new(), request_bytes };
        let mut members: Vec<_> = inputs.models.iter().enumerate().collect();
        members.sort_by_cached_key(|(_, member)| (member.gpus.len(), Reverse(parameters(member))));
        for (model, member) in members {
            let requested =
                Requested { quantize: quantize[model], ..member.inputs.requested.clone() };
            let named = |conflict| MemberConflict { name: member.name.into(), conflict };
            division.claims.push(division.place(model, requested).map_err(named)?);
        }
        division.claims.sort_by_cached_key(|it| Reverse(parameters(&inputs.models[it.model])));
        Ok(division)
    }

    /// Places one replica on as few GPUs as it fits, choosing the emptiest. If it fits on none, this
    /// is the placement that comes nearest.
    fn place(&self, model: usize, requested: Requested) -> Result<Claim<'a>, Conflict> {
        let mut emptiest = self.inputs.models[model].gpus.clone();
        emptiest.sort_by_key(|&gpu| Reverse(self.spare(Pool::Gpu(gpu))));
        let counts = requested.shards.map_or(1..=emptiest.len().max(1), |shards| shards..=shards);
        let splits = |shards| match shards {
            1 => &[Split::Whole][..],
            _ => &[Split::TensorParallel, Split::Layers],
        };
        let placements =
            counts.flat_map(|shards| splits(shards).iter().map(move |&split| (shards, split)));
        let trials = placements.map(|(shards, split)| {
            let mut gpus = emptiest[..shards.min(emptiest.len())].to_vec();
            gpus.sort_unstable();
            let requested =
                Requested { shards: Some(shards), split: Some(split), ..requested.clone() };
            self.least_on(model, requested, gpus)
        });
        // Of equals the first is taken, and a conflict only if there is nothing else.
        let shortfall = |trial: &Result<Claim, Conflict>| match trial {
            Ok(claim) => claim.plan.devices.iter().map(|it| it.shortfall()).max().unwrap_or(0),
            Err(_) => usize::MAX,
        };
        trials.min_by_key(shortfall).expect("there is a placement")
    }

    /// The least plan on what is spare of these GPUs.
    fn least_on(
        &self,
        model: usize,
        requested: Requested,
        gpus: Vec<usize>,
    ) -> Result<Claim<'a>, Conflict> {
        let spare = |&index: &usize| Gpu {
            memory: MemoryBudget::of(self.spare(Pool::Gpu(index))),
            ..self.inputs.machine.gpus[index].clone()
        };
        let own = &self.inputs.models[model].inputs;
        // A plan that finds no memory on the host keeps every limit at its lowest.
        let machine = Machine {
            memory: MemoryBudget::of(0),
            threads: own.machine.threads,
            gpus: gpus.iter().map(spare).collect(),
        };
        let inputs = PlanInputs { requested, machine, ..own.clone() };
        Ok(Claim { model, plan: inputs.plan_without_fixes()?, inputs, gpus })
    }

    /// Spends what is spare. The least plans must fit.
    pub fn share_out(&mut self) {
        (0..self.claims.len()).for_each(|claim| while self.add_replica(claim) {});

        // Those that want least come first, so that what they leave goes to the others.
        let appetite = |claim: &Claim| {
            let most = claim.grown(|pool| self.spare(pool));
            most.map_or(0, |most| most.bytes().saturating_sub(claim.bytes()))
        };
        let mut order: Vec<_> = (0..self.claims.len()).collect();
        order.sort_by_cached_key(|&claim| appetite(&self.claims[claim]));
        self.offer_to_requests(self.spare(Pool::Host) / (order.len() + 1));
        for (turn, &claim) in order.iter().enumerate() {
            self.offer(claim, &order[turn..]);
        }

        // A model on a GPU may have wanted much, but little of the host.
        self.offer_to_requests(self.spare(Pool::Host));
        order.iter().for_each(|&claim| self.offer(claim, &[claim]));
    }

    /// Gives a model a further replica, if that fits on GPUs that no model uses.
    fn add_replica(&mut self, index: usize) -> bool {
        let Claim { model, ref inputs, ref gpus, .. } = self.claims[index];
        let allowed = self.inputs.models[model].gpus.iter().copied();
        let shards = inputs.requested.shards.unwrap_or(1);
        let unused: Vec<_> =
            allowed.filter(|&gpu| self.taken(Pool::Gpu(gpu)) == 0).take(shards).collect();
        if unused.len() < shards {
            return false;
        }
        let (requested, gpus) = (inputs.requested.clone(), [&gpus[..], &unused].concat());
        let before = self.claims.remove(index);
        let wider = self.least_on(model, requested, gpus).ok();
        let fits = |it: &Claim| it.pools().all(|pool| it.bytes_in(pool) <= self.spare(pool));
        let wider = wider.filter(fits);
        let is_added = wider.is_some();
        self.claims.insert(index, wider.unwrap_or(before));
        is_added
    }

    /// Offers a model an equal part of what is spare, among those of `rivals` that use each pool.
    fn offer(&mut self, claim: usize, rivals: &[usize]) {
        let users = |pool| {
            rivals.iter().filter(|&&it| self.claims[it].pools().any(|it| it == pool)).count()
        };
        if let Some(grown) = self.claims[claim].grown(|pool| self.spare(pool) / users(pool)) {
            self.claims[claim] = grown;
        }
    }

    fn offer_to_requests(&mut self, bytes: usize) {
        self.request_bytes = (self.request_bytes + bytes).min(*self.inputs.request_bytes.end());
    }

    pub fn fits(&self) -> bool {
        let gpus = (0..self.inputs.machine.gpus.len()).map(Pool::Gpu);
        !gpus.chain([Pool::Host]).any(|pool| self.is_overdrawn(pool))
    }

    fn is_overdrawn(&self, pool: Pool) -> bool {
        self.taken(pool) > self.capacity(pool)
    }

    fn capacity(&self, pool: Pool) -> usize {
        match pool {
            Pool::Host => self.inputs.machine.memory.bytes,
            Pool::Gpu(index) => self.inputs.machine.gpus[index].memory.bytes,
        }
    }

    fn taken(&self, pool: Pool) -> usize {
        let own = match pool {
            Pool::Host => self.request_bytes + self.inputs.python_bytes,
            Pool::Gpu(_) => 0,
        };
        self.claims.iter().map(|claim| claim.bytes_in(pool)).fold(own, usize::saturating_add)
    }

    fn spare(&self, pool: Pool) -> usize {
        self.capacity(pool).saturating_sub(self.taken(pool))
    }

    pub fn into_plan(mut self) -> JointPlan {
        self.claims.sort_by_key(|claim| claim.model);
        let total = |name: &str, pool| Total {
            name: name.into(),
            capacity_bytes: self.capacity(pool),
            planned_bytes: self.taken(pool),
        };
        let gpus = self.inputs.machine.gpus.iter().enumerate();
        JointPlan {
            fits: self.fits(),
            host: total("host", Pool::Host),
            devices: gpus.map(|(index, gpu)| total(&gpu.name, Pool::Gpu(index))).collect(),
            request_bytes: self.request_bytes,
            python_bytes: self.inputs.python_bytes,
            models: self.claims.iter().map(|claim| self.share(claim)).collect(),
            notes: Vec::new(),
            fixes: Vec::new(),
        }
    }

    /// The plan is shown against the whole machine, since what a model was offered means nothing
    /// to its user.
    fn share(&self, claim: &Claim) -> Share {
        let member = &self.inputs.models[claim.model];
        let mut plan = claim.plan.clone();
        plan.fits = self.fits();
        for (pool, memory) in claim.pools().zip(plan.devices.iter_mut().chain([&mut plan.host])) {
            memory.capacity_bytes = self.capacity(pool);
        }
        if member.inputs.requested.quantize == Quantize::IfNeeded
            && plan.precision.quantization.is_some()
        {
            let note = "the weights are quantized, since the models do not fit as they are";
            plan.notes.insert(0, note.into());
        }
        let offered = claim.inputs.machine.gpus.clone();
        Share { name: member.name.into(), gpus: claim.gpus.clone(), plan, offered }
    }
}

fn parameters(member: &Member) -> usize {
    member.inputs.spec.program.tensors().map(|tensor| tensor.elements()).sum()
}
