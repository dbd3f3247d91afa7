/* Sees how this process stalls and how it ends, as _native.pyi describes it. Included by _native.c,
 * after Python.h.
 *
 * Signal handlers and the watcher thread run without the GIL, so they never touch `ring`, which
 * may be unmapped under them. They have a mapping of the header that always stays at one address. */
#ifndef TICKTRACE_WATCH_H
#define TICKTRACE_WATCH_H

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "_native_ring.h"

enum {
    WATCH_NS = 500000000,   /* between the watcher's looks */
    LOOKS_PER_SAMPLE = 6,   /* that find the same step */
    LOOKS_FOR_THE_GIL = 4,  /* after which a thread is taken to hold it for good */
    EXITED = 256,           /* is added to an exit code, so that 0 is no code */
    AWAIT_NS = 10000000,    /* between looks at a ring that has ended */
    MAX_AWAIT_LOOKS = 300,
    FROM_PARENT = 256,      /* is added to a signal that the parent process has sent */
};

static struct {
    Header *volatile header; /* NULL until the first ring */
    pid_t owner;             /* of that ring */
    PyObject *take_sample;
    void (*volatile at_each_look)(void);
    void (*volatile dump_stacks)(int); /* faulthandler's, for `dump_signal` */
    int dump_signal;
    int notes_fd;
    struct stat notes;
    volatile int is_over; /* Python may be shutting down. */
    volatile int is_sampling;
    int has_thread;
    int64_t step_of_caught_signal;
    volatile int has_stalled;
    volatile int keeps_sample; /* A signal has ended the stall, and its handler is not the cause. */
    struct sigaction replaced[NSIG];
    char awaited_lock[PATH_MAX]; /* empty unless the process waits for its shipper as it ends */
    volatile int is_awaiting;
} watch;

/* Puts a ring's header in the place of the last one; with -1, memory that is nobody else's. */
static void watch_header(int fd)
{
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANON : MAP_SHARED;
    void *old = watch.header;
    if (old)
        flags |= MAP_FIXED;
    void *page = mmap(old, HEADER_SIZE, PROT_READ | PROT_WRITE, flags, fd, 0);
    if (page != MAP_FAILED)
        watch.header = page;
    watch.owner = getpid();
}

/* A child has neither the thread nor the right to write its parent's files. */
static void stop_watching_after_fork(void)
{
    if (watch.header)
        watch_header(-1);
    watch.notes.st_ino = 0;
    watch.has_thread = 0;
    watch.at_each_look = NULL;
    watch.is_sampling = 0;
    watch.is_over = 0;
    watch.awaited_lock[0] = 0;
}

/* Appends every thread's stack to the notes. It reads frames without the GIL, which crashes if
 * they change meanwhile. */
static void dump_stacks(void)
{
    struct stat now;
    /* The program may have closed the descriptor, and opened a file of its own there. */
    int is_ours = fstat(watch.notes_fd, &now) == 0 && now.st_ino == watch.notes.st_ino &&
                  now.st_dev == watch.notes.st_dev;
    if (is_ours && watch.dump_stacks && !watch.is_over)
        watch.dump_stacks(watch.dump_signal);
}

#ifdef __linux__
static int dump_and_exit(void *unused)
{
    sigset_t crashes;
    sigemptyset(&crashes);
    sigaddset(&crashes, SIGSEGV);
    sigaddset(&crashes, SIGBUS);
    signal(SIGSEGV, _exit);
    signal(SIGBUS, _exit);
    sigprocmask(SIG_UNBLOCK, &crashes, NULL);
    dump_stacks();
    return 0;
}
#endif

/* Dumps from a process that shares only this one's memory, so that a crash ends it alone. Nothing
 * is copied, no SIGCHLD is sent, and no `wait` of the job's sees it. */
static void dump_stacks_of_running_job(void)
{
#ifdef __linux__
    static _Alignas(16) char stack[128 << 10];
    pid_t child = clone(dump_and_exit, stack + sizeof stack, CLONE_VM | CLONE_VFORK, NULL);
    if (child > 0)
        waitpid(child, NULL, __WCLONE);
#endif
}

/* ---- The shipper ---- */

