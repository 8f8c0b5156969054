//! `holdfast-edge join`: its steps, in order. Each can be repeated.

use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, ensure};
use holdfast_agent::data_dir::{DataDir, is_sealed};
use holdfast_agent::link::{Address, AnotherCluster, Membership, PreflightClient, Refused, TokenSource};
use holdfast_agent::status::Status;
use holdfast_common::process::{BadSettings, one_line};
use holdfast_proto::api::labels::is_subdomain;
use holdfast_proto::release;
use holdfast_proto::token::JoinToken;
use holdfast_proto::wire::PreflightResult;

use super::device::Device;
use super::faults::{Case, Fault, fault};
use super::journal::Journal;
use super::own_node::OwnNode;
use super::plan::{File, NodePlan, Plan, Sealing};
use crate::places::*;
use crate::runtime::Containerd;
use crate::system::{self, Unit, say};
use crate::{hosts_file, sealing};

/// For each thing that it waits for.
const PATIENCE: Duration = Duration::from_secs(120);
/// A DaemonSet has its pod on a new node within seconds.
const PROXY_PATIENCE: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What the user asks of `join`.
pub struct Wish {
    pub cloud: Address,
    pub name: String,
    pub token: Option<TokenSource>,
    pub release_key: Option<release::Key>,
    pub may_seal: bool,
    pub dry_run: bool,
}

/// Checks the device, sets it up as an edge or as a node, and waits until it works.
pub async fn join(wish: Wish) -> anyhow::Result<ExitCode> {
    let advice = "give --token or --token-file, from `holdfast-cloud token create`";
    let token = wish.token.as_ref().ok_or_else(|| BadSettings(advice.into()))?.read();
    say(format_args!("Checking this device, and the hub at {} ...", wish.cloud));
    sealing::provide_key(DATA_DIR.as_ref(), None).await?;
    let device = Device::survey().await?;
    let Some((token, checked)) = check(&wish, token, &device).await else { return Ok(ExitCode::FAILURE) };
    let mut plan = Plan::new(&wish.cloud, &wish.name, &checked, &device)?;
    wish.release_key.iter().for_each(|key| plan.pin(key));
    let is_member = checked.has_joined && device.enrolment.ca_hash.is_some();
    if wish.may_seal && device.has_tpm && device.can_unseal && !is_sealed(DATA_DIR.as_ref()) {
        plan.sealing = Some(if is_member { Sealing::AfterInstalling } else { Sealing::BeforeJoining });
    }
    let has_clear_key = plan.sealing.is_some() && device.enrolment.key.is_some();
    warn(&checked, &device);
    if wish.dry_run {
        show(&plan);
        return Ok(ExitCode::SUCCESS);
    }

    let _lock = system::lock()?;
    let mut journal = Journal::load()?.unwrap_or_default();
    let is_due = !(journal.is_finished && is_member && is_in_place(&plan));
    let mut started = None;
    if is_due {
        journal.open(&wish.name, &plan, device.enrolment.key.is_some()).await?;
        enrol(&wish, &plan, &token, device.enrolment.ca_hash, is_member).await?;
        started = Some(SystemTime::now());
        install(&wish.name, &plan)?;
    }
    wait("the link", EDGE_UNIT, check_link).await?;
    if is_due && is_sealed(DATA_DIR.as_ref()) {
        discard_free_blocks();
        if has_clear_key {
            say(
                "The disk may keep remains from before it was sealed. Replace this device's key, and rotate its Secrets.",
            );
        }
    }
    let mut has_changed = is_due;
    if let Some(node) = &plan.node {
        has_changed |= bring_up(&OwnNode::new(&wish.name)?, node, started).await?;
    }
    if is_due {
        journal.is_finished = true;
        journal.save()?;
    }
    conclude(&wish.name, &plan, has_changed);
    Ok(ExitCode::SUCCESS)
}

async fn ask_hub(wish: &Wish, token: &JoinToken, device: &Device) -> anyhow::Result<PreflightResult> {
    let stand_in = holdfast_common::tls::generate_key()?;
    let key = device.enrolment.key.as_deref().unwrap_or(&stand_in);
    PreflightClient { cloud: &wish.cloud, node_name: &wish.name, token, key, pinned: device.enrolment.ca_hash }
        .ask()
        .await
}

