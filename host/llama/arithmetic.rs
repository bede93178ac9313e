//! How a session computes: its precision, its cache's type and its kernels, and what those mean on each device.
//!
//! On an `f16` cache, ggml's flash attention sums values in `f16`: with CUDA and Vulkan always, and on the CPU for
//! passes of under 64 tokens, which includes every generated token. A thousand tokens into a prompt that puts
//! the CPU's rows 1% to 10% off. So the exact cache is `f32`, and with those GPUs flash attention is then off.
//!
//! The CPU's kernel is exact on an `f32` cache, but llama.cpp casts such a cache to `f16` first. We take the
//! casts out of the graph before it is computed, and let `shim/cpu/attention.cpp` take over where it can.
//! An encoder has no cache, and its casts become `f32` copies instead.
//!
//! GELU gets the form that the model was trained with, and on the CPU is computed in place of ggml's `f16` table.
//! That holds for `stock` kernels too, or they could not verify a run. Only `fast` with `stock` leaves GELU as it is.
//! For the same reason, `exact` with `stock` dequantises weights, and does not round the states to suit them.

use std::cell::RefCell;
use std::collections::HashMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::gelu::Gelu;
use super::yarn::Yarn;
use super::{Error, Model, Node, shim, sys};

/// How much rounding a session may trade for speed and memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// Products are summed in `f32`, and the cache is as wide as the device can make use of.
    #[default]
    Exact,
    /// The device may round states to 16 bits, or to 8 for quantised weights. The cache is `f16`.
    Fast,
}

/// The type in which the cache holds keys and values.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CacheType {
    /// Exact. On a GPU it turns flash attention off.
    #[default]
    F32,
    /// Half the memory, and faster on a GPU. Rows of long sequences can be several percent off.
    F16,
    /// About a quarter of the memory. It needs flash attention, and heads of a multiple of 32 values.
    Q8_0,
}

/// Whose code computes on the CPU.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kernels {
    /// tapline's own, wherever they are faster or more exact.
    #[default]
    Tapline,
    /// Only llama.cpp's, except that the exact precision still avoids its GELU table, and its rounding of states to 8 bits.
    Stock,
}

macro_rules! display_as_written {
    ($($name:ty),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_written!(Precision, CacheType);

/// The forms of attention, each of which has a graph of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    F32Flash,
    F32Plain,
    F16,
    Q8_0,
}

impl Attention {
    pub const COUNT: usize = Self::Q8_0 as usize + 1;
}

/// A session's precision, cache type and kernels, with defaults filled in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Arithmetic {
    pub precision: Precision,
    pub cache_type: CacheType,
    pub kernels: Kernels,
}

impl Arithmetic {
    pub fn new(
        model: &Model,
        precision: Option<Precision>,
        cache_type: Option<CacheType>,
        kernels: Option<Kernels>,
    ) -> Self {
        let (precision, kernels) = (precision.unwrap_or_default(), kernels.unwrap_or_default());
        // Metal rounds the operands of attention to 16 bits, whatever the cache holds.
        let is_all_metal = model.is_offloaded() && model.devices().all(|device| device.is_metal());
        let usual = if precision == Precision::Fast || is_all_metal { CacheType::F16 } else { CacheType::F32 };
        Self { precision, cache_type: cache_type.unwrap_or(usual), kernels }
    }

    pub fn default_for(model: &Model) -> Self {
        Self::new(model, None, None, None)
    }

    pub(super) fn attention(self, model: &Model) -> Attention {
        match self.cache_type {
            CacheType::F32 if self.kernels == Kernels::Tapline && model.devices().next().is_none() => {
                Attention::F32Flash
            }
            CacheType::F32 => Attention::F32Plain,
            CacheType::F16 => Attention::F16,
            CacheType::Q8_0 => Attention::Q8_0,
        }
    }

    pub(super) fn configure(self, model: &Model, params: &mut sys::llama_context_params) {
        let (cache, flash) = match self.attention(model) {
            Attention::F32Flash => (sys::GGML_TYPE_F32, sys::LLAMA_FLASH_ATTN_TYPE_AUTO),
            Attention::F32Plain => (sys::GGML_TYPE_F32, sys::LLAMA_FLASH_ATTN_TYPE_DISABLED),
            Attention::F16 => (sys::GGML_TYPE_F16, sys::LLAMA_FLASH_ATTN_TYPE_AUTO),
            Attention::Q8_0 => (sys::GGML_TYPE_Q8_0, sys::LLAMA_FLASH_ATTN_TYPE_ENABLED),
        };
        (params.type_k, params.type_v, params.flash_attn_type) = (cache, cache, flash);
    }
}

