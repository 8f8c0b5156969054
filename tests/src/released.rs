//! The released Holdfast, built from this repository's history and kept in the tools' cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::cargo;
use crate::repository;
use crate::tools::{cache, output_of, progress};

/// Has `edge.db` schema 1, protocol 1, `hf1` tokens and the first `EdgeNode` CRD.
pub const COMMIT: &str = "98287e9";

/// One of its programs.
pub fn program(name: &str) -> PathBuf {
    directory().join(name)
}

pub fn chart() -> PathBuf {
    directory().join("source/deploy/helm/holdfast")
}

/// Builds its Debian package into `output`.
pub fn package(output: &Path) -> PathBuf {
    let mut build = Command::new(directory().join("source/deploy/deb/build"));
    output_of(build.arg(program("holdfast-edge")).env("CARGO_TARGET_DIR", output)).unwrap().trim().into()
}

fn directory() -> PathBuf {
    let directory = cache().join(COMMIT);
    build(&directory).unwrap_or_else(|error| panic!("cannot build the release {COMMIT}: {error:#}"));
    directory
}

fn build(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    let lock = File::open(directory)?;
    lock.lock()?;
    let [archive, source, target, built] = ["source.tar", "source", "target", "built"].map(|name| directory.join(name));
    if built.exists() {
        return Ok(());
    }
    progress(&format!("Building Holdfast {COMMIT} in {}\n", directory.display()));
    let mut git = Command::new("git");
    git.current_dir(repository()).args(["archive", COMMIT, "--output"]).arg(&archive);
    output_of(&mut git).context("it needs a clone with the whole history")?;
    tar::Archive::new(File::open(&archive)?).unpack(&source)?;

    let mut cargo = cargo();
    cargo.current_dir(&source).args(["build", "--quiet", "--locked", "-p", "holdfast-cloud", "-p", "holdfast-edge"]);
    output_of(cargo.env("CARGO_INCREMENTAL", "0").arg("--target-dir").arg(&target))?;
    for name in ["holdfast-cloud", "holdfast-edge"] {
        fs::copy(target.join("debug").join(name), directory.join(name))?;
    }
    fs::remove_dir_all(target)?;
    fs::remove_file(archive)?;
    Ok(fs::write(built, "")?)
}
