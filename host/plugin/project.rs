//! Starting a plugin's project, and building it with the language's own tools.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::Role;
use super::component::{CompiledPlugin, as_component};
use super::declaration::BUILT_FILE;

/// In order of preference: with WASI, `std::fs` and `println!` work.
const TARGETS: [&str; 2] = ["wasm32-wasip2", "wasm32-unknown-unknown"];

const NO_RUST: &str = "building a Rust plugin takes Rust with a WebAssembly target. With rustup (https://rustup.rs):\n    \
    rustup target add wasm32-wasip2\n\
    Or, where rustup cannot download:\n    \
    micromamba create -p ~/wasm-rust -c conda-forge rust=1.96.0 rust-std-wasm32-unknown-unknown=1.96.0\n    \
    export TAPLINE_WASM_TOOLCHAIN=~/wasm-rust";
const NO_PYTHON: &str = "building a Python plugin takes componentize-py:\n    pipx install componentize-py";

/// A language that projects can be started in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Language {
    /// With `wit-bindgen`.
    Rust,
    /// With `componentize-py`.
    Python,
}

/// Why a project could not be started or built.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The folder is not empty when starting a project, or holds no project when building.
    #[error("{0}")]
    Folder(String),
    /// A tool is missing or has failed, or a file could not be written.
    #[error("{0}")]
    Failed(String),
}

macro_rules! template {
    ($path:literal) => {
        include_str!(concat!("embedded/", $path))
    };
}

/// Writes a small working project into a folder that is empty or new.
pub fn create(folder: &Path, role: Role, language: Language) -> Result<(), Error> {
    if folder.exists() && !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::Folder(format!("{} already exists and is not an empty folder", folder.display())));
    }
    let (rust, python) = match role {
        Role::Selector => (template!("selector.rs.in"), template!("python/selector.py")),
        Role::Stop => (template!("stop.rs.in"), template!("python/stop.py")),
        Role::Sink => (template!("sink.rs.in"), template!("python/sink.py")),
    };
    // In a shared build folder, Cargo would take two projects of one name for the same.
    let place = std::path::absolute(folder).map_err(io_failure(folder))?;
    let name = format!("\"plugin-{}\"", &crate::models::sha256_of(place.as_os_str().as_encoded_bytes())[..8]);
    let (manifest, script) = (template!("Cargo.toml.in").replacen("\"plugin\"", &name, 1), format!("{role}.py"));
    let sources = match language {
        Language::Rust => {
            vec![("Cargo.toml", manifest.as_str()), ("src/lib.rs", rust), (".gitignore", "/target\n")]
        }
        Language::Python => vec![(script.as_str(), python), (".gitignore", "__pycache__\n")],
    };
    sources.into_iter().chain([("wit/plugin.wit", include_str!("../../wit/plugin.wit"))]).try_for_each(
        |(name, content)| {
            let path = folder.join(name);
            path.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(&path, content))
                .map_err(io_failure(&path))
        },
    )
}

/// Builds a project into its `plugin.wasm`, which is replaced atomically and only by a plugin that
/// loads. The tools' own messages go to standard error. Building runs the project's code unsandboxed.
pub fn build(folder: &Path) -> Result<PathBuf, Error> {
    let scripts: Vec<_> = Role::ALL.into_iter().filter(|role| folder.join(format!("{role}.py")).exists()).collect();
    let code = match (folder.join("Cargo.toml").exists(), &scripts[..]) {
        (true, _) => build_rust(folder)?,
        (false, &[role]) => build_python(folder, role)?,
        _ => {
            let expected = "a Cargo.toml, or one of selector.py, stop.py and sink.py";
            return Err(Error::Folder(format!(
                "{} does not have {expected}; `tapline plugin new` starts a project",
                folder.display()
            )));
        }
    };
    let unusable = |problem| Error::Failed(format!("what was built {problem}"));
    let component = as_component(&code).map_err(unusable)?;
    CompiledPlugin::new(&component).map_err(unusable)?;

    let (path, unfinished) = (folder.join(BUILT_FILE), folder.join(format!(".{BUILT_FILE}.partial")));
    fs::write(&unfinished, &component).and_then(|()| fs::rename(&unfinished, &path)).map_err(io_failure(&path))?;
    Ok(path)
}

fn build_rust(folder: &Path) -> Result<Vec<u8>, Error> {
    let toolchain = std::env::var_os("TAPLINE_WASM_TOOLCHAIN").and_then(|path| std::path::absolute(path).ok());
    let tool = |name: &str| toolchain.as_ref().map_or(OsString::from(name), |root| root.join("bin").join(name).into());
    let is_installed = |target: &&str| {
        let asked = Command::new(tool("rustc"))
            .args(["--print", "target-libdir", "--target", target])
            .current_dir(folder)
            .output();
        asked.is_ok_and(|answer| Path::new(String::from_utf8_lossy(&answer.stdout).trim()).is_dir())
    };
    let target = TARGETS.into_iter().find(is_installed).ok_or_else(|| Error::Failed(NO_RUST.into()))?;

    let mut cargo = Command::new(tool("cargo"));
    cargo
        .args(["build", "--release", "--target", target, "--message-format=json-render-diagnostics"])
        .env("RUSTC", tool("rustc"));
    let messages = run(cargo.current_dir(folder), NO_RUST)?;
    let built = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["filenames"]
            .as_array()?
            .iter()
            .filter_map(|file| file.as_str())
            .find(|file| file.ends_with(".wasm"))
            .map(PathBuf::from)
    });
    let built = built.ok_or_else(|| {
        Error::Failed("cargo built no .wasm file; set `crate-type = [\"cdylib\"]` under `[lib]`".into())
    })?;
    fs::read(&built).map_err(io_failure(&built))
}

fn build_python(folder: &Path, role: Role) -> Result<Vec<u8>, Error> {
    let scratch = tempfile::tempdir().map_err(io_failure(&std::env::temp_dir()))?;
    let built = scratch.path().join(BUILT_FILE);
    let mut tool = Command::new("componentize-py");
    tool.args([
        "--quiet",
        "--wit-path",
        "wit",
        "--world",
        &format!("{role}-plugin"),
        "componentize",
        &role.to_string(),
        "--output",
    ]);
    run(tool.arg(&built).current_dir(folder), NO_PYTHON)?;
    fs::read(&built).map_err(io_failure(&built))
}

/// Runs a tool and returns its standard output. `advice` is the error if the tool is not installed.
fn run(command: &mut Command, advice: &str) -> Result<String, Error> {
    let tool = PathBuf::from(command.get_program());
    match command.stderr(Stdio::inherit()).output() {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(output) => Err(Error::Failed(format!("{} failed ({})", tool.display(), output.status))),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::Failed(advice.into())),
        Err(error) => Err(io_failure(&tool)(error)),
    }
}

fn io_failure(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Failed(format!("{}: {error}", path.display()))
}
