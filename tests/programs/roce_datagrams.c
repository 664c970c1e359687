/* UD queue pairs, address handles and multicast. */
#include "roce.h"

#include <netinet/ip.h>

enum { MULTICAST_QPN = 0xffffff };

static struct ibv_context *context;
static struct end a, b;
/* From `a` to this host. */
static struct ibv_ah *home;

static struct end datagram_end(void)
{
	struct end end = typed_end(context, IBV_QPT_UD);
	make_ready(end.qp);
	return end;
}

static void set_up(void)
{
	context = open_weft();
	a = datagram_end();
	b = datagram_end();
	home = handle_for(&a, own_path(context));
}

static void send_to_b(uint32_t qkey, size_t len)
{
	post_datagram(&a, home, b.qp->qp_num, qkey, len);
	CHECK(complete(&a, IBV_WC_SUCCESS).wc_flags == 0);
}

static bool is_ipv4(union ibv_gid gid)
{
	return IN6_IS_ADDR_V4MAPPED((struct in6_addr *)gid.raw);
}

static bool is_version_2(void)
{
	struct ibv_gid_entry entry;
	CHECK(!ibv_query_gid_ex(context, 1, 0, &entry, 0));
	return entry.gid_type == IBV_GID_TYPE_ROCE_V2;
}

CASE(sizes)
{
	set_up();
	/* As on mlx5, the service level tells an IPv4 header from the others. */
	int level = is_version_2() && is_ipv4(own_path(context).grh.dgid) ? 2 : 0;
	size_t path_mtu = 128 << active_mtu(context);
	for (size_t len = 0; len <= path_mtu; len++) {
		fill(a.memory, len, len);
		post_receive(&b, 0, HEADER + len);
		send_to_b(QKEY, len);
		struct ibv_wc got = complete(&b, IBV_WC_SUCCESS);
		CHECK(got.opcode == IBV_WC_RECV && got.wc_flags == IBV_WC_GRH && got.byte_len == HEADER + len);
		CHECK(got.qp_num == b.qp->qp_num && got.src_qp == a.qp->qp_num && holds(b.memory + HEADER, len, len));
		CHECK(got.sl == level);
	}

	/* One that does not fit is dropped, and the next gets its receive. */
	post_receive(&b, 0, HEADER + 10);
	send_to_b(QKEY, 11);
	send_to_b(QKEY, 10);
	CHECK(complete(&b, IBV_WC_SUCCESS).byte_len == HEADER + 10);

	/* One that finds no receive does not wait. */
	send_to_b(QKEY, 10);
	settle();
	post_receive(&b, 0, SIZE);
	CHECK(is_quiet(&b));

	post_datagram(&a, home, b.qp->qp_num, QKEY, path_mtu + 1);
	complete(&a, IBV_WC_LOC_LEN_ERR);
	CHECK(is_quiet(&b) && query(a.qp).qp_state == IBV_QPS_SQE);
}

CASE(keys)
{
	set_up();
	post_receive(&b, 0, SIZE);
	send_to_b(QKEY + 1, 1);
	CHECK(is_quiet(&b));

	/* The top bit stands for the sender's own key. */
	send_to_b(1u << 31, 2);
	CHECK(complete(&b, IBV_WC_SUCCESS).byte_len == HEADER + 2);

	CHECK(!ibv_modify_qp(b.qp, &(struct ibv_qp_attr){.qkey = QKEY + 1}, IBV_QP_QKEY));
	post_receive(&b, 0, SIZE);
	send_to_b(QKEY, 3);
	send_to_b(1u << 31, 4);
	send_to_b(QKEY + 1, 5);
	CHECK(complete(&b, IBV_WC_SUCCESS).byte_len == HEADER + 5);
}

