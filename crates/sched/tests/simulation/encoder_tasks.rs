//! Encoder tasks under seeded traffic, on a back end whose outputs come from the page tables.

use std::collections::{BTreeMap, VecDeque};

use ir::{Capacity, PAGE_TOKENS, Picked, Span, Step};
use plimsoll_sched::{Bounds, EncodeParams, Event, Failure, Job, JobId, Rows, Scheduler};

use crate::world::{roomy, without_allocating};

const WIDTH: usize = 19;
const POISON: u32 = 49;

fn bounds(rng: &mut fastrand::Rng) -> Bounds {
    let longest = rng.usize(1..70);
    let encoders = rng.usize(..2);
    let usual = roomy(50, rng.usize(1..9), encoders * longest);
    let rows = longest + rng.usize(8..60);
    let capacity = Capacity {
        own_length: longest,
        encoder_rows: encoders * rows,
        decoder_rows: rows,
        logit_rows: rng.usize(longest..=rows),
        pages: (1 + encoders) * longest.div_ceil(PAGE_TOKENS) + rng.usize(..5),
        head_width: Some(WIDTH),
        ..usual.capacity
    };
    Bounds { capacity, prefill_tokens: rng.usize(1..=rows), short_rows: rng.usize(..40), ..usual }
}

fn job(rng: &mut fastrand::Rng, capacity: &Capacity) -> Job {
    let length = rng.usize(1..=capacity.own_length);
    let mut tokens = |count| (0..count).map(|_| rng.u32(..50)).collect();
    let source = tokens(length.min(capacity.source_length));
    let prompt = tokens(length);
    let listed = (0..length).filter(|&at| at == length / 2 || rng.u8(..9) == 0).collect();
    let rows = rng
        .choice([Rows::All, Rows::Mean, Rows::At(listed), Rows::Max, Rows::Columns(vec![2, 0])])
        .unwrap();
    let encode = Some(EncodeParams { second_segment: rng.usize(..=length), padding: 0, rows });
    Job { source, prompt, encode, ..Job::default() }
}

/// Small whole numbers, so that sums are exact.
fn row(source: &[u32], position: usize, segment: bool) -> Vec<f32> {
    let seen: usize = source.iter().zip(1..).map(|(&token, at)| token as usize * at).sum();
    let number = |column| ((seen + 3 * position + column) % 97 + 100 * usize::from(segment)) as f32;
    (0..WIDTH).map(|column| if source[0] == POISON { f32::NAN } else { number(column) }).collect()
}

fn expected(job: &Job) -> Vec<f32> {
    let EncodeParams { second_segment, rows, .. } = job.encode.as_ref().unwrap();
    let source = if job.source.is_empty() { &job.prompt } else { &job.source };
    let row = |at: usize| row(source, at, at >= *second_segment);
    let all = 0..job.prompt.len();
    let mean =
        |column: usize| all.clone().map(|at| row(at)[column]).sum::<f32>() / all.len() as f32;
    match rows {
        Rows::At(positions) => positions.iter().flat_map(|&at| row(at)).collect(),
        Rows::All => all.clone().flat_map(row).collect(),
        Rows::Mean => (0..WIDTH).map(mean).collect(),
        Rows::Max => (0..WIDTH)
            .map(|column| {
                all.clone()
                    .map(|at| row(at)[column])
                    .fold(0.0, |a, b| if b > a || b.is_nan() { b } else { a })
            })
            .collect(),
        Rows::Columns(columns) => {
            columns.iter().map(|&column| row(all.end - 1)[column as usize]).collect()
        }
    }
}

