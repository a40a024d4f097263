//! `--patch`: fields of the user's own, merged into our calls.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::api::Call;
use crate::calls::{Inherited, unpatched};
use crate::{Deployment, scaling};

const FORM: &str = r#"it takes an object of calls, such as {"CreateEndpointConfig":{"ProductionVariants":[{"EnableSSMAccess":true}]}}"#;
/// The fields by which we find and remove what we made.
const RESERVED: [&str; 12] = [
    "/ModelName",
    "/EndpointConfigName",
    "/EndpointName",
    "/TransformJobName",
    "/ProductionVariants/0/ModelName",
    "/ProductionVariants/0/VariantName",
    "/Tags",
    "/ServiceNamespace",
    "/ResourceId",
    "/ScalableDimension",
    "/PolicyName",
    "/AlarmName",
];

/// The fields to merge into each operation's request.
#[derive(Clone, Debug)]
pub struct Patch(Map<String, Value>);

impl FromStr for Patch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let calls: Map<_, _> =
            serde_json::from_str(text).map_err(|error| format!("{FORM}; {error}"))?;
        // A field of a request becomes a keyword in the dry run's script.
        let is_field = |name: &String| {
            name.starts_with(|first: char| first.is_ascii_uppercase())
                && name.bytes().all(|it| it.is_ascii_alphanumeric())
        };
        let is_request =
            |fields: &Value| fields.as_object().is_some_and(|it| it.keys().all(is_field));
        if calls.values().all(is_request) { Ok(Self(calls)) } else { Err(FORM.into()) }
    }
}

impl Patch {
    pub(crate) fn all_for<'a>(patches: &'a [Self], operation: &str) -> Vec<&'a Value> {
        patches.iter().filter_map(|patch| patch.0.get(operation)).collect()
    }

    pub(crate) fn apply_all(patches: &[Self], call: &mut Call) {
        Self::merge_all(patches, &call.operation, &mut call.request);
    }

    pub(crate) fn merge_all(patches: &[Self], operation: &str, fields: &mut Value) {
        Self::all_for(patches, operation).into_iter().for_each(|it| merge(fields, it));
    }
}

impl Deployment {
    /// Fails on a patch that would have no effect, or would make us lose track of a resource.
    pub fn check_patches(&self) -> Result<(), String> {
        let inherited = Inherited::default();
        let mut calls =
            Vec::from_iter(unpatched(self, &inherited, |_| "").into_iter().map(|it| it.1));
        calls.extend(scaling::unpatched(self, &inherited.variant));
        let mut operations = Vec::from_iter(calls.iter().map(|call| call.operation.clone()));
        operations.dedup();
        let mut named = self.patches.iter().flat_map(|patch| patch.0.keys());
        if let Some(unknown) = named.find(|name| !operations.contains(name)) {
            return Err(format!(
                "--patch names {unknown:?}, and this deployment's calls are {}",
                operations.join(", ")
            ));
        }
        for mut call in calls {
            let before = call.request.clone();
            Patch::apply_all(&self.patches, &mut call);
            if let Some(field) =
                RESERVED.iter().find(|it| before.pointer(it) != call.request.pointer(it))
            {
                return Err(format!(
                    "--patch changes {}{field}, by which `deploy` finds what it made; use --name or --tag",
                    call.operation
                ));
            }
        }
        Ok(())
    }
}

/// JSON Merge Patch (RFC 7396), except that lists of objects merge by position, so that a field can
/// be added to a production variant.
fn merge(target: &mut Value, patch: &Value) {
    match (target, patch) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes {
                match change {
                    Value::Null => drop(fields.shift_remove(name)),
                    _ => merge(fields.entry(name).or_insert(Value::Null), change),
                }
            }
        }
        (Value::Array(items), Value::Array(changes))
            if changes.first().is_some_and(Value::is_object) =>
        {
            items.resize(items.len().max(changes.len()), Value::Null);
            items.iter_mut().zip(changes).for_each(|(item, change)| merge(item, change));
        }
        (target, Value::Object(_)) => {
            *target = Map::new().into();
            merge(target, patch);
        }
        (target, _) => *target = patch.clone(),
    }
}
