//! How a window's tokens fall into timed segments, and where the next window begins.

use std::ops::Range;

/// The frames from one timestamp to the next.
const STRIDE: usize = 2;

/// Some of a window's tokens. Its times are in frames from the window's start.
#[derive(Debug, PartialEq)]
pub struct Slice {
    pub tokens: Range<usize>,
    pub frames: [usize; 2],
}

/// The time of a timestamp, in frames. `first` is the token for no time at all.
pub fn time(token: u32, first: u32) -> Option<usize> {
    Some(token.checked_sub(first)? as usize * STRIDE)
}

/// The segments of a window of so many `frames`, and how many of those they cover. Two timestamps in a
/// row part two segments. What follows the last such pair is unfinished, and is heard again, unless a
/// lone timestamp ends it.
pub fn split(tokens: &[u32], first: u32, frames: usize) -> (Vec<Slice>, usize) {
    let time = |at: usize| time(tokens[at], first);
    let mut ends =
        Vec::from_iter((1..tokens.len()).filter(|&at| time(at - 1).and(time(at)).is_some()));
    let Some(&last) = ends.last() else {
        let end = (0..tokens.len()).rev().find_map(time).filter(|&end| end > 0);
        let end = end.unwrap_or(frames / STRIDE * STRIDE);
        return (vec![Slice { tokens: 0..tokens.len(), frames: [0, end] }], frames);
    };
    let is_finished = time(tokens.len() - 2).is_none() && time(tokens.len() - 1).is_some();
    ends.extend(is_finished.then_some(tokens.len()));
    let starts = [0].into_iter().chain(ends.clone());
    let slice = |(start, end): (usize, usize)| Slice {
        tokens: start..end,
        frames: [start, end - 1].map(|at| time(at).unwrap_or(0)),
    };
    let mut slices = Vec::from_iter(starts.zip(ends).map(slice));
    if is_finished {
        return (slices, frames);
    }
    slices.last_mut().into_iter().for_each(|slice| slice.tokens.end += 1);
    // A window that covered nothing would be heard for ever.
    (slices, time(last - 1).filter(|&covered| covered > 0).unwrap_or(frames))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_always_moves_on() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let tokens = Vec::from_iter((0..rng.usize(..8)).map(|_| rng.u32(8..13)));
            let (slices, covered) = split(&tokens, 10, 50);
            assert!(
                covered > 0 && slices.iter().all(|it| it.tokens.end <= tokens.len()),
                "{tokens:?}"
            );
        }
    }
}
