/* soak SECONDS, under smirun --topology. Each rank has a thread and a world for each of three
 * transports. In a round it passes channels round a ring, on a port that it has not used for long,
 * and takes part in collectives. The first thread also makes and drops whole worlds.
 *
 * It fails for a wrong item. It also fails if the last quarter's samples of memory, descriptors or
 * mappings lie above the second quarter's. */
#include "example.h"

#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_ITEMS (1 << 18)
#define SAMPLES 200
#define LANES 3

struct lane {
    const char *transports;
    smi_comm *world;
    pthread_t thread;
    uint64_t rounds, items;
    uint64_t out[MOST_ITEMS], in[MOST_ITEMS];
};

static struct lane lanes[LANES] = {{"nic"}, {"pio,dma"}, {"ucx"}};
static double end_time;
static int rank, size;

static void expect(bool holds, const struct lane *lane, const char *what)
{
    if (!holds)
        quit("over %s, round %llu: %s", lane->transports, (unsigned long long)lane->rounds, what);
}

/* ---- A round ---- */

static uint64_t item_of(const struct lane *lane, int source, size_t index)
{
    return random_at(lane->rounds * 64 + (uint64_t)source) + index;
}

static void pass_round(struct lane *lane, smi_comm *comm, uint64_t dice)
{
    int step = 1 + (int)(dice % (uint64_t)(size - 1));
    int source = (rank + size - step) % size;
    int port = (int)(lane->rounds * 40503 % (SMI_MAX_PORT + 1));
    size_t n = (dice >> 8) % ((size_t)1 << (dice >> 32) % 19);
    /* A port keeps its largest capacity, so a new one in each round would make links ever larger.
     */
    smi_options options = {.capacity = port % 8 ? 512 : (size_t)1024 << port / 8 % 4};
    bool itemwise = n <= options.capacity && dice >> 40 & 1;
    smi_envelope got;
    smi_tx *tx = NULL;
    for (size_t i = 0; i < n; i++)
        lane->out[i] = item_of(lane, rank, i);
    check(smi_open_send(comm, (rank + step) % size, port, SMI_UINT64, n, &options, &tx));
    for (size_t i = 0; itemwise && i < n; i++)
        check(smi_push(tx, &lane->out[i]));
    check(itemwise ? SMI_OK : smi_post_send(tx, lane->out, n));
    check(smi_recv(comm, dice >> 41 & 1 ? SMI_ANY_SOURCE : source, port, SMI_UINT64, lane->in, n,
                   &got));
    check(smi_close_send(tx));
    expect(got.source == source && got.count == n, lane, "a wrong envelope");
    for (size_t i = 0; i < n; i++)
        expect(lane->in[i] == item_of(lane, source, i), lane, "a wrong item");
    lane->items += n;
}

static void reduce_in_a_channel(struct lane *lane, smi_comm *comm, uint64_t dice)
{
    size_t n = dice % 500;
    smi_tx *tx = NULL;
    smi_rx *rx = NULL;
    check(smi_open_allreduce(comm, (int)(dice >> 16 & 0xffff), SMI_UINT64, SMI_OP_SUM, n, NULL, &tx,
                             &rx));
    for (size_t i = 0; i < n; i++)
        check(smi_push(tx, &(uint64_t){item_of(lane, rank, i)}));
    for (uint64_t i = 0, sum = 0; i < n; i++) {
        check(smi_pop(rx, &sum));
        for (int other = 0; other < size; other++)
            sum -= item_of(lane, other, i);
        expect(!sum, lane, "a wrong sum");
    }
    check(smi_close_send(tx));
    check(smi_close_recv(rx));
}

static int gather(void *comm, const void *mine, void *all, size_t bytes)
{
    return smi_allgather(comm, SMI_UINT8, mine, all, bytes) != SMI_OK;
}

static void *run_lane(void *argument)
{
    struct lane *lane = argument;
    for (uint8_t going = 1; going; lane->rounds++) {
        uint64_t dice = random_at(~lane->rounds);
        smi_comm *comm = lane->world;
        bool fresh_world = lane == lanes && dice % 64 == 1;
        if (fresh_world)
            check(smi_init_with(rank, size, gather, lane->world, &comm));
        else if (dice % 8 == 0)
            check(smi_comm_dup(lane->world, &comm));
        pass_round(lane, comm, random_at(dice));
        if (dice >> 8 & 1)
            reduce_in_a_channel(lane, comm, random_at(dice + 1));
        going = seconds() < end_time;
        check(smi_allreduce(comm, SMI_UINT8, SMI_OP_MIN, &going, &going, 1));
        if (comm != lane->world)
            check(fresh_world ? smi_finalize(comm) : smi_comm_free(comm));
    }
    return NULL;
}

