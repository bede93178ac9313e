//! Which layers have a sliding window.

use super::{Config, ImportError, Layout, Value, refuse, size};

/// The layers that slide if `layer_types` does not list them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sliding {
    None,
    /// All, if there is a `sliding_window`.
    All,
    /// With `use_sliding_window`, those from `max_window_layers` on.
    Qwen,
    /// All but the last of each so many. Only in such families can llama.cpp mix both types of layer.
    AllButEvery(usize),
}

impl Sliding {
    pub fn add(self, config: &Config, layers: usize, layout: &mut Layout) -> Result<(), ImportError> {
        let is_off = self == Self::Qwen && !config.flag("use_sliding_window", false);
        if self == Self::None || is_off || config.0["sliding_window"].is_null() && !matches!(self, Self::AllButEvery(_))
        {
            return Ok(());
        }
        let (window, slides) = (config.size("sliding_window")?, self.layers(config, layers)?);
        match (self, slides.contains(&true), slides.contains(&false)) {
            (Self::AllButEvery(_), false, _) => return refuse("none of its layers has a sliding window"),
            (Self::AllButEvery(_), ..) => layout.metadata.extend([
                ("attention.sliding_window", size(window)),
                ("attention.sliding_window_pattern", Value::Bools(slides)),
            ]),
            (_, false, _) => {}
            _ if layout
                .metadata
                .iter()
                .any(|it| matches!(it, ("context_length", Value::U32(most)) if *most as usize <= window)) => {}
            (_, true, false) => layout.other_metadata.push(("tapline.sliding_window", size(window))),
            (_, true, true) => return refuse("only some of its layers have a sliding window"),
        }
        Ok(())
    }

    /// Whether each layer slides.
    pub fn layers(self, config: &Config, layers: usize) -> Result<Vec<bool>, ImportError> {
        let Some(types) = config.0["layer_types"].as_array() else {
            let first = if self == Self::Qwen { config.0["max_window_layers"].as_u64().unwrap_or(0) } else { 0 };
            let period = match self {
                Self::AllButEvery(period) => period,
                _ => usize::MAX,
            };
            return Ok((0..layers).map(|layer| layer as u64 >= first && (layer + 1) % period != 0).collect());
        };
        if types.len() != layers || types.iter().any(|it| it != "sliding_attention" && it != "full_attention") {
            return refuse(format!(
                "`layer_types` is not `sliding_attention` or `full_attention` for each of {layers} layers"
            ));
        }
        Ok(types.iter().map(|it| it == "sliding_attention").collect())
    }
}
