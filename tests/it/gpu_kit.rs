//! The GPU kit, as far as it can be built without a GPU's toolkit.

use std::process::Command;

use crate::support::*;

#[test]
fn the_kit_has_every_source_of_ggmls_core() {
    let work = Work::new();
    let script = r#""$0" "$1" && tar -xzf "$2" && cd tapline-gpu-kit
printf 'cmake_minimum_required(VERSION 3.18)\nproject(core C CXX)\nadd_subdirectory(ggml)' >CMakeLists.txt
cmake -S . -B build -DGGML_CPU=OFF -DCMAKE_BUILD_TYPE=None
cmake --build build --target ggml-base --parallel 2"#;
    let paths =
        [repo("scripts/pack-gpu-kit.sh"), env!("CARGO_BIN_EXE_tapline").into(), repo("dist/tapline-gpu-kit.tar.gz")];
    let output = Command::new("sh").args(["-ec", script]).args(paths).current_dir(work.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
