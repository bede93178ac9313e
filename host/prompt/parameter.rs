//! A value that a request may set, within a type and a range. Each is a column of every record.

use serde::Serialize;
use serde_json::Value as Json;

use super::cell_text;

/// Each of a request's prompts gets a copy of a text.
const MAX_TEXT: usize = 2 << 10;

#[derive(Debug, Clone, Serialize)]
pub struct Parameter {
    #[serde(flatten)]
    pub allowed: Allowed,
    pub default: Json,
    pub description: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Allowed {
    Number { min: f64, max: f64 },
    Integer { min: f64, max: f64 },
    Boolean,
    Text { choices: Option<Vec<String>> },
}

impl Allowed {
    /// Returns the value in its own type, since a table's cells are all text. The error is worded to follow a name.
    pub fn check(&self, value: &Json) -> Result<Json, String> {
        let text = cell_text(value);
        let number = |min: f64, max: f64| text.trim().parse::<f64>().ok().filter(|it| (min..=max).contains(it));
        let is_scalar = !(value.is_array() || value.is_object() || value.is_null());
        let (checked, wanted) = match *self {
            Self::Number { min, max } => (number(min, max).map(Json::from), format!("a number from {min} to {max}")),
            Self::Integer { min, max } => (
                number(min, max).filter(|it| it.fract() == 0.0).map(|it| Json::from(it as i64)),
                format!("a whole number from {min} to {max}"),
            ),
            Self::Boolean => (text.trim().to_lowercase().parse::<bool>().ok().map(Json::from), "true or false".into()),
            Self::Text { choices: Some(ref choices) } => {
                (choices.iter().find(|it| **it == text).map(|it| it.as_str().into()), format!("one of {choices:?}"))
            }
            Self::Text { choices: None } => (
                (text.len() <= MAX_TEXT).then(|| Json::from(&*text)),
                format!("a text of up to {} KiB", MAX_TEXT >> 10),
            ),
        };
        let shown = value.to_string();
        let wrong = || format!("is {}, but must be {wanted}", &shown[..shown.floor_char_boundary(60)]);
        checked.filter(|_| is_scalar).ok_or_else(wrong)
    }
}