/// The hub's errors and the token's have their remedy after a semicolon, if they know one.
fn as_fault(error: &anyhow::Error) -> Fault {
    let text = format!("{error:#}");
    let (what, remedy) =
        text.split_once("; ").unwrap_or((&text, "get a new line with `token create --print-join-command`"));
    fault(what, remedy)
}

/// `None` once it has reported the faults.
async fn check(wish: &Wish, token: anyhow::Result<JoinToken>, device: &Device) -> Option<(JoinToken, PreflightResult)> {
    let answer = match token {
        Ok(token) => ask_hub(wish, &token, device).await.map(|checked| (token, checked)),
        Err(error) => Err(error),
    };
    let checked = answer.as_ref().ok().map(|(_, checked)| checked);
    let has_other_cluster = answer.as_ref().is_err_and(|error| error.is::<AnotherCluster>());
    let case = Case { name: &wish.name, has_other_cluster, checked, device };
    let is_news = |error: &&anyhow::Error| !has_other_cluster && (is_subdomain(&wish.name) || !error.is::<Refused>());
    let mut faults: Vec<_> =
        answer.as_ref().err().filter(is_news).map(as_fault).into_iter().chain(case.of_edge()).collect();
    let mut if_for_node = Vec::new();
    match checked {
        Some(checked) if checked.kubelet => faults.extend(case.of_node()),
        Some(_) => {}
        None => if_for_node = case.of_node(),
    }
    let list = |faults: &[Fault]| {
        faults.iter().for_each(|it| eprintln!("  - {}\n    Remedy: {}", one_line(&it.what), one_line(&it.remedy)));
    };
    if !faults.is_empty() {
        eprintln!("error: this device cannot join, and nothing was changed:");
        list(&faults);
    }
    if !if_for_node.is_empty() {
        eprintln!("And if the token is for a node:");
        list(&if_for_node);
    }
    answer.ok().filter(|_| faults.is_empty())
}

fn warn(checked: &PreflightResult, device: &Device) {
    if !checked.token_refusal.is_empty() {
        // The remedy after the semicolon is for another device, and would revoke this one.
        let cause = checked.token_refusal.split("; ").next().unwrap_or_default();
        say(format_args!("Warning: this device goes on as it has joined, since {}.", one_line(cause)));
    }
    if device.has_tpm && !device.can_unseal {
        say(format_args!(
            "Warning: the data is not sealed with the TPM, since your {EDGE_UNIT} lacks the settings for `unseal`."
        ));
    }
    if checked.kubelet && checked.dns_domain.is_empty() {
        say("Warning: pods on this node will have no DNS, since the chart has dns.enabled=false.");
    }
    for (path, defect) in device.node.broken_networks.iter().filter(|_| checked.kubelet) {
        say(format_args!("Warning: the pod network {} {defect}, so it is not used.", path.display()));
    }
    if let Some(path) = device.node.network.as_ref().filter(|_| checked.kubelet) {
        say(format_args!(
            "Warning: pods will use the network {}. If that needs the cluster, remove it and join again.",
            path.display()
        ));
    }
}

