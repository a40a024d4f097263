//! Autoscaling, which belongs to Application Auto Scaling and not to SageMaker.

use serde_json::{Value, json};

use crate::api::{AUTOSCALING, Api, CLOUDWATCH, Call, Called, Cause};
use crate::{Deployment, Error, Name, Patch, Result};

const TRACKING_POLICY: &str = "plimsoll-requests";
const WAKING_POLICY: &str = "plimsoll-wake";
const TRACKING: &str = "TargetTrackingScalingPolicyConfiguration";
/// A new instance takes minutes to start, so one is asked for soon and given up late.
const SCALE_OUT_SECONDS: u32 = 120;
const SCALE_IN_SECONDS: u32 = 600;

#[derive(Clone, Copy)]
pub struct Scaling {
    pub least: u32,
    pub most: u32,
    /// The open requests that each instance should have.
    pub requests: u32,
}

/// The autoscaling that an endpoint has.
#[derive(Clone, Copy)]
pub struct LiveScaling {
    pub least: u32,
    pub most: u32,
    /// The target of our tracking policy, if it has one.
    pub requests: Option<u32>,
}

impl From<Scaling> for LiveScaling {
    fn from(Scaling { least, most, requests }: Scaling) -> Self {
        Self { least, most, requests: Some(requests) }
    }
}

impl LiveScaling {
    /// The flags of `deploy` that set it.
    pub(crate) fn flags(self) -> String {
        let Self { least, most, requests } = self;
        let target = requests.map_or(String::new(), |it| format!(" --target-requests {it}"));
        format!("--min-count {least} --max-count {most}{target}")
    }
}

/// One variant of an endpoint, as something to scale.
pub struct Scalable<'a> {
    pub endpoint: &'a Name,
    pub variant: &'a str,
    pub is_asynchronous: bool,
}

/// The calls that set up a deployment's autoscaling, if it has any.
pub fn calls(deployment: &Deployment, variant: &str) -> Vec<Call> {
    let mut calls = unpatched(deployment, variant);
    let takes_patches = |call: &&mut Call| call.request["PolicyName"] != WAKING_POLICY;
    calls
        .iter_mut()
        .filter(takes_patches)
        .for_each(|call| Patch::apply_all(&deployment.patches, call));
    calls
}

pub fn unpatched(deployment: &Deployment, variant: &str) -> Vec<Call> {
    let scalable = Scalable::of(deployment, variant);
    deployment.scaling.map_or(Vec::new(), |it| {
        scalable.calls(it.least, it.most, Some(scalable.tracking(it.requests)))
    })
}

/// Sends such calls. Each replaces what an earlier run made.
pub fn apply(api: &Api, calls: Vec<Call>) -> Called<()> {
    let mut reply = Value::Null;
    for mut call in calls {
        if call.operation == "PutMetricAlarm" {
            call.request["AlarmActions"] = json!([reply["PolicyARN"]]);
        }
        reply = api.call(&call)?;
    }
    Ok(())
}

impl<'a> Scalable<'a> {
    pub fn of(deployment: &'a Deployment, variant: &'a str) -> Self {
        Self { endpoint: &deployment.name, variant, is_asynchronous: deployment.is_asynchronous() }
    }

    fn id(&self) -> String {
        format!("endpoint/{}/variant/{}", self.endpoint, self.variant)
    }

