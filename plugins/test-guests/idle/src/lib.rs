//! A sink that does nothing, for measuring what a call costs.

use tapline::plugin::host::{Frame, Prompt};

wit_bindgen::generate!({ path: "../../../wit", world: "sink-plugin" });

struct Idle;

export!(Idle);

impl exports::tapline::plugin::sink::Guest for Idle {
    fn open(_: String) -> Result<(), String> {
        Ok(())
    }

    fn write(_: &Prompt, _: &Frame) -> Result<(), String> {
        Ok(())
    }

    fn finish(_: &Prompt) -> Result<(), String> {
        Ok(())
    }

    fn close() -> Result<(), String> {
        Ok(())
    }
}
