//! Converts a checkpoint's tokenizer to GGUF metadata.
//!
//! The GGUF holds the rules by which the `tokenizers` crate turns text into tokens, the roles of the special tokens,
//! and a vocabulary from which llama.cpp gets each token's bytes.

mod class;
mod native;
mod pieces;
mod special;
mod templates;

use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use self::class::Class;
use self::templates::TemplateFiles;
use super::config::{Config, read_json};
use super::error::{ImportError, refuse};
use super::files::CheckpointFiles;
use super::formats;
use super::layout::Metadata;
use crate::llama::gguf::Value;
use crate::llama::{Encoder, Roles};
use crate::models::Error;

pub(super) struct TokenizerFiles {
    /// The whole of `config.json`, of which a multimodal checkpoint's text settings are only a part.
    checkpoint: Json,
    tokenizer: PathBuf,
    settings: Option<PathBuf>,
    generation: Option<PathBuf>,
    special_tokens: Option<PathBuf>,
    templates: TemplateFiles,
}

impl TokenizerFiles {
    pub fn find(files: &mut dyn CheckpointFiles) -> Result<Self, ImportError> {
        let is_cached = formats::are_local(files) && files.is_local("tokenizer.json");
        let checkpoint = read_json(&files.require("config.json")?)?;
        let Some(tokenizer) = files.find("tokenizer.json")? else {
            return refuse(format!("it has no fast tokenizer ({})", files.missing("tokenizer.json")));
        };
        let (settings, generation) = (files.find("tokenizer_config.json")?, files.find("generation_config.json")?);
        let default = files.find("chat_template.jinja")?;
        // Version 0.1 never asked for the other files, and what it cached must still load without the network.
        let mut find = |name| if is_cached && !files.is_local(name) { Ok(None) } else { files.find(name) };
        let special_tokens = find("special_tokens_map.json")?;
        let tool_use = find("additional_chat_templates/tool_use.jinja")?;
        let mut processor = Vec::new();
        if checkpoint.get("text_config").is_some() {
            processor.extend([find("chat_template.json")?, find("processor_config.json")?].into_iter().flatten());
        }
        let templates = TemplateFiles { default, tool_use, processor };
        Ok(Self { checkpoint, tokenizer, settings, generation, special_tokens, templates })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        let TemplateFiles { default, tool_use, processor } = &self.templates;
        let optional = [&self.settings, &self.generation, default, tool_use, &self.special_tokens];
        optional.into_iter().flatten().chain(processor).chain([&self.tokenizer]).cloned().collect()
    }

    /// `config` has the settings of the language model.
    pub fn metadata(&self, config: &Config) -> Result<Metadata, ImportError> {
        let (mut tokenizer, mut settings) = (read_json(&self.tokenizer)?, read_object(&self.settings)?);
        if !tokenizer["model"].is_object() {
            return Err(Error::damaged(&self.tokenizer, "it has no `model`").into());
        }
        let (size, generation) = (config.size("vocab_size")?, read_object(&self.generation)?);
        let mut templates = self.templates.embedded(&settings)?;
        let text = |(key, text): (String, String)| (key, Value::Text(text));
        if native::is_family(&self.checkpoint)
            && let Some(metadata) = native::metadata(&tokenizer, &settings, &generation, &config.0, size)
        {
            return Ok(metadata.into_iter().chain(templates.into_iter().map(text)).collect());
        }
        templates.extend(self.templates.further(&settings)?);

        if settings.get("added_tokens_decoder").is_none() {
            special::merge_map(&mut settings, read_object(&self.special_tokens)?);
        }
        let class = Class::of(&self.checkpoint, &settings, &tokenizer);
        class.apply(&mut tokenizer, &mut settings);
        let mut rules = json!({"added_tokens": special::added_tokens(class, &tokenizer, &settings)});
        for key in ["normalizer", "pre_tokenizer"] {
            rules[key] = tokenizer[key].clone();
        }
        rules["model"] = tagged_model(tokenizer["model"].take())?;
        let (rules, encoder) = self.encoder(rules, size)?;

        let ids = [&generation, &config.0, &self.checkpoint];
        let roles = special::roles(class, &tokenizer["post_processor"], &settings, ids, &encoder, size)?;
        let mut metadata = pieces::metadata(&tokenizer, &encoder, &roles, size)?;
        let suppressed = Vec::from_iter(ids_below(size, &generation["suppress_tokens"]).map(|id| id as i32));
        if !suppressed.is_empty() {
            metadata.push(("tokenizer.ggml.suppress_tokens".into(), Value::I32s(suppressed)));
        }
        let own = [(Roles::KEY.into(), json!(roles).to_string()), (Encoder::KEY.into(), rules)];
        metadata.extend(templates.into_iter().chain(own).map(text));
        Ok(metadata)
    }

