//! Loads the GPU backends. Each is a shared library, so a missing driver disables only that backend.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use super::{backend, shim};

/// In order of preference, for a card that several can drive.
const BACKENDS: [&str; 2] = ["cuda", "vulkan"];

/// The folders of the Python packages that hold backends.
static PACKAGES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Looks for backends in this folder too. It has an effect only before the first model is loaded.
#[cfg(feature = "python")]
pub(crate) fn add_backend_folder(folder: PathBuf) {
    PACKAGES.lock().unwrap_or_else(PoisonError::into_inner).push(folder);
}

/// Why a backend's library gave no GPU.
struct LoadFailure {
    why: String,
    /// Whether the machine has no card or no driver, so that another copy of the library would do no better.
    lacks_gpu: bool,
}

impl From<String> for LoadFailure {
    fn from(why: String) -> Self {
        Self { lacks_gpu: ["libcuda.so", "libvulkan.so"].iter().any(|driver| why.contains(driver)), why }
    }
}

/// Like [`backend::enter`], and also loads the GPU backends if need be. Returns why any that is installed gave no GPU.
pub(super) fn enter_with_gpus() -> &'static [String] {
    static PROBLEMS: OnceLock<Vec<String>> = OnceLock::new();
    let problems = PROBLEMS.get_or_init(|| {
        backend::enter();
        // A backend without a driver logs an error, which matters only if a GPU is asked for.
        backend::quietly(load_all)
    });
    backend::enter();
    problems
}

/// Loads each installed backend. Returns a sentence for each that gave no GPU, saying why.
fn load_all() -> Vec<String> {
    let folders = Vec::from_iter(folders());
    let problem = |name: &str| {
        let file = format!("libtapline-{name}.so");
        let installed = folders.iter().map(|folder| folder.join(&file)).filter(|path| path.is_file());
        let mut problem = None;
        for loaded in installed.map(|path| load(&path)).chain(std::iter::once_with(|| load_embedded(name)).flatten()) {
            let LoadFailure { why, lacks_gpu } = loaded.err()?;
            let said = problem.insert(format!("the {name} backend {why}"));
            if lacks_gpu {
                tracing::info!("{said}");
                break;
            }
            tracing::warn!("{said}");
        }
        problem
    };
    BACKENDS.into_iter().filter_map(problem).collect()
}

/// The folders in `TAPLINE_BACKENDS`, of packages, and of the program. A relative one would depend on the working folder.
fn folders() -> impl Iterator<Item = PathBuf> {
    let named = Vec::from_iter(std::env::split_paths(&std::env::var_os("TAPLINE_BACKENDS").unwrap_or_default()));
    let (named, relative): (Vec<_>, Vec<_>) = named.into_iter().partition(|folder| folder.is_absolute());
    for folder in relative.iter().filter(|folder| !folder.as_os_str().is_empty()) {
        tracing::warn!("TAPLINE_BACKENDS takes only absolute paths, so {} is not searched", folder.display());
    }
    let program = std::env::current_exe().and_then(|path| path.canonicalize()).ok();
    let beside = program.as_deref().and_then(Path::parent).map(|bin| [bin.to_owned(), bin.join("../lib/tapline")]);
    let packages = PACKAGES.lock().unwrap_or_else(PoisonError::into_inner).clone();
    named.into_iter().chain(packages).chain(beside.into_iter().flatten())
}

fn load(path: &Path) -> Result<(), LoadFailure> {
    // SAFETY: the path is a C string, and the library is one that was installed for tapline.
    match unsafe { shim::tl_backend_load(backend::c_path(path)?.as_ptr(), Some(backend::on_log)) } {
        shim::TL_LOAD_DONE => Ok(()),
        shim::TL_LOAD_NO_DEVICE => {
            let why = "found no GPU; check its driver, and see the log with TAPLINE_LOG=debug".into();
            Err(LoadFailure { why, lacks_gpu: true })
        }
        shim::TL_LOAD_FOREIGN => Err(format!("in {} was built for another version of tapline", path.display()).into()),
        _ => Err(format!("cannot be loaded: {}", backend::take_error()).into()),
    }
}

/// Loads the library that a Cargo feature built into the program. Returns None if there is none of this name.
#[cfg(any(feature = "cuda", feature = "vulkan"))]
fn load_embedded(name: &str) -> Option<Result<(), LoadFailure>> {
    use std::io::Write;
    use std::os::fd::IntoRawFd;

    static LIBRARIES: &[(&str, &[u8])] = &[
        #[cfg(feature = "cuda")]
        ("cuda", include_bytes!(concat!(env!("OUT_DIR"), "/lib/libtapline-cuda.so"))),
        #[cfg(feature = "vulkan")]
        ("vulkan", include_bytes!(concat!(env!("OUT_DIR"), "/lib/libtapline-vulkan.so"))),
    ];
    let (_, library) = LIBRARIES.iter().find(|(known, _)| *known == name)?;
    let unpack = || {
        let mut file = std::fs::File::from(rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?);
        // It stays open, since the loader would take a later file of the same number for this library.
        file.write_all(library).map(|()| format!("/proc/self/fd/{}", file.into_raw_fd()))
    };
    Some(unpack().map_err(|error| format!("cannot be unpacked: {error}").into()).and_then(|path| load(path.as_ref())))
}

#[cfg(not(any(feature = "cuda", feature = "vulkan")))]
fn load_embedded(_: &str) -> Option<Result<(), LoadFailure>> {
    None
}
