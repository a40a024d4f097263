//! The sums of tensor parallelism: each device has a term, and all need the total.
//!
//! NCCL's own reductions add in an order that depends on the size of the message, and so on the
//! batch. So it only moves the terms, and a kernel adds them in the order of their ranks.

use ir::{Epilogue, Fault, Float, Op, Stage, Value};

use crate::device::Device;
use crate::driver::{Collective, Driver, Exchange};
use crate::module::Module;
use crate::ops::Pass;
use crate::records::{AddTerms, Dense, PACKET_COLUMNS, PackTerm, Packets, Ptr};
use crate::sizes::CudaSizes;

/// From this many rows on, the bytes that slices save outweigh the latency of a second exchange.
const SLICED_ROWS: usize = 8;
/// The packets that a block takes. A run of so many is also a multiple of 16 bytes, which NCCL
/// copies fastest.
const BLOCK_PACKETS: usize = 4;

/// One sum over the devices.
#[derive(Clone, Copy)]
pub struct Sum {
    rows: usize,
    width: usize,
    peers: usize,
    /// Terms travel as float32 only if the whole model runs in it.
    is_wide: bool,
}

impl Sum {
    pub fn new(sizes: CudaSizes, rows: usize, width: usize) -> Self {
        Self { rows, width, peers: sizes.peers, is_wide: sizes.precision.float == Float::Float32 }
    }

    /// Whether each device adds up one slice of the columns, and then gathers the others' sums.
    /// Otherwise each gathers all the terms whole, which between two devices is no more to move.
    fn is_sliced(self) -> bool {
        self.peers > 2 && self.rows >= SLICED_ROWS
    }

    fn packets(self) -> usize {
        self.rows * self.width.div_ceil(PACKET_COLUMNS)
    }

    /// The packets that one device gives another in an exchange.
    fn part(self) -> usize {
        let slices = if self.is_sliced() { self.peers } else { 1 };
        self.packets().div_ceil(slices).next_multiple_of(BLOCK_PACKETS)
    }

    fn part_bytes(self) -> usize {
        let column = if self.is_wide { 4 } else { 2 };
        self.part() * (PACKET_COLUMNS * column + size_of::<f32>())
    }

    /// Where in the workspace two buffers begin, each with a part for every device, and where they
    /// end. The device's own term comes before them.
    fn offsets(self) -> [usize; 3] {
        let term = (self.rows * self.width * size_of::<f32>()).next_multiple_of(16);
        let buffer = self.peers * self.part_bytes();
        [term, term + buffer, term + buffer + if self.is_sliced() { buffer } else { 0 }]
    }

    /// The workspace for this sum, and for any with fewer rows.
    pub fn workspace_bytes(self) -> usize {
        let unsliced = Self { rows: self.rows.min(SLICED_ROWS - 1), ..self };
        self.offsets()[2].max(unsliced.offsets()[2])
    }

    /// The exchanges of one device: of the slices, if there are any, and then the all-gather.
    fn exchanges(self, rank: usize, workspace: u64) -> (Option<Exchange>, Exchange) {
        let [all, slices, _] = self.offsets().map(|offset| workspace + offset as u64);
        let bytes = self.part_bytes();
        let own = all + (rank * bytes) as u64;
        let scatter = Exchange { collective: Collective::AllToAll, from: all, to: slices, bytes };
        let gather = Exchange { collective: Collective::AllGather, from: own, to: all, bytes };
        (self.is_sliced().then_some(scatter), gather)
    }

    /// The bytes that each device receives from the others.
    fn received_bytes(self) -> usize {
        let (scatter, gather) = self.exchanges(0, 0);
        scatter.iter().chain([&gather]).map(|exchange| (self.peers - 1) * exchange.bytes).sum()
    }

    /// Only moves what the workspace holds. NCCL connects, and takes its memory, at the first
    /// exchange of each kind and size.
    pub fn rehearse(self, driver: &mut dyn Driver, device: &Device) -> Result<(), Fault> {
        let (scatter, gather) = self.exchanges(device.index, self.workspace(device).0);
        // SAFETY: the workspace has room for both.
        (scatter.into_iter().chain([gather]))
            .try_for_each(|exchange| unsafe { driver.exchange(device.index, exchange) })
    }

