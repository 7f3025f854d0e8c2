#include "host/roll.h"

#include "host/life.h"

#include <sched.h>
#include <stdio.h>

#define MOST_LISTED 8

void roll_decide(const struct board *board, enum verdict verdict, int rank)
{
    if (atomic_compare_exchange_strong(&board->header->verdict, &(uint32_t){VERDICT_PENDING},
                                       (uint32_t)rank << VERDICT_BITS | verdict))
        futex_wake(&board->header->verdict, FUTEX_EVERYONE);
}

void roll_check_losses(const struct board *board)
{
    life_sweep(board, -1);
    for (int rank = 0; rank < board->size; rank++)
        if (life_ended(&board->lives[rank]))
            roll_decide(board, VERDICT_LOST, rank);
}

void roll_answer(const struct board *board)
{
    struct board_header *header = board->header;
    uint64_t mask[8192 / 64] = {0};
    sched_getaffinity(0, sizeof mask, (cpu_set_t *)mask);
    for (size_t word = 0; word < COUNT_OF(mask); word++)
        if (mask[word])
            atomic_fetch_or(&header->cpus[word % COUNT_OF(header->cpus)], mask[word]);
    if (atomic_fetch_add(&header->joined, 1) + 1 != (uint32_t)board->size)
        return;
    roll_check_losses(board);
    roll_decide(board, VERDICT_COMPLETE, 0);
}

bool roll_crowded(const struct board *board, int helpers)
{
    int cpus = 0;
    for (size_t word = 0; word < COUNT_OF(board->header->cpus); word++)
        cpus += __builtin_popcountll(atomic_load(&board->header->cpus[word]));
    return board->size + helpers > cpus;
}

int roll_missing(const struct board *board, char *text, size_t size)
{
    char list[MOST_LISTED * 6 + 24] = "";
    size_t length = 0;
    int count = 0;
    for (int rank = 0; rank < board->size; rank++)
        if (!atomic_load(&board->lives[rank].owner) && count++ < MOST_LISTED)
            length += (size_t)snprintf(list + length, sizeof list - length, "%s%d",
                                       length ? ", " : "", rank);
    if (count > MOST_LISTED)
        snprintf(list + length, sizeof list - length, " and %d more", count - MOST_LISTED);
    snprintf(text, size, "%s %s", count == 1 ? "rank" : "ranks", list);
    return count;
}