static void check_ipv4_header(const uint8_t *bytes, const struct ibv_global_route *route)
{
	struct iphdr header;
	memcpy(&header, bytes + 20, sizeof(header));
	CHECK(!memcmp(bytes, (uint8_t[20]){0}, 20) && header.version == 4 && header.ihl == 5);
	CHECK(header.protocol == IPPROTO_UDP && header.tos == route->traffic_class);
	CHECK(!memcmp(&header.saddr, route->dgid.raw + 12, 4) && header.daddr == header.saddr);

	uint32_t sum = 0;
	for (size_t at = 20; at < HEADER; at += 2)
		sum += bytes[at] << 8 | bytes[at + 1];
	CHECK(sum % 0xffff == 0);
}

static void check_grh(const struct ibv_grh *header, const struct ibv_global_route *route)
{
	CHECK(ntohl(header->version_tclass_flow) == (6u << 28 | route->traffic_class << 20 | route->flow_label));
	CHECK(header->next_hdr == (is_version_2() ? IPPROTO_UDP : 0x1b));
	CHECK(!memcmp(&header->sgid, &route->dgid, 16) && !memcmp(&header->dgid, &route->dgid, 16));
}

/* For a device with two addresses. Each answers what was sent to it. */
CASE(header)
{
	set_up();
	for (int index = 0; index < 2; index++) {
		struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = index, .traffic_class = 0x68, .flow_label = 0x54321}};
		CHECK(!ibv_query_gid(context, 1, index, &path.grh.dgid));
		bool has_grh = !is_version_2() || !is_ipv4(path.grh.dgid);

		memset(b.memory, 0xee, HEADER);
		post_receive(&b, 0, SIZE);
		post_datagram(&a, handle_for(&a, path), b.qp->qp_num, QKEY, 5);
		complete(&a, IBV_WC_SUCCESS);
		struct ibv_wc got = complete(&b, IBV_WC_SUCCESS);
		struct ibv_grh *header = (struct ibv_grh *)b.memory;
		if (has_grh)
			check_grh(header, &path.grh);
		else
			check_ipv4_header(b.memory, &path.grh);

		struct ibv_ah_attr back;
		CHECK(!ibv_init_ah_from_wc(context, 1, &got, header, &back) && back.is_global && back.port_num == 1);
		CHECK(back.grh.sgid_index == index && !memcmp(&back.grh.dgid, &path.grh.dgid, 16));
		CHECK(back.grh.traffic_class == 0x68 && back.grh.flow_label == (has_grh ? 0x54321 : 0));

		struct ibv_ah *reply = ibv_create_ah_from_wc(b.pd, &got, header, 1);
		CHECK(reply);
		post_receive(&a, 0, SIZE);
		post_datagram(&b, reply, got.src_qp, QKEY, 0);
		complete(&b, IBV_WC_SUCCESS);
		CHECK(complete(&a, IBV_WC_SUCCESS).src_qp == b.qp->qp_num);

		memset(header, 0, HEADER);
		REFUSED(ibv_create_ah_from_wc(b.pd, &got, header, 1), EPROTONOSUPPORT);
	}
}

CASE(handles)
{
	context = open_weft();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_ah_attr path = own_path(context);
	struct ibv_port_attr port;
	CHECK(!ibv_query_port(context, 1, &port) && port.flags & IBV_QPF_GRH_REQUIRED);
	REFUSED(ibv_create_ah(pd, &(struct ibv_ah_attr){.port_num = 1, .dlid = 1}), EINVAL);
	REFUSED(ibv_create_ah(pd, &(struct ibv_ah_attr){.grh = path.grh, .is_global = 1, .port_num = 2}), EINVAL);

	struct ibv_device_attr most;
	CHECK(!ibv_query_device(context, &most) && most.max_ah > 0);
	struct ibv_ah **made = calloc(most.max_ah, sizeof(*made));
	for (int i = 0; i < most.max_ah; i++)
		CHECK((made[i] = ibv_create_ah(pd, &path)) && made[i]->pd == pd && made[i]->context == context);
	REFUSED(ibv_create_ah(pd, &path), ENOMEM);
	CHECK(ibv_dealloc_pd(pd) == EBUSY);
	for (int i = 0; i < most.max_ah; i++)
		CHECK(!ibv_destroy_ah(made[i]));
	CHECK(!ibv_dealloc_pd(pd));

	/* A datagram that waits in the queue does not need its handle any more. */
	set_up();
	post_receive(&b, 0, SIZE);
	move(a.qp, IBV_QPS_SQD);
	post_datagram(&a, home, b.qp->qp_num, QKEY, 1);
	CHECK(!ibv_destroy_ah(home));
	move(a.qp, IBV_QPS_RTS);
	complete(&b, IBV_WC_SUCCESS);
}

