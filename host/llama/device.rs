//! The GPUs that the installed backends can use.

use super::{Error, backend, modules, sys};

/// A GPU, as a backend of llama.cpp sees it.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Gpu {
    /// The backend and a number, such as `CUDA0`.
    pub name: String,
    /// The vendor's name for the card.
    pub description: String,
}

impl Gpu {
    /// Lists the machine's GPUs. It is empty without a GPU backend: see `docs/devices.md`.
    pub fn all() -> Vec<Self> {
        devices().map(Self::of).collect()
    }

    /// For each backend that is installed and has no GPU, a sentence that says why.
    pub(crate) fn problems() -> &'static [String] {
        modules::enter_with_gpus()
    }

    pub(super) fn of(device: Device) -> Self {
        // SAFETY: getters on a device, which lives as long as the process.
        let [name, description] = unsafe {
            [sys::ggml_backend_dev_name(device.0), sys::ggml_backend_dev_description(device.0)]
                .map(|it| backend::text(it))
        };
        Self { name, description }
    }
}

impl std::fmt::Display for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.name, self.description)
    }
}

/// A ggml device. The pointer is never null.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Device(pub sys::ggml_backend_dev_t);

/// A device's memory in bytes. Both are 0 if it does not say.
#[derive(Clone, Copy, Default)]
pub(super) struct DeviceMemory {
    pub free: u64,
    pub total: u64,
}

impl Device {
    pub fn memory(self) -> DeviceMemory {
        let (mut free, mut total) = (0, 0);
        // SAFETY: a getter on a device.
        unsafe { sys::ggml_backend_dev_memory(self.0, &mut free, &mut total) };
        DeviceMemory { free: free as u64, total: total as u64 }
    }

    pub fn is_cuda(self) -> bool {
        self.backend() == "CUDA"
    }

    pub fn is_metal(self) -> bool {
        self.backend() == "MTL"
    }

    fn backend(self) -> String {
        // SAFETY: getters on a device and its backend.
        unsafe { backend::text(sys::ggml_backend_reg_name(sys::ggml_backend_dev_backend_reg(self.0))) }
    }

    fn kind(self) -> sys::ggml_backend_dev_type {
        // SAFETY: a getter on a device.
        unsafe { sys::ggml_backend_dev_type(self.0) }
    }

    fn is_discrete(self) -> bool {
        self.kind() == sys::GGML_BACKEND_DEVICE_TYPE_GPU
    }
}

fn devices() -> impl Iterator<Item = Device> {
    modules::enter_with_gpus();
    // SAFETY: the backends have started, and each index is below the count.
    let all = (0..unsafe { sys::ggml_backend_dev_count() }).map(|it| Device(unsafe { sys::ggml_backend_dev_get(it) }));
    all.filter(|device| device.is_discrete() || device.kind() == sys::GGML_BACKEND_DEVICE_TYPE_IGPU)
}

/// The GPUs to choose from when none is named: the discrete ones, or else the integrated ones. All are of the first
/// backend that has such a GPU, since a second backend would list the same cards again.
pub(super) fn candidates() -> Vec<Device> {
    let Some(first) = devices().min_by_key(|device| !device.is_discrete()) else { return Vec::new() };
    devices().filter(|device| device.kind() == first.kind() && device.backend() == first.backend()).collect()
}

/// Finds GPUs by name, ignoring case and repeats. Fails if one does not exist.
pub(super) fn named(names: &[String]) -> Result<Vec<Device>, Error> {
    let mut found = Vec::new();
    for name in names {
        let device = devices().find(|&device| Gpu::of(device).name.eq_ignore_ascii_case(name));
        let device = device.ok_or_else(|| missing(&format!("the device `{name}`")))?;
        found.extend((!found.contains(&device)).then_some(device));
    }
    Ok(found)
}

/// The error for something that needs a GPU which is not there.
pub(super) fn missing(wanted: &str) -> Error {
    let known = Vec::from_iter(Gpu::all().iter().map(Gpu::to_string)).join(", ");
    let known = (!known.is_empty()).then(|| format!("the GPUs here are {known}"));
    let cause = match Vec::from_iter(known.iter().chain(Gpu::problems()).map(String::as_str)).join("; ") {
        cause if !cause.is_empty() => cause,
        _ if cfg!(target_os = "macos") => "Metal found no GPU; see the log with TAPLINE_LOG=debug".into(),
        _ => "no GPU backend is installed; build tapline with the feature `cuda` or `vulkan`".into(),
    };
    Error::NoGpu { wanted: wanted.into(), cause }
}
