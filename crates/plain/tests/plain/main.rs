//! The interpreter against what transformers computed, which `tools/reference` records.

mod checkpoints;
mod picks;

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, context: &str) {
    assert_eq!(actual.len(), expected.len(), "{context}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let is_close = (actual - expected).abs() <= tolerance;
        assert!(is_close, "{context}: element {index} is {actual}, not {expected}");
    }
}