fn show(plan: &Plan) {
    let show_file = |File { path, content, mode }: &File| {
        let hide = |line: &str| match line.split_once('=') {
            Some((name, value)) if name.ends_with("_PROXY") && value.contains('@') => {
                format!("    {name}=(not shown)\n")
            }
            _ => format!("    {line}\n"),
        };
        say(format_args!(
            "Would write {} ({mode:o}):\n{}",
            path.display(),
            content.lines().map(hide).collect::<String>()
        ));
    };
    say(format_args!("Would note how this device is now in {JOURNAL}, for `reset`."));
    say(format_args!("Would use the token, and keep a new key and the hub's CA in {DATA_DIR}.\n"));
    if plan.sealing.is_some() {
        say(format_args!("Would have the TPM seal a key, with which {DATA_DIR} is encrypted.\n"));
    }
    if let Some(program) = &plan.program {
        say(format_args!("Would copy {} to {PROGRAM}.\n", program.display()));
    }
    plan.files.iter().filter(|file| !file.is_for_registry()).for_each(show_file);
    // These are not shown, since they may have a registry's password.
    for File { path, .. } in plan.files.iter().filter(|file| file.is_for_registry()) {
        say(format_args!("Would say where images come from in {}.", path.display()));
    }
    if let Some(File { path, .. }) = plan.runtime_config() {
        say(format_args!(
            "Would set the directory of registries, and any missing settings of the runtime, in {}.",
            path.display()
        ));
    }
    if plan.node.is_some() {
        say(format_args!("Would add the node's name to {}, unless it is there.", hosts_file::PATH));
    }
    plan.commands().iter().for_each(|words| say(format_args!("Would run {}", words.join(" "))));
    if let Some(network) = plan.node.as_ref().and_then(|node| node.network.as_ref()) {
        say("");
        show_file(&network.file(&["THE NODE'S POD CIDR".into()]));
    }
    say("Nothing was changed.");
}

fn is_in_place(plan: &Plan) -> bool {
    let runs = |unit: &&str| Unit::state(unit) == Unit { enabled: true, active: true };
    plan.program.is_none()
        && plan.sealing.is_none()
        && plan.runtime_config().is_none()
        && plan.files.iter().all(File::is_in_place)
        && plan.units.iter().all(runs)
}

/// A TPM that cannot do it, as when its owner has set a password, keeps no device from joining.
fn seal() -> anyhow::Result<()> {
    match sealing::seal(&DataDir::create(DATA_DIR.as_ref())?) {
        Ok(()) => say(format_args!("Had the TPM seal a key, with which {DATA_DIR} is encrypted")),
        Err(error) => say(format_args!("Warning: the data is not sealed with the TPM: {error:#}")),
    }
    Ok(())
}

/// It is done here and not by the edge, so that the token is never written anywhere.
async fn enrol(
    wish: &Wish,
    plan: &Plan,
    token: &JoinToken,
    pinned: Option<[u8; 32]>,
    is_member: bool,
) -> anyhow::Result<()> {
    if !is_member && Unit::state(EDGE_UNIT).active {
        system::run(&["systemctl", "stop", EDGE_UNIT])?;
    }
    if plan.sealing == Some(Sealing::BeforeJoining) {
        seal()?;
    }
    let data = DataDir::create(DATA_DIR.as_ref())?;
    if !is_member {
        // systemd gives the files to the edge's user only if the directory has another owner.
        std::os::unix::fs::chown(DATA_DIR, Some(0), Some(0)).with_context(|| format!("cannot take over {DATA_DIR}"))?;
    }
    let mut membership = Membership::load(data, wish.name.clone(), Some(TokenSource::Text(token.reveal())))?;
    if !is_member {
        membership.prepare_to_join(token).await?;
    }
    // For a member too, whose new token may give it more.
    let client = PreflightClient { cloud: &wish.cloud, node_name: &wish.name, token, key: membership.key(), pinned };
    let ca = client.bind().await?;
    if !is_member {
        membership.join(token, &ca).await?;
        say(format_args!("Joined as {}, with a key in {DATA_DIR}", wish.name));
    }
    Ok(())
}

/// Whether it was not yet as it should be.
fn write(file: &File) -> anyhow::Result<bool> {
    let is_due = !file.is_in_place();
    if is_due {
        system::write(&file.path, file.content.as_bytes(), file.mode)?;
        say(format_args!("Wrote {}", file.path.display()));
    }
    Ok(is_due)
}

fn install(name: &str, plan: &Plan) -> anyhow::Result<()> {
    if let Some(program) = &plan.program {
        system::write(PROGRAM.as_ref(), &std::fs::read(program).context("cannot read this program")?, 0o755)?;
        say(format_args!("Wrote {PROGRAM}"));
    }
    for file in plan.files.iter().chain(plan.runtime_config()) {
        write(file)?;
    }
    if plan.node.is_some() {
        system::make_directory(KUBELET_DROP_INS.as_ref())?;
        if hosts_file::set_name(Some(name))? {
            say(format_args!("Added {name} to {}", hosts_file::PATH));
        }
    }
    if plan.sealing == Some(Sealing::AfterInstalling) {
        seal()?;
    }
    plan.commands().iter().try_for_each(|words| system::run_aloud(words))
}

