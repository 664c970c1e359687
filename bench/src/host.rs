//! What the benchmark needs of the host: a network namespace of its own, and a path to the programs that it runs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use crate::addresses::{FAR, NEAR, SPARE};

/// Set once the benchmark is in its namespace.
const ISOLATED: &str = "BENCH_ISOLATED";

/// Runs this program again in a network namespace with a loopback interface and two veth pairs, and exits
/// with it. It returns only in that namespace.
pub fn isolate() -> Result<()> {
    if env::var_os(ISOLATED).is_some() {
        return shell(&format!(
            "ip link set lo up
             ip link add va type veth peer name vb; ip link set va up; ip link set vb up
             ip link add vc type veth peer name vd; ip link set vc up; ip link set vd up; ip addr add {SPARE}/24 dev vc"
        ));
    }

    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount"]);
    if !geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare.args(["setpriv", "--pdeathsig", "KILL"]).arg(env::current_exe()?).args(env::args_os().skip(1));
    unshare.env(ISOLATED, "1");

    // A new process, since all its children are killed after each trial, and this one may have inherited some.
    let status = unshare.status().context("cannot run unshare")?;
    process::exit(status.code().with_context(|| format!("it ended with {status}"))?)
}

/// Names this namespace `near`, and joins it to a new one, `far`, with a veth pair whose ends are both called `ve`.
pub fn add_far_namespace() -> Result<()> {
    // The names lie in a mount of our own, so that they go with this process.
    shell(&format!(
        "if ip link show ve >/dev/null 2>&1; then exit; fi
         if mkdir -p /run/netns 2>/dev/null; then mount -t tmpfs names /run/netns; else mount -t tmpfs run /run; fi
         ip netns attach near $$; ip netns add far; ip link add ve type veth peer name ve netns far
         ip addr add {NEAR}/24 dev ve; ip link set ve up
         ip -n far addr add {FAR}/24 dev ve; ip -n far link set ve up; ip -n far link set lo up"
    ))
}

/// Lets this process, and each that it starts, have so many open files.
pub fn allow_open_files(needed: u64) -> Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if let Some(most) = maximum {
        ensure!(most >= needed, "this needs {needed} open files, and the hard limit is {most}; raise `ulimit -Hn`");
    }
    if current.is_some_and(|current| current < needed) {
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    }
    Ok(())
}

/// Runs a line for `sh`, which must succeed.
pub fn shell(line: &str) -> Result<()> {
    let status = command("sh")?.args(["-ec", line]).status()?;
    ensure!(status.success(), "`{line}` failed");
    Ok(())
}

/// The `PATH` for every command. This build's programs come first, and then what `scripts/setup valkey` built.
pub fn search_path() -> Result<OsString> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));

    let mut directories = vec![env::current_exe()?.with_file_name("")];
    directories.extend(cache.map(|cache| cache.join("weft-valkey")));
    directories.extend(env::split_paths(&inherited));
    directories.push("/usr/sbin".into());
    Ok(env::join_paths(directories)?)
}

/// A command for a program on [`search_path`].
pub fn command(program: &str) -> Result<Command> {
    let mut command = Command::new(program);
    command.env("PATH", search_path()?);
    Ok(command)
}

/// Whether a trial would find `program`.
pub fn is_installed(program: &str) -> Result<bool> {
    Ok(env::split_paths(&search_path()?).any(|directory| directory.join(program).is_file()))
}

/// Whether the kernel will take an XDP program from this user.
pub fn may_load_xdp_programs() -> bool {
    // Only the first user namespace maps every user id.
    fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"))
}
