//! TGI's details, streams, stop strings and error texts, and the typed level beneath them.

use futures::TryStreamExt;
use futures::future::join_all;
use plimsoll_tasks::{
    Answer, Dialect, Generate, Input, Inputs, Parameters, Priority, Reason, Request, Sequence,
    TextToken, Update,
};
use serde_json::{Value, json};

use crate::support::*;

/// The reference continues it with " be able to see the outline of the wall.\n\nIf you".
const WALL: &str = "Before you paint a wall, you should";

#[tokio::test]
async fn details_have_tgis_shape_and_the_references_scores() {
    let case = case("fulltext-gpt2-false");
    let parameters = json!({"max_new_tokens": 14, "details": true, "top_n_tokens": 3});
    let reply = generate(&GPT2, body(WALL, parameters)).await;
    let details = &reply["details"];
    assert_eq!(keys(&reply), ["generated_text", "details"]);
    assert_eq!(reply["generated_text"], case["response"][0]["generated_text"]);
    assert_eq!(
        keys(details),
        ["finish_reason", "generated_tokens", "seed", "prefill", "tokens", "top_tokens"]
    );
    assert_eq!((&details["finish_reason"], &details["seed"]), (&json!("length"), &Value::Null));
    assert_eq!(keys(&details["tokens"][0]), ["id", "text", "logprob", "special"]);
    for position in 0..14 {
        assert_eq!(details["top_tokens"][position].as_array().unwrap().len(), 3);
        assert_eq!(details["top_tokens"][position][0], details["tokens"][position]);
    }

    // Sent back as a prompt, the reference's tokens score as they did when it generated them.
    let prompt = format!("{WALL} be able to see");
    let scored = generate(
        &GPT2,
        body(&*prompt, json!({"max_new_tokens": 1, "decoder_input_details": true})),
    )
    .await;
    let prefill = &scored["details"]["prefill"];
    let texts = column(prefill, "text");
    assert_eq!(texts.iter().map(|text| text.as_str().unwrap()).collect::<String>(), prompt);
    assert_eq!(prefill[0]["logprob"], Value::Null);
    for (index, ours) in column(prefill, "logprob")[texts.len() - 4..].iter().enumerate() {
        assert!(
            (ours.as_f64().unwrap() - case["logprobs"][0][index].as_f64().unwrap()).abs() < 1e-3
        );
    }
}

#[tokio::test]
async fn an_encoder_decoder_lists_its_start_and_end_tokens() {
    let inputs = case("confidence-single")["request"]["inputs"].clone();
    let details =
        &generate(&FLAN, body(inputs, json!({"decoder_input_details": true}))).await["details"];
    assert_eq!(details["prefill"], json!([{"id": 0, "text": "<pad>", "logprob": null}]));
    assert_eq!(column(&details["tokens"], "text"), ["negative", "</s>"]);
    assert_eq!(column(&details["tokens"], "special"), [false, true]);
    assert_eq!(details["finish_reason"], "eos_token");
}

#[tokio::test]
async fn forced_lengths_come_out_exactly() {
    for beams in [1, 4] {
        let parameters = json!({"do_sample": false, "min_new_tokens": 25, "max_new_tokens": 25,
            "num_beams": beams, "no_repeat_ngram_size": 3, "details": true});
        let reply = generate(&FLAN, body("What do cows drink?", parameters)).await;
        assert_eq!(reply["details"]["generated_tokens"], 25);
    }
}

#[tokio::test]
async fn best_of_returns_the_likeliest_and_each_seed_repeats_its_sequence() {
    let sample = |seed: &Value, best_of| {
        let parameters = json!({"do_sample": true, "seed": seed, "best_of": best_of, "max_new_tokens": 8, "details": true});
        generate(&FLAN, body("Write a story about a fox.", parameters))
    };
    let mean = |details: &Value| {
        let scores = column(&details["tokens"], "logprob");
        scores.iter().map(|score| score.as_f64().unwrap()).sum::<f64>() / scores.len() as f64
    };
    for seed in 0..4 {
        let reply = sample(&json!(seed), 2).await;
        let (best, other) = (&reply["details"], &reply["details"]["best_of_sequences"][0]);
        assert!(mean(best) > mean(other));
        assert_eq!(keys(other)[..2], ["generated_text", "finish_reason"]);
        assert_eq!(sample(&best["seed"], 1).await["generated_text"], reply["generated_text"]);
        assert_eq!(sample(&other["seed"], 1).await["generated_text"], other["generated_text"]);
    }
}

