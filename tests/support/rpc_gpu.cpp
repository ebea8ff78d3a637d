// A GPU for tests: llama.cpp's RPC backend, whose server computes on the CPU in another process.
// This one library is both the backend that GGML_BACKEND_PATH names, and the server.

// ggml_backend_rpc_start_server takes one client at a time, and a GPU takes many. The function
// that serves a single client is static, so its file is included.
#include "ggml-rpc.cpp"
#include "ggml-cpu.h"

#include <atomic>
#include <csignal>
#include <unistd.h>
#include <utility>

namespace {

// Bytes, in a file that the test and every client's server process have mapped.
struct Memory {
    std::atomic<int64_t> total, used, peak;
} * memory;

ggml_backend_buffer_t (*cpu_alloc)(ggml_backend_buffer_type_t, size_t);
void (*cpu_free)(ggml_backend_buffer_t);

void counted_free(ggml_backend_buffer_t buffer) {
    memory->used -= buffer->size;
    cpu_free(buffer);
}

ggml_backend_buffer_t counted_alloc(ggml_backend_buffer_type_t type, size_t size) {
    if (memory->used + int64_t(size) > memory->total) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer = cpu_alloc(type, size);
    memory->peak = std::max(memory->peak.load(), memory->used += size);
    cpu_free = buffer->iface.free_buffer;
    buffer->iface.free_buffer = counted_free;
    return buffer;
}

void counted_memory(ggml_backend_dev_t, size_t * free, size_t * total) {
    *total = memory->total;
    *free = memory->total - memory->used;
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    return ggml_backend_rpc_add_server(std::getenv("TEST_GPU_ADDRESS"));
}

extern "C" void serve(int port, Memory * shared) {
    memory = shared;
    ggml_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    cpu->iface.get_memory = counted_memory;
    cpu_alloc = std::exchange(ggml_backend_dev_buffer_type(cpu)->iface.alloc_buffer, counted_alloc);
    ggml_backend_t backend = ggml_backend_dev_init(cpu, nullptr);
    ggml_backend_cpu_set_n_threads(backend, 1);

    socket_ptr listener = socket_t::create_server("127.0.0.1", port);
    GGML_ASSERT(listener);
    std::signal(SIGCHLD, SIG_IGN);
    std::signal(SIGPIPE, SIG_IGN);
    std::puts("listening");
    std::fflush(stdout);
    while (socket_ptr client = listener->accept()) {
        if (fork() == 0) {
            listener.reset();
            rpc_serve_client({backend}, nullptr, client);
            _exit(0);
        }
    }
}
