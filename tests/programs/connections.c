/* rdma_cm within one process. */
#include "common.h"

#include <dlfcn.h>
#include <rdma/rsocket.h>

/* For calls that return -1 and set errno. */
#define FAILS(call, error) CHECK((errno = 0, (call) == -1) && errno == (error))

static void give_qp(struct rdma_cm_id *id)
{
	CHECK(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}}));
}

static struct rdma_cm_id *connect_to(const char *port)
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

static struct rdma_cm_id *id_on(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	return id;
}

static int bind_to(struct rdma_cm_id *id, const char *host, const char *port)
{
	return rdma_bind_addr(id, socket_address(host, port));
}

static int set_flag(struct rdma_cm_id *id, int name, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value));
}

/* The next request's id, which stays on the listener's channel. */
static struct rdma_cm_id *take_request(struct rdma_cm_id *listener)
{
	struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *id = event->id;
	CHECK(!rdma_ack_cm_event(event));
	return id;
}

/* Whether a socket address is written as `expected`, with its scope if it has one. */
static bool is_host(const struct sockaddr *given, const char *expected)
{
	char host[NI_MAXHOST];
	CHECK(!getnameinfo(given, sizeof(struct sockaddr_in6), host, sizeof(host), NULL, 0, NI_NUMERICHOST));
	if (strcmp(host, expected))
		fprintf(stderr, "%s in place of %s\n", host, expected);
	return !strcmp(host, expected);
}

static bool has_ends(struct rdma_cm_id *id, const char *local, const char *peer)
{
	return is_host(rdma_get_local_addr(id), local) && is_host(rdma_get_peer_addr(id), peer);
}

CASE(nobody_listens)
{
	struct rdma_cm_id *id = connect_to("7001");
	CHECK(next_event(id->channel, RDMA_CM_EVENT_REJECTED)->status == -ECONNRESET);
}

CASE(ports)
{
	struct rdma_cm_id *listener = listen_on("7001", 0), *client = connect_to("7001"), *server = answer(listener);
	CHECK(rdma_get_src_port(server) == htons(7001) && rdma_get_dst_port(server) == rdma_get_src_port(client));
	CHECK(rdma_bind_addr(new_id(), socket_address(address, "7001")) && errno == EADDRINUSE);
	CHECK(rdma_bind_addr(new_id(), socket_address("192.0.2.77", "7002")) && (errno == EADDRNOTAVAIL || errno == ENODEV));
	CHECK(!rdma_destroy_id(listener));
	listener = listen_on("7001", 0);
	connect_to("7001"), answer(listener);
	CHECK(!has_event(server));
}

CASE(wildcards)
{
	int yes = 1;
	struct rdma_cm_id *both = new_id(), *only_six = new_id();
	CHECK(!rdma_bind_addr(both, socket_address("::", "7001")) && !rdma_listen(both, 0));
	CHECK(!rdma_set_option(only_six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &yes, sizeof(yes)));
	CHECK(!rdma_bind_addr(only_six, socket_address("::", "7002")) && !rdma_listen(only_six, 0));
	connect_to("7001"), answer(both);
	await_event(connect_to("7002")->channel, RDMA_CM_EVENT_REJECTED);
	address = "::1";
	connect_to("7001"), answer(both);
	connect_to("7002"), answer(only_six);
}

CASE(simultaneous_disconnect)
{
	struct rdma_cm_id *listener = listen_on("7001", 0);
	for (int round = 0; round < 5; round++) {
		struct rdma_cm_id *ends[2] = {connect_to("7001")};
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
	connect_to("7001");
	CHECK(poll(&(struct pollfd){listener->channel->fd, POLLIN, 0}, 1, -1) == 1);
	await_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(!has_event(listener));
}

CASE(datagrams)
{
	struct rdma_cm_id *id;
	CHECK(rdma_create_id(NULL, &id, NULL, RDMA_PS_UDP) && errno == EOPNOTSUPP);
	CHECK(rsocket(AF_INET, SOCK_DGRAM, 0) == -1 && errno == EOPNOTSUPP);
}

CASE(request_depths)
{
	struct rdma_cm_id *listener = listen_on("7001", 0), *client = resolve("7001");
	give_qp(client);
	CHECK(!rdma_connect(client, &(struct rdma_conn_param){.initiator_depth = 0, .responder_resources = 16}));

	struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(event->param.conn.responder_resources == 0 && event->param.conn.initiator_depth == 16);

	/* The server may speak only after the ready-to-receive Read, which it must serve even so. */
	struct rdma_cm_id *server = event->id;
	struct ibv_wc completion;
	give_qp(server);
	CHECK(!rdma_accept(server, NULL));
	await_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!rdma_post_recvv(client, NULL, NULL, 0) && !rdma_post_sendv(server, NULL, NULL, 0, 0));
	CHECK(rdma_get_recv_comp(client, &completion) == 1 && completion.status == IBV_WC_SUCCESS);
}

