//! Steering: interventions on the rows of chosen tokens.

mod intervention;
mod steered;

use std::sync::Arc;

use sha2::{Digest, Sha256};

pub use self::intervention::SteerMode;
use self::intervention::{Action, direction, norm};
pub(super) use self::intervention::{Intervention, Target};
pub(crate) use self::intervention::{RowFunction, SteeredToken};
pub(super) use self::steered::{SiteRows, Steered};
use super::step_tap::SiteGroup;
use super::{Fault, Pick, Point, Selection, Site, Source};
use crate::prompt::{Prompt, Template};

/// A change to the rows of chosen tokens at some sites.
#[derive(Debug, Clone)]
pub struct Steering {
    pub(super) name: String,
    pub(super) picks: Vec<Pick>,
    pub(super) interventions: Arc<[Intervention]>,
    scale: Scale,
    /// The prompt that its vectors come from, with a group for each intervention's site.
    pub(super) source: Option<(Source, Arc<[SiteGroup]>)>,
    /// The hash is equal for steerings that do the same to a row.
    hash: u64,
}

/// How a steering uses its vectors.
#[derive(Debug, Clone)]
pub(crate) struct Operation {
    pub mode: SteerMode,
    pub scale: Scale,
    /// Whether each row is rescaled to the norm that it had.
    pub preserves_norm: bool,
}

#[derive(Debug, Clone)]
pub(crate) enum Scale {
    Fixed(f32),
    /// It renders each prompt's own.
    Template(Template),
}

impl Steering {
    /// Changes each site by its vector, at the union of the tokens that are picked and those of any
    /// selectors among the job's hooks. The error says what is wrong with a vector or the scale.
    pub fn new(
        name: &str,
        mode: SteerMode,
        scale: f32,
        vectors: Vec<(Site, Vec<f32>)>,
        picks: Vec<Pick>,
    ) -> Result<Self, String> {
        let vectors = vectors.into_iter().map(|(site, vector)| (site, Some(vector))).collect();
        Self::with(name, Operation { mode, scale: Scale::Fixed(scale), preserves_norm: false }, vectors, picks)
    }

    /// Like [`new`](Self::new). Sites without a vector need a [source](Self::taking_from).
    pub(crate) fn with(
        name: &str,
        Operation { mode, scale, preserves_norm }: Operation,
        vectors: Vec<(Site, Option<Vec<f32>>)>,
        picks: Vec<Pick>,
    ) -> Result<Self, String> {
        let fixed = if let Scale::Fixed(scale) = scale { scale } else { 1.0 };
        let mut hasher = Sha256::new_with_prefix([mode as u8 | u8::from(preserves_norm) << 7]);
        hasher.update(fixed.to_le_bytes());
        let mut interventions = Vec::new();
        for (site, vector) in vectors {
            Self::check_site(&site)?;
            let (label, norm) = (&site.label, vector.as_deref().map_or(1.0, norm));
            if let Some(length) = vector.as_ref().map(Vec::len).filter(|&length| length != site.width()) {
                return Err(format!("the vector has {length} values, but {label} has width {}", site.width()));
            } else if !norm.is_finite() || !fixed.is_finite() {
                return Err(format!("the scale or the vector for {label} is not finite"));
            } else if mode.takes_direction() && norm == 0.0 {
                let purpose = if mode == SteerMode::Ablate { " to remove" } else { "" };
                return Err(format!("the vector for {label} is zero, so it has no direction{purpose}"));
            }
            let vector = vector.map(|vector| if mode.takes_direction() { direction(&vector) } else { vector });
            site.hash_into(&mut hasher);
            hasher.update(bytemuck::cast_slice(vector.as_deref().unwrap_or_default()));
            let action = Action::Vector { mode, preserves_norm, vector };
            interventions.extend((!mode.is_off_at(fixed)).then(|| Intervention::new(site, action)));
        }
        let (name, interventions) = (name.to_owned(), interventions.into());
        Ok(Self { name, picks, interventions, scale, source: None, hash: short_hash(hasher) })
    }

    /// Gives each token, as its vector, the row of a token of another prompt.
    pub(crate) fn taking_from(self, source: Source) -> Self {
        let groups = self.interventions.iter().map(|it| SiteGroup::from([it.site.clone()])).collect();
        Self { source: Some((source, groups)), ..self }
    }

    /// Fails for a site whose rows cannot be changed.
    pub(crate) fn check_site(site: &Site) -> Result<(), String> {
        let instead = match site.label.point {
            Some(Point::HeadOut) => "; change the head's `attn_z`",
            Some(Point::AttnPattern) => "; change `attn_q` or `attn_k`",
            Some(Point::Router) => "; change `router_logits`",
            _ if site.readout().is_some() => "",
            _ => {
                let mut columns = site.view.columns(site.layout.width).unwrap_or_default();
                columns.sort_unstable();
                let has_twice = columns.windows(2).any(|pair| pair[0] == pair[1]);
                return if has_twice { Err("a head or a unit is listed twice".into()) } else { Ok(()) };
            }
        };
        Err(format!("{} can be captured, but not changed{instead}", site.label))
    }