/* As `ProcessRing.await_shipper`, with only what a signal's handler may call. */
static void await_shipper(void)
{
    if (!watch.awaited_lock[0] || getpid() != watch.owner)
        return;
    watch.is_awaiting = 1;
    /* Closing any descriptor of a file releases the process's lock on it. */
    close(open(watch.awaited_lock, O_RDONLY | O_CLOEXEC));
    for (int looks = 0; looks < MAX_AWAIT_LOOKS && access(watch.awaited_lock, F_OK) == 0; looks++)
        nanosleep(&(struct timespec){.tv_nsec = AWAIT_NS}, NULL);
}

static PyObject *module_await_shipper_at_end(PyObject *module, PyObject *args)
{
    const char *lock;
    if (!PyArg_ParseTuple(args, "y", &lock))
        return NULL;
    snprintf(watch.awaited_lock, sizeof watch.awaited_lock, "%s", lock);
    Py_RETURN_NONE;
}

/* ---- Signals ---- */

static int is_crash(int number)
{
    return number == SIGSEGV || number == SIGABRT || number == SIGBUS || number == SIGFPE ||
           number == SIGILL;
}

static void record_signal(int number, const siginfo_t *info, int is_fatal)
{
    /* A child may get a signal before it has let go of its parent's header. */
    if (getpid() != watch.owner || watch.is_awaiting)
        return;
    int is_from_parent = info && !is_crash(number) && info->si_pid == getppid();
    uint64_t noted = is_from_parent ? number + FROM_PARENT : number;
    Header *header = watch.header;
    if (is_fatal) {
        header->fatal_signal = noted;
        header->end_tick = read_tick();
    } else if (!header->caught_tick || header->step != watch.step_of_caught_signal) {
        /* While a rank saves after the scheduler's signal, its launcher sends another. */
        watch.step_of_caught_signal = header->step;
        watch.keeps_sample = watch.has_stalled;
        header->caught_signal = noted;
        header->caught_tick = read_tick();
    }
    if (is_crash(number))
        dump_stacks();
}

/* Notes a signal, and lets it do what it would have done. */
static void note_signal(int number, siginfo_t *info, void *context)
{
    int saved_errno = errno;
    struct sigaction *replaced = &watch.replaced[number];
    struct sigaction current;
    sigaction(number, NULL, &current);
    /* A later handler may call this one as its predecessor, where it would skip the default. */
    int is_from_kernel = current.sa_sigaction == note_signal;
    int is_default = replaced->sa_handler == SIG_DFL;
    int is_fatal = is_crash(number) || (is_default && is_from_kernel);
    /* Python puts a saved handler back without SA_SIGINFO. */
    int has_info = is_from_kernel && current.sa_flags & SA_SIGINFO;
    record_signal(number, has_info ? info : NULL, is_fatal);

    if (is_fatal) {
        await_shipper();
        sigaction(number, replaced, NULL);
        raise(number);
    } else if (!is_default && replaced->sa_flags & SA_SIGINFO) {
        replaced->sa_sigaction(number, info, context);
    } else if (!is_default) {
        replaced->sa_handler(number);
    }
    errno = saved_errno;
}

static int main_thread_accepts(int number)
{
    unsigned long long blocked = ~0ULL;
    char line[256];
    FILE *status = fopen("/proc/self/status", "re");
    while (status && fgets(line, sizeof line, status))
        sscanf(line, "SigBlk: %llx", &blocked);
    if (status)
        fclose(status);
    return !(blocked >> (number - 1) & 1);
}

/* A thread that waits for a dead file server runs no handler, though the signal's default action
 * would end it. So the caller takes a signal that such a thread has left pending. */
static void take_pending_signals(void)
{
    sigset_t pending;
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction current;
        if (sigismember(&pending, number) != 1 || sigaction(number, NULL, &current) < 0)
            continue;
        int is_fatal =
            current.sa_sigaction == note_signal && watch.replaced[number].sa_handler == SIG_DFL;
        if (is_fatal && main_thread_accepts(number)) {
            sigset_t only;
            sigemptyset(&only);
            sigaddset(&only, number);
            pthread_sigmask(SIG_UNBLOCK, &only, NULL);
            pthread_sigmask(SIG_BLOCK, &only, NULL);
        }
    }
}

