//! A sink that sends its output down a channel.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::{Fault, Frame, Outcome, Sink};
use crate::prompt::Prompt;

/// A sink that sends each finished prompt down a channel, with its frames.
pub struct Collector {
    wants: Box<dyn Fn(&Frame) -> bool + Send>,
    frames: Vec<Frame>,
    finished: Sender<(Outcome, Vec<Frame>)>,
}

impl Collector {
    /// Returns the sink, and the receiving end of its channel.
    pub fn new() -> (Self, Receiver<(Outcome, Vec<Frame>)>) {
        Self::only(|_| true)
    }

    /// Like [`new`](Self::new), but it drops the frames that are not wanted.
    pub(crate) fn only(wants: impl Fn(&Frame) -> bool + Send + 'static) -> (Self, Receiver<(Outcome, Vec<Frame>)>) {
        let (finished, receiver) = mpsc::channel();
        (Self { wants: Box::new(wants), frames: Vec::new(), finished }, receiver)
    }
}

impl Sink for Collector {
    fn frame(&mut self, _: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault> {
        self.frames.extend((self.wants)(frame).then(|| frame.clone()));
        Ok(())
    }

    fn finish_prompt(&mut self, _: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        // A caller that has dropped the receiver wants no more output.
        let _ = self.finished.send((outcome.clone(), std::mem::take(&mut self.frames)));
        Ok(())
    }

    fn close(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}
