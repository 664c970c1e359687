/* The life of a DPDK port in a program: closing it, opening it again, and opening it under limits. */
#include "common.h"

#include <dirent.h>
#include <malloc.h>
#include <sched.h>
#include <sys/resource.h>

static void reap(pid_t child)
{
	int status;
	CHECK(child > 0 && waitpid(child, &status, 0) == child);
	if (WIFSIGNALED(status))
		fprintf(stderr, "the child got %s\n", strsignal(WTERMSIG(status)));
	CHECK(status == 0);
}

static int count_entries(const char *path)
{
	DIR *directory = opendir(path);
	CHECK(directory);
	int count = 0;
	for (struct dirent *entry; (entry = readdir(directory));)
		count += entry->d_name[0] != '.';
	closedir(directory);
	return count;
}

/* Without the one that counts them. */
static int count_descriptors(void)
{
	return count_entries("/proc/self/fd") - 1;
}

/* Whether DPDK's buffers, a memif's rings, a packet socket's or a NIC's registers are mapped. */
static bool has_dpdk_mappings(void)
{
	static const char *const signs[] = {"nohuge", "memfd:seg_", "memif_region", "socket:", "vfio"};
	FILE *maps = fopen("/proc/self/maps", "r");
	CHECK(maps);
	bool found = false;
	for (char line[512]; fgets(line, sizeof(line), maps);)
		for (size_t i = 0; i < COUNT(signs); i++)
			found |= strstr(line, signs[i]) != NULL;
	fclose(maps);
	return found;
}

static void check_nothing_is_left(int descriptors)
{
	CHECK(count_descriptors() == descriptors);
	CHECK(!has_dpdk_mappings());
	/* A thread is listed for a moment after it has been joined. */
	while (count_entries("/proc/self/task") > 1)
		usleep(1000);
}

/* A figure of /proc/self/status, in bytes. */
static size_t memory_figure(const char *name)
{
	FILE *status = fopen("/proc/self/status", "r");
	CHECK(status);
	size_t kib = 0;
	for (char line[256]; fgets(line, sizeof(line), status);)
		if (!strncmp(line, name, strlen(name)))
			kib = strtoul(line + strlen(name), NULL, 10);
	fclose(status);
	CHECK(kib);
	return kib << 10;
}

static void close_end(struct end *end)
{
	struct ibv_context *context = end->pd->context;
	CHECK(!end->qp || !ibv_destroy_qp(end->qp));
	CHECK(!ibv_dereg_mr(end->mr) && !ibv_destroy_cq(end->cq) && !ibv_destroy_comp_channel(end->channel));
	CHECK(!ibv_dealloc_pd(end->pd) && !ibv_close_device(context));
	CHECK(!munmap(end->memory, 8192));
}

static void write_to_self(struct end *end)
{
	join(end, end, 7);
	fill(end->memory, 4096, 1);
	end->peer.address += 4096;
	perform(end, IBV_WR_RDMA_WRITE, 0, 4096);
	CHECK(holds(end->memory + 4096, 4096, 1));
}

CASE(use_once)
{
	struct end end = lone_end(open_weft(), 8192);
	write_to_self(&end);
	close_end(&end);
}

CASE(reopen)
{
	closefrom(3);
	for (int round = 0; round < 2; round++) {
		struct end end = lone_end(open_weft(), 8192);
		write_to_self(&end);
		CHECK(has_dpdk_mappings());
		close_end(&end);
		check_nothing_is_left(3);
	}

	/* A child that is forked while the port is open does not keep it. */
	int gate[2], started[2];
	CHECK(!pipe(gate) && !pipe(started));
	struct end end = lone_end(open_weft(), 8192);
	pid_t bystander = fork();
	if (!bystander) {
		close(gate[1]);
		CHECK(write(started[1], "", 1) == 1);
		CHECK(!has_dpdk_mappings() && read(gate[0], &(char){0}, 1) == 0);
		exit(0);
	}
	CHECK(read(started[0], &(char){0}, 1) == 1);
	close_end(&end);

	/* One that is forked afterwards may have it. */
	pid_t successor = fork();
	if (!successor) {
		use_once();
		exit(0);
	}
	reap(successor);
	close(gate[1]);
	reap(bystander);
}

/* Ends with the port open, and leaves a child that lives until the file `done` appears. */
CASE(leave_a_child)
{
	struct end end = lone_end(open_weft(), 8192);
	write_to_self(&end);
	if (!fork()) {
		await_file("done");
		unlink("done");
	}
	_exit(0);
}

/* The peer runs write_to_peer. */
CASE(reopen_and_be_written_to)
{
	reopen();
	struct end end = meet(1 << 20);
	await_nod(&end);
	CHECK(holds(end.memory, 1 << 20, 5));
}

/* The peer runs outlive_peers, of transfers.c. */
CASE(reopen_and_read)
{
	reopen();
	struct end end = meet(1 << 20);
	perform(&end, IBV_WR_RDMA_READ, 0, 4096);
}

