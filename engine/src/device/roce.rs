//! Queue pairs, addresses and multicast groups on RoCE. A queue pair lives in one engine, which its number names.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use weft_link::steering::engine_for_qpn;
use weft_verbs::AddressVector;
use weft_wire::roce::{Version, largest_path_mtu};

use super::state::Device;
use crate::carrier::{GroupUse, RoceCarrier};
use crate::{Change, Error, Qp, Result};

impl Device {
    /// The largest payload that a packet can have on the link, in bytes. This does not start the link.
    pub fn path_mtu(&self) -> u16 {
        let running = self.network().map(|network| network.mtu);
        largest_path_mtu(running.unwrap_or_else(|| self.carrier_kind.mtu(&self.settings)))
    }

    /// Refuses an address vector that leads nowhere. This does not start the link, or ask for the next hop.
    pub fn check_address(&self, address: &AddressVector) -> Result<()> {
        let version = self.transport().kind.roce_version().ok_or(Error(libc::EOPNOTSUPP))?;
        let source = self.addresses()?.get(usize::from(address.source_index)).map(|net| net.addr());
        let source = source.ok_or_else(|| Error::invalid("no such GID"))?;
        let destination = address.destination.to_canonical();

        let is_group = destination.is_multicast();
        if source.is_ipv4() != destination.is_ipv4() && !(is_group && version == Version::V1) {
            tracing::error!(
                "{destination} cannot be reached from GID {}, which is {source}; choose another",
                address.source_index
            );
            return Err(Error(libc::EINVAL));
        }
        if is_group { Ok(()) } else { self.find_route(Some(source), destination).map(drop) }
    }

    /// The PSNs and other figures of a queue pair on RoCE.
    pub fn qp_statistics(&self, qp: &Qp) -> Result<weft_roce::Statistics> {
        self.with_engine_of(qp, |engine| engine.statistics(qp.qpn()))?
    }

    /// Has a UD queue pair get a copy of each datagram for a multicast group. This does not tell the network.
    pub fn attach_multicast(&self, qp: &Qp, group: Ipv6Addr) -> Result<()> {
        let group = group.to_canonical();
        let is_new = self.with_engine_of(qp, |engine| engine.attach(qp.qpn(), group))??;
        if !is_new {
            return Ok(());
        }

        let counted = self.with_roce(0, |engine| engine.add_group_use(group, GroupUse::Attachment))?;
        if counted.is_err() {
            self.with_engine_of(qp, |engine| engine.detach(qp.qpn(), group))??;
        }
        counted
    }

    /// Undoes [`Self::attach_multicast`].
    pub fn detach_multicast(&self, qp: &Qp, group: Ipv6Addr) -> Result<()> {
        let group = group.to_canonical();
        self.with_engine_of(qp, |engine| engine.detach(qp.qpn(), group))??;
        self.with_roce(0, |engine| engine.remove_group_use(group, GroupUse::Attachment))?
    }

    /// Asks the network for a multicast group's datagrams, with IGMP or MLD. Joins are counted. This starts the link.
    pub fn join_group(self: &Arc<Self>, group: IpAddr) -> Result<()> {
        self.start(&mut self.control())?;
        self.with_roce(0, |engine| engine.add_group_use(group.to_canonical(), GroupUse::Join))?
    }

    /// Undoes one [`Self::join_group`]. Fails with `EADDRNOTAVAIL` for a group that is not joined.
    pub fn leave_group(&self, group: IpAddr) -> Result<()> {
        self.network().ok_or(Error(libc::EADDRNOTAVAIL))?;
        self.with_roce(0, |engine| engine.remove_group_use(group.to_canonical(), GroupUse::Join))?
    }

    pub(super) fn add_roce_qp(&self, qp: &Arc<Qp>) -> Result<()> {
        let meter = self.cores()[self.engine_of(qp)].lock().carrier().and_then(|carrier| carrier.cx().meter.clone());
        qp.lock().with_queues(|queues| queues.meter = meter);
        self.with_engine_of(qp, |engine| engine.add_qp(qp.clone()))
    }

    /// Takes a queue pair from its engine, if that still has it, and resets it.
    pub(super) fn remove_roce_qp(&self, qp: &Qp) {
        let groups = self.with_engine_of(qp, |engine| engine.remove_qp(qp.qpn())).unwrap_or_default();
        qp.lock().with_queues(|queues| queues.reset());

        // Closing a context destroys its queue pairs, attached or not.
        for group in groups {
            let _ = self.with_roce(0, |engine| engine.remove_group_use(group, GroupUse::Attachment));
        }
    }

    pub(super) fn modify_roce_qp(&self, qp: &Qp, change: &Change) -> Result<()> {
        if let Some(address) = &change.roce.address {
            self.check_address(address)?;
        }
        self.with_engine_of(qp, |engine| engine.modify_qp(qp.qpn(), change))?
    }

    pub(super) fn fail_roce_qp(&self, qp: &Qp) {
        let _ = self.with_engine_of(qp, |engine| engine.fail_qp(qp.qpn()));
    }

    fn with_engine_of<R>(&self, qp: &Qp, call: impl FnOnce(&mut dyn RoceCarrier) -> R) -> Result<R> {
        self.with_roce(self.engine_of(qp), call)
    }

    fn engine_of(&self, qp: &Qp) -> usize {
        engine_for_qpn(qp.qpn().0, self.cores().len())
    }
}
