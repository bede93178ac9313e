//! Starts the jobs that run a pipeline: into memory, or into a run folder.

use std::collections::VecDeque;
use std::path::PathBuf;

use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::buffer::Buffer;
use super::collect::Collector;
use super::failure::{parse, to_json};
use super::job::Link;
use super::model::Model;
use super::{Failure, Job, call, process};
use crate::engine::{Dtype, Frame, Stats, Step};
use crate::output::{Shard, npy};
use crate::pipeline::Pipeline;
use crate::prompt::{Columns, Record};
use crate::runner::{Event, Prepared, RunOptions, Runner, StreamOptions, SurveyedInput};

/// A batch is sent before it has all of its prompts, once its arrays take so many bytes.
const BATCH_BYTES: usize = 64 << 20;

/// A pipeline as Python describes it.
#[derive(Deserialize)]
struct PipelineArguments {
    /// The path of a YAML file, or else the keys.
    source: Json,
    overrides: Vec<String>,
    /// The names of the functions that `call` has.
    functions: Vec<String>,
}

impl PipelineArguments {
    fn build(self, link: &Link) -> Result<Pipeline, Failure> {
        let mut pipeline = match self.source {
            Json::String(path) => Pipeline::load(path.as_ref(), &self.overrides)?,
            keys => Pipeline::from_value_with(keys, &self.overrides)?,
        };
        call::attach(&mut pipeline, self.functions, link);
        Ok(pipeline)
    }
}

#[derive(Deserialize)]
struct StreamArguments {
    pipeline: PipelineArguments,
    /// The first of Python's prompts. Without them, the input is the pipeline's own.
    rows: Option<Rows>,
    /// The prompts in each `batch` message. Without it, all come with the last message.
    batch_size: Option<u64>,
    /// Whether each generated token is sent as a `step` message.
    steps: bool,
}

#[derive(Deserialize)]
struct Rows {
    rows: VecDeque<Columns>,
    is_last: bool,
}

/// Starts a job whose output stays in memory. Its result is the last batch, and the folder that any sinks wrote. If it
/// fails, it first sends the prompts that had finished as a batch.
#[pyfunction]
pub fn stream(model: &Model, arguments: &[u8]) -> Result<Job, Failure> {
    let (model, StreamArguments { pipeline, rows, batch_size, steps }) = (model.shared()?, parse(arguments)?);
    Job::start(move |link| {
        let mut pipeline = pipeline.build(link)?;
        pipeline.is_given_records = rows.is_some();
        pipeline.check_streamed(rows.is_some())?;
        let own = rows.is_none().then(|| SurveyedInput::read(&pipeline)).transpose()?;
        let records = rows.map(|first| Box::new(records(first, link.clone()).take(pipeline.limit())) as _);
        let options = StreamOptions { records, cancel: link.cancel.clone(), ..StreamOptions::default() };
        model.with_runner(link, |runner| {
            let prepared = runner.prepare(&pipeline)?;
            let mut output = Output::new(link, &prepared, batch_size, steps);
            let summary =
                runner.stream_prepared(&prepared, own, options, &mut |event, stats| output.take(event, stats));
            let summary = summary.inspect_err(|_| output.send_batch())?;
            if summary.totals.prompts == 0 {
                return Err(pipeline.problem(&["prompts"], "there are no prompts").into());
            }
            let sink_dir = summary.dir.map(|dir| std::path::absolute(&dir).unwrap_or(dir));
            // These sums cannot be split by prompt, so a stream's batches have none.
            if batch_size.is_none() {
                output.collector.totals.reconstructions = summary.totals.reconstructions;
            }
            Ok((output.collector.take(&summary.stats, summary.dropped_tokens), sink_dir))
        })
    })
}

/// Asks Python for more rows whenever those at hand are used up.
fn records(mut at_hand: Rows, link: Link) -> impl Iterator<Item = Record> + Send {
    std::iter::from_fn(move || {
        while at_hand.rows.is_empty() && !at_hand.is_last {
            at_hand = parse(&link.ask("rows", ())?).map_err(|failure| link.fail(failure)).ok()?;
        }
        Some(Record { columns: at_hand.rows.pop_front()?, ..Record::default() })
    })
}

/// Turns a job's events into messages.
struct Output<'a> {
    link: &'a Link,
    prepared: &'a Prepared,
    collector: Collector,
    batch_size: Option<u64>,
    sends_steps: bool,
    total: Option<u64>,
    /// What the engine has done so far.
    stats: Stats,
}

