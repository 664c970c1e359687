/* Programs that wait on a completion channel. On the local link their peers wake them directly. */
#include "common.h"
#include <sys/epoll.h>

static bool is_readable(const struct end *end, int milliseconds)
{
	return poll(&(struct pollfd){end->channel->fd, POLLIN, 0}, 1, milliseconds) == 1;
}

static void take_event(struct end *end)
{
	struct ibv_cq *cq;
	void *unused;
	CHECK(!ibv_get_cq_event(end->channel, &cq, &unused) && cq == end->cq);
	ibv_ack_cq_events(cq, 1);
}

/* Connects, and exchanges messages until each side has heard of the other's completion queue. */
static struct end meet_and_settle(size_t size)
{
	struct end end = meet(size);
	for (int round = 0; round < 2; round++) {
		is_server ? nod(&end) : await_nod(&end);
		usleep(20000);
		is_server ? await_nod(&end) : nod(&end);
	}
	return end;
}

/* The server arms its queue, and then the client may go on. Its nod is unsignaled, and so raises no event. */
static void arm_and_nod(struct end *end)
{
	struct ibv_send_wr nod = {.opcode = IBV_WR_SEND}, *bad;
	CHECK(!ibv_req_notify_cq(end->cq, 0) && !ibv_post_send(end->qp, &nod, &bad));
}

/* A child shares the channel, and sees it turn readable while every thread of the server is stopped. */
CASE(woken_by_the_sender_alone)
{
	struct end end = meet_and_settle(4096);
	if (!is_server) {
		await_nod(&end);
		CHECK(fopen("nodded", "w"));
		await_file("stopped");
		perform(&end, IBV_WR_SEND, 0, 8);
		return;
	}

	post_receive(&end, 0, 8);
	arm_and_nod(&end);
	await_file("nodded");
	if (!fork()) {
		CHECK(!kill(getppid(), SIGSTOP));
		usleep(200000);
		bool was_early = is_readable(&end, 0);
		CHECK(fopen("stopped", "w"));
		bool is_woken = is_readable(&end, 10000);
		CHECK(!kill(getppid(), SIGCONT));
		_exit(was_early || !is_woken);
	}

	int status;
	CHECK(wait(&status) > 0 && status == 0);
	take_event(&end);
	CHECK(complete(&end, IBV_WC_SUCCESS).byte_len == 8 && !is_readable(&end, 0));
}

/* With one message at a time, a readable channel always has an event, and each event has its completion. */
CASE(every_event_has_its_completion)
{
	enum { ROUNDS = 3000, LONGEST = 200000 };
	struct end end = meet_and_settle(2 * LONGEST);
	struct ibv_send_wr *bad;
	struct ibv_wc completion;
	int loop = epoll_create1(0);
	CHECK(!epoll_ctl(loop, EPOLL_CTL_ADD, end.channel->fd, &(struct epoll_event){.events = EPOLLIN | EPOLLET}));

	post_receive(&end, LONGEST, LONGEST);
	CHECK(!ibv_req_notify_cq(end.cq, 0));
	for (int round = 0; round < ROUNDS; round++) {
		size_t len = round % 100 ? 1 + round % 2000 : LONGEST;
		/* Now and then both sides fall fast asleep. */
		if (round % 500 == 0)
			usleep(20000);

		if (round % 2 == is_server) {
			struct ibv_sge sge = piece(&end, 0, len);
			fill(end.memory, len, round);
			CHECK(!ibv_post_send(end.qp, &(struct ibv_send_wr){.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, &bad));
			continue;
		}

		CHECK(epoll_wait(loop, &(struct epoll_event){0}, 1, 10000) == 1);
		take_event(&end);
		CHECK(!ibv_req_notify_cq(end.cq, 0) && ibv_poll_cq(end.cq, 1, &completion) == 1);
		CHECK(!completion.status && completion.byte_len == len && holds(end.memory + LONGEST, len, round));
		post_receive(&end, LONGEST, LONGEST);
	}
	is_server ? await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED) : (void)rdma_disconnect(end.id);
}

/* Each kind of request wakes its sender once, when it has completed and not before. */
CASE(requests_wake_their_sender)
{
	enum { SIZE = 3 << 20 };
	static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD};
	struct end end = meet_and_settle(SIZE);
	struct ibv_wc completion;
	if (is_server) {
		post_receive(&end, 0, 0);
		arm_and_nod(&end);
		return take_event(&end);
	}

	await_nod(&end);
	for (int round = 0; round < 300; round++) {
		enum ibv_wr_opcode opcode = opcodes[round % COUNT(opcodes)];
		CHECK(!ibv_req_notify_cq(end.cq, 0));
		if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
			struct ibv_sge sge = piece(&end, 0, 8);
			post_request(&end, (struct ibv_send_wr){.sg_list = &sge, .num_sge = 1, .opcode = opcode,
								.wr.atomic = {end.peer.address, 1, 0, end.peer.key}});
		} else {
			post(&end, opcode, 0, round % 10 ? 8 : SIZE);
		}

		CHECK(is_readable(&end, 10000));
		take_event(&end);
		CHECK(ibv_poll_cq(end.cq, 1, &completion) == 1 && !completion.status && !is_readable(&end, 0));
	}
	nod(&end);
}

