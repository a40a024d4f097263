//! Takes one recording through the engine, a window at a time. Each window is a job, so those of
//! different recordings share steps.

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use engine::client::{Delivery, Priority};
use engine::{Detection, Event, Job, Timestamps};
use flate2::write::ZlibEncoder;
use media::Spectrogram;
use store::Decoding;

use super::options::Options;
use super::segments;
use crate::answer::Summary;
use crate::budget::Lease;
use crate::cost;
use crate::decoders::Recording;
use crate::error::Error;
use crate::generate::search;
use crate::parameters::Parameters;
use crate::service::Service;
use crate::transcript::{Chunk, Segment, Transcript};
use crate::whisper::{Speech, languages};

/// What a token takes until the transcript is written: its id, and its text three times.
const TOKEN_BYTES: usize = 64;

pub struct Listener<'a> {
    service: &'a Service,
    speech: &'a Speech,
    options: &'a Options,
    priority: Priority,
    weighs_silence: bool,
    has_timestamps: bool,
    /// What follows the start token, with `None` for a language that is yet to be detected.
    prompt: Vec<Option<u32>>,
    /// The text that the next window may follow.
    earlier: Vec<u32>,
    /// transformers raises `max_length` by the prompt's length, again for each window.
    max_length: usize,
    transcript: Transcript,
    /// The chunk that has not ended, and its tokens.
    chunk: (Chunk, Vec<u32>),
    summary: Summary,
    lease: Lease,
}

/// What the engine made of one window.
#[derive(Default)]
pub struct Heard {
    /// Without an end token.
    tokens: Vec<u32>,
    mean_logprob: f32,
    language: Option<u32>,
    silence: f32,
    temperature: f32,
}

impl<'a> Listener<'a> {
    pub fn new(
        service: &'a Service,
        speech: &'a Speech,
        options: &'a Options,
        priority: Priority,
        weighs_silence: bool,
    ) -> Self {
        Self {
            service,
            speech,
            options,
            priority,
            weighs_silence,
            has_timestamps: options.has_timestamps,
            prompt: Vec::new(),
            earlier: options.prompt.clone(),
            max_length: options.search.max_length.unwrap_or(speech.positions),
            transcript: Transcript::default(),
            chunk: Default::default(),
            summary: Summary::default(),
            lease: service.budget.lease(),
        }
    }

    pub async fn hear(
        mut self,
        recording: &Recording,
    ) -> Result<(Transcript, Summary, Lease), Error> {
        let Self { speech: Speech { spectrogram, tokens, .. }, options, .. } = self;
        let total = recording.frames.len() / spectrogram.bins;
        let loudest = recording.frames.iter().copied().fold(f32::MIN, f32::max);
        // Only timestamps can say where the next window begins.
        self.has_timestamps |= total > spectrogram.window;
        self.prompt = tokens.prompt(
            options.language.as_deref(),
            options.task.as_deref(),
            self.has_timestamps,
        )?;
        let (mut seek, mut is_conditioned) = (0, options.is_conditioned);
        while seek < total {
            let _place = if recording.has_place {
                None
            } else {
                Some(self.service.decoders()?.place().await)
            };
            let floats = spectrogram.input(&recording.frames, loudest, seek).into();
            let frames = spectrogram.window.min(total - seek);
            let context =
                if is_conditioned { self.earlier.clone() } else { options.prompt.clone() };
            let Some(heard) = self.window(floats, context).await? else {
                seek += frames;
                continue;
            };
            is_conditioned = options.is_conditioned && heard.temperature < 0.5;
            seek += self.keep(&heard, seek, frames)?;
        }
        if !self.chunk.1.is_empty() {
            self.end_chunk()?;
        }
        recording.end.notices().for_each(|notice| self.summary.notices.push(notice));
        let language = self.prompt.first().copied().flatten();
        let language = tokens.lang_to_id.iter().flatten().find(|it| Some(*it.1) == language);
        let text = self.transcript.chunks.iter().map(|chunk| chunk.text.as_str()).collect();
        let language = language.map(|it| languages::name(it.0).into());
        Ok((
            Transcript { text, language, seconds: recording.end.seconds, ..self.transcript },
            self.summary,
            self.lease,
        ))
    }

