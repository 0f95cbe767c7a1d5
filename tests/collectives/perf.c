/* Prints the tables of nccl-tests, on CPUs. Its ranks really meet through MPI, and its times are what its library says.
 *
 * FAULT=NAME goes wrong on the last rank: crash, hang or wrong. FAULT=short leaves out the largest size of halves.
 * FAULT=plain prints only the rows, and ends at once.
 */
#define _GNU_SOURCE
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

double microseconds(const char *program, const char *type, long bytes);

static int is_fault(const char *name) { return getenv("FAULT") && !strcmp(getenv("FAULT"), name); }

static long bytes_of(const char *text) {
    char *unit;
    long number = strtol(text, &unit, 10);
    return number << (*unit == 'G' ? 30 : *unit == 'M' ? 20 : *unit == 'K' ? 10 : 0);
}

int main(int count, char **words) {
    static struct option options[] = {
        {"minbytes", 1, 0, 'b'}, {"maxbytes", 1, 0, 'e'}, {"stepfactor", 1, 0, 'f'}, {"run_cycles", 1, 0, 'N'},
        {"check", 1, 0, 'c'},    {"ngpus", 1, 0, 'g'},    {"datatype", 1, 0, 'd'},   {"op", 1, 0, 'o'}, {0}};
    const char *given[128] = {['b'] = "1M", ['e'] = "1G", ['f'] = "4", ['N'] = "1", ['d'] = "float", ['o'] = "sum"};
    for (int flag; (flag = getopt_long(count, words, "", options, 0)) != -1;) given[flag] = optarg;
    const char *program = basename(words[0]), *op = strstr(program, "reduce") ? given['o'] : "none";
    const char *type = strstr("float half bfloat16 int8", given['d']) ? given['d'] : "float";
    int rank = 0, ranks = 1, errors = 0;
    setlinebuf(stdout);
#ifdef WITH_MPI
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
#endif
    char host[64], own[128], devices[ranks][128];
    gethostname(host, sizeof host);
    printf("MPI rank %d is RANK=%s with GREETING=%s\n", rank, getenv("RANK"), getenv("GREETING"));
    snprintf(own, sizeof own, "#  Rank %2d Group  0 Pid %6d on %10s device  0 [0000:00:00] CPU\n", rank, getpid(), host);
    strcpy(devices[0], own);
#ifdef WITH_MPI
    MPI_Gather(own, sizeof own, MPI_BYTE, devices, sizeof own, MPI_BYTE, 0, MPI_COMM_WORLD);
#endif
    int has_heading = !rank && !is_fault("plain");
    if (has_heading) printf("# nThread 1 nGpus 1 minBytes %s maxBytes %s\n#\n# Using devices\n", given['b'], given['e']);
    for (int each = 0; has_heading && each < ranks; each++) fputs(devices[each], stdout);
    long most = bytes_of(given['e']) - (is_fault("short") && !strcmp(type, "half"));
    for (int cycle = 0; cycle < atoi(given['N']); cycle++) {
        for (long bytes = bytes_of(given['b']); bytes <= most; bytes *= atoi(given['f'])) {
            int is_culprit = rank == ranks - 1 && cycle == 1, wrong = is_culprit && is_fault("wrong");
            if (is_culprit && is_fault("crash")) raise(SIGKILL);
            if (is_culprit && is_fault("hang")) pause();
            double time = microseconds(program, type, bytes);
#ifdef WITH_MPI
            MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
            MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
#endif
            errors += wrong;
            double rate = bytes / time / 1e3;
            if (!rank) {
                printf("%12ld  %12ld  %8s  %6s  %6d", bytes, bytes / 4, type, op, -1);
                printf("  %7.2f  %6.2f  %6.2f  %6d  %7.2f  %6.2f  %6.2f  %6d\n", time, rate, rate, wrong, time, rate, rate, 0);
            }
        }
        if (!is_fault("plain")) usleep(100000);
    }
    if (!rank) printf("# Out of bounds values : %d %s\n", errors, errors ? "FAILED" : "OK");
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    return errors > 0;
}
