//! Jinja templates over a record's columns.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, PoisonError};

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};

use regex::Regex;

use super::columns::TemplateVars;
use super::error::warn_once;
use super::printed::Printed;
use super::to_json::{from_json, to_json};
use super::{Columns, Error, column, is_conversation, missing_column};

/// Instructions that one rendering may run: far more than a long conversation takes.
const FUEL: u64 = 2_000_000;
const MAX_SOURCE: usize = 256 << 10;
/// minijinja recurses over long expressions and nested values. This is room for the depths that the
/// two limits above allow, and only what is used of it takes memory.
const STACK: usize = 512 << 20;
const NAME: &str = "template";

/// A Jinja template whose variables are a record's columns. The variable `row` is the whole record, for names such as
/// `row["first name"]`. A missing column is an error, and nothing is escaped or trimmed.
#[derive(Debug, Clone)]
pub struct Template {
    environment: Arc<Environment<'static>>,
    variables: Arc<[String]>,
    /// The variables that the template uses without `default` or a test that they are defined.
    required: Arc<[String]>,
}

impl Template {
    /// Compiles a template. Fails on a syntax error, or if the source is over 256 KiB.
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = environment();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(failure)?);
        compile(&mut environment, source)?;
        static SUBSCRIPT: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"\brow\s*(?:\[\s*['"]([^'"]*)['"]\s*\]|\.(\w+)\s*(?:[^(\w\s]|$))"#).expect("valid")
        });
        let used = stacker::grow(STACK, || environment.get_template(NAME).map(|it| it.undeclared_variables(false)));
        let mut variables = BTreeSet::from_iter(used.map_err(failure)?);
        variables.retain(|name| name != "row" && environment.globals().all(|(global, _)| global != name));
        variables.extend(SUBSCRIPT.captures_iter(source).map(|found| found.extract::<1>().1[0].to_owned()));
        let is_required = |name: &&String| {
            let name = regex::escape(name);
            let guard = format!(
                r#"{name}['"\]\s]*(\|\s*(default|d)\b|is\s+(not\s+)?(un)?defined|(not\s+)?in\s+row)|get\(\s*['"]{name}"#
            );
            !Regex::new(&guard).is_ok_and(|guard| guard.is_match(source))
        };
        let required = variables.iter().filter(is_required).cloned().collect();
        Ok(Self { environment: Arc::new(environment), required, variables: variables.into_iter().collect() })
    }

    /// Renders the template for a record. Fails if a column that it needs is missing or null.
    pub fn render(&self, columns: &Columns) -> Result<String, Error> {
        let printed = Printed::default();
        let row = TemplateVars {
            columns: Arc::new(columns.clone()),
            is_root: true,
            missed: Arc::default(),
            printed: printed.clone(),
        };
        let (missed, rendered) = (row.missed.clone(), render(&self.environment, Value::from_object(row)));
        // Some filters, such as `join`, take a missing value for an empty one even when they are told to be strict.
        let missed = missed.lock().unwrap_or_else(PoisonError::into_inner);
        let suspects = if rendered.is_ok() { &self.required } else { &self.variables };
        match suspects.iter().find(|name| missed.contains(*name)) {
            Some(name) if column(columns, name).is_some() => Err(Error::Column(format!("the column `{name}` is null"))),
            Some(name) => Err(Error::Column(missing_column(&[name], columns))),
            None => {
                printed.get().map_or(Ok(()), |(name, value)| check_printed(name, value)).and(rendered.map_err(failure))
            }
        }
    }

    /// The names of the columns that the template uses, sorted.
    pub(crate) fn columns(&self) -> &[String] {
        &self.variables
    }
}

/// Refuses or warns of a column's list or mapping that a template has printed whole.
fn check_printed(name: &str, printed: &Value) -> Result<(), Error> {
    if serde_json::to_value(printed).is_ok_and(|value| is_conversation(&value)) {
        return Err(Error::Column(format!(
            "the template prints the list of messages in `{name}`. For a chat, set `prompts.messages: {name}` instead"
        )));
    }
    warn_once(&format!(
        "the template prints a whole list or mapping of the column `{name}`, with its brackets. Pick from it, as in \
         `{name}[0]` or `{name} | join(', ')`, or write `{name} | tojson` if that is meant"
    ));
    Ok(())
}

/// The environment that all templates share: Python's methods, no escaping, and bounded work.
pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    super::bounds::install(&mut environment);
    environment.add_filter("tojson", to_json);
    for name in ["from_json", "fromjson"] {
        environment.add_filter(name, from_json);
    }
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    // An error would otherwise carry the template's values out of the large stack.
    environment.set_debug(false);
    environment.set_fuel(Some(FUEL));
    environment
}

/// Gives an environment its one template.
pub(super) fn compile(environment: &mut Environment<'static>, source: &str) -> Result<(), Error> {
    if source.len() > MAX_SOURCE {
        return Err(Error::Template(format!("the template is over {} KiB long", MAX_SOURCE >> 10)));
    }
    stacker::grow(STACK, || environment.add_template_owned(NAME, super::bounds::guarded(source))).map_err(failure)
}

pub(super) fn render(environment: &Environment<'static>, variables: Value) -> Result<String, minijinja::Error> {
    let mut output = Vec::new();
    stacker::grow(STACK, || environment.get_template(NAME)?.render_captured_to(variables, &mut output).map(drop))?;
    Ok(String::from_utf8_lossy(&output).into_owned())
}

pub(super) fn failure(error: minijinja::Error) -> Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => {
            format!("the template takes more than {FUEL} steps, where making 64 bytes is a step too")
        }
        kind => format!("the template fails{line}: {kind}{detail}"),
    })
}