    fn workspace(self, device: &Device) -> Ptr<f32> {
        assert!(self.offsets()[2] <= device.workspace.terms.bytes);
        device.in_scratch(device.workspace.terms)
    }
}

/// Where the devices' terms go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Total {
    pub stream: Value,
    /// Whether they are added to what it has.
    adds: bool,
}

/// Makes the total of every device's term. Every device must do so in turn, with its term in its
/// workspace.
pub fn add_terms(
    driver: &mut dyn Driver,
    pass: &Pass,
    Total { stream, adds }: Total,
) -> Result<(), Fault> {
    let device = pass.device;
    let sum = Sum::new(device.sizes, pass.rows, pass.stage.width(stream));
    let term = sum.workspace(device);
    let (scatter, gather) = sum.exchanges(device.index, term.0);
    let dense = |first| Dense { first, rows: sum.rows as u32, width: sum.width as u32 };
    let is_wide = sum.is_wide.into();
    // No buffer of packets has more than a part for each device.
    let packets = |first| Packets { first: Ptr::new(first, sum.peers * sum.part_bytes()), is_wide };
    let grid = |count: u32| [(count as usize).div_ceil(BLOCK_PACKETS), 1, 1];
    let count = sum.packets() as u32;
    let pack = PackTerm {
        term: dense(term.take(sum.rows * sum.width)),
        packets: packets(scatter.unwrap_or(gather).from),
        count,
    };
    let mut add = AddTerms {
        packets: packets(gather.to),
        terms: sum.peers as u32,
        stride: sum.part() as u32,
        count,
        sum: Packets { first: Ptr::NULL, is_wide },
        stream: dense(pass.value(stream)),
        add: adds.into(),
    };
    let kernels = &device.kernels;
    let adding = (Module::Exchange, "add_terms");
    // SAFETY: the workspace has room for the term and both buffers, and the stream for these rows.
    unsafe {
        kernels.launch(driver, (Module::Exchange, "pack_term"), grid(count), pack)?;
        if let Some(scatter) = scatter {
            driver.exchange(device.index, scatter)?;
            let count = count.saturating_sub(device.index as u32 * add.stride).min(add.stride);
            let slice =
                AddTerms { packets: packets(scatter.to), count, sum: packets(gather.from), ..add };
            if count > 0 {
                kernels.launch(driver, adding, grid(count), slice)?;
            }
            add.terms = 1;
        }
        driver.exchange(device.index, gather)?;
        kernels.launch(driver, adding, grid(count), add)
    }
}

/// Where this operation's result goes, if under tensor parallelism every device has a term of it.
pub fn summed(op: &Op) -> Option<Total> {
    match op {
        Op::Linear(op) if op.reduce => {
            Some(Total { stream: op.output, adds: op.epilogue == Epilogue::Add })
        }
        Op::Experts(op) => Some(Total { stream: op.output, adds: true }),
        _ => None,
    }
}

/// Whether the term of `ops[0]` can wait for the next term, and share its exchange. It can if both
/// go to the same value and nothing reads that in between, as in Falcon's parallel block.
pub fn can_wait(ops: &[Op]) -> bool {
    let Some(total @ Total { stream, adds: true }) = summed(&ops[0]) else { return false };
    let next = ops[1..].iter().find(|op| summed(op).is_some() || op.values().contains(&stream));
    next.and_then(summed) == Some(total)
}

/// The bytes that each device receives from its peers while `rows` rows go through the decoder.
pub fn exchanged_bytes(decoder: &Stage, sizes: CudaSizes, rows: usize) -> usize {
    let ops = &decoder.ops;
    let due = (0..ops.len()).filter(|&at| !can_wait(&ops[at..])).filter_map(|at| summed(&ops[at]));
    due.map(|total| Sum::new(sizes, rows, decoder.width(total.stream)).received_bytes()).sum()
}
