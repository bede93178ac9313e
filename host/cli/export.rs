//! `tapline export`.

use std::path::PathBuf;

use super::report::{self, Failure, Stderr};
use crate::analysis::Notes;
use crate::output::{self, Export};

#[derive(clap::Args)]
pub struct Arguments {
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

pub fn main(Arguments { runs, format, out, capture }: &Arguments) -> Result<(), Failure> {
    let format = match format.as_str() {
        "safetensors" => Export::Safetensors,
        "parquet" => Export::Parquet,
        _ => Export::Saelens,
    };
    let exported = output::export(runs, capture.as_deref(), format, out)?;
    exported.iter().for_each(|it| Stderr.caveats(&it.run, &it.manifest));
    let runs = if exported.len() > 1 { format!(" of {} runs", exported.len()) } else { String::new() };
    report::note(&format!("{} frames{runs}", exported.iter().map(|it| it.frames).sum::<u64>()));
    report::result(&out.to_string_lossy())
}