CASE(backlog)
{
	struct rdma_cm_id *listener = listen_on("7001", 2), *clients[6], *servers[6];
	for (size_t i = 0; i < COUNT(clients); i++)
		clients[i] = connect_to("7001");

	/* Reading a request frees its slot, before any has been answered. */
	for (size_t i = 0; i < COUNT(servers); i++) {
		CHECK(poll(&(struct pollfd){listener->channel->fd, POLLIN, 0}, 1, 20000) == 1);
		servers[i] = take_request(listener);
	}
	for (size_t i = 0; i < COUNT(servers); i++) {
		give_qp(servers[i]);
		CHECK(!rdma_accept(servers[i], NULL));
	}
	for (size_t i = 0; i < COUNT(clients); i++)
		await_event(clients[i]->channel, RDMA_CM_EVENT_ESTABLISHED);
}

/* Listens until it is killed, and aims a queue pair so that it is called by number too. */
static struct rdma_cm_id *listen_for_flood(void)
{
	struct rdma_cm_id *listener = listen_on("7001", 0);
	printf("slot %u is ready\n", working_end().qp->qp_num >> 14);
	return listener;
}

CASE(rejects_all)
{
	for (struct rdma_cm_id *listener = listen_for_flood();;) {
		struct rdma_cm_id *id = take_request(listener);
		CHECK(!rdma_reject(id, NULL, 0) && !rdma_destroy_id(id));
		CHECK(!close(open("/dev/null", O_RDONLY)));
	}
}

CASE(never_looks)
{
	listen_for_flood();
	pause();
}

CASE(unread_requests)
{
	struct rdma_cm_id *listener = listen_on("7001", 0), *read_client = connect_to("7001"), *server = take_request(listener);
	struct rdma_cm_id *unread_client = connect_to("7001");
	struct rdma_event_channel *first = listener->channel, *second = rdma_create_event_channel();
	CHECK(poll(&(struct pollfd){first->fd, POLLIN, 0}, 1, -1) == 1);

	/* The unread one moves with its listener, and is rejected with it. The other outlives both. */
	CHECK(!rdma_migrate_id(listener, second) && !has_event(server) && has_event(listener));
	CHECK(!rdma_destroy_id(listener) && !poll(&(struct pollfd){second->fd, POLLIN, 0}, 1, 0));
	struct rdma_cm_event *event = next_event(unread_client->channel, RDMA_CM_EVENT_REJECTED);
	CHECK(event->status == -ECONNREFUSED && !event->param.conn.initiator_depth);

	give_qp(server);
	CHECK(!rdma_accept(server, NULL));
	await_event(read_client->channel, RDMA_CM_EVENT_ESTABLISHED);
}

CASE(destroyed_channel)
{
	struct rdma_cm_id *listener = listen_on("7001", 0), *client = connect_to("7001"), *server = take_request(listener);
	give_qp(server);
	CHECK(!rdma_accept(server, NULL));
	await_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);

	int descriptor = listener->channel->fd;
	rdma_destroy_event_channel(listener->channel);
	FAILS(fcntl(descriptor, F_GETFD), EBADF);
	CHECK(!bind_to(new_id(), address, "7001"));
	await_event(client->channel, RDMA_CM_EVENT_DISCONNECTED);

	rdma_destroy_qp(server);
	CHECK(!rdma_destroy_id(server) && !rdma_destroy_id(listener));
}

