//! One running instance of a plugin. Each call has a deadline, and each failure becomes a readable error.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use wasmtime::component::{Instance as ComponentInstance, Resource, ResourceTableError};
use wasmtime::{Store, Trap};

use super::bindings::PromptView;
use super::host::ConfigError;
use super::sandbox::{MAX_HANDLES, Runtime, State, merge, printable};
use super::{Cause, Error, Plugin, Role, Scene};
use crate::engine::{Fault, Outcome};
use crate::prompt::Prompt;

pub struct Instance {
    store: Store<State>,
    /// After a failure the guest's state is unknown, so it is never called again.
    is_broken: bool,
    /// The numbers of the prompts that it has seen and not yet finished.
    open_prompts: HashSet<u64>,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::part(error)
    }
}

impl Instance {
    /// Instantiates a plugin in a new store, and finds the role's exports with `load`. `shown` are the captures that
    /// it can see, and `output` is a sink's folder.
    pub fn start<G>(
        plugin: &Plugin,
        role: Role,
        scene: &Scene,
        shown: Vec<usize>,
        output: Option<&Path>,
        load: impl FnOnce(&mut Store<State>, &ComponentInstance) -> wasmtime::Result<G>,
    ) -> Result<(Self, G), Error> {
        let Plugin { declaration, compiled, granted, .. } = plugin;
        let store =
            State::store(compiled.pre.engine(), declaration.clone(), granted.clone(), role, scene, shown, output);
        let store = store.map_err(|error| declaration.error(Cause::Load(format!("{error:#}"))))?;
        plugin.require(role)?;
        let mut instance = Self { store, is_broken: false, open_prompts: HashSet::new() };
        let guest = instance.call("open", async |store| {
            let raw = compiled.pre.instantiate_async(&mut *store).await?;
            load(store, &raw)
        })?;
        Ok((instance, guest))
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn name(&self) -> &str {
        &self.store.data().declaration.name
    }

    /// Calls `open` with the configuration. An error from the plugin means that it refuses the configuration.
    pub fn open<T>(
        &mut self,
        call: impl AsyncFnOnce(&mut Store<State>, &str) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<T, Error> {
        let config = self.store.data().declaration.config.to_string();
        let opened = self.call("open", async |store| call(store, &config).await)?;
        opened.map_err(|message| self.mark_broken(Cause::Refused(printable(&message))))
    }

    /// Calls a function that borrows a prompt and one more resource, such as a frame. Both are deleted afterwards.
    pub fn call_with_prompt<V: Send + 'static, T>(
        &mut self,
        function: &'static str,
        (prompt, outcome): (&Arc<Prompt>, Option<&Outcome>),
        value: V,
        call: impl AsyncFnOnce(&mut Store<State>, Resource<PromptView>, Resource<V>) -> wasmtime::Result<T>,
    ) -> Result<T, Error> {
        self.open_prompts.insert(prompt.record.number);
        let prompt = PromptView { prompt: prompt.clone(), outcome: outcome.cloned().map(Box::new) };
        self.call(function, async |store| {
            let table = &mut store.data_mut().table;
            let (prompt, value) = (table.push(prompt)?, table.push(value)?);
            let result = call(store, Resource::new_borrow(prompt.rep()), Resource::new_borrow(value.rep())).await?;
            store.data_mut().table.delete(prompt)?;
            store.data_mut().table.delete(value)?;
            Ok(result)
        })
    }

    /// Makes one call within its time limit. `function` is the name for error messages.
    pub fn call<T>(
        &mut self,
        function: &'static str,
        call: impl AsyncFnOnce(&mut Store<State>) -> wasmtime::Result<T>,
    ) -> Result<T, Error> {
        let limits = self.store.data().declaration.limits;
        let (key, limit) =
            if matches!(function, "open" | "close") { ("close", limits.close) } else { ("call", limits.call) };
        let runtime = Runtime::get()
            .and_then(|runtime| if self.is_broken { Err("it has already failed".into()) } else { Ok(runtime) });
        let runtime = runtime.map_err(|problem| self.failed(function, problem))?;

        self.store.set_epoch_deadline(1);
        let result = runtime.executor.block_on(async { tokio::time::timeout(limit.0, call(&mut self.store)).await });
        let last_message = self.store.data().log.last_message();
        let problem = match result {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => match error.downcast::<ConfigError>() {
                Ok(ConfigError(message)) => return Err(self.mark_broken(Cause::Refused(message))),
                Err(error) => describe_trap(&error),
            },
            Err(_) => format!("it took longer than {limit} (`limits.{key}`)"),
        };
        Err(self.failed(
            function,
            problem + &last_message.map(|words| format!(". It last said: {words}")).unwrap_or_default(),
        ))
    }

    /// Unwraps what the plugin returned. An error from it fails the job.
    pub fn or_fail<T>(&mut self, function: &'static str, result: Result<T, String>) -> Result<T, Error> {
        result.map_err(|message| self.failed(function, printable(&message)))
    }

    pub fn failed(&mut self, function: &'static str, problem: String) -> Error {
        self.mark_broken(Cause::Failed { function, problem })
    }

    /// Calls `finish` of a selector or a stop condition, if it has seen the prompt, and collects what it attached.
    pub fn finish(
        &mut self,
        prompt: &Arc<Prompt>,
        outcome: &mut Outcome,
        call: impl AsyncFnOnce(&mut Store<State>, Resource<PromptView>) -> wasmtime::Result<()>,
    ) -> Result<(), Error> {
        if self.open_prompts.contains(&outcome.prompt) && !self.is_broken {
            self.call_with_prompt("finish", (prompt, None), (), async |store, prompt, _| call(store, prompt).await)?;
        }
        self.collect_attachments(outcome);
        Ok(())
    }

    /// Forgets a prompt, and puts what was attached to it into its outcome.
    pub fn collect_attachments(&mut self, outcome: &mut Outcome) {
        self.open_prompts.remove(&outcome.prompt);
        if let Some(value) = self.store.data_mut().attached.take(outcome.prompt) {
            merge(outcome.plugins.entry(self.name()).or_insert(serde_json::Value::Null), value);
        }
    }

    fn mark_broken(&mut self, cause: Cause) -> Error {
        self.is_broken = true;
        self.store.data().declaration.error(cause)
    }
}

fn describe_trap(error: &wasmtime::Error) -> String {
    match (error.downcast_ref::<Trap>(), error.downcast_ref::<ResourceTableError>()) {
        (Some(Trap::StackOverflow), _) => "it overflowed its stack".into(),
        (Some(Trap::UnreachableCodeReached), _) => "it panicked".into(),
        (Some(trap), _) => format!("it trapped ({trap})"),
        (_, Some(ResourceTableError::Full)) => format!("it has more than {MAX_HANDLES} files, streams and frames open"),
        _ if error.is::<wasmtime_wasi::I32Exit>() => "it exited".into(),
        _ => printable(&error.root_cause().to_string()),
    }
}
