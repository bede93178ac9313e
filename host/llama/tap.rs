//! The [`Tap`] trait, and the trampoline that calls it from ggml's evaluation callback.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::rc::Rc;

use super::context::Devices;
use super::skip::{BeforeEntry, Skipped};
use super::{Error, Graph, Node, Row, TapError, Tensor, backend, modules, shim, sys};

/// Whether to go on computing after a tensor was read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// Compute the rest of the graph.
    Continue,
    /// Skip the rest, where that is safe ([`Session::can_exit_early`](super::Session::can_exit_early)).
    ///
    /// Later layers of the sequences in this pass are then stale until they are reset. They
    /// give no logits, and their later passes are right only up to the same tensor.
    Exit,
}

/// Whether a pass's tokens are part of a prompt or were generated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Input, fed with `decode` or `decode_rows`.
    Prompt,
    /// A token that the model produced, fed back with `decode_token`.
    Generated,
}

/// One evaluation of the graph: a micro-batch of a decode.
#[derive(Debug, Clone, Copy)]
pub struct Pass<'a> {
    /// Its tokens, in the order of each tensor's rows.
    pub rows: &'a [Row],
    /// The index of its first token within the decode.
    pub offset: usize,
    /// Whether the tokens are part of a prompt or were generated.
    pub phase: Phase,
}

/// A hook on the forward pass. It is asked about each node of the graph, and is shown the values of those that it
/// wants.
///
/// For each decode a session calls `prepare`. Then for each pass it calls `begin`, `wants` for
/// every node in order with `read` straight after each yes, and `end`. After an error or a panic
/// nothing more is called, and the decode fails. On a bare graph ([`observe`]) only `wants` and
/// `read` are called.
pub trait Tap {
    /// Learns the model's graph, and returns how many of a decode's last tokens must be kept
    /// through the last layer, where most models drop all but the very last.
    fn prepare(&mut self, _graph: &Graph) -> Result<usize, TapError> {
        Ok(0)
    }

    /// Called before each pass.
    fn begin(&mut self, _pass: Pass<'_>) {}

    /// Returns whether [`read`](Self::read) should be called with this node's values, which are not computed yet.
    fn wants(&mut self, node: Node<'_>) -> bool;

    /// Whether the node that it was last asked about comes no later than the one at which the pass is to begin.
    #[doc(hidden)]
    fn before_entry(&self) -> Option<BeforeEntry> {
        None
    }

    /// Called when the node that was last wanted has been computed. An error fails the decode.
    fn read(&mut self, tensor: &Tensor<'_>) -> Result<Flow, TapError>;

    /// Called after each pass that succeeded. An error fails the decode.
    fn end(&mut self) -> Result<(), TapError> {
        Ok(())
    }
}

/// A tap while it is attached to one pass, and whether it failed or exited early.
pub(super) struct ActiveTap<'tap> {
    tap: &'tap mut dyn Tap,
    may_exit: bool,
    /// Those of the context that computes the pass, if there is one.
    pub(super) devices: Option<Rc<Devices>>,
    /// Whether the pass's first node is in the CPU's memory.
    began_on_host: Option<bool>,
    skipped: Skipped,
    pub(super) exited: bool,
    pub(super) failure: Option<Error>,
}

impl<'tap> ActiveTap<'tap> {
    pub(super) fn new(tap: &'tap mut dyn Tap, may_exit: bool) -> Self {
        Self {
            tap,
            may_exit,
            devices: None,
            began_on_host: None,
            skipped: Skipped::default(),
            exited: false,
            failure: None,
        }
    }

    /// Whether it is safe to exit at `node`. An exit skips only the rest of its own graph split, and later splits would
    /// compute on garbage. Splits can differ from pass to pass. The one known safe case with two is the embedding
    /// lookup on the CPU, and then a GPU.
    fn is_in_last_split(&self, node: Node<'_>) -> bool {
        // SAFETY: a getter on the context that is calling us.
        match self.devices.as_ref().map_or(1, |it| unsafe { shim::tl_context_splits(it.context()) }) {
            2 => self.began_on_host == Some(true) && !node.is_on_host(),
            splits => splits == 1,
        }
    }

    fn offer(&mut self, node: Node<'_>, ask: bool) -> bool {
        if self.failure.is_some() {
            return !ask;
        }
        self.began_on_host.get_or_insert_with(|| node.is_on_host());
        let answer = if ask { self.ask(node) } else { self.show(node) };
        answer.unwrap_or_else(|error| {
            self.failure = Some(error);
            !ask
        })
    }

    /// Returns whether the tap wants the node.
    fn ask(&mut self, node: Node<'_>) -> Result<bool, Error> {
        let is_wanted = catch_panic(|| Ok(self.tap.wants(node)))?;
        if let Some(devices) = self.devices.as_ref().filter(|_| is_wanted) {
            // SAFETY: the context is the one that is calling us about this node.
            unsafe { devices.transfers.skip_wait(devices.context(), node) }?;
        }
        Ok(is_wanted)
    }

    /// Returns whether the pass goes on.
    fn show(&mut self, node: Node<'_>) -> Result<bool, Error> {
        backend::check_log().map_err(Error::Decode)?;
        let tensor = Tensor(node, self.devices.as_deref());
        let exits = catch_panic(|| self.tap.read(&tensor))? == Flow::Exit && self.may_exit;
        // Even if this pass has to go on, an earlier one may have left its upper layers stale.
        self.exited |= exits;
        Ok(!(exits && self.is_in_last_split(node)))
    }
}

/// Calls a tap, and turns its error or panic into an [`Error`].
pub(super) fn catch_panic<T>(call: impl FnOnce() -> Result<T, TapError>) -> Result<T, Error> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(Error::Tap),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::TapPanicked(message.unwrap_or("no message").to_owned()))
        }
    }
}

