//! Media in a chat template.
//!
//! A template that knows media writes a token of its own for each part, and may space it unlike text.
//! We let it, to get Transformers' ids, and then put our marker in that token's place.

use serde_json::{Value as Json, json};

use super::Chat;
use crate::llama::Model;
use crate::prompt::MEDIA_MARKER;

impl Chat {
    /// Returns the tokens that the template writes for the messages' media. If it does not support some kind, the
    /// messages become plain text with markers, and the result is empty.
    pub(super) fn placeholders(&self, model: &Model, messages: &mut [Json]) -> Vec<String> {
        let has = |message: &Json, kind: &str| {
            message["content"].as_array().into_iter().flatten().any(|it| it["type"] == kind)
        };
        let kinds = ["image", "audio"].into_iter().filter(|kind| messages.iter().any(|message| has(message, kind)));
        kinds.map(|kind| self.placeholder(model, kind)).collect::<Option<_>>().unwrap_or_else(|| {
            for message in messages.iter_mut().filter(|message| has(message, "image") || has(message, "audio")) {
                let parts = message["content"].as_array().into_iter().flatten();
                message["content"] =
                    parts.map(|part| part["text"].as_str().unwrap_or(MEDIA_MARKER)).collect::<String>().into();
            }
            Vec::new()
        })
    }

    fn placeholder(&self, model: &Model, kind: &str) -> Option<String> {
        let [before, after] = ["\u{FDD0}", "\u{FDD1}"];
        let content = json!([{"type": "text", "text": before}, {"type": kind}, {"type": "text", "text": after}]);
        let input = json!({"messages": [{"role": "user", "content": content}]});
        let rendered = self.template.render(&self.all_variables(model, input, true)).ok()?;
        let between = rendered.split_once(before)?.1.split_once(after)?.0.trim();
        // Nothing that is typed into a message can render as a control token.
        self.controls.begins(between).then(|| between.to_owned())
    }
}
