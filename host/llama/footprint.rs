//! Estimates a session's memory before it is created, and sets the budget that it must fit.
//!
//! The rates come from the two trial contexts that also find a model's graph, so they hold for any architecture.

use indicatif::HumanBytes;

use super::context::Sizes;
use super::transfer::STAGING_BYTES;
use super::{Drafter, Error, Memory, Model, Node, Op, Precision, Session, SessionOptions, cpu, shim, sys};

const FLOAT: u64 = size_of::<f32>() as u64;
/// The bytes of llama.cpp's bookkeeping for each cache cell: its position and its sequences.
const CELL_RECORD: u64 = 128;
/// The bytes of a context's graph metadata and of ggml's own scratch memory.
const FIXED: u64 = 8 << 20;
/// A session of up to this size is made without a look at the free memory.
const SURELY_FREE: u64 = 256 << 20;
/// Up to this many rows, CUDA multiplies 16-bit weights as they are.
const CUDA_SMALL_BATCH: usize = 16;

/// The buffer sizes of a trial context, and the sizes of the tensors in its pass.
#[derive(Debug, Clone, Default)]
pub(super) struct TrialMemory {
    cells: u64,
    tokens: u64,
    cache: u64,
    window: u64,
    compute: u64,
    /// The most heads whose scores attention holds for every token and cell. 0 with flash attention.
    heads: u64,
    /// For one cell, the bytes of the 16-bit keys and values that flash attention may convert a layer's cache to.
    converted: u64,
    /// The values in the largest 16-bit matrix of a block, and of the output head.
    half_matrices: [u64; 2],
    /// The bytes of the largest matrix on the host.
    host_matrix: u64,
}

impl TrialMemory {
    pub fn new(sizes: Sizes, buffers: shim::tl_buffers) -> Self {
        let [cells, tokens, cache, window, compute] =
            [sizes.cache, sizes.ubatch, buffers.cache, buffers.window, buffers.compute].map(|it| it as u64);
        Self { cells, tokens, cache, window, compute, ..Self::default() }
    }

    pub fn note(&mut self, node: Node<'_>, is_in_head: bool) {
        let shape = |operand| node.source(operand).map_or([0; 4], |source| source.shape().map(|extent| extent as u64));
        match (node.op().0, node.source(0)) {
            (sys::GGML_OP_SOFT_MAX, _) if node.source(1).is_some() => self.heads = self.heads.max(shape(0)[2]),
            (sys::GGML_OP_FLASH_ATTN_EXT, _) => {
                let values: u64 = [shape(1), shape(2)].iter().map(|[width, _, heads, _]| width * heads).sum();
                self.converted = self.converted.max(2 * values);
            }
            (sys::GGML_OP_MUL_MAT | sys::GGML_OP_MUL_MAT_ID, Some(weights)) if weights.op() == Op::NONE => {
                if [sys::GGML_TYPE_F16, sys::GGML_TYPE_BF16].contains(&weights.0.type_) {
                    let largest = &mut self.half_matrices[usize::from(is_in_head)];
                    *largest = (shape(0)[0] * shape(0)[1]).max(*largest);
                }
                // SAFETY: a getter on a live tensor.
                let bytes = unsafe { sys::ggml_nbytes(weights.0) } as u64;
                self.host_matrix = self.host_matrix.max(if weights.is_on_host() { bytes } else { 0 });
            }
            _ => {}
        }
    }
}

/// The bytes that a model needs for each cell, sequence and token, with one form of attention.
#[derive(Debug)]
pub(super) struct Footprint {
    /// A cell of the cache in all layers, and the part of that in layers with a sliding window.
    cell: u64,
    window_cell: u64,
    /// A sequence's recurrent state.
    state: u64,
    /// The buffers for one token of a pass.
    token: u64,
    long: TrialMemory,
}

impl Footprint {
    pub fn new(short: &TrialMemory, long: &TrialMemory) -> Self {
        let cell = long.cache.saturating_sub(short.cache).div_ceil(long.cells - short.cells);
        Self {
            cell,
            window_cell: (long.window / long.cells).min(cell),
            state: short.cache.saturating_sub(cell * short.cells),
            // A quarter more, for the gaps between tensors and for ggml's copies of operands in other types.
            token: (long.compute + long.compute / 4).div_ceil(long.tokens),
            long: long.clone(),
        }
    }

    /// Whether some layers can do with a cache of their sliding window.
    pub fn slides(&self) -> bool {
        self.window_cell > 0
    }

    /// Whether the model keeps anything of earlier passes.
    pub fn has_cache(&self) -> bool {
        self.cell + self.state > 0
    }

    fn cache(&self, model: &Model, sizes: Sizes) -> u64 {
        let window = model.window().filter(|_| sizes.slides).map(|it| it * sizes.sequences + sizes.ubatch);
        let window_cells = window.map_or(sizes.cache, |cells| cells.next_multiple_of(256).min(sizes.cache));
        (self.cell - self.window_cell + CELL_RECORD) * sizes.cache as u64
            + self.window_cell * window_cells as u64
            + self.state * (sizes.sequences * (1 + sizes.rollback)) as u64
    }

