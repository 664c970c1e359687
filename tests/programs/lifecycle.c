/* What a program may do to itself while weft is in it. */
#include "common.h"

#include <dirent.h>
#include <dlfcn.h>
#include <sys/resource.h>

static void reap(pid_t child)
{
	int status;
	CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

CASE(fork_before_use)
{
	CHECK(!ibv_fork_init());
	ibv_free_device_list(ibv_get_device_list(NULL));
	pid_t child = fork();
	if (!child)
		working_end(), exit(0);
	reap(child);
}

CASE(fork_after_use)
{
	working_end();
	fork_before_use();
	working_end();
}

CASE(daemonise)
{
	ibv_free_device_list(ibv_get_device_list(NULL));
	CHECK(!daemon(1, 1));
	working_end();
	CHECK(creat("daemon.done", 0644) >= 0);
}

CASE(fork_with_traffic)
{
	struct end end = meet(1 << 20);
	if (is_server) {
		await_nod(&end);
		CHECK(holds(end.memory, 1 << 20, 29));
		return;
	}
	for (int round = 0; round < 30; round++) {
		fill(end.memory, 1 << 20, round);
		post(&end, IBV_WR_RDMA_WRITE, 0, 1 << 20);
		pid_t child = fork();
		if (!child && round % 3 == 0)
			execlp("true", "true", NULL);
		if (!child && round % 3 == 1)
			CHECK(ibv_destroy_qp(end.qp) == EACCES);
		if (!child)
			exit(0);
		complete(&end, IBV_WC_SUCCESS);
		reap(child);
	}
	nod(&end);
}

/* The client sends and leaves in its own way. The server must get every message, and then the news. */
static void leave_by(void (*leave)(int))
{
	struct end end = meet(100 * 1000);
	for (int i = 0; i < 100; i++) {
		if (is_server) {
			post_receive(&end, 1000 * i, 1000);
			complete(&end, IBV_WC_SUCCESS);
			CHECK(holds(end.memory + 1000 * i, 1000, i));
		} else {
			fill(end.memory, 1000, i);
			perform(&end, IBV_WR_SEND, 0, 1000);
		}
	}
	if (!is_server)
		leave(0);
	await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void become_another(int status)
{
	execlp("true", "true", NULL);
	exit(!status);
}

CASE(exit_at_once)
{
	leave_by(exit);
}

CASE(exit_without_hooks)
{
	leave_by(_exit);
}

CASE(exec_at_once)
{
	leave_by(become_another);
}

static void *expect_silence(void *argument)
{
	struct end *end = argument;
	struct pollfd events[] = {{end->id->channel->fd, POLLIN, 0}, {end->id->verbs->async_fd, POLLIN, 0}};
	for (;;)
		CHECK(ibv_poll_cq(end->cq, 1, &(struct ibv_wc){0}) == 0 && poll(events, 2, 0) == 0);
}

/* The client exits with a receive posted. As on an adapter, its other thread sees nothing of the close. */
CASE(exit_beside_a_poller)
{
	static struct end end;
	pthread_t poller;
	end = meet(64);
	if (is_server)
		return await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);

	post_receive(&end, 0, 64);
	CHECK(!pthread_create(&poller, NULL, expect_silence, &end));
}

static void ignore(int signal)
{
	(void)signal;
}

static struct end waiter;

static void *wait_in(void *which)
{
	struct ibv_cq *cq;
	struct ibv_async_event async;
	struct rdma_cm_event *event;
	void *unused;
	switch ((intptr_t)which) {
	case 0:
		return (void *)(intptr_t)ibv_get_cq_event(waiter.channel, &cq, &unused);
	case 1:
		return (void *)(intptr_t)ibv_get_async_event(waiter.pd->context, &async);
	default:
		return (void *)(intptr_t)rdma_get_cm_event(waiter.id->channel, &event);
	}
}

CASE(signals_and_cancellation)
{
	cpu_set_t before, after;
	CHECK(!sched_getaffinity(0, sizeof(before), &before));
	waiter = lone_end(open_weft(), 1);
	waiter.id = listen_on("7001", 0);
	CHECK(!sched_getaffinity(0, sizeof(after), &after) && CPU_EQUAL(&before, &after));
	CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
	for (intptr_t which = 0; which < 3; which++) {
		ualarm(20000, 20000);
		CHECK(wait_in((void *)which) && errno == EINTR);
		ualarm(0, 0);

		pthread_t thread;
		void *result;
		CHECK(!pthread_create(&thread, NULL, wait_in, (void *)which));
		usleep(20000);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	}
	working_end();
}

static void *spin(void *unused)
{
	for (;; pthread_testcancel())
		ibv_poll_cq(waiter.cq, 1, &(struct ibv_wc){0});
	return unused;
}

CASE(cancel_while_polling)
{
	waiter = lone_end(open_weft(), 1);
	for (int round = 0; round < 50; round++) {
		pthread_t thread;
		CHECK(!pthread_create(&thread, NULL, spin, NULL));
		working_end();
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
	}
}

CASE(last_thread_leaves)
{
	working_end();
	pthread_exit(NULL);
}

/* Drains its queue pair too, which needs the failed completions that weft withholds once it closes the device. */
static void use_the_device(void)
{
	struct end end = working_end();
	post_receive(&end, 0, 1);
	CHECK(!ibv_modify_qp(end.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
	complete(&end, IBV_WC_WR_FLUSH_ERR);
}

/* The test preloads a library whose destructor calls this pointer. */
CASE(talk_in_a_destructor)
{
	working_end();
	CHECK(!atexit(use_the_device));
	*(void (**)(void))dlsym(RTLD_DEFAULT, "last_words") = use_the_device;
}

CASE(exit_from_a_signal)
{
	waiter = lone_end(open_weft(), 1 << 20);
	join(&waiter, &waiter, 7);
	signal(SIGALRM, exit);
	ualarm(50000, 0);
	for (;;)
		perform(&waiter, IBV_WR_RDMA_READ, 0, 1 << 20);
}

static bool has_finished;

static void *work_while_cancelled(void *end)
{
	CHECK(!pthread_cancel(pthread_self()));
	/* Long enough for the link's state to be asked for. */
	for (double until = seconds() + 0.15; seconds() < until;)
		perform(end, IBV_WR_RDMA_READ, 0, 4096);
	has_finished = true;
	pthread_testcancel();
	return NULL;
}

/* Neither posting nor polling is a cancellation point, whatever the link does meanwhile. */
CASE(cancellation_stays_pending)
{
	struct end end = meet(4096);
	if (is_server)
		return await_nod(&end);

	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, NULL, work_while_cancelled, &end) && !pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED && has_finished);
	nod(&end);
}

/* Gives the calling thread one CPU and this nice value before it first calls libibverbs. */
static void pin_and_check_other_threads(int nice_value)
{
	cpu_set_t launched, one, found;
	int nice_at_launch = getpriority(PRIO_PROCESS, 0);
	CHECK(!sched_getaffinity(0, sizeof(launched), &launched));
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	CHECK(!sched_setaffinity(0, sizeof(one), &one));
	bool may_lower_nice = !setpriority(PRIO_PROCESS, 0, nice_at_launch - 1);
	CHECK(!setpriority(PRIO_PROCESS, 0, nice_value));

	struct ibv_context *context = open_weft();
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr attributes = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	CHECK(ibv_create_qp(ibv_alloc_pd(context), &attributes));

	int others = 0;
	DIR *threads = opendir("/proc/self/task");
	for (struct dirent *entry; (entry = readdir(threads));) {
		pid_t thread = atoi(entry->d_name);
		if (thread == 0 || thread == getpid())
			continue;
		CHECK(!sched_getaffinity(thread, sizeof(found), &found) && CPU_EQUAL(&found, &launched));
		CHECK(!may_lower_nice || getpriority(PRIO_PROCESS, thread) == nice_at_launch);
		others++;
	}
	CHECK(others > 0);
}

CASE(pinned_and_niced_before_loading)
{
	pin_and_check_other_threads(19);
}

CASE(pinned_before_loading)
{
	pin_and_check_other_threads(getpriority(PRIO_PROCESS, 0));
}

/* The client stops the server, sends and goes. The test then resumes the server, which must still get the messages. */
CASE(last_frames_are_read_late)
{
	struct end end = meet(5000);
	if (is_server) {
		*(pid_t *)end.memory = getpid();
		for (int i = 0; i < 4; i++)
			post_receive(&end, 1000 * (i + 1), 1000);
		nod(&end);
		await_event(end.id->channel, RDMA_CM_EVENT_DISCONNECTED);
		for (int i = 0; i < 4; i++)
			complete(&end, IBV_WC_SUCCESS);
		return;
	}

	await_nod(&end);
	perform(&end, IBV_WR_RDMA_READ, 0, sizeof(pid_t));
	CHECK(!kill(*(pid_t *)end.memory, SIGSTOP));
	usleep(10000);
	for (int i = 0; i < 4; i++)
		post(&end, IBV_WR_SEND, 0, 1000);
	/* If another thread had the engine, this sends them. */
	CHECK(!ibv_dereg_mr(end.mr));
	_exit(0);
}
