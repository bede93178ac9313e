//! `reasoning_effort` and `chat_template_kwargs`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chat::editable;
use crate::engine::Plan;
use crate::prompt::{Chat, Columns, thought_markers};
use crate::server::ApiError;
use crate::server::http::request::Fields;
use crate::server::revision::Revision;

const SWITCH: &str = "enable_thinking";
const EFFORT: &str = "reasoning_effort";
const KWARGS: &str = "chat_template_kwargs";

#[derive(Clone, Copy, PartialEq, PartialOrd, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    #[serde(alias = "xhigh", alias = "max")]
    High,
}

impl Effort {
    /// The tokens of thought that it stands for, with a template that has no levels.
    fn budget(self) -> Option<usize> {
        match self {
            Self::None => Some(0),
            Self::Minimal => Some(128),
            Self::Low => Some(512),
            Self::Medium => Some(2048),
            Self::High => None,
        }
    }
}

pub fn apply(revision: &Revision, fields: &mut Fields, plan: &mut Plan) -> Result<(), ApiError> {
    let (effort, variables) = (fields.take::<Effort>(EFFORT)?, fields.take::<Columns>(KWARGS)?.unwrap_or_default());
    if effort.is_none() && variables.is_empty() {
        return Ok(());
    }
    let (model, listed) = (&revision.prepared.loaded.model, revision.prepared.pipeline.request_variables());
    let chat = editable(model, &mut plan.prompts, if effort.is_some() { EFFORT } else { KWARGS })?;
    let own = chat.clone();
    let generation = plan.generate.as_mut().map(Arc::make_mut).filter(|generation| generation.thinking.is_some());
    let thinks = generation.is_some() || thought_markers(own.template.source()).is_some();

    let (mut budget, mut wanted) = (None, Vec::new());
    if let Some(effort) = effort {
        let (has_levels, is_on) = (own.template.mentions(EFFORT), effort != Effort::None);
        if is_on && !thinks && !has_levels {
            return Err(ApiError::field(EFFORT, "can only be `none`, since this model does not think"));
        }
        budget = effort.budget().filter(|_| !has_levels || !is_on);
        let level = if effort < Effort::Low { Effort::Low } else { effort };
        wanted.extend(has_levels.then(|| (EFFORT.to_owned(), EFFORT.to_owned(), json!(level))));
        wanted.extend(own.template.mentions(SWITCH).then(|| (EFFORT.to_owned(), SWITCH.to_owned(), json!(is_on))));
    }
    wanted.extend(variables.into_iter().map(|(name, value)| (format!("{KWARGS}.{name}"), name, value)));

    for (field, name, value) in wanted.into_iter().filter(|(.., value)| !value.is_null()) {
        if name == SWITCH && !value.is_boolean() {
            return Err(ApiError::field(&field, "must be true or false"));
        } else if name == SWITCH && !own.template.mentions(SWITCH) && (thinks || value == false) {
            budget = if value == false { Some(0) } else { budget };
        } else if !own.template.mentions(&name) {
            return Err(ApiError::field(&field, "is no variable of the chat template"));
        } else if !may_set(&own, listed, &name, &value) {
            let problem =
                format!("sets `{name}`, which the pipeline does not list in `prompts.chat.request_variables`");
            return Err(ApiError::field(&field, problem));
        } else {
            chat.thinking = chat.thinking.filter(|_| name != SWITCH);
            chat.variables.insert(name, value);
        }
    }
    if let Some((generation, budget)) = generation.zip(budget) {
        generation.limit_thoughts(budget);
    }
    Ok(())
}

/// A request may always ask for the value that the pipeline has.
fn may_set(chat: &Chat, listed: Option<&[String]>, name: &str, value: &Value) -> bool {
    let own = chat.variables.get(name).cloned().or(chat.thinking.filter(|_| name == SWITCH).map(Value::from));
    let by_default = own.is_none() && [SWITCH, EFFORT].contains(&name);
    own.as_ref() == Some(value) || listed.map_or(by_default, |listed| listed.iter().any(|it| it == name))
}