CASE(bad_requests)
{
	set_up();
	post_receive(&b, 0, SIZE);

	/* A list is posted up to its first bad request. */
	struct ibv_sge text = {(uintptr_t)"inline", 7, 0};
	struct ibv_send_wr list[] = {
		{1, &list[1], &text, 1, IBV_WR_SEND_WITH_IMM, IBV_SEND_INLINE, {77}, .wr.ud = {home, b.qp->qp_num, QKEY}},
		{2, NULL, .opcode = IBV_WR_SEND},
	}, *bad;
	CHECK(ibv_post_send(a.qp, list, &bad) == EINVAL && bad == &list[1]);
	struct ibv_wc got = complete(&b, IBV_WC_SUCCESS);
	CHECK(got.wc_flags == (IBV_WC_GRH | IBV_WC_WITH_IMM) && got.imm_data == 77 && !strcmp((char *)b.memory + HEADER, "inline"));

	list[1].wr.ud = list[0].wr.ud;
	for (list[1].opcode = IBV_WR_RDMA_WRITE; list[1].opcode <= IBV_WR_TSO; list[1].opcode++)
		if (list[1].opcode != IBV_WR_SEND && list[1].opcode != IBV_WR_SEND_WITH_IMM)
			CHECK(ibv_post_send(a.qp, &list[1], &bad) == EINVAL);
	CHECK(is_quiet(&a) && query(a.qp).qp_state == IBV_QPS_RTS);
}

CASE(memory_that_has_gone)
{
	set_up();
	post_receive(&b, 0, SIZE);
	CHECK(!mprotect(b.memory, SIZE, PROT_NONE));
	fill(a.memory, 1000, 1);
	send_to_b(QKEY, 1000);
	complete(&b, IBV_WC_SUCCESS);
	CHECK(!mprotect(b.memory, SIZE, PROT_READ) && holds(b.memory + HEADER, 1000, 1));

	post_receive(&b, 0, SIZE);
	make_hole(b.memory, 4096);
	send_to_b(QKEY, 1000);
	complete(&b, IBV_WC_LOC_PROT_ERR);
	CHECK(query(b.qp).qp_state == IBV_QPS_ERR);

	make_hole(a.memory, 4096);
	post_datagram(&a, home, b.qp->qp_num, QKEY, 1000);
	complete(&a, IBV_WC_LOC_PROT_ERR);
	CHECK(query(a.qp).qp_state == IBV_QPS_SQE);
}

