/* A seeded mix of calls, sizes, endings and mishaps. Every rank derives the same script from the
 * seed. The model is that script and a record, shared past the library, of what each call accepted:
 * together they say what every item must become. */
#ifndef TESTS_MIX_H
#define TESTS_MIX_H

#include "reference.h"

#define MOST_STEPS 400
#define NOBODY (-1)

enum ending { CLEAN, ABORTED, CLOSED_EARLY, MISMATCHED };

struct channel {
    int source, dest, port;
    size_t size;
    uint64_t declared, pushed, popped; /* the last two are what each side sets out to move */
    enum ending ending;
    bool sent_whole, received_whole; /* by smi_send() and smi_recv(), or their other forms */
    bool has_false_start;            /* its sender first tries another message, and gives that up */
    uint64_t seed;
    struct fate *fate;
};

/* What has happened to one step. */
struct fate {
    _Atomic uint64_t accepted; /* items whose push has succeeded */
    _Atomic bool inverted;     /* the false start is being sent, or has gone through */
    _Atomic bool shortage;     /* has ended it, and a side was told so */
};

struct record {
    struct fate fates[MOST_STEPS];
    _Atomic bool has_exited;
    _Atomic int disagreements, mismatches; /* that ranks have made, and that calls have reported */
    /* Over all seeds, so that the run can show that each kind of mishap took place. */
    struct {
        _Atomic uint64_t timeouts, interrupts, shortages, exits, disagreements;
    } totals;
};

/* The mishaps of one seed. */
struct weather {
    uint64_t seed;
    bool interrupts, shortages, disagreements;
    int leaver; /* exits without finalizing, or NOBODY */
};

extern struct record *record;
extern struct weather weather;

/* Whether the call is to be repeated. It counts the cause. */
bool later(smi_status status);
uint64_t random_timeout(uint64_t *random);

/* ---- channels.c ---- */

struct side {
    const struct channel *channel; /* or NULL, for a collective */
    size_t step;
    bool sending, over;
    smi_tx *tx;
    smi_rx *rx;
    uint64_t at;
    unsigned char *buffer; /* the whole channel */
    bool posted, shown, tried;
};

struct channel invent_channel(uint64_t *random, bool to_self, struct fate *fate);
/* Makes one call. With `alone` it may wait for ever. */
void side_step(smi_comm *world, struct side *side, bool alone, uint64_t *random);

/* ---- collectives.c ---- */

void play_collective(smi_comm *world, uint64_t seed, uint64_t *random);
/* Fails the test unless the mishaps so far can explain the status of a collective or of finalize.
 */
void explain_status(smi_status status);

/* ---- shortage.c: makes the library's allocations and mappings fail ---- */

bool can_inject_shortages(void);
void shortages_at_random(uint64_t seed); /* 0 ends them */
void shortage_at(uint64_t allocation);   /* that one from now on, counting from 1 */
uint64_t shortages_injected(void);
void shortages_pause(bool paused);

#endif
