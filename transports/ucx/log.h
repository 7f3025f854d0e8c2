/* UCX writes its complaints to stdout, and often gives the real cause only there. */
#ifndef SMI_UCX_LOG_H
#define SMI_UCX_LOG_H

#define COMPLAINT_BYTES 256

/* Once, for the whole process. The first complaint of a call into UCX is then kept in its worker,
 * instead of printed. */
void log_take_over(void);

#endif
