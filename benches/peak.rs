//! The CPU's peak rate, from a loop of bare instructions.
#![allow(unsafe_code)]

use std::arch::asm;
use std::time::Instant;

/// The registers that hold sums: enough that no instruction waits for the one before it. The next one is the operand.
const SUMS: usize = 12;
const STEPS: usize = 20_000_000;

/// Runs the loop on the widest vectors, and returns how many lanes they have.
#[cfg(target_arch = "x86_64")]
fn multiply_and_add() -> usize {
    macro_rules! run {
        ($step:literal) => {
            asm!(
                "vzeroall", "2:", ".irp n,0,1,2,3,4,5,6,7,8,9,10,11", $step, ".endr", "dec rcx", "jnz 2b", "vzeroupper",
                inout("rcx") STEPS => _, clobber_abi("C"),
            )
        };
    }
    assert!(is_x86_feature_detected!("fma"));
    // SAFETY: the CPU has the instructions, and they touch only registers that a call may change.
    unsafe {
        if is_x86_feature_detected!("avx512f") {
            run!(r"vfmadd231ps zmm\n, zmm12, zmm12");
            16
        } else {
            run!(r"vfmadd231ps ymm\n, ymm12, ymm12");
            8
        }
    }
}

#[cfg(target_arch = "aarch64")]
fn multiply_and_add() -> usize {
    // SAFETY: they touch only registers that a call may change.
    unsafe {
        asm!(
            ".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28", r"movi v\n\().4s, #0", ".endr",
            "2:", ".irp n,16,17,18,19,20,21,22,23,24,25,26,27", r"fmla v\n\().4s, v28.4s, v28.4s", ".endr",
            "subs x9, x9, #1", "b.ne 2b",
            inout("x9") STEPS => _, clobber_abi("C"),
        );
    }
    4
}

/// The operations in f32 that so many threads can do in a second: the best of five tries.
pub fn in_f32(threads: usize) -> f64 {
    let rate = |_| {
        let clock = Instant::now();
        let lanes: usize = std::thread::scope(|scope| {
            let loops = Vec::from_iter((0..threads).map(|_| scope.spawn(multiply_and_add)));
            loops.into_iter().map(|it| it.join().unwrap()).sum()
        });
        (2 * lanes * SUMS * STEPS) as f64 / clock.elapsed().as_secs_f64()
    };
    (0..5).map(rate).fold(0.0, f64::max)
}