    /// Hears a window at each temperature until the result passes the thresholds. `None` is silence.
    async fn window(
        &mut self,
        floats: Arc<[f32]>,
        mut context: Vec<u32>,
    ) -> Result<Option<Heard>, Error> {
        let Self { options, speech, .. } = *self;
        let start =
            options.search.decoder_start_token_id.or(options.search.bos_token_id).unwrap_or(0);
        if !context.is_empty() {
            let mark = speech.tokens.prev_sot_token_id.or(self
                .service
                .model
                .tokenizer
                .token_to_id("<|startofprev|>"));
            context.splice(..0, mark);
        }
        let no_speech = speech.tokens.no_timestamps_token_id.and_then(|mark| mark.checked_sub(1));
        let detection =
            |languages, start| Detection { start, languages, no_speech: no_speech.unwrap_or(0) };
        let probe = |context: &[u32], languages| Job {
            prompt: [context, &[start, start]].concat(),
            floats: Arc::clone(&floats),
            detection: Some(detection(languages, context.len())),
            max_new_tokens: 1,
            ..Job::default()
        };
        let mut languages = Vec::new();
        if self.prompt.first() == Some(&None) {
            languages.extend(speech.tokens.lang_to_id.iter().flatten().map(|it| *it.1));
            // The language is that of the recording alone, whatever text comes before it.
            if !context.is_empty() {
                self.prompt[0] =
                    self.run(probe(&[], std::mem::take(&mut languages))).await?.language;
            }
        }
        let weighs_silence = self.weighs_silence && no_speech.is_some();
        let mut silence = 0.0;
        if weighs_silence && self.prompt.is_empty() {
            silence = self.run(probe(&context, Vec::new())).await?.silence;
        }
        let mut detects = !self.prompt.is_empty() && (weighs_silence || !languages.is_empty());
        let length = context.len() + 1 + self.prompt.len();
        let max_new_tokens = self.new_tokens(length)?;
        let mut heard = Heard::default();
        for &temperature in &options.temperatures {
            let prompt = self.prompt.iter().map(|token| token.unwrap_or(start));
            let job = Job {
                prompt: context.iter().copied().chain([start]).chain(prompt).collect(),
                floats: Arc::clone(&floats),
                detection: detects
                    .then(|| detection(std::mem::take(&mut languages), context.len())),
                max_new_tokens,
                ..self.search(temperature)
            };
            heard = self.run(job).await?;
            if std::mem::take(&mut detects) {
                self.prompt[0] = self.prompt[0].or(heard.language);
                silence = heard.silence;
            }
            (heard.temperature, heard.silence) = (temperature, silence);
            let is_unlikely = options.least_logprob.is_some_and(|least| heard.mean_logprob < least);
            if is_unlikely && options.most_silence.is_some_and(|most| silence > most) {
                return Ok(None);
            }
            let is_repetitive = options
                .most_compression
                .is_some_and(|most| self.token_compression(&heard.tokens) > most);
            if !is_unlikely && !is_repetitive {
                break;
            }
        }
        Ok(Some(heard))
    }

    /// The most tokens to generate after a prompt of this length.
    fn new_tokens(&mut self, length: usize) -> Result<usize, Error> {
        let positions = self.speech.positions;
        self.max_length = positions
            .min(self.max_length.saturating_add(length.min((positions / 2).saturating_sub(1))));
        let room = positions.saturating_sub(length);
        match self.options.search.max_new_tokens {
            _ if room == 0 => Err(Error::invalid(format!(
                "the prompt must have fewer than {positions} tokens. Given: {length}"
            ))),
            Some(asked) => Ok(asked.min(room)),
            None => Ok(self.max_length.saturating_sub(length).max(1)),
        }
    }

    fn search(&self, temperature: f32) -> Job {
        let (asked, tokens) = (&self.options.search, &self.speech.tokens);
        let samples = temperature > 0.0;
        let num_beams = asked.num_beams.filter(|_| !samples);
        let parameters = Parameters {
            do_sample: Some(samples),
            temperature: Some(temperature),
            num_beams,
            ..asked.clone()
        };
        let mut job = search(&self.service.model, &parameters);
        job.seed = asked
            .seed
            .unwrap_or_else(|| fastrand::u64(..))
            .wrapping_add(self.summary.usage.generated_tokens as u64);
        job.min_new_tokens = asked.min_new_tokens.unwrap_or(0);
        job.rules.timestamps =
            tokens.no_timestamps_token_id.filter(|_| self.has_timestamps).map(|mark| Timestamps {
                first: mark.saturating_add(1),
                end: job.end_tokens.first().copied().unwrap_or(mark),
                latest_start: tokens.max_initial_timestamp_index,
            });
        job
    }

    pub async fn run(&mut self, job: Job) -> Result<Heard, Error> {
        let rows = self.speech.spectrogram.window / 2;
        let job = Job { source: vec![0; rows], ..job };
        self.service.model.bounds.check(&job)?;
        let mut lease = self.lease.sibling();
        lease
            .extend(cost::job(&job, rows + job.prompt.len()) + job.max_new_tokens * TOKEN_BYTES)?;
        let (began, ends) = (Instant::now(), job.end_tokens.clone());
        let mut ticket = self
            .service
            .engine
            .submit(self.priority, rows, Delivery::AtTheEnd, None, || job)
            .await?;
        let (mut heard, mut started, mut logprob) = (Heard::default(), began, 0.0);
        loop {
            match ticket.next().await? {
                Event::Started => started = Instant::now(),
                Event::PromptAlternative { token, .. } => heard.language = Some(token),
                Event::PromptScore { logprob } => heard.silence = logprob.exp(),
                Event::Token { token, logprob: own } => {
                    heard.tokens.push(token);
                    logprob += own;
                }
                Event::Failed(failure) => return Err(failure.into()),
                Event::Finished { .. } => break,
                Event::Alternative { .. } | Event::HeadOutput { .. } => {}
            }
        }
        let usage = &mut self.summary.usage;
        usage.input_tokens += rows;
        usage.generated_tokens += heard.tokens.len();
        usage.queue += started - began;
        usage.inference += started.elapsed();
        heard.mean_logprob = logprob / heard.tokens.len().max(1) as f32;
        heard.tokens.pop_if(|last| ends.contains(last));
        Ok(heard)
    }

