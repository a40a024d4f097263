//! What `deploy` takes besides settings.

use aws::Url;
use clap::{Arg, ArgAction, ArgMatches, value_parser};
use deploy::{
    CONTENTS_TAG, ENDPOINT_TAG, LONGEST_TIMEOUT, MOST_JOB_INSTANCES, MOST_TAGS, Name, OWNER_TAG,
    Patch,
};

use crate::settings::{Given, Settings, Usage};

pub const MOST_INSTANCES: i64 = 1000;

pub fn declare(command: clap::Command) -> clap::Command {
    let flag = |name: &'static str, value: &'static str, help: &'static str| {
        Arg::new(name).long(name).value_name(value).help(help)
    };
    let switch = |name: &'static str, help: &'static str| {
        Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
    };
    let url = |name, help| flag(name, "S3_URL", help).value_parser(value_parser!(Url));
    let seconds = |name, help| {
        flag(name, "SECONDS", help).value_parser(value_parser!(u64).range(60..=LONGEST_TIMEOUT))
    };
    let endpoint = [
        switch("update", "Replace the model of a live endpoint, with no downtime"),
        url("async-output", "Make it asynchronous, with its answers below this folder"),
        seconds("startup-timeout", "For the container to be ready [default: from the model]"),
        seconds("download-timeout", "For SageMaker to fetch the model [default: from the model]"),
    ];
    let job = [
        url("input", "Run a transform job on this file or folder").requires("output"),
        url("output", "The folder for its answers").requires("input"),
        flag("content-type", "TYPE", "That of the input [default: from its name, else JSON Lines]")
            .requires("input"),
        flag("accept", "TYPE", "That of the answers [default: JSON Lines]").requires("input"),
    ];
    command
        .args([
            flag(
                "instance",
                "TYPE",
                "Such as ml.g5.xlarge; `plimsoll plan --instance all` lists them",
            )
            .required_unless_present("serverless"),
            flag("count", "N", "How many instances [default: 1; in an update, as many as now]")
                .value_parser(value_parser!(u32).range(1..=MOST_INSTANCES)),
            flag(
                "keep",
                "NAME",
                "A file or folder to upload although serving does not read it. May be repeated",
            )
            .action(ArgAction::Append),
            flag("name", "NAME", "Of all that is created [default: from the model]")
                .value_parser(value_parser!(Name)),
            flag(
                "env",
                "NAME[=VALUE]",
                "A variable for the container; a bare name takes its value from here",
            )
            .action(ArgAction::Append),
            flag("tag", "KEY=VALUE", "A tag for all that is created")
                .value_parser(tag)
                .action(ArgAction::Append),
            flag(
                "host-image",
                "VERSION",
                "SageMaker's machine image [default: one whose driver suits the GPUs]",
            ),
            flag(
                "patch",
                "JSON",
                "Fields to merge into calls: {\"CALL\": {\"FIELD\": …}}. May be repeated",
            )
            .value_parser(value_parser!(Patch))
            .action(ArgAction::Append),
            switch(
                "force",
                "Replace an earlier job's answers, or let Python try weights that look too large",
            ),
            switch("no-check", "Skip `plimsoll check`, which reads all of an archive"),
            switch("no-wait", "Return once it is created, and leave it there if it fails"),
            switch("dry-run", "Create nothing; print the calls, and the same as a Python script"),
        ])
        .args(endpoint.map(|flag| flag.conflicts_with("input").help_heading("Endpoint")))
        .args(job.map(|flag| flag.help_heading("Transform job")))
        .args(super::capacity::flags())
        .args(super::privacy::flags())
}

fn tag(text: &str) -> Result<(String, String), String> {
    let is_allowed = |letter: char| letter.is_alphanumeric() || " _.:/=+-@".contains(letter);
    let (key, value) = text.split_once('=').ok_or("it takes KEY=VALUE")?;
    let fits = (1..=128).contains(&key.chars().count()) && value.chars().count() <= 256;
    if !fits || !text.chars().all(is_allowed) {
        return Err(
            "a key has 1 to 128, and a value up to 256, letters, digits, spaces and _.:/=+-@"
                .into(),
        );
    } else if [OWNER_TAG, ENDPOINT_TAG, CONTENTS_TAG].contains(&key)
        || key.to_lowercase().starts_with("aws:")
    {
        return Err("that key is reserved".into());
    }
    Ok((key.into(), value.into()))
}

/// A repeated key takes its last value.
pub fn tags(matches: &ArgMatches) -> Result<Vec<(String, String)>, Usage> {
    let given = matches.get_many::<(String, String)>("tag").into_iter().flatten().cloned();
    let tags = Vec::from_iter(given.collect::<std::collections::BTreeMap<_, _>>());
    // One tag is ours, and in an update two.
    let most = MOST_TAGS - 1 - usize::from(matches.get_flag("update"));
    if tags.len() > most {
        return Err(Usage(format!("there are {} tags, and the most is {most}", tags.len())));
    }
    Ok(tags)
}

pub fn count(matches: &ArgMatches) -> Result<Option<u32>, Usage> {
    let count = matches.get_one("count").copied();
    if let Some(count) = count.filter(|&it| matches.contains_id("input") && it > MOST_JOB_INSTANCES)
    {
        return Err(Usage(format!(
            "--count is {count}, and a job has at most {MOST_JOB_INSTANCES}"
        )));
    }
    Ok(count)
}

/// What stays the same from one deployment to the next.
pub struct Account {
    pub image: String,
    pub role: String,
    pub bucket: Option<Url>,
}

impl Account {
    /// A dry run needs no account, so it has stand-ins for what is not given.
    pub fn read(settings: &Settings, given: &Given, is_dry_run: bool) -> Result<Self, Usage> {
        let needed = |value: Option<&String>, stand_in: &str, lack: &str| {
            let value = value.cloned().or(is_dry_run.then(|| stand_in.into()));
            value.ok_or_else(|| Usage(lack.into()))
        };
        let image = needed(
            settings.image.as_ref(),
            "YOUR_IMAGE",
            "there is no image; push one to ECR as docs/deploy.md shows, and give it as --image",
        )?;
        let role = needed(
            settings.role.as_ref(),
            "arn:aws:iam::000000000000:role/YOUR_ROLE",
            "there is no role; give the ARN of a SageMaker execution role as --role",
        )?;
        let wrong = |field, value: &str, form| {
            Usage(format!("{} cannot be `{value}`: it takes {form}", given.origin(field)))
        };
        if !(1..=255).contains(&image.len()) || !image.bytes().all(|it| it.is_ascii_graphic()) {
            return Err(wrong("image", &image, "an image's address in ECR, of up to 255 letters"));
        } else if !is_role(&role) {
            return Err(wrong(
                "role",
                &role,
                "an ARN, such as arn:aws:iam::123456789012:role/NAME",
            ));
        }
        let bucket = settings.bucket.as_ref().map(|text| {
            let url = format!("s3://{}", text.trim_start_matches("s3://")).parse();
            url.map_err(|_| wrong("bucket", text, "a bucket's name, or s3://BUCKET/FOLDER"))
        });
        Ok(Self { image, role, bucket: bucket.transpose()? })
    }
}

fn is_role(text: &str) -> bool {
    let ["arn", partition, "iam", "", account, path] = text.split(':').collect::<Vec<_>>()[..]
    else {
        return false;
    };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"+=,.@-_/".contains(&byte);
    partition.starts_with("aws")
        && account.len() == 12
        && account.bytes().all(|byte| byte.is_ascii_digit())
        && path.strip_prefix("role/").is_some_and(|name| !name.is_empty())
        && path.bytes().all(is_allowed)
}
