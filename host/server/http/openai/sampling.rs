//! Applies a request's sampling fields to the pipeline's sampler.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::tools::Tools;
use crate::engine::Generation;
use crate::llama::{self, Chain, Grammar, Model, Stage};
use crate::prompt::answer_header;
use crate::server::ApiError;
use crate::server::http::request::Fields;

/// The rule for the white space that may come before a call, except in the format of gpt-oss.
const SPACE: &str = r"[ \n]{0,2}";

/// Gives the generation's sampler the request's changes. A field replaces the stage of its kind, or adds one if there is none.
/// `response_format`, `logit_bias` and tools that are enforced always add a stage.
pub fn apply(
    model: &Model,
    generation: &mut Generation,
    tools: Option<&Tools>,
    fields: &mut Fields,
) -> Result<(), ApiError> {
    // Each stage comes with the field to blame if llama.cpp refuses it.
    let mut stages: Vec<_> = generation.sampler.stages().into_iter().map(|stage| (stage, None)).collect();
    let mut number = |name: &'static str, range: RangeInclusive<f32>| match fields.take::<f32>(name)? {
        Some(value) if !range.contains(&value) => {
            Err(ApiError::field(name, format!("must be from {} to {}", range.start(), range.end())))
        }
        value => Ok(value),
    };
    let (temperature, top_p, min_p) =
        (number("temperature", 0.0..=2.0)?, number("top_p", 0.0..=1.0)?, number("min_p", 0.0..=1.0)?);
    let (frequency, presence) = (number("frequency_penalty", -2.0..=2.0)?, number("presence_penalty", -2.0..=2.0)?);
    let repeat = number("repetition_penalty", 0.01..=10.0)?;
    let top_k = fields.take::<i64>("top_k")?.map(|k| Stage::TopK(usize::try_from(k).unwrap_or(0)));

    let requested = [
        temperature.map(Stage::Temperature),
        top_k,
        top_p.map(|p| Stage::TopP { p, min_keep: 1 }),
        min_p.map(|p| Stage::MinP { p, min_keep: 1 }),
    ];
    if temperature.map_or(requested.iter().any(Option::is_some), |temperature| temperature > 0.0) {
        stages.retain(|(stage, _)| !matches!(stage, Stage::Greedy));
    }
    for stage in requested.into_iter().flatten() {
        match stages.iter().position(|(old, _)| discriminant(old) == discriminant(&stage)) {
            Some(index) => stages[index].0 = stage,
            None => {
                let picks_token = |(old, _): &(Stage, _)| matches!(old, Stage::Greedy | Stage::Mirostat { .. });
                stages.insert(stages.iter().position(picks_token).unwrap_or(stages.len()), (stage, None));
            }
        }
    }

    if frequency.or(presence).or(repeat).is_some() {
        if !stages.iter().any(|(stage, _)| matches!(stage, Stage::Penalties { .. })) {
            stages
                .insert(0, (Stage::Penalties { last_n: usize::MAX, repeat: 1.0, frequency: 0.0, presence: 0.0 }, None));
        }
        for (stage, _) in &mut stages {
            if let Stage::Penalties { repeat: r, frequency: f, presence: p, .. } = stage {
                (*r, *f, *p) = (repeat.unwrap_or(*r), frequency.unwrap_or(*f), presence.unwrap_or(*p));
            }
        }
    }
    if let Some(biases) = fields.take::<BTreeMap<String, f32>>("logit_bias")? {
        let biases = biases.into_iter().map(|(token, bias)| Some((token.parse().ok()?, bias))).collect::<Option<_>>();
        let biases = biases.ok_or_else(|| ApiError::field("logit_bias", "must have token ids as its keys"))?;
        stages.insert(0, (Stage::LogitBias(biases), Some("logit_bias")));
    }
    if let Some((grammar, field)) = constraint(generation, tools, fields)? {
        stages.insert(0, (Stage::Grammar(grammar), Some(field)));
    }

    let (stages, names): (Vec<_>, Vec<_>) = stages.into_iter().unzip();
    generation.sampler = Chain::new(model, &stages).map_err(|error| match &error {
        llama::Error::Stage { index, problem } if let Some(name) = names[*index] => {
            ApiError::field(name, format!("is wrong: {problem}"))
        }
        _ => ApiError::invalid(error),
    })?;
    Ok(())
}

/// The grammar that the request asks for, with the field that does.
fn constraint(
    generation: &mut Generation,
    tools: Option<&Tools>,
    fields: &mut Fields,
) -> Result<Option<(Grammar, &'static str)>, ApiError> {
    let format = fields.take("response_format")?.map(|format| grammar(&format)).transpose()?.flatten();
    let open = generation.thinking.as_ref().map(|thinking| thinking.markers.open.clone());
    let header = open.as_deref().and_then(answer_header);
    // Quoted as in JSON, which GBNF reads alike.
    let opening = open.map(|open| format!("{}?", json!(open))).unwrap_or_default();
    let (before, grammar, field) = match (tools, format) {
        (Some(tools), format) if tools.are_forced() || format.is_none() => {
            (if header.is_some() { "" } else { SPACE }.into(), tools.grammar()?, "tools")
        }
        (Some(_), _) => {
            let problem =
                "leaves no room for a call of the `tools`; send `tool_choice: none`, or leave one of them out";
            return Err(ApiError::field("response_format", problem));
        }
        (None, format) => match header {
            Some(header) => (json!(header).to_string(), format, "response_format"),
            None => return Ok(format.map(|format| (format, "response_format"))),
        },
    };
    // The model may still think first.
    let after_thoughts = |grammar: Grammar| {
        generation.grammars_skip_thoughts = true;
        let gbnf = format!("{}\nwhole-answer ::= {opening} {before} {}\n", grammar.gbnf, grammar.root);
        Grammar { gbnf, root: "whole-answer".into(), ..grammar }
    };
    let is_lazy = grammar.as_ref().is_some_and(|grammar| !grammar.trigger_patterns.is_empty());
    Ok(if is_lazy { grammar } else { grammar.map(after_thoughts) }.map(|grammar| (grammar, field)))
}

fn grammar(format: &Value) -> Result<Option<Grammar>, ApiError> {
    let wrong = |problem: String| ApiError::field("response_format", problem);
    let schema = match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => return Ok(None),
        (Some("json_object"), _) => &json!({"type": "object"}),
        (Some("json_schema"), schema @ Value::Object(_)) => schema,
        _ => {
            return Err(wrong(
                "must be of type `text`, `json_object`, or `json_schema` with a `json_schema.schema`".into(),
            ));
        }
    };
    Grammar::from_json_schema(schema).map(Some).map_err(|error| wrong(format!("is wrong: {error}")))
}
