//! Checks `parameters`.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::cursor::Cursor;
use super::problem::Problem;
use super::spec::{ParameterSpec, ParameterType, Spec};
use crate::prompt::{Allowed, DEFAULT_COLUMNS, Parameter, Variants, is_same_name};

const MAX_PARAMETERS: usize = 64;
/// Columns that tapline reads or writes itself, beside those that hold the prompt.
const RESERVED: [&str; 9] =
    ["id", "row", "tools", "functions", "user", "metadata", "safety_identifier", Variants::NAME, Variants::ROW];

pub fn parameters(spec: &Spec, at: &Cursor) -> IndexMap<String, Parameter> {
    if spec.parameters.len() > MAX_PARAMETERS {
        at.refuse(format!("there may be at most {MAX_PARAMETERS} parameters"));
        return IndexMap::new();
    }
    let checked = |(name, written): (&String, &ParameterSpec)| {
        let at = at.key(name);
        check_name(name, spec, &at)?;
        Ok((name.clone(), parameter(written, &at)?))
    };
    at.keep_all(spec.parameters.iter().map(checked))
}

fn check_name(name: &str, spec: &Spec, at: &Cursor) -> Result<(), Problem> {
    let is_word = name.chars().all(is_of_word) && name.starts_with(|c: char| !c.is_numeric());
    if !is_word {
        return Err(at.problem("a parameter's name must be letters, digits and `_`, and not begin with a digit"));
    } else if DEFAULT_COLUMNS.iter().chain(&RESERVED).any(|reserved| is_same_name(reserved, name)) {
        return Err(at.problem(format!("`{name}` is a column that tapline uses itself; choose another name")));
    }
    // A plugin may read any column.
    let users = serde_json::json!([spec.prompts, spec.capture, spec.steer, spec.score, spec.patch]);
    if spec.plugins.is_empty() && !is_in_a_template(name, &users) {
        let help = format!("use it, as in `scale: \"{{{{ {name} }}}}\"`");
        return Err(at.problem(format!("no template reads the parameter `{name}`")).help(help));
    }
    Ok(())
}

fn is_of_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn is_in_a_template(name: &str, value: &Json) -> bool {
    match value {
        Json::String(text) => text.contains('{') && text.split(|c| !is_of_word(c)).any(|it| is_same_name(it, name)),
        Json::Array(items) => items.iter().any(|item| is_in_a_template(name, item)),
        Json::Object(entries) => entries.values().any(|item| is_in_a_template(name, item)),
        _ => false,
    }
}

fn parameter(spec: &ParameterSpec, at: &Cursor) -> Result<Parameter, Problem> {
    let kind = spec.r#type.unwrap_or(ParameterType::Number);
    let range = || match spec.min.zip(*spec.max) {
        Some((min, max)) if min <= max && (max - min).is_finite() => Ok((min, max)),
        _ => Err(at.problem("a number needs a finite `min`, and a finite `max` that is no less")),
    };
    at.forbid(&[("choices", spec.choices.is_some() && kind != ParameterType::Text)], "without `type: text`");
    if matches!(kind, ParameterType::Boolean | ParameterType::Text) {
        at.forbid(&[("min", spec.min.is_some()), ("max", spec.max.is_some())], "with a type that is no number");
    }
    let allowed = match kind {
        ParameterType::Number => range().map(|(min, max)| Allowed::Number { min, max })?,
        ParameterType::Integer => range().map(|(min, max)| Allowed::Integer { min: min.ceil(), max: max.floor() })?,
        ParameterType::Boolean => Allowed::Boolean,
        ParameterType::Text => Allowed::Text { choices: spec.choices.as_ref().map(|choices| choices.to_vec()) },
    };
    let default = allowed.check(&spec.default).map_err(|why| at.key("default").problem(format!("`default` {why}")))?;
    Ok(Parameter { allowed, default, description: spec.description.0.clone() })
}