#[tokio::test]
async fn a_stop_string_ends_the_text_wherever_it_falls() {
    for (stops, kept, dropped, tokens) in [
        (vec![" see"], " be able to see", " be able to", 4),
        (vec!["outl"], " be able to see the outl", " be able to see the ", 6),
        (vec!["le to s", "wall"], " be able to s", " be ab", 4),
        (vec!["to be", "the"], " be able to see the", " be able to see ", 5),
    ] {
        let request = body(WALL, json!({"stop": stops, "max_new_tokens": 14, "details": true}));
        let whole = generate(&GPT2, request.clone()).await;
        assert_eq!(whole["generated_text"], kept);
        assert_eq!(whole["details"]["finish_reason"], "stop_sequence");
        let events = events(&GPT2, Route::Generate, request).await;
        assert_eq!((joined(&events), events.len()), (kept.into(), tokens));
        assert_eq!(json!(column(&json!(events), "token")), whole["details"]["tokens"]);

        let stop = Some(stops.iter().map(|&stop| stop.into()).collect());
        let parameters = Parameters { stop, max_new_tokens: Some(14), ..Parameters::default() };
        let request =
            Generate::new(Dialect::Tgi, Inputs::one(Input::Text(WALL.into())), parameters);
        let request = Generate { keep_stop: false, ..request };
        let sequence = &sequences(&GPT2, request.clone()).await[0];
        assert_eq!((&*sequence.text, sequence.finish.reason), (dropped, Reason::StopSequence));
        assert_eq!(choices(&GPT2, request).await, [dropped]);
    }
    let toolkit = body(WALL, json!({"stop": "outl", "do_sample": false}));
    assert_eq!(
        invoke(&GPT2, toolkit).await[0]["generated_text"],
        format!("{WALL} be able to see the outl")
    );
}

/// Every input's sequences, in order.
async fn sequences(service: &Service, request: Generate) -> Vec<Sequence> {
    let mut all = std::collections::BTreeMap::new();
    let mut keep = |position, answer: &Answer| {
        let Answer::Texts(output) = answer else { panic!("{answer:?}") };
        all.insert(position, output.sequences.clone());
        Ok(())
    };
    plimsoll_tasks::answer(service, Request::Generate(request), Priority::Interactive, &mut keep)
        .await
        .unwrap();
    all.into_values().flatten().collect()
}

async fn tokenize(
    service: &Service,
    input: Input,
    parameters: Parameters,
) -> (String, Vec<TextToken>) {
    let request = Request::Tokenize(Generate::new(Dialect::Tgi, Inputs::one(input), parameters));
    let mut listed = None;
    let mut keep = |_, answer: &Answer| {
        let Answer::Tokens { text, tokens } = answer else { panic!("{answer:?}") };
        listed = Some((text.clone(), tokens.clone()));
        Ok(())
    };
    plimsoll_tasks::answer(service, request, Priority::Interactive, &mut keep).await.unwrap();
    listed.unwrap()
}

/// The text of each choice of a typed stream.
async fn choices(service: &Service, request: Generate) -> Vec<String> {
    let updates: Vec<_> = plimsoll_tasks::stream(service, request)
        .await
        .unwrap()
        .0
        .updates
        .try_collect()
        .await
        .unwrap();
    let mut texts = Vec::new();
    for update in updates {
        let Update::Event(event) = update else { continue };
        texts.resize(texts.len().max(event.choice + 1), String::new());
        texts[event.choice].extend(event.deltas.iter().map(|delta| delta.text()));
        assert!(event.end.is_none_or(|end| end.text == texts[event.choice]));
    }
    texts
}

#[tokio::test]
async fn streams_of_several_choices_equal_the_whole_answer() {
    let inputs =
        ["Write a story about a fox.", "Name a colour."].map(|text| Input::Text(text.into()));
    for (do_sample, num_beams) in [(true, 1), (false, 3)] {
        let parameters = Parameters {
            do_sample: Some(do_sample),
            num_beams: Some(num_beams),
            num_return_sequences: Some(3),
            stop: Some(vec!["ox".into()]),
            seed: Some(5),
            max_new_tokens: Some(10),
            ..Parameters::default()
        };
        let request = Generate::new(Dialect::Tgi, Inputs::list(inputs.to_vec()), parameters);
        let whole: Vec<_> =
            sequences(&FLAN, request.clone()).await.into_iter().map(|s| s.text).collect();
        assert_eq!(whole.len(), 6);
        assert_eq!(choices(&FLAN, request).await, whole);
    }
}

