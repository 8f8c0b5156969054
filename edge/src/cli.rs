//! The command line.

use std::cmp::Ordering;
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand, ValueEnum};
use holdfast_agent::features::leases::DeclaredList;
use holdfast_agent::link::{Address, TokenSource};
use holdfast_agent::node::{self, Consent};
use holdfast_agent::pin::PinList;
use holdfast_agent::run::{Settings, run};
use holdfast_agent::status::Status;
use holdfast_common::process::{self, Logging, Shell, name};
use holdfast_host::runtime::{Containerd, DEFAULT_ENDPOINT};
use holdfast_host::setup;

const EXAMPLES: &str = "Examples:
  holdfast-edge join --cloud wss://hub.example.com:10000 --token-file token.txt
  holdfast-edge run --cloud wss://hub.example.com:10000 --node-name shop-17 --token-file token.txt
  holdfast-edge run ... --pin 'services -A' --pin 'configmaps -n shop -l app=till'
  holdfast-edge run ... --local-lease shop/till-controller
  kubectl --server http://127.0.0.1:10550 get services
  holdfast-edge status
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
    Run(Box<Run>),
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
    /// Show the link, the subscriptions and recent rejections. Exits with 0 if connected, 1 if serving offline, 2 if not running
    Status {
        #[command(flatten)]
        listen: Listen,
        /// How to print it
        #[arg(long, short, env = "HOLDFAST_OUTPUT", default_value = "text")]
        output: Output,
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

#[derive(Args)]
struct Data {
    /// Where the key and the store are kept
    #[arg(long, env = "HOLDFAST_DATA_DIR", default_value = "/var/lib/holdfast", value_name = "DIR")]
    data_dir: PathBuf,
}

#[derive(Args)]
struct Listen {
    /// The metaserver's address, which must be a loopback one
    #[arg(long, env = "HOLDFAST_LISTEN", default_value = "127.0.0.1:10550", value_parser = loopback, value_name = "ADDR")]
    listen: SocketAddr,
}

#[derive(Args)]
struct Kubelet {
    /// The kubelet's port on 127.0.0.1, which is all that the tunnel reaches
    #[arg(long, env = "HOLDFAST_KUBELET_PORT", default_value = "10250", value_parser = clap::value_parser!(u16).range(1..), value_name = "PORT")]
    kubelet_port: u16,
    /// The cluster's DNS domain
    #[arg(long, env = "HOLDFAST_CLUSTER_DOMAIN", default_value = "cluster.local", value_parser = name, value_name = "NAME")]
    cluster_domain: String,
}

#[derive(Args)]
struct Run {
    /// The hub, as wss://HOST:PORT
    #[arg(long, env = "HOLDFAST_CLOUD", value_name = "URL")]
    cloud: Address,
    /// The name that the join token was made for
    #[arg(long, env = "HOLDFAST_NODE_NAME", value_parser = name, value_name = "NAME")]
    node_name: String,
    #[command(flatten)]
    token: Token,
    #[command(flatten)]
    data: Data,
    #[command(flatten)]
    listen: Listen,
    /// Also serve the kubelet and pods, over TLS, at an address of this device that pods can reach
    #[arg(long, env = "HOLDFAST_TLS_LISTEN", value_parser = reachable, value_name = "ADDR")]
    tls_listen: Option<SocketAddr>,
    /// On a node, have EndpointSlices follow what the kubelet says of its pods, so that Services work offline
    #[arg(long, env = "HOLDFAST_LOCAL_VIEW", default_value = "true", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, value_name = "BOOL")]
    local_view: bool,
    /// On a node, let the cloud reach the kubelet if the hub has a tunnel
    #[arg(long, env = "HOLDFAST_TUNNEL", default_value = "true", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, value_name = "BOOL")]
    tunnel: bool,
    /// On a node, take logs, exec and port-forward for its pods straight to the kubelet, past the cluster's admission
    #[arg(long, env = "HOLDFAST_CONSOLE", default_value = "true", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, value_name = "BOOL")]
    console: bool,
    #[command(flatten)]
    kubelet: Kubelet,
    /// Follow a scope from the start, in kubectl's words: 'pods -n shop -l app=till'. Repeat it, or separate with ';'
    #[arg(long, env = "HOLDFAST_PIN", value_name = "SCOPE", allow_hyphen_values = true)]
    pin: Vec<PinList>,
    /// Keep a Lease on this device, so that a leader stays one offline. NAME may be *. Repeat it, or separate with ';'
    #[arg(long, env = "HOLDFAST_LOCAL_LEASE", value_name = "NAMESPACE/NAME")]
    local_lease: Vec<DeclaredList>,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Args)]
