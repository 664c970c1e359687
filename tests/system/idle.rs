//! What idle connections cost on `--link kernel`, in wake-ups and system calls.

use std::fs;

use weft_tests::{Pair, isolated};

/// The programs end only once weft's threads have come to rest beside 200 connections.
fn rest_and_poll(transport: &str) {
    let pair = Pair::kernel().with(&format!("--transport {transport}"));
    let pair = Pair { client: pair.client.under("strace -o calls"), ..pair };
    let polls = pair.program("idle", "rest_and_poll").number_after("last poll of ");

    let trace = fs::read_to_string("calls").unwrap();
    let from_first = trace.lines().skip_while(|line| !line.contains("first poll")).skip(1);
    let calls: Vec<_> = from_first.take_while(|line| !line.contains("last poll")).collect();
    assert!(!calls.is_empty(), "the trace shows no poll");

    // One call looks for input, and a few more may do housekeeping or wake the progress thread. A sweep would make 200.
    assert!(calls.len() as u64 <= 10 * polls, "{polls} polls made {} calls: {:#?}", calls.len(), &calls[..20]);
}

#[test]
fn idle_iwarp_connections_wake_no_thread_and_add_no_system_call_to_a_poll() {
    isolated(|| rest_and_poll("iwarp"));
}

#[test]
fn idle_roce_connections_wake_no_thread_and_add_no_system_call_to_a_poll() {
    isolated(|| rest_and_poll("roce"));
}
