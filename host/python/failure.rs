//! Errors on their way to Python, where `tapline.errors` makes exceptions of them.

use pyo3::prelude::*;

use crate::runner::Error;

/// An error's message, and whether the call or the pipeline is wrong, as opposed to the run having failed.
#[derive(Debug)]
pub struct Failure {
    message: String,
    is_usage: bool,
}

impl Failure {
    pub fn usage(message: impl ToString) -> Self {
        Self { message: message.to_string(), is_usage: true }
    }

    pub fn run(message: impl ToString) -> Self {
        Self { message: message.to_string(), is_usage: false }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        Self { message: error.to_string(), is_usage: error.is_usage() }
    }
}

impl From<Failure> for PyErr {
    fn from(Failure { message, is_usage }: Failure) -> Self {
        Python::attach(|py| {
            let exception =
                py.import("tapline.errors").and_then(|it| it.call_method1("exception", (message, is_usage)));
            exception.map_or_else(|error| error, Self::from_value)
        })
    }
}

/// Reads the arguments that Python has written as JSON.
pub fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<T, Failure> {
    // In two steps, so that a value of the wrong type is not said to be at some column of a text that nobody wrote.
    let value: serde_json::Value = serde_json::from_slice(json).map_err(Failure::usage)?;
    serde_path_to_error::deserialize(value).map_err(Failure::usage)
}

/// Writes a result for Python to read.
pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("our types have text for keys")
}
