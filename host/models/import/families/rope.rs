//! RoPE and its kinds of scaling, in llama.cpp's terms.

use std::f64::consts::TAU;

use serde_json::{Value as Json, json};

use super::{Config, ImportError, Layout, TensorSpec, Value, refuse, size};

/// llama.cpp pads a cache to a multiple of this many cells.
const CACHE_STEP: usize = 256;

/// The RoPE settings of a model, or of one type of its layers.
pub(super) struct Rope {
    /// The keys that Transformers 5 has under `rope_parameters`.
    pub settings: Config,
    pub kind: String,
    pub base: f64,
    /// The share of each head that is rotated.
    pub share: f64,
    context: usize,
}

impl Rope {
    /// Transformers 5 writes `rope_parameters`, in some families for each type of layer. Earlier versions write
    /// `rope_theta` and `rope_scaling`.
    pub fn read(config: &Config) -> Result<Self, ImportError> {
        let (scaling, parameters) = (&config.0["rope_scaling"], &config.0["rope_parameters"]);
        let section = [scaling, &parameters["full_attention"], parameters].into_iter().find(|it| !it.is_null());
        let mut settings = Config(section.cloned().unwrap_or(json!({})));
        let original = &config.0["original_max_position_embeddings"];
        if let Some(settings) = settings.0.as_object_mut().filter(|_| !original.is_null()) {
            settings.insert("original_max_position_embeddings".into(), original.clone());
        }
        Self::of(settings, config, config.number("rope_theta", Some(10_000.0))?)
    }

    /// The settings of the layers with a sliding window, in a family where they have their own.
    pub fn of_sliding_layers(config: &Config, base: f64) -> Result<Self, ImportError> {
        Self::of(Config(config.0["rope_parameters"]["sliding_attention"].clone()), config, base)
    }

    fn of(settings: Config, config: &Config, base: f64) -> Result<Self, ImportError> {
        if !settings.0.is_object() && !settings.0.is_null() {
            return refuse(format!("its RoPE settings are {}, and no mapping", settings.0));
        }
        let share = config.number("partial_rotary_factor", Some(1.0))?;
        Ok(Self {
            kind: settings.0["rope_type"].as_str().or(settings.0["type"].as_str()).unwrap_or("default").to_owned(),
            base: settings.number("rope_theta", Some(base))?,
            share: settings.number("partial_rotary_factor", Some(share))?,
            context: config.size("max_position_embeddings")?,
            settings,
        })
    }

    /// The number of a head's values that are rotated.
    pub fn dimensions(&self, head: usize) -> Result<usize, ImportError> {
        match (head as f64 * self.share) as usize {
            rotated if rotated > 0 && rotated <= head && rotated.is_multiple_of(2) => Ok(rotated),
            rotated => refuse(format!("RoPE cannot rotate {rotated} of a head's {head} values")),
        }
    }

    /// Adds the base and the scaling, which must be none or one of `kinds`. `others` are the keys that the caller has
    /// dealt with.
    pub fn add(&self, layout: &mut Layout, head: usize, kinds: &[&str], others: &[&str]) -> Result<(), ImportError> {
        layout.metadata.push(("rope.freq_base", Value::F32(self.base as f32)));
        let (rope, rotated) = (&self.settings, self.dimensions(head)?);
        let understood: &[&str] = match self.kind.as_str() {
            "default" => &[],
            kind if !kinds.contains(&kind) => {
                let kinds = Vec::from_iter(["default"].iter().chain(kinds).map(|it| format!("`{it}`"))).join(", ");
                return refuse(format!("its RoPE scaling is `{kind}`, and this family is imported with {kinds}"));
            }
            "linear" => {
                layout.metadata.push(("rope.scaling.type", Value::Text("linear".into())));
                layout.metadata.push(("rope.scaling.factor", Value::F32(rope.number("factor", None)? as f32)));
                &["factor"]
            }
            "llama3" => {
                layout
                    .tensors
                    .push(TensorSpec::computed("rope_freqs.weight", llama3_divisors(rope, self.base, rotated)?));
                &["factor", "low_freq_factor", "high_freq_factor"]
            }
            "yarn" => {
                self.add_yarn(layout, rotated)?;
                &["factor", "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"]
            }
            _ => {
                self.add_longrope(layout, rotated)?;
                &["factor", "attention_factor", "short_factor", "long_factor"]
            }
        };
        let always = ["rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"];
        let is_known = |key: &str| understood.iter().chain(&always).chain(others).any(|known| *known == key);
        match rope.0.as_object().into_iter().flatten().find(|(key, value)| !is_known(key) && !value.is_null()) {
            Some((key, _)) => refuse(format!("the RoPE setting `{key}` is not supported")),
            None => Ok(()),
        }
    }

    /// The context that the model had before it was extended, and the factor by which it was.
    fn extension(&self) -> Result<(usize, f64), ImportError> {
        let original = self.settings.size_or("original_max_position_embeddings", self.context)?;
        Ok((original, self.settings.number("factor", Some(self.context as f64 / original as f64))?))
    }

