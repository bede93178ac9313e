//! Which GELU a model was trained with. llama.cpp builds the tanh form for nearly all, and its GGUFs do not say.

use super::{Error, Model, sys};

/// The GGUF key in which the importer records the form that `config.json` names.
const KEY: &str = "tapline.gelu";

/// The architectures whose original checkpoints have the erf form, for a GGUF without [`KEY`].
const ERF_ARCHITECTURES: [&str; 9] = [
    "bert",
    "falcon",
    "gptneox",
    "jina-bert-v2",
    "jina-bert-v3",
    "modern-bert",
    "mpt",
    "nomic-bert-moe",
    "wavtokenizer-dec",
];

/// The two forms of GELU, which differ by up to 5e-4.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Gelu {
    Erf,
    Tanh,
}

impl Gelu {
    pub fn of(model: &Model) -> Result<Self, Error> {
        match model.metadata(KEY).as_deref() {
            Some("erf") => Ok(Self::Erf),
            None if ERF_ARCHITECTURES.contains(&model.architecture().as_str()) => Ok(Self::Erf),
            Some("tanh") | None => Ok(Self::Tanh),
            Some(other) => Err(Error::Load {
                path: model.path().to_owned(),
                cause: format!("its `{KEY}` is `{other}`, but must be `erf` or `tanh`"),
            }),
        }
    }

    /// If llama.cpp built `node` as GELU's tanh form, gives it this one. Every backend has both.
    pub fn apply(self, node: &mut sys::ggml_tensor) {
        let (tanh, erf) = match node.op {
            sys::GGML_OP_UNARY => (sys::GGML_UNARY_OP_GELU, sys::GGML_UNARY_OP_GELU_ERF),
            sys::GGML_OP_GLU => (sys::GGML_GLU_OP_GEGLU, sys::GGML_GLU_OP_GEGLU_ERF),
            _ => return,
        };
        if self == Self::Erf && node.op_params[0] == tanh as i32 {
            node.op_params[0] = erf as i32;
        }
    }
}
