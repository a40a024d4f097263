//! The kernels' source, in the units that are compiled, and a cache of what comes out.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;
use std::{env, fmt, fs};

use half::f16;
use ir::{Code, Fault, Float, Format, Fp8, Table};

use crate::packing::Cached;
use crate::records;

/// Kernels that are compiled together, for one format and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    Rows,
    Pick,
    Exchange,
    Recurrent,
    Matrix(Format),
    Experts(Format),
    /// Adapters, for the dtype of their slots.
    Lora(Float),
    /// Attention for one cache dtype, and the size that heads are padded to.
    Attention(Cached, usize),
    /// Faults for the emulator to catch.
    #[cfg(test)]
    Faults,
}

/// A kernel's name and the most threads in its blocks.
pub type Kernel = (&'static str, u32);

macro_rules! file {
    ($name:literal) => {
        concat!("#line 1 \"", $name, "\"\n", include_str!(concat!("../kernels/", $name)))
    };
}

const NVIDIA: &str = file!("nvidia.cuh");
pub const EMULATION: &str = "#include \"emulation.h\"\n";

impl Module {
    /// Every kernel in every format that a GPU of this capability has, with the usual head sizes.
    pub fn samples(capability: u32) -> Vec<Self> {
        let mut modules = vec![Self::Rows, Self::Pick, Self::Exchange, Self::Recurrent];
        modules.extend([128, 256].map(|head| Self::Attention(Cached::Float(Float::Float16), head)));
        modules.extend([Fp8::E4m3, Fp8::E5m2].map(|fp8| Self::Attention(Cached::Fp8(fp8), 128)));
        let grouped = [Code::Int8, Code::Fp8, Code::Table(Table::Nf4), Code::Table(Table::E2m1)];
        let integers =
            [Format::Int8, Format::Int4 { has_zeros: false }, Format::Int4 { has_zeros: true }];
        for format in integers.into_iter().chain(grouped.map(Format::Grouped)) {
            modules.extend([Self::Matrix(format), Self::Experts(format)]);
        }
        for (float, head) in [(Float::Float32, 64), (Float::Float16, 64), (Float::Bfloat16, 128)] {
            if float != Float::Bfloat16 || capability >= crate::BFLOAT16_CAPABILITY {
                modules.extend([
                    Self::Matrix(Format::Float(float)),
                    Self::Experts(Format::Float(float)),
                    Self::Attention(Cached::Float(float), head),
                    Self::Lora(float),
                ]);
            }
        }
        modules
    }

    pub(crate) fn kernels(self) -> &'static [Kernel] {
        match self {
            Self::Rows => &[
                ("take_floats", 128),
                ("unfold", 128),
                ("mean_of_rows", 128),
                ("angles", 128),
                ("norm_heads", 128),
                ("multiply_rows", 128),
                ("take_picked_rows", 128),
                ("copy_pages", 128),
                ("sweep", 128),
            ],
            Self::Pick => &[("pick", 1024)],
            Self::Exchange => &[("pack_term", 128), ("add_terms", 128)],
            Self::Recurrent => &[("convolve", 128), ("delta_rule", 128)],
            Self::Experts(_) => &[
                ("route", 128),
                ("sort_routes", 1024),
                ("routed_of_8", 128),
                ("routed_of_64", 128),
                ("combine", 128),
            ],
            Self::Lora(_) => &[("shrink", 128), ("expand", 128)],
            Self::Matrix(_) => &[
                ("pack", 32),
                ("embed", 128),
                ("stage", 1024),
                ("gather", 1024),
                ("normalize", 1024),
                ("product_of_8", 128),
                ("product_of_32", 128),
                ("product_of_64", 128),
                ("product_of_128", 128),
                ("add_parts", 128),
                ("spin", 128),
            ],
            Self::Attention(..) => &[
                ("store", 128),
                ("attend", 128),
                ("attend_disentangled", 128),
                ("merge_chunks", 128),
            ],
            #[cfg(test)]
            Self::Faults => &[("faulty", 64)],
        }
    }

    /// The source that NVRTC compiles.
    pub fn cuda_source(self) -> String {
        self.source(NVIDIA)
    }

    /// The module's complete source. `platform` is [`NVIDIA`] or [`EMULATION`].
    pub(crate) fn source(self, platform: &str) -> String {
        let products = concat!(file!("packing.cuh"), file!("epilogue.cuh"), file!("product.cuh"));
        let own = match self {
            Self::Rows => file!("rows.cu").to_owned(),
            Self::Pick => file!("pick.cu").to_owned(),
            Self::Exchange => file!("exchange.cu").to_owned(),
            Self::Lora(float) => defined(Format::Float(float)) + file!("lora.cu"),
            Self::Recurrent => file!("recurrent.cu").to_owned(),
            Self::Matrix(format) => {
                defined(format)
                    + products
                    + concat!(file!("pack.cu"), file!("matrix.cu"), file!("product.cu"))
            }
            Self::Experts(format) => defined(format) + products + file!("experts.cu"),
            Self::Attention(cached, head) => {
                let mantissa = match cached {
                    Cached::Float(_) => 0,
                    Cached::Fp8(Fp8::E4m3) => 3,
                    Cached::Fp8(Fp8::E5m2) => 2,
                };
                let format = defined(Format::Float(cached.float()));
                format!("{format}#define HEAD {head}\n#define FP8_MANTISSA {mantissa}\n")
                    + concat!(file!("cache.cu"), file!("attention.cu"))
            }
            #[cfg(test)]
            Self::Faults => include_str!("tests/faults.cu").to_owned(),
        };
        let records = [records::TABLES, records::ARGUMENTS].concat();
        [file!("types.cuh"), platform, file!("common.cuh"), &records, &own].concat()
    }
}

