//! One of SageMaker's resources: how to find it, whose it is, and how to remove it.

use std::fmt;

use serde_json::{Value, json};

use crate::api::{Api, Call, Called, Cause, SAGEMAKER};
use crate::wait::watch;
use crate::{Interrupts, MOST_TAGS, Name, OWNER_TAG, Result};

/// The largest page that SageMaker's listings allow.
const PAGE: usize = 100;
/// The statuses of an endpoint that SageMaker is working on, and will not change or delete.
pub const IN_PROGRESS: [&str; 4] = ["Creating", "Updating", "SystemUpdating", "RollingBack"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Model,
    Configuration,
    Endpoint,
    Job,
}

impl Kind {
    /// The kind's name, as in the names of its operations and fields.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Model => "Model",
            Self::Configuration => "EndpointConfig",
            Self::Endpoint => "Endpoint",
            Self::Job => "TransformJob",
        }
    }

    pub fn name_field(self) -> String {
        format!("{}Name", self.noun())
    }

    /// An operation, such as `Describe`, that takes only a name.
    pub fn call(self, verb: &str, name: &Name) -> Call {
        let request = json!({self.name_field(): name.as_str()});
        Call::new(&SAGEMAKER, &format!("{verb}{}", self.noun()), request)
    }

    /// The call that lists those with `part` in their names. Of jobs, it lists those that run.
    pub fn listing(self, part: Option<&str>) -> Call {
        let mut request = json!({"MaxResults": PAGE});
        part.inspect(|part| request["NameContains"] = json!(part));
        if self == Self::Job {
            request["StatusEquals"] = "InProgress".into();
        }
        Call::new(&SAGEMAKER, &format!("List{}s", self.noun()), request)
    }

    pub fn list<'a>(self, api: &'a Api, part: Option<&str>) -> Called<Vec<Resource<'a>>> {
        let key = if self == Self::Job {
            "TransformJobSummaries".into()
        } else {
            format!("{}s", self.noun())
        };
        let summaries = api.list(self.listing(part), &key, usize::MAX)?;
        Ok(summaries.iter().filter_map(|it| self.named_in(api, it)).collect())
    }

    pub fn named<'a>(self, api: &'a Api, name: &Name) -> Resource<'a> {
        Resource { api, kind: self, name: name.clone() }
    }

    /// The resource of this kind that a reply refers to.
    pub fn named_in<'a>(self, api: &'a Api, reply: &Value) -> Option<Resource<'a>> {
        Some(self.named(api, &reply[self.name_field()].as_str()?.parse().ok()?))
    }
}

#[derive(Clone)]
pub struct Resource<'a> {
    pub api: &'a Api,
    pub kind: Kind,
    pub name: Name,
}

pub struct Tags(Vec<Value>);

impl Tags {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|tag| tag["Key"] == key)?["Value"].as_str()
    }

    /// The keys and values that count towards the limit, which AWS's own do not.
    pub fn counted(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.0.iter().filter_map(|it| it["Key"].as_str().zip(it["Value"].as_str()));
        pairs.filter(|(key, _)| !key.starts_with("aws:"))
    }

    /// The id of the deployment that made the resource, if one did.
    pub fn owner(&self) -> Option<&str> {
        self.get(OWNER_TAG)
    }
}

/// SageMaker's names are unique whatever their case.
impl PartialEq for Resource<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.name.as_str().eq_ignore_ascii_case(other.name.as_str())
    }
}

impl Resource<'_> {
    /// `None` if the resource does not exist.
    fn call(&self, verb: &str) -> Called<Option<Value>> {
        match self.api.call(&self.kind.call(verb, &self.name)) {
            Err(refusal) if refusal.cause == Cause::Missing => Ok(None),
            reply => reply.map(Some),
        }
    }

    pub fn describe(&self) -> Called<Option<Value>> {
        self.call("Describe")
    }

    pub fn status<'d>(&self, description: &'d Value) -> &'d str {
        description[format!("{}Status", self.kind.noun())].as_str().unwrap_or_default()
    }

    pub fn tags(&self, description: &Value) -> Called<Tags> {
        let arn = &description[format!("{}Arn", self.kind.noun())];
        let call =
            Call::new(&SAGEMAKER, "ListTags", json!({"ResourceArn": arn, "MaxResults": PAGE}));
        // AWS's own tags do not count towards the limit.
        self.api.list(call, "Tags", 2 * MOST_TAGS).map(Tags)
    }

    /// Its description and its tags, if it exists.
    pub fn find(&self) -> Called<Option<(Value, Tags)>> {
        let Some(description) = self.describe()? else { return Ok(None) };
        self.tags(&description).map(|tags| Some((description, tags)))
    }

    /// Deletes the resource, and returns once it is no longer charged for. A job can only be
    /// stopped: its record stays for ever.
    pub fn remove(&self, interrupts: &Interrupts) -> Result<()> {
        match self.kind {
            Kind::Model | Kind::Configuration => drop(self.call("Delete")?),
            Kind::Endpoint => self.remove_endpoint(interrupts)?,
            Kind::Job => {
                if self.describe()?.is_some_and(|it| self.status(&it) == "InProgress") {
                    self.call("Stop")?;
                    tracing::info!("stopped {self}");
                }
                return Ok(());
            }
        }
        tracing::info!("removed {self}");
        Ok(())
    }

    fn remove_endpoint(&self, interrupts: &Interrupts) -> Result<()> {
        let mut has_explained = false;
        let delete = |status: &str, _: &Value| {
            if status == "Deleting" {
                return Ok(Some(()));
            }
            match self.call("Delete") {
                Ok(_) => return Ok(Some(())),
                Err(refusal)
                    if refusal.cause == Cause::Invalid && IN_PROGRESS.contains(&status) =>
                {
                    if !std::mem::replace(&mut has_explained, true) {
                        tracing::warn!(
                            "SageMaker will not delete an endpoint while it is {status}, so this \
                             waits; Ctrl-C leaves it there"
                        );
                    }
                }
                Err(refusal) => return Err(refusal.into()),
            }
            Ok(None)
        };
        watch(self, interrupts, delete)?;
        watch(self, interrupts, |_, _| Ok(None::<()>)).map(drop)
    }
}

/// Where a model's files are on S3.
pub fn files_of(model: &Value) -> Option<&str> {
    let container = &model["PrimaryContainer"];
    container["ModelDataUrl"]
        .as_str()
        .or(container["ModelDataSource"]["S3DataSource"]["S3Uri"].as_str())
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::Model => "model",
            Kind::Configuration => "configuration",
            Kind::Endpoint => "endpoint",
            Kind::Job => "transform job",
        };
        write!(f, "the {kind} {}", self.name)
    }
}
