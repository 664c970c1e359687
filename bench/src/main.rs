//! `weft-bench`: runs weft, the raw link and the peers in interleaved rounds, and compares them.
//!
//! `trials` has the commands, and `parts` and `targets` list which are run. `rounds` repeats them, and `runner` starts
//! their programs. `readers` finds the figures in the output, `results` sorts those or `verdicts` judges them, and
//! `report` and `plot` show them. Some trials run this program again, as one of the `workers`.

#![deny(missing_docs)]

mod addresses;
mod descendants;
mod figure;
mod guest;
mod host;
mod needs;
mod parts;
mod plot;
mod readers;
mod report;
mod results;
mod rounds;
mod runner;
mod statistics;
mod targets;
mod trial;
mod trials;
mod verdicts;
mod workers;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{CommandFactory, Parser, Subcommand};

use parts::Part;
use results::Results;
use rounds::Gauge;
use runner::Runner;
use trial::{Contender, Trial};
use verdicts::{Comparison, Verdict, Verdicts};

/// What `--quick` multiplies every count by.
const QUICK_EFFORT: f64 = 0.02;

const EXAMPLES: &str = "\
It needs two idle cores. All traffic stays in a network namespace of its own.
The exit status is 1 if a trial failed or could not run, and otherwise 3 if a target was missed.

Examples:
  weft-bench
  weft-bench targets
  weft-bench targets --rows local,valkey-30 --rounds 3
  weft-bench speed --rounds 9 --only raw,memif,tcp
  weft-bench scale --only kernel,kernel-roce
  weft-bench growth --work processes
  weft-bench guest";

/// Measure weft beside its ceiling and its peers
#[derive(Parser)]
#[command(name = "weft-bench", version, after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
struct Cli {
    /// What to measure
    #[arg(default_values = ["speed", "sizes", "scale", "growth", "instructions"])]
    parts: Vec<Part>,

    /// How many times to run everything [default: 7 for targets, otherwise 5]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,

    /// One short round, which shows only that everything runs
    #[arg(long, conflicts_with = "rounds")]
    quick: bool,

    /// Run only these contenders
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,

    /// Run only the work whose name holds this text
    #[arg(long, value_name = "TEXT")]
    work: Option<String>,

    /// Judge only the targets whose rows begin so
    #[arg(long, value_delimiter = ',', value_name = "PREFIX")]
    rows: Vec<String>,

    /// How long one run of a trial may take [default: 30 for targets, otherwise 180]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86400))]
    time_limit: Option<u64>,

    /// The server's CPU and the client's [default: the first two]
    #[arg(long, value_delimiter = ',')]
    cpus: Vec<usize>,

    /// Where to write results.json, targets.json and the plots
    #[arg(long, value_name = "DIR", default_value = "bench-results")]
    out: PathBuf,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Worker(workers::Worker),
    /// Write the man page into a directory
    #[command(hide = true)]
    Man { directory: PathBuf },
}

/// How a run ended, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    /// Everything ran, and no target was missed.
    Success,
    /// Everything ran.
    Missed,
    /// Something failed, or could not run.
    Incomplete,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = match &cli.command {
        Some(Command::Worker(worker)) => worker.run().map(|()| Outcome::Success),
        Some(Command::Man { directory }) => {
            clap_mangen::generate_to(Cli::command(), directory).map(|()| Outcome::Success).map_err(Into::into)
        }
        None => run(&cli),
    };
    match result {
        Ok(Outcome::Success) => ExitCode::SUCCESS,
        // 2 is for a bad command line.
        Ok(Outcome::Missed) => ExitCode::from(3),
        Ok(Outcome::Incomplete) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("weft-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Cli {
    fn effort(&self) -> f64 {
        if self.quick { QUICK_EFFORT } else { 1.0 }
    }

    fn rounds_or(&self, default: u32) -> u32 {
        if self.quick { 1 } else { self.rounds.unwrap_or(default) }
    }

    fn runner(&self, default_seconds: u64) -> Result<Runner> {
        Runner::new(&self.cpus, Duration::from_secs(self.time_limit.unwrap_or(default_seconds)))
    }

    /// Whether `--only` and `--work` let this trial run.
    fn selects(&self, trial: &Trial) -> bool {
        let is_contender = self.only.is_empty() || self.only.contains(&trial.contender);
        is_contender && self.work.as_ref().is_none_or(|text| trial.work.contains(text))
    }
}

fn run(cli: &Cli) -> Result<Outcome> {
    let has_targets = cli.parts.contains(&Part::Targets);
    ensure!(
        has_targets || cli.rows.is_empty(),
        "--rows chooses among the targets; run `weft-bench targets --rows ...`"
    );

    let out = guest::shared_directory().unwrap_or_else(|| cli.out.clone());
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}; give another --out", out.display()))?;

    let is_emulated = cli.parts.contains(&Part::Guest);
    ensure!(!is_emulated || cli.parts.len() == 1, "the guest's figures stand alone; run `weft-bench guest` by itself");
    match is_emulated {
        true if !guest::is_inside() => return guest::boot(&out).map(|()| Outcome::Success),
        true => guest::add_devices()?,
        false => host::isolate()?,
    }

    let mut outcome = Outcome::Success;
    if has_targets {
        outcome = judge_targets(cli, &out)?;
    }
    if cli.parts.iter().any(|&part| part != Part::Targets) {
        outcome = outcome.max(measure_parts(cli, &out, is_emulated)?);
    }

    if cli.quick {
        println!(
            "This was a quick run: every count was a fiftieth of what its label says, and no figure is to be trusted."
        );
    }
    println!("The figures are also in {}.", out.display());
    Ok(outcome)
}

