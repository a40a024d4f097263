//! The grammar of a whole answer: free reasoning, and then calls in the model's own syntax, or
//! content in the form that the request asks for.

use serde_json::{Value, json};

use super::harmony::{CHANNEL, MESSAGE};
use super::lark::{ANY_TEXT, Lark, any_of, literal};
use super::notation::{gemma, json, tags};
use super::offer::Offer;
use super::protocol::{ENDS, Protocol, START, Start};
use super::reader::ID_LENGTH;
use super::schema::{arguments_schema, moved};
use super::syntax::{HARMONY, NO_TOOL, Notation, Reasoning, Several, Step, Syntax};
use crate::error::Error;
use crate::input::{Grammar, Notices};
use crate::parameters::tools::{Tool, Tools};

/// Around marks. Left free, a small model can spend its whole length on white space.
const SPACE: &str = r"/[ \n]{1,2}/?";

/// `format` is what the request asks of the content. `None` leaves the model free.
pub fn grammar(
    protocol: &Protocol,
    start: Start,
    format: Option<&Grammar>,
    notices: &mut Notices,
) -> Result<Option<Grammar>, Error> {
    let has_reasoning = protocol.reasoning.is_some() && start != Start::Answer;
    if !protocol.needs_grammar() && (format.is_none() || !has_reasoning && protocol.tools.is_none())
    {
        return Ok(format.cloned());
    }
    let mut lark = Lark::new(protocol);
    let whole = match protocol.reasoning.filter(|_| has_reasoning) {
        None => answer(&mut lark, format, None),
        Some(Reasoning::Harmony) => messages(&mut lark, format),
        Some(Reasoning::Marked(marks)) => {
            let thought = lark.text_until(ANY_TEXT, "", marks.close);
            let rest = format!("{thought} {SPACE} {}", answer(&mut lark, format, None));
            match start {
                Start::Reasoning => rest,
                _ => {
                    let direct = answer(&mut lark, format, Some(marks.open));
                    format!("{} {} {rest} | {direct}", lark.mark(marks.open), literal(marks.label))
                }
            }
        }
    };
    lark.finish(&whole, notices).map(Some)
}

/// What follows any reasoning. Free text may not begin with the mark that would open `reasoning`.
fn answer(lark: &mut Lark, format: Option<&Grammar>, reasoning: Option<&str>) -> String {
    let protocol = lark.protocol;
    let Some((offer, syntax)) = protocol.tools.as_ref().filter(|(_, it)| **it != HARMONY) else {
        return content(lark, format);
    };
    if let (Some(Grammar::Json { schema, strict }), [Step::Object(key)], true) =
        (format, syntax.call, syntax.is_unmarked() && !offer.is_required)
    {
        return lark.json(call_or_content(offer, key, schema), *strict);
    }
    let calls = calls(lark, offer, syntax);
    let opens = any_of(syntax.opens.iter().map(|mark| lark.mark(mark)).collect());
    let only_calls = format!("{opens} {calls}");
    if offer.is_required || protocol.uses_tgi_method() {
        return only_calls;
    } else if format.is_some() {
        return any_of(vec![only_calls, content(lark, format)]);
    }
    let starts = reasoning.into_iter().chain(syntax.is_unmarked().then_some("{"));
    let starts = starts.filter(|mark| protocol.special(mark).is_none());
    let exclusions: String =
        starts.map(|mark| format!(r" & ~(/\s*/ {} {ANY_TEXT})", literal(mark))).collect();
    let text = lark.without(&format!("{ANY_TEXT}{exclusions}"), syntax.opens);
    let lead = |mark: &&str| if mark.is_empty() { literal("") } else { lark.then(&text, "", mark) };
    let leads = any_of(syntax.opens.iter().map(lead).collect());
    format!("({text} | {leads} {calls})")
}

fn content(lark: &mut Lark, format: Option<&Grammar>) -> String {
    format.map_or(ANY_TEXT.into(), |format| lark.part(format.clone()))
}