    /// Adds the finished segments of the window at `seek` to the transcript, and gives the frames that
    /// they cover.
    fn keep(&mut self, heard: &Heard, seek: usize, frames: usize) -> Result<usize, Error> {
        let first = self
            .speech
            .tokens
            .no_timestamps_token_id
            .map_or(u32::MAX, |mark| mark.saturating_add(1));
        let seconds =
            |frame: usize| ((seek + frame) * Spectrogram::HOP) as f64 / Spectrogram::RATE as f64;
        let (slices, covered) = segments::split(&heard.tokens, first, frames);
        // A model whose settings name no timestamps may give some all the same.
        let mark = self.service.model.tokenizer.token_to_id("<|notimestamps|>");
        let first = first.min(mark.map_or(first, |mark| mark + 1));
        self.lease.extend(
            heard.tokens.len() * TOKEN_BYTES + slices.len() * size_of::<(Segment, Chunk)>(),
        )?;
        let compression_ratio = compression(self.text(&heard.tokens, first)?.trim().as_bytes());
        for segments::Slice { tokens, frames } in slices {
            let tokens = &heard.tokens[tokens];
            for &token in tokens {
                match (segments::time(token, first).map(seconds), self.chunk.0.seconds[0]) {
                    (None, _) => self.chunk.1.push(token),
                    (time, None) => self.chunk.0.seconds[0] = time,
                    (time, start) if time == start => {}
                    (time, _) => {
                        self.chunk.0.seconds[1] = time;
                        self.end_chunk()?;
                    }
                }
            }
            let is_doubled = matches!(tokens, [_, .., before, _] if *before >= first);
            self.earlier.extend(&tokens[..tokens.len() - usize::from(is_doubled)]);
            let text = self.text(tokens, first)?;
            if !text.trim().is_empty() {
                let [start, end] = frames.map(seconds);
                let Heard {
                    temperature, mean_logprob: avg_logprob, silence: no_speech_prob, ..
                } = *heard;
                let (id, tokens) = (self.transcript.segments.len(), tokens.into());
                let segment = Segment {
                    id,
                    seek,
                    start,
                    end,
                    text,
                    tokens,
                    temperature,
                    avg_logprob,
                    compression_ratio,
                    no_speech_prob,
                };
                self.transcript.segments.push(segment);
            }
        }
        self.earlier.drain(
            ..self.earlier.len().saturating_sub((self.speech.positions / 2).saturating_sub(1)),
        );
        Ok(covered)
    }

    fn end_chunk(&mut self) -> Result<(), Error> {
        let (chunk, tokens) = std::mem::take(&mut self.chunk);
        let text = self.text(&tokens, u32::MAX)?;
        self.transcript.chunks.push(Chunk { text, ..chunk });
        Ok(())
    }

    /// The text of the tokens that come before the `first` timestamp in the vocabulary.
    fn text(&self, tokens: &[u32], first: u32) -> Result<String, Error> {
        let tokenizer = &self.service.model.tokenizer;
        let how = Decoding {
            skip_special_tokens: true,
            clean_up_tokenization_spaces: tokenizer.clean_up_tokenization_spaces(),
        };
        Ok(tokenizer
            .decode(&Vec::from_iter(tokens.iter().copied().filter(|&it| it < first)), how)?)
    }

    /// transformers compresses the ids, with the end token, where OpenAI compresses the text.
    fn token_compression(&self, tokens: &[u32]) -> f32 {
        let width = self.service.model.bounds.capacity.vocabulary.ilog2() as usize / 8 + 1;
        let tokens = tokens.iter().chain(self.options.search.eos_token_id.iter().flatten().take(1));
        compression(&Vec::from_iter(tokens.flat_map(|it| it.to_le_bytes().into_iter().take(width))))
    }
}

/// How many times smaller zlib makes these bytes, which is large for a model that repeats itself.
fn compression(bytes: &[u8]) -> f32 {
    let mut encoder = ZlibEncoder::new(Vec::new(), flate2::Compression::best());
    let compressed = encoder.write_all(bytes).and_then(|()| encoder.finish());
    bytes.len() as f32 / compressed.expect("memory takes any write").len() as f32
}
