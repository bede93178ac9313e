//! LoRA adapters, and llama.cpp's control-vector files.

use std::ffi::c_void;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::gguf::{self, Storage, TensorInfo, Value};
use super::{Error, backend, shim, sys};

/// A LoRA adapter's GGUF, and how strongly it applies.
#[derive(Debug, Clone)]
pub struct Lora<Name = PathBuf> {
    /// The adapter's file.
    pub source: Name,
    /// Multiplies the adapter's effect. 1 applies it as trained.
    pub scale: f32,
}

impl<Name: PartialEq> PartialEq for Lora<Name> {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source && self.scale.to_bits() == other.scale.to_bits()
    }
}

impl<Name: Eq> Eq for Lora<Name> {}

impl<Name: std::hash::Hash> std::hash::Hash for Lora<Name> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (&self.source, self.scale.to_bits()).hash(state);
    }
}

/// A model's loaded adapters. llama.cpp frees them with the model.
#[derive(Clone, Default)]
pub(super) struct Adapters {
    raw: Vec<*mut sys::llama_adapter_lora>,
    scales: Vec<f32>,
    paths: Vec<String>,
}

// SAFETY: llama.cpp only reads a loaded adapter.
unsafe impl Send for Adapters {}
// SAFETY: as above.
unsafe impl Sync for Adapters {}

impl Adapters {
    /// # Safety
    /// The model is live, and nothing else uses it yet.
    pub unsafe fn load(model: *mut sys::llama_model, wanted: &[Lora]) -> Result<Self, Error> {
        let mut adapters = Self::default();
        for Lora { source, scale } in wanted {
            let failed = |cause: String| Error::Lora { path: source.clone(), cause };
            let path = backend::c_path(source).map_err(failed)?;
            // SAFETY: the caller's contract.
            let raw = unsafe { shim::tl_lora_load(model, path.as_ptr()) };
            if raw.is_null() {
                return Err(failed(backend::take_error()));
            }
            // SAFETY: a getter on a live adapter.
            if unsafe { sys::llama_adapter_get_alora_n_invocation_tokens(raw) } > 0 {
                return Err(failed("it is an activated LoRA, which must not apply to every token".into()));
            }
            adapters.raw.push(raw);
            adapters.scales.push(*scale);
            adapters.paths.push(source.display().to_string());
        }
        Ok(adapters)
    }

    /// What each adapter adds to one of the model's matrices.
    pub fn factors(&self, weights: &sys::ggml_tensor) -> Vec<shim::tl_low_rank> {
        // SAFETY: a lookup by name in a live adapter.
        let of = |(&raw, &scale): (&_, &f32)| unsafe { shim::tl_lora_factors(raw, scale, weights) };
        self.raw.iter().zip(&self.scales).map(of).filter(|factors| !factors.a.is_null()).collect()
    }

    /// # Safety
    /// The context is live, and of the adapters' model.
    pub unsafe fn apply(mut self, context: *mut sys::llama_context) -> Result<(), Error> {
        // SAFETY: the caller's contract. The lists are equally long, and llama.cpp copies them.
        let is_applied = self.raw.is_empty()
            || unsafe { shim::tl_lora_apply(context, self.raw.as_mut_ptr(), self.raw.len(), self.scales.as_mut_ptr()) };
        let cause = || {
            format!(
                "llama.cpp cannot apply it to this model, as with an adapter of tied embeddings: {}",
                backend::take_error()
            )
        };
        if is_applied { Ok(()) } else { Err(Error::Lora { path: self.paths.join(", ").into(), cause: cause() }) }
    }
}

/// Steering vectors for the outputs of blocks, each with its layer.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ControlVector(pub Vec<(usize, Vec<f32>)>);

impl ControlVector {
    /// Reads a GGUF file with llama.cpp's own loader. The error says what is wrong with it.
    pub fn read(path: &Path) -> Result<Self, String> {
        unsafe extern "C" fn take(user: *mut c_void, layer: usize, values: *const f32, width: usize) {
            // SAFETY: `user` is the list below, and the shim passes `width` values.
            unsafe {
                (*user.cast::<ControlVector>()).0.push((layer, std::slice::from_raw_parts(values, width).to_vec()))
            }
        }
        backend::enter();
        let (path, mut read) = (backend::c_path(path)?, Self::default());
        // SAFETY: the path and the list outlive the call.
        match unsafe { shim::tl_control_vector(path.as_ptr(), (&raw mut read).cast(), Some(take)) } {
            true => Ok(read),
            false => Err(backend::take_error()),
        }
    }

    /// Writes it as GGUF, for a model of this architecture. The format has no place for layer 0, which is left out.
    pub fn write(&self, out: &mut impl Write, architecture: &str) -> io::Result<()> {
        self.write_with(out, architecture, None)
    }

    /// Like [`write`](Self::write), with one more metadata key and its text.
    pub(crate) fn write_with(
        &self,
        out: &mut impl Write,
        architecture: &str,
        note: Option<(&str, String)>,
    ) -> io::Result<()> {
        let vectors = Vec::from_iter(self.0.iter().filter(|(layer, _)| *layer > 0));
        let tensors = Vec::from_iter(vectors.iter().map(|(layer, values)| TensorInfo {
            name: format!("direction.{layer}"),
            shape: vec![values.len()],
            storage: Storage::F32,
        }));
        let mut metadata = vec![
            ("general.architecture".into(), Value::Text("controlvector".into())),
            ("controlvector.model_hint".into(), Value::Text(architecture.into())),
            ("controlvector.layer_count".into(), Value::I32(vectors.len() as i32)),
        ];
        metadata.extend(note.map(|(key, text)| (key.into(), Value::Text(text))));
        gguf::write::<Box<dyn std::error::Error + Send + Sync>>(out, &metadata, &tensors, |index| {
            Ok(vectors[index].1.clone())
        })
        .map_err(io::Error::other)
    }
}
