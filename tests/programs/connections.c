/* rdma_cm within one process. */
#include "common.h"

#include <rdma/rsocket.h>

static void give_qp(struct rdma_cm_id *id)
{
	CHECK(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}}));
}

static struct rdma_cm_id *dial(const char *port)
{
	struct rdma_cm_id *id = resolve(port);
	give_qp(id);
	CHECK(!rdma_connect(id, NULL));
	return id;
}

static struct rdma_cm_id *answer(struct rdma_cm_id *listener)
{
	struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *id = event->id;
	CHECK(event->listen_id == listener && !rdma_ack_cm_event(event) && !rdma_migrate_id(id, rdma_create_event_channel()));
	give_qp(id);
	CHECK(!rdma_accept(id, NULL));
	await_event(id->channel, RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

static bool has_event(struct rdma_cm_id *id)
{
	return poll(&(struct pollfd){id->channel->fd, POLLIN, 0}, 1, 100);
}

CASE(nobody_listens)
{
	struct rdma_cm_id *id = dial("7001");
	CHECK(next_event(id->channel, RDMA_CM_EVENT_REJECTED)->status == -ECONNRESET);
}

CASE(ports)
{
	struct rdma_cm_id *listener = listen_on("7001", 0), *client = dial("7001"), *server = answer(listener);
	CHECK(rdma_get_src_port(server) == htons(7001) && rdma_get_dst_port(server) == rdma_get_src_port(client));
	CHECK(rdma_bind_addr(new_id(), socket_address(address, "7001")) && errno == EADDRINUSE);
	CHECK(rdma_bind_addr(new_id(), socket_address("192.0.2.77", "7002")) && (errno == EADDRNOTAVAIL || errno == ENODEV));
	CHECK(!rdma_destroy_id(listener));
	listener = listen_on("7001", 0);
	dial("7001"), answer(listener);
	CHECK(!has_event(server));
}

CASE(wildcards)
{
	int yes = 1;
	struct rdma_cm_id *both = new_id(), *only_six = new_id();
	CHECK(!rdma_bind_addr(both, socket_address("::", "7001")) && !rdma_listen(both, 0));
	CHECK(!rdma_set_option(only_six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &yes, sizeof(yes)));
	CHECK(!rdma_bind_addr(only_six, socket_address("::", "7002")) && !rdma_listen(only_six, 0));
	dial("7001"), answer(both);
	await_event(dial("7002")->channel, RDMA_CM_EVENT_REJECTED);
	address = "::1";
	dial("7001"), answer(both);
	dial("7002"), answer(only_six);
}

CASE(simultaneous_disconnect)
{
	struct rdma_cm_id *listener = listen_on("7001", 0);
	for (int round = 0; round < 5; round++) {
		struct rdma_cm_id *ends[2] = {dial("7001")};
		ends[1] = answer(listener);
		await_event(ends[0]->channel, RDMA_CM_EVENT_ESTABLISHED);
		CHECK(!rdma_disconnect(ends[0]) && !rdma_disconnect(ends[1]));
		for (int i = 0; i < 2; i++) {
			await_event(ends[i]->channel, RDMA_CM_EVENT_DISCONNECTED);
			CHECK(!rdma_disconnect(ends[i]) && !has_event(ends[i]));
			rdma_destroy_qp(ends[i]);
			CHECK(!rdma_destroy_id(ends[i]));
		}
	}
}

CASE(nonblocking_channel)
{
	struct rdma_cm_id *listener = listen_on("7001", 0);
	struct rdma_cm_event *event;
	CHECK(!fcntl(listener->channel->fd, F_SETFL, O_NONBLOCK));
	CHECK(rdma_get_cm_event(listener->channel, &event) && errno == EAGAIN);
	dial("7001");
	CHECK(poll(&(struct pollfd){listener->channel->fd, POLLIN, 0}, 1, -1) == 1);
	await_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(!has_event(listener));
}

CASE(datagrams_and_rsockets)
{
	struct rdma_cm_id *id;
	CHECK(rdma_create_id(NULL, &id, NULL, RDMA_PS_UDP) && errno == EOPNOTSUPP);
	CHECK(rsocket(AF_INET, SOCK_STREAM, 0) == -1 && errno == EOPNOTSUPP);
}
