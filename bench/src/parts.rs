//! Which trials each part of the benchmark runs.

use clap::ValueEnum;

use crate::addresses::SERVER;
use crate::readers;
use crate::trial::Contender::*;
use crate::trial::Measure::*;
use crate::trial::Trial;
use crate::trials::{BULK, Builder, on_link, trial};

/// The name of the work that needs valgrind.
pub const INSTRUCTIONS: &str = "instructions";
/// The sizes in the plots.
const SIZES: [u32; 6] = [8, 64, 512, 4 << 10, BULK, 1 << 20];

/// A group of trials that the command line can name.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// Each target for speed beside its peer, and whether it holds
    Targets,
    /// Bandwidth, latency and message rate
    Speed,
    /// Bandwidth and latency against message size, with plots
    Sizes,
    /// Many connections, two engines, registration and the switch
    Scale,
    /// Ports, processes and waiting QPs, at the usual number and ten times that
    Growth,
    /// The instructions for one small Send and one receive, and those added to file calls; needs valgrind
    Instructions,
    /// weft, siw and rxe in an emulated guest; needs a checkout
    Guest,
}

impl Builder {
    fn speed(&self) -> Vec<Trial> {
        let mut trials = Vec::new();
        for mtu in [9000, 1500] {
            trials.push(self.raw(Bandwidth, mtu));
            trials.extend(["write_bw", "read_bw", "send_bw"].map(|test| self.perftest(Memif, test, BULK, mtu, true)));
            trials.extend([self.perftest(Memif, "write_bw", BULK, mtu, false), self.verify(Memif, mtu)]);
            trials.extend(["write_bw", "read_bw", "send_bw"].map(|test| self.perftest(Roce, test, BULK, mtu, true)));
            trials.push(self.verify(Roce, mtu));
        }
        trials.extend([Local, Xdp, Switch].map(|link| self.perftest(link, "write_bw", BULK, 1500, true)));
        trials.extend([Local, Xdp, Switch].map(|link| self.verify(link, 1500)));
        trials.push(self.probe(Memif, "--crc off", "verify"));
        trials.extend(self.peers(Bandwidth, BULK));

        trials.extend([self.raw(Latency, 1500), self.perftest(Memif, "send_lat", 8, 1500, false)]);
        trials.extend([Memif, Roce, Local, Xdp, Switch].map(|link| self.perftest(link, "send_lat", 8, 1500, true)));
        trials.extend([Memif, Roce, Local].map(|link| self.perftest(link, "write_lat", 8, 1500, true)));
        trials.extend(self.peers(Latency, 8));

        trials.push(self.raw(Rate, 1500));
        trials.extend([Memif, Roce, Local, Xdp].map(|link| self.perftest(link, "write_bw", 8, 1500, true)));
        trials.extend(self.peers(Rate, 8));
        trials
    }

    fn sizes(&self) -> Vec<Trial> {
        let builder = Self { effort: self.effort / 3.0 };
        let mut trials = Vec::new();
        for size in SIZES {
            for (measure, test) in [(Bandwidth, "write_bw"), (Latency, "send_lat")] {
                let weft =
                    [Memif, Local].map(|link| Trial { measure, ..builder.perftest(link, test, size, 9000, true) });
                trials.extend(weft);

                let peers = builder.peers(measure, size).into_iter();
                trials.extend(peers.filter(|trial| trial.work != "ucp_put_bw"));
            }
        }
        trials.into_iter().map(|trial| Trial { is_plotted: true, ..trial }).collect()
    }

    fn scale(&self) -> Vec<Trial> {
        let mut trials = ["idle", "crowd", "busy", "churn", "mixed", "register"]
            .map(|name| self.probe(Memif, "--mtu 9000", name))
            .to_vec();
        trials.extend([self.probe(Memif, "", "asleep"), self.probe(Local, "", "asleep")]);

        // With iWARP, each connection is a socket.
        let sockets = u64::from(self.count(1, 10_000.0, f64::MAX));
        for (link, open_files) in [(Kernel, sockets + 100), (KernelRoce, 0)] {
            let crowded = |name| Trial { open_files, ..self.probe(link, "", name) };
            trials.extend([crowded("idle"), self.probe(link, "", "asleep"), crowded("many-asleep")]);
        }

        let nowhere = format!("--transport roce --link net_null0,no-rx=1 --addr {SERVER}/24 --mtu 9000");
        let idle_qps = [format!("weft run {nowhere} -- weft-bench idle-qps {}", self.effort)];
        trials.push(trial(Roce, "idle-qps", Other, 0, &idle_qps, readers::figures));

        let engines = [format!("weft-bench engines {}", self.effort)];
        trials.push(trial(Local, "engines", Other, 0, &engines, readers::figures));

        let switch = format!("weft switch --name bench --link net_null0,no-rx=1 --addr {SERVER}/24");
        let sender = format!("weft-bench through-switch bench {}", self.count(1, 2e6, f64::MAX));
        trials.push(trial(Switch, "forwarding", Other, 0, &[switch, sender], readers::figures));
        trials
    }

    fn growth(&self) -> Vec<Trial> {
        // Each two of shape, means and pace meet in some trial.
        let workers = [
            "ports",
            "processes star cm together",
            "processes ring number together",
            "processes star number in-turn",
            "processes ring cm in-turn",
            "waiting",
        ];
        let on_local = |worker: &str| {
            let command = format!("weft run --log error -- weft-bench {worker} {}", self.effort);
            trial(Local, worker, Other, 0, &[command], readers::figures)
        };
        workers.map(on_local).to_vec()
    }

    fn instructions(&self) -> Vec<Trial> {
        let pairs = (25.0 * self.effort).ceil();
        let [server, counter] = ["server", "counter"].map(|role| format!("weft-bench small-sends {role} @ {pairs}"));
        let count = |link| trial(link, INSTRUCTIONS, Other, 0, &on_link(link, "", &server, &counter), readers::figures);

        let file_calls = ["weft run -- weft-bench file-calls".into()];
        vec![count(Memif), count(Roce), trial(Local, INSTRUCTIONS, Other, 0, &file_calls, readers::figures)]
    }

    fn guest(&self) -> Vec<Trial> {
        let builder = Self { effort: self.effort / 300.0 };
        let mut trials = Vec::new();
        for (test, size) in [("write_bw", BULK), ("read_bw", BULK), ("send_lat", 8), ("write_bw", 8)] {
            for contender in [Memif, Roce, Local, Siw, Rxe] {
                trials.push(builder.perftest(contender, test, size, 9000, true));
            }
        }
        trials.extend([Memif, Local].map(|link| builder.verify(link, 9000)));
        trials
    }
}

/// The trials of these parts, with every count multiplied by `effort`.
pub fn list(parts: &[Part], effort: f64) -> Vec<Trial> {
    let builder = Builder { effort };
    let trials = parts.iter().flat_map(|part| match part {
        // Its trials come in pairs, from `targets::list`.
        Part::Targets => Vec::new(),
        Part::Speed => builder.speed(),
        Part::Sizes => builder.sizes(),
        Part::Scale => builder.scale(),
        Part::Growth => builder.growth(),
        Part::Instructions => builder.instructions(),
        Part::Guest => builder.guest(),
    });
    trials.collect()
}
