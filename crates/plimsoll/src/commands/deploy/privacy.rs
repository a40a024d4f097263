//! A private endpoint or job: its VPC, its isolation and its key.

use clap::{Arg, ArgAction, ArgMatches};
use deploy::{ModelData, Privacy};

use super::subject::{Place, Subject};
use crate::settings::Usage;

const MOST_SUBNETS: usize = 16;
const MOST_SECURITY_GROUPS: usize = 5;

pub fn flags() -> [Arg; 4] {
    let flag = |name: &'static str, help: &'static str| Arg::new(name).long(name).help(help);
    let ids = |name, help| {
        let id = |text: &str| identifier(text, 32, "-");
        flag(name, help)
            .value_name("ID")
            .value_parser(id)
            .action(ArgAction::Append)
            .value_delimiter(',')
    };
    let key = |text: &str| identifier(text, 2048, ":/_-");
    [
        ids("subnet", "Run in this subnet of your VPC. May be repeated").requires("security-group"),
        ids("security-group", "With this security group. May be repeated").requires("subnet"),
        flag("network-isolation", "Give the container no network").action(ArgAction::SetTrue),
        flag("kms-key", "Encrypt the upload, the volume and stored answers with this key")
            .value_name("KEY")
            .value_parser(key),
    ]
    .map(|flag| flag.help_heading("Privacy"))
}

fn identifier(text: &str, longest: usize, marks: &str) -> Result<String, String> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || marks.contains(letter);
    match (1..=longest).contains(&text.len()) && text.chars().all(is_allowed) {
        true => Ok(text.into()),
        false => Err(format!("it takes 1 to {longest} letters, digits and {marks}")),
    }
}

pub fn read(matches: &ArgMatches) -> Result<Privacy, Usage> {
    let ids =
        |name, most| match Vec::from_iter(matches.get_many(name).into_iter().flatten().cloned()) {
            ids if ids.len() <= most => Ok(ids),
            ids => Err(Usage(format!(
                "--{name} has {} ids, and SageMaker takes {most}; give fewer",
                ids.len()
            ))),
        };
    Ok(Privacy {
        subnets: ids("subnet", MOST_SUBNETS)?,
        security_groups: ids("security-group", MOST_SECURITY_GROUPS)?,
        is_isolated: matches.get_flag("network-isolation"),
        kms_key: matches.get_one("kms-key").cloned(),
    })
}

/// Fails if the container would need the Hub, and is sure not to reach it.
pub fn check(privacy: &Privacy, subject: &Subject, data: Option<&ModelData>) -> Result<(), Usage> {
    let is_packed_elsewhere = matches!(subject.place, Place::Archive | Place::S3(_));
    let (what, fix) = match data {
        None => ("the model", "give --bucket, to upload it from here"),
        Some(_) if is_packed_elsewhere && subject.base.is_some() => {
            ("the adapter's base", "pack the two together")
        }
        Some(_) if is_packed_elsewhere && subject.adapters.is_some() => {
            ("--lora-adapters", "pack them with the model")
        }
        Some(_) => return Ok(()),
    };
    if privacy.is_isolated {
        return Err(Usage(format!(
            "with --network-isolation the container cannot download {what} from the Hub; {fix}"
        )));
    } else if !privacy.subnets.is_empty() {
        tracing::warn!(
            "the container downloads {what} from the Hub, so its subnets need a way out; or {fix}"
        );
    }
    Ok(())
}
