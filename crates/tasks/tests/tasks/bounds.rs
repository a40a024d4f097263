//! No request holds more than its share, or anything after it has gone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::Requested;
use futures::StreamExt;
use futures::future::join_all;
use plimsoll_tasks::{Error, Load, Priority, Settings};
use serde_json::{Value, json};

use crate::support::*;

/// A tiny model, and the load after each of its steps.
fn watched(requested: Requested) -> (Service, Arc<Mutex<Vec<Load>>>) {
    let steps = Arc::new(Mutex::new(Vec::new()));
    let log = steps.clone();
    let on_step = move |load: &Load, _| log.lock().unwrap().push(*load);
    (try_start(&tiny("llama-2"), Settings::default(), requested, on_step).unwrap(), steps)
}

fn exactly(tokens: usize) -> Value {
    json!({"min_new_tokens": tokens, "max_new_tokens": tokens})
}

async fn until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), poll).await.unwrap();
}

#[tokio::test]
async fn work_that_nobody_wants_is_cancelled() {
    let tokens = Arc::new(AtomicUsize::new(0));
    let count = tokens.clone();
    let on_step = move |load: &Load, _| _ = count.fetch_add(load.decode_rows, SeqCst);
    let service = try_start(FLAN_NAME, Settings::default(), Requested::default(), on_step).unwrap();
    let call = |parameters| body("Write a story about a fox.", parameters);
    let assert_cut_short = async || {
        until(|| {
            matches!(service.engine.load(), Load { running: 0, waiting: 0, pages_used: 0, .. })
        })
        .await;
        assert!(tokens.swap(0, SeqCst) < 500);
    };

    let mut streamed = stream(&service, Route::Generate, call(exactly(1000))).await.unwrap();
    streamed.next().await.unwrap().unwrap();
    streamed.next().await.unwrap().unwrap();
    drop(streamed);
    assert_cut_short().await;

    tokio::select! {
        _ = answer(&service, Route::Generate, call(exactly(1000))) => panic!("it cannot be done yet"),
        () = until(|| service.engine.load().running == 1) => {}
    }
    assert_cut_short().await;

    let stopped = json!({"min_new_tokens": 1000, "max_new_tokens": 1000, "stop": ["fox"]});
    answer(&service, Route::Generate, call(stopped)).await.unwrap();
    assert_cut_short().await;
}

#[tokio::test]
async fn more_jobs_than_the_engine_holds_wait_their_turn() {
    let requested = Requested {
        max_batch_size: Some(2),
        max_concurrent_requests: Some(2),
        ..Requested::default()
    };
    let (service, steps) = watched(requested);
    let many = json!({"do_sample": true, "num_return_sequences": 9, "max_new_tokens": 4});
    let requests = (0..40).map(|n| body("ab", if n % 4 == 0 { many.clone() } else { exactly(4) }));
    let answers = join_all(requests.map(|request| invoke(&service, request))).await;
    assert_eq!(answers.iter().map(|a| a.as_array().unwrap().len()).sum::<usize>(), 120);
    assert!(steps.lock().unwrap().iter().all(|load| load.running + load.waiting <= 4));
}

#[tokio::test]
async fn a_huge_list_keeps_its_order_and_lets_a_short_request_by() {
    let (service, steps) = watched(Requested::default());
    let inputs: Vec<_> = (0..10_000).map(|n| format!("{n}:")).collect();
    let short = async {
        until(|| !steps.lock().unwrap().is_empty()).await;
        invoke(&service, body("ab", exactly(2))).await;
        steps.lock().unwrap().len()
    };
    let (list, passed_at) = tokio::join!(invoke(&service, body(inputs.clone(), exactly(2))), short);
    let texts = column(&list, "generated_text");
    assert_eq!(texts.len(), inputs.len());
    assert!(
        texts.iter().zip(&inputs).all(|(text, input)| text.as_str().unwrap().starts_with(input))
    );
    let steps = steps.lock().unwrap();
    assert!(passed_at < steps.len() / 2, "{passed_at} of {}", steps.len());
    assert!(steps.iter().all(|load| load.waiting <= 17));
}

#[tokio::test]
async fn lists_and_their_answers_have_limits() {
    let settings = Settings { max_inputs: 50, max_answer_bytes: 1000, ..Settings::default() };
    let service = start(&tiny("llama-2"), settings, Requested::default());
    for (inputs, words) in [
        (vec!["a"; 51], ["50", "51"]),
        (vec!["a"; 50], ["1000 bytes", "several requests"]),
        (vec!["a", "", "a"], ["empty", "`inputs[1]`"]),
    ] {
        assert_mentions(
            answer(&service, Route::Generate, body(inputs, exactly(2))).await.unwrap_err(),
            &words,
        );
    }
}

#[tokio::test]
async fn records_are_pulled_as_needed_and_a_bad_one_fails_alone() {
    let (service, _) = watched(Requested { max_batch_size: Some(4), ..Requested::default() });
    let pulled = AtomicUsize::new(0);
    let answer = |n: usize, _| {
        pulled.fetch_add(1, SeqCst);
        let body = match n % 4 {
            0 => Err(Error::invalid("malformed")),
            1 => Ok(body("a".repeat(1000), exactly(1))),
            _ => Ok(body([format!("{n}:"), "b".into()], exactly(1 + n % 7))),
        };
        async { wire::toolkit::answer(&service, body?, wire::Format::Json, Priority::Bulk).await }
    };
    let mut kept = 0;
    let keep = |n: usize, outcome: Result<wire::Written, Error>| {
        match outcome.map(|written| written.answer.value.into_json()) {
            Ok(json) => {
                assert!(n % 4 > 1 && json.starts_with(&format!(r#"[{{"generated_text":"{n}:"#)))
            }
            Err(_) => assert!(n % 4 <= 1),
        }
        assert!(pulled.load(SeqCst) <= kept + 10);
        kept += 1;
        Ok::<_, Error>(())
    };
    service.records.run(0..200, 1, answer, keep).await.unwrap();
    assert_eq!(kept, 200);
}

#[tokio::test]
async fn a_short_list_passes_one_that_fills_the_share_for_bulk_work() {
    let (service, steps) = watched(Requested { max_batch_size: Some(8), ..Requested::default() });
    let short = async {
        until(|| service.engine.load().running > 0).await;
        invoke(&service, body(vec!["b"; 6], exactly(2))).await;
        steps.lock().unwrap().len()
    };
    tokio::select! {
        _ = invoke(&service, body(vec!["a"; 100], exactly(500))) => panic!("it cannot be done yet"),
        passed_at = short => assert!(passed_at < 500, "{passed_at}"),
    }
}
