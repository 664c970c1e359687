/* The verbs within one process. */
#include "common.h"

static struct end a, b;

static void pair_up(uint8_t rnr_retry)
{
	struct ibv_context *context = open_weft();
	a = lone_end(context, 1 << 16), b = lone_end(context, 1 << 16);
	join(&a, &b, rnr_retry);
}

/* Makes `limit` objects, is refused one more, and destroys them. */
#define EXHAUST(limit, create, destroy)                      \
	do {                                                 \
		void **made = calloc(limit, sizeof(*made));  \
		for (int i = 0; i < (limit); i++)            \
			CHECK(made[i] = (create));           \
		REFUSED(create, ENOMEM);                     \
		for (int i = 0; i < (limit); i++)            \
			CHECK(!destroy(made[i]));            \
	} while (0)

CASE(counts)
{
	struct ibv_context *context = open_weft();
	struct ibv_device_attr most;
	CHECK(!ibv_query_device(context, &most) && most.max_qp >= 16384 && most.max_mr >= 65536);
	EXHAUST(most.max_pd, ibv_alloc_pd(context), ibv_dealloc_pd);
	EXHAUST(most.max_cq, ibv_create_cq(context, 1, NULL, NULL, 0), ibv_destroy_cq);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr qp = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	struct ibv_srq_init_attr srq = {.attr = {1, 1, 0}};
	EXHAUST(most.max_qp, ibv_create_qp(pd, &qp), ibv_destroy_qp);
	EXHAUST(most.max_srq, ibv_create_srq(pd, &srq), ibv_destroy_srq);
	EXHAUST(most.max_mr, ibv_reg_mr(pd, &most, sizeof(most), 0), ibv_dereg_mr);
	EXHAUST(most.max_mw, ibv_alloc_mw(pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
}

CASE(sizes)
{
	struct ibv_context *context = open_weft();
	struct ibv_device_attr most;
	CHECK(!ibv_query_device(context, &most));
	REFUSED(ibv_create_cq(context, most.max_cqe + 1, NULL, NULL, 0), EINVAL);
	struct ibv_qp_init_attr wanted = equip(&a, context, 1 << 16);
	CHECK(wanted.send_cq = wanted.recv_cq = a.cq = ibv_create_cq(context, most.max_cqe, NULL, NULL, 0));
	wanted.cap = (struct ibv_qp_cap){most.max_qp_wr, most.max_qp_wr, most.max_sge, most.max_sge, 1024};
	for (uint32_t *size = &wanted.cap.max_send_wr; size <= &wanted.cap.max_inline_data; --*size++) {
		++*size;
		REFUSED(ibv_create_qp(a.pd, &wanted), EINVAL);
	}
	REFUSED(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {most.max_srq_wr + 1, 1, 0}}), EINVAL);
	REFUSED(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {1, most.max_srq_sge + 1, 0}}), EINVAL);
	CHECK(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {most.max_srq_wr, most.max_srq_sge, 0}}));
	CHECK(a.qp = ibv_create_qp(a.pd, &wanted));
	join(&a, &a, 7);

	/* No receive is posted yet, so the send queue fills. */
	struct ibv_sge list[64];
	for (int i = 0; i < 64; i++)
		list[i] = piece(&a, i, 1);
	struct ibv_send_wr send = {.sg_list = list, .num_sge = most.max_sge + 1, .opcode = IBV_WR_SEND}, *bad;
	CHECK(ibv_post_send(a.qp, &send, &bad) == EINVAL && bad == &send);
	send.num_sge--;
	for (int i = 0; i < most.max_qp_wr; i++)
		post_request(&a, send);
	CHECK(ibv_post_send(a.qp, &send, &bad) == ENOMEM);
	for (int i = 0; i < most.max_qp_wr; i++)
		post_receive(&a, 1000, 64);
	for (int i = 0; i < 2 * most.max_qp_wr; i++)
		complete(&a, IBV_WC_SUCCESS);

	struct ibv_qp_attr depth = {.max_rd_atomic = most.max_qp_init_rd_atom};
	CHECK(!ibv_modify_qp(a.qp, &depth, IBV_QP_MAX_QP_RD_ATOMIC));
	depth.max_rd_atomic++;
	CHECK(ibv_modify_qp(a.qp, &depth, IBV_QP_MAX_QP_RD_ATOMIC) == EINVAL);
}

