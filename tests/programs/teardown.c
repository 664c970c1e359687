/* The client posts its last Sends and ends the connection at once. The server must get them all. */
#include "common.h"

/* So many that the last ones wait to share a frame or a turn. */
enum { MESSAGES = 12, SIZE = 100 };

/* Returns only in the client, whose Sends are then posted. */
static struct end post_last_sends(void)
{
	struct end end = meet(MESSAGES * SIZE);
	if (is_server) {
		for (size_t i = 0; i < MESSAGES; i++)
			post_receive(&end, i * SIZE, SIZE);
		/* The nod's own completion may be a failure, if the client has gone without acknowledging it. */
		post_request(&end, (struct ibv_send_wr){.wr_id = UINT64_MAX, .opcode = IBV_WR_SEND});
		for (size_t received = 0; received < MESSAGES;) {
			struct ibv_wc completion = next_completion(end.cq);
			if (completion.wr_id != UINT64_MAX) {
				CHECK(completion.status == IBV_WC_SUCCESS);
				received++;
			}
		}
		CHECK(holds(end.memory, MESSAGES * SIZE, 1));
		exit(0);
	}

	fill(end.memory, MESSAGES * SIZE, 1);
	await_nod(&end);
	for (size_t i = 0; i < MESSAGES; i++)
		CHECK(!rdma_post_send(end.id, NULL, end.memory + i * SIZE, SIZE, end.mr, 0));
	return end;
}

CASE(destroy)
{
	rdma_destroy_qp(post_last_sends().id);
}

CASE(disconnect)
{
	CHECK(!rdma_disconnect(post_last_sends().id));
}

CASE(leave)
{
	post_last_sends();
}
