//! Sizes instances, or this machine, for a workload.

use anyhow::Result;
use deploy::Host;
use engine::{Quantization, Quantize};
use plan::{Demand, Fleet, Instance, RequestMemory, Requested, Sizer, Workload};
use serde_json::{Value, json};

use super::{Planner, survey, workload};
use crate::commands::deploy::{beyond_job_volume, model_bytes};
use crate::commands::{Invocation, serve};
use crate::settings::{Group, Settings};

/// SageMaker's limit on the records that it sends to a job's instance at once.
const TRANSFORM_LIMIT: usize = 100;
const RECOMMENDATIONS: usize = 6;
/// The settings outside the hardware's and the limits' groups that a plan depends on, through the
/// memory for request handling and for helpers.
const REQUEST_SETTINGS: &[&str] = &[
    "payload_limit",
    "max_queued_requests",
    "max_connections",
    "validation_workers",
    "disable_grammar_support",
    "helper_memory",
    "max_image_pixels",
    "max_audio_seconds",
];

pub struct Advisor<'a> {
    pub planner: &'a Planner,
    pub invocation: &'a Invocation,
    pub workload: Workload,
    /// The size of the model's files, if the workload is a job.
    pub job_bytes: Option<u64>,
}

/// A precision other than the one in the settings, with the flags that ask for it.
#[derive(Clone, Copy)]
pub struct Variant {
    pub flags: &'static [&'static str],
    apply: fn(&mut Requested),
}

impl Variant {
    const AS_ASKED: Self = Self { flags: &[], apply: |_| {} };
    const UNQUANTIZED: Self =
        Self { flags: &["--quantize", "none"], apply: |it| it.quantize = Quantize::Never };
    const INT8: Self = Self {
        flags: &["--quantize", "int8"],
        apply: |it| it.quantize = Quantize::To(Quantization::Int8),
    };
    const INT4: Self = Self {
        flags: &["--quantize", "int4"],
        apply: |it| it.quantize = Quantize::To(Quantization::Int4),
    };
    pub const FP8_CACHE: Self =
        Self { flags: &["--kv-cache-dtype", "fp8"], apply: |it| it.cache = Some(ir::Fp8::E4m3) };
}

/// A fleet of one instance type, or of this machine. Its flags need no others beside them.
pub struct Offer {
    pub instance: Option<&'static Instance>,
    pub fleet: Fleet,
    pub hours: Option<f64>,
}

impl Offer {
    pub fn dollars_per_hour(&self) -> Option<f64> {
        self.instance?.usd_per_hour(self.fleet.count)
    }

    pub fn dollars(&self) -> Option<f64> {
        Some(self.hours? * self.dollars_per_hour()?)
    }

    /// What a job costs, or an endpoint's hour.
    pub fn cost(&self) -> f64 {
        self.dollars().or(self.dollars_per_hour()).unwrap_or(f64::INFINITY)
    }

    pub fn json(&self) -> Value {
        let Fleet { count, flags, plan, at_once, room, speed, .. } = &self.fleet;
        let mut json = json!({
            "instance": self.instance.map(|it| it.name),
            "count": count,
            "flags": flags,
            "dollars_per_hour": self.dollars_per_hour(),
            "estimated_tokens_per_second": self.fleet.tokens_per_second(),
            "estimated_prompt_tokens_per_second": self.fleet.prompt_tokens_per_second(),
            "estimated_request_seconds": speed.map(|it| it.request_seconds),
            "requests_at_once": at_once,
            "room": room,
            "precision": plan.precision,
            "placement": plan.placement,
            "limits": plan.limits,
        });
        if let Some(hours) = self.hours {
            json["hours"] = hours.into();
            json["dollars"] = self.dollars().into();
        }
        json
    }
}

impl<'a> Advisor<'a> {
    /// `None` if the flags describe no workload.
    pub fn new(planner: &'a Planner, invocation: &'a Invocation) -> Result<Option<Self>> {
        if !invocation.matches.contains_id("workload") {
            return Ok(None);
        }
        let beams = planner.beams()?;
        let machine = Instance::all()[0].machine.clone();
        let read = planner
            .ask(machine, &planner.here, |it| workload::read(&invocation.matches, &it, beams));
        let Some(workload) = read? else { return Ok(None) };
        let is_job = matches!(workload.demand, Demand::Records { .. });
        let job_bytes = is_job.then(|| model_bytes(&planner.repository, &planner.model_settings));
        Ok(Some(Self { planner, invocation, workload, job_bytes: job_bytes.transpose()? }))
    }

    /// Why `deploy` would refuse the job on this type, which has no disk but the job's volume.
    pub fn lack_of_disk(&self, instance: &Instance) -> Option<String> {
        let needs_volume = instance.batch_transform && !Host::of(instance.name).has_own_disk();
        self.job_bytes.filter(|_| needs_volume).and_then(beyond_job_volume)
    }