CASE(calls_out_of_turn)
{
	struct sockaddr unspecified = {.sa_family = AF_UNSPEC}, local_socket = {.sa_family = AF_UNIX};
	struct rdma_cm_id *id = new_id();
	FAILS(rdma_bind_addr(id, &local_socket), EINVAL);
	FAILS(rdma_resolve_addr(id, &unspecified, socket_address(address, "7001"), 1000), EINVAL);
	FAILS(rdma_resolve_addr(id, socket_address("::", "0"), socket_address("127.0.0.1", "7001"), 1000), EINVAL);
	FAILS(rdma_resolve_route(id, 1000), EINVAL);
	FAILS(rdma_disconnect(id), EINVAL);
	FAILS(rdma_notify(id, IBV_EVENT_COMM_EST), EINVAL);
	FAILS(rdma_set_local_ece(id, &(struct ibv_ece){.vendor_id = 0}), EINVAL);

	CHECK(!bind_to(id, "0.0.0.0", "7001") && !id->verbs && rdma_get_peer_addr(id)->sa_family == AF_INET);
	FAILS(bind_to(id, "0.0.0.0", "7002"), EINVAL);
	FAILS(rdma_resolve_addr(id, NULL, socket_address("::1", "7001"), 1000), EINVAL);

	CHECK(!rdma_listen(id, 0));
	FAILS(rdma_listen(id, 0), EINVAL);
	FAILS(rdma_resolve_addr(id, NULL, socket_address(address, "7001"), 1000), EINVAL);
	FAILS(rdma_disconnect(id), EINVAL);

	struct rdma_cm_id *client = connect_to("7001"), *server = take_request(id);
	FAILS(rdma_connect(client, NULL), EINVAL);
	give_qp(server);
	CHECK(!rdma_disconnect(server));
	FAILS(rdma_accept(server, &(struct rdma_conn_param){.initiator_depth = 254}), EINVAL);
	CHECK(!rdma_accept(server, NULL) && !rdma_notify(server, IBV_EVENT_COMM_EST));
	FAILS(rdma_accept(server, NULL), EINVAL);
	FAILS(rdma_reject(server, NULL, 0), EINVAL);
}

CASE(failed_accept)
{
	struct rdma_cm_id *listener = listen_on("7001", 0), *client = connect_to("7001"), *server = take_request(listener);
	FAILS(rdma_accept(server, &(struct rdma_conn_param){.qp_num = 1}), EINVAL);
	CHECK(poll(&(struct pollfd){client->channel->fd, POLLIN, 0}, 1, 20000) == 1);
	await_event(client->channel, RDMA_CM_EVENT_REJECTED);

	/* The next request shows that the server has seen the first client go, as both come over one link. */
	client = connect_to("7001");
	server = take_request(listener);
	rdma_destroy_qp(client);
	CHECK(!rdma_destroy_id(client));
	connect_to("7001");
	take_request(listener);

	struct ibv_wc completion;
	give_qp(server);
	CHECK(!rdma_post_recvv(server, NULL, NULL, 0));
	FAILS(rdma_accept(server, NULL), ECONNRESET);
	CHECK(ibv_poll_cq(server->recv_cq, 1, &completion) == 1 && completion.status == IBV_WC_WR_FLUSH_ERR);
}

CASE(reuseaddr)
{
	struct rdma_cm_id *first = new_id(), *second = new_id();
	CHECK(!bind_to(first, address, "7001") && !set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1));
	FAILS(bind_to(second, address, "7001"), EADDRINUSE);

	CHECK(!set_flag(first, RDMA_OPTION_ID_REUSEADDR, 1) && !bind_to(second, address, "7001"));
	FAILS(set_flag(first, RDMA_OPTION_ID_REUSEADDR, 0), EINVAL);
	FAILS(rdma_listen(first, 0), EADDRINUSE);

	CHECK(!rdma_destroy_id(second) && !rdma_listen(first, 0));
	FAILS(set_flag(first, RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
	second = new_id();
	CHECK(!set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1));
	FAILS(bind_to(second, address, "7001"), EADDRINUSE);
}

CASE(afonly_after_bind)
{
	struct rdma_cm_id *listener = new_id();
	CHECK(!bind_to(listener, "::", "7001"));
	FAILS(bind_to(new_id(), "0.0.0.0", "7001"), EADDRINUSE);
	CHECK(!set_flag(listener, RDMA_OPTION_ID_AFONLY, 1) && !rdma_listen(listener, 0));
	FAILS(set_flag(listener, RDMA_OPTION_ID_AFONLY, 0), EINVAL);

	struct rdma_cm_id *four = listen_on("7001", 0);
	connect_to("7001"), answer(four);
}

/* Run with net.ipv6.bindv6only set. */
CASE(bindv6only)
{
	struct rdma_cm_id *both = new_id();
	CHECK(!bind_to(new_id(), "::", "7001") && !bind_to(new_id(), "0.0.0.0", "7001"));
	CHECK(!set_flag(both, RDMA_OPTION_ID_AFONLY, 0) && !bind_to(both, "::", "7002"));
	FAILS(bind_to(new_id(), "0.0.0.0", "7002"), EADDRINUSE);
}

