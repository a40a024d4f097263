//! How much an endpoint takes on: autoscaling, serverless, and an asynchronous one's large bodies.

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches, value_parser};
use deploy::{Deployment, LiveScaling, Name, Scaling, ServerlessSize, Target};
use plan::{Bytes, Instance, Machine, MemoryBudget, Plan};

use super::arguments::MOST_INSTANCES;
use super::subject::Subject;
use super::variables::Variables;
use crate::settings::{Settings, Usage};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const MOST_SERVERLESS_BYTES: usize = 6 * GIB;
/// What is left to SageMaker's own processes in a serverless container.
const SERVERLESS_MARGIN: usize = 256 * MIB;
const SERVERLESS_THREADS: usize = 4;
const USUAL_SERVERLESS_CONCURRENCY: u32 = 5;
/// Beyond so many requests at once, a CPU only slows them all.
const BUSY_CPU_REQUESTS: usize = 8;
/// SageMaker's limits on a body, for an asynchronous endpoint and for a real-time one.
const ASYNCHRONOUS_BODY_BYTES: usize = GIB;
const USUAL_BODY_BYTES: usize = 25 * MIB;

pub fn flags() -> [Arg; 5] {
    let number = |name: &'static str, least, most: i64, help: &'static str| {
        Arg::new(name)
            .long(name)
            .value_name("N")
            .value_parser(value_parser!(u32).range(least..=most))
            .help(help)
    };
    let least = "The fewest instances; 0 for an asynchronous endpoint only [default: --count; \
                 in an update, as now]";
    let requests = "The open requests for each instance that it aims at [default: from the plan; \
                    in an update, as now]";
    let of_instances = [
        "instance",
        "count",
        "host-image",
        "input",
        "async-output",
        "startup-timeout",
        "download-timeout",
        "max-count",
        "min-count",
        "target-requests",
        "subnet",
        "security-group",
        "network-isolation",
    ];
    let serverless = Arg::new("serverless").long("serverless").action(ArgAction::SetTrue);
    [
        // Autoscaling can be set only once the endpoint is in service.
        number("max-count", 1, MOST_INSTANCES, "Scale up to this many instances")
            .conflicts_with_all(["input", "no-wait"]),
        number("min-count", 0, MOST_INSTANCES, least)
            .requires("max-count")
            .conflicts_with_all(["input", "no-wait"]),
        number("target-requests", 1, 100_000, requests)
            .requires("max-count")
            .conflicts_with_all(["input", "no-wait"]),
        serverless
            .help("Pay by the request, on CPUs, with --memory of up to 6GiB")
            .conflicts_with_all(of_instances),
        number(
            "max-concurrency",
            1,
            200,
            "A serverless endpoint's containers, each with one request [default: 5; in an update, as now]",
        )
        .conflicts_with("instance"),
    ]
    .map(|flag| flag.help_heading("Endpoint"))
}

/// What an update keeps of the live endpoint's capacity, where no flag sets it.
#[derive(Clone, Copy, Default)]
pub struct Kept {
    scaling: Option<LiveScaling>,
    serverless: Option<ServerlessSize>,
}

impl Kept {
    /// Asks AWS only for what these flags leave open.
    pub fn read(matches: &ArgMatches, name: &Name) -> Result<Self> {
        let mut kept = Self::default();
        let has = |flag| matches.contains_id(flag);
        if !matches.get_flag("update") || matches.get_flag("dry-run") {
            return Ok(kept);
        } else if matches.get_flag("serverless") {
            kept.serverless = deploy::serverless_size(name)?;
        } else if has("max-count") && !(has("min-count") && has("target-requests")) {
            kept.scaling = deploy::live_scaling(name).context(
                "the autoscaling to keep is unknown, so give --min-count and --target-requests",
            )?;
        } else if has("count") && !has("max-count") {
            // Whoever never uses autoscaling may have no right to ask about it.
            kept.scaling = deploy::live_scaling(name)
                .inspect_err(|cause| tracing::warn!("autoscaling is taken to be off: {cause}"))
                .unwrap_or_default();
        }
        Ok(kept)
    }
}

/// The fewest and the most instances, if the flags set the endpoint's autoscaling.
pub fn range(
    matches: &ArgMatches,
    count: Option<u32>,
    kept: Kept,
) -> Result<Option<[u32; 2]>, Usage> {
    let Some(&most) = matches.get_one::<u32>("max-count") else {
        return match count.zip(kept.scaling) {
            Some((count, LiveScaling { least, most, .. })) if !(least..=most).contains(&count) => {
                Err(Usage(format!(
                    "--count is {count}, and the endpoint scales from {least} to {most}; give a \
                     count within that, or another range with --min-count and --max-count"
                )))
            }
            _ => Ok(None),
        };
    };
    let given = matches.get_one("min-count").copied();
    let inherited = kept.scaling.filter(|_| given.is_none()).map(|it| it.least);
    let least = given.or(inherited).or(count).unwrap_or(1);
    let problem = match count {
        Some(count) if count > most => {
            format!("--count is {count}, and --max-count is {most}; lower it")
        }
        _ if inherited.is_some() && count.unwrap_or(most) < least => {
            let (flag, value) = count.map_or(("--max-count", most), |count| ("--count", count));
            format!(
                "{flag} is {value}, and the endpoint's minimum is {least}; raise it, or give --min-count"
            )
        }
        Some(count) if count < least => {
            format!("--count is {count}, and --min-count is {least}; raise it")
        }
        _ if least > most => format!("--min-count is {least}, and --max-count is {most}; lower it"),
        _ if given == Some(0) && !matches.contains_id("async-output") => {
            "--min-count is 0, and a real-time endpoint needs 1; to pay nothing while it is idle, \
             add --async-output, or use --serverless"
                .into()
        }
        _ => return Ok(Some([least, most])),
    };
    Err(Usage(problem))
}

