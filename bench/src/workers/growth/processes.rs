//! The time to connect many processes on the local link.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::member::Order;
use crate::figure::print_figure;
use crate::host::allow_open_files;
use crate::statistics::median;

const FIRST_PORT: u16 = 7000;
/// The small group is quick and its time varies, so it is measured this often.
const SMALL_TURNS: usize = 3;

/// Who connects to whom, how and when.
#[derive(Clone, Copy, clap::Args)]
pub struct Plan {
    shape: Shape,
    means: Means,
    pace: Pace,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shape {
    /// Each connects to the first
    Star,
    /// Each connects to the next
    Ring,
}

#[derive(Clone, Copy, ValueEnum)]
enum Means {
    /// Through rdma_cm
    Cm,
    /// By queue pair number
    Number,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pace {
    /// All processes at once
    Together,
    /// One process after another
    InTurn,
}

impl Plan {
    fn describe(self) -> String {
        let shape = match self.shape {
            Shape::Star => "star",
            Shape::Ring => "ring",
        };
        let means = match self.means {
            Means::Cm => "rdma_cm",
            Means::Number => "QP number",
        };
        let pace = match self.pace {
            Pace::Together => "at once",
            Pace::InTurn => "in turn",
        };
        format!("{shape} by {means}, {pace}")
    }

    /// Each connection, from one process to another.
    fn connections(self, count: usize) -> Vec<(usize, usize)> {
        match self.shape {
            Shape::Star => (1..count).map(|from| (from, 0)).collect(),
            Shape::Ring => (0..count).map(|from| (from, (from + 1) % count)).collect(),
        }
    }
}

/// In seconds.
struct Cost {
    elapsed: f64,
    cpu: f64,
}

/// Compares `usual` processes with ten times as many.
pub fn run(plan: Plan, usual: usize) -> Result<()> {
    // This process has two pipes to each of the others, and a star's hub has two sockets.
    allow_open_files(20 * usual as u64 + 100)?;

    let few = (0..SMALL_TURNS).map(|_| measure(plan, usual)).collect::<Result<Vec<_>>>()?;
    let few_elapsed = median(few.iter().map(|cost| cost.elapsed));
    let few_cpu = median(few.iter().map(|cost| cost.cpu));
    let many = measure(plan, 10 * usual)?;

    let how = plan.describe();
    print_figure(&format!("Time to connect 1,000 processes, {how}"), many.elapsed, "s");
    print_figure(&format!("Time to connect 1,000 processes against 100, {how}"), many.elapsed / few_elapsed, "×");
    print_figure(&format!("CPU to connect 1,000 processes against 100, {how}"), many.cpu / few_cpu, "×");
    Ok(())
}

/// From when every process is running, but none has opened the device, until every connection works.
fn measure(plan: Plan, count: usize) -> Result<Cost> {
    let members = (0..count).map(|_| Member::start()).collect::<Result<_>>()?;
    let mut group = Group { members, pace: plan.pace };
    let connections = plan.connections(count);

    let cpu_before = group.cpu_seconds()?;
    let start = Instant::now();
    match plan.means {
        Means::Cm => group.connect_by_cm(&connections)?,
        Means::Number => group.connect_by_number(&connections)?,
    }
    let elapsed = start.elapsed().as_secs_f64();
    Ok(Cost { elapsed, cpu: group.cpu_seconds()? - cpu_before })
}

struct Member {
    child: Child,
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Member {
    fn start() -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let mut child = command.arg("member").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let orders = child.stdin.take().context("it has no stdin")?;
        let answers = BufReader::new(child.stdout.take().context("it has no stdout")?);
        Ok(Self { child, orders, answers })
    }

    fn tell(&mut self, order: Order) -> Result<()> {
        let line = serde_json::to_string(&order)? + "\n";
        Ok(self.orders.write_all(line.as_bytes())?)
    }

    fn answer(&mut self) -> Result<u64> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        line.trim().parse().context("one of the processes failed")
    }
}

/// Dropping it kills its members.
struct Group {
    members: Vec<Member>,
    pace: Pace,
}

impl Group {
    /// Gives each order to the member with its index, and returns their answers in the same order.
    fn order(&mut self, orders: Vec<(usize, Order)>) -> Result<Vec<u64>> {
        let batch_size = match self.pace {
            Pace::Together => orders.len(),
            Pace::InTurn => 1,
        };
        let mut answers = Vec::new();
        for batch in orders.chunks(batch_size) {
            for &(member, order) in batch {
                self.members[member].tell(order)?;
            }
            for &(member, _) in batch {
                answers.push(self.members[member].answer()?);
            }
        }
        Ok(answers)
    }

    fn cpu_seconds(&mut self) -> Result<f64> {
        let orders = (0..self.members.len()).map(|member| (member, Order::CpuTime)).collect();
        Ok(self.order(orders)?.iter().sum::<u64>() as f64 / 1e9)
    }

    fn connect_by_cm(&mut self, connections: &[(usize, usize)]) -> Result<()> {
        let port_of = |member: usize| FIRST_PORT + member as u16;
        let mut servers: Vec<_> = connections.iter().map(|&(_, to)| to).collect();
        servers.dedup();

        self.order(servers.iter().map(|&server| (server, Order::Listen { port: port_of(server) })).collect())?;
        self.order(connections.iter().map(|&(from, to)| (from, Order::Connect { port: port_of(to) })).collect())?;
        Ok(())
    }

    fn connect_by_number(&mut self, connections: &[(usize, usize)]) -> Result<()> {
        // Each connection's two ends, side by side: a member, and the index of the queue pair there.
        let mut qp_counts = vec![0; self.members.len()];
        let mut ends = Vec::new();
        for member in connections.iter().flat_map(|&(from, to)| [from, to]) {
            ends.push((member, qp_counts[member]));
            qp_counts[member] += 1;
        }
        let numbers = self.order(ends.iter().map(|&(member, _)| (member, Order::CreateQp)).collect())?;

        let mut connects = Vec::new();
        for (position, &(member, index)) in ends.iter().enumerate() {
            let other_end = position ^ 1;
            connects.push((member, Order::ConnectQp { index, peer: numbers[other_end].try_into()? }));
        }
        self.order(connects)?;

        self.order(ends.iter().step_by(2).map(|&(member, index)| (member, Order::Write { index })).collect())?;
        Ok(())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for member in &mut self.members {
            let _ = member.child.kill();
        }
        for member in &mut self.members {
            let _ = member.child.wait();
        }
    }
}
