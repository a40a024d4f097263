//! As much of JSON Schema as it takes to read and force arguments that are not written in JSON.

use std::collections::HashSet;

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::parameters::tools::Tool;

/// Is told each keyword that a grammar will not enforce.
pub type Lacks<'a> = &'a mut dyn FnMut(&str);

const KINDS: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
static ANYTHING: Value = Value::Bool(true);
/// Keywords that narrow a value, and which count only where they stand beside its type.
const NARROWING: [&str; 14] = [
    "properties",
    "required",
    "items",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];
const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)\
     |[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29";
const TIME: &str =
    r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const HOST: &str = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";

/// The schema that a grammar holds a tool's arguments to. A function takes no argument that it has
/// not declared, unless it says so.
pub fn arguments_schema(tool: &Tool) -> Value {
    let mut schema = tool.parameters().as_object().cloned().unwrap_or_default();
    if schema.is_empty() || schema.contains_key("properties") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.entry("type").or_insert("object".into());
    schema.into()
}

/// A copy whose references hold once their document is at `pointer` in another.
pub fn moved(schema: &Value, pointer: &str) -> Value {
    match schema {
        Value::Array(items) => items.iter().map(|item| moved(item, pointer)).collect(),
        Value::Object(members) => {
            let member = |(key, value): (&String, &Value)| match value.as_str() {
                Some(target) if key == "$ref" && target.starts_with('#') => {
                    (key.clone(), format!("#{pointer}{}", &target[1..]).into())
                }
                _ => (key.clone(), moved(value, pointer)),
            };
            members.iter().filter(|(key, _)| *key != "$id").map(member).collect()
        }
        other => other.clone(),
    }
}

/// The object that a whole schema only refers to, as pydantic's does for a recursive model.
pub fn resolved(root: &Value) -> &Value {
    Schema(root).target(root).filter(|target| target.is_object()).unwrap_or(root)
}

/// A whole schema, in which references are looked up.
#[derive(Clone, Copy)]
pub struct Schema<'a>(pub &'a Value);

/// One thing that a value may be.
pub struct Case<'a> {
    pub kind: &'a str,
    pub constant: Option<&'a Value>,
    keywords: &'a Value,
}

pub struct Member<'a> {
    pub key: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

impl<'a> Schema<'a> {
    fn target(self, of: &Value) -> Option<&'a Value> {
        self.0.pointer(of["$ref"].as_str()?.strip_prefix('#')?)
    }

    /// A part of it, as a schema of its own.
    pub fn part(self, part: &Value) -> Value {
        let mut alone = if part.is_object() { moved(part, "/$defs/all") } else { json!({}) };
        if alone != *part {
            alone["$defs"] = json!({"all": moved(self.0, "/$defs/all")});
        }
        alone
    }

    /// The cases of a part, through its references and unions.
    pub fn cases(self, of: &'a Value, lacks: Lacks) -> Vec<Case<'a>> {
        let mut cases = Vec::new();
        let mut seen = HashSet::new();
        let mut unvisited = vec![of];
        while let Some(keywords) = unvisited.pop() {
            if !seen.insert(std::ptr::from_ref(keywords)) || keywords == false {
                continue;
            }
            present(keywords, &["not", "if"], lacks);
            let list = |key| keywords.get(key).and_then(Value::as_array).map(Vec::as_slice);
            let only = list("allOf").filter(|all| all.len() == 1);
            let inner = self.target(keywords).map(std::slice::from_ref);
            if let Some(inner) = inner.or(list("anyOf")).or(list("oneOf")).or(only) {
                present(keywords, &NARROWING, lacks);
                unvisited.extend(inner.iter().rev());
                continue;
            }
            present(keywords, &["allOf", "$ref"], lacks);
            let case = |kind| Case { kind, constant: None, keywords };
            let constants = keywords.get("const").map(std::slice::from_ref).or(list("enum"));
            match (constants, &keywords["type"]) {
                (Some(constants), _) => cases.extend(
                    constants.iter().map(|it| Case { constant: Some(it), ..case(kind_of(it)) }),
                ),
                (None, Value::String(kind)) => cases.push(case(kind)),
                (None, Value::Array(kinds)) => {
                    cases.extend(kinds.iter().filter_map(Value::as_str).map(case))
                }
                (None, _) if keywords.get("properties").is_some() => cases.push(case("object")),
                (None, _) => cases.extend(KINDS.map(case)),
            }
        }
        cases
    }

    /// The cases of one of the arguments.
    pub fn cases_of_member(self, key: &str) -> Vec<Case<'a>> {
        let objects = self.cases(self.0, &mut |_| ());
        let declared = objects.iter().find_map(|it| it.keywords["properties"].get(key));
        let of = declared.or_else(|| objects.first()?.free_members());
        self.cases(of.unwrap_or(&ANYTHING), &mut |_| ())
    }
}

