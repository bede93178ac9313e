//! A folder that SAELens has saved, in version 6 or an earlier one.

use std::path::PathBuf;
use std::sync::Arc;

use safetensors::SafeTensors;
use serde_json::Value as Json;

use super::Trained;
use super::input::Input;
use super::tensors::Tensors;
use crate::engine::{Activation, Normalisation};
use crate::llama::Model;
use crate::pipeline::{Sources, vectors};

pub const FILES: [&str; 2] = ["cfg.json", "sae_weights.safetensors"];

/// All that version 6 saves for the architectures that are implemented. Earlier versions add their settings for training.
const SETTINGS: [&str; 11] = [
    "apply_b_dec_to_input",
    "architecture",
    "d_in",
    "d_sae",
    "device",
    "dtype",
    "k",
    "metadata",
    "normalize_activations",
    "rescale_acts_by_decoder_norm",
    "reshape_activations",
];

/// Releases that were trained on centred weights, and whose files do not say so.
const CENTRED: [&str; 3] = [
    "jbloom/GPT2-Small-SAEs-Reformatted",
    "jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8",
    "tommmcgrath/gpt2-small-mlp-out-saes",
];

struct Settings(Json);

pub fn read(name: &str, files: &[PathBuf], model: &Model) -> Result<Trained, String> {
    let json = crate::python_json::parse(Sources::default().read_text(&files[0])?.as_bytes());
    let settings = Settings(json.map_err(|error| format!("its cfg.json is no JSON: {error}"))?);
    settings.check()?;
    let (input, normalisation) = (settings.input()?, settings.normalisation()?);

    let bytes = std::fs::read(&files[1]).map_err(|error| format!("cannot read {}: {error}", files[1].display()))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| format!("its weights are damaged: {error}"))?;
    let arrays = file.iter().map(|(name, tensor)| Ok((name.to_owned(), vectors::array(&tensor)?)));
    let mut tensors = Tensors::new(arrays.collect::<Result<_, String>>()?)?;
    drop(bytes);
    for (key, size) in [("d_in", tensors.encoder.ncols()), ("d_sae", tensors.encoder.nrows())] {
        if !settings.0[key].is_null() && settings.0[key] != size {
            return Err(format!("its `{key}` is {}, but its weights have {size}", settings.0[key]));
        }
    }
    if tensors.has("scaling_factor") && tensors.of_features("scaling_factor")?.iter().any(|it| (it - 1.0).abs() > 1e-5)
    {
        return Err("its `scaling_factor` from fine-tuning is not implemented".into());
    }
    let features = settings.features(&mut tensors)?;
    let sae = tensors.into_sae(model, features, settings.flag("apply_b_dec_to_input", true)?, normalisation)?;
    Ok(Trained { sae: Arc::new(sae), input, was_centred: settings.was_centred(name)? })
}

impl Settings {
    fn check(&self) -> Result<(), String> {
        let keys = self.0.as_object().ok_or("its cfg.json holds no settings")?.keys();
        if let Some(key) = keys.filter(|_| self.0["metadata"].is_object()).find(|key| !SETTINGS.contains(&key.as_str()))
        {
            return Err(format!("its setting `{key}` is not implemented"));
        }
        self.one_of("reshape_activations", &["none", "hook_z"]).map(drop)
    }

    /// The first of these keys that is set, at the top or under `metadata`.
    fn get(&self, keys: &[&str]) -> &Json {
        let places = keys.iter().flat_map(|key| [&self.0[key], &self.0["metadata"][key]]);
        places.into_iter().find(|value| !value.is_null()).unwrap_or(&Json::Null)
    }

    fn flag(&self, key: &str, default: bool) -> Result<bool, String> {
        match &self.0[key] {
            Json::Null => Ok(default),
            value => value.as_bool().ok_or_else(|| format!("its `{key}` is {value}, and must be true or false")),
        }
    }