/// Where a call is a bare object, it begins as an answer in JSON does, so one schema has both.
fn call_or_content(offer: &Offer, key: &str, content: &Value) -> Value {
    let call = |(tool, index): (&Tool, usize)| {
        let arguments = moved(&arguments_schema(tool), &format!("/anyOf/{index}/properties/{key}"));
        json!({
            "type": "object",
            "properties": {"name": {"const": tool.name}, key: arguments},
            "required": ["name", key],
            "additionalProperties": false,
        })
    };
    let calls = offer.callable().zip(1..).map(call);
    json!({"anyOf": Vec::from_iter([moved(content, "/anyOf/0")].into_iter().chain(calls))})
}

/// What follows the first opening mark.
fn calls(lark: &mut Lark, offer: &Offer, syntax: &Syntax) -> String {
    let declining = lark.protocol.may_decline().then(no_tool).unwrap_or_default();
    let tools = offer.callable().chain(declining.0.iter());
    let calls = tools.map(|tool| steps(lark, syntax.call, tool)).collect();
    let call = lark.rule(&any_of(calls));
    let more = |between: String| match offer.is_parallel {
        true => format!("({between} {call})*"),
        false => String::new(),
    };
    match syntax.several {
        Several::Never => call.clone(),
        Several::Listed => format!(r#"/ ?\[/ {call} {} "]""#, more("/, ?/".into())),
        Several::Repeated(space) => {
            format!("{call} {}", more(format!("{} {}", literal(space), lark.mark(syntax.opens[0]))))
        }
    }
}

pub fn no_tool() -> Tools {
    let tool = json!({"name": NO_TOOL, "description": "Choose this to answer in words"});
    Tools::read(&json!([tool])).expect("it is a valid tool")
}

fn steps(lark: &mut Lark, steps: &[Step], tool: &Tool) -> String {
    let step = |step: &Step| match step {
        Step::Mark(mark) => lark.mark(mark),
        Step::Space(space) => literal(space),
        Step::Name => literal(&tool.name),
        Step::Id => format!("/[a-zA-Z0-9]{{{ID_LENGTH}}}/"),
        Step::Optional(inner) => format!("({})?", self::steps(lark, inner, tool)),
        Step::Object(key) => {
            let start = literal(&format!(r#"{{"name": "{}", "{key}": "#, tool.name));
            format!(r#"{start} {} "}}""#, json::grammar(lark, tool))
        }
        Step::Arguments(Notation::Json) => json::grammar(lark, tool),
        Step::Arguments(Notation::Named) => json::named_grammar(lark, tool),
        Step::Arguments(Notation::Tags) => tags::grammar(lark, tool),
        Step::Arguments(Notation::Gemma) => gemma::grammar(lark, tool),
    };
    steps.iter().map(step).collect::<Vec<_>>().join(" ")
}

/// Harmony's messages: perhaps analysis, and then a call or the final one.
fn messages(lark: &mut Lark, format: Option<&Grammar>) -> String {
    let [channel, message, start, stop] =
        [CHANNEL, MESSAGE, START, ENDS[1]].map(|it| lark.mark(it));
    let text = lark.text_until(ANY_TEXT, "", ENDS[0]);
    let aside = |name| format!(r#"({channel} "{name}" {message} {text} {start} "assistant")?"#);
    let mut asides = aside("analysis");
    let mut lasts = Vec::new();
    let native = lark.protocol.tools.as_ref().filter(|(_, syntax)| **syntax == HARMONY);
    if let Some((offer, syntax)) = native {
        lasts.push(format!("{channel} {} {stop}?", calls(lark, offer, syntax)));
        // The template has the recipient first, and the model writes either.
        for tool in offer.callable() {
            let recipient = literal(&format!(" to=functions.{}", tool.name));
            let rest = steps(lark, &syntax.call[2..], tool);
            lasts.push(format!(r#"{recipient} {channel} "commentary" {rest} {stop}?"#));
        }
    }
    if native.is_none_or(|(offer, _)| !offer.is_required) {
        asides.extend((native.is_some() && format.is_none()).then(|| aside("commentary")));
        lasts.push(format!(r#"{channel} "final" {message} {}"#, answer(lark, format, None)));
    }
    format!("{asides} {}", any_of(lasts))
}
