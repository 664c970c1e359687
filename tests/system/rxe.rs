//! RoCE against Linux's rxe, in the guest.

use weft_tests::{A, B, Guest, Host, Output, Pair, sh, with_guest};

/// The kernel's own address on the tap, for the sockets of programs that do without rdma_cm.
const KERNEL: &str = "198.18.0.3";

/// rxe in the guest, and weft on the other end of its NIC.
struct Interop<'a> {
    guest: &'a Guest,
    weft: Host,
    /// rxe's address, and weft's.
    addresses: (&'static str, &'static str),
}

impl Interop<'_> {
    /// Runs a pair of commands with rxe serving, and then with weft serving. `@` is the server's address.
    /// Both clients must print `sign`.
    fn both_ways(&self, server: &str, client: &str, sign: &str) {
        let at = |address: &str| [server, client].map(|command| command.replace('@', address));
        let [serve, call] = at(self.addresses.0);
        let rxe = self.guest.spawn(&serve);
        self.guest.sh("until [ \"$(rdma res show cm_id state LISTEN)\" ]; do sleep 0.1; done");
        self.weft.run(&call).expect(sign);
        rxe.succeed();

        let [serve, call] = at(self.addresses.1);
        let weft = self.weft.serve(&serve);
        self.guest.sh(&call).expect(sign);
        weft.succeed();
    }

    fn rping(&self, flags: &str) {
        let common = format!("-a @ -C 10 -V {flags}");
        self.both_ways(&format!("rping -s {common}"), &format!("rping -c -v {common}"), "rdma-ping-9");
    }

    fn perftest(&self, test: &str, size: u32) {
        let command = format!("{test} -R -F -s {size} -n 50");
        self.both_ways(&command, &format!("{command} @"), &format!(" {size} "));
    }

    fn case(&self, case: &str) {
        self.both_ways(&Pair::role("roce_cm", "server", "@", case), &Pair::role("roce_cm", "client", "@", case), "");
    }

    /// rxe serves, and the two name their queue pairs over a socket. Data goes both ways.
    fn pingpong(&self, service: &str) -> Output {
        let command = format!("ibv_{service}_pingpong -n 20 -s 1000 -c");
        let rxe = self.guest.spawn(&format!("{command} -g 1"));
        self.guest.sh("until ss -ltn | grep -q 18515; do sleep 0.1; done");
        let output = self.weft.run(&format!("{command} -g 0 {}", self.addresses.0));
        rxe.succeed();
        output
    }

    /// Each sends to a group that the other has joined.
    fn multicast(&self) {
        let (rxe, weft) = self.addresses;
        let mckey = |group, address| format!("mckey -m 239.1.2.{group} -b {address}");
        let mut receivers = [
            self.guest.spawn(&format!("stdbuf -oL {}", mckey(1, rxe))),
            self.weft.under("stdbuf -oL").spawn(&mckey(2, weft)),
        ];
        receivers.iter_mut().for_each(|receiver| receiver.wait_for_text("joined"));
        let senders =
            [self.guest.spawn(&format!("{} -s", mckey(2, rxe))), self.weft.spawn(&format!("{} -s", mckey(1, weft)))];
        senders.into_iter().chain(receivers).for_each(|end| _ = end.succeed().expect("return status 0"));
    }
}

#[test]
fn weft_and_linux_rxe_work_together_in_both_roles() {
    with_guest("", |guest| {
        sh(&format!("ip addr add {KERNEL}/24 dev tap0"));
        guest.sh(&format!(
            "set -e; ip link set eth0 up; ip addr add {A}/24 dev eth0; modprobe rdma_rxe
             rdma link add rxe0 type rxe netdev eth0; ip addr add fd00::1/64 dev eth0 nodad"
        ));
        let link = "--transport roce --link net_af_packet0,iface=tap0,qdisc_bypass=0";
        let weft = Host::new(&format!("{link} --addr {B}/24 --addr fd00::2/64"));
        let ipv4 = Interop { guest, weft: weft.clone(), addresses: (A, B) };

        // What weft's own tests expect of rdma_cm is what Linux does.
        for case in ["terms", "rejections", "own_queue_pairs", "lookups"] {
            guest.sh(&Pair::role("roce_cm", "alone", A, case));
        }

        ipv4.rping("-S 40001");
        Interop { guest, weft, addresses: ("fd00::1", "fd00::2") }.rping("-q");
        ipv4.both_ways("udaddy -b @", "udaddy -s @", "return status 0");
        ["refusal", "exit_while_connected"].into_iter().for_each(|case| ipv4.case(case));
        ["ib_write_bw", "ib_read_bw", "ib_send_bw"].into_iter().for_each(|test| ipv4.perftest(test, 5001));
        ipv4.perftest("ib_atomic_lat", 8);
        ["rc", "uc", "ud"].into_iter().for_each(|service| _ = ipv4.pingpong(service).expect("20 iters"));
        ipv4.multicast();

        // On the kernel's sockets, weft can neither choose nor see all that the ICRC covers.
        sh("ip addr add fd00::3/64 dev tap0 nodad");
        let weft = Host::new("--transport roce --link kernel --standard-port on");
        let sockets = Interop { guest, weft: weft.clone(), addresses: (A, KERNEL) };
        sockets.rping("-S 40001");
        sockets.both_ways("udaddy -b @", "udaddy -s @", "return status 0");
        Interop { guest, weft, addresses: ("fd00::1", "fd00::3") }.rping("-S 5001");

        // rxe repeats a lost packet only after seconds, so it is weft's packets that are lost.
        // The period exceeds a Read's 40 packets. With a shorter one, each of rxe's retries could lose the same packet.
        guest.sh("nft add table inet lossy; nft 'add chain inet lossy input { type filter hook input priority 0; }'
                  nft add rule inet lossy input udp dport 4791 numgen inc mod 53 == 20 counter drop");
        ipv4.rping("-S 40001");
        assert!(!guest.sh("nft list ruleset").expect("packets").text.contains("packets 0 "));
    });
}
