//! Progress on standard error: bars on a terminal, and a line for each slow activity elsewhere.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::engine::Step;
use crate::models::{OnProgress, Progress};

use super::report::note;
pub use super::report::printable;

/// Without a terminal, a download or an import gets a line only if it is at least this large.
const NOTEWORTHY_BYTES: u64 = 16 << 20;

/// Returns a callback that draws a bar for downloads and imports. The bar goes when an activity is done.
pub fn model() -> OnProgress {
    let bar = bar(0, "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left");
    let current = Mutex::new(String::new());
    Arc::new(move |Progress { activity, done, total }| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        if *current != activity {
            activity.clone_into(&mut current);
            bar.set_length(total);
            bar.set_message(activity.to_owned());
            bar.reset();
            if bar.is_hidden() && total >= NOTEWORTHY_BYTES {
                note(&format!("{activity} ({})", HumanBytes(total)));
            }
        }
        if done < total { bar.set_position(done) } else { bar.finish_and_clear() }
    })
}

/// Shows a run's progress: a bar that counts prompts or, for a single prompt on a terminal, the generated text.
#[derive(Default)]
pub struct Live {
    total: u64,
    bar: Option<ProgressBar>,
    line_is_open: bool,
}

impl Live {
    pub fn new(total: u64) -> Self {
        Self { total, bar: None, line_is_open: false }
    }

    pub fn show_progress(&mut self, done: u64) {
        if self.total > 1 {
            let counter =
                || bar(self.total, "{wide_bar} {human_pos}/{human_len} prompts, {eta} left").with_position(done);
            self.bar.get_or_insert_with(counter).set_position(done);
        }
    }

    pub fn show_step(&mut self, step: &Step) {
        if self.total == 1 && io::stdout().is_terminal() {
            let (thoughts, text) = (printable(&step.thoughts), printable(&step.text));
            let dimmed = if thoughts.is_empty() { String::new() } else { format!("\x1b[2m{thoughts}\x1b[0m") };
            let _ = write!(io::stdout(), "{dimmed}{text}").and_then(|()| io::stdout().flush());
            self.line_is_open = true;
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        if self.line_is_open {
            let _ = writeln!(io::stdout());
        }
    }
}

fn bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}
