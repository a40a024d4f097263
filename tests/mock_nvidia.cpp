// Stands in for libcuda, libnvrtc and libnccl, so that the code that calls them runs without a GPU.
// It ends the process at a call that breaks a rule of their manuals. Work is done at once, by the
// kernels' emulation; when it is done is for the emulator's own tests. Whatever the manuals allow
// to block until every rank has come, does.
//
// MOCK_GPUS and MOCK_DRIVER_VERSION describe the machine, and MOCK_SMALL_SHM fails every exchange.
// Making the file MOCK_FAULT_FILE stops all work for ever. What is then reported is set by
// MOCK_FAULT: by default an illegal address on the last GPU, with `nccl` an error of NCCL's own, and
// with `hang` nothing.

#include <dlfcn.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#define REQUIRE(rule) \
    if (!(rule)) fprintf(stderr, "mock NVIDIA: %s breaks %s\n", __func__, #rule), abort()
// Every function of the libraries, which hold one lock.
#define CALL(name, parameters, ...)                       \
    extern "C" int name parameters {                      \
        std::lock_guard<std::recursive_mutex> held(lock); \
        __VA_ARGS__;                                      \
        return 0;                                         \
    }

using std::string;
using Work = std::vector<std::function<void()>>;
constexpr size_t GPU_BYTES = size_t(2) << 30, CONTEXT_BYTES = 300 << 20;
constexpr int OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
              ALREADY_ENABLED = 704, NCCL_SYSTEM_ERROR = 2;

struct Context {
    // Its streams, events, modules and graphs.
    int holders, objects;
    std::map<char*, size_t> memory;
    std::set<Context*> peers;
};
struct Graph {
    Context* context;
    Work work;
};
// Nothing is found done at the first asking.
struct Stream {
    Context* context;
    bool is_busy;
    Graph* capture;
};
struct Event {
    Context* context;
    bool is_busy;
};
struct Module {
    Context* context;
    void* library;
};
struct Function {
    Context* context;
    const char* (*entry)(const unsigned* grid, unsigned threads, const void* record);
    size_t record_bytes;
};
// One rank's share in an exchange: what it sends to each rank, and where it receives from each.
struct Share {
    string kind;
    size_t bytes;
    std::map<int, char*> sends, receives;
};
struct Ranks {
    size_t count, meetings;
    std::map<int, Share> arrived;
    // The kinds of exchange that have run, and so have their connections.
    std::set<string> connected;
};
struct Communicator {
    int rank, device;
    std::shared_ptr<Ranks> ranks;
    // Each graph that holds one of its exchanges has a copy of this.
    std::shared_ptr<int> token = std::make_shared<int>();
    bool is_in_call;
};
struct Group {
    Communicator* communicator;
    Stream* stream;
    Share share;
};

static std::recursive_mutex lock;
static Context contexts[8], pinned;
static bool is_initialized, has_faulted;
static thread_local Context* current;
static thread_local bool is_capturing;
static thread_local Group* group;
// It is never destroyed, since that would wait for threads that are stuck in it.
static auto& met = *new std::condition_variable_any;

static int number(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static string fault_kind() { return getenv("MOCK_FAULT") ?: "address"; }
static int gpus() { return number("MOCK_GPUS", 1); }

static bool holds(Context* owner, const char* start, size_t bytes) {
    for (auto [first, size] : owner->memory)
        if (first <= start && start + bytes <= first + size) return true;
    return false;
}

static size_t used(Context* context) {
    size_t sum = CONTEXT_BYTES;
    for (auto [_, bytes] : context->memory) sum += bytes;
    return sum;
}

static char* take(Context* owner, size_t bytes) {
    char* start = static_cast<char*>(aligned_alloc(256, (bytes + 255) / 256 * 256));
    return owner->memory[start] = bytes, static_cast<char*>(memset(start, 0xff, bytes));
}

template <class Object>
static Object* make(Object object) {
    REQUIRE(object.context);
    return object.context->objects++, new Object(object);
}

template <class Object>
static void destroy(Object* object) {
    object->context->objects--;
    delete object;
}

static void queue(Stream* stream, std::function<void()> work) {
    REQUIRE(stream->context == current);
    if (stream->capture) return stream->capture->work.push_back(work);
    stream->is_busy = true;
    work();
}

static void copy(Stream* stream, Context* owner, char* to, Context* source, char* from, size_t n) {
    REQUIRE(holds(owner, to, n) && holds(source, from, n));
    queue(stream, [=] { memmove(to, from, n); });
}

static int query(Context* context, bool& is_busy) {
    REQUIRE(!is_capturing);
    if (const char* file = getenv("MOCK_FAULT_FILE")) has_faulted |= unlink(file) == 0;
    if (has_faulted) {
        const bool is_culprit = fault_kind() == "address" && context == &contexts[gpus() - 1];
        return is_culprit ? ILLEGAL_ADDRESS : NOT_READY;
    }
    return is_busy ? (is_busy = false, NOT_READY) : 0;
}

// Blocks until every rank has come with a share of the same kind, and then makes the copies.
static void meet(Communicator* communicator, const Share& share) {
    Ranks& ranks = *communicator->ranks;
    REQUIRE(!communicator->is_in_call);
    ranks.arrived[communicator->rank] = share;
    if (ranks.arrived.size() < ranks.count) {
        communicator->is_in_call = true;
        auto others_came = [&, seen = ranks.meetings] { return ranks.meetings > seen; };
        REQUIRE(met.wait_for(lock, std::chrono::seconds(120), others_came));
        communicator->is_in_call = false;
        return;
    }
    for (auto& [sender, from] : ranks.arrived) {
        REQUIRE(from.kind == share.kind && from.bytes == share.bytes);
        for (auto [receiver, start] : from.sends)
            memmove(ranks.arrived[receiver].receives.at(sender), start, share.bytes);
    }
    ranks.arrived.clear(), ranks.meetings++, met.notify_all();
}

static int exchange(Communicator* communicator, Stream* stream, Share share) {
    Ranks& ranks = *communicator->ranks;
    Context* context = &contexts[communicator->device];
    REQUIRE(stream->context == context && share.sends.size() == share.receives.size());
    for (auto& buffers : {share.sends, share.receives})
        for (auto [_, start] : buffers) REQUIRE(holds(context, start, share.bytes));
    if (getenv("MOCK_SMALL_SHM")) return NCCL_SYSTEM_ERROR;
    if (stream->capture) {
        // Connecting allocates, which a capture forbids. Registering buffers takes every rank.
        REQUIRE(ranks.connected.count(share.kind));
        meet(communicator, {"capture of " + share.kind, share.bytes});
    } else {
        ranks.connected.insert(share.kind);
    }
    // A captured exchange can only meet others that were captured.
    if (stream->capture) share.kind += " in a graph";
    queue(stream, [=, held = communicator->token] { meet(communicator, share); });
    // NCCL changes the current device as it goes.
    return current = nullptr, 0;
}

static void transfer(std::map<int, char*> Share::* side, char* buffer, size_t bytes, int type,
                     int peer, Communicator* communicator, Stream* stream) {
    // Outside a group, a send waits for its receiver.
    REQUIRE(group && type == 1 && size_t(peer) < communicator->ranks->count);
    if (!group->communicator) *group = {communicator, stream, {"send and receive", bytes}};
    REQUIRE(group->communicator == communicator && group->stream == stream);
    REQUIRE(group->share.bytes == bytes && (group->share.*side).emplace(peer, buffer).second);
}

CALL(cuInit, (unsigned flags), REQUIRE(!flags); is_initialized = true)
CALL(cuDriverGetVersion, (int* version), *version = number("MOCK_DRIVER_VERSION", 12020))
CALL(cuGetErrorString, (int error, const char** text),
     *text = error == ILLEGAL_ADDRESS ? "an illegal memory access" : "another error")
CALL(cuDeviceGetCount, (int* count), REQUIRE(is_initialized); *count = gpus())
CALL(cuDeviceGet, (int* device, int ordinal), REQUIRE(ordinal < gpus()); *device = ordinal)
CALL(cuDeviceTotalMem_v2, (size_t * bytes, int), *bytes = GPU_BYTES)
CALL(cuDeviceGetName, (char* name, int room, int), snprintf(name, room, "Mock T4"))
// 75 and 76 ask for the two parts of the compute capability.
CALL(cuDeviceGetAttribute, (int* value, int asked, int), REQUIRE(asked == 75 || asked == 76);
     *value = asked == 75 ? 7 : 5)

CALL(cuDevicePrimaryCtxRetain, (Context * *context, int device),
     (*context = &contexts[device])->holders++)
CALL(cuDevicePrimaryCtxRelease_v2, (int device), {
    Context& context = contexts[device];
    REQUIRE(context.holders-- > 0);
    if (!context.holders) REQUIRE(!context.objects && context.memory.empty());
})
CALL(cuDeviceCanAccessPeer, (int* can, int device, int peer), *can = device != peer)
CALL(cuCtxEnablePeerAccess, (Context * peer, unsigned flags),
     REQUIRE(current && peer != current && peer->holders && !flags);
     if (!current->peers.insert(peer).second) return ALREADY_ENABLED)
CALL(cuCtxSetCurrent, (Context * context), REQUIRE(context->holders); current = context)

CALL(cuMemAlloc_v2, (char** start, size_t bytes), REQUIRE(current && bytes && !is_capturing);
     if (used(current) + bytes > GPU_BYTES) return OUT_OF_MEMORY; *start = take(current, bytes))
CALL(cuMemFree_v2, (char* start), REQUIRE(current->memory.erase(start)); free(start))
// Without the flag 1, only the current context could count on it being pinned.
CALL(cuMemHostAlloc, (char** start, size_t bytes, unsigned flags),
     REQUIRE(current && flags == 1 && !is_capturing);
     *start = take(&pinned, bytes))
CALL(cuMemFreeHost, (char* start), REQUIRE(pinned.memory.erase(start)); free(start))
CALL(cuMemGetInfo_v2, (size_t * left, size_t* total), REQUIRE(current && !is_capturing);
     *total = GPU_BYTES, *left = GPU_BYTES - used(current))
CALL(cuMemcpyHtoDAsync_v2, (char* to, char* from, size_t bytes, Stream* stream),
     copy(stream, current, to, &pinned, from, bytes))
CALL(cuMemcpyDtoHAsync_v2, (char* to, char* from, size_t bytes, Stream* stream),
     copy(stream, &pinned, to, current, from, bytes))
CALL(cuMemcpyPeerAsync,
     (char* to, Context* owner, char* from, Context* source, size_t bytes, Stream* stream),
     // Without peer access, the copy would pass through the host.
     REQUIRE(!stream->capture && owner->peers.count(source) && source->peers.count(owner));
     copy(stream, owner, to, source, from, bytes))

CALL(cuStreamCreate, (Stream * *stream, unsigned), *stream = make(Stream{current}))
CALL(cuStreamDestroy_v2, (Stream * stream), destroy(stream))
CALL(cuStreamQuery, (Stream * stream), REQUIRE(!stream->capture);
     return query(stream->context, stream->is_busy))
CALL(cuStreamWaitEvent, (Stream * stream, Event*, unsigned flags),
     REQUIRE(!stream->capture && !flags))
CALL(cuEventCreate, (Event * *event, unsigned), *event = make(Event{current}))
CALL(cuEventDestroy_v2, (Event * event), destroy(event))
CALL(cuEventRecord, (Event * event, Stream* stream),
     REQUIRE(event->context == stream->context && !stream->capture);
     event->is_busy = true)
CALL(cuEventQuery, (Event * event), return query(event->context, event->is_busy))

// The mode 0 would forbid other threads, which load other replicas, to allocate meanwhile.
CALL(cuStreamBeginCapture_v2, (Stream * stream, int mode), REQUIRE(!stream->capture && mode != 0);
     stream->capture = make(Graph{stream->context}), is_capturing = true)
CALL(cuStreamEndCapture, (Stream * stream, Graph** graph), REQUIRE(stream->capture && is_capturing);
     *graph = stream->capture, stream->capture = nullptr, is_capturing = false)
CALL(cuGraphInstantiateWithFlags, (Graph * *made, Graph* graph, unsigned long long),
     REQUIRE(graph->context == current);
     *made = make(*graph))
CALL(cuGraphUpload, (Graph * graph, Stream* stream), REQUIRE(graph->context == stream->context))
CALL(cuGraphLaunch, (Graph * graph, Stream* stream), REQUIRE(graph->context == stream->context);
     REQUIRE(!stream->capture);
     for (auto& work : graph->work) queue(stream, work))
CALL(cuGraphDestroy, (Graph * graph), destroy(graph))
CALL(cuGraphExecDestroy, (Graph * graph), destroy(graph))

// Machine code is the path of a library.
CALL(cuModuleLoadData, (Module * *module, const char* path),
     *module = make(Module{current, dlopen(path, RTLD_NOW)});
     REQUIRE((*module)->library))
CALL(cuModuleUnload, (Module * module), REQUIRE(module->context == current); destroy(module))
CALL(cuModuleGetFunction, (Function * *function, Module* module, const char* name), {
    auto entry = reinterpret_cast<decltype(Function::entry)>(dlsym(module->library, name));
    auto bytes = static_cast<size_t*>(dlsym(module->library, (string(name) + "_bytes").c_str()));
    if (!entry) return NOT_FOUND;
    *function = new Function{module->context, entry, *bytes};
})
CALL(cuLaunchKernel,
     (Function * function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
      unsigned threads_z, unsigned, Stream* stream, char** arguments, void** extra),
     {
         REQUIRE(function->context == current && threads_y * threads_z == 1 && !extra);
         queue(stream, [=, record = string(arguments[0], function->record_bytes)] {
             const unsigned grid[] = {x, y, z};
             REQUIRE(!function->entry(grid, threads, record.data()));
         });
     })

CALL(nvrtcVersion, (int* major, int* minor), *major = 12, *minor = 8)
extern "C" const char* nvrtcGetErrorString(int) { return "an error"; }
CALL(nvrtcCreateProgram, (string * *program, const char* source), *program = new string(source))
CALL(nvrtcCompileProgram, (string * program, int count, const char** options), {
    REQUIRE(count > 0 && !strcmp(options[0], "--gpu-architecture=sm_75"));
    const size_t start = program->find("#line 1 \"nvidia.cuh\"");
    program->replace(start, program->find("#line", start + 1) - start,
                     "#include \"emulation.h\"\n");
    static int made;
    const string path = string(FOLDER "/") + std::to_string(getpid()) + "-" + std::to_string(made++);
    const string command =
        "g++ -std=c++17 -w -shared -fPIC -fno-gnu-unique -I '" KERNELS "' -x c++ - -o " + path;
    FILE* compiler = popen(command.c_str(), "w");
    fputs(program->c_str(), compiler);
    REQUIRE(pclose(compiler) == 0);
    *program = path;
})
CALL(nvrtcGetCUBINSize, (string * program, size_t* bytes), *bytes = program->size() + 1)
CALL(nvrtcGetCUBIN, (string * program, char* code), strcpy(code, program->c_str()))
CALL(nvrtcGetProgramLogSize, (string*, size_t* bytes), *bytes = 1)
CALL(nvrtcGetProgramLog, (string*, char* log), *log = 0)
CALL(nvrtcDestroyProgram, (string * *program), delete *program)

CALL(ncclCommInitAll, (Communicator * *all, int count, const int* devices), {
    const auto ranks = std::make_shared<Ranks>(Ranks{size_t(count)});
    for (int rank = 0; rank < count; ++rank)
        all[rank] = new Communicator{rank, devices[rank], ranks};
})
CALL(ncclCommGetAsyncError, (Communicator * communicator, int* error),
     REQUIRE(!communicator->is_in_call);
     *error = has_faulted && fault_kind() == "nccl" ? NCCL_SYSTEM_ERROR : 0)
// It would wait for ever for a graph that has not been destroyed.
CALL(ncclCommAbort, (Communicator * communicator), REQUIRE(communicator->token.use_count() == 1);
     meet(communicator, {"abort"}); delete communicator)
CALL(ncclGroupStart, (), REQUIRE(!group); group = new Group{})
CALL(ncclGroupEnd, (), {
    const std::unique_ptr<Group> ended(group);
    group = nullptr;
    return exchange(ended->communicator, ended->stream, ended->share);
})
// The type 1 is a byte.
CALL(ncclAllGather,
     (char* own, char* all, size_t bytes, int type, Communicator* communicator, Stream* stream), {
         REQUIRE(!group && type == 1 && own == all + communicator->rank * bytes);
         Share share = {"all-gather", bytes};
         for (size_t rank = 0; rank < communicator->ranks->count; ++rank)
             share.sends[rank] = own, share.receives[rank] = all + rank * bytes;
         return exchange(communicator, stream, share);
     })
CALL(ncclSend, (char* from, size_t bytes, int type, int peer, Communicator* end, Stream* stream),
     transfer(&Share::sends, from, bytes, type, peer, end, stream))
CALL(ncclRecv, (char* to, size_t bytes, int type, int peer, Communicator* end, Stream* stream),
     transfer(&Share::receives, to, bytes, type, peer, end, stream))
extern "C" const char* ncclGetErrorString(int) { return "unhandled system error"; }
extern "C" const char* ncclGetLastError(void*) {
    return getenv("MOCK_SMALL_SHM") ? "no room for /dev/shm/nccl-1" : "a proxy thread failed";
}