CASE(refusals)
{
	pair_up(7);
	CHECK(ibv_dealloc_pd(a.pd) == EBUSY && ibv_destroy_cq(a.cq) == EBUSY && ibv_destroy_comp_channel(a.channel) == EBUSY);
	REFUSED(ibv_reg_mr(a.pd, a.memory, 1, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK(!mprotect(b.memory + 4096, 4096, PROT_READ) && !munmap(b.memory + 12288, 4096));
	REFUSED(ibv_reg_mr(a.pd, b.memory, 8192, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	REFUSED(ibv_reg_mr(a.pd, b.memory, 1 << 16, 0), EFAULT);
	REFUSED(ibv_reg_mr(a.pd, a.memory, SIZE_MAX - 9, 0), EINVAL);
	CHECK(ibv_reg_mr(a.pd, b.memory, 8192, IBV_ACCESS_REMOTE_READ) && ibv_reg_mr(a.pd, NULL, 0, 0));
	enum ibv_qp_type others[] = {IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_XRC_SEND};
	for (size_t i = 0; i < COUNT(others); i++)
		REFUSED(ibv_create_qp(a.pd, &(struct ibv_qp_init_attr){.send_cq = a.cq, .recv_cq = a.cq, .qp_type = others[i]}), EOPNOTSUPP);
	REFUSED(ibv_create_ah(a.pd, &(struct ibv_ah_attr){.port_num = 1}), EOPNOTSUPP);
	REFUSED(ibv_open_xrcd(a.pd->context, &(struct ibv_xrcd_init_attr){0}), EOPNOTSUPP);
	CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, IBV_QP_STATE) == EINVAL);
	CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq) && !ibv_destroy_comp_channel(a.channel));
}

CASE(refused_access)
{
	enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD};
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		pair_up(7);
		struct ibv_sge sge = piece(&a, 0, 8);
		struct ibv_send_wr request = {.sg_list = &sge, .num_sge = 1, .opcode = opcodes[i]};
		uint32_t key = ibv_reg_mr(b.pd, b.memory, 8, IBV_ACCESS_LOCAL_WRITE)->rkey;
		request.wr.rdma.remote_addr = a.peer.address;
		*(opcodes[i] == IBV_WR_ATOMIC_FETCH_AND_ADD ? &request.wr.atomic.rkey : &request.wr.rdma.rkey) = key;
		post_request(&a, request);
		post(&a, IBV_WR_RDMA_WRITE, 0, 8);
		complete(&a, IBV_WC_REM_ACCESS_ERR);
		complete(&a, IBV_WC_WR_FLUSH_ERR);
		await_async_event(b.pd->context, IBV_EVENT_QP_ACCESS_ERR);
	}
}

CASE(late_receive)
{
	pair_up(7);
	fill(b.memory, 1 << 16, 1);
	post(&a, IBV_WR_SEND, 0, 100);
	post(&b, IBV_WR_SEND, 0, 100);
	post_receive(&a, 0, 100);
	complete(&a, IBV_WC_SUCCESS), complete(&b, IBV_WC_SUCCESS);
	/* Its response travels behind the Send that waits. */
	perform(&b, IBV_WR_RDMA_READ, 1000, 5000);
	sleep(2);
	CHECK(!ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}));
	post_receive(&b, 0, 100);
	complete(&a, IBV_WC_SUCCESS), complete(&b, IBV_WC_SUCCESS);

	pair_up(1);
	post(&a, IBV_WR_SEND, 0, 100);
	complete(&a, IBV_WC_RNR_RETRY_EXC_ERR);
}

CASE(absent_peer)
{
	a = lone_end(open_weft(), 4096);
	aim(a.qp, a.qp->qp_num ^ 0x4000, 7);
	double start = seconds();
	post(&a, IBV_WR_SEND, 0, 1);
	complete(&a, IBV_WC_RETRY_EXC_ERR);
	CHECK(seconds() - start >= 10);
}

CASE(reset_and_reuse)
{
	pair_up(7);
	for (int round = 0; round < 20; round++) {
		fill(a.memory, 999, round);
		perform(&a, IBV_WR_RDMA_WRITE, 0, 999);
		CHECK(holds(b.memory, 999, round));
		struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
		CHECK(!ibv_modify_qp(a.qp, &reset, IBV_QP_STATE) && !ibv_modify_qp(b.qp, &reset, IBV_QP_STATE));
		round % 2 ? join(&a, &b, 7) : join(&b, &a, 7);
	}
}

