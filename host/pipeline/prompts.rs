//! Resolves `prompts`: where rows come from, and how each becomes a prompt.

use std::path::{Path, PathBuf};

use super::Problem;
use super::cursor::Cursor;
use super::records::{Input, PromptFile};
use super::spec::PromptsSpec;
use super::yaml::Shape;
use crate::llama::Special;
use crate::prompt::{Recipe, Record, Template};

pub fn recipe(spec: &PromptsSpec, at: &Cursor) -> Result<Recipe, Problem> {
    Ok(Recipe {
        template: at.key("template").check(spec.template.as_deref().map(Template::new).transpose())?,
        id: spec.id.clone(),
        special: Special { add: spec.add_special.unwrap_or(true), parse: spec.parse_special.unwrap_or(true) },
        truncate: spec.truncate,
    })
}

pub fn input(spec: &PromptsSpec, base: &Path, at: &Cursor) -> Result<Input, Problem> {
    at.forbid(&[("file", spec.file.is_some() && spec.items.is_some())], "with `items`; choose one")?;
    let patterns = match &spec.file {
        None => &[][..],
        Some(Shape::Scalar(pattern)) => std::slice::from_ref(pattern),
        Some(Shape::List(patterns)) => patterns,
        Some(Shape::Map(never)) => match *never {},
    };
    let mut files = Vec::new();
    for (index, pattern) in patterns.iter().enumerate() {
        let at = at.key("file").key(index);
        for path in at.check(expand(base, pattern))? {
            files.push(at.check(PromptFile::open(path))?);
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
    let items = spec.items.iter().flatten().enumerate().map(item).collect();
    Ok(Input { items, files, limit: spec.limit.unwrap_or(usize::MAX) })
}

/// The file of that name or else, in sorted order, the files that match it as a glob.
fn expand(base: &Path, pattern: &str) -> Result<Vec<PathBuf>, String> {
    let literal = base.join(pattern);
    if literal.exists() || !pattern.contains(['*', '?', '[']) {
        return Ok(vec![literal]);
    }
    let escaped = Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(pattern);
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches =
        glob::glob_with(&escaped.to_string_lossy(), options).map_err(|error| format!("bad glob: {}", error.msg))?;
    let mut paths = matches.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
    paths.retain(|path| !path.is_dir());
    if paths.is_empty() { Err(format!("no file matches {}", literal.display())) } else { Ok(paths) }
}
