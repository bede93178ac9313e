//! A model's name, as a user writes it, and the local files that it resolves to.

use std::fmt;
use std::path::{Path, PathBuf};

use super::hub::name;
use super::import::peft;
use super::{Error, ollama};

const HUB_FORMS: &str = "hf:ORG/REPO, hf:ORG/REPO:Q4_K_M or hf:ORG/REPO/FILE.gguf, with an optional @REVISION";
/// A name that ends in one of these was meant as a file.
const EXTENSIONS: [&str; 8] = ["gguf", "ggml", "safetensors", "bin", "pt", "pth", "json", "yaml"];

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
        /// `ORG/REPO`, or one of the old names that have no organisation, such as `gpt2`.
        repo: String,
        /// A GGUF in the repository. Without one, the repository is a checkpoint, or else holds one GGUF.
        file: Option<String>,
        /// A branch, tag or commit.
        revision: Option<String>,
    },
    /// The GGUF in a repository on the hub that has a tag in its path, with its projector.
    HubTag {
        /// `ORG/REPO`.
        repo: String,
        /// A quantisation such as `Q4_K_M`, or any other words of the path, in any letter case.
        tag: String,
        /// A branch, tag or commit.
        revision: Option<String>,
    },
    /// A model in Ollama's store on this machine, by its name there, such as `qwen3:8b`.
    Ollama(String),
}

impl Source {
    /// Reads `hf:ORG/REPO[/FILE.gguf|:TAG][@REVISION]`, or a path that exists, relative to `base`. Where there is no
    /// such path, it also reads `ollama:NAME[:TAG]`, a URL on the hub, and a repository's name without `hf:`.
    pub fn parse(text: &str, base: &Path) -> Result<Self, Error> {
        let not = |form: &str| Error::Source(format!("`{text}` is not {form}"));
        if let Some(name) = text.strip_prefix("hf:") {
            let source = name.strip_prefix("//").map_or_else(|| name::plain(name), name::uri);
            return source.ok_or_else(|| not(&format!("of the form {HUB_FORMS}")));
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
            Err(_) if let Some(name) = text.strip_prefix("ollama:") => {
                return ollama::short_name(name).map(Self::Ollama).ok_or_else(|| not("of the form ollama:NAME[:TAG]"));
            }
            Err(_) if let Some(url) = name::site_url(text) => {
                return name::page(&url).ok_or_else(|| not("the address of a model's repository, or of a GGUF in one"));
            }
            Err(_) if text.contains("://") => {
                format!("`{text}` is not on huggingface.co; download it, and name the file")
            }
            Err(error) => match name::plain(text).filter(|_| !text.starts_with('.') && !path.is_symlink()) {
                Some(source) if !looks_local(text, base) => return Ok(source),
                Some(source) if matches!(source, Self::Hub { file: Some(_), .. }) || !name::is_gguf(text) => {
                    format!("there is no file or folder {shown}; for a model on the hub, write hf:{text}")
                }
                _ => format!("cannot open the model {shown}: {error}"),
            },
        };
        Err(Error::Source(problem))
    }

    /// Whether the model may be imported, so that the choice of weights applies.
    pub(crate) fn is_checkpoint(&self) -> bool {
        matches!(self, Self::Checkpoint(_) | Self::Hub { file: None, .. })
    }

    /// Whether it is named by its path.
    pub(crate) fn is_path(&self) -> bool {
        matches!(self, Self::Gguf(_) | Self::Checkpoint(_))
    }
}

/// Whether a name that could be on the hub is more likely a mistyped path: it names a file, or begins in a folder
/// that exists.
fn looks_local(text: &str, base: &Path) -> bool {
    let path = text.split([':', '@']).next().unwrap_or(text);
    path.rsplit_once('.').is_some_and(|(_, end)| EXTENSIONS.iter().any(|it| end.eq_ignore_ascii_case(it)))
        || path.split('/').next().is_some_and(|first| base.join(first).symlink_metadata().is_ok())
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
            Self::HubTag { repo, tag, revision } => {
                write!(f, "hf:{repo}:{tag}")?;
                revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
            }
            Self::Ollama(name) => write!(f, "ollama:{name}"),
        }
    }
}

/// A model on the local disk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Located {
    /// The GGUF file, or every part of a split one in order.
    pub files: Vec<PathBuf>,
    /// The multimodal projector, if the model came with one.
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
