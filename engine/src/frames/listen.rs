//! Carries out what the table of listeners decides about SYNs.

use weft_cm::{Endpoint, SynAction};
use weft_net::{Dropped, Segment};
use weft_tcp::Connection;

use super::stack::Stack;
use crate::carrier::Listener;
use crate::limits::MAX_BACKLOG;

/// One more pushes out the oldest.
const MAX_HALF_OPEN: usize = MAX_BACKLOG;

impl Stack {
    /// Answers an intact segment that belongs to no session.
    #[cold]
    pub fn receive_stray(&mut self, segment: &Segment) {
        let (local, remote) = segment.tuple.ends();
        let interface = &self.network.interface;
        let net = &mut self.tcp.net;
        if !interface.owns(local.ip()) {
            return net.count_drop(Dropped::NotOurs);
        }

        let action =
            if segment.is_opening() { self.iwarp.listeners.handle_syn(local, net.now) } else { SynAction::Refuse };
        match action {
            SynAction::Accept(listener) if !listener.host_only || interface.owns(remote.ip()) => {
                let listener = listener.clone();
                self.answer_syn(segment, listener);
            }
            SynAction::Drop => net.count_drop(Dropped::NoConnection),
            SynAction::Accept(_) | SynAction::Refuse => {
                net.count_drop(Dropped::NoConnection);
                net.send_frame(|frame| interface.write_reset_for(segment, frame));
            }
        }
    }

    /// Makes a half-open session.
    fn answer_syn(&mut self, syn: &Segment, listener: Listener) {
        let tuple = syn.tuple;
        let route = self.network.interface.route(Some(tuple.local), tuple.remote);
        let Some(route) = route.filter(|_| !syn.mac.is_group()) else {
            return self.tcp.net.count_drop(Dropped::NoRoute);
        };

        if let Some(oldest) = self.iwarp.listeners.half_open_to_evict(MAX_HALF_OPEN) {
            self.sessions[oldest.index()].tcp.abort(&mut self.tcp);
            self.remove(oldest.index());
        }

        let opening = self.opening(tuple, route.hop, Some(syn.mac), listener.tos, listener.policy.is_by_qpn);
        let tcp = Connection::accept(opening, &syn.header, &self.network.interface, &self.tcp);
        let endpoint = Endpoint::passive(listener.policy, self.now());
        let Some(session) = self.sessions.insert(self.cx.index, tcp, endpoint, &opening, route.hop, listener.lease)
        else {
            return self.tcp.net.count_drop(Dropped::NoMemory);
        };

        let id = session.iwarp.id;
        self.iwarp.listeners.add_half_open(id);
        self.schedule(id.index());
    }

    /// Gives queued requests another chance, oldest first.
    pub fn report_queued_requests(&mut self) {
        for id in self.iwarp.listeners.poll_waiting(weft_link::BURST) {
            self.with_iwarp(id.index(), |iwarp| iwarp.report_request());
        }
    }
}
