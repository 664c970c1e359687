//! The `weft` command. Each subcommand is one module, with its arguments in `Args` and its work in `run`.

mod flags;
mod library;
mod run;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  Two programs on this host, with no set-up:
    weft run -- ib_write_bw &
    weft run -- ib_write_bw 127.0.0.1

  A program that owns a NIC:
    weft run --link 0000:03:00.4 --addr 10.0.0.1/24 -- rping -s";

/// Run RDMA programs, unchanged, on a software iWARP device
#[derive(Parser)]
#[command(name = "weft", version, after_help = EXAMPLES, term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return refuse_usage(&error),
    };
    let result = match cli.command {
        Command::Run(args) => run::run(&args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("weft: {error:#}");
        ExitCode::FAILURE
    })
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
    eprintln!("weft: {}; see --help", complaint.join(" ").replace(" tip:", ";"));
    ExitCode::from(2)
}
