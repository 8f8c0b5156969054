//! A device with a kernel, a disk and a clock of its own. QEMU emulates it, so it needs no KVM.

mod disk;
mod lan;

use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::*;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub use self::disk::debian;
pub use self::lan::Lan;
use super::{Site, image};
use crate::process::{Output, Process, command};

/// Everything takes some twenty times as long as on the host.
pub const PATIENCE: Duration = Duration::from_secs(300);
pub const FIRST_ADDRESS: &str = "10.200.1.5";
const PAUSE_IMAGE: &str = "example.com/pause:1";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Cable {
    #[default]
    In,
    Out,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Clock {
    #[default]
    Right,
    /// As with a flat battery, or none.
    In1970,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Tpm {
    #[default]
    None,
    Own,
    /// As when the disk is put into another device.
    Another,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Boot {
    pub cable: Cable,
    pub clock: Clock,
    pub tpm: Tpm,
    /// Another firmware, which measures other values into the TPM.
    pub has_new_firmware: bool,
    pub kernel_options: &'static str,
}

struct Power {
    _qemu: Process,
    _tpm: Option<Process>,
    shell: BufReader<UnixStream>,
    monitor: UnixStream,
}

pub struct Vm {
    power: Option<Power>,
    pub lan: Lan,
    home: PathBuf,
}

impl Vm {
    /// It is on, and has the site's images and `images` in containerd, and `files` in `/root`.
    pub async fn start(site: &Site, images: Vec<Vec<u8>>, files: &[PathBuf], boot: Boot) -> Self {
        let home = site.cluster.path("vm");
        fs::create_dir(&home).unwrap();
        let images =
            images.into_iter().chain(site.images.clone()).chain([image::busybox(), image::sleeper(PAUSE_IMAGE)]);
        let images = images.enumerate().map(|(number, image)| (format!("{number}.tar"), image));
        let files = files.iter().map(|path| (path.file_name().unwrap().display().to_string(), fs::read(path).unwrap()));
        disk::create(&home.join("disk.img"), "shop", images.chain(files).collect()).await;

        let mut vm = Self { power: None, lan: Lan::create(&home, FIRST_ADDRESS).await, home };
        vm.power_on(boot).await;
        vm.until("containerd runs", "ctr version").await;
        let import = format!(
            "set -e; for image in *.tar; do ctr -n k8s.io images import $image; rm $image; done
            ctr -n k8s.io images tag {PAUSE_IMAGE} $(containerd config dump | grep sandbox_image | cut -d'\"' -f2); sync"
        );
        vm.run(&import).await.success();
        vm
    }

    /// It does not wait for the boot, but the next script does.
    pub async fn power_on(&mut self, Boot { cable, clock, tpm, has_new_firmware, kernel_options }: Boot) {
        self.cut_power();
        let boot_file = |prefix: &str| {
            let mut files = debian().join("boot").read_dir().unwrap().flatten();
            files.find(|file| file.file_name().to_string_lossy().starts_with(prefix)).unwrap().path()
        };
        let mut qemu = command("qemu-system-x86_64", &self.home);
        qemu.current_dir(&self.home).arg("-kernel").arg(boot_file("vmlinuz")).arg("-initrd").arg(boot_file("initrd"));
        qemu.args(["-append", &format!("root=/dev/vda ro console=ttyS0 quiet mitigations=off {kernel_options}")]);
        qemu.args(["-rtc", if clock == Clock::Right { "base=utc" } else { "base=1970-01-02" }]);
        if has_new_firmware {
            qemu.args(["-bios", "bios.bin"]);
        }
        let tpm = self.start_tpm(tpm).await;
        if tpm.is_some() {
            qemu.args(
                "-chardev socket,id=tpm,path=tpm -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm"
                    .split(' '),
            );
        }
        // The host keeps what the guest has written to its disk, and a kill loses the guest's cache.
        let hardware = format!(
            "-S -accel tcg -cpu Westmere -smp 2 -m 1536 -nodefaults -display none -serial stdio -device virtio-rng \
             -drive file=disk.img,if=virtio,format=raw,cache=unsafe,discard=unmap \
             -netdev tap,id=cable,ifname={},script=no,downscript=no -device virtio-net,netdev=cable,id=nic,romfile= \
             -device virtio-serial -chardev socket,id=shell,path=shell,server=on,wait=off \
             -device virtserialport,chardev=shell,name=shell -monitor unix:monitor,server=on,wait=off",
            lan::INTERFACE
        );
        let mut qemu = Process::spawn(qemu.args(hardware.split_whitespace()), self.home.join("holdfast-vm.log"));
        let mut connect = async |name: &str| {
            let mut socket = None;
            let is_connected = async || {
                socket = UnixStream::connect(self.home.join(name)).await.ok();
                socket.is_some()
            };
            qemu.until("QEMU listens", is_connected).await;
            socket.unwrap()
        };
        let (shell, monitor) = (BufReader::new(connect("shell").await), connect("monitor").await);
        self.power = Some(Power { _qemu: qemu, _tpm: tpm, shell, monitor });
        self.set_cable(cable).await;
        self.power().monitor.write_all(b"cont\n").await.unwrap();
    }

    async fn start_tpm(&self, tpm: Tpm) -> Option<Process> {
        if tpm == Tpm::None {
            return None;
        }
        assert!(which::which("swtpm").is_ok(), "swtpm is missing; CONTRIBUTING.md lists the packages to install");
        let (state, socket) = (format!("tpm-{tpm:?}"), self.home.join("tpm"));
        fs::create_dir_all(self.home.join(&state)).unwrap();
        let _ = fs::remove_file(&socket);
        let mut swtpm = command("swtpm", &self.home);
        swtpm.current_dir(&self.home).args(["socket", "--tpm2", "--ctrl=type=unixio,path=tpm"]);
        let mut swtpm = Process::spawn(swtpm.arg(format!("--tpmstate=dir={state}")), self.home.join("swtpm.log"));
        swtpm.until("the TPM listens", async || socket.exists()).await;
        Some(swtpm)
    }

    /// Gives those of the texts that are anywhere on the raw disk, in a file or not.
    pub fn search_disk<'a>(&self, texts: &'a [String]) -> Vec<&'a String> {
        let mut grep = command("grep", &self.home);
        grep.args(["--text", "--null-data", "--fixed-strings", "--only-matching"]).arg(self.home.join("disk.img"));
        let found = grep.args(texts.iter().flat_map(|text| ["-e", text])).output().unwrap();
        assert!(found.stderr.is_empty());
        texts.iter().filter(|text| String::from_utf8_lossy(&found.stdout).contains(*text)).collect()
    }

    /// Whether a block of the raw disk begins with these bytes, as one of a small file does.
    pub fn has_on_disk(&self, content: &[u8]) -> bool {
        let (mut disk, mut block) = (fs::File::open(self.home.join("disk.img")).unwrap(), [0; 4096]);
        std::iter::from_fn(|| disk.read_exact(&mut block).ok().map(|()| block.starts_with(content))).any(|it| it)
    }

    /// What the guest has not written to its disk is lost.
    pub fn cut_power(&mut self) {
        self.power = None;
    }

    fn power(&mut self) -> &mut Power {
        self.power.as_mut().expect("the machine is on")
    }

    pub async fn set_cable(&mut self, cable: Cable) {
        let line = format!("set_link nic {}\n", if cable == Cable::In { "on" } else { "off" });
        self.power().monitor.write_all(line.as_bytes()).await.unwrap();
    }

    /// Runs a script as root.
    pub async fn run(&mut self, script: &str) -> Output {
        let (shell, mut answer) = (&mut self.power().shell, String::new());
        shell.write_all(format!("{}\n", BASE64_STANDARD.encode(script)).as_bytes()).await.unwrap();
        let read = tokio::time::timeout(PATIENCE, shell.read_line(&mut answer)).await;
        assert!(matches!(read, Ok(Ok(1..))), "the machine does not answer {script}");
        let words: Vec<_> = answer.trim_end_matches('\n').split(' ').collect();
        let text = |word: &str| String::from_utf8_lossy(&BASE64_STANDARD.decode(word).unwrap()).into_owned();
        Output { code: words[0].parse().ok(), stdout: text(words[1]), stderr: text(words[2]) }
    }

    /// Waits until a script succeeds. It is run seldom, since each run slows the machine down.
    pub async fn until(&mut self, what: &str, script: &str) {
        let start = std::time::Instant::now();
        loop {
            let output = self.run(script).await;
            if output.code == Some(0) {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}:\n{}{}", output.stdout, output.stderr);
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
    }
}
