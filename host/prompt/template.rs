//! Jinja templates over a row's columns.

use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};

use super::{Columns, Error, missing_column};

/// Instructions that one rendering may run: far more than a long conversation takes.
const FUEL: u64 = 2_000_000;
const MAX_SOURCE: usize = 256 << 10;
/// minijinja recurses over long expressions and nested values. This is room for the depths that the
/// two limits above allow, and only what is used of it takes memory.
const STACK: usize = 512 << 20;
const NAME: &str = "template";

/// A template whose variables are a row's columns. `row` is the whole row, for names such as
/// `row["first name"]`. A missing column is an error, and nothing is escaped or trimmed.
#[derive(Debug, Clone)]
pub struct Template(Arc<Environment<'static>>);

impl Template {
    /// Compiles a template.
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = environment();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(failure)?);
        compile(&mut environment, source)?;
        Ok(Self(Arc::new(environment)))
    }

    /// Renders it for a row.
    pub fn render(&self, columns: &Columns) -> Result<String, Error> {
        // A null is a value that is missing, not the word "None".
        let present = || {
            columns
                .iter()
                .filter(|(_, value)| !value.is_null())
                .map(|(name, value)| (name.as_str(), Value::from(Serde(value))))
        };
        let variables = Value::from_pairs([("row", Value::from_pairs(present()))].into_iter().chain(present()));
        render(&self.0, variables.clone()).map_err(|error| {
            let is_known = |name: &str| {
                variables.get_attr(name).is_ok_and(|it| !it.is_undefined())
                    || self.0.globals().any(|(global, _)| global == name)
            };
            let used = stacker::grow(STACK, || self.0.get_template(NAME).map(|it| it.undeclared_variables(false)));
            match used.into_iter().flatten().filter(|name| !is_known(name)).min() {
                Some(name) if columns.contains_key(&name) => Error::Column(format!("the column `{name}` is null")),
                Some(name) => Error::Column(missing_column(&format!("`{name}`"), columns)),
                None => failure(error),
            }
        })
    }
}

/// What all our templates have in common: Python's methods, no escaping, and bounded work.
pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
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
    stacker::grow(STACK, || environment.add_template_owned(NAME, source.to_owned())).map_err(failure)
}

pub(super) fn render(environment: &Environment<'static>, variables: Value) -> Result<String, minijinja::Error> {
    stacker::grow(STACK, || environment.get_template(NAME)?.render(variables))
}

pub(super) fn failure(error: minijinja::Error) -> Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => format!("the template takes more than {FUEL} steps"),
        kind => format!("the template fails{line}: {kind}{detail}"),
    })
}
