//! `tapline report` and `tapline export`.

use std::path::PathBuf;

use crate::analysis::{self, ReportOptions};
use crate::output::{self, Export, Manifest};

use super::analyse::Labels;
use super::report::{self, Failure};

#[derive(clap::Args)]
#[command(mut_group("Labels", |group| group.requires("label")))]
pub struct ReportArguments {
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

pub fn page(ReportArguments { run, label, labels, capture, probe, out }: ReportArguments) -> Result<(), Failure> {
    let names = ["report.html".into()].into_iter().chain((2..).map(|number| format!("report-{number}.html")));
    let out = out
        .or_else(|| names.map(|name| run.join(name)).find(|path| path.symlink_metadata().is_err()))
        .unwrap_or_default();
    Manifest::read(&run).iter().for_each(|manifest| report::caveats(&run, manifest));
    let options = ReportOptions { capture, labelling: label.map(|label| labels.with(&label)), probe };
    report::mismatches("the probe", &analysis::report(&run, &options, &out)?);
    report::result(&out.to_string_lossy())
}

#[derive(clap::Args)]
pub struct ExportArguments {
    /// Run folders, a sweep, all the shards of either, or the folder that holds them
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// What to write
    #[arg(long, value_parser = ["safetensors", "parquet", "saelens"])]
    format: String,
    /// The file, or for saelens, a sweep or several runs the folder, which must not exist
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// The capture [default: the only one, or for safetensors all]
    #[arg(long, value_name = "NAME")]
    capture: Option<String>,
}

pub fn export(ExportArguments { runs, format, out, capture }: &ExportArguments) -> Result<(), Failure> {
    let format = match format.as_str() {
        "safetensors" => Export::Safetensors,
        "parquet" => Export::Parquet,
        _ => Export::Saelens,
    };
    let exported = output::export(runs, capture.as_deref(), format, out)?;
    exported.iter().for_each(|it| report::caveats(&it.run, &it.manifest));
    let runs = if exported.len() > 1 { format!(" of {} runs", exported.len()) } else { String::new() };
    report::note(&format!("{} frames{runs}", exported.iter().map(|it| it.frames).sum::<u64>()));
    report::result(&out.to_string_lossy())
}
