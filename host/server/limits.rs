//! Refuses a request that is over one of the host's limits.

use super::ApiError;
use super::settings::RequestLimits;
use crate::prompt::Columns;

impl RequestLimits {
    pub fn check_prompts(&self, count: usize) -> Result<(), ApiError> {
        match count {
            0 => Err(ApiError::invalid("there are no prompts")),
            _ if count > self.prompts => Err(ApiError::too_large(format!("{count} prompts"), self.prompts, "prompts")),
            _ => Ok(()),
        }
    }

    /// Asking for copies of rows must not get around the limit on the body.
    pub fn check_copies(&self, rows: &[Columns], copies: usize) -> Result<(), ApiError> {
        let bytes = if copies > 1 { serde_json::json!(rows).to_string().len().saturating_mul(copies) } else { 0 };
        match bytes as u64 > self.body.0 {
            true => {
                Err(ApiError::too_large(format!("{bytes} bytes of prompts, counting each choice"), self.body, "body"))
            }
            false => Ok(()),
        }
    }

    pub fn check_tokens(&self, tokens: usize, media: usize) -> Result<(), ApiError> {
        let limits = [
            (tokens, "prompt tokens", self.prompt_tokens, "prompt_tokens"),
            (media, "tokens of media", self.media_tokens, "media_tokens"),
        ];
        match limits.into_iter().find(|(count, _, limit, _)| count > limit) {
            Some((count, what, limit, key)) => Err(ApiError::too_large(format!("{count} or more {what}"), limit, key)),
            None => Ok(()),
        }
    }

    pub fn check_response(&self, bytes: u64) -> Result<(), ApiError> {
        match bytes > self.response.0 {
            true => Err(ApiError::too_large(format!("{bytes} or more bytes to send back"), self.response, "response")),
            false => Ok(()),
        }
    }
}
