/* Peers on this host that stop or die. Each case forks its own. */
#include "common.h"

static pid_t peer;
static uint32_t peer_qpn;
static int channel;

/* Returns twice, with an end that knows the other's number and memory. */
static struct end fork_and_exchange(void)
{
	int ends[2];
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && (peer = fork()) >= 0);
	channel = ends[!peer];
	close(ends[!!peer]);

	/* On a network, a process listens for peers only once one of its queue pairs has been aimed. */
	if (!peer && getenv("PEER_LISTENS"))
		working_end();

	struct end end = lone_end(open_weft(), 4096);
	struct {
		uint32_t qpn;
		struct remote memory;
	} own = {end.qp->qp_num, {(uintptr_t)end.memory, end.mr->rkey}}, other;
	CHECK(write(channel, &own, sizeof(own)) == sizeof(own));
	CHECK(recv(channel, &other, sizeof(other), MSG_WAITALL) == sizeof(other));
	end.peer = other.memory;
	peer_qpn = other.qpn;
	return end;
}

/* Returns twice, with an end that is aimed at the other's. The child aims first. */
static struct end fork_and_aim(void)
{
	struct end end = fork_and_exchange();

	int status;
	if (peer)
		CHECK(waitpid(peer, &status, WUNTRACED) == peer && WIFSTOPPED(status));
	aim(end.qp, peer_qpn, 7);
	if (!peer)
		raise(SIGSTOP);
	return end;
}

/* The parent's end of a pair whose child is stopped. When it goes on, the child waits to be told to exit. */
static struct end with_stopped_peer(void)
{
	struct end end = fork_and_aim();
	if (peer)
		return end;

	char how;
	CHECK(read(channel, &how, 1) == 1);
	(how == 'e' ? exit : _exit)(0);
	return end;
}

static void write_across_a_stop(struct end *end, unsigned seconds)
{
	post(end, IBV_WR_RDMA_WRITE, 0, 8);
	sleep(seconds);
	CHECK(!kill(peer, SIGCONT));
	complete(end, IBV_WC_SUCCESS);
}

/* Run with timeouts far below a second. */
CASE(stopped_while_connected)
{
	struct end end = with_stopped_peer();
	write_across_a_stop(&end, 0);

	CHECK(!kill(peer, SIGSTOP) && waitpid(peer, NULL, WUNTRACED) == peer);
	write_across_a_stop(&end, 2);
	kill(peer, SIGKILL);
}

/* Work for a peer that is absent would fail after ten seconds. */
CASE(stopped_before_connecting)
{
	struct end end = with_stopped_peer();
	write_across_a_stop(&end, 12);
	kill(peer, SIGKILL);
}

static void outlive(const char *how)
{
	struct end end = with_stopped_peer();
	write_across_a_stop(&end, 0);
	CHECK(how ? write(channel, how, 1) == 1 : !kill(peer, SIGKILL));
	CHECK(waitpid(peer, NULL, 0) == peer);
	usleep(100000);

	struct ibv_qp_attr found;
	CHECK(!ibv_query_qp(end.qp, &found, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}) && found.qp_state == IBV_QPS_RTS);
	post(&end, IBV_WR_RDMA_WRITE, 0, 8);
	complete(&end, IBV_WC_RETRY_EXC_ERR);
}

/* The child's queue pair never leaves INIT, and goes once the parent's has had time to find its process. */
static void lose_before_connecting(bool is_killed)
{
	struct end end = fork_and_exchange();
	char word = 0;
	if (!peer) {
		CHECK(read(channel, &word, 1) == 1 && !ibv_destroy_qp(end.qp) && write(channel, &word, 1) == 1);
		_exit(read(channel, &word, 1));
	}

	aim(end.qp, peer_qpn, 7);
	sleep(1);
	if (is_killed)
		CHECK(!kill(peer, SIGKILL) && waitpid(peer, NULL, 0) == peer);
	else
		CHECK(write(channel, &word, 1) == 1 && read(channel, &word, 1) == 1);

	/* Work for a peer that is not known to have gone would wait for ten seconds. */
	double start = seconds();
	post(&end, IBV_WR_RDMA_WRITE, 0, 8);
	complete(&end, IBV_WC_RETRY_EXC_ERR);
	CHECK(seconds() - start < 9);
}

CASE(killed_before_connecting)
{
	lose_before_connecting(true);
}

CASE(destroyed_before_connecting)
{
	lose_before_connecting(false);
}

CASE(killed)
{
	outlive(NULL);
}

CASE(exited)
{
	outlive("e");
}

CASE(exited_without_hooks)
{
	outlive("_");
}
