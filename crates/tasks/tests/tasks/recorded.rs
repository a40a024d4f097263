//! Every recorded case gives the toolkit's answer, alone and among all the others.

use futures::future::join_all;
use serde_json::{Value, json};
use wire::Kind;

use crate::support::*;

/// What our refusal must say where the toolkit refused too.
fn refusal(id: &str) -> &'static [&'static str] {
    match id {
        "sequences-greedy-refused" => &["`num_return_sequences` is 2", "`do_sample`"],
        "sequences-over-beams-refused" => &["`num_return_sequences` is 3", "2"],
        "unknown-flan-refused" => &["`max_new_token`", "Did you mean `max_new_tokens`?"],
        "length-gpt2-prompt-over-max-length" => &["50", "130", "`max_new_tokens`"],
        "chat-no-template-refused" => &["no chat template"],
        _ => panic!("{id} should have been answered"),
    }
}

async fn check(service: &Service, case: &Value) {
    let id = case["id"].as_str().unwrap();
    match answer(service, Route::Invocations, case["request"].clone()).await {
        // The toolkit's failure was a bug: it did not know BART's limit.
        Ok(answer) if id == "truncation-bart-true" => {
            assert_eq!(answer.usage.input_tokens, 1024);
            assert_eq!(keys(&parsed(&answer)[0]), ["summary_text"]);
        }
        Ok(answer) => assert_eq!(answer.json, case["response"].to_string(), "{id}"),
        Err(error) => {
            assert_eq!(case["status"], 400, "{id}: {error}");
            assert!(matches!(error.kind, Kind::Invalid | Kind::Template), "{id}");
            assert_mentions(error, refusal(id));
        }
    }
}

/// With `details`, which must show the reference's tokens and log-probabilities.
async fn check_tokens(service: &Service, case: &Value) {
    let (id, mut request) = (&case["id"], case["request"].clone());
    request["parameters"]["details"] = true.into();
    let samples = id.as_str().unwrap().contains("sample-") || id == "defaults-gpt2-top-k-1";
    let results = invoke(service, request).await;
    let results = results.as_array().unwrap().iter();
    let results =
        results.flat_map(|one| one.as_array().map_or(std::slice::from_ref(one), |list| list));
    for (index, result) in results.enumerate() {
        let tokens = &result["details"]["tokens"];
        assert_eq!(json!(column(tokens, "id")), case["token_ids"][index], "{id}");
        let expected = case["logprobs"][index].as_array().filter(|_| !samples);
        for (ours, theirs) in column(tokens, "logprob").iter().zip(expected.into_iter().flatten()) {
            let gap = ours.as_f64().unwrap() - theirs.as_f64().unwrap();
            assert!(gap.abs() < 1e-3, "{id}: {ours} against {theirs}");
        }
    }
}

async fn check_all(service: &Service, model: &str, task: &str) {
    let mut cases = cases();
    cases.retain(|case| case["model"] == model && case["task"] == task);
    assert!(!cases.is_empty());
    for case in &cases {
        check(service, case).await;
    }
    let answered = cases.iter().filter(|case| case["status"] == 200);
    let together = join_all(cases.iter().map(|case| check(service, case)));
    tokio::join!(together, join_all(answered.map(|case| check_tokens(service, case))));
}

#[tokio::test]
async fn flan_t5() {
    check_all(&FLAN, FLAN_NAME, "text2text-generation").await;
    check_all(&serve(FLAN_NAME, "summarization"), FLAN_NAME, "summarization").await;
}

#[tokio::test]
async fn t5() {
    for task in ["summarization", "text2text-generation", "translation_en_to_de", "translation"] {
        check_all(&serve(T5_NAME, task), T5_NAME, task).await;
    }
}

#[tokio::test]
async fn gpt2() {
    check_all(&GPT2, GPT2_NAME, "text-generation").await;
}

#[tokio::test]
async fn smol_lm() {
    check_all(&SMOL, SMOL_NAME, "text-generation").await;
}

#[tokio::test]
#[ignore = "needs --full: bart-large-cnn"]
async fn bart() {
    check_all(&serve(BART_NAME, "summarization"), BART_NAME, "summarization").await;
}

#[tokio::test]
#[ignore = "needs --full: bart-large-cnn"]
async fn bart_without_a_task_summarizes_and_in_tgi_keeps_only_its_forced_start() {
    let service = start(BART_NAME, Default::default(), Default::default());
    let case = case("defaults-bart");
    let summary = &invoke(&service, case["request"].clone()).await[0]["generated_text"];
    assert_eq!(summary, &case["response"][0]["summary_text"]);

    let text = case["request"]["inputs"].clone();
    let forced =
        json!({"min_new_tokens": 12, "max_new_tokens": 12, "num_beams": 4, "details": true});
    let details = &generate(&service, body(text.clone(), forced)).await["details"];
    assert_eq!(
        (&details["generated_tokens"], &details["tokens"][0]["id"]),
        (&json!(12), &json!(0))
    );
    let regex = json!({"grammar": {"type": "regex", "value": "(Ferry|Bridge)!"}});
    let choice = invoke(&service, body(text, regex)).await[0]["generated_text"].clone();
    assert!(choice == "Ferry!" || choice == "Bridge!", "{choice}");

    // The start, the end, and the space that the model's `prefix` adds are a token each.
    let words = |tokens: usize| " the".repeat(tokens - 3);
    let short = || json!({"max_new_tokens": 1, "num_beams": 1});
    invoke(&service, body(words(1024), short())).await;
    let error = answer(&service, Route::Invocations, body(words(1025), short())).await.unwrap_err();
    assert_mentions(error, &["1024", "1025"]);
}

#[tokio::test]
async fn confidence_is_the_same_alone_and_in_a_list() {
    let case = case("confidence-batch");
    let inputs = &case["request"]["inputs"];
    let together = invoke(&FLAN, body(inputs.clone(), json!({"confidence": true}))).await;
    for index in 0..2 {
        let alone = invoke(&FLAN, body(inputs[index].clone(), json!({"confidence": true}))).await;
        assert_eq!(alone[0], together[index]);
        assert_eq!(keys(&alone[0]), ["generated_text", "confidence_score"]);
        let logprobs = case["logprobs"][index].as_array().unwrap().iter();
        let expected = logprobs.map(|logprob| logprob.as_f64().unwrap()).sum::<f64>().exp();
        assert!((alone[0]["confidence_score"].as_f64().unwrap() / expected - 1.0).abs() < 1e-3);
    }
}
