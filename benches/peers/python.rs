//! The peers that are written in Python, in one process that keeps their models loaded.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use ndarray::{Array2, Array4};
use serde_json::{Value as Json, from_value, json};
use tempfile::TempDir;

use super::{Captured, Generated, Reading, Writing};

pub struct Python {
    child: Child,
    dir: TempDir,
}

impl Python {
    pub fn start(threads: usize) -> Self {
        let mut command = Command::new(super::program("python"));
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/python.py")).arg(threads.to_string());
        command
            .env("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            .env("TRANSFORMERS_VERBOSITY", "error")
            .env("TQDM_DISABLE", "1");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut python = Self { child, dir: TempDir::new().unwrap() };
        // Its imports take seconds of CPU, during which nothing else should be timed.
        python.peak();
        python
    }

    pub fn capture(&mut self, peer: &str, work: &Reading) -> Captured {
        self.capture_as(json!({"peer": peer}), work)
    }

    /// Tuned Transformers, on any model and with any type of weights.
    pub fn capture_with(&mut self, model: &str, dtype: &str, work: &Reading) -> Captured {
        self.capture_as(json!({"peer": "tuned", "model": model, "dtype": dtype}), work)
    }

    /// The types in which Transformers may be fastest on this CPU, f32 first, and the operations that a token takes.
    pub fn describe(&mut self, model: &str, work: &Reading) -> (Vec<String>, f64) {
        let request = json!({"model": model, "layer": work.layer, "length": work.prompts[0].len()});
        from_value(self.call("describe", request)).unwrap()
    }

    pub fn save_experts(&mut self, folder: &Path) {
        self.call("save_experts", json!({"folder": folder}));
    }

    fn capture_as(&mut self, how: Json, Reading { prompts, layer, whole, every, .. }: &Reading) -> Captured {
        let out = self.dir.path().join("rows.npy");
        let request =
            json!({"how": how, "prompts": prompts, "layer": layer, "whole": whole, "every": every, "out": out});
        let mut answer = self.call("capture", request);
        Captured {
            seconds: answer["seconds"].as_f64().unwrap(),
            numbers: from_value(answer["numbers"].take()).unwrap(),
            values: ndarray_npy::read_npy::<_, Array2<f32>>(out).unwrap().into_iter().collect(),
        }
    }

    /// Also returns the states, as (answers, tokens, layers, width).
    pub fn generate(&mut self, dtype: &str, Writing { prompts, tokens, banned }: &Writing) -> (Generated, Array4<f32>) {
        let out = self.dir.path().join("states.npy");
        let request = json!({"prompts": prompts, "tokens": tokens, "banned": banned, "dtype": dtype, "out": out});
        let mut answer = self.call("generate", request);
        let (seconds, answers) = (answer["seconds"].as_f64().unwrap(), from_value(answer["answers"].take()).unwrap());
        (Generated { seconds, answers }, ndarray_npy::read_npy(out).unwrap())
    }

    /// The machine's operations a second, and those that one token takes in one block's matrices.
    pub fn peak(&mut self) -> [f64; 2] {
        let answer = self.call("peak", json!({}));
        ["peak", "block"].map(|key| answer[key].as_f64().unwrap())
    }

    /// The seconds that a call takes, and the matrix that it saves as `out`.
    pub fn matrix(&mut self, name: &str, mut request: Json) -> (f64, Vec<f32>) {
        let out = self.dir.path().join("matrix.npy");
        request["out"] = json!(out);
        let seconds = self.call(name, request)["seconds"].as_f64().unwrap();
        (seconds, ndarray_npy::read_npy::<_, Array2<f32>>(out).unwrap().into_iter().collect())
    }

    fn call(&mut self, name: &str, arguments: Json) -> Json {
        let mut line = String::new();
        writeln!(self.child.stdin.as_mut().unwrap(), "{}", json!([name, arguments])).unwrap();
        BufReader::new(self.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the Python peer answers")
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        self.child.wait().unwrap();
    }
}
