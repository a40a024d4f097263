//! How deep a JSON schema can lead its compiler, which recurses through references too.

use std::collections::HashMap;

use serde_json::Value;

/// An upper bound. A path follows each distinct reference once at most, since a second time would
/// be a cycle, and from no deeper than the deepest place where that reference stands.
pub fn schema_depth(schema: &Value) -> usize {
    let mut references = HashMap::new();
    let (mut deepest, mut unvisited) = (0, vec![(schema, 1)]);
    while let Some((value, depth)) = unvisited.pop() {
        deepest = depth.max(deepest);
        if let Some(target) = value["$ref"].as_str() {
            let known: &mut usize = references.entry(target).or_default();
            *known = depth.max(*known);
        }
        let members = value.as_object().into_iter().flat_map(|members| members.values());
        let children = members.chain(value.as_array().into_iter().flatten());
        unvisited.extend(children.map(|child| (child, depth + 1)));
    }
    deepest + references.values().sum::<usize>()
}
