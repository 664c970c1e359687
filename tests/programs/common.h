/* What the test programs share. Each is a list of cases, run as `PROGRAM ROLE ADDRESS CASE`. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <rdma/rdma_verbs.h>

#define CHECK(condition)                                                                             \
	do {                                                                                         \
		if (!(condition)) {                                                                  \
			fprintf(stderr, "%s:%d: %s (errno: %m)\n", __FILE__, __LINE__, #condition);  \
			_exit(1);                                                                    \
		}                                                                                    \
	} while (0)
#define REFUSED(call, error) CHECK((errno = 0, !(call)) && errno == (error))
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

enum {
	ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	DEPTH = 256,
};

static bool is_server;
static const char *address;

struct remote {
	uint64_t address;
	uint32_t key;
};

/* One end of a connection. */
struct end {
	struct rdma_cm_id *id;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *memory;
	struct remote peer;
};

static inline double seconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* Waits until another process has made a file in the working directory. */
static inline void await_file(const char *name)
{
	while (access(name, F_OK))
		usleep(1000);
}

static inline uint8_t pattern(size_t at, unsigned seed)
{
	return (at * 2654435761u >> 13) + (at >> 24) + seed;
}

static inline void fill(uint8_t *bytes, size_t len, unsigned seed)
{
	for (size_t at = 0; at < len; at++)
		bytes[at] = pattern(at, seed);
}

static inline bool holds(const uint8_t *bytes, size_t len, unsigned seed)
{
	for (size_t at = 0; at < len; at++)
		if (bytes[at] != pattern(at, seed))
			return false;
	return true;
}

static inline struct ibv_context *open_weft(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0] && !strcmp(ibv_get_device_name(devices[0]), "weft0"));
	struct ibv_context *context = ibv_open_device(devices[0]);
	CHECK(context);
	ibv_free_device_list(devices);
	return context;
}

static inline bool is_roce(struct ibv_context *context)
{
	return context->device->transport_type == IBV_TRANSPORT_IB;
}

static inline enum ibv_mtu active_mtu(struct ibv_context *context)
{
	struct ibv_port_attr port;
	CHECK(!ibv_query_port(context, 1, &port));
	return port.active_mtu;
}

/* Gives an end everything but its queue pair, and returns the attributes for that. */
static inline struct ibv_qp_init_attr equip(struct end *end, struct ibv_context *context, size_t size)
{
	CHECK(end->pd = ibv_alloc_pd(context));
	/* The plug-in has no completion channels. */
	CHECK((end->channel = ibv_create_comp_channel(context)) || getenv("RDMAV_DRIVERS"));
	CHECK(end->cq = ibv_create_cq(context, 2 * DEPTH, NULL, end->channel, 0));
	CHECK((end->memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
	CHECK(end->mr = ibv_reg_mr(end->pd, end->memory, size, ALL_RIGHTS | IBV_ACCESS_MW_BIND));
	return (struct ibv_qp_init_attr){
		.send_cq = end->cq, .recv_cq = end->cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, DEPTH, 4, 4, 64}};
}

static inline struct sockaddr *socket_address(const char *host, const char *port)
{
	struct addrinfo *found;
	CHECK(!getaddrinfo(host, port, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found));
	return found->ai_addr;
}

/* The next event, which must be of this kind. The caller acknowledges it. */
static inline struct rdma_cm_event *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	struct rdma_cm_event *event;
	CHECK(!rdma_get_cm_event(channel, &event));
	if (event->event != kind)
		fprintf(stderr, "%s (%d) in place of %s\n", rdma_event_str(event->event), event->status, rdma_event_str(kind));
	CHECK(event->event == kind);
	return event;
}

static inline void await_event(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	rdma_ack_cm_event(next_event(channel, kind));
}

static inline struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	return id;
}

static inline struct rdma_cm_id *listen_on(const char *port, int backlog)
{
	struct rdma_cm_id *id = new_id();
	CHECK(!rdma_bind_addr(id, socket_address(address, port)) && !rdma_listen(id, backlog));
	return id;
}

static inline struct rdma_cm_id *resolve(const char *port)
{
	struct rdma_cm_id *id = new_id();
	CHECK(!rdma_resolve_addr(id, NULL, socket_address(address, port), 20000));
	await_event(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, 20000));
	await_event(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
}

