//! From `batch`'s settings to a job's input, output and server.

use anyhow::{Result, anyhow};
use batch::{
    Address, Defaults, Destination, Input, Location, ParquetMemory, Prompt, Reading, Remote, Shard,
};
use tasks::Task;
use wire::table::Edition;

use crate::commands::serve::USUAL_CONCURRENT_REQUESTS;
use crate::secrets::mask_value;
use crate::settings::{Environment, Given, Group, Settings, Usage, flags};
use crate::subject::Subject;

/// The groups that say what answers the records.
pub const OF_THE_MODEL: [Group; 5] =
    [Group::Model, Group::Hardware, Group::Limits, Group::Requests, Group::Python];

/// Reads `batch`'s flags from elsewhere than the command line.
pub fn parse(words: Vec<String>, environment: Environment) -> Result<Given> {
    let groups = super::COMMAND.groups;
    let command = clap::Command::new("batch").no_binary_name(true).disable_help_flag(true);
    let parsed = command.args(flags(groups)).args_override_self(true).try_get_matches_from(words);
    let matches = parsed.map_err(|error| {
        let text = error.to_string();
        let problem = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        anyhow!(Usage(mask_value(problem)))
    })?;
    Ok(Given::new(groups, &matches, environment))
}

pub fn source(settings: &Settings) -> Result<&Location, Usage> {
    let problem = "a job needs --input and --output; - is standard input or output";
    let is_whole =
        settings.output.is_some() || settings.limit.is_some() || settings.compare.is_some();
    settings.input.as_ref().filter(|_| is_whole).ok_or(Usage(problem.into()))
}

pub fn destination(settings: &Settings, given: &Given) -> Result<Option<Destination>> {
    let from = source(settings)?;
    let Some(to) = &settings.output else { return Ok(None) };
    if settings.overwrite && settings.retry_errors {
        return Err(both("--overwrite", "--retry-errors").into());
    }
    let destination = Destination::new(
        to,
        settings.output_format,
        shard(settings, given)?,
        from,
        settings.overwrite,
    )?;
    Ok(Some(if settings.retry_errors { destination.for_retry()? } else { destination }))
}

/// Reads the input through, for a model such as `subject`.
pub fn input(
    settings: &Settings,
    subject: &Subject,
    destination: Option<&Destination>,
) -> Result<Input> {
    let edition = destination.map(Destination::edition).unwrap_or_default();
    let mut reading = Reading { edition, media: subject.media, ..reading(settings)? };
    let mut defaults = defaults(settings)?;
    match (&reading.prompt, subject.task.clone()) {
        (Prompt::Obvious, Some(task)) if task.answers_questions() => {
            reading.prompt = Prompt::Question
        }
        (Prompt::Obvious, task) => defaults.task = task,
        (_, task) => defaults.task = task.filter(Task::embeds),
    }
    suit(&mut defaults, settings, subject, destination)?;
    Ok(Input::open(source(settings)?, reading, defaults)?)
}

/// Sets what the records' requests take from the model. A job that an earlier release began goes
/// on as it began.
pub fn suit(
    defaults: &mut Defaults,
    settings: &Settings,
    subject: &Subject,
    destination: Option<&Destination>,
) -> Result<(), Usage> {
    if destination.is_some_and(Destination::takes_only_vectors) && subject.gives_no_vectors() {
        let problem =
            "a .npy file holds a vector for each record, which this model's task does not give";
        return Err(Usage(format!("{problem}; set --task sentence-embeddings, or write Parquet")));
    }
    let is_earlier = destination.is_some_and(|it| it.edition() == Edition::First);
    if is_earlier && settings.system.is_some() {
        return Err(Usage(
            "the job began without --system; leave it out, or start again with --overwrite".into(),
        ));
    }
    defaults.has_handler = subject.has_handler;
    defaults.direct = subject.direct(settings)?.filter(|_| !is_earlier);
    Ok(())
}