/// Sets how the nodes of one context's graphs are computed.
pub(super) struct NodeSetup {
    arithmetic: Arithmetic,
    gelu: Gelu,
    yarn: Yarn,
    /// The most tokens in a pass, or 0 if an encoder's keys and values are to be rounded to `f16`.
    exact_tokens: usize,
    /// The memory for an encoder's keys and values, by their name and width. All layers use it in turn.
    copies: RefCell<HashMap<(&'static str, usize), Vec<CacheLine>>>,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

impl NodeSetup {
    /// For passes of at most `tokens` tokens.
    pub fn new(model: &Model, arithmetic: Arithmetic, tokens: usize) -> Result<Self, Error> {
        let exact_tokens = if arithmetic.attention(model) == Attention::F32Flash { tokens } else { 0 };
        Ok(Self {
            arithmetic,
            gelu: Gelu::of(model)?,
            yarn: Yarn::of(model)?,
            exact_tokens,
            copies: RefCell::default(),
        })
    }

    /// A projector's GGUF names its GELU itself, and its attention stays as libmtmd builds it.
    #[cfg(feature = "media")]
    pub fn for_projector() -> Self {
        let arithmetic =
            Arithmetic { precision: Precision::Exact, cache_type: CacheType::F16, kernels: Kernels::Tapline };
        Self { arithmetic, gelu: Gelu::Tanh, yarn: Yarn::default(), exact_tokens: 0, copies: RefCell::default() }
    }

    /// Call it each time that ggml asks about a node.
    ///
    /// # Safety
    /// `node` belongs to an allocated graph whose inputs are set, and it is not being computed just now.
    /// Unless `self` is for a projector, the graph is not computed once `self` is gone.
    pub unsafe fn prepare(&self, node: *mut sys::ggml_tensor) {
        let Arithmetic { precision, kernels, .. } = self.arithmetic;
        // SAFETY: the caller's contract. The precision is a parameter, and is set only for operations that have it.
        unsafe {
            self.yarn.apply(&mut *node);
            if precision == Precision::Exact {
                // The CPU always sums in `f32`. CUDA and Vulkan would otherwise sum in `f16`.
                sys::ggml_prec_set_acc(node, sys::GGML_PREC_F32);
            }
            if kernels == Kernels::Tapline {
                self.gelu.apply(&mut *node);
                self.widen_cast(node);
                bypass_casts(node);
                shim::tl_choose_kernel(node, precision == Precision::Exact);
                if (*node).op != shim::tl_node_op(node) && (*node).flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 != 0 {
                    let kind = match shim::tl_node_op(node) {
                        sys::GGML_OP_MUL_MAT | sys::GGML_OP_MUL_MAT_ID => "product",
                        sys::GGML_OP_FLASH_ATTN_EXT => "attention",
                        _ => "GELU",
                    };
                    tracing::trace!("tapline's {kind} kernel computes `{}`", Node(&*node).name());
                }
            } else if precision == Precision::Exact {
                self.gelu.apply(&mut *node);
                shim::tl_avoid_rounding(node);
            }
        }
    }

    /// If `node` casts an encoder's keys or values to `f16`, makes it copy them as `f32` into memory of ours. Unlike a
    /// cache they cannot be read in place, since ggml reuses their memory as soon as the cast has run.
    ///
    /// # Safety
    /// As for [`prepare`](Self::prepare).
    unsafe fn widen_cast(&self, node: *mut sys::ggml_tensor) {
        // SAFETY: the caller's contract.
        let cast = Node(unsafe { &*node });
        let Some(source) = cast.source(0).filter(|_| cast.0.op == sys::GGML_OP_CPY && cast.0.src[1] == node) else {
            return;
        };
        let [size, tokens, heads, streams] = cast.shape();
        let is_for_attention = source.0.op == sys::GGML_OP_PERMUTE && cast.0.type_ == sys::GGML_TYPE_F16;
        let is_computed = cast.0.flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 != 0;
        if is_for_attention
            && is_computed
            && tokens <= self.exact_tokens
            && let Some(name) = ["Kcur", "Vcur"].into_iter().find(|name| source.name().starts_with(name))
        {
            let (width, mut copies) = (size * heads * streams, self.copies.borrow_mut());
            let lines = || vec![CacheLine([0.0; 16]); (width * self.exact_tokens).div_ceil(16)];
            let data = copies.entry((name, width)).or_insert_with(lines).as_mut_ptr();
            // SAFETY: the memory holds the whole tensor, and neither moves nor goes while `self` lives. Only the layer's
            // attention reads the cast, before the next layer's overwrites it.
            unsafe {
                ((*node).type_, (*node).data) = (sys::GGML_TYPE_F32, data.cast());
                (*node).nb = (*node).nb.map(|stride| 2 * stride);
            }
        }
    }
}

/// If `node` is flash attention over casts of an `f32` cache in host memory, makes it read the
/// cache itself, and the casts do nothing.
///
/// # Safety
/// `node` belongs to an allocated graph of llama.cpp's, which is not being computed just now.
unsafe fn bypass_casts(node: *mut sys::ggml_tensor) {
    // SAFETY: operands are null or live as long as the graph, and no other thread reads them.
    // The cache is no part of the graph's own buffer, so nothing overwrites it before `node` runs.
    // llama.cpp makes each cast for this one node, so no other misses its result.
    unsafe {
        if (*node).op != sys::GGML_OP_FLASH_ATTN_EXT {
            return;
        }
        let cached_source = |cast: *mut sys::ggml_tensor| {
            let source = cast.as_ref().filter(|cast| cast.op == sys::GGML_OP_CPY)?.src[0];
            let cache = source.as_ref()?.view_src.as_ref()?;
            let is_cache = Node(cache).name().starts_with("cache_") && cache.type_ == sys::GGML_TYPE_F32;
            (is_cache && !cache.buffer.is_null() && sys::ggml_backend_buffer_is_host(cache.buffer)).then_some(source)
        };
        let [_, keys, values, ..] = (*node).src;
        if let (Some(cached_keys), Some(cached_values)) = (cached_source(keys), cached_source(values)) {
            ((*node).src[1], (*node).src[2]) = (cached_keys, cached_values);
            ((*keys).op, (*values).op) = (sys::GGML_OP_NONE, sys::GGML_OP_NONE);
        }
    }
}
