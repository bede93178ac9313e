//! Resolves the keys that keep a part of a capture's rows: `heads`, `units` and `keys`.

use super::capture::{Resolver, indices};
use super::cursor::Cursor;
use super::problem::Problem;
use super::spec::{CaptureSpec, Indices, SelectorSpec, Shape};
use crate::engine::{Keys, Site};

/// The most values in a frame of patterns, which is 1 GiB of them.
const MOST_PATTERN_VALUES: usize = 1 << 28;

impl Resolver<'_> {
    pub fn narrow(&self, sites: Vec<Site>, spec: &CaptureSpec, at: &Cursor) -> Result<Vec<Site>, Problem> {
        let patterns = Vec::from_iter(sites.iter().filter(|site| site.keys().is_some()));
        at.forbid(&[("keys", spec.keys.is_some() && patterns.is_empty())], "without the point `attn_pattern`");
        at.forbid(&[("units", spec.units.is_some() && !patterns.is_empty())], "with `attn_pattern`; use `keys`");
        let keys = (!patterns.is_empty()).then(|| self.keys(spec, &at.key("keys"))).transpose()?;
        let narrowed = |site: Site| {
            let units = if keys.is_none() { &*spec.units } else { &None };
            let site = narrowed(site, (&spec.heads, units), at)?;
            match keys.clone().filter(|_| site.keys().is_some()) {
                Some(keys) => {
                    site.keyed_by(keys).ok_or_else(|| at.key("keys").problem("there must be at least one key"))
                }
                None => Ok(site),
            }
        };
        let sites = sites.into_iter().map(narrowed).collect::<Result<Vec<_>, _>>()?;
        match sites.iter().filter(|site| site.keys().is_some()).map(Site::width).sum::<usize>() {
            values if values > MOST_PATTERN_VALUES => Err(at
                .key("keys")
                .problem(format!("one token's patterns would have {values} values"))
                .help("choose fewer `layers`, `heads` or `keys`")),
            _ => Ok(sites),
        }
    }

    fn keys(&self, spec: &CaptureSpec, at: &Cursor) -> Result<Keys, Problem> {
        match &*spec.keys {
            &Some(Shape::Scalar(count)) if count > self.context => {
                Err(at.problem(format!("`keys` is {count}, but a sequence has at most {} tokens", self.context)))
            }
            &Some(Shape::Scalar(count)) => Ok(Keys::Positions(count)),
            Some(Shape::Map(named)) => Ok(Keys::Named(Vec::from_iter(named.iter().map(|(name, selectors)| {
                if selectors.items().iter().any(|it| matches!(it, SelectorSpec::Plugin(_))) {
                    at.key(name).refuse("a plugin cannot select keys");
                }
                (name.clone(), self.picks(selectors, &at.key(name)))
            })))),
            _ => (self.longest_sequence)().map(Keys::Positions).map_err(|why| {
                at.problem(format!("`attn_pattern` needs `keys`, because {why}")).help(
                    "give the number of positions, as in `keys: 64`, or name some tokens, as in `keys: {start: first}`",
                )
            }),
        }
    }
}

/// The heads and the units that are written.
pub type Parts<'a> = (&'a Option<Indices>, &'a Option<Indices>);

/// Keeps some of a site's heads or units.
pub fn narrowed(site: Site, (heads, units): Parts, at: &Cursor) -> Result<Site, Problem> {
    at.forbid(&[("units", units.is_some() && heads.is_some())], "with `heads`; choose one");
    let label = site.label.clone();
    if let Some(written) = heads {
        let (at, all) = (at.key("heads"), site.heads().map(<[usize]>::len));
        let all = all.ok_or_else(|| {
            at.problem(format!("{label} has no heads"))
                .help("attn_q, attn_k, attn_v, attn_pattern, attn_z and head_out have")
        })?;
        let heads = indices(written, "head", all, &format!("{label} has {all} heads"), &at);
        site.with_heads(heads).ok_or_else(|| at.problem("no head is left"))
    } else if let Some(written) = units {
        let (at, all) = (at.key("units"), site.width());
        let units = indices(written, "unit", all, &format!("{label} has {all} units"), &at);
        site.with_units(units).ok_or_else(|| at.problem("no unit is left"))
    } else {
        Ok(site)
    }
}
