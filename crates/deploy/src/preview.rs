//! A deployment as its calls, and as a Python script that makes them with boto3.

use serde_json::{Value, json};

use crate::Deployment;
use crate::api::Call;
use crate::calls::{Inherited, calls};
use crate::scaling::{self, POLICY_ARN};

const HIDDEN: &str = "(hidden)";
const UPDATE: &str = "\
# A dry run does not look at the endpoint. An update keeps its number of instances, autoscaling, VPC,
# isolation, key, tags and serverless size unless a flag sets them. Then it gives the endpoint any
# --tag, and removes the old configuration and model. The script below does none of this.

";

/// The text that `--dry-run` prints. It holds no secret.
pub fn preview(deployment: &Deployment) -> String {
    let inherited = Inherited::default();
    let calls = calls(deployment, &inherited, |it| if it.is_secret { HIDDEN } else { &it.value });
    let mut calls = Vec::from_iter(calls.into_iter().map(|(_, call)| call));
    calls.extend(scaling::calls(deployment, &inherited.variant));
    let mut text = String::from(if deployment.is_update { UPDATE } else { "" });
    if let Some(url) = deployment.upload() {
        text += &format!("# First the model is uploaded to {}\n\n", json!(url.to_string()));
    }
    text.extend(calls.iter().map(|call| format!("{call}\n")));
    text + &script(deployment, &calls)
}

fn script(deployment: &Deployment, calls: &[Call]) -> String {
    let mut script = "# The same in Python, with boto3\nimport os\n\nimport boto3\n\n".to_owned();
    // boto3 reads `AWS_DEFAULT_REGION`, but not `AWS_REGION`, which `deploy` prefers.
    let region = aws::chosen_region()
        .map_or(r#"os.environ.get("AWS_REGION") or None"#.into(), |it| json!(it).to_string());
    let mut service = "";
    for Call { service: next, operation, request } in calls {
        let client = next.name.replace('-', "_");
        if std::mem::replace(&mut service, next.name) != next.name {
            script += &format!("{client} = boto3.client(\"{service}\", region_name={region})\n");
        }
        let result = if operation == "PutScalingPolicy" { "policy = " } else { "" };
        script +=
            &format!("{result}{client}.{}(\n{})\n", snake_case(operation), arguments(request));
        let (waiter, field) = match operation.as_str() {
            "CreateEndpoint" | "UpdateEndpoint" => ("endpoint_in_service", "EndpointName"),
            "CreateTransformJob" => ("transform_job_completed_or_stopped", "TransformJobName"),
            _ => continue,
        };
        script +=
            &format!("{client}.get_waiter(\"{waiter}\").wait({field}=\"{}\")\n", deployment.name);
    }
    // Inside a string a quote follows a backslash, so one that follows a space begins a key.
    for variable in deployment.variables.iter().filter(|it| it.is_secret) {
        let name = json!(variable.name);
        let from_environment = format!(" {name}: os.environ[{name}]");
        script = script.replace(&format!(" {name}: \"{HIDDEN}\""), &from_environment);
    }
    script
}

fn snake_case(operation: &str) -> String {
    let lower = |letter: char| match letter.is_ascii_uppercase() {
        true => format!("_{}", letter.to_ascii_lowercase()),
        false => letter.into(),
    };
    operation.chars().map(lower).collect::<String>().trim_start_matches('_').into()
}

fn arguments(request: &Value) -> String {
    let argument = |(name, value): (&String, &Value)| match name.as_str() {
        "AlarmActions" if value[0] == POLICY_ARN => {
            format!("    {name}=[policy[\"PolicyARN\"]],\n")
        }
        _ => format!("    {name}={},\n", python(value, 1)),
    };
    request.as_object().into_iter().flatten().map(argument).collect()
}

/// A value as a Python literal, whose last line is indented `depth` times.
fn python(value: &Value, depth: usize) -> String {
    let indent = "    ".repeat(depth);
    let line = |key: String, value| format!("{indent}    {key}{},\n", python(value, depth + 1));
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Array(items) => {
            format!(
                "[\n{}{indent}]",
                String::from_iter(items.iter().map(|it| line(String::new(), it)))
            )
        }
        Value::Object(fields) => {
            let lines = fields.iter().map(|(key, it)| line(format!("{}: ", json!(key)), it));
            format!("{{\n{}{indent}}}", String::from_iter(lines))
        }
        Value::Number(_) | Value::String(_) => value.to_string(),
    }
}
