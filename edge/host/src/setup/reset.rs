//! `holdfast-edge reset`: puts back what the journal has noted. It needs no link, and can be repeated.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use holdfast_agent::slots::{RELEASES, TRIAL};
use holdfast_agent::upgrade::files::OUTCOMES;
use holdfast_common::process::one_line;

use super::journal::{Earlier, EarlierNode, Journal, has_address};
use crate::places::*;
use crate::runtime::Containerd;
use crate::system::{self, Unit, run_aloud, say};
use crate::{firewall, hosts_file, network, sealing};

const REMOVAL_ROUNDS: usize = 3;
const BETWEEN_ROUNDS: Duration = Duration::from_secs(2);

/// Undoes what `join` has done. On a terminal it asks first, unless `is_confirmed`.
pub async fn reset(is_confirmed: bool) -> anyhow::Result<ExitCode> {
    ensure!(system::is_root(), "run it as root");
    let Some(mut journal) = Journal::load()? else {
        say("`join` has made nothing on this device, so there is nothing to remove.");
        return Ok(ExitCode::SUCCESS);
    };
    if !is_confirmed && std::io::stdin().is_terminal() && !confirm(&journal)? {
        say("Nothing was changed.");
        return Ok(ExitCode::FAILURE);
    }
    let _lock = system::lock()?;
    if let Some(node) = &journal.node {
        // If containerd does not answer, that ends it before anything is stopped.
        our_pods(node).await?;
    }
    UPGRADER_UNITS.into_iter().try_for_each(stop)?;
    // The kubelet first, or it would start its pods again.
    if let Some(node) = &journal.node {
        stop(KUBELET_UNIT)?;
        // A pod's containers are stopped first. What can fail for good is a network that needs the cluster.
        for failure in
            remove_pods(async || our_pods(node).await, async |id| Containerd::default().remove_sandbox(id).await)
                .await?
        {
            say(format_args!("Warning: {}", one_line(&format!("{failure:#}"))));
        }
    }
    for (name, _) in journal.units.iter().filter(|(name, has_run)| !**has_run || *name == EDGE_UNIT) {
        stop(name)?;
    }
    if let Some(node) = &journal.node {
        stop(HOST_UNIT)?;
        restore_network(node)?;
    }
    if journal.owns_data {
        sealing::release_tpm(DATA_DIR.as_ref());
    }
    spare_edited_runtime_config(&mut journal);
    restore_files(&journal)?;
    // An edge that stays may have a store that only its release can read.
    let releases = [OUTCOMES[0], TRIAL].into_iter().chain(journal.owns_data.then_some(RELEASES));
    releases.chain(RUNTIME_DIRS).try_for_each(|path| remove(path.as_ref()))?;
    run_aloud(&["systemctl", "daemon-reload"])?;
    if journal.runtime_config.is_some() && Unit::state(CONTAINERD_UNIT).active {
        run_aloud(&["systemctl", "restart", CONTAINERD_UNIT])?;
    }
    for (name, has_run) in &journal.units {
        system::ask(&["systemctl", "reset-failed", name]);
        if *has_run {
            run_aloud(&["systemctl", "start", "--no-block", name])?;
        }
    }
    Journal::remove()?;
    conclude(&journal);
    Ok(ExitCode::SUCCESS)
}

fn confirm(journal: &Journal) -> anyhow::Result<bool> {
    let pods = if journal.node.is_some() {
        "stops all its pods, deletes their emptyDir volumes and unsent messages, and "
    } else {
        ""
    };
    let (name, mut answer) = (&journal.node_name, String::new());
    write!(std::io::stderr(), "Resetting {name} {pods}removes all that `join` made. Go on? [y/N] ")?;
    std::io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}

fn stop(unit: &str) -> anyhow::Result<()> {
    if Unit::state(unit).active { run_aloud(&["systemctl", "stop", unit]) } else { Ok(()) }
}

