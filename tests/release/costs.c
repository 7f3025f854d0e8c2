/* costs WORK COUNT: a rank does that so many times with itself, for callgrind to count. */
#include <smi/smi.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define RUN 65536 /* items that are pushed before any is popped */

static smi_comm *world;

/* Time stands still, far in the future. The library stops batching for a sender that pauses, so the
 * counts would otherwise depend on the machine's load. */
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    (void)clock_id;
    *tp = (struct timespec){.tv_sec = 1000000000};
    return 0;
}

static void check(smi_status status)
{
    if (status) {
        fprintf(stderr, "%s\n", smi_last_error());
        exit(1);
    }
}

#define COUNTED __attribute__((noinline))

COUNTED static void push(smi_tx *tx, uint64_t first)
{
    for (uint64_t item = first; item < first + RUN; item++)
        check(smi_push(tx, &item));
}

COUNTED static uint64_t pop(smi_rx *rx)
{
    uint64_t sum = 0;
    for (uint64_t left = RUN, item = 0; left; left--, sum += item)
        check(smi_pop(rx, &item));
    return sum;
}

COUNTED static uint64_t runs(smi_tx *tx, smi_rx *rx, uint64_t first)
{
    uint64_t sum = 0;
    uint64_t items[4];
    for (uint64_t item = first; item < first + RUN; item += 4)
        check(smi_push_n(tx, (uint64_t[]){item, item + 1, item + 2, item + 3}, 4, NULL));
    for (uint64_t left = RUN; left; left -= 4, sum += items[0] + items[1] + items[2] + items[3])
        check(smi_pop_n(rx, items, 4, NULL));
    return sum;
}

COUNTED static uint64_t flushed(smi_tx *tx, smi_rx *rx, uint64_t item)
{
    check(smi_push(tx, &item));
    check(smi_flush(tx));
    item = 0;
    check(smi_pop(rx, &item));
    return item;
}

COUNTED static uint64_t message(uint64_t item)
{
    check(smi_send(world, 0, 1, SMI_UINT64, &item, 1));
    item = 0;
    check(smi_recv(world, 0, 1, SMI_UINT64, &item, 1, NULL));
    return item;
}

COUNTED static uint64_t channel(uint64_t item)
{
    smi_tx *tx = NULL;
    smi_rx *rx = NULL;
    check(smi_open_send(world, 0, 1, SMI_UINT64, 1, NULL, &tx));
    check(smi_push(tx, &item));
    check(smi_close_send(tx));
    item = 0;
    check(smi_open_recv(world, 0, 1, SMI_UINT64, 1, NULL, &rx));
    check(smi_pop(rx, &item));
    check(smi_close_recv(rx));
    return item;
}

COUNTED static void let_go(smi_comm *comm)
{
    check(smi_comm_free(comm));
}

/* It is freed with the last of its collective ports in use, and so stays. */
static void leave_one_busy(uint64_t ports)
{
    static smi_tx *senders[SMI_MAX_PORT + 1];
    static smi_rx *receivers[SMI_MAX_PORT + 1];
    smi_comm *comm = NULL;
    check(smi_comm_dup(world, &comm));
    for (int port = 0; port < (int)ports; port++)
        check(smi_open_allreduce(comm, port, SMI_UINT64, SMI_OP_SUM, 1, NULL, &senders[port],
                                 &receivers[port]));
    for (int port = 0; port < (int)ports - 1; port++) {
        check(smi_push(senders[port], &ports));
        check(smi_pop(receivers[port], &(uint64_t){0}));
        check(smi_close_send(senders[port]));
        check(smi_close_recv(receivers[port]));
    }
    check(smi_comm_free(comm));
}

/* They all exist at once, with a raised capacity. The later half is freed with its ends open. */
static uint64_t use_communicators(uint64_t count)
{
    smi_comm **comms = calloc(count + 1, sizeof(smi_comm *));
    uint64_t sum = 0;
    for (uint64_t i = 0; comms && i < count; i++) {
        smi_tx *tx = NULL;
        smi_rx *rx = NULL;
        uint64_t item = 0;
        check(smi_comm_dup(world, &comms[i]));
        check(smi_open_send(comms[i], 0, 0, SMI_UINT64, 1, &(smi_options){.capacity = 1000}, &tx));
        check(smi_open_recv(comms[i], SMI_ANY_SOURCE, 0, SMI_UINT64, 1, NULL, &rx));
        check(smi_push(tx, &i));
        check(smi_pop(rx, &item));
        check(i < count / 2 ? smi_close_send(tx) : SMI_OK);
        check(i < count / 2 ? smi_close_recv(rx) : SMI_OK);
        sum += item;
    }
    leave_one_busy(count);
    for (uint64_t i = 0; comms && i < count; i++)
        let_go(comms[i]);
    free(comms);
    return sum;
}

COUNTED static uint64_t awaited(smi_set *set, smi_tx *tx, uint64_t item)
{
    smi_ready ready;
    check(smi_push(tx, &item));
    check(smi_flush(tx));
    check(smi_set_wait(set, SMI_FOREVER, &ready));
    item = 0;
    check(smi_pop(ready.rx, &item));
    return item;
}

/* One item goes to each member. */
static uint64_t use_a_set(uint64_t count)
{
    static smi_tx *senders[SMI_MAX_PORT + 1];
    smi_set *set = NULL;
    smi_rx *rx = NULL;
    uint64_t sum = 0;
    check(smi_set_create(world, &set));
    for (int port = 1; port <= (int)count; port++) {
        check(smi_open_send(world, 0, port, SMI_UINT64, SMI_UNBOUNDED, NULL, &senders[port]));
        check(smi_open_recv(world, 0, port, SMI_UINT64, SMI_UNBOUNDED, NULL, &rx));
        check(smi_set_add_recv(set, rx, NULL));
    }
    for (int polls = 0; polls < 100; polls++) /* they all go cold */
        sum += smi_set_try_wait(set, &(smi_ready){0}) != SMI_AGAIN;
    for (uint64_t item = 0; item < count; item++)
        sum += awaited(set, senders[item + 1], item);
    return sum;
}

int main(int argc, char **argv)
{
    smi_options roomy = {.capacity = RUN};
    smi_tx *tx = NULL;
    smi_rx *rx = NULL;
    uint64_t count = argc == 3 ? strtoull(argv[2], NULL, 10) : 0;
    uint64_t sum = 0;
    check(smi_init(&world));
    check(smi_open_send(world, 0, 0, SMI_UINT64, SMI_UNBOUNDED, &roomy, &tx));
    check(smi_open_recv(world, 0, 0, SMI_UINT64, SMI_UNBOUNDED, NULL, &rx));
    if (count && strchr("al", *argv[1]))
        return (*argv[1] == 'a' ? use_a_set : use_communicators)(count) !=
                   count * (count - 1) / 2 ||
               smi_finalize(world);
    for (uint64_t item = 0; item < count; item += strchr("pr", *argv[1]) ? RUN : 1) {
        if (*argv[1] == 'p')
            push(tx, item);
        sum += *argv[1] == 'p'   ? pop(rx)
               : *argv[1] == 'r' ? runs(tx, rx, item)
               : *argv[1] == 'f' ? flushed(tx, rx, item)
               : *argv[1] == 'm' ? message(item)
                                 : channel(item);
    }
    return smi_finalize(world) || !count || sum != count * (count - 1) / 2;
}
