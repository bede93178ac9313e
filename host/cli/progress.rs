//! Progress on standard error: bars on a terminal, and a line for each slow activity elsewhere.

use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use tapline::models::{OnProgress, Progress};

use crate::report::note;

/// Smaller files are over too soon to be worth a line in a log.
const NOTEWORTHY_BYTES: u64 = 16 << 20;

/// A bar for downloads and imports. It goes when dropped.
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
        bar.set_position(done);
    })
}

/// A bar that counts prompts.
pub fn prompts(total: u64) -> ProgressBar {
    bar(total, "{wide_bar} {human_pos}/{human_len} prompts, {eta} left")
}

fn bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}
