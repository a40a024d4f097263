//! One model on every instance type.

use anyhow::Result;
use engine::{Float, Quantization, Quantize};
use plan::{Bytes, Fix, Instance, Machine, Plan, PlanInputs, size_flag};
use serde_json::{Value, json};

use super::{Planner, UNPROVEN, print};
use crate::failure::DoesNotFit;

const SUGGESTED_INSTANCES: usize = 3;
const PRICES: &str = "prices are indicative: on demand in us-east-1, from second-hand sources; \
                      those marked * have probably fallen";
const SPEEDS: &str = "speed is an estimate, not a measurement: the ceiling on one request's \
                      decoding that the GPUs' memory bandwidth sets";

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
        let gpus = whole.among(&instance.machine.gpus, instance.name).ok()?;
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
            flags.extend(["--gpu-memory".into(), size_flag(gpu.memory.bytes)]);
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

pub fn show(planner: &Planner, as_json: bool) -> Result<()> {
    let offers: Vec<_> =
        Instance::all().iter().map(|instance| (instance, offer(planner, instance))).collect();
    // What no instance can do is a mistake in the settings.
    if offers.iter().all(|(_, offer)| offer.is_err()) {
        return offers.into_iter().try_for_each(|(_, offer)| offer.map(drop));
    }
    let notes = [PRICES, SPEEDS, UNPROVEN].map(String::from);
    let notes: Vec<_> = notes.into_iter().chain(planner.python_note()).collect();
    if as_json {
        let instances: Vec<_> = offers.iter().map(|(it, offer)| entry(it, offer)).collect();
        print(&format!("{:#}\n", json!({"instances": instances, "notes": notes})))?;
    } else {
        let rows = offers.iter().map(|(instance, offer)| row(instance, offer));
        let notes: String = notes.iter().map(|note| format!("Note: {note}.\n")).collect();
        print(&format!("{}\n{notes}", table(rows)))?;
    }
    if offers.iter().any(|(_, offer)| offer.as_ref().is_ok_and(|offer| offer.plan.fits)) {
        return Ok(());
    }
    Err(DoesNotFit("with these settings the model fits no instance type".into()).into())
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
    Ok(planner.ask(planner.machine(instance)?, &planner.on_sagemaker, descend)?)
}

fn gpu_kind(instance: &Instance) -> Option<String> {
    let gpus = &instance.machine.gpus;
    gpus.first().map(|gpu| format!("{} x {}", gpus.len(), gpu.name))
}

fn hardware(instance: &Instance) -> String {
    let Machine { memory, threads, .. } = instance.machine;
    gpu_kind(instance).unwrap_or_else(|| format!("{threads} CPUs, {}", Bytes(memory.bytes)))
}

pub fn describe(instance: &Instance) -> String {
    let about = if instance.price_is_stale { "probably under" } else { "about" };
    let price = instance.usd_per_hour.map(|price| format!(", {about} ${price:.2} an hour"));
    format!("{} ({}{})", instance.name, hardware(instance), price.unwrap_or_default())
}

pub fn facts(instance: &Instance) -> Value {
    json!({
        "name": instance.name,
        "hardware": hardware(instance),
        "indicative_usd_per_hour": instance.usd_per_hour,
        "price_is_stale": instance.price_is_stale,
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

const HEADINGS: [&str; 8] = [
    "Instance",
    "Hardware",
    "$/hour",
    "Precision",
    "Request",
    "In flight",
    "Est. tokens/s",
    "Placement",
];
/// The table's numeric columns, which are aligned right.
const RIGHT_ALIGNED: [usize; 4] = [2, 4, 5, 6];

fn row(instance: &Instance, offer: &Result<Offer>) -> Vec<String> {
    let mark = if instance.price_is_stale { "*" } else { "" };
    let price = instance.usd_per_hour.map_or("-".into(), |price| format!("{mark}{price:.2}"));
    let mut cells = vec![instance.name.to_owned(), hardware(instance), price];
    match offer {
        Ok(Offer { plan, .. }) if plan.fits => {
            let precision = plan.precision;
            let limits = plan.limits;
            let replicas = plan.placement.map_or(1, |placement| placement.replicas);
            cells.extend([
                precision.quantization.map_or(precision.float.to_string(), |to| to.to_string()),
                limits.max_total_tokens.to_string(),
                (replicas * limits.max_batch_total_tokens).to_string(),
                plan.estimated_tokens_per_second.map_or("-".into(), |speed| format!("{speed:.0}")),
                plan.placement.map_or("CPU".into(), |placement| placement.to_string()),
            ]);
        }
        Ok(_) => cells.push("does not fit".into()),
        Err(_) => cells.push("not supported".into()),
    }
    cells
}

fn table(rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = [HEADINGS.map(str::to_owned).to_vec()].into_iter().chain(rows).collect();
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
        rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0)
    });
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            match RIGHT_ALIGNED.contains(&column) {
                true => format!("{cell:>width$}  "),
                false => format!("{cell:width$}  "),
            }
        });
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
