//! How an engine's counters and sessions get to `weft stat`. A read counts as a frame, and a write as a segment.

use weft_tcp::Statistics;

use super::options;
use super::stack::Stack;
use crate::stats::Totals;

/// How many sessions are published at a time. Each costs a system call.
const BATCH: usize = 16;

impl Stack {
    pub fn totals(&self) -> Totals {
        let counters = &self.counters;
        Totals { drops: counters.drops, ..self.iwarp.counters.totals() }
            .with("frames_in", counters.reads)
            .with("segments_out", counters.writes)
            .with("bytes_in", counters.bytes_in)
            .with("bytes_out", counters.bytes_out)
            .with("sessions", self.sessions.len() as u64)
    }

    /// Notes that `weft stat` is to see a session again.
    #[inline]
    pub fn note_change(&mut self, index: usize) {
        if !std::mem::replace(&mut self.sessions[index].is_unpublished, true) {
            self.unpublished.push(index);
        }
    }

    /// Copies the totals, and some of the sessions that have changed, to where `weft stat` reads.
    pub fn publish_statistics(&mut self) {
        let Some(stats) = &self.cx.stats else { return self.unpublished.clear() };
        stats.write_totals(&self.totals(), self.sessions.capacity());

        // Entries of sessions that have gone cost nothing, and do not count.
        let mut published = 0;
        while published < BATCH
            && let Some(index) = self.unpublished.pop()
        {
            let Some(session) = self.sessions.get_mut(index) else { continue };
            session.is_unpublished = false;
            published += 1;

            let stream = &session.stream;
            let kernels = stream.socket.as_deref().map(options::statistics).unwrap_or_default();
            let statistics = Statistics { bytes_in: stream.received, bytes_out: stream.delivered, ..kernels };
            stats.write_row(index, &session.iwarp.row(&stream.tuple, stream.tcp_state(), statistics));
        }
    }
}