    /// Lets a function change the picked tokens' rows at each site.
    pub(crate) fn calling(name: &str, function: &Arc<dyn RowFunction>, sites: Vec<Site>, picks: Vec<Pick>) -> Self {
        let action = || Action::Call { steering: name.to_owned(), function: function.clone() };
        let interventions = sites.into_iter().map(|site| Intervention::new(site, action())).collect();
        let hash = short_hash(Sha256::new_with_prefix(name));
        Self { name: name.to_owned(), picks, interventions, scale: Scale::Fixed(1.0), source: None, hash }
    }

    /// Whether it can make a difference to a site.
    pub(crate) fn reaches(&self, site: &Site) -> bool {
        self.interventions.is_empty()
            || self.interventions.iter().any(|intervention| intervention.site.depth <= site.depth)
    }

    /// Returns its name, and what it does in a few words.
    pub(crate) fn describe(&self) -> (&str, String) {
        let Some(first) = self.interventions.first() else { return (&self.name, "does nothing at scale 0".into()) };
        let norm = |intervention: &Intervention| match &intervention.action {
            Action::Vector { vector: Some(vector), .. } => norm(vector),
            _ => 0.0,
        };
        let scale = if let Scale::Fixed(scale) = self.scale { scale.to_string() } else { "each prompt's scale".into() };
        let (vector, direction) = match self.source {
            Some(_) => ("another prompt's row".to_owned(), "another prompt's row"),
            None => {
                let largest = self.interventions.iter().map(norm).fold(0.0, f64::max);
                (format!("a vector of norm up to {largest:.3}"), "a vector")
            }
        };
        let what = match first.action {
            Action::Vector { mode, .. } => match mode {
                SteerMode::Add => format!("adds {scale} times {vector}"),
                SteerMode::Ablate => format!("removes {scale} times the projection on {direction}"),
                SteerMode::Zero => "puts zeros".into(),
                SteerMode::Set => format!("puts {scale} times {vector}"),
                SteerMode::Clamp => format!("clamps the projection on {direction} to {scale}"),
                SteerMode::Cap => format!("caps the projection on {direction} at {scale}"),
            },
            Action::Call { .. } => "calls a function".into(),
        };
        let layers = Vec::from_iter(self.interventions.iter().filter_map(|intervention| intervention.site.label.layer));
        let place = match first.site.label.point {
            _ if layers.is_empty() => first.site.label.to_string(),
            None | Some(Point::ResidPost) => format!("the layers {layers:?}"),
            Some(point) => format!("{point} of the layers {layers:?}"),
        };
        (&self.name, format!("{what} at {place}"))
    }

    /// Applies it to some of a prompt's tokens, whose positions are in order. Returns None if its scale turns it off.
    pub(super) fn at(&self, order: usize, prompt: &Prompt, selection: Selection) -> Result<Option<Steered>, Fault> {
        let (scale, hash) = match (self.interventions.first().map(|it| &it.action), &self.scale) {
            (None, _) => return Ok(None),
            // A function may treat each prompt differently, so no two prompts can share the rows that it changes.
            (Some(Action::Call { .. }), _) => (1.0, mix(self.hash, prompt.record.number)),
            (_, &Scale::Fixed(scale)) => (scale, self.hash),
            (Some(Action::Vector { mode, .. }), Scale::Template(template)) => {
                let text = template.render(&prompt.record.columns)?;
                match text.trim().parse::<f32>().ok().filter(|scale| scale.is_finite()) {
                    Some(scale) if mode.is_off_at(scale) => return Ok(None),
                    Some(scale) => (scale, mix(self.hash, u64::from(scale.to_bits()) + 1)),
                    None => return Err(Fault::Prompt(format!("`scale` is {text:?}, which is no finite number"))),
                }
            }
        };
        Ok(Some(Steered {
            interventions: self.interventions.clone(),
            order,
            hash: Some(hash),
            positions: selection.positions.into(),
            generated: selection.generated,
            scale,
            source: None,
            vectors: Vec::new(),
        }))
    }
}

pub(super) fn short_hash(hasher: Sha256) -> u64 {
    bytemuck::pod_read_unaligned(&hasher.finalize()[..8])
}

/// Folds a hash into another, so that their order counts.
pub(super) fn mix(hash: u64, next: u64) -> u64 {
    (hash.rotate_left(23) ^ next).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}