/// The user data of the trampoline: null, or the tap of the evaluation under way.
pub(super) struct TapCell(std::cell::Cell<*mut c_void>);

impl TapCell {
    pub(super) fn empty() -> Self {
        Self(ptr::null_mut::<c_void>().into())
    }

    pub(super) fn user_data(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// Points the cell at `active` while `compute` runs, and clears it afterwards even on a panic.
    pub(super) fn lend<T>(&self, active: &mut ActiveTap<'_>, compute: impl FnOnce() -> T) -> T {
        struct Clear<'a>(&'a TapCell);
        impl Drop for Clear<'_> {
            fn drop(&mut self) {
                self.0.0.set(ptr::null_mut());
            }
        }
        self.0.set(ptr::from_mut(active).cast());
        let _clear = Clear(self);
        compute()
    }
}

/// # Safety
/// `tap_cell` points to a live [`TapCell`], `tensor` to a node of the graph being computed, and the
/// call comes from the thread that called `lend`. With `ask` false, the node has been computed.
pub(super) unsafe extern "C" fn trampoline(tensor: *mut sys::ggml_tensor, ask: bool, tap_cell: *mut c_void) -> bool {
    // SAFETY: the caller's contract. A non-null cell holds the exclusive borrow taken by `lend`.
    unsafe {
        let active = (*tap_cell.cast::<TapCell>()).0.get().cast::<ActiveTap<'_>>().as_mut();
        let Some(active) = active.filter(|_| !tensor.is_null()) else { return !ask };
        let answer = active.offer(Node(&*tensor), ask);
        if !ask {
            active.skipped.restore();
        } else if active.tap.before_entry().is_some() {
            active.skipped.offer(tensor);
        }
        answer
    }
}

/// Runs a tap on a ggml graph of your own, with no model.
///
/// `compute` gets the callback and user data to pass to `ggml_backend_sched_set_eval_callback`.
/// They are valid on this thread until it returns.
pub fn observe<T>(
    tap: &mut dyn Tap,
    compute: impl FnOnce(sys::ggml_backend_sched_eval_callback, *mut c_void) -> T,
) -> Result<T, Error> {
    modules::enter_with_gpus();
    let tap_cell = TapCell::empty();
    let mut active = ActiveTap::new(tap, true);
    let result = tap_cell.lend(&mut active, || compute(Some(trampoline), tap_cell.user_data()));
    active.failure.map_or(Ok(result), Err)
}
