//! Builds the C++ in `host/llama/shim` against the llama.cpp of `llama-cpp-sys-2`: the shim with its Rust
//! bindings, the variants of the CPU backend, and the GPU backends that the features ask for.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SHIM: &str = "host/llama/shim";

fn main() {
    println!("cargo:rerun-if-changed={SHIM}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let llama_build = PathBuf::from(env::var_os("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 exports its build folder"));
    let source = llama_source(&llama_build);
    // For the tests, which build a backend of their own, and for the GPU kit.
    println!("cargo:rustc-env=TAPLINE_LLAMA_BUILD={}", llama_build.display());
    println!("cargo:rustc-env=TAPLINE_LLAMA_SOURCE={}", source.display());

    // Nearly all of the work depends on llama.cpp alone. It is done beside llama.cpp's own, so that clippy, the tests
    // and an install from elsewhere, which each have an OUT_DIR of their own, do not repeat it.
    let shared = llama_build.join("tapline");
    mirror(Path::new(SHIM), &shared.join("source")).expect("the build folder is writable");
    let project = |name: &str, folder: &str| {
        let mut config = cmake::Config::new(shared.join(folder));
        config.out_dir(shared.join(name)).profile("Release").define("CMAKE_INSTALL_PREFIX", &out);
        config
    };

    let has_media = has_feature("media");
    project("shim", "source").define("LLAMA_SOURCE", &source).define("TL_MEDIA", has_media.to_string()).build();
    println!("cargo:rustc-link-search={}/lib", out.display());
    println!("cargo:rustc-link-lib=static=tapline_shim");
    // Whole, so that the linker has its functions before it meets those of llama-cpp-sys-2's CPU backend.
    println!("cargo:rustc-link-lib=static:+whole-archive=tapline_cpu");

    for backend in ["cuda", "vulkan"].into_iter().filter(|backend| has_feature(backend)) {
        assert!(env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux"), "the `{backend}` feature is for Linux");
        let mut config = project(backend, "source/gpu");
        println!("cargo:rerun-if-env-changed=CMAKE_CUDA_ARCHITECTURES");
        if env::var_os("CMAKE_CUDA_ARCHITECTURES").is_none() {
            // CMake would remember the cards of an earlier build.
            config.configure_arg("-UCMAKE_CUDA_ARCHITECTURES");
        }
        let is_setting = |name: &str| ["CMAKE_", "GGML_CUDA_", "GGML_VULKAN_"].iter().any(|it| name.starts_with(it));
        let variables = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        for (name, value) in variables.filter(|(name, _)| is_setting(name) && name != "CMAKE_INSTALL_PREFIX") {
            println!("cargo:rerun-if-env-changed={name}");
            config.define(name, value);
        }
        config.define("GGML_SOURCE", source.join("ggml")).define("TL_BACKEND", backend).build();
    }

    bindgen::builder()
        .header(format!("{SHIM}/shim.h"))
        .clang_arg(format!("-I{}/include", source.display()))
        .clang_arg(format!("-I{}/ggml/include", source.display()))
        .clang_arg(format!("-I{}/tools/mtmd", source.display()))
        .clang_args(has_media.then_some("-DTL_MEDIA"))
        .allowlist_item("(tl|TL)_.*")
        .allowlist_recursively(false)
        .prepend_enum_name(false)
        .generate_comments(false)
        .generate()
        .expect("bindgen reads shim.h; is libclang installed?")
        .write_to_file(out.join("shim.rs"))
        .expect("OUT_DIR is writable");
}

fn has_feature(name: &str) -> bool {
    env::var_os(format!("CARGO_FEATURE_{}", name.to_uppercase())).is_some()
}

/// The folder that llama.cpp was built from. The crate installs only the public headers, and the rest are there.
fn llama_source(build: &Path) -> PathBuf {
    let cache = fs::read_to_string(build.join("build/CMakeCache.txt")).expect("llama-cpp-sys-2 leaves a CMake cache");
    let folder = cache.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    folder.expect("CMake notes the sources' folder").into()
}

/// Copies a folder, but leaves equal files as they are, so that CMake does not compile them again.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir_all(to)?;
        return fs::read_dir(from)?
            .try_for_each(|entry| entry.and_then(|it| mirror(&it.path(), &to.join(it.file_name()))));
    }
    let bytes = fs::read(from)?;
    if fs::read(to).is_ok_and(|old| old == bytes) { Ok(()) } else { fs::write(to, bytes) }
}
