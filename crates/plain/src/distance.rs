//! How far a device's result is from the interpreter's.

use ir::{Candidate, Picked};

/// The largest difference in a head's output, or else in a score. It is infinite if the two do not
/// even have the same form, or if one holds NaN.
pub fn distance(found: Picked, expected: Picked, is_head_output: bool) -> f32 {
    if is_head_output {
        farthest(found.head_output, expected.head_output, |&a, &b| apart(a, b))
    } else if found.broken || expected.broken {
        f32::INFINITY
    } else {
        ranked(found.candidates, expected.candidates)
            .max(ranked(found.alternatives, expected.alternatives))
            .max(apart(found.scored, expected.scored))
    }
}

/// Near ties may swap, so each is compared with its rank, and with its token if that is there.
fn ranked(found: &[Candidate], expected: &[Candidate]) -> f32 {
    farthest(found, expected, |found, ranked| {
        let same = expected.iter().find(|it| it.token == found.token);
        let bound = same.or(expected.last()).unwrap_or(ranked);
        let logprob = same.map_or(0.0, |same| apart(found.logprob, same.logprob));
        apart(found.key, ranked.key).max(apart(found.key, bound.key)).max(logprob)
    })
}

fn farthest<T>(found: &[T], expected: &[T], apart: impl Fn(&T, &T) -> f32) -> f32 {
    let each = found.iter().zip(expected).map(|(found, expected)| apart(found, expected));
    if found.len() == expected.len() { each.fold(0.0, f32::max) } else { f32::INFINITY }
}

fn apart(a: f32, b: f32) -> f32 {
    match (a - b).abs() {
        _ if a == b => 0.0,
        apart if apart.is_nan() => f32::INFINITY,
        apart => apart,
    }
}
