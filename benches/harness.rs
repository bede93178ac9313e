//! Runs pipelines through the real command, and reads what they made.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ndarray::Array3;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tapline::models::{self, OnProgress, Source, Weights};
use tempfile::TempDir;

use crate::table::Table;

pub const SMOL: &str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
pub const GPT2: &str = "hf:openai-community/gpt2";

/// The relative L2 error within which two rows are equal.
pub const TOLERANCE: f32 = 5e-3;

pub struct Bench {
    dir: TempDir,
    pub rounds: usize,
    pub threads: usize,
    /// Peers run one in so many of their batches.
    pub every: usize,
}

/// A run folder, removed when dropped.
pub struct Run {
    pub dir: PathBuf,
    pub manifest: Json,
    /// The process's peak resident memory in MiB. Zero where there is no `/proc`.
    pub peak: f64,
    /// The seconds from the process's start to its end.
    pub wall: f64,
}

impl Bench {
    pub fn new(rounds: usize, threads: usize, every: usize) -> Self {
        Self { dir: TempDir::new().unwrap(), rounds: rounds.max(1), threads: threads.max(1), every: every.max(1) }
    }

    pub fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    pub fn run(&self, pipeline: &Json, sets: &[&str]) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tapline"));
        command.arg("run").arg(self.write("pipeline.yaml", &pipeline.to_string())).current_dir(self.dir.path());
        let threads = format!("session.threads={}", self.threads);
        command.args([&threads, "model.gpu_layers=0"].iter().chain(sets).flat_map(|set| ["--set", set]));
        let (clock, (running, has_ended)) = (Instant::now(), mpsc::channel::<()>());
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (process, mut peak) = (child.id(), 0.0);
        let watcher = std::thread::spawn(move || {
            while has_ended.recv_timeout(Duration::from_millis(100)) == Err(mpsc::RecvTimeoutError::Timeout) {
                peak = memory(process, "VmHWM").unwrap_or(peak);
            }
            peak
        });
        let (output, wall) = (child.wait_with_output().unwrap(), clock.elapsed().as_secs_f64());
        drop(running);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let dir = self.dir.path().join(String::from_utf8(output.stdout).unwrap().trim());
        let manifest = serde_json::from_slice(&fs::read(dir.join("manifest.json")).unwrap()).unwrap();
        Run { manifest, dir, peak: watcher.join().unwrap(), wall }
    }

    /// The command that serves what has been written.
    pub fn serve(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tapline"));
        command.args(["serve", "."]).current_dir(self.dir.path());
        command
    }

    /// Prints the medians of a pair of measurements, and the median and range of their ratio.
    pub fn compare(&self, title: &str, unit: &str, mut measure: impl FnMut() -> [f64; 2]) {
        let mut table = Table::default();
        for [first, second] in (0..self.rounds).map(|_| measure()) {
            table.add("first", first).add("second", second);
        }
        let [first, second] = ["first", "second"].map(|name| table.median(name));
        println!("{title}: {}; {first:.2} against {second:.2} {unit}", table.ratio("first", "second"));
    }
}

impl Run {
    /// One field of each prompt's result.
    pub fn results<T: DeserializeOwned>(&self, field: &str) -> Vec<T> {
        let results = fs::read_to_string(self.dir.join("results.jsonl")).unwrap();
        let read = |line| serde_json::from_value(serde_json::from_str::<Json>(line).unwrap()[field].take()).unwrap();
        results.lines().map(read).collect()
    }

    /// Those of the capture `x`, end to end.
    pub fn values(&self) -> Vec<f32> {
        ndarray_npy::read_npy::<_, Array3<f32>>(self.dir.join("x.npy")).unwrap().into_raw_vec_and_offset().0
    }

    /// How long it took, without loading the model.
    pub fn seconds(&self) -> f64 {
        self.manifest["timings"]["run"].as_f64().unwrap()
    }

    /// A count of the manifest for each second.
    pub fn rate(&self, count: &str) -> f64 {
        self.manifest.pointer(count).unwrap().as_f64().unwrap() / self.seconds()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.dir).unwrap();
    }
}

/// A line of the process's status, in MiB.
pub fn memory(process: u32, key: &str) -> Option<f64> {
    let status = fs::read_to_string(Path::new("/proc").join(process.to_string()).join("status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}

/// SmolLM2 as tapline imports it.
pub fn gguf(weights: Weights) -> PathBuf {
    gguf_of(SMOL, weights)
}

pub fn gguf_of(source: &str, weights: Weights) -> PathBuf {
    let progress: OnProgress = Arc::new(|_| {});
    models::locate(&Source::parse(source, Path::new("")).unwrap(), weights, &progress).unwrap().path().to_owned()
}

/// The largest relative L2 error among rows that lie end to end. It is NaN if any is.
pub fn worst_error(found: &[f32], expected: &[f32], width: usize) -> f32 {
    assert_eq!(found.len(), expected.len());
    let error = |(found, expected): (&[f32], &[f32])| {
        let distance: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (distance / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt().abs()
    };
    found.chunks(width).zip(expected.chunks(width)).map(error).max_by(f32::total_cmp).unwrap_or(0.0)
}
