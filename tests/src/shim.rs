//! Gives one edge a wrong clock or a full disk, and leaves the host's alone.

use std::path::PathBuf;
use std::process::Command;
use std::time::SystemTime;

use crate::edge::Setup;
use crate::process::run;

pub struct Shim(PathBuf);

impl Shim {
    pub async fn install(setup: &mut Setup) -> Self {
        let (source, library) = (crate::repository().join("tests/src/shim.c"), setup.home.join("shim.so"));
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]);
        run(compiler).await.success();
        setup.environment.extend(
            [("LD_PRELOAD", &library), ("SHIM_DIR", &setup.home)]
                .map(|(name, path)| (name.into(), path.display().to_string())),
        );
        Self(setup.home.clone())
    }

    fn set(&self, name: &str, value: i64) {
        std::fs::write(self.0.join("next"), value.to_string()).unwrap();
        std::fs::rename(self.0.join("next"), self.0.join(name)).unwrap();
    }

    pub fn set_year(&self, year: i64) {
        self.set(
            "clock-offset",
            (year - 1970) * 31_557_600 + (year - 1970).min(1) * 864_000 + 1
                - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64,
        );
    }

    pub fn set_disk_full(&self, full: bool) {
        self.set("disk-full", full.into());
    }
}
