//! Turns a record into text by a recipe, and the text into tokens that fit the context.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::body::{Body, TokenizeOptions};
use super::columns::{looks_like_messages, warn_of_messages_as_text};
use super::error::warn_once;
use super::media::{self, MediaLoader, MediaSource};
use super::{
    Chat, ChatUse, Columns, Error, MEDIA_MARKER, Placed, Prompt, Recipe, Record, ToolParser, Truncate, Utf8Stream,
    chat, column, is_conversation, missing_column, offsets,
};
use crate::llama::{MEDIA_TOKEN, Model, Part, Special, Token};

/// Without a template, the first of these that a record has is its prompt.
pub const DEFAULT_COLUMNS: [&str; 6] = ["text", "prompt", "messages", "token_ids", "conversations", "conversation"];
const MESSAGE_COLUMNS: [&str; 3] = ["messages", "conversations", "conversation"];

/// Makes the prompts of one job.
pub struct Builder {
    recipe: Recipe,
    model: Model,
    context: usize,
    with_turns: bool,
    /// The model's own chat, compiled when a record first needs it.
    own_chat: Option<Chat>,
    loader: MediaLoader,
    /// The tools that the latest prompt offers.
    tools: Option<Vec<Json>>,
}

impl Recipe {
    /// Makes prompts of at most `context` tokens. `with_turns` fills in [`Prompt::turns`], at the
    /// cost of rendering a chat once more for each message.
    pub(crate) fn builder(&self, model: &Model, context: usize, with_turns: bool) -> Builder {
        let loader = MediaLoader::new(self.media.clone());
        Builder { recipe: self.clone(), model: model.clone(), context, with_turns, own_chat: None, loader, tools: None }
    }
}

impl Builder {
    /// Changes the most tokens that a prompt may have.
    pub(crate) fn set_limit(&mut self, tokens: usize) {
        self.context = tokens;
    }

    /// Makes a record's prompt, and encodes its media.
    pub(crate) fn build(&mut self, record: &Record) -> Result<Prompt, Error> {
        if let Some(id) =
            self.recipe.id.as_ref().filter(|id| self.recipe.window.is_none() && column(&record.columns, id).is_none())
        {
            return Err(Error::Column(missing_column(&[id], &record.columns)));
        }
        let Body { text, tokens, before, after, turns, tools } = self.body(&record.columns)?;
        self.tools = tools;
        if tokens.is_empty() {
            return Err(Error::Empty);
        }
        let spell =
            |&token: &Token| if token == MEDIA_TOKEN { Ok(MEDIA_MARKER.as_bytes()) } else { self.model.piece(token) };
        let traced = offsets::trace(&text, tokens.iter().map(spell).collect::<Result<Vec<_>, _>>()?);
        let traced = traced.or_else(|| self.model.offsets(&text, &tokens));
        let (tokens, sources) = self.expand(&tokens);
        let kept = self.fit(tokens.len(), before.len() + after.len())?;
        if tokens.iter().enumerate().any(|(index, &token)| token == MEDIA_TOKEN && !kept.contains(&index)) {
            return Err(Error::Media(format!(
                "the prompt has {} tokens, and truncating it would cut its media",
                tokens.len()
            )));
        }
        let offsets = traced.map(|traced| {
            // Media, and the tokens around it, spell none of the text.
            let place = |&(source, is_text): &(usize, bool)| {
                traced[source].start..if is_text { traced[source].end } else { traced[source].start }
            };
            let (start, end) = (before.iter().map(|_| 0..0), after.iter().map(|_| text.len()..text.len()));
            start.chain(sources[kept.clone()].iter().map(place)).chain(end).collect()
        });

        let tokens = [&before, &tokens[kept], &after].concat();
        let mut rows = (0..tokens.len()).filter(|&position| tokens[position] == MEDIA_TOKEN);
        let media = self.loader.encode()?.into_iter().filter_map(|encoded| {
            let last = rows.nth(encoded.count() - 1)?;
            Some(Placed::new(last + 1 - encoded.count(), encoded))
        });
        let (media, mut stream) = (media.collect(), Utf8Stream::default());
        let pieces = tokens.iter().map(|&token| stream.push(self.model.piece(token).unwrap_or_default())).collect();
        Ok(Prompt { record: record.clone(), text, pieces, tokens, offsets, turns, media })
    }

