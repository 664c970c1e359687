//! Our frames, as Wireshark and the kernel's TCP see them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use weft_tests::{A, B, Host, Pair, isolated, sh, wait_until};
use weft_wire::digest::crc32c;

#[test]
fn tshark_decodes_a_capture_with_and_without_markers() {
    isolated(|| {
        let pair = Pair::memif();
        for (flags, sign) in
            [("", "Read Response"), ("--markers on", "FPDU back pointer"), ("--mpa-rev 1", "Revision: 1")]
        {
            let pair = pair.with(flags);
            Pair { client: pair.client.with("--capture weft.pcap"), ..pair }.rping("-S 4001");
            let checks = "-o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE";
            let text = sh(&format!("tshark --disable-protocol rpcordma {checks} -r weft.pcap -V")).text;
            assert!(text.contains(sign) && text.matches("Good CRC32").count() > 100, "{flags}");
            assert!(!["Bad CRC32", "Malformed", "incorrect"].iter().any(|fault| text.contains(fault)), "{flags}");
        }
    });
}

/// An FPDU with a Send in it, written from RFC 5044 §4 and RFC 5041 §4.3.
fn send(msn: u32, payload: &[u8]) -> Vec<u8> {
    let length = (18 + payload.len() as u16).to_be_bytes();
    let mut fpdu = [&length[..], &[0x41, 0x43], &[0; 8], &msn.to_be_bytes(), &[0; 4], payload].concat();
    fpdu.resize(fpdu.len().next_multiple_of(4), 0);
    [&fpdu[..], &crc32c(0, &fpdu).to_le_bytes()].concat()
}

/// Reads FPDUs up to the last of a message, and returns their payload.
fn receive(stream: &mut TcpStream) -> Vec<u8> {
    let mut message = Vec::new();
    loop {
        let mut fpdu = vec![0; 2];
        stream.read_exact(&mut fpdu).unwrap();
        let end = 2 + usize::from(u16::from_be_bytes([fpdu[0], fpdu[1]]));
        fpdu.resize(end.next_multiple_of(4) + 4, 0);
        stream.read_exact(&mut fpdu[2..]).unwrap();
        let (covered, crc) = fpdu.split_last_chunk().unwrap();
        assert_eq!(crc32c(0, covered).to_le_bytes(), *crc);
        message.extend(&fpdu[20..end]);
        if fpdu[2] & 0x40 != 0 {
            return message;
        }
    }
}

#[test]
fn the_kernels_tcp_talks_to_ours_in_both_roles_through_loss() {
    isolated(|| {
        sh(&format!(
            "ip link add va type veth peer name vb && ip link set va up arp off && ip link set vb up
             sysctl -qw net.ipv6.conf.va.disable_ipv6=1 && ethtool -K vb tx off tso off gso off
             ip addr add {B}/24 dev vb && ip addr add fd00::2/64 dev vb nodad"
        ));
        let host = Host::new(&format!("--link net_af_packet0,iface=va --addr {A}/24 --addr fd00::1/64 --mpa-rev 1"))
            .with("--peer-to-peer off");
        sh("nft add table inet lossy; for hook in input output; do
                nft \"add chain inet lossy $hook { type filter hook $hook priority 0; }\"
                nft add rule inet lossy $hook meta l4proto tcp numgen random mod 100 == 0 counter drop; done");
        let startup = |key: &[u8]| [key, &[0x40, 1, 0, 16], &[0; 16]].concat();
        for (ours, theirs, is_kernel_first) in [(A, B, true), (A, B, false), ("fd00::1", "fd00::2", true)] {
            let (weft, mut stream, mut greeting);
            greeting = [0; 36];
            if is_kernel_first {
                weft = host.serve(&Pair::role("transfers", "server", ours, "echo"));
                sh(&format!("ping -c 1 -w 20 {ours}"));
                stream = TcpStream::connect((ours, 7471)).unwrap();
                stream.write_all(&startup(b"MPA ID Req Frame")).unwrap();
                stream.read_exact(&mut greeting).unwrap();
            } else {
                let listener = TcpListener::bind((theirs, 7471)).unwrap();
                weft = host.spawn(&Pair::role("transfers", "client", theirs, "echo"));
                stream = listener.accept().unwrap().0;
                stream.read_exact(&mut greeting).unwrap();
                stream.write_all(&startup(b"MPA ID Rep Frame")).unwrap();
            }
            assert!(greeting.starts_with(b"MPA ID Re") && stream.set_nodelay(true).is_ok());
            for msn in 1..=30 {
                let payload: Vec<_> = (0..2001 * msn).map(|at| (at % 251) as u8).collect();
                stream.write_all(&send(msn, &payload)).unwrap();
                assert!(receive(&mut stream) == payload);
            }
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            wait_until("weft closes too", || stream.read(&mut [0]).is_ok_and(|len| len == 0));
            weft.finish().expect("closed");
        }
        assert!(!sh("nft list ruleset").text.contains("packets 0 "));
    });
}
