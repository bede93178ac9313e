//! The mean and variance of each value of each layer, over all frames, by Welford's method.

use std::sync::Mutex;

use common::host::{self, CaptureInfo, Frame, Prompt};
use exports::tapline::plugin::sink::Guest;
use ndarray_npy::WriteNpyExt;

common::bindings!("sink-plugin");

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {}

struct Sums {
    capture: CaptureInfo,
    frames: u64,
    mean: Vec<f64>,
    /// Squared distances from the mean.
    squares: Vec<f64>,
}

static SUMS: Mutex<Vec<Sums>> = Mutex::new(Vec::new());

struct Stats;

export!(Stats);

impl Guest for Stats {
    fn open(config: String) -> Result<(), String> {
        common::start::<Config>(&config)?;
        SUMS.lock().unwrap().extend(host::captures().into_iter().map(|capture| {
            let zeros = vec![0.0; capture.layers.len() * capture.width as usize];
            Sums { capture, frames: 0, mean: zeros.clone(), squares: zeros }
        }));
        Ok(())
    }

    fn write(_: &Prompt, frame: &Frame) -> Result<(), String> {
        let (name, mut all) = (frame.capture(), SUMS.lock().unwrap());
        let sums = all.iter_mut().find(|sums| sums.capture.name == name).ok_or("a frame of an unknown capture")?;
        sums.frames += 1;
        for ((mean, squares), value) in sums.mean.iter_mut().zip(&mut sums.squares).zip(frame.values()) {
            let distance = f64::from(value) - *mean;
            *mean += distance / sums.frames as f64;
            *squares += distance * (f64::from(value) - *mean);
        }
        Ok(())
    }

    fn finish(_: &Prompt) -> Result<(), String> {
        Ok(())
    }

    fn close() -> Result<(), String> {
        let mut summary = serde_json::Map::new();
        for Sums { capture, frames, mean, squares } in SUMS.lock().unwrap().drain(..) {
            if frames > 0 {
                save(&capture, "mean", mean)?;
                save(&capture, "variance", squares.iter().map(|sum| sum / frames as f64).collect())?;
            }
            summary.insert(capture.name, serde_json::json!({"frames": frames, "layers": capture.layers}));
        }
        host::append_output("stats.json", format!("{:#}\n", serde_json::Value::from(summary)).as_bytes())
    }
}

fn save(capture: &CaptureInfo, what: &str, values: Vec<f64>) -> Result<(), String> {
    let array = ndarray::Array2::from_shape_vec((capture.layers.len(), capture.width as usize), values);
    let mut bytes = Vec::new();
    array.map_err(|error| error.to_string())?.write_npy(&mut bytes).map_err(|error| error.to_string())?;
    host::append_output(&format!("{}.{what}.npy", capture.name), &bytes)
}
