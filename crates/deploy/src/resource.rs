//! One of SageMaker's resources: how to find it, whose it is, and how to remove it.

use std::fmt;

use serde_json::{Value, json};

use crate::api::{Api, Cause, Refusal};
use crate::wait::watch;
use crate::{Interrupts, Name, OWNER_TAG, Result};

/// A resource has 50 tags at most, so one page holds them all.
const TAGS_ON_A_PAGE: usize = 100;
const IN_PROGRESS: [&str; 4] = ["Creating", "Updating", "SystemUpdating", "RollingBack"];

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
}

#[derive(Clone, Copy)]
pub struct Resource<'a> {
    pub api: &'a Api,
    pub kind: Kind,
    pub name: &'a Name,
}

impl Resource<'_> {
    /// Calls an operation, such as `Describe`, on this resource. `None` if it does not exist.
    fn call(self, verb: &str) -> std::result::Result<Option<Value>, Refusal> {
        let request = json!({self.kind.name_field(): self.name.as_str()});
        match self.api.sagemaker(&format!("{verb}{}", self.kind.noun()), &request) {
            Err(refusal) if refusal.cause == Cause::Missing => Ok(None),
            reply => reply.map(Some),
        }
    }

    pub fn describe(self) -> std::result::Result<Option<Value>, Refusal> {
        self.call("Describe")
    }

    pub fn status(self, description: &Value) -> &str {
        description[format!("{}Status", self.kind.noun())].as_str().unwrap_or_default()
    }

    /// The id of the deployment that made it, if one did.
    pub fn owner(self, description: &Value) -> Result<Option<String>> {
        let arn = &description[format!("{}Arn", self.kind.noun())];
        let request = json!({"ResourceArn": arn, "MaxResults": TAGS_ON_A_PAGE});
        let reply = self.api.sagemaker("ListTags", &request)?;
        let tag = reply["Tags"].as_array().into_iter().flatten().find(|it| it["Key"] == OWNER_TAG);
        Ok(tag.and_then(|tag| tag["Value"].as_str()).map(str::to_owned))
    }

    /// Deletes the resource, and returns once it is no longer charged for. A job can only be
    /// stopped: its record stays for ever.
    pub fn remove(self, interrupts: &Interrupts) -> Result<()> {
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

    fn remove_endpoint(self, interrupts: &Interrupts) -> Result<()> {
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