    /// The bytes of everything but the cache.
    fn buffers(&self, model: &Model, sizes: Sizes, computes_logits: bool) -> u64 {
        let (cells, tokens, gpus) = (sizes.cache as u64, sizes.ubatch as u64, model.devices().count() as u64);
        // Each device has a mask of every token and cell, and a second one for sliding windows.
        let masks = (1 + gpus) * (1 + u64::from(model.window().is_some()));
        // Without a cache, a layer's keys and values are also copied as `f32`.
        let converted = self.long.converted * if self.has_cache() { 1 } else { 3 };
        let attention = cells * (tokens * (masks + self.long.heads * gpus.max(1)) * FLOAT + converted);
        // Logits are in the graph, in llama.cpp's output, and in the session's own copy.
        // A bidirectional model gives none, and without a cache llama.cpp only has room for a row of each sequence.
        let copies = if model.graph().is_ok_and(|graph| graph.memory() == Memory::Bidirectional) { 1 } else { 2 };
        let kept = if self.has_cache() { sizes.kept } else { 0 };
        let rows =
            kept.max(sizes.sequences) * copies + sizes.sequences * (1 + sizes.rollback) * usize::from(computes_logits);
        // For a large batch, weights that are on the host are copied to a GPU, one while another is in use.
        let borrowed = if gpus > 0 { 2 * self.long.host_matrix } else { 0 };
        let staging = if model.devices().any(|device| device.is_cuda()) { STAGING_BYTES as u64 } else { 0 };
        FIXED
            + self.token * tokens
            + attention
            + (rows * model.vocab_size()) as u64 * FLOAT
            + borrowed
            + staging
            + gpus * self.cuda_scratch(model, sizes, computes_logits)
    }

    /// To sum in `f32`, CUDA copies a 16-bit matrix to `f32` during a pass, and aborts if it has no memory for that.
    fn cuda_scratch(&self, model: &Model, sizes: Sizes, computes_logits: bool) -> u64 {
        let converts = sizes.arithmetic.precision == Precision::Exact && model.devices().any(|it| it.is_cuda());
        let rows = [sizes.ubatch, if computes_logits { sizes.kept } else { 0 }];
        let copied = self.long.half_matrices.into_iter().zip(rows).filter(|&(_, rows)| rows > CUDA_SMALL_BATCH);
        if converts { copied.map(|(values, _)| values * FLOAT).sum() } else { 0 }
    }
}

impl SessionOptions {
    /// An upper estimate of the bytes that such a session takes on all devices, beyond the weights.
    pub(crate) fn planned_bytes(&self, model: &Model, computes_logits: bool) -> Result<u64, Error> {
        let (_, sizes) = self.resolve(model)?;
        let own = model.graph_for(sizes.arithmetic)?.footprint();
        let drafting = match self.draft.as_ref().map(|draft| (&draft.drafter, draft.draft_sizes(sizes))) {
            None | Some((Drafter::Ngram, _)) => 0,
            Some((Drafter::Model(helper), sizes)) => {
                let footprint = helper.graph_for(sizes.arithmetic)?.footprint();
                footprint.cache(helper, sizes) + footprint.buffers(helper, sizes, true)
            }
            // A head cannot be measured without its model. It has a few of that model's blocks at most.
            Some((Drafter::Mtp(_), sizes)) => {
                own.cache(model, sizes) * 4 / model.layers().max(4) as u64 + own.buffers(model, sizes, true)
            }
        };
        Ok(own.cache(model, sizes) + own.buffers(model, sizes, computes_logits) + drafting)
    }
}

impl Session {
    /// The bytes of the caches and graph buffers that llama.cpp has allocated for it so far.
    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.contexts().map(|context| context.buffers()).map(|it| (it.cache + it.compute) as u64).sum()
    }

    /// Fails unless each CUDA card still has the memory free that its passes will ask for.
    pub(crate) fn check_scratch(&self, computes_logits: bool) -> Result<(), Error> {
        let footprint = self.graph()?.footprint();
        // A product also copies its operands and its result, which the buffers of a pass bound.
        let operands = footprint.token * self.sizes.ubatch as u64;
        let needed = operands + footprint.cuda_scratch(self.model(), self.sizes, computes_logits);
        match self.model().devices().all(|device| !device.is_cuda() || device.memory().free >= needed) {
            true => Ok(()),
            false => Err(Error::Session("the GPU has no memory left for its products".into())),
        }
    }
}

/// The bytes that a session may take beyond the weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Budget {
    /// The limit that a session's sizes are normally fitted under.
    pub cap: u64,
    /// The hard limit, for a prompt that cannot be decoded within `cap`.
    pub most: u64,
}

impl Model {
    /// Fails if the host lacks its share of a session of so many bytes. Linux would grant the memory, and kill the
    /// process once it is used.
    pub(crate) fn check_host_memory(&self, bytes: u64) -> Result<(), Error> {
        let on_host = bytes / (self.layers() as u64 + 1) * (self.layers() + 1 - self.gpu_layers()) as u64;
        match (cfg!(target_os = "linux") && on_host > SURELY_FREE).then(cpu::available_memory) {
            Some(free) if free < on_host => Err(Error::Session(format!("the host has {} free", HumanBytes(free)))),
            _ => Ok(()),
        }
    }

    /// A budget from the devices' total memory. What happens to be free would make one pipeline's batches, and
    /// so its last bits, differ from run to run.
    pub(crate) fn default_budget(&self) -> Budget {
        // SAFETY: a getter on a live model.
        let weights_on = |gpu| unsafe { shim::tl_model_bytes(self.as_raw(), gpu) } as u64;
        let host = cpu::total_memory();
        let totals = Vec::from_iter(self.devices().map(|device| (device, device.memory().total)));
        let (cap, most) = if totals.is_empty() || totals.iter().any(|&(_, total)| total == 0) {
            // Mapped weights can be larger than the memory, and are then paged.
            ((host.saturating_sub(weights_on(std::ptr::null_mut())) / 2).max(host / 8), host)
        } else {
            let left: u64 = totals.iter().map(|&(device, total)| total.saturating_sub(weights_on(device.0))).sum();
            (left / 4 * 3, left.saturating_add(if self.is_offloaded() { 0 } else { host }))
        };
        Budget { cap: cap >> 20 << 20, most }
    }
}
