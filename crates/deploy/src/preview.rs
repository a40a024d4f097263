//! A deployment as its calls, and as a Python script that makes them with boto3.

use serde_json::{Value, json};

use crate::Deployment;
use crate::calls::calls;
use crate::resource::Kind;

const HIDDEN: &str = "(hidden)";
/// boto3 reads `AWS_DEFAULT_REGION`, but not `AWS_REGION`, which `deploy` prefers.
const PREAMBLE: &str = r#"# The same in Python, with boto3
import os

import boto3

sagemaker = boto3.client("sagemaker", region_name=os.environ.get("AWS_REGION") or None)
"#;

/// The text that `--dry-run` prints. It holds no secret.
pub fn preview(deployment: &Deployment) -> String {
    let calls = calls(deployment, |it| if it.is_secret { HIDDEN } else { &it.value });
    let mut text = String::new();
    if let Some(data) = deployment.data.as_ref().filter(|data| data.is_upload) {
        text += &format!("# First the model is uploaded to {}\n\n", json!(data.url.to_string()));
    }
    for (kind, request) in &calls {
        text += &format!("# Create{}\n{request:#}\n\n", kind.noun());
    }
    text + &script(deployment, &calls)
}

fn script(deployment: &Deployment, calls: &[(Kind, Value)]) -> String {
    let mut script = PREAMBLE.to_owned();
    for (kind, request) in calls {
        let (method, waiter) = match kind {
            Kind::Model => ("create_model", None),
            Kind::Configuration => ("create_endpoint_config", None),
            Kind::Endpoint => ("create_endpoint", Some("endpoint_in_service")),
            Kind::Job => ("create_transform_job", Some("transform_job_completed_or_stopped")),
        };
        script += &format!("sagemaker.{method}(\n{})\n", arguments(request));
        if let Some(waiter) = waiter {
            let name = format!("{}=\"{}\"", kind.name_field(), deployment.name);
            script += &format!("sagemaker.get_waiter(\"{waiter}\").wait({name})\n");
        }
    }
    // Inside a string a quote follows a backslash, so one that follows a space begins a key.
    for variable in deployment.variables.iter().filter(|it| it.is_secret) {
        let name = json!(variable.name);
        let from_environment = format!(" {name}: os.environ[{name}]");
        script = script.replace(&format!(" {name}: \"{HIDDEN}\""), &from_environment);
    }
    script
}

/// The requests hold no boolean or null, so their JSON is also Python.
fn arguments(request: &Value) -> String {
    let argument = |(name, value): (&String, &Value)| {
        format!("    {name}={},\n", format!("{value:#}").replace('\n', "\n    "))
    };
    request.as_object().into_iter().flatten().map(argument).collect()
}
