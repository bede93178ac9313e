//! Resolves a capture's `readout` against a model.

use std::sync::Arc;

use super::capture::{Resolver, indices};
use super::cursor::Cursor;
use super::problem::Problem;
use super::sae::Trained;
use super::spec::{ReadoutSpec, SaeSpec, TokenSpec};
use super::vectors::Vectors;
use crate::engine::{Kept, NamedToken, Point, Readout, Site, one_token};
use crate::prompt::{Columns, Template};

impl Resolver<'_> {
    /// Gives each of a capture's sites its read-out. There is at least one.
    pub fn read_out(
        &self,
        name: &str,
        sites: Vec<Site>,
        spec: &ReadoutSpec,
        at: &Cursor,
    ) -> Result<Vec<Site>, Problem> {
        let is_normed = |site: &Site| {
            site.label.point == Some(Point::FinalNorm) || site.label.tensor.as_deref() == Some("result_norm")
        };
        let (at, readout) = match spec {
            ReadoutSpec::Logits(logits) => {
                let at = at.key("logits");
                at.forbid(&[("top", logits.top.is_some() && logits.of.is_some())], "with `of`; choose one");
                let named = logits.of.as_ref().map(|of| self.tokens(of.as_slice(), &at.key("of"))).transpose()?;
                let kept = named.map(Kept::Tokens).or(logits.top.map(Kept::Top)).unwrap_or(Kept::All);
                self.check_residual(&sites, &at)?;
                if sites.iter().any(|site| is_normed(site) != is_normed(&sites[0])) {
                    return Err(
                        at.problem("`final_norm` has had its norm and the other rows have not; use two captures")
                    );
                }
                let log_softmax = logits.log_softmax.unwrap_or(false);
                (at, Readout::logits(self.model, is_normed(&sites[0]), log_softmax, kept))
            }
            ReadoutSpec::Attribution(attribution) => {
                let at = at.key("attribution");
                let tokens = self.tokens(attribution.of.as_slice(), &at.key("of"))?;
                self.check_residual(&sites, &at)?;
                if sites.iter().any(is_normed) {
                    return Err(at.problem("`final_norm` is no share of the residual stream").help("use `logits`"));
                }
                (at, Readout::attribution(self.model, tokens))
            }
            ReadoutSpec::Project(file) => {
                let at = at.key("project");
                let Vectors { rows, biases, .. } = at.check(Vectors::read(self.folder, file))?;
                if !rows.iter().flatten().chain(&biases).all(|value| value.is_finite()) {
                    return Err(at.problem("a value of the file is not finite"));
                }
                (at, Readout::project(self.model, &rows, biases))
            }
            ReadoutSpec::Sae(sae) => (at.key("sae"), self.sae(name, &sites, sae, &at.key("sae"))?),
        };
        let readout = Arc::new(at.check(readout)?);
        sites.into_iter().map(|site| at.check(site.with_readout(&readout))).collect()
    }

    pub fn tokens(&self, all: &[TokenSpec], at: &Cursor) -> Result<Vec<NamedToken>, Problem> {
        let size = self.model.vocab_size();
        let token = |(index, token): (usize, &TokenSpec)| match token {
            &TokenSpec::Id(id) if (0..size as i64).contains(&id) => Ok(NamedToken::Id(id as i32)),
            TokenSpec::Id(id) => {
                Err(at.key(index).problem(format!("there is no token {id} in a vocabulary of {size}")))
            }
            TokenSpec::Text(source) => {
                let template = at.key(index).check(Template::new(source))?;
                // A text that is the same for every prompt is checked once, here.
                match template.render(&Columns::new()).ok().filter(|text| text == source) {
                    Some(text) => at.key(index).check(one_token(self.model, &text)).map(NamedToken::Id),
                    None => Ok(NamedToken::Text(template)),
                }
            }
        };
        let tokens: Vec<_> = at.keep_all(all.iter().enumerate().map(token));
        if tokens.is_empty() { Err(at.problem("the list is empty")) } else { Ok(tokens) }
    }

    fn sae(&self, name: &str, sites: &[Site], spec: &SaeSpec, at: &Cursor) -> Result<Result<Readout, String>, Problem> {
        at.forbid(&[("top", spec.top.is_some() && spec.features.is_some())], "with `features`; choose one");
        let found = self.saes.get(&spec.source, self.folder, self.model);
        let Trained { sae, input, was_centred } = &*at.key("source").check(found)?;
        match input {
            Some(input) => sites.iter().try_for_each(|site| at.key("source").check(input.check(site)))?,
            None => tracing::warn!(
                "the SAE {} does not say which point and layer it is for, so nothing checks those of `{name}`",
                spec.source
            ),
        }
        let all = sae.encoder.height();
        let features = spec.features.as_ref().map(|written| {
            indices(written, "feature", all, &format!("the SAE has {all} features"), &at.key("features"))
        });
        if features.as_ref().is_some_and(Vec::is_empty) {
            return Err(at.key("features").problem("no feature is left"));
        }
        let kept = features.map(Kept::Indices).or(spec.top.map(Kept::Top)).unwrap_or(Kept::All);
        // TransformerLens centres only what is written to the residual stream.
        let is_written = sites.iter().all(|site| site.label.point.is_some_and(Point::is_residual));
        Ok(Readout::sae(sae.clone(), spec.center.unwrap_or(*was_centred && is_written), kept))
    }

    /// Fails for a point that may be as wide as the residual stream, but is in another space. Of a tensor it can only warn.
    fn check_residual(&self, sites: &[Site], at: &Cursor) -> Result<(), Problem> {
        let is_other =
            |site: &&Site| site.units().is_some() || site.label.point.is_some_and(|point| !point.is_residual());
        if let Some(site) = sites.iter().find(is_other) {
            let some = if site.units().is_some() { "some units of " } else { "" };
            let problem = at.problem(format!("the model's head cannot read {some}{}", site.label));
            return Err(
                problem.help("it reads whole rows of the residual stream, and of attn_out, head_out and mlp_out")
            );
        }
        let is_of_point = |Site { label, .. }: &Site| {
            let mut points =
                Point::ALL.iter().filter_map(|&it| Site::point(self.graph, it, label.layer.unwrap_or(0)).ok());
            label.point.is_some() || points.any(|site| site.label.tensor == label.tensor)
        };
        if let Some(site) = sites.iter().find(|site| !is_of_point(site)) {
            tracing::warn!("{} is no point of the residual stream, so its logits may mean nothing", site.label);
        }
        Ok(())
    }
}
