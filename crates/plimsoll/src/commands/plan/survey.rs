//! One model on every instance type.

use anyhow::Result;
use engine::{Float, Quantization, Quantize};
use plan::{Basis, Bytes, Fix, Instance, Machine, Plan, PlanInputs, readable_size, size_flag};
use serde_json::{Value, json};

use super::{Planner, UNPROVEN};
use crate::commands::table::{Table, figure};

const SUGGESTED_INSTANCES: usize = 3;
const SPEEDS: &str = "speed is an estimate, not a measurement, and for one request: how fast its prompt \
                      is read, and the ceiling on its decoding that memory bandwidth sets";

/// What `--instance all` has to say, for each way of showing it.
pub struct Report {
    pub title: Option<String>,
    pub table: Table,
    pub notes: Vec<String>,
    pub json: Value,
    /// The chart: what its capacities count, and a point for each instance type that has one.
    pub capacity: &'static str,
    pub points: Vec<Point>,
    /// Why nothing will do, if that is so.
    pub failure: Option<String>,
}

pub struct Point {
    pub instance: &'static Instance,
    pub capacity: f64,
    /// Whether it is one of the recommendations.
    pub is_chosen: bool,
}

/// The plan for an instance at the finest precision that fits, and the flags that ask for that.
struct Offer {
    plan: Plan,
    flags: Vec<String>,
}

/// The cheapest instances on which the same settings fit, each with different GPUs.
pub fn cheapest(planner: &Planner, with_gpus: bool) -> Vec<Fix> {
    let model_settings = &planner.model_settings;
    let mut kinds = Vec::new();
    let mut whole = model_settings.gpus.clone();
    whole.sizes = None;
    let fix = |instance: &Instance| {
        let mut gpus = whole.among(&instance.machine.gpus, instance.name).ok()?;
        let kind = gpu_kind(instance);
        if kinds.contains(&kind) || (with_gpus && gpus.is_empty()) {
            return None;
        }
        // Sizes that were given would go on limiting it.
        let mut flags = vec!["--instance".to_owned(), instance.name.to_owned()];
        if model_settings.options.memory.is_some() {
            flags.extend(["--memory".into(), size_flag(instance.machine.memory.bytes)]);
        }
        if let (Some(gpu), Some(_)) = (gpus.first(), &model_settings.gpus.sizes) {
            let size = readable_size(gpu.memory.bytes);
            flags.extend(["--gpu-memory".into(), size_flag(size)]);
            gpus.iter_mut().for_each(|gpu| gpu.memory = gpu.memory.set(size));
        }
        let threads = model_settings.options.threads.unwrap_or(instance.machine.threads);
        let machine = Machine { gpus, threads, ..instance.machine };
        let plan = planner.ask(machine, &planner.on_sagemaker, |it| it.plan_without_fixes());
        plan.ok().filter(|plan| plan.fits)?;
        kinds.push(kind);
        Some(Fix { summary: format!("use {}", describe(instance)), flags })
    };
    Instance::all().iter().filter_map(fix).take(SUGGESTED_INSTANCES).collect()
}

pub fn report(planner: &Planner) -> Result<Report> {
    let mut offers: Vec<_> =
        Instance::all().iter().map(|instance| (instance, offer(planner, instance))).collect();
    // What no instance can do is a mistake in the settings.
    if offers.iter().all(|(_, offer)| offer.is_err()) {
        offers.remove(0).1?;
    }
    let fitting = || {
        offers
            .iter()
            .filter_map(|(it, offer)| Some((*it, offer.as_ref().ok().filter(|it| it.plan.fits)?)))
    };
    let notes = [prices(), SPEEDS.into(), UNPROVEN.into()];
    let rows = offers.iter().map(|(instance, offer)| row(instance, offer)).collect();
    // A lower precision holds more, so only the finest that fits anywhere is drawn.
    let finest = fitting().map(|(_, offer)| offer.plan.precision.quantization).min();
    let alike = fitting().filter(|(_, offer)| Some(offer.plan.precision.quantization) == finest);
    let point = |(instance, offer): (_, &Offer)| Point {
        instance,
        capacity: offer.plan.tokens_in_flight() as f64,
        is_chosen: false,
    };
    Ok(Report {
        title: None,
        table: Table { headings: HEADINGS.into(), rows },
        notes: notes.into_iter().chain(planner.python_note()).collect(),
        json: json!({"instances": Vec::from_iter(offers.iter().map(|(it, offer)| entry(it, offer)))}),
        capacity: "Tokens in flight",
        points: alike.map(point).collect(),
        failure: finest
            .is_none()
            .then(|| "with these settings the model fits no instance type".into()),
    })
}

impl Report {
    pub fn text(&self) -> String {
        let title = self.title.as_ref().map_or(String::new(), |title| format!("{title}:\n"));
        let notes: String = self.notes.iter().map(|note| format!("Note: {note}.\n")).collect();
        format!("{title}{}\n{notes}", self.table.text())
    }

    pub fn json(&self) -> Value {
        let mut json = self.json.clone();
        json["notes"] = json!(self.notes);
        json
    }

    pub fn page(&self, model: &str) -> String {
        let point = |&Point { instance, capacity, is_chosen }: &Point| {
            Some(server::CostPoint {
                name: instance.name,
                hardware: hardware(instance),
                has_gpus: !instance.machine.gpus.is_empty(),
                usd_per_hour: instance.usd_per_hour(1)?,
                price_basis: json!(instance.price?.basis),
                capacity,
                is_chosen,
            })
        };
        let Self { title, capacity, notes, .. } = self;
        let text = json!({"model": model, "title": title, "capacity": capacity, "notes": notes, "table": self.table.json()});
        server::cost_picture(text, &Vec::from_iter(self.points.iter().filter_map(point)))
    }
}