struct TokenFlags {
    /// The join token; ignored once the edge has joined
    #[arg(long, env = "HOLDFAST_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A file with the join token, which keeps it out of `ps`
    #[arg(long, env = "HOLDFAST_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

/// The one of [`TokenFlags`] that counts: either flag wins over the other's variable.
struct Token(Option<TokenSource>);

impl FromArgMatches for Token {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let TokenFlags { token, token_file } = TokenFlags::from_arg_matches(matches)?;
        Ok(Self(match matches.value_source("token").cmp(&matches.value_source("token_file")) {
            Ordering::Greater => token.map(TokenSource::Text),
            Ordering::Less => token_file.map(TokenSource::File),
            Ordering::Equal if token.is_none() => TokenSource::from_systemd(),
            Ordering::Equal => {
                let message = "give --token (HOLDFAST_TOKEN) or --token-file (HOLDFAST_TOKEN_FILE), not both";
                return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
            }
        }))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|token| *self = token)
    }
}

impl Args for Token {
    fn augment_args(command: clap::Command) -> clap::Command {
        TokenFlags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        TokenFlags::augment_args_for_update(command)
    }
}

fn loopback(text: &str) -> anyhow::Result<SocketAddr> {
    let address = process::address(text)?;
    anyhow::ensure!(address.ip().is_loopback(), "it needs no credentials, so it must be a loopback address");
    Ok(address)
}

fn reachable(text: &str) -> anyhow::Result<SocketAddr> {
    let address = process::address(text)?;
    let is_definite = !address.ip().is_unspecified() && address.port() != 0;
    anyhow::ensure!(
        is_definite,
        "pods are told this address, so it must be a definite one, such as 169.254.20.1:10443"
    );
    Ok(address)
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

pub fn execute(cli: Cli) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match cli.command {
        Command::Run(options) => {
            let Run {
                cloud,
                node_name,
                token: Token(token),
                data,
                listen,
                tls_listen,
                local_view,
                tunnel,
                console,
                kubelet,
                pin,
                local_lease,
                logging,
            } = *options;
            logging.init();
            let settings = Settings {
                cloud,
                node_name,
                token,
                data_dir: data.data_dir,
                listen: listen.listen,
                tls_listen,
                node: node::Settings {
                    cluster_domain: kubelet.cluster_domain,
                    has_local_view: local_view,
                    has_console: console,
                    tunnel: if tunnel { Consent::Given } else { Consent::Refused },
                    kubelet_port: kubelet.kubelet_port,
                },
                pins: pin.into_iter().flat_map(|list| list.0).collect(),
                local_leases: local_lease.into_iter().flat_map(|list| list.0).collect(),
            };
            let ended = runtime.block_on(run(settings));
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
        Command::Join { cloud, token: Token(token), node_name, dry_run } => {
            let name = node_name.map_or_else(setup::host_name, Ok)?;
            let joined = runtime.block_on(setup::join(setup::Wish { cloud, name, token, dry_run }));
            runtime.shutdown_background();
            return joined;
        }
        Command::Reset { yes } => return runtime.block_on(setup::reset(yes)),
        Command::Status { listen, output } => return runtime.block_on(status(listen.listen, output)),
        Command::Kubeconfig { data, tls_listen } => {
            std::io::stdout().write_all(node::kubeconfig(&data.data_dir, tls_listen)?.as_bytes())?;
        }
        Command::KubeletConfig {
            data,
            tls_listen,
            no_taint,
            kubelet: Kubelet { kubelet_port, cluster_domain },
            ..
        } => {
            let taint = if no_taint { setup::Taint::None } else { setup::Taint::Edge };
            let config = setup::kubelet_config(&data.data_dir, tls_listen, &cluster_domain, kubelet_port, taint)?;
            writeln!(std::io::stdout(), "{config:#}")?;
        }
        Command::Completions { shell } => process::completions::<Cli>(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}
