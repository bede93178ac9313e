//! Reads a plugin's WebAssembly, checks its imports and exports, and compiles it.

use std::borrow::Cow;
use std::io::Read;

use wasmparser::{CanonicalFunction, Parser, Payload};
use wasmtime::component::{Component, InstancePre};

use super::bindings::{PACKAGE, VERSION, selector, sink, stop};
use super::declaration::BUILT_FILE;
use super::sandbox::{Runtime, State};
use super::{Role, Source};

const MAX_CODE: u64 = 256 << 20;

pub struct CompiledPlugin {
    pub pre: InstancePre<State>,
    pub roles: Vec<Role>,
}

pub fn read(source: &Source) -> Result<Cow<'static, [u8]>, String> {
    let path = match source {
        Source::Builtin(builtin) => return Ok(builtin.code.into()),
        Source::File(path) => path,
    };
    let mut code = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_CODE + 1).read_to_end(&mut code)) {
        Ok(length) if length as u64 > MAX_CODE => Err(format!("{source} is larger than {} MiB", MAX_CODE >> 20)),
        Ok(_) => Ok(code.into()),
        Err(error) if path.ends_with(BUILT_FILE) => Err(format!("{source}: {error}; `tapline plugin build` makes it")),
        Err(error) => Err(format!("{source}: {error}")),
    }
}

/// Returns a component unchanged, and wraps a core module into one. An error is worded to follow the file's name.
pub fn as_component(code: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    match code {
        [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => {
            let wrapped = wit_component::ComponentEncoder::default()
                .module(code)
                .and_then(|encoder| encoder.validate(true).encode());
            wrapped.map(Cow::Owned).map_err(|error| {
                format!("is a WebAssembly module, but no tapline plugin; build for wasm32-wasip2 or wasm32-unknown-unknown ({error:#})")
            })
        }
        [0, b'a', b's', b'm', ..] => Ok(code.into()),
        _ => Err("is not a WebAssembly file".into()),
    }
}

impl CompiledPlugin {
    /// Compiles on a new thread with a large stack, which also turns a panic of the compiler into an error.
    /// An error is worded to follow the file's name.
    pub fn new(code: &[u8]) -> Result<Self, String> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("plugin compiler".into()).stack_size(16 << 20);
            let compiling = thread
                .spawn_scoped(scope, || Self::compile(code))
                .map_err(|error| format!("cannot be compiled: {error}"))?;
            compiling.join().unwrap_or_else(|_| Err("makes the compiler panic".into()))
        })
    }

    fn compile(code: &[u8]) -> Result<Self, String> {
        let Runtime { engine, linker, .. } = Runtime::get().map_err(|error| format!("cannot be run here: {error}"))?;
        let code = as_component(code)?;
        let component = Component::from_binary(engine, &code).map_err(|error| format!("is damaged: {error:#}"))?;
        let shape = component.component_type();
        let exports: Vec<_> = shape.exports(engine).map(|(name, _)| name).collect();
        shape.imports(engine).map(|(name, _)| name).chain(exports.iter().copied()).try_for_each(check_version)?;

        let is_exported = |role: &Role| exports.iter().any(|name| name.starts_with(&format!("{PACKAGE}/{role}@")));
        let roles: Vec<_> = Role::ALL.into_iter().filter(is_exported).collect();
        if roles.is_empty() {
            return Err(format!("is no tapline plugin: it exports none of {PACKAGE}'s `selector`, `stop` and `sink`"));
        }
        if makes_resources(&code) {
            return Err("makes resources of its own, whose number the sandbox cannot bound".into());
        }
        let pre = linker
            .instantiate_pre(&component)
            .map_err(|error| format!("needs something that tapline does not provide: {error:#}"))?;
        for role in &roles {
            let found = match role {
                Role::Selector => selector::GuestIndices::new(&pre).map(drop),
                Role::Stop => stop::GuestIndices::new(&pre).map(drop),
                Role::Sink => sink::GuestIndices::new(&pre).map(drop),
            };
            found.map_err(|error| format!("does not export all of `{role}`: {error:#}"))?;
        }
        Ok(Self { pre, roles })
    }
}

/// Whether a component creates resources. wasmtime keeps their handles outside any limit, and no role needs them.
fn makes_resources(component: &[u8]) -> bool {
    Parser::new(0).parse_all(component).flatten().any(|payload| match payload {
        Payload::ComponentCanonicalSection(functions) => {
            functions.into_iter().flatten().any(|function| matches!(function, CanonicalFunction::ResourceNew { .. }))
        }
        _ => false,
    })
}

/// Refuses a `tapline:plugin` interface in a version that this program does not implement.
fn check_version(interface: &str) -> Result<(), String> {
    let Some((_, version)) = interface.strip_prefix(PACKAGE).and_then(|rest| rest.strip_prefix('/')?.split_once('@'))
    else {
        return Ok(());
    };
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    let (major, minor) = VERSION;
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) {
        needed if needed > VERSION => {
            Err(format!("needs {PACKAGE}@{version}, and this tapline has {major}.{minor}; upgrade tapline"))
        }
        (needed, _) if needed < major => {
            Err(format!("is built for {PACKAGE}@{version}, which no tapline has; rebuild it"))
        }
        _ => Ok(()),
    }
}
