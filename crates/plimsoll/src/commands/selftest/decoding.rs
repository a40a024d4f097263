//! Decoding at a range of batch sizes and contexts, against the time that reading takes.
//!
//! The steps are made here and not by the scheduler, so that no long prompt has to run first.

use std::time::{Duration, Instant};

use anyhow::Result;
use engine::{Device, Plan, Sampling};
use ir::{Backend, Batch, Op, PAGE_TOKENS, PageCopy, Pick, Span, Split, Step};

const ROWS: [usize; 3] = [1, 8, 64];
const CONTEXTS: [usize; 4] = [128, 512, 2048, 8192];

/// A step that decodes `rows` sequences, each of which has `context` tokens.
pub struct Decoding {
    pub rows: usize,
    pub context: usize,
    /// From its tables' being written to its samples' being read.
    pub seconds: f64,
    /// The weights and the cache that it has to read.
    pub bytes: usize,
}

/// Times each step for about `duration`. Sizes are cut to what the plan allows. It spoils the cache.
pub fn measure(device: &mut Device, plan: &Plan, duration: Duration) -> Result<Vec<Decoding>> {
    let capacity = &plan.bounds.capacity;
    let mut sizes = Vec::new();
    for rows in ROWS.map(|rows| rows.min(plan.limits.max_batch_size).min(capacity.pages)) {
        let longest = capacity.own_length.min(capacity.pages / rows * PAGE_TOKENS);
        for size in CONTEXTS.map(|context| (rows, context.min(longest))) {
            if !sizes.contains(&size) {
                sizes.push(size);
            }
        }
    }
    let pages = sizes.iter().map(|(rows, context)| rows * context.div_ceil(PAGE_TOKENS)).max();
    fill_cache(device, plan, pages.unwrap_or(0))?;

    let measure = |(rows, context)| {
        let step = step(rows, context, capacity.vocabulary);
        device.run(&step)?;
        let began = Instant::now();
        let mut steps = 0;
        while began.elapsed() < duration {
            device.run(&step)?;
            steps += 1;
        }
        let seconds = began.elapsed().as_secs_f64() / f64::from(steps);
        Ok(Decoding { rows, context, seconds, bytes: bytes_in_turn(plan, rows, context) })
    };
    sizes.into_iter().map(measure).collect()
}

/// Gives the first pages real keys and values, since what is not a number takes other paths.
fn fill_cache(device: &mut Device, plan: &Plan, pages: usize) -> Result<()> {
    let capacity = &plan.bounds.capacity;
    for context in 1..=PAGE_TOKENS.min(capacity.own_length) {
        device.run(&step(1, context, capacity.vocabulary))?;
    }
    let copies: Vec<_> = (1..pages as u32).map(|to| PageCopy { from: 0, to }).collect();
    for copies in copies.chunks(capacity.sequences) {
        device.run(&Step { copies: copies.to_vec(), ..Step::default() })?;
    }
    Ok(())
}

/// Each row has pages of its own, and samples with the filters that are most asked for.
fn step(rows: usize, context: usize, vocabulary: usize) -> Step {
    let pages = context.div_ceil(PAGE_TOKENS);
    let span =
        |row| Span { rows: row..row + 1, pages: row * pages..(row + 1) * pages, length: context };
    let sampling =
        Some(Sampling { temperature: 0.7, top_k: 50, top_p: 0.9, ..Sampling::default() });
    let pick = |row| Pick { row, sampling, stream: row as u64, candidates: 1, ..Pick::default() };
    Step {
        decoder: Batch {
            tokens: (0..rows).map(|row| ((context + 7 * row) % vocabulary) as u32).collect(),
            positions: vec![context as u32 - 1; rows],
            own: (0..rows).map(span).collect(),
            ..Batch::default()
        },
        pages: (0..(rows * pages) as u32).collect(),
        picks: (0..rows).map(pick).collect(),
        ..Step::default()
    }
}

/// The weights and the cache that one step waits for. Peers read theirs at the same time.
pub fn bytes_in_turn(plan: &Plan, rows: usize, context: usize) -> usize {
    let each = plan.shards.programs.iter().zip(&plan.layouts).map(|(program, layout)| {
        let read = program.decoder.ops.iter().chain(&program.head.ops).map(|op| match op {
            Op::Linear(op) => layout.matrices[op.matrix.0].bytes,
            Op::Attention(op) => {
                let keys = rows * op.visible(context - 1, context).len();
                2 * keys * op.heads.key_value * op.heads.size * plan.precision.float.bytes()
            }
            _ => 0,
        });
        read.sum::<usize>()
    });
    if plan.shards.split == Split::Layers { each.sum() } else { each.max().unwrap_or(0) }
}
