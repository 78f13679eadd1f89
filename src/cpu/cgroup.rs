//! What a container's memory limit still allows. Past it an allocation succeeds, and the kernel
//! kills the process when the pages are written.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The names that a version of cgroups uses.
struct Version {
    root: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count cached files, which the kernel drops when it must.
    caches: [&'static str; 2],
}

const V1: Version = Version {
    root: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    caches: ["total_active_file", "total_inactive_file"],
};

const V2: Version = Version {
    root: "/sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    caches: ["active_file", "inactive_file"],
};

struct Group {
    folder: PathBuf,
    version: &'static Version,
}

impl Group {
    fn number(&self, file: &str) -> Option<usize> {
        read_to_string(self.folder.join(file)).ok()?.trim().parse().ok()
    }

    fn room(&self) -> Option<usize> {
        let statistics = read_to_string(self.folder.join("memory.stat")).ok()?;
        let lines = statistics.lines().filter_map(|line| line.split_once(' '));
        let caches = lines.filter(|(name, _)| self.version.caches.contains(name));
        let cached: usize = caches.filter_map(|(_, bytes)| bytes.parse::<usize>().ok()).sum();
        let held = self.number(self.version.usage)?.saturating_sub(cached);
        Some(self.number(self.version.limit)?.saturating_sub(held))
    }
}

/// The process's groups, and those above them, that have a limit.
fn limited_groups() -> Vec<Group> {
    let mut groups = vec![];
    for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (version, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (&V2, path),
            [_, controllers, path] if controllers.split(',').any(|it| it == "memory") => {
                (&V1, path)
            }
            _ => continue,
        };
        // A container may see only the last of these folders, mounted as the root.
        for ancestor in Path::new(path.trim_start_matches('/')).ancestors() {
            groups.push(Group { folder: Path::new(version.root).join(ancestor), version });
        }
    }
    // Version 1 writes "no limit" as a number near 2^63.
    groups.retain(|group| group.number(group.version.limit).is_some_and(|limit| limit < 1 << 62));
    groups
}

/// The bytes that the process can still write to, if a limit applies. It reads a few files.
pub fn room() -> Option<usize> {
    static GROUPS: OnceLock<Vec<Group>> = OnceLock::new();
    GROUPS.get_or_init(limited_groups).iter().filter_map(Group::room).min()
}
