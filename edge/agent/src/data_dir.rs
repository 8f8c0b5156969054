//! The data directory, and the small files in it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use holdfast_replica::store::cipher::{Cipher, DataKey};
use rustix::fs::OFlags;

/// Where it is without `--data-dir`.
pub const DEFAULT: &str = "/var/lib/holdfast";
/// What a file is called until it is whole.
const UNFINISHED: &str = ".tmp";
/// A data directory is sealed if it has a link of this name. That leads to a directory in memory.
pub const UNSEALED: &str = "unsealed";
/// The file in that directory with the data key.
pub const DATA_KEY: &str = "data.key";

/// The edge's keys for the link.
pub(crate) const EDGE_KEY: &str = "edge.key";
/// The hub's CA. The edge has joined for as long as this file exists.
pub(crate) const HUB_CA: &str = "ca.crt";
/// The name and the token with which it has joined.
pub(crate) const JOINED: &str = "joined.json";
/// The key and the certificate of the agent's own CA. They share a file, so that a power cut cannot part them.
pub(crate) const LOCAL_CA_KEY: &str = "local-ca.key";
/// The kubelet's certificate from that CA, with its key.
pub(crate) const KUBELET_PEM: &str = "kubelet.pem";

/// The agent's data directory.
#[derive(Clone)]
pub struct DataDir {
    root: PathBuf,
    cipher: Cipher,
}

/// Whether the directory's content is to be encrypted.
pub fn is_sealed(directory: &Path) -> bool {
    directory.join(UNSEALED).is_symlink()
}

fn key_of(directory: &Path) -> anyhow::Result<DataKey> {
    let key = fs::read(directory.join(UNSEALED).join(DATA_KEY)).ok().and_then(|key| DataKey::try_from(key).ok());
    key.context("it is sealed, and its data key is not at hand; run `holdfast-edge unseal` as root")
}

fn cipher_of(directory: &Path) -> anyhow::Result<Cipher> {
    Ok(if is_sealed(directory) { Cipher::new(&key_of(directory)?) } else { Cipher::default() })
}

impl DataDir {
    /// Opens the directory, and makes it if it is not there. Only its owner can enter it: the store may hold Secrets.
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            if path.metadata()?.permissions().mode() & 0o777 != 0o700 {
                fs::set_permissions(path, Permissions::from_mode(0o700))?;
            }
            anyhow::Ok(Self { root: path.canonicalize()?, cipher: cipher_of(path)? })
        };
        create().with_context(|| format!("cannot use {} (--data-dir)", path.display()))
    }

    /// Opens the directory of an agent that has run, for another command. It does not need the data key.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let advice = || format!("cannot use {}; run it as root, with the agent's --data-dir", path.display());
        let root = fs::read_dir(path).and_then(|_| path.canonicalize()).with_context(advice)?;
        Ok(Self { cipher: cipher_of(&root).unwrap_or_default(), root })
    }

    /// Gives the cipher for all that may hold a secret.
    pub fn cipher(&self) -> &Cipher {
        &self.cipher
    }

    /// Gives the key of a sealed directory's cipher.
    pub fn data_key(&self) -> anyhow::Result<DataKey> {
        key_of(&self.root)
    }

    /// Keeps other agents out for as long as the result lives.
    pub fn lock(&self) -> anyhow::Result<File> {
        let directory = File::open(&self.root)?;
        match directory.try_lock() {
            Ok(()) => Ok(directory),
            Err(TryLockError::WouldBlock) => bail!("another holdfast-edge is using {}", self.root.display()),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", self.root.display()))
            }
        }
    }

    /// Gives the path of a file in the directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Reads a file, or gives `None` if it is not there.
    pub fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        match fs::read(self.path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some).with_context(|| format!("cannot read {}", self.path(name).display())),
        }
    }

    /// Writes a file, and waits for the disk. After a power cut the file is whole, old or new.
    pub fn write(&self, name: &str, content: &[u8]) -> anyhow::Result<()> {
        self.write_with(name, content, Permissions::from_mode(0o600))
    }

    /// Writes a file as [`DataDir::write`] does, with these permissions.
    pub fn write_with(&self, name: &str, content: &[u8], permissions: Permissions) -> anyhow::Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, &self.root)?;
            file.as_file().set_permissions(permissions)?;
            file.write_all(content)?;
            file.as_file().sync_all()?;
            file.persist(self.path(name))?;
            File::open(&self.root)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", self.path(name).display()))
    }

    /// Reads what [`DataDir::write_secret`] has written.
    pub fn read_secret(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        // What cannot be decrypted is left as it is, for its parser to find damaged.
        Ok(self.read(name)?.map(|stored| self.cipher.decrypt(&stored).map(Into::into).unwrap_or(stored)))
    }

    /// Writes a file as [`DataDir::write`] does, but encrypted if the directory is sealed.
    pub fn write_secret(&self, name: &str, content: &[u8]) -> anyhow::Result<()> {
        self.write(name, &self.cipher.encrypt(content)?)
    }

    /// Writes a secret that another program reads. If the directory is sealed, the file is a link into memory, and its
    /// content is gone after a boot.
    pub fn write_volatile(&self, name: &str, content: &[u8]) -> anyhow::Result<()> {
        if !self.cipher.has_key() {
            return self.write(name, content);
        }
        Self::open(&self.path(UNSEALED))?.write(name, content)?;
        if self.path(name).is_symlink() { Ok(()) } else { self.link(name, &Path::new(UNSEALED).join(name)) }
    }

    /// Has `replace` take a file away, and then overwrites the blocks that it had. It does nothing if there is no file.
    pub fn overwrite(&self, name: &str, replace: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        // Root calls this too, and must follow no link of the agent's.
        let opened = File::options().write(true).custom_flags(OFlags::NOFOLLOW.bits() as i32).open(self.path(name));
        let mut old = match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened.with_context(|| format!("cannot open {}", self.path(name).display()))?,
        };
        replace()?;
        io::copy(&mut io::repeat(0).take(old.metadata()?.len()), &mut old)?;
        Ok(old.sync_all()?)
    }

    /// Puts a symbolic link in the place of a file, and waits for the disk.
    pub fn link(&self, name: &str, target: &Path) -> anyhow::Result<()> {
        let link = || {
            let draft =
                tempfile::Builder::new().prefix(UNFINISHED).make_in(&self.root, |path| symlink(target, path))?;
            draft.persist(self.path(name))?;
            File::open(&self.root)?.sync_all()
        };
        link().with_context(|| format!("cannot write {}", self.path(name).display()))
    }

    /// Removes a file that may not be there. A failure is logged.
    pub fn erase(&self, name: &str) {
        if self.path(name).exists()
            && let Err(error) = self.remove(name)
        {
            tracing::error!(error = %error.root_cause(), "cannot erase {name}");
        }
    }

    /// Removes what a power cut has left of a [`DataDir::write`].
    pub fn erase_unfinished(&self) {
        let names =
            fs::read_dir(&self.root).into_iter().flatten().flatten().flat_map(|it| it.file_name().into_string());
        names.filter(|name| name.starts_with(UNFINISHED)).for_each(|name| self.erase(&name));
    }

    /// Removes a file that must be there, and waits for the disk.
    pub fn remove(&self, name: &str) -> anyhow::Result<()> {
        let removed = fs::remove_file(self.path(name)).and_then(|()| File::open(&self.root)?.sync_all());
        removed.with_context(|| format!("cannot remove {}", self.path(name).display()))
    }
}