    /// The reader of calls in an answer to the prompt that was just built, if that offers tools.
    pub(crate) fn tool_parser(&mut self) -> Option<Arc<ToolParser>> {
        let tools = self.tools.take().filter(|tools| !tools.is_empty())?;
        let chat = if let ChatUse::Always(chat) = &self.recipe.chat { chat } else { self.own_chat.as_ref()? };
        let warn = |why: &String| warn_once(&format!("results get no `tool_calls`: {why}"));
        chat.tool_parser(&tools).inspect_err(warn).ok()
    }

    /// A record's tokens, without truncation and without added tokens such as BOS.
    pub(super) fn tokens(&mut self, columns: &Columns) -> Result<Vec<Token>, Error> {
        Ok(self.body(columns)?.tokens)
    }

    /// Replaces each media marker by its item's tokens and rows. Also returns, for each resulting token, its index in
    /// `tokens` and whether it is text.
    fn expand(&self, tokens: &[Token]) -> (Vec<Token>, Vec<(usize, bool)>) {
        let (mut items, mut expanded, mut sources) = (self.loader.opened.iter(), Vec::new(), Vec::new());
        for (index, &token) in tokens.iter().enumerate() {
            match (token == MEDIA_TOKEN).then(|| items.next()).flatten() {
                Some((item, _)) => item.parts.iter().for_each(|part| match part {
                    Part::Tokens(tokens) => expanded.extend(tokens),
                    Part::Rows { count, .. } => expanded.extend(std::iter::repeat_n(MEDIA_TOKEN, *count)),
                }),
                None => expanded.push(token),
            }
            sources.resize(expanded.len(), (index, token != MEDIA_TOKEN));
        }
        (expanded, sources)
    }

    fn body(&mut self, columns: &Columns) -> Result<Body, Error> {
        if let Some(ids) = columns.get("token_ids").filter(|_| self.recipe.window.is_some()) {
            return from_ids(&self.model, ids);
        }
        let items = self.loader.begin(columns)?;
        if let Some(name) = &self.recipe.messages {
            let list = column(columns, name).ok_or_else(|| Error::Column(missing_column(&[name], columns)))?;
            return self.chat(chat::clean(name, list)?, true, items, columns);
        }
        let text = match &self.recipe.template {
            Some(template) => template.render(columns)?,
            None => match default_column(columns) {
                // A record that has nothing but its media needs no text.
                Err(_) if !items.is_empty() && columns.len() <= items.len() => String::new(),
                Err(error) => return Err(error),
                Ok(("token_ids", _)) if matches!(self.recipe.chat, ChatUse::Always(_)) => {
                    return Err(Error::Column("`token_ids` cannot be put into a chat; turn `prompts.chat` off".into()));
                }
                Ok(("token_ids", _)) if !items.is_empty() => {
                    return Err(Error::Media("`token_ids` cannot have media".into()));
                }
                Ok(("token_ids", ids)) => return from_ids(&self.model, ids),
                Ok((name, list)) if is_of_messages((name, list)) => {
                    warn_of_messages(name, "", columns);
                    return self.chat(chat::clean(name, list)?, true, items, columns);
                }
                Ok((name, Json::String(text))) => {
                    warn_of_messages(name, text, columns);
                    text.clone()
                }
                Ok((_, value @ (Json::Number(_) | Json::Bool(_)))) => value.to_string(),
                Ok((name, _)) => return Err(Error::Column(format!("the column `{name}` is not text"))),
            },
        };
        match self.recipe.chat {
            ChatUse::Always(_) if text.is_empty() && items.is_empty() => Err(Error::Empty),
            ChatUse::Always(_) => self.chat(vec![json!({"role": "user", "content": text})], false, items, columns),
            _ => {
                let (text, special) = (media::in_text(text, items, &mut self.loader)?, self.recipe.special);
                let tokens = self
                    .options()
                    .tokenize(&text, |text| Ok(self.model.tokenize(text, Special { add: false, ..special })?))?;
                let (before, after) = if special.add { self.model.affixes()? } else { Default::default() };
                Ok(Body { text, tokens, before: before.into(), after: after.into(), ..Body::default() })
            }
        }
    }

