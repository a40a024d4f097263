//! `plimsoll status`.

use anyhow::Result;
use clap::{Arg, ArgAction, value_parser};
use deploy::{Name, Status};
use plan::Instance;
use serde_json::json;

use super::table::Table;
use super::{Command, Invocation, print};
use crate::settings::Group;

pub const COMMAND: Command = Command {
    name: "status",
    about: "Show what is deployed, and what it costs",
    groups: &[Group::Aws, Group::Logs],
    arguments,
    run,
};

fn arguments(command: clap::Command) -> clap::Command {
    let switch = |name: &'static str| Arg::new(name).long(name).action(ArgAction::SetTrue);
    let name = Arg::new("name").value_name("NAME").value_parser(value_parser!(Name));
    command
        .arg(name.help("An endpoint or job [default: all that `deploy` made, and that still run]"))
        .arg(switch("json").help("Print it as JSON"))
        .arg(switch("dry-run").help("Only print the calls"))
}

fn run(invocation: Invocation) -> Result<()> {
    invocation.settings()?;
    let matches = &invocation.matches;
    let name = matches.get_one::<Name>("name");
    if matches.get_flag("dry-run") {
        return print(&deploy::preview_status(name));
    }
    let found = deploy::status(name)?;
    if matches.get_flag("json") {
        let entry = |status: &Status| {
            let mut entry = json!(status);
            entry["dollars_per_hour"] = price(status).into();
            entry
        };
        return print(&format!(
            "{:#}\n",
            json!({"deployments": Vec::from_iter(found.iter().map(entry))})
        ));
    } else if found.is_empty() {
        tracing::info!("nothing that `deploy` made is running in {}", aws::required_region()?);
        return Ok(());
    }
    let headings = vec!["Name", "Kind", "Status", "Instances", ">$/hour", "Model"];
    let mut text = Table { headings, rows: found.iter().map(row).collect() }.text();
    text.extend(found.iter().flat_map(|status| remarks(status, name.is_some())));
    if found.iter().any(|status| price(status).is_some()) {
        text += &format!("Note: prices are indicative: {}.\n", plan::PRICES);
    }
    print(&text)
}

fn price(status: &Status) -> Option<f64> {
    Instance::named(status.instance.as_ref()?)?.usd_per_hour(status.count? as usize)
}

fn row(status: &Status) -> Vec<String> {
    let count = status.count.map_or(String::new(), |count| format!("{count} x "));
    let range = status.min_count.zip(status.max_count);
    let range = range.map_or(String::new(), |(least, most)| format!(" ({least} to {most})"));
    let cells = [
        Some(status.name.clone()),
        status.kind.map(String::from),
        Some(status.status.clone()),
        status.instance.as_ref().map(|instance| format!("{count}{instance}{range}")),
        price(status).map(|price| format!("{price:.2}")),
        status.model.clone(),
    ];
    cells.map(|cell| cell.unwrap_or("-".into())).into()
}

fn remarks(status: &Status, is_detailed: bool) -> Vec<String> {
    let mut remarks = Vec::from_iter(
        status.image.iter().filter(|_| is_detailed).map(|it| format!("has the image {it}")),
    );
    remarks.extend(
        status.pending_configuration.iter().map(|it| format!("is starting the configuration {it}")),
    );
    remarks.extend(status.failure.iter().map(|it| format!("last failed with: {it}")));
    remarks.extend(status.leftovers.iter().map(|it| format!("does not use {it}")));
    remarks.iter().map(|remark| format!("{} {remark}\n", status.name)).collect()
}
