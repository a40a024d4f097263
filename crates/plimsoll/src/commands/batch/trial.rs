//! `batch --limit` and `--compare`.

use anyhow::{Context, Result};
use batch::{Destination, Footprint, Location, Observer, Output, Report, Totals, Trial};
use serde_json::Value;

use super::flags::{self, both};
use super::loaded::Keeper;
use crate::secrets::mask_value;
use crate::settings::{Choice, Environment, Given, Group, Settings, Usage};

/// What both runs must share, and secrets, which the report would show.
const FIXED: [&str; 12] = [
    "input",
    "output",
    "output_format",
    "limit",
    "compare",
    "shard",
    "shards",
    "retry_errors",
    "overwrite",
    "id_column",
    "hf_token",
    "api_key",
];

pub fn is_asked(settings: &Settings) -> bool {
    settings.limit.is_some() || settings.compare.is_some()
}

/// The totals are the first run's, as the output is.
pub fn run(
    settings: &Settings,
    given: &Given,
    keeper: &mut Keeper,
    observer: &mut dyn Observer,
) -> Result<(Report, Totals)> {
    let trial_flag = if settings.limit.is_some() { "--limit" } else { "--compare" };
    let others = [
        ("--retry-errors", settings.retry_errors),
        ("--shard", flags::shard(settings, given)? != batch::Shard::WHOLE),
    ];
    if let Some((other, _)) = others.into_iter().find(|&(_, is_given)| is_given) {
        return Err(both(trial_flag, other).into());
    }
    let second =
        settings.compare.as_deref().map(|added| second(settings, given, added)).transpose()?;
    let mut trial = Trial::new()?;
    let mut run = |settings: &Settings, given: &Given, added: &str| {
        let destination =
            flags::destination(settings, given)?.map(Destination::for_trial).transpose()?;
        let (mut input, target, footprint) = keeper.open(settings, given, destination.as_ref())?;
        input.limit(settings.limit.map_or(u64::MAX, |limit| limit as u64));
        let output = match destination {
            Some(destination) => Output::open(destination, &input, Value::Null)?,
            None => Output::nowhere(&input)?,
        };
        let footprint = Footprint { flags: mask_value(added), ..footprint };
        anyhow::Ok(trial.run(&input, output, (target, footprint), keeper.runtime, observer)?)
    };
    let totals = run(settings, given, "")?;
    if let Some(((settings, given), added)) = second.zip(settings.compare.as_deref()) {
        run(&settings, &given, added).context("with the flags of --compare")?;
    }
    Ok((trial.report, totals))
}

/// The settings with `--compare`'s flags over them, and no output.
fn second(settings: &Settings, given: &Given, added: &str) -> Result<(Settings, Given)> {
    if settings.input == Some(Location::Standard) {
        return Err(Usage(
            "--compare reads the input twice; give a file for --input, not -".into(),
        )
        .into());
    }
    let words = shlex::split(added).filter(|words| !words.is_empty());
    let problem = "--compare takes flags as a shell would, such as '--quantize int8'";
    let added =
        flags::parse(words.ok_or(Usage(problem.into()))?, Environment::new()).context(problem)?;
    if let Some(field) = FIXED.into_iter().find(|field| added.choice(field).is_some()) {
        return Err(Usage(format!(
            "{} is for both runs; give it outside --compare",
            added.origin(field)
        ))
        .into());
    }
    let choices = added
        .origins(Group::ALL)
        .filter_map(|(field, _)| Some((field, added.choice(field)?.clone())));
    // A column and a template are two ways to give one thing.
    let has_prompt = ["column", "template"].iter().any(|field| added.choice(field).is_some());
    let replaced: &[&str] = if has_prompt { &["column", "template"] } else { &[] };
    let parameters = wire::layered(&settings.parameters, Settings::read(&added)?.parameters);
    let parameters =
        Choice { origin: "--parameters".into(), text: Value::from(parameters).to_string() };
    let given = given
        .without(replaced)
        .with(choices)
        .with([("parameters", parameters)])
        .without(&["output", "choices"]);
    Ok((Settings::read(&given)?, given))
}
