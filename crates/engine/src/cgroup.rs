//! The memory limit of the container that this process is in, under cgroups v1 or v2.
//!
//! A limit may be on the process's own group or on any above it, and the lowest one counts. The
//! CPU quota is not read here, because `available_parallelism` allows for it.

use std::fs;
use std::path::{Path, PathBuf};

/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED: usize = 1 << 60;

pub struct Cgroups {
    root: PathBuf,
    /// `/proc/self/cgroup`, whose lines are `ID:CONTROLLERS:PATH`.
    groups: String,
    /// `/proc/self/mountinfo`.
    mounts: String,
}

impl Cgroups {
    /// `root` is `/`, except in tests.
    pub fn under(root: &Path) -> Self {
        let read = |name| fs::read(root.join("proc/self").join(name)).unwrap_or_default();
        let text = |name| String::from_utf8_lossy(&read(name)).into_owned();
        Self { root: root.into(), groups: text("cgroup"), mounts: text("mountinfo") }
    }

    /// The memory limit, in bytes. Past `memory.high` a process is not killed, but is all but
    /// stopped.
    pub fn memory(&self) -> Option<usize> {
        let limits = self.folders().into_iter().flat_map(|folder| {
            // `hierarchical_memory_limit` covers the groups above that a container cannot see.
            let [max, high, limit] = ["memory.max", "memory.high", "memory.limit_in_bytes"]
                .map(|file| number_after("", &folder.join(file)));
            [
                max,
                high,
                limit,
                number_after("hierarchical_memory_limit", &folder.join("memory.stat")),
            ]
        });
        limits.flatten().filter(|&bytes| bytes < UNLIMITED).min()
    }

    /// The folders of our group and of those above it, in the hierarchy that controls memory.
    fn folders(&self) -> Vec<PathBuf> {
        let names = |list: &str| list.split(',').any(|name| name == "memory");
        let groups = self.groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let version_1 = groups.clone().find(|(controllers, _)| names(controllers));
        let version_2 = || groups.clone().find(|(controllers, _)| controllers.is_empty());
        let Some((_, group)) = version_1.or_else(version_2) else { return Vec::new() };

        let mounts = self.mounts.lines().filter_map(|line| {
            let (place, kind) = line.split_once(" - ")?;
            let is_ours = match kind.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup", _, options] => version_1.is_some() && names(options),
                ["cgroup2", ..] => version_1.is_none(),
                _ => false,
            };
            let mut fields = place.split(' ').skip(3).map(unescape);
            is_ours.then_some((fields.next()?, fields.next()?))
        });
        let mut folders = Vec::new();
        for (shown, point) in mounts {
            let top = self.root.join(point.trim_start_matches('/'));
            // A container is shown only its own part of the tree, sometimes under another name.
            let below = Path::new(group).strip_prefix(shown).unwrap_or(Path::new(""));
            folders.extend(below.ancestors().map(|ancestor| top.join(ancestor)));
        }
        folders
    }
}

/// The kernel writes spaces and backslashes in a mount's path in octal, and systemd's names have
/// backslashes.
fn unescape(field: &str) -> String {
    field.replace(r"\040", " ").replace(r"\134", r"\")
}

/// The number that follows `key` in `file`. `None` if the file is missing or says `max`.
fn number_after(key: &str, file: &Path) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw\n";
    const NO_LIMIT: &str = "9223372036854771712\n";

    fn v1(shown: &str) -> String {
        format!(
            "30 24 0:26 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n\
             31 30 0:27 {shown} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n\
             32 30 0:28 {shown} /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n\
             33 30 0:29 {shown} /sys/fs/cgroup/memory ro master:1 - cgroup cgroup rw,memory\n\
             34 30 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        )
    }

    fn v1_groups(path: &str) -> String {
        format!("5:cpuset:/\n4:memory:{path}\n2:cpu,cpuacct:{path}\n0::/\n")
    }

    /// The memory limit, given these files below /sys/fs/cgroup.
    fn limit(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|&(name, text)| (format!("sys/fs/cgroup/{name}"), text));
        let own = [("proc/self/cgroup".into(), groups), ("proc/self/mountinfo".into(), mounts)];
        for (name, text) in files.chain(own) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Cgroups::under(root.path()).memory()
    }

    #[test]
    fn a_version_2_container() {
        let files = [("memory.max", "700\n"), ("memory.high", "max\n")];
        assert_eq!(limit("0::/\n", V2, &files), Some(700));
        let files = [("memory.max", "700\n"), ("memory.high", "600\n")];
        assert_eq!(limit("0::/\n", V2, &files), Some(600));
    }

    #[test]
    fn the_lowest_of_nested_version_2_groups() {
        let files = [
            ("pods/memory.max", "9000\n"),
            ("pods/ours/memory.max", "500\n"),
            ("pods/ours/box:1/memory.max", "max\n"),
            ("pods/other/memory.max", "1\n"),
        ];
        assert_eq!(limit("0::/pods/ours/box:1\n", V2, &files), Some(500));
    }

    #[test]
    fn a_version_1_container_that_sees_only_its_own_group() {
        let files = [("memory/memory.limit_in_bytes", "700\n")];
        for (group, shown) in [("/docker/a1", "/docker/a1"), ("/", "/docker/a1"), ("/a1", "/")] {
            assert_eq!(limit(&v1_groups(group), &v1(shown), &files), Some(700));
        }
    }

    #[test]
    fn the_lowest_of_nested_version_1_groups() {
        let files = [
            ("memory/memory.limit_in_bytes", NO_LIMIT),
            ("memory/task/memory.limit_in_bytes", "500\n"),
            ("memory/task/box/memory.limit_in_bytes", NO_LIMIT),
        ];
        assert_eq!(limit(&v1_groups("/task/box"), &v1("/"), &files), Some(500));
        let group = r"/a\x2db/task/box";
        let shown = r"/a\134x2db";
        assert_eq!(limit(&v1_groups(group), &v1(shown), &files), Some(500));
    }

    #[test]
    fn a_version_1_limit_above_what_the_container_sees() {
        let files = [
            ("memory/memory.limit_in_bytes", NO_LIMIT),
            ("memory/memory.stat", "cache 1\nhierarchical_memory_limit 800\ntotal_rss 2\n"),
        ];
        assert_eq!(limit(&v1_groups("/ecs/a"), &v1("/ecs/a"), &files), Some(800));
    }

    #[test]
    fn no_limits() {
        let files = [("memory.max", "max\n")];
        assert_eq!(limit("0::/\n", V2, &files), None);
        let files = [("memory/memory.limit_in_bytes", NO_LIMIT)];
        assert_eq!(limit(&v1_groups("/"), &v1("/"), &files), None);
        assert_eq!(limit("", "", &[]), None);
        assert_eq!(limit("0::/\n", V2, &[("memory.max", "")]), None);
    }
}
