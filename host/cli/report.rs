//! Printing results and errors. Neither panics on a closed pipe, as `println!` does.

use std::io::{self, IsTerminal, Write};

use crate::analysis::Notes;
use crate::pipeline::Problem;
use crate::runner::Error;
use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource};

/// A command's error message, and whether the user's arguments or pipeline caused it.
pub struct Failure {
    text: String,
    is_usage: bool,
}

impl Failure {
    pub fn new(message: impl std::fmt::Display, is_usage: bool) -> Self {
        Self { text: format!("error: {message}"), is_usage }
    }

    /// Prints it, and returns the exit status: 2 if the call or the pipeline is wrong, or else 1.
    pub fn report(self) -> u8 {
        note(self.text.trim_end());
        if self.is_usage { 2 } else { 1 }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        match error.into() {
            Error::Pipeline(problem) => Self::new(render(&problem), true),
            error => Self::new(&error, error.is_usage()),
        }
    }
}

/// Formats a problem: its message, the pipeline's line with the mistake underlined, and any advice.
pub fn render(problem: &Problem) -> String {
    let mut text = problem.message.clone();
    if let Some(place) = &problem.place {
        let diagnostic = MietteDiagnostic::new("").with_label(LabeledSpan::underline(place.bytes.clone()));
        let source = NamedSource::new(&place.text.name, place.text.content.clone());
        let report = miette::Report::new(diagnostic).with_source_code(source);
        let theme = if io::stderr().is_terminal() { GraphicalTheme::default() } else { GraphicalTheme::none() };
        let mut excerpt = String::new();
        if GraphicalReportHandler::new_themed(theme)
            .with_context_lines(1)
            .render_report(&mut excerpt, report.as_ref())
            .is_ok()
        {
            // miette's first line is for the message. It is skipped because miette would wrap the message.
            excerpt.lines().skip(1).for_each(|line| text += &format!("\n{}", line.trim_end()));
        }
    }
    problem.help.iter().for_each(|help| text += &format!("\nhelp: {help}"));
    text
}

/// Prints an analysis's notes on standard error.
pub struct Stderr;

impl Notes for Stderr {
    fn inform(&self, text: &str) {
        note(text);
    }

    fn warn(&self, text: &str) {
        note(&printable(&format!("warning: {text}")));
    }
}

/// Formats a table with aligned columns. A cell's line breaks and tabs are written as escapes.
pub fn table(rows: &[Vec<String>]) -> String {
    let on_one_line = |cell: &String| cell.replace('\n', "\\n").replace('\r', "\\r").replace('\t', "\\t");
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(on_one_line))));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Vec<String>| {
        Vec::from_iter(row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")))
            .join("  ")
            .trim_end()
            .to_owned()
    };
    printable(&Vec::from_iter(rows.iter().map(line)).join("\n"))
}

/// Replaces the control characters in a text, such as a model's, so that the terminal does not act on them.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{FFFD}")
}

/// Prints a line on standard error.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints a line on standard output. A closed pipe is not an error.
pub fn result(text: &str) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot print the result: {error}"), false))
        }
        _ => Ok(()),
    }
}