/// Free blocks still have what the agent has deleted before the device was sealed. Not every disk can discard them.
fn discard_free_blocks() {
    rustix::fs::sync();
    system::ask(&["fstrim", &system::ask(&["findmnt", "--noheadings", "--output=TARGET", "--target", DATA_DIR])]);
}

async fn check_link() -> anyhow::Result<()> {
    let link = Status::fetch(LISTEN).await?.link;
    ensure!(link.up, "{}", link.reason.unwrap_or_default());
    Ok(())
}

/// `unit` is the one whose log would say why not.
async fn wait<T>(what: &str, unit: &str, look: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    say(format_args!("Waiting for {what} ..."));
    let start = Instant::now();
    loop {
        match look().await {
            Err(_) if start.elapsed() < PATIENCE => tokio::time::sleep(POLL_INTERVAL).await,
            outcome => {
                let advice = format!("see `journalctl -u {unit}`, and run this again");
                return outcome.map_err(|why| anyhow!("gave up waiting for {what} ({why:#}); {advice}"));
            }
        }
    }
}

/// `started` is when this run has started the kubelet, if it has. Gives whether it has written the pod network.
async fn bring_up(node: &OwnNode, plan: &NodePlan, started: Option<SystemTime>) -> anyhow::Result<bool> {
    let registered = wait("the Node", KUBELET_UNIT, async || node.get().await).await?;
    if started.is_some() {
        node.label(&registered, &plan.labels).await?;
    }
    let mut has_written = false;
    if let Some(network) = &plan.network {
        has_written =
            write(&network.file(&wait("its pod CIDR", KUBELET_UNIT, async || node.pod_cidrs().await).await?))?;
    }
    let since = started.unwrap_or(SystemTime::UNIX_EPOCH);
    wait("it to be Ready", KUBELET_UNIT, async || node.check_ready(since).await).await?;
    if started.is_some() {
        wait("a pod's sandbox to run", CONTAINERD_UNIT, async || check_sandbox(plan).await).await?;
    }
    if !finds_service_proxy().await {
        say("Warning: no kube-proxy comes to this node, so Services will not work on it. \
            Upgrade the chart with --reset-then-reuse-values --set kubeProxy.enabled=true.");
    }
    Ok(has_written)
}

/// A Node is Ready even if containerd can start no pod.
async fn check_sandbox(plan: &NodePlan) -> anyhow::Result<()> {
    let containerd = Containerd::default();
    let has_driver = containerd.settings().await?.has_systemd_cgroups == plan.has_systemd_cgroups;
    ensure!(has_driver, "a file that containerd's configuration imports sets SystemdCgroup; set it to true there");
    containerd.try_sandbox(plan.has_systemd_cgroups).await
}

/// Its pod is enough, since its image may take long.
async fn finds_service_proxy() -> bool {
    let start = Instant::now();
    while start.elapsed() < PROXY_PATIENCE {
        let node = Status::fetch(LISTEN).await.ok().and_then(|status| status.node).unwrap_or_default();
        if node.has_service_proxy || node.pods.iter().any(|pod| pod.name.contains("kube-proxy")) {
            return true;
        }
        tokio::time::sleep(POLL_INTERVAL * 4).await;
    }
    false
}

fn conclude(name: &str, plan: &Plan, has_changed: bool) {
    let state = match plan.node {
        Some(_) => format!("The node {name} is Ready."),
        None => format!("The edge {name} is connected, and serves the Kubernetes API at http://{LISTEN}."),
    };
    let rest = if has_changed {
        "`holdfast-edge status` shows its link, and `holdfast-edge reset` undoes this."
    } else {
        "Nothing had to change."
    };
    say(format_args!("\n{state} {rest}"));
}
