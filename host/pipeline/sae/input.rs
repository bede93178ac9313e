//! The rows that an SAE says it was trained on.

use crate::engine::{Point, Site};

/// TransformerLens's hooks within a block, with the points that have the same rows.
const HOOKS: [(&str, Point); 14] = [
    ("hook_resid_pre", Point::ResidPre),
    ("hook_in", Point::ResidPre),
    ("hook_resid_mid", Point::ResidMid),
    ("hook_resid_post", Point::ResidPost),
    ("hook_out", Point::ResidPost),
    ("hook_attn_out", Point::AttnOut),
    ("hook_mlp_out", Point::MlpOut),
    ("mlp.hook_post", Point::MlpAct),
    ("attn.hook_z", Point::AttnZ),
    ("attn.hook_rot_q", Point::AttnQ),
    ("attn.hook_rot_k", Point::AttnK),
    ("attn.hook_v", Point::AttnV),
    ("attn.hook_result", Point::HeadOut),
    ("attn.hook_pattern", Point::AttnPattern),
];

pub struct Input {
    pub point: Point,
    pub layer: usize,
    pub head: Option<usize>,
}

impl Input {
    pub fn new(point: Point, layer: usize) -> Self {
        Self { point, layer, head: None }
    }

    /// Reads a hook's name, or that of a block in Transformers, whose output is meant.
    pub fn of_hook(name: &str, head: Option<usize>) -> Result<Self, String> {
        let of_block = || {
            let (layer, hook) = name.strip_prefix("blocks.")?.split_once('.')?;
            Some((HOOKS.iter().find(|(known, _)| *known == hook)?.1, layer.parse().ok()?))
        };
        let of_module = || {
            let (list, layer) = name.rsplit_once('.')?;
            (list.ends_with("layers") || list.ends_with(".h")).then_some((Point::ResidPost, layer.parse().ok()?))
        };
        let (point, layer) = of_block().or_else(of_module).ok_or_else(|| {
            format!("it was trained on `{name}`, which is none of tapline's points. If you know that a `tensor` has those rows, remove the hook's name and layer from a copy of cfg.json")
        })?;
        Ok(Self { point, layer, head })
    }

    /// Fails unless a site has these rows.
    pub fn check(&self, site: &Site) -> Result<(), String> {
        // One block's output is the next one's input.
        let place = |point: Point, layer: usize| match point {
            Point::Embed => (Point::ResidPre, 0),
            Point::ResidPost => (Point::ResidPre, layer.saturating_add(1)),
            _ => (point, layer),
        };
        let found = site.label.point.map(|point| place(point, site.label.layer.unwrap_or_default()));
        let has_heads = site.heads().is_none_or(|heads| match self.head {
            Some(head) => heads == [head],
            None => heads.iter().copied().eq(0..heads.len()),
        });
        if found == Some(place(self.point, self.layer)) && has_heads && site.units().is_none() {
            return Ok(());
        }
        let part = self.head.map_or("whole rows".to_owned(), |head| format!("head {head}"));
        let some = if has_heads && site.units().is_none() { "" } else { "another part of " };
        Err(format!(
            "the SAE is for {part} of {} at layer {}, and the capture has {some}{}",
            self.point, self.layer, site.label
        ))
    }
}