/* A signaled Write completes long before the unsignaled Read behind it, whose end must wake nobody. */
CASE(unsignaled_read_wakes_nobody)
{
	enum { SIZE = 4 << 20 };
	struct end end = meet_and_settle(SIZE);
	struct ibv_sge sge = piece(&end, 0, SIZE);
	struct ibv_send_wr read = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
				   .wr.rdma = {end.peer.address, end.peer.key}}, *bad;
	if (is_server)
		return await_nod(&end);

	CHECK(!ibv_req_notify_cq(end.cq, 0));
	for (int round = 0; round < 20; round++) {
		post(&end, IBV_WR_RDMA_WRITE, 0, 8);
		CHECK(!ibv_post_send(end.qp, &read, &bad));
		take_event(&end);
		CHECK(!ibv_req_notify_cq(end.cq, 0) && ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}) == 1);
		CHECK(!is_readable(&end, 10));
	}
	/* The server leaves at the nod, which could overtake the last Read's data. This one completes after that. */
	perform(&end, IBV_WR_RDMA_READ, 0, 8);
	nod(&end);
}

/* Arming receives what has come, so a program that does nothing else leaves no peer waiting. */
CASE(a_program_that_only_arms)
{
	struct end end = meet_and_settle(4096);
	if (!is_server) {
		await_nod(&end);
		perform(&end, IBV_WR_SEND, 0, 8);
		CHECK(fopen("armed", "w"));
		return;
	}

	post_receive(&end, 0, 8);
	arm_and_nod(&end);
	while (access("armed", F_OK))
		CHECK(!ibv_req_notify_cq(end.cq, 0));
}

CASE(only_a_solicited_send_wakes)
{
	struct end end = meet_and_settle(4096);
	if (!is_server) {
		await_nod(&end);
		perform(&end, IBV_WR_SEND, 0, 1);
		await_nod(&end);
		post_request(&end, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SOLICITED});
		complete(&end, IBV_WC_SUCCESS);
		return;
	}

	post_receive(&end, 0, 8);
	post_receive(&end, 0, 8);
	CHECK(!ibv_req_notify_cq(end.cq, 1));
	nod(&end);
	CHECK(!is_readable(&end, 100) && complete(&end, IBV_WC_SUCCESS).byte_len == 1);
	CHECK(!ibv_post_send(end.qp, &(struct ibv_send_wr){.opcode = IBV_WR_SEND}, &(struct ibv_send_wr *){0}));
	CHECK(is_readable(&end, 10000));
	take_event(&end);
	CHECK(complete(&end, IBV_WC_SUCCESS).byte_len == 0);
}

/*
 * Two event loops with many connections, of which the client's is the slower. The server answers at once, but not the
 * last messages, which must complete all the same.
 */