/// Runs the part `targets`, and reports on it.
fn judge_targets(cli: &Cli, out: &Path) -> Result<Outcome> {
    let mut targets = targets::list(&cli.rows, cli.effort())?;
    targets.retain(|target| cli.selects(&target.weft) || cli.selects(&target.peer));
    ensure!(!targets.is_empty(), "--only and --work leave nothing to run");

    let runner = cli.runner(30)?;
    let provide = |trial| needs::provide(trial, runner.scratch());
    let obstacles: Vec<_> =
        targets.iter().map(|target| provide(&target.weft).and_then(|()| provide(&target.peer)).err()).collect();
    let runnable = targets.iter().zip(&obstacles).filter(|(_, obstacle)| obstacle.is_none());
    let trials = targets::trials(runnable.map(|(target, _)| target));

    let rounds = cli.rounds_or(7);
    let (samples, failures) = rounds::measure(&runner, &trials, rounds, Gauge::Fixed(0.0))?;
    let compare = |(target, obstacle): (_, Option<anyhow::Error>)| {
        Comparison::new(target, obstacle.map(|error| error.to_string()), &samples, rounds)
    };
    let verdicts = Verdicts::new(targets.iter().zip(obstacles).map(compare).collect(), failures, rounds);

    print!("{}", report::render_verdicts(&verdicts));
    fs::write(out.join("targets.json"), serde_json::to_string_pretty(&verdicts)?)?;

    let outcomes = verdicts.comparisons.iter().map(|comparison| match comparison.verdict {
        Verdict::Failed | Verdict::NotRun(_) => Outcome::Incomplete,
        Verdict::Missed if !cli.quick => Outcome::Missed,
        Verdict::Missed | Verdict::Holds => Outcome::Success,
    });
    Ok(outcomes.fold(Outcome::Success, Outcome::max))
}

/// Runs the other parts, and reports on them.
fn measure_parts(cli: &Cli, out: &Path, is_emulated: bool) -> Result<Outcome> {
    let runner = cli.runner(180)?;
    let trials = select_trials(cli, &runner)?;

    let is_timed = trials.iter().any(|trial| trial.work != parts::INSTRUCTIONS);
    let gauge = match (is_timed, is_emulated) {
        (false, _) => Gauge::Fixed(0.0),
        (true, true) => Gauge::Fixed(1.0),
        (true, false) => Gauge::RawLink,
    };
    let rounds = cli.rounds_or(5);
    let (samples, failures) = rounds::measure(&runner, &trials, rounds, gauge)?;
    let results = Results::new(&samples, failures, rounds, is_emulated);

    print!("{}", report::render(&results));
    fs::write(out.join("results.json"), serde_json::to_string_pretty(&results)?)?;
    plot::draw_all(&results, out)?;
    Ok(if results.failures.is_empty() { Outcome::Success } else { Outcome::Incomplete })
}

/// The trials that the command line asks for, without those that this host cannot run.
fn select_trials(cli: &Cli, runner: &Runner) -> Result<Vec<Trial>> {
    let mut trials = parts::list(&cli.parts, cli.effort());
    trials.retain(|trial| cli.selects(trial));

    if !host::may_load_xdp_programs() && trials.iter().any(|trial| trial.contender == Contender::Xdp) {
        eprintln!("weft-bench: AF_XDP is left out, because it needs root");
        trials.retain(|trial| trial.contender != Contender::Xdp);
    }
    ensure!(!trials.is_empty(), "--only and --work leave nothing to run");

    if !host::is_installed("valgrind")? && trials.iter().any(|trial| trial.work == parts::INSTRUCTIONS) {
        trials.retain(|trial| trial.work != parts::INSTRUCTIONS);
        ensure!(!trials.is_empty(), "valgrind, which counts the instructions, is missing; install it");
        eprintln!("weft-bench: the count of instructions is left out, because it needs valgrind");
    }

    for trial in &trials {
        let advice = |lack| anyhow!("{lack}, or leave {} out with --only", trial.contender.name());
        needs::provide(trial, runner.scratch()).map_err(advice)?;
    }
    Ok(trials)
}
