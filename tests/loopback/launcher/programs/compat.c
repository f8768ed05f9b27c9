// A program of another ABI, with no C library, so that it builds where no 32-bit one is installed.
//
// It is an i386 program with -m32, and uses socketcall with -DSOCKETCALL too. Without -m32 it makes
// its calls by the numbers of x32. The filter sees those even where the kernel cannot run them.
// If a check fails, the exit status is its line.

#define CHECK(condition) \
    if (!(condition)) finish(__LINE__)

#ifdef __i386__
static long call(long number, const long *arguments) {
    // The sixth argument goes in ebp, which the compiler may not give away.
    long words[2] = {number, arguments[5]};
    long result;
    __asm__ volatile("push %%ebp; mov 4(%%eax), %%ebp; mov (%%eax), %%eax; int $0x80; pop %%ebp"
                     : "=a"(result)
                     : "a"(words), "b"(arguments[0]), "c"(arguments[1]), "d"(arguments[2]),
                       "S"(arguments[3]), "D"(arguments[4])
                     : "memory");
    return result;
}
enum { EXIT = 1, EXECVE = 11 };
#else
static long call(long number, const long *arguments) {
    register long fourth __asm__("r10") = arguments[3];
    register long fifth __asm__("r8") = arguments[4];
    register long sixth __asm__("r9") = arguments[5];
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]),
                       "r"(fourth), "r"(fifth), "r"(sixth)
                     : "rcx", "r11", "memory");
    return result;
}
enum { EXIT = 60 };
#endif

#if defined SOCKETCALL
#define NETWORK(subcall, i386, x32, ...) call(102, (long[6]){subcall, (long)(long[6]){__VA_ARGS__}})
#elif defined __i386__
#define NETWORK(subcall, i386, x32, ...) call(i386, (long[6]){__VA_ARGS__})
#else
#define NETWORK(subcall, i386, x32, ...) call(0x40000000 | x32, (long[6]){__VA_ARGS__})
#endif

#define SOCKET(...) NETWORK(1, 359, 41, __VA_ARGS__)
#define BIND(...) NETWORK(2, 361, 49, __VA_ARGS__)
#define CONNECT(...) NETWORK(3, 362, 42, __VA_ARGS__)
#define LISTEN(...) NETWORK(4, 363, 50, __VA_ARGS__)
#define GETPEERNAME(...) NETWORK(7, 368, 52, __VA_ARGS__)
#define SENDTO(...) NETWORK(11, 369, 44, __VA_ARGS__)
#define ACCEPT4(...) NETWORK(18, 364, 288, __VA_ARGS__)

enum { AF_INET = 2, SOCK_STREAM = 1, MSG_FASTOPEN = 0x20000000, EOPNOTSUPP = 95 };

struct address {
    unsigned short family;
    unsigned short port;
    unsigned ip;
    char padding[8];
};

static void finish(long status) {
    call(EXIT, (long[6]){status});
}

#ifdef HELPER
void _start(void) {
    const char *words[] = {HELPER, "limits", 0};
    CHECK(call(EXECVE, (long[6]){(long)HELPER, (long)words, 0}) == 0);
}
#else
static struct address server = {AF_INET, __builtin_bswap16(SERVER_PORT), __builtin_bswap32(SERVER_IP)};
static struct address own = {AF_INET, __builtin_bswap16(OWN_PORT)};
static struct address peer;
static unsigned length = sizeof peer;

__attribute__((force_align_arg_pointer)) void _start(void) {
    long client = SOCKET(AF_INET, SOCK_STREAM, 0);
    CHECK(SENDTO(client, (long)"x", 1, MSG_FASTOPEN, (long)&server, sizeof server) == -EOPNOTSUPP);
    CHECK(CONNECT(client, (long)&server, sizeof server) == 0);
    CHECK(GETPEERNAME(client, (long)&peer, (long)&length) == 0);
    CHECK(peer.ip == server.ip && peer.port == server.port);
#ifdef __i386__
    // The launcher leaves this one to the kernel.
    CHECK(SENDTO(client, (long)"x", 1, 0, 0, 0) == 1);
#endif

    long listener = SOCKET(AF_INET, SOCK_STREAM, 0);
    CHECK(BIND(listener, (long)&own, sizeof own) == 0);
    CHECK(LISTEN(listener, 8) == 0);
    CHECK(ACCEPT4(listener, (long)&peer, (long)&length, 0) >= 0);
    // 192.0.0.8, for a caller that the proxy has not named.
    CHECK(peer.ip == __builtin_bswap32(0xc0000008));
    finish(0);
}
#endif
