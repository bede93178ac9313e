//! Detects when a template prints a column's whole list or mapping, which is nearly always a mistake.

use std::fmt;
use std::sync::{Arc, OnceLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};

/// The name and value of the first column that was printed whole.
pub type Printed = Arc<OnceLock<(Arc<str>, Value)>>;

/// A list or a mapping that behaves as `value` does, and records it if it is turned into text.
#[derive(Debug)]
struct PrintWatcher {
    column: Arc<str>,
    value: Value,
    printed: Printed,
}

/// Wraps a value of a column, if it is a list or a mapping.
pub fn watched(column: &Arc<str>, value: Value, printed: &Printed) -> Value {
    match value.kind() {
        ValueKind::Seq | ValueKind::Map => {
            Value::from_object(PrintWatcher { column: column.clone(), value, printed: printed.clone() })
        }
        _ => value,
    }
}

impl Object for PrintWatcher {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.value.kind() == ValueKind::Seq { ObjectRepr::Seq } else { ObjectRepr::Map }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        Some(watched(&self.column, self.value.as_object()?.get_value(key)?, &self.printed))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match self.repr() {
            ObjectRepr::Seq => Enumerator::Seq(self.value.len().unwrap_or(0)),
            _ => Enumerator::Values(self.value.try_iter().into_iter().flatten().collect()),
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.printed.get_or_init(|| (self.column.clone(), self.value.clone()));
        fmt::Display::fmt(&self.value, f)
    }
}
