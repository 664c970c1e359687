/* What the local link's rings must withstand. All the connections of two processes share one each way. */
#include "common.h"

enum { MIB = 1 << 20 };

/* A Send that is longer than the ring waits for a receive, and another connection goes on meanwhile. */
CASE(waiting_send_holds_up_no_other)
{
	enum { SIZE = 8 * MIB };
	struct end waiting = meet(SIZE), other = meet(SIZE);
	if (is_server) {
		await_nod(&other);
		CHECK(holds(other.memory, SIZE, 2));
		post_receive(&waiting, 0, SIZE);
		CHECK(complete(&waiting, IBV_WC_SUCCESS).byte_len == SIZE && holds(waiting.memory, SIZE, 1));
		return await_nod(&other);
	}

	fill(waiting.memory, SIZE, 1);
	fill(other.memory, SIZE, 2);
	post(&waiting, IBV_WR_SEND, 0, SIZE);
	perform(&other, IBV_WR_RDMA_WRITE, 0, SIZE);
	CHECK(!ibv_poll_cq(waiting.cq, 1, &(struct ibv_wc){0}));
	nod(&other);
	complete(&waiting, IBV_WC_SUCCESS);
	nod(&other);
}

/* Both rings fill while the server is stopped. When it goes on, both programs sleep until all has arrived. */
CASE(full_rings_drain_while_both_sleep)
{
	enum { SIZE = 16 * MIB };
	struct end end = meet(2 * SIZE);
	size_t own = is_server ? 0 : SIZE;
	struct ibv_cq *cq;
	void *unused;

	fill(end.memory + own, SIZE, is_server);
	post_receive(&end, SIZE - own, SIZE);
	CHECK(!ibv_req_notify_cq(end.cq, 0));
	post(&end, IBV_WR_SEND, own, SIZE);
	if (is_server && !fork()) {
		CHECK(!kill(getppid(), SIGSTOP));
		usleep(300000);
		_exit(kill(getppid(), SIGCONT));
	}

	for (int completed = 0; completed < 2;) {
		CHECK(!ibv_get_cq_event(end.channel, &cq, &unused) && !ibv_req_notify_cq(cq, 0));
		for (struct ibv_wc completion; ibv_poll_cq(cq, 1, &completion); completed++)
			CHECK(!completion.status);
	}
	CHECK(holds(end.memory + SIZE - own, SIZE, !is_server));
}

/* The file by which the server says that it has met a peer. */
static const char *sign_of(unsigned seed)
{
	static char name[16];
	sprintf(name, "met%u", seed);
	return name;
}

/* A child that sends, and damages all the memory that it shares with the server, until it is killed. */
static void scribble(unsigned seed)
{
	struct end end = meet(MIB);
	size_t size;
	uint64_t *words;

	await_file(sign_of(seed));
	srandom(seed);
	for (int round = 0;; round++) {
		struct ibv_sge sge = piece(&end, 0, random() % (round % 8 ? 200 : 100000));
		struct ibv_send_wr request = {.sg_list = &sge, .num_sge = 1, .opcode = random() % 5,
					      .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {end.peer.address, end.peer.key}}, *bad;
		ibv_post_send(end.qp, &request, &bad);

		/* Most of the damage falls where light traffic is. */
		for (int mapping = 0; (words = find_mapping("weft-channel", mapping, &size)); mapping++)
			for (int count = 0; count < 1 << seed % 12; count++) {
				size_t ring = random() % 2 * (size / 16), at = random() % (count % 4 ? 4096 : size / 16);
				words[ring + at] ^= 1ull << random() % 64;
			}
		for (int mapping = 0; (words = find_mapping("weft-wakers", mapping, &size)); mapping++)
			words[random() % 8] ^= 1ull << random() % 64;
		ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0});
	}
}

/* The server outlives a row of such peers, with nothing changed beyond the memory that it gave each. */
CASE(peers_that_write_nonsense)
{
	enum { PEERS = 24 };
	static uint8_t guarded[3 * MIB];

	for (int seed = 0; seed < PEERS && !is_server; seed++) {
		pid_t child = fork();
		if (!child)
			scribble(seed);
		await_file(sign_of(seed));
		usleep(30000);
		CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
	}

	fill(guarded, sizeof(guarded), 9);
	for (int seed = 0; seed < PEERS && is_server; seed++) {
		struct end end = meet(MIB);
		struct ibv_mr *middle = ibv_reg_mr(end.pd, guarded + MIB, MIB, IBV_ACCESS_LOCAL_WRITE);
		struct ibv_sge sge = {(uintptr_t)guarded + MIB, MIB, middle->lkey};
		for (int count = 0; count < DEPTH; count++)
			CHECK(!rdma_post_recvv(end.id, NULL, &sge, 1));
		CHECK(!ibv_req_notify_cq(end.cq, 0));

		CHECK(fopen(sign_of(seed), "w"));
		await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
		rdma_destroy_qp(end.id);
	}
	if (is_server) {
		CHECK(holds(guarded, MIB, 9));
		for (size_t at = 2 * MIB; at < 3 * MIB; at++)
			CHECK(guarded[at] == pattern(at, 9));
	}

	struct end end = meet(4096);
	is_server ? await_nod(&end) : nod(&end);
}