    fn call(&self, operation: &str, fields: Value) -> Call {
        let mut request = json!({
            "ServiceNamespace": "sagemaker",
            "ResourceId": self.id(),
            "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        });
        fields.as_object().into_iter().flatten().for_each(|(name, it)| request[name] = it.clone());
        Call::new(&AUTOSCALING, operation, request)
    }

    fn alarm(&self) -> String {
        format!("{WAKING_POLICY}/{}", self.endpoint)
    }

    fn dimensions(&self) -> Value {
        json!([{"Name": "EndpointName", "Value": self.endpoint.as_str()}])
    }

    /// Requests differ too much in length for their rate to show the load, so this counts open ones.
    fn tracking(&self, requests: u32) -> Value {
        let mut policy = json!({
            "TargetValue": f64::from(requests),
            "ScaleOutCooldown": SCALE_OUT_SECONDS,
            "ScaleInCooldown": SCALE_IN_SECONDS,
        });
        if self.is_asynchronous {
            policy["CustomizedMetricSpecification"] = json!({
                "MetricName": "ApproximateBacklogSizePerInstance",
                "Namespace": "AWS/SageMaker",
                "Dimensions": self.dimensions(),
                "Statistic": "Average",
            });
        } else {
            let metric = "SageMakerVariantConcurrentRequestsPerModelHighResolution";
            policy["PredefinedMetricSpecification"] = json!({"PredefinedMetricType": metric});
        }
        policy
    }

    fn calls(&self, least: u32, most: u32, tracking: Option<Value>) -> Vec<Call> {
        let range = json!({"MinCapacity": least, "MaxCapacity": most});
        let mut calls = vec![self.call("RegisterScalableTarget", range)];
        calls.extend(tracking.map(|tracking| {
            let policy = json!({"PolicyName": TRACKING_POLICY, "PolicyType": "TargetTrackingScaling", TRACKING: tracking});
            self.call("PutScalingPolicy", policy)
        }));
        if least == 0 {
            calls.extend(self.waking());
        }
        calls
    }

    /// With no instance, tracking would leave requests waiting until there were more than its target.
    fn waking(&self) -> [Call; 2] {
        let policy = json!({
            "PolicyName": WAKING_POLICY,
            "PolicyType": "StepScaling",
            "StepScalingPolicyConfiguration": {
                "AdjustmentType": "ChangeInCapacity",
                "MetricAggregationType": "Average",
                "Cooldown": SCALE_IN_SECONDS,
                "StepAdjustments": [{"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}],
            },
        });
        let alarm = json!({
            "AlarmName": self.alarm(),
            "Namespace": "AWS/SageMaker",
            "MetricName": "HasBacklogWithoutCapacity",
            "Dimensions": self.dimensions(),
            "Statistic": "Average",
            "Period": 60,
            "EvaluationPeriods": 1,
            "Threshold": 1,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            "AlarmActions": [POLICY_ARN],
        });
        [self.call("PutScalingPolicy", policy), Call::new(&CLOUDWATCH, "PutMetricAlarm", alarm)]
    }

    /// The least and the most instances, if the variant scales.
    pub fn range(&self, api: &Api) -> Called<Option<[u32; 2]>> {
        if !AUTOSCALING.is_beside_sagemaker() {
            return Ok(None);
        }
        let request = json!({"ServiceNamespace": "sagemaker", "ResourceIds": [self.id()]});
        let call = Call::new(&AUTOSCALING, "DescribeScalableTargets", request);
        let targets = api.list(call, "ScalableTargets", 1)?;
        let count = |count: &Value| count.as_u64().unwrap_or(0) as u32;
        Ok(targets.first().map(|it| [&it["MinCapacity"], &it["MaxCapacity"]].map(count)))
    }

    /// Its range and its target, if it scales.
    pub fn read(&self, api: &Api) -> Called<Option<LiveScaling>> {
        let Some([least, most]) = self.range(api)? else { return Ok(None) };
        let policies = self.policies(api)?;
        let ours = policies.iter().find(|it| it["PolicyName"] == TRACKING_POLICY);
        let target = ours.and_then(|it| it[TRACKING]["TargetValue"].as_f64());
        Ok(Some(LiveScaling { least, most, requests: target.map(|it| it.ceil() as u32) }))
    }

    fn policies(&self, api: &Api) -> Called<Vec<Value>> {
        api.list(self.call("DescribeScalingPolicies", Value::Null), "ScalingPolicies", usize::MAX)
    }

    /// The calls that would bring its autoscaling back once it is deregistered. It fails if someone
    /// else has added to that, since deregistering deletes their work too.
    pub fn restoration(&self, api: &Api, live: LiveScaling) -> Result<Vec<Call>> {
        let policies = self.policies(api)?;
        let schedules = self.call("DescribeScheduledActions", Value::Null);
        let is_foreign =
            |it: &Value| it["PolicyName"] != TRACKING_POLICY && it["PolicyName"] != WAKING_POLICY;
        if policies.iter().any(is_foreign)
            || !api.list(schedules, "ScheduledActions", 1)?.is_empty()
        {
            return Err(Error(format!(
                "SageMaker changes the type of instance only with autoscaling off, and {} has \
                 policies or schedules that `deploy` did not make; keep the type, or deregister it \
                 yourself",
                self.id()
            )));
        }
        Ok(self.calls(
            live.least,
            live.most,
            policies.iter().find_map(|it| it.get(TRACKING)).cloned(),
        ))
    }

    /// Turns autoscaling off, which deletes its policies and the alarms that they made.
    pub fn deregister(&self, api: &Api) -> Called<()> {
        unless_missing(api.call(&self.call("DeregisterScalableTarget", Value::Null)))
    }

    /// Removes the one alarm that is ours and not a policy's, which is charged for.
    pub fn remove_alarm(&self, api: &Api) -> Called<()> {
        if !self.is_asynchronous || !CLOUDWATCH.is_beside_sagemaker() {
            return Ok(());
        }
        unless_missing(api.call(&Call::new(
            &CLOUDWATCH,
            "DeleteAlarms",
            json!({"AlarmNames": [self.alarm()]}),
        )))
    }
}

/// Stands in a dry run for the ARN of the policy before the alarm.
pub const POLICY_ARN: &str = "(the policy's ARN)";

fn unless_missing(reply: Called<Value>) -> Called<()> {
    match reply {
        Err(refusal) if refusal.cause != Cause::Missing => Err(refusal),
        _ => Ok(()),
    }
}
