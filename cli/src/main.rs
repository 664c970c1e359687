//! The `weft` command. Each subcommand is one module, with its arguments in `Args` and its work in `run`.

#![deny(missing_docs)]

mod bind;
mod devices;
mod doctor;
mod fault;
mod flags;
mod library;
mod plugin;
mod printable;
mod processes;
mod run;
mod selftest;
mod stat;
mod summary;
mod supervise;
mod switch;
mod table;
mod unsupported;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::printable::printable;

const EXAMPLES: &str = "\
Examples:
  Two programs on this host, with no set-up:
    weft run -- ib_write_bw &
    weft run -- ib_write_bw 127.0.0.1

  Two hosts or containers, on the kernel's sockets:
    weft run --link kernel -- ib_write_bw -R             # on 10.0.0.1
    weft run --link kernel -- ib_write_bw -R 10.0.0.1    # on the other

  A program that owns a NIC:
    weft run --link 0000:03:00.4 --addr 10.0.0.1/24 -- rping -s";

/// Run RDMA programs, unchanged, on a software iWARP or RoCE device
#[derive(Parser)]
#[command(name = "weft", version, after_help = EXAMPLES, term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Switch(switch::Args),
    Stat(stat::Args),
    Fault(fault::Args),
    Doctor(doctor::Args),
    Selftest(selftest::Args),
    /// List the NICs, with their drivers, IOMMU groups and NUMA nodes
    #[command(after_help = "Example:\n  weft devices")]
    Devices,
    /// Take a NIC from the kernel and give it to vfio-pci, until the next boot
    #[command(after_help = "Example:\n  sudo weft bind 0000:03:00.4")]
    Bind(bind::Args),
    /// Give a NIC back to the kernel's own driver
    #[command(after_help = "Example:\n  sudo weft unbind 0000:03:00.4")]
    Unbind(bind::Args),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(weft completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(after_help = "Example:\n  weft man ~/.local/share/man/man1")]
    Man {
        directory: PathBuf,
    },
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return refuse_usage(&error),
    };

    let result = match cli.command {
        Command::Run(args) => run::run(&args),
        Command::Switch(args) => switch::run(&args),
        Command::Stat(args) => stat::run(&args),
        Command::Fault(args) => fault::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Selftest(args) => selftest::run(&args),
        Command::Devices => devices::run(),
        Command::Bind(args) => bind::bind(&args),
        Command::Unbind(args) => bind::unbind(&args),
        Command::Completions { shell } => print_completions(shell),
        Command::Man { directory } => write_man_pages(directory),
    };

    result.unwrap_or_else(|error| {
        // A reader such as `head` may leave early, which needs no message.
        let kind = error.downcast_ref().map(io::Error::kind);
        if kind != Some(io::ErrorKind::BrokenPipe) {
            eprintln!("weft: {}", printable(&format!("{error:#}")));
        }
        ExitCode::FAILURE
    })
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "weft", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn write_man_pages(directory: PathBuf) -> anyhow::Result<ExitCode> {
    let failure = || format!("cannot write in {}", directory.display());
    std::fs::create_dir_all(&directory).with_context(failure)?;
    clap_mangen::generate_to(Cli::command(), &directory).with_context(failure)?;
    Ok(ExitCode::SUCCESS)
}

/// Puts clap's complaint and its tips on one line, like every other error.
fn refuse_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }

    let text = error.render().to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    let complaint: Vec<&str> = lines
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"))
        .collect();
    let line = complaint.join(" ").replace(" tip:", ";");

    eprintln!("weft: {}; see --help", printable(&line));
    ExitCode::from(2)
}
