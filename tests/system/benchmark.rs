//! `weft-bench`: that it measures every target, and what it does when it cannot. No test looks at a speed.
//!
//! Valkey has to be built from source, so its rows are run by hand, as docs/testing.md says.

use std::fs;

use serde_json::Value;
use weft_tests::{isolated, sh, spawn};

/// Puts a script in the place of a stock program, which the script knows as `$real`.
fn stand_in(program: &str, script: &str) {
    let real = sh(&format!("rm -f {program}; command -v {program}")).text;
    fs::write(program, format!("#!/bin/sh\nreal={real}\n{script}\n")).unwrap();
    sh(&format!("chmod +x {program}"));
}

fn results(file: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(format!("bench-results/{file}")).unwrap()).unwrap()
}

/// The comparisons of the latest run of `weft-bench targets`.
fn comparisons() -> Vec<Value> {
    results("targets.json")["comparisons"].as_array().unwrap().clone()
}

fn is_judged(comparison: &Value) -> bool {
    let has_ratio = comparison["ratio"].as_f64().is_some_and(|ratio| ratio > 0.0);
    has_ratio && ["holds", "missed"].iter().any(|verdict| comparison["verdict"] == *verdict)
}

fn assert_all_judged(count: usize) {
    let comparisons = comparisons();
    assert_eq!(comparisons.len(), count);
    assert!(comparisons.iter().all(is_judged), "{comparisons:#?}");
}

#[test]
fn the_targets_of_each_link_are_measured() {
    isolated(|| {
        sh("weft-bench targets --quick --rows memif,roce,local,switch,loss").expect("UCX shared memory");
        assert_all_judged(26);
    });
}

#[test]
fn af_xdp_is_measured_against_its_raw_link() {
    isolated(|| {
        sh("weft-bench targets --quick --rows xdp").expect("raw AF_XDP");
        assert_all_judged(1);
    });
}

#[test]
fn the_kernel_link_is_measured_between_two_namespaces() {
    isolated(|| {
        sh("weft-bench targets --quick --rows kernel").expect("kernel-roce-latency");
        assert_all_judged(4);
    });
}

#[test]
fn sockets_for_idle_connections_raise_the_soft_limit_and_name_the_hard_one() {
    isolated(|| {
        let command = "weft-bench scale --quick --only kernel --work many-asleep";
        sh(&format!("prlimit --nofile=100:1000 {command}")).expect("CPU of an idle process with 10,000 connections");
        spawn(&format!("prlimit --nofile=100 {command}")).fail().expect_one_line("the hard limit is 100");
    });
}

#[test]
fn an_event_loop_and_mpi_are_measured_against_tcp() {
    isolated(|| {
        sh("weft-bench targets --quick --rows event-loop,mpi");
        assert_all_judged(3);
    });
}

#[test]
fn a_failed_trial_is_ended_and_reported_while_the_rest_goes_on() {
    isolated(|| {
        let faults = [
            ("echo last words; kill -KILL $$", "SIGKILL", 60),
            ("echo last words", "printed no result", 60),
            ("echo last words; exec sleep 600", "took more than 10s", 10),
        ];
        for (fault, cause, seconds) in faults {
            // Only the client has arguments. What it leaves behind is in no process group of the benchmark's.
            stand_in("ucx_perftest", &format!("[ $# != 0 ] || exec $real\nsetsid sleep 600 &\n{fault}"));
            let command = format!("weft-bench targets --quick --rows local-rate,loss --time-limit {seconds}");
            let output = spawn(&command).fail();
            output.expect("FAILED: tag_bw on UCX shared memory").expect(cause).expect("last words");
            assert_eq!(output.status.code(), Some(1));

            let [failed, later] = &comparisons()[..] else { panic!("there should be two rows") };
            assert_eq!(failed["verdict"], "failed");
            assert!(is_judged(later));
            sh("! ps -eo comm | grep -Ex 'sleep|ucx_perftest'");
        }
    });
}

#[test]
fn the_other_parts_also_survive_a_failed_trial() {
    isolated(|| {
        stand_in("qperf", "exit 7");
        spawn("weft-bench speed --quick --only tcp,ucx --work _lat").fail().expect("FAILED: tcp_lat on kernel TCP");

        let results = results("results.json");
        assert!(results["failures"][0]["cause"].as_str().unwrap().contains("exit status: 7"));
        assert_eq!(results["groups"][0]["rows"][0]["work"], "tag_lat");
    });
}

#[test]
fn a_program_that_goes_around_weft_fails_its_trial() {
    isolated(|| {
        let over_tcp = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo";
        stand_in("mpirun", &format!("exec $real --allow-run-as-root --oversubscribe -n 2 {over_tcp} ./ranks 20 20"));
        spawn("weft-bench targets --quick --rows mpi").fail().expect("FAILED: MPI on weft local: weft carried 0 bytes");
    });
}

#[test]
fn a_missing_peer_has_a_row_that_names_its_package() {
    isolated(|| {
        sh("mkdir few && ln -s $(which sh ip unshare setpriv taskset ib_send_bw weft-bench) few");
        let command = "PATH=$PWD/few XDG_CACHE_HOME=$PWD weft-bench targets --quick --rows local-rate,valkey-1,loss";
        let output = spawn(command).fail();
        output.expect("NOT RUN: ucx_perftest is missing; install ucx-utils").expect("scripts/setup valkey");
        assert!(is_judged(comparisons().last().unwrap()));
    });
}

#[test]
fn a_missed_target_has_an_exit_status_of_its_own() {
    isolated(|| {
        // A peer with a latency of one nanosecond.
        stand_in("ucx_perftest", "[ $# != 0 ] || exec $real\necho 1000 0.001 0.001 0.001 1 1 1 1");
        stand_in("ib_send_lat", "exec $real \"$@\" -n 100");
        let output = spawn("weft-bench targets --rounds 1 --rows local-latency").fail();
        assert_eq!(output.expect("MISSED").status.code(), Some(3));
    });
}

#[test]
fn an_unknown_row_is_refused_with_a_list_of_the_rows() {
    isolated(|| _ = spawn("weft-bench targets --rows memfi").fail().expect_one_line("memif-9000-write"));
}
