//! The command line. The flags of `run` are in `holdfast_agent::run::flags`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};
use holdfast_agent::link::Address;
use holdfast_agent::node::messages::control;
use holdfast_agent::run::flags::{Data, Kubelet, Listen, Settings, Token, reachable};
use holdfast_agent::run::run;
use holdfast_agent::status::Status;
use holdfast_agent::{hold, node};
use holdfast_common::process::{self, Logging, Shell};
use holdfast_host::runtime::{Containerd, DEFAULT_ENDPOINT};
use holdfast_host::setup;
use holdfast_host::upgrader::Upgrader;
use holdfast_proto::release;

const EXAMPLES: &str = "Examples:
  holdfast-edge join --cloud wss://hub.example.com:10000 --token-file token.txt
  holdfast-edge run --cloud wss://hub.example.com:10000 --node-name shop-17 --token-file token.txt
  holdfast-edge run ... --pin 'services -A' --pin 'configmaps -n shop -l app=till'
  holdfast-edge run ... --local-lease shop/till-controller
  kubectl --server http://127.0.0.1:10550 get services
  holdfast-edge status
  holdfast-edge hold --for 30m
  holdfast-edge kubeconfig --tls-listen 169.254.20.1:10443 > /etc/kubernetes/kubelet.conf";

/// Holdfast's edge agent, which serves the Kubernetes API with or without a link to the cluster
#[derive(Parser)]
#[command(name = "holdfast-edge", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check this device, and set it up as an edge or as a node. It needs root and systemd
    Join {
        /// The hub, as wss://HOST:PORT
        #[arg(long, env = "HOLDFAST_CLOUD", value_name = "URL")]
        cloud: Address,
        #[command(flatten)]
        token: Token,
        /// The name to join under; the host's by default
        #[arg(long, env = "HOLDFAST_NODE_NAME", value_name = "NAME")]
        node_name: Option<String>,
        /// The public key of minisign that releases must be signed with. Without one the cloud cannot upgrade the device
        #[arg(long, env = "HOLDFAST_RELEASE_KEY", value_name = "KEY")]
        release_key: Option<release::Key>,
        /// Leave the data in the clear although the device has a TPM
        #[arg(long, env = "HOLDFAST_NO_SEAL")]
        no_seal: bool,
        /// Check, print every file and command, and change nothing
        #[arg(long, env = "HOLDFAST_DRY_RUN")]
        dry_run: bool,
    },
    /// Stop this node's pods, and remove what `join` made
    Reset {
        /// Do not ask first
        #[arg(long, short, env = "HOLDFAST_YES")]
        yes: bool,
    },
    /// Serve the Kubernetes API on this device
    Run(Box<Settings>),
    /// Do for a node's agent what takes root: keep its images, its address, its routes and its clock
    Host {
        #[command(flatten)]
        data: Data,
        /// containerd's socket
        #[arg(long, env = "HOLDFAST_RUNTIME_ENDPOINT", default_value = DEFAULT_ENDPOINT, value_name = "unix://PATH")]
        runtime_endpoint: Containerd,
        #[command(flatten)]
        logging: Logging,
    },
    /// Put the release that the agent has downloaded on trial. systemd runs it, as root
    Upgrader {
        #[command(flatten)]
        data: Data,
        #[command(flatten)]
        listen: Listen,
        /// How long a release has to become healthy, from 30s to 10m. It must then stay so for a fifth of that
        #[arg(long, env = "HOLDFAST_TRIAL_TIME", default_value = "5m", value_parser = trial_time, value_name = "TIME")]
        trial_time: Duration,
        #[command(flatten)]
        logging: Logging,
    },
    /// Get the data key of a sealed device from its TPM. systemd runs it before the agent, as root
    Unseal {
        #[command(flatten)]
        data: Data,
        /// The hub, as wss://HOST:PORT. It is asked for the key if the TPM does not give it
        #[arg(long, env = "HOLDFAST_CLOUD", value_name = "URL")]
        cloud: Option<String>,
    },
    /// Show the link, the subscriptions and recent rejections. Exits with 0 if connected, 1 if serving offline, 2 if not running
    Status {
        #[command(flatten)]
        listen: Listen,
        /// How to print it
        #[arg(long, short, env = "HOLDFAST_OUTPUT", default_value = "text")]
        output: Output,
    },
    /// Swap no pod and no agent for a new version for a while. Downloads go on. It needs root
    Hold {
        #[command(flatten)]
        data: Data,
        /// How long, up to 24h
        #[arg(long = "for", env = "HOLDFAST_HOLD_FOR", default_value = "2h", value_parser = hold::parse_length, value_name = "DURATION")]
        length: Duration,
    },
    /// End the hold that `hold` has set. It needs root
    Release {
        #[command(flatten)]
        data: Data,
    },
    /// List, retry or delete the messages that Services have refused. It needs root
    Outbox {
        #[command(flatten)]
        data: Data,
        #[command(subcommand)]
        command: control::Command,
    },
    /// Restart the containers of one of this node's pods, with or without the link. It needs root
    Restart {
        #[command(flatten)]
        data: Data,
        #[arg(value_name = "NAMESPACE/POD")]
        pod: String,
    },
    /// Write an archive with the status, versions, recent logs and waiting Events, without credentials. It needs root
    SupportBundle {
        #[command(flatten)]
        data: Data,
        /// The kubelet's podLogsDir
        #[arg(long, env = "HOLDFAST_POD_LOGS_DIR", default_value = "/var/log/pods", value_name = "DIR")]
        pod_logs_dir: PathBuf,
        /// Where to write it; holdfast-support-TIME.tar.gz by default
        file: Option<PathBuf>,
    },
    /// Print the kubelet's kubeconfig
    Kubeconfig {
        #[command(flatten)]
        data: Data,
        /// The same as for `run`
        #[arg(long, env = "HOLDFAST_TLS_LISTEN", value_parser = reachable, value_name = "ADDR")]
        tls_listen: SocketAddr,
    },
    /// Print the kubelet's configuration, with the edge's address for DNS and its CA for clients
    KubeletConfig {
        #[command(flatten)]
        data: Data,
        /// The same as for `run`
        #[arg(long, env = "HOLDFAST_TLS_LISTEN", value_parser = reachable, value_name = "ADDR")]
        tls_listen: SocketAddr,
        /// Has no effect: the kubelet takes its name from --hostname-override
        #[arg(long, env = "HOLDFAST_NODE_NAME", hide = true)]
        node_name: Option<String>,
        /// Let any pod come to the node, not only those that tolerate the taint holdfast.io/edge
        #[arg(long, env = "HOLDFAST_NO_TAINT")]
        no_taint: bool,
        #[command(flatten)]
        kubelet: Kubelet,
    },
    /// Print completions for a shell
    Completions { shell: Shell },
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Text,
    Json,
}

