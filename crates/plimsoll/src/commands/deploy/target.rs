//! Where it runs: the instance, and the kind of endpoint or job.

use std::time::Duration;

use anyhow::Result;
use aws::{Bucket, Url};
use clap::ArgMatches;
use deploy::{
    Host, LONGEST_TIMEOUT, SERVERLESS_DISK_BYTES, TRANSFORM_DISK_BYTES, Target, Transform, Workload,
};
use engine::Bytes;
use handler::Script;
use plan::{Gpu, Instance, Machine, MemoryBudget};

use super::capacity::{self, Kept};
use super::subject::Subject;
use crate::commands::plan::find;
use crate::failure::DoesNotFit;
use crate::settings::{Settings, Usage};

const JSON_LINES: &str = "application/jsonlines";
/// The content types that have a record on each line, by the endings of their files.
const LINES: [(&str, &str); 3] =
    [(".jsonl", JSON_LINES), (".csv", "text/csv"), (".txt", "text/plain")];
const FILES_LOOKED_AT: usize = 100;
const USUAL_TRANSFORM_SECONDS: u64 = 600;
/// The server's deadline is this much before SageMaker's, so that the caller learns the reason.
const MARGIN_SECONDS: u64 = 10;
pub const ASYNCHRONOUS_DEADLINE_SECONDS: u64 = LONGEST_TIMEOUT - MARGIN_SECONDS;
const MOST_ASYNCHRONOUS_REQUESTS: usize = 1000;

/// The instance type: one from the table, or another that the settings describe.
pub fn instance(matches: &ArgMatches, settings: &Settings, kept: Kept) -> Result<Instance, Usage> {
    let Some(name) = matches.get_one::<String>("instance").map(|name| name.to_lowercase()) else {
        return capacity::serverless_machine(settings, kept);
    };
    let instance = match (find(&name), settings.memory) {
        (Ok(known), _) => known.clone(),
        (Err(_), Some(memory)) if name.starts_with("ml.") => {
            let gpus = settings.gpu_memory.iter().flatten().map(|&size| Gpu::of(size)).collect();
            let threads = settings.threads.unwrap_or(1);
            let machine = Machine { memory: MemoryBudget::of(memory), threads, gpus };
            Instance::described(name.leak(), machine)
        }
        (Err(unknown), _) => return Err(unknown),
    };
    let name = instance.name;
    let installed = instance.machine.memory.bytes;
    // The server believes the setting, and would take more than was planned.
    if let Some(memory) = settings.memory.filter(|&memory| memory > installed) {
        let [memory, installed] = [memory, installed].map(Bytes);
        return Err(Usage(format!(
            "--memory (PLIMSOLL_MEMORY) is {memory}, and {name} has {installed} for a container; \
             lower it, or leave it out"
        )));
    }
    if matches.contains_id("input") && !instance.batch_transform {
        return Err(Usage(format!(
            "--instance is {name}, which batch transform does not offer; use another, or an \
             endpoint with `plimsoll batch --endpoint`"
        )));
    }
    Ok(instance)
}

pub fn host(
    matches: &ArgMatches,
    instance: &Instance,
    count: Option<u32>,
    work: Workload,
) -> Result<Host> {
    let is_transform = matches.contains_id("input");
    let mut host = Host::new(instance.name, count, work, is_transform);
    host.image = matches.get_one("host-image").cloned().or(host.image);
    if host.has_gpus() && instance.machine.gpus.is_empty() {
        let problem = format!("{} has GPUs of an unknown size; give --gpu-memory", instance.name);
        return Err(Usage(problem).into());
    }
    if let Some(bytes) =
        work.bytes.filter(|&it| matches.get_flag("serverless") && it > SERVERLESS_DISK_BYTES)
    {
        let [size, disk] = [bytes, SERVERLESS_DISK_BYTES].map(|bytes| bytes as f64 / 1e9);
        let problem =
            format!("the model takes {size:.1} GB, and a serverless endpoint's disk has {disk} GB");
        return Err(
            DoesNotFit(format!("{problem}; give --instance in place of --serverless")).into()
        );
    }
    if host.is_arm() {
        tracing::warn!("{} has an Arm processor, so the image must be for arm64", instance.name);
    }
    if let Some(problem) = work.bytes.filter(|_| is_transform).and_then(beyond_job_volume) {
        if !host.has_own_disk() {
            return Err(DoesNotFit(problem).into());
        }
        tracing::warn!("it depends on the instance's own disk, since {problem}");
    }
    Ok(host)
}

