//! How an engine's counters and sessions get to `weft stat`.

use weft_link::Link;

use super::session::Marks;
use super::stack::Stack;
use crate::stats::Totals;

/// How many sessions are published at a time, so that ten thousand do not hold up the traffic.
const BATCH: usize = 64;

impl Stack {
    pub fn totals(&self, link: &mut dyn Link) -> Totals {
        let tcp = &self.tcp.counters;
        let mapper = &self.port_mapper.counters;
        let link = link.counters();

        Totals { drops: self.tcp.net.drops, ..self.iwarp.counters.totals() }
            .with("frames_in", self.statistics.frames_in)
            .with("segments_out", tcp.segments_out)
            .with("bytes_in", tcp.bytes_in)
            .with("bytes_out", tcp.bytes_out)
            .with("retransmissions", tcp.retransmissions)
            .with("timeouts", tcp.timeouts)
            .with("link_drops", link.dropped)
            .with("handed_over", link.handed_over)
            .with("sessions", self.sessions.len() as u64)
            .with("kept_frames", self.tcp.net.outbox.kept() as u64)
            .with("reassembly_bytes", self.tcp.reassembly_bytes() as u64)
            .with("mapper_requests_in", mapper.requests_in)
            .with("mapper_requests_out", mapper.requests_out)
            .with("mapper_moves", mapper.moves)
            .with("mapper_timeouts", mapper.timeouts)
    }

    /// Copies the totals, and some of the sessions that have changed, to where `weft stat` reads.
    pub fn publish(&mut self, link: &mut dyn Link) {
        let Some(stats) = &self.cx.stats else { return };
        stats.write_totals(&self.totals(link), self.sessions.capacity());

        for index in std::iter::from_fn(|| self.statistics.unpublished.pop()).take(BATCH) {
            let Some(session) = self.sessions.get_mut(index) else { continue };
            session.marks -= Marks::UNPUBLISHED;

            let tcp = &session.tcp;
            stats.write_row(index, &session.iwarp.row(tcp.tuple(), tcp.state(), tcp.statistics()));
        }
    }
}