pub fn both(first: &str, second: &str) -> Usage {
    Usage(format!("{first} and {second} cannot both be given"))
}

pub fn shard(settings: &Settings, given: &Given) -> Result<Shard, Usage> {
    const INDEX: &str = "JOB_COMPLETION_INDEX";
    match (settings.shard, settings.shards, given.environment.get(INDEX)) {
        (Some(_), Some(_), _) => Err(both("--shard", "--shards")),
        (Some(shard), None, _) => Ok(shard),
        (None, None, None) => Ok(Shard::WHOLE),
        (None, Some(count), Some(index)) => format!("{index}/{count}")
            .parse()
            .map_err(|reason| Usage(format!("{INDEX} is {index} of --shards {count}: {reason}"))),
        (None, Some(_), None) => Err(Usage(format!(
            "--shards needs {INDEX}, which a Kubernetes indexed Job sets; elsewhere use --shard I/N"
        ))),
        (None, None, Some(_)) => Err(Usage(format!(
            "{INDEX} is set, so this is one pod of several; give their number as --shards, or \
             --shard 0/1 for every record"
        ))),
    }
}

fn reading(settings: &Settings) -> Result<Reading> {
    let prompt = match (&settings.column, &settings.template) {
        (Some(_), Some(_)) => return Err(both("--column", "--template").into()),
        (Some(name), None) => Prompt::Column(name.clone()),
        (None, Some(template)) => Prompt::Template(template.clone()),
        (None, None) => Prompt::Obvious,
    };
    let Settings { input_format: format, encoding, header_line, .. } = *settings;
    let host = engine::Options { memory: settings.memory, ..Default::default() }.machine()?;
    let parquet_memory =
        ParquetMemory::new(settings.parquet_memory.unwrap_or(host.memory.bytes / 4));
    Ok(Reading { prompt, format, encoding, header_line, parquet_memory, ..Reading::default() })
}

/// A `seed` among the parameters is the job's, since the same seed for every record would tie
/// their samples together.
fn defaults(settings: &Settings) -> Result<Defaults, Usage> {
    let mut parameters = settings.parameters.clone();
    let listed = parameters.shift_remove("seed").and_then(|seed| seed.as_u64());
    parameters.sort_keys();
    match (settings.seed, listed) {
        (Some(_), Some(_)) => Err(both("--seed", "`seed` in --parameters")),
        (seed, listed) => Ok(Defaults {
            parameters,
            seed: seed.or(listed).unwrap_or(0),
            id_column: settings.id_column.clone(),
            ..Defaults::default()
        }),
    }
}

pub fn remote(settings: &Settings, given: &Given) -> Result<Option<Remote>> {
    let address = match (settings.url.clone(), settings.endpoint.clone()) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => return Err(both("--url", "--endpoint").into()),
        (Some(url), None) => Address::Server { url, api_key: api_key(settings, given) },
        (None, Some(name)) => Address::Endpoint(name),
    };
    for (field, origin) in given.origins(&OF_THE_MODEL) {
        let names_columns = field == "task"
            && Subject::of_remote(settings)
                .task
                .is_some_and(|task| task.takes_files() || task.part_names().next().is_some());
        if !(names_columns || ["parameters", "choices", "max_concurrent_requests"].contains(&field))
        {
            tracing::warn!("{origin} has no effect: the server's own settings apply");
        }
    }
    let most = settings.max_concurrent_requests.unwrap_or(USUAL_CONCURRENT_REQUESTS);
    Ok(Some(Remote::new(address, most, settings.patience)?))
}

/// A server takes TGI's `API_KEY`. In a caller's shell, that may well be another service's secret.
fn api_key(settings: &Settings, given: &Given) -> Option<String> {
    let origin = &given.choice("api_key")?.origin;
    if origin.starts_with("--") || origin.starts_with("PLIMSOLL_") {
        return settings.api_key.clone();
    }
    tracing::warn!("{origin} is not sent; if the server needs a key, set PLIMSOLL_API_KEY");
    None
}