/// The problem and its fix, if a model of this size is too large for a transform job's volume.
pub fn beyond_job_volume(bytes: u64) -> Option<String> {
    let [size, volume] = [bytes, TRANSFORM_DISK_BYTES].map(|bytes| bytes as f64 / 1e9);
    (size > volume).then(|| {
        format!(
            "the model takes {size:.0} GB, and a transform job's volume has {volume} GB; \
             `plimsoll pack --dtype bfloat16` halves float32 weights"
        )
    })
}

pub fn target(
    matches: &ArgMatches,
    settings: &Settings,
    subject: &Subject,
    work: Workload,
    kept: Kept,
) -> Result<Target, Usage> {
    let url = |name| matches.get_one::<Url>(name);
    if let (Some(input), Some(output)) = (url("input"), url("output")) {
        let job = transform(matches, input, output, settings.deadline);
        let decodes =
            |script: &Script| script.defines("input_fn") || script.defines("transform_fn");
        if job.content_type.starts_with("text/csv")
            && subject.serving.needs_python()
            && !subject.serving.script.as_ref().is_some_and(decodes)
        {
            return Err(Usage(
                "a job sends CSV in pieces, and Python needs the header in each; use JSON Lines, \
                 write an input_fn, or run `plimsoll batch`"
                    .into(),
            ));
        }
        let has_several = subject.models.as_ref().is_some_and(|file| file.entries.len() > 1);
        if has_several && !job.content_type.contains("json") {
            return Err(Usage(format!(
                "a record in {} cannot name one of several models; use JSON Lines with `model`",
                job.content_type
            )));
        }
        return Ok(Target::Transform(job));
    }
    if matches.get_flag("serverless") {
        if work.from_hub {
            tracing::warn!(
                "each cold start downloads the model, and has 3 minutes; --bucket is faster"
            );
        }
        return Ok(capacity::serverless(matches, settings, kept));
    }
    let mut timeouts = work.timeouts();
    if work.from_hub && work.bytes.is_some() && timeouts.startup == LONGEST_TIMEOUT {
        tracing::warn!("the download may outlast the hour that a start is given; use --bucket");
    }
    timeouts.startup = *matches.get_one("startup-timeout").unwrap_or(&timeouts.startup);
    timeouts.download = *matches.get_one("download-timeout").unwrap_or(&timeouts.download);
    let Some(output) = url("async-output") else { return Ok(Target::RealTime { timeouts }) };
    // As many as the engine can batch.
    let requests = subject.plan.as_ref().map(|plan| plan.limits.max_concurrent_requests);
    let concurrency = requests.map(|requests| requests.min(MOST_ASYNCHRONOUS_REQUESTS));
    Ok(Target::Asynchronous { timeouts, output: output.join(""), concurrency })
}

/// If `input` is a folder or a key prefix that we may list: that, and a name that shows the kind of its files.
fn look_inside(input: &Url) -> Option<(Url, String)> {
    let bucket = Bucket::open(&input.bucket).ok()?;
    if !input.is_folder() && bucket.head(&input.key).ok()?.is_some() {
        return None;
    }
    let largest = |prefix: Url| {
        let files = bucket.list_prefix(&prefix.key, FILES_LOOKED_AT).ok()?;
        Some((prefix, files.into_iter().max_by_key(|file| file.bytes)?.key))
    };
    largest(input.join("")).or_else(|| largest(input.clone()))
}

fn transform(
    matches: &ArgMatches,
    input: &Url,
    output: &Url,
    deadline: Option<Duration>,
) -> Transform {
    let inside = if matches.get_flag("dry-run") { None } else { look_inside(input) };
    let (input, name) = inside.unwrap_or_else(|| (input.clone(), input.key.clone()));
    let name = name.to_lowercase();
    let plain = name.trim_end_matches(".gz");
    let named = LINES.iter().find(|(ending, _)| plain.ends_with(ending)).map(|(_, kind)| *kind);
    let named = named.or(plain.ends_with(".json").then_some("application/json"));
    let given = |name| matches.get_one::<String>(name).map(String::as_str);
    let content_type = given("content-type").or(named).unwrap_or(JSON_LINES);
    let by_line = LINES.iter().any(|(_, kind)| content_type.starts_with(kind))
        || ["jsonl", "ndjson"].iter().any(|word| content_type.contains(word));
    let seconds = deadline.map(|deadline| deadline.as_secs() + MARGIN_SECONDS);
    Transform {
        input,
        output: output.join(""),
        content_type: content_type.into(),
        accept: given("accept")
            .unwrap_or(if by_line { JSON_LINES } else { "application/json" })
            .into(),
        by_line,
        gzipped: plain != name,
        replaces: matches.get_flag("force"),
        request_seconds: seconds.unwrap_or(USUAL_TRANSFORM_SECONDS).min(LONGEST_TIMEOUT),
    }
}
