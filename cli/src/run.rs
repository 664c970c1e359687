//! `weft run`: checks the settings, sets the environment and executes the program.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::ValueHint;
use weft_config::{CONFIG_VARIABLE, LinkSpec};
use weft_link::dpdk::Device;

use crate::flags::SettingFlags;
use crate::summary::SummaryFlags;
use crate::{library, plugin};

const EXAMPLES: &str = "\
Each setting is also a variable (--mpa-rev is WEFT_MPA_REV) and a key in the --config file (mpa_rev).
A flag overrides a variable, and a variable overrides the file.

Examples:
  Between programs on this host:
    weft run -- ib_write_bw &
    weft run -- ib_write_bw 127.0.0.1

  In CI, failing if the tests fall back to TCP:
    weft run --transport roce --summary --require-traffic -- make check

  Between hosts or containers, on the kernel's sockets:
    weft run --link kernel -- ib_write_bw -R             # on 10.0.0.1
    weft run --link kernel -- ib_write_bw -R 10.0.0.1    # on the other

  Over a DPDK memif pair:
    weft run --link net_memif0,role=server,socket=/tmp/m --addr 10.0.0.1/24 -- rping -s -C 3 &
    weft run --link net_memif0,role=client,socket=/tmp/m --addr 10.0.0.2/24 -- rping -c -a 10.0.0.1 -C 3 -v

  On a NIC that is bound to vfio-pci, recording the traffic:
    weft run --link 0000:03:00.4 --addr 10.0.0.1/24 --mtu 9000 --capture weft.pcap -- ib_write_bw -R";

/// Run a program with weft0 as its RDMA device
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "weft run [OPTIONS] -- PROGRAM [ARG]...")]
pub struct Args {
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    program: Vec<OsString>,

    /// Have the stock libibverbs load weft as a provider, and preload nothing. There is no rdma_cm this way.
    #[arg(long)]
    plugin: bool,

    #[command(flatten)]
    summary: SummaryFlags,

    #[command(flatten)]
    settings: SettingFlags,
}

/// Replaces this process with the program. It returns only if that cannot be done, or if a summary is wanted.
pub fn run(args: &Args) -> Result<ExitCode> {
    let given = args.settings.given()?;
    let settings = given.resolve()?;

    // The program gets the values that were checked, whatever becomes of the file or the working directory.
    let mut command = Command::new(&args.program[0]);
    command.args(&args.program[1..]);
    command.env_remove(CONFIG_VARIABLE).envs(given.variables());
    if let Some(capture) = &settings.capture {
        let capture = path::absolute(capture)?;
        ensure!(
            capture.parent().is_some_and(path::Path::is_dir),
            "cannot capture to {}: its directory does not exist; create it first",
            capture.display()
        );
        command.env("WEFT_CAPTURE", capture);
    }

    if let LinkSpec::Dpdk(device) = &settings.link {
        Device::parse(device).check(settings.mtu)?;
    }
    // This also finds out whether a switch is there, and admits this user.
    let addresses: Vec<_> = weft_engine::addresses(&settings)?.iter().map(|net| net.addr()).collect();

    if args.plugin {
        // A plug-in is loaded too late to see how its program was launched.
        command.envs([weft_os::launch_variable(args.program[0].as_ref())]);
        plugin::prepare(&mut command, &settings, &addresses)?;
    } else {
        library::preload(&mut command, &library::find(library::PROVIDER)?)?;
    }

    let outcome = if args.summary.is_any_set() { args.summary.run(command, &settings)? } else { Err(command.exec()) };
    let error = match outcome {
        Ok(status) => return Ok(status),
        Err(error) => error,
    };

    // The exit statuses are those that a shell gives for a program that does not start.
    let (status, cure) = match error.kind() {
        ErrorKind::NotFound => (127, "install it, or give its path"),
        _ => (126, "give a program that you may execute"),
    };
    eprintln!("weft: cannot run {}: {error}; {cure}", args.program[0].display());
    Ok(ExitCode::from(status))
}
