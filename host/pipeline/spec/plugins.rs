//! `plugins`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lenient::{Named, or_default};
use crate::plugin::PluginLimits;
use crate::prompt::Columns;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PluginSpec {
    /// `builtin:NAME`, a `.wasm` file, or a built project's folder.
    pub source: String,
    /// Given to the plugin as JSON.
    #[serde(default, deserialize_with = "or_default")]
    pub config: Columns,
    /// The only files that the plugin can read, by the names that it opens.
    #[serde(default, deserialize_with = "or_default")]
    pub files: Named<PathBuf>,
    /// What each instance may use.
    #[serde(default, deserialize_with = "or_default")]
    pub limits: PluginLimits,
}
