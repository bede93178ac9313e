//! tapline's own cache: imported models, compiled plugins, and the hashes of large files.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::Error;

/// A folder under `$TAPLINE_CACHE`, or under `tapline` in the user's cache folder.
pub fn folder(name: &str) -> Result<PathBuf, Error> {
    let chosen = std::env::var_os("TAPLINE_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let root = chosen.or_else(|| Some(dirs::cache_dir()?.join("tapline")));
    let folder = root.ok_or_else(|| Error::Source("there is no cache folder; set TAPLINE_CACHE".into()))?.join(name);
    fs::create_dir_all(&folder).map_err(Error::file(&folder))?;
    Ok(folder)
}

/// Waits until no other process is at work on something of this name, and keeps others out until it is dropped.
pub(super) fn lock(name: &str) -> Result<File, Error> {
    lock_file(&folder("locks")?.join(name.replace('/', "--")))
}

/// A lock only saves doing the work twice, so on a file system without locks the work goes ahead.
pub(super) fn lock_file(path: &Path) -> Result<File, Error> {
    let file = File::create(path).map_err(Error::file(path))?;
    if let Err(error) = file.lock() {
        tracing::debug!("cannot lock {}: {error}", path.display());
    }
    Ok(file)
}

/// An empty file beside `path` with a name of its own, which is removed unless it is persisted.
/// This also removes any that a killed process left there.
pub(super) fn unfinished(path: &Path) -> Result<TempPath, Error> {
    const ABANDONED: Duration = Duration::from_secs(3600);
    let folder = path.parent().unwrap_or(path);
    for entry in fs::read_dir(folder).map_err(Error::file(folder))?.flatten() {
        let age = entry.metadata().and_then(|about| about.modified()).ok().and_then(|time| time.elapsed().ok());
        if entry.path().extension().is_some_and(|it| it == "partial") && age.is_some_and(|age| age > ABANDONED) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let file =
        tempfile::Builder::new().suffix(".partial").permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    Ok(file.map_err(Error::file(folder))?.into_temp_path())
}

/// A key that changes whenever one of the files does, without reading them.
pub(super) fn stamp(files: &[PathBuf]) -> Result<String, Error> {
    let mut hasher = Sha256::new();
    for path in files {
        let real = path.canonicalize().map_err(Error::file(path))?;
        let about = real.metadata().map_err(Error::file(path))?;
        let times = (about.mtime(), about.mtime_nsec(), about.ctime(), about.ctime_nsec());
        hasher.update(format!("{real:?} {} {times:?}\n", about.len()));
    }
    Ok(hex(&hasher.finalize()[..12]))
}

/// The SHA-256 of the files end to end. It is remembered until one of them changes.
pub fn sha256(files: &[PathBuf]) -> Result<String, Error> {
    // A cache that cannot be written only costs time.
    let note = folder("hashes").ok().zip(Some(stamp(files)?)).map(|(folder, stamp)| folder.join(stamp));
    if let Some(hash) = note.as_ref().and_then(|note| fs::read_to_string(note).ok()).filter(|hash| hash.len() == 64) {
        return Ok(hash);
    }
    let hash = hash_files(files)?;
    note.inspect(|note| drop(fs::write(note, &hash)));
    Ok(hash)
}

/// The same, read anew.
pub(super) fn hash_files(files: &[impl AsRef<Path>]) -> Result<String, Error> {
    let mut hasher = Sha256::new();
    for path in files.iter().map(AsRef::as_ref) {
        hash_file(path, &mut hasher).map_err(Error::file(path))?;
    }
    Ok(hex(&hasher.finalize()))
}

/// The SHA-256 of some bytes.
pub fn sha256_of(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn hash_file(path: &Path, hasher: &mut Sha256) -> std::io::Result<()> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hasher.update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
    Ok(())
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
