//! One GPU's allocation and kernels.

use std::cell::Cell;
use std::mem::MaybeUninit;

use ir::{
    Capacity, Fault, Layout, MatrixId, Op, Pool, Region, Shards, Sizes, Stage, Subgraph, VectorId,
};

use crate::driver::{Driver, Event, Function, Launch};
use crate::module::Module;
use crate::packing::{Cached, Packing, layer_bytes, padded_head};
use crate::records::{Packed, Ptr};
use crate::sizes::{CudaSizes, Tables, Workspace};
use crate::staging::{self, Held};
use crate::tiles::Tiling;

/// The kernels that are loaded on a device.
pub struct Kernels {
    device: usize,
    modules: Vec<(Module, Vec<Loaded>)>,
}

struct Loaded {
    function: Function,
    launches: Cell<usize>,
}

impl Kernels {
    pub fn load(driver: &mut dyn Driver, device: usize, wanted: &[Module]) -> Result<Self, Fault> {
        let mut modules = Vec::new();
        for (index, &module) in wanted.iter().enumerate() {
            if !wanted[..index].contains(&module) {
                let loaded = |function| Loaded { function, launches: Cell::new(0) };
                let functions = driver.load(device, module)?.into_iter();
                modules.push((module, functions.map(loaded).collect()));
            }
        }
        Ok(Self { device, modules })
    }

    /// Each kernel's name, and how often it was launched or recorded since the last call.
    pub fn take_launches(&self) -> impl Iterator<Item = (String, usize)> {
        self.modules.iter().flat_map(|(module, loaded)| {
            let kernels = module.kernels().iter().zip(loaded);
            kernels.map(move |(kernel, it)| (format!("{module}/{}", kernel.0), it.launches.take()))
        })
    }

    /// # Safety
    ///
    /// `record` is of the kernel's type, and all that the kernel reaches through it with this
    /// grid lies in the device's allocation.
    pub unsafe fn launch<R: Copy>(
        &self,
        driver: &mut dyn Driver,
        kernel: (Module, &str),
        grid: [usize; 3],
        record: R,
    ) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(driver, kernel, grid, usize::MAX, record) }
    }

    /// Launches blocks of `threads`, in whole warps, if the kernel may have that many.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn launch_with<R: Copy>(
        &self,
        driver: &mut dyn Driver,
        (module, name): (Module, &str),
        grid: [usize; 3],
        threads: usize,
        record: R,
    ) -> Result<(), Fault> {
        let loaded = self.modules.iter().find(|(loaded, _)| *loaded == module);
        let mut kernels = module.kernels().iter().zip(&loaded.expect("the program needs it").1);
        let (&(_, most_threads), &Loaded { function, ref launches }) =
            kernels.find(|(it, _)| it.0 == name).expect("it is listed");
        let threads = threads.min(most_threads as usize).next_multiple_of(32) as u32;
        launches.set(launches.get() + 1);
        let start = (&raw const record).cast::<MaybeUninit<u8>>();
        // SAFETY: the slice is the record's own bytes, and the rest is the caller's promise.
        unsafe {
            let record = std::slice::from_raw_parts(start, size_of::<R>());
            let grid = grid.map(|blocks| blocks as u32);
            driver.launch(self.device, Launch { function, grid, threads, record })
        }
    }
}

/// Where the regions of a layout lie.
struct Memory {
    base: u64,
    /// Regions that have allocations of their own.
    apart: Vec<(Region, u64)>,
}

impl Memory {
    fn new(
        driver: &mut dyn Driver,
        device: usize,
        layout: &Layout,
        is_apart: bool,
    ) -> Result<Self, Fault> {
        let mut memory = Self { base: driver.allocate(device, layout.bytes)?, apart: Vec::new() };
        if is_apart {
            let Layout { matrices, vectors, encoder, interruption, decoder, head, states, .. } =
                layout;
            let lists = [matrices, vectors, encoder, interruption, decoder, head, states];
            for &region in lists.into_iter().flatten().chain(&layout.cache) {
                memory.apart.push((region, driver.allocate(device, region.bytes.max(1))?));
            }
        }
        Ok(memory)
    }

    fn address(&self, region: Region) -> u64 {
        let own = self.apart.iter().find(|(apart, _)| *apart == region);
        own.map_or(self.base + region.offset as u64, |&(_, address)| address)
    }
}

pub struct Device {
    /// The device's rank within its replica.
    pub index: usize,
    memory: Memory,
    pub layout: Layout,
    pub sizes: CudaSizes,
    pub tables: Tables,
    pub workspace: Workspace,
    pub layer_bytes: usize,
    /// In each pool.
    pub page_bytes: [usize; 2],
    pub tiling: Tiling,
    /// How the values of the encoder, the decoder and the head are held.
    pub held: [Vec<Option<Held>>; 3],
    matrices: Vec<(Packing, Packed)>,
    pub kernels: Kernels,
    /// Synchronizes this device with another when rows pass between them.
    pub handover: Event,
}

