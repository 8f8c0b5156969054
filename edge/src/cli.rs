//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};
use holdfast_common::process::Logging;
use holdfast_proto::labels::is_subdomain;

use crate::link::{Address, TokenSource};
use crate::pin::Pin;
use crate::run::{Settings, run};

const EXAMPLES: &str = "Examples:
  holdfast-edge run --cloud wss://hub.example.com:10000 --node-name shop-17 --token-file token.txt
  holdfast-edge run ... --pin 'services -A' --pin 'configmaps -n shop -l app=till'
  kubectl --server http://127.0.0.1:10550 get services";

/// Holdfast's edge agent, which serves the Kubernetes API with or without a link to the cluster
#[derive(Parser)]
#[command(name = "holdfast-edge", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the Kubernetes API on this device
    Run(Box<Run>),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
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
struct Run {
    /// The hub, as wss://HOST:PORT
    #[arg(long, env = "HOLDFAST_CLOUD", value_name = "URL")]
    cloud: Address,
    /// The name that the join token was made for
    #[arg(long, env = "HOLDFAST_NODE_NAME", value_parser = name, value_name = "NAME")]
    node_name: String,
    /// The join token; ignored once the edge has joined
    #[arg(long, env = "HOLDFAST_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A file with the join token, which keeps it out of `ps`
    #[arg(long, env = "HOLDFAST_TOKEN_FILE", value_name = "FILE", conflicts_with = "token")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    data: Data,
    #[command(flatten)]
    listen: Listen,
    /// Follow a scope from the start, in kubectl's words: 'pods -n shop -l app=till'. Repeat it, or separate with ';'
    #[arg(long, env = "HOLDFAST_PIN", value_delimiter = ';', value_name = "SCOPE", allow_hyphen_values = true)]
    pin: Vec<Pin>,
    #[command(flatten)]
    logging: Logging,
}

fn name(text: &str) -> Result<String, &'static str> {
    is_subdomain(text).then(|| text.into()).ok_or("use lower-case letters, digits, '-' and '.'")
}

fn loopback(text: &str) -> anyhow::Result<SocketAddr> {
    let address: SocketAddr = text.parse()?;
    anyhow::ensure!(address.ip().is_loopback(), "it needs no credentials, so it must be a loopback address");
    Ok(address)
}

pub fn execute(cli: Cli) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match cli.command {
        Command::Run(options) => {
            let Run { cloud, node_name, token, token_file, data, listen, pin, logging } = *options;
            logging.init();
            let token = token_file.map(TokenSource::File).or(token.map(TokenSource::Text));
            let settings =
                Settings { cloud, node_name, token, data_dir: data.data_dir, listen: listen.listen, pins: pin };
            let ended = runtime.block_on(run(settings));
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
            ended?;
        }
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Cli::command(), "holdfast-edge", &mut std::io::stdout());
        }
    }
    Ok(ExitCode::SUCCESS)
}
