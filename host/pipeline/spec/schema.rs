//! The JSON Schema of a pipeline, derived from the types that read one.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value as Json, json};

use super::forms::{Never, NumberOr, Shape};
use super::root::Spec;

/// The JSON Schema of a pipeline, in draft 7, which editors know best.
pub fn schema() -> Json {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(widen_text));
    settings.into_generator().into_root_schema_for::<Spec>().to_value()
}

/// Lets text also be a number or a boolean, because an editor's YAML parser reads `007` and `true` as those.
fn widen_text(schema: &mut Schema) {
    let kinds = match schema.get("type") {
        Some(Json::Array(kinds)) => kinds.clone(),
        kind => Vec::from_iter(kind.cloned()),
    };
    if kinds.contains(&json!("string")) && schema.get("enum").or(schema.get("const")).is_none() {
        schema.insert("type".into(), [kinds, vec![json!("number"), json!("boolean")]].concat().into());
    }
}

impl<S: JsonSchema, L: JsonSchema, M: JsonSchema> JsonSchema for Shape<S, L, M> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("{}_{}_{}", S::schema_name(), L::schema_name(), M::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut forms =
            vec![generator.subschema_for::<S>(), generator.subschema_for::<M>(), generator.subschema_for::<L>()];
        forms.retain(|form| form.as_bool().is_none());
        forms.dedup();
        json_schema!({"anyOf": forms})
    }
}

macro_rules! inline_schema {
    ($type:ty, $schema:tt) => {
        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

inline_schema!(Never, false);
inline_schema!(NumberOr, {"anyOf": [{"type": "integer"}, {"enum": ["all", "auto"]}]});
