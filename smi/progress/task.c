#include "progress/task.h"

#include "base/error.h"
#include "progress/service.h"
#include "progress/worker.h"

void task_wake(struct end *end)
{
    if (LOAD_ACQUIRE(&end->runs_user_code))
        workers_wake(end);
    else
        member_wake(&end->task);
}

void task_retry(struct end *end)
{
    task_wake(end);
    service_request_tick();
}

void task_begin(struct end *end)
{
    if (!(end_shared(end) & SHARED_TASK)) {
        end_share(end, SHARED_TASK);
        atomic_fetch_add(&end->hub->tasks, 1);
        atomic_fetch_add(&end->hub->slot->service_wanted, 1);
    }
    task_retry(end);
}

void task_end(struct end *end)
{
    if (!(end_shared(end) & SHARED_TASK))
        return;
    atomic_fetch_sub(&end->hub->slot->service_wanted, 1);
    atomic_fetch_sub(&end->hub->tasks, 1);
    end_unshare(end, SHARED_TASK);
}

/* With the end's lock held. */
static bool work_on(struct end *end, bool arm)
{
    if (!(end_shared(end) & SHARED_TASK))
        return false;
    end->arming = arm;
    end->moved = false;
    /* What fails here is no failure of the call that this thread is in. */
    char errors[ERROR_BYTES];
    errors[0] = '\0';
    char *callers_errors = error_divert(errors);
    bool more = end->ops->work(end);
    error_divert(callers_errors);
    bool moved = end->moved;
    end->arming = false;
    hub_stir(end->hub, moved);
    if (!more)
        task_end(end);
    return moved;
}

/* After a step that may be from outside the poller. What the task had armed may be done with by
 * now, and its ring then leads nowhere. */
static bool keep_hot(struct end *end, bool moved)
{
    if (!moved || !(end_shared(end) & SHARED_TASK))
        return moved;
    if (LOAD_RELAXED(&end->runs_user_code)) {
        workers_wake(end);
    }
    else if (!LOAD_RELAXED(&end->task.hot)) {
        member_wake(&end->task);
        service_request_tick();
    }
    return moved;
}

bool task_step(struct end *end, bool arm)
{
    if (!(end_shared(end) & SHARED_TASK))
        return false;
    lock_acquire(&end->lock);
    bool moved = keep_hot(end, work_on(end, arm));
    lock_release(&end->lock);
    return moved;
}

bool task_attend(struct end *end)
{
    if (!(end_shared(end) & SHARED_TASK) || !lock_try(&end->lock))
        return false;
    end->attended = true;
    bool moved = keep_hot(end, work_on(end, false));
    lock_release(&end->lock);
    return moved;
}

/* Takes the end's lock, unless it has no task or that is for a worker. */
static bool enter_polled(struct end *end)
{
    if (!(end_shared(end) & SHARED_TASK) || LOAD_RELAXED(&end->runs_user_code))
        return false;
    lock_acquire(&end->lock);
    if (!LOAD_RELAXED(&end->runs_user_code))
        return true;
    lock_release(&end->lock);
    return false;
}

static bool step_task(struct member *member, bool arm)
{
    struct end *end = CONTAINER_OF(member, struct end, task);
    if (!enter_polled(end))
        return false;
    bool moved = keep_hot(end, work_on(end, arm));
    lock_release(&end->lock);
    return moved;
}

/* Arming a task that a user's thread keeps moving would cost a wake-up for each of its windows. */
static bool serve_task(struct member *member, bool arm)
{
    struct end *end = CONTAINER_OF(member, struct end, task);
    if (!enter_polled(end))
        return false;
    bool stays_hot = arm && end->attended;
    bool moved = !stays_hot && work_on(end, arm);
    if (stays_hot) {
        end->attended = false;
        task_retry(end);
    }
    lock_release(&end->lock);
    return moved;
}

static bool run_once(struct hub *hub, bool arm, member_probe *probe)
{
    return poller_next(hub, &hub->background, arm, probe) != NULL;
}

/* If the poller is taken, nothing is lost: while any task is hot, the service thread ticks. */
bool tasks_run(struct hub *hub, bool arm)
{
    if (!lock_try(&hub->runner))
        return false;
    bool moved = run_once(hub, arm, step_task);
    lock_release(&hub->runner);
    return moved;
}

uint64_t tasks_serve(struct hub *hub, uint64_t now_ns)
{
    uint64_t next_tick = now_ns + SERVICE_TICK_NS;
    if (!atomic_load(&hub->tasks))
        return UINT64_MAX;
    if (atomic_load(&hub->attendants) || !lock_try(&hub->runner))
        return next_tick;
    bool moved;
    do
        moved = run_once(hub, false, serve_task) || run_once(hub, true, serve_task);
    while (moved && !atomic_load(&hub->attendants) && clock_ns() < next_tick);
    lock_release(&hub->runner);
    return moved ? now_ns : UINT64_MAX;
}
