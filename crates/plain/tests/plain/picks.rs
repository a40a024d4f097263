use ir::{Edit, Pick, Sampling, noise};
use plimsoll_plain::{PickResult, pick};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::assert_close;

const LOGITS: [f32; 5] = [1.0, -2.0, 3.0, 3.0, 0.5];

fn all() -> Pick {
    Pick { candidates: 128, ..Pick::default() }
}

fn tokens(outcome: &PickResult) -> Vec<u32> {
    outcome.candidates.iter().map(|candidate| candidate.token).collect()
}

fn ban(token: u32) -> Edit {
    Edit::Add { token, amount: f32::NEG_INFINITY }
}

#[test]
fn filters_keep_what_transformers_keeps() {
    #[derive(Deserialize)]
    struct Case {
        row: usize,
        beam: bool,
        banned: Vec<u32>,
        sampling: Map<String, Value>,
        kept: Vec<u32>,
        logprobs: Vec<f32>,
    }
    let recorded: Value = serde_json::from_str(include_str!("../filters.json")).unwrap();
    let cases = Vec::<Case>::deserialize(&recorded["cases"]).unwrap();
    assert!(!cases.is_empty());
    for (index, case) in cases.into_iter().enumerate() {
        let logits = Vec::<f32>::deserialize(&recorded["rows"][case.row]["logits"]).unwrap();
        let mut sampling = json!(Sampling::default());
        sampling.as_object_mut().unwrap().extend(case.sampling);
        let sampling = Some(Sampling::deserialize(sampling).unwrap());
        let edits: Vec<_> = case.banned.into_iter().map(ban).collect();
        let request = Pick {
            beam: case.beam,
            unnormalized: case.beam,
            edits: 0..edits.len(),
            sampling,
            ..all()
        };

        let mut outcome = pick(&logits, &request, &edits, &[]);
        outcome.candidates.sort_by_key(|candidate| candidate.token);
        assert_eq!(tokens(&outcome), case.kept, "case {index}");
        let logprobs: Vec<_> = outcome.candidates.iter().map(|kept| kept.logprob).collect();
        assert_close(&logprobs, &case.logprobs, 2e-5, &format!("case {index}"));
    }
}

#[test]
fn ties_go_to_the_lower_token() {
    assert_eq!(tokens(&pick(&LOGITS, &all(), &[], &[])), [2, 3, 0, 4, 1]);
    assert_eq!(tokens(&pick(&[-0.0, 0.0], &all(), &[], &[])), [0, 1]);
}

#[test]
fn edits_apply_in_order_and_never_lift_a_ban() {
    let edits = [
        ban(0),
        Edit::Add { token: 0, amount: 1.0 },
        Edit::Penalize { token: 0, factor: 4.0 },
        Edit::Penalize { token: 1, factor: 4.0 },
        Edit::Boost { token: 1, factor: 0.25 },
        ban(2),
        Edit::Boost { token: 2, factor: 2.0 },
    ];
    let edited = pick(&LOGITS, &Pick { edits: 1..7, ..all() }, &edits, &[]);
    let by_hand = pick(&[0.5, -6.0, -1e30, 3.0, 0.5], &all(), &[], &[]);
    assert_eq!(edited.candidates, by_hand.candidates[..4]);
}

#[test]
fn a_mask_limits_tokens_and_a_forced_token_overrides_it() {
    let masked = Pick { mask: Some(1), ..all() };
    let masks = [0, 0b10010];
    assert_eq!(tokens(&pick(&LOGITS, &masked, &[], &masks)), [4, 1]);
    let forced = pick(
        &LOGITS,
        &Pick { forced: Some(0), beam: true, unnormalized: true, ..masked },
        &[],
        &masks,
    );
    assert_eq!((tokens(&forced), forced.candidates[0].logprob), (vec![0], 0.0));
}

#[test]
fn nothing_is_returned_when_nothing_is_left_or_a_logit_is_not_finite() {
    let sampling = Some(Sampling { top_p: 0.5, typical_p: 0.5, ..Sampling::default() });
    let nothing = pick(&LOGITS, &Pick { mask: Some(0), sampling, ..all() }, &[], &[0]);
    assert_eq!(nothing, PickResult::default());
    for logit in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let broken = PickResult { broken: true, ..PickResult::default() };
        assert_eq!(pick(&[0.0, logit], &all(), &[], &[]), broken);
    }
}

#[test]
fn samples_follow_the_probabilities() {
    let probabilities = [0.5f32, 0.3, 0.15, 0.05];
    let mut shares = [0.0; 4];
    for stream in 0..4000 {
        let sampling = Some(Sampling::default());
        let request = Pick { sampling, stream, alternatives: 1, ..all() };
        let outcome = pick(&probabilities.map(f32::ln), &request, &[], &[]);
        let drawn = outcome.candidates[0];
        assert_eq!(drawn.key, drawn.logprob + noise(stream, drawn.token));
        assert_eq!(outcome.alternatives[0].token, 0);
        shares[drawn.token as usize] += 1.0 / 4000.0;
    }
    assert_close(&shares, &probabilities, 0.025, "shares");
}
