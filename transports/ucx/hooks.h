/* UCX has no setting for how it makes descriptors, and aborts when it cannot. So its libraries'
 * references to a few functions of libc are pointed at replacements, for the rest of the process's
 * life. No other library's are. */
#ifndef SMI_UCX_HOOKS_H
#define SMI_UCX_HOOKS_H

/* A table ends with a NULL name. */
struct hook {
    const char *name;
    void (*replacement)(void);
};

#define HOOK(name, replacement)                                                                    \
    {                                                                                              \
        name, (void (*)(void))(replacement)                                                        \
    }

void hooks_install(const struct hook *table);

#endif
