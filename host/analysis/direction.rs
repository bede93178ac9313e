//! The direction in which two classes differ, at each layer.

use std::path::Path;

use ndarray::{Array1, Array2, ArrayView2};
use rayon::prelude::*;

use super::{Dataset, pca, unfit};
use crate::engine::Point;
use crate::llama::ControlVector;
use crate::output::{Error, NewFile, Provenance, npy};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// The positive class's mean minus the other's. With groups, the mean of each group's difference.
    #[default]
    Mean,
    /// The first uncentred principal component of the groups' differences: a unit vector towards the positive class.
    Pca,
}

/// Computes a direction for each layer of a capture. Fails unless each row is of a different layer.
pub fn direction(data: &Dataset, method: Method) -> Result<ControlVector, Error> {
    let layers: Option<Vec<_>> = data.rows.iter().map(|row| row.layer).collect();
    let is_distinct =
        |layers: &Vec<usize>| layers.iter().enumerate().all(|(row, layer)| !layers[..row].contains(layer));
    let layers = layers
        .filter(is_distinct)
        .ok_or_else(|| unfit(format!("each row of `{}` must have a layer, and no two the same", data.capture)))?;
    if method == Method::Pca && data.group_names.is_none() {
        return Err(unfit("--method pca needs --group, to pair each positive prompt with a negative one"));
    }
    // For each group, its negative frames and its positive ones.
    let mut pairs = vec![[Vec::new(), Vec::new()]; data.group_names.as_ref().map_or(1, |names| names.len())];
    for (frame, (&group, &class)) in data.groups.iter().zip(&data.classes).enumerate() {
        pairs[if data.group_names.is_some() { group } else { 0 }][usize::from(class)].push(frame);
    }
    let mut named = data.group_names.iter().flatten().zip(&pairs);
    if let Some((name, _)) = named.find(|(_, pair)| pair.iter().any(Vec::is_empty)) {
        return Err(unfit(format!("the group {name:?} has only one class, so it gives no difference")));
    }

    let mut vectors = Vec::new();
    for rows in Vec::from_iter(0..layers.len()).chunks(data.rows_per_read()) {
        vectors.par_extend(data.read(rows)?.par_iter().map(|frames| find(frames.view(), &pairs, method).to_vec()));
    }
    Ok(ControlVector(layers.into_iter().zip(vectors).collect()))
}

fn find(frames: ArrayView2<f32>, pairs: &[[Vec<usize>; 2]], method: Method) -> Array1<f32> {
    let mut differences = Array2::zeros((pairs.len(), frames.ncols()));
    for (mut difference, pair) in differences.rows_mut().into_iter().zip(pairs) {
        let [negative, positive] = pair.each_ref().map(|chosen| pca::mean(frames, chosen.iter().copied()));
        difference.assign(&(positive - negative).mapv(|value| value as f32));
    }
    let mean = pca::mean(differences.view(), 0..pairs.len()).mapv(|value| value as f32);
    match method {
        Method::Mean => mean,
        Method::Pca => {
            let component = pca::components(differences.view(), 1, 2000, 1e-6).row(0).to_owned();
            component.dot(&mean).signum() * component
        }
    }
}

/// Writes directions as an `.npz` or a control-vector GGUF, by the path's extension. Returns a caveat for the user, if
/// there is one.
pub fn save_direction(vectors: &ControlVector, data: &Dataset, path: &Path) -> Result<Option<&'static str>, Error> {
    let is_output = data.rows.iter().all(|row| row.point == Some(Point::ResidPost));
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let (mut file, provenance) = (NewFile::create(path)?, data.provenance(0));
    let note = if extension == "npz" {
        let values = Vec::from_iter(vectors.0.iter().flat_map(|(_, vector)| vector.iter().copied()));
        let values = Array2::from_shape_vec((vectors.0.len(), data.width), values).map_err(unfit)?;
        let layers = Array1::from_iter(vectors.0.iter().map(|(layer, _)| *layer as i64));
        file.with(|out| {
            let (floats, integers) = ([("vectors", values.view().into_dyn())], [("layers", layers.view().into_dyn())]);
            npy::write_npz(out, &floats, &integers, Some((Provenance::MEMBER, provenance.to_json())))
        })?;
        (!is_output).then_some("the capture is not of `resid_post`, so give `steer` the capture's `point`")
    } else if extension != "gguf" {
        return Err(unfit(format!("{} must end in .npz or .gguf", path.display())));
    } else if !is_output || vectors.0.iter().all(|(layer, _)| *layer == 0) {
        return Err(unfit("a control vector holds only `resid_post` of layer 1 and up; write an .npz"));
    } else {
        file.with(|out| {
            vectors.write_with(out, &data.manifest.model.architecture, Some((Provenance::KEY, provenance.to_json())))
        })?;
        vectors
            .0
            .iter()
            .any(|(layer, _)| *layer == 0)
            .then_some("layer 0 is left out, since a control vector has no place for it")
    };
    file.finish().map(|()| note)
}
