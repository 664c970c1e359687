//! Joins the device to the [`Connector`], which connects queue pairs that do without rdma_cm.
//!
//! This file turns what happens in the device into the connector's inputs, and `actions` carries out its answers.

mod actions;

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr};

use weft_cm::by_qpn::{Config, Connector, Header, Input, Request, Target};
use weft_cm::{Event, Policy};
use weft_verbs::Qpn;
use weft_wire::mpa::Rtr;

use super::qp_table::{self, QPS_PER_SLOT};
use super::state::{Control, Device};
use crate::deferred::Work;
use crate::{CmEvent, ConnectionId, Result};

/// Covers every address of either family.
pub(super) const ANYWHERE: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

impl Device {
    /// Opens the process's listeners for connect requests, unless they are open.
    pub(super) fn listen_for_peers(&self, control: &mut Control) -> Result<()> {
        let mut bindings = std::mem::take(&mut control.qps.bindings);
        let result = bindings.iter_mut().try_for_each(|binding| {
            let observer = self.relay(Work::Request);
            self.listen_with(control, binding, 2 * QPS_PER_SLOT, self.by_qpn_policy(), None, observer)
        });
        control.qps.bindings = bindings;
        result
    }

    /// Tells the connector of a queue pair's peer and of its waiting work. It is harmless to call at any time.
    pub(super) fn update_connector(&self, control: &mut Control, qpn: Qpn) {
        let Some(qp) = self.qps.get(qpn) else { return };
        let inner = qp.lock();
        let peer = inner.ready_peer();
        let work = inner.waiting_work();
        drop(inner);

        let Some(peer) = peer else { return self.run_connector(control, Input::Stopped(qpn)) };
        let target = Target { peer, port: qp_table::port_of(peer.qpn), is_on_this_host: self.owns(peer.address) };
        self.run_connector(control, Input::Ready(qpn, target));

        if let Some(work) = work {
            self.run_connector(control, Input::WorkWaits(qpn, work));
        }
    }

    /// A request has come to the process's listener.
    pub(super) fn handle_request(&self, control: &mut Control, request: CmEvent) {
        let CmEvent { connection, remote, event, .. } = request;
        let Event::Request(theirs) = event else { return };
        let Some(header) = Header::parse(&theirs.private_data) else { return self.release(connection) };

        // The connector must not spend the connect request on a queue pair that has failed meanwhile.
        self.update_connector(control, header.to);

        let request = Request {
            connection,
            header,
            address: remote.ip(),
            is_from_this_host: self.owns(remote.ip()),
            qp_exists: self.qps.get(header.to).is_some(),
        };
        self.run_connector(control, Input::Request(request));
    }

    /// A queue pair's connection has come about, failed or ended.
    pub(super) fn handle_connection_event(&self, control: &mut Control, qpn: Qpn, report: CmEvent) {
        let CmEvent { connection, event, .. } = report;
        let Some(qp) = self.qps.get(qpn) else { return };

        let mut inner = qp.lock();
        if let Event::Established(theirs) = &event
            && inner.connection() == Some(connection)
            && let Some(header) = Header::parse(&theirs.private_data)
        {
            inner.retries.rnr_timer = header.min_rnr_timer;
        }
        let is_ready = inner.ready_peer().is_some();
        let carried = inner.carried();
        drop(inner);

        if is_ready {
            self.run_connector(control, Input::Connection { qpn, connection, event, carried });
        }
        self.update_connector(control, qpn);
    }

    /// A probe has ended.
    pub(super) fn handle_probe_result(&self, control: &mut Control, report: CmEvent) {
        self.run_connector(control, Input::Probed(report.remote, report.connection, report.event));
    }

    /// Runs the connector's timers.
    pub(super) fn run_connector_timers(&self, control: &mut Control) {
        if control.connector.is_some() {
            self.run_connector(control, Input::Timeout);
        }
    }

    fn by_qpn_policy(&self) -> Policy {
        Policy { revision: 2, is_by_qpn: true, peer_to_peer: true, rtr: Rtr::WRITE, ..self.policy() }
    }

    fn connector<'a>(&self, control: &'a mut Control) -> &'a mut Connector<ConnectionId> {
        control.connector.get_or_insert_with(|| {
            let connect_timeout = self.settings.connect_timeout;
            Connector::new(Config { connect_timeout, finds_stopped_peers: self.has_host_addresses() })
        })
    }

    /// Gives the connector an input, and carries out all that follows from it.
    pub(super) fn run_connector(&self, control: &mut Control, input: Input<ConnectionId>) {
        let mut actions = VecDeque::from(self.connector(control).handle(input, self.now()));
        while let Some(action) = actions.pop_front() {
            if let Some(result) = self.carry_out(control, action) {
                actions.extend(self.connector(control).handle(result, self.now()));
            }
        }

        let deadline = self.connector(control).deadline();
        if deadline < self.deferred.due() {
            self.deferred.schedule(deadline);
            // A sleeping thread does not know of the new deadline.
            if let Some(core) = self.cores().first() {
                core.wake();
            }
        }
    }
}
