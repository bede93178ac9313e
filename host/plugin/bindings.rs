//! What wasmtime generates from `wit/`.

wasmtime::component::bindgen!({
    path: "wit",
    world: "full-plugin",
    imports: { default: trappable },
    exports: { default: async },
    with: {
        "tapline:plugin/host.prompt": crate::plugin::host::PromptView,
        "tapline:plugin/host.frame": crate::engine::Frame,
        "tapline:plugin/host.token": crate::plugin::host::TokenView,
    },
});

pub use self::exports::tapline::plugin::{selector, sink, stop};
pub use self::tapline::plugin::host;

/// The package's name, and the version in `wit/`.
pub const PACKAGE: &str = "tapline:plugin";
pub const VERSION: (u64, u64) = (1, 0);
