//! `weft run --summary` and `--require-traffic`.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use weft_tests::{Host, Output, Pair, compile, isolated, recipe, sh, spawn, wait_until};

const BOTH: &str = "--summary --require-traffic";
const WRITE_ONCE: &str = "summary alone 127.0.0.1 write_once";

/// The numbers in each summary's row for a kind of message.
fn rows(output: &Output, kind: &str) -> Vec<Vec<u64>> {
    let rows = output.text.lines().filter_map(|line| line.strip_prefix("  ")?.strip_prefix(kind));
    rows.map(|row| row.split_whitespace().map(|number| number.parse().unwrap()).collect()).collect()
}

/// Runs both roles of a case, and returns how the server and the client ended.
fn run_case(pair: &Pair, case: &str) -> [Output; 2] {
    let server = pair.server.serve(&Pair::role("summary", "server", pair.address, case));
    let client = pair.client.spawn(&Pair::role("summary", "client", pair.address, case));
    [server.finish(), client.finish()]
}

fn pairs() -> [Pair; 4] {
    let roce = "--transport roce";
    [Pair::local(), Pair::local().with(roce), Pair::memif(), Pair::memif().with(roce)].map(|pair| pair.with(BOTH))
}

/// The state of a process, as `ps` shows it, or nothing if it has gone.
fn state(pid: &str) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit(") ").next()?.chars().next()
}

#[test]
fn each_kind_of_message_is_counted_exactly_at_both_ends() {
    isolated(|| {
        for pair in pairs() {
            let [server, client] = run_case(&pair, "every_kind");
            assert!(server.status.success() && client.status.success());
            for (kind, messages, bytes) in
                [("Send", 1, 10), ("Write", 3, 200_000), ("Read", 3, 15_000), ("Atomic", 1, 8)]
            {
                assert_eq!(rows(&client, kind), [[messages, bytes, 0, 0]], "{kind}");
                assert_eq!(rows(&server, kind), [[0, 0, messages, bytes]], "{kind}");
            }
        }

        let datagrams = Pair::memif().with("--transport roce --summary");
        let output = datagrams.run("ibv_ud_pingpong -g 0 -n 5 -s 100", "ibv_ud_pingpong -g 0 -n 5 -s 100 127.0.0.1");
        assert_eq!(rows(&output, "Send"), [[5, 500, 5, 500]]);
    });
}

#[test]
fn a_connection_alone_is_not_traffic() {
    isolated(|| {
        for pair in pairs().into_iter().chain(["write", "send"].map(|rtr| pairs()[0].with(&format!("--rtr {rtr}")))) {
            for end in run_case(&pair, "only_connect") {
                end.expect("carried nothing for 1 process").expect("no message passed");
                assert_eq!(end.status.code(), Some(125));
                assert_eq!(end.text.contains("try --transport roce"), !pair.server.flags().contains("roce"));
            }
        }
    });
}

#[test]
fn descendants_count_however_they_end() {
    isolated(|| {
        let output = Host::new(BOTH).case("summary", "every_ending").succeed();
        assert_eq!(rows(output.expect("for 4 processes"), "Write"), [[6, 6 * 4096, 6, 6 * 4096]]);

        // The second launcher's program is in namespaces of its own, and has a pinned engine.
        let line = "unshare --net --pid --fork --mount-proc sh -c 'ip link set lo up; weft run --cores 0 -- ";
        Host::new("--require-traffic").run(&format!("{line}{WRITE_ONCE}'"));
        assert_eq!(rows(&Host::new(BOTH).with("--plugin").run(WRITE_ONCE), "Write"), [[1, 4096, 1, 4096]]);
    });
}

#[test]
fn a_nested_run_counts_in_both_and_a_concurrent_one_in_neither() {
    isolated(|| {
        compile("summary");
        let mut bystander = Host::new(BOTH).spawn("sh -c 'echo started; until [ -e done ]; do sleep 0.05; done'");
        bystander.wait_for_text("started");

        let nested = Host::new(BOTH).run(&format!("sh -c '{WRITE_ONCE}; weft run --summary -- {WRITE_ONCE}'"));
        assert_eq!(rows(&nested, "Write"), [[1, 4096, 1, 4096], [2, 8192, 2, 8192]]);

        fs::write("done", "").unwrap();
        bystander.fail().expect("no process made a queue pair");
    });
}

#[test]
fn the_programs_own_failure_wins() {
    isolated(|| {
        let host = Host::new("--require-traffic");
        let failed = host.spawn("sh -c 'echo its own reason; exit 7'").fail();
        assert_eq!(failed.expect_one_line("its own reason").status.code(), Some(7));
        assert_eq!(host.spawn("no-such-program").fail().expect_one_line("cannot run").status.code(), Some(127));
        for (name, signal) in [("SEGV", Signal::SEGV), ("PIPE", Signal::PIPE), ("KILL", Signal::KILL)] {
            let output = host.spawn(&format!("sh -c 'kill -{name} $$'")).finish();
            assert_eq!(output.status.signal(), Some(signal.as_raw()));
        }

        // The program inherits the signals that it would without the flag.
        let signals = |host: &Host| {
            let launcher = host.under("env --ignore-signal=CHLD,HUP --block-signal=USR1");
            launcher.spawn("grep -E '^Sig(Blk|Ign)' /proc/self/status").finish().text
        };
        assert!(signals(&host).starts_with(&signals(&Host::default())));
    });
}

#[test]
fn signals_for_the_launcher_reach_the_program_and_nothing_is_left() {
    isolated(|| {
        let script = "trap \"echo got USR1\" USR1; echo $$ >pid; echo started; while :; do sleep 0.05 & wait; done";
        let start = || {
            let mut launcher = Host::new(BOTH).under("env --default-signal").spawn(&format!("sh -c '{script}'"));
            launcher.wait_for_text("started");
            (launcher, fs::read_to_string("pid").unwrap().trim().to_owned())
        };

        let (mut launcher, program) = start();
        launcher.signal(Signal::USR1);
        launcher.wait_for_text("got USR1");

        let both = [launcher.pid().to_string(), program];
        launcher.signal(Signal::TSTP);
        wait_until("both stop", || both.iter().all(|pid| state(pid) == Some('T')));
        launcher.signal(Signal::CONT);
        wait_until("both go on", || both.iter().all(|pid| state(pid) != Some('T')));

        launcher.signal(Signal::TERM);
        assert_eq!(launcher.finish().expect("carried nothing").status.signal(), Some(Signal::TERM.as_raw()));

        let (launcher, program) = start();
        let variables = fs::read_to_string(format!("/proc/{program}/environ")).unwrap();
        let segment = variables.split("_WEFT_SUMMARY=").nth(1).unwrap().split(':').next().unwrap();
        let has_segment = || spawn(&format!("ipcs -m -i {segment}")).finish().text.contains("bytes=");
        assert!(has_segment());

        launcher.signal(Signal::KILL);
        wait_until("the program and the table go", || matches!(state(&program), None | Some('Z')) && !has_segment());
    });
}

#[test]
fn the_recipe_for_a_ci_job_runs_as_written() {
    isolated(|| assert_eq!(rows(&sh(&recipe("A CI job")), "Send"), [[2000, 2000 * 4096, 2000, 2000 * 4096]]));
}
