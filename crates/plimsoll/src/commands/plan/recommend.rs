//! A workload on every type of instance: the cheapest fleets that serve it.

use plan::{Demand, Instance, MOST_USERS_EACH, Sizer, Workload};

use super::advisor::{Advisor, Offer, Variant};
use super::survey::{self, Point, Report};
use super::{UNPROVEN, workload};
use crate::commands::table::{Table, figure};

/// SageMaker's limit on a request that is not streamed.
const REQUEST_SECONDS: f64 = 60.0;
const ESTIMATES: &str =
    "speeds are estimates, with no prompt's prefix reused; docs/estimates.md gives their error";

/// Replaces a survey's table and chart with those for the workload.
pub fn add_to(report: &mut Report, advisor: &Advisor, has_page: bool) {
    let workload = advisor.workload;
    let mut variants = advisor.allowed();
    let mut offers = advisor.recommend(variants);
    let mut notes = Vec::new();
    for lower in advisor.lower().chunks(1) {
        let flags = lower[0].flags.join(" ");
        let others = advisor.recommend(lower);
        let Some(other) = others.first() else { continue };
        match (offers.first(), other.instance) {
            (None, _) => {
                notes.push(format!("nothing serves this at the precision asked for, so every row has a lower one: {flags}"));
                (offers, variants) = (others, lower);
            }
            (Some(first), Some(instance)) if other.cost() < first.cost() => {
                let fleet = survey::describe_several(instance, other.fleet.count);
                let job = other.dollars().map_or(String::new(), |it| format!(", ${it:.2} in all"));
                notes.push(format!(
                    "at a lower precision, with {flags}, the cheapest is {fleet}{job}"
                ));
            }
            _ => {}
        }
        break;
    }
    notes.push(match workload.demand {
        Demand::Users { least_speed, .. } => {
            format!("every user gets an estimated {least_speed} tokens a second or more; --min-speed sets that")
        }
        Demand::Records { hours, .. } if advisor.count().is_none() => format!(
            "these are the types that batch transform offers, and as few instances as end the job in \
             {hours} hours; --hours or --count sets that"
        ),
        Demand::Records { .. } => "these are the types that batch transform offers".into(),
    });
    let lack = Instance::all().iter().find_map(|it| advisor.lack_of_disk(it));
    notes.extend(lack.map(|it| format!("types with no disk of their own are left out: {it}")));
    notes.extend(caveats(workload, &offers));
    if offers.iter().any(|offer| offer.fleet.plan.placement.is_some()) {
        notes.push(UNPROVEN.into());
    }
    report.notes =
        notes.into_iter().chain([survey::prices()]).chain(advisor.planner.python_note()).collect();
    report.title = Some(format!("{}, cheapest first", workload::describe(workload)));
    report.json["recommendations"] = offers.iter().map(Offer::json).collect();
    report.table = table(workload, &offers);
    report.failure = offers.is_empty().then(|| {
        let (limit, fix) = match workload.demand {
            Demand::Users { .. } => (String::new(), "lower --users, --context or --min-speed"),
            Demand::Records { hours, .. } if hours.is_finite() => {
                let count = advisor.count().unwrap_or(workload::most_instances(workload));
                let limit = format!(" in {hours} hours on up to {count} instances");
                (limit, "raise --hours, or lower --records, --input-tokens or --output-tokens")
            }
            Demand::Records { .. } => (String::new(), "lower --input-tokens or --output-tokens"),
        };
        format!(
            "no instance type with a known price serves {}{limit}; {fix}",
            workload::describe(workload)
        )
    });
    if has_page {
        (report.capacity, report.points) = chart(advisor, variants, &offers);
    }
}

/// What whoever rents one of these should know.
pub fn caveats(workload: Workload, offers: &[Offer]) -> Vec<String> {
    let is_job = matches!(workload.demand, Demand::Records { .. });
    let rented = || offers.iter().filter_map(|offer| Some((offer.instance?, &offer.fleet)));
    let is_slow = |speed: plan::Speed| speed.request_seconds > REQUEST_SECONDS;
    let caveats = [
        (offers.iter().any(|offer| offer.fleet.speed.is_some()), ESTIMATES),
        (
            is_job && rented().next().is_some(),
            "a job's hours leave out the minutes that each instance takes to start",
        ),
        (
            is_job && rented().any(|(_, fleet)| fleet.count > 1),
            "a transform job needs a file of input for each instance",
        ),
        (
            is_job && rented().any(|(instance, _)| !instance.batch_transform),
            "batch transform does not offer this type, so the job needs an endpoint and `plimsoll batch`",
        ),
        (
            !is_job && rented().any(|(_, fleet)| fleet.speed.is_some_and(is_slow)),
            "a request may take longer than the 60 s that SageMaker allows unless it is streamed",
        ),
        (
            rented().any(|(instance, _)| instance.processor.is_some_and(|it| it.is_arm())),
            "Graviton needs an image for arm64, whose kernels have run only under emulation",
        ),
    ];
    caveats.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
}

fn table(workload: Workload, offers: &[Offer]) -> Table {
    let own: &[_] = match workload.demand {
        Demand::Users { .. } => &[">For each", ">$/hour"],
        Demand::Records { .. } => &[">$/hour", ">Hours", ">Dollars"],
    };
    let row = |offer: &Offer| {
        let fleet = &offer.fleet;
        let instance = offer.instance?;
        let speed = fleet.speed?;
        let price = survey::price(instance, fleet.count);
        let mut cells = vec![
            instance.name.to_owned(),
            survey::hardware(instance),
            fleet.count.to_string(),
            survey::precision(&fleet.plan),
            figure(fleet.tokens_per_second()?),
        ];
        cells.extend(match offer.hours.zip(offer.dollars()) {
            Some((hours, dollars)) => vec![price, format!("{hours:.2}"), format!("{dollars:.2}")],
            None => vec![figure(speed.tokens_per_second / fleet.at_once as f64), price],
        });
        cells.push(fleet.flags.join(" "));
        Some(cells)
    };
    let first = ["Instance", "Hardware", ">Count", "Precision", ">Est. tokens/s"];
    Table {
        headings: [&first, own, &["Flags"]].concat(),
        rows: offers.iter().filter_map(row).collect(),
    }
}

/// What one instance of each type can take of such a workload, and the name of that measure.
fn chart(advisor: &Advisor, variants: &[Variant], offers: &[Offer]) -> (&'static str, Vec<Point>) {
    let is_job = matches!(advisor.workload.demand, Demand::Records { .. });
    let capacity = |sizer: &Sizer| match is_job {
        true => Some(3600.0 * sizer.fleet(1).ok()?.speed?.requests_per_second),
        false => Some(sizer.most_users(1..=MOST_USERS_EACH)? as f64),
    };
    let point = |instance: &'static Instance| {
        instance.price?;
        let capacity =
            variants.iter().find_map(|&it| advisor.size(Some(instance), it, capacity).ok()?)?;
        let is_chosen =
            offers.iter().any(|offer| offer.instance.is_some_and(|it| it.name == instance.name));
        Some(Point { instance, capacity, is_chosen })
    };
    let measure = if is_job { "Records an hour, estimated" } else { "Users at once, estimated" };
    (measure, advisor.candidates().filter_map(point).collect())
}
