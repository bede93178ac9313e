//! Generation as an iterator.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Engine, Hooks, Job, JobError, Plan, Step, TaskId};
use crate::prompt::Record;

/// The steps of one prompt's generation; see [`Engine::generate`]. Dropping it frees its sequence.
pub struct Stream<'a> {
    engine: &'a mut Engine,
    job: Job,
    /// `None` once the generation has ended.
    task: Option<TaskId>,
    steps: VecDeque<Step>,
}

impl Engine {
    /// Generates for one record, on an engine that has nothing else to do. The last step has a
    /// `finish`. The cache keeps the sequence, so a next prompt that extends it starts from there.
    ///
    /// ```no_run
    /// use tapline::engine::{Engine, Generation, Plan};
    /// use tapline::llama::{Chain, Model};
    /// use tapline::prompt::Record;
    ///
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let model = Model::load("model.gguf", &Default::default())?;
    /// let mut generation = Generation::new(Chain::greedy(&model)?);
    /// generation.max_tokens = Some(32);
    /// let plan = Plan { generate: Some(generation.into()), ..Plan::default() };
    ///
    /// let mut engine = Engine::new(&model, Default::default())?;
    /// for step in engine.generate(plan, &Record::from_text(0, "Once upon a time"))? {
    ///     print!("{}", step?.text);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn generate(&mut self, plan: Plan, record: &Record) -> Result<Stream<'_>, JobError> {
        if plan.generate.is_none() || !self.is_idle() {
            return Err(JobError::Part("`generate` needs a plan that generates, and an idle engine".into()));
        }
        let plan = Arc::new(Plan { on_error: super::OnError::Fail, ..plan });
        let mut job = Job::new(plan, self.model(), self.context(), Hooks { keep_steps: true, ..Hooks::default() });
        let task = job.add(record)?;
        let id = task.as_ref().map(|task| task.id);
        self.submit(Vec::from_iter(task))?;
        Ok(Stream { engine: self, job, task: id, steps: VecDeque::new() })
    }
}

impl Stream<'_> {
    fn end(&mut self) {
        self.task.take().inspect(|&task| self.engine.cancel(task));
    }
}

impl Iterator for Stream<'_> {
    type Item = Result<Step, JobError>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.steps.is_empty() && !self.engine.is_idle() {
            if let Err(error) = self.job.step(self.engine) {
                self.end();
                return Some(Err(error));
            }
            self.steps.extend(self.job.take_steps());
        }
        self.steps.pop_front().map(Ok)
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