/// What tells the kernels their format, and the source that all those with a format share.
fn defined(format: Format) -> String {
    let (code, table) = match format {
        Format::Float(_) | Format::Int8 => (records::UNGROUPED, None),
        Format::Int4 { has_zeros: false } => (records::INT4, None),
        Format::Int4 { has_zeros: true } => (records::INT4_WITH_ZEROS, None),
        Format::Grouped(Code::Int8) => (records::GROUPED_INT8, None),
        Format::Grouped(Code::Fp8) => (records::GROUPED_FP8, None),
        Format::Grouped(Code::Table(table)) => (records::GROUPED_TABLE, Some(table.values())),
    };
    let [low, high] = [0, 1].map(|byte| {
        let bytes = table.unwrap_or_default().map(|value| f16::from_f32(value).to_le_bytes()[byte]);
        bytemuck::cast::<_, [u32; 4]>(bytes).map(|word| format!("{word:#x}")).join(", ")
    });
    let (bits, bfloat) = (format.bits(), format == Format::Float(Float::Bfloat16));
    format!(
        "#define BITS {bits}\n#define BFLOAT {bfloat}\n#define CODE {code}u\n\
         #define TABLE_LOW_BYTES {low}\n#define TABLE_HIGH_BYTES {high}\n"
    ) + concat!(file!("pipeline.cuh"), file!("staged.cuh"))
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows => write!(f, "rows"),
            Self::Pick => write!(f, "pick"),
            Self::Exchange => write!(f, "exchange"),
            Self::Recurrent => write!(f, "recurrent"),
            Self::Matrix(format) => write!(f, "matrix-{format}"),
            Self::Experts(format) => write!(f, "experts-{format}"),
            Self::Lora(float) => write!(f, "lora-{float}"),
            Self::Attention(Cached::Float(float), head) => write!(f, "attention-{float}-{head}"),
            Self::Attention(Cached::Fp8(fp8), head) => write!(f, "attention-{fp8}-{head}"),
            #[cfg(test)]
            Self::Faults => write!(f, "faults"),
        }
    }
}

/// What `compile` gives, kept under a hash of `inputs` if the user's cache can be written.
pub fn cached(
    module: Module,
    inputs: impl Hash,
    compile: impl FnOnce() -> Result<Vec<u8>, Fault>,
) -> Result<Vec<u8>, Fault> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let base = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let Some(folder) = base.map(|base| base.join("plimsoll/kernels-1")) else { return compile() };
    let path = folder.join(format!("{module}-{:016x}", hash(inputs)));
    // A file ends with a hash of the rest, since a driver trusts the code that it is given.
    if let Ok(file) = fs::read(&path)
        && let Some((code, check)) = file.split_last_chunk()
        && u64::from_le_bytes(*check) == hash(code)
    {
        return Ok(code.to_vec());
    }
    let code = compile()?;
    let keep = || {
        fs::create_dir_all(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(&[&code[..], &hash(&code[..]).to_le_bytes()].concat())?;
        file.persist(&path).map_err(|failure| failure.error)
    };
    if let Err(error) = keep() {
        tracing::debug!("compiled kernels are not kept in {}: {error}", folder.display());
    }
    Ok(code)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