CASE(address_forms)
{
	struct rdma_cm_id *listener = new_id();
	CHECK(!bind_to(listener, "::", "7001") && !rdma_listen(listener, 0));

	/* The destination, the two ends that the client sees, and those that the server sees. */
	static const char *const rows[][5] = {
		{"127.8.9.10", "127.0.0.1", "127.8.9.10", "127.8.9.10", "127.0.0.1"},
		{"0.0.0.0", "127.0.0.1", "127.0.0.1", "127.0.0.1", "127.0.0.1"},
		{"::", "::1", "::1", "::1", "::1"},
		{"::ffff:127.0.0.1", "::ffff:127.0.0.1", "::ffff:127.0.0.1", "127.0.0.1", "127.0.0.1"},
	};
	for (size_t i = 0; i < COUNT(rows); i++) {
		address = rows[i][0];
		CHECK(has_ends(connect_to("7001"), rows[i][1], rows[i][2]));
		CHECK(has_ends(answer(listener), rows[i][3], rows[i][4]));
	}

	struct rdma_cm_id *lost = new_id();
	CHECK(!rdma_resolve_addr(lost, NULL, socket_address("192.0.2.77", "7001"), 1000));
	CHECK(next_event(lost->channel, RDMA_CM_EVENT_ADDR_ERROR)->status == -ENETUNREACH);
	CHECK(is_host(rdma_get_peer_addr(lost), "192.0.2.77"));
}

/* Run with fe80::7 on the interface va, and not on vb. */
CASE(link_local)
{
	FAILS(bind_to(new_id(), "fe80::7", "7001"), EINVAL);
	FAILS(bind_to(new_id(), "fe80::7%vb", "7001"), ENODEV);

	struct rdma_cm_id *lost = new_id(), *wildcard = new_id();
	CHECK(!rdma_resolve_addr(lost, NULL, socket_address("fe80::7%vb", "7001"), 1000));
	CHECK(next_event(lost->channel, RDMA_CM_EVENT_ADDR_ERROR)->status == -ENODEV);

	address = "fe80::7%va";
	struct rdma_cm_id *listener = listen_on("7001", 0);
	CHECK(is_host(rdma_get_local_addr(listener), address));
	CHECK(has_ends(connect_to("7001"), address, address) && has_ends(answer(listener), address, address));

	CHECK(!bind_to(wildcard, "::", "7002") && !rdma_listen(wildcard, 0));
	connect_to("7002");
	CHECK(has_ends(answer(wildcard), address, address));
}

/* Run on a link that has no loopback address. The server is given its own address, and the client the server's. */
CASE(loopback_stays_on_the_host)
{
	const char *server_address = address;
	if (!is_server) {
		await_event(connect_to("7001")->channel, RDMA_CM_EVENT_REJECTED);
		await_event(connect_to("7002")->channel, RDMA_CM_EVENT_ESTABLISHED);
		return;
	}
	address = "127.0.0.1";
	struct rdma_cm_id *listener = listen_on("7001", 0);
	CHECK(is_host(rdma_get_local_addr(listener), "127.0.0.1"));
	connect_to("7001"), answer(listener);

	address = server_address;
	await_event(answer(listen_on("7002", 0))->channel, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(!has_event(listener));
}

CASE(scan_for_a_port)
{
	listen_on("7001", 0);
	for (int i = 0; i < 100; i++)
		FAILS(bind_to(new_id(), address, "7001"), EADDRINUSE);
}

CASE(every_ephemeral_port)
{
	static struct rdma_cm_id *ids[60999 - 32768 + 1];
	static bool is_taken[1 << 16];
	struct rdma_event_channel *channel = rdma_create_event_channel();
	for (size_t i = 0; i < COUNT(ids); i++) {
		ids[i] = id_on(channel);
		CHECK(!rdma_resolve_addr(ids[i], NULL, socket_address(address, "7001"), 1000));
		int port = ntohs(rdma_get_src_port(ids[i]));
		CHECK(port >= 32768 && port <= 60999 && !is_taken[port]);
		is_taken[port] = true;
	}
	struct rdma_cm_id *last = id_on(channel);
	FAILS(bind_to(last, address, "0"), EADDRNOTAVAIL);

	/* Each has an unread event, which goes with it. */
	for (size_t i = COUNT(ids) - 1; i > 0; i--)
		CHECK(!rdma_destroy_id(ids[i]));
	CHECK(next_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED)->id == ids[0] && !has_event(last));
	CHECK(!bind_to(last, address, "0"));
}

