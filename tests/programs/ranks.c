/* MPI ranks that check an all-to-all and a sum, at sizes on both sides of the eager limit. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int rank, ranks, wrong = 0, all_wrong;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1; count <= 1 << 18; count *= 8) {
		int *out = malloc(sizeof(int) * count * ranks), *in = malloc(sizeof(int) * count * ranks);
		for (int i = 0; i < count * ranks; i++)
			out[i] = i * 16 + rank;
		MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
		for (int i = 0; i < count * ranks; i++)
			wrong += in[i] != (rank * count + i % count) * 16 + i / count;
		MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < count; i++)
			wrong += in[i] != i * 16 * ranks + ranks * (ranks - 1) / 2;
	}
	MPI_Allreduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks, %d wrong\n", ranks, all_wrong), fflush(stdout);
	/* The test reads weft's counters meanwhile. */
	while (access("finish", F_OK))
		usleep(10000);
	return MPI_Finalize();
}
