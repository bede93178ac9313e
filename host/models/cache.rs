//! tapline's own cache: imported models, compiled plugins, and the hashes of large files.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::Error;

/// Creates and returns the folder `name` under `$TAPLINE_CACHE`, or under `tapline` in the user's cache folder.
pub fn folder(name: &str) -> Result<PathBuf, Error> {
    let chosen = std::env::var_os("TAPLINE_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let root = chosen.or_else(|| Some(dirs::cache_dir()?.join("tapline")));
    let folder = root.ok_or_else(|| Error::Source("there is no cache folder; set TAPLINE_CACHE".into()))?.join(name);
    fs::create_dir_all(&folder).map_err(Error::file(&folder))?;
    Ok(folder)
}

/// Waits for the lock of this name, which is shared between processes. Dropping the file releases it.
pub(super) fn lock(name: &str) -> Result<File, Error> {
    lock_file(&folder("locks")?.join(name.replace('/', "--")))
}

/// Locks the file at `path`. A lock only avoids duplicate work, so a file system without locks is no error.
pub(super) fn lock_file(path: &Path) -> Result<File, Error> {
    let file = File::create(path).map_err(Error::file(path))?;
    if let Err(error) = file.lock() {
        tracing::debug!("cannot lock {}: {error}", path.display());
    }
    Ok(file)
}

/// Creates a temporary file in the folder of `path`, and removes old ones that killed processes left there.
pub(super) fn temporary_beside(path: &Path) -> Result<TempPath, Error> {
    const ABANDONED: Duration = Duration::from_secs(3600);
    let folder = path.parent().unwrap_or(path);
    for entry in fs::read_dir(folder).map_err(Error::file(folder))?.flatten() {
        let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
        if entry.path().extension().is_some_and(|it| it == "partial") && age.is_some_and(|age| age > ABANDONED) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let file =
        tempfile::Builder::new().suffix(".partial").permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    Ok(file.map_err(Error::file(folder))?.into_temp_path())
}

/// Returns a key that changes whenever one of the files does, from their paths, sizes and times.
pub(super) fn fingerprint(files: &[PathBuf]) -> Result<String, Error> {
    let mut hasher = Sha256::new();
    for path in files {
        let real = path.canonicalize().map_err(Error::file(path))?;
        let metadata = real.metadata().map_err(Error::file(path))?;
        let times = (metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec());
        hasher.update(format!("{real:?} {} {times:?}\n", metadata.len()));
    }
    Ok(hex(&hasher.finalize()[..12]))
}

/// Returns the SHA-256 of the concatenated files. It is cached until one of them changes.
pub fn sha256(files: &[PathBuf]) -> Result<String, Error> {
    // A cache that cannot be written only costs time.
    let memo = folder("hashes").ok().zip(Some(fingerprint(files)?)).map(|(folder, name)| folder.join(name));
    if let Some(hash) = memo.as_ref().and_then(|memo| fs::read_to_string(memo).ok()).filter(|hash| hash.len() == 64) {
        return Ok(hash);
    }
    let hash = hash_files(files)?;
    memo.inspect(|memo| drop(fs::write(memo, &hash)));
    Ok(hash)
}

/// Like [`sha256`], without the cache.
pub(super) fn hash_files(files: &[impl AsRef<Path>]) -> Result<String, Error> {
    let mut hasher = Sha256::new();
    for path in files.iter().map(AsRef::as_ref) {
        hash_file(path, &mut hasher).map_err(Error::file(path))?;
    }
    Ok(hex(&hasher.finalize()))
}

/// Returns the SHA-256 of some bytes, in hexadecimal.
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