/// Undoes what the agent's unit and the root helper have done to it.
fn restore_network(earlier: &EarlierNode) -> anyhow::Result<()> {
    if !earlier.had_address && has_address() {
        run_aloud(&["ip", "address", "delete", &format!("{ADDRESS}/32"), "dev", "lo"])?;
    }
    if system::find_program("ip").is_some() {
        network::clear()?;
    }
    firewall::allow(&[])?;
    if hosts_file::set_name(None)? {
        say(format_args!("Took the node's name out of {}", hosts_file::PATH));
    }
    Ok(())
}

/// Putting the old file back would lose what its owner has written since.
fn spare_edited_runtime_config(journal: &mut Journal) {
    let path = CONTAINERD_CONFIG;
    let is_edited = journal.runtime_config.as_ref().is_some_and(|written| *written != system::read(path));
    if is_edited {
        journal.files.remove(Path::new(path));
        say(format_args!("{path} has changed since `join`, and stays as it is."));
    }
    // If that file stays, these have the mirrors that were in it.
    for (path, written) in &journal.registry_hosts {
        if (is_edited || *written != system::read(path)) && keep_without_agent(path) {
            journal.files.remove(path);
        }
    }
}

/// If a `hosts.toml` has more than the agent in it, this takes the agent out, and gives true.
fn keep_without_agent(path: &Path) -> bool {
    let text = system::read(path);
    let rest: Vec<_> = text.lines().filter(|line| !line.contains(&format!("\"http://{MIRROR}\""))).collect();
    let has_more = rest.iter().any(|line| !["", "[host]"].contains(&line.trim()));
    let mode = std::fs::metadata(path).map_or(0o600, |it| it.permissions().mode() & 0o777);
    has_more && system::write(path, (rest.join("\n") + "\n").as_bytes(), mode).is_ok()
}

async fn our_pods(earlier: &EarlierNode) -> anyhow::Result<BTreeSet<String>> {
    match Containerd::default().sandbox_ids().await {
        Err(_) if system::find_program("containerd").is_none() => Ok(BTreeSet::new()),
        listed => Ok(&listed? - &earlier.sandboxes),
    }
}

/// Gives the failures of the last round. containerd finishes what the kubelet had begun, so a pod can appear late, or
/// refuse to go while a container starts.
async fn remove_pods(
    list: impl AsyncFn() -> anyhow::Result<BTreeSet<String>>,
    remove: impl AsyncFn(String) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<anyhow::Error>> {
    let (mut ids, mut failures) = (list().await?, Vec::new());
    for _ in 0..REMOVAL_ROUNDS {
        say(format_args!("Removing {} pods ...", ids.len()));
        failures.clear();
        for id in ids {
            failures.extend(remove(id).await.err());
        }
        tokio::time::sleep(BETWEEN_ROUNDS).await;
        ids = list().await?;
        if ids.is_empty() {
            return Ok(Vec::new());
        }
    }
    Ok(failures)
}

fn is_the_packages(path: &Path) -> bool {
    path.starts_with(OWN_UNITS) && std::fs::read(path).is_ok_and(|unit| !unit.starts_with(HEADER.as_bytes()))
}

/// A kubelet writes each under a dot and a random number first, and can be stopped before it renames it.
fn is_unfinished_checkpoint(path: &Path) -> bool {
    let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix('.'));
    path.is_file() && number.is_some_and(|number| number.parse::<u32>().is_ok())
}

