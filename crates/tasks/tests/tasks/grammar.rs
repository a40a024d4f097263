use plimsoll_tasks::Settings;
use serde_json::{Value, json};
use wire::Kind;

use crate::support::*;

fn regex(pattern: &str) -> Value {
    json!({"grammar": {"type": "regex", "value": pattern}, "max_new_tokens": 30, "details": true})
}

fn schema(schema: Value) -> Value {
    json!({"grammar": {"type": "json", "value": schema}, "max_new_tokens": 60, "details": true})
}

#[tokio::test]
async fn a_schema_gives_json_that_fits_it() {
    let person = json!({
        "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "minimum": 18, "maximum": 99}},
        "required": ["name", "age"],
        "additionalProperties": false,
    });
    let request = body("Anna is 34 years old. As JSON:", schema(person));
    let reply = generate(&SMOL, request.clone()).await;
    let text = reply["generated_text"].as_str().unwrap();
    let person: Value = serde_json::from_str(text).unwrap();
    assert_eq!(keys(&person), ["name", "age"]);
    assert!((18..=99).contains(&person["age"].as_u64().unwrap()));
    assert_eq!(reply["details"]["finish_reason"], "eos_token");
    assert_eq!(joined(&events(&SMOL, Route::Generate, request).await), text);
}

#[tokio::test]
async fn every_sample_matches_its_regex() {
    for service in [&*GPT2, &*FLAN] {
        let mut parameters = regex(r"^\d{2}/\d{2} (am|pm) \.$");
        parameters["do_sample"] = true.into();
        parameters["num_return_sequences"] = 4.into();
        parameters["return_full_text"] = false.into();
        parameters["seed"] = 1.into();
        let texts =
            column(&invoke(service, body("When do we meet?", parameters)).await, "generated_text");
        assert_eq!(texts.len(), 4);
        for text in texts {
            let shape = text.as_str().unwrap().replace(|c: char| c.is_ascii_digit(), "0");
            assert!(shape == "00/00 am ." || shape == "00/00 pm .", "{text}");
        }
    }
}

#[tokio::test]
async fn t5_keeps_its_own_answer_where_the_grammar_allows_it_and_says_what_it_cannot_write() {
    let case = case("confidence-single");
    let review = || case["request"]["inputs"].clone();
    let reply = generate(&FLAN, body(review(), regex("positive|negative"))).await;
    assert_eq!(json!(column(&reply["details"]["tokens"], "id")), case["token_ids"][0]);
    let labels = schema(json!({"enum": ["positive", "negative"]}));
    let label = generate(&FLAN, body(review(), labels)).await["generated_text"].clone();
    assert!(label == r#""negative""# || label == r#""positive""#, "{label}");

    let object = body(review(), schema(json!({"type": "object"})));
    assert_mentions(
        answer(&FLAN, Route::Generate, object).await.unwrap_err(),
        &["no token for `{}`"],
    );
    let error = answer(&FLAN, Route::Generate, body(review(), regex("東京"))).await.unwrap_err();
    assert_mentions(error, &["grammar"]);
}

#[tokio::test]
async fn a_bad_grammar_is_refused() {
    for parameters in [
        regex("(unclosed"),
        regex("a\\"),
        regex(&"a".repeat(100_000)),
        regex(&format!("{}a{}", "(".repeat(5000), ")".repeat(5000))),
        schema(json!({"type": "colour"})),
        schema(json!({"$ref": "#/missing"})),
        schema(json!({"type": "integer", "minimum": 2, "maximum": 1})),
    ] {
        let error = answer(&GPT2, Route::Generate, body("a", parameters)).await.unwrap_err();
        println!("{error}");
        assert_eq!(error.kind, Kind::Invalid);
        assert!(
            error.problem.starts_with("grammar is not valid: ") && error.problem.len() < 400,
            "{error}"
        );
    }
    let off = start(
        &tiny("gpt2"),
        Settings { grammar: false, ..Settings::default() },
        Default::default(),
    );
    let error = answer(&off, Route::Generate, body("a", regex("a"))).await.unwrap_err();
    assert_eq!(error.problem, "grammar is not supported");
}
