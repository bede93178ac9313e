//! Loads a model, and describes it.

use std::ffi::CString;
use std::mem::{Discriminant, discriminant};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use super::adapter::{Adapters, Lora};
use super::arithmetic::Attention;
use super::device::Device;
use super::gelu::Gelu;
use super::matrix::Vectors;
use super::placement::Placement;
use super::vocab::{Vocab, template_beside};
use super::weights::{StoredWeight, StoredWeights};
use super::{Arithmetic, Draft, Drafter, Error, Gpu, Graph, Memory, backend, cpu, shim, sys};

/// How many layers to place on a GPU.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GpuLayers {
    /// All of them if they fit the GPUs' free memory, and else as many as do.
    #[default]
    Auto,
    /// This many. Above zero, it is an error to have no GPU.
    Count(u32),
}

/// How to load a [`Model`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct ModelOptions {
    /// How many layers to place on a GPU. Default: as many as fit.
    pub gpu_layers: GpuLayers,
    /// The [`Gpu`]s to spread them over, by name. Default: one GPU if the layers fit on it, and else
    /// several. Integrated GPUs are chosen only if there is no discrete one.
    pub devices: Vec<String>,
    /// If set, loading fails for a model of any other architecture.
    pub architecture: Option<String>,
    /// Read the weights into memory instead of mapping the file, which can then be rewritten or cut
    /// short without changing the model or crashing the process.
    pub detached: bool,
    /// Also load the model's own multi-token prediction head, if it has one, for [`Drafter::Mtp`](super::Drafter::Mtp).
    pub mtp: bool,
    /// LoRA adapters, which apply in every session of the model.
    pub lora: Vec<Lora>,
}

/// A loaded GGUF model. Clones are cheap, share the weights, and can be sent to other threads.
#[derive(Clone)]
pub struct Model(Arc<ModelData>);

struct ModelData {
    weights: Weights,
    adapters: Adapters,
    path: PathBuf,
    vocab: Vocab,
    gpu_layers: usize,
    has_mtp: bool,
    short_context: Option<usize>,
    stored: StoredWeights,
    vectors: Vectors,
    graphs: [OnceLock<Graph>; Attention::COUNT],
    checked_drafts: Mutex<Vec<CheckedDraft>>,
}

/// The kind, model and length of a draft that is known to work.
type CheckedDraft = (Discriminant<Drafter>, Weak<ModelData>, usize);

struct Weights(NonNull<sys::llama_model>);

// SAFETY: llama.cpp only reads a loaded model, and allows that from any number of threads.
unsafe impl Send for Weights {}
// SAFETY: as above.
unsafe impl Sync for Weights {}

impl Drop for Weights {
    fn drop(&mut self) {
        // SAFETY: every context holds a clone of the `Model`, so none is left.
        unsafe { sys::llama_model_free(self.0.as_ptr()) };
        tracing::debug!("freed a model");
    }
}