impl<'a> Case<'a> {
    /// Whether a value has its type.
    pub fn admits(&self, value: &Value) -> bool {
        let kind = if self.kind == "integer" { "number" } else { self.kind };
        match self.constant {
            Some(constant) => constant == value,
            None => kind == kind_of(value),
        }
    }

    /// As a schema, with only its own type.
    pub fn alone(&self) -> Value {
        let mut keywords = self.keywords.as_object().cloned().unwrap_or_default();
        keywords.insert("type".into(), self.kind.into());
        keywords.into()
    }

    /// The keys that an object declares or requires.
    pub fn members(&self, lacks: Lacks) -> Vec<Member<'a>> {
        let others = ["minProperties", "maxProperties", "patternProperties", "propertyNames"];
        present(self.keywords, &others, lacks);
        present(self.keywords, &["dependentRequired", "dependentSchemas"], lacks);
        let properties = &self.keywords["properties"];
        let required = || self.keywords["required"].as_array().into_iter().flatten();
        let names: HashSet<_> = required().filter_map(Value::as_str).collect();
        let declared = properties.as_object().into_iter().flatten().map(|(key, it)| (&**key, it));
        let undeclared = required().filter_map(Value::as_str);
        let undeclared = undeclared.filter(|&key| properties.get(key).is_none());
        let other = self.keywords.get("additionalProperties").unwrap_or(&ANYTHING);
        (declared.chain(undeclared.map(|key| (key, other))))
            .filter(|(_, schema)| *schema != false)
            .map(|(key, schema)| Member { key, schema, is_required: names.contains(key) })
            .collect()
    }

    /// The schema of the values of an object that declares no key, as a dictionary does.
    pub fn free_members(&self) -> Option<&'a Value> {
        let others = self.keywords.get("additionalProperties").unwrap_or(&ANYTHING);
        Some(others).filter(|&others| others != false && self.members(&mut |_| ()).is_empty())
    }

    /// The schema of an array's items, and how many there are at least and at most.
    pub fn items(&self, lacks: Lacks) -> (&'a Value, u64, Option<u64>) {
        present(self.keywords, &["prefixItems", "contains", "uniqueItems"], lacks);
        let items = self.keywords.get("items").unwrap_or(&ANYTHING);
        let most = self.keywords["maxItems"].as_u64();
        (items, self.keywords["minItems"].as_u64().unwrap_or(0), most)
    }

    /// A Lark terminal for the text of a string.
    pub fn text_pattern(&self, lacks: Lacks) -> String {
        let least = self.keywords["minLength"].as_u64().unwrap_or(0);
        let most = self.keywords["maxLength"].as_u64().map_or(String::new(), |it| it.to_string());
        let mut patterns = vec![format!("(?s:.{{{least},{most}}})")];
        if let Some(pattern) = self.keywords["pattern"].as_str() {
            // A schema's pattern may match anywhere, unless it is anchored.
            let (before, rest) = pattern.strip_prefix('^').map_or((".*", pattern), |it| ("", it));
            let anchored = rest.strip_suffix('$').filter(|it| !it.ends_with('\\'));
            let (inner, after) = anchored.map_or((rest, ".*"), |it| (it, ""));
            patterns.push(format!("{before}(?:{inner}){after}"));
        }
        if let Some(name) = self.keywords["format"].as_str() {
            match format_pattern(name) {
                Some(pattern) => patterns.push(pattern),
                None => lacks("format"),
            }
        }
        let terminals = patterns.iter().map(|it| format!("/{}/", regex_to_lark(it, "dw")));
        terminals.collect::<Vec<_>>().join(" & ")
    }
}

fn format_pattern(name: &str) -> Option<String> {
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("({DATE})T{TIME}"),
        "duration" => "P([0-9]+[YMWD]|T[0-9]+[HMS]|T[0-9]+H[0-9]+M|[0-9]+DT[0-9]+H)".into(),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "hostname" => HOST.into(),
        "email" => format!(r"[\w+-]+(\.[\w+-]+)*@{HOST}"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}".into(),
        "uri" => r"[a-z][a-z0-9+.-]*:([\w.~:/?@!$&'()*+,;=-]|%[0-9A-F]{2})+(#[\w.~-]*)?".into(),
        _ => return None,
    })
}

fn present(keywords: &Value, names: &[&str], lacks: Lacks) {
    let is_set = |name: &&&str| keywords.get(**name).is_some_and(|value| value != false);
    names.iter().filter(is_set).for_each(|name| lacks(name));
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
