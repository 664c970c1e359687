//! Each session that has something to send gets its share of the turn, and one write.

use rustix::event::epoll::EventFlags;
use rustix::net::{self, Shutdown, sockopt};
use weft_cm::Input;

use super::outbox::{LARGEST_SHARE, SEGMENT_SIZE};
use super::poller::Token;
use super::stack::Stack;
use super::stream::State;

/// How much the engine sends before it receives again.
const TURN: u64 = 512 << 10;
/// The window of every connection while too much received data waits.
const SMALL_WINDOW: u32 = 4096;
/// With this much on its way, a connection's next requests wait for a turn, so that they share a write.
const STREAMING: u64 = 2 * SEGMENT_SIZE as u64;

impl Stack {
    /// Whether work that is posted to a session may wait for the next turn.
    pub fn is_streaming(&self, index: usize) -> bool {
        self.sessions.get(index).is_some_and(|session| session.stream.sent - session.stream.delivered >= STREAMING)
    }

    /// Serves the sessions that are ready, each once.
    pub fn transmit(&mut self) {
        while let Some(index) = self.cx.doorbell.pop() {
            if let Some(open) = self.sessions.get_mut(index).and_then(|session| session.iwarp.open()) {
                open.qp.doorbell.clear();
            }
            self.note_work(index);
        }

        let limit = self.counters.bytes_out + TURN;
        for _ in 0..self.ready.len() {
            let Some(index) = self.ready.pop_front() else { break };
            if self.sessions.get_mut(index).is_some_and(|session| std::mem::take(&mut session.is_ready)) {
                self.serve(index);
            }
            if self.counters.bytes_out >= limit {
                break;
            }
        }
    }

    /// Sends the acknowledgements that have found no data to piggyback on.
    pub fn send_delayed_acks(&mut self) {
        for index in std::mem::take(&mut self.delayed_acks) {
            let Some(session) = self.sessions.get_mut(index) else { continue };
            if !session.stream.owes_ack || session.stream.state != State::Open {
                continue;
            }

            session.stream.is_ack_urgent = true;
            // One that is ready is served in this turn anyway.
            if !session.is_ready {
                self.serve(index);
            }
        }
    }

    fn serve(&mut self, index: usize) {
        if self.is_cut_off(index) {
            self.arm_timer(index);
            return self.note_change(index);
        }

        let stream = &mut self.sessions[index].stream;
        if !stream.unsent.is_empty() {
            stream.write_unsent();
        }

        let wants_more = self.sessions[index].iwarp.has_work && self.frame(index);
        self.write(index);
        self.close_if_done(index);

        match self.sessions[index].stream.state {
            state @ (State::Aborted | State::Closed) => {
                self.close_socket(index, state == State::Aborted);
                return self.remove(index);
            }
            State::Open => self.update_interest(index),
            State::Waiting(_) | State::Connecting(_) | State::Failed(_) => {}
        }
        if wants_more && self.sessions[index].stream.is_writable() {
            self.schedule(index);
        }
        if !self.sessions[index].iwarp.is_open() {
            self.update_unattached(index);
        }
        self.arm_timer(index);
        self.note_change(index);
    }

    /// Lets the queue pair fill the outbox. Returns whether it has more that could go at once.
    fn frame(&mut self, index: usize) -> bool {
        self.with_iwarp(index, |iwarp| {
            iwarp.fetch_work();
            iwarp.resume_peers_close();
        });

        let stream = &self.sessions[index].stream;
        let may_send = stream.state == State::Open && stream.is_writable() && !stream.is_closing;
        let budget = may_send.then_some(stream.share);
        self.with_iwarp(index, |iwarp| iwarp.send(budget))
    }

    /// Writes the outbox and any Terminate, or else an acknowledgement that can wait no longer.
    fn write(&mut self, index: usize) {
        let window = self.window();
        let stream = &mut self.sessions[index].stream;
        if !matches!(stream.state, State::Open | State::Aborted) || !stream.is_writable() {
            return;
        }

        let last_bytes = std::mem::take(&mut stream.last_bytes);
        self.outbox.room()[..last_bytes.len()].copy_from_slice(&last_bytes);
        self.outbox.advance(last_bytes.len());

        let len = self.outbox.len();
        let is_ack_due = stream.owes_ack && (stream.is_ack_urgent || stream.is_closing);
        if len == 0 && !is_ack_due {
            if stream.owes_ack {
                self.delayed_acks.push(index);
            }
            return;
        }

        let header = stream.is_weft.then(|| stream.header(len, window));
        stream.write(self.outbox.take(header));
        stream.owes_ack = false;
        stream.is_ack_urgent = false;
        stream.await_tcp_ack(self.now);
        self.counters.writes += 1;
        self.counters.bytes_out += len as u64;
    }

    /// How much each peer may have undelivered.
    fn window(&self) -> u32 {
        if self.iwarp.held.wants_small_windows(false) { SMALL_WINDOW } else { self.cx.settings.rcv_window }
    }

    /// Sends the FIN once all before it has gone, and tells the endpoint when both directions have closed.
    fn close_if_done(&mut self, index: usize) {
        let stream = &mut self.sessions[index].stream;
        let Some(socket) = stream.socket.as_ref().filter(|_| stream.state == State::Open) else { return };

        if stream.is_closing && stream.is_writable() {
            // What the kernel keeps of the connection is then no obstacle to the port's next user.
            let _ = sockopt::set_socket_reuseaddr(socket, true);
            let _ = net::shutdown(socket, Shutdown::Write);
            stream.has_sent_fin = true;
        }
        if stream.has_sent_fin && stream.is_closed_by_peer {
            stream.state = State::Closed;
            self.with_iwarp(index, |iwarp| iwarp.step(Input::Closed));
        }
    }

    /// Has the poller watch for what an open stream waits for.
    fn update_interest(&mut self, index: usize) {
        // A weft peer keeps to the window. Any other is held back by TCP's, once its socket is no longer read.
        let window = self.window() as usize;
        let stream = &mut self.sessions[index].stream;
        let most_held = if stream.is_weft { 2 * self.cx.settings.rcv_window as usize + LARGEST_SHARE } else { window };

        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, !stream.is_closed_by_peer && stream.held_bytes < most_held);
        interest.set(EventFlags::OUT, !stream.unsent.is_empty());
        // A reset behind the peer's FIN would otherwise be reported again and again.
        interest.set(EventFlags::ET, stream.is_closed_by_peer);

        if let Some(socket) = stream.socket.as_ref().filter(|_| interest != stream.interest) {
            self.poller.modify(socket, Token::Session(index), interest);
            stream.interest = interest;
        }
    }
}
