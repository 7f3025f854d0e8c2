/* Posted buffers: a queue of transfers on an end, which moves as a background task. */
#ifndef SMI_CHANNEL_POSTS_H
#define SMI_CHANNEL_POSTS_H

#include "channel/call.h"

/* The two things that differ between senders and receivers. */
struct post_ops {
    step_fn *move; /* its job is a transfer */
    leave_fn *leave;
};

/* Between enter and leave. Adds a transfer, and moves what it can at once. */
smi_status posts_add(struct stream *stream, const struct post_ops *ops, struct transfer transfer);

smi_status posts_make_room(struct stream *stream); /* after which adding one cannot fail */

/* Between enter and leave. SMI_AGAIN while there are transfers left, and otherwise SMI_OK. */
smi_status posts_move(struct stream *stream, const struct post_ops *ops);

/* Waits until the queue is empty. Gives what cut it short, if anything did. */
smi_status posts_wait(struct stream *stream, const struct post_ops *ops, uint64_t timeout_ns);

/* smi_wait_send() and smi_wait_recv(), in all their forms. */
smi_status posts_report(struct stream *stream, const struct post_ops *ops, size_t *done,
                        uint64_t timeout_ns);

/* With the end's lock held. Gives the buffers back as they are, and has their wait fail. */
void posts_cut_short(struct stream *stream, smi_status status);
/* If the end is lent to kernels: fails their handles, and waits for them to end. */
void posts_stop_kernels(struct stream *stream);
/* Between enter and leave, and after that. Gives the buffers back as they are, and forgets them. */
void posts_reset(struct stream *stream);

/* Calls that move items go behind the posted buffers. */
ALWAYS_INLINE smi_status posts_first(struct stream *stream, const struct post_ops *ops,
                                     uint64_t timeout_ns)
{
    return UNLIKELY(stream->posts.lent) ? posts_wait(stream, ops, timeout_ns) : SMI_OK;
}

#endif