CASE(write_to_peer)
{
	struct end end = meet(1 << 20);
	fill(end.memory, 1 << 20, 5);
	perform(&end, IBV_WR_RDMA_WRITE, 0, 1 << 20);
	nod(&end);
}

/* DPDK takes 100 KiB of the heap and 50 MiB of address space each time. */
CASE(reopen_without_growing)
{
	enum { ROUNDS = 20 };
	size_t heap = 0, size = 0;

	/* So that each new thread does not add a heap of its own. */
	CHECK(mallopt(M_ARENA_MAX, 1));
	for (int round = 0; round < 2 * ROUNDS; round++) {
		if (round == ROUNDS) {
			heap = mallinfo2().uordblks;
			size = memory_figure("VmSize:");
		}
		use_once();
	}
	printf("grew by %zd of heap and %zd in all\n", mallinfo2().uordblks - heap, memory_figure("VmSize:") - size);
	CHECK(mallinfo2().uordblks < heap + ROUNDS * (16 << 10));
	CHECK(memory_figure("VmSize:") < size + ROUNDS * (256 << 10));
}

/* Makes the first queue pair under a limit. Returns whether it could; if not, it must work once the limit is lifted. */
static bool start_under(int resource, rlim_t (*in_use)(void), rlim_t room)
{
	struct end end = {0};
	struct ibv_qp_init_attr attributes = equip(&end, open_weft(), 8192);
	int descriptors = count_descriptors();

	struct rlimit usual;
	CHECK(!getrlimit(resource, &usual));
	CHECK(!setrlimit(resource, &(struct rlimit){in_use() + room, usual.rlim_max}));
	end.qp = ibv_create_qp(end.pd, &attributes);
	int error = errno;
	CHECK(!setrlimit(resource, &usual));

	bool has_started = end.qp;
	if (!has_started) {
		errno = error;
		CHECK(error == EMFILE || error == ENOMEM || error == EFBIG || error == EAGAIN);
		check_nothing_is_left(descriptors);
		CHECK(end.qp = ibv_create_qp(end.pd, &attributes));
	}
	write_to_self(&end);
	close_end(&end);
	return has_started;
}

/* Allows more and more, each time in a new process, until the port opens. It must not at first. */
static void sweep(int resource, rlim_t (*in_use)(void), rlim_t first, rlim_t step)
{
	bool *has_started = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(has_started != MAP_FAILED);

	int tries;
	for (tries = 0; !*has_started; tries++) {
		CHECK(tries < 100);
		pid_t child = fork();
		if (!child) {
			*has_started = start_under(resource, in_use, first + tries * step);
			exit(0);
		}
		reap(child);
	}
	CHECK(tries > 1);
}

static rlim_t descriptors_in_use(void)
{
	return count_descriptors();
}

static rlim_t address_space_in_use(void)
{
	return memory_figure("VmSize:");
}

static rlim_t data_in_use(void)
{
	return memory_figure("VmData:");
}

static rlim_t nothing_in_use(void)
{
	return 0;
}

CASE(few_descriptors)
{
	sweep(RLIMIT_NOFILE, descriptors_in_use, 0, 2);
}

CASE(little_address_space)
{
	sweep(RLIMIT_AS, address_space_in_use, 1 << 20, 12 << 20);
}

CASE(little_data)
{
	sweep(RLIMIT_DATA, data_in_use, 1 << 20, 4 << 20);
}

CASE(small_files)
{
	/* The log is a file too. */
	sweep(RLIMIT_FSIZE, nothing_in_use, 1 << 20, 4 << 20);
}

/* For a user other than root, who has no other processes. */
CASE(few_threads)
{
	sweep(RLIMIT_NPROC, nothing_in_use, 2, 1);
}

/* For a user without CAP_IPC_LOCK, on VFIO. */
CASE(little_locked_memory)
{
	sweep(RLIMIT_MEMLOCK, nothing_in_use, 1 << 20, 14 << 20);
}

CASE(threads_of_a_pinned_caller)
{
	cpu_set_t launched, one, found;
	CHECK(!sched_getaffinity(0, sizeof(launched), &launched) && CPU_COUNT(&launched) > 1);
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	CHECK(!sched_setaffinity(0, sizeof(one), &one));
	CHECK(!sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}));
	lone_end(open_weft(), 8192);

	DIR *threads = opendir("/proc/self/task");
	CHECK(threads && count_entries("/proc/self/task") >= 3);
	for (struct dirent *entry; (entry = readdir(threads));) {
		pid_t thread = atoi(entry->d_name);
		if (thread && thread != getpid()) {
			CHECK(!sched_getaffinity(thread, sizeof(found), &found) && CPU_EQUAL(&found, &launched));
			CHECK(sched_getscheduler(thread) == SCHED_OTHER);
		}
	}
}
