//! Compiles kernels to machine code, which needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use ir::Fault;

use super::calls::calls;
use crate::module::{Module, cached};

/// Each major version's library, the one that is tested most first.
const LIBRARIES: [(i32, &str); 3] =
    [(12, "libnvrtc.so.12"), (13, "libnvrtc.so.13"), (11, "libnvrtc.so.11.2")];
/// The first version of NVRTC that supports all of [`Nvrtc::CAPABILITIES`].
const LEAST_VERSION: (i32, i32) = (11, 8);

type Program = *mut c_void;
type Strings = *const *const c_char;

calls! {
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcGetErrorString(c_int) -> *const c_char;
    nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
    nvrtcCompileProgram(Program, c_int, Strings) -> c_int;
    nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    nvrtcGetProgramLog(Program, *mut u8) -> c_int;
    nvrtcDestroyProgram(*mut Program) -> c_int;
}

pub struct Nvrtc {
    calls: Calls,
    pub version: (i32, i32),
}

impl Nvrtc {
    /// The compute capabilities of SageMaker's GPUs, from the T4 on.
    pub const CAPABILITIES: [u32; 5] = [75, 80, 86, 89, 90];

    /// Loads an NVRTC that suits the `driver`'s major version of CUDA, since a driver loads no code
    /// from a later one. Fails with what to install.
    pub fn load(driver: Option<i32>) -> Result<Self, Fault> {
        let suitable = LIBRARIES.iter().filter(|(major, _)| driver.is_none_or(|it| *major <= it));
        let mut loaded = suitable.filter_map(|(_, file)| {
            let calls = Calls::load(file).ok()?;
            let mut version = (0, 0);
            // SAFETY: it writes two integers.
            unsafe { (calls.nvrtcVersion)(&mut version.0, &mut version.1) };
            Some(Self { calls, version })
        });
        loaded.find(|nvrtc| nvrtc.version >= LEAST_VERSION).ok_or_else(|| {
            Fault(
                match driver {
                    Some(..12) => {
                        "the driver is for CUDA 11, and NVRTC 11.8 (libnvrtc.so.11.2) was \
                    not found; `pip install nvidia-cuda-nvrtc-cu11` and put its folder in \
                    LD_LIBRARY_PATH, or use driver 525 or later, which on SageMaker is chosen by \
                    InferenceAmiVersion or TransformAmiVersion"
                    }
                    _ => {
                        "libnvrtc.so.12 was not found; install NVRTC 12, as with `pip install \
                    nvidia-cuda-nvrtc-cu12`, and put its folder in LD_LIBRARY_PATH"
                    }
                }
                .into(),
            )
        })
    }

    /// As [`Self::compile`], through the cache on disk.
    pub(super) fn machine_code(&self, module: Module, capability: u32) -> Result<Vec<u8>, Fault> {
        let inputs = (self.version, options(capability), module.cuda_source());
        cached(module, inputs, || self.compile(module, capability))
    }

    /// Compiles to machine code and not to PTX, since an older driver may refuse a newer compiler's
    /// PTX.
    pub fn compile(&self, module: Module, capability: u32) -> Result<Vec<u8>, Fault> {
        let calls = &self.calls;
        let options = options(capability);
        let mut program = null_mut();
        let source = CString::new(module.cuda_source()).expect("the source is text");
        let source = source.as_ptr();
        let listed = options.each_ref().map(|option| option.as_ptr());
        let check = |result| if result == 0 { Ok(()) } else { Err(result) };
        // SAFETY: the strings and the program live until the end, a program that could not be made
        // is refused, and each buffer has the size that NVRTC gave.
        unsafe {
            let made = (calls.nvrtcCreateProgram)(&mut program, source, null(), 0, null(), null());
            let read = |size: unsafe extern "C" fn(_, _) -> _,
                        get: unsafe extern "C" fn(_, _) -> _| {
                let mut bytes = 0;
                check(size(program, &raw mut bytes))?;
                let mut buffer = vec![0u8; bytes];
                check(get(program, buffer.as_mut_ptr())).map(|()| buffer)
            };
            let count = listed.len() as c_int;
            let code = check(made)
                .and_then(|()| check((calls.nvrtcCompileProgram)(program, count, listed.as_ptr())))
                .and_then(|()| read(calls.nvrtcGetCUBINSize, calls.nvrtcGetCUBIN));
            let log =
                read(calls.nvrtcGetProgramLogSize, calls.nvrtcGetProgramLog).unwrap_or_default();
            (calls.nvrtcDestroyProgram)(&mut program);
            code.map_err(|result| {
                let error = CStr::from_ptr((calls.nvrtcGetErrorString)(result)).to_string_lossy();
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                Fault(format!("NVRTC failed on {module} for sm_{capability}: {error}\n{log}"))
            })
        }
    }
}

/// The compiler's options, which turn FMA contraction off. A compiler that fused products and sums
/// as it saw fit could round two kernels differently.
fn options(capability: u32) -> [CString; 4] {
    let architecture = &format!("--gpu-architecture=sm_{capability}");
    // Generic lambdas need the last.
    [architecture, "--std=c++17", "--fmad=false", "--device-as-default-execution-space"]
        .map(|option| CString::new(option).expect("it is text"))
}
