//! A Debian kernel under QEMU, for what the host's may lack: siw, rxe, VLANs and vfio-pci.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{env, fs};

use crate::isolation::is_inside;
use crate::{Output, Process, copy_product, isolated_for, sh, source_root, spawn};

const LIMIT: Duration = Duration::from_secs(900);

/// Flags for a weft that connects to the guest's siw. siw overlooks the first FPDUs until it has had a CPU, which an
/// emulated guest may lack for long.
pub const WAIT_FOR_SIW: &str = "--first-fpdu-delay 500ms";

/// Runs in the guest, and starts each job that appears in the shared directory.
const AGENT: &str = r#"cd "$OUT"; PATH=$OUT:$PATH; touch .jobs/ready
while sleep 0.1; do
    for job in .jobs/*.new; do
        mv "$job" "${job%.new}" 2>/dev/null || continue
        (job=${job%.new}; bash "$job" >>"$job.log" 2>&1; echo $? >"$job.part"; mv "$job.part" "$job.status") &
    done
done"#;

/// Downloads the kernel if it is missing, which an isolated test cannot.
pub fn prepare_guest() {
    let mut script = Command::new(source_root().join("scripts/guest"));
    assert!(is_inside() || script.arg("--prepare").status().unwrap().success(), "cannot prepare the guest");
}

/// Boots a guest with these flags of `scripts/guest`, and runs `test` as [`crate::isolated`] would.
///
/// The guest's `eth0` is the test's `tap0`. It shares the working directory, which holds a copy of the product.
pub fn with_guest(flags: &str, test: impl FnOnce(&Guest)) {
    let script = source_root().join("scripts/guest");
    prepare_guest();
    isolated_for(LIMIT, || {
        copy_product(".");
        let kind = if flags.contains("--queues") { "multi_queue" } else { "" };
        sh(&format!("mkdir .jobs && ip tuntap add tap0 mode tap {kind} && ip link set tap0 up"));
        let (script, seconds) = (script.display(), LIMIT.as_secs());
        let out = env::current_dir().unwrap();
        // Its scratch files go where they are cleared away, since it is killed at the end.
        let mut qemu = spawn(&format!(
            "cd / && TMPDIR=/run exec '{script}' --tap tap0 --out '{}' --timeout {seconds} {flags} '{AGENT}'",
            out.display()
        ));
        qemu.wait_for("boots", |_| Path::new(".jobs/ready").exists());
        test(&Guest { jobs: AtomicU32::new(0) });
    });
}

/// A QEMU guest that is running.
pub struct Guest {
    jobs: AtomicU32,
}

impl Guest {
    /// Starts a line for bash in the guest. The result relays its output and status, but not signals.
    pub fn spawn(&self, line: &str) -> Process {
        let job = format!(".jobs/{}", self.jobs.fetch_add(1, Ordering::Relaxed));
        fs::write(format!("{job}.log"), "").unwrap();
        fs::write(format!("{job}.draft"), line).unwrap();
        fs::rename(format!("{job}.draft"), format!("{job}.new")).unwrap();
        spawn(&format!(
            "# in the guest: {}
            sh -c 'until [ -e {job}.status ]; do sleep 0.05; done' & tail -f -n +1 -s 0.05 --pid $! {job}.log &
            wait; exit $(cat {job}.status)",
            line.replace('\n', " ")
        ))
    }

    /// Runs a line that must succeed.
    #[track_caller]
    pub fn sh(&self, line: &str) -> Output {
        self.spawn(line).succeed()
    }
}