/* ---- What the process holds ---- */

enum { RESIDENT, HEAP, SHARED, DESCRIPTORS, MAPPINGS, MEASURES };

static void sample(double values[MEASURES][SAMPLES], size_t index)
{
    char line[512];
    struct stat facts;
    malloc_trim(0); /* or the resident size is the highest so far, which can only rise */
    struct mallinfo2 heap = mallinfo2();
    values[HEAP][index] = (double)(heap.uordblks + heap.hblkhd) / (1 << 20);
    FILE *maps = fopen("/proc/self/smaps", "re");
    DIR *open_files = opendir("/proc/self/fd");
    if (!maps || !open_files)
        quit("cannot read /proc");
    while (fgets(line, sizeof line, maps)) {
        if (!strncmp(line, "Rss:", 4)) {
            values[RESIDENT][index] += strtod(line + 4, NULL) / 1024;
            values[MAPPINGS][index]++;
        }
    }
    for (struct dirent *entry; (entry = readdir(open_files));) {
        values[DESCRIPTORS][index]++;
        if (!fstatat(dirfd(open_files), entry->d_name, &facts, 0) && S_ISREG(facts.st_mode) &&
            !facts.st_nlink)
            values[SHARED][index] += (double)facts.st_blocks / 2048;
    }
    fclose(maps);
    closedir(open_files);
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Caches fill and are swept, so the late median is held against the early peak. */
static bool has_grown(const char *name, double *values)
{
    double *early = values + SAMPLES / 4;
    double *late = values + SAMPLES / 4 * 3;
    qsort(early, SAMPLES / 4, sizeof *values, compare);
    qsort(late, SAMPLES / 4, sizeof *values, compare);
    bool grown = late[SAMPLES / 8] > 1.02 * early[SAMPLES / 4 - 1];
    printf("rank %d, %s: median %.0f and peak %.0f, then %.0f and %.0f%s\n", rank, name,
           early[SAMPLES / 8], early[SAMPLES / 4 - 1], late[SAMPLES / 8], late[SAMPLES / 4 - 1],
           grown ? "; GROWN" : "");
    return grown;
}

static void report(const struct lane *lane)
{
    static smi_stats records[64];
    size_t n = 0;
    bool used = false;
    check(smi_get_stats(lane->world, records, sizeof *records, 64, &n));
    for (size_t i = 0; i < n && i < 64; i++)
        used |= records[i].peer != rank && !strncmp(records[i].transport, lane->transports, 3);
    expect(used, lane, "that transport was not used");
    printf("rank %d, over %s: %llu rounds and %llu items were right\n", rank, lane->transports,
           (unsigned long long)lane->rounds, (unsigned long long)lane->items);
}

int main(int argc, char **argv)
{
    static const char *const names[] = {"resident MiB", "heap MiB", "shared MiB", "descriptors",
                                        "mappings"};
    static double values[MEASURES][SAMPLES];
    double duration = argc == 2 ? strtod(argv[1], NULL) : 0;
    bool grown = false;
    check(smi_init(&lanes->world));
    rank = smi_rank(lanes->world);
    size = smi_size(lanes->world);
    if (size < 2 || duration <= 0)
        quit("usage: smirun --topology FILE soak SECONDS");
    for (int lane = LANES - 1; lane; lane--) { /* later worlds get the last setting */
        setenv("SMI_TRANSPORTS", lanes[lane].transports, 1);
        check(smi_init_with(rank, size, gather, lanes->world, &lanes[lane].world));
    }
    end_time = seconds() + duration;
    for (struct lane *lane = lanes; lane < lanes + LANES; lane++)
        if (pthread_create(&lane->thread, NULL, run_lane, lane))
            quit("cannot start a thread");
    for (size_t index = 0; index < SAMPLES; index++) {
        sample(values, index);
        while (seconds() < end_time - duration * (double)(SAMPLES - 1 - index) / SAMPLES)
            usleep(5000);
    }
    for (struct lane *lane = lanes; lane < lanes + LANES; lane++) {
        pthread_join(lane->thread, NULL);
        report(lane);
        check(smi_finalize(lane->world));
    }
    for (int measure = 0; duration >= 300 && measure < MEASURES; measure++) /* or caches are cold */
        grown |= has_grown(names[measure], values[measure]);
    return grown;
}
