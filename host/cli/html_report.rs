//! `tapline report`.

use std::path::PathBuf;

use crate::analysis::{ReportOptions, ReportRequest};

use super::probe::Labels;
use super::report::{self, Failure, Stderr};

#[derive(clap::Args)]
#[command(mut_group("Labels", |group| group.requires("label")))]
pub struct Arguments {
    /// The folder of a run or a sweep
    run: PathBuf,
    /// The column that colours the scatter. With two classes, it is probed too
    #[arg(long, value_name = "COLUMN", visible_alias = "color")]
    label: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// Show only this capture
    #[arg(long, value_name = "NAME")]
    capture: Option<String>,
    /// Score each answer and each run of a sweep with this saved probe, and shade tokens by it
    #[arg(long, value_name = "FILE")]
    probe: Option<PathBuf>,
    /// The page [default: report.html in the folder, with a number if that is taken]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn main(Arguments { run, label, labels, capture, probe, out }: Arguments) -> Result<(), Failure> {
    let names = ["report.html".into()].into_iter().chain((2..).map(|number| format!("report-{number}.html")));
    let out = out
        .or_else(|| names.map(|name| run.join(name)).find(|path| path.symlink_metadata().is_err()))
        .unwrap_or_default();
    let options = ReportOptions { capture, labelling: label.map(|label| labels.labelling(&label)), probe };
    ReportRequest { run, options, out: out.clone() }.run(&Stderr)?;
    report::result(&out.to_string_lossy())
}