    fn add_yarn(&self, layout: &mut Layout, rotated: usize) -> Result<(), ImportError> {
        let (rope, (original, factor)) = (&self.settings, self.extension()?);
        if factor < 1.0 {
            return refuse(format!("its YaRN factor is {factor}, which is below 1"));
        }
        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.ln();
        let weight = |key: &str| rope.0[key].as_f64().filter(|&weight| weight != 0.0);
        let usual = weight("mscale").zip(weight("mscale_all_dim")).map(|(a, b)| magnitude(a) / magnitude(b));
        let wanted = rope.number("attention_factor", usual.or(Some(magnitude(1.0))))?;
        layout.metadata.extend([
            ("rope.scaling.type", Value::Text("yarn".into())),
            ("rope.scaling.factor", Value::F32(factor as f32)),
            ("rope.scaling.original_context_length", size(original)),
            // ggml multiplies by YaRN's usual magnitude in any case.
            ("rope.scaling.attn_factor", Value::F32((wanted / magnitude(1.0)) as f32)),
        ]);
        if rope.expect_all(r#"{"beta_fast": 32, "beta_slow": 1, "truncate": true}"#).is_err() {
            // llama.cpp knows only those values, so a session of ours sets the frequencies itself.
            let divisors = yarn_divisors(rope, self.base, rotated, original, factor)?;
            let text = Vec::from_iter(divisors.iter().map(f32::to_string)).join(" ");
            layout.other_metadata.push(("tapline.yarn_divisors", Value::Text(text)));
        }
        // Configurations often leave `max_position_embeddings` as it was before the scaling.
        let extended = (original as f64 * factor).min(f64::from(1 << 26)) as usize;
        let context = layout.metadata.iter_mut().filter(|(key, _)| *key == "context_length");
        context.for_each(|(_, context)| *context = size(self.context.max(extended)));
        Ok(())
    }

    /// Transformers takes the long factors for a sequence beyond the original context, and llama.cpp for a cache beyond it.
    /// `tapline.short_context` makes the engine keep its cache on the side of that line which `session.context` is on.
    fn add_longrope(&self, layout: &mut Layout, rotated: usize) -> Result<(), ImportError> {
        let (rope, (original, factor)) = (&self.settings, self.extension()?);
        let usual = (1.0 + factor.max(1.0).ln() / (original as f64).ln()).sqrt();
        layout.metadata.extend([
            ("rope.scaling.type", Value::Text("longrope".into())),
            ("rope.scaling.original_context_length", size(original.next_multiple_of(CACHE_STEP))),
            ("rope.scaling.attn_factor", Value::F32(rope.number("attention_factor", Some(usual))? as f32)),
        ]);
        layout.other_metadata.push(("tapline.short_context", size(original)));
        for (name, key) in [("rope_factors_short.weight", "short_factor"), ("rope_factors_long.weight", "long_factor")]
        {
            let numbers = rope.0[key].as_array().into_iter().flatten().map(Json::as_f64);
            let factors = Vec::from_iter(numbers.map(|number| number.unwrap_or(0.0) as f32));
            if factors.len() != rotated / 2 || !factors.iter().all(|&factor| factor > 0.0) {
                return refuse(format!("`{key}` is not a list of {} positive numbers", rotated / 2));
            }
            layout.tensors.push(TensorSpec::computed(name, factors));
        }
        Ok(())
    }
}

/// Returns the divisor of each RoPE frequency with YaRN. It is 1 for those that turn `beta_fast` times or more over the
/// original context, and `factor` for those that turn at most `beta_slow` times. Between, the frequencies are blended.
fn yarn_divisors(rope: &Config, base: f64, head: usize, original: usize, factor: f64) -> Result<Vec<f32>, ImportError> {
    rope.expect("truncate", &[json!(true), json!(false)])?;
    let pair_with = |turns: f64| head as f64 / 2.0 * (original as f64 / (turns * TAU)).log(base);
    let (mut first, mut last) =
        (pair_with(rope.number("beta_fast", Some(32.0))?), pair_with(rope.number("beta_slow", Some(1.0))?));
    if rope.flag("truncate", true) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(head as f64 - 1.0));
    if last < first || !first.is_finite() {
        return refuse("YaRN's `beta_fast` and `beta_slow` leave no range of frequencies to blend");
    }
    let divisor = |pair: usize| {
        let slow = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
        (1.0 / (1.0 - slow + slow / factor)) as f32
    };
    Ok((0..head / 2).map(divisor).collect())
}

/// Returns the divisor of each RoPE frequency in Llama 3: `factor` for slow rotations, 1 for fast ones, and a
/// blend for those that turn between `low` and `high` times over the original context.
fn llama3_divisors(rope: &Config, base: f64, head: usize) -> Result<Vec<f32>, ImportError> {
    let (factor, original) = (rope.number("factor", None)?, rope.number("original_max_position_embeddings", None)?);
    let (low, high) = (rope.number("low_freq_factor", None)?, rope.number("high_freq_factor", None)?);
    if high <= low {
        return refuse("`high_freq_factor` is not above `low_freq_factor`");
    }
    let divisor = |pair: usize| {
        let turns = original * base.powf(-2.0 * pair as f64 / head as f64) / TAU;
        let fast = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / (fast + (1.0 - fast) / factor)) as f32
    };
    Ok((0..head / 2).map(divisor).collect())
}
