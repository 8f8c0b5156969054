//! A child of our own cgroup in each hierarchy, for a device to take as its root.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub struct Cgroups(pub Vec<PathBuf>);

impl Cgroups {
    pub fn create() -> Self {
        let (name, mut made) = (format!("holdfast-{}", fastrand::u32(..)), Self(Vec::new()));
        for line in fs::read_to_string("/proc/self/cgroup").unwrap().lines() {
            let [_, hierarchy, ours] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            if hierarchy.is_empty() {
                continue;
            }
            let parent = PathBuf::from(format!("/sys/fs/cgroup/{}{ours}", hierarchy.trim_start_matches("name=")));
            let child = parent.join(&name);
            fs::create_dir(&child).unwrap_or_else(|error| panic!("cannot make {}: {error}", child.display()));
            made.0.push(child.clone());
            for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|file| parent.join(file).exists()) {
                fs::write(child.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
            }
        }
        assert!(!made.0.is_empty(), "confining a kubelet is written for cgroup v1, and this host has only v2");
        made
    }
}

fn remove(cgroup: &Path) -> std::io::Result<()> {
    let children = fs::read_dir(cgroup)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    children.into_iter().try_for_each(|child| remove(&child))?;
    fs::remove_dir(cgroup)
}

impl Drop for Cgroups {
    /// A cgroup can be removed only once its processes have ended, so this also waits for that.
    fn drop(&mut self) {
        let start = Instant::now();
        for cgroup in &self.0 {
            while let Err(error) = remove(cgroup) {
                if start.elapsed() > Duration::from_secs(30) {
                    eprintln!("cannot remove {}: {error}", cgroup.display());
                    break;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
}
