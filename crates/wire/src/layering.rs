//! Puts the operator's `--parameters` beneath a request's own.

use serde_json::{Map, Value};

use tasks::parameters::STOP_NAMES;

/// Names that set one thing. A request that gives one replaces the default under any of them.
const ALIKE: [&[&str]; 3] =
    [&STOP_NAMES, &["max_new_tokens", "max_length"], &["min_new_tokens", "min_length"]];

/// `own` over `defaults`. A null is unset, so it leaves the default in force.
pub fn layered(defaults: &Map<String, Value>, mut own: Map<String, Value>) -> Map<String, Value> {
    // A classifier takes a `top_k` of null for every label.
    let means_all = |name: &String| name == "top_k" && !defaults.contains_key(name);
    own.retain(|name, value| !value.is_null() || means_all(name));
    let is_replaced = |name: &str| {
        let mut alike = ALIKE.iter().filter(|names| names.contains(&name)).copied().flatten();
        own.contains_key(name) || alike.any(|&other| own.contains_key(other))
    };
    let mut parameters = defaults.clone();
    parameters.retain(|name, _| !is_replaced(name));
    // They come last so as to win over a default that is nested in `generate_kwargs`, too.
    parameters.extend(own);
    parameters
}

/// Puts `defaults` beneath a whole body's parameters. One of the wrong shape stays as it is, for its reader to refuse.
pub fn with_defaults(mut body: Value, defaults: &Map<String, Value>) -> Value {
    let Some(entries) = body.as_object_mut().filter(|_| !defaults.is_empty()) else { return body };
    match entries.entry("parameters").or_insert(Value::Null) {
        Value::Object(own) => *own = layered(defaults, std::mem::take(own)),
        unset @ Value::Null => *unset = defaults.clone().into(),
        _ => {}
    }
    body
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_requests_own_parameters_win_under_any_of_their_names() {
        let defaults = json!({"seed": 1, "stop": "a"});
        for (own, expected) in [
            (json!(null), defaults.clone()),
            (json!({"seed": null}), defaults.clone()),
            (json!({"seed": 2, "top_k": null}), json!({"seed": 2, "stop": "a", "top_k": null})),
            (json!({"stop_sequences": []}), json!({"seed": 1, "stop_sequences": []})),
            (json!("wrong"), json!("wrong")),
        ] {
            let body = with_defaults(json!({"parameters": own}), defaults.as_object().unwrap());
            assert_eq!(body["parameters"], expected);
        }
        let defaults = json!({"max_new_tokens": 9});
        let body = json!({"parameters": {"max_length": 4}});
        assert_eq!(with_defaults(body.clone(), defaults.as_object().unwrap()), body);
    }
}