CASE(busy_event_loops)
{
	enum { CONNECTIONS = 30, EACH = 500 };
	static struct end ends[CONNECTIONS];
	static int received[CONNECTIONS], completed[CONNECTIONS];
	struct end first = meet_and_settle(4096);
	int loop = epoll_create1(0);
	for (int at = 0; at < CONNECTIONS; at++) {
		struct end *end = &ends[at];
		*end = meet(4096);
		/* It is armed first, since the peer's Send may be waiting already. */
		CHECK(!ibv_req_notify_cq(end->cq, 0) && !fcntl(end->channel->fd, F_SETFL, O_NONBLOCK));
		post_receive(end, 8, 8);
		CHECK(!epoll_ctl(loop, EPOLL_CTL_ADD, end->channel->fd, &(struct epoll_event){EPOLLIN, {.u32 = at}}));
	}
	for (int at = 0; at < CONNECTIONS && !is_server; at++)
		post_request(&ends[at], (struct ibv_send_wr){.opcode = IBV_WR_SEND});

	for (int finished = 0; finished < CONNECTIONS;) {
		struct epoll_event ready;
		CHECK(epoll_wait(loop, &ready, 1, 10000) == 1);
		int at = ready.data.u32;
		struct end *end = &ends[at];
		struct ibv_cq *cq;
		if (ibv_get_cq_event(end->channel, &cq, &(void *){0}))
			continue;
		CHECK(!ibv_req_notify_cq(cq, 0));

		for (struct ibv_wc completion; ibv_poll_cq(cq, 1, &completion);) {
			CHECK(!completion.status);
			if (completion.opcode == IBV_WC_SEND) {
				finished += !is_server && ++completed[at] == EACH;
				continue;
			}

			/* A receive after the last would be flushed if the client left first. */
			if (++received[at] == EACH) {
				finished++;
				continue;
			}

			post_receive(end, 8, 8);
			for (double until = seconds() + (is_server ? 0 : 10e-6); seconds() < until;)
				;
			post_request(end, (struct ibv_send_wr){.opcode = IBV_WR_SEND});
		}
	}

	/* The server sleeps, with its last acknowledgements unsent. */
	if (is_server)
		await_event(first.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

/* The program is woken and never looks. Its peer's Sends complete all the same. */
CASE(a_program_that_does_not_come)
{
	struct end end = meet_and_settle(4096);
	if (is_server) {
		for (int count = 0; count < 20; count++)
			post_receive(&end, 0, 8);
		arm_and_nod(&end);
		await_file("sent");
		return;
	}

	await_nod(&end);
	for (int count = 0; count < 20; count++)
		perform(&end, IBV_WR_SEND, 0, 8);
	CHECK(fopen("sent", "w"));
}

/* A Send with no receive completes nothing, though its sender has made the channel readable. */
static void receive_late(bool blocks)
{
	struct end end = meet_and_settle(4096);
	struct ibv_cq *cq;
	void *unused;
	if (!is_server) {
		await_nod(&end);
		perform(&end, IBV_WR_SEND, 0, 8);
		return;
	}

	CHECK(!fcntl(end.channel->fd, F_SETFL, blocks ? 0 : O_NONBLOCK));
	arm_and_nod(&end);
	bool is_armed = true;
	if (is_readable(&end, 300)) {
		if (blocks)
			take_event(&end), is_armed = false;
		else
			CHECK(ibv_get_cq_event(end.channel, &cq, &unused) && errno == EAGAIN);
		CHECK(!is_readable(&end, 100));
	}

	/* One arming gives one event, whether early or now. */
	post_receive(&end, 0, 8);
	if (is_armed) {
		CHECK(is_readable(&end, 10000));
		take_event(&end);
	}
	CHECK(complete(&end, IBV_WC_SUCCESS).byte_len == 8 && !is_readable(&end, 50));
}

CASE(late_receive_on_a_blocking_channel)
{
	receive_late(true);
}

CASE(late_receive_on_a_nonblocking_channel)
{
	receive_late(false);
}

/* An event that nobody has read goes with its queue, and so does the token that the peer sent for it. */
CASE(destroyed_queue_leaves_no_token)
{
	struct end end = meet_and_settle(4096);
	if (!is_server) {
		await_nod(&end);
		post(&end, IBV_WR_SEND, 0, 8);
		return await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
	}

	post_receive(&end, 0, 8);
	arm_and_nod(&end);
	CHECK(is_readable(&end, 10000));
	rdma_destroy_qp(end.id);
	CHECK(!ibv_destroy_cq(end.cq) && !is_readable(&end, 100));
}

/* More tokens wait than the sender's socket has buffers for. */
CASE(hundreds_of_channels)
{
	enum { CHANNELS = 400 };
	static struct end ends[CHANNELS];
	struct end first = meet_and_settle(4096);
	for (int at = 0; at < CHANNELS; at++) {
		ends[at] = meet(4096);
		post_receive(&ends[at], 0, 8);
		CHECK(!ibv_req_notify_cq(ends[at].cq, 0));
	}
	is_server ? nod(&first) : await_nod(&first);

	for (int at = 0; at < CHANNELS && !is_server; at++)
		perform(&ends[at], IBV_WR_SEND, 0, 8);
	is_server ? await_nod(&first) : nod(&first);

	for (int at = 0; at < CHANNELS && is_server; at++) {
		CHECK(is_readable(&ends[at], 10000));
		take_event(&ends[at]);
		CHECK(complete(&ends[at], IBV_WC_SUCCESS).byte_len == 8 && !is_readable(&ends[at], 0));
	}
	is_server ? nod(&first) : await_nod(&first);
}

/* The client claims the server's event, as a peer would, and sends no token. */
CASE(claim_without_a_token)
{
	enum { STATE = 7, CLAIMED = 3 };
	struct end end = meet_and_settle(4096);
	if (is_server) {
		post_receive(&end, 0, 8);
		arm_and_nod(&end);
		CHECK(is_readable(&end, 10000));
		take_event(&end);
		CHECK(complete(&end, IBV_WC_SUCCESS).byte_len == 8);
		return;
	}

	await_nod(&end);
	size_t size;
	uint32_t *cell;
	for (int table = 0; (cell = find_mapping("weft-wakers", table, &size)); table++)
		*cell = (*cell & ~STATE) | CLAIMED;
	perform(&end, IBV_WR_SEND, 0, 8);
}
