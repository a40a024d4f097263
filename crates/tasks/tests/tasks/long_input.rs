//! Input over the limit: refused, truncated or chunked.

use engine::Requested;
use plimsoll_tasks::{LongInput, Settings};
use serde_json::{Value, json};

use crate::support::*;

fn t5_within(tokens: usize, settings: Settings) -> Service {
    start(T5_NAME, settings, Requested { max_input_tokens: Some(tokens), ..Requested::default() })
}

async fn refusal(service: &Service, text: &str) -> String {
    answer(service, Route::Invocations, json!({"inputs": text})).await.unwrap_err().to_string()
}

#[tokio::test]
async fn the_models_positions_are_the_limit() {
    // 320 positions, a token to a character, and two special tokens.
    let bart = start(&tiny("bart"), task("summarization"), Requested::default());
    invoke(&bart, json!({"inputs": "a".repeat(318)})).await;
    let error = refusal(&bart, &"a".repeat(319)).await;
    assert_mentions(error, &["320", "321", "`truncation`", "`truncate`", "`long_input`", "chunk"]);

    let text = "a".repeat(318) + &"b".repeat(3000);
    let scored = |text: &str, mut parameters: Value| {
        parameters["confidence"] = true.into();
        answer(&bart, Route::Invocations, body(text, parameters))
    };
    for (parameters, kept, notice) in [
        (json!({"truncation": true}), "a".repeat(318), "first 320"),
        (json!({"long_input": "truncate"}), "a".repeat(318), "first 320"),
        (json!({"truncate": 12}), "b".repeat(10), "last 12"),
    ] {
        let cut = scored(&text, parameters).await.unwrap();
        assert_eq!(cut.json, scored(&kept, json!({})).await.unwrap().json);
        assert_mentions(&cut.notices[0], &["truncated", notice]);
    }
}

#[tokio::test]
async fn a_long_text_is_counted_exactly_and_a_huge_one_is_not() {
    let sentence = "The harbour received 17 crates of timber, naïvely stored in 東京.  ";
    for (service, name) in [(&*FLAN, FLAN_NAME), (&*GPT2, GPT2_NAME)] {
        let source = store::Source { model: name.into(), ..Default::default() };
        let load = move || store::Repository::open(&source).unwrap().tokenizer().unwrap();
        let text = sentence.repeat(2000);
        let count = std::thread::spawn(load).join().unwrap().encode(&text, true).unwrap().ids.len();
        assert_mentions(refusal(service, &text).await, &[&format!("Given: {count}.")]);
    }
    let tiny = start(&tiny("gpt2"), task("text-generation"), Requested::default());
    assert_mentions(refusal(&tiny, &"ab ".repeat(2 << 20)).await, &["Given: over 1048576."]);
}

#[tokio::test]
async fn a_truncated_prompt_keeps_its_end_and_room_for_the_answer() {
    let settings = Settings { long_input: LongInput::Truncate, ..Settings::default() };
    let llama = start(
        &tiny("llama-2"),
        settings,
        Requested { max_total_tokens: Some(32), ..Requested::default() },
    );
    let parameters = json!({"max_new_tokens": 26, "decoder_input_details": true});
    let reply = generate(&llama, body("x".repeat(5 << 20) + "hello", parameters)).await;
    assert_eq!(column(&reply["details"]["prefill"], "text"), ["<s>", "h", "e", "l", "l", "o"]);
}

#[tokio::test]
async fn a_default_length_is_lowered_to_the_room_left() {
    let requested = Requested { max_total_tokens: Some(32), ..Requested::default() };
    let gpt2 = start(&tiny("gpt2"), task("text-generation"), requested);
    for route in [Route::Invocations, Route::Generate] {
        let request = body("a".repeat(25), json!({"min_new_tokens": 100}));
        assert_eq!(answer(&gpt2, route, request).await.unwrap().usage.generated_tokens, 7);
    }
}

#[tokio::test]
async fn a_translation_keeps_its_prefix_when_cut_and_in_every_piece() {
    let t5 = t5_within(24, task("translation_en_to_de"));
    let (bakery, river) = (case("defaults-t5-translation"), case("sequences-t5-list"));
    let english =
        [&bakery["request"]["inputs"], &river["request"]["inputs"][1]].map(|t| t.as_str().unwrap());
    let german = [&bakery["response"][0], &river["response"][1][0]]
        .map(|r| r["translation_text"].as_str().unwrap());
    let text = [english[0], english[1], english[0]].join(" ");

    let request = body(&*text, json!({"long_input": "chunk"}));
    let chunked = answer(&t5, Route::Invocations, request.clone()).await.unwrap();
    let expected = [german[0], german[1], german[0]].join(" ");
    assert_eq!(parsed(&chunked), json!([{"translation_text": expected}]));
    assert_eq!(chunked.notices[..], ["input was chunked into 3 pieces"]);
    assert_eq!(joined(&events(&t5, Route::Invocations, request).await), expected);

    let alone = answer(&t5, Route::Invocations, body(english[0], json!({}))).await.unwrap();
    let cut = invoke(&t5, body(text, json!({"truncate": alone.usage.input_tokens}))).await;
    assert_eq!(cut, bakery["response"]);
}

#[tokio::test]
async fn a_translation_in_chunks_leaves_no_sentence_out() {
    let t5 = t5_within(128, task("translation_en_to_de"));
    let sentence = |town| format!("The weather in town number {town} is nice today. ");
    let text: String = (10..26).map(sentence).collect();
    let answer = invoke(&t5, body(text, json!({"long_input": "chunk", "num_beams": 1}))).await;
    let german = answer[0]["translation_text"].as_str().unwrap();
    assert!((10..26).all(|town| german.contains(&town.to_string())), "{german}");
}

#[tokio::test]
async fn a_summary_in_chunks_is_the_summary_of_the_summaries() {
    let t5 = t5_within(64, Settings { long_input: LongInput::Chunk, ..task("summarization") });
    let parts = [
        "The town council of Marlow Bay voted on Tuesday to replace its forty-year-old diesel \
         ferry with an electric vessel that will carry passengers and cars across the strait.",
        "A public library that was closed by flooding two years ago reopened on Saturday with a \
         queue stretching around the block after volunteers dried nine thousand books by hand.",
    ];
    let summarize = async |text: String| {
        let parameters = json!({"max_new_tokens": 14, "min_length": 0, "num_beams": 1});
        let answer = answer(&t5, Route::Invocations, body(text, parameters)).await.unwrap();
        (parsed(&answer)[0]["summary_text"].as_str().unwrap().trim().to_owned(), answer.notices)
    };
    let (first, second) = (summarize(parts[0].into()).await, summarize(parts[1].into()).await);
    assert!(first.1.is_empty());
    let (chunked, notices) = summarize(parts.join("\n")).await;
    assert_eq!(chunked, summarize(format!("{} {}", first.0, second.0)).await.0);
    assert_eq!(notices[..], ["input was chunked into 2 pieces"]);

    // Twelve summaries do not fit one input, so this takes another round.
    let (long, notices) = summarize(parts.repeat(6).join(" ")).await;
    assert!(!long.is_empty());
    assert_eq!(notices[..], ["input was chunked into 12 pieces"]);
}
