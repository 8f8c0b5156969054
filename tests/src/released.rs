//! The releases of Holdfast, built from this repository's history and kept in the tools' cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::cargo;
use crate::repository;
use crate::tools::{cache, output_of, progress};

#[derive(Clone, Copy)]
pub struct Release {
    commit: &'static str,
}

/// Has `edge.db` schema 1, protocol 1, `hf1` tokens and the first `EdgeNode` CRD.
pub const FIRST: Release = Release { commit: "98287e9" };
/// Adds `edge.db` schema 2, the ledgers, `permits.json`, `pod-status.json`, the journal of `join` and `FleetToken`.
pub const LAST: Release = Release { commit: "6203bad" };
pub const ALL: [Release; 2] = [FIRST, LAST];

const PROGRAMS: [&str; 2] = ["holdfast-cloud", "holdfast-edge"];

impl Release {
    /// One of its programs.
    pub fn program(self, name: &str) -> PathBuf {
        self.built().join(name)
    }

    pub fn chart(self) -> PathBuf {
        self.built().join("source/deploy/helm/holdfast")
    }

    /// Builds its Debian package into `output`.
    pub fn package(self, output: &Path) -> PathBuf {
        let mut build = Command::new(self.built().join("source/deploy/deb/build"));
        output_of(build.arg(self.program("holdfast-edge")).env("CARGO_TARGET_DIR", output)).unwrap().trim().into()
    }

    fn directory(self) -> PathBuf {
        cache().join(self.commit)
    }

    fn built(self) -> PathBuf {
        build_all().unwrap_or_else(|error| panic!("cannot build the releases: {error:#}"));
        self.directory()
    }

    fn build(self, target: &Path) -> Result<()> {
        let directory = self.directory();
        let [archive, source, built] = ["source.tar", "source", "built"].map(|name| directory.join(name));
        if built.exists() {
            return Ok(());
        }
        progress(&format!("Building Holdfast {} in {}\n", self.commit, directory.display()));
        fs::create_dir_all(&directory)?;
        let mut git = Command::new("git");
        git.current_dir(repository()).args(["archive", self.commit, "--output"]).arg(&archive);
        output_of(&mut git).context("it needs a clone with the whole history")?;
        let mut files = tar::Archive::new(File::open(&archive)?);
        // Cargo goes by these times, and must not take another release's crates for this one's.
        files.set_preserve_mtime(false);
        files.unpack(&source)?;

        let mut cargo = cargo();
        cargo.current_dir(&source).args(["build", "--quiet", "--locked"]);
        cargo.args(PROGRAMS.map(|name| format!("--package={name}")));
        output_of(cargo.env("CARGO_INCREMENTAL", "0").arg("--target-dir").arg(target))?;
        for name in PROGRAMS {
            fs::copy(target.join("debug").join(name), directory.join(name))?;
        }
        fs::remove_file(archive)?;
        Ok(fs::write(built, "")?)
    }
}

/// Builds them together, so that they share their dependencies.
fn build_all() -> Result<()> {
    let workshop = cache().join("releases");
    fs::create_dir_all(&workshop)?;
    let lock = File::open(&workshop)?;
    lock.lock()?;
    let target = workshop.join("target");
    for release in ALL {
        release.build(&target)?;
    }
    if target.exists() {
        fs::remove_dir_all(target)?;
    }
    Ok(())
}