/* Connects the two roles by rdma_cm. Each has `size` bytes that the other may use. */
static inline struct end meet(size_t size)
{
	static struct rdma_cm_id *listener;
	struct end end = {0};
	struct rdma_cm_event *event;
	if (is_server) {
		listener = listener ? listener : listen_on("7471", 0);
		event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
		memcpy(&end.peer, event->param.conn.private_data, sizeof(end.peer));
		end.id = event->id;
		rdma_ack_cm_event(event);
		CHECK(!rdma_migrate_id(end.id, rdma_create_event_channel()));
	} else {
		end.id = resolve("7471");
	}
	struct ibv_qp_init_attr attributes = equip(&end, end.id->verbs, size);
	CHECK(!rdma_create_qp(end.id, end.pd, &attributes));
	end.qp = end.id->qp;
	struct remote own = {(uintptr_t)end.memory, end.mr->rkey};
	struct rdma_conn_param offer = {&own, sizeof(own), .responder_resources = 8, .initiator_depth = 8, .rnr_retry_count = 7};
	CHECK(!(is_server ? rdma_accept : rdma_connect)(end.id, &offer));
	event = next_event(end.id->channel, RDMA_CM_EVENT_ESTABLISHED);
	if (!is_server)
		memcpy(&end.peer, event->param.conn.private_data, sizeof(end.peer));
	rdma_ack_cm_event(event);

	/* rdma_cm has a Send that finds no receive wait for 655 ms. This shortens that, unless the queue pair has failed. */
	if (is_roce(end.id->verbs))
		ibv_modify_qp(end.qp, &(struct ibv_qp_attr){.min_rnr_timer = 12}, IBV_QP_MIN_RNR_TIMER);
	return end;
}

/* The path to this host. Only RoCE needs a GID for that. */
static inline struct ibv_ah_attr own_path(struct ibv_context *context)
{
	struct ibv_ah_attr path = {.port_num = 1, .is_global = is_roce(context)};
	if (path.is_global)
		CHECK(!ibv_query_gid(context, 1, 0, &path.grh.dgid));
	return path;
}

/* Connects a queue pair by number to one at the end of a path. */
static inline void aim_along(struct ibv_qp *qp, struct ibv_ah_attr path, uint32_t peer, uint8_t rnr_retry)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_RIGHTS,
				   .path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .ah_attr = path,
				   .min_rnr_timer = 12, .max_dest_rd_atomic = 8, .max_rd_atomic = 8, .timeout = 14,
				   .retry_cnt = 7, .rnr_retry = rnr_retry};
	bool is_rc = qp->qp_type == IBV_QPT_RC;
	int responder = is_rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0;
	int requester = is_rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0;

	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | responder));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | requester));
}

/* Likewise to one on this host. */
static inline void aim(struct ibv_qp *qp, uint32_t peer, uint8_t rnr_retry)
{
	aim_along(qp, own_path(qp->context), peer, rnr_retry);
}

static inline struct end lone_end(struct ibv_context *context, size_t size)
{
	struct end end = {0};
	struct ibv_qp_init_attr attributes = equip(&end, context, size);
	CHECK(end.qp = ibv_create_qp(end.pd, &attributes));
	return end;
}

static inline void join(struct end *a, struct end *b, uint8_t rnr_retry)
{
	a->peer = (struct remote){(uintptr_t)b->memory, b->mr->rkey};
	b->peer = (struct remote){(uintptr_t)a->memory, a->mr->rkey};
	aim(a->qp, b->qp->qp_num, rnr_retry);
	if (a != b)
		aim(b->qp, a->qp->qp_num, rnr_retry);
}

static inline struct ibv_sge piece(const struct end *end, size_t at, size_t len)
{
	return (struct ibv_sge){(uintptr_t)end->memory + at, len, end->mr->lkey};
}

static inline void post_request(struct end *end, struct ibv_send_wr request)
{
	struct ibv_send_wr *bad;
	request.send_flags |= IBV_SEND_SIGNALED;
	CHECK(!(errno = ibv_post_send(end->qp, &request, &bad)));
}

