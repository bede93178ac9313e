//! Column names, batching and error handling that the export formats share.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::engine::{Frame, Label, Point};
use crate::output::file::folder_for;
use crate::output::{CaptureInfo, Error};

/// Tables are written in batches of about this many values.
pub const BATCH_VALUES: usize = 4 << 20;

/// Creates a temporary folder beside `out`, to be renamed to `out` when it is complete.
pub fn new_folder(out: &Path) -> Result<tempfile::TempDir, Error> {
    tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o777))
        .tempdir_in(folder_for(out)?)
        .map_err(failed(out))
}

/// A distinct name for each row of a capture: TransformerLens's, where it has one.
pub fn hook_names(info: &CaptureInfo) -> Vec<String> {
    let name = |label: &Label| {
        let name = match (label.point, label.layer) {
            (Some(Point::Embed), _) => "blocks.0.hook_resid_pre".to_owned(),
            (Some(point), Some(layer)) => match point {
                Point::AttnQ => format!("blocks.{layer}.attn.hook_rot_q"),
                Point::AttnK => format!("blocks.{layer}.attn.hook_rot_k"),
                Point::AttnV => format!("blocks.{layer}.attn.hook_v"),
                Point::AttnPattern => format!("blocks.{layer}.attn.hook_pattern"),
                Point::AttnZ => format!("blocks.{layer}.attn.hook_z"),
                Point::HeadOut => format!("blocks.{layer}.attn.hook_result"),
                Point::MlpAct => format!("blocks.{layer}.mlp.hook_post"),
                _ => format!("blocks.{layer}.hook_{point}"),
            },
            (Some(point), None) => point.to_string(),
            (None, _) => label.tensor.clone().unwrap_or_default(),
        };
        let name = info.readout.as_ref().map_or(name.clone(), |readout| format!("{name}.{readout}"));
        label.token.map_or(name.clone(), |token| format!("{name}@{token}"))
    };
    let names = Vec::from_iter(info.rows.iter().map(name));
    let distinct = |(row, name): (usize, &String)| {
        if names[..row].contains(name) { format!("{name}#{row}") } else { name.clone() }
    };
    names.iter().enumerate().map(distinct).collect()
}

/// Concatenates row number `row` of each frame.
pub fn column<'a>(frames: impl Iterator<Item = &'a Frame>, row: usize, width: usize) -> arrow_array::Float32Array {
    Vec::from_iter(frames.map(|frame| &frame.values[row * width..][..width])).concat().into()
}

pub fn failed<E: Into<Box<dyn std::error::Error + Send + Sync>>>(out: &Path) -> impl Fn(E) -> Error {
    move |error| Error::writing(out)(io::Error::other(error))
}
