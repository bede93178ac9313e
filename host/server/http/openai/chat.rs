//! The fields of a chat request that change how its messages become a prompt.

use serde_json::{Value, json};

use super::tools::Tools;
use super::{reasoning, records};
use crate::engine::Plan;
use crate::llama::Model;
use crate::prompt::{Chat, ChatTemplate, ChatUse, Columns, Recipe};
use crate::server::ApiError;
use crate::server::http::request::{self, Fields};
use crate::server::revision::Revision;
use crate::server::settings::RequestLimits;

/// Reads `messages` as one record, and applies the request's tools and template variables to the plan.
pub fn read(
    revision: &Revision,
    fields: &mut Fields,
    plan: &mut Plan,
) -> Result<(Vec<Columns>, Option<Tools>), ApiError> {
    // The last message decides both, so these two may only say what happens anyway.
    let last = fields.peek("messages").and_then(|messages| messages.as_array()?.last());
    let continues = last.is_some_and(|last| last["role"] == "assistant");
    fields.expect("continue_final_message", &[json!(continues)])?;
    fields.expect("add_generation_prompt", &[json!(!continues)])?;

    // A client may leave out the tools in the turn that follows their use.
    let mut messages = fields.peek("messages").and_then(Value::as_array).into_iter().flatten();
    if messages.any(|message| message["role"] == "tool")
        && let Ok(chat) = editable(&revision.prepared.loaded.model, &mut plan.prompts, "messages")
    {
        chat.spells_tools = true;
    }
    let rows = records::conversation(fields)?;
    let tools = Tools::read(&revision.prepared.loaded.model, fields, plan)?;
    reasoning::apply(revision, fields, plan)?;
    Ok((rows, tools))
}

/// The recipe and the record that a chat request would be run with.
pub fn chat_prompt(
    revision: &Revision,
    fields: &mut Fields,
    limits: RequestLimits,
) -> Result<(Recipe, Columns), ApiError> {
    let mut plan = request::plan(revision, fields, &[], limits)?;
    records::adapt_plan(revision, &mut plan)?;
    let (mut rows, _) = read(revision, fields, &mut plan)?;
    request::add_parameters(revision, fields, &mut rows, limits)?;
    Ok((plan.prompts, rows.swap_remove(0)))
}

/// The chat that renders a request's messages, for `field` to change.
pub fn editable<'a>(model: &Model, recipe: &'a mut Recipe, field: &str) -> Result<&'a mut Chat, ApiError> {
    if matches!(recipe.chat, ChatUse::ForMessages) && recipe.template.is_none() {
        let chat = model.chat_template(field == "tools").map(|source| Chat::new(model, ChatTemplate::new(&source)?));
        recipe.chat = chat.transpose().map_err(ApiError::invalid)?.map_or(ChatUse::ForMessages, ChatUse::Always);
    }
    match &mut recipe.chat {
        ChatUse::Always(chat) => Ok(chat),
        _ => Err(ApiError::field(field, "needs a pipeline that renders messages with a chat template")),
    }
}
