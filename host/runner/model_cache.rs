//! Models in memory, with what a manifest says of them.

use std::any::Any;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Instant;

use super::Error;
use crate::llama::{Lora, Model, ModelOptions, Projector, ProjectorOptions};
use crate::models::{self, Located, OnProgress, Role, Source};
use crate::output::{FileInfo, ModelInfo};
use crate::pipeline::{Companions, ModelChoice};

/// Keeps an entry of the cache loaded.
type Claim = Arc<dyn Any + Send + Sync>;

/// A model in memory. Any number of runs can use it.
#[derive(Debug, Clone)]
pub struct LoadedModel {
    pub model: Model,
    /// Its projector, and the model that drafts for it.
    pub companions: Companions,
    /// Its identity and sizes.
    pub info: ModelInfo,
    /// How long it took to find and load.
    pub seconds: f64,
    /// The GGUF that its source named, which is not always the one that the shared weights were loaded from.
    #[cfg(feature = "python")]
    pub path: std::path::PathBuf,
    _claims: Vec<Claim>,
}

impl LoadedModel {
    /// Finds, loads and hashes a model and its companions.
    pub fn new(choice: &ModelChoice, progress: &OnProgress) -> Result<Self, Error> {
        ModelCache::mapping().get(choice, progress, &mut || {})
    }
}

/// Shares weights between the jobs of a process. They stay loaded while any [`LoadedModel`] of them lives.
#[derive(Default)]
pub struct ModelCache {
    /// The key is a hash of the content, so that two names for one file share it, and a replaced file is a new model.
    models: Slots<(String, ModelOptions), Model>,
    projectors: Slots<(String, String, ModelOptions, ProjectorOptions), Projector>,
    loads: AtomicU64,
    /// Whether a user's own GGUF may be mapped. People rewrite such files while a long-running process uses them.
    may_map: bool,
}

impl ModelCache {
    /// Creates a cache for a short-lived process, which maps every file instead of reading it.
    pub fn mapping() -> Self {
        Self { may_map: true, ..Self::default() }
    }

    /// Returns a model and its companions, each loaded unless it is in memory already. Calls `before_load` before it
    /// loads anything, so that the caller can free what it no longer needs.
    pub fn get(
        &self,
        choice: &ModelChoice,
        progress: &OnProgress,
        before_load: &mut dyn FnMut(),
    ) -> Result<LoadedModel, Error> {
        let (clock, mut claims, mut companions) = (Instant::now(), Vec::new(), Companions::default());
        let takes_own_projector = cfg!(feature = "media") && choice.projector.is_none();
        let role = if takes_own_projector { Role::Model } else { Role::ModelAlone };
        let (model, located, sha256, lora) = self.model(role, choice, progress, &mut claims, before_load)?;
        model.graph()?;
        #[cfg(feature = "python")]
        let path = std::path::absolute(located.path()).unwrap_or_else(|_| located.path().to_owned());
        let mut info = ModelInfo { lora, ..ModelInfo::new(&model, choice.source.to_string(), located.commit, sha256) };

        let source = choice.projector.as_ref();
        let named =
            source.map(|source| models::locate_as(Role::Projector, source, choice.weights, progress)).transpose()?;
        if let Some(path) = named.map(|located| located.path().to_owned()).or(located.projector) {
            let sha256 = models::sha256(std::slice::from_ref(&path))?;
            let key = (sha256.clone(), info.hashes().concat(), self.options(choice), choice.projector_options.clone());
            let load = || {
                before_load();
                Ok(Projector::load(&path, &model, &choice.projector_options)?)
            };
            companions.projector = Some(self.projectors.get(key, &mut claims, load)?);
            info.projector = Some(FileInfo { source: source.unwrap_or(&choice.source).to_string(), sha256 });
        }
        if let Some(choice) = &choice.helper {
            let mut choice = ModelChoice::clone(choice);
            if choice.options.devices.is_empty() {
                choice.options.devices = model.gpus().into_iter().map(|gpu| gpu.name).collect();
            }
            let (helper, _, sha256, _) = self.model(Role::ModelAlone, &choice, progress, &mut claims, before_load)?;
            (companions.helper, info.draft) =
                (Some(helper), Some(FileInfo { source: choice.source.to_string(), sha256 }));
        }
        let seconds = clock.elapsed().as_secs_f64();
        Ok(LoadedModel {
            model,
            companions,
            info,
            seconds,
            #[cfg(feature = "python")]
            path,
            _claims: claims,
        })
    }

    /// How many times a model's weights have been loaded.
    pub fn loads(&self) -> u64 {
        self.loads.load(Ordering::Relaxed)
    }

    /// How many models are in memory or being loaded.
    pub fn held(&self) -> usize {
        self.models.0.lock().unwrap_or_else(PoisonError::into_inner).values().filter(|it| it.strong_count() > 0).count()
    }

    fn options(&self, choice: &ModelChoice) -> ModelOptions {
        ModelOptions { detached: !self.may_map && matches!(choice.source, Source::Gguf(_)), ..choice.options.clone() }
    }

    fn model(
        &self,
        role: Role,
        choice: &ModelChoice,
        progress: &OnProgress,
        claims: &mut Vec<Claim>,
        before_load: &mut dyn FnMut(),
    ) -> Result<(Model, Located, String, Vec<FileInfo>), Error> {
        let located = models::locate_as(role, &choice.source, choice.weights, progress)?;
        let (sha256, mut options) = (models::sha256(&located.files)?, self.options(choice));
        let (mut key, mut adapters) = ((sha256.clone(), options.clone()), Vec::new());
        for Lora { source, scale } in &choice.lora {
            let file = models::locate_adapter(source, &choice.source, progress)?;
            let sha256 = models::sha256(&file.files)?;
            key.0 += &format!(" {sha256} {scale}");
            options.lora.push(Lora { source: file.path().to_owned(), scale: *scale });
            adapters.push(FileInfo { source: source.to_string(), sha256 });
        }
        let model = self.models.get(key, claims, || {
            before_load();
            let model = Model::load(located.path(), &options)?;
            if options.detached && models::sha256(&located.files)? != sha256 {
                return Err(models::Error::Source(format!(
                    "{} changed while it was being loaded",
                    located.path().display()
                ))
                .into());
            }
            self.loads.fetch_add(1, Ordering::Relaxed);
            Ok(model)
        })?;
        Ok((model, located, sha256, adapters))
    }
}

/// Values that are loaded once. The first thread that finds a slot empty fills it, while the others wait.
struct Slots<K, V>(Mutex<HashMap<K, Weak<Mutex<Option<V>>>>>);

impl<K, V> Default for Slots<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone + Send + 'static> Slots<K, V> {
    fn get(&self, key: K, claims: &mut Vec<Claim>, load: impl FnOnce() -> Result<V, Error>) -> Result<V, Error> {
        let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = slots.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        slots.insert(key, Arc::downgrade(&slot));
        drop(slots);

        claims.push(slot.clone());
        match &mut *slot.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(value) => Ok(value.clone()),
            empty => Ok(empty.insert(load()?).clone()),
        }
    }
}
