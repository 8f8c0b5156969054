//! What both programs do as processes: flags, logs, signals and the exit status.

use std::io;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::error::ErrorKind;
pub use clap_complete::Shell;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, clap::Args)]
pub struct Logging {
    /// How to write logs
    #[arg(long, env = "HOLDFAST_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// error, warn, info, debug, or trace for each frame that arrives
    #[arg(long, env = "HOLDFAST_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

impl Logging {
    /// Starts writing logs to stderr.
    pub fn init(&self) {
        // Libraries log each retry, and at finer levels the bytes that they carry.
        let ours = Targets::new().with_target("holdfast", self.log_level);
        let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
        let layer = match self.log_format {
            LogFormat::Text => layer.boxed(),
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(layer.with_filter(ours)).init();
    }
}

/// An error in the settings, so that starting again would not help. Like a bad flag it ends the process with status 2,
/// so systemd leaves it at that.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadSettings(pub String);

/// Parses the command line and runs the program. A failure of either is one line on stderr.
pub fn main<Cli: clap::Parser>(run: impl FnOnce(Cli) -> anyhow::Result<ExitCode>) -> ExitCode {
    let matches = without_empty_variables(Cli::command()).try_get_matches();
    match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => {
            raise_file_limit();
            crate::tls::install_provider();
            run(cli).unwrap_or_else(|error| {
                eprintln!("error: {}", one_line(&format!("{error:#}")));
                ExitCode::from(if error.is::<BadSettings>() { 2 } else { 1 })
            })
        }
        Err(error) if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        Err(error) => {
            let text = error.to_string();
            eprintln!("{}; see --help", one_line(text.split("\n\n").next().unwrap_or_default()));
            ExitCode::from(2)
        }
    }
}

/// Makes a linked-in glibc resolve names by `/etc/hosts` and DNS alone. It would otherwise load the modules that
/// `/etc/nsswitch.conf` names, which are made for the device's own C library. It must come before any thread is
/// started.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn resolve_without_modules() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const std::ffi::c_char,
            services: *const std::ffi::c_char,
        ) -> std::ffi::c_int;
    }
    // SAFETY: both are C strings that live for ever, as <nss.h> asks.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

/// An environment file has `NAME=` for a setting that is not used.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_blank = |name| std::env::var(name).is_ok_and(|value| value.trim().is_empty());
    let unset = |flag: clap::Arg| match flag.get_env().map(ToOwned::to_owned).is_some_and(is_blank) {
        true => flag.env(None),
        false => flag,
    };
    command.mut_args(unset).mut_subcommands(without_empty_variables)
}

/// Parses the name of a node or a namespace.
pub fn name(text: &str) -> Result<String, &'static str> {
    holdfast_proto::api::labels::check_subdomain(text).map(|()| text.into())
}

/// Parses an address to listen on. No resolver is asked, since there may be none.
pub fn address(text: &str) -> anyhow::Result<SocketAddr> {
    let text = text.trim().to_lowercase();
    let numeric = text.strip_prefix("localhost:").map_or(text.clone(), |port| format!("127.0.0.1:{port}"));
    numeric.parse().ok().context("it must look like 127.0.0.1:PORT, [::1]:PORT or localhost:PORT")
}

/// Prints the program's completion script for `shell`.
pub fn completions<Cli: clap::CommandFactory>(shell: Shell) -> io::Result<()> {
    let (mut command, mut script) = (Cli::command(), Vec::new());
    let name = command.get_name().to_owned();
    // It would panic on a closed pipe.
    clap_complete::generate(shell, &mut command, name, &mut script);
    io::Write::write_all(&mut io::stdout(), &script)
}

/// Raises the limit on open files, as far as it may. Each edge and each watch is a socket, and the usual soft limit is
/// 1,024.
pub fn raise_file_limit() {
    let _ = rlimit::increase_nofile_limit(1 << 20);
}

/// Makes text from elsewhere safe for a terminal or a log.
pub fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ")
}

/// Resolves on SIGTERM or SIGINT. The handlers are in place when this returns.
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Listens on a TCP address. `flag` is the option that gave the address.
pub fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind().with_context(|| format!("cannot listen on {address} ({flag})"))
}

/// Gives the next connection. It waits out errors, such as a lack of file descriptors.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) if socket.set_nodelay(true).is_ok() => return socket,
            Ok(_) => {}
            Err(error) => {
                tracing::debug!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
