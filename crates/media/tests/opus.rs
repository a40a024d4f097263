//! Opus, against the samples that libopus gives for the same files.

use std::fs::File;

use plimsoll_media::Spectrogram;
use plimsoll_media::audio::Recording;

/// A recording's seconds, and the frames that Whisper takes.
fn heard(name: &str) -> (f64, Vec<f32>) {
    let path = format!("{}/../../tests/fixtures/files/{name}", env!("CARGO_MANIFEST_DIR"));
    let spectrogram = Spectrogram { bins: 80, window: 50 };
    let file = Box::new(File::open(path).unwrap());
    let mut recording = Recording::open(file, spectrogram, 30).unwrap();
    let mut frames = Vec::new();
    let seconds = recording.read(&mut frames, usize::MAX).unwrap().unwrap();
    assert_eq!(recording.damaged_packets(), 0);
    let loudest = frames.iter().copied().fold(f32::MIN, f32::max);
    (seconds, spectrogram.input(&frames, loudest, 0))
}

#[test]
fn each_container_sounds_as_it_does_through_libopus() {
    for name in ["tea.opus", "tea.webm", "tea.mp4"] {
        let [ours, theirs] = [name, &format!("{name}.flac")].map(heard);
        // Only Ogg says how much of its last packet of 20 ms is padding.
        let padding = if name == "tea.opus" { 0.0 } else { 0.02 };
        assert!((0.0..=padding).contains(&(ours.0 - theirs.0)), "{name}: {} s", ours.0);
        let errors = ours.1.iter().zip(&theirs.1).map(|(a, b)| (a - b).abs());
        let mean = errors.sum::<f32>() / theirs.1.len() as f32;
        assert!(mean < 0.005, "{name}: {mean}");
    }
}
