//! Attaching UD queue pairs to multicast groups. On Ethernet a group's LID means nothing.

use std::net::Ipv6Addr;

use weft_verbs_abi::*;

use super::Qp;
use crate::boundary::present;
use crate::handle::Ref;
use crate::verbs::address::require_datagrams;
use crate::{Error, Result, allocator, lock, require};

/// `ibv_attach_mcast`. Attaching twice changes nothing.
pub fn attach(qp: Ref<Qp>, gid: Option<&ibv_gid>, _lid: u16) -> Result<()> {
    require_datagrams(qp.device())?;
    let group = Ipv6Addr::from(present(gid)?.raw);
    allocator::ensure_reserve()?;

    let mut attachments = lock(&qp.domain.context.attachments);
    if !attachments.contains(&(qp.number(), group)) {
        qp.device().attach_multicast(&qp.engine, group)?;
        attachments.insert((qp.number(), group));
    }
    Ok(())
}

/// `ibv_detach_mcast`.
pub fn detach(qp: Ref<Qp>, gid: Option<&ibv_gid>, _lid: u16) -> Result<()> {
    require_datagrams(qp.device())?;
    let group = Ipv6Addr::from(present(gid)?.raw);

    let mut attachments = lock(&qp.domain.context.attachments);
    require(attachments.remove(&(qp.number(), group)), "the queue pair is not attached to that group")?;

    // A device that has failed or been closed has dropped the attachment, and the queue pair must still be destroyed.
    if let Err(Error(errno)) = qp.device().detach_multicast(&qp.engine, group) {
        tracing::debug!("the attachment to {group} had gone already (errno {errno})");
    }
    Ok(())
}

/// Whether it is attached to any group.
pub(super) fn is_attached(qp: Ref<Qp>) -> bool {
    let attachments = lock(&qp.domain.context.attachments);
    let first = attachments.range((qp.number(), Ipv6Addr::UNSPECIFIED)..).next();
    first.is_some_and(|&(qpn, _)| qpn == qp.number())
}