CASE(extended_interfaces)
{
	set_up();
	struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 4, .wc_flags = IBV_WC_STANDARD_FLAGS});
	CHECK(cq);
	struct ibv_qp_init_attr_ex wanted = {
		.send_cq = a.cq, .recv_cq = ibv_cq_ex_to_cq(cq), .qp_type = IBV_QPT_UD, .cap = {4, 4, 1, 1, 8}, .pd = a.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
	REFUSED(ibv_create_qp_ex(context, &wanted), EOPNOTSUPP);
	wanted.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
	CHECK(a.qp = ibv_create_qp_ex(context, &wanted));
	make_ready(a.qp);
	struct ibv_qp_ex *builder = ibv_qp_to_qp_ex(a.qp);

	ibv_wr_start(builder);
	ibv_wr_send(builder);
	CHECK(ibv_wr_complete(builder) == EINVAL);

	/* The address may come before the data, or after it. */
	post_receive(&a, 0, 100);
	post_receive(&a, 100, 100);
	ibv_wr_start(builder);
	ibv_wr_send(builder);
	ibv_wr_set_ud_addr(builder, home, a.qp->qp_num, QKEY);
	ibv_wr_set_inline_data(builder, "one", 4);
	ibv_wr_send_imm(builder, 77);
	ibv_wr_set_inline_data(builder, "two", 4);
	ibv_wr_set_ud_addr(builder, home, a.qp->qp_num, QKEY);
	CHECK(!ibv_wr_complete(builder));

	for (int i = 0; i < 2; i++) {
		while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
			;
		CHECK(cq->status == IBV_WC_SUCCESS && ibv_wc_read_src_qp(cq) == a.qp->qp_num && ibv_wc_read_byte_len(cq) == HEADER + 4);
		CHECK(ibv_wc_read_wc_flags(cq) == (i ? IBV_WC_GRH | IBV_WC_WITH_IMM : IBV_WC_GRH));
		CHECK(!strcmp((char *)a.memory + 100 * i + HEADER, i ? "two" : "one"));
		ibv_end_poll(cq);
	}

	/* A connected queue pair takes no address. */
	wanted.qp_type = IBV_QPT_RC;
	CHECK(a.qp = ibv_create_qp_ex(context, &wanted));
	join(&a, &a, 7);
	builder = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(builder);
	ibv_wr_send(builder);
	ibv_wr_set_ud_addr(builder, home, a.qp->qp_num, QKEY);
	CHECK(ibv_wr_complete(builder) == EOPNOTSUPP);
}

CASE(shared_receive_queue)
{
	set_up();
	struct ibv_srq *srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {2, 1, 0}});
	struct ibv_qp_init_attr wanted = {.send_cq = b.cq, .recv_cq = b.cq, .srq = srq, .qp_type = IBV_QPT_UD, .cap.max_send_wr = 1};
	for (int i = 0; i < 2; i++) {
		struct ibv_sge sge = piece(&b, 0, 100);
		struct ibv_recv_wr request = {.wr_id = i, .sg_list = &sge, .num_sge = 1}, *bad;
		CHECK(!ibv_post_srq_recv(srq, &request, &bad));
	}

	for (uint64_t i = 0; i < 2; i++) {
		CHECK(b.qp = ibv_create_qp(b.pd, &wanted));
		make_ready(b.qp);
		send_to_b(QKEY, 10);
		struct ibv_wc got = complete(&b, IBV_WC_SUCCESS);
		CHECK(got.wr_id == i && got.qp_num == b.qp->qp_num && got.src_qp == a.qp->qp_num);
	}
	move(b.qp, IBV_QPS_ERR);
	await_qp_event(b.qp, IBV_EVENT_QP_LAST_WQE_REACHED);
}

/* The path to a group of the kind that the device's first GID can reach. */
static struct ibv_ah_attr group_path(uint16_t number)
{
	struct ibv_ah_attr path = own_path(context);
	const char *first = !is_ipv4(path.grh.dgid) ? "ff0e::" : is_version_2() ? "::ffff:239.1.0.0" : "ff0e::ffff:239.1.0.0";
	CHECK(inet_pton(AF_INET6, first, path.grh.dgid.raw) == 1);
	path.grh.dgid.raw[14] = number >> 8;
	path.grh.dgid.raw[15] = number;
	return path;
}

static void send_to_group(struct ibv_ah_attr group, size_t len)
{
	fill(a.memory, len, len);
	post_datagram(&a, handle_for(&a, group), MULTICAST_QPN, QKEY, len);
	complete(&a, IBV_WC_SUCCESS);
}

static void await_copy(struct end *member, size_t len)
{
	struct ibv_wc got = complete(member, IBV_WC_SUCCESS);
	CHECK(got.byte_len == HEADER + len && got.src_qp == a.qp->qp_num && holds(member->memory + HEADER, len, len));
	CHECK(ibv_init_ah_from_wc(context, 1, &got, (struct ibv_grh *)member->memory, &(struct ibv_ah_attr){0}) == -1);
	post_receive(member, 0, SIZE);
	CHECK(is_quiet(member));
}