    fn chat(
        &mut self,
        mut messages: Vec<Json>,
        is_stored_chat: bool,
        items: Vec<MediaSource>,
        columns: &Columns,
    ) -> Result<Body, Error> {
        media::in_messages(&mut messages, items, &mut self.loader)?;
        let options = TokenizeOptions { is_stored_chat, ..self.options() };
        let chat = match (&self.recipe.chat, &mut self.own_chat) {
            (ChatUse::Never, _) => {
                return Err(Error::Column("the row has messages, but `prompts.chat` is false".into()));
            }
            (ChatUse::Always(chat), _) => chat,
            (_, Some(chat)) => chat,
            (_, none) => none.insert(Chat::of(&self.model)?),
        };
        chat.body(&self.model, messages, columns, options)
    }

    fn options(&self) -> TokenizeOptions {
        let limit = self
            .recipe
            .truncate
            .is_none()
            .then(|| (self.context, self.context.saturating_mul(self.model.longest_piece().max(1))));
        TokenizeOptions {
            special: self.recipe.special,
            turns: self.with_turns,
            is_stored_chat: false,
            media: self.loader.opened.len(),
            limit,
        }
    }

    /// The range of the body's tokens to keep. As in Transformers, added tokens such as BOS are never cut.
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

pub(super) fn default_column(columns: &Columns) -> Result<(&'static str, &Json), Error> {
    let value = |name| Some((name, column(columns, name).filter(|value| !value.is_null())?));
    DEFAULT_COLUMNS.into_iter().find_map(value).ok_or_else(|| {
        let advice = match columns.iter().find(|(_, value)| holds_messages(value)) {
            Some((name, _)) => format!("For a chat of the messages in `{name}`, set `prompts.messages: {name}`"),
            None => "To use another, set `prompts.template: \"{{ COLUMN }}\"`".into(),
        };
        Error::Column(format!("{}. {advice}", missing_column(&DEFAULT_COLUMNS[..4], columns)))
    })
}

fn holds_messages(value: &Json) -> bool {
    is_conversation(value) || value.as_str().is_some_and(looks_like_messages)
}

/// Warns if the column `name` is used although another has messages, or if its `text` looks like messages.
fn warn_of_messages(name: &str, text: &str, columns: &Columns) {
    if looks_like_messages(text) {
        warn_of_messages_as_text(name);
    } else if let Some(other) =
        MESSAGE_COLUMNS.into_iter().find(|it| *it != name && column(columns, it).is_some_and(holds_messages))
    {
        warn_once(&format!(
            "the prompt is the column `{name}`, and `{other}` is not used. `prompts.messages` or `prompts.template` can name one"
        ));
    }
}

fn from_ids(model: &Model, ids: &Json) -> Result<Body, Error> {
    // A table's cell holds the list as JSON.
    let parsed = ids.as_str().map_or_else(|| Vec::<Token>::deserialize(ids), serde_json::from_str);
    let tokens =
        parsed.map_err(|_| Error::Column("`token_ids` must be a list of integers, such as [1, 2, 3]".into()))?;
    let bytes = tokens.iter().map(|&token| model.piece(token)).collect::<Result<Vec<_>, _>>()?.concat();
    Ok(Body { text: String::from_utf8_lossy(&bytes).into_owned(), tokens, ..Body::default() })
}

pub(super) fn is_of_messages((name, value): (&str, &Json)) -> bool {
    MESSAGE_COLUMNS.contains(&name) || is_conversation(value)
}
