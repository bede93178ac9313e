//! `tapline predict`.

use std::path::PathBuf;

use serde_json::{Value as Json, json};

use super::report::{self, Failure, Stderr};
use crate::analysis::PredictRequest;
use crate::output::{NewFile, SweepSummary};
use crate::prompt::cell_text;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a run or a sweep
    run: PathBuf,
    /// A probe that `tapline probe --out` saved
    #[arg(long, value_name = "FILE")]
    probe: PathBuf,
    /// The capture [default: the one that suits the probe]
    #[arg(long, value_name = "NAME")]
    capture: Option<String>,
    /// Write JSON Lines, not CSV
    #[arg(long)]
    json: bool,
    /// A new file [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn main(arguments: &Arguments) -> Result<(), Failure> {
    let mut file = arguments.out.as_deref().map(NewFile::create).transpose()?;
    let mut print = |line: String| match &mut file {
        Some(file) => Ok(file.with(|out| std::io::Write::write_all(out, (line + "\n").as_bytes()))?),
        None => report::result(&line),
    };
    let points = SweepSummary::read(&arguments.run)?.map(|sweep| sweep.points);
    let names =
        points.map_or(vec![None], |all| all.into_iter().filter(|it| it.prompts > 0).map(|it| Some(it.dir)).collect());
    let mut needs_header = !arguments.json;
    for name in names {
        let run = name.as_ref().map_or(arguments.run.clone(), |name| arguments.run.join(name));
        let request = PredictRequest { run, probe: arguments.probe.clone(), capture: arguments.capture.clone() };
        for prediction in request.run(&Stderr)? {
            // Converts through text, so that an f32 keeps its shortest spelling.
            let text = serde_json::to_string(&prediction?).unwrap_or_default();
            let mut fields: serde_json::Map<String, Json> = serde_json::from_str(&text).unwrap_or_default();
            name.iter().for_each(|name| drop(fields.shift_insert(0, "run".into(), json!(name))));
            if std::mem::take(&mut needs_header) {
                print(csv_line(fields.keys()))?;
            }
            print(match arguments.json {
                true => json!(fields).to_string(),
                false => csv_line(fields.values().map(|value| cell_text(value).into_owned())),
            })?;
        }
    }
    file.map(NewFile::finish).transpose()?;
    arguments.out.iter().try_for_each(|out| report::result(&out.to_string_lossy()))
}

fn csv_line(cells: impl Iterator<Item = impl AsRef<[u8]>>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let bytes = writer.write_record(cells).ok().and_then(|()| writer.into_inner().ok()).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_end_matches('\n').to_owned()
}
