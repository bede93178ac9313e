//! Checks `generate.draft`, which sets up speculative decoding.

use super::cursor::Cursor;
use super::model::{Companions, ModelChoice, basic_choice};
use super::sources::Folder;
use super::spec::{DraftKind, DraftSpec};
use crate::llama::{Draft, Drafter, GpuLayers, Model};

/// Adds the draft model or the MTP head to what is loaded with the model.
pub fn add_helper(draft: &DraftSpec, choice: &mut ModelChoice, folder: Folder, at: &Cursor) {
    let is_mtp = draft.kind == DraftKind::Mtp;
    let is_needless = draft.kind == DraftKind::Ngram && draft.source.is_some();
    at.forbid(&[("source", is_needless)], "with `kind: ngram`, which needs no model");
    if draft.tokens.is_some_and(|tokens| !(1..=Draft::MAX_TOKENS).contains(&tokens)) {
        at.key("tokens").refuse(format!("a draft has from 1 to {} tokens", Draft::MAX_TOKENS));
    }
    match &*draft.source {
        Some(source) => {
            let mut helper = basic_choice(source, *draft.weights, draft.gpu_layers.as_ref(), folder, at);
            helper.options.mtp = is_mtp;
            helper.options.devices = choice.options.devices.clone();
            if draft.gpu_layers.is_none() && choice.options.gpu_layers == GpuLayers::Count(0) {
                helper.options.gpu_layers = GpuLayers::Count(0);
            }
            choice.helper = (!at.has_problem()).then(|| helper.into());
        }
        None if draft.kind == DraftKind::Model => at.refuse("`kind: model` needs a `source`"),
        None => {
            let keys = [("weights", draft.weights.is_some()), ("gpu_layers", draft.gpu_layers.is_some())];
            at.forbid(&keys, "without a `source`");
            choice.options.mtp = is_mtp;
        }
    }
}

/// Tries the draft on the model. Returns None if it has a problem.
pub fn draft(spec: &DraftSpec, model: &Model, companions: &Companions, at: &Cursor) -> Option<Draft> {
    let helper = match *spec.source {
        _ if at.has_problem() => return None,
        Some(_) => {
            at.keep(at.key("source").check(companions.helper.clone().ok_or("the draft's model was not loaded")))?
        }
        None => model.clone(),
    };
    let (drafter, default_tokens) = match spec.kind {
        DraftKind::Ngram => (Drafter::Ngram, 7),
        DraftKind::Model => (Drafter::Model(helper), 3),
        DraftKind::Mtp => (Drafter::Mtp(helper), 3),
    };
    let draft = Draft { drafter, tokens: spec.tokens.unwrap_or(default_tokens) };
    at.keep(at.check(draft.check(model))).map(|()| draft)
}
