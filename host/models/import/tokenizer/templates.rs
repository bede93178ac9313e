//! A checkpoint's chat templates, each under its GGUF key.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::super::config::read_json;
use crate::llama::template_beside;
use crate::models::{Error, cache};

type Templates = Vec<(String, String)>;

pub(super) struct TemplateFiles {
    pub default: Option<PathBuf>,
    /// Of the additional templates, only this one is ever chosen without being asked for by name.
    pub tool_use: Option<PathBuf>,
    /// A multimodal checkpoint's JSON files that may have a `chat_template`.
    pub processor: Vec<PathBuf>,
}

impl TemplateFiles {
    /// Returns the templates that go into every GGUF: `chat_template.jinja`, or else those in the tokenizer's settings.
    pub fn embedded(&self, settings: &Json) -> Result<Templates, Error> {
        Ok(match (&self.default, &settings["chat_template"]) {
            (Some(path), _) => vec![entry("default", &read(path)?)],
            (None, Json::String(template)) => vec![entry("default", template)],
            (None, Json::Array(list)) => {
                list.iter().filter_map(|it| Some(entry(it["name"].as_str()?, it["template"].as_str()?))).collect()
            }
            (None, _) => Vec::new(),
        })
    }

    pub fn has_further(&self) -> bool {
        self.tool_use.is_some() || !self.processor.is_empty()
    }

    /// Returns the other templates. The processor's serves only if the tokenizer has none.
    pub fn further(&self, settings: &Json) -> Result<Templates, Error> {
        let mut further = Vec::new();
        if let Some(path) = &self.tool_use {
            further.push(entry("tool_use", &read(path)?));
        }
        if self.embedded(settings)?.is_empty() {
            let files = self.processor.iter().map(|path| read_json(path)).collect::<Result<Vec<_>, _>>()?;
            further.extend(files.iter().find_map(|it| it["chat_template"].as_str()).map(|it| entry("default", it)));
        }
        Ok(further)
    }
}

pub(super) fn store_beside(gguf: &Path, templates: Templates) -> Result<(), Error> {
    for (key, template) in templates {
        let path = template_beside(gguf, &key);
        if !path.exists() {
            let temporary = cache::temporary_beside(&path)?;
            fs::write(&temporary, template).map_err(Error::file(&path))?;
            temporary.persist(&path).map_err(|error| Error::file(&path)(error.error))?;
        }
    }
    Ok(())
}

fn entry(name: &str, template: &str) -> (String, String) {
    let suffix = if name == "default" { String::new() } else { format!(".{name}") };
    (format!("tokenizer.chat_template{suffix}"), template.into())
}

fn read(path: &Path) -> Result<String, Error> {
    fs::read_to_string(path).map_err(Error::file(path))
}