    /// The first word is the default.
    fn one_of(&self, key: &str, words: &[&'static str]) -> Result<&'static str, String> {
        let value = &self.0[key];
        let known = words.iter().copied().find(|word| value.is_null() || value == word);
        known.ok_or_else(|| format!("its `{key}` is {value}, and these are implemented: {}", words.join(", ")))
    }

    fn input(&self) -> Result<Option<Input>, String> {
        let head = self.get(&["hook_head_index", "hook_point_head_index"]).as_u64().map(|head| head as usize);
        match (self.get(&["hook_name", "hook_point"]), self.get(&["hook_layer", "hook_point_layer"])) {
            (Json::String(name), _) => Input::of_hook(name, head).map(Some),
            (Json::Null, Json::Null) => Ok(None),
            (name, _) => Err(format!("its `hook_name` is {name}, and must name the hook that it was trained on")),
        }
    }

    fn normalisation(&self) -> Result<Normalisation, String> {
        const KEY: &str = "normalize_activations";
        if self.0[KEY] == true || self.0[KEY] == "expected_average_only_in" {
            return Err(format!(
                "its `{KEY}` needs a factor that its files do not have. Load it with SAELens's `from_pretrained`, or call \
                 `fold_activation_norm_scaling_factor`, and save it again"
            ));
        }
        let words = ["none", "constant_norm_rescale", "layer_norm"];
        Ok(match if self.0[KEY] == false { "none" } else { self.one_of(KEY, &words)? } {
            "none" => Normalisation::None,
            "layer_norm" => Normalisation::LayerNorm,
            _ => Normalisation::ConstantNorm,
        })
    }

    /// The encoder's bias and its activation function.
    fn features(&self, tensors: &mut Tensors) -> Result<(Vec<f32>, Activation), String> {
        let architecture = self.one_of("architecture", &["standard", "jumprelu", "topk", "gated"])?;
        let function = if self.0["activation_fn_str"].is_null() { "activation_fn" } else { "activation_fn_str" };
        let is_top_k = self.one_of(function, &["relu", "topk"])? == "topk" || architecture == "topk";
        let mut bias = tensors.of_features(if architecture == "gated" { "b_gate" } else { "b_enc" })?;
        if self.flag("rescale_acts_by_decoder_norm", false)? {
            let rows = tensors.encoder.rows_mut().into_iter().zip(tensors.decoder.rows_mut());
            for ((mut encoder, mut decoder), bias) in rows.zip(&mut bias) {
                let norm = decoder.dot(&decoder).sqrt();
                encoder *= norm;
                decoder /= norm.max(f32::MIN_POSITIVE);
                *bias *= norm;
            }
        }
        let activation = match architecture {
            "standard" | "topk" if is_top_k => {
                let k = self.0["k"].as_u64().or(self.0["activation_fn_kwargs"]["k"].as_u64()).map(|k| k as usize);
                Activation::TopK(
                    k.filter(|k| (1..=bias.len()).contains(k)).ok_or("its `k` is no number of its features")?,
                )
            }
            _ if is_top_k => return Err(format!("a `{architecture}` SAE with TopK is not implemented")),
            _ if !self.0["k"].is_null() => return Err(format!("it has a `k`, but is a `{architecture}` SAE")),
            "jumprelu" => Activation::JumpRelu { thresholds: tensors.of_features("threshold")? },
            "gated" => Activation::Gated {
                factors: tensors.of_features("r_mag")?.into_iter().map(f32::exp).collect(),
                biases: tensors.of_features("b_mag")?,
            },
            _ => Activation::Relu,
        };
        Ok((bias, activation))
    }

    fn was_centred(&self, name: &str) -> Result<bool, String> {
        // Only the first versions write `hook_point`, and they always let TransformerLens process the weights.
        let is_known =
            CENTRED.iter().any(|release| name.contains(release) || name.contains(&release.replace('/', "--")))
                || self.0["hook_point"].is_string() && self.0["model_name"] == "gpt2-small";
        Self(self.get(&["model_from_pretrained_kwargs"]).clone()).flag("center_writing_weights", is_known)
    }
}