fn offer(planner: &Planner, instance: &Instance) -> Result<Offer> {
    let descend = |inputs: PlanInputs| {
        let mut offer = Offer { plan: inputs.plan_without_fixes()?, flags: Vec::new() };
        if !matches!(inputs.requested.quantize, Quantize::Never | Quantize::Already) {
            return Ok(offer);
        }
        let mut steps = Vec::new();
        if inputs.requested.dtype.is_none() && offer.plan.precision.float == Float::Float32 {
            steps.push((Some(Float::Bfloat16), Quantize::Never, "--dtype bfloat16".to_owned()));
        }
        for to in [Quantization::Int8, Quantization::Int4] {
            steps.push((inputs.requested.dtype, Quantize::To(to), format!("--quantize {to}")));
        }
        for (dtype, quantize, flags) in steps {
            if !offer.plan.fits {
                let mut coarser = inputs.clone();
                (coarser.requested.dtype, coarser.requested.quantize) = (dtype, quantize);
                let flags = flags.split(' ').map(str::to_owned).collect();
                offer = Offer { plan: coarser.plan_without_fixes()?, flags };
            }
        }
        Ok::<_, engine::Error>(offer)
    };
    let machine = planner.machine(instance)?;
    let rates = planner.rates(Some(instance), &machine);
    let mut offer = planner.ask(machine, &planner.on_sagemaker, descend)?;
    rates.inspect(|rates| offer.plan.estimate(rates));
    Ok(offer)
}

fn gpu_kind(instance: &Instance) -> Option<String> {
    let gpus = &instance.machine.gpus;
    gpus.first().map(|gpu| format!("{} x {}", gpus.len(), gpu.name))
}

/// The name of its GPUs, or else of its processor.
pub fn kind(instance: &Instance) -> &str {
    let processor = instance.processor.map_or("", |it| it.name);
    instance.machine.gpus.first().map_or(processor, |gpu| &gpu.name)
}

pub fn hardware(instance: &Instance) -> String {
    let Machine { memory, threads, .. } = instance.machine;
    let cpus = || format!("{threads} x {}, {}", kind(instance), Bytes(memory.bytes));
    gpu_kind(instance).unwrap_or_else(cpus)
}

pub fn describe(instance: &Instance) -> String {
    let price = instance.usd_per_hour(1).map(|price| format!(", about ${price:.2} an hour"));
    format!("{} ({}{})", instance.name, hardware(instance), price.unwrap_or_default())
}

pub fn describe_several(instance: &Instance, count: usize) -> String {
    let price = instance.usd_per_hour(count).map(|price| format!(", about ${price:.2} an hour"));
    format!("{count} x {}{}", instance.name, price.unwrap_or_default())
}

/// A table's cell for the price of `count` instances.
pub fn price(instance: &Instance, count: usize) -> String {
    let mark = if instance.price.is_some_and(|it| it.basis == Basis::Quoted) { "" } else { "*" };
    instance.usd_per_hour(count).map_or("-".into(), |price| format!("{mark}{price:.2}"))
}

pub fn prices() -> String {
    format!(
        "prices are indicative: {}; those marked * are worked out from EC2's, or old",
        plan::PRICES
    )
}

pub fn precision(plan: &Plan) -> String {
    plan.precision.quantization.map_or(plan.precision.float.to_string(), |to| to.to_string())
}

pub fn facts(instance: &Instance) -> Value {
    let basis = instance.price.map(|it| it.basis);
    json!({
        "name": instance.name,
        "hardware": hardware(instance),
        "indicative_usd_per_hour": instance.usd_per_hour(1),
        "price_basis": basis,
        "price_is_stale": basis == Some(Basis::Stale),
        "batch_transform": instance.batch_transform,
    })
}

fn entry(instance: &Instance, offer: &Result<Offer>) -> Value {
    let mut entry = match offer {
        Ok(Offer { plan, flags }) => {
            let mut entry = json!(plan);
            entry["flags"] = json!(flags);
            entry
        }
        Err(error) => json!({"fits": false, "notes": [error.to_string()]}),
    };
    entry["instance"] = facts(instance);
    entry
}

const HEADINGS: [&str; 9] = [
    "Instance",
    "Hardware",
    ">$/hour",
    "Precision",
    ">Request",
    ">In flight",
    ">Est. prompt/s",
    ">Est. tokens/s",
    "Placement",
];

fn row(instance: &Instance, offer: &Result<Offer>) -> Vec<String> {
    let mut cells = vec![instance.name.to_owned(), hardware(instance), price(instance, 1)];
    match offer {
        Ok(Offer { plan, .. }) if plan.fits => cells.extend([
            precision(plan),
            plan.limits.max_total_tokens.to_string(),
            plan.tokens_in_flight().to_string(),
            plan.estimated_prompt_tokens_per_second.map_or("-".into(), figure),
            plan.estimated_tokens_per_second.map_or("-".into(), figure),
            plan.placement.map_or("CPU".into(), |placement| placement.to_string()),
        ]),
        Ok(_) => cells.push("does not fit".into()),
        Err(_) => cells.push("not supported".into()),
    }
    cells
}
