//! The emulator must catch each fault that `faults.cu` plants.

use crate::device::Kernels;
use crate::records::{Ptr, Stage, Staged};
use crate::{Driver, Emulator, Module};

/// Runs the kernel in two blocks, with the fault of this number. Its output follows its input.
fn run(fault: u32) -> Result<(), String> {
    const BYTES: usize = 1024;
    let driver = &mut Emulator::new(1);
    let input = Ptr::new(driver.allocate(0, 2 * BYTES).unwrap(), 2 * BYTES);
    let staged = Staged { scales: input.skip(BYTES / 4), ..Staged::default() };
    let record = Stage { staged, input: input.take(BYTES / 4), width: fault };
    let kernels = Kernels::load(driver, 0, &[Module::Faults]).unwrap();
    // SAFETY: the emulator stops the kernel before it leaves its buffers.
    unsafe { kernels.launch(driver, (Module::Faults, "faulty"), [2, 1, 1], record) }.unwrap();
    driver.wait().map_err(|fault| fault.0)
}

#[test]
fn the_emulator_catches_each_planted_fault() {
    let faults = [
        "outside its buffer",
        "outside its buffer",
        "outside its buffer",
        "outside its buffer",
        "misaligned",
        "before this block has written it",
        "two warps race",
        "the order of blocks",
        "the order of blocks",
        "the order of blocks",
        "before the wait for its copy",
        "before the wait for its copy",
        "before the wait for its copy",
        "both written and loaded as constant",
        "only some lanes",
    ];
    for (expected, fault) in faults.into_iter().zip(1..) {
        let found = run(fault).unwrap_err();
        assert!(
            found.starts_with("in the kernel faulty") && found.contains(expected),
            "{fault}: {found}"
        );
        // A fault leaves nothing behind.
        assert_eq!(run(0), Ok(()));
    }
}
