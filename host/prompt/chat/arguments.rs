//! The types of a call's arguments.
//!
//! llama.cpp's parsers refuse some schemas, and drop a call whose arguments come in an order or a spelling that they do
//! not expect. So they get only an outline of each tool, and arguments that a format writes as bare text get their
//! types here.

use serde_json::{Value as Json, json};

use crate::prompt::Columns;

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "array", "object", "null"];
/// The most schemas that are visited for one argument, since a `$ref` may lead back to itself.
const MAX_VISITS: usize = 256;

/// A tool with only its name and those of its arguments, none of which is required. Each has its types, or else is text.
pub fn outline(tool: &Json, are_text: bool) -> Json {
    let schema = &tool["function"]["parameters"];
    let argument = |(name, property): (&String, &Json)| {
        let types = if are_text { vec!["string"] } else { types(schema, property) };
        (name.clone(), if types.is_empty() { json!({}) } else { json!({"type": types}) })
    };
    let properties = Columns::from_iter(schema["properties"].as_object().into_iter().flatten().map(argument));
    let parameters = json!({"type": "object", "properties": properties});
    json!({"type": "function", "function": {"name": tool["function"]["name"], "parameters": parameters}})
}

/// Converts each argument that reads as another type which its schema allows. Any other stays text.
pub fn give_types(tool: &Json, arguments: &mut Columns) {
    let schema = &tool["function"]["parameters"];
    for (name, value) in arguments {
        // The templates write past calls with Python's `str`, and the models copy that.
        let typed = value.as_str().and_then(|text| match text.trim() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Json::Null),
            text => serde_json::from_str(text).ok(),
        });
        let allowed = types(schema, &schema["properties"][name]);
        let fits = |typed: &Json| {
            let is_integer = typed.is_number() && allowed.contains(&"integer");
            !typed.is_string() && (allowed.is_empty() || allowed.contains(&type_of(typed)) || is_integer)
        };
        *value = typed.filter(fits).unwrap_or(value.take());
    }
}

/// The types that a part of the schema `root` names. Empty if it names none.
fn types(root: &Json, part: &Json) -> Vec<&'static str> {
    fn items(list: &Json) -> impl Iterator<Item = &Json> {
        list.as_array().into_iter().flatten()
    }
    let (mut found, mut unvisited) = (Vec::new(), vec![part]);
    for _ in 0..MAX_VISITS {
        let Some(schema) = unvisited.pop() else { break };
        found.extend(items(&schema["type"]).chain([&schema["type"]]).filter_map(Json::as_str));
        found.extend(items(&schema["enum"]).chain(schema.get("const")).map(|value| type_of(value)));
        unvisited.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(&schema[key])));
        unvisited.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
    }
    TYPES.into_iter().filter(|name| found.contains(name)).collect()
}

fn type_of(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}