fn run(step: &Step, capacity: &Capacity) -> Vec<Vec<f32>> {
    assert!(
        step.decoder.rows() <= capacity.decoder_rows
            && step.encoder.rows() <= capacity.encoder_rows
    );
    assert!(
        step.picks.len() <= capacity.logit_rows && step.decoder.own.len() <= capacity.sequences
    );
    let mut cache = vec![0; capacity.pages * PAGE_TOKENS];
    let slot = |span: &Span, at: usize| {
        step.pages[span.pages.clone()][at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS
    };
    for (batch, spans) in
        [(&step.encoder, &step.encoder.source), (&step.decoder, &step.decoder.own)]
    {
        for (span, row) in
            spans.iter().flat_map(|span| span.rows.clone().map(move |row| (span, row)))
        {
            cache[slot(span, batch.positions[row] as usize)] = batch.tokens[row];
        }
    }
    let read = |at: usize| {
        let span = step.decoder.source.iter().find(|span| span.rows.contains(&at)).unwrap();
        let source: Vec<_> = (0..span.length).map(|position| cache[slot(span, position)]).collect();
        row(&source, step.decoder.positions[at] as usize, step.decoder.segments[at])
    };
    step.picks.iter().map(|pick| read(pick.row)).collect()
}

#[test]
fn every_reading_gets_its_own_numbers_whatever_is_beside_it() {
    let mut shared = 0;
    let mut failed = 0;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let bounds = bounds(&mut rng);
        let depth = rng.usize(1..4);
        let mut scheduler = Scheduler::new(bounds).overlapping(depth);
        let mut open = BTreeMap::new();
        let mut in_flight = VecDeque::new();
        let mut events = Vec::with_capacity(1 << 12);
        for turn in 0.. {
            for id in (4 * turn..4 * turn + rng.u64(..4)).map(JobId).filter(|_| turn < 15) {
                let job = job(&mut rng, &bounds.capacity);
                scheduler.submit(id, Box::new(job.clone())).unwrap();
                open.insert(id, (job, Vec::<f32>::new()));
            }
            if let Some(id) = rng.choice(open.keys().copied()).filter(|_| rng.u8(..9) == 0) {
                scheduler.cancel(id);
                open.remove(&id);
            }
            let (mut step, mut report) =
                (Step::with_capacity(&bounds.capacity), |id, event| events.push((id, event)));
            without_allocating(|| scheduler.schedule(&mut step, &mut report));
            shared += usize::from(step.decoder.own.len() > 1);
            let is_idle = step.is_empty();
            in_flight.extend((!is_idle).then_some(step));
            if (is_idle || in_flight.len() == depth)
                && let Some(step) = in_flight.pop_front()
            {
                let rows = run(&step, &bounds.capacity);
                let picked =
                    |index: usize| Picked { head_output: &rows[index], ..Picked::default() };
                without_allocating(|| scheduler.advance(&step, picked, &mut report));
            } else if is_idle && turn > 15 {
                break;
            }
            for (id, event) in events.drain(..) {
                let (job, head_output) = open.get_mut(&id).expect("a job that is over is silent");
                match event {
                    Event::HeadOutput { values, count } => {
                        head_output.extend(&values[..count.into()])
                    }
                    Event::Finished { .. } => {
                        assert_eq!(*head_output, expected(job), "seed {seed}")
                    }
                    Event::Failed(Failure::NotFinite) if expected(job)[0].is_nan() => failed += 1,
                    _ => assert_eq!(event, Event::Started),
                }
                open.retain(|&other, _| other != id || !event.is_final());
            }
        }
        assert!(open.is_empty() && scheduler.load().running == 0, "seed {seed}");
    }
    assert!(shared > 0 && failed > 0);
}

#[test]
fn a_reading_that_would_reach_outside_its_rows_is_refused() {
    let bounds = bounds(&mut fastrand::Rng::with_seed(1));
    let shortest = bounds.shortest_job();
    assert_eq!(bounds.check(&shortest), Ok(()));
    assert!(roomy(50, 1, bounds.capacity.source_length).check(&shortest).is_err());
    assert!(bounds.check(&Job { encode: None, ..shortest.clone() }).is_err());
    for positions in [vec![], vec![1], vec![0, 0]] {
        let encode =
            Some(EncodeParams { second_segment: 0, padding: 0, rows: Rows::At(positions) });
        assert!(bounds.check(&Job { encode, ..shortest.clone() }).is_err());
    }
}