/* Accepts a request, and leaves its id on the listener's channel. */
static struct rdma_cm_id *answer_in_place(struct rdma_cm_id *listener, struct rdma_cm_id *client)
{
	struct rdma_cm_id *server = take_request(listener);
	give_qp(server);
	CHECK(!rdma_accept(server, NULL));
	await_event(server->channel, RDMA_CM_EVENT_ESTABLISHED);
	await_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	return server;
}

static void disconnect(struct rdma_cm_id *first, struct rdma_cm_id *second)
{
	CHECK(!rdma_disconnect(first));
	await_event(second->channel, RDMA_CM_EVENT_DISCONNECTED);
	await_event(first->channel, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(timewait_exit)
{
	struct rdma_cm_id *listener = listen_on("7001", 0);

	/* As Ceph does, each end has a channel of its own. */
	struct rdma_cm_id *ceph_client = connect_to("7001"), *ceph_server = answer(listener);
	await_event(ceph_client->channel, RDMA_CM_EVENT_ESTABLISHED);
	disconnect(ceph_client, ceph_server);
	CHECK(!rdma_disconnect(ceph_server));

	/* This server never answers the disconnect. */
	struct rdma_cm_id *client = connect_to("7001");
	disconnect(client, answer_in_place(listener, client));

	/* As tgt does, these stay with their listener and disconnect, one after its peer and one before. */
	client = connect_to("7001");
	struct rdma_cm_id *answering = answer_in_place(listener, client);
	struct rdma_cm_id *last_client = connect_to("7001"), *asking = answer_in_place(listener, last_client);
	disconnect(client, answering);
	disconnect(asking, last_client);
	CHECK(!rdma_disconnect(answering));

	struct rdma_cm_id *due[] = {asking, answering};
	for (size_t i = 0; i < COUNT(due); i++) {
		CHECK(poll(&(struct pollfd){listener->channel->fd, POLLIN, 0}, 1, 20000) == 1);
		struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_TIMEWAIT_EXIT);
		CHECK(event->id == due[i] && !event->status && !rdma_ack_cm_event(event));
	}
	CHECK(!has_event(listener) && !has_event(ceph_client) && !has_event(ceph_server));
}

CASE(getaddrinfo_results)
{
	struct rdma_addrinfo *info, hints = {.ai_flags = RAI_NUMERICHOST};
	static const char *const hosts[] = {"127.0.0.1", "::1", "::ffff:127.0.0.1", "fe80::7%lo"};
	for (size_t i = 0; i < COUNT(hosts); i++) {
		CHECK(!rdma_getaddrinfo(hosts[i], "7001", &hints, &info));
		CHECK(is_host(info->ai_dst_addr, hosts[i]) && info->ai_family == info->ai_dst_addr->sa_family);
		CHECK(!info->ai_flags && !info->ai_src_len && info->ai_port_space == RDMA_PS_TCP);
		rdma_freeaddrinfo(info);
	}
	CHECK(rdma_getaddrinfo("no number", "7001", &hints, &info) == EAI_NONAME);
	hints.ai_family = AF_UNIX;
	CHECK(rdma_getaddrinfo("127.0.0.1", "7001", &hints, &info) == EAI_FAMILY);
	FAILS(rdma_getaddrinfo(NULL, NULL, NULL, &info), EINVAL);

	hints = (struct rdma_addrinfo){.ai_flags = RAI_PASSIVE, .ai_family = AF_INET6};
	CHECK(!rdma_getaddrinfo(NULL, "7001", &hints, &info));
	CHECK(info->ai_flags == RAI_PASSIVE && is_host(info->ai_src_addr, "::") && !info->ai_dst_len);
}

/* What rdma-core 60 added, which the system's headers may lack. */
enum { EVENT_ADDRINFO_RESOLVED = 16, EVENT_USER = 18, FLAG_SA = 0x10, FLAG_DNS = 0x20 };

static void *added_call(const char *name)
{
	void *function = dlvsym(RTLD_DEFAULT, name, "RDMACM_1.4");
	CHECK(function);
	return function;
}

CASE(resolve_addrinfo)
{
	int (*resolve_info)(struct rdma_cm_id *, const char *, const char *, const struct rdma_addrinfo *) =
		added_call("rdma_resolve_addrinfo");
	int (*query_info)(struct rdma_cm_id *, struct rdma_addrinfo **) = added_call("rdma_query_addrinfo");
	struct rdma_addrinfo *info, hints = {.ai_flags = FLAG_DNS | RAI_NUMERICHOST};
	struct rdma_cm_id *id = new_id();

	FAILS(query_info(id, &info), ENOENT);
	FAILS(resolve_info(id, "no number", "7001", &hints), ENOENT);
	FAILS(resolve_info(id, NULL, "7001", &(struct rdma_addrinfo){.ai_flags = FLAG_SA}), EOPNOTSUPP);
	CHECK(!has_event(id));

	CHECK(!resolve_info(id, "127.0.0.1", "7001", &hints));
	FAILS(resolve_info(id, "127.0.0.2", "7001", &hints), EBUSY);
	await_event(id->channel, (int)EVENT_ADDRINFO_RESOLVED);
	CHECK(!query_info(id, &info) && is_host(info->ai_dst_addr, "127.0.0.1"));
	rdma_freeaddrinfo(info);
	FAILS(query_info(id, &info), ENOENT);

	id = id_on(NULL);
	CHECK(!resolve_info(id, "::1", "7001", &hints) && (int)id->event->event == EVENT_ADDRINFO_RESOLVED);
	CHECK(!rdma_destroy_id(id));
}

CASE(write_cm_event)
{
	int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) = added_call("rdma_write_cm_event");
	struct rdma_cm_id *id = new_id(), *request;
	uint64_t written = 0x0123456789abcdef;
	FAILS(write_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), EINVAL);
	CHECK(!write_event(id, EVENT_USER, -5, written) && has_event(id));
	struct rdma_cm_event *event = next_event(id->channel, (int)EVENT_USER);
	CHECK(event->id == id && event->status == -5 && !memcmp(&event->param, &written, sizeof(written)));

	/* It wakes a synchronous listener, which must not take it for a request. */
	id = id_on(NULL);
	CHECK(!rdma_listen(id, 0) && !write_event(id, EVENT_USER, 0, 0));
	FAILS(rdma_get_request(id, &request), EINVAL);
	CHECK((int)id->event->event == EVENT_USER && !rdma_destroy_id(id));
}

