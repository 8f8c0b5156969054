//! `holdfast-edge reset`: puts back what the journal has noted. It needs no link, and can be repeated.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::journal::{Earlier, EarlierNode, Journal, has_address};
use super::places::*;
use super::runtime;
use super::system::{self, Unit, say};

pub async fn reset(is_confirmed: bool) -> anyhow::Result<ExitCode> {
    ensure!(system::is_root(), "run it as root");
    let Some(journal) = Journal::load()? else {
        say("`join` has made nothing on this device, so there is nothing to remove.");
        return Ok(ExitCode::SUCCESS);
    };
    if !is_confirmed && std::io::stdin().is_terminal() && !confirm(&journal)? {
        say("Nothing was changed.");
        return Ok(ExitCode::FAILURE);
    }
    let _lock = system::lock()?;
    // The kubelet first, or it would start its pods again.
    if let Some(node) = &journal.node {
        stop(KUBELET_UNIT)?;
        remove_pods(node).await?;
    }
    for (name, earlier) in &journal.units {
        if !earlier.active || name == EDGE_UNIT {
            stop(name)?;
        }
        if !earlier.enabled && Unit::state(name).enabled {
            run(&["systemctl", "disable", name])?;
        }
    }
    if journal.node.as_ref().is_some_and(|node| !node.had_address) && has_address() {
        run(&["ip", "address", "delete", &format!("{ADDRESS}/32"), "dev", "lo"])?;
    }
    restore_files(&journal)?;
    run(&["systemctl", "daemon-reload"])?;
    for (name, earlier) in &journal.units {
        system::ask(&["systemctl", "reset-failed", name]);
        if earlier.active {
            run(&["systemctl", "start", "--no-block", name])?;
        }
    }
    Journal::remove()?;
    conclude(&journal);
    Ok(ExitCode::SUCCESS)
}

fn confirm(journal: &Journal) -> anyhow::Result<bool> {
    let pods = if journal.node.is_some() { "stops all its pods, deletes their emptyDir volumes, and " } else { "" };
    let (name, mut answer) = (&journal.node_name, String::new());
    write!(std::io::stderr(), "Resetting {name} {pods}removes all that `join` made. Go on? [y/N] ")?;
    std::io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}

fn run(words: &[&str]) -> anyhow::Result<()> {
    system::run(words).inspect(|()| say(format_args!("Ran {}", words.join(" "))))
}

fn stop(unit: &str) -> anyhow::Result<()> {
    if Unit::state(unit).active { run(&["systemctl", "stop", unit]) } else { Ok(()) }
}

async fn remove_pods(earlier: &EarlierNode) -> anyhow::Result<()> {
    let ours = &runtime::sandboxes().await? - &earlier.sandboxes;
    say(format_args!("Removing {} pods ...", ours.len()));
    for id in ours {
        runtime::remove_sandbox(id).await?;
    }
    Ok(())
}

fn restore_files(journal: &Journal) -> anyhow::Result<()> {
    for (tree, earlier) in &journal.trees {
        let made = match earlier {
            None => vec![tree.clone()],
            Some(earlier) => system::entries(tree).into_iter().filter(|path| !earlier.contains(path)).collect(),
        };
        for path in made {
            unmount_all_in(&path)?;
            remove(&path)?;
        }
    }
    for (path, earlier) in &journal.files {
        match earlier {
            None => remove(path)?,
            Some(Earlier { content, mode }) => {
                system::write(path, content.as_bytes(), *mode)?;
                say(format_args!("Put back {}", path.display()));
            }
        }
    }
    // One that is not empty has something of its owner's.
    journal.directories.iter().rev().for_each(|path| _ = std::fs::remove_dir(path));
    Ok(())
}

fn remove(path: &Path) -> anyhow::Result<()> {
    let was_there = system::exists(path);
    system::remove(path)?;
    if was_there {
        say(format_args!("Removed {}", path.display()));
    }
    Ok(())
}

/// The newest first.
fn mounts_in(directory: &Path, table: &str) -> Vec<PathBuf> {
    let unescape =
        |text: &str| text.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\");
    let points =
        table.lines().rev().filter_map(|line| line.split(' ').nth(1)).map(|point| PathBuf::from(unescape(point)));
    points.filter(|point| point.starts_with(directory)).collect()
}

/// A volume that stayed mounted would lose its data with the directory.
fn unmount_all_in(path: &Path) -> anyhow::Result<()> {
    let Ok(directory) = path.canonicalize() else { return Ok(()) };
    let mounted = || {
        let table = std::fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
        anyhow::Ok(mounts_in(&directory, &String::from_utf8_lossy(&table)))
    };
    for point in mounted()? {
        // One unmount can take others with it, so only what is left in the end counts.
        system::ask(&["umount", &point.to_string_lossy()]);
    }
    let left = mounted()?;
    ensure!(left.is_empty(), "{} is still mounted; unmount it, and run this again", left[0].display());
    Ok(())
}

fn conclude(Journal { node_name, node, .. }: &Journal) {
    let objects =
        if node.is_some() { format!("edgenode/{node_name} node/{node_name}") } else { format!("edgenode/{node_name}") };
    say(format_args!(
        "\nThis device is reset. Unless it joins again, remove it from the cluster:\n  kubectl delete {objects}"
    ));
    if node.is_some() {
        say("Images stay in containerd, and kube-proxy's firewall rules until the next boot.");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_are_found_inside_a_directory_only() {
        let table = "a /k/pods ext4 rw\nb /kubelet ext4 rw\nc /k/pods/my\\040data nfs rw\n";
        assert_eq!(mounts_in("/k".as_ref(), table), ["/k/pods/my data", "/k/pods"].map(PathBuf::from));
    }
}
