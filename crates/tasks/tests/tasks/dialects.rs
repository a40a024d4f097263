//! What each dialect accepts, refuses and flags.

use futures::future::join_all;
use plimsoll_tasks::{Compat, Parameters, Settings};
use serde_json::{Value, json};
use wire::Kind;

use crate::support::*;

const GERMAN: &str = "Translate to German: The children are playing in the garden.";

fn german() -> Value {
    case("harmless-flan")["response"][0]["generated_text"].clone()
}

#[tokio::test]
async fn harmless_refusals_are_answered_with_the_greedy_text() {
    let nulls: Value = Parameters::NAMES.iter().map(|&name| (name, Value::Null)).collect();
    for parameters in [
        nulls,
        json!({"do_sample": true, "temperature": 0}),
        json!({"do_sample": true, "temperature": 1e-4}),
        json!({"do_sample": true, "temperature": 1e-10}),
        json!({"do_sample": true, "top_p": 1e-9}),
        json!({"top_p": 1, "typical_p": 1.0, "top_k": 0, "temperature": 1, "max_new_tokens": 20.0}),
        json!({"watermark": false, "adapter_id": null, "stop": [], "best_of": 1, "details": false}),
    ] {
        let expected = json!({"generated_text": german()});
        assert_eq!(
            generate(&FLAN, body(GERMAN, parameters.clone())).await,
            expected,
            "{parameters}"
        );
        let answer = answer(&FLAN, Route::Invocations, body(GERMAN, parameters)).await.unwrap();
        assert_eq!((parsed(&answer), answer.notices.len()), (json!([expected]), 0));
    }
}

#[tokio::test]
async fn only_tgi_samples_unasked() {
    let parameters = json!({"temperature": 5.0, "seed": 1, "details": true, "max_new_tokens": 9});
    let toolkit =
        answer(&FLAN, Route::Invocations, body(GERMAN, parameters.clone())).await.unwrap();
    assert_eq!(parsed(&toolkit)[0]["generated_text"], german());
    assert_mentions(&toolkit.notices[0], &["`do_sample`"]);
    let tgi = generate(&FLAN, body(GERMAN, parameters)).await;
    assert_eq!(tgi["details"]["seed"], 1);
    assert_ne!(tgi["generated_text"], german());
    let bare = read(&FLAN, Route::Generate, json!({"inputs": GERMAN})).unwrap().request;
    assert!(
        matches!(bare, plimsoll_tasks::Request::Generate(it) if it.parameters.do_sample == Some(true))
    );
}

#[tokio::test]
async fn nested_parameters_count() {
    let case = case("length-flan-max-length");
    for nest in ["generate_parameters", "generate_kwargs"] {
        let parameters = json!({nest: {"max_length": 8}, "truncation": "longest_first"});
        let request = body(case["request"]["inputs"].clone(), parameters);
        assert_eq!(invoke(&FLAN, request).await, case["response"]);
    }
}

#[tokio::test]
async fn what_has_no_effect_is_named() {
    let stray = json!({"inputs": GERMAN, "max_new_tokens": 2, "options": {"wait_for_model": true}});
    let answered = answer(&FLAN, Route::Invocations, stray).await.unwrap();
    assert_eq!(parsed(&answered), json!([{"generated_text": german()}]));
    assert_eq!(
        answered.notices[..],
        ["`max_new_tokens` was ignored: it belongs inside `parameters`"]
    );

    let request = body(GERMAN, json!({"temprature": 1}));
    let error = answer(&FLAN, Route::Invocations, request.clone()).await.unwrap_err();
    assert_mentions(error, &["temprature"]);
    let answered = answer(&FLAN, Route::Generate, request).await.unwrap();
    assert_mentions(&answered.notices[0], &["temprature"]);
}

#[tokio::test]
async fn only_a_chosen_tgi_dialect_ignores_what_it_cannot_obey() {
    let serve = |compat| {
        let requested = engine::Requested { max_total_tokens: Some(32), ..Default::default() };
        start(&tiny("llama-2"), Settings { compat, ..Settings::default() }, requested)
    };
    let [guessed, toolkit, chosen] = [Compat::Auto, Compat::Toolkit, Compat::Tgi].map(serve);
    for (name, parameters) in [
        ("max_length", json!({"max_length": 3})),
        ("force_words_ids", json!({"force_words_ids": [[5]]})),
        ("dola_layers", json!({"dola_layers": "high"})),
        ("top_h", json!({"top_h": 0.4})),
        ("skip_special_tokens", json!({"skip_special_tokens": false})),
        ("penalty_alpha", json!({"penalty_alpha": 0.6})),
        ("num_beam_groups", json!({"num_beams": 2, "num_beam_groups": 2})),
    ] {
        for route in [Route::Invocations, Route::Generate] {
            let request = body("a long prompt", parameters.clone());
            for service in [&guessed, &toolkit] {
                assert_mentions(
                    answer(service, route, request.clone()).await.unwrap_err(),
                    &[name],
                );
            }
            assert_mentions(&answer(&chosen, route, request).await.unwrap().notices[0], &[name]);
        }
    }
}

