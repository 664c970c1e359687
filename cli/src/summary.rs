//! `weft run --summary` and `--require-traffic`: what weft carried for a program and its descendants.

use std::io::{self, Write};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use weft_config::Settings;
use weft_engine::summary::Summary;
use weft_engine::{Transport, TransportKind};
use weft_verbs::{MessageKind, Role};

use crate::supervise;
use crate::table::table;

/// The exit status of a program that succeeded without RDMA. Like `env` and `timeout`, it is just below the shell's own.
const NO_TRAFFIC: u8 = 125;

/// What is to be said when the program ends.
#[derive(clap::Args)]
pub struct SummaryFlags {
    /// When the program ends, print on stderr what weft carried for it and its descendants
    #[arg(long)]
    summary: bool,

    /// Exit with 125 if the program succeeds though weft carried no message for it or its descendants
    #[arg(long)]
    require_traffic: bool,
}

impl SummaryFlags {
    /// Whether the launcher must outlive the program.
    pub fn is_any_set(&self) -> bool {
        self.summary || self.require_traffic
    }

    /// Runs the program to its end, and reports. The inner error is that it could not be started.
    pub fn run(&self, mut command: Command, settings: &Settings) -> Result<io::Result<ExitCode>> {
        let summary = Summary::new().context("cannot make System V shared memory to count in; see `ipcs -l`")?;
        command.envs([summary.variable()]);

        let status = match supervise::run(command) {
            Ok(status) => status,
            Err(error) => return Ok(Err(error)),
        };

        let mut report = if self.summary { render(&summary) } else { String::new() };
        // A program that has failed gives its own reason, and advice on transports would lead away from that.
        let lacks_traffic = self.require_traffic && status.success() && !has_traffic(&summary);
        if lacks_traffic {
            report += &explain_silence(&summary, settings);
        }
        // A closed stderr must not change the exit status.
        let _ = io::stderr().write_all(report.as_bytes());

        Ok(Ok(if lacks_traffic { NO_TRAFFIC.into() } else { supervise::end_like(status) }))
    }
}

const ROLES: [Role; 2] = [Role::Requester, Role::Responder];

fn has_traffic(summary: &Summary) -> bool {
    ROLES.iter().any(|&role| MessageKind::ALL.iter().any(|&kind| summary.count(role, kind).messages > 0))
}

fn processes(summary: &Summary) -> String {
    match summary.processes() {
        count if summary.has_more_processes() => format!("at least {count} processes"),
        1 => "1 process".into(),
        count => format!("{count} processes"),
    }
}

fn render(summary: &Summary) -> String {
    if !has_traffic(summary) {
        return format!("weft: carried nothing for {}\n", processes(summary));
    }

    let rows = MessageKind::ALL.map(|kind| {
        let [sent, received] = ROLES.map(|role| summary.count(role, kind));
        let numbers = [sent.messages, sent.bytes, received.messages, received.bytes];
        let [sent, sent_bytes, received, received_bytes] = numbers.map(|number| number.to_string());
        [format!("  {kind:?}"), sent, sent_bytes, received, received_bytes]
    });
    let table = table(["  KIND", "SENT", "BYTES", "RECEIVED", "BYTES"], rows);
    format!("weft: carried for {}:\n{table}", processes(summary))
}

/// Says how far the program came, and what to try.
fn explain_silence(summary: &Summary, settings: &Settings) -> String {
    let finding = match summary.processes() {
        0 => "no process made a queue pair or bound an address on weft0".into(),
        _ => format!("{} set up on weft0, but no message passed", processes(summary)),
    };
    let cure = match Transport::of(settings).kind {
        TransportKind::Iwarp => "many frameworks skip an iWARP device, so try --transport roce",
        TransportKind::RoceV1 | TransportKind::RoceV2 => {
            "tell the program to use RDMA and neither TCP nor shared memory, and see what --log warn says"
        }
    };
    format!("weft: --require-traffic: {finding}; {cure}\n")
}
