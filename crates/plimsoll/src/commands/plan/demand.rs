//! A workload on one type of instance, or on this machine: whether it is served, and how fast.

use anyhow::Result;
use plan::{Demand, Fix, Fleet, Instance, Plan, Sizer, Workload};
use serde_json::Value;

use super::advisor::{Advisor, Offer, Variant};
use super::{recommend, survey, workload};
use crate::commands::table::figure;

const SUGGESTED_INSTANCES: usize = 3;

pub struct Verdict {
    /// If the workload is not served, this is the plan that it would need.
    pub plan: Plan,
    pub json: Value,
    /// How the workload is served, or why it is not.
    pub summary: String,
}

pub fn judge(advisor: &Advisor, instance: Option<&'static Instance>) -> Result<Verdict> {
    // An estimate decides the verdict only if the user has named a speed or a deadline.
    let mut lenient = Advisor { ..*advisor };
    let has = |flag| advisor.invocation.matches.contains_id(flag);
    match &mut lenient.workload.demand {
        Demand::Users { least_speed, .. } if !has("min-speed") => *least_speed = 0.0,
        Demand::Records { hours, .. } if !has("hours") => *hours = f64::INFINITY,
        _ => {}
    }
    let find = |sizer: &Sizer| {
        let fleet = sizer.fleet(advisor.count().unwrap_or(1))?;
        let is_late = has("hours") && !fleet.serves && fleet.speed.is_some();
        if !is_late || instance.is_none() || advisor.count().is_some() {
            return Ok(Some(fleet));
        }
        let most = workload::most_instances(advisor.workload);
        Ok(Some(sizer.fewest(most).map_or_else(|| sizer.fleet(most), Ok)?))
    };
    let mut tried = None;
    for &variant in advisor.allowed() {
        if tried.as_ref().is_none_or(|(_, offer): &(_, Offer)| !offer.fleet.serves) {
            tried = lenient.offer(instance, variant, find)?.map(|offer| (variant, offer));
        }
    }
    let (variant, offer) = tried.expect("some precision is allowed");
    let mut plan = offer.fleet.plan.clone();
    let mut summary = summary(advisor.workload, &offer);
    if let Some((instance, lack)) = instance.and_then(|it| Some((it, advisor.lack_of_disk(it)?))) {
        summary = format!("{} has no disk of its own: {lack}", instance.name);
        plan.fits = false;
        plan.fixes = other_instances(advisor, Some(instance));
    } else if offer.fleet.serves {
        plan.notes.extend(recommend::caveats(advisor.workload, std::slice::from_ref(&offer)));
    } else {
        plan = lenient.size(instance, variant, |sizer| sizer.needed(&offer.fleet))?;
        plan.fixes = fixes(&lenient, variant, &offer)?;
        plan.fixes.extend(other_instances(advisor, instance));
    }
    Ok(Verdict { plan, json: offer.json(), summary })
}

fn summary(workload: Workload, offer: &Offer) -> String {
    let Fleet { count, load, at_once, room, speed, serves, flags, .. } = &offer.fleet;
    let place = offer.instance.map_or("this machine".into(), |it| format!("{count} x {}", it.name));
    let head = format!("{} on {place}", workload::describe(workload));
    let each = if *count > 1 { " each" } else { "" };
    let Some(speed) = speed else {
        let lack = if *serves { ", and no estimate of its speed" } else { "" };
        return format!("{head}: room for {room} at once{each}, of {at_once}{lack}");
    };
    let [total, one, prompts, seconds] = [
        load * speed.tokens_per_second,
        speed.tokens_per_second / *at_once as f64,
        load * speed.prompt_tokens_per_second,
        speed.request_seconds,
    ]
    .map(figure);
    if let (false, Some(needed), Demand::Records { hours, .. }) =
        (serves, offer.hours, workload.demand)
    {
        return format!(
            "{head}: an estimated {} hours, and --hours is {hours}",
            rounded_up(needed)
        );
    } else if !serves {
        return format!(
            "{head}: an estimated {one} tokens a second for each, which is under --min-speed"
        );
    }
    let mut lines = vec![
        format!("{head}: {at_once} at once{each}, with room for {room}"),
        format!("Estimate under that load: {total} tokens a second, and {seconds} s for a request"),
        format!("Estimate for prompts alone: {prompts} tokens a second"),
    ];
    let dollars = offer.dollars().map_or(String::new(), |it| format!(", and about ${it:.2}"));
    lines.extend(
        offer.hours.map(|hours| format!("Estimate for the job: {hours:.2} hours{dollars}")),
    );
    let flags = (!flags.is_empty()).then(|| format!("\nFlags for this plan: {}", flags.join(" ")));
    lines.join(".\n") + "." + &flags.unwrap_or_default()
}

/// Hours to two decimals, which as a deadline would be met.
fn rounded_up(hours: f64) -> f64 {
    (hours * 100.0).ceil() / 100.0
}

/// What would serve the workload on the same type of instance. Each is planned before it is offered.
fn fixes(advisor: &Advisor, variant: Variant, offer: &Offer) -> Result<Vec<Fix>> {
    let Offer { instance, fleet: Fleet { count, .. }, .. } = *offer;
    let fix = |summary: String, flag: &str, value: usize| Fix {
        summary,
        flags: vec![flag.into(), value.to_string()],
    };
    let most = workload::most_instances(advisor.workload);
    let mut fixes = Vec::new();
    if let Some(instance) = instance
        && let Some(more) = advisor.size(Some(instance), variant, |it| it.fewest(most))?
    {
        fixes.push(fix(
            format!("use {}", survey::describe_several(instance, more.count)),
            "--count",
            more.count,
        ));
    }
    let has_wide_cache = offer.fleet.plan.precision.cache.is_none();
    for &lower in has_wide_cache.then_some(&Variant::FP8_CACHE).into_iter().chain(advisor.lower()) {
        if advisor.size(instance, lower, |it| it.fleet(count).is_ok_and(|fleet| fleet.serves))? {
            let flags = lower.flags.iter().map(|&flag| flag.to_owned()).collect();
            fixes.push(Fix { summary: "lower the precision".into(), flags });
        }
    }
    if let Demand::Users { count: users, .. } = advisor.workload.demand
        && let Some(each) = advisor.size(instance, variant, |it| it.most_users(1..=users))?
    {
        fixes.push(fix("serve fewer users".into(), "--users", each * count));
    }
    if let Some(hours) = offer.hours.filter(|&it| it < workload::LARGEST_NUMBER) {
        let flags = vec!["--hours".into(), rounded_up(hours).to_string()];
        fixes.push(Fix { summary: "allow more time".into(), flags });
    }
    Ok(fixes)
}

fn other_instances(advisor: &Advisor, own: Option<&Instance>) -> Vec<Fix> {
    let fix = |offer: Offer| {
        let instance = offer.instance.filter(|it| own.is_none_or(|own| own.name != it.name))?;
        let count = offer.fleet.count;
        let flags =
            ["--instance", instance.name, "--count", &count.to_string()].map(String::from).into();
        Some(Fix { summary: format!("use {}", survey::describe_several(instance, count)), flags })
    };
    advisor
        .recommend(advisor.allowed())
        .into_iter()
        .filter_map(fix)
        .take(SUGGESTED_INSTANCES)
        .collect()
}
