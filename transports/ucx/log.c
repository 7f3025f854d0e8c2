#include "ucx/worker.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucs/debug/log_def.h>

static ucs_log_func_rc_t handle(const char *file, unsigned line, const char *function,
                                ucs_log_level_t level, const ucs_log_component_config_t *component,
                                const char *format, va_list arguments)
    __attribute__((format(printf, 6, 0)));

static ucs_log_func_rc_t handle(const char *file, unsigned line, const char *function,
                                ucs_log_level_t level, const ucs_log_component_config_t *component,
                                const char *format, va_list arguments)
{
    char text[COMPLAINT_BYTES];
    char *keeper = calling ? calling->complaint : NULL;
    (void)file, (void)line, (void)function, (void)component;
    if (level > UCS_LOG_LEVEL_WARN && level < UCS_LOG_LEVEL_LAST)
        return UCS_LOG_FUNC_RC_CONTINUE;
    va_list copy;
    va_copy(copy, arguments);
    vsnprintf(text, sizeof text, format, copy);
    va_end(copy);
    if (keeper && !*keeper)
        snprintf(keeper, COMPLAINT_BYTES, "%s", text);
    if (getenv("UCX_LOG_LEVEL") || getenv("UCX_LOG_FILE"))
        return UCS_LOG_FUNC_RC_CONTINUE;
    if (!keeper || level == UCS_LOG_LEVEL_FATAL)
        fprintf(stderr, "UCX: %s\n", text);
    return UCS_LOG_FUNC_RC_STOP;
}

void log_take_over(void)
{
    ucs_log_push_handler(handle);
}
