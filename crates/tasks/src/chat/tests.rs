//! Every parser, at every split and every cut of its text. Recognition and grammars are tested
//! through the binary, in `tests/test_tools.py`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::syntax::{HARMONY, SYNTAXES, Syntax, TGI};
use super::*;
use crate::parameters::tools::Tools;

/// In a test's text, these enclose a special token.
const SPECIAL: [char; 2] = ['⟦', '⟧'];

fn arguments() -> Value {
    json!({"text": "é \"1\"\n</tool_call> }", "code": "7", "n": 1.5, "on": true, "more": {"k": ["s", null]}})
}

/// A syntax, a call of `f` with [`arguments`], and how two calls are put together.
fn cases() -> Vec<(&'static Syntax, String, [&'static str; 3])> {
    let json = r#"{"text": "é \"1\"\n</tool_call> }", "code": "7", "n": 1.5, "on": true, "more": {"k": ["s", null]}}"#;
    let object = format!(r#"{{"name": "f", "arguments": {json}}}"#);
    let tags = [("text", "é \"1\"\n</tool_call> }"), ("code", "7"), ("n", "1.5"), ("on", "True")];
    let tags = tags.into_iter().chain([("more", r#"{"k": ["s", null]}"#)]);
    let tags: String =
        tags.map(|(key, it)| format!("<parameter={key}>\n{it}\n</parameter>\n")).collect();
    let gemma = "{text:'é \"1\"\n</tool_call> }',code:'7',n:1.5,on:true,more:{k:['s',None]}}";
    let gemma = gemma.replace('\'', "⟦<|\"|>⟧");
    let [coder, hermes, granite, granite_text, mistral, nemo, gemma_4, llama] = &SYNTAXES;
    let (channel, message) = ("⟦<|channel|>⟧commentary", "⟦<|message|>⟧");
    let again = ["", "⟦<|end|>⟧⟦<|start|>⟧assistant", "⟦<|call|>⟧"];
    vec![
        (
            coder,
            format!("<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"),
            ["", "\n", ""],
        ),
        (hermes, format!("<tool_call>\n{object}\n</tool_call>"), ["", "\n", ""]),
        (hermes, format!("⟦<tool_call>⟧{object}⟦</tool_call>⟧"), ["", "", ""]),
        (
            hermes,
            format!(r#"<tool_call>{{"arguments": {json}, "name": "f"}}</tool_call>"#),
            [""; 3],
        ),
        (
            hermes,
            format!("<tool_call>{}</tool_call>", json!({"name": "f", "arguments": json})),
            [""; 3],
        ),
        (granite, object.clone(), ["⟦<|tool_call|>⟧[", ", ", "]"]),
        (granite, object.clone(), ["<tool_call>[", ",\n", "]"]),
        (granite_text, object.clone(), ["<tool_call> [", ", ", "]"]),
        (mistral, format!("⟦[TOOL_CALLS]⟧f⟦[CALL_ID]⟧a1b2c3d4e⟦[ARGS]⟧{json}"), [""; 3]),
        (mistral, format!("⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{json}"), [""; 3]),
        (
            nemo,
            format!(r#"{{"name": "f", "arguments": {json}, "id": "a1b2c3d4e"}}"#),
            ["⟦[TOOL_CALLS]⟧[", ", ", "]"],
        ),
        (gemma_4, format!("⟦<|tool_call>⟧call:f{gemma}⟦<tool_call|>⟧"), [""; 3]),
        (llama, format!(r#"{{"name": "f", "parameters": {json}}}"#), ["", "; ", ""]),
        (
            llama,
            format!(r#"{{"type": "function", "name": "f", "parameters": {json}}}"#),
            ["⟦<|python_tag|>⟧", "\n", ""],
        ),
        (&HARMONY, format!(" to=functions.f{channel} json{message}{json}"), again),
        (&HARMONY, format!("{channel} to=functions.f ⟦<|constrain|>⟧json{message}{json}"), again),
        (&TGI, format!(r#"{{"function": {{"_name": "f", {}}}"#, &json[1..]), ["", "\n", ""]),
    ]
}

fn offer() -> Offer {
    let properties = json!({
        "text": {"type": "string"},
        "code": {"$ref": "#/$defs/code"},
        "n": {"type": "number"},
        "on": {"anyOf": [{"type": "boolean"}, {"type": "string"}]},
    });
    let parameters = json!({"properties": properties, "$defs": {"code": {"enum": ["7", 8]}}});
    Offer::all(Tools::read(&json!([{"name": "f", "parameters": parameters}])).unwrap())
}

fn reasoning(mark: &str) -> Option<Reasoning> {
    Reasoning::of(&|it| mark.contains(it))
}

/// The special tokens are those that `text` has.
fn protocol(syntax: Option<&'static Syntax>, way: Option<Reasoning>, text: &str) -> Arc<Protocol> {
    let way = if syntax == Some(&HARMONY) { Some(Reasoning::Harmony) } else { way };
    let special = |mark: &str| text.find(&format!("⟦{mark}⟧")).map(|at| at as u32);
    Arc::new(Protocol::new(way, syntax.map(|it| (offer(), it)), special))
}

/// Characters and special tokens.
fn tokens(text: &str) -> Vec<(String, bool)> {
    let parts = text.split(SPECIAL).zip([false, true].into_iter().cycle());
    let split = |(part, is_special): (&str, bool)| match is_special {
        true => vec![(part.to_owned(), true)],
        false => part.chars().map(|it| (it.to_string(), false)).collect(),
    };
    parts.flat_map(split).collect()
}

/// Also checks that the deltas add up to the message.
fn parse<'a>(
    protocol: &Arc<Protocol>,
    start: Start,
    pieces: impl Iterator<Item = &'a [(String, bool)]>,
) -> Parser {
    let mut parser = Parser::new(protocol, start, 0);
    let (mut deltas, mut bytes) = (Vec::new(), 0);
    for piece in pieces {
        let mut text = String::new();
        for (token, is_special) in piece {
            match protocol.special(token).filter(|_| *is_special) {
                Some(id) => parser.push_special(id, bytes + text.len()),
                None => text.extend((!is_special).then_some(token.as_str())),
            }
        }
        bytes += text.len();
        deltas.extend(parser.push(&text, 0, false));
    }
    deltas.extend(parser.push("", 0, true));
    let mut message = Message::default();
    deltas.iter().for_each(|delta| message.add(delta));
    let content = deltas.iter().filter(|it| matches!(it, Delta::Content(_))).map(Delta::text);
    assert_eq!((&content.collect::<String>(), &message), (&parser.content, &parser.message));
    parser
}

/// The reasoning, the content, the calls, and whether one is broken: the same at every split.
fn read(protocol: &Arc<Protocol>, start: Start, text: &str) -> Value {
    let tokens = tokens(text);
    let whole = parse(protocol, start, tokens.chunks(1));
    for at in 0..=tokens.len() {
        let split = parse(protocol, start, [&tokens[..at], &tokens[at..]].into_iter());
        assert_eq!((&split.content, &split.message), (&whole.content, &whole.message), "at {at}");
    }
    summary(whole)
}

fn summary(Parser { content, message, .. }: Parser) -> Value {
    let call =
        |it: &ToolCall| json!([it.name, serde_json::from_str::<Value>(&it.arguments).unwrap()]);
    let calls: Value = message.calls.iter().map(call).collect();
    json!([message.reasoning, content, calls, message.has_broken_call])
}

fn read_with(syntax: &'static Syntax, text: &str) -> Value {
    read(&protocol(Some(syntax), None, text), Start::Turn, text)
}

#[test]
fn calls_come_back_at_every_split_with_marks_as_tokens_or_as_text() {
    for (syntax, call, [open, between, close]) in cases() {
        let one = format!("{open}{call}{close}");
        assert_eq!(read_with(syntax, &one), json!(["", "", [["f", arguments()]], false]), "{one}");
        let two = format!("{open}{call}{between}{call}{close}");
        let expected = json!(["", "", [["f", arguments()], ["f", arguments()]], false]);
        for text in [two.replace(SPECIAL, ""), two] {
            let protocol = protocol(Some(syntax), None, &text);
            let parser = parse(&protocol, Start::Turn, tokens(&text).chunks(1));
            assert_eq!(summary(parser), expected, "{text}");
        }
    }
}

#[test]
fn a_call_that_is_cut_anywhere_is_whole_or_in_the_content() {
    for (syntax, call, [open, _, close]) in cases() {
        let text = format!("{open}{call}{close}");
        let (tokens, protocol) = (tokens(&text), protocol(Some(syntax), None, &text));
        for at in 0..=tokens.len() {
            let Parser { content, message, .. } =
                parse(&protocol, Start::Turn, tokens[..at].chunks(3));
            let written: String = tokens[..at].iter().map(|it| it.0.as_str()).collect();
            match &message.calls[..] {
                [call] => {
                    assert_eq!(
                        serde_json::from_str::<Value>(&call.arguments).unwrap(),
                        arguments()
                    );
                    assert_eq!(content, "", "{written}");
                }
                // Until it has a recipient, a header is of no call.
                _ if *syntax == HARMONY && !written.contains("to=") => {}
                _ => assert_eq!(content, written),
            }
        }
    }
}

#[test]
fn a_malformed_call_is_content_and_the_next_is_read() {
    let good = r#"<tool_call>{"name": "g"}</tool_call>"#;
    for bad in [
        r#"{"name": "f", "arguments": {"a": }}"#,
        r#"{"name": "f", "arguments": {"a": 1"#,
        r#"{"name": "f", "arguments": {"a": 1]}"#,
        r#"{"name": "f", "arguments": [1]}"#,
        r#"{"name": "f", "arguments": "no"}"#,
        r#"{"name": "f", "args": {"a": 1}}"#,
        r#"{"name": 3, "arguments": {}}"#,
        r#"{"arguments": {}}"#,
        "{'name': 'f'}",
        "f(a=1)",
        &format!(
            r#"{{"name": "f", "arguments": {{"a": {}{}}}}}"#,
            "[".repeat(130),
            "]".repeat(130)
        ),
    ] {
        let bad = format!("Well <tool_call>\n{bad}\n</tool_call>");
        let expected = json!(["", bad, [["g", {}]], true]);
        assert_eq!(read_with(&SYNTAXES[1], &format!("{bad}\n{good}")), expected);
    }
}

#[test]
fn a_backslash_before_a_raw_line_break_is_not_garbled() {
    let text = "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"ls \\\n-l\"}}</tool_call>";
    assert_eq!(read_with(&SYNTAXES[1], text), json!(["", text, [], true]));
}

#[test]
fn text_stays_text() {
    let [coder, hermes, _, _, mistral, _, _, llama] = &SYNTAXES;
    for (syntax, text) in [
        (hermes, "  a <tool_cal l> <\n\n"),
        (llama, r#" {"name": "Ann", "parameters": {}} "#),
        (llama, r#"{"name": "f", "age": 3}"#),
        (llama, r#"Call {"name": "f", "parameters": {}}"#),
        (llama, "{a}"),
    ] {
        assert_eq!(read_with(syntax, text), json!(["", text, [], false]));
    }
    let spelled = r#"[TOOL_CALLS]f[ARGS]{}"#;
    let both = format!("{spelled} ⟦[TOOL_CALLS]⟧g⟦[ARGS]⟧{{\"a\": \"1\n2\"}} Done.");
    let expected = json!(["", format!("{spelled} Done."), [["g", {"a": "1\n2"}]], false]);
    assert_eq!(read_with(mistral, &both), expected);
    let inner = "a\n</parameter> b\n";
    let text = format!("<tool_call><function=f><parameter=text>\n{inner}\n</parameter></function>");
    assert_eq!(read_with(coder, &text)[2], json!([["f", {"text": inner}]]));
}

#[test]
fn reasoning_is_set_apart_for_each_pair_of_marks() {
    let call = r#"<tool_call>{"name": "f"}</tool_call>"#;
    for (open, close) in [
        ("<think>", "</think>"),
        ("⟦[THINK]⟧", "⟦[/THINK]⟧"),
        ("⟦<|channel>⟧thought", "⟦<channel|>⟧"),
    ] {
        let protocol = protocol(Some(&SYNTAXES[1]), reasoning(close), &[open, close].concat());
        let rest = format!("\nIf {call}\n\n so\n{close}\n\nYes {call}");
        let expected = json!([format!("If {call}\n\n so"), "Yes", [["f", {}]], false]);
        assert_eq!(read(&protocol, Start::Turn, &format!("\n{open}{rest}")), expected);
        assert_eq!(read(&protocol, Start::Reasoning, &rest), expected);
        assert_eq!(read(&protocol, Start::Reasoning, "Hm </"), json!(["Hm </", "", [], false]));
        let later = format!(" Use {}", open.replace(SPECIAL, ""));
        assert_eq!(read(&protocol, Start::Turn, &later), json!(["", later, [], false]));
    }
}

#[test]
fn harmonys_channels_are_set_apart() {
    let message = |channel, body| format!("⟦<|channel|>⟧{channel}⟦<|message|>⟧{body}");
    let next = "⟦<|end|>⟧⟦<|start|>⟧assistant";
    let analysis = message("analysis", "So <|end|> it is") + next;
    let text = analysis.clone() + &message("final", "Yes⟦<|return|>⟧");
    let without_tools = protocol(None, Some(Reasoning::Harmony), &text);
    assert_eq!(
        read(&without_tools, Start::Turn, &text),
        json!(["So <|end|> it is", "Yes", [], false])
    );
    assert_eq!(read(&without_tools, Start::Turn, "finally"), json!(["", "finally", [], false]));
    let text = analysis
        + &message("commentary", "Wait")
        + next
        + &message("commentary to=functions.f", "{}");
    assert_eq!(read_with(&HARMONY, &text), json!(["So <|end|> it is", "Wait", [["f", {}]], false]));
}

#[test]
fn only_the_end_of_a_prompt_opens_reasoning() {
    let protocol = protocol(None, reasoning("</think>"), "");
    for (prompt, begun, expected) in [
        ("user: <think>\nassistant:", None, Start::Turn),
        ("assistant:<think>\n", None, Start::Reasoning),
        ("assistant:<think>\n\n</think>\n\n", None, Start::Answer),
        ("assistant:<think>So ", Some("<think>So "), Start::Reasoning),
        ("assistant:<think>\nSo", Some("So"), Start::Reasoning),
        ("assistant:<think>a</think>So", Some("<think>a</think>So"), Start::Answer),
        ("assistant:Use <think>", Some("Use <think>"), Start::Answer),
    ] {
        assert_eq!(protocol.start(prompt, begun), expected, "{prompt}");
    }
}

#[test]
fn work_grows_as_the_text_does() {
    for (syntax, call, [open, ..]) in cases() {
        let whole = format!("{open}{call}");
        let begun = &whole[..whole.find('é').unwrap()];
        let prefixes = ["", "<think>", begun, &whole];
        for (prefix, unit) in prefixes
            .iter()
            .flat_map(|it| [" ", "{", "<tool_call>", "</parameter> "].map(|unit| (it, unit)))
        {
            let protocol = protocol(Some(syntax), reasoning("<think>"), &whole);
            let looks = |count| {
                let tokens = tokens(&format!("{prefix}{}", unit.repeat(count)));
                parse(&protocol, Start::Turn, tokens.chunks(1)).looks()
            };
            assert!(looks(60) * 10 <= looks(20) * 33, "{} {prefix} {unit}", syntax.name);
        }
    }
}
