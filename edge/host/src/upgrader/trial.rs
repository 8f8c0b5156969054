//! Runs a slot in place of the present agent, and watches it.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use holdfast_agent::slots::{Slot, TRIAL};
use holdfast_agent::status::Status;
use holdfast_proto::release::Program;
use tokio::time::sleep;

use super::health::{self, Problem};
use super::install;
use crate::places::{EDGE_UNIT, KUBELET_UNIT};
use crate::system;

const LOOK_AGAIN: Duration = Duration::from_secs(2);
/// An agent that is told to stop has ended by then.
const STOP_TIME: Duration = Duration::from_secs(3);
/// A release must be healthy without a break for this part of its time.
const STEADY_PART: u32 = 5;

/// One trial.
pub struct Trial<'a> {
    pub listen: SocketAddr,
    pub time: Duration,
    pub before: &'a Status,
    pub slot: &'a Slot,
    /// Whether the kubelet is swapped too.
    pub has_kubelet: bool,
}

/// How a trial has failed.
pub struct Failure {
    pub problem: Problem,
    /// The agent had been connected, and then was not.
    pub has_lost_link: bool,
}

fn property(unit: &str, name: &str) -> String {
    system::ask(&["systemctl", "show", "--value", "--property", name, unit])
}

/// Says how a unit has ended since it was started, if it has.
fn end_of(unit: &str) -> Option<Problem> {
    let shown = system::ask(&["systemctl", "show", "--property=NRestarts,SubState", unit]);
    let is_end = |line: &str| match line.split_once('=') {
        Some(("NRestarts", count)) => count != "0",
        Some((_, state)) => ["auto-restart", "failed"].contains(&state),
        None => false,
    };
    shown.lines().any(is_end).then(|| {
        let run = format!("_SYSTEMD_INVOCATION_ID={}", property(unit, "InvocationID"));
        let last_words = system::ask(&["journalctl", "--quiet", "--output=cat", "--lines=1", &run]);
        let (result, status) = (property(unit, "Result"), property(unit, "ExecMainStatus"));
        Problem::Ended(format!("{unit}, with {result} and status {status}. {last_words:.300}").trim_end().into())
    })
}

/// Whether the agent has said that it is ready, and has since fed the watchdog. systemd ends one that does not.
fn satisfies_systemd() -> bool {
    let seconds = |name| property(EDGE_UNIT, name).parse::<u64>().unwrap_or_default() / 1_000_000;
    let has_watchdog = !["0", "infinity"].contains(&&*property(EDGE_UNIT, "WatchdogUSec"));
    property(EDGE_UNIT, "SubState") == "running"
        && (!has_watchdog || seconds("WatchdogTimestampMonotonic") > seconds("ActiveEnterTimestampMonotonic") + 1)
}

fn restart(unit: &str) -> anyhow::Result<()> {
    system::ask(&["systemctl", "reset-failed", unit]);
    system::run(&["systemctl", "restart", "--no-block", unit])
}

/// Ends a trial, if one is under way, and starts what has run before it.
pub fn roll_back(has_hung: bool) -> anyhow::Result<()> {
    let has_kubelet =
        Path::new(TRIAL).join(Program::Kubelet.file_name()).canonicalize().is_ok_and(|it| is_kubelet(&it));
    let has_failed_kubelet = system::exists(TRIAL.as_ref()) && end_of(KUBELET_UNIT).is_some();
    system::remove(TRIAL.as_ref())?;
    if has_hung {
        system::ask(&["systemctl", "kill", "--signal=KILL", EDGE_UNIT]);
    }
    restart(EDGE_UNIT)?;
    if has_kubelet || has_failed_kubelet { restart(KUBELET_UNIT) } else { Ok(()) }
}

/// Whether the kubelet's unit runs this program.
fn is_kubelet(program: &Path) -> bool {
    std::fs::read_link(format!("/proc/{}/exe", property(KUBELET_UNIT, "MainPID"))).is_ok_and(|it| it == program)
}

impl Trial<'_> {
    fn steady(&self) -> Duration {
        self.time / STEADY_PART
    }

    /// Has the units run the slot.
    pub fn begin(&self) -> anyhow::Result<()> {
        // First, so that no end of the old one is taken for the new one's.
        system::run(&["systemctl", "stop", EDGE_UNIT])?;
        install::point(TRIAL, self.slot)?;
        restart(EDGE_UNIT)?;
        if self.has_kubelet { restart(KUBELET_UNIT) } else { Ok(()) }
    }

    async fn look(&self) -> Option<Problem> {
        if let Some(end) = end_of(EDGE_UNIT).or_else(|| end_of(self.has_kubelet.then_some(KUBELET_UNIT)?)) {
            return Some(end);
        }
        let Ok(now) = Status::fetch(self.listen).await else { return Some(Problem::Silent) };
        let has_other_kubelet = self.has_kubelet && !is_kubelet(&self.slot.path.join(Program::Kubelet.file_name()));
        health::problem(self.before, &now, &self.slot.version.to_string()).or_else(|| {
            has_other_kubelet.then(|| Problem::Unhealthy("the kubelet's unit does not run its kubelet".into()))
        })
    }

    /// Watches it until it has been healthy for long enough, has ended, or is out of time.
    pub async fn watch(&self) -> Result<(), Failure> {
        let (start, mut healthy_since) = (Instant::now(), None);
        let (mut has_connected, mut has_lost_link) = (false, false);
        loop {
            sleep(LOOK_AGAIN).await;
            let (looked, problem) = (Instant::now(), self.look().await);
            has_lost_link |= has_connected && matches!(problem, Some(Problem::NoLink(_)));
            has_connected |= matches!(problem, None | Some(Problem::Behind(_) | Problem::Unhealthy(_)));
            match problem {
                None if looked - *healthy_since.get_or_insert(looked) >= self.steady() && satisfies_systemd() => {
                    return Ok(());
                }
                None => {}
                Some(Problem::Silent) if start.elapsed() >= self.time => {
                    // systemd may be ending it just now, and then knows the cause.
                    sleep(STOP_TIME).await;
                    return Err(Failure { problem: end_of(EDGE_UNIT).unwrap_or(Problem::Silent), has_lost_link });
                }
                Some(problem) if matches!(problem, Problem::Ended(_)) || start.elapsed() >= self.time => {
                    return Err(Failure { problem, has_lost_link });
                }
                Some(_) => healthy_since = None,
            }
        }
    }

    /// After a rollback: whether the old agent connects and catches up at once, so that no outage was to blame.
    pub async fn old_one_connects(&self) -> bool {
        let start = Instant::now();
        let is_connected = |now: Status| {
            let problem = health::problem(self.before, &now, &self.before.version);
            now.version == self.before.version && !problem.is_some_and(|it| it.may_be_an_outage())
        };
        while start.elapsed() < self.steady() {
            sleep(LOOK_AGAIN).await;
            if Status::fetch(self.listen).await.is_ok_and(is_connected) {
                return true;
            }
        }
        false
    }
}
