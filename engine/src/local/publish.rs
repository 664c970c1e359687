//! How an engine's counters and sessions get to `weft stat`. A record counts as a frame and as a segment.

use weft_local::LocalLink;
use weft_tcp::Statistics;

use super::session::Marks;
use super::stack::Stack;
use super::stream::{SEGMENT_SIZE, State};
use crate::stats::Totals;

/// How many sessions are published at a time, so that ten thousand do not hold up the traffic.
const BATCH: usize = 64;

impl Stack {
    pub fn totals(&self) -> Totals {
        let counters = &self.counters;
        Totals { drops: counters.drops, ..self.iwarp.counters.totals() }
            .with("frames_in", counters.records_in)
            .with("segments_out", counters.records_out)
            .with("bytes_in", counters.bytes_in)
            .with("bytes_out", counters.bytes_out)
            .with("sessions", self.sessions.len() as u64)
    }

    /// Copies the totals, and some of the sessions that have changed, to where `weft stat` reads.
    pub fn publish_statistics(&mut self, link: &LocalLink) {
        let Some(stats) = &self.cx.stats else { return self.unpublished.clear() };
        stats.write_totals(&self.totals(), self.sessions.capacity());

        for index in std::iter::from_fn(|| self.unpublished.pop()).take(BATCH) {
            let Some(session) = self.sessions.get_mut(index) else { continue };
            session.marks -= Marks::UNPUBLISHED;

            let stream = &session.stream;
            let window = if stream.state == State::Open { link.window(stream.channel) } else { 0 };
            let statistics = Statistics {
                rtt: stream.round_trip,
                congestion_window: window as u32,
                mss: SEGMENT_SIZE as u16,
                retransmissions: 0,
                bytes_in: stream.received,
                bytes_out: stream.delivered,
            };
            stats.write_row(index, &session.iwarp.row(&stream.tuple, stream.tcp_state(), statistics));
        }
    }
}
