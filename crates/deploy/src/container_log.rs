//! The end of a container's log. SageMaker's own reason is seldom more than "it failed /ping".

use aws::Service;
use serde_json::json;

use crate::api::{Api, JsonService, Refusal};
use crate::resource::{Kind, Resource};

const LOGS: JsonService = JsonService { service: Service::LOGS, target: "Logs_20140328" };
const LINES: usize = 20;

pub fn group(resource: Resource) -> String {
    match resource.kind {
        Kind::Job => "/aws/sagemaker/TransformJobs".into(),
        _ => format!("/aws/sagemaker/Endpoints/{}", resource.name),
    }
}

/// The last lines since `start`, in seconds of Unix time. None if they cannot be read.
pub fn tail(resource: Resource, start: f64) -> Vec<String> {
    // A stand-in for SageMaker has no logs at AWS.
    if Service::SAGEMAKER.has_custom_address() && !Service::LOGS.has_custom_address() {
        return Vec::new();
    }
    read(resource, start).unwrap_or_else(|refusal| {
        tracing::warn!("cannot read the container's log: {refusal}");
        Vec::new()
    })
}

fn read(resource: Resource, start: f64) -> Result<Vec<String>, Refusal> {
    let (api, group): (&Api, _) = (resource.api, group(resource));
    let request = match resource.kind {
        Kind::Job => {
            json!({"logGroupName": group, "logStreamNamePrefix": format!("{}/", resource.name)})
        }
        _ => json!({"logGroupName": group, "orderBy": "LastEventTime", "descending": true}),
    };
    let reply = api.call(&LOGS, "DescribeLogStreams", &request)?;
    let streams = reply["logStreams"].as_array().into_iter().flatten();
    // SageMaker writes a stream of its own beside the container's.
    let mut names = streams.filter_map(|stream| stream["logStreamName"].as_str());
    let Some(name) = names.find(|name| !name.ends_with("/data-log")) else { return Ok(Vec::new()) };
    let request = json!({
        "logGroupName": group,
        "logStreamName": name,
        "startTime": (start * 1000.0) as u64,
        "startFromHead": false,
        "limit": LINES,
    });
    let reply = api.call(&LOGS, "GetLogEvents", &request)?;
    let events = reply["events"].as_array().into_iter().flatten().take(LINES);
    Ok(events.filter_map(|event| event["message"].as_str()).map(|line| api.quote(line)).collect())
}