/* Moves `len` bytes that lie at the same offset in both ends' memory. */
static inline void post(struct end *end, enum ibv_wr_opcode opcode, size_t at, size_t len)
{
	struct ibv_sge sge = piece(end, at, len);
	post_request(end, (struct ibv_send_wr){.wr_id = at, .sg_list = &sge, .num_sge = 1, .opcode = opcode, .imm_data = 77,
					       .wr.rdma = {end->peer.address + at, end->peer.key}});
}

static inline void post_receive(struct end *end, size_t at, size_t len)
{
	struct ibv_sge sge = piece(end, at, len);
	struct ibv_recv_wr request = {.wr_id = at, .sg_list = &sge, .num_sge = 1}, *bad;
	CHECK(!(errno = ibv_post_recv(end->qp, &request, &bad)));
}

static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &completion)))
		;
	CHECK(count == 1);
	return completion;
}

static inline struct ibv_wc complete(struct end *end, enum ibv_wc_status status)
{
	struct ibv_wc completion = next_completion(end->cq);
	if (completion.status != status)
		fprintf(stderr, "%s in place of %s\n", ibv_wc_status_str(completion.status), ibv_wc_status_str(status));
	CHECK(completion.status == status);
	return completion;
}

static inline struct ibv_wc perform(struct end *end, enum ibv_wr_opcode opcode, size_t at, size_t len)
{
	post(end, opcode, at, len);
	return complete(end, IBV_WC_SUCCESS);
}

/* Opens the device, connects a queue pair to itself, and checks that a Write over it arrives. */
static inline struct end working_end(void)
{
	struct end end = lone_end(open_weft(), 8192);
	join(&end, &end, 7);
	fill(end.memory, 4096, 1);
	end.peer.address += 4096;
	perform(&end, IBV_WR_RDMA_WRITE, 0, 4096);
	CHECK(holds(end.memory + 4096, 4096, 1));
	return end;
}

/* An empty message, which tells the peer that a step is over. */
static inline void nod(struct end *end)
{
	perform(end, IBV_WR_SEND, 0, 0);
}

static inline void await_nod(struct end *end)
{
	post_receive(end, 0, 0);
	complete(end, IBV_WC_SUCCESS);
}

static inline void await_async_event(struct ibv_context *context, enum ibv_event_type kind)
{
	struct ibv_async_event event;
	CHECK(poll(&(struct pollfd){context->async_fd, POLLIN, 0}, 1, -1) == 1 && !ibv_get_async_event(context, &event));
	if (event.event_type != kind)
		fprintf(stderr, "%s in place of %s\n", ibv_event_type_str(event.event_type), ibv_event_type_str(kind));
	CHECK(event.event_type == kind);
	ibv_ack_async_event(&event);
}

/*
 * Unmaps memory, and keeps the hole from joining the free space below it. Otherwise the next large mapping would cover the
 * hole, and weft's thread may make one at any time.
 */
static inline void make_hole(uint8_t *start, size_t len)
{
	size_t page = getpagesize();
	void *fence = mmap(start - page, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	CHECK(fence != MAP_FAILED || errno == EEXIST);
	CHECK(!munmap(start, len));
}

/* The start of one of the process's mappings whose name holds this text, counted from 0, or NULL. */
static inline void *find_mapping(const char *name, int number, size_t *size)
{
	char line[512];
	size_t start = 0, end = 0;
	FILE *maps = fopen("/proc/self/maps", "r");
	CHECK(maps);
	while (!start && fgets(line, sizeof(line), maps))
		if (strstr(line, name) && !number--)
			CHECK(sscanf(line, "%zx-%zx", &start, &end) == 2);
	fclose(maps);
	*size = end - start;
	return (void *)start;
}

struct named_case {
	const char *name;
	void (*run)(void);
};

#define CASE(name)                                                                                                  \
	static void name(void);                                                                                     \
	static const struct named_case __attribute__((used, section("cases"))) name##_case = {#name, name};         \
	static void name(void)

int main(int argc, char **argv)
{
	extern const struct named_case __start_cases[], __stop_cases[];
	CHECK(argc == 4);
	is_server = !strcmp(argv[1], "server");
	address = argv[2];
	setvbuf(stdout, NULL, _IOLBF, 0);
	for (const struct named_case *each = __start_cases; each < __stop_cases; each++)
		if (!strcmp(each->name, argv[3]))
			return each->run(), 0;
	CHECK(!"a known case");
}