static PyObject *module_watch_signal(PyObject *module, PyObject *args)
{
    int number;
    int is_handled_too;
    if (!PyArg_ParseTuple(args, "ip", &number, &is_handled_too))
        return NULL;
    struct sigaction action;
    if (!watch.header || number >= NSIG || sigaction(number, NULL, &action) < 0 ||
        action.sa_sigaction == note_signal || action.sa_handler == SIG_IGN)
        Py_RETURN_NONE;
    int is_default = action.sa_handler == SIG_DFL;
    /* The first process of a container ignores what it does not handle. */
    if (is_default ? getpid() == 1 && !is_crash(number) : !is_handled_too)
        Py_RETURN_NONE;
    /* Any crash handler but faulthandler's, such as a JVM's, may recover. */
    int is_faulthandlers = (action.sa_flags & (SA_NODEFER | SA_SIGINFO)) == SA_NODEFER;
    if (is_crash(number) && !is_default && !is_faulthandlers)
        Py_RETURN_NONE;
    watch.replaced[number] = action;
    action.sa_sigaction = note_signal;
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK;
    sigaction(number, &action, NULL);
    Py_RETURN_NONE;
}

/* ---- The exit code ---- */

#ifdef __GLIBC__
static void note_exit(int status, void *unused)
{
    watch.header->exit_code = (status & 0xFF) + EXITED;
    if (!watch.header->end_tick)
        watch.header->end_tick = read_tick();
    await_shipper();
}
#endif

static PyObject *module_watch_exit(PyObject *module, PyObject *unused)
{
#ifdef __GLIBC__
    static int is_registered;
    if (watch.header && !is_registered)
        is_registered = on_exit(note_exit, NULL) == 0;
#endif
    Py_RETURN_NONE;
}

/* ---- Stalls ---- */

static int start_thread(void *(*function)(void *))
{
    /* The job's signals go to the job's threads. */
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, function, NULL);
    if (!error)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return !error;
}

enum { NOT_SAMPLING, WANTS_THE_GIL, HAS_THE_GIL };

static void *take_sample(void *unused)
{
    if (!watch.is_over) {
        PyGILState_STATE state = PyGILState_Ensure();
        watch.is_sampling = HAS_THE_GIL;
        if (!watch.is_over && !watch.keeps_sample) {
            Py_XDECREF(PyObject_CallObject(watch.take_sample, NULL));
            PyErr_Clear();
        }
        PyGILState_Release(state);
    }
    watch.is_sampling = NOT_SAMPLING;
    return NULL;
}

/* Looks are counted and not timed: a process that was stopped has not held the GIL meanwhile. */
static void *watch_steps(void *unused)
{
    int64_t last_step = watch.header->step;
    uint64_t same_step_looks = 0;
    uint64_t looks_without_gil = 0;
    while (!watch.is_over) {
        nanosleep(&(struct timespec){.tv_nsec = WATCH_NS}, NULL);
        Header *header = watch.header;
        header->pulse++;
        take_pending_signals();
        if (watch.at_each_look)
            watch.at_each_look();
        same_step_looks = header->step == last_step ? same_step_looks + 1 : 0;
        last_step = header->step;
        watch.has_stalled = same_step_looks >= LOOKS_PER_SAMPLE;
        if (!watch.has_stalled)
            watch.keeps_sample = 0;
        looks_without_gil = watch.is_sampling == WANTS_THE_GIL ? looks_without_gil + 1 : 0;
        if (looks_without_gil == LOOKS_FOR_THE_GIL)
            dump_stacks_of_running_job();
        if (watch.has_stalled && same_step_looks % LOOKS_PER_SAMPLE == 0 && !watch.is_sampling) {
            watch.is_sampling = WANTS_THE_GIL;
            if (!start_thread(take_sample))
                watch.is_sampling = NOT_SAMPLING;
        }
    }
    return NULL;
}

static PyObject *module_watch_stalls(PyObject *module, PyObject *take)
{
    Py_INCREF(take); /* Any earlier one is kept for good: it may be running. */
    watch.take_sample = take;
    if (watch.header && !watch.has_thread)
        watch.has_thread = start_thread(watch_steps);
    Py_RETURN_NONE;
}

static PyObject *module_borrow_dumper(PyObject *module, PyObject *args)
{
    if (!PyArg_ParseTuple(args, "ii", &watch.dump_signal, &watch.notes_fd))
        return NULL;
    fstat(watch.notes_fd, &watch.notes);
    if (!watch.dump_stacks) {
        void (*handler)(int) = signal(watch.dump_signal, SIG_DFL);
        watch.dump_stacks = handler == SIG_DFL || handler == SIG_ERR ? NULL : handler;
    }
    Py_RETURN_NONE;
}

static PyObject *module_stop_watching(PyObject *module, PyObject *unused)
{
    watch.is_over = 1;
    Py_RETURN_NONE;
}

#endif
