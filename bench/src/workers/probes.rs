//! How costs grow. Both sides run the same function, and the client's figures are the ones that are read.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weft_verbs_abi::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND};

use super::session::{DEPTH, Session};
use super::usage::{cpu_time, resident_bytes};
use super::verbs::{Connection, MEMORY, Side};
use crate::figure::print_figure;
use crate::statistics::{histogram, median};

/// The size of a large message.
const BULK: usize = 64 << 10;
/// How often a rate is measured, for its median.
const TURNS: usize = 5;
/// Longer than bulk senders go on making way after a small message.
const SILENCE: Duration = Duration::from_millis(2200);

/// The measurements of `weft-bench scale`, and the check that data arrives intact.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Probe {
    /// Check the data after Writes, Reads and Sends
    Verify,
    /// What 10,000 idle connections cost to make and to keep, and what they cost a busy one
    Idle,
    /// What 100,000 idle connections cost a busy one
    Crowd,
    /// The bandwidth and fairness of 1,000 busy connections
    Busy,
    /// The time and memory to make and close 100,000 connections
    Churn,
    /// The latency of small messages beside bulk data
    Mixed,
    /// The time to register a large region
    Register,
    /// The CPU time of a process that does nothing
    Asleep,
    /// The same with 10,000 connections
    ManyAsleep,
}

/// Plays one side of `probe`, with every count multiplied by `effort`.
pub fn run(probe: Probe, server: Ipv4Addr, effort: f64, is_server: bool) -> Result<()> {
    let session = &mut Session::open(server, is_server, effort)?;
    match probe {
        Probe::Verify => verify(session)?,
        Probe::Idle => idle(session)?,
        Probe::Crowd => crowd(session)?,
        Probe::Busy => busy(session)?,
        Probe::Churn => churn(session)?,
        Probe::Mixed => mixed(session)?,
        Probe::Register => register(session)?,
        Probe::Asleep => asleep(session, "CPU of a connected, idle process")?,
        Probe::ManyAsleep => many_asleep(session)?,
    }
    session.barrier()
}

/// What `work` returns, and the seconds that it takes.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    let outcome = work()?;
    Ok((outcome, start.elapsed().as_secs_f64()))
}

/// Fresh data goes each way, with many requests outstanding.
fn verify(session: &mut Session) -> Result<()> {
    let connection = session.side.connect(1, DEPTH)?.remove(0);
    let is_server = session.side.is_server;
    let opcodes = [IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND].into_iter().cycle();

    let mut checked = 0;
    for (round, opcode) in (0..session.scaled(24)).zip(opcodes) {
        let size = [BULK, 8][round % 2];
        let len = (MEMORY - BULK).min(size * DEPTH as usize);
        let offsets = (0..len).step_by(size);
        let data: Vec<_> = (0..len).map(|at| ((at + round).wrapping_mul(2654435761) >> 13) as u8).collect();

        let is_source = is_server == (opcode == IBV_WR_RDMA_READ);
        if is_source {
            session.side.memory()[..len].copy_from_slice(&data);
        } else if opcode == IBV_WR_SEND {
            for at in offsets.clone() {
                session.side.post_receive(&connection, 0, at, size)?;
            }
        }
        session.barrier()?;

        if !is_server {
            for at in offsets.clone() {
                session.side.post(&connection, 0, opcode, at, size)?;
            }
            for _ in offsets {
                session.side.complete()?;
            }
        }
        session.barrier()?;

        ensure!(session.side.memory()[..len] == data, "the data is wrong");
        checked += len;
    }
    print_figure("Data checked after Writes, Reads and Sends", checked as f64 / 1e6, "MB");
    Ok(())
}

/// How fast messages of 8 bytes go.
struct SmallMessages {
    /// Writes a second.
    rate: f64,
    /// In seconds.
    round_trip: f64,
}

impl SmallMessages {
    fn measure(session: &mut Session, connections: &[Connection]) -> Result<Self> {
        let count = session.scaled(300_000);
        let mut rates = Vec::new();
        for _ in 0..TURNS {
            rates.push(session.stream(connections, DEPTH as usize, 8, count)?.rate);
        }
        Ok(Self { rate: median(rates.into_iter()), round_trip: session.round_trip()? })
    }
}

/// Prints how one connection fares beside those that `connect` makes, against before and after them.
fn beside_idle(
    session: &mut Session,
    label: &str,
    connect: impl FnOnce(&mut Session) -> Result<Vec<Connection>>,
) -> Result<()> {
    let active = session.side.connect(1, DEPTH)?;
    let before = SmallMessages::measure(session, &active)?;

    let idle = connect(session)?;
    session.barrier()?;
    let beside = SmallMessages::measure(session, &active)?;

    session.side.disconnect(idle)?;
    let after = SmallMessages::measure(session, &active)?;

    let usual_rate = before.rate.midpoint(after.rate);
    let usual_round_trip = before.round_trip.midpoint(after.round_trip);
    print_figure(&format!("Message rate beside {label} idle connections"), 100.0 * beside.rate / usual_rate, "%");
    print_figure(
        &format!("Latency beside {label} idle connections"),
        100.0 * beside.round_trip / usual_round_trip,
        "%",
    );
    Ok(())
}

fn idle(session: &mut Session) -> Result<()> {
    beside_idle(session, "10,000", |session| {
        let count = session.scaled(10_000);
        let memory_before = resident_bytes()?;
        let (idle, seconds) = timed(|| session.side.connect(count, 0))?;
        let memory_gained = resident_bytes()? - memory_before;

        let bytes_each = session.max_of_both(memory_gained / count as f64)?;
        print_figure("Memory of an idle connection, with empty queues", bytes_each, "B");
        print_figure("Connections made", count as f64 / seconds, "/s");
        Ok(idle)
    })
}

