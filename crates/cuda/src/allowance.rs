//! What NVIDIA's libraries take for themselves. These are estimates from public reports.

const MIB: usize = 1 << 20;
/// The context, the kernels' code and their graphs, and the difference between drivers.
const CONTEXT_BYTES: usize = 768 * MIB;
/// The part of `CONTEXT_BYTES` that CUDA graphs may take.
pub(crate) const GRAPH_BYTES: usize = 256 * MIB;
/// A draft model has graphs of its own, and its own copy of the kernels' code.
pub const DRAFT_BYTES: usize = GRAPH_BYTES + 64 * MIB;
/// NCCL keeps 12 MiB on a GPU for each channel of each connection, and over PCIe it opens few.
const NCCL_PCIE_BYTES: usize = 256 * MIB;
/// Over NVLink it opens up to 32 for its rings and trees (NVIDIA/nccl issues 864 and 964),
const NCCL_NVLINK_BYTES: usize = 2560 * MIB;
/// and 32 more to each GPU that it sends slices to (issue 1685).
const NCCL_NVLINK_PEER_BYTES: usize = 448 * MIB;
/// The host memory of the driver, and of the compiler while it runs.
const HOST_LIBRARY_BYTES: usize = 768 * MIB;
const HOST_BYTES_PER_GPU: usize = 384 * MIB;

/// The allowance on one GPU of this compute capability, in a tensor-parallel group of `peers`.
pub fn device(capability: u32, peers: usize) -> usize {
    // The A100, and the data centre's GPUs from the H100 to the B300.
    let has_nvlink = matches!(capability, 80 | 90..110);
    let nccl = match peers {
        ..=1 => 0,
        _ if !has_nvlink => NCCL_PCIE_BYTES,
        // Two GPUs exchange no slices.
        2 => NCCL_NVLINK_BYTES,
        _ => NCCL_NVLINK_BYTES + (peers - 1) * NCCL_NVLINK_PEER_BYTES,
    };
    CONTEXT_BYTES + nccl
}

pub fn host(gpus: usize) -> usize {
    HOST_LIBRARY_BYTES + gpus * HOST_BYTES_PER_GPU
}
