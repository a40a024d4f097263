//! Finds the highest limits that fit, for one precision and placement.

use std::ops::RangeInclusive;
use std::sync::Arc;

use cpu::CpuSizes;
use cuda::CudaSizes;
use ir::{PAGE_TOKENS, Precision, Shards, Sizes};

use crate::draft::DraftFitter;
use crate::layout::Footprint;
use crate::limits::USUAL_PREFILL_TOKENS;
use crate::memory::{self, Memory};
use crate::{Limits, Placement, Plan, PlanInputs, allowance, notes};

/// The lowest `max_total_tokens` that a plan falls back to. A lower one is of no use unless the
/// user asked for it.
const LEAST_TOTAL_TOKENS: usize = 512;
/// The same for `max_batch_size`, which costs much memory only with recurrent layers.
const LEAST_BATCH_SIZE: usize = 8;

pub(crate) struct Fitter<'a> {
    inputs: &'a PlanInputs<'a>,
    precision: Precision,
    placement: Placement,
    shards: Arc<Shards>,
    sizes: Box<dyn Sizes>,
    footprints: Vec<Footprint>,
    draft: Option<DraftFitter>,
}

/// Sets one limit to a value.
type Setter<'a> = &'a dyn Fn(Limits, usize) -> Limits;

impl<'a> Fitter<'a> {
    /// Returns `None` if the model cannot be sharded as `placement` says.
    pub fn new(
        inputs: &'a PlanInputs<'a>,
        precision: Precision,
        placement: Placement,
    ) -> Option<Self> {
        let shards = Arc::new(placement.shard(inputs.spec.program, &inputs.machine.gpus)?);
        let sizes = |peers| -> Box<dyn Sizes> {
            if inputs.on_gpu() {
                Box::new(CudaSizes { precision, peers })
            } else {
                Box::new(CpuSizes { precision, threads: inputs.machine.threads })
            }
        };
        let draft = inputs.spec.draft.map(|spec| DraftFitter::new(spec, sizes(1)));
        let sizes = sizes(shards.peers());
        let footprints = Footprint::of_each(&shards, &*sizes);
        Some(Self { inputs, precision, placement, shards, sizes, footprints, draft })
    }

    pub fn fit(&self, wanted: Limits) -> Plan {
        let limits = self.climb(wanted).unwrap_or_else(|highest| highest);
        let mut plan = self.plan(limits);
        let gpus = &self.inputs.machine.gpus;
        plan.estimated_tokens_per_second = plan.ceiling(|shard| gpus.get(shard)?.bandwidth);
        if plan.fits {
            plan.notes = notes::of(self.inputs, &wanted, &plan);
        }
        plan
    }

