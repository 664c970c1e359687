//! weft and Linux's `iwpmd`, which moves the listeners of the guest's siw as it would a card's.

use std::net::UdpSocket;

use weft_tests::{A, B, Guest, Host, Output, Pair, WAIT_FOR_SIW, WAIT_TIMEOUT, counter, sh, spawn, with_guest};

const LINK: &str = "--link net_af_packet0,iface=tap0,qdisc_bypass=0";
/// The guest's address and weft's, in each family.
const ADDRESSES: [(&str, &str); 2] = [(A, B), ("fd00::1", "fd00::2")];

fn rping(role: &str, address: &str) -> String {
    format!("rping {role} -a {address} -p 7174 -C 3 -V -v")
}

/// Waits until siw listens, which must be on another TCP port than the program's.
fn await_moved_listener(guest: &Guest, port: u16) {
    let sockets = guest.sh("until ss -Hltn | grep .; do sleep 0.1; done").text;
    let has_moved = !sockets.contains(&format!(":{port} "));
    assert!(has_moved, "the listener has not moved\n{}", guest.sh("dmesg").text);
}

/// Connects in both roles and both families.
fn connect_every_way(guest: &Guest, weft: &Host) {
    for (theirs, ours) in ADDRESSES {
        let server = guest.spawn(&rping("-s", theirs));
        await_moved_listener(guest, 7174);
        weft.with("--log info").run(&rping("-c", theirs)).expect("rdma-ping-2").expect("mapper_moves=1");
        server.succeed();

        let server = weft.serve(&rping("-s", ours));
        guest.sh(&rping("-c", ours)).expect("rdma-ping-2");
        server.succeed();
    }

    // Linux would have connected without an accept too, but logs its lack.
    let log = guest.sh("dmesg").text;
    assert!(!log.contains("iwpm_wait_complete_req") && !log.contains("Received a Reject"), "{log}");
}

/// The client is refused unless it asks. If it does, both programs see the ports that they chose.
fn compare_ports(guest: &Guest, weft: &Host) {
    let role = |role| Pair::role("mapped", role, A, "ports");
    let server = guest.spawn(&role("server"));
    await_moved_listener(guest, 7471);
    weft.with("--port-mapper off").spawn(&role("client")).fail().expect("RDMA_CM_EVENT_REJECTED");

    let ports = |output: Output| -> Vec<String> {
        output.text.lines().filter(|line| line.starts_with("ports ")).map(String::from).collect()
    };
    let seen = ports(weft.run(&role("client")));
    assert!(seen.len() == 6 && seen.iter().all(|line| line.ends_with(" 7471")), "{seen:?}");

    // iwpmd sends its accept before it tells its kernel of the client. A connection that overtakes that shows TCP's ports.
    assert!(ports(server.succeed()).iter().any(|line| seen.contains(line)));
}

#[test]
fn weft_follows_the_listeners_that_iwpmd_moves_and_answers_its_requests() {
    // Linux 6.1 sends iwpmd its first request before it is ready for the reply. With two CPUs that can crash it.
    with_guest("--cpus 1", |guest| {
        guest.sh(&format!(
            "set -e; ip link set eth0 up; ip addr add {A}/24 dev eth0; ip addr add fd00::1/64 dev eth0 nodad
             modprobe siw port_map=1; rdma link add siw0 type siw netdev eth0
             iwpmd; until [ $(ss -Hlun | wc -l) = 4 ]; do sleep 0.1; done"
        ));
        let port = format!("{LINK} --addr {B}/24 --addr fd00::2/64");
        let direct = Host::new(&port).with(WAIT_FOR_SIW);
        connect_every_way(guest, &direct);
        compare_ports(guest, &direct.with("--cores 0,1"));

        // This kernel gets the switch's addresses, and must leave the guest's frames on tap0 alone.
        sh("sysctl -qw net.ipv6.conf.tap0.disable_ipv6=1 net.ipv4.conf.tap0.rp_filter=1 && ip link set tap0 arp off");
        let mut switch = spawn(&format!("exec weft switch --name shared {port} --tap host0"));
        switch.wait_for_text("is ready");
        let kernels_mapper = UdpSocket::bind((B, 3935)).unwrap();
        connect_every_way(guest, &Host::new("--link switch:shared").with(WAIT_FOR_SIW));
        assert!(counter(switch.pid(), "mapper_requests_in") >= 2);

        // The first that a mapper of this kernel's hears is about a port that no program on the switch has.
        let _client = guest.spawn(&format!("rping -c -a {B} -p 7000"));
        let mut request = [0; 100];
        kernels_mapper.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        assert_eq!(kernels_mapper.recv(&mut request).unwrap(), 64);
        assert_eq!(request[4..6], 7000u16.to_be_bytes());
    });
}
