//! How each row becomes a prompt.

use std::ops::Range;

use serde_json::Value as Json;

use super::{Columns, Error, Prompt, Record, Template, Utf8Stream, missing_column, offsets};
use crate::llama::{Model, Special, Token};

/// Which end of a prompt to drop when it is too long.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Truncate {
    /// Drop the beginning.
    Left,
    /// Drop the end.
    Right,
}

/// How each row becomes a prompt.
#[derive(Debug, Clone)]
pub struct Recipe {
    /// Makes the text. Without one, the row's `text`, `prompt` or `token_ids` is the prompt.
    pub template: Option<Template>,
    /// The column that names a row. Without one, the column `id` does if there is one.
    pub id: Option<String>,
    /// What to do about special tokens in text. Token ids are taken as they are.
    pub special: Special,
    /// Without it, a prompt that is too long is an error.
    pub truncate: Option<Truncate>,
}

impl Default for Recipe {
    fn default() -> Self {
        Self { template: None, id: None, special: Special::ALL, truncate: None }
    }
}

/// A prompt before the tokenizer's own additions, and before truncation.
struct Body {
    text: String,
    tokens: Vec<Token>,
    add_special: bool,
}

impl Recipe {
    /// The value that names a row; null if there is none.
    pub fn id(&self, columns: &Columns) -> Json {
        columns.get(self.id.as_deref().unwrap_or("id")).cloned().unwrap_or_default()
    }

    /// Makes a prompt of at most `context` tokens.
    pub fn build(&self, model: &Model, context: usize, record: &Record) -> Result<Prompt, Error> {
        if let Some(id) = self.id.as_ref().filter(|id| !record.columns.contains_key(*id)) {
            return Err(Error::Column(missing_column(&format!("`{id}`"), &record.columns)));
        }
        let Body { text, tokens, add_special } = self.body(model, &record.columns)?;
        if tokens.is_empty() {
            return Err(Error::Empty);
        }
        let (before, after) = if add_special { model.affixes()? } else { Default::default() };
        let kept = self.fit(tokens.len(), before.len() + after.len(), model, context)?;

        let pieces = tokens.iter().map(|&token| model.piece(token)).collect::<Result<Vec<_>, _>>()?;
        let offsets = offsets::trace(&text, pieces).map(|traced| {
            let (start, end) = (before.iter().map(|_| 0..0), after.iter().map(|_| text.len()..text.len()));
            start.chain(traced[kept.clone()].iter().cloned()).chain(end).collect()
        });
        let tokens = [before, &tokens[kept], after].concat();
        let mut stream = Utf8Stream::default();
        let pieces = tokens.iter().map(|&token| Ok(stream.push(model.piece(token)?))).collect::<Result<_, Error>>()?;
        Ok(Prompt { record: record.clone(), text, tokens, pieces, offsets })
    }

    fn body(&self, model: &Model, columns: &Columns) -> Result<Body, Error> {
        let text = match &self.template {
            Some(template) => template.render(columns)?,
            None => match default_column(columns)? {
                ("token_ids", ids) => return from_ids(model, ids),
                (_, Json::String(text)) => text.clone(),
                (_, value @ (Json::Number(_) | Json::Bool(_))) => value.to_string(),
                (name, _) => return Err(Error::Column(format!("the column `{name}` is not text"))),
            },
        };
        let tokens = model.tokenize(&text, Special { add: false, ..self.special })?;
        Ok(Body { text, tokens, add_special: self.special.add })
    }

    /// The part of the body to keep. As in Transformers, BOS and its kin are never cut.
    fn fit(&self, body: usize, added: usize, model: &Model, context: usize) -> Result<Range<usize>, Error> {
        match (self.truncate, context.saturating_sub(added)) {
            (_, room) if body <= room => Ok(0..body),
            (Some(Truncate::Left), room @ 1..) => Ok(body - room..body),
            (Some(Truncate::Right), room @ 1..) => Ok(0..room),
            _ => {
                let advice = match context < model.max_context() {
                    true => "raise `session.context`, or set `prompts.truncate`",
                    false => "that is the model's limit, so shorten it or set `prompts.truncate`",
                };
                Err(Error::TooLong { tokens: body + added, context, advice })
            }
        }
    }
}

fn default_column(columns: &Columns) -> Result<(&'static str, &Json), Error> {
    let value = |name| Some((name, columns.get(name).filter(|value| !value.is_null())?));
    ["text", "prompt", "token_ids"].into_iter().find_map(value).ok_or_else(|| {
        let missing = missing_column("`text`, `prompt` or `token_ids`", columns);
        Error::Column(format!("{missing}. To use another, set `prompts.template: \"{{{{ COLUMN }}}}\"`"))
    })
}

/// A list of ids or, as in a CSV cell, that list written as JSON.
fn from_ids(model: &Model, ids: &Json) -> Result<Body, Error> {
    let tokens: Result<Vec<Token>, _> = match ids {
        Json::String(text) => serde_json::from_str(text),
        list => serde::Deserialize::deserialize(list),
    };
    let tokens =
        tokens.map_err(|_| Error::Column("`token_ids` must be a list of integers, such as [1, 2, 3]".into()))?;
    let bytes = tokens.iter().map(|&token| model.piece(token)).collect::<Result<Vec<_>, _>>()?.concat();
    Ok(Body { text: String::from_utf8_lossy(&bytes).into_owned(), tokens, add_special: false })
}
