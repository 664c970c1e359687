/* Data between two processes that met through rdma_cm. */
#include "common.h"

/* The client writes, reads back, and sends. */
static void move_three_ways(struct end *end, size_t len, unsigned seed)
{
	if (is_server) {
		await_nod(end);
		CHECK(holds(end->memory, len, seed));
		memset(end->memory, 0, len);
		post_receive(end, 0, len);
		CHECK(complete(end, IBV_WC_SUCCESS).byte_len == len && holds(end->memory, len, seed));
		nod(end);
	} else {
		fill(end->memory, len, seed);
		perform(end, IBV_WR_RDMA_WRITE, 0, len);
		memset(end->memory, 0, len);
		perform(end, IBV_WR_RDMA_READ, 0, len);
		CHECK(holds(end->memory, len, seed));
		nod(end);
		perform(end, IBV_WR_SEND, 0, len);
		await_nod(end);
	}
}

CASE(sizes)
{
	struct end end = meet(1 << 22);
	for (size_t len = 0; len < 1 << 22; len += 1 + len / 3)
		move_three_ways(&end, len, len);
}

CASE(gibibyte)
{
	struct end end = meet((1 << 30) + 1);
	move_three_ways(&end, (1 << 30) + 1, 1);
}

CASE(lists_and_flags)
{
	struct end end = meet(1 << 16);
	struct ibv_sge scattered[] = {piece(&end, 0, 1), piece(&end, 100, 0), piece(&end, 200, 4999), piece(&end, 9000, 3000)};
	struct ibv_cq *cq;
	void *unused;
	if (is_server) {
		struct ibv_recv_wr request = {.sg_list = scattered, .num_sge = 4}, *bad;
		CHECK(!ibv_req_notify_cq(end.cq, 1) && !ibv_post_recv(end.qp, &request, &bad));
		CHECK(complete(&end, IBV_WC_SUCCESS).byte_len == 8000);
		CHECK(end.memory[0] == pattern(0, 3) && end.memory[200] == pattern(1, 3) && end.memory[11999] == pattern(7999, 3));
		CHECK(!fcntl(end.channel->fd, F_SETFL, O_NONBLOCK) && ibv_get_cq_event(end.channel, &cq, &unused) && errno == EAGAIN);
		post_receive(&end, 20000, 8000);
		CHECK(poll(&(struct pollfd){end.channel->fd, POLLIN, 0}, 1, -1) == 1 && !ibv_get_cq_event(end.channel, &cq, &unused));
		complete(&end, IBV_WC_SUCCESS);
		CHECK(cq == end.cq && !strcmp((char *)end.memory + 20000, "inline"));
		return;
	}
	fill(end.memory + 30000, 8000, 3);
	struct ibv_sge gathered[] = {piece(&end, 30000, 7), piece(&end, 30007, 7993)};
	post_request(&end, (struct ibv_send_wr){.sg_list = gathered, .num_sge = 2, .opcode = IBV_WR_SEND});
	complete(&end, IBV_WC_SUCCESS);

	/* An unsignaled Write and Read go round through the server, and the fence makes the Send wait for them. */
	char text[] = "inline";
	struct ibv_sge on_stack = {(uintptr_t)text, sizeof(text), 0}, sink = piece(&end, 40000, sizeof(text));
	struct ibv_send_wr list[] = {
		{1, &list[1], &on_stack, 1, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, .wr.rdma = {end.peer.address + 50000, end.peer.key}},
		{2, &list[2], &sink, 1, IBV_WR_RDMA_READ, 0, .wr.rdma = {end.peer.address + 50000, end.peer.key}},
		{3, NULL, &sink, 1, IBV_WR_SEND, .send_flags = IBV_SEND_FENCE | IBV_SEND_SOLICITED | IBV_SEND_SIGNALED},
	}, *bad;
	CHECK(!ibv_post_send(end.qp, list, &bad));
	memset(text, 0, sizeof(text));
	CHECK(complete(&end, IBV_WC_SUCCESS).wr_id == 3);
}

