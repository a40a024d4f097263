//! Compiles kernels to machine code, which needs no GPU.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use ir::Fault;

use crate::module::{Module, NVIDIA, cached};

/// The compute capabilities of SageMaker's GPUs, from the T4 on.
pub const CAPABILITIES: [u32; 5] = [75, 80, 86, 89, 90];

/// Fails with what to install if NVRTC cannot be loaded.
pub fn version() -> Result<(i32, i32), Fault> {
    // SAFETY: this only loads NVIDIA's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(Fault(
            "libnvrtc.so.12 was not found; install NVRTC 12, as with `pip install \
             nvidia-cuda-nvrtc-cu12`, and put its folder in LD_LIBRARY_PATH"
                .into(),
        ));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is there, and writes two integers.
    let asked = unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result();
    asked.map_err(|error| Fault(format!("NVRTC does not give its version: {error}")))?;
    Ok((major, minor))
}

/// As [`compile`], through the cache on disk.
pub(super) fn machine_code(module: Module, capability: u32) -> Result<Vec<u8>, Fault> {
    let inputs = (version()?, options(capability), module.source(NVIDIA));
    cached(module, inputs, || compile(module, capability))
}

/// A compiler that fused products and sums as it saw fit could round two kernels differently.
fn options(capability: u32) -> [String; 3] {
    [format!("--gpu-architecture=sm_{capability}"), "--std=c++17".into(), "--fmad=false".into()]
}

/// Gives machine code, since an older driver may refuse a newer compiler's PTX.
pub fn compile(module: Module, capability: u32) -> Result<Vec<u8>, Fault> {
    version()?;
    let failed = |cause| Fault(format!("NVRTC failed on {module} for sm_{capability}: {cause}"));
    let source = CString::new(module.source(NVIDIA)).expect("the source is text");
    let program = result::create_program(&source, None).map_err(|e| failed(e.to_string()))?;
    // SAFETY: the program lives until the end, and the buffer has the size that NVRTC gave.
    unsafe {
        let code = result::compile_program(program, &options(capability)).and_then(|()| {
            let mut bytes = 0;
            sys::nvrtcGetCUBINSize(program, &mut bytes).result()?;
            let mut code = vec![0u8; bytes];
            sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map(|()| code)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
        let _ = result::destroy_program(program);
        code.map_err(|error| failed(format!("{error}\n{}", log.to_string_lossy())))
    }
}
