//! Compiled kernels kept between processes. A cache that cannot be read or written costs only time.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::Result;

use super::files::FILES;
use super::nvrtc::{self, Target};

/// The image of `source`, from the cache or else compiled and stored there.
pub fn compile(name: &str, source: &str, target: Target) -> Result<Vec<u8>> {
    let key = digest((source, FILES, target.options(), nvrtc::version()?));
    let name = name.replace('/', "-");
    let path = folder().map(|folder| folder.join(format!("{name}-{key:016x}.bin")));
    if let Some(image) = path.as_deref().and_then(read) {
        return Ok(image);
    }
    let image = nvrtc::compile(source, FILES, target)?;
    if let Some(path) = path {
        let _ = write(&path, &image);
    }
    Ok(image)
}

fn folder() -> Option<PathBuf> {
    let from_env = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    from_env("SPATIAL_HASH_CACHE").or_else(|| {
        let caches = from_env("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        Some(caches?.join("spatial_hash"))
    })
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A file starts with its image's digest: the driver takes an image without its length, so it
/// would read past the end of a truncated one.
fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (stored, image) = bytes.split_first_chunk()?;
    (u64::from_le_bytes(*stored) == digest(image)).then(|| image.to_vec())
}

fn write(path: &Path, image: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(path, [&digest(image).to_le_bytes(), image].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_file_is_a_miss() {
        let path = env::temp_dir().join(format!("spatial-hash-{}.bin", std::process::id()));
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        fs::write(&path, &fs::read(&path).unwrap()[..12]).unwrap();
        assert_eq!(read(&path), None);
        fs::remove_file(path).unwrap();
    }
}
