//! The bundled plugins, embedded from `plugins/dist`.
//!
//! `cargo package` leaves out any folder with a `Cargo.toml` of its own, so `embedded` holds links into `plugins`.

use super::Role;

/// A plugin that is compiled into the program.
#[derive(PartialEq, Eq)]
pub struct Builtin {
    /// The NAME of `builtin:NAME`.
    pub name: &'static str,
    /// The one interface that it exports.
    pub role: Role,
    /// Its description in `tapline plugin list`.
    pub about: &'static str,
    pub(super) code: &'static [u8],
}

impl std::fmt::Debug for Builtin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

macro_rules! builtin {
    ($name:literal, $role:ident, $about:literal) => {
        Builtin {
            name: $name,
            role: Role::$role,
            about: $about,
            code: include_bytes!(concat!("embedded/dist/", $name, ".wasm")),
        }
    };
}

/// Every bundled plugin.
pub static BUILTINS: [Builtin; 6] = [
    builtin!("sentence-ends", Selector, "each token of the prompt that ends a sentence"),
    builtin!("top-norm", Selector, "each prompt's k tokens with the largest norm"),
    builtin!("probe-stop", Stop, "halts when a logistic probe's smoothed score reaches a threshold"),
    builtin!("loop-stop", Stop, "halts when hidden states start repeating"),
    builtin!("stats", Sink, "the mean and variance of each layer's values"),
    builtin!("top-activations", Sink, "the k contexts that most excite given directions"),
];
