//! Engines and jobs drawn from a seed, leaning towards the awkward.

use std::ops::RangeInclusive;

use fastrand::Rng;
use ir::{Capacity, PAGE_TOKENS, Sampling};
use plimsoll_sched::{
    Beams, Bounds, EarlyStopping, FrequencyPenalty, Job, Layers, MAX_BEAMS, Rules, Watermark,
};

pub struct Dice {
    pub rng: Rng,
    vocabulary: u32,
    /// Many jobs at once start short and grow long, which is what outruns an engine's headroom.
    marathon: bool,
    /// Most prompts are made of these, so that equal pages occur after equal and unequal ones.
    passages: [Vec<u32>; 2],
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let vocabulary = rng.choice([5, 9, 16, 32, 40]).unwrap();
        let passages = [(); 2].map(|()| (0..PAGE_TOKENS).map(|_| rng.u32(..vocabulary)).collect());
        Self { vocabulary, marathon: rng.bool(), passages, rng }
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.rng.usize(..count) == 0
    }

    pub fn among<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// One of the sizes that suit this kind of traffic.
    fn size(&mut self, usual: &[usize], marathon: &[usize]) -> usize {
        self.among(if self.marathon { marathon } else { usual })
    }

    fn sometimes<T>(&mut self, draw: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(5).then(|| draw(self))
    }

    fn token(&mut self) -> u32 {
        self.rng.u32(..self.vocabulary)
    }

    fn list<T>(&mut self, lengths: RangeInclusive<usize>, draw: fn(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.usize(lengths)).map(|_| draw(self)).collect()
    }

    fn phrase(&mut self) -> Vec<u32> {
        self.list(1..=3, Self::token)
    }

    fn prompt(&mut self, longest: usize) -> Vec<u32> {
        let mut prompt = self.list(1..=longest, Self::token);
        for page in prompt.chunks_mut(PAGE_TOKENS) {
            if let Some(passage) = self.among(&[Some(0), Some(0), Some(0), Some(1), None]) {
                page.copy_from_slice(&self.passages[passage][..page.len()]);
            }
        }
        prompt
    }

    pub fn bounds(&mut self) -> Bounds {
        let sequences = self.size(&[1, 3, 6, 12, 20], &[12, 32]);
        let source_length = self.among(&[0, 0, 20, 70]);
        let own_length = self.size(&[17, 48, 100], &[130]);
        let prefill_tokens = self.among(&[1, 7, 16, 40, 200]);
        let encoder_ops = self.among(&[1, 5, 30]);
        let capacity = Capacity {
            vocabulary: self.vocabulary as usize,
            sequences,
            source_length,
            own_length,
            encoder_rows: source_length * self.among(&[1, 3]),
            decoder_rows: sequences + self.among(&[0, 5, prefill_tokens]),
            logit_rows: 1,
            edits: Bounds::edits_for(sequences, own_length, source_length),
            pages: self.size(&[12, 20, 34, 120], &[24, 32, 48]),
            window_pages: 0,
            float_width: 0,
            head_width: None,
        };
        Bounds {
            capacity,
            layers: Layers::default(),
            running_jobs: self.size(&[2, sequences, 100], &[sequences]),
            long_jobs: self.among(&[2, 100, 100]),
            long_sequences: sequences.min(self.among(&[MAX_BEAMS, 100])),
            jobs: self.size(&[4, 30, 30], &[30]),
            prefill_tokens,
            short_rows: self.among(&[0, 40, 80, 160]),
            encoder_ops: if source_length == 0 { 0 } else { encoder_ops },
            prefix_caching: !self.one_in(5),
            speculate: self.among(&[0, 1, 3, 8, 40]),
            cost: crate::world::roofline(8.0),
            draft_model: None,
        }
    }

    /// Gives a decoder some of the layers that need more than pages, and as few of those for windows as
    /// any one of `jobs` needs, or a few more.
    pub fn add_layers(&mut self, bounds: &mut Bounds, jobs: &mut [Job]) {
        let window = self.among(&[None, Some(1), Some(5), Some(16), Some(33)]);
        let extends_after = self.among(&[None, None, Some(16), Some(37)]);
        bounds.layers =
            Layers { window, extends_after, is_recurrent: self.one_in(5), has_towers: false };
        for job in jobs.iter_mut().filter(|_| bounds.layers.is_recurrent) {
            job.beams = None;
            job.choices.iter_mut().for_each(|choices| choices.width = 1);
        }
        if window.is_some() {
            bounds.capacity.pages *= self.among(&[1, 4]);
            while !jobs.iter().all(|job| bounds.check(job).is_ok()) {
                bounds.capacity.window_pages += 1;
            }
            let more = bounds.capacity.window_pages + self.among(&[0, 0, 6, 20]);
            bounds.capacity.window_pages = more.min(bounds.capacity.pages);
        }
    }

    pub fn job(&mut self, capacity: &Capacity) -> Job {
        let mut jobs = std::iter::repeat_with(|| self.job_of_any_size(capacity));
        let masks =
            |job: &Job| usize::from(job.masked) + usize::from(job.rules.watermark.is_some());
        jobs.find(|job| job.most_pages() <= capacity.pages && masks(job) <= capacity.sequences)
            .unwrap()
    }

    /// Choices for the prompt of `job`, if they fit. Some begin alike, and some take several rounds.
    pub fn with_choices(&mut self, job: Job, capacity: &Capacity) -> Job {
        let longest = job.max_new_tokens.min(self.among(&[1, 3, 20]));
        let stem = self.list(longest..=longest, Self::token);
        let mut tokens = vec![Vec::new(); self.rng.usize(1..=20)];
        for choice in &mut tokens {
            *choice = self.list(1..=longest, Self::token);
            let shared = self.rng.usize(..choice.len());
            choice[..shared].copy_from_slice(&stem[..shared]);
        }
        let width = self.rng.usize(1..=capacity.sequences.min(MAX_BEAMS).min(tokens.len()));
        let (source, prompt) = (job.source.clone(), job.prompt.clone());
        let choices = Some(plimsoll_sched::Choices { tokens, width });
        let scoring = Job { source, prompt, choices, max_new_tokens: longest, ..Job::default() };
        if scoring.most_pages() <= capacity.pages { scoring } else { job }
    }

    fn job_of_any_size(&mut self, capacity: &Capacity) -> Job {
        let Capacity { source_length, own_length, sequences, .. } = *capacity;
        let longest = self.size(&[1, 20, own_length, own_length], &[1, 20, 40]);
        let prompt = self.prompt(longest.min(own_length - 1));
        let room = own_length - prompt.len();
        let some = self.rng.usize(1..=room);
        let max_new_tokens = self.size(&[room.min(3), some, room], &[room]);
        let beams = (sequences > 1 && self.one_in(2)).then(|| self.beams(sequences));
        Job {
            scope: Default::default(),
            floats: Default::default(),
            detection: None,
            source: self.list(source_length.min(1)..=source_length, Self::token),
            prompt,
            resumed: Vec::new(),
            max_new_tokens,
            min_new_tokens: self.size(&[0, 0, 2, some], &[room - 10.min(room)]),
            end_tokens: self.list(0..=3, Self::token),
            sampling: self.one_in(3).then(|| self.sampling()),
            seed: self.rng.u64(..),
            beams,
            choices: None,
            rules: if self.one_in(3) { Rules::default() } else { self.rules() },
            alternatives: if beams.is_some() { 0 } else { self.among(&[0, 0, 3]) },
            score_prompt: self.one_in(4),
            masked: beams.is_none() && self.one_in(5),
            bulk: self.one_in(4),
            encode: None,
        }
    }

    fn beams(&mut self, sequences: usize) -> Beams {
        use EarlyStopping::{Eager, Heuristic, Never};
        let width = self.size(&[2, 3, 4, 4, 5, MAX_BEAMS], &[2, 2, 3, 4]).min(sequences);
        Beams {
            width,
            returned: self.rng.usize(1..=width),
            length_penalty: self.among(&[1.0, 1.0, 2.0, 0.6, 0.0, -1.0]),
            early_stopping: self.among(&[Eager, Heuristic, Never]),
        }
    }

    fn sampling(&mut self) -> Sampling {
        Sampling {
            temperature: self.among(&[1.0, 0.5, 2.0]),
            top_k: self.among(&[0, 0, 1, 4]),
            top_p: self.among(&[1.0, 1.0, 0.8, 0.1]),
            ..Sampling::default()
        }
    }

    fn rules(&mut self) -> Rules {
        use FrequencyPenalty::{Count, Share};
        let bias = |dice: &mut Self| (dice.phrase(), dice.among(&[0.7, -1.3, 2.1, 4.0]));
        Rules {
            timestamps: None,
            watermark: self
                .sometimes(|dice| Watermark { gamma: dice.among(&[0.25, 0.5]), delta: 2.0 }),
            sequence_bias: self.sometimes(|dice| dice.list(1..=20, bias)).unwrap_or_default(),
            encoder_repetition_penalty: self.sometimes(|dice| dice.among(&[0.7, 1.3])),
            penalizes_every_beam: self.rng.bool(),
            repetition_penalty: self.sometimes(|dice| dice.among(&[0.8, 1.2, 2.5])),
            frequency_penalty: self.sometimes(|dice| dice.among(&[Share(1.7), Count(0.3)])),
            presence_penalty: self.sometimes(|dice| dice.among(&[-0.4, 1.1])),
            no_repeat_ngram_size: self.sometimes(|dice| dice.rng.usize(1..=4)).unwrap_or(0),
            encoder_no_repeat_ngram_size: self.sometimes(|dice| dice.rng.usize(1..=4)).unwrap_or(0),
            bad_words: self.sometimes(|dice| dice.list(1..=8, Self::phrase)).unwrap_or_default(),
            forced_second: self.sometimes(Self::token),
            forced_last: self.sometimes(Self::token),
            exponential_decay_length_penalty: self.sometimes(|dice| (dice.rng.usize(..20), 1.05)),
            suppress_tokens: self.sometimes(Self::phrase).unwrap_or_default(),
            begin_suppress_tokens: self.sometimes(Self::phrase).unwrap_or_default(),
            renormalize_logits: false,
        }
    }
}