    /// Starts with every limit at its lowest, and raises them one after another towards `wanted`.
    /// At the first that memory cuts short it stops, and returns the limits so far as `Err`. So
    /// more memory never lowers a limit.
    fn climb(&self, wanted: Limits) -> Result<Limits, Limits> {
        let PlanInputs { spec, requested, edge, .. } = self.inputs;
        let with_edge = |limits: Limits, bodies: usize| {
            let tokenizing = (edge.tokenizing)(&limits);
            // What building the tokenizer takes is planned in any case, so requests may use it.
            let free = allowance::building(*spec).min(edge.wanted + tokenizing);
            let edge_bytes = requested.edge_bytes.unwrap_or(free.max(bodies + tokenizing));
            Limits { edge_bytes, ..limits }
        };
        let total: Setter =
            &|limits, total| with_edge(limits.with_total(*spec, requested, total), edge.least);
        let cache: Setter = &|limits, tokens| Limits { max_batch_total_tokens: tokens, ..limits };
        let prefill: Setter = &|limits, rows| Limits { max_batch_prefill_tokens: rows, ..limits };
        let batch: Setter = &|limits, size| Limits { max_batch_size: size, ..limits };
        let quick: Setter = &|limits, count| Limits { has_quick_helper: count > 0, ..limits };

        let least_prefill = wanted.max_batch_prefill_tokens.min(USUAL_PREFILL_TOKENS);
        let least_total = requested.max_total_tokens.unwrap_or_else(|| {
            let after_input = requested.max_input_tokens.map_or(0, |input| input + 1);
            LEAST_TOTAL_TOKENS.max(after_input)
        });
        let totals = least_total.min(wanted.max_total_tokens)..=wanted.max_total_tokens;
        let is_costly = spec.program.is_recurrent() && requested.max_batch_size.is_none();
        let least_batch = if is_costly { LEAST_BATCH_SIZE } else { wanted.max_batch_size };
        let least = batch(quick(prefill(wanted, least_prefill), 0), least_batch);
        let limits = self.raise(least, totals, total)?;
        let usual_cache = wanted.max_batch_total_tokens;
        // The cache that a longer request would have had stays, or a lower limit would cost capacity.
        let one_request = limits.max_batch_total_tokens;
        let lost = (spec.usual_total(None) + spec.beam_tokens).saturating_sub(one_request);
        let pages =
            lost.div_ceil(PAGE_TOKENS).min(usual_cache.saturating_sub(one_request) / PAGE_TOKENS);
        let limits = self.raise(limits, one_request..=one_request + pages * PAGE_TOKENS, cache)?;
        let limits = self.raise(limits, edge.least..=edge.wanted.max(edge.least), &with_edge)?;
        let limits = self.raise(limits, 0..=wanted.has_quick_helper.into(), quick)?;
        let limits = self.raise(limits, limits.max_batch_total_tokens..=usual_cache, cache)?;
        let limits =
            self.raise(limits, least_prefill..=wanted.max_batch_prefill_tokens, prefill)?;
        let limits = self.raise(limits, least_batch..=wanted.max_batch_size, batch)?;
        if self.inputs.on_gpu() && requested.max_batch_total_tokens.is_none() {
            // Nothing else can use the card, so the cache takes the rest.
            return self.raise(limits, usual_cache..=wanted.usable_cache(*spec), cache);
        }
        Ok(limits)
    }

    /// Sets one limit to the highest of `values`. If that does not fit, returns `Err` with the
    /// highest value that does, or with the lowest if none does.
    fn raise(
        &self,
        limits: Limits,
        values: RangeInclusive<usize>,
        set: Setter,
    ) -> Result<Limits, Limits> {
        let (lowest, highest) = values.into_inner();
        // A binary search for how many whole pages to cut from the highest value.
        let cut = |cuts: usize| set(limits, highest.saturating_sub(cuts * PAGE_TOKENS).max(lowest));
        let fits = |cuts| self.plan(cut(cuts)).fits;
        let (mut too_few, mut enough) = (0, highest.saturating_sub(lowest).div_ceil(PAGE_TOKENS));
        if fits(0) {
            return Ok(cut(0));
        } else if !fits(enough) {
            return Err(cut(enough));
        }
        while too_few + 1 < enough {
            let cuts = too_few.midpoint(enough);
            *if fits(cuts) { &mut enough } else { &mut too_few } = cuts;
        }
        Err(cut(enough))
    }

    pub fn plan(&self, limits: Limits) -> Plan {
        let Self { inputs, precision, placement, .. } = *self;
        let bounds = limits.bounds(inputs);
        let lay_out = |(program, footprint): (_, &Footprint)| {
            footprint.lay_out(&bounds.capacity, self.sizes.scratch(program, &bounds.capacity))
        };
        let layouts: Vec<_> =
            self.shards.programs.iter().zip(&self.footprints).map(lay_out).collect();
        let backend = self.sizes.host(&bounds.capacity);
        let draft = self.draft.as_ref().map(|draft| draft.plan(&bounds.capacity));
        let host =
            memory::host(inputs, placement, &limits, &bounds, &layouts[0], backend, draft.as_ref());
        let devices =
            memory::devices(inputs, placement, self.shards.peers(), &layouts, draft.as_ref());
        Plan {
            fits: host.fits() && devices.iter().all(Memory::fits),
            precision,
            placement: inputs.on_gpu().then_some(placement),
            host,
            devices,
            limits,
            estimated_tokens_per_second: None,
            estimated_prompt_tokens_per_second: None,
            notes: Vec::new(),
            fixes: Vec::new(),
            bounds,
            shards: Arc::clone(&self.shards),
            layouts,
            draft,
        }
    }
}