CASE(multicast)
{
	set_up();
	struct end c = datagram_end();
	struct ibv_ah_attr both = group_path(1), only_c = group_path(2);
	post_receive(&b, 0, SIZE);
	post_receive(&c, 0, SIZE);

	/* Attaching twice gives one copy, and takes one detaching. */
	CHECK(!ibv_attach_mcast(b.qp, &both.grh.dgid, 0) && !ibv_attach_mcast(b.qp, &both.grh.dgid, 0));
	CHECK(!ibv_attach_mcast(c.qp, &both.grh.dgid, 0) && !ibv_attach_mcast(c.qp, &only_c.grh.dgid, 0));
	send_to_group(both, 100);
	await_copy(&b, 100);
	await_copy(&c, 100);
	send_to_group(only_c, 200);
	await_copy(&c, 200);
	CHECK(is_quiet(&b));

	CHECK(ibv_destroy_qp(b.qp) == EBUSY && ibv_detach_mcast(b.qp, &only_c.grh.dgid, 0) == EINVAL);
	CHECK(!ibv_detach_mcast(b.qp, &both.grh.dgid, 0) && ibv_detach_mcast(b.qp, &both.grh.dgid, 0) == EINVAL);
	send_to_group(both, 300);
	await_copy(&c, 300);
	CHECK(is_quiet(&b));

	struct ibv_ah_attr unicast = own_path(context);
	CHECK(ibv_attach_mcast(b.qp, &unicast.grh.dgid, 0) == EINVAL && !ibv_destroy_qp(b.qp));
	CHECK(ibv_attach_mcast(typed_end(context, IBV_QPT_RC).qp, &both.grh.dgid, 0) == EINVAL);
}

CASE(multicast_limit)
{
	set_up();
	struct ibv_device_attr most;
	CHECK(!ibv_query_device(context, &most) && most.max_mcast_grp == most.max_total_mcast_qp_attach && most.max_mcast_grp > 0);
	struct ibv_ah_attr group;
	for (int number = 0; number < most.max_mcast_grp; number++) {
		group = group_path(number);
		CHECK(!ibv_attach_mcast(a.qp, &group.grh.dgid, 0));
	}
	CHECK(ibv_attach_mcast(b.qp, &group.grh.dgid, 0) == ENOMEM);
	CHECK(!ibv_detach_mcast(a.qp, &group.grh.dgid, 0) && !ibv_attach_mcast(b.qp, &group.grh.dgid, 0));
}

CASE(forked_child)
{
	set_up();
	struct ibv_ah_attr group = group_path(1);
	CHECK(!ibv_attach_mcast(b.qp, &group.grh.dgid, 0));
	post_receive(&b, 0, SIZE);

	pid_t child = fork();
	if (!child) {
		struct ibv_send_wr request = {.opcode = IBV_WR_SEND, .wr.ud = {home, b.qp->qp_num, QKEY}}, *bad;
		CHECK(ibv_post_send(a.qp, &request, &bad) == EACCES && ibv_destroy_ah(home) == EACCES);
		CHECK(ibv_detach_mcast(b.qp, &group.grh.dgid, 0) == EACCES);
		REFUSED(ibv_create_ah(a.pd, &group), EACCES);
		exit(0);
	}

	int status;
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	send_to_group(group, 100);
	await_copy(&b, 100);
}

/* The neighbours of GID 0 that end in 100 to 103 never answer ARP. They get more than any socket's buffer holds. */
CASE(dead_neighbours)
{
	set_up();
	struct ibv_ah *dead[4];
	for (int index = 0; index < 4; index++) {
		struct ibv_ah_attr path = own_path(context);
		path.grh.dgid.raw[15] = 100 + index;
		dead[index] = handle_for(&a, path);
	}

	/* One of those for `b` waits behind the others whenever the socket is full. */
	for (int round = 0; round < 2000; round++) {
		post_receive(&b, 0, SIZE);
		for (int count = 0; count < 8; count++) {
			post_datagram(&a, dead[count % 4], b.qp->qp_num, QKEY, 1024);
			complete(&a, IBV_WC_SUCCESS);
		}
		send_to_b(QKEY, 100);
		CHECK(complete(&b, IBV_WC_SUCCESS).byte_len == HEADER + 100);
	}
}
