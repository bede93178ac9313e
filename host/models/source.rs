//! A model's name, as a user writes it, and the local files that it resolves to.

use std::fmt;
use std::path::{Path, PathBuf};

use super::Error;
use super::import::peft;

/// Where a model comes from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// A GGUF file, or any part of a split one.
    Gguf(PathBuf),
    /// A folder with `config.json`, a tokenizer and weights, or one that PEFT saved.
    Checkpoint(PathBuf),
    /// A repository on the Hugging Face hub.
    Hub {
        /// `ORG/REPO`.
        repo: String,
        /// A GGUF in the repository. Without one, the repository is a checkpoint.
        file: Option<String>,
        /// A branch, tag or commit.
        revision: Option<String>,
    },
}

impl Source {
    /// Reads `hf:ORG/REPO[/FILE.gguf][@REVISION]`, or a path that exists, relative to `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self, Error> {
        if let Some(name) = text.strip_prefix("hf:") {
            let form = "hf:ORG/REPO or hf:ORG/REPO/FILE.gguf, with an optional @REVISION";
            return Self::hub(name).ok_or_else(|| Error::Source(format!("`{text}` is not of the form {form}")));
        }
        let path = base.join(text);
        let shown = path.display();
        let problem = match path.metadata() {
            Ok(found) if !found.is_dir() && path.extension().is_some_and(|it| it == "safetensors") => {
                format!("{shown} is one file of a checkpoint; name its folder")
            }
            Ok(found) if !found.is_dir() => return Ok(Self::Gguf(path)),
            Ok(_) if ["config.json", peft::SETTINGS].iter().any(|it| path.join(it).exists()) => {
                return Ok(Self::Checkpoint(path));
            }
            Ok(_) => format!("{shown} has no config.json, so it is no checkpoint; for a GGUF, name the file"),
            Err(_) if !text.ends_with(".gguf") && !text.starts_with('.') && Self::hub(text).is_some() => {
                format!("there is no file or folder {shown}; for a model on the hub, write hf:{text}")
            }
            Err(error) => format!("cannot open the model {shown}: {error}"),
        };
        Err(Error::Source(problem))
    }

    /// Whether the model is imported, so that the choice of weights applies.
    pub(crate) fn is_checkpoint(&self) -> bool {
        matches!(self, Self::Checkpoint(_) | Self::Hub { file: None, .. })
    }

    fn hub(name: &str) -> Option<Self> {
        let (path, revision) = name.split_once('@').map_or((name, None), |(path, revision)| (path, Some(revision)));
        // The parts become paths in the cache, which they must not escape.
        let is_plain = |path: &str| path.split('/').all(|part| !matches!(part, "" | "." | ".."));
        let mut parts = path.splitn(3, '/');
        let repo = format!("{}/{}", parts.next()?, parts.next()?);
        let file = parts.next();
        let is_valid = is_plain(path)
            && revision.is_none_or(is_plain)
            && repo.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c))
            && file.is_none_or(|file| file.to_lowercase().ends_with(".gguf"));
        is_valid.then(|| Self::Hub { repo, file: file.map(str::to_owned), revision: revision.map(str::to_owned) })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gguf(path) | Self::Checkpoint(path) => path.display().fmt(f),
            Self::Hub { repo, file, revision } => {
                write!(f, "hf:{repo}")?;
                file.iter().try_for_each(|file| write!(f, "/{file}"))?;
                revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
            }
        }
    }
}

/// A model on the local disk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Located {
    /// The GGUF file, or every part of a split one in order.
    pub files: Vec<PathBuf>,
    /// The multimodal projector, if the checkpoint had one.
    pub projector: Option<PathBuf>,
    /// The commit that it was downloaded from, if it came from the hub.
    pub commit: Option<String>,
}

impl Located {
    /// The file to load: the first part, from which llama.cpp finds the others.
    pub fn path(&self) -> &Path {
        &self.files[0]
    }
}

/// Returns every part of the split GGUF that `path` belongs to (`NAME-00001-of-00003.gguf`), or just `path`.
pub(crate) fn parts(path: &Path) -> Vec<PathBuf> {
    let split = || {
        let (rest, count) = path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let five_digits = |text: &str| text.parse::<u32>().ok().filter(|&value| text.len() == 5 && value > 0);
        five_digits(number)?;
        let name = |part| path.with_file_name(format!("{stem}-{part:05}-of-{count}.gguf"));
        Some((1..=five_digits(count)?).map(name).collect())
    };
    split().unwrap_or_else(|| vec![path.to_owned()])
}
