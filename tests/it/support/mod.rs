//! Drives the real command in a folder of its own, and reads what it wrote.

pub mod host;
#[cfg(all(target_os = "linux", not(any(feature = "cuda", feature = "vulkan"))))]
pub mod mock_gpu;
pub mod mock_hub;
pub mod tiny;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ndarray::{Array3, ArrayView3, Axis};
use serde_json::Value as Json;
use tapline::llama::Model;
use tapline::models::{self, Source, Weights};
use tempfile::TempDir;

pub const SMOL: &str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
pub const GPT2: &str = "hf:openai-community/gpt2";

pub const VLM: &str = "hf:HuggingFaceTB/SmolVLM-256M-Instruct";
/// A pipeline for [`Work::with_flat_model`].
pub const FLAT: &str = "model: {source: tiny.gguf}\nprompts: {items: [q]}";

/// The relative L2 error within which two rows are equal.
pub const TOLERANCE: f32 = 5e-3;

/// `make test-gpu` runs some tests again with only so many layers on the GPU.
pub fn split() -> Option<u32> {
    std::env::var("TAPLINE_TEST_GPU_LAYERS").ok().map(|layers| layers.parse().unwrap())
}

pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_json(path: impl AsRef<Path>) -> Json {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn load(source: &str, weights: Weights) -> Model {
    let progress: models::OnProgress = Arc::new(|_| {});
    let located = models::locate(&Source::parse(source, Path::new("")).unwrap(), weights, &progress).unwrap();
    Model::load(located.path(), &Default::default()).unwrap()
}

/// A working folder.
pub struct Work {
    dir: Arc<TempDir>,
    env: Vec<(String, String)>,
    /// The words that start tapline.
    program: Vec<String>,
}

/// How a command ended.
#[derive(Debug)]
pub struct Exit {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Work {
    pub fn new() -> Self {
        // `make test-aarch64` names an emulator and another build.
        let program = match std::env::var("TAPLINE_TEST_PROGRAM") {
            Ok(words) => words.split(' ').map(String::from).collect(),
            Err(_) => vec![env!("CARGO_BIN_EXE_tapline").into()],
        };
        Self { dir: Arc::new(TempDir::new().unwrap()), env: Vec::new(), program }
    }

    /// With `tiny.gguf`, a random Llama whose tokens are bytes.
    pub fn with_tiny_model() -> Self {
        let work = Self::new();
        tiny::Tiny::new("llama").write(&work.path("tiny.gguf"));
        work
    }

    /// Like [`Self::with_tiny_model`], but every logit is zero.
    pub fn with_flat_model() -> Self {
        let work = Self::new();
        tiny::Tiny::flat().write(&work.path("tiny.gguf"));
        work
    }

    /// With empty caches, which go when it does.
    pub fn with_own_caches(mut self) -> Self {
        for (variable, folder) in [("TAPLINE_CACHE", "cache"), ("HF_HOME", "hf"), ("HF_HUB_CACHE", "hf/hub")] {
            self.env.push((variable.into(), self.path(folder).display().to_string()));
        }
        self
    }

    pub fn set_env(&mut self, variable: &str, value: &str) {
        self.env.push((variable.into(), value.into()));
    }

    #[cfg(target_os = "linux")]
    pub fn run_with(&mut self, program: &[&str]) {
        self.program = program.iter().map(|word| word.to_string()).collect();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program[0]);
        command.args(&self.program[1..]);
        command.args(arguments).current_dir(self.dir.path()).env_remove("TAPLINE_LOG").envs(self.env.iter().cloned());
        command
    }

    pub fn tapline(&self, arguments: &[&str]) -> Exit {
        let output = self.command(arguments).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let status = output.status.code().filter(|&status| status <= 2);
        Exit {
            status: status.unwrap_or_else(|| panic!("tapline crashed ({}):\n{stderr}", output.status)),
            stdout,
            stderr,
        }
    }

    /// Runs a command line, split at its spaces, that must succeed, and returns what it prints.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let exit = self.tapline(&Vec::from_iter(line.split(' ')));
        assert_eq!(exit.status, 0, "{}", exit.stderr);
        exit.stdout
    }

    /// Expects such a line to be refused as wrong, with a message that has `part`.
    #[track_caller]
    pub fn wrong(&self, line: &str, part: &str) {
        let exit = self.tapline(&Vec::from_iter(line.split(' ')));
        assert_eq!(exit.status, 2, "{line}: {}", exit.stderr);
        assert_mentions(&exit.stderr, &[part]);
    }

    /// Runs Python with NumPy here, and parses the JSON that it prints, if any.
    pub fn numpy(&self, script: &str) -> Json {
        let output = self.python(&["-c", &format!("import json, numpy as np\n{script}")]);
        if output.is_empty() { Json::Null } else { serde_json::from_str(&output).unwrap() }
    }

    /// Serves the folder `served`.
    pub fn serve(&self) -> host::Host {
        fs::create_dir_all(self.path("served")).unwrap();
        host::Host::start(self.command(&["serve", "served"]))
    }

    /// Runs Python here, with the tools that `make test` provides, and returns what it prints.
    pub fn python(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("python3");
        let output = command.args(arguments).env("no_proxy", "127.0.0.1").current_dir(self.path("")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a script of `tests/reference` here, in the Python that `make test-peers` provides. It is told where tapline is.
    pub fn check_with_peers(&self, script: &str) {
        let mut python = Command::new(Path::new(&std::env::var("PEERS").unwrap()).join("bin/python"));
        python.arg(repo("tests/reference").join(script)).arg(&self.program[0]).current_dir(self.path(""));
        assert!(python.status().unwrap().success());
    }

    /// Runs `yaml` as `pipeline.yaml`, with each of `sets` as a `--set`.
    pub fn try_run(&self, yaml: &str, sets: &[&str]) -> Exit {
        self.write("pipeline.yaml", yaml);
        self.try_run_file(Path::new("pipeline.yaml"), &[], sets)
    }

    pub fn run(&self, yaml: &str, sets: &[&str]) -> Run {
        self.finished(self.try_run(yaml, sets))
    }

    /// Runs a pipeline of the repository.
    pub fn run_example(&self, name: &str, sets: &[&str]) -> Run {
        self.finished(self.try_run_file(&repo(&format!("pipelines/{name}.yaml")), &[], sets))
    }

    /// Expects a run to end with `status` and leave no run folder, and returns its message.
    pub fn refused(&self, status: i32, yaml: &str, sets: &[&str]) -> String {
        let folders = || fs::read_dir(self.path("runs")).map_or(0, Iterator::count);
        let before = folders();
        let exit = self.try_run(yaml, sets);
        assert_eq!((exit.status, exit.stdout.as_str(), folders()), (status, "", before), "{}", exit.stderr);
        exit.stderr
    }

    pub fn finished(&self, exit: Exit) -> Run {
        assert_eq!(exit.status, 0, "{}", exit.stderr);
        self.open(exit.stdout.lines().last().unwrap())
    }

    /// Waits until the latest checkpoint of the run that is to be `folder` is as wanted.
    pub fn checkpoint(&self, folder: &str, is_wanted: impl Fn(&Json) -> bool) -> Json {
        let (clock, path) = (Instant::now(), self.path(&format!("{folder}.partial/.resume/checkpoint.json")));
        loop {
            let read = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
            if let Some(checkpoint) = read.filter(&is_wanted) {
                return checkpoint;
            }
            assert!(clock.elapsed() < Duration::from_secs(120) && !self.path(folder).exists());
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Starts or resumes the run `folder`, and kills it once its checkpoint is as wanted.
    pub fn kill_when(&self, pipeline: &str, folder: &str, is_wanted: impl Fn(&Json) -> bool) {
        let mut command = self.command(&["run", pipeline, "--out", folder, "--resume"]);
        let mut child =
            command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn().unwrap();
        self.checkpoint(folder, is_wanted);
        child.kill().and(child.wait()).unwrap();
    }

    pub fn open(&self, folder: &str) -> Run {
        Run { dir: self.path(folder), _work: self.dir.clone() }
    }

    pub fn try_run_file(&self, path: &Path, flags: &[&str], sets: &[&str]) -> Exit {
        let split = split().map(|layers| format!("model.gpu_layers={layers}"));
        let sets = split.as_deref().into_iter().chain(sets.iter().copied()).flat_map(|set| ["--set", set]);
        self.tapline(
            &["run", path.to_str().unwrap()].into_iter().chain(flags.iter().copied()).chain(sets).collect::<Vec<_>>(),
        )
    }
}

/// A run folder.
pub struct Run {
    pub dir: PathBuf,
    _work: Arc<TempDir>,
}

impl Run {
    pub fn array(&self, name: &str) -> Array3<f32> {
        ndarray_npy::read_npy(self.dir.join(format!("{name}.npy"))).unwrap()
    }

    pub fn bytes(&self, file: &str) -> Vec<u8> {
        fs::read(self.dir.join(file)).unwrap()
    }

    /// Every file but the manifest, with its bytes.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let paths = glob::glob(self.dir.join("**/*").to_str().unwrap()).unwrap().map(Result::unwrap);
        let name = |path: PathBuf| path.strip_prefix(&self.dir).unwrap().display().to_string();
        let names = paths.filter(|path| path.is_file()).map(name).filter(|name| name != "manifest.json");
        names.map(|name| (name.clone(), self.bytes(&name))).collect()
    }

    pub fn lines(&self, file: &str) -> Vec<Json> {
        fs::read_to_string(self.dir.join(file))
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// One field of each line of a capture's index.
    pub fn index(&self, name: &str, field: &str) -> Json {
        self.lines(&format!("{name}.index.jsonl")).iter().map(|line| line[field].clone()).collect()
    }

    /// One field of each result.
    pub fn results(&self, field: &str) -> Json {
        self.lines("results.jsonl").iter().map(|line| line[field].clone()).collect()
    }

    pub fn manifest(&self) -> Json {
        read_json(self.dir.join("manifest.json"))
    }
}

/// A three-axis `.npy` of 16-bit values, which `ndarray-npy` does not read as floats.
pub fn read_half(path: &Path, descr: &str, decode: fn(u16) -> f32) -> Array3<f32> {
    let bytes = fs::read(path).unwrap();
    let mut data = &bytes[..];
    let header = ndarray_npy::npy::header::Header::from_reader(&mut data).unwrap();
    assert_eq!(header.type_descriptor.as_string().unwrap(), descr);
    let values = data.as_chunks().0.iter().map(|&bits| decode(u16::from_le_bytes(bits))).collect();
    Array3::from_shape_vec(<[usize; 3]>::try_from(header.shape).unwrap(), values).unwrap()
}

pub fn read_f16(path: &Path) -> Array3<f32> {
    read_half(path, "<f2", |bits| half::f16::from_bits(bits).to_f32())
}

/// Each row's relative L2 error.
pub fn row_errors(found: ArrayView3<f32>, expected: ArrayView3<f32>) -> Vec<f32> {
    assert_eq!(found.shape(), expected.shape());
    assert!(!found.is_empty());
    let norms = |array: Array3<f32>| array.mapv(|value| value * value).sum_axis(Axis(2)).mapv(f32::sqrt);
    let errors = (norms(&found - &expected) / norms(expected.to_owned())).into_iter().collect::<Vec<_>>();
    assert!(errors.iter().all(|error| error.is_finite()));
    errors
}

#[track_caller]
pub fn assert_equal(found: ArrayView3<f32>, expected: ArrayView3<f32>) {
    let worst = row_errors(found, expected).into_iter().fold(0.0, f32::max);
    eprintln!("worst relative error: {worst:.1e}");
    assert!(worst < TOLERANCE, "a row is off by {worst}");
}

/// Every row fails the tolerance.
#[track_caller]
pub fn assert_different(found: ArrayView3<f32>, expected: ArrayView3<f32>) {
    let best = row_errors(found, expected).into_iter().fold(f32::MAX, f32::min);
    assert!(best > TOLERANCE, "a row is within {best}");
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "no {part:?} in:\n{message}");
    }
}

/// Token ids that differ from position to position and from seed to seed, valid in every model here.
pub fn ids(seed: u32, count: u32) -> Vec<i32> {
    (0..count).map(|position| (40 + (seed * 31 + position * 7 + position * position) % 200) as i32).collect()
}

/// A `--set` for prompts given as token ids.
pub fn id_prompts(prompts: &[Vec<i32>]) -> String {
    format!("prompts.items={}", Json::from_iter(prompts.iter().map(|ids| serde_json::json!({"token_ids": ids}))))
}

/// A `--set` for a sampler that can only write `text`.
pub fn forcing(text: &str) -> String {
    format!(
        "generate.sampler={}",
        serde_json::json!([{"grammar": {"gbnf": format!("root ::= {}", Json::from(text))}}, "greedy"])
    )
}