/// It aims at half of what an instance has room for, since another takes minutes to start.
pub fn scaling(
    matches: &ArgMatches,
    [least, most]: [u32; 2],
    plan: Option<&Plan>,
    kept: Kept,
) -> Scaling {
    let usual = match plan {
        Some(plan) if plan.placement.is_some() => plan.usual_room() / 2,
        Some(plan) => BUSY_CPU_REQUESTS.min(plan.usual_room() / 2),
        // Python answers one request while another is read.
        None => 2,
    };
    let given = matches.get_one("target-requests").copied();
    let requests = given.or(kept.scaling.and_then(|it| it.requests)).unwrap_or(usual.max(1) as u32);
    Scaling { least, most, requests }
}

/// A serverless container, as an instance to plan for.
pub fn serverless_machine(settings: &Settings, kept: Kept) -> Result<Instance, Usage> {
    let bytes =
        settings.memory.unwrap_or(usual_serverless_bytes(kept).saturating_sub(SERVERLESS_MARGIN));
    if bytes > MOST_SERVERLESS_BYTES {
        let [bytes, most] = [bytes, MOST_SERVERLESS_BYTES].map(Bytes);
        return Err(Usage(format!(
            "--memory (PLIMSOLL_MEMORY) is {bytes}, and a serverless endpoint has at most {most}; \
             lower it, or give --instance"
        )));
    }
    let machine = Machine {
        memory: MemoryBudget::installed(bytes),
        threads: SERVERLESS_THREADS,
        gpus: Vec::new(),
    };
    Ok(Instance::described("serverless", machine))
}

/// Its share of a processor grows with its memory, so the most memory is the default.
fn usual_serverless_bytes(kept: Kept) -> usize {
    kept.serverless.map_or(MOST_SERVERLESS_BYTES, |it| it.mebibytes * MIB)
}

pub fn serverless(matches: &ArgMatches, settings: &Settings, kept: Kept) -> Target {
    let bytes = settings.memory.map_or(usual_serverless_bytes(kept), |it| it.next_multiple_of(GIB));
    let usual = kept.serverless.map_or(USUAL_SERVERLESS_CONCURRENCY, |it| it.concurrency);
    let concurrency = matches.get_one("max-concurrency").copied().unwrap_or(usual);
    Target::Serverless { mebibytes: bytes / MIB, concurrency }
}

/// Lets bodies be as large as the memory that the plan leaves over can hold.
pub fn suit_asynchronous(
    variables: &mut Variables,
    settings: &Settings,
    subject: &Subject,
    instance: &Instance,
) {
    tracing::info!(
        "SageMaker ends an asynchronous request after 900 s, unless its caller sets \
         InvocationTimeoutSeconds, to at most 3600"
    );
    let spare = match &subject.plan {
        Some(plan) => plan.host.capacity_bytes.saturating_sub(plan.host.planned_bytes),
        // Python may widen 16-bit weights.
        None => {
            let memory = settings.memory.unwrap_or(instance.machine.memory.bytes);
            subject.bytes.map_or(memory / 4, |bytes| memory.saturating_sub(2 * bytes as usize))
        }
    };
    // A body takes two and a half times its size, and the other half of what is spare is Python's.
    let limit = ASYNCHRONOUS_BODY_BYTES.min(spare / 5) / MIB;
    if settings.payload_limit.is_none()
        && settings.edge_memory.is_none()
        && limit * MIB > USUAL_BODY_BYTES
    {
        tracing::info!(
            "a body may have {limit} MiB, in memory that is spare; --payload-limit sets that"
        );
        variables.set("PLIMSOLL_PAYLOAD_LIMIT", &format!("{limit}MiB"));
    }
}

/// Where a deployment runs, and at what price.
pub fn describe(deployment: &Deployment, instance: &Instance) -> String {
    let name = instance.name;
    let price = |count: u32, words: &str| {
        instance
            .usd_per_hour(count as usize)
            .map_or(String::new(), |price| format!(", {words} ${price:.2} an hour"))
    };
    match (&deployment.target, deployment.scaling, deployment.host.count) {
        (Target::Serverless { mebibytes, concurrency }, ..) => {
            format!("up to {concurrency} serverless containers of {mebibytes} MiB")
        }
        (_, Some(Scaling { least, most, requests }), _) => {
            format!(
                "{least} to {most} x {name}, with {requests} open requests each{}",
                price(most, "at most about")
            )
        }
        (_, None, None) if deployment.is_update => {
            format!("as many {name} as it has instances now{}", price(1, "each about"))
        }
        (_, None, count) => {
            format!("{} x {name}{}", count.unwrap_or(1), price(count.unwrap_or(1), "about"))
        }
    }
}