CASE(synchronous_ids)
{
	struct rdma_cm_id *id = id_on(NULL);
	FAILS(rdma_migrate_id(id, NULL), EINVAL);
	FAILS(rdma_migrate_id(id, id->channel), EINVAL);
	FAILS(rdma_resolve_addr(id, NULL, socket_address("192.0.2.77", "7001"), 1000), ENETUNREACH);
	CHECK(id->event->event == RDMA_CM_EVENT_ADDR_ERROR);

	CHECK(!rdma_resolve_addr(id, NULL, socket_address(address, "7001"), 1000) && !rdma_resolve_route(id, 1000));
	give_qp(id);
	FAILS(rdma_connect(id, NULL), ECONNREFUSED);
	CHECK(id->event->event == RDMA_CM_EVENT_REJECTED && !rdma_disconnect(id));

	CHECK(!rdma_migrate_id(id, rdma_create_event_channel()) && !id->event);

	id = new_id();
	CHECK(!rdma_migrate_id(id, NULL) && !rdma_resolve_addr(id, NULL, socket_address(address, "7001"), 1000));
	CHECK(id->event->event == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_destroy_id(id));
}

static in_addr_t source_of_resolved_id(void)
{
	struct rdma_cm_id *id = resolve("7471");
	in_addr_t source = id->route.addr.src_sin.sin_addr.s_addr;
	struct rdma_event_channel *channel = id->channel;
	CHECK(!rdma_destroy_id(id));
	rdma_destroy_event_channel(channel);
	return source;
}

/* The address is this host's at first, and then that of the namespace `far`. */
CASE(address_moves_away)
{
	/* Many times, so that the device also learns of a move in the middle of a call. */
	for (int move = 0; move < 10; move++) {
		while (source_of_resolved_id() != inet_addr(address))
			usleep(1000);
		CHECK(!system("ip addr del 198.18.0.9/24 dev va && ip -n far addr add 198.18.0.9/24 dev vb"));

		in_addr_t source;
		do
			source = source_of_resolved_id();
		while (source == inet_addr(address));
		CHECK(source == inet_addr("198.18.0.1"));

		CHECK(!system("ip -n far addr del 198.18.0.9/24 dev vb && ip addr add 198.18.0.9/24 dev va"));
	}
}