impl<'a> Output<'a> {
    fn new(link: &'a Link, prepared: &'a Prepared, batch_size: Option<u64>, sends_steps: bool) -> Self {
        let collector = Collector::new(prepared.empty_manifest(0, String::new()), Stats::default());
        Self { link, prepared, collector, batch_size, sends_steps, total: None, stats: Stats::default() }
    }

    fn take(&mut self, event: Event, stats: &Stats) {
        self.stats.clone_from(stats);
        match event {
            Event::Started { total } => self.total = total,
            Event::Progress { done } => self.link.show("", "prompts", done, self.total),
            Event::Step(step) if self.sends_steps => self.link.tell("step", self.describe(step)),
            Event::Finished(outcome, frames) => {
                self.collector.add(*outcome, frames);
                let is_full = |size| self.collector.prompts() >= size || self.collector.bytes() >= BATCH_BYTES;
                if self.batch_size.is_some_and(is_full) {
                    self.send_batch();
                }
            }
            _ => {}
        }
    }

    fn send_batch(&mut self) {
        if self.collector.prompts() > 0 {
            self.link.tell("batch", self.collector.take(&self.stats, None));
        }
    }

    /// A step's JSON, and its frames by capture, each with its ids.
    fn describe(&self, step: Step) -> (String, Vec<(String, Buffer, Option<Buffer>)>) {
        let Step { prompt, token, text, thoughts, is_thought, logprob, frames, finish, .. } = step;
        let frame = |Frame { capture, values, .. }: Frame| {
            let capture = &self.prepared.resolved.plan.captures[capture];
            let ((values, ids), shape) = (capture.split(&values), || vec![capture.sites.len(), capture.width()]);
            let ids = (!ids.is_empty()).then(|| Buffer::of_ids(npy::id_bytes(ids), shape()));
            (capture.name.clone(), Buffer::new(values.to_vec(), Dtype::F32, shape()), ids)
        };
        let fields = json!({
            "prompt": prompt, "token_id": token, "text": text, "thoughts": thoughts, "is_thought": is_thought,
            "logprob": logprob, "finish": finish,
        });
        (to_json(&fields), frames.into_iter().map(frame).collect())
    }
}

#[derive(Deserialize)]
struct WriteArguments {
    pipeline: PipelineArguments,
    out: Option<PathBuf>,
    resume: bool,
    shard: Option<String>,
    verify: u64,
}

/// Starts what `tapline run` does, on a loaded model if one is given. Its result is the folder.
#[pyfunction]
pub fn write(model: Option<&Model>, arguments: &[u8]) -> Result<Job, Failure> {
    let (model, WriteArguments { pipeline, out, resume, shard, verify }) =
        (model.map(Model::shared).transpose()?, parse(arguments)?);
    let shard = shard.as_deref().map(Shard::parse_flag).transpose().map_err(Failure::usage)?;
    Job::start(move |link| {
        let (pipeline, options) =
            (pipeline.build(link)?, RunOptions { out, resume, shard, verify, cancel: link.cancel.clone() });
        let run = |runner: &mut Runner| write_with(runner, &pipeline, options, link);
        match model {
            Some(model) => model.with_runner(link, run),
            None => run(&mut process::runner().on_download(link.on_download())),
        }
    })
}

fn write_with(runner: &mut Runner, pipeline: &Pipeline, options: RunOptions, link: &Link) -> Result<PathBuf, Failure> {
    let (mut point, mut prompts, mut objection, verifies) = (String::new(), None, None, options.verify > 0);
    let on_event = |event: Event| match event {
        Event::SweepPoint(name) => point = name,
        Event::Started { total } => prompts = total,
        Event::Progress { done } => link.show(&point, "prompts", done, prompts),
        Event::Written(report) => {
            report.unverified().filter(|_| verifies).inspect(|why| tracing::warn!("{why}"));
            objection = objection.take().or(report.objection().map(|why| format!("{}: {why}", report.dir.display())));
        }
        _ => {}
    };
    let dir = match pipeline.is_sweep() {
        true => runner.sweep(pipeline, options, on_event)?.dir,
        false => runner.run(pipeline, options, on_event)?.dir,
    };
    objection.map_or(Ok(dir), |why| Err(Failure::run(why)))
}
