//! How each row becomes a prompt.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use super::{Chat, Columns, Error, Prompt, Record, Template, Turn, Utf8Stream, missing_column, offsets};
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

/// Which rows become chats.
#[derive(Debug, Clone, Default)]
pub enum ChatUse {
    /// Those that have `messages`, by the model's own template.
    #[default]
    ForMessages,
    /// All: a text is the user's message.
    Always(Chat),
    /// None.
    Never,
}

/// How each row becomes a prompt.
#[derive(Debug, Clone)]
pub struct Recipe {
    /// Makes the text. Without one, the row's `text`, `prompt`, `messages` or `token_ids` is the prompt.
    pub template: Option<Template>,
    /// Which rows become chats.
    pub chat: ChatUse,
    /// The column that names a row. Without one, the column `id` does if there is one.
    pub id: Option<String>,
    /// What to do about special tokens in text. Token ids are taken as they are, and in a chat's
    /// messages control tokens are never parsed.
    pub special: Special,
    /// Without it, a prompt that is too long is an error.
    pub truncate: Option<Truncate>,
}

impl Default for Recipe {
    fn default() -> Self {
        Self { template: None, chat: ChatUse::default(), id: None, special: Special::ALL, truncate: None }
    }
}

/// A prompt before truncation.
#[derive(Default)]
pub(super) struct Body {
    pub text: String,
    /// The tokens that spell the text.
    pub tokens: Vec<Token>,
    /// The tokenizer's additions.
    pub before: Vec<Token>,
    pub after: Vec<Token>,
    pub turns: Vec<Turn>,
}

/// Makes the prompts of one job.
pub struct Builder {
    recipe: Recipe,
    model: Model,
    context: usize,
    with_turns: bool,
    /// The model's own chat, compiled when a row first needs it.
    own_chat: Option<Chat>,
}

impl Recipe {
    /// The value that names a row; null if there is none.
    pub fn id(&self, columns: &Columns) -> Json {
        columns.get(self.id.as_deref().unwrap_or("id")).cloned().unwrap_or_default()
    }

    /// Makes prompts of at most `context` tokens. `with_turns` fills in [`Prompt::turns`], at the
    /// cost of rendering a chat once more for each message.
    pub fn builder(&self, model: &Model, context: usize, with_turns: bool) -> Builder {
        Builder { recipe: self.clone(), model: model.clone(), context, with_turns, own_chat: None }
    }
}

impl Builder {
    /// Makes a row's prompt.
    pub fn build(&mut self, record: &Record) -> Result<Prompt, Error> {
        if let Some(id) = self.recipe.id.as_ref().filter(|id| !record.columns.contains_key(*id)) {
            return Err(Error::Column(missing_column(&format!("`{id}`"), &record.columns)));
        }
        let Body { text, tokens, before, after, turns } = self.body(&record.columns)?;
        if tokens.is_empty() {
            return Err(Error::Empty);
        }
        let kept = self.fit(tokens.len(), before.len() + after.len())?;

        let pieces = tokens.iter().map(|&token| self.model.piece(token)).collect::<Result<Vec<_>, _>>()?;
        let offsets = offsets::trace(&text, pieces).map(|traced| {
            let (start, end) = (before.iter().map(|_| 0..0), after.iter().map(|_| text.len()..text.len()));
            start.chain(traced[kept.clone()].iter().cloned()).chain(end).collect()
        });
        let tokens = [&before, &tokens[kept], &after].concat();
        let mut stream = Utf8Stream::default();
        let pieces = tokens.iter().map(|&token| Ok(stream.push(self.model.piece(token)?)));
        Ok(Prompt {
            record: record.clone(),
            text,
            pieces: pieces.collect::<Result<_, Error>>()?,
            tokens,
            offsets,
            turns,
        })
    }

    fn body(&mut self, columns: &Columns) -> Result<Body, Error> {
        let text = match &self.recipe.template {
            Some(template) => template.render(columns)?,
            None => match default_column(columns)? {
                ("token_ids", _) if matches!(self.recipe.chat, ChatUse::Always(_)) => {
                    return Err(Error::Column("`token_ids` cannot be put into a chat; turn `prompts.chat` off".into()));
                }
                ("token_ids", ids) => return from_ids(&self.model, ids),
                ("messages", list) => {
                    return self.chat(structured(list, "`messages` must be a list of messages")?, columns);
                }
                (_, Json::String(text)) => text.clone(),
                (_, value @ (Json::Number(_) | Json::Bool(_))) => value.to_string(),
                (name, _) => return Err(Error::Column(format!("the column `{name}` is not text"))),
            },
        };
        match self.recipe.chat {
            ChatUse::Always(_) if text.is_empty() => Err(Error::Empty),
            ChatUse::Always(_) => self.chat(vec![json!({"role": "user", "content": text})], columns),
            _ => {
                let tokens = self.model.tokenize(&text, Special { add: false, ..self.recipe.special })?;
                let (before, after) = if self.recipe.special.add { self.model.affixes()? } else { Default::default() };
                Ok(Body { text, tokens, before: before.into(), after: after.into(), turns: Vec::new() })
            }
        }
    }

    fn chat(&mut self, messages: Vec<Json>, columns: &Columns) -> Result<Body, Error> {
        let chat = match (&self.recipe.chat, &mut self.own_chat) {
            (ChatUse::Never, _) => {
                return Err(Error::Column("the row has `messages`, but `prompts.chat` is false".into()));
            }
            (ChatUse::Always(chat), _) => chat,
            (_, Some(chat)) => chat,
            (_, none) => none.insert(Chat::of(&self.model)?),
        };
        chat.body(&self.model, messages, columns, self.recipe.special.add, self.with_turns)
    }

    /// The part of the body to keep. As in Transformers, BOS and its kin are never cut.
    fn fit(&self, body: usize, added: usize) -> Result<Range<usize>, Error> {
        let context = self.context;
        match (self.recipe.truncate, context.saturating_sub(added)) {
            (_, room) if body <= room => Ok(0..body),
            (Some(Truncate::Left), room @ 1..) => Ok(body - room..body),
            (Some(Truncate::Right), room @ 1..) => Ok(0..room),
            _ => {
                let advice = match context < self.model.max_context() {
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
    ["text", "prompt", "messages", "token_ids"].into_iter().find_map(value).ok_or_else(|| {
        let missing = missing_column("`text`, `prompt`, `messages` or `token_ids`", columns);
        Error::Column(format!("{missing}. To use another, set `prompts.template: \"{{{{ COLUMN }}}}\"`"))
    })
}

/// A list or, as in a table's cell, that list written as JSON.
fn structured<T: DeserializeOwned>(value: &Json, expected: &str) -> Result<T, Error> {
    let parsed = value.as_str().map_or_else(|| T::deserialize(value), serde_json::from_str);
    parsed.map_err(|_| Error::Column(expected.into()))
}

fn from_ids(model: &Model, ids: &Json) -> Result<Body, Error> {
    let tokens: Vec<Token> = structured(ids, "`token_ids` must be a list of integers, such as [1, 2, 3]")?;
    let bytes = tokens.iter().map(|&token| model.piece(token)).collect::<Result<Vec<_>, _>>()?.concat();
    Ok(Body { text: String::from_utf8_lossy(&bytes).into_owned(), tokens, ..Body::default() })
}
