//! What a trial needs of the host, and how to get what is lacking.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::host;
use crate::trial::{Contender, Trial};

/// The MPI program. It is compiled where it runs, since each MPI has a binary interface of its own.
const RANKS: &str = include_str!("../programs/ranks.c");

/// The Debian package of a stock program.
fn package_of(program: &str) -> Option<&'static str> {
    match program {
        "qperf" => Some("qperf"),
        "ucx_perftest" => Some("ucx-utils"),
        "fi_pingpong" => Some("libfabric-bin"),
        "mpirun" => Some("openmpi-bin"),
        _ => program.starts_with("ib_").then_some("perftest"),
    }
}

/// Fails, saying what to do, if this host cannot run the trial. Builds what it needs in `scratch`.
pub fn provide(trial: &Trial, scratch: &Path) -> Result<()> {
    let needs_xdp = matches!(trial.contender, Contender::Xdp | Contender::RawXdp);
    ensure!(!needs_xdp || host::may_load_xdp_programs(), "AF_XDP needs root");
    host::allow_open_files(trial.open_files)?;

    for word in trial.commands.iter().flat_map(|line| line.split_whitespace()) {
        if let Some(package) = package_of(word) {
            ensure!(host::is_installed(word)?, "{word} is missing; install {package}");
        }
        match word {
            "far" => host::add_far_namespace()?,
            "valkey-server" => check_valkey()?,
            "./ranks" if !scratch.join(word).exists() => compile_ranks(scratch)?,
            _ => {}
        }
    }
    Ok(())
}

/// Packages of Valkey are often built without RDMA.
fn check_valkey() -> Result<()> {
    let help = host::command("valkey-benchmark")?.arg("--help").output();
    let has_rdma = help.is_ok_and(|help| String::from_utf8_lossy(&help.stdout).contains("--rdma"));
    ensure!(
        has_rdma && host::is_installed("valkey-server")?,
        "Valkey with RDMA is missing; run `scripts/setup valkey`"
    );
    Ok(())
}

fn compile_ranks(scratch: &Path) -> Result<()> {
    fs::write(scratch.join("ranks.c"), RANKS)?;
    let compiler = host::command("mpicc")?.args(["-O2", "-o", "ranks", "ranks.c"]).current_dir(scratch).status();
    match compiler {
        Ok(status) if status.success() => Ok(()),
        _ => bail!("mpicc cannot build the MPI program; install libopenmpi-dev and gcc"),
    }
}
