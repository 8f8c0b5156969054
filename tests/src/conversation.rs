//! A program that a test talks to, through pipes or a terminal.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, ttyname};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The program is killed when it is dropped.
pub struct Conversation {
    child: tokio::process::Child,
    input: Box<dyn AsyncWrite + Unpin>,
    output: Box<dyn AsyncRead + Unpin>,
    terminal: Option<std::path::PathBuf>,
    /// What has been read, and not been expected yet.
    unread: String,
}

impl Conversation {
    pub fn through_pipes(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let (input, output) = (Box::new(child.stdin.take().unwrap()), Box::new(child.stdout.take().unwrap()));
        Self { child, input, output, terminal: None, unread: String::new() }
    }

    /// It has 24 rows of 80 columns.
    pub fn on_terminal(command: Command) -> Self {
        let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let (terminal, side) = (ttyname(&pty.slave).ok(), || pty.slave.try_clone().unwrap());
        let mut command = tokio::process::Command::from(command);
        let child = command.stdin(side()).stdout(side()).stderr(side()).kill_on_drop(true).spawn().unwrap();
        let ours = || Box::new(tokio::fs::File::from_std(File::from(pty.master.try_clone().unwrap())));
        Self { child, input: ours(), output: ours(), terminal, unread: String::new() }
    }

    /// For a program that opens `/dev/tty`.
    pub fn on_own_terminal(command: Command) -> Self {
        let mut leader = Command::new("setsid");
        leader.arg("--ctty").arg(command.get_program()).args(command.get_args()).env_clear();
        leader.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Self::on_terminal(leader)
    }

    pub async fn say(&mut self, text: &str) {
        self.input.write_all(text.as_bytes()).await.and(self.input.flush().await).unwrap();
    }

    /// Reads past `text`, and gives what came before it.
    pub async fn expect(&mut self, text: &str) -> String {
        // A program that redraws its screen is never silent.
        let deadline = tokio::time::Instant::now() + Duration::from_secs(60);
        loop {
            if let Some((before, after)) =
                self.unread.split_once(text).map(|(before, after)| (before.into(), after.into()))
            {
                self.unread = after;
                return before;
            }
            let mut buffer = [0; 4096];
            match tokio::time::timeout_at(deadline, self.output.read(&mut buffer)).await {
                Ok(Ok(size @ 1..)) => self.unread += &String::from_utf8_lossy(&buffer[..size]),
                end => panic!("no {text:?} in {:?}: {end:?}", self.unread),
            }
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let mut stty = Command::new("stty");
        stty.arg("-F").arg(self.terminal.as_ref().unwrap()).args([
            "rows",
            &rows.to_string(),
            "cols",
            &columns.to_string(),
        ]);
        assert!(stty.status().unwrap().success());
        kill(Pid::from_raw(self.child.id().unwrap() as i32), Signal::SIGWINCH).unwrap();
    }

    /// Closes its input, and gives its exit code.
    pub async fn end(mut self) -> Option<i32> {
        drop(self.input);
        tokio::time::timeout(Duration::from_secs(60), self.child.wait()).await.expect("it does not end").unwrap().code()
    }
}