fn trial_time(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    anyhow::ensure!((30..=600).contains(&time.as_secs()), "it must be from 30s to 10m");
    Ok(time)
}

async fn status(address: SocketAddr, output: Output) -> anyhow::Result<ExitCode> {
    let status = match Status::fetch(address).await {
        Ok(status) => status,
        Err(error) => {
            let advice = "start it, or give --listen; `journalctl -u holdfast-edge` shows why it ended";
            eprintln!("holdfast-edge is not running at {address} ({}); {advice}", error.root_cause());
            return Ok(ExitCode::from(2));
        }
    };
    let text = match output {
        Output::Text => status.to_string(),
        Output::Json => serde_json::to_string_pretty(&status)? + "\n",
    };
    // A pipe that is closed early changes nothing about the edge.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(ExitCode::from(u8::from(!status.link.up)))
}

/// Carries out the command, and gives the exit status.
pub fn execute(cli: Cli) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match cli.command {
        Command::Run(settings) => {
            settings.logging.init();
            let ended = runtime.block_on(run(*settings));
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
            ended?;
        }
        Command::Host { data, runtime_endpoint, logging } => {
            logging.init();
            let ended = runtime.block_on(holdfast_host::run(data.data_dir, runtime_endpoint));
            runtime.shutdown_background();
            ended?;
        }
        Command::Join { cloud, token: Token(token), node_name, release_key, no_seal, dry_run } => {
            let name = node_name.map_or_else(setup::host_name, Ok)?;
            let wish = setup::Wish { cloud, name, token, release_key, may_seal: !no_seal, dry_run };
            let joined = runtime.block_on(setup::join(wish));
            runtime.shutdown_background();
            return joined;
        }
        Command::Upgrader { data, listen, trial_time, logging } => {
            logging.init();
            runtime.block_on(Upgrader { data_dir: &data.data_dir, listen: listen.listen, trial_time }.run())?;
        }
        Command::Unseal { data, cloud } => {
            let unsealed = runtime.block_on(holdfast_host::unseal(&data.data_dir, cloud.as_deref()));
            runtime.shutdown_background();
            unsealed?;
        }
        Command::Reset { yes } => return runtime.block_on(setup::reset(yes)),
        Command::Status { listen, output } => return runtime.block_on(status(listen.listen, output)),
        Command::Hold { data, length } => {
            let until = hold::hold(&data.data_dir, length)?;
            writeln!(std::io::stdout(), "No swap of a pod begins until {until}, or until `holdfast-edge release`.")?;
        }
        Command::Release { data } => {
            let said = if hold::release(&data.data_dir)? { "The hold has ended." } else { "There was no hold." };
            writeln!(std::io::stdout(), "{said}")?;
        }
        Command::Outbox { data, command } => {
            runtime.block_on(control::execute(&data.data_dir, command, &mut std::io::stdout()))?;
        }
        Command::Restart { data, pod } => {
            writeln!(std::io::stdout(), "{}", runtime.block_on(node::restart::execute(&data.data_dir, pod))?)?;
        }
        Command::SupportBundle { data, pod_logs_dir, file } => {
            runtime.block_on(holdfast_host::support_bundle(&data.data_dir, &pod_logs_dir, file))?;
        }
        Command::Kubeconfig { data, tls_listen } => {
            std::io::stdout().write_all(node::kubeconfig(&data.data_dir, tls_listen)?.as_bytes())?;
        }
        Command::KubeletConfig { data, tls_listen, no_taint, kubelet, .. } => {
            let Kubelet { kubelet_port, cluster_domain } = kubelet;
            let taint = if no_taint { setup::Taint::None } else { setup::Taint::Edge };
            let config = setup::kubelet_config(&data.data_dir, tls_listen, &cluster_domain, kubelet_port, taint)?;
            writeln!(std::io::stdout(), "{config:#}")?;
        }
        Command::Completions { shell } => process::completions::<Cli>(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}
