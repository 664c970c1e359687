//! The promises of the harness, on which every other test's safety and meaning rest.

use std::net::{TcpListener, TcpStream};

use weft_tests::{isolated, sh, spawn};

#[test]
fn a_test_has_only_a_loopback_interface() {
    isolated(|| {
        assert_eq!(sh("ls /sys/class/net; ip route; ip -6 route show default").text, "lo\n");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    });
}

#[test]
#[should_panic = "`exit 3` ended with exit status: 3"]
fn a_failing_command_fails_the_test() {
    isolated(|| drop(sh("exit 3")));
}

#[test]
#[should_panic = "should have failed cleanly"]
fn a_crash_is_not_a_clean_failure() {
    isolated(|| drop(spawn("kill -SEGV $$").fail()));
}
