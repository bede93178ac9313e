//! What the bundled plugins share: the host's bindings, configuration, and NumPy files.

use std::io::{Cursor, Read};

use ndarray::ArrayD;
use ndarray_npy::ReadNpyExt;
use serde::de::DeserializeOwned;
use zip::ZipArchive;

wit_bindgen::generate!({ path: "../../wit", world: "plugin-library" });

pub use tapline::plugin::host;

/// Generates a plugin's bindings for a world, on this crate's `host`.
#[macro_export]
macro_rules! bindings {
    ($world:tt) => {
        $crate::bindings!($world, "../../wit");
    };
    ($world:tt, $path:tt) => {
        wit_bindgen::generate!({ path: $path, world: $world, with: { "tapline:plugin/host@1.1.0": common::host } });
    };
}

/// Parses the configuration, and sends any later panic's message to the host.
pub fn start<T: DeserializeOwned>(config: &str) -> Result<T, String> {
    std::panic::set_hook(Box::new(|panic| host::log(host::Level::Error, &panic.to_string())));
    let config = serde_json::from_str(config).and_then(serde_json::from_value);
    config.map_err(|error| error.to_string())
}

/// The capture that the configuration names, or else the only one.
pub fn capture(name: Option<&str>) -> Result<host::CaptureInfo, String> {
    let mut captures = host::captures();
    let names: Vec<_> = captures.iter().map(|capture| capture.name.clone()).collect();
    captures.retain(|capture| name.is_none_or(|name| name == capture.name));
    match <[_; 1]>::try_from(captures) {
        Ok([capture]) => Ok(capture),
        Err(_) => Err(format!("set `capture` to one of the captures, which are {names:?}")),
    }
}

/// The row of a capture's frames that holds a layer, which counts from the end if negative.
/// Without a layer, the last row.
pub fn row_of(capture: &host::CaptureInfo, layer: Option<i64>) -> Result<u32, String> {
    let Some(layer) = layer else { return Ok(capture.layers.len() as u32 - 1) };
    let wanted = if layer < 0 { layer + i64::from(host::model().layers) } else { layer };
    let row = capture.layers.iter().position(|&held| held.map(i64::from) == Some(wanted));
    row.map(|row| row as u32).ok_or_else(|| format!("the capture `{}` does not have layer {layer}", capture.name))
}

/// An array of a granted `.npz` file, or the only one of a `.npy` file, whatever its number type.
pub fn array(file: &str, name: &str) -> Result<ArrayD<f64>, String> {
    let mut bytes = host::read_file(file)?;
    if let Ok(mut archive) = ZipArchive::new(Cursor::new(bytes.clone())) {
        let mut member =
            archive.by_name(&format!("{name}.npy")).map_err(|_| format!("the file `{file}` has no array `{name}`"))?;
        bytes.clear();
        member.read_to_end(&mut bytes).map_err(|error| format!("the file `{file}` is damaged: {error}"))?;
    }
    macro_rules! read {
        ($type:ty) => {
            ArrayD::<$type>::read_npy(&bytes[..]).ok().map(|array| array.mapv(|value| value as f64))
        };
    }
    let array = read!(f32).or_else(|| read!(f64)).or_else(|| read!(i64)).or_else(|| read!(i32));
    let array = array.ok_or_else(|| format!("the file `{file}` has no array `{name}` of 32- or 64-bit numbers"))?;
    match array.iter().all(|value| value.is_finite()) {
        true => Ok(array),
        false => Err(format!("`{name}` in the file `{file}` is not finite")),
    }
}

/// Summed in `f64`.
pub fn dot<A: Copy + Into<f64>>(a: &[A], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| a.into() * f64::from(b)).sum()
}