CASE(atomics_and_immediates)
{
	pair_up(7);
	uint64_t *result = (uint64_t *)a.memory, *target = (uint64_t *)b.memory;
	struct ibv_sge sge = piece(&a, 0, 8);
	struct ibv_send_wr request = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
				      .wr.atomic = {a.peer.address, 5, 1ull << 40, a.peer.key}};
	uint64_t seen[] = {0, 5, 1ull << 40};
	for (size_t i = 0; i < COUNT(seen); i++, request.opcode = IBV_WR_ATOMIC_CMP_AND_SWP) {
		post_request(&a, request);
		complete(&a, IBV_WC_SUCCESS);
		CHECK(*result == seen[i]);
	}
	CHECK(*target == 1ull << 40);
	for (int is_write = 0; is_write < 2; is_write++) {
		post_receive(&b, 0, 5000);
		perform(&a, is_write ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND_WITH_IMM, 0, 5000);
		struct ibv_wc got = complete(&b, IBV_WC_SUCCESS);
		CHECK(got.wc_flags & IBV_WC_WITH_IMM && got.imm_data == 77 && got.byte_len == 5000);
		CHECK(got.opcode == (is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV));
	}
}

CASE(shared_receive_queue)
{
	struct ibv_context *context = open_weft();
	a = lone_end(context, 4096);
	struct ibv_qp_init_attr wanted = equip(&b, context, 4096);
	CHECK(wanted.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}));
	CHECK((b.qp = ibv_create_qp(b.pd, &wanted)) && ibv_destroy_srq(wanted.srq) == EBUSY);
	join(&a, &b, 7);
	struct ibv_recv_wr empty = {0}, *bad;
	for (int i = 0; i < 4; i++)
		CHECK(!ibv_post_srq_recv(wanted.srq, &empty, &bad));
	CHECK(ibv_post_srq_recv(wanted.srq, &empty, &bad) == ENOMEM);
	CHECK(!ibv_modify_srq(wanted.srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
	nod(&a);
	CHECK(!poll(&(struct pollfd){context->async_fd, POLLIN, 0}, 1, 0));
	nod(&a);
	await_async_event(context, IBV_EVENT_SRQ_LIMIT_REACHED);
	CHECK(!ibv_modify_qp(b.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
	await_async_event(context, IBV_EVENT_QP_LAST_WQE_REACHED);
}

CASE(completion_queue_overrun)
{
	pair_up(7);
	for (int i = 0; i < 3; i++)
		post_receive(&b, i, 0), nod(&a);
	CHECK(ibv_resize_cq(b.cq, 2) == EINVAL && !ibv_resize_cq(b.cq, 3));
	CHECK(complete(&b, IBV_WC_SUCCESS).wr_id == 0);
	for (int i = 0; i < 2; i++)
		post_receive(&b, i, 0), post(&a, IBV_WR_SEND, 0, 0);
	await_async_event(b.pd->context, IBV_EVENT_CQ_ERR);
}

CASE(windows)
{
	for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
		pair_up(7);
		struct ibv_mw *window = ibv_alloc_mw(b.pd, type);
		struct ibv_mw_bind_info view = {b.mr, (uintptr_t)b.memory, 100, IBV_ACCESS_REMOTE_WRITE};
		a.peer.key = ibv_inc_rkey(window->rkey);
		if (type == IBV_MW_TYPE_1)
			CHECK(!ibv_bind_mw(b.qp, window, &(struct ibv_mw_bind){0, IBV_SEND_SIGNALED, view}));
		else
			post_request(&b, (struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {window, a.peer.key, view}});
		CHECK(complete(&b, IBV_WC_SUCCESS).opcode == IBV_WC_BIND_MW && ibv_dereg_mr(b.mr) == EBUSY);
		fill(a.memory, 100, type);
		perform(&a, IBV_WR_RDMA_WRITE, 0, 100);
		CHECK(holds(b.memory, 100, type));
		if (type == IBV_MW_TYPE_2) {
			post_receive(&b, 0, 0);
			post_request(&a, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = a.peer.key});
			complete(&a, IBV_WC_SUCCESS);
			CHECK(complete(&b, IBV_WC_SUCCESS).invalidated_rkey == a.peer.key);
		}
		post(&a, IBV_WR_RDMA_WRITE, 0, type == IBV_MW_TYPE_1 ? 101 : 100);
		complete(&a, IBV_WC_REM_ACCESS_ERR);
	}
}

CASE(moved_regions)
{
	pair_up(7);
	fill(a.memory, 100, 6);
	struct ibv_mr *region = ibv_reg_mr_iova(b.pd, b.memory + 500, 100, 0x7000, ALL_RIGHTS);
	a.peer = (struct remote){0x7000, region->rkey};
	perform(&a, IBV_WR_RDMA_WRITE, 0, 100);
	CHECK(holds(b.memory + 500, 100, 6));
	CHECK(!ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b.memory + 900, 100, 0));
	a.peer = (struct remote){(uintptr_t)b.memory + 900, region->rkey};
	perform(&a, IBV_WR_RDMA_WRITE, 0, 100);
	CHECK(holds(b.memory + 900, 100, 6) && !ibv_dereg_mr(region));
	post(&a, IBV_WR_RDMA_WRITE, 0, 100);
	complete(&a, IBV_WC_REM_ACCESS_ERR);
}

