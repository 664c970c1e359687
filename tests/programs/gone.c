/* Registered memory that is taken away or protected while it is in use. */
#include "common.h"

enum { PAGE = 4096, SIZE = 64 * PAGE };

enum way { UNMAP, TRUNCATE, PROTECT_PRIVATE, PROTECT_SHARED, WAYS };

/* The client posts `opcode`, and one end's memory has gone. */
static const struct access {
	enum ibv_wr_opcode opcode;
	bool is_at_server;
	enum ibv_wc_status status;
} accesses[] = {
	{IBV_WR_RDMA_WRITE, true, IBV_WC_REM_ACCESS_ERR},
	{IBV_WR_RDMA_WRITE, false, IBV_WC_LOC_PROT_ERR},
	{IBV_WR_RDMA_READ, true, IBV_WC_REM_ACCESS_ERR},
	{IBV_WR_RDMA_READ, false, IBV_WC_LOC_PROT_ERR},
	{IBV_WR_SEND, true, IBV_WC_REM_OP_ERR},
	{IBV_WR_SEND, false, IBV_WC_LOC_PROT_ERR},
	{IBV_WR_ATOMIC_FETCH_AND_ADD, true, IBV_WC_REM_ACCESS_ERR},
	{IBV_WR_ATOMIC_FETCH_AND_ADD, false, IBV_WC_LOC_PROT_ERR},
};

static void crash(int signal)
{
	CHECK(!signal);
}

/* Takes away the page at `at`, and with a file all that follows. */
static void take_away(enum way way, uint8_t *memory, int file, size_t at)
{
	if (way == UNMAP)
		make_hole(memory + at, PAGE);
	else if (way == TRUNCATE)
		CHECK(!ftruncate(file, at));
	else
		CHECK(!mprotect(memory + at, PAGE, PROT_NONE));
}

static void post_access(struct end *end, enum ibv_wr_opcode opcode, size_t len)
{
	struct ibv_sge sge = piece(end, 0, len);
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		post_request(end, (struct ibv_send_wr){.sg_list = &sge, .num_sge = 1, .opcode = opcode,
						       .wr.atomic = {end->peer.address, 0, 0, end->peer.key}});
	else
		post(end, opcode, 0, len);
}

/* Waits for the connection to end, and returns how a receive completed. Only polling lends this thread to the engine. */
static enum ibv_wc_status serve(struct end *end, bool is_polling)
{
	struct ibv_wc completion = {.status = IBV_WC_GENERAL_ERR};
	while (is_polling && !poll(&(struct pollfd){end->id->channel->fd, POLLIN, 0}, 1, 0))
		ibv_poll_cq(end->cq, 1, &completion);
	await_event(end->id->channel, RDMA_CM_EVENT_DISCONNECTED);
	/* On RoCE only this flushes the receive. */
	if (is_roce(end->id->verbs))
		CHECK(!rdma_disconnect(end->id));
	ibv_poll_cq(end->cq, 1, &completion);
	return completion.status;
}

static void try_access(const struct access *access, enum way way, size_t len, bool is_polling)
{
	bool is_atomic = access->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
	bool is_source = is_server == (is_atomic || access->opcode == IBV_WR_RDMA_READ);
	bool is_owner = is_server == access->is_at_server;
	bool succeeds = way >= PROTECT_PRIVATE && !(is_atomic && access->is_at_server);
	size_t hole = len / 2 / PAGE * PAGE;

	struct end end = meet(SIZE);
	int file = memfd_create("region", 0);
	CHECK(!ftruncate(file, SIZE));
	if (way == TRUNCATE || way == PROTECT_SHARED) {
		CHECK(mmap(end.memory, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == end.memory);
		CHECK(!ibv_rereg_mr(end.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, end.memory, SIZE, 0));
	}
	if (is_source)
		fill(end.memory, len, 1);
	if (is_owner)
		take_away(way, end.memory, file, hole);

	if (is_server) {
		nod(&end);
		post_receive(&end, 0, len);
		enum ibv_wc_status status = serve(&end, is_polling);
		if (access->opcode == IBV_WR_SEND)
			CHECK(status == (succeeds ? IBV_WC_SUCCESS : is_owner ? IBV_WC_LOC_PROT_ERR : IBV_WC_WR_FLUSH_ERR));
	} else {
		await_nod(&end);
		post_access(&end, access->opcode, len);
		complete(&end, succeeds ? IBV_WC_SUCCESS : access->status);
		rdma_disconnect(end.id);
		await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
	}

	if (is_owner && way >= PROTECT_PRIVATE) {
		/* The page is still protected, so the kernel cannot read it. */
		CHECK(pwrite(file, end.memory + hole, 1, SIZE) == -1 && errno == EFAULT);
		CHECK(!mprotect(end.memory + hole, PAGE, PROT_READ));
	}
	if (succeeds)
		CHECK(holds(end.memory, len, 1));
	else if (!is_owner && !is_source)
		for (size_t at = 0; at < len; at++)
			CHECK(!end.memory[at] || (at < hole && end.memory[at] == pattern(at, 1)));

	rdma_destroy_qp(end.id);
	CHECK(!ibv_dereg_mr(end.mr) && !close(file));
}

CASE(every_access)
{
	/* A word, one segment that is digested as it is copied, and a run of segments. */
	const size_t lengths[] = {8, 1001, SIZE};
	signal(SIGSEGV, crash);
	signal(SIGBUS, crash);
	for (size_t i = 0; i < COUNT(accesses); i++) {
		size_t count = accesses[i].opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 1 : COUNT(lengths);
		for (enum way way = 0; way < WAYS; way++)
			for (size_t size = 0; size < count; size++)
				try_access(&accesses[i], way, lengths[size], (way + size) % 2);
	}
}

/* The region is unmapped, and something that is protected takes its place. A Write must leave that alone. */
static void write_to_successor(int protection, int flags, int file)
{
	/* Large enough that even an old kernel is asked what is mapped there. */
	enum { LARGE = 64 << 20 };
	struct end end = lone_end(open_weft(), PAGE);
	struct end target = lone_end(end.pd->context, LARGE);
	join(&end, &target, 7);
	fill(end.memory, 64, 1);

	uint8_t *page = target.memory + PAGE;
	CHECK(mmap(page, PAGE, protection, flags | MAP_FIXED, file, 0) == page);
	end.peer.address += PAGE;
	post(&end, IBV_WR_RDMA_WRITE, 0, 64);
	complete(&end, IBV_WC_REM_ACCESS_ERR);
	CHECK(!memcmp(page, (uint8_t[64]){0}, 64));
}

CASE(code_or_another_file_in_its_place)
{
	int file = memfd_create("unrelated", 0);
	CHECK(!ftruncate(file, PAGE));
	write_to_successor(PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1);
	write_to_successor(PROT_READ, MAP_PRIVATE, file);
	write_to_successor(PROT_READ, MAP_SHARED, file);
}
