//! Carries out what the table of listeners decides about requests for a stream.

use weft_cm::{Endpoint, SynAction};
use weft_local::ChannelId;
use weft_net::{Dropped, Tuple};

use super::record::Kind;
use super::stack::Stack;
use super::stream::{Stream, StreamId};

/// How many queued requests are looked at in one go.
const BATCH: usize = 32;

impl Stack {
    /// Answers a peer that asks for a stream.
    #[cold]
    pub fn handle_open(&mut self, channel: ChannelId, peers_id: StreamId, tuple: Tuple) {
        let (local, _) = tuple.ends();
        let listener = match self.iwarp.listeners.handle_syn(local, self.now) {
            SynAction::Accept(listener) => listener.clone(),
            SynAction::Drop => return self.turn_away(channel, peers_id, Kind::Retry, Dropped::NoConnection),
            SynAction::Refuse => return self.turn_away(channel, peers_id, Kind::Reset, Dropped::NoConnection),
        };

        let make_stream = |id| Stream::passive(tuple, id, channel, peers_id, self.now);
        let endpoint = Endpoint::passive(listener.policy, self.now);
        let Some(session) = self.sessions.insert(self.cx.index, make_stream, endpoint, listener.lease) else {
            return self.turn_away(channel, peers_id, Kind::Retry, Dropped::NoMemory);
        };
        if let Some(capture) = &mut self.capture {
            capture.record_received(&session.stream, Kind::Open, &[]);
        }

        let id = session.iwarp.id;
        self.iwarp.listeners.add_half_open(id);
        self.with_iwarp(id.index(), |iwarp| iwarp.handle_connected());
    }

    fn turn_away(&mut self, channel: ChannelId, peers_id: StreamId, answer: Kind, why: Dropped) {
        self.counters.count_drop(why);
        self.reply(channel, peers_id, answer);
    }

    /// Gives queued requests another chance, oldest first.
    pub fn report_queued_requests(&mut self) {
        for id in self.iwarp.listeners.poll_waiting(BATCH) {
            self.with_iwarp(id.index(), |iwarp| iwarp.report_request());
        }
    }
}
