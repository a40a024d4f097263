//! Runs a request: its inputs through a window, and each input's jobs side by side.

use std::time::Instant;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use crate::error::Error;
use crate::list::FEW_JOBS;
use crate::options::Options;
use crate::output::{
    Event, Finish, Generated, Output, PromptToken, Sequence, Streamed, Token, Update, Usage,
};
use crate::prompt::{Prepared, Prompt};
use crate::request::{Input, Notices, Request};
use crate::sequence::Sink;
use crate::service::Service;
use crate::workers::spawn;
use engine::client::Priority;

/// The most sequences in one stream, all of whose events may have to wait for a slow reader.
const MAX_STREAMED: usize = 128;

impl Service {
    /// Fails as a whole if any input does.
    pub async fn generate(&self, mut request: Request) -> Result<Generated, Error> {
        let options = self.options(&mut request, Priority::Interactive).await?;
        let Request { inputs, mut notices, .. } = request;
        let (outputs, usage) =
            self.run_all(&options, inputs, &mut notices, |_, output| Ok(output)).await?;
        Ok(Generated { outputs, usage, notices })
    }

    /// Validates every input, so that a refusal comes before any event. Beams and chunked
    /// translations have no tokens to give until they are done.
    pub async fn stream(&self, mut request: Request) -> Result<Streamed<Event>, Error> {
        check_streamable(&request)?;
        let options = self.options(&mut request, Priority::Interactive).await?;
        let Request { inputs, mut notices, .. } = request;
        let (mut usage, mut ready, many) = (Usage::default(), Vec::new(), inputs.len() > 1);
        for (index, input) in inputs.into_iter().enumerate() {
            let prepared = self.prepare(&options, input).await.map_err(locate(index, many))?;
            usage.merge(&prepared.usage);
            notices.merge(prepared.notices.clone());
            ready.push(prepared);
        }

        let (sender, mut receiver) = mpsc::unbounded_channel();
        let service = self.clone();
        let running = spawn(async move {
            let runs = ready.into_iter().enumerate().map(|(index, prepared)| {
                let choice = index * options.returned;
                let sink = Sink { sender: &sender, lease: &options.lease, choice };
                service.run(&options, prepared, Some(sink))
            });
            let mut usage = Usage::default();
            try_join_all(runs).await?.iter().for_each(|output| usage.merge(&output.usage));
            Ok(Update::Done(usage))
        });
        let events = stream::poll_fn(move |context| receiver.poll_recv(context));
        let events = events.map(|(event, _lease)| Update::Event(event));
        Ok(Streamed {
            notices,
            usage,
            updates: events.map(Ok).chain(stream::once(running)).boxed(),
        })
    }

    /// Runs inputs through a window, and keeps of each output only what `keep` makes of it.
    pub(crate) async fn run_all<T>(
        &self,
        options: &Options,
        inputs: Vec<Input>,
        notices: &mut Notices,
        mut keep: impl FnMut(usize, Output) -> Result<T, Error>,
    ) -> Result<(Vec<T>, Usage), Error> {
        let count = inputs.len();
        self.check_count(count)?;
        let is_long = count > 1 && count * options.draws > FEW_JOBS;
        let turns = self.inputs().turns(count, if is_long { options.draws } else { 0 });
        let inputs = stream::iter(inputs.into_iter().enumerate()).zip(turns);
        let runs = inputs.map(|((index, input), turn)| async move {
            let _turn = turn;
            let output =
                async { self.run(options, self.prepare(options, input).await?, None).await };
            Ok::<_, Error>((index, output.await.map_err(locate(index, count > 1))?))
        });
        let mut runs = runs.buffer_unordered(self.inputs().ahead);
        let (mut usage, mut kept) = (Usage::default(), Vec::with_capacity(count));
        while let Some((index, output)) = runs.try_next().await? {
            usage.merge(&output.usage);
            notices.merge(output.notices.clone());
            kept.push((index, keep(index, output)?));
        }
        kept.sort_unstable_by_key(|&(index, _)| index);
        Ok((kept.into_iter().map(|(_, item)| item).collect(), usage))
    }

