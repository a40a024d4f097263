//! How long a recording is by its own account: its header's, and its packets' timestamps.

use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::formats::Track;
use symphonia::core::packet::Packet;
use symphonia::core::units::TimeBase;

use crate::codec::MPEG;

/// A codec's delay and padding, which some containers count and others do not, are under this.
const SLACK_SECONDS: f64 = 0.25;

pub fn stated_seconds(track: &Track, codec: &AudioCodecParameters) -> Option<f64> {
    let count = track.num_frames? as f64;
    // A WAV file that was written to a pipe claims the greatest length that it can.
    let channels = codec.channels.as_ref().map_or(1, |it| it.count());
    let bytes = count * f64::from(codec.bits_per_sample.unwrap_or(0) / 8) * channels as f64;
    let is_open_ended = [31, 32].iter().any(|bits| (bytes - 2f64.powi(*bits)).abs() < 8192.0);
    Some(count / f64::from(codec.sample_rate?)).filter(|_| !is_open_ended)
}

pub struct Length {
    /// The seconds of the Ogg streams that came before this one.
    earlier: f64,
    stated: f64,
    time_base: Option<TimeBase>,
    /// When the first packet and the latest begin, in seconds.
    span: Option<[f64; 2]>,
}

impl Length {
    pub fn new(track: &Track, codec: &AudioCodecParameters) -> Self {
        // An MP3's length may be a guess from its size.
        let stated = stated_seconds(track, codec).filter(|_| !MPEG.contains(&codec.codec));
        Self { earlier: 0.0, stated: stated.unwrap_or(0.0), time_base: track.time_base, span: None }
    }

    pub fn follow_with(&mut self, track: &Track, codec: &AudioCodecParameters) {
        *self = Self { earlier: self.seconds(), ..Self::new(track, codec) };
    }

    pub fn see(&mut self, packet: &Packet) {
        if let Some(time) = self.time_base.and_then(|base| base.calc_time(packet.pts)) {
            let time = time.as_secs_f64();
            self.span.get_or_insert([time; 2])[1] = time;
        }
    }

    /// The seconds, if they are clearly more than those that were `decoded`.
    pub fn if_over(&self, decoded: f64) -> Option<f64> {
        Some(self.seconds()).filter(|seconds| *seconds > decoded + SLACK_SECONDS)
    }

    fn seconds(&self) -> f64 {
        let [first, latest] = self.span.unwrap_or_default();
        self.earlier + self.stated.max(latest - first)
    }
}
