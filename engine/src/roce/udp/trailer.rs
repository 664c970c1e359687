//! An ACK rides in the datagram of the short packet before it, which takes the kernel less time than a batch of two.
//!
//! Such a datagram holds the packet, the ACK and a zero byte. Each of the two has its own CRC. A packet's size is a
//! multiple of four, so the size of the datagram tells that it has a trailer. Only the dialect of slots has them.

use super::dialect::CRC_SIZE;

/// A BTH, an AETH and the CRC.
pub(super) const ACK_SIZE: usize = 12 + 4 + CRC_SIZE;

/// What an ACK adds to a datagram.
pub(super) const SIZE: usize = ACK_SIZE + 1;

/// A longer packet takes no trailer. With one, it still fits the 576 bytes that IPv4 asks every host to accept.
pub(super) const LONGEST_CARRIER: usize = 512;

/// The first packet of a datagram, and the ACK behind it.
#[inline(always)]
pub(super) fn split(datagram: &[u8]) -> (&[u8], Option<&[u8]>) {
    let has_trailer = datagram.len() % 4 == 1 && (SIZE + 1..=LONGEST_CARRIER + SIZE).contains(&datagram.len());
    if !has_trailer {
        return (datagram, None);
    }

    let (packet, trailer) = datagram.split_at(datagram.len() - SIZE);
    (packet, Some(&trailer[..ACK_SIZE]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trailer_is_found_behind_each_packet_that_may_carry_one() {
        for size in (4..=LONGEST_CARRIER).step_by(4) {
            let (packet, ack) = (vec![1; size], [2; ACK_SIZE]);
            let datagram = [&packet[..], &ack, &[0]].concat();

            assert_eq!(split(&datagram), (&packet[..], Some(&ack[..])));
            assert_eq!(split(&packet), (&packet[..], None));
        }
    }

    #[test]
    fn no_datagram_is_split_into_an_empty_packet() {
        for size in 1..2 * LONGEST_CARRIER {
            assert!(!split(&vec![0; size]).0.is_empty());
        }
    }
}
