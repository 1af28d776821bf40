/* Threads and the floating-point mode. Threads live for one run only, so none is idle between
   frames, none is missing after a fork, and two runs share nothing. */

#ifdef _WIN32
#include <windows.h>
typedef HANDLE thread_handle;
#define THREAD_FUNCTION(name, argument) DWORD WINAPI name(void *argument)
#define start_thread(thread, function, argument) \
    ((*(thread) = CreateThread(0, 0, function, argument, 0, 0)) != 0)
#define join_thread(thread) (WaitForSingleObject(thread, INFINITE), CloseHandle(thread))
#define yield_thread() SwitchToThread()
#else
#include <pthread.h>
#include <sched.h>
typedef pthread_t thread_handle;
#define THREAD_FUNCTION(name, argument) void *name(void *argument)
#define join_thread(thread) pthread_join(thread, 0)
#define yield_thread() sched_yield()

#ifdef __GLIBC__
/* Linux often schedules a new thread on its parent's CPU, for longer than a small frame takes, so
   exclude that CPU from the initial affinity mask. Returns whether the thread started. */
static int start_thread(thread_handle *thread, void *(*function)(void *), void *argument) {
    cpu_set_t allowed_cpus;
    if (sched_getaffinity(0, sizeof allowed_cpus, &allowed_cpus) || CPU_COUNT(&allowed_cpus) < 2)
        return pthread_create(thread, 0, function, argument) == 0;
    cpu_set_t other_cpus = allowed_cpus;
    CPU_CLR(sched_getcpu(), &other_cpus);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof other_cpus, &other_cpus);
    int is_started = pthread_create(thread, &attributes, function, argument) == 0;
    pthread_attr_destroy(&attributes);
    if (is_started) pthread_setaffinity_np(*thread, sizeof allowed_cpus, &allowed_cpus);
    return is_started;
}
#else
#define start_thread(thread, function, argument) (pthread_create(thread, 0, function, argument) == 0)
#endif
#endif

/* Kernels also compute on uninitialized values past a row's end, and x86 is slow on denormals. */
#ifdef __x86_64__
#include <xmmintrin.h>
enum { FLUSH_TO_ZERO = 0x8000, DENORMALS_ARE_ZERO = 0x0040 };

/* Returns the previous mode. */
static unsigned disable_denormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
    return mode;
}

static void restore_float_mode(unsigned mode) { _mm_setcsr(mode); }
#else
static unsigned disable_denormals(void) { return 0; }

static void restore_float_mode(unsigned mode) { (void)mode; }
#endif
