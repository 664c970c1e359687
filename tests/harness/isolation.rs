//! Runs a test again, alone, in namespaces of its own. When it ends the kernel kills whatever it left running.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::process::{LOGS, last_lines};
use crate::product::{PRODUCT_VARIABLE, product};

/// Set inside the namespaces: to `root` if the real root made them, and otherwise to `user`.
const INSIDE: &str = "TEST_ISOLATED_BY";

/// Left by a test that ran to its end, so that a name which matches no test cannot pass.
const PASSED: &str = ".passed";

/// Process 1. It stays, to reap orphans.
const INIT: &str = r#"set -e
    ip link set lo up
    mount -t sysfs sys /sys
    mount -t tmpfs run /run
    mount -t tmpfs shm /dev/shm
    "$@"
    exit"#;

/// Runs `test` with no route out, for at most five minutes. Call it once, as the whole body of a `#[test]`.
pub fn isolated(test: impl FnOnce()) {
    isolated_for(Duration::from_secs(300), test);
}

/// [`isolated`] with another time limit.
pub fn isolated_for(limit: Duration, test: impl FnOnce()) {
    if is_inside() {
        test();
        fs::write(PASSED, "").unwrap();
        return;
    }
    let directory = tempfile::Builder::new().prefix("weft-test-").tempdir().unwrap();
    let directory = directory.path();
    fs::set_permissions(directory, Permissions::from_mode(0o777)).unwrap();
    fs::create_dir(directory.join(LOGS)).unwrap();
    let report = File::create(directory.join(".report")).unwrap();
    let mut child = this_test_in(directory).stdout(report.try_clone().unwrap()).stderr(report).spawn().unwrap();

    let deadline = Instant::now() + limit;
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    let _ = child.kill();
    let status = child.wait().unwrap();
    let report = fs::read_to_string(directory.join(".report")).unwrap();
    if status.success() && directory.join(PASSED).exists() {
        return print!("{report}");
    }
    print_logs(&directory.join(LOGS));
    let how = if Instant::now() < deadline { "failed" } else { "ran out of time" };
    panic!("the test {how} in its namespaces:\n{report}");
}

pub(crate) fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Whether the test may become another user, which root in a user namespace may not.
pub(crate) fn is_real_root() -> bool {
    env::var_os(INSIDE).is_some_and(|maker| maker == "root")
}

fn this_test_in(directory: &Path) -> Command {
    let is_root = rustix::process::geteuid().is_root();
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]);
    command.args((!is_root).then_some("--map-root-user"));
    command.args(["sh", "-c", INIT, "init"]).arg(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", "--quiet", thread::current().name().unwrap()]);

    // Cargo's library path leads to debug builds, and the developer's own settings would change what is tested.
    let settings = env::vars_os().map(|(name, _)| name).filter(|name| name.to_string_lossy().starts_with("WEFT_"));
    for name in settings.filter(|name| name != "WEFT_GUEST_KERNEL").chain(["LD_LIBRARY_PATH".into()]) {
        command.env_remove(name);
    }
    let path = format!("{}:{}:{}:/usr/sbin:/sbin", directory.display(), product().display(), env::var("PATH").unwrap());
    command.env("PATH", path).env(PRODUCT_VARIABLE, product()).env(INSIDE, if is_root { "root" } else { "user" });
    command.env("RUST_BACKTRACE", "0").env_remove("XDG_RUNTIME_DIR").current_dir(directory).stdin(Stdio::null());
    command
}

/// Prints the end of what the latest processes wrote.
fn print_logs(logs: &Path) {
    let mut files: Vec<_> = fs::read_dir(logs).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    for file in &files[files.len().saturating_sub(8)..] {
        let text = String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned();
        let Some((command, output)) = text.split_once('\n') else { continue };
        print!("$ {command}\n{}", last_lines(output, 25));
    }
}
