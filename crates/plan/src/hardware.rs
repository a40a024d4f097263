//! How fast processors and GPUs run our kernels. `docs/estimates.md` gives the source of each figure.

use std::sync::LazyLock;

use ir::{Float, Format};

use crate::bytes::GIB;
use crate::table::{Cells, rows};
use crate::{Gpu, MemoryBudget};

/// The share of a GPU's peak bandwidth that decoding is taken to reach.
const GPU_BANDWIDTH_SHARE: f64 = 0.75;
/// The same on a CPU, where `docs/performance.md` has one request at 71 to 82% of its roofline.
const CPU_BANDWIDTH_SHARE: f64 = 0.8;
/// How many times slower a GPU multiplies float32, which its matrix instructions do not take.
const GPU_FLOAT32_COST: f64 = 8.0;
/// Each doubling of the cores beyond two is taken to multiply arithmetic by two to this power.
const CORE_SCALING: f64 = 0.9;

/// The sustained rates of one device: a GPU, or all the cores that compute.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Bytes read a second.
    pub(crate) bandwidth: f64,
    /// The same at best, which sets the ceiling on decoding.
    pub(crate) peak_bandwidth: f64,
    /// Multiply-adds a second, in products with each format of weights, and in attention.
    float32: f64,
    float16: f64,
    bfloat16: f64,
    integers: f64,
    pub(crate) attention: f64,
    /// Bytes a second that a GPU receives from its peers.
    pub(crate) link: f64,
    /// What an operation takes however small it is: a kernel's launch, or the threads' meeting.
    pub(crate) op_seconds: f64,
}

impl Rates {
    /// The same cores, with memory that a bare loop reads at this many bytes a second.
    pub fn with_bandwidth(self, peak_bandwidth: f64) -> Self {
        Self { bandwidth: peak_bandwidth * CPU_BANDWIDTH_SHARE, peak_bandwidth, ..self }
    }

    /// Multiply-adds a second with weights of this format.
    pub(crate) fn product(&self, format: Format) -> f64 {
        match format {
            Format::Float(Float::Float32) => self.float32,
            Format::Float(Float::Bfloat16) => self.bfloat16,
            Format::Float(Float::Float16) | Format::Grouped(_) => self.float16,
            Format::Int8 | Format::Int4 { .. } => self.integers,
        }
    }

    /// Those of a GPU that the table has, by the driver's name for it or by ours.
    pub fn of_gpu(gpu: &Gpu) -> Option<Self> {
        let name = format!(" {} ", gpu.name.replace('-', " "));
        let is_named = |known: &&GpuModel| {
            known.gpu.name.split('-').all(|part| name.contains(&format!(" {part} ")))
        };
        GPUS.iter().find(is_named).map(|known| known.rates)
    }

    /// The rates by which to weigh drafts on a GPU, or else on so many threads with these kernels.
    /// Where the hardware is in doubt, they are those by which a further row costs more.
    pub fn cautious(gpu: Option<&Gpu>, kernels: &str, threads: usize) -> Self {
        if let Some(gpu) = gpu {
            let rows_per_byte = |rates: &Self| rates.float16 / rates.bandwidth;
            let known = GPUS.iter().map(|known| known.rates);
            let dearest = known.min_by(|a, b| rows_per_byte(a).total_cmp(&rows_per_byte(b)));
            return Self::of_gpu(gpu).or(dearest).expect("the table has GPUs");
        }
        match Processor::with_kernels(Some(kernels), false) {
            Some(processor) => processor.rates(threads / processor.threads_per_core),
            // Plain Rust is so slow at arithmetic that reading the weights costs nothing beside it.
            None => PROCESSORS[0].rates(1).with_bandwidth(f64::INFINITY),
        }
    }
}

pub(crate) struct GpuModel {
    pub gpu: Gpu,
    rates: Rates,
}

pub(crate) static GPUS: LazyLock<Vec<GpuModel>> =
    LazyLock::new(|| rows(include_str!("gpus.csv"), GpuModel::read));

impl GpuModel {
    fn read(cells: &mut Cells) -> Option<Self> {
        let name = cells.text()?.to_owned();
        let memory = MemoryBudget::installed((cells.parse::<f64>()? * GIB as f64) as usize);
        let capability = cells.parse()?;
        let peak_bandwidth = cells.billions()?;
        // A datasheet counts a multiply-add as two operations.
        let sixteen_bits = cells.parse::<f64>()? * 1e12 / 2.0 * cells.parse::<f64>()?;
        let rates = Rates {
            bandwidth: peak_bandwidth * GPU_BANDWIDTH_SHARE,
            peak_bandwidth,
            float32: sixteen_bits / GPU_FLOAT32_COST,
            float16: sixteen_bits,
            bfloat16: sixteen_bits,
            // The kernels widen quantized weights to 16 bits.
            integers: sixteen_bits,
            attention: sixteen_bits * 0.7,
            link: cells.billions()?,
            op_seconds: 4e-6,
        };
        Some(Self { gpu: Gpu { name, memory, capability, bandwidth: Some(peak_bandwidth) }, rates })
    }
}

/// A generation of processors. Its rates are those of one core.
#[derive(Debug)]
pub struct Processor {
    pub name: &'static str,
    /// How many of an instance's CPUs are one core.
    pub threads_per_core: usize,
    bandwidth: f64,
    /// The bandwidth that all the cores of a socket share.
    socket_bandwidth: f64,
    float32: f64,
    bfloat16: f64,
    int8: f64,
    attention: f64,
}

static PROCESSORS: LazyLock<Vec<Processor>> = LazyLock::new(|| {
    rows(include_str!("processors.csv"), |cells| {
        Some(Processor {
            name: cells.text()?,
            threads_per_core: cells.parse()?,
            bandwidth: cells.billions()?,
            socket_bandwidth: cells.billions()?,
            float32: cells.billions()?,
            bfloat16: cells.billions()?,
            int8: cells.billions()?,
            attention: cells.billions()?,
        })
    })
});

impl Processor {
    pub fn named(name: &str) -> Option<&'static Self> {
        PROCESSORS.iter().find(|it| it.name == name)
    }

    /// The generation that stands for every processor with these kernels, as `--cpu-kernels` names
    /// them. The default is the best that this machine has.
    pub fn with_kernels(kernels: Option<&str>, is_amd: bool) -> Option<&'static Self> {
        Self::named(match kernels.unwrap_or(&cpu::Isa::best().to_string()) {
            "avx2" => "Zen 3",
            "avx512" => "Skylake",
            "avx512-vnni" => "Ice Lake",
            "avx512-bf16" if is_amd => "Zen 5",
            "avx512-bf16" => "Sapphire Rapids",
            "neon" => "Graviton3",
            _ => return None,
        })
    }

    pub fn is_arm(&self) -> bool {
        self.name.starts_with("Graviton")
    }

    pub fn rates(&self, cores: usize) -> Rates {
        let cores = cores.max(1) as f64;
        let effective = cores.min(2.0 * (cores / 2.0).powf(CORE_SCALING));
        let bandwidth = self.socket_bandwidth.min(cores * self.bandwidth);
        Rates {
            bandwidth,
            peak_bandwidth: bandwidth,
            float32: effective * self.float32,
            float16: effective * self.float32,
            bfloat16: effective * self.bfloat16,
            integers: effective * self.int8,
            attention: effective * self.attention,
            link: f64::INFINITY,
            op_seconds: 1e-6 * (1.0 + cores.log2()),
        }
    }
}
