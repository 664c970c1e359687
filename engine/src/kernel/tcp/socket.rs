//! A TCP connection of the kernel's as the stream under iWARP. What iWARP asks for here, `transmit` carries out.

use std::net::SocketAddr;

use weft_config::Settings;
use weft_iwarp::{Room, Stall};
use weft_os::Instant;
use weft_wire::digest::Sum;
use weft_wire::mpa;

use super::outbox::{Outbox, SEGMENT_SIZE};
use super::stream::{State, Stream};
use crate::iwarp::Socket;
use crate::kernel::host;

/// One stream, for the length of one call.
pub(super) struct KernelSocket<'a> {
    pub stream: &'a mut Stream,
    pub outbox: &'a mut Outbox,
    pub settings: &'a Settings,
    pub now: Instant,
}

impl Socket for KernelSocket<'_> {
    #[inline(always)]
    fn now(&self) -> Instant {
        self.now
    }

    fn ends(&self) -> (SocketAddr, SocketAddr) {
        self.stream.tuple.ends()
    }

    fn is_from_this_host(&self) -> bool {
        let remote = self.stream.tuple.remote;
        remote.is_loopback() || host::addresses().iter().any(|net| net.addr() == remote)
    }

    fn is_weft(&self) -> bool {
        self.stream.is_weft
    }

    fn reports_peer_death(&self) -> bool {
        false
    }

    fn received(&self) -> u64 {
        self.stream.received
    }

    fn last_heard(&self) -> Instant {
        self.stream.last_heard
    }

    fn is_closed_by_peer(&self) -> bool {
        self.stream.is_closed_by_peer && !self.stream.is_closing
    }

    fn write(&mut self, bytes: &[u8]) {
        let stream = &mut *self.stream;
        stream.sent += bytes.len() as u64;
        stream.unsent = bytes.into();

        let (kind, _) = stream.startup_kinds();
        let names_records = if kind == mpa::Kind::Request { stream.wants_records } else { stream.is_weft };
        if names_records {
            kind.name_records(&mut stream.unsent);
        }
    }

    fn close(&mut self) {
        self.stream.is_closing = true;
    }

    fn abort(&mut self) {
        let is_open = matches!(self.stream.state, State::Open | State::Aborted);
        self.stream.state = if is_open { State::Aborted } else { State::Closed };
    }
}

impl weft_iwarp::Stream for KernelSocket<'_> {
    #[inline]
    fn segment_size(&self) -> usize {
        SEGMENT_SIZE
    }

    #[inline]
    fn send(&mut self, fill: impl FnOnce(Room) -> (usize, Sum)) -> Result<usize, Stall> {
        if !self.stream.is_window_open(self.settings.snd_window) {
            return Err(Stall::Peer);
        }

        let (len, _) = fill(Room { bytes: self.outbox.room(), position: self.stream.sent, wants_sum: false });
        self.outbox.advance(len);
        self.stream.sent += len as u64;
        Ok(len)
    }

    #[inline]
    fn send_run(&mut self, _: usize, _: usize, _: impl FnMut(&mut [u8], bool) -> Option<Sum>) -> usize {
        0
    }

    #[inline]
    fn delivered(&self) -> (u64, bool) {
        (self.stream.delivered, self.stream.is_paused)
    }

    #[inline]
    fn hold(&mut self, held: Option<(u64, usize)>) {
        let stream = &mut *self.stream;
        let position = held.map(|(position, _)| position);
        if position != stream.held {
            stream.held = position;
            stream.owes_ack = stream.is_weft;
            stream.is_ack_urgent = stream.is_weft;
        }
        stream.held_bytes = held.map_or(0, |(_, size)| size);
    }

    fn finish(&mut self, last_bytes: &[u8], undelivered: Option<u64>) {
        let stream = &mut *self.stream;
        if !stream.is_closing {
            stream.sent += last_bytes.len() as u64;
            stream.last_bytes = last_bytes.into();
        }

        stream.held = Some(undelivered.unwrap_or(stream.received));
        stream.held_bytes = 0;
        stream.is_finished = true;
        stream.owes_ack = stream.is_weft;
        stream.is_ack_urgent = stream.is_weft;
    }
}