impl Model {
    /// Loads a GGUF file. For a split model, name its first part. Fails if llama.cpp cannot load the file or an
    /// adapter, or if a GPU that `options` asks for is missing.
    pub fn load(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Self, Error> {
        let path = path.as_ref();
        let failed = |cause: String| Error::Load { path: path.to_owned(), cause };
        std::fs::File::open(path).map_err(|error| failed(error.to_string()))?;
        let c_path = backend::c_path(path).map_err(failed)?;

        let stored = StoredWeights::new(path);
        cpu::check_variant()?;
        let Placement { layers: offloaded, devices, mut shares } = Placement::choose(&c_path, options)?;
        // SAFETY: takes no arguments.
        let mut params = unsafe { sys::llama_model_default_params() };
        params.n_gpu_layers = i32::try_from(offloaded).unwrap_or(-1);
        params.load_mtp = options.mtp;
        if options.detached {
            params.load_mode = sys::LLAMA_LOAD_MODE_NONE;
        }
        backend::enter();
        // ggml would copy weights into an order of its own, which only its kernels can read, and those round the states.
        // SAFETY: takes no arguments.
        params.use_extra_bufts = !unsafe { shim::tl_can_take_products() };
        let mut devices = Vec::from_iter(devices.iter().map(|device| device.0).chain([ptr::null_mut()]));
        params.devices = devices.as_mut_ptr();
        if !shares.is_empty() {
            // SAFETY: takes no arguments.
            shares.resize(shares.len().max(unsafe { sys::llama_max_devices() }), 0.0);
            params.tensor_split = shares.as_ptr();
        }

        // SAFETY: the path, the null-terminated device list and the shares outlive the call.
        let raw = unsafe { shim::tl_model_load(c_path.as_ptr(), params) };
        let weights = Weights(NonNull::new(raw).ok_or_else(|| failed(backend::take_error()))?);
        tracing::debug!("loaded a model");
        // SAFETY: the model is loaded, and `ModelData` keeps it alive as long as its vocabulary.
        let (vocab, layers, heads) =
            unsafe { (Vocab::of(raw)?, sys::llama_model_n_layer(raw), sys::llama_model_n_layer_nextn(raw)) };
        // llama.cpp counts MTP heads among the last layers, loaded or not.
        let offloaded = offloaded.saturating_sub(heads as u32).max(offloaded.min(1));
        let model = Self(Arc::new(ModelData {
            // SAFETY: nothing else has the model yet.
            adapters: unsafe { Adapters::load(raw, &options.lora) }?,
            weights,
            path: path.to_owned(),
            vocab,
            gpu_layers: (offloaded as usize).min(layers as usize + 1),
            has_mtp: options.mtp,
            // SAFETY: the model is loaded.
            short_context: unsafe { metadata(raw, "tapline.short_context") }.and_then(|it| it.parse().ok()),
            stored,
            vectors: Vectors::default(),
            graphs: Default::default(),
            checked_drafts: Mutex::default(),
        }));
        Gelu::of(&model)?;
        if let Some(expected) = &options.architecture {
            model.require_architecture(expected)?;
        }
        Ok(model)
    }

    /// Calls `check`, unless it has succeeded for this draft before.
    pub(super) fn check_draft_once(
        &self,
        draft: &Draft,
        check: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (kind, drafting) = (discriminant(&draft.drafter), Arc::downgrade(&draft.helper().unwrap_or(self).0));
        let mut checked = self.0.checked_drafts.lock().unwrap_or_else(PoisonError::into_inner);
        if !checked.iter().any(|it| it.0 == kind && it.1.ptr_eq(&drafting) && it.2 == draft.tokens) {
            check()?;
            checked.push((kind, drafting, draft.tokens));
        }
        Ok(())
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// llama.cpp's name for the architecture, such as `llama` or `gpt2`.
    pub fn architecture(&self) -> String {
        self.metadata("general.architecture").unwrap_or_default()
    }

    pub(crate) fn require_architecture(&self, expected: &str) -> Result<(), Error> {
        match self.architecture() {
            found if found == expected => Ok(()),
            found => Err(Error::Architecture { expected: expected.to_owned(), found }),
        }
    }

    /// A scalar value of the GGUF's metadata, as text.
    pub fn metadata(&self, key: &str) -> Option<String> {
        // SAFETY: the model is live.
        unsafe { metadata(self.as_raw(), key) }
    }

    /// The text of the model's chat template. A few models have a second one for use with tools.
    pub fn chat_template(&self, with_tools: bool) -> Option<String> {
        let find = |key| self.metadata(key).or_else(|| std::fs::read_to_string(template_beside(self.path(), key)).ok());
        find("tokenizer.chat_template.tool_use").filter(|_| with_tools).or_else(|| find("tokenizer.chat_template"))
    }

    /// Architecture, size class and weight type in a few words.
    pub fn description(&self) -> String {
        // SAFETY: the call writes at most `size` bytes, as `snprintf` does.
        formatted(|buffer, size| unsafe { sys::llama_model_desc(self.as_raw(), buffer, size) }).unwrap_or_default()
    }

    /// The largest relative L2 error that rounding can cause between a row and the same row computed in another batch.
    /// It is larger for low-precision weights, since their products round the activations too.
    pub(crate) fn tolerance(&self) -> f32 {
        // SAFETY: a getter on a live model.
        match unsafe { sys::llama_model_ftype(self.as_raw()) } & !sys::LLAMA_FTYPE_GUESSED {
            sys::LLAMA_FTYPE_ALL_F32 | sys::LLAMA_FTYPE_MOSTLY_F16 => 5e-3,
            sys::LLAMA_FTYPE_MOSTLY_BF16 => 4e-2,
            _ => 1.5e-1,
        }
    }

    /// The number of blocks.
    pub fn layers(&self) -> usize {
        self.size(sys::llama_model_n_layer)
    }

    /// The width of the residual stream.
    pub fn width(&self) -> usize {
        self.size(sys::llama_model_n_embd)
    }

    /// The longest sequence that the model was trained for.
    pub fn trained_context(&self) -> usize {
        self.size(sys::llama_model_n_ctx_train)
    }

    /// For an imported model with LongRoPE, the longest sequence that gets the short factors.
    pub(crate) fn short_context(&self) -> Option<usize> {
        self.0.short_context
    }

    /// The length in tokens of the sliding window, if any layer has one.
    pub fn window(&self) -> Option<usize> {
        Some(self.size(sys::llama_model_n_swa)).filter(|&window| window > 0)
    }

    /// The number of weights.
    pub fn parameters(&self) -> u64 {
        // SAFETY: a getter on a live model.
        unsafe { sys::llama_model_n_params(self.as_raw()) }
    }

    /// The number of layers on a GPU, where the output head counts as one.
    pub fn gpu_layers(&self) -> usize {
        self.0.gpu_layers
    }

    /// The GPUs that hold weights. Empty when the model is on the CPU.
    pub fn gpus(&self) -> Vec<Gpu> {
        self.devices().map(Gpu::of).collect()
    }

    /// Where the model runs: `CPU`, its GPUs, or both.
    pub fn device(&self) -> String {
        let cpu = (!self.is_offloaded()).then(|| "CPU".to_owned());
        Vec::from_iter(self.gpus().iter().map(Gpu::to_string).chain(cpu)).join(", ")
    }

    /// Whether every layer is on a GPU.
    pub(crate) fn is_offloaded(&self) -> bool {
        self.gpu_layers() > self.layers()
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = Device> {
        // SAFETY: the shim checks the index.
        let devices = (0..).map(|index| unsafe { shim::tl_model_device(self.as_raw(), index) });
        devices.take_while(|device| !device.is_null()).map(Device)
    }

    /// The tensors that the model computes in a session with the default precision, cache and kernels.
    /// The first call finds them with trial decodes.
    pub fn graph(&self) -> Result<&Graph, Error> {
        self.graph_for(Arithmetic::default_for(self))
    }

    /// Like [`graph`](Self::graph), for any settings. They change the tensors within attention.
    pub(crate) fn graph_for(&self, arithmetic: Arithmetic) -> Result<&Graph, Error> {
        let known = &self.0.graphs[arithmetic.attention(self) as usize];
        match known.get() {
            Some(graph) => Ok(graph),
            None => Graph::probe(self, arithmetic).map(|graph| known.get_or_init(|| graph)),
        }
    }

    /// Whether a session with this draft can keep rows through the last layer without computing their logits.
    /// A draft's second context reads outputs that only llama.cpp's own decode provides.
    pub(crate) fn can_narrow_head(&self, draft: Option<&Draft>) -> Result<bool, Error> {
        let graph = self.graph()?;
        Ok(graph.memory() != Memory::Bidirectional && graph.has_plain_head() && draft.and_then(Draft::helper).is_none())
    }

    /// The raw model, valid while any clone of `self` lives. Do not change or free it.
    pub fn as_raw(&self) -> *mut sys::llama_model {
        self.0.weights.0.as_ptr()
    }

    pub(super) fn adapters(&self) -> Adapters {
        self.0.adapters.clone()
    }

    pub(super) fn vectors(&self) -> &Vectors {
        &self.0.vectors
    }

    /// A tensor as the model's file has it.
    pub(super) fn stored_weight(&self, name: &str) -> Result<&StoredWeight, String> {
        self.0.stored.find(self.path(), name)
    }

    pub(super) fn has_mtp(&self) -> bool {
        self.0.has_mtp
    }

    pub(super) fn vocab(&self) -> &Vocab {
        &self.0.vocab
    }

    fn size(&self, getter: unsafe extern "C" fn(*const sys::llama_model) -> i32) -> usize {
        // SAFETY: a getter on a live model.
        unsafe { getter(self.as_raw()) }.max(0) as usize
    }
}

/// Clones are equal, and two loads of one file are not.
impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Model {}

impl std::hash::Hash for Model {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Model").field(&self.0.path).finish()
    }
}

/// # Safety
/// The model is live.
pub(super) unsafe fn metadata(model: *const sys::llama_model, key: &str) -> Option<String> {
    let key = CString::new(key).ok()?;
    // SAFETY: the call writes at most `size` bytes, as `snprintf` does.
    formatted(|buffer, size| unsafe { sys::llama_model_meta_val_str(model, key.as_ptr(), buffer, size) })
}

/// Reads a string from a function that works like `snprintf`, calling it once for the length and once for the text.
fn formatted(write: impl Fn(*mut std::ffi::c_char, usize) -> i32) -> Option<String> {
    let length = usize::try_from(write(ptr::null_mut(), 0)).ok()?;
    let mut buffer = vec![0u8; length + 1];
    write(buffer.as_mut_ptr().cast(), buffer.len());
    Some(String::from_utf8_lossy(&buffer[..length]).into_owned())
}