enum { BUILDERS = 4, BATCHES = 50 };

static struct end shared_end;
static _Atomic uint64_t sum_of_ids, completions;

/* Posts batches of two Writes, and takes whatever completions there are. */
static void *build_and_poll(void *unused)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(shared_end.qp);
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)shared_end.cq;

	for (int batch = 0; completions < 2 * BUILDERS * BATCHES; sched_yield()) {
		if (batch < BATCHES) {
			ibv_wr_start(qp);
			for (int id = 1; id <= 2; id++, sched_yield()) {
				qp->wr_id = id;
				qp->wr_flags = IBV_SEND_SIGNALED;
				ibv_wr_rdma_write(qp, shared_end.peer.key, shared_end.peer.address + 8);
				ibv_wr_set_sge(qp, shared_end.mr->lkey, (uintptr_t)shared_end.memory, 8);
			}
			int error = ibv_wr_complete(qp);
			CHECK(!error || error == ENOMEM);
			batch += !error;
		}

		if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
			continue;
		do {
			CHECK(cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RDMA_WRITE);
			sum_of_ids += cq->wr_id;
			completions++;
		} while (!ibv_next_poll(cq));
		ibv_end_poll(cq);
	}
	return unused;
}

CASE(threads_share_the_extended_interfaces)
{
	struct ibv_context *context = open_weft();
	struct end *end = &shared_end;
	equip(end, context, 16);
	CHECK(end->cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH})));
	struct ibv_qp_init_attr_ex attributes = {
		.send_cq = end->cq, .recv_cq = end->cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, 1, 1, 1, 0}, .pd = end->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
	CHECK(end->qp = ibv_create_qp_ex(context, &attributes));
	join(end, end, 7);

	pthread_t threads[BUILDERS];
	for (int i = 0; i < BUILDERS; i++)
		CHECK(!pthread_create(&threads[i], NULL, build_and_poll, NULL));
	for (int i = 0; i < BUILDERS; i++)
		CHECK(!pthread_join(threads[i], NULL));
	CHECK(completions == 2 * BUILDERS * BATCHES && sum_of_ids == 3 * BUILDERS * BATCHES);
}

/* The top ten bits of a queue pair's number are its slot, and each slot has a port of its own. */
CASE(second_slot)
{
	struct ibv_context *context = open_weft();
	struct end first = lone_end(context, 4096);
	struct ibv_qp_init_attr small = {.send_cq = first.cq, .recv_cq = first.cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1}};
	for (int count = 0; count < 1 << 14; count++)
		CHECK(ibv_create_qp(first.pd, &small));
	struct end last = lone_end(context, 4096);
	CHECK(first.qp->qp_num >> 14 != last.qp->qp_num >> 14);

	join(&first, &last, 7);
	fill(first.memory, 4096, 1);
	perform(&first, IBV_WR_RDMA_WRITE, 0, 4096);
	CHECK(holds(last.memory, 4096, 1));

	fill(last.memory, 4096, 2);
	perform(&last, IBV_WR_RDMA_WRITE, 0, 4096);
	CHECK(holds(first.memory, 4096, 2));
}
