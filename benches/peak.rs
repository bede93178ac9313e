//! The CPU's peak rates, from loops of bare instructions.
#![allow(unsafe_code)]

use std::arch::asm;
use std::time::Instant;

/// The registers that hold sums: enough that no instruction waits for the one before it. The next one is the operand.
const SUMS: usize = 12;
const STEPS: usize = 20_000_000;

/// A loop, and the products that it adds to one register in a step.
type Loop = (fn(), usize);

/// For each type that the CPU can multiply, the loop on its widest vectors.
#[cfg(target_arch = "x86_64")]
fn loops() -> [(&'static str, Option<Loop>); 3] {
    macro_rules! with {
        ($feature:tt, $products:literal, $($step:literal),+) => {{
            // SAFETY: the CPU has the instructions, and they touch only registers that a call may change.
            let run: fn() = || unsafe {
                asm!(
                    "vzeroall", "2:", ".irp n,0,1,2,3,4,5,6,7,8,9,10,11", $($step),+, ".endr", "dec rcx", "jnz 2b",
                    "vzeroupper", inout("rcx") STEPS => _, clobber_abi("C"),
                )
            };
            is_x86_feature_detected!($feature).then_some((run, $products))
        }};
    }
    let floats = with!("avx512f", 16, r"vfmadd231ps zmm\n, zmm12, zmm12");
    let bytes = with!("avx512vnni", 64, r"vpdpbusd zmm\n, zmm12, zmm12");
    let bytes = bytes.or(with!("avxvnni", 32, r"{{vex}} vpdpbusd ymm\n, ymm12, ymm12"));
    [
        ("f32", floats.or(with!("fma", 8, r"vfmadd231ps ymm\n, ymm12, ymm12"))),
        ("bf16", with!("avx512bf16", 32, r"vdpbf16ps zmm\n, zmm12, zmm12")),
        ("int8", bytes.or(with!("avx2", 32, "vpmaddubsw ymm13, ymm12, ymm12", r"vpaddw ymm\n, ymm\n, ymm13"))),
    ]
}

#[cfg(target_arch = "aarch64")]
fn loops() -> [(&'static str, Option<Loop>); 3] {
    macro_rules! with {
        ($feature:tt, $products:literal, $($step:literal),+) => {{
            // SAFETY: the CPU has the instructions, and they touch only registers that a call may change.
            let run: fn() = || unsafe {
                asm!(
                    ".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28", r"movi v\n\().4s, #0", ".endr",
                    "2:", ".irp n,16,17,18,19,20,21,22,23,24,25,26,27", $($step),+, ".endr",
                    "subs x9, x9, #1", "b.ne 2b", inout("x9") STEPS => _, clobber_abi("C"),
                )
            };
            std::arch::is_aarch64_feature_detected!($feature).then_some((run, $products))
        }};
    }
    [
        ("f32", with!("neon", 4, r"fmla v\n\().4s, v28.4s, v28.4s")),
        ("bf16", with!("bf16", 8, ".arch armv8.6-a", r"bfdot v\n\().4s, v28.8h, v28.8h")),
        ("int8", with!("dotprod", 16, ".arch armv8.6-a", r"sdot v\n\().4s, v28.16b, v28.16b")),
    ]
}

/// For each type that the CPU has instructions for, the operations that so many threads can do in a second: the best
/// of five tries.
pub fn rates(threads: usize) -> Vec<(&'static str, f64)> {
    let rate = |(run, products): Loop| {
        let clock = Instant::now();
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(run))));
        (2 * threads * products * SUMS * STEPS) as f64 / clock.elapsed().as_secs_f64()
    };
    let best = |it: Loop| (0..5).map(|_| rate(it)).fold(0.0, f64::max);
    loops().into_iter().filter_map(|(name, it)| Some((name, best(it?)))).collect()
}
