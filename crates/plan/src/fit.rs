//! Lowers the limits that may be lowered until the plan fits.

use std::ops::RangeInclusive;

use ir::{PAGE_TOKENS, Precision, Quantization};

use crate::limits::USUAL_PREFILL_TOKENS;
use crate::{Conflict, Host, Limits, Memory, Parts, Plan, Quantize, Subject, Wishes, lay_out};

/// A server whose requests must be shorter than this is no use, unless it was asked for.
const LEAST_TOTAL_TOKENS: usize = 512;

pub fn fit(subject: Subject, wishes: &Wishes, host: Host) -> Result<Plan, Conflict> {
    let wanted = Limits::wanted(subject, wishes)?;
    let at = |quantization| {
        let precision = wishes.precision(subject.float, quantization);
        Fitter { subject, wishes, host, precision }.fit(wanted)
    };
    Ok(match wishes.quantize {
        Quantize::Never => at(None),
        Quantize::To(quantization) => at(Some(quantization)),
        Quantize::IfNeeded => Some(at(None)).filter(|plan| plan.fits).unwrap_or_else(|| {
            let mut plan = at(Some(Quantization::Int8));
            plan.notes
                .insert(0, "the weights are quantized, since they do not fit as they are".into());
            plan
        }),
    })
}

struct Fitter<'a> {
    subject: Subject<'a>,
    wishes: &'a Wishes,
    host: Host<'a>,
    precision: Precision,
}

impl Fitter<'_> {
    /// Starts from the least of everything. Then raises the length of a request, the cache and
    /// the step, in that order, each as far as the memory allows.
    fn fit(&self, wanted: Limits) -> Plan {
        let Self { subject, wishes, .. } = *self;
        let least_prefill = wanted.max_batch_prefill_tokens.min(USUAL_PREFILL_TOKENS);
        let least_total = wishes.max_total_tokens.unwrap_or_else(|| {
            let after_input = wishes.max_input_tokens.map_or(0, |input| input + 1);
            LEAST_TOTAL_TOKENS.max(after_input)
        });
        let limits = Limits { max_batch_prefill_tokens: least_prefill, ..wanted };
        let totals = least_total.min(wanted.max_total_tokens)..=wanted.max_total_tokens;
        let limits = self.raise(totals, |total| limits.with_total(subject, wishes, total));
        let budgets = limits.max_batch_total_tokens..=wanted.max_batch_total_tokens;
        let limits =
            self.raise(budgets, |tokens| Limits { max_batch_total_tokens: tokens, ..limits });
        let prefills = least_prefill..=wanted.max_batch_prefill_tokens;
        let limits =
            self.raise(prefills, |rows| Limits { max_batch_prefill_tokens: rows, ..limits });
        let mut plan = self.plan(limits);
        if plan.fits {
            plan.notes = notes(wishes, &wanted, &limits);
        }
        plan
    }

    /// The limits for the highest value that fits, in whole pages from the top, else the lowest.
    fn raise(&self, values: RangeInclusive<usize>, limits: impl Fn(usize) -> Limits) -> Limits {
        let (lowest, highest) = values.into_inner();
        let value = |cuts: usize| highest.saturating_sub(cuts * PAGE_TOKENS).max(lowest);
        let (mut too_few, mut enough) = (0, (highest - lowest).div_ceil(PAGE_TOKENS));
        if self.plan(limits(highest)).fits {
            enough = 0;
        }
        while too_few + 1 < enough {
            let cuts = too_few.midpoint(enough);
            *if self.plan(limits(value(cuts))).fits { &mut enough } else { &mut too_few } = cuts;
        }
        limits(value(enough))
    }

    fn plan(&self, limits: Limits) -> Plan {
        let sizes = (self.host.sizes)(self.precision);
        let bounds = limits.bounds(self.subject, self.wishes);
        let layout = lay_out(self.subject.program, &bounds.capacity, &*sizes);
        let parts = Parts::new(self.subject, &limits, &bounds, &layout, &*sizes);
        let host = Memory::new("host", self.host.memory, parts);
        let (devices, notes, fixes) = Default::default();
        let precision = self.precision;
        Plan { fits: host.fits(), precision, host, devices, limits, notes, fixes, bounds, layout }
    }
}

fn notes(wishes: &Wishes, wanted: &Limits, limits: &Limits) -> Vec<String> {
    let values = |limits: &Limits| {
        [
            ("--max-input-tokens", limits.max_input_tokens, wishes.max_input_tokens),
            ("--max-total-tokens", limits.max_total_tokens, wishes.max_total_tokens),
            (
                "--max-batch-total-tokens",
                limits.max_batch_total_tokens,
                wishes.max_batch_total_tokens,
            ),
            ("--max-batch-prefill-tokens", limits.max_batch_prefill_tokens, None),
        ]
    };
    let lowered = values(limits).into_iter().zip(values(wanted));
    let notes = lowered.filter_map(|((flag, value, asked), (_, wanted, _))| match asked {
        _ if value < wanted => {
            Some(format!("{flag} is lowered from {wanted} to {value}, to fit the memory"))
        }
        Some(asked) if value < asked => {
            Some(format!("{flag} is lowered from {asked} to {value}, as no more can be used"))
        }
        _ => None,
    });
    notes.collect()
}
