//! The memory that Linux's control groups let this process have. A container or a systemd unit sets it at any level.

use std::fs::read_to_string;
use std::path::Path;

/// The lowest limit of the process's own control group and of those above it. `root` is `/`, except in a test.
pub(super) fn memory_limit(root: &Path) -> Option<u64> {
    let memberships = read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, files) = match controllers {
            "" => ("sys/fs/cgroup", &["memory.max", "memory.high"][..]),
            _ if controllers.split(',').any(|it| it == "memory") => {
                ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"][..])
            }
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let paths = groups.flat_map(|group| files.iter().map(move |file| root.join(mount).join(group).join(file)));
        paths.filter_map(|path| read_to_string(path).ok()?.trim().parse().ok()).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().map(|(path, text)| (root.path().join(path), text)) {
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(&path, text)).unwrap();
        }
        memory_limit(root.path())
    }

    #[test]
    fn the_lowest_limit_counts_at_whichever_level_it_is_set() {
        let unit = ("proc/self/cgroup", "0::/system.slice/lockstep.service\n");
        let [own, above] =
            ["sys/fs/cgroup/system.slice/lockstep.service/memory.max", "sys/fs/cgroup/system.slice/memory.max"];
        assert_eq!(limit_with(&[unit, (own, "1000\n"), (above, "max\n")]), Some(1000));
        assert_eq!(limit_with(&[unit, (own, "1000\n"), (above, "500\n")]), Some(500));
        assert_eq!(limit_with(&[unit, (own, "max\n")]), None);
        let in_container = ("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n");
        assert_eq!(limit_with(&[in_container, ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n")]), Some(700));
    }
}
