//! Work on a thread of its own, and the messages between that thread and Python.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::Failure;
use super::process::{self, Warnings};
use crate::models::{OnProgress, Progress};
use crate::runner::{CancelToken, large_stack_thread};

/// A value that becomes a Python object on Python's thread.
type Payload = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

struct Message {
    /// Tells Python what the payload is. The last message is `done`.
    kind: &'static str,
    payload: Result<Payload, Failure>,
    /// Where the answer goes, if the sender waits for one.
    reply_to: Option<Sender<Vec<u8>>>,
}

fn payload(value: impl for<'py> IntoPyObject<'py> + Send + 'static) -> Payload {
    Box::new(move |py| value.into_py_any(py))
}

/// What a job is doing, the unit in which that is counted, and how many are done of how many.
type Activity = (String, &'static str, u64, Option<u64>);

/// Python's end of a job.
#[pyclass(frozen, weakref, module = "tapline._native")]
pub struct Job {
    /// None once the job has been stopped.
    messages: Mutex<Option<Receiver<Message>>>,
    reply_to: Mutex<Option<Sender<Vec<u8>>>>,
    /// It is closed when the work has ended.
    ended: Mutex<Receiver<Infallible>>,
    activity: Arc<Mutex<Option<Activity>>>,
    cancel: CancelToken,
    warnings: Warnings,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.cancel.abort();
    }
}

/// The working thread's end of a job.
#[derive(Debug, Clone)]
pub struct Link {
    /// It holds no message, so a job gets ahead of Python by one at most.
    messages: SyncSender<Message>,
    activity: Arc<Mutex<Option<Activity>>>,
    pub cancel: CancelToken,
}

impl Job {
    /// Starts `work`. Its result is the payload of the last message.
    pub fn start<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        work: impl FnOnce(&Link) -> Result<T, Failure> + Send + 'static,
    ) -> Result<Self, Failure> {
        process::enter()?;
        let ((sender, messages), (is_working, ended)) = (mpsc::sync_channel(0), mpsc::channel());
        let link = Link { messages: sender, activity: Arc::default(), cancel: CancelToken::new() };
        let (activity, cancel) = (link.activity.clone(), link.cancel.clone());
        let warnings = Warnings::default();
        let gathered = warnings.clone();
        let thread = large_stack_thread("tapline job").spawn(move || {
            let result = gathered.gather(|| catch_unwind(AssertUnwindSafe(|| work(&link))));
            let result = result.unwrap_or_else(|_| Err(Failure::run("tapline panicked; please report this")));
            drop(link.messages.send(Message { kind: "done", payload: result.map(payload), reply_to: None }));
            drop(is_working);
        });
        thread.map_err(|error| Failure::run(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            messages: Some(messages).into(),
            reply_to: Mutex::default(),
            ended: ended.into(),
            activity,
            cancel,
            warnings,
        })
    }
}

#[pymethods]
impl Job {
    /// Returns the next message's kind and payload, or None if there is none within so many seconds.
    fn receive(&self, py: Python<'_>, seconds: f64) -> PyResult<Option<(&'static str, Py<PyAny>)>> {
        process::enter()?;
        let wait = || lock(&self.messages).as_ref().map(|it| it.recv_timeout(Duration::from_secs_f64(seconds)));
        match py.detach(wait) {
            Some(Ok(Message { kind, payload, reply_to })) => {
                *lock(&self.reply_to) = reply_to;
                Ok(Some((kind, payload?(py)?)))
            }
            Some(Err(RecvTimeoutError::Timeout)) => Ok(None),
            _ => Err(Failure::from(crate::runner::Error::Cancelled).into()),
        }
    }

    /// Answers the last message.
    fn reply(&self, answer: &[u8]) {
        lock(&self.reply_to).take().inspect(|sender| drop(sender.send(answer.to_vec())));
    }

    fn take_warnings(&self) -> Vec<String> {
        self.warnings.take_with_shared()
    }

    fn activity(&self) -> Option<Activity> {
        lock(&self.activity).clone()
    }

    /// Ends the work as soon as that can be done, and declines to answer the last message.
    fn abort(&self) {
        self.cancel.abort();
        lock(&self.reply_to).take();
    }

    /// Like `abort`, but takes no more messages, and waits up to so many seconds. Returns whether the work has ended.
    fn stop(&self, py: Python<'_>, seconds: f64) -> bool {
        self.cancel.abort();
        process::is_forked()
            || py.detach(|| {
                (*lock(&self.messages), *lock(&self.reply_to)) = (None, None);
                lock(&self.ended).recv_timeout(Duration::from_secs_f64(seconds)) != Err(RecvTimeoutError::Timeout)
            })
    }
}

impl Link {
    /// Waits until Python takes a message, or has stopped the job.
    pub fn tell(&self, kind: &'static str, value: impl for<'py> IntoPyObject<'py> + Send + 'static) {
        drop(self.messages.send(Message { kind, payload: Ok(payload(value)), reply_to: None }));
    }

    /// Waits for Python's answer to a message. Returns None if Python has stopped the job.
    pub fn ask(&self, kind: &'static str, value: impl for<'py> IntoPyObject<'py> + Send + 'static) -> Option<Vec<u8>> {
        let (reply_to, answer) = mpsc::channel();
        self.messages.send(Message { kind, payload: Ok(payload(value)), reply_to: Some(reply_to) }).ok()?;
        answer.recv().ok()
    }

    /// Ends the job with an error, where the work has no way to return one.
    pub fn fail(&self, failure: Failure) {
        self.cancel.abort();
        drop(self.messages.send(Message { kind: "done", payload: Err(failure), reply_to: None }));
    }

    /// Sets what the progress bar shows.
    pub fn show(&self, activity: &str, unit: &'static str, done: u64, total: Option<u64>) {
        *lock(&self.activity) = Some((activity.to_owned(), unit, done, total));
    }

    /// Shows downloads and imports, and ends them when the job is stopped.
    pub fn on_download(&self) -> OnProgress {
        let link = self.clone();
        Arc::new(move |Progress { activity, done, total }| {
            // The callback cannot return an error. Unwinding leaves the caches as a killed process would, at worst.
            if link.cancel.is_aborted() {
                resume_unwind(Box::new(()));
            }
            link.show(activity, "bytes", done, Some(total));
        })
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