#[tokio::test]
async fn bad_values_are_refused_by_name_in_both() {
    for (name, value) in [
        ("logit_bias", json!({"999999": 1})),
        ("logit_bias", json!({"-1": 1})),
        ("logit_bias", json!({"cat": 1})),
        ("bad_words_ids", json!([[999999]])),
        ("bad_words_ids", json!([[-1]])),
        ("bad_words_ids", json!([["cat"]])),
        ("decoder_start_token_id", json!(999999)),
        ("max_new_tokens", json!(u64::MAX)),
        ("max_new_tokens", json!("many")),
        ("num_beams", json!(1000)),
        ("num_return_sequences", json!(0)),
        ("temperature", json!(1e300)),
        ("stop", json!("x".repeat(10_000))),
        ("watermark", json!("yes")),
        ("long_input", json!("chunk")),
        ("handle_long_generation", json!("cut")),
    ] {
        for route in [Route::Invocations, Route::Generate] {
            let error = answer(&FLAN, route, body(GERMAN, json!({name: value}))).await.unwrap_err();
            assert_eq!(error.kind, Kind::Invalid);
            assert!(error.to_string().len() < 300);
            assert_mentions(error, &[name]);
        }
    }
}

#[tokio::test]
async fn odd_inputs_are_answered_or_refused() {
    assert_eq!(invoke(&FLAN, json!({"inputs": []})).await, json!([]));
    assert_eq!(invoke(&FLAN, json!({"inputs": [""]})).await, case("empty-flan")["response"]);
    for service in [&*FLAN, &*GPT2] {
        let request = body("\0Ã¢â‚¬\u{fffd}\u{202e}\u{10ffff}", json!({"max_new_tokens": 2}));
        assert!(invoke(service, request).await[0]["generated_text"].is_string());
    }
    for request in [
        json!(null),
        json!([]),
        json!({}),
        json!({"inputs": null}),
        json!({"inputs": ["a", 1]}),
        json!({"inputs": [{"role": "user"}]}),
    ] {
        let error = answer(&FLAN, Route::Invocations, request).await.unwrap_err();
        assert_eq!(error.kind, Kind::Invalid);
    }
}

#[tokio::test]
async fn filters_together_always_leave_a_token() {
    let sample = |seed: u64| {
        let filters = json!({"typical_p": 0.999, "top_k": 100, "top_p": 0.95, "temperature": 0.7,
            "seed": seed, "max_new_tokens": 6});
        generate(&FLAN, body("Write a story about a fox.", filters))
    };
    let samples = join_all((0..50).map(sample)).await;
    assert!(samples.iter().any(|other| *other != samples[0]));
    assert_eq!(sample(7).await, samples[7]);
}

#[tokio::test]
async fn tgi_answers_invocations_with_a_list_that_repeats_the_prompt() {
    let service = start(&tiny("llama-2"), Settings::default(), Default::default());
    let short = || json!({"max_new_tokens": 3});
    let new = generate(&service, body("ab", short())).await;
    let full = json!({"generated_text": format!("ab{}", new["generated_text"].as_str().unwrap())});
    assert_eq!(invoke(&service, body("ab", short())).await, json!([full]));
    assert_eq!(invoke(&service, body(["ab", "ab"], short())).await, json!([full, full]));
    assert_eq!(generate(&service, body(["ab"], short())).await, json!([new]));

    let settings = Settings { compat: Compat::Tgi, ..task("summarization") };
    let service = start(&tiny("t5"), settings, Default::default());
    assert_eq!(keys(&invoke(&service, body("ab", short())).await[0]), ["generated_text"]);
}

/// Whatever the parameters, the answer is JSON or a refusal, and the engine lives.
#[tokio::test]
async fn random_parameters_never_break_the_service() {
    let values = json!([true, false, 0, 1, 2, 3, 7, -1, 0.5, 1e-30, 1e30, 100, 101, u64::MAX, "", "a", "hole",
        "chunk", "truncate", [], [1], [2, 1.5], [[4, 5]], [[]], [[[4], -2.0]], ["", "é"], {"5": 100},
        {"type": "regex", "value": "[a-c]{2}"}, {"type": "json"}]);
    let values = values.as_array().unwrap();
    let mut rng = fastrand::Rng::with_seed(3);
    for (model, name) in
        [("bart", "summarization"), ("t5", "translation"), ("llama-2", "text-generation")]
    {
        let requested = engine::Requested {
            max_input_tokens: Some(24),
            max_total_tokens: Some(40),
            ..Default::default()
        };
        let service = start(&tiny(model), task(name), requested);
        let mut answered = 0;
        for _ in 0..1500 {
            let mut parameters = json!({});
            while parameters.as_object().unwrap().len() < 4 {
                let (name, value) =
                    (rng.choice(Parameters::NAMES).unwrap(), rng.choice(values).unwrap());
                if Parameters::default().set(name, value).is_ok() {
                    parameters[name] = value.clone();
                }
            }
            let request = body("Ab é. ".repeat(rng.usize(..8)), parameters);
            let route = if rng.bool() { Route::Generate } else { Route::Invocations };
            match answer(&service, route, request.clone()).await {
                Ok(answer) => answered += usize::from(!parsed(&answer).is_null()),
                Err(error) => {
                    let expected =
                        matches!(error.kind, Kind::Invalid | Kind::TOOL | Kind::Generation);
                    assert!(expected && !error.problem.contains("panic"), "{request}: {error}");
                }
            }
        }
        assert!(
            answered > 150 && service.engine.outage(std::time::Duration::MAX).is_none(),
            "{model}: {answered}"
        );
    }
}

#[test]
fn every_parameter_is_documented() {
    let page = std::fs::read_to_string(in_project("docs/parameters.md")).unwrap();
    let missing = Parameters::NAMES.iter().filter(|name| !page.contains(&format!("`{name}`")));
    let missing: Vec<_> = missing.collect();
    assert!(missing.is_empty(), "{missing:?}");
}
