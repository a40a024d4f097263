//! The flags that describe a workload.

use clap::{Arg, ArgGroup, ArgMatches, builder::RangedU64ValueParser};
use deploy::MOST_JOB_INSTANCES;
use plan::{Demand, PlanInputs, RequestSize, Workload};

use crate::settings::Usage;

const MOST_INSTANCES: usize = 1000;
const MOST_USERS: u64 = 1_000_000;
const MOST_RECORDS: u64 = 1_000_000_000_000;
const MOST_TOKENS: u64 = 1 << 24;
/// About as fast as people read. At this speed a usual answer also ends within SageMaker's minute.
const USUAL_SPEED: f64 = 5.0;
const USUAL_HOURS: f64 = 24.0;
/// The most that `--hours` and `--min-speed` take.
pub const LARGEST_NUMBER: f64 = 1e6;

pub fn declare(command: clap::Command) -> clap::Command {
    let flag = |name: &'static str, value: &'static str, help: &'static str| {
        Arg::new(name).long(name).value_name(value).help(help).help_heading("Workload")
    };
    let count = |name, value, help, least: u64, most: u64| {
        flag(name, value, help)
            .value_parser(RangedU64ValueParser::<usize>::new().range(least..=most))
    };
    let speed = "The least tokens a second for each user [default: 5 with --instance all]";
    let output = "The tokens of an answer [default for users: a quarter of the context, up to 256]";
    let hours =
        "Use enough instances to end the job within this time [default: 24 with --instance all]";
    let instances = "Share it among this many instances [default: 1; with `all`, as few as do]";
    command
        .args([
            count("users", "N", "Requests at once, which the plan must hold", 1, MOST_USERS)
                .requires("context"),
            count("context", "TOKENS", "The input and output of each", 2, MOST_TOKENS),
            flag("min-speed", "N", speed).value_parser(number).requires("context"),
            count("records", "N", "The records of a bulk job", 1, MOST_RECORDS)
                .requires("input-tokens")
                .conflicts_with_all(["users", "min-speed"]),
            count("input-tokens", "TOKENS", "The mean input of a record", 1, MOST_TOKENS)
                .requires("records")
                .conflicts_with("context"),
            count("output-tokens", "TOKENS", output, 0, MOST_TOKENS).requires("workload"),
            flag("hours", "H", hours)
                .value_parser(number)
                .requires("records")
                .conflicts_with("context"),
            count("count", "N", instances, 1, MOST_INSTANCES as u64)
                .requires_all(["workload", "instance"]),
        ])
        .group(ArgGroup::new("workload").args(["context", "records"]))
}

fn number(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|it| (0.0..=LARGEST_NUMBER).contains(it))
        .ok_or("it takes a number from 0 to 1000000")
}

/// The workload, if the flags have one. It fails on requests that the model or the settings forbid.
pub fn read(
    matches: &ArgMatches,
    inputs: &PlanInputs,
    beams: usize,
) -> Result<Option<Workload>, Usage> {
    let count = |name| matches.get_one::<usize>(name).copied();
    let number = |name| matches.get_one::<f64>(name).copied();
    let generates = !inputs.spec.is_encoder_task;
    let output = count("output-tokens");
    let beams = if generates { beams } else { 1 };
    if !generates && output.is_some_and(|tokens| tokens > 0) {
        return Err(Usage("the model's task generates nothing; leave out --output-tokens".into()));
    } else if generates && output.or(count("context")).unwrap_or(0) == 0 {
        let fix = "give the mean tokens of an answer, at least 1, as --output-tokens";
        return Err(Usage(format!("the model generates text; {fix}")));
    }
    let (demand, size, origin) = if let Some(context) = count("context") {
        let size = match output {
            Some(output) if output >= context => {
                let problem = format!("--output-tokens is {output}, and --context is {context}");
                return Err(Usage(format!("{problem}; the context must leave room for a prompt")));
            }
            Some(output) => RequestSize { input: context - output, output, beams },
            None => RequestSize::of_context(inputs, context, beams),
        };
        // An encoder task's speed counts its input, so this is an answer a second.
        let usual_speed = if generates { USUAL_SPEED } else { context as f64 };
        let least_speed = number("min-speed").unwrap_or(usual_speed);
        (Demand::Users { count: count("users").unwrap_or(1), least_speed }, size, "--context")
    } else {
        let (Some(count), Some(input)) = (count("records"), count("input-tokens")) else {
            return Ok(None);
        };
        let at_once = inputs.requested.max_concurrent_requests.unwrap_or(plan::USUAL_REQUESTS);
        let instances = matches.get_one::<usize>("count");
        if let Some(instances) = instances.filter(|&&it| it > MOST_JOB_INSTANCES as usize) {
            return Err(Usage(format!(
                "--count is {instances}, and a job has at most {MOST_JOB_INSTANCES}; lower it"
            )));
        }
        // The usual deadline is only there to choose a count.
        let usual_hours = if instances.is_some() { f64::INFINITY } else { USUAL_HOURS };
        let hours = number("hours").unwrap_or(usual_hours);
        let size = RequestSize { input, output: output.unwrap_or(0), beams };
        (Demand::Records { count, at_once, hours }, size, "--input-tokens and --output-tokens")
    };
    if let Some(rows) = inputs.spec.media_rows.filter(|&rows| rows != size.input) {
        return Err(Usage(format!(
            "by {origin}, an input has {} tokens, but to this model an image or a window of a recording \
             is {rows}; ask for that many",
            size.input
        )));
    }
    check(size, inputs, origin)?;
    Ok(Some(Workload { demand, size }))
}

fn check(size: RequestSize, inputs: &PlanInputs, origin: &str) -> Result<(), Usage> {
    let PlanInputs { spec, requested, .. } = inputs;
    let limits = [
        (
            "a request",
            size.total(),
            spec.longest_request().or(Some(MOST_TOKENS as usize)),
            "the model",
        ),
        ("an input", size.input, spec.positions.max(spec.media_rows), "the model"),
        ("an answer", size.output, spec.positions.map(|it| it.saturating_sub(1)), "the model"),
        ("a request", size.total(), requested.max_total_tokens, "--max-total-tokens"),
        ("a request", size.total(), requested.max_batch_total_tokens, "--max-batch-total-tokens"),
        ("an input", size.input, requested.max_input_tokens, "--max-input-tokens"),
    ];
    for (what, tokens, most, limiter) in limits {
        if let Some(most) = most.filter(|&most| tokens > most) {
            return Err(Usage(format!(
                "by {origin}, {what} has {tokens} tokens, and {limiter} allows {most}; ask for fewer"
            )));
        }
    }
    Ok(())
}

/// The most instances that SageMaker gives a job, or an endpoint.
pub fn most_instances(workload: Workload) -> usize {
    match workload.demand {
        Demand::Users { .. } => MOST_INSTANCES,
        Demand::Records { .. } => MOST_JOB_INSTANCES as usize,
    }
}

/// The workload in words: "50 users at 8000 tokens (7744 in, 256 out)".
pub fn describe(Workload { demand, size }: Workload) -> String {
    let (count, noun) = match demand {
        Demand::Users { count, .. } => (count, "user"),
        Demand::Records { count, .. } => (count, "record"),
    };
    let plural = if count == 1 { "" } else { "s" };
    let beams = if size.beams > 1 { format!(", {} beams", size.beams) } else { String::new() };
    let parts = match size.output {
        0 => String::new(),
        output => format!(" ({} in, {output} out{beams})", size.input),
    };
    format!("{count} {noun}{plural} at {} tokens{parts}", size.total())
}
