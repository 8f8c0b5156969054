//! The metaserver's HTTP: listeners, parsing and rendering. It translates; what answers a request is in `serve/`.

pub mod accept;
mod credential;
mod events;
mod forward;
mod guard;
mod leases;
mod list;
mod listen;
mod options;
mod path;
mod read;
mod render;
mod respond;
mod reviews;
mod router;
mod websocket;
mod write_options;

pub use self::listen::serve;
pub use self::respond::Response;
pub use self::router::{Metaserver, Shortcut};
