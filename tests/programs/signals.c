/* The program's own faults and signal handlers, once weft catches faults in registered memory. */
#include "common.h"

#include <sys/resource.h>
#include <sys/syscall.h>

enum { PAGE = 4096, HANDLED = 42 };

static uint8_t *volatile locked_page;
static volatile sig_atomic_t calls;

static void crash(int signal)
{
	CHECK(!signal);
}

static bool is_blocked(int signal)
{
	sigset_t mask;
	CHECK(!pthread_sigmask(SIG_BLOCK, NULL, &mask));
	return sigismember(&mask, signal);
}

/* The handler that the kernel has, whatever `sigaction` says. */
static void *kernel_handler(int signal)
{
	void *action[4];
	CHECK(!syscall(SYS_rt_sigaction, signal, NULL, action, 8));
	return action[0];
}

/* Makes a Write whose source has gone, which this thread reads while it posts. */
static void write_from_nowhere(struct end *end)
{
	make_hole(end->memory, PAGE);
	post(end, IBV_WR_RDMA_WRITE, 0, 8);
	complete(end, IBV_WC_LOC_PROT_ERR);
}

static struct end looped_end(void)
{
	struct end end = {0};
	struct ibv_context *context = open_weft();
	CHECK(end.pd = ibv_alloc_pd(context));
	CHECK(end.cq = ibv_create_cq(context, 4, NULL, NULL, 0));
	CHECK((end.memory = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
	CHECK(end.mr = ibv_reg_mr(end.pd, end.memory, PAGE, ALL_RIGHTS));
	struct ibv_qp_init_attr wanted = {.send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	CHECK(end.qp = ibv_create_qp(end.pd, &wanted));
	join(&end, &end, 7);
	perform(&end, IBV_WR_RDMA_WRITE, 0, 8);
	return end;
}

static void fault(void)
{
	*(volatile uint8_t *)locked_page = 1;
}

static void send_sigbus(void)
{
	raise(SIGBUS);
}

static void ignore_and_fault(void)
{
	signal(SIGSEGV, SIG_IGN);
	fault();
}

static void ignore_and_send(void)
{
	signal(SIGSEGV, SIG_IGN);
	raise(SIGSEGV);
	_exit(HANDLED);
}

static void check_and_unlock(int signal, siginfo_t *info, void *context)
{
	struct sigaction own;
	CHECK(!sigaction(signal, NULL, &own) && own.sa_sigaction == check_and_unlock);
	CHECK(info->si_addr == locked_page && info->si_code == SEGV_ACCERR && context);
	CHECK(is_blocked(SIGUSR1) && !is_blocked(SIGUSR2) && is_blocked(SIGSEGV) == !(own.sa_flags & SA_NODEFER));
	CHECK(!mprotect(locked_page, PAGE, PROT_READ | PROT_WRITE));
	calls++;
}

static void handle_with_masks(void)
{
	for (int flags = 0; flags <= SA_NODEFER; flags += SA_NODEFER) {
		struct sigaction action = {.sa_sigaction = check_and_unlock, .sa_flags = SA_SIGINFO | flags};
		sigaddset(&action.sa_mask, SIGUSR1);
		CHECK(!sigaction(SIGSEGV, &action, NULL) && !mprotect(locked_page, PAGE, PROT_NONE));
		fault();
		if (flags)
			_exit(calls == 2 ? HANDLED : 1);
	}
}

static void count(int signal)
{
	CHECK(signal == SIGSEGV && !calls++);
}

static void handle_once(void)
{
	struct sigaction seen;
	sysv_signal(SIGSEGV, count);
	CHECK(!sigaction(SIGSEGV, NULL, &seen) && seen.sa_handler == count);
	CHECK((seen.sa_flags & (SA_RESETHAND | SA_SIGINFO)) == SA_RESETHAND);
	fault();
}

static void leave(int signal)
{
	_exit(signal == SIGSEGV ? HANDLED : 1);
}

static int descend(volatile char *above)
{
	volatile char frame[1000] = {*above};
	return locked_page ? descend(frame) + frame[1] : 0;
}

static void overflow_stack(void)
{
	static char stack[1 << 16];
	CHECK(!setrlimit(RLIMIT_STACK, &(struct rlimit){1 << 20, 1 << 20}));
	CHECK(!sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof(stack)}, NULL));
	CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_handler = leave, .sa_flags = SA_ONSTACK}, NULL));
	descend(stack);
}

/* As Python does for a subprocess. The child shares our memory. */
static void reset_in_child_of_vfork(void)
{
	CHECK(signal(SIGSEGV, leave) == SIG_DFL);
	if (!vfork()) {
		signal(SIGSEGV, SIG_DFL);
		_exit(0);
	}
	fault();
}

static void expect_end(void (*body)(void), int expected)
{
	int status;
	pid_t child = fork();
	if (!child) {
		CHECK(!setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
		body();
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child);
	CHECK((WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status)) == expected);
}

/* The first round shows what Linux does, and the second must be the same. */
CASE(foreign_faults)
{
	locked_page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_pd *pd = ibv_alloc_pd(open_weft());
	for (int is_registered = 0; is_registered < 2; is_registered++) {
		if (is_registered)
			CHECK(ibv_reg_mr(pd, &pd, sizeof(pd), 0));
		CHECK(!!kernel_handler(SIGSEGV) == is_registered && !!kernel_handler(SIGBUS) == is_registered);

		expect_end(fault, SIGSEGV);
		expect_end(send_sigbus, SIGBUS);
		expect_end(ignore_and_fault, SIGSEGV);
		expect_end(ignore_and_send, HANDLED);
		expect_end(handle_with_masks, HANDLED);
		expect_end(handle_once, SIGSEGV);
		expect_end(overflow_stack, HANDLED);
		expect_end(reset_in_child_of_vfork, HANDLED);
	}
}

CASE(handler_before_or_after)
{
	CHECK(signal(SIGSEGV, crash) == SIG_DFL);
	struct end ends[] = {looped_end(), looped_end(), looped_end()};
	write_from_nowhere(&ends[0]);

	struct sigaction old;
	CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_handler = leave}, &old) && old.sa_handler == crash);
	write_from_nowhere(&ends[1]);

	CHECK(signal(SIGSEGV, SIG_DFL) == leave);
	write_from_nowhere(&ends[2]);
}

/* A plug-in sees a new handler only at the next registration. */
CASE(handler_before_a_registration)
{
	signal(SIGSEGV, crash);
	struct end first = looped_end();
	write_from_nowhere(&first);

	signal(SIGSEGV, leave);
	struct end second = looped_end();
	write_from_nowhere(&second);
}

static void block_everything(void)
{
	sigset_t all;
	sigfillset(&all);
	CHECK(!pthread_sigmask(SIG_BLOCK, &all, NULL));
}

CASE(blocked_signals)
{
	locked_page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	signal(SIGSEGV, crash);
	signal(SIGBUS, crash);
	struct end ends[] = {looped_end(), looped_end(), looped_end()};
	block_everything();
	write_from_nowhere(&ends[0]);
	CHECK(is_blocked(SIGSEGV) && is_blocked(SIGBUS));
	write_from_nowhere(&ends[1]);

	/* As far as the program can tell they are blocked: a fault is fatal, and a signal waits. */
	expect_end(fault, SIGSEGV);
	sigset_t pending;
	raise(SIGBUS);
	CHECK(!sigpending(&pending) && sigismember(&pending, SIGBUS));
	write_from_nowhere(&ends[2]);
	CHECK(sigtimedwait(&pending, NULL, &(struct timespec){0}) == SIGBUS);
}
