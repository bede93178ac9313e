//! The mock GPUs of `tests/mock-gpu`, whose source lists their settings.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Work, repo};

pub const GIB: u64 = 1 << 30;

/// The library `mock`, or `foreign`, which is the same as if built for another version.
pub fn library(name: &str) -> PathBuf {
    static BUILD: LazyLock<PathBuf> = LazyLock::new(|| {
        let build = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mock-gpu");
        // CMake refuses a folder that another checkout has used.
        let _ = std::fs::remove_dir_all(&build);
        let sources = [
            concat!("-DGGML_SOURCE=", env!("TAPLINE_LLAMA_SOURCE"), "/ggml"),
            concat!("-DLLAMA_BUILD=", env!("TAPLINE_LLAMA_BUILD")),
        ];
        let configure =
            Command::new("cmake").arg("-S").arg(repo("tests/mock-gpu")).arg("-B").arg(&build).args(sources).output();
        let compile = Command::new("cmake").arg("--build").arg(&build).arg("--parallel").output();
        for output in [configure.unwrap(), compile.unwrap()] {
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        build
    });
    BUILD.join(format!("lib{name}.so"))
}

impl Work {
    /// With a mock GPU of each size, in the place of CUDA's.
    pub fn with_mock_gpus(mut self, bytes: &[u64]) -> Self {
        self.write("backends/libtapline-cuda.so", std::fs::read(library("mock")).unwrap());
        self.set_env("TAPLINE_BACKENDS", self.path("backends").to_str().unwrap());
        self.set_env("MOCK_GPUS", &Vec::from_iter(bytes.iter().map(u64::to_string)).join(","));
        self
    }
}