impl Device {
    /// Takes the layout's memory, and compiles the kernels that the program needs.
    pub fn new(
        driver: &mut dyn Driver,
        index: usize,
        shards: &Shards,
        layout: Layout,
        capacity: &Capacity,
        sizes: CudaSizes,
        is_apart: bool,
    ) -> Result<Self, Fault> {
        let program = &shards.programs[index];
        let float = sizes.precision.float;
        let page_bytes = Pool::ALL.map(|pool| sizes.page(program, pool));
        let has_room = |pool| {
            layout.cache[pool as usize].bytes >= capacity.pages_of(pool) * page_bytes[pool as usize]
        };
        assert!(
            layout.scratch.bytes >= sizes.scratch(program, capacity)
                && Pool::ALL.into_iter().all(has_room),
            "the layout was made for other sizes"
        );
        let memory = Memory::new(driver, index, &layout, is_apart).map_err(|Fault(cause)| {
            let used = driver.used_bytes(index).unwrap_or(0) >> 20;
            Fault(format!(
                "a GPU with {used} MiB already in use refused the {} MiB of the plan ({cause}); \
                 free it, or lower --gpu-memory",
                layout.bytes >> 20
            ))
        })?;
        let matrices = program.matrices.iter().zip(&layout.matrices).map(|(matrix, region)| {
            let packing = Packing::new(sizes.precision, matrix);
            assert_eq!(region.bytes, packing.bytes(), "the layout was made for other sizes");
            let whole = Ptr::new(memory.address(*region), region.bytes);
            let packed = Packed {
                weights: whole.take(packing.scales()),
                scales: whole.take(packing.orders()).skip(packing.scales()).cast(),
                inputs: matrix.inputs() as u32,
                outputs: matrix.outputs() as u32,
                tiles: packing.tiles as u32,
                blocks: packing.blocks as u32,
                parts: packing.parts() as u32,
                gated: matrix.gated.into(),
            };
            (packing, packed)
        });
        let matrices: Vec<_> = matrices.collect();
        let mut modules = vec![Module::Rows];
        let chooses = capacity.head_width.is_none() && !program.head.ops.is_empty();
        modules.extend(chooses.then_some(Module::Pick));
        modules.extend((sizes.peers > 1).then_some(Module::Exchange));
        modules.extend(matrices.iter().map(|(packing, _)| Module::Matrix(packing.format)));
        modules.extend(program.loras().next().map(|_| Module::Lora(float)));
        let cached = Cached::of(sizes.precision);
        modules.extend(program.stores().map(|op| Module::Attention(cached, padded_head(op.heads))));
        modules.extend(program.is_recurrent().then_some(Module::Recurrent));
        let routed = program.ops().filter(|op| matches!(op, Op::Experts(_))).flat_map(Op::matrices);
        modules.extend(routed.map(|id| Module::Experts(matrices[id.0].0.format)));
        let held = |stage: &Stage, rows, subgraphs: &[Subgraph]| {
            let carried: Vec<_> = subgraphs.iter().flat_map(|it| it.carried.clone()).collect();
            staging::plan((program, stage), sizes.precision, rows, &carried)
        };
        // An interruption has the smaller of the encoder's two sets of values.
        let encoder_rows = capacity.encoder_rows.min(ir::INTERRUPTING_ROWS);
        let in_encoder = |stage| held(stage, encoder_rows, &shards.encoder);
        let held = [
            program.encoder.as_ref().map_or(Vec::new(), in_encoder),
            held(&program.decoder, capacity.decoder_rows, &shards.decoder),
            held(&program.head, capacity.logit_rows, &[]),
        ];
        Ok(Self {
            index,
            memory,
            layout,
            sizes,
            tables: Tables::new(capacity),
            workspace: sizes.workspace(program, capacity),
            layer_bytes: layer_bytes(program, sizes.precision),
            page_bytes,
            tiling: Tiling::new(program, cached.float(), capacity),
            held,
            matrices,
            kernels: Kernels::load(driver, index, &modules)?,
            handover: driver.event(index)?,
        })
    }

    pub fn at<T>(&self, region: Region) -> Ptr<T> {
        Ptr::new(self.memory.address(region), region.bytes)
    }

    /// A region of the tables or the workspace.
    pub fn in_scratch<T>(&self, region: Region) -> Ptr<T> {
        self.at(Region { offset: self.layout.scratch.offset + region.offset, ..region })
    }

    pub fn vector(&self, id: impl Into<Option<VectorId>>) -> Ptr<f32> {
        id.into().map_or(Ptr::NULL, |id| self.at(self.layout.vectors[id.0]))
    }

    /// A matrix's packed layout, and the module that has the kernels for its format.
    pub fn matrix(&self, id: MatrixId) -> (Module, Packed) {
        let (packing, packed) = self.matrices[id.0];
        (Module::Matrix(packing.format), packed)
    }

    /// The order of each expert's inputs. Null if they are not reordered.
    pub fn orders(&self, id: MatrixId) -> Ptr<u32> {
        match self.packing(id) {
            Packing { order: 0, .. } => Ptr::NULL,
            packing => self.at::<u8>(self.layout.matrices[id.0]).skip(packing.orders()).cast(),
        }
    }

    pub fn packing(&self, id: MatrixId) -> Packing {
        self.matrices[id.0].0
    }
}