static void *write_own_slice(void *argument)
{
	static unsigned threads;
	struct end *end = argument;
	size_t at = 4096 * __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED);
	for (int round = 0; round < 3000; round++) {
		struct ibv_mr *passing = ibv_reg_mr(end->pd, end->memory, 4096, ALL_RIGHTS);
		CHECK(passing);
		perform(end, IBV_WR_RDMA_WRITE, at, 4096);
		CHECK(!ibv_dereg_mr(passing));
	}
	return NULL;
}

CASE(threads)
{
	pthread_t threads[4];
	struct end end = meet(COUNT(threads) * 4096);
	if (is_server) {
		await_nod(&end);
		CHECK(holds(end.memory, COUNT(threads) * 4096, 5));
		return;
	}
	fill(end.memory, COUNT(threads) * 4096, 5);
	for (size_t i = 0; i < COUNT(threads); i++)
		CHECK(!pthread_create(&threads[i], NULL, write_own_slice, &end));
	for (size_t i = 0; i < COUNT(threads); i++)
		CHECK(!pthread_join(threads[i], NULL));
	CHECK(!ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}));
	nod(&end);
}

/* The server calls no verb until the end, so only its background thread can answer. */
CASE(passive_target)
{
	struct end end = meet(1 << 20);
	if (is_server) {
		await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
		CHECK(holds(end.memory, 1 << 20, 9));
		return;
	}
	fill(end.memory, 1 << 20, 9);
	perform(&end, IBV_WR_RDMA_WRITE, 0, 1 << 20);
	perform(&end, IBV_WR_RDMA_READ, 0, 1 << 20);
	CHECK(holds(end.memory, 1 << 20, 9) && !rdma_disconnect(end.id));
	await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

/* Works against any iWARP device. The server's memory must stay as it was. */
CASE(overrun)
{
	struct end end = meet(4096);
	if (is_server) {
		await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
		for (size_t at = 0; at < 4096; at++)
			CHECK(end.memory[at] == 0);
		return;
	}
	fill(end.memory, 4096, 1);
	end.peer.address += 4000;
	post_receive(&end, 0, 0);
	post(&end, IBV_WR_RDMA_WRITE, 0, 100);
	enum ibv_wc_status first = next_completion(end.cq).status, second = next_completion(end.cq).status;
	printf("completions: %s, %s\n", ibv_wc_status_str(first), ibv_wc_status_str(second));
	await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

/* Connects another two ends by number. What they must know of each other goes over `control`. */
static struct end meet_by_number(struct end *control, size_t size)
{
	struct end end = lone_end(control->id->verbs, size);
	struct {
		union ibv_gid gid;
		uint32_t qpn;
		struct remote memory;
	} *own = (void *)control->memory, *other = own + 1;
	CHECK(!ibv_query_gid(control->id->verbs, 1, 0, &own->gid));
	own->qpn = end.qp->qp_num;
	own->memory = (struct remote){(uintptr_t)end.memory, end.mr->rkey};

	post_receive(control, sizeof(*own), sizeof(*own));
	perform(control, IBV_WR_SEND, 0, sizeof(*own));
	complete(control, IBV_WC_SUCCESS);

	end.peer = other->memory;
	aim_along(end.qp, (struct ibv_ah_attr){.port_num = 1, .is_global = 1, .grh.dgid = other->gid}, other->qpn, 7);
	return end;
}

/* Of three Writes the second is refused: at its start for a wrong key, or else at its last byte. */
static void send_refused_write(struct end *end, size_t len, size_t size, bool has_wrong_key)
{
	memset(end->memory, 0xff, len);
	struct ibv_sge sge = piece(end, 0, len);
	post(end, IBV_WR_RDMA_WRITE, 0, 8);
	post_request(end, (struct ibv_send_wr){.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					       .wr.rdma = {end->peer.address + size - len + !has_wrong_key,
							   end->peer.key ^ has_wrong_key}});
	post(end, IBV_WR_RDMA_WRITE, 8, 8);

	complete(end, IBV_WC_SUCCESS);
	complete(end, IBV_WC_REM_ACCESS_ERR);
	complete(end, IBV_WC_WR_FLUSH_ERR);
}

/* Each combination of the five choices. */
CASE(refused_writes)
{
	const size_t large = 1 << 22, size = large + 4096;
	struct end control = meet(4096);
	for (unsigned choices = 0; choices < 32; choices++) {
		bool is_by_number = choices & 1, is_sender = is_server == !(choices & 2), is_large = choices & 4;
		bool has_wrong_key = choices & 8, receiver_polls = choices & 16;
		struct end end = is_by_number ? meet_by_number(&control, size) : meet(size);

		if (is_sender) {
			send_refused_write(&end, is_large ? large : 8, size, has_wrong_key);
			nod(&control);
			continue;
		}
		if (!receiver_polls)
			await_async_event(end.qp->context, IBV_EVENT_QP_ACCESS_ERR);
		await_nod(&control);
		if (receiver_polls)
			await_async_event(end.qp->context, IBV_EVENT_QP_ACCESS_ERR);
		CHECK(end.memory[7] && !end.memory[8] && !end.memory[size - 1]);
	}
}

CASE(rejection)
{
	uint8_t reason[255];
	fill(reason, sizeof(reason), 4);
	struct rdma_cm_event *event;
	if (is_server) {
		event = next_event(listen_on("7471", 0)->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
		CHECK(event->param.conn.private_data_len == 200 && holds(event->param.conn.private_data, 200, 4));
		CHECK(!rdma_reject(event->id, reason, 199));
		/* A kernel device sends the reply from this process's socket. */
		sleep(1);
		return;
	}
	struct end end = {.id = resolve("7471")};
	struct ibv_qp_init_attr attributes = equip(&end, end.id->verbs, 1);
	CHECK(!rdma_create_qp(end.id, end.pd, &attributes));
	CHECK(!rdma_connect(end.id, &(struct rdma_conn_param){reason, 200, .responder_resources = 1, .initiator_depth = 1}));
	event = next_event(end.id->channel, RDMA_CM_EVENT_REJECTED);
	bool is_intact = event->param.conn.private_data_len >= 199 && holds(event->param.conn.private_data, 199, 4);
	printf("%s, reason %s\n", strerror(-event->status), is_intact ? "intact" : "damaged");
}

/* Streams until the connection breaks, and then checks that each request completed once. */
CASE(stream_until_broken)
{
	struct end end = meet(1 << 20);
	unsigned outstanding = 0, good = 0;
	for (bool is_broken = false; !is_broken || outstanding; outstanding--) {
		for (; !is_broken && outstanding < 16; outstanding++)
			post(&end, outstanding % 2 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, 0, 1 << 16);
		is_broken |= next_completion(end.cq).status != IBV_WC_SUCCESS;
		if (!is_broken && ++good % 1000 == 20)
			printf("streaming %u\n", good / 1000);
	}
	CHECK(!ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}));
	await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
	puts("flushed");
}

/* The same with peer after peer, each of which dies. */
CASE(outlive_peers)
{
	for (;;)
		stream_until_broken();
}

/* Sends each message back, to a peer that need not be a verbs program. */
CASE(echo)
{
	struct end end = meet(1 << 16);
	for (;;) {
		post_receive(&end, 0, 1 << 16);
		struct ibv_wc message = next_completion(end.cq);
		if (message.status != IBV_WC_SUCCESS)
			break;
		perform(&end, IBV_WR_SEND, 0, message.byte_len);
	}
	await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
	puts("closed");
}

CASE(idle)
{
	struct end end = meet(1);
	puts("connected");
	await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(watch_port)
{
	struct end end = meet(1 << 20);
	puts("connected");
	await_async_event(end.id->verbs, IBV_EVENT_PORT_ERR);
	struct ibv_port_attr port;
	CHECK(!ibv_query_port(end.id->verbs, 1, &port) && port.state == IBV_PORT_DOWN);
	post(&end, IBV_WR_RDMA_WRITE, 0, 1000);
	puts("down");
	await_async_event(end.id->verbs, IBV_EVENT_PORT_ACTIVE);
	complete(&end, IBV_WC_SUCCESS);
	move_three_ways(&end, 1 << 20, 2);
}

CASE(many_connections)
{
	struct end ends[16];
	for (size_t i = 0; i < COUNT(ends); i++)
		ends[i] = meet(1 << 17);
	for (size_t i = 0; i < COUNT(ends); i++)
		move_three_ways(&ends[i], 1 << 17, i);
	puts("moved");
	await_event(ends[0].id->channel, RDMA_CM_EVENT_DISCONNECTED);
}
