//! From a track's packets to one channel of samples.

use ropus::{Channels, DecodeMode};
use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3, CODEC_ID_OPUS,
};
use symphonia::core::codecs::audio::{
    AudioCodecId, AudioCodecParameters, AudioDecoder, AudioDecoderOptions,
};
use symphonia::core::errors::Error;
use symphonia::core::packet::Packet;
use symphonia::default::get_codecs;

use crate::{Refusal, undecodable};

pub const MPEG: [AudioCodecId; 3] = [CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3];
/// Opus counts samples at this rate, whatever that of its source was.
const OPUS_RATE: u32 = 48_000;

pub enum Codec {
    Symphonia(Box<dyn AudioDecoder>),
    /// Symphonia finds Opus's packets, and has no decoder for them. `delay` is how many of the
    /// first samples have yet to be dropped.
    Opus {
        decoder: Box<ropus::Decoder>,
        delay: usize,
    },
}

impl Codec {
    pub fn new(parameters: &AudioCodecParameters) -> Result<Self, Refusal> {
        if parameters.codec == CODEC_ID_OPUS {
            return Self::opus(parameters.extra_data.as_deref().unwrap_or_default());
        }
        let decoder = get_codecs().make_audio_decoder(parameters, &AudioDecoderOptions::default());
        decoder.map(Self::Symphonia).map_err(undecodable)
    }

    /// `head` is RFC 7845's identification header. MP4 has it as version 0, and big-endian.
    fn opus(head: &[u8]) -> Result<Self, Refusal> {
        let Some(&[version, channels, .., family]) = head.get(8..19) else {
            return Err(undecodable("its Opus header is cut short"));
        };
        // Other families than 0 go on to say how many streams hold the channels.
        if family != 0 && (channels > 2 || head.get(19) != Some(&1)) {
            return Err(undecodable(format!(
                "its Opus has {channels} channels in separate streams, so mix them down to mono"
            )));
        }
        let read = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        let [delay, gain] = [10, 16].map(|at| read([head[at], head[at + 1]]));
        // The decoder takes the mean of a stereo stream itself.
        let mut decoder = ropus::Decoder::new(OPUS_RATE, Channels::Mono).map_err(undecodable)?;
        decoder.set_gain(gain.cast_signed().into()).map_err(undecodable)?;
        Ok(Self::Opus { decoder: Box::new(decoder), delay: delay.into() })
    }

    /// Sets `mono` to the mean of the packet's channels, and gives their rate.
    pub fn decode(&mut self, mut packet: Packet, mono: &mut Vec<f32>) -> Result<usize, Error> {
        match self {
            Self::Symphonia(decoder) => {
                // All past an MP3's stated length would be trimmed. That length may be a guess, or
                // that of the first of several files that were joined.
                if MPEG.contains(&decoder.codec_params().codec) {
                    packet.trim_end = Default::default();
                }
                let decoded = decoder.decode(&packet)?;
                let channels = decoded.spec().channels().count().max(1);
                decoded.copy_to_vec_interleaved(mono);
                let mean = |samples: &[f32]| samples.iter().sum::<f32>() / channels as f32;
                *mono = mono.chunks(channels).map(mean).collect();
                Ok(decoded.spec().rate() as usize)
            }
            Self::Opus { decoder, delay } => {
                mono.resize(decoder.max_frame_samples_per_channel(), 0.0);
                let count = Some(&*packet.data)
                    // For an empty packet the decoder would invent samples.
                    .filter(|data| !data.is_empty())
                    .and_then(|data| decoder.decode_float(data, mono, DecodeMode::Normal).ok())
                    .ok_or(Error::DecodeError("opus: invalid packet"))?;
                mono.truncate(count.saturating_sub(packet.trim_end.get() as usize));
                *delay -= mono.drain(..mono.len().min(*delay)).len();
                Ok(OPUS_RATE as usize)
            }
        }
    }
}
