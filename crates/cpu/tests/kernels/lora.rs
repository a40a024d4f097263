use fastrand::Rng;
use ir::{AdapterSource, Backend, Lora, LowRank, Op, ReadError, Slot, Step, Tensor};
use plain::Interpreter;

use crate::linear::layer;
use crate::rig::{Exact, PRECISIONS, instruction_sets, logits, pick_all};

const RANK: usize = 48;

/// An adapter of this rank, whose weights every float format holds exactly. Zero is none.
struct Random(usize);

impl AdapterSource for Random {
    fn low_rank(&self, weights: &Tensor) -> Result<Option<LowRank>, ReadError> {
        let rank = self.0;
        let mut rng = Rng::with_seed(rank as u64);
        let mut random = |count| (0..count).map(|_| f32::from(rng.i8(..)) / 512.0).collect();
        let [outputs, inputs] = weights.shape[..] else { panic!("it is a matrix") };
        let [a, b, bias] = [rank * inputs, outputs * rank, outputs].map(&mut random);
        Ok((rank > 0).then_some(LowRank { rank, a, b, bias }))
    }
}

#[test]
fn adapters_match_the_interpreter_and_keep_their_bits_in_any_mix() {
    // A slot is first given a larger adapter, which must leave no trace.
    let loads = [(0, RANK), (0, 1), (1, 17), (2, RANK), (3, 16), (3, 0)];
    for seed in 0..14 {
        let (mut rig, mut step) = layer(seed);
        let addend = rig.value(rig.program.matrices.last().unwrap().outputs());
        let lora = Lora { slots: 4, rank: RANK, shrunk: rig.value(2 * RANK), addend };
        let Some(Op::Linear(op)) = rig.program.decoder.ops.last_mut() else { panic!() };
        op.lora = Some(lora);
        let slots = [None, Some(Slot(0)), Some(Slot(1)), Some(Slot(2)), Some(Slot(3))];
        step.decoder.slots = (0..step.decoder.rows()).map(|_| rig.any(&slots)).collect();
        // The rows that are left are renumbered before the product.
        step.picks.retain(|pick| pick.row % 3 != 1);
        let alone = step.picks.iter().map(|pick| {
            let mut alone = Step { picks: pick_all(1), ..Step::default() };
            alone.decoder.tokens.push(step.decoder.tokens[pick.row]);
            alone.decoder.positions.push(0);
            alone.decoder.slots.push(step.decoder.slot(pick.row));
            alone
        });
        let alone: Vec<_> = alone.collect();

        let source = Exact::default();
        let mut plain = Interpreter::new(&rig.program, &rig.capacity(), &source).unwrap();
        loads.iter().for_each(|&(slot, rank)| plain.adapt(Slot(slot), &Random(rank)).unwrap());
        plain.run(&step).unwrap();
        let expected: Vec<_> = (0..step.picks.len()).flat_map(|it| plain.logits(it)).collect();
        let largest = expected.iter().fold(1.0f32, |largest, x| largest.max(x.abs()));
        for precision in PRECISIONS.into_iter().filter(|it| it.quantization.is_none()) {
            for isa in instruction_sets() {
                let mut cpu = rig.load(precision, isa, 2, &source);
                loads
                    .iter()
                    .for_each(|&(slot, rank)| cpu.adapt(Slot(slot), &Random(rank)).unwrap());
                let together = logits(&mut cpu, std::slice::from_ref(&step));
                let is_near = |(actual, expected): (&f32, &&f32)| {
                    (actual - *expected).abs() <= 5e-6 * largest
                };
                assert!(
                    together.iter().zip(&expected).all(is_near),
                    "seed {seed}, {isa}, {precision}"
                );
                assert!(logits(&mut cpu, &alone) == together, "seed {seed}, {isa}, {precision}");
            }
        }
    }
}
