//! Process-wide start-up, and llama.cpp's log.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Once;

use super::{shim, sys};

/// llama.cpp's first errors name the cause; later ones repeat that something failed.
const KEPT_ERRORS: usize = 2;

#[derive(Default)]
struct Log {
    line: String,
    level: sys::ggml_log_level,
    errors: Vec<String>,
    is_quiet: bool,
}

thread_local! {
    static LOG: RefCell<Log> = RefCell::default();
}

/// Initialises llama.cpp once, and clears this thread's logged errors. Call it before anything that can fail.
pub(super) fn enter() {
    static START: Once = Once::new();
    // SAFETY: `Once` serialises the calls, and `on_log` ignores its user data.
    START.call_once(|| unsafe {
        sys::llama_log_set(Some(on_log), std::ptr::null_mut());
        #[cfg(feature = "media")]
        sys::mtmd_log_set(Some(on_log), std::ptr::null_mut());
        shim::tl_init();
    });
    LOG.with_borrow_mut(|log| log.errors.clear());
}

/// Fails if llama.cpp has logged an error on this thread since [`enter`]. That is all that Metal does when the GPU
/// has failed, and the tensors then hold what an earlier pass left there.
pub(super) fn check_log() -> Result<(), String> {
    if LOG.with_borrow(|log| log.errors.is_empty()) { Ok(()) } else { Err(take_error()) }
}

/// Takes the reason why the last call on this thread failed: its exception, or else the errors that it logged.
pub(super) fn take_error() -> String {
    // SAFETY: the shim returns a C string that lives until its next call on this thread.
    let thrown = unsafe { text(shim::tl_take_error()) };
    let logged = LOG.with_borrow_mut(|log| std::mem::take(&mut log.errors));
    match (thrown.is_empty(), logged.is_empty()) {
        (false, _) => thrown,
        (true, false) => logged.join("; "),
        (true, true) => "llama.cpp gave no reason".to_owned(),
    }
}

/// Runs a call that may well fail, with all of llama.cpp's log lowered to the debug level.
pub(super) fn quietly<T>(call: impl FnOnce() -> T) -> T {
    let was = LOG.with_borrow_mut(|log| std::mem::replace(&mut log.is_quiet, true));
    let result = call();
    LOG.with_borrow_mut(|log| log.is_quiet = was);
    result
}

/// Copies a C string; null gives an empty one.
///
/// # Safety
/// `pointer` is null or points to a NUL-terminated string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's contract.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

pub(super) unsafe extern "C" fn on_log(level: sys::ggml_log_level, fragment: *const c_char, _: *mut c_void) {
    // SAFETY: ggml passes a C string.
    let fragment = unsafe { text(fragment) };
    // A subscriber may panic, and a thread that is exiting has no `LOG`. Neither may reach C.
    let _ = std::panic::catch_unwind(|| LOG.try_with(|log| log.borrow_mut().push(level, &fragment)));
}

impl Log {
    /// Lines arrive in fragments, and the first fragment has the level.
    fn push(&mut self, level: sys::ggml_log_level, fragment: &str) {
        if level != sys::GGML_LOG_LEVEL_CONT {
            self.level = level;
        }
        self.line.push_str(fragment);
        if !self.line.ends_with('\n') {
            return;
        }
        let line = std::mem::take(&mut self.line);
        let line = line.trim();
        if self.level == sys::GGML_LOG_LEVEL_ERROR && self.errors.len() < KEPT_ERRORS {
            self.errors.push(without_function(line).to_owned());
        }
        match self.level {
            _ if line.is_empty() => {}
            _ if self.is_quiet => tracing::debug!(target: "llama_cpp", "{line}"),
            sys::GGML_LOG_LEVEL_ERROR => tracing::error!(target: "llama_cpp", "{line}"),
            sys::GGML_LOG_LEVEL_WARN => tracing::warn!(target: "llama_cpp", "{line}"),
            sys::GGML_LOG_LEVEL_INFO => tracing::info!(target: "llama_cpp", "{line}"),
            _ => tracing::debug!(target: "llama_cpp", "{line}"),
        }
    }
}

fn without_function(line: &str) -> &str {
    match line.split_once(": ") {
        Some((function, rest)) if !function.contains(' ') => rest,
        _ => line,
    }
}

pub(super) fn c_path(path: &std::path::Path) -> Result<std::ffi::CString, String> {
    std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).map_err(|error| error.to_string())
}
