//! Converts a LoRA adapter that PEFT saved to a GGUF in the cache.
//!
//! The adapter adds `scale * B @ A` to a matrix, so B's rows and A's columns are reordered as the matrix's are.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::config::{Config, read_json};
use super::error::{ImportError, refuse};
use super::families::{self, Recognised};
use super::layout::{Layout, Origin, Piece, TensorSpec};
use super::tensors::Shards;
use super::view::{Step, View};
use super::{CheckpointFiles, cached, formats, write};
use crate::llama::gguf::Value;
use crate::models::{Error, OnProgress, Weights, cache};

/// The file by which a PEFT folder is known.
pub const SETTINGS: &str = "adapter_config.json";

/// The settings that would change the arithmetic, with the only value that is implemented.
const FIXED: &str = r#"{"peft_type": "LORA", "bias": "none", "lora_bias": false, "use_dora": false, "use_qalora": false,
    "alpha_pattern": {}, "target_parameters": [], "layer_replication": null, "trainable_token_indices": null,
    "alora_invocation_tokens": null, "arrow_config": null, "use_bdlora": null}"#;

/// Returns the name of the model that an adapter was trained on, as its settings give it.
pub fn base_name(settings: &Path) -> Result<String, Error> {
    let name = read_json(settings)?["base_model_name_or_path"].as_str().map(str::to_owned);
    name.ok_or_else(|| Error::damaged(settings, "it has no `base_model_name_or_path`"))
}

/// Returns an adapter's GGUF, and converts it first unless the cache has it. `base` is its model's `config.json`.
pub fn cached_gguf(files: &mut dyn CheckpointFiles, base: &Path, progress: &OnProgress) -> Result<PathBuf, Error> {
    import(files, base, progress).map_err(|error| match error {
        ImportError::Failed(error) => error,
        ImportError::Unsupported(reason) => Error::Source(format!(
            "cannot import this adapter: {reason}\n\
             Merge it in Python with PEFT's `merge_and_unload()`, save the model, and use that folder as the model's source"
        )),
    })
}

fn import(files: &mut dyn CheckpointFiles, base: &Path, progress: &OnProgress) -> Result<PathBuf, ImportError> {
    let settings_path = files.require(SETTINGS)?;
    let settings = Config(read_json(&settings_path)?);
    settings.expect_all(FIXED)?;
    // The other ways to start an adapter, such as PiSSA's, change the model's own weights.
    let keep_the_model = [json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")];
    settings.expect("init_lora_weights", &keep_the_model)?;
    let model = families::recognise(&Config(read_json(base)?))?;

    let paths = formats::find(files, formats::ADAPTER)?;
    let fingerprint = cache::fingerprint(&[vec![settings_path, base.to_owned()], paths.clone()].concat())?;
    cached(&format!("lora-{fingerprint}"), |path| {
        let shards = Shards::open(&paths, |name| {
            model.layout.without_prefix(name.strip_prefix("base_model.model.").unwrap_or(name))
        })?;
        write(path, layout(model, &settings, &shards)?, Vec::new(), &shards, Weights::F32, progress)
    })
}

fn layout(model: Recognised, settings: &Config, shards: &Shards) -> Result<Layout, ImportError> {
    let mut layout = Layout {
        architecture: model.layout.architecture,
        other_metadata: vec![
            ("general.type", Value::Text("adapter".into())),
            ("adapter.type", Value::Text("lora".into())),
            // With 0, llama.cpp adds no scale of its own.
            ("adapter.lora.alpha", Value::F32(0.0)),
        ],
        // A classifier's head changes no hidden state.
        ignored_prefixes: vec!["score.", "classifier."],
        ..Layout::default()
    };
    if model.projector.is_none() {
        layout.ignored_prefixes.extend(model.layout.ignored_prefixes);
    }
    // llama.cpp applies an adapter to every matrix of a block, but not to all others.
    for matrix in model.layout.tensors.iter().filter(|it| it.name.starts_with("blk.") && it.shape.len() == 2) {
        layout.tensors.extend(factors(matrix, settings, shards)?);
    }
    shards.check(&layout).map_err(|error| match error {
        ImportError::Unsupported(reason) => {
            ImportError::Unsupported(format!("{reason}. Only LoRAs of this model's blocks' matrices are imported"))
        }
        failed => failed,
    })?;
    if layout.tensors.is_empty() { refuse("it adapts no matrix of the language model") } else { Ok(layout) }
}

/// Returns A and B for a matrix of the model, or nothing if the adapter leaves the matrix alone.
fn factors(matrix: &TensorSpec, settings: &Config, shards: &Shards) -> Result<Vec<TensorSpec>, ImportError> {
    let Origin::Checkpoint(ways) = &matrix.origin else { return Ok(Vec::new()) };
    let adapted = ways.iter().find_map(|pieces| {
        let [piece] = &pieces[..] else { return None };
        let module = piece.source.strip_suffix(".weight")?;
        let rank = *shards.shape(&format!("{module}.lora_A.weight"))?.first().filter(|&&rank| rank > 0)?;
        Some((piece, module, rank))
    });
    let Some((piece, module, rank)) = adapted else { return Ok(Vec::new()) };

    // PEFT stores A and B in the same way for GPT-2's transposed matrices as for any other.
    let (outputs, inputs, steps) = match piece.steps == [Step::Permute(vec![1, 0])] {
        true => (piece.shape[1], piece.shape[0], &[][..]),
        false => (piece.shape[0], piece.shape[1], &piece.steps[..]),
    };
    let mut a = Piece::new(&format!("{module}.lora_A.weight"), &[rank, inputs]);
    let mut b = Piece::new(&format!("{module}.lora_B.weight"), &[outputs, rank]);
    let axes = View::contiguous(&[outputs, inputs]).after(steps).axes;
    if axes.last() == Some(&(inputs, 1)) {
        b.steps = steps.into();
    } else if axes[0] == (outputs, inputs) {
        a.steps = steps.into();
    } else {
        return refuse(format!("it adapts `{module}`, whose rows and columns are both reordered"));
    }

    let divisor = if settings.flag("use_rslora", false) { (rank as f64).sqrt() } else { rank as f64 };
    let scale = (settings.number("lora_alpha", Some(8.0))? / divisor) as f32;
    let a = TensorSpec::joined(&format!("{}.lora_a", matrix.name), &[rank, matrix.shape[1]], vec![a]);
    let b = TensorSpec::joined(&format!("{}.lora_b", matrix.name), &[matrix.shape[0], rank], vec![b]);
    // All that is ever done to a matrix's values is to multiply them.
    Ok(vec![a, TensorSpec { map: matrix.map.clone(), ..b }.map(move |value| value * scale)])
}
