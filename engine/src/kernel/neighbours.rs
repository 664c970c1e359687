//! Asks the kernel about its neighbour table, through rtnetlink(7). That needs no privilege.

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use super::host;

/// The sizes of `struct nlmsghdr`, and of the `struct ndmsg` that follows it.
const HEADER_SIZE: usize = 16;
const NEIGHBOUR_SIZE: usize = 12;

/// Where in a message its type, its flags and the neighbour's state are.
const TYPE_AT: usize = 4;
const FLAGS_AT: usize = 6;
const STATE_AT: usize = HEADER_SIZE + 8;

/// The type of the message that ends the table.
const DONE: u16 = libc::NLMSG_DONE as u16;

/// The kernel fills no datagram beyond what the reader has offered so far, or this.
const LONGEST_DATAGRAM: usize = 8192;

/// Whether the kernel waits for any neighbour to answer ARP or neighbour discovery.
pub(crate) fn is_any_unresolved() -> Result<bool> {
    let mut request = [0; HEADER_SIZE + NEIGHBOUR_SIZE];
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let len = request.len() as u32;
    request[..TYPE_AT].copy_from_slice(&len.to_ne_bytes());
    request[TYPE_AT..][..2].copy_from_slice(&libc::RTM_GETNEIGH.to_ne_bytes());
    request[FLAGS_AT..][..2].copy_from_slice(&flags.to_ne_bytes());

    let socket = host::socket(AddressFamily::NETLINK, SocketType::RAW)?;
    net::send(&socket, &request, SendFlags::empty())?;

    // Each read has the kernel write the next part of the table, so none finds the socket empty.
    let mut datagram = vec![0; LONGEST_DATAGRAM];
    loop {
        let (len, _) = net::recv(&socket, &mut datagram[..], RecvFlags::empty())?;
        if let Some(answer) = messages(&datagram[..len]).find_map(answer_in) {
            return answer;
        }
    }
}

/// `None` if the rest of the table has to be read.
fn answer_in(message: &[u8]) -> Option<Result<bool>> {
    match field(message, TYPE_AT) {
        Some(libc::RTM_NEWNEIGH) => (field(message, STATE_AT) == Some(libc::NUD_INCOMPLETE)).then_some(Ok(true)),
        Some(DONE) => Some(Ok(false)),
        _ => Some(Err(Errno::PROTO)),
    }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(*datagram.first_chunk()?) as usize;
        let message;
        (message, datagram) = datagram.split_at_checked(len.max(HEADER_SIZE).next_multiple_of(4))?;
        Some(message)
    })
}

fn field(message: &[u8], at: usize) -> Option<u16> {
    message.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A message with one attribute of three bytes, and so with padding.
    fn message(kind: u16, state: u16) -> Vec<u8> {
        let len = HEADER_SIZE + NEIGHBOUR_SIZE + 7;
        let mut message = vec![0; len.next_multiple_of(4)];
        message[..TYPE_AT].copy_from_slice(&(len as u32).to_ne_bytes());
        message[TYPE_AT..][..2].copy_from_slice(&kind.to_ne_bytes());
        message[STATE_AT..][..2].copy_from_slice(&state.to_ne_bytes());
        message
    }

    #[test]
    fn the_answer_comes_from_an_unresolved_neighbour_the_end_or_an_error() {
        for (kind, state, answer) in [
            (libc::RTM_NEWNEIGH, libc::NUD_FAILED, None),
            (libc::RTM_NEWNEIGH, libc::NUD_INCOMPLETE, Some(Ok(true))),
            (DONE, 0, Some(Ok(false))),
            (libc::NLMSG_ERROR as u16, 0, Some(Err(Errno::PROTO))),
        ] {
            let datagram = [message(libc::RTM_NEWNEIGH, libc::NUD_REACHABLE), message(kind, state)].concat();
            assert_eq!(messages(&datagram).find_map(answer_in), answer);
        }
    }
}
