//! Single keys from the terminal, for the demos.

use std::io::IsTerminal;
use std::time::Duration;

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal;

pub fn has_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal()
}

/// While it lives the terminal is raw, so a line must end with `\r` too.
pub struct Keys(());

impl Keys {
    pub fn take() -> anyhow::Result<Self> {
        terminal::enable_raw_mode()?;
        Ok(Self(()))
    }

    /// `None` for q, Ctrl-C and Ctrl-D. Safe to cancel.
    pub async fn next(&self) -> anyhow::Result<Option<char>> {
        loop {
            if !event::poll(Duration::ZERO)? {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            }
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('q') => return Ok(None),
                KeyCode::Char('c' | 'd') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(None),
                KeyCode::Char(other) => return Ok(Some(other)),
                _ => {}
            }
        }
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        let _ = terminal::disable_raw_mode();
    }
}
