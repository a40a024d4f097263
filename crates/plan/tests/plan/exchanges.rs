//! What tensor parallelism moves between GPUs, and what the plan allows NCCL for it.

use cuda::{CudaSizes, allowance, exchanged_bytes};
use ir::{Epilogue, Float, Op, Precision, Shards};

const FALCON_40B: &str = include_str!("../../../../tests/fixtures/configs/falcon-40b/config.json");
const GIB: usize = 1 << 30;

#[test]
fn falcon_40b_on_four_gpus_moves_an_eighth_of_its_float32_terms() {
    let model = models::describe(&serde_json::from_str(FALCON_40B).unwrap()).unwrap();
    let shards = Shards::tensor_parallel(&model.program, 4).unwrap();
    let decoder = &shards.programs[0].decoder;
    let terms = decoder.ops.iter().map(|op| match op {
        Op::Linear(op) if op.epilogue == Epilogue::Add => decoder.width(op.output),
        _ => 0,
    });
    // A GPU would receive this for each token, if it gathered its three peers' terms as they are.
    assert_eq!(3 * terms.sum::<usize>() * size_of::<f32>(), 11_796_480);

    let precision = Precision::new(Float::Bfloat16, None);
    let each_token =
        |rows| exchanged_bytes(decoder, CudaSizes { precision, peers: 4 }, rows) / rows;
    // One sum in each of 60 layers. It receives three quarters of a row twice, and 256 columns take
    // 516 bytes.
    assert_eq!([8, 64, 2048].map(each_token), [1_486_080; 3]);
    // With few rows it gathers three whole rows, in one exchange.
    assert_eq!(each_token(1), 2_972_160);
}

#[test]
fn nccl_is_allowed_what_it_is_reported_to_take_over_nvlink() {
    let nccl =
        |capability, peers| allowance::device(capability, peers) - allowance::device(capability, 1);
    for capability in [80, 90] {
        // NVIDIA/nccl's issues 864 and 1685: 1.6 GB, and 3.28 GB more for an all-to-all of eight.
        assert!(nccl(capability, 2) >= 2 * GIB);
        assert!(nccl(capability, 8) >= 1_600_000_000 + 3_280_000_000);
    }
    assert_eq!([75, 86, 89].map(|capability| nccl(capability, 8)), [GIB / 4; 3]);
}