    async fn run(
        &self,
        options: &Options,
        prepared: Prepared,
        sink: Option<Sink<'_>>,
    ) -> Result<Output, Error> {
        let Prepared { prompts, usage, notices } = prepared;
        let mut output = match <[Prompt; 1]>::try_from(prompts) {
            Ok([prompt]) => self.run_prompt(options, prompt, sink).await?,
            Err(pieces) => self.run_joined(options, pieces, sink).await?,
        };
        output.usage = Usage {
            generated_tokens: output.sequences.iter().map(|sequence| sequence.tokens.len()).sum(),
            queue: usage.queue + output.usage.queue,
            inference: usage.inference + output.usage.inference,
            ..usage
        };
        Ok(Output { notices, ..output })
    }

    /// Of the usage, only the times are filled in.
    pub(crate) async fn run_prompt(
        &self,
        options: &Options,
        prompt: Prompt,
        sink: Option<Sink<'_>>,
    ) -> Result<Output, Error> {
        let began = Instant::now();
        let draws = seeds(options.parameters.seed).take(options.draws).enumerate();
        let draws =
            draws.map(|(n, seed)| self.draw(options, &prompt, seed, sink.map(|s| s.later(n))));
        let mut drawn = try_join_all(draws).await?;
        let started = drawn.iter().map(|drawn| drawn.started).min().unwrap_or(began);
        let usage =
            Usage { queue: started - began, inference: started.elapsed(), ..Usage::default() };
        let prefill = match drawn.first_mut().map(|drawn| std::mem::take(&mut drawn.prompt_scores))
        {
            Some(scores) if options.job.score_prompt => self.prefill(&prompt, scores),
            _ => Vec::new(),
        };

        let mut sequences: Vec<_> = drawn.into_iter().flat_map(|drawn| drawn.sequences).collect();
        if options.parameters.best_of > Some(1) {
            let mean = |sequence: &Sequence| sequence.logprob() / sequence.tokens.len() as f64;
            sequences.sort_by(|a, b| mean(b).total_cmp(&mean(a)));
        }
        let runners_up = sequences.split_off(options.returned.min(sequences.len()));
        for sequence in sequences.iter_mut().filter(|_| options.prompt_only) {
            sequence.text.clear();
            sequence.tokens.clear();
            sequence.finish = Finish::Length;
        }
        let prompt_ids = prompt.start;
        Ok(Output { sequences, runners_up, prompt_ids, prefill, usage, ..Output::default() })
    }

    fn prefill(&self, prompt: &Prompt, scores: Vec<(f32, Vec<Token>)>) -> Vec<PromptToken> {
        let later = scores.into_iter().map(|(logprob, top)| (Some(logprob), top));
        let scores = [(None, Vec::new())].into_iter().chain(later);
        let token = |(&id, (logprob, top))| {
            let Token { text, bytes, .. } = self.token(id, 0.0);
            PromptToken { id, text, bytes, logprob, top }
        };
        prompt.start.iter().zip(scores).map(token).collect()
    }
}

/// The first is the caller's, so that any seed that is reported gives its sequence again.
fn seeds(first: Option<u64>) -> impl Iterator<Item = u64> {
    let first = first.unwrap_or_else(|| fastrand::u64(..));
    let mut derived = fastrand::Rng::with_seed(first);
    [first].into_iter().chain(std::iter::repeat_with(move || derived.u64(..)))
}

fn locate(index: usize, many: bool) -> impl Fn(Error) -> Error {
    move |error| if many { error.at(index) } else { error }
}

fn check_streamable(request: &Request) -> Result<(), Error> {
    let p = &request.parameters;
    let sequences = request.inputs.len().saturating_mul(p.num_return_sequences.unwrap_or(1));
    let problem = if p.best_of > Some(1) {
        "`best_of` != 1 is not supported when streaming tokens".into()
    } else if p.decoder_input_details == Some(true) {
        "`decoder_input_details` == true is not supported when streaming tokens".into()
    } else if sequences > MAX_STREAMED {
        format!("a stream must have at most {MAX_STREAMED} sequences. Given: {sequences}")
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem).fix("Ask for the whole answer instead of a stream."))
}
