//! A request's fields, and what any request may change about a plan.

use std::sync::Arc;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::engine::{Generation, Plan};
use crate::prompt::{Columns, column};
use crate::server::ApiError;
use crate::server::Host;
use crate::server::revision::Revision;
use crate::server::settings::RequestLimits;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A JSON object whose fields are taken one by one. Null is as good as absent.
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body);
        let parsed =
            crate::python_json::parse(body).and_then(|it| serde_json::from_value(it).map_err(|it| it.to_string()));
        let mut fields: Map<_, _> =
            parsed.map_err(|error| ApiError::invalid(format!("the body must be a JSON object: {error}")))?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.0.shift_remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| ApiError::field(name, format!("is wrong: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take(name)?.ok_or_else(|| ApiError::field(name, "is missing"))
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Adds a field, unless its value is null, for a request that is translated into another route's.
    pub fn put(&mut self, name: &str, value: impl Into<Value>) {
        self.0.extend(Some(value.into()).filter(|value| !value.is_null()).map(|value| (name.to_owned(), value)));
    }

    /// Takes a field that can be honoured only with one of these values.
    pub fn expect(&mut self, name: &str, honoured: &[Value]) -> Result<(), ApiError> {
        match self.0.shift_remove(name) {
            Some(value) if !honoured.contains(&value) => {
                let honoured = Vec::from_iter(honoured.iter().map(Value::to_string)).join(" or ");
                Err(ApiError::field(name, format!("is not supported, except as {honoured}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a field that nobody has taken.
    pub fn finish(self) -> Result<(), ApiError> {
        self.0.keys().next().map_or(Ok(()), |name| Err(ApiError::field(name, "is not supported here")))
    }
}

/// The revision on which a job will begin and finish.
pub fn revision(host: &Host, name: &str) -> Result<Arc<Revision>, ApiError> {
    let catalog = host.catalog.lock();
    let Some(listed) = catalog.pipelines.get(name) else {
        let names = Vec::from_iter(catalog.pipelines.keys());
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            format!("there is no pipeline `{name}`; these are: {names:?}"),
        ));
    };
    let why = listed.error.as_deref().unwrap_or_default();
    let broken =
        || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the pipeline `{name}` has never loaded: {why}"));
    listed.active.clone().ok_or_else(broken)
}

/// The revision's plan with the request's `stop`, `seed` and token limit, which may go by any of
/// `limit_names`. A plan that does not generate takes none of them.
pub fn plan(
    revision: &Revision,
    fields: &mut Fields,
    limit_names: &[&str],
    limits: RequestLimits,
) -> Result<Plan, ApiError> {
    let mut plan = Plan::clone(&revision.prepared.resolved.plan);
    plan.prompts.media.max_rows = Some(limits.media_tokens);
    let Some(generation) = plan.generate.as_mut().map(Arc::make_mut) else { return Ok(plan) };

    generation.max_total = Some(limits.max_tokens);
    for name in limit_names {
        match fields.take(name)? {
            Some(asked) if asked > limits.max_tokens => {
                return Err(ApiError::field(
                    name,
                    format!("may be at most {} (`limits.max_tokens`)", limits.max_tokens),
                ));
            }
            Some(asked) => (generation.max_tokens, generation.max_total) = (Some(asked), Some(asked)),
            None => {}
        }
    }
    generation.max_tokens = generation.max_tokens.map(|most| most.min(limits.max_tokens));
    generation.seed = match fields.take::<serde_json::Number>("seed")? {
        Some(seed) => {
            let seed = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            seed.ok_or_else(|| ApiError::field("seed", "must be a whole number"))?
        }
        None if revision.prepared.pipeline.draws_seed() => revision.prepared.draw_seed()?,
        None => generation.seed,
    };
    add_stops(generation, fields)?;
    Ok(plan)
}

/// Checks the field `parameters`, and makes each a column of the rows that have none of that name.
pub fn add_parameters(
    revision: &Revision,
    fields: &mut Fields,
    rows: &mut [Columns],
    limits: RequestLimits,
) -> Result<(), ApiError> {
    limits.check_prompts(rows.len())?;
    let known = &revision.prepared.pipeline.variants().parameters;
    for (name, value) in fields.take::<Columns>("parameters")?.into_iter().flatten().filter(|it| !it.1.is_null()) {
        let wrong = |problem| ApiError::field(&format!("parameters.{name}"), problem);
        let unknown =
            || wrong(format!("is no parameter of this pipeline, which has {:?}", Vec::from_iter(known.keys())));
        let value = known.get(&name).ok_or_else(unknown)?.allowed.check(&value).map_err(wrong)?;
        for row in rows.iter_mut().filter(|row| column(row, &name).is_none()) {
            row.insert(name.clone(), value.clone());
        }
    }
    Ok(())
}

fn add_stops(generation: &mut Generation, fields: &mut Fields) -> Result<(), ApiError> {
    let stops = match fields.take("stop")? {
        Some(Value::Array(stops)) => stops,
        one => Vec::from_iter(one),
    };
    let texts = stops.iter().map(|stop| stop.as_str().filter(|text| (1..=MAX_STOP_BYTES).contains(&text.len())));
    let texts = texts.collect::<Option<Vec<_>>>().filter(|texts| texts.len() <= MAX_STOPS);
    let wrong = || ApiError::field("stop", format!("must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes"));
    generation.stop.extend(texts.ok_or_else(wrong)?.into_iter().map(String::from));
    Ok(())
}