#[tokio::test]
async fn streamed_characters_arrive_whole() {
    let request = body("🎉🎉🎉🎉🎉🎉", json!({"max_new_tokens": 7, "details": true}));
    let events = events(&GPT2, Route::Generate, request).await;
    let texts = column(&json!(column(&json!(events), "token")), "text");
    assert_eq!(texts, ["", "", "🎉", "", "", "🎉", "\u{fffd}"]);
    assert_eq!(keys(&events[0]), ["index", "token", "generated_text", "details"]);
    assert_eq!((&events[0]["index"], &events[5]["generated_text"]), (&json!(1), &Value::Null));
    assert_eq!(events[6]["generated_text"], joined(&events));
    let details =
        json!({"finish_reason": "length", "generated_tokens": 7, "seed": null, "input_length": 18});
    assert_eq!(events[6]["details"], details);
}

#[tokio::test]
async fn the_batch_changes_no_token_or_score() {
    let ask =
        |text: String| generate(&FLAN, body(text, json!({"max_new_tokens": 8, "details": true})));
    let question = |n: usize| format!("{}What is {n} plus {n}?", "Think hard. ".repeat(n % 5));
    let alone = ask(question(3)).await;
    for size in [8, 48] {
        assert_eq!(join_all((0..size).map(|n| ask(question(n)))).await[3], alone);
    }
}

#[tokio::test]
async fn refusals_use_tgis_words() {
    let long = " the".repeat(1030);
    for (inputs, parameters, text) in [
        ("", json!({}), "`inputs` cannot be empty"),
        (&*long, json!({}), "`inputs` must have less than 1023 tokens. Given: 1030"),
        (
            &*long,
            json!({"max_new_tokens": 5}),
            "`inputs` tokens + `max_new_tokens` must be <= 1024. Given: 1030 `inputs` tokens and \
             5 `max_new_tokens`",
        ),
        (
            "a",
            json!({"max_new_tokens": 1024}),
            "`inputs` tokens + `max_new_tokens` must be <= 1024. Given: 1 `inputs` tokens and \
             1024 `max_new_tokens`",
        ),
        ("a", json!({"max_new_tokens": 0}), "`max_new_tokens` must be strictly positive"),
        ("a", json!({"temperature": -1}), "`temperature` must be strictly positive"),
        ("a", json!({"top_k": -1}), "`top_k` must be strictly positive"),
        ("a", json!({"top_p": 1.5}), "`top_p` must be > 0.0 and < 1.0"),
        ("a", json!({"typical_p": 2}), "`typical_p` must be > 0.0 and < 1.0"),
        ("a", json!({"repetition_penalty": 0}), "`repetition_penalty` must be strictly positive"),
        ("a", json!({"frequency_penalty": 3}), "`frequency_penalty` must be >= -2.0 and <= 2.0"),
        (
            "a",
            json!({"stop": ["a", "b", "c", "d", "e"]}),
            "`stop` supports up to 4 stop sequences. Given: 5",
        ),
        (
            "a",
            json!({"truncate": 0}),
            "`truncate` must be strictly positive and less than 1023. Given: 0",
        ),
        ("a", json!({"best_of": 3, "do_sample": true}), "`best_of` must be > 0 and <= 2. Given: 3"),
        ("a", json!({"best_of": 2}), "you must use sampling when `best_of` is > 1"),
        ("a", json!({"top_n_tokens": 6}), "`top_n_tokens` must be >= 0 and <= 5. Given: 6"),
    ] {
        let error = answer(&GPT2, Route::Generate, body(inputs, parameters)).await.unwrap_err();
        assert_eq!(error.body(Dialect::Tgi)["error"], format!("Input validation error: {text}"));
    }
    for (parameters, start) in [
        (json!({"best_of": 2, "do_sample": true}), "`best_of` != 1"),
        (json!({"decoder_input_details": true}), "`decoder_input_details` == true"),
    ] {
        let error = stream(&GPT2, Route::Generate, body("a", parameters)).await.err().unwrap();
        assert_eq!(error.problem, format!("{start} is not supported when streaming tokens"));
    }
}

#[tokio::test]
async fn tokenizing_gives_byte_offsets_and_renders_chats() {
    let text = || Input::Text("The café".into());
    let (_, tokens) = tokenize(&GPT2, text(), Parameters::default()).await;
    let spans: Vec<_> =
        tokens.iter().map(|token| (&*token.text, token.start, token.stop)).collect();
    assert_eq!(spans, [("The", 0, 3), (" café", 3, 9)]);
    let last = Parameters { truncate: Some(1), ..Parameters::default() };
    assert_eq!(tokenize(&GPT2, text(), last).await.1, tokens[1..]);

    let chat =
        Input::Chat(vec![json!({"role": "user", "content": [{"type": "text", "text": "Hi"}]})]);
    let (rendered, tokens) = tokenize(&SMOL, chat, Parameters::default()).await;
    assert!(rendered.ends_with("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"));
    assert_eq!(tokens.iter().map(|token| &*token.text).collect::<String>(), rendered);
}
