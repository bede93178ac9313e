//! One running guest: calls under a deadline, and failures in words.

use std::collections::HashSet;
use std::sync::Arc;

use wasmtime::component::{Instance as Raw, Resource, ResourceTableError};
use wasmtime::{Store, Trap};

use super::host::{ApiError, PromptView};
use super::sandbox::{MAX_HANDLES, Runtime, State, merge, printable};
use super::{Cause, Error, Plugin};
use crate::engine::{Fault, Outcome};
use crate::prompt::Prompt;

pub struct Instance {
    store: Store<State>,
    /// After a failure the guest's state is unknown, so it is never called again.
    is_broken: bool,
    /// The prompts that it has been shown and has yet to finish.
    open_prompts: HashSet<u64>,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::part(error)
    }
}

impl Instance {
    /// Instantiates a plugin in a store, and finds a role's exports with `load`.
    pub fn start<G>(
        plugin: &Plugin,
        store: wasmtime::Result<Store<State>>,
        load: impl FnOnce(&mut Store<State>, &Raw) -> wasmtime::Result<G>,
    ) -> Result<(Self, G), Error> {
        let store = store.map_err(|error| plugin.error(Cause::Load(format!("{error:#}"))))?;
        plugin.require(store.data().role)?;
        let mut instance = Self { store, is_broken: false, open_prompts: HashSet::new() };
        let guest = instance.call("open", async |store| {
            let raw = plugin.0.compiled.pre.instantiate_async(&mut *store).await?;
            load(store, &raw)
        })?;
        Ok((instance, guest))
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn name(&self) -> &str {
        &self.store.data().plugin.declaration().name
    }

    /// Calls `open` with the configuration. The guest's own error is a refusal.
    pub fn open<T>(
        &mut self,
        call: impl AsyncFnOnce(&mut Store<State>, &str) -> wasmtime::Result<Result<T, String>>,
    ) -> Result<T, Error> {
        let config = self.store.data().plugin.declaration().config.to_string();
        let opened = self.call("open", async |store| call(store, &config).await)?;
        opened.map_err(|message| self.break_with(Cause::Refused(printable(&message))))
    }

    /// Calls into the guest with a prompt and one more value on loan.
    pub fn lend<V: Send + 'static, T>(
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

    /// Makes one call, within its time limit.
    pub fn call<T>(
        &mut self,
        function: &'static str,
        call: impl AsyncFnOnce(&mut Store<State>) -> wasmtime::Result<T>,
    ) -> Result<T, Error> {
        let limits = self.store.data().plugin.declaration().limits;
        let (key, limit) =
            if matches!(function, "open" | "close") { ("close", limits.close) } else { ("call", limits.call) };
        let runtime = Runtime::get()
            .and_then(|runtime| if self.is_broken { Err("it has already failed".into()) } else { Ok(runtime) });
        let runtime = runtime.map_err(|problem| self.failed(function, problem))?;

        self.store.set_epoch_deadline(1);
        let result = runtime.executor.block_on(async { tokio::time::timeout(limit.0, call(&mut self.store)).await });
        let last_words = self.store.data().log.last_words();
        let problem = match result {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => match error.downcast::<ApiError>() {
                Ok(ApiError(message)) => return Err(self.break_with(Cause::Refused(message))),
                Err(error) => explain(&error),
            },
            Err(_) => format!("it took longer than {limit} (`limits.{key}`)"),
        };
        Err(self.failed(
            function,
            problem + &last_words.map(|words| format!(". It last said: {words}")).unwrap_or_default(),
        ))
    }

    /// The value of a function whose own error fails the job.
    pub fn accept<T>(&mut self, function: &'static str, result: Result<T, String>) -> Result<T, Error> {
        result.map_err(|message| self.failed(function, printable(&message)))
    }

    pub fn failed(&mut self, function: &'static str, problem: String) -> Error {
        self.break_with(Cause::Failed { function, problem })
    }

    /// Ends a prompt for a selector or a stop condition, which is told only of one that it has seen.
    pub fn finish(
        &mut self,
        prompt: &Arc<Prompt>,
        outcome: &mut Outcome,
        call: impl AsyncFnOnce(&mut Store<State>, Resource<PromptView>) -> wasmtime::Result<()>,
    ) -> Result<(), Error> {
        if self.open_prompts.contains(&outcome.prompt) && !self.is_broken {
            self.lend("finish", (prompt, None), (), async |store, prompt, _| call(store, prompt).await)?;
        }
        self.hand_over(outcome);
        Ok(())
    }

    /// Forgets a prompt, and puts what was attached to it into its outcome.
    pub fn hand_over(&mut self, outcome: &mut Outcome) {
        self.open_prompts.remove(&outcome.prompt);
        if let Some(value) = self.store.data_mut().attached.take(outcome.prompt) {
            merge(outcome.plugins.entry(self.name()).or_insert(serde_json::Value::Null), value);
        }
    }

    fn break_with(&mut self, cause: Cause) -> Error {
        self.is_broken = true;
        self.store.data().plugin.error(cause)
    }
}

fn explain(error: &wasmtime::Error) -> String {
    match (error.downcast_ref::<Trap>(), error.downcast_ref::<ResourceTableError>()) {
        (Some(Trap::StackOverflow), _) => "it overflowed its stack".into(),
        (Some(Trap::UnreachableCodeReached), _) => "it panicked".into(),
        (Some(trap), _) => format!("it trapped ({trap})"),
        (_, Some(ResourceTableError::Full)) => format!("it has more than {MAX_HANDLES} files, streams and frames open"),
        _ if error.is::<wasmtime_wasi::I32Exit>() => "it exited".into(),
        _ => printable(&error.root_cause().to_string()),
    }
}
