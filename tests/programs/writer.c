/*
 * A program with no arguments, for the debugger and the sanitizers. It makes one Write between two queue pairs of its own.
 *
 * With MISTAKE=free or MISTAKE=unmap, the target has gone by then.
 */
#define main run_case
#include "common.h"
#undef main

enum { SIZE = 4096 };

static void dismantle(struct end *end)
{
	CHECK(!ibv_destroy_qp(end->qp) && !ibv_dereg_mr(end->mr) && !ibv_destroy_cq(end->cq));
	CHECK(!ibv_destroy_comp_channel(end->channel) && !ibv_dealloc_pd(end->pd));
}

CASE(write_once)
{
	const char *mistake = getenv("MISTAKE") ?: "";
	bool unmaps = !strcmp(mistake, "unmap");
	struct ibv_context *context = open_weft();
	struct end end = lone_end(context, SIZE), peer = lone_end(context, SIZE);
	join(&end, &peer, 7);

	uint8_t *target = unmaps ? mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : malloc(SIZE);
	struct ibv_mr *region = ibv_reg_mr(peer.pd, target, SIZE, ALL_RIGHTS);
	CHECK(region);
	end.peer = (struct remote){(uintptr_t)target, region->rkey};
	if (unmaps)
		make_hole(target, SIZE);
	else if (!strcmp(mistake, "free"))
		free(target);

	fill(end.memory, SIZE, 1);
	post(&end, IBV_WR_RDMA_WRITE, 0, SIZE);
	printf("the Write ended in: %s\n", ibv_wc_status_str(next_completion(end.cq).status));
	if (*mistake)
		_exit(0);

	CHECK(holds(target, SIZE, 1) && !ibv_dereg_mr(region));
	dismantle(&end);
	dismantle(&peer);
	CHECK(!ibv_close_device(context));
	free(target);
}

int main(void)
{
	return run_case(4, (char *[]){"writer", "alone", "127.0.0.1", "write_once"});
}