/// One that was there before `join` is the owner's. If the journal does not say which were, all stay.
fn remove_unfinished_checkpoints(root: &Path, earlier: &EarlierNode) -> anyhow::Result<()> {
    let Some(earlier) = &earlier.kubelet_files else { return Ok(()) };
    let made = system::entries(root).into_iter().filter(|path| !earlier.contains(path));
    made.filter(|path| is_unfinished_checkpoint(path)).try_for_each(|path| remove(&path))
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
    if let Some(node) = &journal.node {
        remove_unfinished_checkpoints(KUBELET_ROOT.as_ref(), node)?;
    }
    if journal.owns_data {
        [PRIVATE_DATA_DIR, DATA_DIR].iter().try_for_each(|path| remove_data(path.as_ref()))?;
    }
    for (path, earlier) in &journal.files {
        match earlier {
            None if is_the_packages(path) => {}
            None => remove(path)?,
            Some(Earlier::Link(target)) => {
                system::remove(path)?;
                std::os::unix::fs::symlink(target, path)
                    .with_context(|| format!("cannot put back {}", path.display()))?;
                say(format_args!("Put back {}", path.display()));
            }
            Some(Earlier::File { content, mode }) => {
                system::write(path, content.as_bytes(), *mode)?;
                say(format_args!("Put back {}", path.display()));
            }
        }
    }
    // One that is not empty has something of its owner's.
    journal.directories.iter().rev().for_each(|path| _ = std::fs::remove_dir(path));
    Ok(())
}

/// Its owner may have given it a file system of its own, which stays.
fn remove_data(path: &Path) -> anyhow::Result<()> {
    remove(path).or_else(|error| if path.is_dir() && system::entries(path).is_empty() { Ok(()) } else { Err(error) })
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

fn conclude(Journal { node_name, node, owns_data, .. }: &Journal) {
    let objects =
        if node.is_some() { format!("edgenode/{node_name} node/{node_name}") } else { format!("edgenode/{node_name}") };
    say(format_args!(
        "\nThis device is reset. Unless it joins again, or another has taken its name, remove it from the cluster:\n  kubectl delete {objects}"
    ));
    if !owns_data {
        say(format_args!("The key and the store, with its Secrets, were in {DATA_DIR} before `join`, and stay."));
    }
    if node.is_some() {
        say("Images stay in containerd, and kube-proxy's firewall rules until the next boot.");
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pods_that_were_still_starting_are_removed_too() {
        let (start, removed) = (tokio::time::Instant::now(), RefCell::new(BTreeSet::new()));
        let has_settled = || start.elapsed() >= Duration::from_secs(1);
        let list = async || {
            let begun = ["running", "starting", "stuck"].into_iter().chain(has_settled().then_some("late"));
            Ok(begun.map(String::from).filter(|id| !removed.borrow().contains(id)).collect::<BTreeSet<_>>())
        };
        let remove = async |id: String| {
            ensure!(id != "stuck" && (id != "starting" || has_settled()), "{id}");
            removed.borrow_mut().insert(id);
            Ok(())
        };
        let failures = remove_pods(&list, remove).await.unwrap();
        assert_eq!(Vec::from_iter(list().await.unwrap()), ["stuck"]);
        assert_eq!(Vec::from_iter(failures.iter().map(ToString::to_string)), ["stuck"]);
    }

    #[test]
    fn only_checkpoints_from_after_the_join_are_removed() {
        let root = tempfile::tempdir().unwrap();
        let [owners, kubelets, other] = [".123", ".456", ".docker"].map(|name| root.path().join(name));
        let left_with = |node: serde_json::Value| {
            [&owners, &kubelets, &other].iter().for_each(|path| std::fs::write(path, "").unwrap());
            remove_unfinished_checkpoints(root.path(), &serde_json::from_value(node).unwrap()).unwrap();
            system::entries(root.path())
        };
        let mut node = serde_json::json!({ "hadAddress": false, "sandboxes": [] });
        assert_eq!(
            left_with(node.clone()),
            [&*owners, &kubelets, &other],
            "an older journal does not say whose they are"
        );
        node["kubeletFiles"] = serde_json::json!([owners]);
        assert_eq!(left_with(node), [&*owners, &other]);
    }

    #[test]
    fn mounts_are_found_inside_a_directory_only() {
        let table = "a /k/pods ext4 rw\nb /kubelet ext4 rw\nc /k/pods/my\\040data nfs rw\n";
        assert_eq!(mounts_in("/k".as_ref(), table), ["/k/pods/my data", "/k/pods"].map(PathBuf::from));
    }
}
