/* What connections cost while they carry nothing. */
#include "common.h"

#include <sys/resource.h>

enum { CONNECTIONS = 200, POLLS = 1000 };

/* How often threads other than the caller have left a CPU. */
static long switches_of_other_threads(void)
{
	struct rusage all, own;
	CHECK(!getrusage(RUSAGE_SELF, &all) && !getrusage(RUSAGE_THREAD, &own));
	return all.ru_nvcsw + all.ru_nivcsw - own.ru_nvcsw - own.ru_nivcsw;
}

/* Returns once weft's threads have neither woken nor spun for a quarter of a second. */
static void await_rest(void)
{
	for (;;) {
		long switches = switches_of_other_threads();
		clock_t cpu_time = clock();
		usleep(250000);
		if (switches_of_other_threads() == switches && clock() - cpu_time < CLOCKS_PER_SEC / 100)
			return;
	}
}

/* All queue pairs share one completion queue. */
static void create_qp(struct rdma_cm_id *id)
{
	static struct ibv_cq *cq;
	CHECK(cq = cq ? cq : ibv_create_cq(id->verbs, 1, NULL, NULL, 0));
	struct ibv_qp_init_attr attributes = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	CHECK(!rdma_create_qp(id, NULL, &attributes));
}

static void serve(void)
{
	struct rdma_event_channel *channel = listen_on("7471", 0)->channel;
	for (int established = 0; established < CONNECTIONS;) {
		struct rdma_cm_event *event;
		CHECK(!rdma_get_cm_event(channel, &event));
		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			create_qp(event->id);
			CHECK(!rdma_accept(event->id, NULL));
		} else {
			CHECK(event->event == RDMA_CM_EVENT_ESTABLISHED);
			established++;
		}
		rdma_ack_cm_event(event);
	}
	await_rest();
	await_event(channel, RDMA_CM_EVENT_DISCONNECTED);
}

/* Both ends come to rest. The client then polls, between two lines that mark the place in a trace. */
CASE(rest_and_poll)
{
	if (is_server)
		return serve();

	struct rdma_cm_id *id;
	for (int count = 0; count < CONNECTIONS; count++) {
		id = resolve("7471");
		create_qp(id);
		CHECK(!rdma_connect(id, NULL));
		await_event(id->channel, RDMA_CM_EVENT_ESTABLISHED);
	}
	await_rest();

	puts("first poll");
	for (int count = 0; count < POLLS; count++)
		CHECK(!ibv_poll_cq(id->qp->recv_cq, 1, &(struct ibv_wc){0}));
	printf("last poll of %d\n", POLLS);

	CHECK(!rdma_disconnect(id));
	await_event(id->channel, RDMA_CM_EVENT_DISCONNECTED);
}
