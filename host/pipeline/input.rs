//! Finds a pipeline's input records, and the columns that it needs of them.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::cursor::Cursor;
use super::load::Pipeline;
use super::problem::{Problem, Problems};
use super::records::{Input, PromptFile, STANDARD_INPUT};
use super::sources::{self, Folder};
use super::spec::{ReadoutSpec, ScaleSpec, SelectorSpec, Selectors, Shape, TokenSpec};
use crate::engine::Plan;
use crate::llama::{Model, Special};
use crate::prompt::{Columns, DEFAULT_COLUMNS, Record, Template, column, missing_column};

impl Pipeline {
    /// Opens the prompt files, or takes `prompts.items`.
    #[doc(hidden)]
    pub fn input(&self) -> Result<Input, Problem> {
        let (spec, folder, problems) = (&self.spec.prompts, self.folder(), Problems::default());
        let at = Cursor::new(&self.root, &problems).key("prompts");
        for (key, is_written) in [("format", spec.format.is_some()), ("encoding", spec.encoding.is_some())] {
            if is_written && spec.file.is_none() {
                return Err(at.key(key).problem(format!("`{key}` cannot be used without `file`")));
            }
        }
        let encoding = spec.encoding.as_ref().map(|label| {
            let unknown = || {
                at.key("encoding")
                    .problem(format!("there is no encoding `{label}`"))
                    .help("use a name such as utf-8, utf-16le, windows-1251, shift_jis or macintosh")
            };
            encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown)
        });
        let encoding = encoding.transpose()?;
        if spec.file.is_some() && spec.items.is_some() {
            return Err(at.key("file").problem("`file` cannot be used with `items`; choose one"));
        }
        let (wanted, mut files) = (self.wanted_columns(), Vec::new());
        for (index, pattern) in spec.file.iter().flat_map(Shape::as_slice).enumerate() {
            let at = at.key("file").key(index);
            for path in at.check(expand(folder, pattern))? {
                folder.sources.note(&path);
                files.push(at.check(PromptFile::open(path, *spec.format, encoding, &wanted))?);
            }
        }
        let item = |(index, item): (usize, &Shape<String, _, _>)| {
            let record = match item {
                Shape::Scalar(text) => Record::from_text(0, text),
                Shape::Map(columns) => Record { columns: Clone::clone(columns), ..Record::default() },
                Shape::List(_) => Record::default(),
            };
            Record { origin: format!("item {index} of `prompts.items`"), ..record }
        };
        let items = spec.items.iter().flat_map(|items| items.iter()).enumerate().map(item).collect();
        let (limit, variants) = (self.limit(), self.variants().clone());
        Ok(Input { items, files, limit, variants, place: at.key("file").problem("").place })
    }

    /// The most tokens in any prompt of the whole input with its answer. The error says why that is not known.
    pub(super) fn longest_sequence(&self, plan: &Plan, model: &Model, context: usize) -> Result<usize, String> {
        let answer = plan.longest_answer().unwrap_or(0);
        if self.is_given_records {
            return Err("the prompts are not known in advance".into());
        } else if answer == usize::MAX {
            return Err("`max_tokens` and `thinking.budget` set no limit to an answer".into());
        }
        let thinking = plan.generate.as_ref().and_then(|generation| generation.thinking.as_ref());
        let marker = thinking
            .and_then(|it| model.tokenize_fragment(&it.markers.close, Special { add: false, parse: true }).ok());
        let input = self.input().map_err(|problem| problem.message)?;
        let (mut builder, mut longest) = (plan.prompts.builder(model, plan.prompt_limit(context), false), 1);
        match plan.prompts.window {
            Some(window) => longest = window.size,
            None => {
                for record in input.records().step_by(self.variants().samples.unwrap_or(1) as usize) {
                    // A prompt that fails here fails in the run too, and is reported there.
                    let prompt = builder.build(&record.map_err(|problem| problem.message)?);
                    longest = longest.max(prompt.map_or(0, |prompt| prompt.tokens.len()));
                }
            }
        }
        Ok(longest.saturating_add(answer).saturating_add(marker.map_or(0, |tokens| tokens.len())).min(context))
    }

    /// The most records that are read.
    pub(crate) fn limit(&self) -> usize {
        self.spec.prompts.limit.unwrap_or(usize::MAX)
    }

    /// Refuses the keys that would have no effect on a job that keeps its output in memory, and that may have the caller's
    /// records as its input.
    #[cfg(feature = "python")]
    pub(crate) fn check_streamed(&self, has_records: bool) -> Result<(), Problem> {
        let (prompts, output) = (&self.spec.prompts, &self.spec.output);
        Problems::first(|problems| {
            let at = Cursor::new(&self.root, problems);
            let of_input = [
                ("file", prompts.file.is_some()),
                ("items", prompts.items.is_some()),
                ("format", prompts.format.is_some()),
                ("encoding", prompts.encoding.is_some()),
            ];
            at.key("prompts").forbid(if has_records { &of_input } else { &[] }, "when the prompts are given");
            let of_folder =
                [("checkpoint", output.checkpoint.is_some()), ("dir", output.dir.is_some() && !self.has_sinks())];
            at.key("output").forbid(&of_folder, "here, since no run folder is written");
            at.forbid(&[("sweep", self.is_sweep())], "in a stream; use `model.run`");
            for (name, capture) in &*self.spec.capture {
                let has_only_index = *capture.save == Some(false) && *capture.index == Some(true);
                at.key("capture").key(name).forbid(&[("index", has_only_index)], "in memory with `save: false`");
            }
            Ok(())
        })
    }

    /// The columns that a prompt file should have, by which its header is found.
    fn wanted_columns(&self) -> Vec<String> {
        let mut wanted = match (&self.recipe.messages, &self.recipe.template) {
            (Some(messages), _) => vec![messages.clone()],
            (_, Some(template)) => template.columns().to_vec(),
            _ => DEFAULT_COLUMNS.map(String::from).into(),
        };
        wanted.extend(self.templates().into_iter().flat_map(|(_, template)| template.columns().to_vec()));
        wanted.extend(self.choices_column().cloned());
        // The file need not have what the variants add, and must have what they are made from.
        wanted.retain(|name| self.variants().columns().all(|added| added != name));
        wanted.extend(self.variants().by_name.values().flat_map(IndexMap::values).flat_map(|it| it.columns().to_vec()));
        wanted.retain(|name| !self.variants().parameters.contains_key(name));
        wanted
    }

    /// A problem for each key that needs a column which this record lacks.
    pub(crate) fn missing_columns(&self, columns: &Columns) -> Vec<Problem> {
        let at =
            |keys: &[String], message: String| self.problem(&Vec::from_iter(keys.iter().map(String::as_str)), message);
        let templates = self.templates().into_iter();
        let mut problems =
            Vec::from_iter(templates.filter_map(|(keys, it)| Some(at(&keys, it.render(columns).err()?.to_string()))));
        let named = [
            (["prompts", "id"], self.spec.prompts.id.as_ref()),
            (["prompts", "messages"], self.spec.prompts.messages.as_ref()),
            (["score", "choices"], self.choices_column()),
        ];
        for (keys, name) in named {
            let missing = name.filter(|name| column(columns, name).is_none());
            problems.extend(missing.map(|name| self.problem(&keys, missing_column(&[name], columns))));
        }
        problems
    }

    fn choices_column(&self) -> Option<&String> {
        if let Shape::Map(written) = self.spec.score.as_ref()?.choices.as_ref()? { Some(&written.column) } else { None }
    }

    /// Every template over a record's columns, with the keys that lead to it.
    fn templates(&self) -> Vec<(Vec<String>, Template)> {
        let (prompts, mut found) = (&self.spec.prompts, Vec::new());
        let mut add = |keys: &[&str], source: &str| {
            found.extend(
                Template::new(source).ok().map(|template| (keys.iter().map(|&key| key.to_owned()).collect(), template)),
            );
        };
        prompts.template.iter().for_each(|source| add(&["prompts", "template"], source));
        if let Some(Shape::Map(chat)) = &*prompts.chat {
            chat.system.iter().for_each(|source| add(&["prompts", "chat", "system"], source));
            chat.reply.iter().for_each(|source| add(&["prompts", "chat", "reply"], source));
        }
        for (index, source) in prompts.media.iter().flat_map(Shape::as_slice).enumerate() {
            add(&["prompts", "media", &index.to_string()], source);
        }
        if let Some(score) = &*self.spec.score {
            score.correct.iter().for_each(|source| add(&["score", "correct"], source));
            if let Some(Shape::List(choices)) = &*score.choices {
                choices
                    .iter()
                    .zip(0..)
                    .for_each(|(source, index)| add(&["score", "choices", &format!("{index}")], source));
            }
        }
        let mut selectors = Vec::<(Vec<&str>, &Selectors)>::new();
        for (name, capture) in &*self.spec.capture {
            selectors.extend(capture.tokens.iter().map(|tokens| (vec!["capture", name, "tokens"], tokens)));
            if let Some(Shape::Map(keys)) = &*capture.keys {
                selectors.extend(keys.iter().map(|(key, tokens)| (vec!["capture", name, "keys", key], tokens)));
            }
            let kind = if matches!(*capture.readout, Some(ReadoutSpec::Logits(_))) { "logits" } else { "attribution" };
            for (index, token) in capture.readout.iter().flat_map(ReadoutSpec::of).flat_map(Shape::as_slice).enumerate()
            {
                if let TokenSpec::Text(source) = token {
                    add(&["capture", name, "readout", kind, "of", &index.to_string()], source);
                }
            }
        }
        let mut changes = Vec::new();
        for (name, steering) in &*self.spec.steer {
            changes.push((vec!["steer", name], &steering.tokens, steering.from.as_ref()));
            if let Some(ScaleSpec::Template(source)) = &*steering.scale {
                add(&["steer", name, "scale"], source);
            }
        }
        if let Some(patch) = &*self.spec.patch {
            changes.push((vec!["patch"], &patch.tokens, patch.source()));
            let (key, tokens) = patch.metric.as_ref().map(|metric| metric.tokens()).unwrap_or_default();
            for (index, token) in tokens.iter().enumerate() {
                if let TokenSpec::Text(source) = token {
                    add(&["patch", "metric", key, &index.to_string()], source);
                }
            }
        }
        for (keys, tokens, source) in changes {
            selectors.extend(tokens.iter().map(|tokens| ([&keys[..], &["tokens"]].concat(), tokens)));
            if let Some(source) = source {
                add(&[&keys[..], &["from", "template"]].concat(), &source.template);
                selectors
                    .extend(source.tokens.iter().map(|tokens| ([&keys[..], &["from", "tokens"]].concat(), tokens)));
            }
        }
        for (keys, tokens) in selectors {
            for (index, selector) in tokens.items().iter().enumerate() {
                if let SelectorSpec::Text(source) = selector {
                    add(&[&keys[..], &[&index.to_string()]].concat(), source);
                }
            }
        }
        found
    }
}

/// The file of that name or else, in sorted order, the files that match it as a glob.
fn expand(Folder { path: base, sources }: Folder, pattern: &str) -> Result<Vec<PathBuf>, String> {
    let literal = if pattern == STANDARD_INPUT { pattern.into() } else { base.join(pattern) };
    if literal.exists() || !pattern.contains(['*', '?', '[']) {
        return Ok(vec![literal]);
    }
    let escaped = Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(pattern);
    sources.note_glob(escaped.to_string_lossy().into_owned());
    let paths = sources::matches(&escaped.to_string_lossy())?;
    if paths.is_empty() { Err(format!("no file matches {}", literal.display())) } else { Ok(paths) }
}
