//! What the device says of itself: limits, the port, GIDs and the clock.

use std::net::{IpAddr, Ipv6Addr};

use weft_engine::MAX_QPS;
use weft_engine::settings::LinkSpec;
use weft_rdmap::limits;
use weft_verbs_abi::*;

use super::{Context, device};
use crate::boundary::fill;
use crate::handle::Ref;
use crate::process::MAX_OBJECTS;
use crate::{Error, Result, require};

pub const PORT: u8 = 1;
const DEFAULT_PKEY: u16 = 0xffff;

pub fn device(context: Ref<Context>, out: &mut ibv_device_attr) -> Result<()> {
    let (guid, read_depth) = (device::guid(device::ours())?, context.device().settings().read_depth.into());
    *out = ibv_device_attr {
        fw_ver: device::text(env!("CARGO_PKG_VERSION").as_bytes()),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: isize::MAX as u64,
        page_size_cap: !0xfff,
        // A locally administered identifier, which is no vendor's.
        vendor_id: 0x02_7766,
        // "wf". perftest picks features by this number, and has no such part in its table.
        vendor_part_id: 0x7766,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_SRQ_RESIZE
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_MGT_EXTENSIONS
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_qp: MAX_QPS as c_int,
        max_qp_wr: limits::QUEUE_DEPTH as c_int,
        max_sge: limits::SGES as c_int,
        max_sge_rd: limits::SGES as c_int,
        max_cq: MAX_OBJECTS as c_int,
        max_cqe: limits::COMPLETIONS as c_int,
        max_mr: limits::REGIONS as c_int,
        max_mw: limits::WINDOWS as c_int,
        max_pd: MAX_OBJECTS as c_int,
        max_qp_rd_atom: read_depth,
        max_qp_init_rd_atom: read_depth,
        max_res_rd_atom: read_depth * MAX_QPS as c_int,
        atomic_cap: IBV_ATOMIC_GLOB,
        max_srq: MAX_OBJECTS as c_int,
        max_srq_wr: limits::QUEUE_DEPTH as c_int,
        max_srq_sge: limits::SGES as c_int,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    };
    Ok(())
}

pub fn device_ex(context: Ref<Context>, input: Option<&u32>, out: *mut ibv_device_attr_ex, size: usize) -> Result<()> {
    require(input.is_none_or(|&mask| mask == 0), "an unknown comp_mask")?;
    // The clock counts nanoseconds, and its rate is in kHz.
    let (completion_timestamp_mask, hca_core_clock) = (u64::MAX, 1_000_000);
    let mut all =
        ibv_device_attr_ex { completion_timestamp_mask, hca_core_clock, phys_port_cnt_ex: 1, ..Default::default() };
    device(context, &mut all.orig_attr)?;
    all.device_cap_flags_ex = all.orig_attr.device_cap_flags.into();
    // SAFETY: the caller states the size of its structure.
    unsafe { fill(out, size, &all) }
}

pub fn check_port(port: impl Into<u32>) -> Result<()> {
    require(port.into() == PORT.into(), "the only port is 1")
}

/// For programs that were built before the structure grew.
pub fn port(context: Ref<Context>, port: u8, out: *mut ibv_port_attr) -> Result<()> {
    port_ex(context, port, out, std::mem::offset_of!(ibv_port_attr, port_cap_flags2))
}

pub fn port_ex(context: Ref<Context>, port: u8, out: *mut ibv_port_attr, size: usize) -> Result<()> {
    const LINK_UP: u8 = 5;
    const DISABLED: u8 = 3;
    check_port(port)?;
    let device = context.device();
    let (state, phys_state) = if device.is_port_up() { (IBV_PORT_ACTIVE, LINK_UP) } else { (IBV_PORT_DOWN, DISABLED) };
    let attributes = ibv_port_attr {
        state,
        phys_state,
        max_mtu: IBV_MTU_4096,
        active_mtu: active_mtu(device.settings()),
        // Programs expect a table with room to spare, as RoCE's has.
        gid_tbl_len: device.addresses()?.len() as c_int + 1,
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: limits::MESSAGE,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        // One lane of 25 Gbit/s. It is nominal: the link may not have started.
        active_width: 1,
        active_speed: 32,
        link_layer: IBV_LINK_LAYER_ETHERNET,
        ..Default::default()
    };
    // SAFETY: the caller states the size of its structure.
    unsafe { fill(out, size, &attributes) }
}

/// The largest of InfiniBand's sizes that fits. Nothing depends on it.
pub fn active_mtu(settings: &weft_engine::Settings) -> u32 {
    if settings.link == LinkSpec::Local { IBV_MTU_4096 } else { (settings.mtu.ilog2() - 7).min(IBV_MTU_4096) }
}

pub fn to_gid(address: IpAddr) -> ibv_gid {
    let address = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    ibv_gid { raw: address.octets() }
}

pub fn from_gid(gid: ibv_gid) -> IpAddr {
    Ipv6Addr::from(gid.raw).to_canonical()
}

pub fn address(context: Ref<Context>, index: usize) -> Result<IpAddr> {
    context.device().addresses()?.get(index).map(|net| net.addr()).ok_or_else(|| Error::invalid("no such GID"))
}

fn entry(context: Ref<Context>, port_num: u32, gid_index: u32) -> Result<ibv_gid_entry> {
    check_port(port_num)?;
    let is_spare = gid_index as usize == context.device().addresses()?.len();
    let gid = if is_spare { ibv_gid::default() } else { to_gid(address(context, gid_index as usize)?) };
    Ok(ibv_gid_entry { gid, gid_index, port_num, gid_type: IBV_GID_TYPE_IB, ndev_ifindex: 0 })
}

pub fn gid(context: Ref<Context>, port: u8, index: c_int, out: &mut ibv_gid) -> Result<()> {
    entry(context, port.into(), index as u32).map(|entry| *out = entry.gid)
}

pub fn gid_type(context: Ref<Context>, port: u8, index: u32, out: &mut u32) -> Result<()> {
    entry(context, port.into(), index).map(|entry| *out = entry.gid_type)
}

pub fn gid_entry(
    context: Ref<Context>,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> Result<()> {
    require(flags == 0, "unknown flags")?;
    let entry = Some(entry(context, port, index)?).filter(|entry| entry.gid.raw != [0; 16]);
    // SAFETY: the caller states the size of its structure.
    unsafe { fill(out, size, &entry.ok_or(Error(libc::ENODATA))?) }
}

pub fn gid_table(
    context: Ref<Context>,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> Result<usize> {
    let count = context.device().addresses()?.len();
    require(count <= room, "too little room for the GIDs")?;
    for index in 0..count {
        gid_entry(context, PORT.into(), index as u32, out.wrapping_byte_add(index * size), flags, size)?;
    }
    Ok(count)
}

pub fn pkey(_: Ref<Context>, port: u8, index: c_int, out: &mut u16) -> Result<()> {
    check_port(port)?;
    require(index == 0, "the only partition key is the first")?;
    *out = DEFAULT_PKEY;
    Ok(())
}

pub fn pkey_index(_: Ref<Context>, port: u8, pkey: u16) -> Result<c_int> {
    check_port(port)?;
    if pkey == DEFAULT_PKEY { Ok(0) } else { Err(Error(libc::ENOENT)) }
}

pub fn clock(context: Ref<Context>, values: &mut ibv_values_ex) -> Result<()> {
    require(values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0, "an unknown comp_mask")?;
    // As hardware gives it: the count of cycles, all in one member.
    values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: context.device().now().0 as _ };
    Ok(())
}