fn crowd(session: &mut Session) -> Result<()> {
    beside_idle(session, "100,000", |session| {
        let count = session.scaled(100_000);
        if session.side.is_server {
            session.side.listen_for_shared_ports(count)?;
        }
        session.barrier()?;
        session.side.connect_sharing_ports(count, 0)
    })
}

fn busy(session: &mut Session) -> Result<()> {
    let connections = session.side.connect(session.scaled(1000), 16)?;
    let count = session.scaled(10_000);

    // One connection and all of them take short turns, so that a change in the machine's speed affects both alike.
    let mut percentages = Vec::new();
    let mut totals = vec![0; connections.len()];
    for _ in 0..TURNS {
        let alone = session.stream(&connections[..1], 16, BULK, count / 2)?;
        let together = session.stream(&connections, 2, BULK, count)?;
        percentages.push(100.0 * together.rate / alone.rate);
        for (total, share) in totals.iter_mut().zip(together.shares) {
            *total += share;
        }
    }

    let least = f64::from(totals.into_iter().min().unwrap_or(0));
    let mean = (TURNS * count) as f64 / connections.len() as f64;
    print_figure("Bandwidth of 1,000 busy connections against one", median(percentages.into_iter()), "%");
    print_figure("The least served of them against the mean", 100.0 * least / mean, "%");
    Ok(())
}

fn churn(session: &mut Session) -> Result<()> {
    const BATCH: usize = 100;
    let batches = (1000.0 * session.effort) as usize;
    let mut connect_and_close = |batches| {
        for _ in 0..batches {
            let connections = session.side.connect(BATCH, 1)?;
            session.side.disconnect(connections)?;
        }
        Ok(())
    };

    // The first batches fill the pools and tables, which is no leak.
    connect_and_close(batches / 10)?;

    let memory_before = resident_bytes()?;
    let ((), seconds) = timed(|| connect_and_close(batches))?;
    let memory_gained = session.max_of_both(resident_bytes()? - memory_before)?;

    print_figure("Memory gained over 100,000 connects and closes", memory_gained / 1024.0, "KiB");
    print_figure("Connections made and closed", (BATCH * batches) as f64 / seconds, "/s");
    Ok(())
}

fn mixed(session: &mut Session) -> Result<()> {
    let is_client = !session.side.is_server;
    let bulk = session.side.connect(1, DEPTH)?;
    let alone = session.stream(&bulk, DEPTH as usize, BULK, session.scaled(10_000))?;

    // From here on, the client replaces each Write that completes.
    let written = Cell::new(0);
    let write = |side: &Side| {
        written.set(written.get() + 1);
        side.post(&bulk[0], 0, IBV_WR_RDMA_WRITE, 0, BULK)
    };
    if is_client {
        for _ in 0..DEPTH {
            write(&session.side)?;
        }
    }

    // The seconds for one round trip, after a pause in which only the bulk flows.
    let round_trip_after = |session: &mut Session, pause: Duration| -> Result<f64> {
        let pause_end = Instant::now() + pause;
        while is_client && Instant::now() < pause_end {
            session.side.complete()?;
            write(&session.side)?;
        }
        Ok(timed(|| session.exchange(0, write))?.1)
    };

    for (pause, count) in [(0, 5000), (2, 500), (40, 25)] {
        let mut round_trips = histogram();
        let written_before = written.get();
        let start = Instant::now();
        for _ in 0..session.scaled(count) {
            let seconds = round_trip_after(session, Duration::from_millis(pause))?;
            round_trips.record((seconds * 1e9) as u64)?;
        }

        let tail = round_trips.value_at_quantile(0.99) as f64 / 1e3;
        let rate = f64::from(written.get() - written_before) / start.elapsed().as_secs_f64();
        print_figure(&format!("Round trip of 8 bytes beside bulk, {pause} ms apart, 99%"), tail, "µs");
        print_figure(&format!("The bulk's bandwidth with them {pause} ms apart"), 100.0 * rate / alone.rate, "%");
    }

    let mut firsts = Vec::new();
    for _ in 0..(3.0 * session.effort).ceil() as usize {
        firsts.push(round_trip_after(session, SILENCE)?);
    }
    print_figure("The first such round trip after a silence of 2.2 s", 1e6 * median(firsts.into_iter()), "µs");
    Ok(())
}

fn register(session: &mut Session) -> Result<()> {
    let mut memory = vec![0; 1 << 30];
    let mut ratios = Vec::new();
    for _ in 0..1000 {
        let ((), large) = timed(|| session.side.register_briefly(&mut memory))?;
        let ((), small) = timed(|| session.side.register_briefly(&mut memory[..4096]))?;
        ratios.push(large / small);
    }
    print_figure("Time to register 1 GiB against 4 KiB", median(ratios.into_iter()), "×");
    Ok(())
}

fn asleep(session: &mut Session, label: &str) -> Result<()> {
    let time = Duration::from_secs_f64(2.0 * session.effort);
    // The engine goes on polling for a while after the last message, and publishing new connections for `weft stat`.
    std::thread::sleep(time / 2);

    let cpu_before = cpu_time();
    std::thread::sleep(time);
    let share = (cpu_time() - cpu_before).div_duration_f64(time);

    print_figure(label, session.max_of_both(100.0 * share)?, "%");
    Ok(())
}

fn many_asleep(session: &mut Session) -> Result<()> {
    let idle = session.side.connect(session.scaled(10_000), 0)?;
    session.barrier()?;
    asleep(session, "CPU of an idle process with 10,000 connections")?;
    session.side.disconnect(idle)
}
