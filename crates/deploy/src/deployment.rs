//! All that is to be created.

use std::fmt;
use std::str::FromStr;

use aws::Url;

use crate::sizing::Timeouts;
use crate::{Patch, Scaling};

/// The tag that marks our resources. Its value is the id of the deployment that made the resource.
pub const OWNER_TAG: &str = "plimsoll:deployment";
/// On an update's model and configuration, whose names are their own: the endpoint that they are for.
pub const ENDPOINT_TAG: &str = "plimsoll:endpoint";
/// A digest of what was deployed, by which the same command knows its own work when it is run again.
pub const CONTENTS_TAG: &str = "plimsoll:contents";
/// SageMaker's limit on a resource's tags.
pub const MOST_TAGS: usize = 50;

const LONGEST_NAME: usize = 63;
const ID_DIGITS: usize = 8;
const MOST_VARIABLES: usize = 100;
const LONGEST_VARIABLE: usize = 1024;
const MOST_VARIABLE_BYTES: usize = 32_000;

pub struct Deployment {
    /// The name of the endpoint or job.
    pub name: Name,
    /// Tells this run's resources from others of the same name.
    pub id: String,
    /// Whether it replaces the model of a live endpoint.
    pub is_update: bool,
    pub image: String,
    pub role: String,
    /// `None` if the container downloads the model from the Hub.
    pub data: Option<ModelData>,
    pub variables: Vec<Variable>,
    pub tags: Vec<(String, String)>,
    pub host: Host,
    pub target: Target,
    pub privacy: Privacy,
    pub scaling: Option<Scaling>,
    pub patches: Vec<Patch>,
}

#[derive(Default)]
pub struct Privacy {
    /// Both lists are empty outside a VPC.
    pub subnets: Vec<String>,
    pub security_groups: Vec<String>,
    pub is_isolated: bool,
    pub kms_key: Option<String>,
}

pub struct ModelData {
    /// An archive, or a folder of files.
    pub url: Url,
    /// It is uploaded for this deployment, and removed if that fails.
    pub is_upload: bool,
    /// Text that changes when the files do, if there is any.
    pub version: Option<String>,
}

pub struct Variable {
    pub name: String,
    pub value: String,
    pub is_secret: bool,
}

pub struct Host {
    pub instance: String,
    /// `None` leaves it to autoscaling, or to the endpoint that is updated.
    pub count: Option<u32>,
    /// The machine image, which brings the GPU's driver.
    pub image: Option<String>,
    pub disk_gigabytes: Option<u64>,
}

pub enum Target {
    RealTime { timeouts: Timeouts },
    Asynchronous { timeouts: Timeouts, output: Url, concurrency: Option<usize> },
    Serverless { mebibytes: usize, concurrency: u32 },
    Transform(Transform),
}

pub struct Transform {
    pub input: Url,
    pub output: Url,
    pub content_type: String,
    pub accept: String,
    /// Whether each line is a record. Otherwise each file is one.
    pub by_line: bool,
    pub gzipped: bool,
    pub request_seconds: u64,
    /// Whether it may write over the answers of an earlier job.
    pub replaces: bool,
}

impl Deployment {
    pub fn new_id() -> String {
        format!("{:0ID_DIGITS$x}", fastrand::u32(..))
    }

    /// The name of its model and its configuration. An update's live beside the old ones for a time.
    pub fn revision(&self) -> Name {
        match self.is_update {
            true => Name(format!("{}-{}", self.name.stem(), self.id)),
            false => self.name.clone(),
        }
    }

    /// The number of instances to start with, given how many the endpoint has now.
    pub fn count(&self, now: u32) -> u32 {
        let scaled = self.scaling.map_or(now, |it| now.max(it.least).min(it.most));
        self.host.count.unwrap_or(scaled.max(1))
    }

    pub(crate) fn upload(&self) -> Option<&Url> {
        self.data.as_ref().filter(|data| data.is_upload).map(|data| &data.url)
    }

    pub(crate) fn is_asynchronous(&self) -> bool {
        matches!(self.target, Target::Asynchronous { .. })
    }

    /// Fails on variables that SageMaker would refuse, with a message that quotes them all.
    pub fn check_variables(&self) -> Result<(), String> {
        if let Some(long) = self.variables.iter().find(|it| it.value.len() > LONGEST_VARIABLE) {
            let name = &long.name;
            let bytes = long.value.len();
            return Err(format!(
                "{name} has {bytes} bytes, and SageMaker passes on at most {LONGEST_VARIABLE}; \
                 shorten it"
            ));
        }
        let count = self.variables.len();
        let bytes: usize = self.variables.iter().map(|it| it.name.len() + it.value.len()).sum();
        if count > MOST_VARIABLES || bytes > MOST_VARIABLE_BYTES {
            return Err(format!(
                "the container has {count} variables of {bytes} bytes, and SageMaker passes on at \
                 most {MOST_VARIABLES} of {MOST_VARIABLE_BYTES}; give fewer"
            ));
        }
        Ok(())
    }

    pub(crate) fn secrets(&self) -> Vec<String> {
        self.variables.iter().filter(|it| it.is_secret).map(|it| it.value.clone()).collect()
    }
}

/// A name that SageMaker accepts for every kind of resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(String);

impl Name {
    /// The letters and digits of `text`, shortened to leave room for `ending`.
    pub fn like(text: &str, ending: Option<&str>) -> Self {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric());
        let mut name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        let ending = ending.map_or(String::new(), |ending| format!("-{ending}"));
        name.truncate(LONGEST_NAME - ending.len());
        let name = if name.is_empty() { "model" } else { name.trim_end_matches('-') };
        Self(name.to_lowercase() + &ending)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// As much of it as leaves room for a hyphen and a deployment's id.
    pub(crate) fn stem(&self) -> &str {
        &self.0[..self.0.len().min(LONGEST_NAME - 1 - ID_DIGITS)]
    }

    /// One of our commands on this name, as a message suggests it.
    pub fn command(&self, verb: &str) -> String {
        let region = aws::chosen_region().map_or(String::new(), |it| format!(" --region {it}"));
        format!("`plimsoll {verb} {self}{region}`")
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        let fits = (1..=LONGEST_NAME).contains(&text.len());
        if fits && text.bytes().all(is_allowed) && text.trim_matches('-') == text {
            return Ok(Self(text.into()));
        }
        Err(format!(
            "SageMaker takes up to {LONGEST_NAME} letters, digits and inner hyphens, such as {}",
            Self::like(text, None)
        ))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
