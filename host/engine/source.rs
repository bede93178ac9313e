//! The other prompt, from which a steering or a patch takes its rows.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::pick::{boxed, union};
use super::steer::short_hash;
use super::{Fault, Pick, Plan, Selector};
use crate::llama::{Model, Token};
use crate::prompt::{Builder, Placed, Prompt, Recipe, Template};

/// The most tokens of a prompt that a message shows.
const SHOWN_TOKENS: usize = 200;

/// How the other prompt is made of a record, and which of its tokens give their rows.
#[derive(Debug, Clone)]
pub(crate) struct Source {
    pub template: Template,
    pub picks: Vec<Pick>,
}

/// One record's other prompt. It is never steered.
#[derive(Debug)]
pub(super) struct SourcePrompt {
    pub tokens: Vec<Token>,
    pub media: Vec<Placed>,
    /// In order. The Nth gives its row to the Nth token that is changed.
    pub positions: Vec<usize>,
    /// It is equal for sources that give the same rows.
    pub hash: u64,
}

pub(super) struct SourceBuilder {
    /// How the prompt itself is made.
    own: Recipe,
    builder: Builder,
    selectors: Vec<Box<dyn Selector>>,
}

impl SourceBuilder {
    /// The other prompt has the plan's chat, media and special tokens.
    pub fn new(Source { template, picks }: &Source, plan: &Plan, model: &Model, context: usize) -> Self {
        let recipe = Recipe { template: Some(template.clone()), messages: None, ..plan.prompts.clone() };
        let selects_roles = picks.iter().any(|pick| matches!(pick, Pick::Role(_)));
        Self {
            own: plan.prompts.clone(),
            builder: recipe.builder(model, plan.prompt_limit(context), selects_roles),
            selectors: boxed(picks),
        }
    }

    /// Fails unless it has a token for each of the prompt's `changed` positions.
    pub fn build(&mut self, prompt: &Prompt, changed: &[usize]) -> Result<SourcePrompt, Fault> {
        let within = |fault| Fault::within(fault, "`from`");
        if self.own.is_chat_by_its_messages(&prompt.record.columns) {
            let why = "the prompt is a chat, and this would be plain text. Set `prompts.chat: true` to make it a user's message";
            return Err(within(Fault::Prompt(why.into())));
        }
        let source = Arc::new(self.builder.build(&prompt.record).map_err(Fault::from).map_err(within)?);
        let positions = union(&mut self.selectors, &source).map_err(within)?.0.positions;
        if positions.len() != changed.len() {
            let ([own, other], counts) = ([(prompt, changed), (&source, &positions)].map(show), changed.len());
            return Err(Fault::Prompt(format!(
                "{counts} tokens of the prompt are selected, and {} of `from`. Make them equally long, or align them \
                 with `tokens`\n  prompt: {own}\n  from:   {other}",
                positions.len()
            )));
        }
        let mut hasher = Sha256::new_with_prefix(source.tokens.len().to_le_bytes());
        hasher.update(bytemuck::cast_slice(&source.tokens));
        source.media.iter().for_each(|placed| hasher.update(placed.hash.to_le_bytes()));
        hasher.update(bytemuck::cast_slice(&positions));
        Ok(SourcePrompt {
            tokens: source.tokens.clone(),
            media: source.media.clone(),
            positions,
            hash: short_hash(hasher),
        })
    }
}

/// A prompt's tokens, with the selected ones in brackets unless all are.
fn show((prompt, selected): (&Prompt, &[usize])) -> String {
    let piece = |(position, piece): (usize, &String)| match selected.binary_search(&position) {
        Ok(_) if selected.len() < prompt.tokens.len() => format!("[{piece:?}]"),
        _ => format!("{piece:?}"),
    };
    let more = (prompt.pieces.len() > SHOWN_TOKENS).then(|| "…".to_owned());
    Vec::from_iter(prompt.pieces.iter().enumerate().take(SHOWN_TOKENS).map(piece).chain(more)).join(" ")
}
