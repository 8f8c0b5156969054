//! The replica: the rules for what the edge holds and who may read it, and the store that keeps both. Only [`handle`]
//! and `burst`, which paces it, have threads or a clock, so the rules can be simulated.
//!
//! It knows no kind of object. Objects stay the apiserver's JSON, and the agent supplies the `view::Derivation` that
//! looks into them. The one resource that it names is Secrets, which the store never copies as a sample.
//!
//! [`engine`] is the one writer. It publishes a [`Catalog`] after each commit, and readers go by that alone, so
//! they never see what is not on disk. It is made of parts, of which each uses only those below it:
//!
//! | Part | Owns |
//! |---|---|
//! | `reading` | The reads that wait for the cloud. Its other files are the readers' own side. |
//! | `applications` | The open Applications, and the frames for the cloud |
//! | `grants` | Grants and tokens. Every withdrawal is in its `mod.rs`. |
//! | `view` | The one subscription that is derived from another, and not sent by the cloud |
//! | `sync` | Subscriptions, and how the cloud's frames change them |
//! | `disk` | What of the catalog is durable, and what to do when the store cannot be written |
//! | `store` | The SQLite database: all SQL, the rows' formats and the migrations |
//! | `auth` | Who asks: callers, and the tokens by which the edge knows them |

mod applications;
pub mod auth;
mod burst;
pub mod catalog;
pub mod discovery;
mod disk;
pub mod engine;
mod grants;
pub mod handle;
mod holdings;
pub mod input;
pub mod reading;
mod rejections;
pub mod store;
mod sync;
mod upkeep;
mod usage;
pub mod view;

pub use self::catalog::Catalog;
pub use self::handle::Replica;
pub use self::sync::LogLimits;
