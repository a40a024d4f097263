use std::ops::Range;

use ir::{
    Attention, Backend, Bias, Fp8, Heads, Memory, Op, PAGE_TOKENS, PageCopy, Precision, Span, Step,
    Store,
};
use plain::RandomWeights;

use crate::rig::{
    Exact, FLOAT32, PAGES, PRECISIONS, Poisoned, Rig, TOKENS, has_pairs, instruction_sets, logits,
    pick_all,
};

struct Sequence {
    tokens: Vec<u32>,
    pages: Vec<u32>,
}

/// One self-attention layer of a random shape, and sequences on shuffled pages.
fn layer(seed: u64, memory: Memory) -> (Rig, Vec<Sequence>) {
    let mut rig = Rig::new(seed);
    let key_value = rig.any(&[1, 2, 3]);
    let group = rig.any(&[1, 1, 3, 11]);
    let heads =
        Heads { query: key_value * group, key_value, size: rig.any(&[5, 16, 24, 64, 80, 256]) };
    let column = heads.query * heads.size;
    let layer = rig.any(&[0, 2]);
    let (input, output) = (rig.embed(column + 2 * key_value * heads.size), rig.value(column));
    let reach = rig.any(&[3, 40]);
    let bias = match seed % 3 {
        0 => Bias::None,
        1 => Bias::Relative { table: rig.vector(heads.query * (2 * reach + 1), -3.0..3.0), reach },
        _ if seed % 4 < 2 => Bias::RoundedAlibi { slopes: rig.vector(heads.query, 0.0..0.5) },
        _ => Bias::Alibi { slopes: rig.vector(heads.query, 0.0..0.5) },
    };
    let scale = 3.0 / (heads.size as f32).sqrt();
    let softcap = rig.any(&[None, None, Some(2.0)]);
    let window = rig.any(&[None, None, Some(1), Some(7), Some(21)]);
    let sinks = (seed % 5 == 2).then(|| rig.vector(heads.query, -2.0..4.0));
    let op = Attention {
        query: input,
        heads,
        memory,
        layer,
        scale,
        softcap,
        bias,
        window,
        sinks,
        output,
    };
    rig.push(Op::Store(Store { input, column, heads, memory, pool: op.pool(), layer }));
    rig.push(Op::Attention(op));
    rig.end(output);
    // The last page is left for a copy.
    let mut free: Vec<_> = (0..PAGES as u32 - 1).collect();
    rig.rng.shuffle(&mut free);
    let lengths = [rig.any(&[1, 15, 16, 17]), rig.any(&[2, 33, 48]), rig.rng.usize(1..90)];
    let sequences = lengths.map(|length| Sequence {
        tokens: (0..length).map(|_| rig.rng.u32(..TOKENS as u32)).collect(),
        pages: free.drain(..length.div_ceil(PAGE_TOKENS)).collect(),
    });
    (rig, sequences.into())
}

fn step<'a>(
    memory: Memory,
    slices: impl IntoIterator<Item = (&'a Sequence, Range<usize>)>,
) -> Step {
    let mut step = Step::default();
    for (sequence, positions) in slices {
        let batch = &mut step.decoder;
        let length = positions.end;
        let row = batch.rows();
        let page = step.pages.len();
        batch.tokens.extend(&sequence.tokens[positions.clone()]);
        batch.positions.extend(positions.map(|position| position as u32));
        step.pages.extend(&sequence.pages[..length.div_ceil(PAGE_TOKENS)]);
        let span = Span { rows: row..batch.rows(), pages: page..step.pages.len(), length };
        if memory == Memory::Own { &mut batch.own } else { &mut batch.source }.push(span);
    }
    Step { picks: pick_all(step.decoder.rows()), ..step }
}

fn whole(memory: Memory, sequences: &[Sequence]) -> Step {
    step(memory, sequences.iter().map(|sequence| (sequence, 0..sequence.tokens.len())))
}

#[test]
fn attention_matches_the_interpreter() {
    for seed in 0..24 {
        let memory = if seed % 2 == 0 { Memory::Own } else { Memory::Source };
        let (rig, mut sequences) = layer(seed, memory);
        let first = whole(memory, &sequences);
        // A fork copies its last page, and runs its last token again from the copy.
        let fork = &mut sequences[2];
        let to = PAGES as u32 - 1;
        let from = std::mem::replace(fork.pages.last_mut().unwrap(), to);
        let last = step(memory, [(&*fork, fork.tokens.len() - 1..fork.tokens.len())]);
        let steps = [first, Step { copies: vec![PageCopy { from, to }], ..last }];
        for (index, &precision) in PRECISIONS[..4].iter().enumerate() {
            let may_pair = index == 1 || index == 3 && memory == Memory::Source;
            // Pairs round each weight of the softmax to bfloat16, which has eight bits.
            for (is_paired, tolerance) in [(false, 1e-5), (true, 1.0 / 256.0)] {
                let isas =
                    instruction_sets().filter(|&isa| is_paired == (may_pair && has_pairs(isa)));
                rig.check_with(isas, &Exact::default(), &steps, precision, tolerance);
            }
        }
        let cache = Some([Fp8::E4m3, Fp8::E5m2][seed as usize / 2 % 2]);
        rig.check(&steps, Precision { cache, ..FLOAT32 }, 1e-5);
    }
}

#[test]
fn a_row_has_the_same_bits_however_its_sequence_is_sliced() {
    for seed in 0..12 {
        let (mut rig, sequences) = layer(seed, Memory::Own);
        let mut sliced = Vec::new();
        for sequence in &sequences {
            let mut done = 0;
            while done < sequence.tokens.len() {
                let end = sequence.tokens.len().min(done + rig.any(&[1, 1, 2, 7, 21]));
                sliced.push(step(Memory::Own, [(sequence, done..end)]));
                done = end;
            }
        }
        for precision in PRECISIONS[..3].iter().copied() {
            for isa in instruction_sets() {
                let load = || rig.load(precision, isa, 2, &RandomWeights::new(seed));
                let together = logits(&mut load(), &[whole(Memory::Own, &sequences)]);
                assert!(
                    logits(&mut load(), &sliced) == together,
                    "seed {seed}, {isa}, {precision}"
                );
            }
        }
    }
}

/// Earlier rows' pages may be reused by other requests, and a later row may be a wrong draft.
#[test]
fn a_nan_reaches_only_the_rows_that_see_it() {
    for seed in 0..6 {
        let (rig, _) = layer(seed, Memory::Own);
        let Some(Op::Attention(op)) = rig.program.decoder.ops.last() else { unreachable!() };
        let sees_it = |row| op.visible(row, 24).contains(&17);
        let tokens = (0..24).map(|position| u32::from(position != 17)).collect();
        let step = whole(Memory::Own, &[Sequence { tokens, pages: vec![5, 2] }]);
        let cached = |cache| Precision { cache: Some(cache), ..FLOAT32 };
        let precisions = [FLOAT32, PRECISIONS[1], cached(Fp8::E4m3), cached(Fp8::E5m2)];
        for (isa, precision) in instruction_sets().flat_map(|isa| precisions.map(|it| (isa, it))) {
            let mut cpu = rig.load(precision, isa, 1, &Poisoned("table"));
            cpu.run(&step).unwrap();
            assert!(
                (0..24).all(|row| cpu.picked(row).broken == sees_it(row)),
                "seed {seed}, {isa}"
            );
        }
    }
}