    /// The types on which `deploy` would run the workload.
    pub fn candidates(&self) -> impl Iterator<Item = &'static Instance> {
        let is_job = matches!(self.workload.demand, Demand::Records { .. });
        let is_offered = move |it: &&Instance| it.batch_transform || !is_job;
        Instance::all().iter().filter(is_offered).filter(|it| self.lack_of_disk(it).is_none())
    }

    /// `--count`, if it is given.
    pub fn count(&self) -> Option<usize> {
        self.invocation.matches.get_one("count").copied()
    }

    /// The precisions that the settings allow, the finest first.
    pub fn allowed(&self) -> &'static [Variant] {
        match self.planner.model_settings.options.requested.quantize {
            Quantize::IfNeeded => &[Variant::UNQUANTIZED, Variant::INT8, Variant::INT4],
            _ => &[Variant::AS_ASKED],
        }
    }

    /// The precisions below those.
    pub fn lower(&self) -> &'static [Variant] {
        match self.planner.model_settings.options.requested.quantize {
            Quantize::Never | Quantize::Already => &[Variant::INT8, Variant::INT4],
            Quantize::To(Quantization::Int8) => &[Variant::INT4],
            Quantize::To(Quantization::Int4) | Quantize::IfNeeded => &[],
        }
    }

    /// The cheapest fleet of each kind of GPU or processor, cheapest first. Each has the first of
    /// `variants` with which its instance type serves the workload.
    pub fn recommend(&self, variants: &[Variant]) -> Vec<Offer> {
        let is_job = matches!(self.workload.demand, Demand::Records { .. });
        let mut best: Vec<(&str, Offer)> = Vec::new();
        for instance in self.candidates() {
            let Some(price) = instance.usd_per_hour(1) else { continue };
            let kind = survey::kind(instance);
            let rival = best.iter().position(|(other, _)| *other == kind);
            let bar = rival.map_or(f64::INFINITY, |at| best[at].1.cost());
            // Prices are rounded, so one large instance counts as a tie with several small ones, and wins it.
            let bar = bar * 1.005;
            let most = workload::most_instances(self.workload);
            let most = if is_job { most } else { most.min((bar / price) as usize) };
            let find = |sizer: &Sizer| match self.count() {
                Some(count) => sizer.fleet(count).ok().filter(|fleet| fleet.serves),
                None => sizer.fewest(most),
            };
            let offer = |&variant| self.offer(Some(instance), variant, |it| Ok(find(it))).ok()?;
            let Some(offer) = variants.iter().filter(|_| most > 0).find_map(offer) else {
                continue;
            };
            match rival {
                None => best.push((kind, offer)),
                Some(at) if offer.cost() <= bar => best[at].1 = offer,
                Some(_) => {}
            }
        }
        best.sort_by(|(_, a), (_, b)| a.cost().total_cmp(&b.cost()));
        best.into_iter().map(|(_, offer)| offer).take(RECOMMENDATIONS).collect()
    }

    /// The fleet that `find` chooses, with all the flags that make its plan.
    pub fn offer(
        &self,
        instance: Option<&'static Instance>,
        variant: Variant,
        find: impl FnOnce(&Sizer) -> Result<Option<Fleet>>,
    ) -> Result<Option<Offer>> {
        let Some(mut fleet) = self.size(instance, variant, find)?? else { return Ok(None) };
        let given = self.invocation.given.as_flags(
            &[Group::Hardware, Group::Limits],
            REQUEST_SETTINGS,
            variant.flags,
        );
        let variant = variant.flags.iter().map(|&flag| flag.to_owned());
        fleet.flags.splice(..0, given.into_iter().chain(variant));
        let hours = fleet.hours(self.workload.demand);
        // Otherwise SageMaker would send a job's instance only a few records at once.
        if hours.is_some() && instance.is_some_and(|it| it.batch_transform) {
            fleet.flags.extend(["--max-concurrent-transforms".into(), fleet.at_once.to_string()]);
        }
        Ok(Some(Offer { instance, fleet, hours }))
    }

    pub fn size<T>(
        &self,
        instance: Option<&Instance>,
        variant: Variant,
        size: impl FnOnce(&Sizer) -> T,
    ) -> Result<T> {
        let (machine, config) = self.planner.target(instance)?;
        let rates = self.planner.rates(instance, &machine);
        let mut workload = self.workload;
        if let Demand::Records { at_once, .. } = &mut workload.demand
            && instance.is_some_and(|it| it.batch_transform)
        {
            *at_once = config.max_concurrent_transforms.unwrap_or(*at_once).min(TRANSFORM_LIMIT);
        }
        Ok(self.planner.ask(machine, config, |mut inputs| {
            (variant.apply)(&mut inputs.requested);
            let edge = inputs.edge;
            let edge_for = move |requests| {
                let given = &self.invocation.given;
                let mut settings = Settings::read(given).ok()?;
                settings.max_concurrent_requests = Some(requests);
                let config = serve::config(&settings, given).ok()?;
                Some(RequestMemory {
                    wanted: config.wanted_bytes(),
                    least: config.least_bytes(),
                    ..edge
                })
            };
            size(&Sizer { inputs, workload, rates, edge_for: &edge_for })
        }))
    }
}