    /// Stores beside `gguf` the chat templates that cannot go into it, because it must keep its bytes.
    pub fn store_templates(&self, gguf: &Path) -> Result<(), Error> {
        if !native::is_family(&self.checkpoint) || !self.templates.has_further() {
            return Ok(());
        }
        templates::store_beside(gguf, self.templates.further(&read_object(&self.settings)?)?)
    }

    /// Returns the rules as text, and their encoder. Added tokens that the model has no embedding for are left out.
    fn encoder(&self, mut rules: Json, size: usize) -> Result<(String, Encoder), ImportError> {
        // The crate panics at a character map that it cannot read, unless it is asked for that type alone.
        for step in steps(&rules["normalizer"], "normalizers").iter().filter(|step| step["type"] == "Precompiled") {
            serde_json::from_str::<tokenizers::normalizers::Precompiled>(&step.to_string())
                .map_err(|error| Error::damaged(&self.tokenizer, error))?;
        }
        loop {
            let text = rules.to_string();
            let encoder =
                Encoder::parse(&text).or_else(|error| refuse(format!("its tokenizer cannot be read: {error}")))?;
            let fits = |token: &Json| {
                let id = token["content"].as_str().and_then(|text| encoder.added.get_vocab().get(text));
                id.is_none_or(|&id| (id as usize) < size)
            };
            match rules["added_tokens"].as_array_mut().filter(|tokens| !tokens.iter().all(fits)) {
                Some(tokens) => tokens.retain(fits),
                None => return Ok((text, encoder)),
            }
        }
    }
}

/// Reads a JSON object, which is empty if there is no such file.
fn read_object(path: &Option<PathBuf>) -> Result<Json, Error> {
    let Some(path) = path else { return Ok(json!({})) };
    Ok(Some(read_json(path)?).filter(Json::is_object).unwrap_or_else(|| json!({})))
}

/// Returns the steps of a `Sequence`, which are under the key `list`, or else the single step or none.
fn steps<'a>(step: &'a Json, list: &str) -> &'a [Json] {
    match step[list].as_array() {
        Some(steps) => steps,
        None if step.is_null() => &[],
        None => std::slice::from_ref(step),
    }
}

/// Returns the ids below `size` in a setting that is one id or a list of them.
fn ids_below(size: usize, setting: &Json) -> impl Iterator<Item = u32> {
    let listed = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
    listed.iter().filter_map(Json::as_u64).filter(move |&id| id < size as u64).map(|id| id as u32)
}

/// Returns the text of a token, which is given as a string or as an object.
fn content(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// Puts the `model` of a `tokenizer.json` into the form that [`Encoder`] reads.
fn tagged_model(mut model: Json) -> Result<Json, ImportError> {
    // Old files do not name the type.
    let kind = match model["type"].as_str() {
        Some(kind) => kind,
        None if model["merges"].is_array() => "BPE",
        None if model["vocab"].is_array() => "Unigram",
        None if model["continuing_subword_prefix"].is_string() => "WordPiece",
        None => "WordLevel",
    }
    .to_owned();
    if kind == "BPE" {
        let mut marks = ["continuing_subword_prefix", "end_of_word_suffix"].into_iter();
        if let Some(key) = marks.find(|&key| model[key].as_str().is_some_and(|mark| !mark.is_empty())) {
            return refuse(format!("its tokenizer is a BPE with `{key}`"));
        }
        // They also write a merge as "a b", and not as a pair.
        for merge in model["merges"].as_array_mut().into_iter().flatten() {
            if let Some((left, right)) = merge.as_str().and_then(|merge| merge.split_once(' ')) {
                *merge = json!([left, right]);
            }
        }
    }
    Ok(Json::from_iter([(kind, model)]))
}
