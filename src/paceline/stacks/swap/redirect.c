/* An auditor for glibc's loader (see rtld-audit(7)) that answers each request for a swapped library with
 * the new file. It links to nothing, so it brings no second libc into the process.
 *
 * OURS, the folder of the new files, AUDITORS, the folder of this one, and ROUTES, {asked for, given} pairs, are
 * defined ahead of this text. A route is asked for by its whole path or by its base name, and the first that fits
 * is taken.
 *
 * A node that shares no files has all of these paths under a root of its own, which LD_AUDIT shows. */

#define LA_SER_ORIG 1

static const char *const routes[][2] = {ROUTES{0, 0}};
/* The root, and then the last answer. The loader holds its lock until it has copied that. */
static char answer[8192];
static unsigned root_length;

/* What follows `prefix` in `text`, or null if it does not start so. */
static const char *after(const char *text, const char *prefix) {
    while (*prefix)
        if (*text++ != *prefix++) return 0;
    return text;
}

/* glibc gives a constructor the arguments of main. */
__attribute__((constructor)) static void find_root(int count, char **words, char **variables) {
    for (; variables && *variables; variables++) {
        const char *entry = after(*variables, "LD_AUDIT=");
        for (const char *at = entry; at && *at; at++) {
            if (*at == ':') entry = at + 1;
            if (!after(at, AUDITORS) || at - entry >= sizeof answer / 2) continue;
            while (entry < at) answer[root_length++] = *entry++;
            return;
        }
    }
}

static const char *without_root(const char *path) {
    for (unsigned i = 0; i < root_length; i++)
        if (path[i] != answer[i]) return path;
    return path + root_length;
}

static const char *under_root(const char *path) {
    unsigned length = root_length;
    while (*path && length < sizeof answer - 1) answer[length++] = *path++;
    answer[length] = 0;
    return answer;
}

unsigned la_version(unsigned version) { return version; }

const char *la_objsearch(const char *name, void *cookie, unsigned flag) {
    const char *path = without_root(name), *base = name;
    if (flag != LA_SER_ORIG || after(path, OURS)) return name;
    for (const char *at = name; *at; at++)
        if (*at == '/') base = at + 1;
    for (int i = 0; routes[i][0]; i++) {
        const char *rest = after(routes[i][0][0] == '/' ? path : base, routes[i][0]);
        if (rest && !*rest) return under_root(routes[i][1]);
    }
    return name;
}
